"""Cuts tensor-level scatters and atomic updates into blocks, such that the last duplicate still wins.

No other task runs on the target meanwhile, so a block that has places to itself needs no atomics.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tegula.ir import arrays, scalar, semantics
from tegula.ir.accesses import varies
from tegula.ir.builder import Builder
from tegula.ir.expr import AXES, FALSE, ONE, ZERO, Expr, const
from tegula.ir.stmt import Let, Stmt, Store, Update
from tegula.passes.blocks import Blocks
from tegula.passes.fusion import is_elementwise
from tegula.passes.index_checks import index_check
from tegula.passes.orderings import by_lines, whole_lines
from tegula.passes.tiling import Sizes
from tegula.passes.windows import Window, boxed, compute
from tegula.schedule.layout import doublings, last_long_axis
from tegula.schedule.updates import NEAR, row_axis, total_dtype
from tegula.types.dtypes import bool_, i32, i64

_SPARSE = 8  # places for each update, past which a copy deserves blocks of its own
_WIDE = 2048  # elements in a run that one core writes; in shorter ones, cores take cache lines from each other
_COMPACT, _FEWEST_COLUMNS = 1 << 16, 64  # elements and columns of a block that is updated in scratch memory
_FEW_ROWS, _MOST_ROWS = 128, 1 << 14  # of such a block
_LARGE_PAGE = 1 << 20  # elements of a stripe that is wide enough for cores to share no pages


def update_in_blocks(blocks: Blocks, stmt: Update, before: Sequence[Stmt]) -> None:
    """`before` holds the statements that lead up to it, as they were before they were cut into blocks."""
    builder, machine, shape = blocks.builder, blocks.machine, stmt.value.shape
    if stmt.index is None:
        if stmt.old:
            builder.emit(Let(stmt.old, stmt.target))
        blocks.stream(stmt.target, arrays.updated(stmt.kind, stmt.target, stmt.value) if stmt.kind else stmt.value)
    elif stmt.kind and machine.cheap_atomics:
        _anywhere(blocks, stmt)
    elif sizes := _own_lines(blocks, stmt):
        _line_by_line(blocks, stmt, sizes, before)
    elif machine.cheap_atomics:
        by_election(builder, stmt, blocks.stream, functools.partial(_anywhere, blocks))
    else:
        is_crowded = stmt.target.shape[stmt.axis] * machine.cores <= shape[stmt.axis] if stmt.kind else FALSE
        if (known := builder.assumptions.decide(is_crowded)) is not None:
            is_crowded = const(known, bool_)
        builder.branch(is_crowded, lambda: _through_totals(blocks, stmt), lambda: _by_destination(blocks, stmt))


def _own_lines(blocks: Blocks, stmt: Update) -> Sizes | None:
    """Blocks that each take all of the axis, unless it is better to cut that."""
    shape, axis, is_serial = stmt.value.shape, stmt.axis, not blocks.machine.cheap_atomics
    if is_serial and row_axis(stmt.replace(shared=False)) is not None:
        return whole_lines(blocks, shape, axis, _WIDE)
    sizes = whole_lines(blocks, shape, axis)
    if sizes is None and is_serial and not stmt.kind and axis == last_long_axis(shape):
        is_near = blocks.builder.assumptions.at_most(stmt.target.shape[axis], NEAR)
        return by_lines(blocks, shape, axis) if is_near else None  # one core writes as fast as it reads the indices
    return sizes


def _line_by_line(blocks: Blocks, stmt: Update, sizes: Sizes, before: Sequence[Stmt]) -> None:
    """If the target is new, each block also makes its part of it and checks its indices, to read memory just once."""
    builder, places = blocks.builder, stmt.target.shape
    length, size = stmt.value.shape[stmt.axis], places[stmt.axis]
    first_value, guard = None, None
    match before[-1:]:
        case [Let(stmt.target, Expr() as value)] if is_elementwise(value):
            if builder.assumptions.at_most(size - _SPARSE * length, 0) and blocks.take_back(stmt.target):
                first_value, guard = value, index_check(before[:-1], stmt.value.shape)
    if in_scratch := first_value is not None and _jumps_between_rows(blocks, stmt):
        columns = scalar.maximum(_COMPACT // scalar.maximum(size, 1), _FEWEST_COLUMNS)
        sizes = blocks.tiling.by_budget(arrays.replaced(places, stmt.axis, ONE), len(places), columns)
    with blocks.running(blocks.grid(places, sizes, arrays.replaced(places, stmt.axis, size + length))) as grid:
        if guard:
            builder.regions[-2].body.remove(guard.check)
            guard.emit(builder, grid.window)
        if first_value:
            made = builder.hold(compute(builder, first_value, grid.window))
            if in_scratch:
                builder.emit(_cut(blocks, stmt, grid.window).replace(target=made, shared=False))
            builder.emit(Store(boxed(stmt.target, grid.window), made))
        if not in_scratch:
            builder.emit(_cut(blocks, stmt, grid.window).replace(shared=False))


def _jumps_between_rows(blocks: Blocks, stmt: Update) -> bool:
    """Whether single elements go to any of many rows. A compact copy of a few columns then stays in the cache."""
    places = stmt.target.shape
    if blocks.machine.cheap_atomics or stmt.axis >= (last_long_axis(places) or 0):
        return False
    if any(x.buffers & stmt.target.buffers for x in (stmt.value, stmt.index) if x):
        return False
    is_tall = (places[stmt.axis] > _FEW_ROWS) & (places[stmt.axis] <= _MOST_ROWS)
    return row_axis(stmt.replace(shared=False)) is None and bool(blocks.builder.assumptions.decide(is_tall))


def _only(axis: int, size: Expr, rank: int) -> Sizes:
    return [size if k == axis else None for k in range(rank)]


def _cut(blocks: Blocks, stmt: Update, window: Window) -> Update:
    """The update of a window of the value."""
    assert stmt.index is not None
    value, index = (compute(blocks.builder, x, window) for x in (stmt.value, stmt.index))
    target = boxed(stmt.target, tuple(None if axis == stmt.axis else span for axis, span in enumerate(window)))
    return Update(target, value, stmt.kind, index, stmt.axis, unique=stmt.unique)


def _anywhere(blocks: Blocks, stmt: Update) -> None:
    """For an update whose order does not matter."""
    with blocks.running(
        blocks.grid(stmt.value.shape, blocks.tiling.for_stream(stmt.value.shape), stmt.value.shape)
    ) as grid:
        blocks.builder.emit(_cut(blocks, stmt, grid.window))


def by_election(
    builder: Builder, stmt: Update, store: Callable[[Expr, Expr], None], update: Callable[[Update], None]
) -> None:
    """Each place first learns the last position that goes to it, which alone is then written, in any order."""
    axis, index = stmt.axis, stmt.index
    assert index is not None
    own, spread = distinct(index, axis)
    dtype = i32 if own.shape[axis].hi <= i32.high else i64
    positions, slots = scalar.cast(arrays.fill(own.shape, AXES[axis]), dtype), scalar.maximum(own + 1, 0)
    winners = builder.allocate(dtype, arrays.replaced(own.shape, axis, stmt.target.shape[axis] + 1))
    store(winners, arrays.fill(winners.shape, const(0, dtype)))
    update(Update(winners, positions, "max", slots, axis))
    elected = scalar.select(scalar.eq(arrays.gather(winners, slots, axis), positions), own, -1)
    update(stmt.replace(index=arrays.view(elected, index.shape, spread), unique=True))


def distinct(index: Expr, axis: int) -> tuple[Expr, list[Expr]]:
    """An index without the axes along which it is broadcast, and the view that brings them back."""
    is_own = [k == axis or varies(index, k) for k in range(len(index.shape))]
    shape = tuple(size if own else scalar.minimum(size, 1) for own, size in zip(is_own, index.shape))
    return arrays.corner(index, shape), [AXES[k] if own else ZERO for k, own in enumerate(is_own)]


def _through_totals(blocks: Blocks, stmt: Update) -> None:
    """For many updates of few places: each block combines a stretch of them into totals of its own."""
    builder, kind, shape, places = blocks.builder, stmt.kind, stmt.value.shape, stmt.target.shape
    assert kind
    dtype, stretch = total_dtype(stmt.value.dtype), scalar.cdiv(shape[stmt.axis], blocks.machine.cores)
    identity = const(semantics.identity(kind, dtype), dtype)
    grid = blocks.grid(shape, _only(stmt.axis, scalar.maximum(stretch, 1), len(shape)), places)
    parts = builder.allocate(dtype, (grid.counts[stmt.axis], *places))
    with blocks.running(grid):
        own, cut = builder.hold(arrays.fill(places, identity)), _cut(blocks, stmt, grid.window)
        builder.emit(cut.replace(target=own, value=scalar.cast(cut.value, dtype), shared=False))
        builder.emit(Store(arrays.view(parts, places, [grid.numbers[stmt.axis], *arrays.positions(places)]), own))
    total = arrays.view(arrays.reduce(kind, parts, (0,)), places, [ZERO, *arrays.positions(places)])
    new = scalar.cast(scalar.apply(kind, scalar.cast(stmt.target, dtype), total), stmt.target.dtype)
    blocks.stream(stmt.target, scalar.select(scalar.eq(total, identity), stmt.target, new))


def _by_destination(blocks: Blocks, stmt: Update) -> None:
    """Blocks take turns at stripes of the target. Each reads all the indices, so narrow rows get few blocks."""
    builder, rank = blocks.builder, len(stmt.value.shape)
    width = scalar.maximum(scalar.product(arrays.replaced(stmt.value.shape, stmt.axis, ONE)), 1)
    count = builder.let(scalar.clamp(ONE << doublings(scalar.clamp(width, 1, blocks.machine.cores)), 2, 1 << 16))
    stripe = scalar.clamp(scalar.product(stmt.target.shape) // (4 * count), _WIDE, _LARGE_PAGE)
    shift = builder.let(doublings(scalar.cdiv(stripe, width)))
    with blocks.running(blocks.grid((count,), [ONE], (count,))) as grid:
        cut = _cut(blocks, stmt, (None,) * rank)
        assert cut.index is not None
        is_own = scalar.eq((cut.index >> shift) & (count - 1), grid.numbers[0])
        builder.emit(cut.replace(index=scalar.select(is_own, cut.index, -1), shared=False))
