"""The MX operators. The reference works a block at a time in f64, with logarithms, and lets ml_dtypes round."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import tegula as tg

BF16, E8M0, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e8m0fnu, ml_dtypes.float4_e2m1fn
FORMATS = {
    tg.f8e4m3fn: (ml_dtypes.float8_e4m3fn, 448, 8),
    tg.f8e5m2: (ml_dtypes.float8_e5m2, 57344, 15),
    tg.f4e2m1x2: (E2M1, 6, 2),
}


@pytest.fixture(autouse=True)
def quiet_references():
    with np.errstate(all="ignore"):
        yield


def reference(x, dtype=tg.f8e4m3fn, algorithm="ocp"):
    """The numbers and scales, as f64, of blocks along the rows."""
    kind, most, emax = FORMATS[dtype]
    x = x.astype(np.float64)
    numbers, scales = np.empty_like(x), np.empty((len(x), math.ceil(x.shape[1] / 32)))
    for row, block in np.ndindex(scales.shape):
        where = row, slice(32 * block, 32 * block + 32)
        top = np.abs(x[where]).max()
        exponent = np.floor(np.log2(top)) - emax if algorithm == "ocp" else np.ceil(np.log2(top / most))
        scales[row, block] = scale = 2.0 ** max(exponent, -127) if np.isfinite(top) else np.nan
        scaled = np.clip(x[where] / scale, -most, most)
        numbers[where] = 0 if kind is E2M1 and np.isnan(scale) else scaled.astype(np.float32).astype(kind)
    return numbers, scales


def restored(numbers, scales):
    return numbers * np.repeat(scales, 32, 1)[:, : numbers.shape[1]]


def numbers_of(data):
    if data.dtype == np.uint8:
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1).view(E2M1)
    return data.astype(np.float64)


def assert_same(got, wanted):
    got = numbers_of(got)
    np.testing.assert_array_equal(got, wanted, strict=True)
    np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(wanted) & (wanted == 0))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def awkward(dtype, columns):
    """Rows of every magnitude, and blocks with NaN, infinities, zeros, subnormals, ties and extremes."""
    info = ml_dtypes.finfo(dtype)
    x = normal(18, columns) * 2.0 ** np.linspace(info.minexp - 4, info.maxexp - 4, 18)[:, None]
    x[6, 3], x[7, 40], x[8, -1] = np.nan, np.inf, -np.inf
    x[6, 32:64], x[7, :32], x[8, :32] = 0, -0.0, float(info.smallest_subnormal) * np.arange(32)
    x[9, :32], x[9, 32:64] = np.arange(-16, 16) / 4, 256 + 8 * np.arange(32)
    x[10:14, :32] = np.outer([448, 6, 448 * (1 + float(info.eps)), 6 * (1 + float(info.eps))], np.linspace(-1, 1, 32))
    x[17, 0] = -float(info.max)
    return x.astype(dtype)


def combinations(firsts, seconds, usual):
    """Every pair with a size. `usual` has the sizes of those that are compiled by default."""
    rare = pytest.mark.unusual_dtype
    pairs = itertools.product(firsts, seconds)
    return [pytest.param(*pair, usual.get(pair, 70), marks=[] if pair in usual else [rare]) for pair in pairs]


SOURCES = BF16, np.float16, np.float32
USUAL = {(BF16, tg.f8e4m3fn): 96, (np.float32, tg.f8e4m3fn): 71, (np.float16, tg.f8e5m2): 96}
USUAL |= {(BF16, tg.f4e2m1x2): 96, (np.float16, tg.f4e2m1x2): 70, (np.float32, tg.f4e2m1x2): 96}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("source", "dtype", "columns"), combinations(SOURCES, FORMATS, USUAL))
@pytest.mark.parametrize("algorithm", ["ocp", "nv"])
def test_tensors_on_both_axes(jit, source, dtype, columns, algorithm):
    def quantise(x):
        made = [tg.quant_mx(x, dtype, axis, quant_scale_alg=algorithm) for axis in (1, 0)]
        return made, tg.dequant_mx(*made[0]), tg.dequant_mx(*made[1], tg.f64, axis=0)

    x = awkward(source, columns)
    ((data, scales), (turned, turned_scales)), back, turned_back = jit(quantise)(x)
    numbers, wanted = reference(x, dtype, algorithm)
    assert scales.dtype == E8M0
    assert_same(scales, wanted)
    assert_same(data, numbers)
    assert_same(turned_scales, wanted.T)
    assert_same(turned, numbers.T)
    assert_same(back, restored(numbers, wanted).astype(np.float32).astype(np.float64))
    assert_same(turned_back, restored(numbers, wanted).T)


def test_special_blocks_leave_their_neighbours_alone(jit):
    def round_trip(x):
        return tg.dequant_mx(*tg.quant_mx(x))

    x = normal(96)
    x[5], x[32:64] = np.nan, 0
    back = jit(round_trip)(x)
    assert np.isnan(back[:32]).all()
    assert not back[32:64].any()
    assert_same(back[64:], restored(*reference(x[None, 64:]))[0])


def test_batches_strides_and_empty_tensors(jit):
    def quantise(x):
        return tg.quant_mx(x), tg.quant_mx(x, axis=0)

    x, quantise = normal(2, 3, 128)[:, ::-1, ::2], jit(quantise)
    made, turned = quantise(x)
    for got, turned_got, wanted in zip(made, turned, reference(x.reshape(6, 64))):
        assert_same(got, wanted.reshape(2, 3, -1))
        assert_same(turned_got, wanted.reshape(2, 3, -1).swapaxes(1, 2))
    assert [y.shape for y in quantise(normal(2, 3, 0))[0]] == [(2, 3, 0), (2, 3, 0)]


@pytest.mark.parametrize(("dtype", "axis"), [(tg.f8e4m3fn, 1), (tg.f8e4m3fn, 0), (tg.f4e2m1x2, 1), (tg.f4e2m1x2, 0)])
@pytest.mark.parametrize("columns", [96, 106])
def test_ragged_tiles(jit, dtype, axis, columns):
    each = 2 if dtype is tg.f4e2m1x2 else 1

    def quantise(x, data: tg.Mut[tg.Tensor], scales: tg.Mut[tg.Tensor]):
        for i, k in tg.spmd(3, 3):
            q, s = tg.quant_mx(tg.load(x, [i * 8, k * 64], [8, 64]), dtype, axis)
            tg.store(q, [i * 8, k * 64 // each] if axis else [k * 64, i * 8 // each], tg.reinterpret_view(data, dtype))
            tg.store(s, [i * 8, k * 2] if axis else [k * 2, i * 8], scales)

    x = awkward(BF16, columns)
    numbers, wanted = (y if axis else y.T for y in reference(x, dtype))
    data = np.zeros((len(numbers), numbers.shape[1] // each), np.uint8 if each == 2 else dtype.numpy)
    jit(quantise)(x, data, scales := np.ones(wanted.shape, E8M0))
    assert_same(data, numbers)
    assert_same(scales, wanted)


def assert_product(got, a, b, start=0):
    """The operands are exact, so the only error is that of an f32 sum."""
    assert got.dtype == np.float32
    wanted, room = a @ b.T + start, 1e-6 * (np.abs(a) @ np.abs(b.T) + np.abs(start))
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
    assert not (np.abs(got - wanted) > room).any()


PRODUCTS = {(tg.f8e4m3fn, tg.f8e4m3fn): 35, (tg.f8e5m2, tg.f4e2m1x2): 1, (tg.f4e2m1x2, tg.f4e2m1x2): 5}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("left", "right", "rows"), combinations(FORMATS, FORMATS, PRODUCTS))
def test_products_of_tensors(jit, left, right, rows):
    def multiply(a, b, bias):
        return tg.matmul_mx_bias(*tg.quant_mx(a, left), *tg.quant_mx(b, right, axis=0), bias)

    a, b, bias = normal(rows, 102) * 100, normal(22, 102, seed=1), normal(22).astype(BF16)
    b[3, 50], b[4, :32] = np.nan, 0
    exact = restored(*reference(a, left)), restored(*reference(b, right))
    assert_product(jit(multiply)(a, b, bias), *exact, bias.astype(np.float64))


@pytest.mark.parametrize(("source", "dtype", "columns"), combinations(SOURCES, FORMATS, {(np.float16, tg.f8e5m2): 70}))
def test_each_format_on_tiles(jit, source, dtype, columns):
    def multiply(a, b, bias):
        left = tg.quant_mx(tg.load(a, [0, 0], [8, 96]), dtype)
        right = tg.quant_mx(tg.load(b, [0, 0], [16, 96]), dtype, axis=0, quant_scale_alg="nv")
        product, row = tg.matmul_mx(*left, *right), tg.load(bias, [0], [16])
        return tg.dequant_mx(*left), tg.matmul_mx_acc(product, *left, *right), tg.matmul_mx_bias(*left, *right, row)

    a, b, bias = (normal(*shape, seed=len(shape)).astype(source) for shape in [(5, columns), (12, columns), (12,)])
    exact = restored(*reference(a, dtype)), restored(*reference(b, dtype, "nv"))
    back, twice, biased = jit(multiply)(a, b, bias)
    assert_same(back, exact[0])
    assert_product(twice, 2 * exact[0], exact[1])
    assert_product(biased, *exact, bias.astype(np.float64))


def test_products_with_extreme_scales(jit):
    """Scaled elements lie outside the range of f32, and their products inside it."""

    def multiply(a, a_scales, b, b_scales):
        return tg.matmul_mx(a, a_scales, b, b_scales)

    a, b = (np.clip(normal(n, 64, seed=n) ** 5, -448, 448).astype(ml_dtypes.float8_e4m3fn) for n in (3, 6))
    a[0, 0], b[0, 1], multiply = 448, -448, jit(multiply)
    for first, second in (127, -127), (-127, 100), (120, -100), (-118, 110), (111, -110), (0, 0):
        a_scales, b_scales = (
            np.tile(2.0 ** np.array([first, second]), (3, 1)),
            np.tile([2.0**second, 2.0**first], (6, 1)),
        )
        got = multiply(a, a_scales.astype(E8M0), b.T, b_scales.astype(E8M0).T)
        assert_product(got, restored(numbers_of(a), a_scales), restored(numbers_of(b), b_scales))


def test_a_tiled_product_accumulates(jit):
    def multiply(a, a_scales, b, b_scales, out: tg.Mut[tg.Tensor]):
        for i in tg.spmd(tg.cdiv(a.shape[0], 4)):
            acc = tg.full([4, 16], 1.0, tg.f32)
            for k in range(0, a.shape[1], 64):
                left = tg.load(a, [i * 4, k], [4, 64]), tg.load(a_scales, [i * 4, k // 32], [4, 2])
                right = tg.load(b, [k, 0], [64, 16]), tg.load(b_scales, [k // 32, 0], [2, 16])
                acc = tg.matmul_mx_acc(acc, *left, *right)
            tg.store(acc, [i * 4, 0], out)

    a, b = reference(normal(6, 150)), reference(normal(11, 150, seed=1))
    a[1][:, 2], b[1][:, 2] = 2.0**126, 2.0**-127
    kinds, out = (ml_dtypes.float8_e4m3fn, E8M0), np.zeros((6, 11), np.float32)
    jit(multiply)(*(x.astype(kind) for x, kind in zip(a, kinds)), *(x.T.astype(kind) for x, kind in zip(b, kinds)), out)
    assert_product(out, restored(*a), restored(*b), 1)


def codes_of(scales):
    return np.where(np.isnan(scales), 255, np.log2(scales) + 127).astype(np.uint8)


RAW = {(BF16, tg.f8e4m3fn): 96, (BF16, tg.f4e2m1x2): 96}


@pytest.mark.parametrize(("source", "dtype", "_"), combinations(SOURCES, FORMATS, RAW))
def test_raw_quantisation_writes_its_workspaces(jit, source, dtype, _):
    def quantise(x):
        largest, factors = tg.create_tile([24, 3], tg.f32), tg.create_tile([1, 72], tg.f32)
        data, codes = tg.quant_mx_raw(tg.load(x, [0, 0], [24, 96]), largest, factors, dtype)
        return data, codes, largest[:18], factors[0, :54]

    x = awkward(source, 96)
    data, codes, largest, factors = jit(quantise)(x)
    numbers, scales = reference(x, dtype)
    assert data.dtype == (np.uint8 if dtype is tg.f4e2m1x2 else np.int8)
    assert_same(data.view(dtype.numpy), numbers)
    np.testing.assert_array_equal(codes, codes_of(scales), strict=True)
    assert_same(largest, np.abs(x.astype(np.float64)).reshape(18, 3, 32).max(2))
    assert_same(factors, 1 / scales.ravel())


def test_raw_quantisation_of_rows(jit):
    def quantise(x):
        tile, spaces = tg.load(x, [0, 0], [192, 20]), [tg.create_tile([6, 20], tg.f16) for _ in range(2)]
        return [tg.quant_mx_raw(tile, *spaces, tg.f4e2m1x2, 0, "nv", interleave=mixes) for mixes in (False, True)]

    x = awkward(np.float16, 128)
    (data, codes), (same, interleaved) = jit(quantise)(x.T.copy())
    numbers, scales = reference(x, tg.f4e2m1x2, "nv")
    assert_same(data, numbers.T)
    assert_same(same, numbers.T)
    np.testing.assert_array_equal(codes, codes_of(scales).T)
    np.testing.assert_array_equal(interleaved, [codes_of(scales)[:, at : at + 2].ravel() for at in (0, 2)])


def test_the_zz_layout(jit):
    def reorder(codes, row, turned):
        tmp = tg.create_tile([32, 4], tg.u8)
        from_row = tg.tmov_x2zz(tg.load(row, [0, 0], [1, 96]), tmp, dst_rows=20, dst_cols=3)
        from_matrix = tg.tmov_x2zz(tg.load(codes, [0, 0], [32, 4]), tmp, 1, 32, 4)
        return from_row, from_matrix, tg.tmov_x2zz(tg.load(turned, [0, 0], [3, 24]), tmp, axis=0), tmp

    codes = np.arange(1, 61, dtype=np.uint8).reshape(20, 3)
    *results, tmp = jit(reorder)(codes, codes.reshape(1, 60), codes.T.copy())
    padded = np.pad(codes, [(0, 12), (0, 1)])
    wanted = np.concatenate([padded[i : i + 16, j : j + 2].ravel() for i in (0, 16) for j in (0, 2)]).reshape(32, 4)
    np.testing.assert_array_equal(results, [wanted] * 3)
    np.testing.assert_array_equal(tmp, padded)


def spaces(*shape):
    return tg.create_tile(shape, tg.f32), tg.create_tile(shape, tg.f32)


def codes(x):
    return tg.cast(tg.load(x, [0, 0], [4, 4]), tg.u8)


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda x: tg.quant_mx(x, tg.i8), tg.DTypeError, "MX data cannot be i8"),
        (lambda x: tg.quant_mx(tg.cast(x, tg.i32)), tg.DTypeError, "not i32"),
        (lambda x: tg.quant_mx(x, axis=2), tg.ShapeError, "axis 2"),
        (lambda x: tg.quant_mx(x, quant_scale_alg="up"), tg.CompileError, "'ocp', 'nv'"),
        (lambda x: tg.quant_mx(x[:3], tg.f4e2m1x2, 0), tg.ShapeError, "3 numbers cannot be packed"),
        (lambda x: tg.matmul_mx(*tg.quant_mx(x), *tg.quant_mx(x)), tg.ShapeError, "needs scales of shape"),
        (lambda x: tg.matmul_mx(x, x, x, x), tg.DTypeError, "MX data cannot be f32"),
        (lambda x: tg.dequant_mx(tg.quant_mx(x)[0], x), tg.DTypeError, "must be f8e8m0"),
        (lambda x: tg.quant_mx_raw(x, *spaces(2, 2)), tg.ShapeError, r"must hold \[4, 2\]"),
        (lambda x: tg.quant_mx_raw(x, x, x), tg.BorrowError, "Mut"),
        (lambda x: tg.quant_mx_raw(x, *spaces(4, 64), axis=0, interleave=True), tg.ShapeError, "64 rows, not 4"),
        (lambda x: tg.quant_mx_raw(x, *spaces(4, 2), interleave=True), tg.ShapeError, "axis=0"),
        (lambda x: tg.tmov_x2zz(codes(x), codes(x)), tg.ShapeError, "needs dst_rows"),
        (lambda x: tg.tmov_x2zz(codes(x), codes(x), 1, 4, 2), tg.ShapeError, "do not fit"),
    ],
)
def test_refusals(jit, function, error, text):
    with pytest.raises(error, match=text):
        jit(function)(normal(4, 64))
