"""Prefetches the rows that later steps of a loop, or of a sweep, will look up through a table of indices.

for k in range(n): total += table[ids[k]]    also asks for    table[ids[k + 16]]
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tegula.ir import arrays, loops, pointwise, polynomial, scalar
from tegula.ir.accesses import varies
from tegula.ir.expr import ZERO, Expr, Shape, const, nodes
from tegula.ir.stmt import Let, Loop, defined
from tegula.schedule.context import Context
from tegula.schedule.elements import Elements
from tegula.schedule.layout import LINE, is_contiguous, operands_of

_AHEAD = 16  # steps
_LEAD = 4096  # bytes, in a sweep
LONGEST_ROW = 2048  # bytes, past which the processor finds the stream by itself
_CACHED = 1 << 20  # bytes of a table that needs no help


def prefetch_lookups(context: Context, loop: Loop, stmt: Let) -> None:
    """To follow a statement of the loop's body, which does something if that has read an index for each step."""
    source, position = arrays.unview(stmt.value) if stmt.value and arrays.is_memory(stmt.value) else (ZERO, ())
    if not position or not stmt.var.dtype.is_integer or not polynomial.coefficient(position[-1], loop.index):
        return
    later = arrays.substitute(position[-1], {loop.index: loop.index + _AHEAD})
    if later is position[-1]:
        return
    clamped = arrays.view(source, (), [*position[:-1], scalar.clamp(later, 0, source.shape[-1] - 1)])
    for row in _rows(context, loop, stmt.var):
        ahead = arrays.substitute(row, {stmt.var: Elements(context).value(clamped, ())})
        prefetch_row(context, ahead)


def far_gathers(context: Context, values: Sequence[Expr], axis: int) -> list[Expr]:
    """The operands of a sweep along `axis` that gather whole rows of a tensor that the caches do not hold."""
    gathers = (x for x in operands_of(values) if x.op == "gather" and x.attr != axis and arrays.is_memory(x.args[0]))
    far = (x for x in gathers if x.args[0].buffers & context.streams.inputs and not varies(x.args[1], axis))
    return [x for x in far if is_contiguous(x.args[0], axis, context.assumptions)]


def prefetch_later_row(context: Context, gather: Expr, index: Shape, axis: int, width: int) -> None:
    """While a sweep reads `width` elements at `index`, asks for the same columns of a row that comes soon."""
    (source, positions), down, size = gather.args, gather.attr, gather.dtype.size
    rows = scalar.cdiv(const(_LEAD), scalar.maximum(gather.shape[axis] * size, 1))
    later = arrays.replaced(index, down, scalar.minimum(index[down] + rows, gather.shape[down] - 1))
    position = Elements(context).value(positions, later)
    context.prefetch_lines(*context.address(source, arrays.replaced(later, down, position)), width * size)


def is_worth_prefetching(context: Context, row: Expr) -> bool:
    """Whether a view is a short row of a large tensor."""
    at_most, size = context.assumptions.at_most, row.dtype.size
    is_short = at_most(row.shape[-1] * size, LONGEST_ROW)
    is_far = is_short and not at_most(scalar.product(arrays.unview(row)[0].shape) * size, _CACHED)
    return is_far and is_contiguous(row, len(row.shape) - 1, context.assumptions)


def prefetch_row(context: Context, row: Expr) -> None:
    base, first = context.address(row, (ZERO,) * len(row.shape))
    size = scalar.minimum(row.shape[-1] * row.dtype.size, LONGEST_ROW)
    context.loop(scalar.cdiv(size, LINE), lambda line: context.emit(loops.Prefetch(base, first + line * LINE)))
    context.emit(loops.Prefetch(base, first + size - 1))


def _rows(context: Context, loop: Loop, index: Expr) -> Iterator[Expr]:
    """The short rows of large tensors that the body reads, and that nothing in it but `index` places."""
    values = [pair[1] for stmt in loop.body.body if (pair := pointwise.assignment(stmt))]
    others = defined([loop]) - {index}
    for view in nodes(values):
        if view.op != "view" or not view.shape or not arrays.is_memory(view) or index not in view.free:
            continue
        is_row = all(size.hi <= 1 for size in view.shape[:-1])
        if not is_row or not others.isdisjoint(view.free) or any(index in size.free for size in view.shape):
            continue
        if is_worth_prefetching(context, view):
            yield view
