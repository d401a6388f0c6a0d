"""Softmax at tensor level, and matmul and attention at tile level, for every kind of shape and layout."""

# ruff: noqa: F821 - it takes the names of dimensions for types

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from layouts import LAYOUTS, laid_out, only_its_elements_changed

import tegula as tg

Rows = tg.Tensor[tg.f32, ("M", "N")]
BF16 = ml_dtypes.bfloat16


@tg.jit
def softmax(x: Rows) -> Rows:
    e = tg.exp(x - tg.row_max(x))
    return e / tg.row_sum(e)


@tg.jit
def matmul(
    a: tg.Tensor[tg.bf16, ("M", "K")],
    b: tg.Tensor[tg.bf16, ("K", "N")],
    out: tg.Mut[tg.Tensor[tg.bf16, ("M", "N")]],
    BM: tg.Const[int] = 128,
    BN: tg.Const[int] = 256,
):
    M, K = a.shape
    for i, j in tg.spmd(tg.cdiv(M, BM), tg.cdiv(b.shape[1], BN)):
        acc = tg.full([BM, BN], 0.0, tg.f32)
        for k in range(0, K, 64):
            acc = tg.matmul_acc(acc, tg.load(a, [i * BM, k], [BM, 64]), tg.load(b, [k, j * BN], [64, BN]))
        tg.store(acc, [i * BM, j * BN], out)


@tg.jit
def causal_attention(q, k, v, BM: tg.Const[int] = 24, BN: tg.Const[int] = 32):
    H, S, D = q.shape
    out = tg.create_tensor(q.shape, q.dtype)
    for h, i in tg.spmd(H, tg.cdiv(S, BM)):
        queries, end = tg.load(q, [h, i * BM, 0], [BM, D]), (i + 1) * BM
        top, total, acc = tg.full([BM, 1], -math.inf), tg.full([BM, 1], 0.0), tg.full([BM, D], 0.0)
        for j in range(0, min(S, end), BN):
            scores = tg.matmul(queries, tg.load(k[h, :end], [j, 0], [BN, D]), b_trans=True) * D**-0.5
            scores = tg.where(tg.tri([BM, BN], diagonal=i * BM - j), scores, -math.inf)
            old, top = top, tg.maximum(top, tg.row_max(scores))
            weights, shrink = tg.exp(scores - top), tg.exp(old - top)
            total = total * shrink + tg.row_sum(weights)
            acc = tg.matmul_acc(acc * shrink, weights, tg.load(v[h, :end], [j, 0], [BN, D]))
        tg.store(acc / total, [h, i * BM, 0], out)
    return out


def reference_softmax(x):
    e = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True, initial=-np.inf))
    return e / e.sum(-1, keepdims=True)


def whole_numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(BF16)


def reference_product(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(BF16)


SHAPES = [(0, 8), (5, 0), (0, 0), (1, 1), (1, 17), (70, 1), (300, 3), (7, 16), (9, 63), (33, 1185), (2, 70_001)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_softmax(target, layout):
    for shape in SHAPES:
        x, _ = laid_out(np.random.default_rng(0).normal(0, 5, shape).astype(np.float32), layout)
        y = softmax.on(target)(x)
        assert (type(y), y.dtype, y.shape) == (np.ndarray, np.float32, shape)
        np.testing.assert_allclose(y, reference_softmax(x), rtol=2e-5)


def test_softmax_of_broadcast_rows_and_of_special_values(target):
    row = np.linspace(-3, 3, 40, dtype=np.float32)
    for x in np.broadcast_to(row, (6, 40)), np.broadcast_to(row[:, None], (40, 6)):
        np.testing.assert_allclose(softmax.on(target)(x), reference_softmax(x), rtol=1e-5)
    x = np.array([[0, -np.inf, 0], [1e30, 1e30, -1e30], [1, np.nan, 2]], np.float32)
    np.testing.assert_array_equal(softmax.on(target)(x), [[0.5, 0, 0.5], [0.5, 0.5, 0], [np.nan] * 3])


TORCH_VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "half": lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],
    "stepped": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "parameter": torch.nn.Parameter,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("view", TORCH_VIEWS.values(), ids=TORCH_VIEWS)
def test_from_torch(target, view):
    generator = torch.Generator().manual_seed(0)
    for m, k, n in (0, 3, 2), (3, 0, 2), (1, 1, 1), (131, 67, 259):
        x = torch.randn(m, k, generator=generator)
        torch.testing.assert_close(softmax.on(target)(view(x)), torch.softmax(x, -1))
        a, b = (torch.randint(-4, 5, shape, generator=generator).bfloat16() for shape in ((m, k), (k, n)))
        out = view(torch.full((m, n), math.nan, dtype=torch.bfloat16)).detach()
        matmul.on(target)(view(a), view(b), out)
        assert torch.equal(out, (a.double() @ b.double()).bfloat16())


def check_matmul(function, m, k, n, layouts, **sizes):
    a, b = whole_numbers(1, m, k), whole_numbers(2, k, n)
    out, memory = laid_out(np.full((m, n), np.nan, BF16), layouts[2])
    function(laid_out(a, layouts[0])[0], laid_out(b, layouts[1])[0], out, **sizes)
    np.testing.assert_array_equal(out.astype(np.float32), reference_product(a, b).astype(np.float32), f"{m, k, n}")
    assert only_its_elements_changed(out, memory)


def test_matmul_of_every_kind_of_shape(target):
    for m, k, n in itertools.product([0, 1, 7, 129], [0, 1, 64, 131], [0, 1, 33, 300]):
        check_matmul(matmul.on(target), m, k, n, ["dense"] * 3)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("first", range(len(LAYOUTS)))
def test_matmul_of_every_layout(target, first):
    for m, k, n in (131, 67, 259), (2, 3, 5):
        check_matmul(matmul.on(target), m, k, n, (LAYOUTS * 2)[first : first + 3])


@pytest.mark.parametrize(("BM", "BN"), [(1, 1), (3, 100), (48, 17)])
def test_matmul_with_other_tiles(target, BM, BN):
    check_matmul(matmul.on(target), 50, 70, 21, ["dense"] * 3, BM=BM, BN=BN)


def test_matmul_into_one_of_its_operands(target):
    a, b = whole_numbers(1, 140, 140), whole_numbers(2, 140, 140)
    expected = reference_product(a, b)
    matmul.on(target)(a, b, b)
    assert (b == expected).all()


@pytest.mark.parametrize("size", [16, 20])
def test_attention(target, size):
    for length in 0, 1, 24, 77:
        q, k, v = np.random.default_rng(length).normal(size=(3, 2, length, size)).astype(np.float32)
        scores = np.where(np.tri(length, dtype=bool), q @ k.mT / math.sqrt(size), -np.inf)
        np.testing.assert_allclose(causal_attention.on(target)(q, k, v), reference_softmax(scores) @ v, atol=1e-5)
