"""Reduces several rows side by side.

They share the loop, its masks, and each load of an operand that is the same for all of them. Their totals are then
folded together, which for short rows is most of the work.
"""

from __future__ import annotations

from tegula.ir import arrays, loops, scalar
from tegula.ir.accesses import varies
from tegula.ir.ceilings import Ceilings
from tegula.ir.expr import ZERO, Expr, Shape, const
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.layout import long_axes, memory_views
from tegula.schedule.nests import Nest, Totals, work

ROWS = 4
_MANY = 3 * ROWS  # rows, from which it costs little that the last group repeats one
_SHORT = 256  # elements of a row
_LIGHT = 12  # operations, past which the end of a row hardly counts
_MOST_TOTALS = 2
_LARGEST_TILE = 1024  # rows


def side_by_side(nest: Nest) -> Nest:
    """A nest that computes the same, in this way if that pays."""
    context, outputs, axis = nest.context, nest.outputs, nest.axis
    kept = [k for k in long_axes(nest.shape) if k not in nest.reduced]
    if axis is None or axis not in nest.reduced or not kept or nest.strided or nest.ahead:
        return nest
    if nest.shape[kept[-1]].hi < ROWS or len(nest.reductions) > _MOST_TOTALS:
        return nest
    if any(out.value.op != "reduce" and not out.target.buffers <= context.unstored for out in outputs):
        return nest
    if any(out.value.dtype.bits < 32 for out in nest.reductions) or work([out.value for out in outputs]) > _LIGHT:
        return nest
    views = memory_views([arrays.viewed_at_leaves(out.swept) for out in outputs])
    shares = any(varies(view, axis) and not varies(view, kept[-1]) for view in views)
    return _SideBySide(nest, kept[-1]) if _pays(nest, kept[-1], shares) else nest


def _pays(nest: Nest, across: int, shares: bool) -> bool:
    """A tile is judged by its capacity. Rows of a tensor must be so many that they are worth another variant."""
    context, is_tile = nest.context, nest.shape[across].hi <= _LARGEST_TILE
    ceilings = Ceilings(context.assumptions.knows, context.sizes)
    sizes = [const(size.hi) if is_tile else ceilings.of(size) for size in nest.shape]
    rows, length = sizes[across], scalar.product(scalar.minimum(sizes[axis], _SHORT + 1) for axis in nest.reduced)
    pays = (scalar.eq(rows % ROWS, 0) | (rows >= _MANY)) & ((length <= _SHORT) | shares)
    return bool(context.assumptions.decide(pays if is_tile else pays & nest.rows_are_many(nest.reduced)))


class _SideBySide(Nest):
    """Its `reductions` are those of the first row, then those of the second, and so on."""

    def __init__(self, plain: Nest, across: int) -> None:
        super().__init__(plain.context, plain.outputs)
        self.across, self.each = across, len(self.reductions)
        self.reductions *= ROWS

    def run(self) -> None:
        def groups(index: Shape, _: Totals) -> None:
            count = scalar.cdiv(self.shape[self.across], ROWS)
            self.context.loop(count, lambda n: self._across_lanes(arrays.replaced(index, self.across, n * ROWS)))

        outer = [axis for axis in range(len(self.shape)) if axis not in (*self.reduced, self.across)]
        self._nest(outer, (ZERO,) * len(self.shape), (), groups)

    def _unroll(self) -> int:
        return 1

    def _may_straighten(self, axis: int, wide: int) -> bool:
        return super()._may_straighten(axis, wide * ROWS)

    def _step(self, elements: Elements, index: Shape, totals: Totals, masked: bool) -> Totals:
        first, last, results = index[self.across], self.shape[self.across] - 1, list[Expr]()
        for row in range(ROWS):
            position = arrays.replaced(index, self.across, scalar.minimum(first + row, last) if row else first)
            results += super()._step(elements, position, totals[row * self.each :][: self.each], masked)
        return results

    def _store_totals(self, outer: Shape, totals: Totals) -> None:
        first = outer[self.across]
        elements = Elements(self.context, ROWS, scalar.minimum(self.shape[self.across] - first, ROWS))
        for number, output in enumerate(self.reductions[: self.each]):
            folded = _folded(output.value.attr[0], list(totals[number :: self.each]))
            elements.store(output.target, arrays.replaced(outer, self.across, first + LANE), folded)


def _folded(kind: str, vectors: list[Expr]) -> Expr:
    """A lane for each vector. Each round combines the two halves of every row's lanes, as `loops.fold` does."""
    size = loops.lanes(vectors[0])
    while size > 1:
        lanes, half = loops.lanes(vectors[0]) * min(len(vectors), 2), size // 2
        halves = [[lane for lane in range(lanes) if lane // half % 2 == side] for side in (0, 1)]
        pairs = list(zip(vectors[::2], vectors[1::2])) or [(vectors[0], vectors[0])]
        vectors, size = [scalar.apply(kind, *(loops.shuffle(*pair, x) for x in halves)) for pair in pairs], half
    return vectors[0]
