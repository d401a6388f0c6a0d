"""A nest of loops that computes elementwise arrays and reductions, a vector at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tegula.ir import arrays, loops, pointwise, polynomial, scalar, semantics
from tegula.ir.accesses import Role, contains, everywhere, reached, varies
from tegula.ir.expr import AXES, ZERO, Expr, Shape, const, nodes
from tegula.ir.repeats import division, parts_of
from tegula.schedule.coalescing import coalesced
from tegula.schedule.context import Context, outer_count
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.fields import Fields, fields_among
from tegula.schedule.indirection import far_gathers, prefetch_later_row
from tegula.schedule.layout import (
    FEW,
    LINE,
    is_contiguous,
    is_reversed,
    is_short_step,
    long_axes,
    memory_views,
    step_kind,
)
from tegula.schedule.prefetching import prefetch

Totals = Sequence[Expr]
Step = Callable[[Elements, Shape, Totals], Totals | None]

_COSTLY = 16  # instructions for each register, past which empty lanes are dear even in few rows
_LIGHT = 4  # instructions for each register
_MUCH = 1 << 22  # bytes
_MANY_ROWS = 1024
_LONG_ROW = 191  # elements, past which it pays to prefetch along a row
_MOST_MASKED = 64  # lanes


class Output(NamedTuple):
    """A view of memory, and what a sweep writes to it: an elementwise expression, or a reduction of one."""

    target: Expr
    value: Expr
    whole: bool = False

    @property
    def swept(self) -> Expr:
        return pointwise.swept(self.value)


def swept_shape(context: Context, outputs: Sequence[Output]) -> Shape:
    """The sizes of the loops that compute some outputs."""
    reduced = next((output.value.attr[1] for output in outputs if output.value.op == "reduce"), ())
    exprs = [expr for output in outputs for expr in (output.swept, output.target)]
    return coalesced(context, exprs, outputs[0].swept.shape, reduced)


def work(values: Sequence[Expr]) -> int:
    """Roughly the instructions for one register of elements."""
    parts = (part for part in nodes(values) if part.shape and scalar.is_elementwise(part))
    return sum(12 if part.op in semantics.MATH else 1 for part in parts)


class Nest:
    """`axis` is the one whose elements become lanes, and `strided` counts the accesses that are not dense along it.

    Of those, the `scattered` ones cannot even use whole registers of memory. The views `ahead` have the same shape,
    and are prefetched on the way. `shape` is that of the loops, in which short rows may have become one.
    """

    def __init__(self, context: Context, outputs: Sequence[Output], ahead: Sequence[Expr] = ()) -> None:
        self.context, self.outputs, self.shape = context, outputs, swept_shape(context, outputs)
        self.reductions = [output for output in outputs if output.value.op == "reduce"]
        self.reduced: tuple[int, ...] = self.reductions[0].value.attr[1] if self.reductions else ()
        if self.shape != outputs[0].swept.shape:
            ahead = [view for view in ahead if coalesced(context, [view], view.shape, self.reduced) == self.shape]
        (self.scattered, is_tiny, self.strided), self.axis = self._vector_axis()
        self.widest = self._widest()
        self.lanes = FEW if is_tiny else context.machine.masked_lanes(self.widest)
        self.ahead = [view for view in ahead if is_contiguous(view, self.axis or 0, context.assumptions)]

    def _widest(self) -> int:
        """The bytes of the widest element that vectors hold. An index that chooses a whole row is a scalar."""
        parts = list(nodes([output.value for output in self.outputs]))
        indices = (part.args[1] for part in parts if part.op == "gather" and part.shape == self.shape)
        scalars = set(nodes(x for x in indices if self.axis is not None and not varies(x, self.axis)))
        scalars.update(filter(division, nodes(x for x in parts if x.op == "cast" and parts_of(x))))  # never computed
        return max((x.dtype.size for x in parts if x.shape and x.op != "fill" and x not in scalars), default=4)

    def _fits_register(self, axis: int) -> bool:
        """Whether there are rows along `axis`, and they are so short that loops would cost more than their work."""
        has_rows = any(other.hi > 1 for k, other in enumerate(self.shape) if k != axis)
        return has_rows and self.context.assumptions.at_most(self.shape[axis], self.context.machine.lanes)

    def _has_many_rows(self, axis: int, longest: int) -> bool:
        """Whether rows are no longer than this, and so many that they are worth another variant of the function."""
        assumptions = self.context.assumptions
        is_costly = longest == FEW and work([output.value for output in self.outputs]) > _COSTLY
        is_many = self.rows_are_many([axis], 4 * self.context.machine.lanes if is_costly else None)
        return bool(assumptions.decide((assumptions.ceiling(self.shape[axis]) <= longest) & is_many))

    def rows_are_many(self, along: Sequence[int], past: int | None = None) -> Expr:
        """The condition that the whole task has many rows along these axes."""
        many, ceiling = past or _MANY_ROWS, self.context.assumptions.ceiling
        others = (ceiling(size) for axis, size in enumerate(self.shape) if axis not in along)
        return scalar.product(scalar.minimum(size, many + 1) for size in others) > many

    def _vector_axis(self) -> tuple[tuple[int, bool, int], int | None]:
        """The last of the best axes, after its faults: scattered accesses, a tiny size, and strided accesses."""
        access, context, assumptions = everywhere(self.outputs[0].swept.shape), self.context, self.context.assumptions
        exprs = [output.swept for output in self.outputs]
        exprs += [output.target for output in self.outputs if output.value.op != "reduce"]
        offsets = {
            (context.locate(part).at(found.position), part.dtype): None
            for expr in exprs
            for part, found in reached(expr, access)
            if arrays.is_source(part) and found.role is not Role.STORED and part not in context.unstored
        }
        faults: dict[int, tuple[int, bool, int]] = {}
        for axis in reversed(long_axes(self.shape)):
            steps = [(polynomial.coefficient(offset, AXES[axis]) or ZERO, dtype) for offset, dtype in offsets]
            strided = [step for step in steps if step_kind(*step, assumptions) == "strided"]
            scattered = sum(not is_short_step(*step, assumptions) for step in strided)
            is_tiny = self._fits_register(axis) and (self.shape[axis].hi <= FEW or self._has_many_rows(axis, FEW))
            faults[axis] = scattered, is_tiny, len(strided)
            if not any(faults[axis]):
                break
        gathers = [x.args for x in nodes(exprs) if x.op == "gather" and x.shape == self.shape and x.args[1].buffers]
        gathered = {axis: len({source for source, index in gathers if varies(index, axis)}) for axis in faults}
        best = min(faults, key=lambda axis: (faults[axis][0] + gathered[axis], *faults[axis][1:]), default=None)
        return ((0, False, 0) if best is None else faults[best]), best

    def run(self) -> None:
        kept = [axis for axis in range(len(self.shape)) if axis not in self.reduced and axis != self.axis]
        body = self._across_lanes if self.axis is None or self.axis in self.reduced else self._within_lanes
        self._nest(kept, (ZERO,) * len(self.shape), (), lambda index, _: body(index))

    def _nest(
        self, axes: Sequence[int], index: Shape, totals: Totals, body: Callable[[Shape, Totals], Totals | None]
    ) -> Totals:
        if not axes:
            return body(index, totals) or ()
        alike = self.axis is not None and (self.axis in self.reduced) == (axes[0] in self.reduced)
        return self.context.loop(
            outer_count(tuple(self.shape[axis] for axis in [*axes, *[self.axis or 0] * alike])),
            lambda i, *carried: self._nest(axes[1:], arrays.replaced(index, axes[0], i), carried, body),
            totals,
        )

    @functools.cached_property
    def _read_fields(self) -> list[Fields]:
        values = [arrays.viewed_at_leaves(output.swept) for output in self.outputs if self.strided]
        return list(fields_among(self.context, [x for x in memory_views(values) if x.shape], self.axis or 0))

    @functools.cached_property
    def _written_fields(self) -> list[Fields]:
        """Those that make whole records, and are all that the sweep writes to their buffer."""
        targets = [output.target for output in self.outputs if self.strided and output.value.op != "reduce"]
        return [
            fields
            for fields in fields_among(self.context, targets, self.axis or 0)
            if fields.places == list(range(fields.step))
            and all(x in fields.views or x.buffers.isdisjoint(fields.views[0].buffers) for x in targets)
        ]

    def _identities(self, width: int) -> list[Expr]:
        values = [output.value for output in self.reductions]
        return [loops.splat(const(semantics.identity(x.attr[0], x.dtype), x.dtype), width) for x in values]

    def _step(self, elements: Elements, index: Shape, totals: Totals, masked: bool) -> Totals:
        """Computes every output at one position, and adds to the totals."""
        results, pending = [], iter(zip(totals, self._identities(0)))
        for fields in self._read_fields:
            elements.load_fields(fields, index)
        for output in self.outputs:
            if any(output.target in fields.views for fields in self._written_fields):
                elements.hold_field(output.target, index, elements.value(output.value, index))
                continue
            if output.value.op != "reduce":
                elements.assign(output.target, index, elements.value(output.value, index), output.whole)
                continue
            (total, identity), kind, x = next(pending), output.value.attr[0], output.swept
            valid = elements.valid if masked else None
            if kind == "add" and x.op == "mul" and x.dtype.is_float and total.shape:
                a, b = (elements.value(arg, index if arg.shape else ()) for arg in x.args)
                new = loops.multiply_add(total, a, b, x.dtype)
                results.append(scalar.select(valid, new, total) if valid else new)
            else:
                value = elements.value(x, index)
                results.append(scalar.apply(kind, total, scalar.select(valid, value, identity) if valid else value))
        for fields in self._written_fields:
            elements.store_fields(fields, index)
        return results

    def _along(self, index: Shape, totals: Totals, body: Step) -> Totals:
        """Runs along the vector axis: several registers at a time, and then single ones with a mask."""
        context, axis, lanes = self.context, self.axis, self.lanes
        if axis is None:
            return body(Elements(context), index, totals) or ()
        size, wide = self.shape[axis], context.machine.whole_lanes(self.widest) * self._unroll()
        while wide > max(size.hi, lanes):
            wide //= 2
        if self._fits_register(axis):
            row, start = Elements(context, lanes, size), arrays.replaced(index, axis, LANE)
            row.reads_on = bool(context.streams.inputs)  # through the rows that follow
            return context.branch(size > 0, lambda: body(row, start, totals), lambda: totals)
        if self._may_straighten(axis, wide):
            return self._straight(index, axis, totals, body)
        streamed = (out.target for out in self.outputs if not context.streams.outputs.isdisjoint(out.target.free))
        target = min(streamed, key=lambda x: x.dtype.size, default=None)
        if target is None or not self._may_start_at_a_line(size):
            return self._stretch(index, axis, ZERO, size, wide, totals, body)
        head = scalar.minimum(-context.pointer(target, index) % LINE // target.dtype.size, size)
        head = scalar.select(context.streams.bypass, head, 0)

        def part(k: Expr) -> None:
            """What comes before the first whole cache line, and then the rest."""
            length = context.let(scalar.clamp(scalar.select(k > 0, size - head, head), 0, size.hi))
            self._stretch(index, axis, context.let(k * head), length, wide, (), body)

        return context.loop(2, part)

    def _may_start_at_a_line(self, size: Expr) -> bool:
        """Not in a short row, nor where vectors would then cut across the runs of lanes that share an element."""
        has_runs = any(map(division, nodes([output.value for output in self.outputs])))
        return not (self.reductions or has_runs or self.context.assumptions.at_most(size, _MOST_MASKED))

    def _is_light(self) -> bool:
        return not (self.strided or self.reductions) and work([output.value for output in self.outputs]) <= _LIGHT

    def _waits_for_memory(self) -> bool:
        """A light sweep that writes little reads little, however large its inputs are."""
        if not self.context.streams.inputs:
            return False
        targets = (arrays.unview(output.target)[0] for output in self.outputs)
        writes_much = scalar.some(scalar.product(x.shape) >= _MUCH // x.dtype.size for x in targets)
        return not self._is_light() or bool(self.context.assumptions.decide(writes_much))

    def _stretch(
        self, index: Shape, axis: int, first: Expr, size: Expr, wide: int, totals: Totals, body: Step
    ) -> Totals:
        context, lanes = self.context, self.lanes
        done = size // wide * wide

        def unrolled(i: Expr, *carried: Expr) -> Totals | None:
            self._prefetch(index, axis, first + i * wide, wide)
            elements = Elements(context, wide)
            elements.is_light = self._is_light()
            elements.reads_on = self._waits_for_memory() and not context.assumptions.at_most(size, _LONG_ROW)
            return body(elements, arrays.replaced(index, axis, first + i * wide + LANE), carried)

        def single(i: Expr, *carried: Expr) -> Totals | None:
            start = done + i * lanes
            self._prefetch(index, axis, first + start, lanes)
            count = None if (size % lanes).value == 0 else scalar.minimum(size - start, lanes)
            return body(Elements(context, lanes, count), arrays.replaced(index, axis, first + start + LANE), carried)

        if size.hi >= wide:
            parts = context.loop(size // wide, unrolled, self._identities(wide) if totals else ())
            kinds = [output.value.attr[0] for output in self.reductions]
            folded = [loops.fold(kind, part, lanes) for kind, part in zip(kinds, parts)]
            fresh = list(totals) == self._identities(lanes)
            totals = folded if fresh else list(map(scalar.apply, kinds, totals, folded))
        return context.loop(scalar.cdiv(size % wide, lanes), single, totals)

    def _prefetch(self, index: Shape, axis: int, start: Expr, width: int) -> None:
        def lines(view: Expr) -> None:
            for lane in range(0, width, LINE // view.dtype.size):
                prefetch(self.context, view, arrays.replaced(index, axis, start + lane))

        for view in self.ahead:
            self.context.branch(self.context.streams.caches(view), functools.partial(lines, view))
        for gather in self._far_gathers():
            prefetch_later_row(self.context, gather, arrays.replaced(index, axis, start), axis, width)

    def _far_gathers(self) -> list[Expr]:
        """Only those whose indices can be read ahead: a row of theirs is being swept, and the sweep makes none."""
        if self.axis is None or not {*self.reduced} <= {self.axis} or not self._waits_for_memory():
            return []
        made = {buffer for output in self.outputs for buffer in output.target.buffers}
        gathers = far_gathers(self.context, [output.swept for output in self.outputs], self.axis)
        return [x for x in gathers if x.shape == self.shape and made.isdisjoint(x.buffers)]

    def _may_straighten(self, axis: int, wide: int) -> bool:
        machine, size = self.context.machine, self.shape[axis]
        if not machine.has("avx512bw") or wide == self.lanes:  # masks are dear, or so is the code for each register
            return False
        if size.value is not None:
            return bool(size.value % wide) and size.value <= min(2 * wide, _MOST_MASKED)
        if self._only_reduces_a_tile(axis):
            return True
        return (not self.ahead or self._is_light()) and self._has_many_rows(axis, min(wide, _MOST_MASKED))

    def _only_reduces_a_tile(self, axis: int) -> bool:
        """If so, masks for all of its capacity cost little."""
        values = [output.value for output in self.outputs]
        stored = (out for out in self.outputs if out.value.op != "reduce" and out.target not in self.context.unstored)
        is_light = work(values) <= _COSTLY and not any(contains(value, "gather") for value in values)
        return axis in self.reduced and self.shape[axis].hi <= _MOST_MASKED and is_light and not any(stored)

    def _straight(self, index: Shape, axis: int, totals: Totals, body: Step) -> Totals:
        """A row of a few registers, without loops."""
        assumptions, size, start = self.context.assumptions, self.shape[axis], 0
        is_tile = self._only_reduces_a_tile(axis)
        registers = (
            assumptions.fix(scalar.cdiv(const(size.hi) if is_tile else assumptions.ceiling(size), self.lanes)) or 0
        )
        widths = [self.lanes << bit for bit in reversed(range(registers.bit_length())) if registers >> bit & 1]
        for width in [self.lanes] * registers if totals else widths:
            self._prefetch(index, axis, const(start), width)
            # A masked store has to read its cache line first.
            is_whole = not is_tile and assumptions.decide(size >= start + width)
            elements = Elements(self.context, width, None if is_whole else scalar.clamp(size - start, 0, width))
            elements.reads_on = bool(self.context.streams.inputs) and not (is_tile or is_whole)
            totals = body(elements, arrays.replaced(index, axis, LANE + start), totals) or ()
            start += width
        return totals

    def _unroll(self) -> int:
        """Fewer registers at a time where each element is wide, or long in the making."""
        paddings = sum(part.op == "concat" for part in nodes([output.value for output in self.outputs]))
        if (self.strided and not self._only_reverses()) or paddings > 4:  # each has a mask for every register
            return 1
        is_long = work([output.value for output in self.outputs]) > 40 or len(self.reductions) > 3
        return max(self.context.machine.unroll >> ((self.widest == 8) + is_long), 1)

    def _only_reverses(self) -> bool:
        """Whether a sweep that streams is dense but for reads that run backwards. A step has a branch to share."""
        context, axis = self.context, self.axis or 0
        views = memory_views([arrays.viewed_at_leaves(out.value) for out in self.outputs if context.streams.outputs])
        return self.strided == sum(is_reversed(view, axis, context.assumptions) for view in views)

    def _within_lanes(self, outer: Shape) -> None:
        """Each lane has its own results."""

        def body(elements: Elements, index: Shape, _: Totals) -> None:
            def step(position: Shape, totals: Totals) -> Totals:
                own = Elements(self.context, elements.width, elements.count)
                if not self.reduced:
                    own.reads_on, own.is_light = elements.reads_on, elements.is_light
                return self._step(own, position, totals, masked=False)

            totals = self._nest(self.reduced, index, self._identities(elements.width), step)
            for output, total in zip(self.reductions, totals):
                elements.store(output.target, index, total, output.whole)

        self._along(outer, (), body)

    def _across_lanes(self, outer: Shape) -> None:
        """The lanes add up to one result. Each row has totals of its own, so that it need not wait for the last."""
        identities = self._identities(0 if self.axis is None else self.lanes)
        kinds = [output.value.attr[0] for output in self.reductions]

        def row(index: Shape, totals: Totals) -> Totals:
            own = self._along(index, identities, functools.partial(self._step, masked=True))
            return own if list(totals) == identities else list(map(scalar.apply, kinds, totals, own))

        totals = self._nest([axis for axis in self.reduced if axis != self.axis], outer, identities, row)
        self._store_totals(outer, totals)

    def _store_totals(self, outer: Shape, totals: Totals) -> None:
        for output, total in zip(self.reductions, totals):
            Elements(self.context).store(output.target, outer, loops.fold(output.value.attr[0], total, 0))
