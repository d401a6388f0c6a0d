"""Raises a vector to one number by multiplying, if that number turns out to be small and whole."""

from __future__ import annotations

from tegula.ir import scalar
from tegula.ir.expr import Expr, node


def by_multiplying(x: Expr) -> Expr:
    """A `pow` of a register vector by a run-time scalar, to the same accuracy, and any other `x` itself."""
    if x.op != "pow" or not x.shape or x.args[1].shape or x.args[1].value is not None:
        return x
    (base, power), square = x.args, x.args[0] * x.args[0]
    quick = square * scalar.select(scalar.eq(power, 2), 1.0, scalar.select(scalar.eq(power, 3), base, square))
    is_other = scalar.every(scalar.ne(power, whole) for whole in (2, 3, 4))
    return node("rarely", (is_other, x, quick), x.dtype, x.shape)
