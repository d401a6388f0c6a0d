"""Writes a tensor-level store as a task: a grid of blocks, each of which computes a window of it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.builder import Builder
from tegula.ir.expr import AXES, ONE, TRUE, ZERO, Expr, Shape, Var, const, index_var, nodes
from tegula.ir.stmt import Check, Let, Region, Stmt, Store, Task, defined, written
from tegula.passes.flatten import reducing_fewer_axes, with_fewer_axes
from tegula.passes.tiling import Sizes, Tiling
from tegula.passes.windows import Window, boxed, compute
from tegula.types.dtypes import i64

_MOST_JOINED = 200  # statements, before fusion, past which a task takes in no further store


class Grid(NamedTuple):
    """A task, the window of one block, and that block's number and the count of blocks along each axis."""

    task: Task
    window: Window
    numbers: Shape
    counts: Shape


Part = Callable[[Grid], Expr]
"""Computes a block's window of a value, where that takes more than the same window of its operands."""


class Blocks:
    def __init__(self, builder: Builder, tiling: Tiling) -> None:
        self.builder, self.tiling, self.machine = builder, tiling, tiling.machine
        self.ordered: list[Task] = []  # the tasks that sort or scan
        self._latest: tuple[Shape, Sizes, Grid] | None = None

    def grid(self, shape: Shape, sizes: Sizes, results: Shape) -> Grid:
        task = Task((), (), Region())
        axes: list[tuple[tuple[Expr, Expr] | None, Expr, Expr]] = []
        for extent, size in zip(shape, sizes):
            if size is None or extent.hi <= size.lo:
                axes.append((None, ZERO, ONE))
                continue
            size = size if size.value is not None else self.builder.let(size, "size")
            index = index_var("block", count := scalar.cdiv(extent, size))
            task.indices, task.counts = (*task.indices, index), (*task.counts, count)
            even = size.value is not None and (extent % size).value == 0
            axes.append(((index * size, size if even else scalar.clamp(extent - index * size, 0, size)), index, count))
        window, numbers, counts = (tuple(axis[field] for axis in axes) for field in range(3))
        whole = [size > 0 for size, extent, span in zip(results, shape, window) if span is None or size is not extent]
        if (exists := scalar.every(whole)) is not TRUE:  # if not, no block need run
            count = scalar.cast(exists, i64)
            task.indices, task.counts = (index_var("block", count), *task.indices), (count, *task.counts)
        return Grid(task, window, numbers, counts)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def running(self, grid: Grid) -> Iterator[Grid]:
        """What is emitted meanwhile is the body of the grid's task."""
        with self.builder.region(grid.task.body):
            yield grid
        self.builder.emit(grid.task)

    def _body(self, target: Expr, value: Expr, grid: Grid, part: Part | None) -> list[Stmt]:
        with self.builder.region() as region:
            made = part(grid) if part else compute(self.builder, value, grid.window)
            self.builder.emit(Store(boxed(target, grid.window), self.builder.hold(made)))
        return region.body

    def _joins(self, target: Expr, value: Expr, grid: Grid, part: Part | None = None) -> bool:
        task, statements = grid.task, self.builder.regions[-1].body
        if not _is_last(task, statements):
            return False
        body = task.body.body + self._body(target, value, grid, part)
        if len(body) > _MOST_JOINED or not keeps_to_its_block(task, body):
            return False
        task.body.body = body
        statements.append(statements.pop(statements.index(task)))
        return True

    def store(self, target: Expr, value: Expr, sizes: Sizes, part: Part | None = None) -> None:
        """Joins the task before it where it can, so that what they share is still in the cache."""
        latest = self._latest
        if latest and latest[:2] == (value.shape, sizes) and self._joins(target, value, latest[2], part):
            grid = latest[2]
        else:
            with self.running(self.grid(value.shape, sizes, value.shape)) as grid:
                grid.task.body.body = self._body(target, value, grid, part)
            self._latest = value.shape, sizes, grid
        if value.op in arrays.ORDERED and grid.task not in self.ordered:
            self.ordered.append(grid.task)

    def stream(self, target: Expr, value: Expr) -> None:
        """Stores a value that is swept once."""
        self.store(target, value, self.tiling.for_stream(value.shape))

    def follows_on(self, target: Expr, value: Expr) -> bool:
        """Stores an elementwise value in the blocks that have just sorted or scanned what it reads, if it can."""
        if not self._latest or self._latest[0] != value.shape or (grid := self._latest[2]).task not in self.ordered:
            return False
        return not value.buffers.isdisjoint(written([grid.task])) and self._joins(target, value, grid)

    def take_back(self, target: Expr) -> bool:
        """Removes the latest task, if all that it does is to write `target`, and nothing has touched memory since."""
        statements, task = self.builder.regions[-1].body, self._latest and self._latest[2].task
        if not task or not _is_last(task, statements) or written([task]) != target.buffers:
            return False
        statements.remove(task)
        self._latest = None
        return True

    def reduce_in_stages(self, target: Expr, value: Expr) -> None:
        builder, (kind, axes) = self.builder, value.attr
        value, target = reducing_fewer_axes(value, target, builder.assumptions)
        (x,) = with_fewer_axes(value.args, axes, builder.assumptions)
        grid = self.grid(x.shape, self.tiling.for_split(x, axes), value.shape)
        parts = builder.allocate(x.dtype, tuple(grid.counts[k] if k in axes else n for k, n in enumerate(x.shape)))
        place = tuple((grid.numbers[k], ONE) if k in axes else span for k, span in enumerate(grid.window))
        with self.running(grid):
            part = arrays.reduce(kind, compute(builder, x, grid.window), axes)
            builder.emit(Store(boxed(parts, place), builder.hold(part)))
        self._store_rest(target, arrays.reduce(kind, parts, axes))

    def multiply_in_stages(self, target: Expr, value: Expr) -> None:
        """Each block multiplies a stretch of the inner axis."""
        builder, (a, b, start), rank = self.builder, value.args, len(value.shape)
        grid = self.grid(
            a.shape, [*[None] * (rank - 1), self.tiling.for_long_product(a.shape[-1])], (*a.shape[:-1], b.shape[-1])
        )
        parts, whole = builder.allocate(value.dtype, (grid.counts[-1], *value.shape)), (None,) * (rank - 2)
        with self.running(grid):
            left, right = compute(builder, a, grid.window), compute(builder, b, (*whole, grid.window[-1], None))
            place = arrays.view(parts, value.shape, [grid.numbers[-1], *arrays.positions(value.shape)])
            builder.emit(Store(place, builder.hold(arrays.dot(left, right, const(0, value.dtype), value.attr))))
        total = arrays.view(arrays.reduce("add", parts, (0,)), value.shape, [ZERO, *arrays.positions(value.shape)])
        self._store_rest(target, total + start)

    def _store_rest(self, target: Expr, value: Expr) -> None:
        self.store(target, value, self.tiling.by_budget(value.shape, len(value.shape), const(256)))


def _is_last(task: Task, statements: list[Stmt]) -> bool:
    """Whether nothing that touches memory has come since."""
    for stmt in reversed(statements):
        if not isinstance(stmt, Let | Check) or any(expr.buffers for expr in stmt.uses):
            return stmt is task
    return False


def keeps_to_its_block(task: Task, body: list[Stmt], varying: Collection[Var] = ()) -> bool:
    """Whether all views of each buffer that is written agree along the axes that blocks cut, whatever is `varying`.

    No block then touches what another writes, if that holds for each store alone.
    """
    exprs, cut = [expr for stmt in body for expr in stmt.uses], defined(body).union(task.indices)
    parents = (part for part in nodes(exprs) if not arrays.is_memory(part))
    views = {part for part in [*exprs, *(arg for parent in parents for arg in parent.args)] if arrays.is_memory(part)}

    def slab(view: Expr) -> tuple[Expr | None, ...]:
        source, formulas = arrays.unview(view)
        moving = [None if cut.isdisjoint(formula.free) else _rounded_down(formula) for formula in formulas]
        used = set[Expr]().union(*(formula.free for formula in moving if formula))
        return source, *moving, *(n for axis, n in zip(AXES, view.shape) if axis in used or not cut.isdisjoint(n.free))

    slabs = ({slab(view) for view in views if buffer in view.free} for buffer in written(body) - defined(body))
    return all(not others and all(x.free.isdisjoint(varying) for x in first if x) for first, *others in slabs)


def _rounded_down(position: Expr) -> Expr:
    """`7 * i + 2` as `7 * i`: the start of its row, where axes have been merged."""
    terms = polynomial.terms(position)
    row = math.gcd(*(scale for factors, scale in terms.items() if factors))
    return position - terms.get((), 0) % row if polynomial.is_exact(position) else position
