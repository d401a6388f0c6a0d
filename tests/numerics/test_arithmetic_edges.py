"""Division, shifts, rounding and extremes, at the places where processors differ from Python and from each other."""

import math

import numpy as np
import pytest
from number_samples import all_pairs, any_bits, any_integers, around, assert_same_floats

import tegula as tg

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float32, np.float64]


def wrapped(values, dtype):
    """Python's integers, wrapped to `dtype`."""
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)


def integer_sample(dtype, count):
    info = np.iinfo(dtype)
    ordinary = np.random.default_rng(0).choice(any_integers(dtype), count)
    return np.concatenate([ordinary, wrapped([info.min, info.max, -7, -2, -1, 0, 1, 2, 7], dtype)])


def divide(a, b):
    return a // b, a % b


@pytest.mark.parametrize(("a", "b", "results"), [(7, -2, (-4, -1)), (-7, 2, (-4, 1)), (-7, -2, (3, -1))])
def test_scalar_division_floors(jit, a, b, results):
    def at_run_time(a: int, b: int):
        return a // b, a % b

    def as_constants():
        return a // b, a % b

    assert jit(at_run_time)(a, b) == results
    assert jit(as_constants)() == results


@pytest.mark.parametrize("dtype", INTEGERS)
def test_array_division_floors_and_wraps(jit, dtype):
    values = integer_sample(dtype, 40)
    a, b = all_pairs(values, values[values != 0])
    for got, expected in zip(jit(divide)(a, b), divide(a.astype(object), b.astype(object))):
        np.testing.assert_array_equal(got, wrapped(expected, dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_division_by_constants(jit, dtype):
    def by_constants(a):
        return [a // b for b in (-8, -1, 2, 7)] + [a % b for b in (-8, -1, 2, 7)]

    a = integer_sample(dtype, 200)
    for got, expected in zip(jit(by_constants)(a), by_constants(a.astype(object)), strict=True):
        np.testing.assert_array_equal(got, wrapped(expected, dtype))


@pytest.mark.parametrize("zero_at", [0, 17, 36])
def test_one_zero_divisor_is_an_error(jit, zero_at):
    a, b = np.arange(37, dtype=np.int32), np.ones(37, np.int32)
    b[zero_at] = 0
    with pytest.raises(tg.DivisionError, match="division by zero"):
        jit(divide)(a, b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_division_floors(jit, dtype):
    values = np.array([-7.5, -2, -0.3, -0.0, 0, 0.1, 1, 6, np.inf, -np.inf, np.nan], dtype)
    a, b = all_pairs(values, values)
    for got, expected in zip(jit(divide)(a, b), divide(a, b)):
        assert_same_floats(got, expected, np.stack([a, b], 1))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_shift_past_the_width_gives_zero_or_the_sign(jit, dtype):
    def shift(x, count):
        return x << count, x >> count, x << 100, x >> 100

    info = np.iinfo(dtype)
    x, count = all_pairs(integer_sample(dtype, 10), wrapped([*range(-2, 67), 256, info.min, info.max], dtype))
    far_count = np.where((count < 0) | (count > 64), 64, count).astype(object)
    for got, expected in zip(jit(shift)(x, count), shift(x.astype(object), far_count)):
        np.testing.assert_array_equal(got, wrapped(expected, dtype))


def extremes(a, b):
    return tg.minimum(a, b), tg.maximum(a, b)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_extremes(jit, dtype):
    a, b = all_pairs(integer_sample(dtype, 20), integer_sample(dtype, 20))
    low, high = jit(extremes)(a, b)
    assert low.tolist() == list(map(min, a.tolist(), b.tolist()))
    assert high.tolist() == list(map(max, a.tolist(), b.tolist()))


@pytest.mark.parametrize("dtype", [np.float16, *FLOATS])
def test_nan_passes_through_extremes(jit, dtype):
    values = np.array([np.nan, -np.nan, -np.inf, -1, 0, 2, np.inf], dtype)
    a, b = all_pairs(values, values)
    low, high = jit(extremes)(a, b)
    np.testing.assert_array_equal(low, np.minimum(a, b))
    np.testing.assert_array_equal(high, np.maximum(a, b))


def row_extremes(x):
    return tg.row_max(x), tg.row_argmax(x), tg.row_min(x), tg.row_argmin(x)


def test_nan_is_the_most_extreme_and_ties_go_to_the_first(jit):
    x = np.array([[np.nan, np.inf, 0], [np.inf, np.nan, 0], [5, 9, 9]], np.float32)
    high, high_at, low, low_at = (result.ravel() for result in jit(row_extremes)(x))
    np.testing.assert_array_equal([high, low], [[np.nan, np.nan, 9], [np.nan, np.nan, 5]])
    np.testing.assert_array_equal([high_at, low_at], [[0, 1, 1], [0, 1, 0]])


@pytest.mark.parametrize("width", [1, 7, 16, 33, 150])
def test_a_nan_in_any_lane_reaches_the_reduction(jit, width):
    x = np.random.default_rng(width).integers(-3, 3, (2 * width, width)).astype(np.float32)
    x[range(width), range(width)] = np.nan
    for got, expected in zip(jit(row_extremes)(x), (x.max(1), x.argmax(1), x.min(1), x.argmin(1))):
        np.testing.assert_array_equal(got.ravel(), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_to_whole_numbers(jit, dtype):
    def roundings(x):
        return tg.floor(x), tg.ceil(x), tg.round(x)

    x = np.concatenate([any_bits(dtype, 2000), around([0, 0.5, 1, 1.5, 2.5, 2**23, 2**31, 2**52, np.inf], dtype)])
    for got, rule in zip(jit(roundings)(x), (math.floor, math.ceil, round)):
        expected = [math.copysign(rule(value), value) if math.isfinite(value) else value for value in x.tolist()]
        assert_same_floats(got, expected, x)
