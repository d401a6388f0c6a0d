"""Divides a vector of integers through f64. Processors divide integers only one at a time."""

from __future__ import annotations

from tegula.ir import scalar
from tegula.ir.expr import Expr, const, node
from tegula.types.dtypes import f64, i64

_EXACT = 1 << 48  # below this size, the rounding errors cannot carry a quotient past a whole number
_ROUNDER = const(1.5 * 2.0**52, f64)  # a whole number that is added to this lies in the low bits of the sum


def by_reciprocal(x: Expr) -> Expr:
    """The same value as a `floordiv` or a `mod` of register vectors, and any other `x` itself."""
    if x.op not in ("floordiv", "mod") or not x.shape:
        return x
    (a, b), bits = x.args, scalar.bitcast(_ROUNDER, i64)
    if b.value is not None and (x.dtype.bits <= 32 or int(b.value).bit_count() == 1):
        return x  # a shift, or a multiplication that vectors have
    is_wide, divisor = x.dtype.bits == 64, scalar.cast(b, f64)
    dividend = scalar.bitcast(scalar.cast(a, i64) + bits, f64) - _ROUNDER if is_wide else scalar.cast(a, f64)
    half = scalar.apply("copysign", const(0.5, f64), divisor)  # keeps the true quotient off whole numbers
    rounded = scalar.apply("floor", (dividend + half) * (1.0 / divisor))
    quotient = scalar.cast(scalar.bitcast(rounded + _ROUNDER, i64) - bits, x.dtype)
    usual = quotient if x.op == "floordiv" else a - quotient * b
    if a.lo > -_EXACT and a.hi < _EXACT:
        return usual
    is_huge = (a >= _EXACT) | (a <= -_EXACT) if a.lo < 0 else a >= _EXACT
    return node("rarely", (is_huge, x, usual), x.dtype, x.shape)
