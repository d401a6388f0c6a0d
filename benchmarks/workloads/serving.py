"""What a model server does beside its matrix products."""

import torch
import torch.nn.functional as F

import tegula as tg
from benchmarks.workloads.workload import Workload

Table = tg.Tensor[tg.f32, ("R", "W")]


Activations = tg.Tensor[tg.bf16, ("R", "W")]


Queries = tg.Tensor[tg.f32, ("B", "H", "G", "D")]


@tg.jit
def paged_attention(q: Queries, keys, values, table, lengths):
    """One new token for each sequence. The caches are [pages, heads, 16, D]; G queries share a head."""
    B, H, G, D = q.shape
    out = tg.create_tensor(q.shape, q.dtype)
    for b, h in tg.spmd(B, H):
        query = tg.load(q, [b, h, 0, 0], [G, D]) * D**-0.5
        top, total, acc = tg.full([G, 1], -float("inf")), tg.full([G, 1], 0.0), tg.full([G, D], 0.0)
        for start in range(0, lengths[b], 16):
            page, count = table[b, start // 16], min(16, lengths[b] - start)
            k = tg.set_validshape(tg.load(keys, [page, h, 0, 0], [16, D]), [count, D])
            v = tg.set_validshape(tg.load(values, [page, h, 0, 0], [16, D]), [count, D])
            scores = query @ k.T
            new = tg.maximum(top, tg.row_max(scores))
            p, fade = tg.exp(scores - new), tg.exp(top - new)
            top, total, acc = new, total * fade + tg.row_sum(p), acc * fade + p @ v
        tg.store(acc / total, [b, h, 0, 0], out)
    return out


def torch_paged_attention(q, keys, values, table, lengths):
    k, v = (cache[table].transpose(1, 2).flatten(2, 3) for cache in (keys, values))
    mask = torch.arange(k.shape[2]) < lengths[:, None]
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None])


def paged_inputs(batch, heads, group, width, pages):
    keys, values = torch.randn(2, batch * pages, heads, 16, width)
    table, lengths = torch.randperm(batch * pages).view(batch, pages), pages * 16 - torch.randint(16, (batch,))
    return torch.randn(batch, heads, group, width), keys, values, table, lengths


@tg.jit
def route(logits, bias, k: tg.Const[int]):
    """Each token's experts, and their weights."""
    e = tg.exp(logits - tg.row_max(logits))
    scores = e / tg.row_sum(e)
    _, experts = tg.topk(scores + bias, k)
    weights = tg.gather(scores, experts)
    return weights / tg.row_sum(weights), experts


def torch_route(logits, bias, k):
    scores = logits.softmax(-1)
    experts = (scores + bias).topk(k).indices
    weights = scores.gather(-1, experts)
    return weights / weights.sum(-1, keepdim=True), experts


@tg.jit
def embedding_bag(table: Table, ids, offsets):
    """The mean of each bag's rows."""
    bags, width = offsets.shape[0] - 1, table.shape[1]
    out = tg.create_tensor([bags, width], table.dtype)
    for bag in tg.spmd(bags):
        total = tg.full([width], 0.0)
        for at in range(offsets[bag], offsets[bag + 1]):
            total += tg.load(table, [ids[at], 0], [width])
        tg.store(total / max(offsets[bag + 1] - offsets[bag], 1), [bag, 0], out)
    return out


def torch_embedding_bag(table, ids, offsets):
    return F.embedding_bag(ids, table, offsets, mode="mean", include_last_offset=True)


def bag_inputs(rows, width, bags):
    offsets = F.pad(torch.randint(40, (bags,)).cumsum(0), (1, 0))
    return torch.randn(rows, width), torch.randint(rows, (int(offsets[-1]),)), offsets


@tg.jit
def add_norm_quantise(x: Table, residual, weight):
    """The new residual, and its normalised rows as int8 with a scale each."""
    rows, width = x.shape
    total, codes = tg.create_tensor(x.shape, x.dtype), tg.create_tensor(x.shape, tg.i8)
    scales = tg.create_tensor([rows, 1], tg.f32)
    for row in tg.spmd(rows):
        h = tg.load(x, [row, 0], [1, width]) + tg.load(residual, [row, 0], [1, width])
        tg.store(h, [row, 0], total)
        y = h * tg.rsqrt(tg.row_sum(h * h) / width + 1e-6) * tg.load(weight, [0], [width])
        scale = tg.row_max(tg.abs(y)) / 127
        tg.store(tg.cast(y / scale, tg.i8, mode="rint"), [row, 0], codes)
        tg.store(scale, [row, 0], scales)
    return total, codes, scales


def torch_add_norm_quantise(x, residual, weight):
    h = x + residual
    y = F.rms_norm(h, weight.shape, weight, 1e-6)
    scales = y.abs().amax(-1, keepdim=True) / 127
    return h, (y / scales).round().to(torch.int8), scales


def residual_inputs(rows, width):
    """Whole numbers and an odd largest one, so that no code lies near a tie."""
    x, residual = torch.randint(-20, 20, (2, rows, width)).float()
    x[:, 0] = 41 - residual[:, 0]
    return x, residual, torch.randn(width).sign()


@tg.jit
def pooled_embedding(hidden, mask):
    """The mean over each sequence's real tokens, scaled to unit length."""
    mean = tg.sum(hidden * mask[:, :, None], 1) / tg.sum(mask, 1, keepdims=True)
    return mean * tg.rsqrt(tg.row_sum(mean * mean))


def torch_pooled_embedding(hidden, mask):
    return F.normalize((hidden * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True))


def pooling_inputs(batch, tokens, width):
    return torch.randn(batch, tokens, width), (torch.arange(tokens) <= torch.randint(tokens, (batch, 1))).float()


@tg.jit
def merge_experts(outputs: Activations, slots, weights):
    """Each token's weighted sum of its experts' rows."""
    (tokens, k), width = slots.shape, outputs.shape[1]
    out = tg.create_tensor([tokens, width], outputs.dtype)
    for t in tg.spmd(tokens):
        total = tg.full([width], 0.0)
        for e in range(k):
            total += tg.cast(tg.load(outputs, [slots[t, e], 0], [width]), tg.f32) * weights[t, e]
        tg.store(total, [t, 0], out)
    return out


def torch_merge_experts(outputs, slots, weights):
    return (outputs[slots] * weights[:, :, None]).sum(1).to(outputs.dtype)


def expert_inputs(tokens, k, width):
    return torch.randn(tokens * k, width).bfloat16(), torch.randperm(tokens * k).view(tokens, k), torch.rand(tokens, k)


@tg.jit
def quantised_scores(q: Table, codes, scales, TOKENS: tg.Const[int] = 64):
    """Each head's query against its cache of int8 keys, which have a scale for each token."""
    heads, width = q.shape
    out = tg.create_tensor(scales.shape, tg.f32)
    for h, i in tg.spmd(heads, tg.cdiv(scales.shape[1], TOKENS)):
        keys = tg.cast(tg.load(codes, [h, i * TOKENS, 0], [TOKENS, width]), tg.f32)
        scores = tg.sum(keys * tg.load(q, [h, 0], [width]), 1)
        tg.store(scores * tg.load(scales, [h, i * TOKENS], [TOKENS]) * width**-0.5, [h, i * TOKENS], out)
    return out


def torch_quantised_scores(q, codes, scales):
    return (codes * q[:, None]).sum(-1) * scales * q.shape[1] ** -0.5


def key_inputs(heads, tokens, width):
    codes = torch.randint(-127, 128, (heads, tokens, width), dtype=torch.int8)
    return torch.randn(heads, width), codes, torch.rand(heads, tokens)


@tg.jit
def cache_keys(keys, turns, positions, slots, cache: tg.Mut[tg.Tensor]):
    """Rotates each token's keys by the cosines and sines of its position, and writes them to its slot."""
    tokens, heads, width = keys.shape
    half = width // 2
    for t in tg.spmd(tokens):
        cos, sin = tg.load(turns, [positions[t], 0], [half]), tg.load(turns, [positions[t], half], [half])
        a, b = (tg.cast(tg.load(keys, [t, 0, start], [heads, half]), tg.f32) for start in (0, half))
        tg.store(a * cos - b * sin, [slots[t], 0, 0], cache)
        tg.store(b * cos + a * sin, [slots[t], 0, half], cache)


def torch_cache_keys(keys, turns, positions, slots, cache):
    (a, b), (cos, sin) = keys.chunk(2, -1), turns[positions, None].chunk(2, -1)
    cache[slots] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(cache.dtype)


def cache_inputs(tokens, heads, width):
    keys, cache = torch.randn(tokens, heads, width).bfloat16(), torch.ones(2 * tokens, heads, width).bfloat16()
    return keys, torch.randn(4096, width), torch.randint(4096, (tokens,)), torch.randperm(2 * tokens)[:tokens], cache


@tg.jit
def gate_and_scale(projected: Activations, GROUP: tg.Const[int] = 128):
    """SwiGLU of a projection's halves, with each group of results scaled to the range of fp8."""
    rows, width = projected.shape[0], projected.shape[1] // 2
    out, scales = tg.create_tensor([rows, width], tg.bf16), tg.create_tensor([rows, width // GROUP], tg.f32)
    for row, j in tg.spmd(rows, width // GROUP):
        gate, up = (tg.cast(tg.load(projected, [row, at + j * GROUP], [GROUP]), tg.f32) for at in (0, width))
        y = gate * tg.sigmoid(gate) * up
        scale = tg.amax(tg.abs(y)) / 448
        tg.store(y / scale, [row, j * GROUP], out)
        scales[row, j] = scale
    return out, scales


def torch_gate_and_scale(projected):
    gate, up = projected.float().chunk(2, 1)
    y = (F.silu(gate) * up).unflatten(1, (-1, 128))
    scales = y.abs().amax(-1, keepdim=True) / 448
    return (y / scales).flatten(1).to(projected.dtype), scales[..., 0]


@tg.jit
def modulated_norm(x, scale, shift, ROWS: tg.Const[int] = 4):
    """A layer norm whose scale and shift belong to each sequence."""
    batch, tokens, width = x.shape
    out = tg.create_tensor(x.shape, x.dtype)
    for b, i in tg.spmd(batch, tg.cdiv(tokens, ROWS)):
        h = tg.cast(tg.load(x, [b, i * ROWS, 0], [ROWS, width]), tg.f32)
        h -= tg.row_sum(h) / width
        h *= tg.rsqrt(tg.row_sum(h * h) / width + 1e-6)
        tg.store(h * (1 + tg.load(scale, [b, 0], [width])) + tg.load(shift, [b, 0], [width]), [b, i * ROWS, 0], out)
    return out


def torch_modulated_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def modulation_inputs(batch, tokens, width):
    return torch.randn(batch, tokens, width).bfloat16(), *torch.randn(2, batch, width).bfloat16()


@tg.jit
def unpack_weights(packed, scales, zeros, ROWS: tg.Const[int] = 32, WORDS: tg.Const[int] = 16):
    """Eight 4-bit weights in each word along the rows, with a scale and a zero for every 128 of them."""
    out = tg.create_tensor([packed.shape[0], 8 * packed.shape[1]], tg.bf16)
    for i, j in tg.spmd(tg.cdiv(packed.shape[0], ROWS), scales.shape[1]):
        words = tg.load(packed, [i * ROWS, j * WORDS], [ROWS, WORDS], pad=0)
        codes = ((words[:, :, None] >> 4 * tg.arange(8)) & 15).reshape([ROWS, 8 * WORDS])
        scale, zero = (tg.load(x, [i * ROWS, j], [ROWS, 1], pad=0) for x in (scales, zeros))
        tg.store((codes - zero) * scale, [i * ROWS, j * 8 * WORDS], out)
    return out


def torch_unpack_weights(packed, scales, zeros):
    codes = ((packed[:, :, None] >> 4 * torch.arange(8, dtype=torch.int32)) & 15).view(len(packed), -1, 128)
    return ((codes - zeros[:, :, None]) * scales[:, :, None]).flatten(1).bfloat16()


def packed_inputs(rows, groups):
    packed = torch.randint(-(2**31), 2**31, (rows, 16 * groups), dtype=torch.int32)
    return packed, torch.rand(rows, groups), 15 * torch.rand(rows, groups)


@tg.jit
def packed_means(hidden: Table, starts, TOKENS: tg.Const[int] = 16):
    """The mean of each sequence in a packed batch."""
    width = hidden.shape[1]
    out = tg.create_tensor([starts.shape[0] - 1, width], tg.f32)
    for s in tg.spmd(out.shape[0]):
        total, end = tg.full([width], 0.0), starts[s + 1]
        for at in range(starts[s], end, TOKENS):
            total += tg.sum(tg.load(hidden[:end], [at, 0], [TOKENS, width]), 0)
        tg.store(total / (end - starts[s]), [s, 0], out)
    return out


def torch_packed_means(hidden, starts):
    return F.embedding_bag(torch.arange(len(hidden)), hidden, starts, mode="mean", include_last_offset=True)


def sequence_inputs(sequences, longest, width):
    starts = F.pad(torch.randint(1, longest, (sequences,)).cumsum(0), (1, 0))
    return torch.randn(int(starts[-1]), width), starts


@tg.jit
def quantise_keys(keys):
    """Each channel of each head, over groups of 32 tokens, as its least value, a step, and a count of steps."""
    heads, tokens, width = keys.shape
    groups = keys.reshape(heads, tokens // 32, 32, width)
    low = tg.amin(groups, 2, keepdims=True)
    step = (tg.amax(groups, 2, keepdims=True) - low) / 255
    return tg.cast(tg.round((groups - low) / step), tg.u8), low, step


def torch_quantise_keys(keys):
    groups = keys.unflatten(1, (-1, 32))
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = (high - low) / 255
    return ((groups - low) / step).round().to(torch.uint8), low, step


WORKLOADS = [
    Workload(
        paged_attention, torch_paged_attention, paged_inputs, (2, 2, 3, 8, 2), (1, 4, 4, 64, 16), (13, 4, 7, 128, 63)
    ),
    Workload(
        route,
        torch_route,
        lambda tokens, experts, k: (torch.randn(tokens, experts), torch.randn(experts) / 50, k),
        (5, 19, 3),
        (64, 64, 6),
        (8191, 160, 6),
    ),
    Workload(
        embedding_bag, torch_embedding_bag, bag_inputs, (11, 19, 3), (1000, 64, 64), (200003, 96, 4099), reads_all=False
    ),
    Workload(add_norm_quantise, torch_add_norm_quantise, residual_inputs, (3, 37), (16, 2048), (1531, 2880)),
    Workload(pooled_embedding, torch_pooled_embedding, pooling_inputs, (2, 5, 37), (4, 64, 384), (33, 251, 768)),
    Workload(
        merge_experts, torch_merge_experts, expert_inputs, (3, 2, 37), (16, 4, 1024), (1021, 6, 2880), tolerance=1e-2
    ),
    Workload(quantised_scores, torch_quantised_scores, key_inputs, (2, 70, 24), (8, 300, 64), (40, 4099, 128)),
    Workload(
        cache_keys,
        torch_cache_keys,
        cache_inputs,
        (3, 2, 20),
        (32, 8, 64),
        (4099, 8, 128),
        tolerance=1e-2,
        reads_all=False,
    ),
    Workload(
        gate_and_scale,
        torch_gate_and_scale,
        lambda *shape: (torch.randn(shape).bfloat16(),),
        (3, 512),
        (16, 3072),
        (1021, 5632),
        tolerance=1e-2,
    ),
    Workload(
        modulated_norm,
        torch_modulated_norm,
        modulation_inputs,
        (2, 5, 37),
        (2, 64, 384),
        (5, 1023, 1152),
        tolerance=1e-2,
    ),
    Workload(unpack_weights, torch_unpack_weights, packed_inputs, (35, 2), (128, 4), (2051, 32), tolerance=1e-2),
    Workload(packed_means, torch_packed_means, sequence_inputs, (3, 20, 19), (8, 40, 384), (61, 250, 768)),
    Workload(
        quantise_keys,
        torch_quantise_keys,
        lambda h, t, d: (torch.randn(t, h, d).transpose(0, 1),),
        (2, 64, 19),
        (8, 128, 64),
        (8, 4128, 120),
        tolerance=1e-2,
    ),
]
