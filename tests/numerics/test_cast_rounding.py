"""Casts give exactly the nearest value. The reference searches a list of every value that a narrow float has."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from number_samples import any_bits, any_integers, around, assert_same_floats

import tegula as tg


@dataclass
class Format:
    """A narrow float, as its standard defines it."""

    fraction_bits: int
    bias: int
    largest: float
    saturates: bool

    def ladder(self):
        """The values from zero up, in the order of their encodings, to one step beyond the largest."""
        exponent, fraction = np.divmod(np.arange(2**15), 2**self.fraction_bits)
        significand = fraction + (exponent > 0) * 2.0**self.fraction_bits
        values = np.ldexp(significand, np.maximum(exponent, 1) - self.bias - self.fraction_bits)
        return values[: np.count_nonzero(values <= self.largest) + 1]

    def ties(self):
        ladder = self.ladder()
        return (ladder[:-1] + ladder[1:]) / 2

    def nearest(self, x):
        wide = x.astype(np.float64)
        size = np.abs(x.astype(object) if x.dtype.kind in "iu" else wide)  # Python compares ints with floats exactly
        below, above = (np.searchsorted(self.ties(), size, side) for side in ("left", "right"))
        rounded = self.ladder()[np.where(below % 2 == 0, below, above)]
        rounded[rounded > self.largest] = self.largest if self.saturates else np.inf
        return np.where(np.isnan(wide), np.nan, np.copysign(rounded, wide))


F16, BF16, E4M3, E5M2 = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FORMATS = {
    F16: Format(10, 15, 65504, False),
    BF16: Format(7, 127, 255 * 2.0**120, False),
    E4M3: Format(3, 7, 448, True),
    E5M2: Format(2, 15, 57344, True),
}
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def casts(jit, x, dtypes):
    """`x` as each of `dtypes`."""
    targets = tuple(map(tg.DType, dtypes))

    def convert(x):
        return [tg.cast(x, target) for target in targets]

    results = jit(convert)(x)
    assert [result.dtype for result in results] == list(dtypes)
    return dict(zip(dtypes, results))


def near_ties(dtype):
    """Values of `dtype` on and beside the narrow floats' ties, where rounding twice goes wrong."""
    ties = np.concatenate([form.ties() for form in FORMATS.values()])
    if np.issubdtype(dtype, np.floating):
        return np.concatenate([any_bits(dtype), around([0, np.inf, *ties], dtype, 1)])
    info = np.iinfo(dtype)
    near = [sign * int(tie) + step for tie in ties[ties > 16][::7] for step in (-1, 0, 1) for sign in (1, -1)]
    return np.concatenate([any_integers(dtype), np.array([n for n in near if info.min <= n <= info.max], dtype)])


@pytest.mark.parametrize("source", [*FORMATS, np.float32, np.float64, *INTEGERS, np.bool_])
def test_to_narrow_floats(jit, source):
    if source is np.bool_:
        x = np.arange(37) % 3 == 0
    else:
        x = any_bits(source) if np.dtype(source).itemsize <= 2 else near_ties(source)
    for dtype, got in casts(jit, x, [dtype for dtype in FORMATS if dtype is not source]).items():
        assert_same_floats(got, FORMATS[dtype].nearest(x), x)


@pytest.mark.parametrize("source", FORMATS)
def test_widening_is_exact(jit, source):
    x = any_bits(source)
    for got in casts(jit, x, [np.float32, np.float64]).values():
        assert_same_floats(got, x.astype(np.float64), x)


@pytest.mark.parametrize(
    ("dtype", "inputs", "results"),
    [
        (E5M2, [1.125, 1.375, 1.875], [1, 1.5, 2]),
        (BF16, [1 + 2**-8, 1 + 3 * 2**-8], [1, 1.015625]),
        (E4M3, [448, 465, 1000, -1000, np.inf, np.nan], [448, 448, 448, -448, 448, np.nan]),
        (BF16, [2**-133, 2**-134, 3 * 2**-134], [2**-133, 0, 2**-132]),
        (F16, [65519, 65520, -(2**-25), 3 * 2**-25], [65504, np.inf, -0.0, 2**-23]),
    ],
)
def test_known_roundings(jit, dtype, inputs, results):
    x = np.array(inputs, np.float32)
    assert_same_floats(casts(jit, x, [dtype])[dtype], results, x)


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_cast_rounds_even_if_it_is_widened_again(jit, dtype):
    narrow = tg.DType(dtype)

    def round_trip(x):
        return tg.cast(tg.cast(x, narrow), tg.f32)

    x = near_ties(np.float32)
    assert_same_floats(jit(round_trip)(x), FORMATS[dtype].nearest(x), x)


@pytest.mark.parametrize("source", [*FORMATS, np.float32, np.float64])
def test_to_integers_truncates_and_saturates(jit, source):
    x = any_bits(source, 3000)
    if x.itemsize > 2:
        ordinary = any_integers(np.int64, 1000) / 3
        x = np.concatenate([x, ordinary, around([0, np.inf, *2.0 ** np.arange(66)], source)], dtype=source)
    whole = [math.trunc(value) for value in np.nan_to_num(x.astype(np.float64)).clip(-1e30, 1e30).tolist()]
    for dtype, got in casts(jit, x, INTEGERS).items():
        info = np.iinfo(dtype)
        np.testing.assert_array_equal(got, np.array(whole, object).clip(info.min, info.max).astype(dtype))


@pytest.mark.parametrize("source", [*FORMATS, np.float32, np.float64])
def test_only_zero_is_false(jit, source):
    x = np.concatenate([any_bits(source), np.array([0, -0.0, np.nan], source)])
    np.testing.assert_array_equal(casts(jit, x, [np.bool_])[np.bool_], x.astype(np.float64) != 0)


@pytest.mark.parametrize("source", INTEGERS)
def test_integers_convert_as_in_c(jit, source):
    x = any_integers(source)
    for dtype, got in casts(jit, x, [*INTEGERS, np.float32, np.float64, np.bool_]).items():
        np.testing.assert_array_equal(got, x.astype(dtype))
