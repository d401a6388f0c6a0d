"""Inputs that are long enough for another algorithm, against NumPy."""

import numpy as np
import pytest
from kernel_tools import assert_same, check_against_numpy, kernel, whole_numbers


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8, np.int16, np.uint16])
@pytest.mark.parametrize("shape", [(70_001,), (2, 3 << 15)])
def test_sorting_by_counting_is_stable(shape, dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype is np.bool_ else 1 << 16, shape).astype(dtype)
    rising, falling = (np.argsort(sign * x.astype(np.int64), kind="stable") for sign in (1, -1))
    expected = [(np.take_along_axis(x, order, -1), order) for order in (rising, falling)]
    assert_same(kernel("x", "return tg.sort(x), tg.sort(x, descending=True)")(x), expected)


@pytest.mark.parametrize("shape", [(701, 403), (7, 201, 203)])
@pytest.mark.parametrize("special", [2, 3, np.nan])
def test_the_first_extreme_of_a_large_tensor(shape, special):
    x = whole_numbers(*shape)
    x.flat[[200_001, 200_002, 250_000]] = special
    assert_same(kernel("x", "return tg.argmax(x), tg.argmin(x)")(x), (x.argmax(), x.argmin()))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_one_row_times_many(dtype):
    x, w = whole_numbers(1, 1031, dtype=dtype), whole_numbers(1031, 301, dtype=dtype)
    assert_same(kernel("x, w", "return x @ w + 1")(x, w), x.astype(np.float64) @ w + 1)


def test_a_sum_of_long_sums():
    check_against_numpy("x", "return tg.sum(tg.row_max(x * x))", [[whole_numbers(37, 3001)]])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300_007,), 0),
        ((2, 280_001), 1),
        ((290_011, 3), 0),
        ((290_011, 3), None),
        ((1, 1, 300_007), None),
        ((3, 99_991), None),
    ],
)
def test_the_first_extreme_of_many(shape, axis):
    function, rng = kernel("x", f"return tg.argmax(x, {axis}), tg.argmin(x, {axis})"), np.random.default_rng(0)
    size = np.prod(shape)
    for places in [[0, size - 1], [size - 1], [size // 32, size // 32 + 5], *rng.integers(0, size, (4, 9))]:
        for extreme in 7, -7, np.nan:
            x = whole_numbers(*shape)
            x.flat[places] = extreme
            assert_same(function(x), [x.argmax(axis), x.argmin(axis)])


def test_the_first_extreme_of_one_or_none():
    function = kernel("x", "return tg.argmax(x, 0)")
    for rows, expected in (0, -1), (1, 0), (2, 1):
        assert function(np.arange(rows * 3.0).reshape(rows, 3)).tolist() == [expected] * 3
