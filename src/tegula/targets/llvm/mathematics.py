"""The math functions, as branch-free expressions that every target can emit.

Each is within 4 ulp over its whole domain. The emitter must not reassociate these expressions, and must fuse "fma".
Beside the elementwise primitives, they use three nodes:

- "scalef" (x, n) is x * 2**floor(n) as AVX-512 has it: an infinite n gives 0 or infinity even if x is NaN.
- "entry" (codes) picks from the sixteen f32 numbers in its `attr` by the low bits of each code, as AVX-512 can.
- "rarely" (condition, slow, usual) is a select whose `slow` side need only be evaluated when some lane takes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from tegula.ir.expr import Expr, Operand, const, node
from tegula.ir.scalar import apply, bitcast, cast, eq, ne, select
from tegula.targets.llvm import mathematics_tables as tables
from tegula.types.dtypes import DType, f32, f64, i32, integer

LOG2_E = 1 / math.log(2)


def expand(expr: Expr, has_avx512: bool) -> Expr | None:
    """An approximation of this node of `semantics.MATH`, or `None` if it is left to a library."""
    if expr.op in _SCALING:
        return _SCALING[expr.op](expr.args[0], has_avx512)
    if expr.op == "erf" and expr.dtype is f32 and has_avx512 and expr.shape[0].lo >= len(tables.ERF_PIECES):
        return _erf_in_pieces(expr.args[0])
    function = _ANY_WIDTH.get(expr.op) or (_F32_ONLY.get(expr.op) if expr.dtype is f32 else None)
    return function(*expr.args) if function else None


# Building blocks


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    total = last if isinstance(last := coefficients[-1], Expr) else const(last, x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def at_most(x: Expr, high: float) -> Expr:
    """One instruction, through which NaN passes. So is `at_least`."""
    return select(x > high, high, x)


def at_least(x: Expr, low: float) -> Expr:
    return select(x < low, low, x)


def _bits(x: Expr) -> Expr:
    return bitcast(x, integer(x.dtype.bits))


def _rounder(dtype: DType) -> float:
    """Adding this rounds a small number to a whole one, and leaves that in the sum's low bits."""
    return math.ldexp(1.5, dtype.finfo.nmant)


# Exponentials


def biased_rounder(dtype: DType) -> float:
    """A `_rounder` that also adds the bias of the exponent field."""
    return _rounder(dtype) + int(dtype.finfo.maxexp) - 1


def power_of_two(biased: Expr) -> Expr:
    """2**n from n + `biased_rounder`. One step beyond the normal exponents, it is 0 or infinity."""
    return bitcast(_bits(biased) << biased.dtype.finfo.nmant, biased.dtype)


def reduce_by_ln2(x: Expr, rounder: float) -> tuple[Expr, Expr, Expr]:
    """Splits x into n * ln 2 + r, with n whole and |r| about ln 2 / 2 at most. Gives n + `rounder`, n and r."""
    # The factor is a few ulp short, so that r is large and positive where x is too large for n to be exact.
    rounded = fma(x, LOG2_E * (1 - 4 * float(x.dtype.finfo.eps)), rounder)
    n = rounded - rounder
    high, low = ln2_parts(x.dtype)
    return rounded, n, fma(n, -low, fma(n, -high, x))


def ln2_parts(dtype: DType) -> tuple[float, float]:
    """ln 2 as a sum. The first part is rounded up to so few bits that its product with any exponent is exact."""
    scale = 2 ** (dtype.finfo.nmant - dtype.finfo.nexp)
    high = math.ceil(math.log(2) * scale) / scale
    return high, float(Decimal(2).ln() - Decimal(high))


def _exp(x: Expr, has_scalef: bool) -> Expr:
    info, coefficients = x.dtype.finfo, tables.EXP[x.dtype]
    if has_scalef:
        # Overflow needs no clamp: the polynomial stays positive, or else it is NaN and n is infinite.
        _, n, r = reduce_by_ln2(x, _rounder(x.dtype))
        fraction = select(x < info.minexp * math.log(2), 0.0, polynomial(r, coefficients))
        return node("scalef", (fraction, n), x.dtype, x.shape)
    x = at_most(at_least(x, (info.minexp - 1) * math.log(2)), (info.maxexp + 0.25) * math.log(2))
    biased, _, r = reduce_by_ln2(x, biased_rounder(x.dtype))
    # The largest results need 2**maxexp, and the largest float is within an ulp of it.
    return polynomial(r, coefficients) * at_most(power_of_two(biased), float(info.max))


def _exp2(x: Expr, has_scalef: bool, in_range: bool = False) -> Expr:
    info = x.dtype.finfo
    if not (has_scalef or in_range):
        x = at_most(at_least(x, info.minexp - 1), info.maxexp)
    n = apply("floor", x)
    fraction = polynomial(x - n, tables.EXP2[x.dtype])
    if has_scalef:
        return node("scalef", (select(x < info.minexp, 0.0, fraction), n), x.dtype, x.shape)
    return fraction * power_of_two(n + biased_rounder(x.dtype))


def half_expm1(x: Expr) -> Expr:
    """(exp(x) - 1) / 2, for x between the logarithms of about the smallest and the largest normal number."""
    biased, _, r = reduce_by_ln2(x, biased_rounder(x.dtype) - 1)
    scale = power_of_two(biased)
    return fma(scale, fma(r * r, polynomial(r, tables.EXPM1[x.dtype]), r), scale - 0.5)


def _expm1(x: Expr) -> Expr:
    info = x.dtype.finfo
    half = half_expm1(at_most(at_least(x, -info.nmant), (info.maxexp + 0.25) * math.log(2)))
    return select(apply("abs", x) < float(info.eps) / 2, x, half + half)


def _tanh(x: Expr) -> Expr:
    size = at_most(apply("abs", x), x.dtype.finfo.nmant / 2)
    half = half_expm1(size + size)
    return apply("copysign", half / (half + 1.0), x)


def erf(x: Expr, exp2: Callable[[Expr], Expr] = lambda x: _exp2(x, has_scalef=False, in_range=True)) -> Expr:
    size = at_most(apply("abs", x), 4.0)
    near_zero = fma(size, polynomial(size * size, tables.ERF), size)
    near_one = 1.0 - exp2(polynomial(size - 1.0, tables.LOG2_ERFC))
    return apply("copysign", select(size < 1.0, near_zero, near_one), x)


def _erf_in_pieces(x: Expr) -> Expr:
    size = at_most(apply("abs", x), tables.ERF_STEP * (len(tables.ERF_PIECES) - 1))
    rounded = fma(size, 1 / tables.ERF_STEP, _rounder(f32))
    terms = [node("entry", (_bits(rounded),), f32, x.shape, column) for column in zip(*tables.ERF_PIECES)]
    return apply("copysign", polynomial(fma(rounded - _rounder(f32), -tables.ERF_STEP, size), terms), x)


# Logarithms


def split_near_one(x: Expr) -> tuple[Expr, Expr]:
    """Splits a positive, finite x into 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Gives n and f."""
    dtype, info = x.dtype, x.dtype.finfo
    subnormal = x < float(info.smallest_normal)
    bits = _bits(x * select(subnormal, const(2.0**info.nmant, dtype), 1.0))
    sqrt_half = np.array(math.sqrt(0.5), dtype.numpy).view(bits.dtype.numpy).item()
    exponent = (bits - sqrt_half) >> info.nmant
    f = bitcast(bits - (exponent << info.nmant), dtype) - 1.0
    # Only the low half of an i64 is converted, since AVX2 has no instruction for the whole.
    n = cast(cast(exponent, i32), dtype)
    return select(subnormal, n - info.nmant, n), f


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """The n of `split_near_one`, and log(1 + f)."""
    n, f = split_near_one(x)
    # log(1 + f) = 2 atanh(s) = 2s + s * tail, and 2s = f - s * f.
    s = f / (f + 2.0)
    square = s * s
    return n, fma(s, fma(square, polynomial(square, tables.LOG[x.dtype]), -f), f)


def _add_ln2_times(n: Expr, rest: Expr) -> Expr:
    high, low = ln2_parts(n.dtype)
    return fma(n, high, fma(n, low, rest))


def with_log_edges(x: Expr, usual: Expr) -> Expr:
    """A logarithm that is `usual` for a positive, finite x."""
    not_positive = select(eq(x, 0.0), const(-math.inf, x.dtype), math.nan)
    return select(x > 0.0, select(x < math.inf, usual, math.inf), not_positive)


def log(x: Expr) -> Expr:
    return with_log_edges(x, _add_ln2_times(*_log_parts(x)))


def _log2(x: Expr) -> Expr:
    n, rest = _log_parts(x)
    return with_log_edges(x, fma(rest, LOG2_E, n))


def log1p(x: Expr) -> Expr:
    whole = x + 1.0
    n, rest = _log_parts(whole)
    lost = x - (whole - 1.0)
    return select(eq(whole, 1.0), x, with_log_edges(whole, _add_ln2_times(n, rest + lost / whole)))


def _pow(x: Expr, y: Expr) -> Expr:
    """Works in f64, because the exponent magnifies the error of the logarithm. Series of about 33 bits suffice."""
    n, f = split_near_one(size := apply("abs", x))
    s = cast(f, f64) / (cast(f, f64) + 2.0)
    atanh = polynomial(s * s, [2 * LOG2_E / odd for odd in range(1, 13, 2)])
    exponent = cast(y, f64) * fma(s, atanh, cast(with_log_edges(size, n), f64))
    exponent = at_most(at_least(exponent, -200.0), 200.0)
    biased = exponent + biased_rounder(f64)
    rest = exponent - (biased - biased_rounder(f64))
    fraction = polynomial(rest, [math.log(2) ** k / math.factorial(k) for k in range(9)])
    return with_pow_edges(x, y, cast(fraction * power_of_two(biased), f32))


def with_pow_edges(x: Expr, y: Expr, usual: Expr) -> Expr:
    """x**y, given exp(y * log(|x|))."""
    result = select(eq(y, 0.0) | eq(apply("abs", x), 1.0), 1.0, usual)
    whole = eq(apply("trunc", y), y)
    odd = whole & ne(apply("trunc", y * 0.5), y * 0.5)
    result = select(odd, apply("copysign", result, x), result)
    return select((x < 0.0) & (x > -math.inf) & ~whole, math.nan, result)


# Sine and cosine

_HUGE_ANGLE = 2.0**20


def _flip_sign(x: Expr, parity: Expr) -> Expr:
    """x, negated where the i32 `parity` is odd."""
    return bitcast(_bits(x) ^ (parity << 31), f32)


def _reduce_angle(x: Expr) -> tuple[Expr, Expr]:
    """Splits 0 <= x < `_HUGE_ANGLE` into n * pi / 2 + r, with |r| about pi / 4 at most. Gives n's low bits and r."""
    rounded = fma(x, 2 / math.pi, _rounder(f32))
    n = rounded - _rounder(f32)
    for part in tables.PI_PARTS:
        x = fma(n, -part / 2, x)
    return _bits(rounded), x


def _reduce_huge_angle(x: Expr) -> tuple[Expr, Expr]:
    """`_reduce_angle` for any x. Each product is exact in f64, and sheds its whole turns before it is summed."""
    wide, rest, quadrant = cast(x, f64), const(0.0, f64), const(_rounder(f64), f64)
    for part in tables.TURNS_PER_RADIAN_PARTS:
        turns = wide * part
        rest = fma(turns - apply("round", turns), 4.0, rest)
        whole = apply("round", rest)
        rest, quadrant = rest - whole, quadrant + whole
    return cast(_bits(quadrant), i32), cast(rest * (math.pi / 2), f32)


def _wave(x: Expr, phase: int) -> Expr:
    """sin(|x| + phase * pi / 2)."""

    def from_reduced(quadrant: Expr, r: Expr) -> Expr:
        quadrant, square = quadrant + phase if phase else quadrant, r * r
        sine, cosine = fma(r * square, polynomial(square, tables.SIN), r), polynomial(square, tables.COS)
        return _flip_sign(select(eq(quadrant & 1, 0), sine, cosine), quadrant >> 1)

    size = apply("abs", x)
    slow, usual = from_reduced(*_reduce_huge_angle(size)), from_reduced(*_reduce_angle(size))
    return node("rarely", (size >= _HUGE_ANGLE, slow, usual), f32, x.shape)


def _sin(x: Expr) -> Expr:
    return _flip_sign(_wave(x, 0), _bits(x) >> 31)


def _cos(x: Expr) -> Expr:
    return _wave(x, 1)


_SCALING = {"exp": _exp, "exp2": _exp2}
_ANY_WIDTH = {"expm1": _expm1, "tanh": _tanh, "log": log, "log2": _log2, "log1p": log1p}
_F32_ONLY: dict[str, Callable[..., Expr]] = {"sin": _sin, "cos": _cos, "erf": erf, "pow": _pow}
