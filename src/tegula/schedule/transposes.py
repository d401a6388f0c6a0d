"""Transposes in registers, for memory that is contiguous along another axis than the one that a loop wants."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import Expr
from tegula.schedule.context import Context
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.layout import last_long_axis, turned_axis
from tegula.types.dtypes import integer


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """A square of registers. Each round swaps one bit of the row's number with that bit of the lane's."""
    rows, width, bit = list(rows), len(rows), 1
    while bit < width:
        low = [width + lane - bit if lane & bit else lane for lane in range(width)]
        high = [width + lane if lane & bit else lane + bit for lane in range(width)]
        for r in (r for r in range(width) if not r & bit):
            rows[r], rows[r + bit] = (loops.shuffle(rows[r], rows[r + bit], order) for order in (low, high))
        bit *= 2
    return rows


def copy_turned(context: Context, target: Expr, along: int, source: Expr, across: int) -> None:
    """Copies between views of memory that are contiguous along different axes, a square at a time."""
    shape, dtype = target.shape, target.dtype
    bits, word = integer(dtype.bits, signed=False), integer(max(dtype.bits, 32), signed=False)
    lanes = context.machine.lanes_of(word)

    def square(*index: Expr) -> None:
        corner = [position * lanes if axis in (along, across) else position for axis, position in enumerate(index)]
        counts = {axis: scalar.minimum(shape[axis] - corner[axis], lanes) for axis in (along, across)}

        def at(fixed: int, r: int, moving: int) -> tuple[Expr, ...]:
            """Rows past the edge repeat the last one: even a masked access is slow far outside its memory."""
            row = corner[fixed] + scalar.minimum(r, counts[fixed] - 1) if r else corner[fixed]
            return arrays.replaced(arrays.replaced(corner, fixed, row), moving, corner[moving] + LANE)

        def load(r: int) -> Expr:
            value = Elements(context, lanes, counts[across]).vector(source, at(along, r, across))
            return scalar.cast(scalar.bitcast(value, bits), word)

        for r, register in enumerate(transposed(list(map(load, range(lanes))))):
            elements = Elements(context, lanes, scalar.select(r < counts[across], counts[along], 0))
            elements.store(target, at(across, r, along), scalar.bitcast(scalar.cast(register, bits), dtype))

    context.nest(
        tuple(scalar.cdiv(size, lanes) if axis in (along, across) else size for axis, size in enumerate(shape)), square
    )


@contextlib.contextmanager
def upright(context: Context, x: Expr) -> Iterator[Expr]:
    """`x` itself, or if it is a transposed view of memory, a copy that is contiguous along its last axis."""
    if not context.machine.shuffles or (axis := turned_axis(x, context.assumptions)) is None:
        yield x
        return
    with context.scratch(x.dtype, x.shape, context.row_multiples(x.shape)) as copy:
        copy_turned(context, copy, last_long_axis(x.shape) or 0, x, axis)
        yield copy
