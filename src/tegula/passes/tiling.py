"""How large the blocks of a tensor-level statement are. A size of `None` leaves the axis whole."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from tegula.ir import arrays, scalar
from tegula.ir.accesses import everywhere, follows, reached, varies
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import AXES, ONE, Expr, Shape, const, nodes
from tegula.schedule.layout import (
    crossed_axis,
    is_contiguous,
    last_long_axis,
    long_axes,
    memory_views,
    round_up,
    turned_axis,
)
from tegula.schedule.machine import FEW_COLUMNS, TURNED_ROWS, Machine
from tegula.schedule.row_totals import ROWS

Sizes = list[Expr | None]

_RESIDENT = 4096  # elements of a block that is swept several times, and so should stay in the first cache
_PACKED_BYTES = 1 << 19  # of a product's right operand, which stays in the second cache from block to block
_STREAMED_BYTES = 1 << 20  # of an operand that a product reads once
_STENCIL_ROWS = 16  # of a block that computes margins
_SQUARE = 64  # elements of a block along an axis that is contiguous in a transposed operand
_TURNED = 32  # the same, where its rows stay whole
_CROSSED = 16  # short rows of a block that follow one another in an operand, but not in the result
_PAIRED = 1 << 16  # elements of a block in which the rows of two operands meet
_ROWS = 48  # of a block of a product


class Tiling:
    """The sizes that suit a CPU. Another kind of machine overrides them."""

    streamed = 16384  # elements of a block that is swept once

    def __init__(self, assumptions: Assumptions, machine: Machine) -> None:
        self.assumptions, self.machine = assumptions, machine

    def by_budget(self, shape: Shape, parallel: int, budget: Expr) -> Sizes:
        """Blocks of about `budget` elements, as long as they can be along the last axes."""
        sizes: Sizes = [None] * len(shape)
        for axis in reversed([axis for axis in range(parallel) if shape[axis].hi > 1]):
            whole_vectors = scalar.maximum(
                budget // self.machine.lanes * self.machine.lanes, scalar.minimum(budget, self.machine.lanes)
            )
            sizes[axis] = whole_vectors if axis == last_long_axis(shape) else budget
            budget = scalar.maximum(budget // scalar.maximum(shape[axis], 1), 1)
        return sizes

    def for_stream(self, shape: Shape) -> Sizes:
        return self.by_budget(shape, len(shape), const(self.streamed))

    def for_stencil(self, shape: Shape, parallel: int, overlapped: Collection[int]) -> Sizes:
        """Blocks that are large beside their margins, along the axes that have those."""
        row = scalar.maximum(scalar.product(shape[parallel:]), 1)
        sizes = self.by_budget(shape, parallel, scalar.maximum(_RESIDENT // row, 1))
        if len(shape) - 1 not in overlapped and self.assumptions.at_most(shape[-1], self.machine.lanes):
            sizes[-1] = None  # whole rows can be swept as one
        return [size and scalar.maximum(size, _STENCIL_ROWS * (axis in overlapped)) for axis, size in enumerate(sizes)]

    def for_channels(self, shape: Shape, parallel: int, whole: Collection[int]) -> Sizes:
        """Blocks that leave some leading axes whole, and still read long runs of each channel."""
        kept = scalar.product(size for axis, size in enumerate(shape) if axis in whole or axis >= parallel)
        budget = scalar.maximum(self.streamed // scalar.maximum(kept, 1), 1024 if parallel == len(shape) else 1)
        return self.by_budget(tuple(ONE if axis in whole else n for axis, n in enumerate(shape)), parallel, budget)

    def along_target(self, value: Expr, target: Expr) -> tuple[Expr, Expr]:
        """An elementwise store, with its axes in an order in which successive blocks write on through memory."""
        if (axis := turned_axis(target, self.assumptions)) is None:
            return value, target
        order = arrays.with_last(axis, len(target.shape))
        return arrays.viewed_at_leaves(arrays.permute(value, order)), arrays.permute(target, order)

    def for_sweeps(self, exprs: Sequence[Expr], parallel: int, row: Expr, swept_again: bool) -> Sizes:
        """Blocks for a target and its value. Where some memory is transposed, they use whole cache lines of it too.

        The axes after the `parallel` ones stay whole, and make a `row` of so many elements.
        """
        shape, elements = exprs[0].shape, _RESIDENT if swept_again else self.streamed
        budget = scalar.maximum(elements // scalar.maximum(row, 1), 1)
        exprs = [arrays.viewed_at_leaves(x) for x in exprs]
        exprs += [part for joined in nodes(exprs) if joined.op == "concat" for part in joined.args]
        views = [view for view in memory_views(exprs) if len(view.shape) == len(shape)]
        turned, last = ((turned_axis(view, self.assumptions), view) for view in views), last_long_axis(shape) or 0
        axis = next((axis for axis, view in turned if axis is not None and not _is_repeated(view, axis)), parallel)
        if axis >= parallel and row is not ONE and (pair := _paired_axes(shape, views, parallel)):
            return self._for_pairs(shape, pair, row)
        if axis >= parallel or axis >= last or shape[axis].hi <= 1:
            return self._for_rows(shape, views, parallel, budget)
        if last >= parallel:
            is_innermost = axis == last_long_axis(shape[:parallel])
            sizes = self.by_budget(shape, parallel, budget if is_innermost else scalar.maximum(budget // _TURNED, 1))
            sizes[axis] = scalar.maximum(sizes[axis] or ONE, _TURNED)
            return sizes
        width = round_up(scalar.maximum(budget // scalar.clamp(shape[axis], 1, _SQUARE), 1), self.machine.lanes)
        budget = scalar.maximum(budget // scalar.clamp(shape[last], 1, width), 1)
        matrices = scalar.cdiv(budget, scalar.maximum(shape[axis], 1))
        sizes = self.by_budget(arrays.replaced(shape, axis, ONE), last, matrices)
        sizes[axis], sizes[last] = round_up(budget, self.machine.lanes), width
        return sizes

    def _for_pairs(self, shape: Shape, axes: tuple[int, int], row: Expr) -> Sizes:
        """Where each row of one operand meets each of another, some of the first go over a few that stay cached."""
        inner = round_up(scalar.maximum(_RESIDENT // scalar.maximum(row, 1), 1), ROWS)
        sizes = self.by_budget(shape, axes[1] + 1, ONE)
        block = scalar.maximum(scalar.minimum(inner, shape[axes[1]]) * row, 1)
        sizes[axes[0]], sizes[axes[1]] = scalar.maximum(_PAIRED // block, 1), inner
        return sizes

    def _for_rows(self, shape: Shape, views: Sequence[Expr], parallel: int, budget: Expr) -> Sizes:
        """Where short rows change their order, as heads and tokens do, a block takes several that lie side by side."""
        crossed = (crossed_axis(view, self.assumptions) for view in views)
        if (axis := next((axis for axis in crossed if axis is not None and axis < parallel), None)) is None:
            return self._with_whole_rows(shape, self.by_budget(shape, parallel, budget))
        sizes = self.by_budget(shape, parallel, scalar.maximum(budget // scalar.clamp(shape[axis], 1, _CROSSED), 1))
        sizes[axis] = scalar.maximum(sizes[axis] or ONE, _CROSSED)
        return sizes

    def _with_whole_rows(self, shape: Shape, sizes: Sizes) -> Sizes:
        """Tiny rows that are known to be whole can be swept as one."""
        *others, last = long_axes(shape) or [0]
        is_tiny = bool(others) and self.assumptions.at_most(shape[last], self.machine.lanes)
        return [None if is_tiny and axis == last else size for axis, size in enumerate(sizes)]

    def for_product(self, value: Expr) -> Sizes:
        """Blocks that suit the first product under `value`."""
        dot, access = next(pair for pair in reached(value, everywhere(value.shape)) if pair[0].op == "dot")
        chosen = self.product_block(dot, sum(part.op == "dot" for part in nodes([value])))
        sizes, matrices = Sizes(), self.matrices(dot)
        for axis, size in zip(AXES, value.shape):
            place = found[0] - len(dot.shape) if (found := follows(access.position, axis)) else None
            sizes.append(
                None if size.hi <= 1 else chosen[place] if place in (-2, -1) else matrices if place == -3 else ONE
            )
        return sizes

    def matrices(self, dot: Expr) -> Expr:
        """How many of a batch one block takes."""
        largest = functools.reduce(scalar.maximum, (*dot.shape[-2:], dot.args[0].shape[-1]))
        return const(32) if dot.shape[:-2] and self.assumptions.at_most(largest, self.machine.lanes) else ONE

    def product_block(self, dot: Expr, products: int) -> tuple[Expr | None, Expr | None]:
        """The rows and columns of a block that computes so many products like this one."""
        a, b, _ = dot.args
        (rows, inner), columns = a.shape[-2:], b.shape[-1]
        line_bytes = scalar.maximum(inner * a.dtype.size, 1)

        def streamed(x: Expr, inner_axis: int, size: Expr, others: Expr) -> Expr:
            """How much of an operand that is read just once a block takes, along its other axis."""
            if is_contiguous(x, inner_axis, self.assumptions):
                most = scalar.clamp(_STREAMED_BYTES // line_bytes, 16, 1024)
                blocks = scalar.maximum(round_up(scalar.cdiv(size, most), self.machine.cores), 1)
                return scalar.clamp(round_up(scalar.cdiv(size, blocks), 16), 16, 1024)
            widest = 1024 if self.assumptions.at_most(others, 1) else 4096
            return scalar.clamp(round_up(scalar.cdiv(size, self.machine.cores), 64), 64, widest)

        chosen: tuple[Expr | None, Expr | None]
        if not self.assumptions.at_most(columns, FEW_COLUMNS) and self.assumptions.at_most(rows, self.machine.skinny):
            chosen = None, streamed(b, len(b.shape) - 2, columns, rows)
        elif self.assumptions.at_most(columns, self.machine.lanes):
            chosen = round_up(streamed(a, len(a.shape) - 1, rows, ONE), _ROWS), None
        elif self._turns(dot):
            chosen = None, const(2 * _ROWS)
        else:
            # A core that takes over blocks packs their columns again, so each should have two bands or more of its own.
            fitting = scalar.minimum(_PACKED_BYTES // line_bytes, columns // (2 * self.machine.cores))
            is_copied = a.dtype.size < 4 and turned_axis(a, self.assumptions) is not None  # once for each band
            most = scalar.clamp(fitting // 64 * 64, 256 if is_copied else 128, 256)
            even = round_up(scalar.cdiv(columns, scalar.maximum(scalar.cdiv(columns, most), 1)), 64)
            chosen = const(_ROWS), scalar.clamp(even, 64, 256)
        return chosen

    def _turns(self, dot: Expr) -> bool:
        """Whether the left operand is so much the smaller that it is the one to pack, while the right one streams."""
        (*batch, rows, columns), b = dot.shape, dot.args[1]
        if any(size.hi > 1 for size in batch) or not is_contiguous(b, len(b.shape) - 2, self.assumptions):
            return False
        is_large = (columns >= 4 * _ROWS * self.machine.cores) & (b.shape[-2] >= 256)
        fills_panels = (rows - 1) % (4 * self.machine.lanes) >= self.machine.lanes
        return bool(self.assumptions.decide(is_large & fills_panels & (rows <= TURNED_ROWS)))

    def for_split(self, x: Expr, axes: tuple[int, ...]) -> Sizes:
        """Blocks of the operand of a reduction that runs in two stages. The second has few parts to combine."""
        last = last_long_axis(x.shape) or 0
        if last not in axes:  # a block sums columns, in registers, over a band of rows
            rows, columns = scalar.product(x.shape[axis] for axis in axes), x.shape[_first_column(x.shape, axes) :]
            width = scalar.clamp(scalar.product(columns), 1, 1024)
            band = scalar.clamp(rows // 1024, scalar.maximum(self.streamed // width, 64), 1 << 22)
            return self._with_whole_rows(x.shape, self.for_bands(x.shape, axes, band, 1024))
        budget = scalar.clamp(scalar.product(x.shape) // 64, self.streamed, 1 << 22)
        return self.by_budget(x.shape, len(x.shape), budget)

    def for_bands(self, shape: Shape, axes: tuple[int, ...], rows: Expr, columns: int) -> Sizes:
        """Blocks of so many `columns`, and of `rows` that go first to the `axes` that are reduced."""
        first, down = _first_column(shape, axes), tuple(n if axis in axes else ONE for axis, n in enumerate(shape))
        left = scalar.maximum(rows // scalar.maximum(scalar.product(down), 1), 1)
        across = self.by_budget(tuple(ONE if axis in axes else n for axis, n in enumerate(shape)), first, left)
        sizes = [own or other for own, other in zip(self.by_budget(down, first, rows), across)]
        return sizes[:first] + self.by_budget(shape, len(shape), const(columns))[first:]

    def cuts_inner_axis(self, dot: Expr) -> bool:
        """Whether blocks of results would be too few, or would read short runs of a large operand's rows."""
        (a, b, _), (*batch, rows, columns), inner = dot.args, dot.shape, dot.args[0].shape[-1]
        if batch:
            return False
        if self.assumptions.decide((scalar.maximum(rows, columns) <= 256) & (inner >= 4096)):
            return True
        sides = (b, 1, rows, self.machine.skinny), (a, 0, columns, FEW_COLUMNS)
        for x, axis, others, few in sides:
            is_long = inner >= scalar.maximum(8 * self.machine.cores * others, 512)
            is_shaped = is_long & (others <= few) & (x.shape[axis] >= 256) & (x.shape[axis] <= 8192)
            if arrays.is_memory(x) and self.assumptions.decide(is_shaped) and is_contiguous(x, axis, self.assumptions):
                return True
        return False

    def for_long_product(self, inner: Expr) -> Expr:
        """How much of the inner axis a block takes, where a product has too few results to share out."""
        least = scalar.clamp(scalar.cdiv(inner, 2 * self.machine.cores), 64, 2048)
        return round_up(scalar.clamp(inner // 256, least, 1 << 20), 64)


def _paired_axes(shape: Shape, views: Sequence[Expr], parallel: int) -> tuple[int, int] | None:
    """The last two axes that blocks cut, if each has operands with rows of their own, and none has rows for both."""
    cut = long_axes(shape[:parallel])[-2:]
    along = [axis for axis, size in enumerate(shape) if axis >= parallel or size.hi <= 1]
    with_rows = (view for view in views if any(varies(view, axis) for axis in along))
    kinds = {tuple(axis for axis in cut if varies(view, axis)) for view in with_rows} - {()}
    return (cut[0], cut[1]) if cut[1:] and kinds == {(cut[0],), (cut[1],)} else None


def _is_repeated(view: Expr, turned: int) -> bool:
    """Whether each row of a transposed view serves several rows in turn, so that it matters little how it lies."""
    return any(axis > turned and not varies(view, axis) for axis in long_axes(view.shape))


def _first_column(shape: Shape, axes: tuple[int, ...]) -> int:
    """The axis after the last long one that is reduced."""
    return max((axis + 1 for axis in long_axes(shape) if axis in axes), default=0)
