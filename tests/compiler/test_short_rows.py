"""Rows that are swept as one, sums that are turned, and results that are computed in place: against NumPy."""

import numpy as np
import pytest
from kernel_tools import ARCHS, NUMPY, assert_same, check_against_numpy, function, kernel, whole_numbers
from test_passes import MACHINE, after_each_pass, traced

from tegula.ir.stmt import Task, walk
from tegula.passes.pipeline import optimise


def check_every_pass(parameters, body, arguments):
    expected = function(parameters, body, NUMPY)(*arguments)
    for results, _ in after_each_pass(function(parameters, body), arguments):
        assert_same(results, expected)


def tasks(parameters, body, arguments):
    optimised = optimise(traced(function(parameters, body), arguments)[1].function, MACHINE)
    return sum(isinstance(stmt, Task) for stmt in walk(optimised.body.body))


PLANES = {
    "summed": "d = x - tg.sum(x, (2, 3), keepdims=True)\nreturn d * tg.amax(d * x, (2, 3), keepdims=True)",
    "kept": "d = x - tg.amax(x, 1, keepdims=True)\nreturn d * tg.sum(d * d, 1, keepdims=True)",
    "with positions": "return tg.argmax(x.reshape([x.shape[0], x.shape[1], -1]), 2), tg.sum(x * tg.arange(7), (2, 3))",
    "apart": "return tg.sum(x[..., 1:] * x[..., :-1], (2, 3)), tg.sum(x[:, :, ::-1] * x, (0, 2, 3))",
}


@pytest.mark.parametrize("body", PLANES.values(), ids=PLANES)
def test_small_planes(body):
    check_against_numpy("x", body, [[whole_numbers(*shape, 7)] for shape in [(5, 3, 9), (31, 37, 7), (2, 3, 1)]])


def test_small_planes_with_gaps_between_their_rows():
    summed, x = kernel("x", "return tg.sum(x, (1, 2))"), whole_numbers(5, 6, 9)
    for view in x, x[..., :7], x[:, ::2], x[:, ::-1, ::-1], x[:, :0]:
        assert_same(summed(view), view.sum((1, 2)))


PAIRS = {
    "distances": "d = p[:, None] - q\nreturn [tg.sum(d * d, 2)]",
    "forces": "d = p[:, None] - q\nr = tg.sum(tg.abs(d), 2, keepdims=True) + 1\nreturn [tg.sum(d * r, 1)]",
    "nearest": "d = tg.abs(p[:, None] - q)\nreturn tg.argmax(d, 2), tg.amin(tg.sum(d, 2), 0)",
    "returned too": "d = p[:, None] * q\nreturn d, tg.sum(d * d, 2)",
    "counted": "return [tg.sum(p[:, :1] > q[0] + tg.arange(q.shape[1]), 1)]",
}


@pytest.mark.parametrize("body", PAIRS.values(), ids=PAIRS)
def test_pairs_of_short_rows(body):
    calls = [[whole_numbers(n, width), whole_numbers(m, width, seed=1)] for n, m, width in [(67, 71, 3), (83, 65, 3)]]
    check_against_numpy("p, q", body, calls)
    check_every_pass("p, q", body, calls[0])


def test_pairs_never_pass_through_memory():
    assert tasks("p, q", PAIRS["forces"], [whole_numbers(300, 3)] * 2) == 2


def test_pairs_in_tiles():
    body = """
    for i, j in tg.spmd(tg.cdiv(p.shape[0], 8), tg.cdiv(q.shape[0], 64)):
        d = tg.load(p, [i * 8, 0], [8, 4])[:, None] - tg.load(q, [j * 64, 0], [64, 4])[None]
        tg.store(tg.sum(d * d, 2), [i * 8, j * 64], out)
    """
    p, q, out = whole_numbers(11, 3), whole_numbers(70, 3), np.empty((11, 70), np.float32)
    kernel("p, q, out: Mut", body)(p, q, out)
    assert_same(out, np.square(p[:, None] - q).sum(2))


RESULTS = {
    "merged": ("return [(x * 2).reshape([x.shape[0], -1])]", 1),
    "split": ("return [(x * 2).reshape([x.shape[0], 2, -1, x.shape[2]])]", 1),
    "carried": ("y = x + 1\nfor k in range(x.shape[0]):\n    y = y * k + x\nreturn [y]", 1),
    "twice": ("y = x * 2\nreturn y.reshape([-1]), y, y.reshape([2, -1])", None),
    "not all of it": ("y = x * 2\nreturn y[:-1], y[::-1], tg.permute(y, (1, 0, 2))", None),
    "changed afterwards": ("y = x * 2\nz = y + 0\ny += 1\nreturn z, y.reshape([-1]) * 1", None),
}
FILLED = "y = tg.full(x.shape, 1.0)\nfor i in tg.spmd(x.shape[0]):\n    y[i] = x[i]\n"
RESULTS |= {
    "filled": (FILLED + "return [y.reshape([-1, x.shape[2]])]", 2),
    "filled, among others": (FILLED + "return x.shape[1], y.reshape([-1]), y.reshape([2, -1]), y[1:], y[::-1]", None),
    "filled, and returned too": (FILLED + "return y.reshape([-1]), y", None),
    "filled, and changed": (FILLED + "z = y.reshape([-1]).copy()\ny[0] = 7\nreturn z, tg.sum(y)", None),
    "stacked": ("return [tg.concat([x[:, None] * k for k in range(5)], 1).reshape([x.shape[0], -1])]", 5),
}


@pytest.mark.parametrize(("body", "count"), RESULTS.values(), ids=RESULTS)
def test_reshaped_results(body, count):
    check_against_numpy("x", body, [[whole_numbers(*shape)] for shape in [(4, 4, 5), (3, 6, 37)]])
    check_every_pass("x", body, arguments := [whole_numbers(4, 4, 37)])
    assert count is None or tasks("x", body, arguments) == count


def test_a_filled_tensor_is_returned_in_its_last_shape(jit):
    body = FILLED + "return x.shape[0], y.reshape([x.shape[1], 1, -1])"
    x = whole_numbers(3, 6, 37)
    assert_same(jit(function("x", body))(x), [3, x.reshape(6, 1, -1)])


TOTALS = {
    "plain": "return tg.sum(x, 2), tg.amax(x[:, ::-1], 2)",
    "with shared work": "d = x * 2 - x[0, 0]\nreturn tg.sum(d * d, 2), tg.amin(d, 2)",
    "over planes": "return [tg.sum(x[..., None, :] * x[0, :2], (2, 3))]",
    "of pairs": "return [tg.sum(tg.abs(x[0, :37, None] - x[1]), 2)]",
    "into a column": "y = x + 0\ny[..., 0] = tg.sum(y, 2)\nreturn [y]",
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("body", TOTALS.values(), ids=TOTALS)
def test_many_rows_are_reduced_side_by_side(body, arch):
    shapes = (2, 1029, 19), (2, 614, 100), (2, 1031, 7)
    calls = [[whole_numbers(*shape, dtype=dtype)] for shape, dtype in zip(shapes, [np.float32, np.int32, np.float64])]
    check_against_numpy("x", body, calls, arch=arch)


GROUPS = "g = x.reshape([x.shape[0], 3, -1])\ny = (g - tg.row_max(g)).reshape(x.shape)\n"
RESHAPED = {
    "scaled": (GROUPS + "z = y * w[:, None]\nreturn [z * z + x]", 1),
    "stored": (GROUPS + "out[...] = y * w[:, None] + out\nreturn [w + 1]", None),
    "summed too": (GROUPS + "z = y * w[:, None]\nreturn z + 1, tg.sum(z, 0)", None),
    "heads": ("return [tg.permute(x, (1, 0, 2)).reshape([w.shape[0], -1]) * w[:, None]]", 1),
    "uneven": ("return [(x * w[:, None]).reshape([x.shape[2], -1]) + tg.arange(x.shape[2])[:, None]]", None),
}


@pytest.mark.parametrize(("body", "count"), RESHAPED.values(), ids=RESHAPED)
def test_operations_after_a_reshape(body, count):
    shapes, parameters = [(5, 6, 37), (4, 3, 20), (7, 12, 4), (5, 9, 41)], "x, w, out: Mut"
    calls = [[whole_numbers(*shape), whole_numbers(shape[1]), whole_numbers(*shape, seed=1)] for shape in shapes]
    check_against_numpy(parameters, body, calls)
    assert count is None or tasks(parameters, body, calls[0]) == count


POINTS = """
for i in tg.spmd(tg.cdiv(p.shape[0], 64)):
    a = tg.load(p, [i * 64, 0], [64, 3]) * 2
    b = tg.concat([a[:, 1:] * a[:, :2], tg.row_sum(a)])
    for k in range(p.shape[0] % 4):
        b = b * k - a
    tg.store(b - tg.cumsum(a, 1) + tg.col_max(b), [i * 64, 0], out)
"""


@pytest.mark.parametrize("order", "CF")
def test_tiles_of_points(order):
    compiled = kernel("p, out: Mut", POINTS)
    for count in 1, 64, 147:
        p, (out, expected) = np.array(whole_numbers(count, 3), order=order), np.empty((2, count, 3), np.float32)
        compiled(p, out)
        compiled.on("interpret")(p, expected)
        assert_same(out, expected)
