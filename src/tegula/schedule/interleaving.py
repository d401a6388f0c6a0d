"""Runs narrow tiles that lie side by side a row at a time, where a block does nothing but elementwise stores.

    for i, j in spmd(m, n): out[tile] = f(x[tile])    becomes    for i, r in spmd(m, rows): for j in range(n): ...

Memory then streams. A processor only sees in a long run of stores that it need not read those cache lines first.
Where each tile only carries on the last, they are joined into one wide tile. Tiles that an edge cuts short run as they
were written.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from tegula.ir import arrays, pointwise, polynomial, scalar
from tegula.ir.accesses import contains
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import FALSE, TRUE, ZERO, Buffer, Expr, Var, const, index_var
from tegula.ir.stmt import Check, If, Let, Loop, Region, Stmt, Store, Task, defined, needed, written
from tegula.schedule.interior import Interior
from tegula.schedule.layout import LINE, is_contiguous, memory_views, turned_axis
from tegula.schedule.machine import Machine
from tegula.schedule.nests import work
from tegula.schedule.sweeps import pieces

_WIDEST = 2048  # bytes of a tile's row
_SHORTEST = 1024  # bytes of a row of all the tiles
_LARGE = 1 << 21  # bytes that are stored, from which they leave a core's own caches
_LIGHT = 24  # operations that may be repeated, so that a block needs no tiles in between
_BANDS = 16  # rows of tiles for each core, from which they are enough to share out
_SMALL = 16  # elements of an array that may be computed again for each row


def interleaved(task: Task, machine: Machine, assumptions: Assumptions) -> Task:
    body = task.body.body
    if not task.indices or not body or not all(isinstance(stmt, Let | Store | Check) for stmt in body):
        return task
    if any(contains(expr, "reduce", "dot", *arrays.ORDERED) for stmt in body for expr in stmt.uses):
        return task
    reshaped = arrays.members_under((expr for stmt in body for expr in stmt.uses), "flat", "pick")
    if not defined(body).isdisjoint(reshaped):  # those tiles have to be in memory
        return task
    if not isinstance(body[-1], Store) or not _has_narrow_tiles(task, body[-1].target, assumptions):
        return task
    both = task.indices[-2:]
    for near, far in ((), ()), ((), both[:1]), ((), both[1:]), ((), both), (both, both):  # the axes with such an edge
        firsts = {i: const(i in near) for i in task.indices}
        counts = {i: count - int(i in far) for i, count in zip(task.indices, task.counts)}
        if not assumptions.decide(scalar.every([firsts[i] < counts[i] for i in task.indices])):
            continue
        interior = Interior(firsts, counts, assumptions)
        if (tiles := _Tiles.of(task, interior)) and tiles.are_whole and assumptions.decide(interior.condition):
            return _by_rows(task, tiles, machine)
    return task


def _has_narrow_tiles(task: Task, target: Expr, assumptions: Assumptions) -> bool:
    """Whether a large target has short rows in each block, which the next block carries on."""
    if len(target.shape) != 2 or target.op != "view":
        return False
    (height, width), step = target.shape, polynomial.coefficient(target.args[-1], task.indices[-1])
    size = width.hi * target.dtype.size
    if not (1 < height.hi <= 1024 and LINE <= size <= _WIDEST and step is not None and step.value == width.hi):
        return False
    is_wide = task.counts[-1] >= max(_SHORTEST // size, 2)
    is_large = scalar.product(task.counts) >= _LARGE // (height.hi * size)
    return bool(assumptions.decide(is_wide & is_large)) and is_contiguous(target, 1, assumptions)


class _Tiles:
    """A block of the interior, as `stores` that are independent, after `small` statements that see nothing of them."""

    def __init__(self, task: Task, interior: Interior) -> None:
        self.interior, self.own = interior, defined([task])
        self.outputs = written([task]) - self.own
        self.small: list[Stmt] = []
        self.stores: list[Store] = []
        self.names: dict[Expr, Expr] = {}  # scalars, and tiles that are computed again for each use

    @classmethod
    def of(cls, task: Task, interior: Interior) -> _Tiles | None:
        tiles = cls(task, interior)
        return tiles if all(map(tiles._take, task.body.body)) else None

    @property
    def are_whole(self) -> bool:
        return all(size.value is not None for store in self.stores for size in store.target.shape)

    def _settled(self, x: Expr) -> Expr:
        return self.interior.settled(arrays.substitute(x, self.names))

    def _take(self, stmt: Stmt) -> bool:
        if isinstance(stmt, Check):
            condition, *values = map(self._settled, stmt.uses)
            return condition is TRUE or self._repeat(stmt.replace(condition=condition, values=tuple(values)))
        assert isinstance(stmt, Let | Store)
        place, value = stmt.var if isinstance(stmt, Let) else stmt.target, stmt.value and self._settled(stmt.value)
        if isinstance(stmt, Store) and not stmt.writes <= self.own:
            return all(itertools.starmap(functools.partial(self._store, stmt), self._pieces(stmt)))
        if pointwise.is_scalar(stmt) and value and not arrays.is_array(value):
            self.names[place] = value
        elif all(scalar.product(x.shape).hi <= _SMALL and not x.free - {x} for x in place.buffers):
            is_late = bool(stmt.writes) and (bool(self.stores) or any(map(arrays.is_array, self.names.values())))
            target = {"target": self._settled(place)} if isinstance(stmt, Store) else {}
            return not is_late and self._repeat(stmt.replace(value=value, **target))
        elif value:
            whole = place if isinstance(stmt, Let) else self.interior.settled(place)
            if not isinstance(whole, Buffer) or not _is_light(value) or not self.outputs.isdisjoint(value.free):
                return False
            self.names[whole] = value
        return True

    def _is_defined(self, x: Expr) -> bool:
        return x.buffers & self.own <= defined(self.small)

    def _repeat(self, stmt: Stmt) -> bool:
        self.small.append(stmt)
        return all(self.outputs.isdisjoint(x.free) and self._is_defined(x) for x in stmt.uses)

    def _pieces(self, stmt: Store) -> Iterator[tuple[Expr, Expr]]:
        parts = pieces(self._settled(stmt.target), self._settled(stmt.value))
        return (part for part in parts if not self.interior.is_empty(part[0]))

    def _store(self, stmt: Store, target: Expr, value: Expr) -> bool:
        value, assumptions = arrays.viewed_at_leaves(value), self.interior.assumptions
        if len(target.shape) != 2 or not self._is_defined(value):
            return False
        if work([value]) > work([stmt.value]) + _LIGHT:
            return False
        if any(x is not target and not self.outputs.isdisjoint(x.free) for x in arrays.leaves(value) or [value]):
            return False
        if not all(_are_apart(target, other.target) for other in self.stores):
            return False
        self.stores.append(Store(target, value, location=stmt.location))
        return all(turned_axis(x, assumptions) is None for x in memory_views([target, value]))


def _is_light(value: Expr) -> bool:
    return not contains(value, "concat", "gather") and work([arrays.viewed_at_leaves(value)]) <= _LIGHT


def _are_apart(a: Expr, b: Expr) -> bool:
    """Whether two views certainly share no element."""
    if a.buffers.isdisjoint(b.buffers):
        return True
    (source, ours), (other, theirs) = (arrays.unview(x) for x in (a, b))
    ours, theirs = (arrays.at(at, [index_var("at", n) for n in x.shape]) for at, x in ((ours, a), (theirs, b)))
    return source is other and any((gap := p - q).lo > 0 or gap.hi < 0 for p, q in zip(ours, theirs))


def _may_join(tiles: _Tiles, across: Var) -> bool:
    """Whether the next tile is what this one would be if it went on. Several outputs stay apart, to share reads."""

    def runs_on(x: Expr) -> bool:
        beyond, following = arrays.box(x, (ZERO, x.shape[1]), x.shape), arrays.substitute(x, {across: across + 1})
        return arrays.viewed_at_leaves(beyond) is arrays.viewed_at_leaves(following)

    sides = (x for store in tiles.stores for x in (store.target, store.value))
    return len(tiles.outputs) == 1 and across not in needed(tiles.small) and all(map(runs_on, sides))


def _resized(store: Store, width: Expr) -> Store:
    shape = store.target.shape[0], width
    target, value = (arrays.viewed_at_leaves(arrays.corner(x, shape)) for x in (store.target, store.value))
    return Store(target, value, location=store.location)


def _last_width(task: Task, tiles: _Tiles) -> Expr | None:
    """That of the tile after the interior, if it differs from the others only in being narrower."""
    across, inner = task.indices[-1], tiles.interior
    if (last := inner.counts[across]) is task.counts[-1]:
        return None
    edge = Interior({**inner.firsts, across: last}, {**inner.counts, across: task.counts[-1]}, inner.assumptions)
    if not (short := _Tiles.of(task, edge)) or not short.stores:
        return None
    width = short.stores[0].target.shape[1]
    expected = [*tiles.small, *(_resized(store, width) for store in tiles.stores)]
    if [stmt.uses for stmt in expected] != [stmt.uses for stmt in [*short.small, *short.stores]]:
        return None
    width = arrays.substitute(width, {across: last})
    is_sound = tiles.own.isdisjoint(width.free) and inner.assumptions.decide(edge.condition)
    return width if is_sound else None


def _one_row(store: Store, row: Var) -> Stmt:
    target, value = (arrays.section(x, 0, row) for x in (store.target, store.value))
    return If(row < store.target.shape[0], Region([store.replace(target=target, value=value)]))


def _by_rows(task: Task, tiles: _Tiles, machine: Machine) -> Task:
    (*outer, across), interior = task.indices, tiles.interior
    is_inside = scalar.every([(i >= interior.firsts[i]) & (i < interior.counts[i]) for i in outer])
    first = interior.firsts[across]
    stores, done, keeps_rows = tiles.stores, interior.counts[across] - first, False
    if is_joined := _may_join(tiles, across):
        last = _last_width(task, tiles)
        stores = [_resized(x, scalar.maximum(x.target.shape[1] * done + (last or 0), 0)) for x in stores]
        done += int(last is not None)
        keeps_rows = bool(interior.assumptions.decide(scalar.product(task.counts[:-1]) >= _BANDS * machine.cores))
    whole = scalar.select(is_inside, done, 0)
    count = scalar.minimum(whole, 1) if is_joined else whole
    height = const(1 if keeps_rows else max([1, *(x.target.shape[0].hi for x in stores)]))  # for the edges, at least
    row, step = index_var("row", height), index_var("tile", count)
    body = [Let(across, first + step), *tiles.small, *(x if keeps_rows else _one_row(x, row) for x in stores)]
    stmts: list[Stmt] = [Loop(step, count, Region(body, (FALSE,)), location=task.location)]
    if whole is not task.counts[-1]:
        stmts.append(_rest(task, row, height, first, whole))
    return dataclasses.replace(task, indices=(*outer, row), counts=(*task.counts[:-1], height), body=Region(stmts))


def _rest(task: Task, row: Var, height: Expr, first: Expr, done: Expr) -> Loop:
    """The blocks of the rows take turns at the tiles before `first`, and at those after the next `done`."""
    count = scalar.cdiv(scalar.maximum(task.counts[-1] - done - row, 0), height)
    turn = index_var("turn", count)
    number = row + turn * height
    body = Region(
        [Let(task.indices[-1], scalar.select(number < first, number, number + done)), *task.body.body], (FALSE,)
    )
    return Loop(turn, count, body, location=task.location)
