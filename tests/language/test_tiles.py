"""A tile is a slice, cut short at the edge; and blocks and tasks run as if in source order."""

import numpy as np
import pytest

import tegula as tg

Out = tg.Mut[tg.Tensor]


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def test_shape_and_capacity(jit):
    @jit
    def sizes(x, i):
        t = tg.load(x, [i, 1], [3, 100])
        return t.shape, t.capacity, t[:, ::2].capacity, tg.row_sum(t).capacity, tg.concat([t, t], 0).capacity

    for i, rows in (0, 3), (4, 1), (9, 0):
        assert sizes(numbered(5, 7), i) == ((rows, 6), (3, 100), (3, 50), (3, 1), (6, 100))


def test_padding_does_not_leak_into_a_reduction(jit):
    @jit
    def variance(x):
        t = tg.load(x, [0], [4])
        return tg.mean((t - tg.mean(t)) ** 2)

    assert variance(numbered(3)) == np.float32(2 / 3)


def test_a_view_bounds_a_segment(jit):
    @jit
    def segment_sums(x, starts, out: Out):
        for s, h in tg.spmd(starts.shape[0] - 1, x.shape[1]):
            tg.store(tg.col_sum(tg.load(x[starts[s] : starts[s + 1], h], [0, 0], [16, 8]))[0], [s, h, 0], out)

    x, starts, out = numbered(20, 2, 5), np.array([0, 3, 3, 19, 20]), np.zeros((4, 2, 5), np.float32)
    segment_sums(x, starts, out)
    np.testing.assert_array_equal(out, [part.sum(0) for part in np.split(x, starts[1:-1])])


def test_a_ragged_sum_names_part_add(jit):
    @jit
    def total(x, combine):
        acc = tg.load(x, [0], [8])
        for i in range(8, x.shape[0], 8):
            acc = combine(acc, tg.load(x, [i], [8]))
        return tg.sum(acc)

    assert total(numbered(24), tg.add) == 300
    assert total(numbered(21), tg.part_add) == 231
    with pytest.raises(tg.ShapeError, match=r"(?s)\[8\] and \[5\].*part_add"):
        total(numbered(21), tg.add)


def test_a_valid_size_of_one_does_not_broadcast(jit):
    with pytest.raises(tg.ShapeError, match=r"\[4\] and \[1\]"):
        jit(lambda x: tg.load(x, [0], [4]) + tg.load(x, [4], [4]))(numbered(5))


def test_partial_operators(jit):
    @jit
    def combine(x, y):
        a, b = tg.load(x, [0, 0], [4, 8]), tg.load(y, [0, 0], [4, 8])
        return tg.part_add(a, b), tg.part_mul(b, a), tg.part_max(a, b), tg.part_min(b, a)

    x, y = numbered(3, 7) - 9, 3 - numbered(2, 5)
    for got, function in zip(combine(x, y), (np.add, np.multiply, np.maximum, np.minimum)):
        expected = x.copy()
        expected[:2, :5] = function(x[:2, :5], y)
        np.testing.assert_array_equal(got, expected)
    with pytest.raises(tg.ShapeError, match="neither"):
        combine(x, numbered(4, 2))


def test_filling_and_narrowing(jit):
    @jit
    def change(x):
        t = tg.load(x, [0, 0], [4, 6])
        return tg.fillpad(t, -1), tg.fillpad(t, 9, axis=0), tg.set_validshape(t, [1, 2]), tg.fillpad(t, 0).reshape(3, 8)

    x = numbered(2, 5)
    whole, tall = np.pad(x, [(0, 2), (0, 1)], constant_values=-1), np.pad(x, [(0, 2), (0, 0)], constant_values=9)
    for got, expected in zip(change(x), (whole, tall, x[:1, :2], np.maximum(whole, 0).reshape(3, 8))):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("valid", "capacity", "wanted", "expected"),
    [
        ((3, 6), (4, 6), (4, 2, 3), (3, 2, 3)),
        ((3, 6), (4, 6), (1, -1, 3, 1, 2), (1, 3, 3, 1, 2)),
        ((1, 5, 1), (1, 8, 1), (8,), (5,)),
        ((2, 3, 5, 4), (2, 3, 8, 4), (6, 8, 2, 2), (6, 5, 2, 2)),
        ((4, 3, 1, 1, 1, 1, 2, 2), (4, 5, 1, 1, 1, 1, 2, 2), (1, 1, 1, 2, 2, 5, 4), (1, 1, 1, 2, 2, 3, 4)),
        ((2, 0), (2, 0), (0, 7), (0, 7)),
    ],
)
def test_a_reshape_needs_only_the_axes_that_change_to_be_valid(jit, valid, capacity, wanted, expected):
    reshape = jit(lambda x: tg.load(x, [0] * x.ndim, capacity).reshape(wanted))
    np.testing.assert_array_equal(reshape(numbered(*valid)), numbered(*expected), strict=True)


def test_a_reshape_of_a_ragged_axis_names_fillpad(jit):
    with pytest.raises(tg.ShapeError, match=r"(?s)only \[3, 5\] is valid.*fillpad"):
        jit(lambda x: tg.load(x, [0, 0], [4, 6]).reshape(4, 2, 3))(numbered(3, 5))


def stored(jit, make, x, *extra):
    """The valid region of the tile that `make` gives inside a block."""

    @jit
    def program(x, out: Out, extra):
        with tg.at():
            tg.store(make(tg.load(x, [0, 0], [4, 6]), *extra), [0, 0], out)

    program(x, out := np.full((12, 16), np.nan, np.float32), extra)
    valid = ~np.isnan(out)
    return out[: valid[:, 0].sum(), : valid[0].sum()]


def carried(t, n):
    acc = tg.full([4, 6], 1.0)
    for _ in range(n):
        acc = acc + t
    return acc


def starts_as_a_number(t, n):
    acc = 0
    for _ in range(n):
        acc += t
    return acc


X = numbered(3, 5)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda t: tg.full([4, 6], 2.0), np.full((4, 6), 2)),
        (lambda t: t * tg.full([4, 6], 2.0), X * 2),
        (lambda t: t + tg.cast(tg.arange(6), tg.f32), X + np.arange(5)),
        (lambda t: t + tg.arange(8)[2:6, None], X + np.arange(2, 5)[:, None]),
        (lambda t: t * tg.arange(4).reshape(-1, 1), X * np.arange(3)[:, None]),
        (lambda t: tg.where(tg.tri([4, 6]), t, 0), np.tril(X)),
        (lambda t: tg.row_sum(t) + tg.full([4, 6], 0.0), X.sum(1, keepdims=True) + np.zeros(6)),
        (lambda t: t @ tg.full([6, 6], 1.0) + t, X.sum(1, keepdims=True) + X),
        (lambda t: tg.part_add(tg.full([4, 6], 0.0), t), np.pad(X, [(0, 1), (0, 1)])),
        (lambda t: tg.concat([t, tg.full([4, 2], 0.0), t]), np.hstack([X, np.zeros((3, 2)), X])),
        (lambda t: tg.row_sum(tg.set_validshape(tg.full([4, 6], 1.0), [2, 3])), [[3], [3]]),
    ],
)
def test_stretching(jit, make, expected):
    assert stored(jit, make, X).tolist() == np.asarray(expected).tolist()


def test_stretching_survives_loops(jit):
    assert stored(jit, carried, X, 2).tolist() == (1 + 2 * X).tolist()
    assert stored(jit, carried, X, 0).tolist() == np.ones((4, 6)).tolist()
    assert stored(jit, starts_as_a_number, X, 3).tolist() == (3 * X).tolist()


def test_a_tile_is_a_value(jit):
    @jit
    def change(x: Out):
        t = tg.load(x, [0], [8])
        same, part = t, t[1:]
        x[...] = 0
        t += 1
        t[1] = 50
        t[2:] *= 2
        return same, part, t

    assert [t.tolist() for t in change(numbered(3))] == [[1, 2, 3], [2, 3], [2, 50, 8]]


def test_a_tensor_meets_a_tile(jit):
    add = jit(lambda x, bias: tg.load(x, [0, 0], [4, 8]) + bias)
    for bias in numbered(5), numbered(3, 5), numbered(1, 5), numbered(3, 1):
        np.testing.assert_array_equal(add(X, bias), X + bias)
    with pytest.raises(tg.ShapeError):
        add(X, numbered(8))


def test_tile_code_outside_any_task(jit):
    @jit
    def row_sums(x):
        acc = tg.full([3, 1], 0.0)
        for k in range(0, x.shape[1], 2):
            acc = acc + tg.row_sum(tg.load(x, [0, k], [3, 2]))
        return acc

    assert row_sums(X).tolist() == X.sum(1, keepdims=True).tolist()


def test_a_block_sees_its_own_stores(jit):
    @jit
    def double(x, scratch: Out, n):
        for i in tg.spmd(x.shape[0] // 8):
            tg.store(tg.load(x, [i * 8, 0], [8, 256]), [i * 8, 0], scratch)
            for _ in range(n):
                tg.store(tg.load(scratch, [i * 8, 0], [8, 256])[::-1] * 2, [i * 8, 0], scratch)

    x, scratch = numbered(64, 256), np.zeros((64, 256), np.float32)
    double(x, scratch, 4)
    np.testing.assert_array_equal(scratch, x * 16)


def test_tasks_follow_one_another_through_any_view(jit):
    def pipeline(x: Out, y: Out):
        n = x.shape[0]
        for _ in range(3):
            for i in tg.spmd(n):
                y[i] = x[n - 1 - i] + 1
            for j in tg.spmd(n):
                x.T[j] = y[j, ::-1] * 2
            for i in tg.spmd(n * n // 64):
                y.reshape(-1)[i * 64 : (i + 1) * 64] -= x[0, 0]

    x, y = numbered(96, 96), np.zeros((96, 96), np.float32)
    expected = x.copy()
    for _ in range(3):
        last = expected[::-1] + 1
        expected = last[:, ::-1].T * 2
    jit(pipeline)(x, y)
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(y, last - expected[0, 0])


def test_kinds_of_task(jit):
    @jit
    def tasks(count: Out, out: Out):
        with tg.at() as first:
            count[0] += 2
        with tg.spmd(count[0], 2, deps=[first]) as second:
            out[tg.get_block_idx()] = tg.get_block_num()
        for i in tg.spmd(out.shape[0], deps=[first, second]):
            if i % 3:
                continue
            out[i] += 100
        for _ in tg.spmd(0):
            out[...] = -1

    out = np.zeros(8, np.int32)
    tasks(np.ones(1, np.int32), out)
    assert out.tolist() == [106, 6, 6, 106, 6, 6, 100, 0]


def test_tensor_operators_inside_a_block(jit):
    @jit
    def normalise(x, w, out: Out):
        for b in tg.spmd(x.shape[0]):
            y = x[b] @ w
            y -= tg.row_max(y)
            out[b] = y

    x, w, out = numbered(3, 4, 5), numbered(5, 6), np.zeros((3, 4, 6), np.float32)
    normalise(x, w, out)
    np.testing.assert_array_equal(out, x @ w - (x @ w).max(-1, keepdims=True))


def test_an_error_in_one_block_ends_the_call(jit):
    @jit
    def lookup(table, at, out: Out):
        for i in tg.spmd(at.shape[0]):
            out[i] = table[at[i]]

    at, out = np.zeros(500, np.int64), np.zeros(500, np.float32)
    at[333] = 4
    with pytest.raises(tg.BoundsError, match="index 4 is outside axis 0, of size 4"):
        lookup(numbered(4), at, out)
    lookup(numbered(5), at, out)
    assert out.sum() == 504
