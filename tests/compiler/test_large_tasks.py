"""Tasks that outgrow the caches: their stores pass the caches by, and their tiles run row by row."""

import numpy as np
import pytest
import torch
from kernel_tools import assert_same, kernel

from tegula.runtime.native.bypassing import PATIENCE
from tegula.targets.cpu.machines import cpu_machine


def counting(*shape, dtype=np.float32):
    return np.resize(np.arange(251, dtype=dtype), shape)


def test_streamed_stores_keep_to_their_rows():
    both = kernel("x, a: Mut, b: Mut", "y = x[:, 1:] - x[:, :-1]\na[...] = y * 2\nb[...] = y > 0")
    x, b = counting(2000, 3004), np.zeros((2000, 3009), bool)
    for start in 0, 1, 12:  # bytes
        a = np.zeros(2000 * 3005 * 4 + start, np.uint8)[start:].view(np.float32).reshape(2000, 3005)
        both(x, *(views := (a[:, 1:-1], b[:, 3:-3])))
        assert np.array_equal(a, np.pad(np.diff(x) * 2, [(0, 0), (1, 1)]))
        assert np.array_equal(b, np.pad(np.diff(x) > 0, [(0, 0), (3, 3)]))
    assert ("stream base" in both.compile(x, *views).text("loops")) == cpu_machine("host").has("avx2")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("out[...] = x", lambda x: x),
        ("out[...] = x[:, ::-1]", lambda x: x[:, ::-1]),
        (
            "y = x * 2\nout[...] = y - tg.row_max(y - tg.row_min(y))",
            lambda x: 2 * (x - np.ptp(x, 1, keepdims=True)),
        ),
    ],
)
def test_a_task_that_about_fills_the_cache_tries_both_kinds_of_store(body, expected):
    tried, x, whole = kernel("x, out: Mut", body), counting(3000, 1001), np.zeros((3000, 1004), np.float32)
    right = np.pad(expected(x), [(0, 0), (1, 2)])
    for _ in range(3 * PATIENCE):
        whole[...] = 0
        tried(x, whole[:, 1:-2])
        assert np.array_equal(whole, right)
    assert ("trial with" in tried.compile(x, whole[:, 1:-2]).text("loops")) == cpu_machine("host").has("avx2")


@pytest.mark.parametrize(("dtype", "channels"), [(np.int16, 32), (np.int16, 80), (np.float32, 64)])
def test_short_rows_that_change_their_order(dtype, channels):
    swapped = kernel("x", "return tg.permute(x, [1, 0, 2])")
    x = counting((1 << 24) // (11 * channels * np.dtype(dtype).itemsize) + 1, 11, channels, dtype=dtype)
    for turn in range(2 * PATIENCE):
        x[..., turn] += 1  # so that a result's old memory cannot pass for it
        assert np.array_equal(swapped(x), x.transpose(1, 0, 2))
    assert "prefetch base=x" in swapped.compile(x).text("loops")


@pytest.mark.parametrize("width", [70, 1001])
def test_rows_that_are_gathered_from_afar(width):
    """The index of a later row is read for a prefetch."""
    chosen, x = kernel("x, rows", "return tg.gather_row(x, rows) + 1"), counting(6_000_000 // width, width)
    for count in 1, 17, len(x):
        rows = np.random.default_rng(count).integers(len(x), size=count)
        assert_same(chosen(x, rows), x[rows] + 1)
    assert "prefetch" in chosen.compile(x, rows).text("loops")


def test_a_sum_of_no_gathered_rows_reads_no_index():
    total, x = kernel("x, rows", "return tg.sum(tg.gather_row(x, rows), 0)"), counting(6000, 1001)
    assert_same(total(torch.from_numpy(x), torch.empty(0, dtype=torch.int64)), np.zeros(1001))  # at a null address
    assert_same(total(x, np.array([5999, 0, 7])), x[[5999, 0, 7]].sum(0))


STENCIL = """
for i, j in tg.spmd(tg.cdiv(x.shape[0], 16), tg.cdiv(x.shape[1], 64)):
    t = tg.cast(tg.load(x, [i * 16 - {back}, j * 64 - {back}], [18, 66], pad=7), tg.f32)
    down = t[2:] - t[:-2]
    tg.store(down[:, :-2] + 2 * down[:, 2:], [i * 16, j * 64], out)
"""


@pytest.mark.parametrize("back", [0, 1])
def test_stencils_in_narrow_tiles(back):
    stencil = kernel("x, out: Mut", STENCIL.format(back=back))
    for shape in (613, 901), (624, 896):
        stencil(x := counting(*shape, dtype=np.uint8), out := np.empty(shape, np.float32))
        t = np.pad(x, (back, 2 - back), constant_values=7).astype(np.float32)
        assert_same(out, (t[2:] - t[:-2])[:, :-2] + 2 * (t[2:] - t[:-2])[:, 2:])


def test_a_loop_prefetches_the_narrow_tiles_of_its_later_steps():
    body = """
    for i, j in tg.spmd(tg.cdiv(out.shape[0], 8), tg.cdiv(out.shape[1], 64)):
        total = tg.full([8, 64], 0)
        for t in range(x.shape[0]):
            total += tg.cast(tg.load(x, [t, i * 8, j * 64], [8, 64]), tg.i32)
        tg.store(total, [i * 8, j * 64], out)
    """
    summed, out = kernel("x, out: Mut", body), np.zeros((2001, 2110), np.int32)
    for steps in 1, 3:
        summed(x := counting(steps, *out.shape, dtype=np.uint8), out)
        assert_same(out, x.sum(0))
    assert "prefetch base=x" in summed.compile(x, out).text("loops")


def test_narrow_tiles_that_are_reshaped():
    body = """
    for i, j in tg.spmd(x.shape[0] // 16, x.shape[1] // 16):
        words = tg.load(x, [i * 16, j * 16], [16, 16], pad=0)
        tg.store(((words[:, :, None] >> tg.arange(4)) & 1).reshape([16, 64]), [i * 16, j * 64], out)
    """
    x, out = counting(624, 224, dtype=np.int32), np.empty((624, 896), np.int32)
    kernel("x, out: Mut", body)(x, out)
    assert_same(out, ((x[:, :, None] >> np.arange(4)) & 1).reshape(out.shape))


TILES = """
for i, j in tg.spmd(tg.cdiv(out.shape[0], 8), tg.cdiv(out.shape[1], 64)):
    a, b = tg.load(x, [i * 8, j * 64], [8, 64]), tg.load(y, [i * 8, j * 64], [8, 64])
    tg.store({}, [i * 8, j * 64], out)
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tg.part_add(a, b)", lambda x, y, row, column: x + y),
        ("a * b + i", lambda x, y, row, column: x * y + row // 8),
        ("a - j", lambda x, y, row, column: x - column // 64),
        ("a + tg.arange(64)[: a.shape[1]]", lambda x, y, row, column: x + column % 64),
        ("a + (j * 64 + tg.arange(64))[: a.shape[1]]", lambda x, y, row, column: x + column),
        ("a + b[:, :1]", lambda x, y, row, column: x + y[row, column // 64 * 64]),
    ],
)
def test_tiles_are_joined_only_if_each_carries_on_the_last(text, expected):
    tiled = kernel("x, y, out: Mut", TILES.format(text))
    for height, width in (1024, 512), (1021, 513), (8, 70_000), (13, 65_536):
        x, y = counting(2, height, width, dtype=np.int32)
        tiled(x, y, (out := np.zeros((height + 1, width + 1), np.int32))[:-1, :-1])
        assert_same(out, np.pad(expected(x, y, *np.indices(x.shape)), (0, 1)))


def test_joined_tiles_make_one_long_copy():
    x = counting(1024, 1024)
    assert "copy target" in kernel("x, y, out: Mut", TILES.format("a")).compile(x, x, x.copy()).text("loops")


def test_joined_tiles_of_tensors_that_end_at_different_columns():
    tiled, out = kernel("x, y, out: Mut", TILES.format("tg.part_add(a, b)")), np.zeros((1024, 570), np.float32)
    for widths in (570, 540), (540, 570), (530, 530), (600, 600):
        x, y = (counting(1024, width) for width in widths)
        out[...] = 0
        tiled(x, y, out)
        assert_same(out, sum(np.pad(each, [(0, 0), (0, 40)])[:, :570] for each in (x, y)))


@pytest.mark.parametrize(("shape", "axis"), [((300, 531), 0), ((3, 2000, 70), 1), ((129, 3, 5), 0)])
def test_a_scatter_down_long_columns_keeps_the_last_duplicate(shape, axis):
    x, index = counting(*shape), np.random.default_rng(0).integers(shape[axis], size=shape)
    values, expected = -np.arange(x.size, dtype=np.float32).reshape(shape), x.copy()
    for k in range(shape[axis]):
        np.put_along_axis(expected, index.take([k], axis), values.take([k], axis), axis)
    assert_same(kernel("x, index, y", f"return tg.scatter(x, index, y, {axis})")(x, index, values), expected)


def test_a_few_rows_of_a_large_table_may_stay_in_the_caches():
    chosen, x, rows = kernel("x, rows", "return tg.gather_row(x, rows)"), counting(12_000, 1024), np.arange(2000) * 5
    assert_same(chosen(x, rows), x[rows])
    assert ("trial with" in chosen.compile(x, rows).text("loops")) == cpu_machine("host").has("avx2")
