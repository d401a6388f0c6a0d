"""Serving: from logits to the next token."""

import torch

import tegula as tg
from benchmarks.workloads.workload import Workload


@tg.jit
def penalised_choice(logits, counts, noise, temperatures):
    """The next token of each sequence, by adding Gumbel noise to penalised logits."""
    seen = counts > 0
    scores = tg.where(seen, tg.where(logits > 0, logits / 1.25, logits * 1.25), logits) - 0.25 * counts
    return tg.argmax(scores / temperatures[:, None] - tg.log(-tg.log(noise)), 1)


def torch_penalised_choice(logits, counts, noise, temperatures):
    scores = torch.where(counts > 0, torch.where(logits > 0, logits / 1.25, logits * 1.25), logits) - 0.25 * counts
    return (scores / temperatures[:, None] - (-noise.log()).log()).argmax(1)


def choice_inputs(*shape):
    counts = (torch.randint(50, shape) - 46).relu().int()
    return torch.randn(shape), counts, torch.rand(shape), torch.rand(shape[0]) + 0.5


@tg.jit
def allow_tokens(logits, bits, WORDS: tg.Const[int] = 128):
    """A grammar's mask, with a bit for each token. The logits of the others become very low."""
    out = tg.create_tensor(logits.shape, logits.dtype)
    for row, i in tg.spmd(logits.shape[0], tg.cdiv(bits.shape[1], WORDS)):
        words = tg.load(bits, [row, i * WORDS], [WORDS], pad=0)
        allowed = ((words[:, None] >> tg.arange(32)) & 1).reshape([32 * WORDS])
        x = tg.load(logits, [row, i * 32 * WORDS], [32 * WORDS], pad=0)
        tg.store(tg.where(allowed == 1, x, -1e4), [row, i * 32 * WORDS], out)
    return out


def torch_allow_tokens(logits, bits):
    allowed = ((bits[:, :, None] >> torch.arange(32, dtype=torch.int32)) & 1).flatten(1)[:, : logits.shape[1]]
    return torch.where(allowed == 1, logits, -1e4)


def grammar_inputs(rows, tokens):
    return torch.randn(rows, tokens), torch.randint(-(2**31), 2**31, (rows, -(-tokens // 32)), dtype=torch.int32)


@tg.jit
def token_scores(logits, tokens, cap: float):
    """The log probability of each chosen token, and each row's entropy, after a soft cap."""
    x = cap * tg.tanh(tg.cast(logits, tg.f32) / cap)
    x = x - tg.row_max(x)
    e = tg.exp(x)
    total = tg.row_sum(e)
    return tg.gather(x, tokens) - tg.log(total), tg.log(total) - tg.row_sum(e * x) / total


def torch_token_scores(logits, tokens, cap):
    logp = (cap * (logits.float() / cap).tanh()).log_softmax(-1)
    return logp.gather(1, tokens), -(logp.exp() * logp).sum(-1, keepdim=True)


def token_inputs(rows, classes):
    return (3 * torch.randn(rows, classes)).bfloat16(), torch.randint(classes, (rows, 1)), 30.0


@tg.jit
def guided_step(x, noises, guidance: float, alpha: float, next_alpha: float):
    """A diffusion sampler's step. `noises` holds the predictions without a prompt, and then those with one."""
    plain, prompted = noises[: x.shape[0]], noises[x.shape[0] :]
    noise = plain + guidance * (prompted - plain)
    clean = tg.clamp((x - (1 - alpha) ** 0.5 * noise) / alpha**0.5, -1, 1)
    return next_alpha**0.5 * clean + (1 - next_alpha) ** 0.5 * noise


def torch_guided_step(x, noises, guidance, alpha, next_alpha):
    noise = torch.lerp(*noises.chunk(2), guidance)
    clean = ((x - (1 - alpha) ** 0.5 * noise) / alpha**0.5).clamp(-1, 1)
    return next_alpha**0.5 * clean + (1 - next_alpha) ** 0.5 * noise


def diffusion_inputs(n, *shape):
    return torch.randn(n, *shape).bfloat16(), torch.randn(2 * n, *shape).bfloat16(), 3.0, 0.5, 0.6


@tg.jit
def unlikely_tokens(logits, temperatures, share: float):
    """Probabilities without those below a share of the largest."""
    x = logits / temperatures[:, None]
    e = tg.exp(x - tg.row_max(x))
    kept = tg.where(e >= share, e, 0.0)
    return kept / tg.row_sum(kept)


def torch_unlikely_tokens(logits, temperatures, share):
    p = (logits / temperatures[:, None]).softmax(-1)
    kept = torch.where(p >= share * p.amax(-1, keepdim=True), p, 0.0)
    return kept / kept.sum(-1, keepdim=True)


def sampling_inputs(*shape):
    """Whole logits, so that none lies near the threshold."""
    return torch.randint(-9, 9, shape).float(), torch.randint(1, 3, shape[:1]).float(), 0.06


@tg.jit
def verify_draft(target, draft, tokens, BLOCK: tg.Const[int] = 1024):
    """The chance to accept each drafted token, and the distribution to draw from if it is refused."""
    rows, length = target.shape
    chances, rest = tg.create_tensor([rows], tg.f32), tg.create_tensor([rows, length], tg.f32)
    for row in tg.spmd(rows):
        chances[row] = min(target[row, tokens[row]] / draft[row, tokens[row]], 1.0)
        total = tg.full([BLOCK], 0.0)
        for start in range(0, length, BLOCK):
            total += tg.relu(
                tg.load(target, [row, start], [BLOCK], pad=0) - tg.load(draft, [row, start], [BLOCK], pad=0)
            )
        scale = 1 / tg.sum(total)
        for start in range(0, length, BLOCK):
            excess = tg.relu(tg.load(target, [row, start], [BLOCK]) - tg.load(draft, [row, start], [BLOCK]))
            tg.store(excess * scale, [row, start], rest)
    return chances, rest


def torch_verify_draft(target, draft, tokens):
    excess, at = (target - draft).relu(), tokens[:, None]
    return (target.gather(1, at) / draft.gather(1, at)).clamp(max=1)[:, 0], excess / excess.sum(1, keepdim=True)


def distributions(rows, length):
    return *torch.randn(2, rows, length).softmax(-1), torch.randint(length, (rows,))


WORKLOADS = [
    Workload(penalised_choice, torch_penalised_choice, choice_inputs, (3, 70), (1, 32000), (31, 128257), tolerance=0),
    Workload(allow_tokens, torch_allow_tokens, grammar_inputs, (2, 70), (1, 32000), (29, 128257)),
    Workload(token_scores, torch_token_scores, token_inputs, (3, 37), (8, 4096), (61, 50257), tolerance=1e-3),
    Workload(
        guided_step,
        torch_guided_step,
        diffusion_inputs,
        (2, 2, 3, 7),
        (1, 4, 64, 64),
        (21, 16, 90, 135),
        tolerance=1e-2,
    ),
    Workload(unlikely_tokens, torch_unlikely_tokens, sampling_inputs, (3, 37), (1, 32000), (23, 128257)),
    Workload(verify_draft, torch_verify_draft, distributions, (3, 37), (4, 8000), (37, 50257)),
]
