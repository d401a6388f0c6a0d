"""Operands with awkward values, and the comparison of results."""

import math

import numpy as np
import pytest

import tegula as tg

SHAPE = 5, 19
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, math.inf, -math.inf, math.nan, 1e30, -1e-30]
NUMERIC = [tg.i8, tg.i16, tg.i32, tg.i64, tg.u8, tg.u16, tg.u32, tg.u64, tg.f16, tg.bf16, tg.f32, tg.f64]
FP8 = [tg.f8e4m3fn, tg.f8e5m2]
NUMBERS, ALL = NUMERIC + FP8, [tg.bool, *NUMERIC, *FP8]
INTEGERS, FLOATS = ([dtype for dtype in NUMBERS if dtype.is_float == is_float] for is_float in (False, True))


def over(dtypes, *usual):
    """Runs a test for each of its `dtypes`. Compiling all takes long, so by default it compiles the `usual` ones."""
    marks = {dtype: [] if dtype in usual else [pytest.mark.unusual_dtype] for dtype in dtypes}
    return pytest.mark.parametrize("dtype", [pytest.param(x, marks=marks[x], id=str(x)) for x in dtypes])


def sample(dtype, seed=0, shape=SHAPE):
    rng, numpy = np.random.default_rng(seed), dtype.numpy
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return np.where(rng.random(shape) < 0.3, rng.choice(SPECIAL, shape), rng.normal(0, 3, shape)).astype(numpy)
    if dtype is tg.bool:
        return rng.random(shape) < 0.5
    limits = np.iinfo(numpy)
    edges = np.array([limits.min, limits.max, limits.max - 1], numpy)
    return np.where(rng.random(shape) < 0.2, rng.choice(edges, shape), rng.integers(-9, 70, shape).astype(numpy))


def saturated(x, dtype):
    """Converts as a result does: fp8 keeps to its largest number."""
    top = float(dtype.finfo.max) if dtype in FP8 else None
    return (x if top is None else np.clip(x.astype(np.float64), -top, top)).astype(dtype.numpy)


def operand(dtype, seed=0, shape=SHAPE):
    """A sample that is the same whether an operator moves it or computes it."""
    return saturated(sample(dtype, seed, shape), dtype)


def assert_same(got, expected, rtol=0, name="", signed_zeros=False):
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
    if tg.DType(got.dtype).is_float:
        np.testing.assert_allclose(
            got.astype(np.float64), expected.astype(np.float64), rtol, 1e-37 * bool(rtol), err_msg=name
        )
        if signed_zeros:
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]), name)
    else:
        np.testing.assert_array_equal(got, expected, name)


def rounded(reference):
    """Computes narrow floats in f32, and rounds once."""

    def function(*operands):
        dtype = operands[0].dtype
        if not tg.DType(dtype).is_float or dtype.itemsize > 2:
            return reference(*operands)
        made = reference(*(x.astype(np.float32) for x in operands))
        return saturated(made, tg.DType(dtype)) if made.dtype == np.float32 else made

    return function


def by_python(function):
    """On Python's integers, wrapped to the operands' dtype."""

    def reference(a, b):
        values = [function(x, y) % 2**64 for x, y in zip(a.ravel().tolist(), b.ravel().tolist())]
        return np.array(values, np.uint64).astype(a.dtype).reshape(a.shape)

    return reference


def refusals(jit, table, *operands):
    """Checks a table of (function, error, words in its message or hint)."""
    for number, (function, error, words) in enumerate(table):
        with pytest.raises(error) as caught:
            jit(function)(*operands)
        assert words in f"{caught.value.message} {caught.value.hint}", f"row {number}: {caught.value}"
        assert caught.value.location.file == function.__code__.co_filename


def tile(x, space=None):
    """All of a sample, with room to spare."""
    return tg.load(x, [0, 0], [8, 24], target_memory=space)
