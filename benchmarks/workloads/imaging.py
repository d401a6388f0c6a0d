"""Filters and correspondences over planes, on whole tensors."""

import torch

import tegula as tg
from benchmarks.workloads.workload import Workload


@tg.jit
def separable_blur(x, taps):
    n, (C, H, W) = taps.shape[0], x.shape
    across, both = tg.full([C, H, W - n + 1], 0.0), tg.full([C, H - n + 1, W - n + 1], 0.0)
    for j in range(n):
        across += x[:, :, j : j + W - n + 1] * taps[j]
    for i in range(n):
        both += across[:, i : i + H - n + 1] * taps[i]
    return both


def torch_separable_blur(x, taps):
    n, (_, H, W) = len(taps), x.shape
    across = sum(x[:, :, j : j + W - n + 1] * taps[j] for j in range(n))
    return sum(across[:, i : i + H - n + 1] * taps[i] for i in range(n))


@tg.jit
def warp(image, flow):
    _, H, W = image.shape
    y, x = tg.clamp(tg.arange(H)[:, None] + flow[0], 0, H - 1.01), tg.clamp(tg.arange(W) + flow[1], 0, W - 1.01)
    return bilinear(image, y, x, tg.cast(y, tg.i32), tg.cast(x, tg.i32))


def torch_warp(image, flow):
    _, H, W = image.shape
    y, x = (torch.arange(H)[:, None] + flow[0]).clamp(0, H - 1.01), (torch.arange(W) + flow[1]).clamp(0, W - 1.01)
    return bilinear(image, y, x, y.long(), x.long())


def bilinear(image, y, x, i, j):
    top, bottom = (image[:, row, j] * (1 - (x - j)) + image[:, row, j + 1] * (x - j) for row in (i, i + 1))
    return top * (1 - (y - i)) + bottom * (y - i)


@tg.jit
def cost_volume(left, right, shifts: tg.Const[int]):
    """How well each pixel of one view matches those to its left in the other."""
    _, H, W = left.shape
    out = tg.create_tensor([shifts, H, W - shifts], tg.f32)
    for d in range(shifts):
        out[d] = tg.sum(left[:, :, shifts:] * right[:, :, shifts - d : W - d], 0)
    return out


def torch_cost_volume(left, right, shifts):
    W = left.shape[2]
    return torch.stack([(left[:, :, shifts:] * right[:, :, shifts - d : W - d]).sum(0) for d in range(shifts)])


@tg.jit
def pool_regions(features, boxes, CHANNELS: tg.Const[int] = 256):
    """A grid of 7 by 7 bilinear samples from each box, of features whose channels come last."""
    out = tg.create_tensor([len(boxes), 7, 7, features.shape[2]], tg.f32)
    for n, i in tg.spmd(len(boxes), 7):
        y = boxes[n, 0] + (i + 0.5) / 7 * boxes[n, 2]
        top = int(y)
        for j in range(7):
            x = boxes[n, 1] + (j + 0.5) / 7 * boxes[n, 3]
            left = int(x)
            upper, lower = (
                tg.load(features, [row, left, 0], [CHANNELS]) * (left + 1 - x)
                + tg.load(features, [row, left + 1, 0], [CHANNELS]) * (x - left)
                for row in (top, top + 1)
            )
            tg.store(upper + (lower - upper) * (y - top), [n, i, j, 0], out)
    return out


def torch_pool_regions(features, boxes):
    steps = (torch.arange(7) + 0.5) / 7
    y, x = (boxes[:, k, None] + steps * boxes[:, k + 2, None] for k in (0, 1))
    y, x = y[:, :, None], x[:, None]
    top, left = y.long(), x.long()
    across, down = (x - left)[..., None], (y - top)[..., None]
    upper, lower = (features[row, left] * (1 - across) + features[row, left + 1] * across for row in (top, top + 1))
    return upper + (lower - upper) * down


def region_inputs(side, channels, count):
    return torch.randn(side, side, channels), torch.rand(count, 4) * (side - 2) / 2


WORKLOADS = [
    Workload(
        separable_blur,
        torch_separable_blur,
        lambda *shape: (torch.randn(shape), torch.rand(9)),
        (2, 12, 37),
        (1, 64, 64),
        (3, 721, 1283),
    ),
    Workload(
        warp,
        torch_warp,
        lambda *shape: (torch.randn(3, *shape), 3 * torch.randn(2, *shape)),
        (5, 37),
        (48, 64),
        (721, 1283),
        tolerance=1e-2,
    ),
    Workload(
        cost_volume,
        torch_cost_volume,
        lambda *sizes: (*torch.randn(2, *sizes[:3]), sizes[3]),
        (3, 2, 37, 4),
        (8, 16, 64, 24),
        (32, 135, 241, 24),
    ),
    Workload(
        pool_regions, torch_pool_regions, region_inputs, (9, 19, 3), (25, 64, 10), (101, 200, 301), reads_all=False
    ),
]
