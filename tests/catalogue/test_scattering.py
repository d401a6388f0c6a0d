"""Scatters and atomics, against loops in Python."""

import inspect

import numpy as np
import pytest
from operator_checks import ALL, NUMERIC, assert_same, over, refusals, sample, tile

import tegula as tg

Mut = tg.Mut[tg.Tensor]
COMBINE = {None: lambda old, new: new, "add": np.add, "max": np.maximum, "min": np.minimum}


def indices(size, *shape, dtype=np.int32):
    return np.random.default_rng([size, *shape]).integers(0, size, shape).astype(dtype)


def scattered(x, index, src, axis):
    out = x.copy()
    for at in np.ndindex(index.shape):
        out[(*at[:axis], index[at], *at[axis + 1 :])] = src[at]
    return out


def updated(x, rows, src, atomic=None, mask=True):
    out, src = x.copy(), np.broadcast_to(src, rows.shape + x.shape[1:])
    with np.errstate(all="ignore"):
        for at in zip(*np.nonzero(np.broadcast_to(mask, rows.shape))):
            out[rows[at]] = COMBINE[atomic](out[rows[at]], src[at])
    return out


def addable(dtype, seed, shape):
    """Floats among these add up exactly in any order, NaN and the infinities included."""
    x = sample(dtype, seed, shape)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(x) < 100, np.round(x), x * np.inf).astype(x.dtype) if dtype.is_float else x


@pytest.mark.sampled(2)
@over(ALL, tg.bool, tg.i8, tg.bf16, tg.f32, tg.u64)
def test_scatter_keeps_the_last_duplicate(jit, dtype):
    @jit
    def each_way(x, down, across, src):
        tensors = tg.scatter(x, down, src, 0), tg.scatter(x, across, src)
        return *tensors, tg.scatter(tile(x), tile(down), tile(src), 0), tg.scatter(tile(x), tile(across), tile(src))

    x, src, down, across = sample(dtype), sample(dtype, 1), indices(5, 5, 19, dtype=np.uint8), indices(19, 5, 19)
    before, expected = x.copy(), [scattered(x, down, src, 0), scattered(x, across, src, 1)] * 2
    for got, wanted in zip([*each_way(x, down, across, src), x], [*expected, before], strict=True):
        assert_same(got, wanted, signed_zeros=True)


def test_scatter_broadcasts_and_makes_one_hot_tiles(jit):
    @jit
    def one_hot(labels, x, out: Mut):
        for i in tg.spmd(2):
            rows = tg.load(labels, [i * 4, 0], [4, 1])
            tg.store(tg.scatter(tg.full([4, 6], 0.0), rows, 1.0), [i * 4, 0], out)
        return tg.scatter(x, labels[None, :, 0], x[:, :1])

    labels, x, out = indices(6, 7, 1), sample(tg.f32, shape=(3, 6)), np.ones((7, 6), np.float32)
    got = one_hot(labels, x, out)
    assert_same(out, np.eye(6, dtype=np.float32)[labels[:, 0]])
    assert_same(got, np.where(np.isin(np.arange(6), labels), x[:, :1], x))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("atomic", COMBINE)
def test_rows_of_every_rank(jit, atomic):
    @jit
    def update(x: Mut, rows, src):
        tg.scatter_update(x, rows, src, atomic)

    for places, count in (
        ((6,), (40,)),
        ((6,), (0,)),
        ((0,), (0,)),
        ((6, 21), (9,)),
        ((6, 0), (9,)),
        ((4, 2, 3), (2, 5)),
    ):
        x, rows, src = addable(tg.f32, 0, places), indices(places[0], *count), addable(tg.f32, 1, count + places[1:])
        expected = updated(x, rows, src, atomic)
        update(x, rows, src)
        assert_same(x, expected)


def test_subscripts_write_rows_of_tensors_and_copies_of_tiles(jit):
    @jit
    def assign(x: Mut, rows):
        old = tile(x)
        new = old
        new[tg.load(rows, [0], [4])] = -1
        x.T[1:][rows] = x.T[:3]  # through a view, from memory that it overwrites
        return old, new

    x, rows = sample(tg.i16), np.array([2, 0, 1])
    before, expected = x.copy(), x.copy()
    expected.T[1:][rows] = before.T[:3]
    for got, wanted in zip([*assign(x, rows), x], [before, updated(before, rows, -1), expected], strict=True):
        assert_same(got, wanted)


@over([*NUMERIC, tg.bool], tg.i32)
@pytest.mark.parametrize("atomic", [None, "add"])
def test_mscatter_ignores_what_its_mask_leaves_out(jit, atomic, dtype):
    @jit
    def masked(src, index, flat: Mut, wide: Mut):
        with tg.at():
            own = tile(index)
            tg.mscatter(tile(src), own, flat, (own >= 0) & (own < 7), atomic)
        tg.mscatter(src, index[:, 0], wide, (index[:, 0] >= 0) & (index[:, 0] < 7), atomic)

    src, index = addable(dtype, 0, (5, 19)), np.where(indices(2, 5, 19), indices(7, 5, 19), sample(tg.i64))
    flat, wide, inside = addable(dtype, 1, (7,)), addable(dtype, 2, (7, 19)), (index >= 0) & (index < 7)
    expected = updated(flat, index, src, atomic, inside), updated(wide, index[:, 0], src, atomic, inside[:, 0])
    masked(src, index, flat, wide)
    assert_same(flat, expected[0])
    assert_same(wide, expected[1])


def test_stretching_rows_take_the_length_of_their_source(jit):
    @jit
    def spaced(src, out: Mut):
        with tg.at():
            tg.scatter_update(out, tg.arange(8) * 2, tg.load(src, [0], [8]))

    spaced(np.arange(1, 4), out := np.zeros(5, np.int64))
    assert out.tolist() == [1, 0, 2, 0, 3]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [*NUMERIC, tg.bool], ids=str)
def test_atomics_of_every_dtype_between_blocks(jit, dtype):
    @jit
    def combine(x, rows, dense: Mut, sparse: Mut):
        for i in tg.spmd(x.shape[0]):
            part = tg.load(x, [i, 0], [24])
            for k, atomic in enumerate(["add", "max", "min"]):
                tg.store(part, [k, 0], dense, atomic=atomic)
                tg.scatter_update(sparse[k], tg.load(rows, [i, 0], [24]), part, atomic)

    x, rows, dense, sparse = (
        addable(dtype, 0, (3, 19)),
        indices(9, 3, 19),
        *(addable(dtype, 1, (3, n)) for n in (19, 9)),
    )
    kinds = list(enumerate(["add", "max", "min"]))
    every = [updated(dense[k : k + 1], np.zeros(3, int), x, atomic)[0] for k, atomic in kinds]
    some = [updated(sparse[k], rows, x, atomic) for k, atomic in kinds]
    combine(x, rows, dense, sparse)
    assert_same(dense, np.stack(every))
    assert_same(sparse, np.stack(some))


@pytest.mark.parametrize("in_block", [False, True])
def test_write_returns_the_old_value(jit, in_block):
    def steps(x, olds):
        olds[0] = tg.write(x, [0], 1.5, atomic="add")
        olds[1] = tg.write(x, [0], 9, atomic="max")
        olds[2] = tg.write(x, [0], float("nan"), atomic="min")
        olds[3] = tg.write(x, [0], 20, atomic="max")
        tg.write(x, [1], 60000, atomic="add")

    @jit
    def run(x: Mut, olds: Mut):
        if in_block:
            with tg.at():
                steps(x, olds)
        else:
            steps(x, olds)

    run(x := np.array([2, 60000], np.float16), olds := np.zeros(4))
    assert_same(olds, [2, 3.5, 9, np.nan])
    assert_same(x, np.array([np.nan, np.inf], np.float16))


def test_fp8_atomics_saturate(jit):
    @jit
    def add(x: Mut):
        for _ in tg.spmd(3):
            tg.write(x, [0], 256.0, atomic="add")

    add(x := np.zeros(1, tg.f8e4m3fn.numpy))
    assert x[0] == 448


def test_contended_atomics_lose_nothing(jit, target):
    @jit
    def contend(bins, tickets: Mut, taken: Mut, sums: Mut, counts: Mut, highest: Mut):
        for i in tg.spmd(bins.shape[0]):
            own = tg.load(bins, [i, 0], [8])
            tg.scatter_update(sums, own, 1.0, "add")
            tg.scatter_update(counts, own, 1, "add")
            tg.write(highest, [i % 2], i, atomic="max")
            taken[i] = tg.write(tickets, [0], 1, atomic="add")

    blocks = 400_000 if target == "cpu" else 12
    bins, taken = indices(5, blocks, 8), np.zeros(blocks, np.int64)
    sums, counts, highest = np.zeros(5, np.float32), np.zeros(5, np.uint8), np.zeros(2)
    contend(bins, np.zeros(1, np.int32), taken, sums, counts, highest)
    expected = np.bincount(bins.ravel(), minlength=5)
    assert_same(np.sort(taken), np.arange(blocks))
    assert (sums.tolist(), counts.tolist()) == (expected.tolist(), (expected % 256).tolist())
    assert highest.tolist() == [blocks - 2, blocks - 1]


def by_subscript(x: Mut, index):
    x[index] = 1


def by_copy(x: Mut, index):
    return tg.scatter(x, index, 1)


def by_atomics(x: Mut, index):
    for _ in tg.spmd(1):
        tg.mscatter(1, tg.load(index, [0], [8]), x, tg.load(index, [0], [8]) != 2, "add")


def by_element(x: Mut, index):
    tg.write(x, [index[1]], 1, atomic="add")


@pytest.mark.parametrize("function", [by_subscript, by_copy, by_atomics, by_element])
def test_a_bad_index_raises_at_its_line_and_touches_nothing(jit, function):
    compiled, (lines, start) = jit(function), inspect.getsourcelines(function)
    for size, bad in (4, 4), (4, -1), (4, 2**32), (4, 2**63 - 1), (4, -(2**63)), (0, 0):
        memory = np.zeros(12, np.int32)
        with pytest.raises(tg.BoundsError, match=f"of size {size}") as caught:
            compiled(memory[4 : 4 + size], np.array([0, bad, 0]))
        assert caught.value.location.line == start + len(lines) - 1
        assert not memory.any()


def test_refusals(jit):
    table = [
        (lambda x, rows: tg.scatter_update(x, rows, 1), tg.BorrowError, "Mut"),
        (lambda x, rows: tg.write(x, [0, 0], 1, "add"), tg.BorrowError, "Mut"),
        (lambda x, rows: tg.scatter_update(tile(x), rows, 1), tg.DTypeError, "a tile is a value"),
        (lambda x, rows: tg.scatter_update(x + 0, rows, 1, "mul"), tg.CompileError, '"add", "max"'),
        (lambda x, rows: tg.scatter_update(x + 0, rows, x), tg.ShapeError, "cannot write"),
        (lambda x, rows: tg.scatter_update(x + 0, rows * 1.0, 1), tg.DTypeError, "must be integers"),
        (lambda x, rows: tg.scatter_update(x + 0, rows, 0.5), tg.DTypeError, "silently"),
        (lambda x, rows: tg.scatter(x, rows, 1), tg.ShapeError, "as many axes"),
        (lambda x, rows: tg.scatter(x, rows[:, None], 1), tg.ShapeError, "do not agree"),
        (lambda x, rows: tg.mscatter(1, rows, x + 0, rows), tg.DTypeError, "must be bool"),
    ]
    refusals(jit, table, sample(tg.i32), indices(5, 3))
