"""Arithmetic, comparisons and bitwise logic. On scalars alone they follow Python, in i64 and f64."""

from __future__ import annotations

import math
from collections.abc import Callable

from tegula.catalog import precise
from tegula.catalog.broadcast import aligned, joint_dtype, require
from tegula.catalog.values import (
    Array,
    Value,
    as_scalar,
    constant_flag,
    constant_integer,
    describe,
    is_single,
    operator,
    plain,
    result,
)
from tegula.ir import scalar
from tegula.ir.expr import Expr, const
from tegula.ir.scalar import apply, eq, ne
from tegula.types.dtypes import bool_, f8e5m2, f32, f64, i64
from tegula.types.errors import CompileError, DivisionError, DomainError, DTypeError

Formula = Callable[..., Expr]


def elementwise(formula: Formula | str, *operands: Value, kinds: str = "biuf") -> Value:
    """Applies a primitive or a formula to operands of one shape and dtype, which is one of `kinds`.

    Where "f" is the only kind, integers become floats.
    """
    if any(isinstance(x, Array) for x in operands):
        dtype = joint_dtype(operands)
        dtype = f32 if kinds == "f" and not dtype.is_float else dtype
        exprs, axes, is_tile = aligned(operands, [dtype.computed] * len(operands))
    else:
        exprs, axes, is_tile = [as_scalar(x) for x in operands], None, False
        logical = "b" in kinds and all(x.dtype is bool_ for x in exprs)
        dtype = f64 if kinds == "f" or any(x.dtype.is_float for x in exprs) else bool_ if logical else i64
        exprs = [scalar.cast(x, dtype) for x in exprs]
    if dtype.kind not in kinds:
        wanted = "numbers" if "f" in kinds else "integers"
        raise DTypeError(f"this operation takes {wanted}, not {dtype}", "convert the operands with tg.cast")
    made = apply(formula, *exprs) if isinstance(formula, str) else formula(*exprs)
    return plain(made) if axes is None else result(made, bool_ if made.dtype is bool_ else dtype, axes, is_tile)


def require_scalar(value: Value, name: str, general: str) -> Value:
    """The operand that the form `name` of an operator takes as a scalar."""
    if not is_single(value):
        raise DTypeError(f"{name} takes a scalar, not {describe(value)}", f"tg.{general} takes arrays")
    return value


def _arithmetic(op: str, logical: str, a: Value, b: Value) -> Value:
    """Arrays of bools combine logically, as in NumPy; scalar bools count as integers, as in Python."""
    kinds = "biuf" if isinstance(a, Array) or isinstance(b, Array) else "iuf"
    return elementwise(lambda x, y: apply(logical if x.dtype is bool_ else op, x, y), a, b, kinds=kinds)


def _check_divisor(divisor: Expr, *operands: Value) -> None:
    """Floats in arrays divide by zero as IEEE 754 says. Everything else raises."""
    if not divisor.dtype.is_float or not any(isinstance(x, Array) for x in operands):
        require(ne(divisor, 0), DivisionError, "division by zero", "test the divisor first")


def _float_mod(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    return scalar.select(eq(rest, 0), apply("copysign", 0.0, b), scalar.select(ne(rest < 0, b < 0), rest + b, rest))


def _float_floordiv(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    whole = apply("round", (a - rest) / b) - scalar.cast(ne(rest, 0) & ne(rest < 0, b < 0), a.dtype)
    return scalar.select(eq(b, 0), a / b, scalar.select(eq(whole, 0), apply("copysign", 0.0, a / b), whole))


def division(on_integers: Formula, on_floats: Formula, a: Value, b: Value, kinds: str = "iuf") -> Value:
    def formula(x: Expr, y: Expr) -> Expr:
        _check_divisor(y, a, b)
        return on_floats(x, y) if x.dtype.is_float else on_integers(x, y)

    return elementwise(formula, a, b, kinds=kinds)


@operator
def add(a: Value, b: Value) -> Value:
    """`a + b`."""
    return _arithmetic("add", "or", a, b)


@operator
def sub(a: Value, b: Value) -> Value:
    """`a - b`."""
    return elementwise("sub", a, b, kinds="iuf")


@operator
def fma(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` on floats, rounded once where the processor has the instruction."""
    return elementwise("fma", a, b, c, kinds="f")


@operator
def addc(a: Value, b: Value, c: Value) -> Value:
    """`a + b + c`."""
    return elementwise(lambda x, y, z: x + y + z, a, b, c, kinds="iuf")


@operator
def subc(a: Value, b: Value, c: Value) -> Value:
    """`a - b + c`."""
    return elementwise(lambda x, y, z: x - y + z, a, b, c, kinds="iuf")


@operator
def mul(a: Value, b: Value) -> Value:
    """`a * b`."""
    return _arithmetic("mul", "and", a, b)


@operator
def div(a: Value, b: Value, *, high_precision: Value = False) -> Value:
    """`a / b`, correctly rounded with or without `high_precision`. Integer arrays give f32."""
    constant_flag(high_precision, "high_precision")
    return division(Expr.__truediv__, Expr.__truediv__, a, b, "f")


@operator
def floordiv(a: Value, b: Value) -> Value:
    """`a // b`, rounded down as in Python."""
    return division(Expr.__floordiv__, _float_floordiv, a, b)


@operator
def mod(a: Value, b: Value) -> Value:
    """`a % b`, with the sign of `b` as in Python. Unlike `rem`, it broadcasts and promotes."""
    return division(Expr.__mod__, _float_mod, a, b)


@operator
def cdiv(a: Value, b: Value) -> Value:
    """`a / b` on integers, rounded up."""

    def formula(x: Expr, y: Expr) -> Expr:
        _check_divisor(y)
        if x.lo >= 0 and y.lo > 0 and x.hi + y.hi <= x.dtype.high:
            return scalar.cdiv(x, y)
        return x // y + scalar.cast(ne(x % y, 0), x.dtype)

    return elementwise(formula, a, b, kinds="iu")


@operator
def neg(x: Value) -> Value:
    """`-x`."""
    return elementwise("neg", x, kinds="iuf")


@operator
def abs(x: Value) -> Value:
    """The absolute value."""
    return elementwise("abs", x, kinds="iuf")


@operator
def pow(x: Value, exponent: Value, *, high_precision: Value = False) -> Value:
    """`x ** exponent`. Integers wrap, and their exponent cannot be negative. `high_precision` gives floats 1 ulp."""
    is_precise = constant_flag(high_precision, "high_precision")

    def formula(base: Expr, power: Expr) -> Expr:
        if base.dtype.is_float and base.shape and not is_precise and power.value in _QUICK_POWERS:
            return _QUICK_POWERS[power.value](base)
        if base.dtype.is_float and (is_precise or power.value not in (1, 2, 3)):
            if not isinstance(x, Array) and not isinstance(exponent, Array):
                require(~(eq(base, 0) & (power < 0)), DivisionError, "zero to a negative power")
            if not is_precise:
                return apply("pow", base, power)
            if base.dtype is f64:
                return precise.power(base, power)
            return scalar.cast(apply("pow", scalar.cast(base, f64), scalar.cast(power, f64)), base.dtype)
        if not base.dtype.is_float:
            require(power >= 0, DomainError, "an integer to a negative power", "make the base a float")
        return _integer_power(base, power) if power.value is None else _power(base, max(int(power.value), 0))

    return elementwise(formula, x, exponent, kinds="iuf")


def _power(base: Expr, power: int) -> Expr:
    if power < 2:
        return base if power else const(1, base.dtype)
    half = _power(base, power // 2)
    return half * half * base if power % 2 else half * half


def _integer_power(base: Expr, power: Expr) -> Expr:
    """After k squarings an odd base is 1 + u, where 2**(k + 2) divides u. Once u * u wraps to 0, the rest is linear."""
    total, bits, squarings = const(1, base.dtype), max(power.hi, 1).bit_length(), max(base.dtype.bits // 2 - 2, 3)
    for bit in range(min(bits, squarings)):
        total, base = scalar.select(eq(power >> bit & 1, 1), total * base, total), base * base
    if bits <= squarings:
        return total
    rest = power >> squarings  # by now an even base has become 0
    return scalar.select(eq(base, 0) & (rest > 0), 0, total * (rest * (base - 1) + 1))


def _root(x: Expr) -> Expr:
    """`x ** 0.5`, which unlike the square root is positive at -0.0 and -inf."""
    return scalar.select(eq(x, -math.inf), math.inf, apply("abs", apply("sqrt", x)))


_QUICK_POWERS: dict[float, Formula] = {
    4: lambda x: _power(x, 4),
    -1: lambda x: 1.0 / x,
    0.5: _root,
    -0.5: lambda x: 1.0 / _root(x),
}


@operator
def maximum(a: Value, b: Value) -> Value:
    """The larger of two operands. NaN passes through."""
    return elementwise("max", a, b)


@operator
def minimum(a: Value, b: Value) -> Value:
    """The smaller of two operands. NaN passes through."""
    return elementwise("min", a, b)


@operator
def clamp(x: Value, low: Value = None, high: Value = None) -> Value:
    """`x`, held between two bounds. `None` leaves a side open."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


_COMPARISONS: tuple[Formula, ...] = (eq, ne, Expr.__lt__, Expr.__le__, Expr.__gt__, Expr.__ge__)


@operator
def cmp(a: Value, b: Value, cmp_type: Value = 0) -> Value:
    """Compares: `cmp_type` 0 is `==`, 1 `!=`, 2 `<`, 3 `<=`, 4 `>` and 5 `>=`."""
    number = constant_integer(cmp_type, "cmp_type")
    if not 0 <= number < len(_COMPARISONS):
        raise CompileError(f"cmp_type cannot be {number}", "use 0 for ==, 1 !=, 2 <, 3 <=, 4 > or 5 >=")
    return elementwise(_COMPARISONS[number], a, b)


@operator
def isnan(x: Value) -> Value:
    """Whether `x` is NaN."""
    return elementwise(lambda value: ne(value, value), x)


@operator
def where(mask: Value, a: Value, b: Value) -> Value:
    """`a` where the bool `mask` holds, and `b` elsewhere. All three broadcast."""
    if (mask if isinstance(mask, Array) else as_scalar(mask, "the mask")).dtype is not bool_:
        raise DTypeError(f"the mask must be bool, not {describe(mask)}", "compare it first: mask != 0")
    if not any(isinstance(x, Array) for x in (mask, a, b)):
        return elementwise(lambda x, y: scalar.select(as_scalar(mask), x, y), a, b)
    dtype = joint_dtype([a, b])
    are_bytes = all(isinstance(x, Array) and x.expr.dtype is f8e5m2 for x in (a, b))  # a cast back would saturate
    exprs, axes, is_tile = aligned([mask, a, b], [bool_, *[dtype if are_bytes else dtype.computed] * 2])
    return result(scalar.select(*exprs), dtype, axes, is_tile)


@operator
def and_(a: Value, b: Value) -> Value:
    """`a & b`."""
    return elementwise("and", a, b, kinds="biu")


@operator
def or_(a: Value, b: Value) -> Value:
    """`a | b`."""
    return elementwise("or", a, b, kinds="biu")


@operator
def xor(a: Value, b: Value) -> Value:
    """`a ^ b`."""
    return elementwise("xor", a, b, kinds="biu")


@operator
def not_(x: Value) -> Value:
    """`~x`. Of a bool it is `not x`, even of a scalar."""
    return elementwise("not", x, kinds="biu")


@operator
def shl(x: Value, count: Value) -> Value:
    """`x << count`. A count that is negative, or at least the width, gives 0."""
    return elementwise("shl", x, count, kinds="iu")


@operator
def shr(x: Value, count: Value) -> Value:
    """`x >> count`. A count that is negative, or at least the width, gives 0 or the sign."""
    return elementwise("shr", x, count, kinds="iu")
