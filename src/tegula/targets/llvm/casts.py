"""Casts from and to the narrow floats and i4, as branch-free expressions that every target can emit."""

from __future__ import annotations

import numpy as np

from tegula.ir import loops
from tegula.ir.expr import Expr, const, node
from tegula.ir.scalar import apply, bitcast, cast, eq, is_elementwise, maximum, minimum, ne, select
from tegula.types.dtypes import (
    DType,
    bf16,
    f4e2m1,
    f8e4m3fn,
    f8e5m2,
    f8e8m0,
    f16,
    f32,
    f64,
    i4,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)

_FRACTION, _BIAS, _INFINITY = 23, 127, 0x7F800000  # the layout of an f32
_KEPT = 13  # bits of a fraction: enough to round to an f16, and so few that an f32 holds them for any bf16
_EXACT = 1 << 24  # up to which an f32 holds every integer
_TABULATED_DEPTH = 4  # operations between four bits and their result


def expand(expr: Expr) -> Expr | None:
    """What `semantics.convert` does for this "cast" node, or `None` if neither side is a narrow float or i4.

    The result may hold casts between f32 and a narrow float, to be expanded in turn or emitted as instructions.
    """
    (x,), dtype = expr.args, expr.dtype
    if x.dtype is i4:
        return cast(nibble(x, i32) << 28 >> 28, dtype)
    if dtype is i4:
        whole = minimum(maximum(cast(x, i8), i4.low), i4.high) if x.dtype.is_float else cast(x, i8)
        return bitcast(whole & 15, i4)
    if x.dtype.computed is not x.dtype:
        return _widen(x) if dtype is f32 else _unmerged_cast(_unmerged_cast(x, f32), dtype)
    if dtype is bf16 and not x.dtype.is_float:  # no integer is subnormal
        return node("cast", (_round_to_odd(x),), dtype, x.shape, "flushing")
    if dtype.computed is not dtype and x.dtype.is_integer and x.dtype.bits > 16 and float(dtype.finfo.max) < _EXACT:
        within = minimum(maximum(x, max(x.dtype.low, -_EXACT)), _EXACT)  # what lies beyond overflows all the same
        return _unmerged_cast(_unmerged_cast(_unmerged_cast(within, i32), f32), dtype)
    if dtype.computed is not dtype:
        return _narrow(x, dtype) if x.dtype is f32 else _unmerged_cast(_round_to_odd(x), dtype)
    return None


def nibble(x: Expr, dtype: DType) -> Expr:
    """Integers whose low four bits are those of `x`. The other bits are whatever is cheapest."""
    x = bitcast(x, u8)
    while (x.op == "cast" and x.args[0].dtype.is_integer) or (x.op == "and" and x.args[1].value == 15):
        x = x.args[0]
    if x.op == "shr" and max(x.args[0].hi, x.args[1].hi) <= u8.high and min(x.args[0].lo, x.args[1].lo) >= 0:
        packed, count = (cast(arg, dtype) for arg in x.args)
        if packed.op == "cast" and (repeated := packed.args[0]).op == "shuffle":  # widening is free as part of a load
            packed = node("shuffle", tuple(cast(arg, dtype) for arg in repeated.args), dtype, x.shape, repeated.attr)
        return packed >> count
    return cast(x, dtype)


def tabulated(expr: Expr, lanes: int) -> tuple[Expr, Expr] | None:
    """If the lanes of `expr` differ only by one four-bit vector: that, and `expr` for the codes 0, 1, 2 and so on.

    So a block's scale is applied to sixteen values, however many elements share it.
    """
    sources: set[Expr] = set()
    codes = cast(loops.ramp(lanes) & 15, u8)

    def table(x: Expr, depth: int) -> Expr | None:
        if not x.shape:
            return x
        if x.op == "cast" and (source := x.args[0]).dtype.width == 4:
            sources.add(source)
            exact = _widen(bitcast(codes, f4e2m1)) if source.dtype is f4e2m1 else cast(codes, i32) << 28 >> 28
            return cast(exact, x.dtype)
        if not depth or not is_elementwise(x):
            return None
        args = [table(arg, depth - 1) for arg in x.args]
        return None if None in args else node(x.op, tuple(filter(None, args)), x.dtype, codes.shape, x.attr)

    made = table(expr, _TABULATED_DEPTH)
    return (sources.pop(), made) if made and len(sources) == 1 else None


def _unmerged_cast(x: Expr, dtype: DType) -> Expr:
    """`scalar.cast` would merge two casts back into the one that is being expanded."""
    return node("cast", (x,), dtype, x.shape)


def _unsigned(dtype: DType) -> DType:
    return u8 if dtype.bits == 8 else u16


def _encoding(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype.numpy).view(_unsigned(dtype).numpy))


def _widen(x: Expr) -> Expr:
    """A narrow float as an f32."""
    if x.dtype in (f8e4m3fn, f8e5m2, f4e2m1):
        return _through_f16(x)
    bits = cast(bitcast(x, _unsigned(x.dtype)), i32)
    if x.dtype is bf16:
        return bitcast(bits << 16, f32)
    if x.dtype is f8e8m0:  # the top bit of the fraction makes both 2**-127 and NaN
        return bitcast(bits << _FRACTION | select(eq(bits, 0) | eq(bits, 255), const(1 << 22, i32), 0), f32)
    info, sign = x.dtype.finfo, 1 << (x.dtype.bits - 1)
    magnitude = bits & (sign - 1)
    aligned = magnitude << (_FRACTION - info.nmant)
    normal = aligned + ((_BIAS - 1 + info.minexp) << _FRACTION)
    subnormal = bitcast(cast(magnitude, f32) * float(info.smallest_subnormal), i32)
    finite = select(magnitude < (1 << info.nmant), subnormal, normal)
    wide = select(magnitude > _encoding(float(info.max), x.dtype), aligned | _INFINITY, finite)
    return bitcast(wide | ((bits & sign) << (32 - x.dtype.bits)), f32)


def _through_f16(x: Expr) -> Expr:
    """Moves the fields to their places in an f16, which processors widen in one instruction, subnormals and all."""
    info = x.dtype.finfo
    spare = 5 - info.nexp  # bits of an f16's exponent
    half = cast(bitcast(x, u8), i16) << (16 - x.dtype.width)
    if spare:
        half = half >> spare & (0x8000 | 0x7FFF >> spare)
    if x.dtype is f8e4m3fn:  # one more step carries from NaN, and nothing else, into the exponent's spare bit
        half |= (half + 0x80) & 0x4000
    wide = _unmerged_cast(bitcast(half, f16), f32)
    return wide * 2.0 ** (14 + info.minexp) if spare else wide


def _narrow(x: Expr, dtype: DType) -> Expr:
    """An f32 as a narrow float."""
    if dtype is bf16 and x.op in ("neg", "abs") and (wide := x.args[0]).op == "cast" and wide.args[0].dtype is bf16:
        half = bitcast(wide.args[0], u16)  # only the sign changes, so nothing is left to round
        return bitcast(half ^ 0x8000 if x.op == "neg" else half & 0x7FFF, bf16)
    if dtype is bf16:
        rounded = _shift_to_nearest_even(bitcast(x, u32), 16)
    elif dtype is f8e8m0:  # a tie goes up, to the even significand 2
        bits = maximum(bitcast(x, i32), 0)
        rounded = select(bits < 3 << 21, 0, (minimum(bits, 254 << _FRACTION) + (1 << 22)) >> _FRACTION)
    elif dtype.bits == 8:
        rounded = _saturated(x, dtype)
    else:
        info, size = dtype.finfo, apply("abs", x)
        rebiased = bitcast(size, u32) - ((_BIAS - 1 + info.minexp) << _FRACTION)
        normal = _shift_to_nearest_even(rebiased, _FRACTION - info.nmant)
        # The last place of this sum is the narrow float's smallest step, so the addition itself does the rounding.
        anchor = const(float(info.smallest_subnormal) * 2**_FRACTION, f32)
        subnormal = bitcast(size + anchor, u32) & 0xFFFF
        magnitude = select(size < float(info.smallest_normal), subnormal, minimum(normal, _encoding(np.inf, dtype)))
        rounded = magnitude | ((bitcast(x, u32) >> 31) << (dtype.bits - 1))
    nan = 0 if dtype is f4e2m1 else _encoding(np.nan, dtype)
    return bitcast(cast(select(ne(x, x), nan, rounded), _unsigned(dtype)), dtype)


def _saturated(x: Expr, dtype: DType) -> Expr:
    """An encoding, in the low byte. The addition of an anchor whose last place is the result's does the rounding.

    The anchor's own low byte is the encoding of the binade's start, less the implicit one that the sum brings.
    """
    info, bits = dtype.finfo, bitcast(x, u32)
    lost, least = _FRACTION - info.nmant, _BIAS + info.minexp
    size = minimum(bits & 0x7FFFFFFF, int(np.float32(info.max).view(np.uint32)))
    binade = maximum(size & _INFINITY, least << _FRACTION)
    anchor = binade + (binade >> lost) + ((lost << _FRACTION) + (-least << info.nmant) % 256)
    sign = 1 << dtype.width - 1
    return bitcast(bitcast(size, f32) + bitcast(anchor, f32), u32) | (bits >> (32 - dtype.width) & sign)


def _shift_to_nearest_even(bits: Expr, count: int) -> Expr:
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count


def _round_to_odd(x: Expr) -> Expr:
    """To f32, with the last bit set if any were lost, so that rounding again gives what rounding once would."""
    if x.dtype.bits <= 16:
        return cast(x, f32)
    if x.dtype.bits == 64 and not x.dtype.is_float:
        inexact_in_f64 = x > 2**53 if x.dtype is not i64 else (x > 2**53) | (x < -(2**53))
        x = select(inexact_in_f64, _stick(x, 64 - 53), x)
    return _unmerged_cast(bitcast(_stick(bitcast(cast(x, f64), u64), 52 - _KEPT), f64), f32)


def _stick(x: Expr, count: int) -> Expr:
    """Clears the low `count` bits, and sets the next one if any of them was set."""
    low = (1 << count) - 1
    return (x | ((x & low) + low)) & ~low
