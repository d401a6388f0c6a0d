"""Which accesses of a sweep the processor does not foresee, and what to ask for in their place."""

from __future__ import annotations

from tegula.ir import arrays, loops, scalar
from tegula.ir.accesses import Role, everywhere, is_position, reached, varies
from tegula.ir.expr import AXES, ZERO, Expr, Shape
from tegula.schedule.context import Context
from tegula.schedule.layout import LINE, is_contiguous, long_axes

AHEAD = 4096  # bytes by which a prefetch leads
_SHORT_PITCH = 4 * LINE  # bytes from row to row
_LONGEST_PITCH = 1 << 15  # the same, up to which a prefetch may lead by a whole row
_LARGE = 1 << 22  # bytes of a tensor


def prefetch(context: Context, x: Expr, index: Shape) -> None:
    """Asks for the memory that `x[index]` reads, except scratch memory and what is broadcast."""
    own = everywhere(x.shape)
    for source, access in reached(x, own):
        spans = all(any(axis in entry.free for entry in access.position) for axis, _ in own.space)
        is_plain = access.role <= Role.ELEMENT or (access.role is Role.INDEXED and _is_repeat(access.position))
        if arrays.is_source(source) and is_plain and spans and context.locate(source).padded is None:
            context.emit(loops.Prefetch(*context.address(source, arrays.at(access.position, index))))


def _is_repeat(position: Shape) -> bool:
    """Whether a gather reads at a formula in the position alone, and not by an array of indices."""
    return all(var in AXES or not is_position(var) for entry in position for var in entry.free)


def has_many_short_rows(context: Context, source: Expr) -> bool:
    """Most accesses to such a tensor are masked, and the processor foresees none of those."""
    strides, is_large = context.locate(source).strides, scalar.product(source.shape) >= _LARGE // source.dtype.size
    return bool(strides[1:] and context.assumptions.decide((strides[-2] <= _SHORT_PITCH) & is_large))


def is_read_by_rows(context: Context, gather: Expr) -> bool:
    """Whether a gather reads much of one row of a large tensor, and then of the next."""
    source, axis, assumptions = gather.args[0], gather.attr, context.assumptions
    if not arrays.is_memory(source) or source.buffers.isdisjoint(context.streams.inputs):
        return False
    if not any(varies(source, other) for other in long_axes(source.shape) if other != axis):
        return False
    most = scalar.minimum(2 * assumptions.ceiling(gather.shape[axis]), _LONGEST_PITCH // gather.dtype.size)
    return bool(assumptions.decide(source.shape[axis] <= most)) and is_contiguous(source, axis, assumptions)


def lead_by_rows(context: Context, source: Expr) -> Expr:
    """A sweep that reads each row out of order asks for the same columns of a later row, unless rows are long."""
    strides = context.locate(source).strides
    pitch = strides[-2] if strides[1:] else ZERO
    return scalar.select((pitch > 0) & (pitch <= _LONGEST_PITCH), scalar.maximum(pitch, AHEAD), -AHEAD)
