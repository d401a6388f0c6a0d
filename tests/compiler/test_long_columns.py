"""Reductions down long columns: in bands of rows, or at once where the rows are all the same memory."""

import numpy as np
import pytest
from kernel_tools import ARCHS, assert_same, check_against_numpy, kernel, whole_numbers

SHAPES = (1003, 333), (17, 5000), (64, 64), (9, 700), (300, 0)


@pytest.mark.parametrize("arch", ARCHS[:1] + ARCHS[-1:])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_bands(dtype, arch):
    calls = [[whole_numbers(*shape, dtype=dtype, seed=seed) for seed in (0, 1)] for shape in SHAPES]
    body = "return tg.sum(x * y, 0), tg.amax(x, 0), tg.amin(x + y, 0), tg.argmax(x, 0)"
    check_against_numpy("x, y", body, calls, arch=arch)


def test_bands_of_several_axes_and_of_none():
    calls = [[whole_numbers(*shape)] for shape in [(40, 30, 200), (3, 500, 70), (0, 30, 200), (30, 0, 200)]]
    check_against_numpy("x", "return tg.sum(x, (0, 1)), tg.sum(x, 0), tg.sum(x, 1)", calls)


@pytest.mark.parametrize("row", [0, 50, 99])
def test_totals_that_replace_one_of_their_rows(row):
    body = f"for i in tg.spmd(2):\n    x[i, {row}, :512] = tg.sum(x[i, :100, :512], 0)"
    check_against_numpy("x: Mut", body, [[whole_numbers(2, 100, 512)]])


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint64])
def test_axes_with_a_stride_of_zero(dtype):
    totals = kernel("x", "return tg.sum(x), tg.sum(x, 0), tg.amax(x, (0, 2)), tg.amin(x, 1), tg.sum(x, 2)")
    for shape in (1, 3, 70), (100, 1, 1), (1, 1, 1):
        x = np.broadcast_to(abs(whole_numbers(*shape, seed=2)).astype(dtype) + 1, (100, 3, 70))
        assert_same(totals(x), [x.sum(), x.sum(0), x.max((0, 2)), x.min(1), x.sum(2)])


def test_a_repeated_row_is_read_once():
    """A sum is then a product, which rounds once."""
    rows = np.broadcast_to(np.array([0.1, 1 / 3, np.pi, -np.inf, np.nan, 0]), (3**17, 6))
    assert_same(kernel("x", "return tg.sum(x, 0), tg.amax(x, 0)")(rows), [rows[0] * 3**17, rows[0]])


@pytest.mark.parametrize("shapes", [[(2100, 37), (16384, 3)], [(16385, 17), (40_000, 2)]], ids=["whole", "in stages"])
def test_columns_are_sorted_and_scanned_side_by_side(shapes):
    ordered = kernel("x", "values, places = tg.sort(x.T)\nreturn values, places, tg.cumsum(x.T, 1)")
    for x in (whole_numbers(*shape) for shape in shapes):
        assert_same(ordered(x), [np.sort(x.T), np.argsort(x.T, kind="stable"), np.cumsum(x.T, 1)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_vector_times_long_rows(dtype):
    shapes = (8, 512), (7, 600), (41, 1000), (600, 2049)
    calls = [(whole_numbers(1, inner, dtype=dtype), whole_numbers(inner, n, dtype=dtype)) for inner, n in shapes]
    check_against_numpy("x, w", "return x @ w", calls)
