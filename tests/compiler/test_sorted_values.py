"""A sort whose indices nobody reads takes narrower keys, and must give the same bits."""

import ml_dtypes
import numpy as np
import pytest
from kernel_tools import ARCHS, kernel


def awkward(dtype, shape):
    random = np.random.default_rng(shape)
    x = random.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    if np.dtype(dtype).kind in "iu":
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    else:
        info = ml_dtypes.finfo(dtype)
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, info.max, info.min, info.smallest_subnormal]
    return np.where(random.random(shape) < 0.3, random.choice(np.array(special, dtype), shape), x)


def check(compiled, x, descending):
    with np.errstate(invalid="ignore"):
        wide, found = (y if x.dtype.kind in "iu" else y.astype(np.float64) for y in (x, compiled(x)))
    expected = np.sort(wide[:, ::-1], kind="stable")[:, ::-1] if descending else np.sort(wide, kind="stable")
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


DTYPES = [np.float32, np.float64, ml_dtypes.bfloat16, np.float16, np.int8, np.uint32, np.int64, np.uint64]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("number", range(len(DTYPES) + 2))
def test_rows(number):
    dtype, descending = DTYPES[number % len(DTYPES)], number % 3 == 0
    compiled = kernel("x", f"return tg.sort(x, {descending})[0]", ARCHS[number % len(ARCHS)])
    for shape in (3, 33), (2, 128), (2, 1001), (0, 40):
        check(compiled, awkward(dtype, shape), descending)


def test_short_and_long_rows():
    compiled = kernel("x", "return tg.sort(x)[0]")
    for shape in (9, 0), (9, 5), (1, 300_001):
        check(compiled, x := awkward(np.float32, shape), False)
        check(compiled, np.sort(x)[:, ::-1].copy(), False)


def test_one_sort_serves_values_and_indices():
    x = awkward(np.float32, (3, 200))
    texts = (kernel("x", f"return tg.sort(x){part}").compile(x).text("llvm") for part in ("[0]", ""))
    assert [("llvm.smin(<8 x i64>" in text or "llvm.smin(<4 x i64>" in text) for text in texts] == [False, True]


@pytest.mark.parametrize("flaw", [None, 0, 16383, 69_998])
def test_a_long_row_that_is_in_order_or_nearly(flaw):
    x = np.sort(awkward(np.int16, (2, 70_000)))
    if flaw is not None:
        x[1, flaw] = 32767
        x[1, flaw + 1] = min(x[1, flaw + 1], 32766)
    values, indices = kernel("x", "return tg.sort(x)")(x)
    np.testing.assert_array_equal(indices, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(values, np.sort(x))


@pytest.mark.parametrize(("dtype", "descending"), [(np.int16, True), (np.uint8, False), (np.uint16, True)])
def test_long_rows_of_narrow_integers(dtype, descending):
    compiled, x = kernel("x", f"return tg.sort(x, {descending})[0]"), awkward(dtype, (2, 70_001))
    for rows in x, x // 3, np.full_like(x, 7):
        check(compiled, rows, descending)


def test_merged_runs_whose_indices_nobody_reads():
    runs = np.sort(awkward(np.float32, (3, 4, 32)), kind="stable")[..., ::-1].reshape(3, 128)
    check(kernel("x", "return tg.mrgsort(x, tg.full(x.shape, 0), 32)[0]"), runs, True)
