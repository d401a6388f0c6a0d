"""The builder of one kernel's thread program. It knows where each buffer is, and what the registers hold."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tegula.ir import scalar
from tegula.ir.expr import FALSE, ZERO, Buffer, Expr, Shape, Var, const, index_var
from tegula.ir.stmt import Check, If, Let, Loop, Region
from tegula.schedule import layout
from tegula.schedule.context import NO_MEMORY, Context
from tegula.schedule.layout import Memory
from tegula.targets.cpu.abi import Site
from tegula.targets.cuda.facts import Facts, round_up
from tegula.targets.cuda.instructions import BLOCK, ORIGIN, REPORT, SHARED, Instructions, Leave
from tegula.targets.cuda.launches import VALUES
from tegula.targets.cuda.layouts import Layout, thread
from tegula.targets.cuda.machines import Gpu
from tegula.targets.cuda.passes.staging import Team
from tegula.targets.cuda.schedule.barriers import Accesses, Touch
from tegula.types.dtypes import bool_, i64
from tegula.types.errors import ResourceError

_MOST_BORROWED = 1 << 28  # bytes of a buffer whose size only the device knows, and nothing bounds
_TINY, _ROOMY = 512, 1 << 14


class Held(NamedTuple):
    """An array in registers: one for each combination of the offsets along its axes, in row-major order."""

    layout: Layout
    capacities: tuple[int, ...]

    @property
    def offsets(self) -> list[list[int]]:
        return [self.layout.offsets(axis, capacity) for axis, capacity in enumerate(self.capacities)]


class Budget(NamedTuple):
    """How a kernel spends shared memory. One that turns out too large is written again with a smaller budget."""

    stages: int  # tiles of one operand that may be on their way
    holds_buffers: bool = True
    specialises: bool = True  # whether it may have a producer or a cluster


class DeclinedError(Exception):
    """The kernel turns out not to suit a producer, or a cluster."""


class Module:
    """What the kernels of one function share."""

    def __init__(self, facts: Facts, machine: Gpu) -> None:
        self.facts, self.machine = facts, machine
        self.memory: dict[Expr, Memory] = {}  # of the host's buffers
        self.sites: dict[Site, int] = {}


class Kernel(Context, Instructions):
    """`threads` threads of a block run the program together. Its branches and loops on scalars never part them."""

    machine: Gpu

    def __init__(self, module: Module, team: Team, budget: Budget, inside: set[Var], written: set[Buffer]) -> None:
        super().__init__(module.facts.assumptions, module.machine)
        self.module, self.facts, self.memory = module, module.facts, dict(module.memory)
        self.threads, self.in_groups, self.cluster, self.registers = team
        self.thread, self.budget = thread(team.threads), budget
        self.inside, self.written = inside, written  # what the kernel defines, and what it changes
        self.room = self.registers  # that the present statement may fill
        self.changing: set[Buffer] = set(written)  # in the present task
        self.unchanged: set[Buffer] = set()  # of those, the ones from outside that the block has yet to write
        self.tracked: set[Expr] = set()  # global buffers that threads of one block hand to one another
        self.held: dict[Expr, Held] = {}
        self.cells: dict[Hashable, Shape] = {}  # what changes as the program goes, such as each held buffer
        self.loaded: dict[tuple[Expr, Hashable], list[Expr]] = {}  # unchanging memory that is still in registers
        self.words: dict[Expr, tuple[Expr, int]] = {}  # the word that an element was unpacked from, and where in it
        self.spans: dict[Expr, range] = {}  # of the buffers in shared memory
        self.borrowed: dict[Var, tuple[Expr, bool]] = {}  # global memory: its bytes, and whether each block needs them
        self.may_fail = self.prints = False

    @property
    def is_first(self) -> Expr:
        return scalar.eq(self.thread, 0)

    def let(self, value: Expr, name: str = "s") -> Var:
        """The host does not know it, so a size that depends on it has to be bounded."""
        self.inside.add(var := super().let(value, name))
        return var

    # Memory

    def take_shared(self, owner: Expr, size: int, alignment: int = layout.LINE, in_each: bool = False) -> Expr:
        """The blocks of a cluster can use only memory of which each has a copy."""
        if self.cluster > 1 and not in_each:
            raise DeclinedError
        start = self.plan.take_span(size, alignment=alignment)
        self.spans[owner] = range(start, start + size)
        if size > _TINY or start > _ROOMY:  # to use a small span again would cost a barrier
            self._releases[owner] = functools.partial(self.plan.give_span, start)
        return const(start)

    def place(self, buffer: Expr, multiples: dict[int, int] | None = None, skewed: bool = False) -> None:
        """Finds memory for a block's buffer: shared if it fits. Without `multiples` it is dense.

        Rows are a whole number of wide accesses apart, or if `skewed` an odd number of words.
        """
        dtype, capacities = buffer.dtype, list(self.facts.capacities(buffer.shape))
        last = layout.last_long_axis(buffer.shape)
        if multiples is not None and last is not None and math.prod(capacities) > capacities[last]:
            unit = max((4 if skewed else 16) // dtype.size, 1)
            capacities[last] = (round_up(capacities[last], unit) // unit | 1) * unit
        size = math.prod(capacities) * dtype.size
        if size <= _TINY or (self.budget.holds_buffers and size + self.plan.arena_size <= self.machine.shared):
            shape = buffer.shape if multiples is None else tuple(map(const, capacities))
            self.memory[buffer] = Memory(SHARED, self.take_shared(buffer, size), layout.dense_strides(dtype, shape))
        else:
            base, size_of_one = self.borrow(buffer, Var("scratch"), for_each_block=True)
            self.memory[buffer] = Memory(base, BLOCK * size_of_one, layout.dense_strides(dtype, buffer.shape))
            self.tracked.add(buffer)
        self.changing |= buffer.buffers
        self.written |= buffer.buffers

    def borrow(self, buffer: Expr, base: Var, for_each_block: bool) -> tuple[Var, Expr]:
        """Has the host reserve enough for a buffer at `base`, whatever its size comes to."""
        if self.cluster > 1:
            raise DeclinedError
        shape = tuple(scalar.maximum(self.facts.bound(size, self.inside), 0) for size in buffer.shape)
        size = layout.byte_size(buffer.dtype, shape)
        if self.facts.is_unbounded(buffer.shape, self.inside):
            size, wanted = const(_MOST_BORROWED), layout.byte_size(buffer.dtype, buffer.shape)
            hint = "the device alone knows this size; bound it with min(...) by a size of an argument"
            self.require(Check(wanted <= size, ResourceError, NO_MEMORY, (wanted,), hint, location=self.location))
        size = layout.round_up(size, 256)
        self.borrowed[base] = scalar.maximum(self.borrowed.get(base, (ZERO,))[0], size), for_each_block
        self.facts.aligned.add(base)
        return base, size

    def site(self, site: Site) -> int:
        return self.module.sites.setdefault(site, len(self.module.sites))

    def require(self, check: Check) -> None:
        """The block ends unless a check holds, and tells the host as `launches` says. A trap would end the context."""
        values = list(map(scalar.reported, check.values))
        site = Site(check.error, check.message, check.hint, check.location, tuple((x.dtype, None) for x in values))
        with self.region() as last:
            is_first = self.fail(self.is_first)
            for place, word in [(1, ORIGIN), *enumerate(map(as_word, values), VALUES)]:
                self.store_word(REPORT + 8 * place, word, is_first)
            self.publish()
            self.store_word(REPORT, const(self.site(site) + 1), is_first)
            self.wait_for_copies(0)
        self.emit(Leave(~check.condition, last))
        self.may_fail = True

    def touch(
        self, reads: Iterable[Expr | None] = (), writes: Iterable[Expr | None] = (), is_due: bool | None = None
    ) -> None:
        """Says which memory the next accesses use. A barrier stands here if they need one, unless `is_due` decides."""

        def keys(exprs: Iterable[Expr | None]) -> frozenset[Hashable]:
            buffers = {buffer for expr in exprs if expr for buffer in expr.buffers}
            return frozenset(self.spans.get(x, x) for x in buffers if x in self.spans or x in self.tracked)

        with self.region() as barrier:
            if self.cluster > 1:
                self.cluster_barrier()
            else:
                self.barrier(self.threads)
        self.emit(Touch(Accesses(keys(reads), keys(writes)), barrier, is_due))

    # Control flow that carries cells

    @contextlib.contextmanager
    def region(self, region: Region | None = None) -> Iterator[Region]:
        loaded = dict(self.loaded)
        with super().region(region) as opened:
            yield opened
        self.loaded = loaded

    def _contents(self, keys: Sequence[Hashable]) -> Shape:
        return tuple(value for key in keys for value in self.cells[key])

    def _renew(self, keys: Sequence[Hashable]) -> tuple[Var, ...]:
        fresh = {key: tuple(Var("c", value.dtype) for value in self.cells[key]) for key in keys}
        self.cells.update(fresh)
        return tuple(var for variables in fresh.values() for var in variables)

    def fork(self, stmt: If, body: Callable[[Region], Sequence[Expr | None]], keys: Sequence[Hashable]) -> None:
        """Writes a branch, in which `body` writes each region and the cells of `keys` may change."""
        before, regions = self.cells, []
        for region in stmt.regions:
            self.cells = dict(before)
            with self.region() as written:
                written.yields = (*body(region), *self._contents(keys))
            regions.append(written)
        self.cells = before
        self.emit(If(stmt.condition, regions[0], regions[1], (*stmt.results, *self._renew(keys))))

    def repeat(self, stmt: Loop, body: Callable[[Region], Sequence[Expr | None]], keys: Sequence[Hashable]) -> None:
        """Writes a loop in the same way."""
        inits, params = (*stmt.inits, *self._contents(keys)), (*stmt.params, *self._renew(keys))
        with self.region() as written:
            *nexts, stop = body(stmt.body)
            written.yields = (*nexts, *self._contents(keys), stop or FALSE)
        self.emit(Loop(stmt.index, stmt.count, written, params, inits, (*stmt.results, *self._renew(keys))))

    def stride(self, first: Expr, step: Expr, count: Expr, body: Callable[[Expr], None]) -> None:
        """`for number in range(first, count, step)`, carrying every cell."""
        number, wide = index_var("block", count), Var("number")
        trips = scalar.select(first < count, count, 0)

        def once(_: Region) -> Sequence[Expr]:
            self.emit(Let(number, wide))
            body(number)
            return wide + step, wide + step >= count

        self.repeat(Loop(index_var("i", trips), trips, Region(), (wide,), (first,), (Var("r"),)), once, [*self.cells])

    def pinned(self, values: Sequence[Expr]) -> list[Expr]:
        """Computes values here and now, and not where they are first used."""
        names = {value: self.let(value, "v") if value.args else value for value in dict.fromkeys(values)}
        self.words.update({name: self.words[value] for value, name in names.items() if value in self.words})
        return [names[value] for value in values]


def as_word(x: Expr) -> Expr:
    return scalar.cast(x, i64) if x.dtype is bool_ else scalar.bitcast(x, i64)
