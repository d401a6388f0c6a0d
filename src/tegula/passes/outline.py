"""Fuses tensor-level statements, and turns each one that remains into a task of blocks.

An array is fused into its root if no two blocks then compute the same element. Where it is broadcast along the last
axes, as a row's maximum is, those axes are left whole instead.
"""

from __future__ import annotations

import collections
import functools

from tegula.ir import arrays, scalar
from tegula.ir.accesses import Access, Role, contains, follows
from tegula.ir.expr import AXES, Buffer, Expr, Shape
from tegula.ir.stmt import Function, Let, Region, Stmt, Store, Update
from tegula.passes.blocks import Blocks
from tegula.passes.flatten import reducing_fewer_axes, transposing_fewer_axes, with_fewer_axes
from tegula.passes.fusion import MOST_CONCATS, Fuser, Root, is_elementwise
from tegula.passes.index_checks import IndexCheck, index_check
from tegula.passes.orderings import scan_in_blocks, sort_in_blocks
from tegula.passes.orient import orient
from tegula.passes.stencils import margin, margins
from tegula.passes.temporaries import keep_in_blocks
from tegula.passes.tiling import Tiling
from tegula.passes.updates import update_in_blocks
from tegula.passes.windows import compute
from tegula.schedule.layout import last_long_axis
from tegula.schedule.machine import Machine
from tegula.schedule.sweeps import pieces

_SHORT = 1 << 15  # elements that one core may as well take alone
_CHANNELS = 64
_FEW_RESULTS = 1 << 14
_LONGEST_ROW = 1 << 22


def outline(function: Function, machine: Machine) -> Function:
    return Outliner(orient(function), Tiling(function.assumptions, machine), may_overlap=True).run()


class Outliner(Fuser):
    in_block = False
    short = _SHORT  # elements of a row that is never split

    def __init__(self, function: Function, tiling: Tiling, may_overlap: bool = False) -> None:
        self.tiling, self.machine, self.may_overlap = tiling, tiling.machine, may_overlap
        super().__init__(function)
        self.blocks = Blocks(self, tiling)
        self._kept: dict[Region, list[Stmt]] = collections.defaultdict(list)  # fused, but not yet cut into blocks

    def run(self) -> Function:
        return keep_in_blocks(super().run(), self.blocks.ordered)

    def _is_enough(self, sizes: Shape) -> bool:
        """Whether there is work for every core in this many rows."""
        return not self.assumptions.at_most(scalar.product(sizes), 2 * self.machine.cores - 1)

    def _splits(self, value: Expr) -> bool:
        """Whether a reduction or product is too long, for its number of results, to give each to one block."""
        at_most = self.assumptions.at_most
        if value.op == "dot":
            return self.tiling.cuts_inner_axis(value) or (
                not at_most(value.args[0].shape[-1], _SHORT) and at_most(scalar.product(value.shape), _FEW_RESULTS)
            )
        if value.op != "reduce":
            return False
        shape, axes = value.args[0].shape, value.attr[1]
        by_columns = last_long_axis(shape) not in axes
        if at_most(scalar.product(shape[axis] for axis in axes), 128 if by_columns else self.short):
            return False
        return by_columns or not self._is_enough(value.shape)

    def iterated(self, value: Expr, root: Root) -> Expr:
        root.is_split = not root.in_block and self._splits(value)
        return value.args[0] if root.is_split and value.op == "reduce" else value

    def _cut_axes(self, root: Root) -> list[int]:
        return [axis for axis in range(root.parallel) if root.shape[axis].hi > 1 and axis not in root.whole]

    def reads_own(self, root: Root, access: Access, written: Shape) -> bool:
        if root.in_block or access.role > Role.REDUCED:
            return super().reads_own(root, access, written)
        return all(
            (found := follows(written, AXES[axis])) and found == follows(access.position, AXES[axis])
            for axis in self._cut_axes(root)
        )

    def admits(self, value: Expr, root: Root, accesses: list[Access]) -> bool:
        if value.op in arrays.ORDERED:
            return False  # what reads it joins its task instead
        if isinstance(root.stmt, Update) or (isinstance(root.stmt, Let) and _is_ordered(root.stmt.value)):
            return is_elementwise(value) and super().admits(value, root, accesses)
        role = max(access.role for access in accesses)
        if root.is_split and root.has_dot and role < Role.RIGHT:
            return False
        if role >= Role.RIGHT:  # the right operand is packed once, and the left read again for each block
            return role is Role.RIGHT and is_elementwise(value) and super().admits(value, root, accesses)
        if self._splits(value) or (value.op == "reduce" and role is Role.JOINED):
            return False
        if value.op == "reduce" and role is Role.REDUCED and self._is_left_to_few_blocks(value, root):
            return False
        if value.op == "concat" and root.concats + len(accesses) > MOST_CONCATS:
            return False
        cut = self._cut_axes(root)
        places = [{follows(access.position, AXES[axis]) for access in accesses} for axis in cut]
        shared = [axis for axis, found in zip(cut, places) if len(found) > 1 or None in found]
        if value.op == "dot":
            is_free = root.parallel == len(root.shape) and not root.whole
            return not shared and is_free and role <= Role.ELEMENT and not root.reductions
        if value.op == "concat" and not shared and cut[1:] and not (root.has_dot or root.is_split):
            along = follows(accesses[0].position, AXES[cut[-1]])
            if along and along[0] == value.attr and self.assumptions.at_most(_row_size(root, cut[-1]), _SHORT):
                root.parallel = cut[-1]  # whole parts are simpler than what a block's edges leave of them
        if not shared:
            return not (root.has_dot and value.op == "reduce")
        if root.has_dot or root.is_split:
            return False
        if not self._may_leave_whole(root, shared[0], cut):
            found = {axis: found for axis, found in zip(cut, places) if axis in shared}
            return self._keeps_channels(root, found) or self._overlaps(value, root, found)
        root.parallel = shared[0]
        return True

    def _keeps_channels(self, root: Root, places: dict[int, set[tuple[int, Expr] | None]]) -> bool:
        """Leaves short leading axes whole, where an array is broadcast along them."""
        if not self.may_overlap or root.overlapped or root.concats or self._cut_axes(root)[-1] in places:
            return False
        if root.parallel < len(root.shape) or any(found != {None} for found in places.values()):
            return False
        if not self.assumptions.at_most(scalar.product(root.shape[axis] for axis in {*root.whole, *places}), _CHANNELS):
            return False
        root.whole |= set(places)
        return True

    def _overlaps(self, value: Expr, root: Root, places: dict[int, set[tuple[int, Expr] | None]]) -> bool:
        """Lets neighbouring blocks both compute the few rows of an array that a stencil reads from both."""
        if not self.may_overlap or root.whole or root.reductions or root.concats or not is_elementwise(value):
            return False
        for axis, found in places.items():
            if {place and place[0] for place in found} != {axis} or len(value.shape) != len(root.shape):
                return False
            if margin(value.shape[axis], root.shape[axis], self.assumptions) is None:
                return False
        root.overlapped |= set(places)
        return True

    def _is_left_to_few_blocks(self, value: Expr, root: Root) -> bool:
        """Whether a long reduction, inside another one, would keep some cores idle."""
        results, elements = (self.assumptions.ceiling(scalar.product(x)) for x in (root.shape, value.args[0].shape))
        return bool(self.assumptions.decide((results < 2 * self.machine.cores) & (elements > _SHORT)))

    def _may_leave_whole(self, root: Root, first: int, cut: list[int]) -> bool:
        if first == cut[0] and sum(size.hi > 1 for size in root.shape) > 1:
            return False
        row = _row_size(root, first)
        at_most = self.assumptions.at_most
        return at_most(row, self.short) or (self._is_enough(root.shape[:first]) and at_most(row, _LONGEST_ROW))

    def keep(self, stmt: Stmt) -> None:
        root, kept = self.roots.get(stmt), self._kept[self.regions[-1]]
        if root is None or root.in_block or (isinstance(stmt, Let) and not isinstance(stmt.var, Buffer)):
            super().keep(stmt)
            kept.append(self.regions[-1].body[-1])
            return
        if isinstance(stmt, Update):
            update_in_blocks(self.blocks, self.rewritten(stmt), kept)
            kept.clear()
            return
        assert isinstance(stmt, Let | Store) and stmt.value is not None
        value = self.expr(stmt.value)
        if isinstance(stmt, Let):
            self.emit(Let(target := self.define(stmt.var), None))
            kept.append(Let(target, value))
        else:
            kept.append(Store(target := self.expr(stmt.target), value))
        if root.is_split:
            (self.blocks.multiply_in_stages if value.op == "dot" else self.blocks.reduce_in_stages)(target, value)
        elif _is_ordered(value):
            (scan_in_blocks if value.op == "scan" else sort_in_blocks)(self.blocks, target, value)
        elif contains(value, "dot"):
            self.blocks.store(target, value, self.tiling.for_product(value))
        elif not (is_elementwise(value) and self.blocks.follows_on(target, value)):
            guard = index_check(kept[:-1], value.shape) if isinstance(stmt, Let) else None
            is_apart = target.buffers.isdisjoint(value.buffers) and self._joins_short_rows(value)
            for place, part in pieces(target, value) if is_apart else [(target, value)]:
                self._sweep(root, place, part, guard)

    def _joins_short_rows(self, value: Expr) -> bool:
        """Whether each part of a concat is better stored alone, since its rows can then be merged."""
        if value.op != "concat" or value.attr >= (last := last_long_axis(value.shape) or 0):
            return False
        return all(map(is_elementwise, value.args)) and self.assumptions.at_most(value.shape[last], self.machine.lanes)

    def _sweep(self, root: Root, target: Expr, value: Expr, guard: IndexCheck | None) -> None:
        part, last = None, last_long_axis(value.shape)
        if value.op == "concat" and self._cut_axes(root)[1:][-1:] == [value.attr] == [last]:
            root.parallel = value.attr if self.assumptions.at_most(value.shape[value.attr], _SHORT) else root.parallel
        if guard and guard.is_for(value):
            self.regions[-1].body.remove(guard.check)
            if root.parallel == len(root.shape) and is_elementwise(value):
                exprs = with_fewer_axes([value, guard.indices, target], range(root.parallel), self.assumptions)
                value, guard, target = exprs[0], guard._replace(indices=exprs[1]), exprs[2]
            part = functools.partial(guard.checked, self, value)
        elif root.whole:
            self.blocks.store(target, value, self.tiling.for_channels(value.shape, root.parallel, root.whole))
            return
        elif root.overlapped:
            sizes = self.tiling.for_stencil(value.shape, root.parallel, root.overlapped)
            wider = margins([value], self.assumptions)
            self.blocks.store(target, value, sizes, lambda grid: compute(self, value, grid.window, wider))
            return
        elif root.parallel == len(root.shape) and is_elementwise(value):
            value, target = self.tiling.along_target(value, target)
            value, target = with_fewer_axes([value, target], range(root.parallel), self.assumptions)
            value, target = transposing_fewer_axes([value, target], self.assumptions)
        elif root.parallel == len(root.shape) and value.op == "reduce" and is_elementwise(value.args[0]):
            value, target = reducing_fewer_axes(value, target, self.assumptions)
        swept_again = root.parallel < len(root.shape) or bool(root.reductions[1:])
        row = self.expr(_row_size(root, root.parallel))
        sizes = self.tiling.for_sweeps([value, target], root.parallel, row, swept_again)
        self.blocks.store(target, value, sizes, part)


def _is_ordered(value: Expr | None) -> bool:
    return value is not None and value.op in arrays.ORDERED


def _row_size(root: Root, first: int) -> Expr:
    """The elements of the largest array for one position along the axes before `first`."""
    spaces = ([size for var, size in space if var not in AXES[:first]] for space in root.reductions)
    return functools.reduce(scalar.maximum, dict.fromkeys(map(scalar.product, [root.shape[first:], *spaces])))
