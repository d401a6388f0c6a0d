"""`paged_gather`, `gatherb` and `mgather` against plain loops."""

import numpy as np
import pytest
from operator_checks import ALL, NUMBERS, assert_same, over, refusals, sample

import tegula as tg

TABLE = np.int32([4, 0, 2])


def paged(pages, table, positions, pad=None):
    rows = []
    for p in positions.ravel().tolist():
        number, slot = divmod(p, pages.shape[1])
        is_inside = 0 <= number < len(table) and 0 <= table[number] < len(pages)
        rows.append(pages[table[number], slot] if is_inside else np.full(pages.shape[2:], pad, pages.dtype))
    return np.array(rows, pages.dtype).reshape(positions.shape + pages.shape[2:])


@over(ALL, tg.i8, tg.bf16)
def test_paged_gather(jit, dtype):
    @jit
    def look_up(pages, table, at, out: tg.Mut[tg.Tensor]):
        for i in tg.spmd(2):
            tg.store(tg.paged_gather(pages, table, tg.load(at[0], [i * 4], [4])), [i * 4, 0], out)
        return tg.paged_gather(pages, table, at), tg.paged_gather(pages[..., 1], table - 1, at * 2 - 3, pad=True)

    pages, at = sample(dtype, 0, (5, 2, 3, 19))[:, 1], np.int16([[8, 0, 3, 4, 4, 7, 2], [1, 5, 6, 8, 0, 2, 3]])
    out = np.zeros((7, 19), dtype.numpy)
    whole, padded = look_up(pages, TABLE, at, out)
    assert_same(out, paged(pages, TABLE, at[0]))
    assert_same(whole, paged(pages, TABLE, at))
    assert_same(padded, paged(pages[..., 1], TABLE - 1, at * 2 - 3, 1))


def test_paged_gather_checks_positions_and_the_entries_that_it_uses(jit):
    look_up, pages = jit(lambda *operands: tg.paged_gather(*operands)), np.arange(30.0).reshape(5, 3, 2)
    assert look_up(pages, np.int32([4, -1]), np.int32([2, 0])).tolist() == [[28, 29], [24, 25]]
    for table, positions in ([4, 0], [6, 0]), ([4, 0], [0, -1]), ([4, 5], [3, 0]), ([4, -1], [0, 3]):
        with pytest.raises(tg.BoundsError):
            look_up(pages, np.int32(table), np.int32(positions))
    with pytest.raises(tg.BoundsError):
        look_up(pages[:, :0], TABLE, np.int32([0, 0]))


@over(NUMBERS, tg.i32)
def test_gatherb(compare, dtype):
    def blocks(dtype, scale):
        def reference(x, offsets):
            data = x[:4, :16].tobytes()
            rows = [b"".join(data[at * scale :][:32] for at in row) for row in offsets.tolist()]
            return np.array([np.frombuffer(row, dtype.numpy) for row in rows])

        return (lambda x, offsets: tg.gatherb(x[:4, :16], offsets * scale, dtype)), reference

    x, offsets = sample(dtype), np.uint32([[0, 4, 3], [4, 4, 1]])
    compare([blocks(dtype, 8), blocks(tg.i32, 4), blocks(tg.u8, 3), blocks(tg.i64, 8 * dtype.size)], x, offsets)


@over(ALL, tg.f16)
def test_mgather_of_each_dtype(compare, dtype):
    x, at = sample(dtype), np.random.default_rng(0).integers(0, 5, (5, 19))
    table = [(lambda at: tg.mgather(x, at, "elem"), lambda at: x.ravel()[at])]
    compare([*table, (lambda at: tg.mgather(x, at[:, :1]), lambda at: x[at[:, 0]])], at, signed_zeros=True)


@pytest.mark.parametrize("dtype", [tg.i32, tg.u64], ids=str)
def test_mgather(jit, dtype):
    @jit
    def gather(x, index):
        column = tg.load(index, [0, 0], [8, 1])
        made = [tg.mgather(x, tg.cast(column % 5, tg.i8)), tg.mgather(x, index % 95, "elem")]
        for policy in "clamp", "wrap", "zero":
            made += [tg.mgather(x, column.T, gather_oob=policy), tg.mgather(x, index, "elem", policy)]
        return made

    x = sample(tg.f16, 0, (19, 5)).T
    index = np.array([[0, 94], [4, 95], [5, 17], [dtype.high, 3], [-1, -96], [dtype.low, 2]], object)
    index = index % 2**64 if dtype is tg.u64 else index
    rows, flat = index[:, 0], x.ravel()
    expected = [x[(rows % 5).astype(int)], flat[(index % 95).astype(int)]]
    for inside in (lambda at, n: np.clip(at, 0, n - 1)), np.mod, (lambda at, n: np.where((at >= 0) & (at < n), at, n)):
        for source, at in (x, rows), (flat, index):
            expected.append(np.concatenate([source, np.zeros_like(source[:1])])[inside(at, len(source)).astype(int)])
    for number, pair in enumerate(zip(gather(x, index.astype(dtype.numpy)), expected, strict=True)):
        assert_same(*pair, name=f"result {number}")


def test_what_lies_outside_is_refused(jit):
    table = [
        (lambda x, at: tg.mgather(x, at), tg.BoundsError, "index 9"),
        (lambda x, at: tg.mgather(x[:0], at, gather_oob="wrap"), tg.BoundsError, "size 0"),
        (lambda x, at: tg.gatherb(x, at * 4), tg.BoundsError, "byte offset 36"),
        (lambda x, at: tg.gatherb(x, at), tg.BoundsError, "multiple of 4"),
    ]
    refusals(jit, table, np.zeros((2, 8), np.float32), np.uint32([0, 9]))
