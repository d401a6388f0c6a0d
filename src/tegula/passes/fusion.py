"""Moves the expression of a named array into the statements that use it, so that it needs no memory.

Statements are visited last to first. One that stays is a *root*; the others pass their uses on to their operands.
An expression that costs nothing goes into all its uses. Whether any other goes into its root is up to a policy:
`fuse_in_blocks` here, and that of `outline` for whole tensors.
"""

from __future__ import annotations

import bisect
import collections
from dataclasses import dataclass
from typing import NamedTuple

from tegula.ir import arrays, pointwise, scalar
from tegula.ir.accesses import Access, Role, everywhere, operands, reached
from tegula.ir.expr import Buffer, Expr, Shape, nodes
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, If, Let, Region, Stmt, Store, Task, Update, walk

MOST_CONCATS = 2  # in one tensor-level root. Each cuts up the windows of those below it
_MOST_FUSED = 100  # statements in one root, which bounds the depth of its expression


@dataclass(eq=False)
class Root:
    """A statement that stays, and what has been fused into it."""

    stmt: Stmt | None
    region: Region
    in_block: bool
    shape: Shape = ()
    time: int = 0
    repeats: tuple[list[int], ...] = ()  # the first and last time of each loop or task around it
    fused: int = 0
    has_dot: bool = False
    concats: int = 0
    is_split: bool = False  # it reduces in two stages, so `shape` is that of its operand
    parallel: int = 0  # how many leading axes may be cut into blocks
    whole: frozenset[int] = frozenset()  # short ones among those that blocks leave whole all the same
    overlapped: frozenset[int] = frozenset()  # the axes along which blocks compute margins of its operands
    reductions: tuple[tuple[tuple[Expr, Expr], ...], ...] = ()  # the loops that each of its reductions needs


class Use(NamedTuple):
    root: Root
    access: Access


def is_free(value: Expr) -> bool:
    """Whether computing `value` again costs about as little as reading it."""
    work = [
        part for part in nodes([value]) if arrays.is_array(part) and not (arrays.is_source(part) or part.op in _VIEWS)
    ]
    if not value.buffers:
        return len(work) <= 4 and all(scalar.is_elementwise(part) and part.op in _CHEAP for part in work)
    return all(part.op == "cast" and part.dtype.bits >= part.args[0].dtype.bits for part in work)


_VIEWS = "view", "fill"
_CHEAP = "cast", "lt", "le", "eq", "ne", "add", "sub", "mul", "and", "or", "not", "select", "floordiv", "mod"


def is_elementwise(value: Expr) -> bool:
    return not any(part.op in ("reduce", "dot", "concat", *arrays.ORDERED) for part in nodes([value]))


def is_plain(stmt: Stmt) -> bool:
    """Whether a statement names an elementwise array or a reduction of one."""
    if not (isinstance(stmt, Let) and isinstance(stmt.var, Buffer) and stmt.value):
        return False
    return all(arrays.is_memory(x) or x.op == "fill" for x in arrays.leaves(pointwise.swept(stmt.value)))


class Fuser(Rewriter):
    """Plans which statements to fuse, and rewrites the function accordingly."""

    in_block = True  # the level that this fuser works at

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.roots: dict[Stmt, Root] = {}
        self._fused: set[Stmt] = set()
        self._order: list[Root] = []
        self._writes: dict[Expr, list[int]] = collections.defaultdict(list)
        self._number(function.body, False, ())
        tasks = (stmt for stmt in walk(function.body.body) if isinstance(stmt, Task))
        self._untracked = {buffer for task in tasks for tensor in task.untracked for buffer in tensor.buffers}
        self._uses: dict[Expr, dict[Use, None]] = collections.defaultdict(dict)
        self._note(function.body.yields, Root(None, function.body, False))
        for root in reversed(self._order):
            self._plan(root)

    def _number(self, region: Region, in_block: bool, repeats: tuple[list[int], ...]) -> None:
        for stmt in region.body:
            time = len(self._order)
            self._order.append(Root(stmt, region, in_block, time=time, repeats=repeats))
            for buffer in stmt.writes:
                self._writes[buffer].append(time)
            span = [time, time]
            for inner in stmt.regions:
                self._number(
                    inner, in_block or isinstance(stmt, Task), repeats if isinstance(stmt, If) else (*repeats, span)
                )
            span[1] = len(self._order)

    def _note(self, exprs: tuple[Expr | None, ...], root: Root) -> None:
        for buffer in {buffer for expr in exprs if expr for buffer in expr.buffers}:
            self._uses[buffer][Use(root, Access((), (), Role.STORED))] = None

    def _pass_on(self, value: Expr, use: Use) -> None:
        root = use.root
        for part, access in reached(value, use.access):
            if isinstance(part, Buffer):
                self._uses[part][Use(root, access)] = None
            root.has_dot |= part.op == "dot"
            root.concats += part.op == "concat"
            if part.op == "reduce":
                inner = next(access for _, access in operands(part, access))
                used = [pair for pair in inner.space if any(pair[0] in entry.free for entry in inner.position)]
                root.reductions += (tuple(used),)

    def _plan(self, root: Root) -> None:
        stmt = root.stmt
        assert stmt is not None
        if isinstance(stmt, Update):
            self.roots[stmt] = root
            for operand in filter(None, (stmt.value, stmt.index)):
                self._pass_on(operand, Use(root, everywhere(operand.shape, Role.REDUCED)))
            return
        if not isinstance(stmt, Let | Store) or stmt.value is None:
            self._note(tuple(stmt.uses), root)
            return
        if isinstance(stmt, Let) and isinstance(stmt.var, Buffer) and stmt.var not in self._writes:
            uses = list(self._uses.pop(stmt.var, ()))
            if self._fuses(stmt.value, root, uses):
                self._fused.add(stmt)
                for use in uses:
                    use.root.fused += use is uses[0] or not use.root.overlapped
                    self._pass_on(stmt.value, use)
                return
        self.roots[stmt] = root
        if isinstance(stmt, Let) and not isinstance(stmt.var, Buffer):
            self._pass_on(stmt.value, Use(root, Access((), (), Role.INDEXED)))
        else:
            value = self.iterated(stmt.value, root)
            root.shape, root.parallel = value.shape, len(value.shape)
            self._pass_on(value, Use(root, everywhere(value.shape)))

    def iterated(self, value: Expr, root: Root) -> Expr:
        """The array whose shape the root's loops have."""
        return value

    def repeats(self, value: Expr, here: Root, uses: list[Use]) -> bool:
        """Whether `value` is computed anew for each of its uses."""
        return is_free(value)

    def _fuses(self, value: Expr, here: Root, uses: list[Use]) -> bool:
        if not here.in_block and value.buffers & self._untracked and any(use.root.in_block for use in uses):
            return False  # in a task, the read would lose its place in the order
        free = self.repeats(value, here, uses)
        most = 3 * _MOST_FUSED if free else _MOST_FUSED  # a view that is left out costs a copy
        if any(use.access.role is Role.STORED or use.root.fused > most for use in uses):
            return False
        if free or not uses:
            return all(self._is_unchanged(value, here, use) for use in uses)
        root = uses[0].root
        if (
            here.in_block != self.in_block
            or root.region is not here.region
            or any(use.root is not root for use in uses)
        ):
            return False
        if any(use.access.role is Role.INDEXED for use in uses):
            return False
        accesses = [use.access for use in uses]
        return all(self._is_unchanged(value, here, use) for use in uses) and self.admits(value, root, accesses)

    def _is_unchanged(self, value: Expr, here: Root, use: Use) -> bool:
        """Whether the memory that `value` reads is still the same when the root reads it."""
        root = use.root
        last = next((end for start, end in root.repeats if start > here.time), root.time - 1)
        for buffer in value.buffers & self._writes.keys():
            times = self._writes[buffer]
            if bisect.bisect(times, here.time) != bisect.bisect(times, last):
                return False
        if root.stmt is None or value.buffers.isdisjoint(root.stmt.writes):
            return True
        if not isinstance(root.stmt, Store):
            return False
        target, formulas = arrays.unview(root.stmt.target)
        written = arrays.at(formulas, everywhere(root.shape).position)
        for part, access in reached(value, use.access):
            is_member = isinstance(part, Buffer) and access.role is Role.STORED  # of a pick, which is checked itself
            overlaps = arrays.is_source(part) and not is_member and not root.stmt.writes.isdisjoint(part.buffers)
            if overlaps and not (part is target and self.reads_own(root, access, written)):
                return False
        return True

    def reads_own(self, root: Root, access: Access, written: Shape) -> bool:
        """Whether a root that writes at `written` can read its target at `access` as well."""
        return access.position == written and access.role <= Role.JOINED

    def admits(self, value: Expr, root: Root, accesses: list[Access]) -> bool:
        """Within a block, an array is fused if each of its elements is then computed just once."""
        if accesses[1:] or not accesses[0].is_once:
            return False
        index, _, role = accesses[0]
        if value.op == "concat":
            return (
                role <= Role.ELEMENT and not (root.concats or root.has_dot) and index == everywhere(root.shape).position
            )
        return is_elementwise(value) or role is Role.TOP

    def statement(self, stmt: Stmt) -> None:
        if stmt in self._fused:
            assert isinstance(stmt, Let) and stmt.value is not None
            self.mapping[stmt.var] = self.expr(stmt.value)
        else:
            self.keep(stmt)

    def keep(self, stmt: Stmt) -> None:
        super().statement(stmt)


def fuse_in_blocks(function: Function) -> Function:
    return Fuser(function).run()
