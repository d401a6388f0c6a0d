"""Losses, and the sampling and returns that feed them."""

import torch
import torch.nn.functional as F

import tegula as tg
from benchmarks.workloads.workload import Workload


@tg.jit
def cross_entropy(logits, labels, BLOCK: tg.Const[int] = 2048):
    """Each row's loss, and its gradient."""
    rows, classes = logits.shape
    loss, grad = tg.create_tensor([rows], tg.f32), tg.create_tensor([rows, classes], logits.dtype)
    for row in tg.spmd(rows):
        top, total = -float("inf"), 0.0
        for start in range(0, classes, BLOCK):
            x = tg.load(logits, [row, start], [BLOCK])
            new = max(top, tg.amax(x))
            total = total * tg.exp(top - new) + tg.sum(tg.exp(x - new))
            top = new
        lse, label = top + tg.log(total), labels[row]
        loss[row] = lse - logits[row, label]
        for start in range(0, classes, BLOCK):
            p = tg.exp(tg.load(logits, [row, start], [BLOCK]) - lse)
            tg.store(tg.where(start + tg.arange(BLOCK) == label, p - 1, p), [row, start], grad)
    return loss, grad


def torch_cross_entropy(logits, labels):
    logp = logits.log_softmax(-1)
    index = labels[:, None]
    return -logp.gather(1, index)[:, 0], logp.exp().scatter_add_(1, index, torch.full_like(logp[:, :1], -1))


def cross_entropy_inputs(rows, classes):
    return torch.randn(rows, classes), torch.randint(classes, (rows,))


@tg.jit
def distillation(student, teacher, temperature: float):
    """The mean divergence between two sets of logits, and its gradient."""
    s, t = (x / temperature - tg.row_max(x) / temperature for x in (student, teacher))
    q, p = tg.exp(s), tg.exp(t)
    zq, zp = tg.row_sum(q), tg.row_sum(p)
    divergence = tg.row_sum(p * (t - s)) / zp + tg.log(zq / zp)
    return tg.mean(divergence, 0), (q / zq - p / zp) / (temperature * student.shape[0])


def torch_distillation(student, teacher, temperature):
    logq, logp = (student / temperature).log_softmax(-1), (teacher / temperature).log_softmax(-1)
    p = logp.exp()
    return (p * (logp - logq)).sum(-1, keepdim=True).mean(0), (logq.exp() - p) / (temperature * len(student))


@tg.jit
def triplet_loss(anchor, positive, negative, margin: float):
    """The mean loss, and its gradient for the anchors."""
    near, far = anchor - positive, anchor - negative
    to_near, to_far = tg.sqrt(tg.row_sum(near * near)), tg.sqrt(tg.row_sum(far * far))
    excess = to_near - to_far + margin
    return tg.mean(tg.relu(excess), 0), tg.where(excess > 0, near / to_near - far / to_far, 0.0) / anchor.shape[0]


def torch_triplet_loss(anchor, positive, negative, margin):
    near, far = anchor - positive, anchor - negative
    to_near, to_far = near.norm(dim=-1, keepdim=True), far.norm(dim=-1, keepdim=True)
    excess = to_near - to_far + margin
    return excess.relu().mean(0), torch.where(excess > 0, near / to_near - far / to_far, 0.0) / len(anchor)


@tg.jit
def sample_latents(moments, noise):
    """An autoencoder's latents and their divergence. The channels hold means, and then log variances."""
    mean, spread = moments[:, : noise.shape[1]], tg.clamp(moments[:, noise.shape[1] :], -30, 20)
    return mean + tg.exp(spread / 2) * noise, tg.sum(mean * mean + tg.exp(spread) - 1 - spread, (1, 2, 3)) / 2


def torch_sample_latents(moments, noise):
    mean, spread = moments.chunk(2, 1)
    spread = spread.clamp(-30, 20)
    return mean + (spread / 2).exp() * noise, (mean * mean + spread.exp() - 1 - spread).sum((1, 2, 3)) / 2


@tg.jit
def box_loss(predicted, wanted, matched):
    """Huber's loss over the [images, anchors, 4] boxes that have a match, and its gradient."""
    error = tg.where(matched[..., None], predicted - wanted, 0.0)
    slope, count = tg.clamp(error, -1, 1), tg.sum(matched)
    return tg.sum(slope * (error - slope / 2), (1, 2)) / count, slope / count


def torch_box_loss(predicted, wanted, matched):
    error = torch.where(matched[..., None], predicted - wanted, 0.0)
    slope, count = error.clamp(-1, 1), matched.sum()
    return (slope * (error - slope / 2)).sum((1, 2)) / count, slope / count


@tg.jit
def js_divergence(logp, logq, BLOCK: tg.Const[int] = 1024):
    """Jensen and Shannon's divergence between rows of log probabilities, and its gradient for the second."""
    loss, grad = tg.create_tensor([logp.shape[0]], tg.f32), tg.create_tensor(logq.shape, logq.dtype)
    for row in tg.spmd(logp.shape[0]):
        total = 0.0
        for start in range(0, logp.shape[1], BLOCK):
            a, b = tg.load(logp, [row, start], [BLOCK]), tg.load(logq, [row, start], [BLOCK])
            p, q = tg.exp(a), tg.exp(b)
            middle = tg.log((p + q) / 2)
            total += tg.sum(p * (a - middle) + q * (b - middle))
            tg.store(q * (b - middle) / 2, [row, start], grad)
        loss[row] = total / 2
    return loss, grad


def torch_js_divergence(logp, logq):
    p, q = logp.exp(), logq.exp()
    middle = ((p + q) / 2).log()
    return (p * (logp - middle) + q * (logq - middle)).sum(1) / 2, q * (logq - middle) / 2


@tg.jit
def spread_loss(z):
    """A hinge on each feature's deviation over the batch, which keeps embeddings from collapsing; and its gradient."""
    centred = z - tg.mean(z, 0)
    deviation = tg.sqrt(tg.mean(centred * centred, 0) + 1e-4)
    return tg.mean(tg.relu(1 - deviation), keepdims=True), centred * tg.where(deviation < 1, -1 / deviation, 0.0)


def torch_spread_loss(z):
    centred = z - z.mean(0)
    deviation = (centred.square().mean(0) + 1e-4).sqrt()
    return (1 - deviation).relu().mean(0, keepdim=True), centred * torch.where(deviation < 1, -1 / deviation, 0.0)


@tg.jit
def discounted_returns(rewards, ended, discount: float, GAMES: tg.Const[int] = 256):
    """For [steps, games], from the last step backwards."""
    steps, games = rewards.shape
    out = tg.create_tensor(rewards.shape, tg.f32)
    for j in tg.spmd(tg.cdiv(games, GAMES)):
        later = tg.full([GAMES], 0.0)
        for t in range(steps - 1, -1, -1):
            at = [t, j * GAMES]
            later = tg.load(rewards, at, [GAMES]) + tg.where(tg.load(ended, at, [GAMES]), 0.0, discount * later)
            tg.store(later, at, out)
    return out


def torch_discounted_returns(rewards, ended, discount):
    rows = [torch.zeros_like(rewards[0])]
    for t in reversed(range(len(rewards))):
        rows.append(rewards[t] + torch.where(ended[t], 0.0, discount * rows[-1]))
    return torch.stack(rows[:0:-1])


@tg.jit
def focal_loss(logits, labels):
    """The total over anchors and classes, and its gradient."""
    sign = tg.where(labels[:, None] == tg.arange(logits.shape[1]), 1.0, -1.0)
    z = logits * sign
    miss, surprise = tg.sigmoid(-z), tg.log1p(tg.exp(-abs(z))) + tg.relu(-z)
    weight = tg.where(sign > 0, 0.25, 0.75) * miss * miss
    return tg.sum(weight * surprise, keepdims=True), -sign * weight * (miss + 2 * (1 - miss) * surprise)


def torch_focal_loss(logits, labels):
    sign = torch.where(labels[:, None] == torch.arange(logits.shape[1]), 1.0, -1.0)
    z = logits * sign
    miss, surprise = torch.sigmoid(-z), F.softplus(-z)
    weight = torch.where(sign > 0, 0.25, 0.75) * miss * miss
    return (weight * surprise).sum().reshape(1, 1), -sign * weight * (miss + 2 * (1 - miss) * surprise)


WORKLOADS = [
    Workload(cross_entropy, torch_cross_entropy, cross_entropy_inputs, (3, 2100), (64, 1000), (127, 50257)),
    Workload(
        distillation,
        torch_distillation,
        lambda *shape: (*torch.randn(2, *shape), 2.0),
        (5, 37),
        (64, 1000),
        (251, 32003),
    ),
    Workload(
        triplet_loss,
        torch_triplet_loss,
        lambda *shape: (*torch.randn(3, *shape), 0.5),
        (5, 37),
        (256, 128),
        (8191, 500),
    ),
    Workload(
        sample_latents,
        torch_sample_latents,
        lambda n, c, h, w: (torch.randn(n, 2 * c, h, w), torch.randn(n, c, h, w)),
        (2, 2, 3, 7),
        (2, 4, 64, 64),
        (13, 16, 90, 135),
    ),
    Workload(
        box_loss,
        torch_box_loss,
        lambda *shape: (*torch.randn(2, *shape, 4), torch.rand(shape) < 0.3),
        (2, 19),
        (2, 2100),
        (17, 33601),
    ),
    Workload(
        js_divergence,
        torch_js_divergence,
        lambda *shape: tuple(torch.randn(2, *shape).log_softmax(-1)),
        (3, 37),
        (32, 1000),
        (101, 32003),
    ),
    Workload(
        spread_loss, torch_spread_loss, lambda *shape: (torch.randn(shape) / 2,), (9, 37), (128, 256), (2047, 2051)
    ),
    Workload(
        discounted_returns,
        torch_discounted_returns,
        lambda *shape: (torch.randn(shape), torch.rand(shape) < 0.1, 0.99),
        (5, 37),
        (8, 1024),
        (16, 131075),
    ),
    Workload(
        focal_loss,
        torch_focal_loss,
        lambda a, c: (torch.randn(a, c), torch.randint(c, (a,))),
        (9, 19),
        (300, 91),
        (49105, 91),
    ),
]
