"""Builds elementwise expressions, simplifying them and bounding their values on the way.

Operands share one dtype, and are scalars or have the result's shape.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tegula.ir import polynomial, semantics
from tegula.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Operand, const, node
from tegula.ir.polynomial import proves_le, terms, total
from tegula.types.dtypes import DType, bf16, bool_, f4e2m1x2, f8e8m0, f64, i64, require_numbers, u64

_MOST_TERMS = 24  # products of sums are left unexpanded past this
_MOST_FACTORS = 8


def apply(op: str, *operands: Operand) -> Expr:
    """An operation of `semantics.ELEMENTWISE`. Python numbers take the dtype of the other operands."""
    typed = operands[1:] if op == "select" else operands
    dtype = next((operand.dtype for operand in typed if isinstance(operand, Expr)), i64)
    args = tuple([operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands])
    shape = next((arg.shape for arg in args if arg.shape), ())
    if op in ("eq", "ne") and args[0].order < args[1].order:  # one form for both orders, with a constant last
        args = args[::-1]
    if dtype is i64 and not shape and (simpler := _index_arithmetic(op, args)):
        return simpler
    result = bool_ if op in semantics.COMPARISONS else dtype
    if not shape and all(arg.value is not None for arg in args):
        return _fold(op, result, args)
    simpler = _simplify(op, args, dtype)
    if simpler and simpler.shape == shape:
        return simpler
    return node(op, args, result, shape, None, None if result.is_float else _bounds(op, args))


def cast(x: Expr, dtype: DType) -> Expr:
    """Converts as `semantics.convert` does."""
    if x.dtype is dtype:
        return x
    if dtype is f4e2m1x2 and x.value == 0:  # it pads pairs
        return const(0, dtype)
    require_numbers(x.dtype, dtype)
    if x.value is not None:
        return _fold("cast", dtype, (x,))
    if x.op == "cast" and _holds(x.dtype, x.args[0], dtype):
        return cast(x.args[0], dtype)
    return node("cast", (x,), dtype, x.shape, None, None if x.dtype.is_float or dtype.is_float else (x.lo, x.hi))


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bits, as another type of the same width."""
    if x.op == "bitcast":
        x = x.args[0]
    if x.value is not None and dtype.bits >= 32:
        value = x.dtype.numpy.type(x.value).view(dtype.numpy).item()
        if value == value and x.value == x.value:  # a constant does not keep a NaN's payload
            return const(value, dtype)
    return x if x.dtype is dtype else node("bitcast", (x,), dtype, x.shape)


def widened(x: Expr) -> Expr:
    """As a program's scalar: a bool, an i64 or an f64."""
    return cast(x, f64 if x.dtype.is_float else bool_ if x.dtype is bool_ else i64)


def reported(x: Expr) -> Expr:
    """In one of the types in which compiled code hands a value to a message."""
    return x if x.dtype is u64 else widened(x)


def is_elementwise(expr: Expr) -> bool:
    return expr.op in semantics.ELEMENTWISE or expr.op in ("cast", "bitcast")


def eq(a: Operand, b: Operand) -> Expr:
    return apply("eq", a, b)


def ne(a: Operand, b: Operand) -> Expr:
    return apply("ne", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply("max", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def select(condition: Expr, a: Operand, b: Operand) -> Expr:
    return apply("select", condition, a, b)


def cdiv(a: Expr, b: Expr | int) -> Expr:
    """Rounds up a quotient of a size and a positive number."""
    return (a + b - 1) // b


def product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__mul__, factors, ONE)


def every(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, TRUE)


def some(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__or__, conditions, FALSE)


def _fold(op: str, dtype: DType, args: tuple[Expr, ...]) -> Expr:
    return const(semantics.evaluate(op, dtype, *(arg.dtype.numpy.type(arg.value) for arg in args)).item(), dtype)


def _holds(dtype: DType, x: Expr, final: DType) -> bool:
    """Whether converting `x` to `dtype` keeps its value, and with it the result of a conversion to `final`."""
    if x.dtype.is_float:
        holds_a_byte = dtype is bf16 or (dtype.bits == 16 and x.dtype is not f8e8m0)
        return dtype.is_float and (dtype.bits >= max(32, x.dtype.bits) or (x.dtype.bits == 8 and holds_a_byte))
    if dtype.is_float:
        return final.is_float and dtype.bits >= 16 and max(-x.lo, x.hi) <= 256
    return dtype.is_integer and dtype.low <= x.lo and x.hi <= dtype.high


def _index_arithmetic(op: str, args: tuple[Expr, ...]) -> Expr | None:
    if op == "neg":
        return args[0] * -1
    if op not in ("add", "sub", "mul", "floordiv", "mod"):
        return None
    a, b = args
    left, right = terms(a), terms(b)
    if op in ("add", "sub"):
        return total(polynomial.added(left, right, 1 if op == "add" else -1))
    if op == "mul":
        factors = max(map(len, left), default=0) + max(map(len, right), default=0)
        small = len(left) * len(right) <= _MOST_TERMS and factors <= _MOST_FACTORS
        return total(polynomial.multiplied(left, right)) if small else None
    if a.lo >= 0 and b.lo > 0 and proves_le(a, b, 1):
        return ZERO if op == "floordiv" else a
    divisor = b.value
    if divisor is None or divisor <= 0 or not polynomial.is_exact(a):
        return None
    if any(scale % divisor for factors, scale in left.items() if factors):
        return None
    if op == "mod":
        return const(left.get((), 0) % divisor)
    return total({factors: scale // divisor for factors, scale in left.items()})


def _simplify(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    if op == "select":
        condition, a, b = args
        if condition.value is not None or a is b:
            return a if condition.value else b
        return condition if (a, b) == (TRUE, FALSE) else None
    if op == "not":
        return args[0].args[0] if args[0].op == "not" else None
    if dtype.is_float or len(args) != 2:
        return None
    a, b = args
    if dtype is bool_ and op in ("and", "or"):
        for x, other in (a, b), (b, a):
            if x.value is not None:
                return other if bool(x.value) == (op == "and") else x
        return a if a is b else None
    if op in ("min", "max"):
        for low, high in (a, b), (b, a):
            if proves_le(low, high):
                return low if op == "min" else high
    elif op in ("lt", "le"):
        strict = int(op == "lt")
        return TRUE if proves_le(a, b, strict) else FALSE if proves_le(b, a, 1 - strict) else None
    elif op in ("eq", "ne") and (a is b or proves_le(a, b, 1) or proves_le(b, a, 1)):
        return const((a is b) == (op == "eq"), bool_)
    return None


def _bounds(op: str, args: tuple[Expr, ...]) -> tuple[int, int] | None:
    if len(args) < 2 or args[-1].dtype.is_float:
        return None
    a, b = args[-2:]
    if op == "select":
        return min(a.lo, b.lo), max(a.hi, b.hi)
    if op == "min":
        return min(a.lo, b.lo), min(a.hi, b.hi)
    if op == "max":
        return max(a.lo, b.lo), max(a.hi, b.hi)
    if op == "floordiv" and b.lo > 0:
        return min(a.lo // b.lo, a.lo // b.hi), max(a.hi // b.lo, a.hi // b.hi)
    if op == "mod" and b.lo > 0:
        return 0, b.hi - 1
    if op == "mul" and min(a.lo, b.lo) >= 0:
        return a.lo * b.lo, a.hi * b.hi
    if op == "shr" and b.value is not None and 0 <= b.lo < a.dtype.bits:
        return a.lo >> b.lo, a.hi >> b.lo
    if op == "and" and max(a.lo, b.lo) >= 0:
        return 0, min(x.hi for x in (a, b) if x.lo >= 0)
    return None
