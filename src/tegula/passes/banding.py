"""Decides which bands pay, and writes each as a task."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator

from tegula.ir import arrays, pointwise, scalar
from tegula.ir.builder import Builder
from tegula.ir.expr import AXES, ONE, Buffer, Expr, Var, const
from tegula.ir.prune import prune
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, Let, Loop, Region, Stmt, Store, Task, needed, walk, written
from tegula.passes.bands import Band, Finder, Member
from tegula.passes.blocks import Blocks, Grid
from tegula.passes.flatten import with_fewer_axes
from tegula.passes.fusion import MOST_CONCATS, is_elementwise, is_free
from tegula.passes.stencils import boxes_of, cross_rows
from tegula.passes.tiling import Tiling
from tegula.passes.windows import Window, boxed, compute
from tegula.schedule.layout import last_long_axis, memory_views, turned_axis
from tegula.schedule.machine import Machine

_LONGEST_RUN = 600  # statements that are considered together
_RESIDENT = 4096  # elements of each array in a block
_SHORT_ROW = 1 << 15
_LONGEST_ROW = 1 << 20
_LONG_COLUMN = 128
_SUMMED_ROWS = 16  # of a block that sums columns, so that the parts are few
_TOTALS = 256  # of a block that combines those parts
_PRODUCT_ROWS = 96
_MANY_ROWS = 512  # past which a product shares out well by its rows alone


def form_bands(function: Function, machine: Machine) -> Function:
    if sum(1 + isinstance(stmt, Loop) for stmt in _on_tensors(function.body) if not pointwise.is_scalar(stmt)) < 3:
        return function
    inlined = prune(_FreeInliner(function).run())
    bander = _Bander(inlined, machine)
    body = bander.copy(inlined.body)
    return dataclasses.replace(inlined, body=body) if bander.has_written else function


def _on_tensors(region: Region) -> Iterator[Stmt]:
    for stmt in (stmt for stmt in region.body if not isinstance(stmt, Task)):
        yield stmt
        for inner in stmt.regions:
            yield from _on_tensors(inner)


class _FreeInliner(Rewriter):
    """Writes out views and widening casts where they are used, so that no band has them as results."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        stmts = list(walk(function.body.body))
        self._refs = written(stmts)
        self._in_memory = arrays.members_under((expr for stmt in stmts for expr in stmt.uses), "flat", "pick")
        self._free: dict[Expr, Expr] = {}

    def statement(self, stmt: Stmt) -> None:
        if pair := pointwise.assignment(stmt):
            target, value = pair[0], arrays.substitute(pair[1], self._free)
            if self._refs.isdisjoint({*target.free, *value.free}) and target not in self._in_memory and is_free(value):
                self._free[target] = value
            self.emit(stmt.replace(value=value))
        else:
            self.emit(stmt if isinstance(stmt, Task) else self.rewritten(stmt))


class _Bander(Builder):
    def __init__(self, function: Function, machine: Machine) -> None:
        super().__init__(function.assumptions)
        self.machine, self.finder = machine, Finder(self.assumptions)
        self.blocks = Blocks(self, Tiling(self.assumptions, machine))
        self.has_written = False
        stmts = list(walk(function.body.body))
        yields = [
            value for region in (function.body, *(r for s in stmts for r in s.regions)) for value in region.yields
        ]
        self._uses = collections.Counter[Expr](var for value in yields if value for var in value.buffers)
        self._uses.update(var for stmt in stmts for var in _read(stmt))
        boxes = boxes_of([*filter(None, yields), *(use for stmt in stmts for use in stmt.uses)])
        self._stencilled = {
            x for x in boxes if cross_rows(boxes[x])
        }  # `outline` can keep these in their readers' blocks

    def copy(self, region: Region) -> Region:
        run: list[Stmt] = []
        first: list[Stmt] = []  # scalars, checks and allocations of the run, which need none of its members
        members: list[Member] = []
        with self.region() as new:
            for stmt in region.body:
                goes_first = pointwise.is_scalar(stmt) or (isinstance(stmt, Let) and not stmt.value)
                member = None if goes_first else self.finder.member(stmt)
                heads = [stmt] * goes_first
                heads += [pointwise.scalar_part(stmt)] if member and isinstance(stmt, Loop) else []
                reads = needed(heads)
                is_blocked = any(not other.writes.isdisjoint(reads) for other in members)
                if is_blocked or not (heads or member) or len(members) >= _LONGEST_RUN:
                    self._write_run(run, first, members)
                    run, first, members = [], [], []
                if heads or member:
                    run, first, members = [*run, stmt], first + heads, members + ([member] if member else [])
                else:
                    self._keep(stmt)
            self._write_run(run, first, members)
        new.yields = region.yields
        return new

    def _keep(self, stmt: Stmt) -> None:
        names = () if isinstance(stmt, Task) else stmt.REGIONS
        self.emit(stmt.replace(**{name: self.copy(getattr(stmt, name)) for name in names}))

    def _write_run(self, run: list[Stmt], first: list[Stmt], members: list[Member]) -> None:
        _spare_epilogues(members)
        bands = list(self._judged(members))
        if not any(pays for _, pays in bands):
            for stmt in run:
                self._keep(stmt)
            return
        self.has_written = True
        for stmt in first:
            self.emit(stmt)
        for band, pays in bands:
            if pays:
                self._write(band)
            else:
                for member in band.members:
                    self._keep(member.stmt)

    def _judged(self, members: list[Member], least: int = 1) -> Iterator[tuple[Band, bool]]:
        """Each band, and whether it pays. Loops that share too few axes may still pay apart."""
        for band in self.finder.bands(members, least):
            is_deeper = any(isinstance(member.stmt, Loop) and member.depth > band.depth for member in band.members)
            if (pays := self._pays(band)) or not is_deeper:
                yield band, pays
            else:
                yield from self._judged(band.members, band.depth + 1)

    def _results(self, band: Band) -> set[Buffer]:
        """The buffers that the band writes and others can see."""
        stmts = list(walk(member.stmt for member in band.members))
        inside = collections.Counter[Expr](var for stmt in stmts for var in _read(stmt))
        own = {var for stmt in stmts for var in stmt.defines if inside[var] == self._uses[var]}
        return set().union(*(member.writes for member in band.members)) - own

    def _pays(self, band: Band) -> bool:
        values, at_most = band.values, self.assumptions.at_most
        products = sum(value.op == "dot" for value in values)
        reduces = any(value.op == "reduce" for value in values)
        if not band.depth or not any(size.hi > 1 for size in band.members[0].shape[: band.depth]):
            return False
        if not any(isinstance(member.stmt, Loop) for member in band.members):
            results = self._results(band) - self._stencilled
            several = sum(not results.isdisjoint(member.writes) for member in band.members) > 1
            is_chain = products and (reduces or _are_chained(band))
            is_cut_up = sum(value.op == "concat" for value in values) > MOST_CONCATS
            if not (
                is_chain or is_cut_up or (several and (reduces or _shares_work(band))) or self._uses_own_columns(band)
            ):
                return False
        shape = band.members[0].shape
        rows, row = scalar.product(shape[: band.depth]), _row_size(band)
        if any(not row.free.isdisjoint(stmt.binds + stmt.defines) for stmt in walk(m.stmt for m in band.members)):
            return False
        if any(turned_axis(view, self.assumptions) is not None for view in memory_views(values)):
            return False
        if band.depth == len(shape) > 1 and at_most(shape[-1], self.machine.lanes):
            return False  # `outline` would merge the axes
        if products and _cuts_product_rows(band):
            return not at_most(rows, _MANY_ROWS) and at_most(row, _RESIDENT)
        is_enough = not at_most(rows, 2 * self.machine.cores - 1)
        return at_most(row, _LONGEST_ROW) if is_enough else not products and at_most(row, _SHORT_ROW)

    def _uses_own_columns(self, band: Band) -> bool:
        """Whether blocks would sum long columns of their own and sweep them again. `outline` splits such sums."""
        values = band.values
        for number, value in enumerate(values):
            if value.op == "reduce" and min(value.attr[1]) >= band.depth:
                shape, axes = value.args[0].shape, value.attr[1]
                is_swept_again = any(pointwise.swept(later).shape == shape for later in values[number + 1 :])
                if is_swept_again and last_long_axis(shape) not in axes:
                    return not self.assumptions.at_most(scalar.product(shape[axis] for axis in axes), _LONG_COLUMN)
        return False

    def _write(self, band: Band) -> None:
        shape, results = band.members[0].shape[: band.depth], self._results(band)
        rows = scalar.maximum(_RESIDENT // scalar.maximum(_row_size(band), 1), 1)
        totals = [m.stmt for m in band.members if _is_total(m.stmt, band.depth)]
        if totals:  # more rows make fewer parts, as long as every core still has blocks
            kept = scalar.product(totals[0].uses[-1].shape)
            wanted = scalar.minimum(_SUMMED_ROWS * kept // scalar.maximum(_row_size(band), 1), _SUMMED_ROWS)
            rows = scalar.maximum(rows, scalar.minimum(wanted, scalar.product(shape) // (2 * self.machine.cores)))
        sizes = self.blocks.tiling.by_budget(shape, band.depth, scalar.maximum(rows, 1))
        if any(value.op == "dot" for value in band.values):
            last = const(_PRODUCT_ROWS) if _cuts_product_rows(band) else ONE
            sizes = [*[ONE] * (band.depth - 1), last]
        self.location = band.members[-1].stmt.location
        grid = self.blocks.grid(shape, sizes, ())
        writer = _Writer(self, grid)
        for stmt in (member.stmt for member in band.members):
            if stmt in totals:
                writer.prepare_total(stmt)
            elif isinstance(stmt, Let) and stmt.var in results:
                self.emit(Let(stmt.var, None))
                writer.shared.add(stmt.var)
        with self.blocks.running(grid):
            writer.write([member.stmt for member in band.members], {})
        for stmt, parts in writer.parts.items():
            kind, axes = stmt.uses[-1].attr
            self.emit(Let(total := stmt.defines[0], None))
            sizes = self.blocks.tiling.by_budget(total.shape, len(total.shape), const(_TOTALS))
            self.blocks.store(total, arrays.reduce(kind, parts, axes), sizes)


class _Writer:
    """Writes a block's window of each statement."""

    def __init__(self, builder: Builder, grid: Grid) -> None:
        self.builder, self.grid = builder, grid
        self.shared: set[Expr] = set()  # what the band defines for others
        self.parts: dict[Stmt, Buffer] = {}  # of each total, one for each block

    def prepare_total(self, stmt: Stmt) -> None:
        value, counts = stmt.uses[-1], self.grid.counts
        shape = [counts[k] if k in value.attr[1] and k < len(counts) else n for k, n in enumerate(value.shape)]
        self.parts[stmt] = self.builder.allocate(value.dtype, tuple(shape))

    def _window(self, x: Expr) -> Window:
        return (*self.grid.window, *[None] * (len(x.shape) - len(self.grid.window)))

    def write(self, body: list[Stmt], names: dict[Expr, Expr]) -> None:
        for stmt in body:
            self.builder.location = stmt.location
            if isinstance(stmt, Loop):
                step = functools.partial(self._step, stmt, names)
                self.builder.loop(arrays.substitute(stmt.count, names), step)
            elif pair := pointwise.assignment(stmt):
                self._assign(stmt, *pair, names)
            elif isinstance(stmt, Let) and stmt.value:
                names[stmt.var] = var = Var(stmt.var.name, stmt.var.dtype, (), stmt.var.lo, stmt.var.hi)
                self.builder.emit(Let(var, arrays.substitute(stmt.value, names)))

    def _step(self, loop: Loop, names: dict[Expr, Expr], index: Expr) -> None:
        self.write(loop.body.body, names | {loop.index: index})

    def _assign(self, stmt: Stmt, target: Expr, value: Expr, names: dict[Expr, Expr]) -> None:
        builder, window = self.builder, self._window(value)
        if stmt in self.parts:
            kind, axes = value.attr
            x = arrays.substitute(value.args[0], names)
            if x is value.args[0]:
                (x,) = with_fewer_axes([x], [k for k in axes if k >= len(self.grid.window)], builder.assumptions)
            made = arrays.reduce(kind, compute(builder, x, window), axes)
            numbers = self.grid.numbers
            place = tuple((numbers[k], ONE) if k in axes and k < len(numbers) else s for k, s in enumerate(window))
            builder.emit(Store(boxed(self.parts[stmt], place), builder.hold(made)))
            return
        made = builder.hold(compute(builder, arrays.substitute(value, names), window))
        if isinstance(stmt, Store) or target in self.shared:
            builder.emit(Store(boxed(arrays.substitute(target, names), window), made))
        else:
            indices = [axis - span[0] if span else axis for axis, span in zip(AXES, window)]
            names[target] = arrays.view(made, value.shape, indices)


def _read(stmt: Stmt) -> set[Buffer]:
    return set().union(*(expr.buffers for expr in stmt.uses))


def _is_total(stmt: Stmt, depth: int) -> bool:
    """Whether a statement reduces along an axis that blocks cut."""
    value = stmt.uses[-1]
    return value.op == "reduce" and any(axis < depth and value.args[0].shape[axis].hi > 1 for axis in value.attr[1])


def _row_size(band: Band) -> Expr:
    rows = (scalar.product(pointwise.swept(value).shape[band.depth :]) for value in band.values)
    return functools.reduce(scalar.maximum, dict.fromkeys(rows))


def _cuts_product_rows(band: Band) -> bool:
    return any(value.op == "dot" and len(value.shape) - 1 == band.depth for value in band.values)


def _is_product(member: Member) -> bool:
    return not isinstance(member.stmt, Loop) and member.stmt.uses[-1].op == "dot"


def _shares_work(band: Band) -> bool:
    """Whether several statements read an array that the band makes."""
    made = (member.stmt.var for member in band.members if isinstance(member.stmt, Let))
    return any(sum(buffer in member.places for member in band.members) > 2 for buffer in made)


def _are_chained(band: Band) -> bool:
    """Whether one product reads what another has led to."""
    after: set[Buffer] = set()
    for member in band.members:
        follows = not after.isdisjoint(member.places)
        if follows and _is_product(member):
            return True
        after |= member.writes if follows or _is_product(member) else set()
    return False


def _spare_epilogues(members: list[Member]) -> None:
    """What follows a large product elementwise is left to the product's own task."""
    spared = [member for member in members if _is_product(member) and not member.depth]
    for member in members if spared else ():
        is_plain = not isinstance(member.stmt, Loop) and is_elementwise(member.stmt.uses[-1])
        own = (other for other in spared if other.shape == member.shape and not other.writes.isdisjoint(member.places))
        if is_plain and any(sum(not o.writes.isdisjoint(m.places) for m in members) == 2 for o in own):
            member.depth = 0
            spared.append(member)
