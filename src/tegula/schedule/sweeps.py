"""Sweeps: brings elementwise arrays and reductions into a form that one nest of loops computes well."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence, Set

from tegula.ir import arrays, scalar
from tegula.ir.accesses import starts, varies
from tegula.ir.expr import AXES, ZERO, Expr, Shape, nodes
from tegula.schedule.column_totals import in_bands
from tegula.schedule.context import Context
from tegula.schedule.copies import run_or_copy
from tegula.schedule.layout import (
    agreed_axis,
    is_contiguous,
    is_masked,
    last_long_axis,
    long_axes,
    memory_views,
    turned_axis,
)
from tegula.schedule.nests import Nest, Output, work
from tegula.schedule.row_totals import side_by_side
from tegula.schedule.transposes import copy_turned, upright

_SHORT = 1 << 14  # elements of a row whose copy stays in the cache
_LIGHT = 4  # operations that may be written out for each row of a square


def sweep(context: Context, outputs: Sequence[Output], ahead: Sequence[Expr] = ()) -> None:
    """Computes outputs that sweep one shape, and reduce the same axes if any. Later ones may read earlier ones."""
    if outputs[1:] or (not _pads_one_axis(outputs[0].value) and is_one_nest(context, outputs[0].value)):
        _in_order(context, outputs, ahead)
        return
    ((target, value, _),) = outputs
    if value.op == "reduce":  # of a padding that could be masked when it was fused, but not since it was tiled
        x = value.args[0]
        with context.scratch(x.dtype, x.shape, context.row_multiples(x.shape)) as copy:
            sweep(context, [Output(copy, x)])
            _in_order(context, [outputs[0]._replace(value=arrays.reduce(value.attr[0], copy, value.attr[1]))], ())
        return
    parts = [Output(*piece) for piece in pieces(target, value)]
    for group in [parts] if _are_fields(parts) and target.buffers.isdisjoint(value.buffers) else zip(parts):
        _in_order(context, group, ())


def _are_fields(parts: Sequence[Output]) -> bool:
    """Whether the pieces of a concat are its columns, one each."""
    return all(part.target.shape == parts[0].target.shape and part.target.shape[-1].value == 1 for part in parts)


def _pads_one_axis(value: Expr) -> bool:
    """Whether it is a concat that has three pieces at most. Masks take less code than more pieces would."""
    return value.op == "concat" and not any(part.op == "concat" for part in value.args)


def is_one_nest(context: Context, value: Expr) -> bool:
    """Whether a value need not be cut into `pieces`."""
    return all(is_masked(x, context.machine, context.assumptions) for x in nodes([value]) if x.op == "concat")


def pieces(target: Expr, value: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Boxes of a target, each with its part of an elementwise value, in which no concat is left."""
    joined = next((part for part in nodes([value]) if part.op == "concat"), None)
    if joined is None:
        yield target, value
        return
    for part, start in zip(joined.args, starts(joined)):
        axis = joined.attr
        offsets = arrays.replaced([ZERO] * len(part.shape), axis, start)
        size = part.shape[axis]
        if target.shape[axis] is not joined.shape[axis]:  # only the leading corner is wanted
            size = scalar.minimum(scalar.maximum(target.shape[axis] - start, 0), size)
        shape = arrays.replaced(target.shape, axis, size)
        placed = arrays.view(part, joined.shape, [position - offset for position, offset in zip(AXES, offsets)])
        piece = arrays.box(replaced_in(value, joined, placed, {}), offsets, shape)  # within the box, `placed` is inside
        yield from pieces(arrays.box(target, offsets, shape), arrays.viewed_at_leaves(piece))


def _in_order(
    context: Context, outputs: Sequence[Output], ahead: Sequence[Expr], copied: Set[Expr] = frozenset()
) -> None:
    """Where no axis suits all memory, what is transposed passes through squares of registers."""
    plain = Nest(context, outputs, ahead)
    views = memory_views([output.value for output in outputs]) if plain.strided else []
    if row := next((view for view in views if copied.isdisjoint(view.free) and _is_strided_row(context, view)), None):
        with _dense_row(context, row) as copy:
            outputs = [out._replace(value=replaced_in(out.value, row, copy, {})) for out in outputs]
            _in_order(context, outputs, ahead, copied | copy.buffers)
        return
    if not plain.scattered:
        run_or_copy(in_bands(side_by_side(plain)))
        return
    values = [arrays.viewed_at_leaves(output.value) for output in outputs]
    if not (outputs[1:] or plain.reductions):
        _turn(context, outputs[0]._replace(value=values[0]))
        return
    with upright_operands(context, values, [output.target for output in outputs]) as copies:
        Nest(context, [output._replace(value=value) for output, value in zip(outputs, copies)]).run()


def _turn(context: Context, output: Output) -> None:
    """A square computes its own rows if that takes little code, and otherwise reads them from scratch memory."""
    (target, value, _), assumptions = output, context.assumptions
    last, along = last_long_axis(target.shape) or 0, turned_axis(target, assumptions)
    across = agreed_axis(arrays.leaves(value), assumptions) if along is None else None
    with contextlib.ExitStack() as stack:
        if across is None:
            (value,), across = stack.enter_context(upright_operands(context, [value])), last
        if (along := last if along is None else along) == across:
            Nest(context, [output._replace(value=value)]).run()
            return
        if work([value]) > _LIGHT:
            rows = arrays.permute(value, order := arrays.with_last(across, len(value.shape)))
            copy = stack.enter_context(context.scratch(rows.dtype, rows.shape, context.row_multiples(rows.shape)))
            Nest(context, [Output(copy, rows, whole=True)]).run()
            value = arrays.unpermute(copy, order)
        copy_turned(context, target, along, value, across)


def _is_strided_row(context: Context, view: Expr) -> bool:
    """Whether a view repeats one row, which is not contiguous, down its columns."""
    *others, last = long_axes(view.shape) or [0]
    if not others or any(varies(view, axis) for axis in others) or not varies(view, last):
        return False
    return not is_contiguous(view, last, context.assumptions) and context.assumptions.at_most(view.shape[last], _SHORT)


@contextlib.contextmanager
def _dense_row(context: Context, view: Expr) -> Iterator[Expr]:
    """The same view, over a copy of the row."""
    last = last_long_axis(view.shape) or 0
    shape = tuple(size if axis == last else scalar.minimum(size, 1) for axis, size in enumerate(view.shape))
    with context.scratch(view.dtype, shape, context.row_multiples(shape)) as copy:
        Nest(context, [Output(copy, arrays.corner(view, shape), whole=True)]).run()
        yield arrays.view(copy, view.shape, arrays.replaced([ZERO] * len(shape), last, AXES[last]))


@contextlib.contextmanager
def upright_operands(context: Context, values: Sequence[Expr], kept: Sequence[Expr] = ()) -> Iterator[Shape]:
    """The same values, over copies of whatever transposed memory they read, except the views that are `kept`."""
    with contextlib.ExitStack() as stack:
        for view in memory_views(values):
            if view not in kept and (copy := stack.enter_context(upright(context, view))) is not view:
                values = [replaced_in(value, view, copy, {}) for value in values]
        yield tuple(values)


def replaced_in(x: Expr, old: Expr, new: Expr, done: dict[Expr, Expr]) -> Expr:
    if x is old or not x.shape or not x.args or arrays.is_memory(x):
        return new if x is old else x
    if x not in done:
        done[x] = arrays.rebuild(x, tuple(replaced_in(arg, old, new, done) for arg in x.args), x.shape)
    return done[x]
