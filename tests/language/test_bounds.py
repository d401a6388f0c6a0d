"""No offset, bound, step or index takes a view outside its tensor: the result is NumPy's, or an error."""

import itertools
import math

import numpy as np
import pytest
from layouts import laid_out, only_its_elements_changed

import tegula as tg

LOW, HIGH = -(2**63), 2**63 - 1
NUMBERS = [LOW, LOW + 3, -(2**32), -9, -1, 0, 1, 4, 5, 6, 2**31, 2**32 + 1, 2**48, 2**62, HIGH - 3, HIGH]
PAIRS = list(itertools.product(NUMBERS, repeat=2))
Out = tg.Mut[tg.Tensor]


def numbered(*shape):
    return laid_out(np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape), "dense")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("step", [1, 3, -1, -2, 2**62, LOW])
def test_run_time_slice_bounds(jit, step):
    @jit
    def cut(x, out: Out, start, stop):
        out[start:stop:step] = -x[start:stop:step]
        return x[start:stop:step]

    for size, (start, stop) in itertools.product([0, 5], PAIRS):
        (x, _), (out, memory) = numbered(size), numbered(size)
        if size and min(start, stop) < 0:
            with pytest.raises(tg.BoundsError, match="negative"):
                cut(x, out, start, stop)
        else:
            expected = x.copy()
            expected[start:stop:step] *= -1
            assert cut(x, out, start, stop).tolist() == x.tolist()[start:stop:step]
            assert out.tolist() == expected.tolist()
        assert only_its_elements_changed(out, memory)


@pytest.mark.parametrize("tile", [False, True])
def test_constant_slices(tile):
    bounds = [None, -(10**30), -6, -5, -2, 0, 1, 4, 5, 10**30]
    for step in None, 2, -1, -3:
        cuts = [slice(start, stop, step) for start in bounds for stop in bounds]

        @tg.jit
        def cut(x, cuts: tg.Const[tuple]):
            whole = tg.load(x, [0], [6]) if tile else x
            return [whole[each] for each in cuts], [whole[each].capacity[0] if tile else 6 for each in cuts]

        for size in range(7):
            x = np.arange(size)
            parts, capacities = cut.on("interpret")(x, cuts)
            assert [part.tolist() for part in parts] == [x.tolist()[each] for each in cuts]
            assert all(len(part) <= capacity for part, capacity in zip(parts, capacities))


def test_load_and_store_offsets(jit):
    @jit
    def copy(x, out: Out, i, j):
        with tg.at():
            tg.store(tg.load(x, [i, j], [4, 8]), [j, i], out)

    for i, j in PAIRS:
        (x, _), (out, memory) = numbered(5, 6), numbered(5, 6)
        if min(i, j) < 0:
            with pytest.raises(tg.BoundsError, match="negative"):
                copy(x, out, i, j)
        else:
            tile, expected = x[i:, j:][:4, :8], x.copy()
            rows, columns = np.minimum(tile.shape, expected[j:, i:].shape)
            expected[j:, i:][:rows, :columns] = tile[:rows, :columns]
            copy(x, out, i, j)
            assert out.tolist() == expected.tolist()
        assert only_its_elements_changed(out, memory)


def test_padded_loads(jit):
    load = jit(lambda x, i, j: tg.load(x, [i, j], [3, 12], pad=-1))
    x, _ = numbered(5, 6)
    for i, j in PAIRS:
        expected = [[x[r, c] if 0 <= r < 5 and 0 <= c < 6 else -1 for c in range(j, j + 12)] for r in range(i, i + 3)]
        assert load(x, i, j).tolist() == expected


@pytest.mark.parametrize(
    "access",
    [
        lambda x, i: x[i, 2],
        lambda x, i: x[i][2],
        lambda x, i: tg.read(x, [i, 2]),
        lambda x, i: tg.load(x, [i, 2], [4])[0],
        lambda x, i: tg.load(x, [0, 0], [8, 8])[i, 2],
        lambda x, i: tg.gather_row(x, tg.full([2], i, tg.i64))[1, 2],
        lambda x, i: tg.gather(x, tg.full([1, 6], i, tg.i64), 0)[0, 2],
        lambda x, i: (x[0, 2], x[1, 2], x[2, 2], x[3, 2], x[4, 2])[i],
    ],
)
def test_indices(jit, access):
    x, compiled = numbered(5, 6)[0], jit(access)
    for i in NUMBERS:
        if 0 <= i < 5:
            assert compiled(x, i) == x[i, 2]
        else:
            with pytest.raises(tg.BoundsError, match=f"index {i} is outside"):
                compiled(x, i)


def test_an_index_that_wraps_round_is_checked_as_it_is(jit):
    element = jit(lambda x, i: x[i * 4 + 1])
    x, _ = numbered(5)
    assert element(x, 2**62) == x[1]
    with pytest.raises(tg.BoundsError):
        element(x, 2**61)


def test_gathers_by_unsigned_indices_and_from_nothing(jit):
    gather, padded = jit(lambda x, at: tg.gather(x, at)), jit(lambda x, at: tg.gather(x, at, pad=-1))
    x, at = numbered(5)[0], np.array([1, 2**63, 2**64 - 1], np.uint64)
    assert padded(x, at).tolist() == [2, -1, -1]
    assert padded(x[:0], at).tolist() == [-1, -1, -1]
    assert gather(x[:0], at[:0]).tolist() == []
    for source, index in (x, at), (x[:0], at[:1]):
        with pytest.raises(tg.BoundsError):
            gather(source, index)


def test_windows_and_valid_shapes(jit):
    window = jit(lambda x, start, size: tg.slice(x, [start], [size]))
    narrowed = jit(lambda x, start, size: tg.set_validshape(tg.load(x, [start], [8]), [size]))
    x, _ = numbered(5)
    for start, size in PAIRS:
        if start >= 0 and 0 <= start + size <= HIGH:
            assert window(x, start, size).tolist() == x.tolist()[start : start + size]
        else:
            with pytest.raises(tg.BoundsError):
                window(x, start, size)
        if start >= 0 and 0 <= size <= len(x[start:]):
            assert narrowed(x, start, size).tolist() == x[start:][:size].tolist()
        else:
            with pytest.raises((tg.BoundsError, tg.ShapeError)):
                narrowed(x, start, size)


def test_reshapes_whose_sizes_overflow(jit):
    reshape = jit(lambda x, m, n: x.reshape(m, n)[m - 1, n - 1])
    x, _ = numbered(4)
    for m, n in [*PAIRS, (2**62 + 1, 4), (2, 2), (-2, -2)]:
        if m * n == 4 and m > 0:
            assert reshape(x, m, n) == 4
        else:
            with pytest.raises(tg.ShapeError):
                reshape(x, m, n)


@pytest.mark.parametrize("shape", [(-1, 4), (2**32, 2**32), (HIGH, 1), (LOW, LOW), (2**24, 2**24)])
def test_impossible_tensors(jit, shape):
    with pytest.raises((tg.ShapeError, tg.ResourceError)):
        jit(lambda m, n: tg.full([m, n], 1.0))(*shape)


@pytest.mark.parametrize("size", [2**22, 2**32, 2**48])
def test_broadcasts_that_no_memory_can_hold(jit, size):
    x = np.broadcast_to(np.float32(1), size)
    with pytest.raises((tg.ShapeError, tg.ResourceError)):
        jit(lambda x: x[:, None, None] + x[:, None] + x)(x)


def test_joins_past_the_limit(jit):
    with pytest.raises(tg.ShapeError, match="limit"):
        jit(lambda x: tg.concat([x, x])[-1])(np.broadcast_to(np.float32(1), 2**48))


def test_grids(jit):
    @jit
    def mark(out: Out, m, n):
        for i, j in tg.spmd(m, n):
            out[i, j] = 0

    out, _ = numbered(2, 2)
    for m, n in (0, 2**40), (LOW, 5), (-1, -1):
        mark(out, m, n)
    assert out.all()
    for m, n, error in (2**32, 2**32, tg.ShapeError), (HIGH, 1, tg.ShapeError), (3, 2, tg.BoundsError):
        with pytest.raises(error):
            mark(out, m, n)


def test_ranges(jit):
    @jit
    def walk(start, stop, step):
        count, last = 0, 0
        for i in range(start, stop, step):
            count, last = count + 1, i
            if count == 6:
                break
        return count, last

    for (start, stop), step in itertools.product(PAIRS, [1, -1, 3, 2**62, -(2**62), HIGH, LOW]):
        first = list(range(start, stop, step)[:6])
        assert walk(start, stop, step) == (len(first), first[-1] if first else 0)
    length = jit(lambda stop: (len(range(3, stop, 2)), len(range(stop, 3))))
    for stop in NUMBERS[2:]:
        assert length(stop) == (len(range(3, stop, 2)), len(range(stop, 3)))


@pytest.mark.parametrize(
    "combine",
    [
        lambda one, many, tile: tg.where(one > 0, many, tile),
        lambda one, many, tile: tg.matmul_acc(tile[:, None, None], one[:, None, None], many[:, None, None]),
    ],
)
def test_a_short_tensor_cannot_meet_a_tile_by_way_of_a_long_one(jit, combine):
    x, compiled = np.ones(8, np.float32), jit(lambda x, m, n: combine(x[:m], x[:n], tg.load(x, [0], [8])))
    assert len(compiled(x, 8, 8)) == 8
    with pytest.raises(tg.ShapeError):
        compiled(x, 1, 8)


def test_an_empty_tile_does_not_broadcast(jit):
    add = jit(lambda x, i: tg.load(x, [0], [4]) + tg.load(x, [i], [1]))
    assert add(np.arange(4), 3).tolist() == [3, 4, 5, 6]
    with pytest.raises(tg.ShapeError):
        add(np.arange(4), 4)


def test_offsets_past_32_bits(jit, target, pytestconfig):
    if target == "cuda" and not pytestconfig.option.full:
        pytest.skip("it copies 2 GiB each way, so it needs --full")

    @jit
    def fill(out: Out, first):
        for i in tg.spmd(out.shape[0] - first):
            tg.store(tg.full([32768], 7, tg.u8), [first + i, 0], out)

    out = np.zeros((65537, 32768), np.uint8)  # only the pages that are touched take memory
    fill(out, 65535)
    assert (out[-2:] == 7).all()
    assert not out[:2].any() and not out[-3].any()
