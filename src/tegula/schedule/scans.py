"""Scans: within registers along the last axis, and from row to row along any other."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import AXES, ONE, ZERO, Expr, Shape, const
from tegula.schedule.context import Context, outer_count
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.layout import last_long_axis
from tegula.schedule.nests import Output
from tegula.schedule.prefetching import prefetch
from tegula.schedule.sweeps import sweep, upright_operands
from tegula.types.dtypes import i32, i64

Step = Callable[..., Sequence[Expr] | None]

_FOLDED = 8  # registers that a step of a total takes in
_NARROW = 4  # lanes that are enough for the shortest rows
_AHEAD = 128  # such rows by which a prefetch leads


def scan(context: Context, output: Output) -> None:
    xs, function = arrays.scanned(output.value.args)
    with upright_operands(context, xs) as xs:
        scanner = _Scanner(context, output, xs, function)
        lines = tuple(ONE if axis in (scanner.axis, scanner.last) else size for axis, size in enumerate(scanner.shape))
        if scanner.last == scanner.axis:
            context.nest(lines, scanner.along_lanes)
        else:
            context.nest(lines, scanner.down_narrow_rows if scanner.is_narrow else scanner.down_rows)


class _Scanner:
    """The function has no identity, so where nothing comes earlier, its result is computed and then left unused."""

    def __init__(self, context: Context, output: Output, xs: Shape, function: arrays.Combiner) -> None:
        self.context, self.output, self.xs, self.function = context, output, xs, function
        self.axis, self.is_total = output.value.attr
        self.shape = self.xs[0].shape
        self.last = max(last_long_axis(self.shape) or 0, self.axis)  # the axis of the lanes
        self.is_narrow = context.assumptions.at_most(self.shape[self.last], _NARROW)
        is_wide = any(x.dtype.bits == 64 for x in self.xs)
        self.width = _NARROW if self.is_narrow else context.machine.lanes_of(i64 if is_wide else i32)

    def _zeros(self) -> list[Expr]:
        return [loops.splat(const(0, x.dtype), self.width) for x in self.xs]

    def _store(self, elements: Elements, index: Shape, values: Sequence[Expr]) -> None:
        if not self.is_total:
            elements.store(self.output.target, index, values[0], self.output.whole)

    def _combine(self, earlier: Sequence[Expr], later: Sequence[Expr]) -> list[Expr]:
        return [loops.splat(value, loops.lanes(later[0])) for value in self.function(earlier, later)]

    def _after(self, exists: Expr, earlier: Sequence[Expr], later: Sequence[Expr]) -> list[Expr]:
        return [scalar.select(exists, both, own) for both, own in zip(self._combine(earlier, later), later)]

    def _each_vector(self, step: Step, inits: Sequence[Expr] = (), start: Expr = ZERO) -> Shape:
        """`step(elements, position, *carried)` for the whole vectors of a row, and then for what is left."""
        context, width, size = self.context, self.width, self.shape[self.last] - start
        whole, left = (ZERO, size) if self.is_narrow else (size // width, size % width)

        def vector(position: Expr, count: Expr | None, state: Sequence[Expr]) -> Sequence[Expr] | None:
            elements = Elements(context, width, count)
            elements.reads_on = bool(context.streams.inputs) and not self.is_narrow
            return step(elements, start + position * width, *state)

        carried = context.loop(whole, lambda i, *state: vector(i, None, state), inits)
        return context.branch(left > 0, lambda: vector(whole, left, carried), lambda: carried)

    def _in_register(self, values: list[Expr]) -> list[Expr]:
        """The scan of one vector. For a total, a longer one first has its neighbours combined until it fits."""
        width = self.width
        while (lanes := loops.lanes(values[0])) > width:
            values = self._combine(*([loops.shuffle(x, x, range(at, lanes, 2)) for x in values] for at in (0, 1)))
        for distance in (1 << level for level in range(width.bit_length() - 1)):
            shifted = [loops.shuffle(x, x, [(lane - distance) % width for lane in range(width)]) for x in values]
            blend = [lane if lane < distance else width + lane for lane in range(width)]
            values = [loops.shuffle(x, both, blend) for x, both in zip(values, self._combine(shifted, values))]
        return values

    def along_lanes(self, *outer: Expr) -> None:
        context, width = self.context, self.width

        def step(elements: Elements, start: Expr, *previous: Expr) -> list[Expr]:
            index = arrays.replaced(outer, self.axis, start + LANE)
            values = self._in_register([elements.vector(x, index) for x in self.xs])
            values = self._after(start > 0, [loops.shuffle(x, x, [width - 1] * width) for x in previous], values)
            self._store(elements, index, values)
            return values

        if self.is_narrow and (rows := last_long_axis(self.shape[: self.axis])) is not None:
            for x in self.xs if self.is_total else (*self.xs, self.output.target):
                prefetch(context, x, arrays.replaced(outer, rows, outer[rows] + _AHEAD))
        wide = _FOLDED * width
        count = self.shape[self.axis] // wide if self.is_total and not self.is_narrow else ZERO
        carried = context.loop(count, lambda i, *state: step(Elements(context, wide), i * wide, *state), self._zeros())
        latest, *_ = self._each_vector(step, carried, count * wide)
        if self.is_total:
            with context.scratch(latest.dtype, (const(width),)) as lanes:
                Elements(context, width).store(lanes, (LANE,), latest)
                total = Elements(context).value(lanes, ((self.shape[self.axis] - 1) % width,))
                Elements(context).store(self.output.target, outer, total)

    def _next_row(self, elements: Elements, index: Shape, row: Expr, earlier: Sequence[Expr]) -> list[Expr]:
        index = arrays.replaced(index, self.axis, row)
        values = self._after(row > 0, earlier, [elements.vector(x, index) for x in self.xs])
        self._store(elements, index, values)
        return values

    def down_narrow_rows(self, *outer: Expr) -> None:
        context, index = self.context, arrays.replaced(outer, self.last, LANE)

        def columns(elements: Elements, _: Expr) -> None:
            latest, *_others = context.loop(
                self.shape[self.axis],
                lambda row, *earlier: self._next_row(elements, index, row, earlier),
                self._zeros(),
            )
            if self.is_total:
                elements.store(self.output.target, index, latest)

        self._each_vector(columns)

    def down_rows(self, *outer: Expr) -> None:
        """The latest row of each component stays in scratch memory, so that the operands are read in order."""
        context, columns = self.context, (self.shape[self.last],)
        with contextlib.ExitStack() as stack:
            latest = [stack.enter_context(context.scratch(x.dtype, columns, {0: self.width})) for x in self.xs]

            def step(row: Expr, elements: Elements, start: Expr) -> None:
                column = start + LANE
                earlier = [elements.vector(buffer, (column,)) for buffer in latest]
                values = self._next_row(elements, arrays.replaced(outer, self.last, column), row, earlier)
                for buffer, value in zip(latest, values):
                    Elements(context, self.width).store(buffer, (column,), value)

            def each_row(row: Expr) -> None:
                self._each_vector(functools.partial(step, row))

            context.loop(outer_count((self.shape[self.axis], *columns)), each_row)
            if self.is_total:
                target = arrays.view(self.output.target, columns, arrays.replaced(outer, self.last, AXES[0]))
                sweep(context, [Output(target, latest[0])])
