"""Leaves long plain copies to `memcpy`, which can write whole cache lines without reading them first."""

from __future__ import annotations

from dataclasses import dataclass

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.expr import AXES, ONE, ZERO, Expr
from tegula.ir.stmt import Stmt
from tegula.schedule.context import Context
from tegula.schedule.layout import long_axes, step_kind
from tegula.schedule.nests import Nest
from tegula.types.dtypes import bool_

_LONG = 4096  # bytes. Where a large task stores in order, plain loops keep up for twice as long


@dataclass(eq=False)
class Copy(Stmt):
    """Copies `size` bytes between two addresses that are that far apart."""

    target: Expr
    source: Expr
    size: Expr

    USES = ("target", "source", "size")


def run_or_copy(nest: Nest) -> None:
    """Runs a nest, unless it turns out at run time to copy long stretches of memory."""
    context, axis, ((target, value, _), *others) = nest.context, nest.axis, nest.outputs
    if others or axis is None or nest.ahead or not _is_copy(context, target, value, axis):
        nest.run()
        return
    size, rows = nest.shape[axis] * value.dtype.size, arrays.replaced(nest.shape, axis, ONE)
    pays = context.streams.caches(target)
    if (down := max(long_axes(rows), default=None)) is not None:
        runs_on = scalar.every(scalar.eq(_step(context, x, down), size) for x in (target, value))
        pays &= scalar.ne(_step(context, value, down), 0)  # a row that is repeated is faster by plain stores
        size *= scalar.select(runs_on, rows[down], 1)
        rows = arrays.replaced(rows, down, scalar.select(runs_on, 1, rows[down]))

    def copy(*index: Expr) -> None:
        context.emit(Copy(context.pointer(target, index), context.pointer(value, index), size))

    shortest = _LONG if context.streams.outputs.isdisjoint(target.buffers) else 2 * _LONG
    context.branch(pays & (size >= shortest), lambda: context.nest(rows, copy), nest.run)


def _is_copy(context: Context, target: Expr, value: Expr, axis: int) -> bool:
    """Tiles stay in the first cache, where plain loops are as fast. A bool is stored as 0 or 1, whatever was read."""
    if value.dtype is bool_ or not target.buffers.isdisjoint(value.buffers):
        return False
    sides = target, value
    if not all(arrays.is_memory(x) and context.unstored.isdisjoint(x.buffers) for x in sides):
        return False
    if any(context.locate(arrays.unview(x)[0]).padded is not None for x in sides):
        return False
    return all(step_kind(_step(context, x, axis), x.dtype, context.assumptions) == "dense" for x in sides)


def _step(context: Context, x: Expr, axis: int) -> Expr:
    """The bytes of a step along an axis."""
    return polynomial.coefficient(context.address(x, AXES[: len(x.shape)])[1], AXES[axis]) or ZERO
