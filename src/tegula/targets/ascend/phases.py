"""Divides a function into kernels, which run one after another, each on one unit of the chip.

A store outside any task is a kernel, whose blocks share its tiles. A task is one for each run of stores that the same
unit computes. A loop outside any task runs in one block. Each kernel computes the scalars that it needs anew.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tegula.ir import scalar
from tegula.ir.expr import Buffer, Var, const
from tegula.ir.prune import prune
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, If, Let, Loop, Region, Stmt, Store, Task, defined, mentioned, walk, written
from tegula.targets.ascend.detours import saved
from tegula.targets.ascend.legalise import units
from tegula.targets.ascend.loops import unroll_launches


class Phase(NamedTuple):
    """A kernel for the "vector" or the "cube" unit. No other one needs its `private` buffers.

    No later one needs those that are then `dead`.
    """

    unit: str
    body: list[Stmt]
    private: set[Buffer]
    dead: set[Buffer]


class _Group(NamedTuple):
    unit: str
    task: Task | None
    atoms: set[Stmt]


def _atoms(body: list[Stmt], task: Task | None = None) -> Iterator[tuple[Stmt, Task | None]]:
    """The stores and the loops that have any, each with the task that it is in."""
    for stmt in body:
        if isinstance(stmt, If | Task):
            for region in stmt.regions:
                yield from _atoms(region.body, stmt if isinstance(stmt, Task) else task)
        elif units(stmt):
            yield stmt, task


def _local(body: list[Stmt]) -> set[Var]:
    """The variables of which each block has its own."""
    return defined([stmt for stmt in walk(body) if isinstance(stmt, Task | Loop)])


class _Division:
    def __init__(self, function: Function) -> None:
        self._function, self._statements = function, list(walk(function.body.body))
        self._parents = {inner: stmt for stmt in self._statements for part in stmt.regions for inner in part.body}
        self._definers = {var: stmt for stmt in self._statements for var in stmt.defines}
        self.groups: list[_Group] = []
        for stmt, task in _atoms(function.body.body):
            (unit,) = units(stmt)
            if not (task and self.groups and self.groups[-1][:2] == (unit, task)):
                self.groups.append(_Group(unit, task, set()))
            self.groups[-1].atoms.add(stmt)
        self.bodies = [self._only(group.atoms) for group in self.groups]

    def _only(self, atoms: set[Stmt]) -> list[Stmt]:
        """These stores and loops, and what they need beside the contents of memory."""
        needed, waiting = set[Stmt](), list[Stmt | None](walk(atoms))
        while waiting:
            if (stmt := waiting.pop()) and stmt not in needed:
                needed.add(stmt)
                waiting += [self._parents.get(stmt), *map(self._definers.get, mentioned(stmt))]

        def projected(region: Region) -> Region:
            kept = (stmt for stmt in region.body if stmt in needed)
            return Region([stmt.with_regions(projected) if stmt.regions else stmt for stmt in kept], region.yields)

        body = projected(Region(self._function.body.body))
        return prune(dataclasses.replace(self._function, body=body), written(atoms)).body.body

    def stale_reads(self) -> list[Stmt]:
        """The scalars that a kernel reads from memory again, after that may have changed."""
        times: dict[Stmt, int] = {}
        for time, stmt in enumerate(self._statements):
            if stmt not in times:
                times |= dict.fromkeys(walk([stmt]) if isinstance(stmt, Loop) else [stmt], time)
        writes: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)
        for number, group in enumerate(self.groups):
            for atom in group.atoms:
                for buffer in written([atom]):
                    writes[buffer].append((number, times[atom]))
        stale: list[Stmt] = []
        for number, body in enumerate(self.bodies):
            local = _local(body)
            for stmt in (stmt for stmt in walk(body) if isinstance(stmt, Let)):
                last = number - (stmt.var in local)  # every block reads an outer one, while others may be writing
                earlier = (pair for buffer in (stmt.value.buffers if stmt.value else ()) for pair in writes[buffer])
                stale += [stmt] * any(group <= last and time >= times[stmt] for group, time in earlier)
        return stale


class _Saver(Rewriter):
    """Copies some scalars to memory of their own, where later kernels can find them."""

    def __init__(self, function: Function, reads: list[Stmt]) -> None:
        super().__init__(function)
        self._reads = set(reads)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let) and stmt.value and stmt in self._reads:
            self.emit(Let(stmt.var, scalar.cast(saved(self, self.expr(stmt.value)), stmt.var.dtype)))
        elif isinstance(stmt, Loop) and not self._reads.isdisjoint(walk([stmt])):
            self._save_results(stmt)
        else:
            super().statement(stmt)

    def _save_results(self, loop: Loop) -> None:
        """Each turn saves what it carries, so that no other kernel has to run the loop."""
        self._reads.difference_update(walk([loop]))
        copy = self.rewritten(loop)
        places = [saved(self, init or const(0, var.dtype)) for var, init in zip(copy.results, copy.inits)]
        with self.region(copy.body):
            for place, value in zip(places, copy.nexts):
                self.emit(Store(place, scalar.cast(value or const(0, place.dtype), place.dtype)))
        self.emit(copy)
        for result, place in zip(loop.results, places):
            self.mapping[result] = self.let(scalar.cast(place, result.dtype))


def split(function: Function) -> tuple[Function, list[Phase]]:
    """The function as it has to be, and its kernels."""
    if stale := (division := _Division(function)).stale_reads():
        division = _Division(function := unroll_launches(_Saver(function, stale).run()))
    uses = [{buffer for stmt in walk(body) for x in stmt.uses for buffer in x.buffers} for body in division.bodies]
    first = {buffer: number for number, used in reversed(list(enumerate(uses))) for buffer in used}
    last = {buffer: number for number, used in enumerate(uses) for buffer in used}
    phases = []
    for number, (group, body) in enumerate(zip(division.groups, division.bodies)):
        dead = {buffer for buffer in uses[number] if last[buffer] == number}
        private = {buffer for buffer in dead & _local(body) if first[buffer] == number}
        phases.append(Phase(group.unit, body, private, dead))
    return function, phases
