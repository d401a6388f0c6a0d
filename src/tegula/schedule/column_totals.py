"""Reduces long columns a band of rows at a time.

Running down whole columns would take a few cache lines from each row, which no processor foresees. The rows of a band
are instead read side by side from end to end, and its totals are added to the results so far.
"""

from __future__ import annotations

from tegula.ir import arrays, scalar
from tegula.ir.accesses import varies
from tegula.ir.expr import ZERO, Expr, Shape, const
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.layout import LINE, STREAMS, long_axes, memory_views
from tegula.schedule.nests import Nest, Totals
from tegula.schedule.prefetching import prefetch

_BAND = 8 << 10  # bytes of short rows, which the first cache holds until all their columns have had a turn
_CACHED = 1 << 22  # bytes of a tensor
_NARROW = 4 * LINE  # bytes of a row whose columns take only a turn or two


def in_bands(nest: Nest) -> Nest:
    """A nest that computes the same, in this way if that pays."""
    context, axis = nest.context, nest.axis
    down = [k for k in long_axes(nest.shape) if k in nest.reduced]
    if axis is None or axis in nest.reduced or not down:
        return nest
    if nest.shape[axis].hi * nest.widest <= _NARROW or nest.shape[down[-1]].hi <= 2 * STREAMS:
        return nest
    read = {buffer for out in nest.outputs for buffer in out.swept.buffers}
    if all(context.memory[buffer].padded is not None for buffer in read):  # scratch memory is in the cache already
        return nest
    for output in nest.reductions:  # whose target holds partial results meanwhile
        others = (out.target.buffers for out in nest.outputs if out is not output)
        if not output.target.buffers.isdisjoint(read.union(context.streams.outputs, *others)):
            return nest
    return _InBands(nest, axis, down[-1])


class _InBands(Nest):
    def __init__(self, plain: Nest, along: int, down: int) -> None:
        super().__init__(plain.context, plain.outputs)
        self.down = down
        self.far = [view for view in memory_views([output.swept for output in self.outputs]) if self._is_far(view)]
        fitting = _BAND // scalar.maximum(self.shape[along] * self.widest, 1)
        self.height = scalar.maximum(fitting, STREAMS // 2 if self.far else STREAMS)

    def _is_far(self, view: Expr) -> bool:
        elements = scalar.product(arrays.unview(view)[0].shape)
        is_large = self.context.assumptions.decide(elements > _CACHED // view.dtype.size)
        return bool(is_large) and varies(view, self.down)

    def _within_lanes(self, outer: Shape) -> None:
        context, rows = self.context, self.shape[self.down]
        height = context.let(self.height)

        def clear(elements: Elements, index: Shape, _: Totals) -> None:
            for output, identity in zip(self.reductions, self._identities(elements.width)):
                elements.store(output.target, index, identity, output.whole)

        def bands(index: Shape, _: Totals) -> None:
            def band(n: Expr) -> None:
                self._band(arrays.replaced(index, self.down, n * height), scalar.minimum(rows - n * height, height))

            context.loop(scalar.cdiv(rows, height), band)

        self._along(outer, (), clear)
        self._nest([axis for axis in self.reduced if axis != self.down], outer, (), bands)

    def _fetch_next_band(self, elements: Elements, index: Shape) -> None:
        """A core that reads several rows side by side is slow to foresee them."""
        for view in self.far:
            for lane in range(0, elements.width, LINE // view.dtype.size):
                prefetch(self.context, view, tuple(arrays.substitute(i, {LANE: const(lane)}) for i in index))

    def _band(self, start: Shape, rows: Expr) -> None:
        def columns(elements: Elements, index: Shape, _: Totals) -> None:
            def row(r: Expr, *totals: Expr) -> Totals:
                own = Elements(self.context, elements.width, elements.count)
                self._fetch_next_band(elements, arrays.replaced(index, self.down, index[self.down] + r + rows))
                return self._step(own, arrays.replaced(index, self.down, index[self.down] + r), totals, masked=False)

            totals = self.context.loop(rows, row, self._identities(elements.width))
            place = tuple(ZERO if axis in self.reduced else position for axis, position in enumerate(index))
            for output, total in zip(self.reductions, totals):
                so_far = elements.vector(output.target, place)
                elements.store(output.target, place, scalar.apply(output.value.attr[0], so_far, total), output.whole)

        self._along(start, (), columns)
