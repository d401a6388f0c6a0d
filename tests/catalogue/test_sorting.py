"""Sorts and selections, against Python's own stable sort."""

import numpy as np
import pytest
from operator_checks import ALL, NUMERIC, assert_same, over, refusals, sample

import tegula as tg


def ordered(x, descending=False, group=None):
    """Values and indices, with NaN the largest. A reversed sort in Python is stable too."""
    indices = np.empty(x.shape, np.int32)
    for at in np.ndindex(x.shape[:-1]):
        row = (x[at].astype(np.float64) if tg.DType(x.dtype).is_float else x[at]).tolist()
        keys = [(True, 0) if value != value else (False, value) for value in row]
        size = group or max(len(row), 1)
        for start in range(0, len(row), size):
            places = range(len(row))[start : start + size]
            indices[at][start : start + size] = sorted(places, key=keys.__getitem__, reverse=descending)
    return np.take_along_axis(x, indices, -1), indices


def largest(x, k):
    return [part[..., :k] for part in ordered(x, True)]


def assert_pair(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_same(*pair, signed_zeros=True)


@pytest.mark.sampled(2)
@over(ALL, *NUMERIC, tg.bool, tg.f8e5m2)
def test_every_dtype_in_both_directions(jit, dtype):
    @jit
    def both(x):
        return tg.sort(x), tg.topk(tg.load(x, [0, 0], [4, 16]), 5)

    x = sample(dtype, shape=(3, 13))
    rising, falling = both(x)
    assert_pair(rising, ordered(x))
    assert_pair(falling, largest(x, 5))


@over(ALL, tg.i16)
def test_every_dtype_at_the_other_level(jit, dtype):
    x = sample(dtype, shape=(3, 13))
    rising, falling = jit(lambda x: (tg.sort(tg.load(x, [0, 0], [4, 16])), tg.topk(x, 5)))(x)
    assert_pair(rising, ordered(x))
    assert_pair(falling, largest(x, 5))


@pytest.mark.parametrize("dtype", [tg.f32, tg.f64], ids=str)
def test_neighbouring_floats_and_nans_of_any_sign(jit, dtype):
    info, bits = dtype.finfo, np.dtype(f"u{dtype.size}")
    edges = np.array([0, info.smallest_subnormal, info.tiny, 1, info.max, np.inf, np.nan], dtype.numpy)
    near = np.concatenate([edges.view(bits), edges.view(bits) + 1]).view(dtype.numpy)
    x = np.random.default_rng(0).permutation(np.concatenate([near, -near, near]))
    with np.errstate(invalid="ignore"):
        assert_pair(jit(lambda x: tg.sort(x, descending=True))(x), ordered(x, True))


def patterns(length):
    rising = np.arange(length, dtype=np.float32)
    dented = np.where(rising == length - 3, 0, rising)
    return np.stack([sample(tg.f32, length, (length,)), rising, -rising, rising * 0, dented, -dented, -(rising // 2)])


def test_every_length_and_order(jit):
    function = jit(lambda x: tg.sort(x))
    for length in 0, 1, 2, 16, 17, 63, 64, 65, 97, 128, 200, 520:
        assert_pair(function(x := patterns(length)), ordered(x))
    assert_pair(function(x := np.zeros((0, 70), np.float32)), ordered(x))


def test_strided_rows_and_more_axes(jit):
    x = sample(tg.i32, shape=(70, 2, 6)).transpose(1, 2, 0)[:, ::2, ::-1]
    assert_pair(jit(lambda x: tg.sort(x))(x), ordered(x))


@pytest.mark.parametrize("dtype", [tg.f32, tg.i64], ids=str)
def test_topk_of_rows_long_enough_to_search_by_groups(jit, dtype):
    function = jit(lambda x: tg.topk(x, 3))
    for length in (150, 199, 1000) if dtype is tg.f32 else (150, 199):
        x = np.nan_to_num(patterns(length), posinf=9, neginf=-9).clip(-1e9, 1e9).astype(dtype.numpy)
        x = np.concatenate([x, sample(dtype, shape=(2, length))])
        assert_pair(function(x), largest(x, 3))


def test_topk_with_a_run_time_k_and_length(jit):
    @jit
    def first(x, length: int, k: int):
        return tg.topk(x[:, :length], k)

    x = sample(tg.f32, shape=(2, 300))
    for length, k in (300, 0), (300, 1), (300, 3), (299, 70), (40, 40), (0, 0):
        assert_pair(first(x, length, k), largest(x[:, :length], k))
    for k in -1, 41:
        with pytest.raises(tg.ShapeError, match=f"largest {k} of 40"):
            first(x, 40, k)


def test_ragged_tiles_in_blocks(jit):
    @jit
    def segments(x, values: tg.Mut[tg.Tensor], indices: tg.Mut[tg.Tensor], best: tg.Mut[tg.Tensor]):
        for i, j in tg.spmd(2, 3):
            part = tg.load(x, [i * 2, j * 100], [2, 100])
            own, places = tg.sort(part)
            tg.store(own, [i * 2, j * 100], values)
            tg.store(places, [i * 2, j * 100], indices)
            tg.store(tg.topk(part, 4)[1], [i * 2, j * 4], best)

    x = sample(tg.f16, shape=(3, 202))
    values, indices, best = np.zeros_like(x), np.zeros(x.shape, np.int32), np.full((3, 12), -1, np.int32)
    segments(x, values, indices, best)
    expected, places = ordered(x, group=100)
    assert_pair([values, indices], [expected, places % 100])
    wanted = [largest(x[:, start : start + 100], 4)[1] for start in (0, 100, 200)]
    assert_same(best, np.concatenate([*wanted, np.full((3, 2), -1, np.int32)], 1))


def test_segments_whose_lengths_only_a_block_knows(jit):
    @jit
    def segments(x, edges, indices: tg.Mut[tg.Tensor], best: tg.Mut[tg.Tensor], ranks: tg.Mut[tg.Tensor]):
        for i in tg.spmd(edges.shape[0] - 1):
            start, end = edges[i], edges[i + 1]
            order = tg.sort(x[start:end], descending=True)[1]
            indices[start:end] = order
            ranks[start:end][order] = tg.cumsum(order >= 0) - 1
            tg.store(tg.topk(tg.load(x[start:end], [0], [300]), 2)[1], [i, 0], best)

    x, edges = sample(tg.f32, shape=(400,)), np.array([0, 0, 1, 18, 130, 400])
    indices, ranks, best = np.zeros(400, np.int32), np.zeros(400, np.int32), np.full((5, 2), -1, np.int32)
    segments(x, edges, indices, best, ranks)
    for start, end, top in zip(edges, edges[1:], best):
        order = ordered(x[start:end], True)[1]
        assert_pair([indices[start:end], ranks[start:end]], [order, np.argsort(order).astype(np.int32)])
        assert top.tolist() == [*order, -1, -1][:2]


@pytest.mark.sampled(3)
@over(ALL, tg.f32, tg.u64)
@pytest.mark.parametrize("on_tiles", [False, True])
def test_sort32_and_mrgsort_make_a_whole_sort(jit, dtype, on_tiles):
    @jit
    def in_two_steps(x):
        values, indices = tg.sort32(tg.load(x, [0, 0], [4, 128]) if on_tiles else x)
        return (values, indices), tg.mrgsort(values, indices, 32)

    for length in 96, 75, 20:
        groups, merged = in_two_steps(x := sample(dtype, length, (3, length)))
        assert_pair(groups, ordered(x, True, 32))
        assert_pair(merged, ordered(x, True))


def test_mrgsort_moves_any_payload_and_checks_its_runs(jit):
    function, payload = jit(lambda x, payload: tg.mrgsort(x, payload, 3)), np.arange(7) / 2
    values, moved = function(np.array([9, 4, 1, 8, 4, 4, 5], np.int8), payload)
    assert (values.tolist(), moved.tolist()) == ([9, 8, 5, 4, 4, 4, 1], [0, 1.5, 3, 0.5, 2, 2.5, 1])
    with pytest.raises(tg.DomainError, match="descending runs of 3"):
        function(np.array([9, 4, 1, 8, 4, 5, 5], np.int8), payload)


def test_a_sort_between_other_operators_and_in_place(jit):
    @jit
    def gaps(x: tg.Mut[tg.Tensor]):
        values, indices = tg.sort(x * 2 - tg.row_max(x))
        x[...] = values + 1
        return values[:, 1:] - values[:, :-1], indices[0]

    x = np.random.default_rng(0).integers(-40, 40, (5, 50)).astype(np.int32)
    values, indices = ordered(x * 2 - x.max(1, keepdims=True))
    assert_pair([*gaps(x), x], [np.diff(values), indices[0], values + 1])


def stretched(x):
    with tg.at():
        tg.sort(tg.arange(8))


def test_refusals(jit):
    table = [
        (lambda x: tg.sort(3), tg.DTypeError, "tensor or a tile"),
        (lambda x: tg.sort(x[0, 0, ...]), tg.ShapeError, "does not exist"),
        (lambda x: tg.sort(x, x[0, 0] > 0), tg.CompileError, "compile time"),
        (lambda x: tg.topk(x, 20), tg.ShapeError, "largest 20 of 19"),
        (lambda x: tg.topk(x, 1.5), tg.DTypeError, "integer"),
        (lambda x: tg.topk(tg.load(x, [0, 0], [2, 8]), 9), tg.ShapeError, "largest 9 of 8"),
        (lambda x: tg.mrgsort(x, x, 0), tg.CompileError, "0 elements"),
        (lambda x: tg.mrgsort(x, x[:, :3], 4), tg.ShapeError, "do not agree"),
        (stretched, tg.CompileError, "set_validshape"),
    ]
    refusals(jit, table, sample(tg.f32))
