"""Overlaps memory with arithmetic, by prefetching what the next block will need.

A block may sweep its rows several times, or check and then gather. Left alone, the first sweep only waits for its
input and the last for its output, while memory idles in between.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Set

from tegula.ir import arrays, pointwise, scalar
from tegula.ir.accesses import contains, varies
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import FALSE, Expr, Shape, Var, nodes
from tegula.ir.paddings import padded_memory
from tegula.ir.stmt import Loop, Stmt, Store, Task, defined, mentioned, walk
from tegula.schedule.context import Block, Context
from tegula.schedule.grids import following_block
from tegula.schedule.keeping import placing
from tegula.schedule.layout import LINE, crossed_axis, last_long_axis, memory_views, turned_axis
from tegula.schedule.prefetching import prefetch
from tegula.schedule.streaming import Streams
from tegula.types import limits

_NARROW = 5 * LINE  # bytes of a tile's row
_FEWEST_ROWS = 8
_STEPS = 2  # of a loop, by which a prefetch leads
_LARGEST_TILE = 24 << 10  # bytes, so that the next one does not push this one out of the first cache
_CACHED = 1 << 22  # bytes of a tensor
_FAR = 1 << 24  # bytes of a tensor that, with a copy of it, fills the last cache


def lookahead(
    task: Task, grid: list[tuple[Var, Expr]], streams: Streams, assumptions: Assumptions
) -> dict[Stmt, list[Expr]]:
    """What the second sweep of each shape prefetches: the next block's inputs, and a later sweep's output.

    An only sweep prefetches the short rows that it reads out of their order.
    """
    sweeps: dict[Shape, dict[Stmt, Expr]] = collections.defaultdict(dict)
    waiting: set[Expr] = set()  # totals, and what has been made of them
    for stmt in task.body.body:
        if pair := pointwise.assignment(stmt):
            target, value = pair
            if value.op not in ("dot", *arrays.ORDERED):
                sweeps[pointwise.swept(value).shape][stmt] = value
            if value.op == "reduce" or not waiting.isdisjoint(value.free):
                waiting |= target.buffers
    inner, following, ahead = defined([task]) - set(task.indices), following_block(grid), {}
    for shape, values in sweeps.items():
        *_, last = stmts = list(values)
        if len(stmts) == 1:
            views = memory_views([arrays.viewed_at_leaves(values[last])])
            crossed = (x for x in views if x.free.isdisjoint(inner) and _is_crossed_and_far(x, assumptions))
            ahead[last] = [arrays.substitute(view, following) for view in crossed]
        if len(stmts) < (2 if streams.inputs or contains(values[last], "gather") else 3):
            continue
        second = next((stmt for stmt in stmts[1:] if not waiting.isdisjoint(values[stmt].free)), stmts[1])
        earlier = memory_views([values[stmt] for stmt in stmts[: stmts.index(second)]])
        inputs = (x for x in earlier if not x.free.isdisjoint(following) and varies(x, last_long_axis(shape) or 0))
        views = [arrays.substitute(view, following) for view in inputs]
        views += [last.target] if isinstance(last, Store) and last is not second else []
        ahead[second] = [view for view in views if view.free.isdisjoint(inner) and streams.caches(view) is not FALSE]
    return ahead


def _is_crossed_and_far(view: Expr, assumptions: Assumptions) -> bool:
    elements = scalar.product(arrays.unview(view)[0].shape)
    return crossed_axis(view, assumptions) is not None and not assumptions.at_most(
        elements, _FAR // view.dtype.size - 1
    )


def prefetch_narrow_tiles(context: Context, task: Task, grid: list[tuple[Var, Expr]]) -> None:
    """Asks for the next block's tiles of large tensors, where their rows are too short for the processor to foresee."""
    if grid:
        for tile in _narrow_tiles(context, task.body.body, defined([task]) - set(task.indices), grid[-1][0]):
            _prefetch_rows(context, arrays.substitute(tile, following_block(grid)))


def prefetch_later_steps(context: Context, loop: Loop, block: Block) -> None:
    """The same for the tiles that a loop in a block sweeps. After its last step come the next block's first."""
    if any(contains(x, "dot") for stmt in walk([loop]) for x in stmt.uses):  # which prefetches for itself
        return
    own = set[Var]().union(*map(mentioned, loop.body.body)) - block.steady - {each.index for each in block.loops}
    wraps = loop.index + _STEPS >= loop.count
    later = {index: scalar.select(wraps, x, index) for index, x in following_block(block.grid).items()}
    later[loop.index] = loop.index + _STEPS - scalar.select(wraps, loop.count, 0)
    for tile in _narrow_tiles(context, loop.body.body, own, loop.index):
        _prefetch_rows(context, arrays.substitute(tile, later))


def _narrow_tiles(context: Context, body: list[Stmt], own: Set[Var], index: Var) -> Iterator[Expr]:
    """Those that `index` moves, and that depend on nothing of `own`. Their rows are contiguous."""
    assumptions = context.assumptions
    exprs = [arrays.viewed_at_leaves(x) for stmt in body for x in pointwise.assignment(stmt) or ()]
    exprs += [_bounded(memory) for x in nodes(exprs) if x.op == "concat" and (memory := padded_memory(x))]
    for view in memory_views(exprs):
        sides, tensor = [size.hi for size in view.shape], arrays.unview(view)[0]
        if len(sides) != 2 or not own.isdisjoint(view.free) or index not in placing(view):
            continue
        if min(sides) < _FEWEST_ROWS or math.prod(sides) * view.dtype.size > _LARGEST_TILE:
            continue
        if assumptions.at_most(scalar.product(tensor.shape), _CACHED // view.dtype.size):
            continue
        tile = arrays.transpose(view) if turned_axis(view, assumptions) is not None else view
        if tile.shape[1].hi * tile.dtype.size <= _NARROW:
            yield tile


def _bounded(tile: Expr) -> Expr:
    """The start of a padded tile, if its size is known only at run time, as a halo's may be."""
    most = _LARGEST_TILE // _NARROW, _NARROW // tile.dtype.size
    if len(tile.shape) != 2 or any(size.hi <= limits.TILE_ELEMENTS for size in tile.shape):
        return tile
    return arrays.corner(tile, tuple(map(scalar.minimum, tile.shape, most)))


def _prefetch_rows(context: Context, tile: Expr) -> None:
    def row(number: Expr) -> None:
        for column in *range(0, tile.shape[1].hi, LINE // tile.dtype.size), tile.shape[1].hi - 1:
            prefetch(context, tile, (number, scalar.minimum(tile.shape[1] - 1, column)))

    context.loop(tile.shape[0], row)
