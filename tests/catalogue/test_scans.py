"""Scans and reductions by a function, against loops in Python."""

import itertools

import numpy as np
import pytest
from operator_checks import ALL, NUMERIC, assert_same, operand, over, refusals, sample, saturated, tile

import tegula as tg


def running(combine, xs, axis):
    """An array for each component, from a loop over whole slices."""
    steps = itertools.accumulate(zip(*(np.moveaxis(x, axis, 0) for x in xs)), combine)
    return [np.stack(parts, axis) for parts in zip(*steps)] or xs


def affine(earlier, later):
    """One step of h = a * h + b after another. It does not commute, and is exact on integers."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def coefficients(shape, dtype=np.int32):
    rng = np.random.default_rng(list(shape))
    return (rng.integers(-9, 9, shape) * 2 + 1).astype(dtype), rng.integers(-9, 9, shape).astype(dtype)


@pytest.mark.sampled(2)
@over(ALL, *NUMERIC, tg.bool)
def test_cumsum_of_every_dtype(jit, dtype):
    x = sample(dtype)
    if dtype.is_float:  # whole numbers add up exactly in any order
        x = np.where(np.abs(x) > 100, np.copysign(np.inf, x), np.round(x)).astype(x.dtype)
    made = jit(lambda x: [tg.cumsum(y, axis) for y in (x, tile(x)) for axis in (0, -1)])(x)
    wide = np.float64 if dtype.is_float else np.int32 if dtype.bits < 32 else x.dtype
    with np.errstate(invalid="ignore"):
        for got, axis in zip(made, (0, 1, 0, 1), strict=True):
            expected = saturated(np.cumsum(x.astype(wide), axis, wide), dtype if dtype.is_float else tg.DType(wide))
            assert_same(got, expected, signed_zeros=True)


@over(ALL, tg.u8)
def test_a_running_maximum_by_a_function(compare, dtype):
    x = operand(dtype)
    least = np.nanmin(x.astype(float) if dtype.is_float else x).item()
    table = [(lambda x: tg.scan(tg.maximum, x), lambda x: running(lambda a, b: np.maximum(a, b), [x], 1)[0])]
    table += [(lambda x: tg.reduce(tg.maximum, x, least, 0), lambda x: np.maximum.reduce(x))]
    compare(table, x)


def test_narrow_floats_add_up_in_f32(jit):
    assert jit(lambda x: tg.cumsum(x))(np.ones(600, tg.bf16.numpy))[-1] == 600


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_recurrence_along_each_axis(jit, axis):
    function = jit(lambda a, b: (tg.scan(affine, (a, b), axis), tg.reduce(affine, (a, b), (1, 0), axis)))
    for shape in (3, 5, 37), (2, 1, 16), (0, 5, 17), (3, 0, 17), (2, 21, 3), (2, 5, 0), (2, 2, 128), (2, 2, 300):
        xs = coefficients(shape)
        for got, total, expected, identity in zip(*function(*xs), running(affine, xs, axis), (1, 0), strict=True):
            assert_same(got, expected)
            assert_same(total, expected.take(-1, axis) if shape[axis] else np.full_like(xs[0].sum(axis), identity, "i"))


def test_ragged_tiles_carry_a_scan_through_a_loop(jit):
    @jit
    def in_tiles(a, b, out: tg.Mut[tg.Tensor]):
        for i in tg.spmd(2):
            state = tg.full([3, 1], 0, tg.i64)
            for j in range(0, a.shape[1], 24):
                gain, offset = tg.scan(affine, (tg.load(a, [i * 3, j], [3, 24]), tg.load(b, [i * 3, j], [3, 24])))
                h = state * gain + offset
                tg.store(h, [i * 3, j], out)
                state = h[:, h.shape[1] - 1, None]

    a, b = coefficients((5, 59), np.int64)
    in_tiles(a, b, out := np.zeros_like(a))
    assert_same(out, running(affine, (a, b), 1)[1])


def first_largest(earlier, later):
    if later[0] > earlier[0]:
        return later
    return earlier


def restarting_sum(earlier, later):
    return earlier[0] | later[0], tg.where(later[0], later[1], earlier[1] + later[1])


@pytest.mark.parametrize("on_tiles", [False, True])
def test_functions_that_branch_mix_dtypes_and_capture(jit, on_tiles):
    @jit
    def several(x, positions, modulus: int):
        x, positions = (tile(x), tg.load(positions, [0], [24])) if on_tiles else (x, positions)
        whole = tg.cast(tg.abs(x), tg.i32)
        return (
            tg.reduce(first_largest, (x, positions), (-np.inf, -1)),
            tg.scan(restarting_sum, [x < -2, x])[1],
            tg.scan(lambda a, b: a * b % modulus, whole % 5 + 1),
            tg.scan(lambda a, b: max(a, b), x, 0),
            tg.scan(lambda a, b: a ^ b, x > 0),
            tg.scan(lambda a, b: a, x),
        )

    x = np.random.default_rng(0).integers(-5, 5, (5, 19)).astype(np.float32)
    (best, where), restarted, products, highest, parity, first = several(x, np.arange(19), 7)
    assert_same(best, x.max(1))
    assert_same(where, x.argmax(1))
    assert_same(restarted, running(lambda h, y: (np.where(y[0] < -2, y[0], h[0] + y[0]),), [x], 1)[0])
    assert_same(products, running(lambda a, b: (a[0] * b[0] % 7,), [np.abs(x).astype("i") % 5 + 1], 1)[0])
    assert_same(highest, np.maximum.accumulate(x, 0))
    assert_same(parity, np.logical_xor.accumulate(x > 0, 1))
    assert_same(first, np.broadcast_to(x[:, :1], x.shape))
    with pytest.raises(tg.DivisionError):
        several(x, np.arange(19), 0)


def test_reduce_passes_nan_and_gives_its_identity(jit):
    function = jit(lambda x: (tg.reduce(tg.maximum, x, -7.0), tg.reduce(lambda a, b: a + b, x * 0 + 1, 0, axis=0)))
    x = sample(tg.f32)
    highest, counts = function(x)
    assert_same(highest, x.max(1))
    assert_same(counts, np.where(np.isfinite(x).all(0), 5, np.nan).astype(np.float32))
    assert function(x[:, :0])[0].tolist() == [-7] * 5


def test_transposed_operands(jit):
    xs = [x.T for x in coefficients((37, 21))]
    for axis, got in enumerate(jit(lambda a, b: [tg.scan(affine, (a, b), k)[1] for k in (0, 1)])(*xs)):
        assert_same(got, running(affine, xs, axis)[1])


def rescaled_sum(earlier, later):
    top = tg.maximum(earlier[0], later[0])
    return top, earlier[1] * tg.exp(earlier[0] - top) + later[1] * tg.exp(later[0] - top)


def test_logsumexp_in_one_pass(jit):
    x = np.random.default_rng(0).normal(200, 5, (3, 150)).astype(np.float32)
    top, total = jit(lambda x: tg.reduce(rescaled_sum, (x, tg.full([1], 1.0)), (-np.inf, 0)))(x)
    np.testing.assert_allclose(total, np.exp(x.astype(np.float64) - top[:, None]).sum(1), rtol=1e-5)
    assert_same(top, x.max(1))


def test_a_scan_in_place(jit):
    @jit
    def twice(x: tg.Mut[tg.Tensor]):
        x[...] = tg.cumsum(x[:, ::-1], 1)
        x[...] = tg.cumsum(x, 0)

    x = coefficients((6, 40))[1]
    expected = x[:, ::-1].cumsum(1, "i").cumsum(0, "i")
    twice(x)
    assert_same(x, expected)


def looping(a, b):
    while a > 0:
        a = a - b
    return a


def test_refusals(jit):
    table = [
        (lambda x: tg.scan(3, x), tg.CompileError, "cannot call"),
        (lambda x: tg.scan(tg.add, ()), tg.DTypeError, "empty"),
        (lambda x: tg.scan(tg.add, x, 2), tg.ShapeError, "axis 2"),
        (lambda x: tg.scan(affine, (x, x[:, :3])), tg.ShapeError, "do not agree"),
        (lambda x: tg.scan(lambda a, b: a[0], (x, x)), tg.DTypeError, "a tuple of 2"),
        (lambda x: tg.scan(lambda a, b: (a, b), x), tg.DTypeError, "a single value"),
        (lambda x: tg.scan(lambda a, b: None, x), tg.ShapeError, "single elements"),
        (lambda x: tg.scan(lambda a, b: a / b, tg.cast(x, tg.i32)), tg.DTypeError, "tg.cast"),
        (lambda x: tg.scan(lambda a, b: a // b, x), tg.CompileError, "cannot fail"),
        (lambda x: tg.scan(lambda a, b: a + x[0], x), tg.ShapeError, "single elements"),
        (lambda x: tg.scan(looping, x), tg.CompileError, "cannot loop"),
        (lambda x: tg.reduce(affine, (x, x), 0), tg.DTypeError, "the identity must be a tuple of 2"),
    ]
    refusals(jit, table, sample(tg.i32))
