"""The math functions on a GPU, each within 4 ulp over its whole domain.

The commonest f32 ones use the special-function unit, whose errors the PTX manual bounds: 2 ulp for `ex2` and 1 for
`rcp`. Its `lg2`, `tanh`, `sin` and `cos` are too coarse.

A node "ptx" is the one pure instruction that its `attr` names.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tegula.ir import semantics
from tegula.ir.expr import Expr, const, node
from tegula.ir.scalar import apply, select
from tegula.targets.llvm import mathematics, mathematics_library
from tegula.targets.llvm.mathematics import (
    LOG2_E,
    biased_rounder,
    fma,
    polynomial,
    power_of_two,
    reduce_by_ln2,
    split_near_one,
    with_log_edges,
)
from tegula.targets.llvm.mathematics_tables import EXP
from tegula.types.dtypes import f32

_TANH = (-0.3333333, 0.13332915, -0.05387395, 0.02111096, -0.0062691197)
"""P in tanh(x) = x + x**3 P(x**2) for |x| <= 0.6, within 3.0e-08."""

_LOG = (-0.49999997, 0.3333333, -0.2500078, 0.20001234, -0.16626643, 0.14204843, -0.1312758, 0.12722784, -0.07673717)
"""P in log(1 + f) = f + f**2 P(f) for sqrt(1/2) <= 1 + f <= sqrt(2), within 3.1e-08."""


def expand(expr: Expr) -> Expr | None:
    """Any node of `semantics.MATH`, or a sigmoid. `None` for other elementwise nodes."""
    if expr.op not in semantics.MATH:
        return _sigmoid(expr) if expr.op == "div" and expr.dtype is f32 else None
    if expr.dtype is f32 and expr.op in _SINGLE:
        return _SINGLE[expr.op](*expr.args)
    return mathematics.expand(expr, has_avx512=False) or mathematics_library.expand(expr)


def _instruction(name: str, *operands: Expr) -> Expr:
    return node("ptx", operands, f32, operands[0].shape, name)


def _exp2(x: Expr) -> Expr:
    return _instruction("ex2.approx.ftz.f32", x)


def _exp(x: Expr) -> Expr:
    """Makes up for the rounding of the exponent. Where that overflows, the correction is NaN, which `max` drops."""
    exponent, ln2 = x * LOG2_E, const(math.log(2), f32).value
    lost = fma(exponent, ln2 - math.log(2), fma(exponent, -ln2, x))
    return _exp2(exponent) * _instruction("max.f32", lost + 1.0, const(0.5, f32))


def _sigmoid(quotient: Expr) -> Expr | None:
    """1 / (exp(x) + 1), in which the error of `ex2` could double. The simple division pays for the polynomial."""
    one, below = quotient.args
    if one.value != 1 or below.op != "add" or below.args[0].op != "exp" or below.args[1].value != 1:
        return None
    x = _instruction("max.NaN.f32", _instruction("min.NaN.f32", *below.args[0].args, const(88, f32)), const(-80, f32))
    biased, _, r = reduce_by_ln2(x, biased_rounder(f32))
    below = fma(polynomial(r, EXP[f32]), power_of_two(biased), 1.0)
    near = _instruction("rcp.approx.ftz.f32", below)
    return fma(near, fma(-below, near, 1.0), near)


def _tanh(x: Expr) -> Expr:
    size, square = apply("abs", x), x * x
    near_zero = fma(size * square, polynomial(square, _TANH), size)
    near_one = fma(_instruction("rcp.approx.ftz.f32", _exp2(size * (2 * LOG2_E)) + 1.0), -2.0, 1.0)
    return apply("copysign", select(size < 0.6, near_zero, near_one), x)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """A longer polynomial takes the place of the division, which is dear here."""
    n, f = split_near_one(x)
    return n, fma(f * f, polynomial(f, _LOG), f)


def _log(x: Expr) -> Expr:
    n, rest = _log_parts(x)
    return with_log_edges(x, fma(n, math.log(2), rest))


def _log2(x: Expr) -> Expr:
    n, rest = _log_parts(x)
    return with_log_edges(x, fma(rest, LOG2_E, n))


_SINGLE: dict[str, Callable[[Expr], Expr]] = {"exp": _exp, "exp2": _exp2, "tanh": _tanh, "log": _log, "log2": _log2}
_SINGLE["erf"] = lambda x: mathematics.erf(x, _exp2)
