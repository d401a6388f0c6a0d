"""Each operator against NumPy or PyTorch, on tensors and on ragged tiles."""

import itertools
import math

import numpy as np
import pytest
import torch
from operator_checks import (
    ALL,
    FLOATS,
    INTEGERS,
    NUMBERS,
    SHAPE,
    assert_same,
    by_python,
    operand,
    over,
    rounded,
    sample,
    saturated,
)

import tegula as tg

ARITHMETIC = [
    *[(tg.add, np.add), (tg.sub, np.subtract), (tg.mul, np.multiply)],
    *[(tg.maximum, np.maximum), (tg.minimum, np.minimum)],
    (lambda a, b: tg.neg(a), lambda a, b: -a),
    (lambda a, b: tg.abs(a), lambda a, b: abs(a)),
    (lambda a, b: tg.relu(a), lambda a, b: np.maximum(a, 0)),
    (lambda a, b: tg.clamp(a, 1, 5), lambda a, b: np.clip(a, 1, 5)),
    (lambda a, b: tg.clamp(a, high=b), np.minimum),
    (lambda a, b: tg.pow(a, 2), lambda a, b: a * a),
    (lambda a, b: tg.isnan(a), lambda a, b: np.isnan(a)),
    (lambda a, b: tg.select(a < b, a, 7), lambda a, b: np.where(a < b, a, 7)),
    (lambda a, b: tg.sel(a < b, a, b), lambda a, b: np.where(a < b, a, b)),
    (lambda a, b: tg.sels(tg.cmps(a, 1, 5), b, 3), lambda a, b: np.where(a >= 1, b, 3)),
    (lambda a, b: tg.maximums(a, 2), lambda a, b: np.maximum(a, 2)),
    (lambda a, b: tg.minimums(a, tg.const(2, a.dtype)), lambda a, b: np.minimum(a, 2)),
    (lambda a, b: tg.addc(a, b, b), lambda a, b: a + b + b),
    (lambda a, b: tg.subc(a, b, a), lambda a, b: a - b + a),
    (lambda a, b: tg.addsc(a, 3, b), lambda a, b: a + 3 + b),
    (lambda a, b: tg.subsc(a, 3, b), lambda a, b: a - 3 + b),
    (tg.prelu, lambda a, b: np.where(a > 0, a, a * b)),
    (lambda a, b: tg.expands(a, 3.0), lambda a, b: np.full_like(a, 3)),
    (lambda a, b: tg.cmp(a, b, 1), np.not_equal),
    *[(lambda a, b: a == b, np.equal), (lambda a, b: a <= b, np.less_equal)],
    *[(lambda a, b: a > b, np.greater), (lambda a, b: 3 >= b, lambda a, b: b <= 3)],  # noqa: SIM300
]
BITWISE = [(tg.and_, np.bitwise_and), (tg.or_, np.bitwise_or), (tg.xor, np.bitwise_xor)]
BITWISE += [(lambda a, b: tg.not_(a), lambda a, b: ~a)]


INTEGER = [
    (tg.floordiv, by_python(lambda x, y: x // y)),
    (tg.rem, by_python(lambda x, y: x % y)),
    (tg.fmod, by_python(lambda x, y: abs(x) % abs(y) * (-1 if x < 0 else 1))),
    (lambda a, b: tg.rems(a, 7) + tg.fmods(b, 5), lambda a, b: a % 7 + np.fmod(b, 5)),
    (lambda a, b: tg.xors(tg.ors(tg.ands(a, 60), 65), 24), lambda a, b: (a & 60 | 65) ^ 24),
    (lambda a, b: tg.shls(a, 3) + tg.shrs(b, 2), lambda a, b: (a << 3) + (b >> 2)),
    (tg.cdiv, by_python(lambda x, y: -(-x // y))),
    (tg.shl, by_python(lambda x, y: x << y if 0 <= y < 64 else 0)),
    (tg.shr, by_python(lambda x, y: x >> (y if 0 <= y < 64 else 64))),
    (lambda a, b: a**5, by_python(lambda x, y: x**5)),
    (tg.div, lambda a, b: a.astype(np.float32) / b.astype(np.float32)),
    (lambda a, b: a * 0.5, lambda a, b: a.astype(np.float32) * 0.5),
    (lambda a, b: tg.floor(a), lambda a, b: a),
]
FLOAT = [
    *[(tg.div, np.divide), (tg.rem, np.mod), (tg.fmod, np.fmod)],
    (lambda a, b: tg.floor(a), lambda a, b: np.floor(a)),
    (lambda a, b: tg.ceil(a), lambda a, b: np.ceil(a)),
    (lambda a, b: tg.round(a), lambda a, b: np.rint(a)),
    (lambda a, b: tg.sqrt(a), lambda a, b: np.sqrt(a)),
    (lambda a, b: a * 0.1, lambda a, b: a * 0.1),
    (lambda a, b: tg.lrelu(a), lambda a, b: np.where(a > 0, a, a * 0.01)),
]


@over(NUMBERS, tg.i8, tg.i32, tg.u16, tg.u64, tg.f16, tg.bf16, tg.f32, tg.f64)
def test_elementwise(compare, dtype):
    a, b = operand(dtype, 1), operand(dtype, 2)
    if dtype.is_integer:
        b[b == 0] = 1
        a[0, 0], b[0, 0] = dtype.low, -1 if dtype.low else 1
    table = ARITHMETIC + (FLOAT if dtype.is_float else BITWISE + INTEGER)
    compare([(function, rounded(reference)) for function, reference in table], a, b)


def test_zeros_keep_their_sign(compare):
    a, b = np.meshgrid(*[np.float32([0.0, -0.0, 3, -3, 0.25, -0.25])] * 2)
    table = [(tg.add, np.add), (tg.sub, np.subtract), (tg.mul, np.multiply), (tg.rem, np.mod), (tg.fmod, np.fmod)]
    table += [
        (tg.floordiv, np.floor_divide),
        (tg.part_add, np.add),
        (lambda a, b: tg.subc(a, b, a), lambda a, b: a - b + a),
    ]
    table += [
        (lambda a, b: tg.div(a, b, high_precision=True), np.divide),
        (lambda a, b: a % b[:1], lambda a, b: a % b[:1]),
    ]
    for ours, theirs in (
        (tg.neg, np.negative),
        (tg.abs, abs),
        (tg.sqrt, np.sqrt),
        (tg.ceil, np.ceil),
        (tg.round, np.rint),
    ):
        table.append((lambda a, b, f=ours: f(a), lambda a, b, f=theirs: f(a)))
    compare(table, a, b, signed_zeros=True)


def test_scalars(jit):
    @jit
    def scalars(n, x):
        return tg.max(n, 3), tg.min(n, 3), tg.max(x, n), tg.min(n, math.nan), tg.fmod(n, 4), tg.rem(n, 4), tg.fmod(x, 2)

    np.testing.assert_equal(scalars(-7, -2.5), (3, -7, -2.5, math.nan, -3, 1, -0.5))


def test_constants_have_a_dtype(jit):
    @jit
    def use(x):
        return x + tg.const(300, tg.i16), x[tg.const(1, tg.u8)], tg.const(0.1, tg.f16), tg.const(2**64 - 1, tg.u64)

    widened, item, tenth, largest = use(np.int8([1, 2]))
    assert_same(widened, np.int16([301, 302]))
    assert_same(tenth, np.float16(0.1))
    assert (item, largest) == (2, 2**64 - 1)


def test_bools(compare):
    table = [*BITWISE, (tg.add, np.add), (tg.mul, np.multiply), (tg.maximum, np.maximum), (tg.cmp, np.equal)]
    table += [(lambda a, b: a < b, np.less), (lambda a, b: tg.where(a, 1.5, 0), lambda a, b: a * np.float32(1.5))]
    table += [(lambda a, b: tg.amax(a, 1), lambda a, b: a.any(1)), (lambda a, b: tg.amin(a, 0), lambda a, b: a.all(0))]
    table += [(lambda a, b: tg.sum(a), lambda a, b: a.sum(dtype=np.int32))]
    compare(table, sample(tg.bool, 1), sample(tg.bool, 2))


@over(ALL, tg.f32)
def test_functions_of_floats(compare, dtype):
    names = ["exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf", "rsqrt", "sqrt", "sigmoid"]
    pairs = [(getattr(tg, name), getattr(torch, name)) for name in names] + [(tg.recip, torch.reciprocal)]
    if dtype.is_float:
        pairs += [(lambda x: abs(x) ** 0.3, lambda x: abs(x) ** 0.3), (lambda x: 2**x, torch.exp2)]
        pairs += [(lambda x: x // 0.75, lambda x: x // 0.75)]
    made = dtype if dtype.is_float else tg.f32

    def by_torch(function):
        widened = made.computed.numpy
        return lambda x: saturated(function(torch.tensor(x.astype(widened)).double()).numpy(), made)

    compare(
        [(ours, by_torch(theirs)) for ours, theirs in pairs],
        sample(dtype),
        rtol=8 * made.finfo.eps if made.bits > 16 else made.finfo.eps,
    )


def test_promotion_follows_torch():
    types = {tg.bool: torch.bool, tg.u8: torch.uint8, tg.i8: torch.int8, tg.i16: torch.int16, tg.i32: torch.int32}
    types |= {
        tg.i64: torch.int64,
        tg.f16: torch.half,
        tg.bf16: torch.bfloat16,
        tg.f32: torch.float,
        tg.f64: torch.double,
    }
    add = tg.jit(lambda a, b: a + b).on("interpret")
    for left, right in itertools.product(types, [*types, 1, 1.5, True]):
        a, b = (torch.ones(2, dtype=types[x]) if isinstance(x, tg.DType) else x for x in (left, right))
        if {left, right} == {tg.f16, tg.bf16}:
            with pytest.raises(tg.DTypeError, match="cast"):
                add(a, b)
        else:
            torch.testing.assert_close(add(a, b), a + b)


def test_narrow_floats_round_only_at_casts_stores_returns_and_products(jit):
    @jit
    def steps(x):
        nudged, stored = x + 2**-10, tg.create_tensor(x.shape, x.dtype)
        stored[...] = nudged
        return [(y - x) * 2**10 for y in (nudged, tg.cast(nudged, x.dtype), stored)], nudged @ x

    differences, product = steps(np.ones(1, tg.bf16.numpy))
    assert [float(y[0]) for y in differences] == [1, 0, 0]
    assert (product, product.dtype) == (1, np.float32)


@over(ALL, tg.f32)
def test_casts(compare, dtype):
    def converted(x, to):
        if not (dtype.is_float and to.is_integer):
            return x != 0 if to is tg.bool else saturated(x.astype(np.float64) if to.is_float else x, to)
        values = [
            0 if value != value else max(min(value, to.high), to.low) for value in x.astype(float).ravel().tolist()
        ]
        return np.array(list(map(int, values)), to.numpy).reshape(x.shape)

    table = [(lambda x, to=to: tg.cast(x, to), lambda x, to=to: converted(x, to)) for to in ALL if to is not dtype]
    table += [(lambda x: tg.cast(x, np.float16), lambda x: converted(x, tg.f16))] * (dtype is tg.f32)
    table += [(lambda x: tg.cast(x, "float64"), lambda x: converted(x, tg.f64))]
    table += [(lambda x: tg.cast(tg.cast(x, tg.i8), tg.u8), lambda x: converted(x, tg.i8).astype(np.uint8))]
    compare(table, sample(dtype))


def reductions(dtype):
    wide = np.int32 if not dtype.is_float and dtype.bits < 32 else dtype.computed.numpy
    references = {
        "sum": lambda x, *axis, **keep: x.sum(*axis, dtype=wide, **keep),
        "prod": lambda x, *axis, **keep: x.prod(*axis, dtype=wide, **keep),
        "max": np.max,
        "min": np.min,
        "argmax": lambda x, *axis, **keep: x.argmax(*axis, **keep).astype(np.int32),
        "argmin": lambda x, *axis, **keep: x.argmin(*axis, **keep).astype(np.int32),
    }
    for name, f in references.items():
        general = getattr(tg, {"max": "amax", "min": "amin"}.get(name, name))
        yield getattr(tg, f"row_{name}"), lambda x, f=f: f(x, -1, keepdims=True)
        yield getattr(tg, f"col_{name}"), lambda x, f=f: f(x, 0, keepdims=True)
        yield general, f
    yield lambda x: tg.sum(x, (1, 0), keepdims=True), lambda x: x.sum(dtype=wide, keepdims=True)
    yield lambda x: tg.argmin(x, -2), lambda x: x.argmin(0).astype(np.int32)


@over(ALL, tg.i8, tg.u32, tg.i64, tg.bf16, tg.f32, tg.f64)
def test_reductions(compare, dtype):
    x = sample(dtype)
    if dtype.is_float:
        x = np.random.default_rng(0).choice([-1, 0.5, 1, 2], SHAPE).astype(dtype.numpy)
        x[1, 17], x[2, 3] = math.nan, -math.inf
    compare([(function, rounded(reference)) for function, reference in reductions(dtype)], x)


@over(ALL, tg.i16)
def test_means(compare, dtype):
    made, x = dtype if dtype.is_float else tg.f32, np.random.default_rng(0).integers(0, 9, (4, 16)).astype(dtype.numpy)
    x[1, 2] = math.inf if dtype.is_float else x[1, 2]
    axes = [(), (0,), (1,)]
    table = [(lambda x, k=k: tg.mean(x, *k), lambda x, k=k: saturated(x.astype(float).mean(*k), made)) for k in axes]
    compare(table, x)


def test_nan_and_ties_in_extremes(compare):
    x = np.array([[math.nan, math.inf, 0], [math.inf, math.nan, math.nan], [5, 9, 9]], np.float32)
    maxima, positions = np.float32([[math.nan], [math.nan], [9]]), np.int32([[0], [1], [1]])
    compare([(tg.row_max, lambda x: maxima), (tg.row_argmax, lambda x: positions)], x)


def test_empty_reductions_give_their_identity(compare):
    identities = {tg.row_sum: 0.0, tg.row_prod: 1.0, tg.row_max: -math.inf, tg.row_min: math.inf}
    table = [(f, lambda x, value=value: np.full((5, 1), value, np.float32)) for f, value in identities.items()]
    table += [(tg.row_argmax, lambda x: np.full((5, 1), -1, np.int32)), (tg.mean, lambda x: np.float32("nan"))]
    table += [(tg.col_sum, lambda x: np.empty((1, 0), np.float32)), (tg.exp, np.exp)]
    compare(table, np.empty((5, 0), np.float32))


def test_sums_are_wider_than_narrow_floats(jit):
    total, mean = jit(lambda x: (tg.cast(tg.sum(x), tg.f32), tg.mean(x, 0)))(np.ones(5001, tg.bf16.numpy))
    assert (total, mean, mean.dtype) == (5001, 1, tg.bf16.numpy)


def test_rearranging(compare):
    table = [
        (tg.transpose, np.transpose),
        (lambda x: tg.permute(x[None], [2, 0, 1]), lambda x: x[None].transpose(2, 0, 1)),
        (lambda x: tg.concat([x, x[:, ::-3], x[:, :0]]), lambda x: np.hstack([x, x[:, ::-3]])),
        (lambda x: tg.concat([x[-1:], x], 0), lambda x: np.vstack([x[-1:], x])),
        (lambda x: tg.slice(x, [3, 2], [4, 4]), lambda x: x[3:7, 2:6]),
        (lambda x: x[..., None, -2][1:], lambda x: x[..., None, -2][1:]),
        (lambda x: x.T.mT[1, 2, ...], lambda x: x[1, 2, ...]),
        (lambda x: x[0] * tg.dim(x, -1) + tg.read(x, [1, 2]), lambda x: x[0] * 19 + x[1, 2]),
        (lambda x: tg.reshape(x[:4, :6], [3, -1, 2]), lambda x: x[:4, :6].reshape(3, -1, 2)),
        (lambda x: x[:4, 1:7].T.reshape(24), lambda x: x[:4, 1:7].T.reshape(24)),
        (lambda x: tg.assemble(x + 0, x[:2, :3] * 0 - 1, [1, 4]), lambda x: np.where(np.isin(x, x[1:3, 4:7]), -1, x)),
    ]
    compare(table, np.arange(95, dtype=np.int32).reshape(SHAPE))


@over(NUMBERS, tg.f32)
def test_gathers(compare, dtype):
    at = np.random.default_rng(0).integers(0, 5, SHAPE).astype(dtype.numpy if dtype.is_integer else np.int16)
    x = sample(dtype)
    padded = np.pad(x, [(2, 9), (0, 0)], constant_values=7)
    table = [
        (tg.gather, lambda x, at: np.take_along_axis(x, at, -1)),
        (lambda x, at: tg.gather(x, at[:, :1], 0), lambda x, at: np.take_along_axis(x, at[:, :1], 0)),
        (
            lambda x, at: tg.gather(x, tg.cast(at, tg.i16) * 3 - 2, 0, pad=7),
            lambda x, at: np.take_along_axis(padded, at * 3, 0),
        ),
        (tg.gather_row, lambda x, at: x[at]),
        (lambda x, at: x[at[0]], lambda x, at: x[at[0]]),
        (lambda x, at: tg.gather_row(x, tg.cast(at[1], tg.i16) * 3 - 2, pad=7), lambda x, at: padded[at[1] * 3]),
    ]
    compare(table, x, at)


@over(NUMBERS, tg.i8, tg.u8, tg.i64, tg.bf16, tg.f32, tg.f64, tg.f8e4m3fn)
def test_products(compare, dtype):
    wide = dtype.numpy if dtype.bits >= 32 else np.float32 if dtype.is_float else np.int32
    a, b = (
        np.random.default_rng(0)
        .integers(0 if dtype.kind == "u" and dtype.bits > 8 else -8, 9, (2, *SHAPE))
        .astype(dtype.numpy)
    )
    table = [
        (lambda a, b: a @ b.T, lambda a, b: a @ b.T),
        (lambda a, b: tg.matmul(a, b, a_trans=True), lambda a, b: a.T @ b),
        (lambda a, b: tg.matmul(a, b, b_trans=True, out_dtype=tg.f64), lambda a, b: np.float64(a @ b.T)),
        (lambda a, b: tg.matmul_acc(a @ a.T, a, b.T, precision="tf32"), lambda a, b: a @ a.T + a @ b.T),
        (lambda a, b: tg.matmul_acc(a @ a.T, a, b, False, True, tg.f64), lambda a, b: np.float64(a @ a.T + a @ b.T)),
        (lambda a, b: a[:, None] @ b.T, lambda a, b: a[:, None] @ b.T),
        (lambda a, b: a @ b[0], lambda a, b: a @ b[0]),
        (lambda a, b: a[:, 0] @ b, lambda a, b: a[:, 0] @ b),
        (lambda a, b: a[0] @ b[1], lambda a, b: a[0] @ b[1]),
        (lambda a, b: tg.matmul_bias(a, b, b[:1], a_trans=True), lambda a, b: a.T @ b + b[:1]),
        (lambda a, b: tg.batch_matmul(a[..., None], b[:, None]), lambda a, b: a[..., None] @ b[:, None]),
        (lambda a, b: tg.gemv_acc(tg.gemv(a[:1], b.T), a[1:2], b.T), lambda a, b: a[:1] @ b.T + a[1:2] @ b.T),
        (lambda a, b: tg.gemv_bias(a, b[0], b[:, 1]), lambda a, b: a @ b[0] + b[:, 1]),
    ]
    compare([(ours, lambda a, b, f=f: f(a.astype(wide), b.astype(wide))) for ours, f in table], a, b)


def test_f32_products_are_true_f32(jit):
    x = np.full((40, 40), 1 + 2**-12, np.float32)
    assert (jit(lambda a, b: a @ b)(x, np.eye(40, dtype=np.float32)) == 1.000244140625).all()


def test_creation(jit):
    @jit
    def make(m, n, diagonal):
        filled = tg.full([m, n], 1.5), tg.full(m, n), tg.full([], True), tg.full([n], 2**63, tg.u64)
        masks = tg.tri([m, n], diagonal=diagonal), tg.tri([m, n], True, diagonal)
        return *filled, *masks, tg.arange(n), tg.arange(m, tg.f32)

    for m, n, diagonal in (3, 20, 0), (20, 3, -2), (0, 4, 1), (2, 2, 2**63 - 1):
        filled = np.full((m, n), 1.5, np.float32), np.full(m, n), np.True_, np.full(n, 2**63, np.uint64)
        above = np.arange(n) - np.arange(m)[:, None]
        counted = np.arange(n, dtype=np.int32), np.arange(m, dtype=np.float32)
        for got, expected in zip(make(m, n, diagonal), (*filled, above <= diagonal, above >= diagonal, *counted)):
            assert_same(got, expected)


def test_elements_and_sums_of_small_new_tensors(jit):
    assert jit(lambda: (tg.arange(4)[2], tg.sum(tg.arange(4)), tg.sum(tg.tri([2, 2]))))() == (2, 6, 3)


def test_writes_are_as_in_numpy(jit):
    def change(x: tg.Mut[tg.Tensor]):
        x[1:] = x[:-1]
        x[:, ::-1] += x
        row, copy = x[2], x[2] + 0
        row *= 3
        x[..., 0] = 7
        x[0, -1] -= x[1, 1]
        x[3] = copy[None]
        x[:4, :4] = x[:4, :4].T
        x.reshape(-1)[::7] = -1
        alias = copy
        copy += 1
        return alias

    got, expected = (np.arange(95, dtype=np.int32).reshape(SHAPE) for _ in range(2))
    assert_same(jit(change)(got), change(expected))
    assert_same(got, expected)


def test_stores_convert_within_a_kind(jit):
    @jit
    def convert(x, floats: tg.Mut[tg.Tensor], integers: tg.Mut[tg.Tensor]) -> tg.Tensor[tg.f64]:
        floats[...] = x / 3
        integers[...] = x
        tg.write(integers, [0], -5)
        return x / 4

    x, floats, integers = np.array([1, 300]), np.zeros(2, np.float16), np.zeros(2, np.int8)
    assert_same(convert(x, floats, integers), x / 4)
    assert_same(floats, np.float16(x / 3))
    assert_same(integers, np.int8([-5, 44]))


def test_spellings():
    assert tg.load is tg.tile.load and tg.add is tg.tensor.add and tg.tensor.ci is tg.arange
    assert tg.f32 is tg.FP32 is tg.DataType.kFloat32 is tg.DType("float32") is tg.DType(np.float32)
    assert tg.bf16 is tg.BF16 is tg.DataType.kBFloat16 is tg.DType("bfloat16")
    assert (tg.i8, tg.u32, tg.bool, tg.f8e4m3fn) == (tg.INT8, tg.UINT32, tg.BOOL, tg.FP8E4M3FN)


@over(INTEGERS, tg.i8, tg.u16, tg.i32, tg.u64)
def test_integer_powers_wrap(compare, dtype):
    rng = np.random.default_rng(0)
    base, exponent = (rng.integers(low, dtype.high, (5, 19), dtype.numpy) for low in (dtype.low, 0))
    base[0], exponent[:2] = np.arange(19) - 3, np.arange(19) % 7
    compare(
        [(tg.pow, by_python(lambda x, y: pow(x, y, 2**64))), (lambda x, y: 2**y, lambda x, y: 2**y)], base, exponent
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_every_power_of_a_byte(dtype):
    base, exponent = np.meshgrid(np.arange(256).astype(dtype), np.arange(np.iinfo(dtype).max + 1).astype(dtype))
    assert_same(tg.jit(lambda x, y: x**y)(base, exponent), by_python(lambda x, y: pow(x, y, 256))(base, exponent))


@over(FLOATS, tg.f32)
def test_fma_of_exact_products(compare, dtype):
    a, b, c = (np.random.default_rng(0).integers(-999, 999, (3, 5, 19)) / 8).astype(dtype.numpy)
    table = [(tg.fma, lambda a, b, c: a * b + c), (lambda a, b, c: tg.fma(a, 2, c), lambda a, b, c: a * 2 + c)]
    compare([(function, rounded(reference)) for function, reference in table], a, b, c)
