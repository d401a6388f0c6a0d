"""Shared sweeps, loops in registers, padded loads and bands: against NumPy, at ragged sizes."""

import itertools

import numpy as np
import pytest
from kernel_tools import ARCHS, assert_same, check_against_numpy, function, kernel, whole_numbers
from test_passes import MACHINE, after_each_pass, traced

import tegula as tg
from tegula.ir.printer import show
from tegula.ir.stmt import Task, walk
from tegula.passes.pipeline import optimise

SHAPES = [(0, 40), (1, 17), (7, 0), (5, 70), (131, 203), (603, 33)]

ON_TENSORS = {
    "sums both ways": "n = x - tg.row_sum(y)\nreturn n * y - tg.row_sum(n), tg.sum(n * y, 0), tg.sum(y)",
    "a total used again": "n = x * y\nreturn n - tg.sum(n, 0), tg.sum(n, 1), n + tg.row_sum(n)",
    "totals of everything": "d = x - out\nv = tg.sum(d * d) - tg.sum(out * y)\nout += d * v",
    "changed before its total": "d = out * y\nout[...] = x\nreturn tg.sum(d * x, 0), tg.sum(d * out), d + 1",
    "rolled rows": "n = x * y\nr = tg.concat([n[1:], n[:1]], 0) + tg.concat([y[-1:], y[:-1]], 0)\nreturn r * x, r - n",
    "one input": "return tg.sum(x[:, 1:] * x[:, :-1], 1), tg.sum(x * x, 1), tg.sum(x[::-1], 1)",
    "shared work": "n = x * y + 1\nout[...] = n * n\nreturn n - y, tg.where(n > 0, n, x)",
    "read, then written": "n = out * x\nout[...] = y + tg.row_sum(n)\nreturn n + out, tg.sum(out, 0)",
    "shifted": "n = x * y\nout[1:] = n[:-1] + out[:-1]\nreturn tg.row_sum(n), tg.row_sum(out), n[::-1] + n",
    "a window": "w = x.shape[1] // 2\nfor k in range(x.shape[1] - w):\n    out[:, :w] += (k % 3) * x[:, k : k + w]",
    "two carried": "a, b = x + 0, y + 0\nfor k in range(x.shape[0] % 5):\n    a, b = b, a + k * b\nreturn a, b",
    "nested": "for i in range(x.shape[0] % 4):\n    for j in range(x.shape[1] % 3):\n        out += x * i - j",
    "triangular": "for i in range(x.shape[0] % 5):\n    out -= y\n    for j in range(i):\n        out += x * j",
    "rows in a loop": "for i in range(x.shape[1] % 3):\n    out[...] = x - tg.row_sum(out * y)",
    "neighbours in a loop": "for i in range(x.shape[1] % 4):\n    out[:, 1:] = out[:, :-1] + x[:, 1:]",
    "unrolled": "a = x\nfor i in range(3):\n    for j in range(2):\n        a = a * j + y * i\nreturn a",
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("body", ON_TENSORS.values(), ids=ON_TENSORS)
def test_on_tensors(body):
    calls = [[whole_numbers(*shape, seed=seed) for seed in range(3)] for shape in SHAPES]
    check_against_numpy("x, y, out: Mut", body, calls)
    first, *later = after_each_pass(function("x, y, out: Mut", body), calls[3])
    for outcome in later:
        assert_same(outcome, first)


def test_totals_for_each_channel():
    body = """
    n = (x - m[:, None, None]) * 2
    a, b = tg.sum(y, (0, 2, 3)), tg.sum(y * n, (0, 2, 3))
    return n * b[:, None, None], a
    """
    calls = [
        [whole_numbers(*shape), whole_numbers(*shape, seed=1), whole_numbers(3)]
        for shape in [(9, 3, 5, 21), (0, 3, 5, 21)]
    ]
    check_against_numpy("x, y, m", body, calls)


def test_costly_work_on_tiny_rows():
    x = whole_numbers(2, 71, 3)
    got = kernel("x", "g = x[..., :1] + x[..., 2:]\nreturn tg.exp(g + 2 * (x - g)) * tg.exp(x)")(x)
    np.testing.assert_allclose(got, np.exp(3 * x - x[..., :1] - x[..., 2:]), rtol=1e-5)


PRODUCTS = {
    "least of each row": ("d = tg.sum(w * w, 0) - x @ w\nreturn tg.amin(d, -1), tg.argmax(d, -1)", (1031, 9)),
    "chained": ("h = x @ w\nreturn tg.where(h > 0, h, 0) @ w.T + x", (1031, 9)),
    "batched": ("s = x @ tg.permute(x, (0, 2, 1))\nreturn (s - tg.row_max(s)) @ x", (37, 19, 9)),
}


@pytest.mark.parametrize(("body", "shape"), PRODUCTS.values(), ids=PRODUCTS)
def test_a_small_product_keeps_what_follows_it(body, shape):
    arguments = [whole_numbers(*shape), whole_numbers(9, 21)]
    check_against_numpy("x, w", body, [arguments])
    optimised = optimise(traced(function("x, w", body), arguments)[1].function, MACHINE)
    assert sum(isinstance(stmt, Task) for stmt in walk(optimised.body.body)) <= 3


def test_a_check_in_a_loop_over_tensors_is_kept():
    summed = kernel("x, out: Mut, n: int", "for k in range(n):\n    out += x[k]")
    with pytest.raises(tg.BoundsError):
        summed(whole_numbers(3), whole_numbers(0, 50), 4)


CORRELATION = """
for i, j in tg.spmd(tg.cdiv(x.shape[0], 4), tg.cdiv(x.shape[1], 80)):
    acc = tg.full([4, 80], 0, x.dtype)
    for a in range({size}):
        for b in range({size}):
            acc += tg.load(x, [i * 4 + a - 1, j * 80 + b - 2], [4, 80], pad={pad}) * w[a, b]
    tg.store(acc, [i * 4, j * 80], out)
"""


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ARCHS[:1] + ARCHS[2:])
@pytest.mark.parametrize(("size", "pad", "dtype"), [("3", 0, np.float32), ("w.shape[0]", 2, np.int16)])
def test_padded_taps(size, pad, dtype, arch):
    correlate, w = (
        kernel("x, w, out: Mut", CORRELATION.format(size=size, pad=pad), arch),
        whole_numbers(3, 3, dtype=dtype),
    )
    for (rows, columns), order in ((1, 1), "C"), ((6, 79), "C"), ((9, 163), "C"), ((9, 83), "F"):
        x = whole_numbers(rows, columns, dtype=dtype)
        padded = np.pad(x, [(1, 1), (2, 0)], constant_values=pad)
        correlate(x, w, out := np.empty_like(x, order=order))
        assert_same(out, sum(padded[a : a + rows, b : b + columns] * w[a, b] for a, b in np.ndindex(3, 3)))


DECIMATION = """
for i in tg.spmd(tg.cdiv(out.shape[0], 50)):
    acc = tg.full([50], 0.0)
    for k in range(w.shape[0]):
        acc += w[k] * tg.load(x, [150 * i + k - 4], [150], pad=1)[::3]
    tg.store(acc, [50 * i], out)
"""


@pytest.mark.parametrize("count", [2, 173])
def test_padded_taps_a_few_apart(count):
    x, w = whole_numbers(3 * count), whole_numbers(11)
    kernel("x, w, out: Mut", DECIMATION)(x, w, out := np.empty(count, np.float32))
    assert_same(out, np.correlate(np.pad(x, (4, 6), constant_values=1), w)[::3])


PAIRS = """
for i in tg.spmd(tg.cdiv(p.shape[0], 8)):
    here, a, b = tg.load(p, [i * 8, 0], [8, 2]), tg.full([8, 1], 0.0), tg.full([8, 1], -9.0)
    for j in range(0, p.shape[0], 70):
        there = tg.load(p, [j, 0], [70, 2]).T
        dx, dy = there[0:1] - here[:, 0:1], there[1:2] - here[:, 1:2]
        pull = tg.load(m, [j], [70]) * dx * dy
        a, b = a + tg.row_sum(pull * dx), tg.maximum(b, tg.row_max(pull * dy))
    tg.store(tg.concat([a, b]), [i * 8, 0], out)
"""


def test_several_totals_of_pairs():
    pairs = kernel("p, m, out: Mut", PAIRS)
    for n in 1, 9, 147:
        p, m = whole_numbers(n, 2), whole_numbers(n)
        dx, dy = (column - column[:, None] for column in p.T)
        pairs(p, m, out := np.empty_like(p))
        assert_same(out, np.stack([(m * dx * dy * dx).sum(1), (m * dx * dy * dy).max(1)], 1))
    with pytest.raises(tg.ShapeError):
        pairs(p, m[:-1], out)


@pytest.mark.parametrize("step", [0, 0.4, 2.1, 2.5, -1])
def test_gathers_of_near_and_far_elements(step):
    take = kernel("x, index", "return tg.gather(x, index) + 1")
    x = np.arange(3000, dtype=np.float32)
    for count in 1, 16, 1103:
        index = (np.arange(count) * step).astype(np.int32) % 3000
        for each in index, 2999 - index, np.sort(2999 - index):
            assert_same(take(x, each), x[each] + 1)
    with pytest.raises(tg.BoundsError, match="-2"):
        take(x, np.array([1, -2], np.int32))


BAGS = """
for bag in tg.spmd(out.shape[0]):
    total = tg.full([40], 0.0)
    for at in range(ends[bag], ends[bag + 1]):
        total += tg.load(table, [ids[at], 0], [40])
    tg.store(total, [bag, 0], out)
"""


def test_rows_looked_up_in_a_large_table():
    table, ids, ends = whole_numbers(9001, 37), np.arange(45) * 199, np.array([0, 3, 3, 45])
    kernel("table, ids, ends, out: Mut", BAGS)(table, ids, ends, out := np.ones((3, 37), np.float32))
    assert_same(out, np.stack([table[ids[a:b]].sum(0) for a, b in itertools.pairwise(ends)]))


@pytest.mark.parametrize("step", [5, 6, 8, -7])
def test_bytes_a_few_apart(step):
    body = f"out[:, ::{step}] = x[:, ::{step}] + 1"
    calls = [[whole_numbers(3, n, dtype=np.int8, seed=seed) for seed in range(2)] for n in (1, 100, 1031)]
    check_against_numpy("x, out: Mut", body, calls)


SLIDING = """
for i in tg.spmd(tg.cdiv(x.shape[1], 32)):
    acc = tg.full([32], 0.0)
    for k in range(count):
        acc += k * tg.load(x, [row, 32 * i + 5 - 2 * k], [32], pad=1)
    tg.store(acc, [32 * i], out)
"""


def test_a_padded_tile_that_slides():
    parameters = "x, out: Mut, row: int, count: int"
    slide, x, out = kernel(parameters, SLIDING), whole_numbers(2, 70), np.empty(70, np.float32)
    padded = np.pad(x[1], 200, constant_values=1)
    for count in -1, 0, 1, 60:
        slide(x, out, 1, count)
        assert_same(out, sum((k * padded[205 - 2 * k :][:70] for k in range(count)), np.zeros(70)))
    for _, arrays in after_each_pass(function(parameters, SLIDING), [x, out * 0, 1, 60]):
        assert_same(arrays[1], out)
    assert "halo" in show(optimise(traced(function(parameters, SLIDING), [x, out, 1, 3])[1].function, MACHINE))
    slide(x, out, 1 << 40, 0)  # no step reads that row
    with pytest.raises(tg.BoundsError):
        slide(x, out, 1 << 40, 20)


def test_slices_of_a_padded_tile():
    body = """
    for i in tg.spmd(x.shape[0]):
        t = tg.load(x, [i - 1, -1, 0], [3, 6, 20], pad=5)
        tg.store(t[0] + 2 * t[1] - t[2], [i, 0, 0], out)
    """
    x, out = whole_numbers(4, 4, 19), np.empty((4, 6, 20), np.float32)
    kernel("x, out: Mut", body)(x, out)
    t = np.pad(x, [(1, 1), (1, 1), (0, 1)], constant_values=5)
    assert_same(out, t[:-2] + 2 * t[1:-1] - t[2:])
