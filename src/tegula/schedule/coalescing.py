"""Finds short rows that run on into each other, so that one loop can take them all, in whole vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.accesses import Role, contains, everywhere, reached
from tegula.ir.expr import AXES, ONE, ZERO, Expr, Shape
from tegula.schedule.context import Context
from tegula.schedule.layout import long_axes

_LONGEST_ROW = 1024  # elements, past which the ends of rows cost little


def coalesced(context: Context, exprs: Sequence[Expr], shape: Shape, reduced: Sequence[int]) -> Shape:
    """The shape to sweep. An axis that has size 1 in it is covered by positions past the end of the last long one.

    Buffers that have no memory yet are taken to be dense.
    """
    *outers, inner = long_axes(shape) or [0]
    if not outers or any(contains(expr, "concat") for expr in exprs):
        return shape
    formulas, assumptions = list(_formulas(context, exprs)), context.assumptions
    for outer in reversed(outers):
        steps = [[polynomial.coefficient(formula, AXES[axis]) for axis in (outer, inner)] for formula in formulas]
        pairs = [(down, along) for down, along in steps if down and along and (down is ZERO) == (along is ZERO)]
        if (outer in reduced) != (inner in reduced) or len(pairs) < len(steps):
            break
        conditions = [scalar.eq(down, along * shape[inner]) for down, along in pairs]
        if not all(map(assumptions.knows, (x for x in conditions if x.value is None))):
            break
        if not (assumptions.at_most(shape[inner], _LONGEST_ROW) and all(map(assumptions.decide, conditions))):
            break
        size = shape[outer] * scalar.minimum(shape[inner], _LONGEST_ROW)
        shape = arrays.replaced(arrays.replaced(shape, outer, ONE), inner, size)
    return shape


def _formulas(context: Context, exprs: Sequence[Expr]) -> Iterator[Expr]:
    """Everything that depends on the position: offsets in memory, and iotas."""
    for expr in exprs:
        for part, (position, _, role) in reached(expr, everywhere(expr.shape)):
            if part.op == "fill":
                yield from arrays.at(part.args, position)
            elif arrays.is_source(part) and role is not Role.STORED and part not in context.unstored:
                if all(member in context.memory for member in arrays.members(part)):
                    yield context.locate(part).at(position)
                else:
                    yield arrays.linear(position, part.shape)
