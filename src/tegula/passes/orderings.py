"""Cuts tensor-level sorts and scans into blocks: whole rows where that will do, and otherwise stages."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tegula.ir import arrays, scalar
from tegula.ir.builder import Builder
from tegula.ir.expr import AXES, ONE, ZERO, Expr, Shape, const
from tegula.ir.stmt import Store
from tegula.passes.blocks import Blocks, Grid
from tegula.passes.radix import sort_by_counting
from tegula.passes.tiling import Sizes
from tegula.passes.windows import Window, boxed, compute
from tegula.schedule.layout import doublings, last_long_axis, memory_views, round_up, turned_axis
from tegula.types.dtypes import i32

_SORTED = 2048  # keys of a block of short rows
_NARROWEST = 256  # columns of a block that goes down all the rows
_WIDEST = 2048
_TURNED = 16  # rows of a block, if they lie side by side in memory
_BAND = 128  # rows that are not worth a second stage


def whole_lines(blocks: Blocks, shape: Shape, axis: int, narrowest: int = _NARROWEST) -> Sizes | None:
    """Blocks that leave `axis` whole, unless it is long and there would be too few of them."""
    machine, at_most, length = blocks.machine, blocks.builder.assumptions.at_most, shape[axis]
    lines, last = scalar.product(arrays.replaced(shape, axis, ONE)), last_long_axis(shape) or 0
    if last <= axis:
        is_shared_out = at_most(length, machine.scanned_at_once) or not at_most(lines, 2 * machine.cores - 1)
    else:
        is_shared_out = at_most(length, _BAND) or not at_most(lines, narrowest * machine.cores - 1)
    return by_lines(blocks, shape, axis) if is_shared_out else None


def by_lines(blocks: Blocks, shape: Shape, axis: int) -> Sizes:
    machine, others = blocks.machine, arrays.replaced(shape, axis, ONE)
    least = ONE
    if (last_long_axis(shape) or 0) > axis:
        least = scalar.clamp(round_up(scalar.product(others) // machine.cores, machine.lanes), _NARROWEST, _WIDEST)
    budget = scalar.maximum(blocks.tiling.streamed // scalar.maximum(shape[axis], 1), least)
    return blocks.tiling.by_budget(others, len(shape), budget)


def _turned_lines(blocks: Blocks, xs: Sequence[Expr], axis: int) -> int | None:
    """Where rows along `axis` are the columns of some memory, the axis along which they share its cache lines."""
    if blocks.machine.cheap_atomics or axis != last_long_axis(xs[0].shape):
        return None
    views = (view for view in memory_views(list(map(arrays.viewed_at_leaves, xs))) if view.shape)
    return next((k for view in views if (k := turned_axis(view, blocks.builder.assumptions)) is not None), None)


def _side_by_side(blocks: Blocks, shape: Shape, sizes: Sizes, turned: int | None) -> Sizes:
    """Blocks take several of those rows, as long as each core gets some."""
    if turned is None or (size := sizes[turned]) is None:
        return sizes
    rows = scalar.minimum(scalar.cdiv(shape[turned], blocks.machine.cores), _TURNED)
    return list(arrays.replaced(sizes, turned, scalar.maximum(size, rows)))


def scan_in_blocks(blocks: Blocks, target: Expr, value: Expr) -> None:
    """A long scan takes three stages: the total of each stretch, the scan of those, and each stretch from there on."""
    builder, machine = blocks.builder, blocks.machine
    (xs, combine), (axis, is_total) = arrays.scanned(value.args), value.attr
    shape, turned = xs[0].shape, _turned_lines(blocks, xs, axis)
    may_be_whole = turned is None or builder.assumptions.at_most(shape[axis], machine.scanned_at_once)
    if may_be_whole and (sizes := whole_lines(blocks, shape, axis)):
        blocks.store(target, value, _side_by_side(blocks, shape, sizes, turned))
        return
    last = max(last_long_axis(shape) or 0, axis)
    stretch = machine.scanned_at_once if turned is None else min(machine.scanned_at_once, _WIDEST)
    sizes = _side_by_side(blocks, shape, [const(stretch) if k == last else ONE for k in range(len(shape))], turned)
    if last > axis:
        sizes[last] = const(_WIDEST)
        sizes[axis] = scalar.maximum(blocks.tiling.streamed // scalar.maximum(shape[last], 1), 64)
    grid = blocks.grid(shape, sizes, value.shape)
    totals = [builder.allocate(x.dtype, arrays.replaced(shape, axis, grid.counts[axis])) for x in xs]
    place = tuple((grid.numbers[k], ONE) if k == axis else span for k, span in enumerate(grid.window))
    with blocks.running(grid):
        parts = [compute(builder, x, grid.window) for x in xs]
        for k, total in enumerate(totals):
            builder.emit(Store(boxed(total, place), builder.hold(arrays.scan(parts, combine, axis, True, k))))
    rest = by_lines(blocks, totals[0].shape, axis)
    if is_total:
        blocks.store(target, arrays.scan(totals, combine, axis, True), rest)
        return
    running = [builder.allocate(total.dtype, total.shape) for total in totals]
    for k, buffer in enumerate(running):
        blocks.store(buffer, arrays.scan(totals, combine, axis, False, k), rest)

    def continued(grid: Grid) -> Expr:
        parts, number = [compute(builder, x, grid.window) for x in xs], grid.numbers[axis]
        before = tuple(
            (scalar.maximum(number - 1, 0), ONE) if k == axis else span for k, span in enumerate(grid.window)
        )
        own, spread = parts[0].shape, arrays.replaced(AXES[: len(shape)], axis, ZERO)
        joined = combine([arrays.view(boxed(buffer, before), own, spread) for buffer in running], parts)
        joint = -scalar.cast(scalar.eq(number, 0), i32)  # the first position, or none in the first stretch
        is_joint = scalar.eq(scalar.cast(arrays.fill(own, AXES[axis]), i32), joint)
        return arrays.scan([scalar.select(is_joint, *pair) for pair in zip(joined, parts)], combine, axis)

    blocks.store(target, value, sizes, continued)


def sort_in_blocks(blocks: Blocks, target: Expr, value: Expr) -> None:
    """Long rows are sorted in chunks, and then merged in pairs, by as many blocks however long the runs have grown."""
    builder, machine, (keys,) = blocks.builder, blocks.machine, value.args
    (*rows, length), count = keys.shape, value.shape[-1]
    if builder.assumptions.at_most(length, machine.sorted_at_once):
        budget = scalar.maximum(_SORTED // scalar.maximum(length, 1), 1)
        sizes = blocks.tiling.by_budget(keys.shape, len(rows), budget)
        turned = _turned_lines(blocks, [keys], len(rows))
        blocks.store(target, value, _side_by_side(blocks, keys.shape, sizes, turned))
        return
    if value.attr and count is length and not machine.cheap_atomics:  # counting takes a key at a time
        sort_by_counting(blocks, target, value)
        return
    rounds = builder.let(scalar.cdiv(doublings(scalar.cdiv(length, machine.sorted_at_once)), 2))  # of two merges each
    chunk = builder.let(scalar.clamp(round_up((length >> rounds * 2) + 1, 64), 1, machine.sorted_at_once))
    sizes = [*[ONE] * len(rows), chunk]
    first = target if count is length else builder.allocate(keys.dtype, keys.shape)
    second = builder.allocate(keys.dtype, keys.shape)
    with blocks.running(blocks.grid(keys.shape, sizes, value.shape)) as grid:
        part = compute(builder, keys, _mirrored_if_falling(builder, keys, grid))
        done = builder.hold(arrays.sort(part, scalar.minimum(count, part.shape[-1])))
        builder.emit(Store(arrays.corner(boxed(first, grid.window), done.shape), done))
    unfinished = _out_of_order(blocks, first, chunk) if count is length else arrays.fill((*rows, ONE), const(1, i32))

    def merge_twice(number: Expr) -> None:
        for level, buffers in enumerate([(first, second), (second, first)]):
            pitch = builder.let(scalar.clamp(chunk << number * 2 + level, 1, 1 << 50))
            with blocks.running(blocks.grid(keys.shape, sizes, value.shape)) as grid:
                is_needed = builder.let(arrays.view(unfinished, (), [*grid.numbers[:-1], ZERO])) > 0
                builder.branch(is_needed, functools.partial(_merge_chunk, builder, grid, buffers, chunk, pitch, count))

    builder.loop(rounds, merge_twice)
    if first is not target:
        blocks.stream(target, arrays.corner(first, value.shape))


def _mirrored_if_falling(builder: Builder, keys: Expr, grid: Grid) -> Window:
    """Any keys will do for a chunk. If a row falls, taking them from its other end leaves nothing to merge."""
    rows, length = grid.window[:-1], keys.shape[-1]
    start, size = grid.window[-1] or (ZERO, length)
    ends = (compute(builder, keys, (*rows, (at, ONE))) for at in (ZERO, length - 1))
    first, last = (builder.let(arrays.view(end, (), [ZERO] * len(keys.shape))) for end in ends)
    return (*rows, (builder.let(scalar.select(last < first, length - start - size, start)), size))


def _out_of_order(blocks: Blocks, keys: Expr, chunk: Expr) -> Expr:
    """For each row of sorted chunks, a number that is positive unless the chunks are in order too."""
    *rows, length = keys.shape
    shape, last = (*rows, scalar.maximum(length - 1, 0) // chunk), len(rows)
    ends, starts = (arrays.view(keys, shape, [*AXES[:last], (AXES[last] + 1) * chunk + at]) for at in (-1, 0))
    falls = arrays.reduce("max", scalar.cast(starts < ends, i32), (last,))
    blocks.store(flags := blocks.builder.allocate(i32, falls.shape), falls, [*[ONE] * last, None])
    return flags


def _merge_chunk(builder: Builder, grid: Grid, buffers: Sequence[Expr], chunk: Expr, pitch: Expr, count: Expr) -> None:
    """One chunk of the merge of two runs. Runs start `pitch` apart, and keep no more than `count` keys."""
    (source, target), (*row, number) = buffers, grid.numbers
    skipped = builder.let(number * chunk % (pitch * 2))
    starts = [number * chunk - skipped, number * chunk - skipped + pitch]
    a, b = (builder.let(scalar.clamp(source.shape[-1] - at, 0, scalar.minimum(pitch, count))) for at in starts)
    size = builder.let(scalar.clamp(scalar.minimum(a + b, count) - skipped, 0, chunk))

    def taken_from_first(total: Expr) -> Expr:
        """How many of the smallest `total` keys are in the first run."""

        def halve(low: Expr, high: Expr) -> Shape:
            middle = (low + high) // 2
            places = starts[0] + middle, starts[1] + total - middle - 1
            left, right = (builder.let(arrays.view(source, (), [*row, at])) for at in places)
            return scalar.select(left <= right, middle + 1, low), scalar.select(left <= right, high, middle)

        def step(_: Expr, low: Expr, high: Expr) -> Shape:
            return builder.branch(low < high, lambda: halve(low, high), lambda: (low, high))

        return builder.loop(doublings(a + 1), step, (scalar.maximum(total - b, 0), scalar.minimum(total, a)))[0]

    def piece(buffer: Expr, start: Expr, length: Expr) -> Expr:
        return arrays.view(buffer, (length,), [*row, AXES[0] + start])

    def merge() -> None:
        begin = taken_from_first(skipped)
        length = builder.let(scalar.clamp(taken_from_first(skipped + size) - begin, 0, size))
        rest = builder.let(scalar.clamp(size - length, 0, size))
        runs = piece(source, starts[0] + begin, length), piece(source, starts[1] + skipped - begin, rest)
        builder.emit(Store(piece(target, number * chunk, size), builder.hold(arrays.merge(*runs, size))))

    builder.branch(size > 0, merge)
