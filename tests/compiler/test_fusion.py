"""Fusion and tiling keep NumPy's results, at sizes that take several blocks."""

import itertools

import numpy as np
import pytest
from kernel_tools import NUMPY, assert_same, check_against_numpy, function, kernel, whole_numbers

import tegula as tg

SQUARES = [(whole_numbers(n, n), whole_numbers(n, n, seed=1)) for n in (200, 37)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "body",
    [
        "x[...] = x + x.T * y",
        "x[...] = x - tg.row_max(x * y)",
        "x[...] = x - tg.col_sum(x)",
        "x[...] = x - tg.sum(x)",
        "x[...] = x - tg.row_sum(x).T",
        "x[...] = x - x[:, :1]",
        "x[...] = x - x[:1]",
        "x[...] = x * x[0, 0]",
        "x[...] = y - tg.row_sum(y + x[:, :1])",
        "x[1:] = x[:-1] + 1",
        "x[:, 1:] += x[:, :-1]",
        "x[...] = x[::-1, ::-1]",
        "x[::2] = x[::2] - tg.row_sum(x[::2])",
        "x[0] = x[:, 0]",
        "x[:1] = tg.col_sum(x)",
        "x[:, :1] = tg.col_sum(x).T",
        "x[:, 3] = tg.sum(x * x[:, 3:4], 1)",
        "x[...] = x @ y",
        "x[...] = y @ x + x",
        "x[...] = tg.matmul_acc(x.T, y, y)",
        "x[:3] = x[:3] @ x",
        "x[...] = tg.concat([x[:, 5:], x[:, :5]])",
        "x[...] = tg.concat([x[:, :5], -x[:, 5:]]) * x",
        "x[...] = tg.concat([tg.col_sum(x), x[1:]], 0)",
        "x.reshape(-1)[1:] = x.reshape(-1)[:-1]",
        "x[...] = x.reshape(-1)[::-1].reshape(x.shape)",
        "x[...] = tg.gather(x, tg.cast(y + 2, tg.i32))",
        "t = x * 2; x[...] = y; return t + x",
        "t = tg.cast(x, tg.f64); x[...] = y; return t.T + x",
        "t = tg.row_sum(x); x[...] = y; x += t",
    ],
)
def test_a_store_sees_the_old_values_of_its_target(body):
    check_against_numpy("x: Mut, y", body, SQUARES)


@pytest.mark.parametrize("in_block", [False, True], ids=["tensors", "tiles"])
@pytest.mark.parametrize(
    "step",
    [
        "p, q = q, p",
        "p, q = q + p, p",
        "p = p + p.T",
        "p = (p - tg.row_sum(p)) % 5",
        "p = tg.matmul_acc(p, p, q) % 3",
        "p = tg.matmul_acc(p, q, q); q = -q.T",
        "p = p[::-1] + q",
    ],
)
def test_carried_arrays(step, in_block):
    x, y = whole_numbers(40, 40), whole_numbers(40, 40, seed=1)
    p, q = x.copy(), y.copy()
    for _ in range(3):
        p, q = function("p, q", f"{step}\nreturn p, q", NUMPY)(p, q)
    tiles = f"""
        with tg.at():
            p, q = tg.load(x, [0, 0], [40, 40], pad=0.0), tg.load(y, [0, 0], [40, 40], pad=0.0)
            for _ in range(3):
                {step}
            tg.store(p, [0, 0], x)
            tg.store(q, [0, 0], y)
    """
    tensors = f"p, q = x + 0, y + 0\nfor _ in range(3):\n    {step}\nx[...], y[...] = p, q"
    kernel("x: Mut, y: Mut", tiles if in_block else tensors)(x, y)
    assert_same([x, y], [p, q])


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(1, 4):\n    ws[i][...] = ws[i - 1].T + ws[i]",
        "for i in range(4):\n    ws[order[i]][...] = ws[i][::-1] + 1",
        "for i in range(4):\n    ws[0][...] = ws[i].T + 1",
        "for i in range(4):\n    t = ws[i] * 2\n    ws[order[i]][...] = 0.0\n    ws[3][:1] += tg.col_sum(t)",
    ],
)
def test_items_of_a_list_may_be_one_tensor(body):
    tensors = [whole_numbers(150, 150, seed=seed) for seed in range(4)]
    check_against_numpy("ws: MutList, order", body, [(tensors, np.array([0, 3, 2, 1], np.int32))])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "body",
    [
        "return tg.sum(x), tg.argmax(x)",
        "return tg.row_sum(x), tg.argmax(x, 1)",
        "return tg.col_sum(x), tg.argmax(x, 0)",
        "d = x - tg.row_max(x); return d - tg.row_sum(d % 2)",
        "return x - tg.col_sum(x * x)",
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_long_reductions(body, order):
    calls = [[whole_numbers(*shape)] for shape in [(2, 70_001), (70_001, 3), (300, 1100), (1, 1)]]
    check_against_numpy("x", body, calls, lambda x: x.copy(order))


@pytest.mark.parametrize("axes", [1, (0, 2), (0, 1)])
def test_reductions_of_inner_and_separate_axes(axes):
    calls = [[whole_numbers(*shape)] for shape in [(3, 200, 70), (130, 5, 300), (4, 0, 9), (0, 3, 0)]]
    check_against_numpy("x", f"return tg.sum(x * x, {axes})", calls)


def test_one_function_serves_any_shapes_and_strides():
    shapes = [(50, 40, 3), (1, 40, 3), (50, 1, 3), (50, 40, 1), (0, 40, 3), (1, 1, 1)]
    views = [lambda x: x, np.asfortranarray, np.flip, lambda x: np.repeat(x, 2, 1)[:, ::2]]
    views.append(lambda x: np.broadcast_to(x[:1], x.shape))
    add = kernel("x, y", "return x * 2 + y")
    for shape, view in itertools.product(shapes, views):
        x, y = view(whole_numbers(*shape)), whole_numbers(shape[0], 40, 3, seed=1)
        assert_same(add(x, y), x * 2 + y)


def test_many_shapes_share_a_few_compilations():
    normalise = kernel("x", "d = x - tg.row_max(x)\nreturn d - tg.row_sum(d)")
    for shape in (2 ** np.random.default_rng(0).uniform(0, 9, (1000, 2))).astype(int):
        x = whole_numbers(*shape)
        d = x - x.max(1, keepdims=True)
        assert np.array_equal(normalise(x), d - d.sum(1, keepdims=True))
    assert normalise.compilations <= 5


def test_a_long_column_sum_stays_precise():
    ones = np.broadcast_to(np.float32(1), (2**26, 3))
    np.testing.assert_allclose(kernel("x", "return tg.mean(x, 0)")(ones), 1, rtol=2e-5)


@pytest.mark.parametrize(
    ("line", "count"),
    [("t = tg.concat([t, x], 0)", 64), ("t = tg.concat([t[:, 3:], t[:, :3]]) + 1", 16), ("t, x = x - t, t", 120)],
)
def test_long_programs(line, count):
    check_against_numpy("x", "t = x + 1\n" + f"{line}\n" * count + "return t", [[whole_numbers(9, 20, dtype="i8")]])


def test_an_error_in_a_block_names_its_line():
    body = """
        for i in tg.spmd(rows.shape[0]):
            t = tg.load(x, [0, 0], [1, 64])
            tg.store(t + tg.load(x, [rows[i], 0], [1, 64]), [i, 0], out)
    """
    rows = np.zeros(5000, np.int32)
    rows[4321] = -7
    with pytest.raises(tg.BoundsError, match="-7") as caught:
        kernel("x, rows, out: Mut", body)(whole_numbers(3, 64), rows, np.empty((5000, 64), np.float32))
    assert caught.value.location.line == 4
