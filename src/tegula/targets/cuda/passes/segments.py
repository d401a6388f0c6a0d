"""Divides a function between the host and the device.

A large task is a kernel of its own. A run of small ones is one resident kernel, with the control flow between them.
So is whatever depends on a scalar that is read from a tensor, since the host would have to wait to learn it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tegula.ir import scalar
from tegula.ir.expr import Buffer, Expr, Var
from tegula.ir.stmt import Check, Function, Let, Print, Region, Stmt, Store, Task, Wave, defined, needed, walk
from tegula.targets.cuda.facts import Facts
from tegula.targets.cuda.passes.staging import is_streaming, products_of

_FEW_BLOCKS = 256
_FEW_ROWS = 32
_MOST_HELD = 1 << 15  # elements of a buffer


@dataclass(eq=False)
class Resident(Stmt):
    """Statements that one kernel runs. It defines the buffers that it leaves behind, and nothing else."""

    body: Region
    buffers: tuple[Buffer, ...]

    REGIONS, DEFINES = ("body",), ("buffers",)


def form_segments(function: Function, facts: Facts) -> Function:
    return dataclasses.replace(function, body=_Segmenter(function, facts).region(function.body))


def outside_tasks(body: list[Stmt]) -> Iterator[Stmt]:
    for stmt in body:
        yield stmt
        if not isinstance(stmt, Task):
            for region in stmt.regions:
                yield from outside_tasks(region.body)


def _reads(stmt: Stmt) -> bool:
    return isinstance(stmt, Let) and stmt.value is not None and bool(stmt.value.buffers)


def _has(stmt: Stmt, kind: type[Stmt]) -> bool:
    return any(isinstance(inner, kind) for inner in outside_tasks([stmt]))


def _touches_memory(stmt: Stmt) -> bool:
    return any(isinstance(inner, Task) or _reads(inner) for inner in outside_tasks([stmt]))


def _steers_by_memory(stmt: Stmt) -> bool:
    """Whether a loop or a branch hands on a scalar that depends on what it reads."""
    learnt: set[Var] = set()
    for inner in outside_tasks([stmt]):
        if (
            _reads(inner)
            or (inner is not stmt and not isinstance(inner, Task) and not learnt.isdisjoint(needed([inner])))
            or (inner is not stmt and inner.regions and not isinstance(inner, Wave | Task) and _steers_by_memory(inner))
        ):
            learnt.update(inner.defines)
    return any(not learnt.isdisjoint(x.free) for region in stmt.regions for x in region.yields if x)


class _Segmenter:
    def __init__(self, function: Function, facts: Facts) -> None:
        self.facts, self.results = facts, set(function.body.yields)
        statements = list(outside_tasks(function.body.body))
        self.is_alone = sum(isinstance(stmt, Task) or bool(stmt.binds) for stmt in statements) == 1

    def _is_small(self, task: Task) -> bool:
        if self.is_alone:
            return False
        if is_streaming(task, self.facts):
            return True
        if any(math.prod(self.facts.capacities(var.shape)) > _MOST_HELD for var in defined([task])):
            return False
        is_flat = all(self.facts.capacity(dot.shape[-2]) <= _FEW_ROWS for dot in products_of(task))
        return is_flat and self.facts.assumptions.at_most(scalar.product(task.counts), _FEW_BLOCKS)

    def _prefers_device(self, stmt: Stmt) -> bool:
        if _has(stmt, Print):
            return False
        tasks = [inner for inner in outside_tasks([stmt]) if isinstance(inner, Task)]
        return all(map(self._is_small, tasks)) or (not isinstance(stmt, Wave) and _steers_by_memory(stmt))

    def _needs_sizes(self, stmt: Stmt, unknown: set[Var]) -> bool:
        """Whether the host must know one of these variables to allocate a buffer."""
        if not isinstance(stmt, Let) or stmt.value is not None or unknown.isdisjoint(stmt.var.free):
            return False
        return stmt.var in self.results or self.facts.is_unbounded(stmt.var.shape, unknown)

    def _by_size(self, stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Wave):
            return [stmt]
        small = [task for task in stmt.tasks.body if isinstance(task, Task) and self._is_small(task)]
        groups = [small] * bool(small) + [[task] for task in stmt.tasks.body if task not in small]
        return [stmt.replace(tasks=Region(list(group))) for group in groups]

    def region(self, region: Region) -> Region:
        waiting, done = [part for stmt in region.body for part in self._by_size(stmt)][::-1], list[Stmt]()
        while waiting:
            if _touches_memory(waiting[-1]) and self._prefers_device(waiting[-1]):
                done += self._segment(waiting, region.yields)
            elif isinstance(stmt := waiting.pop(), Wave):
                done += stmt.tasks.body
            else:
                done.append(stmt.with_regions(self.region))
        return Region(done, region.yields)

    def _segment(self, waiting: list[Stmt], yields: tuple[Expr | None, ...]) -> list[Stmt]:
        """Takes statements from the end of `waiting`, which is in reverse order."""
        before: list[Stmt] = []
        inside: list[Stmt] = []
        unknown: set[Var] = set()
        speaks = False
        while waiting and not (_has(stmt := waiting[-1], Print) or self._needs_sizes(stmt, unknown)):
            is_allocation = isinstance(stmt, Let) and stmt.value is None
            is_hosts = (
                unknown.isdisjoint(needed([stmt])) and not _touches_memory(stmt) and not (speaks and _has(stmt, Check))
            )
            if is_hosts and (not is_allocation or not self.results.isdisjoint(stmt.defines)):
                before.append(waiting.pop())
            elif self._prefers_device(stmt) or self._is_awaited(unknown, waiting):
                inside.append(waiting.pop())
                unknown.update(() if is_allocation else stmt.defines)
                speaks |= any(isinstance(inner, Check | Print) for inner in walk([stmt]))
            else:
                break
        after: list[Stmt] = []
        while inside and isinstance(inside[-1], Let):  # nothing on the device needs these
            after.insert(0, inside.pop())
        wanted = needed([*after, *waiting[::-1]]).union(*(x.free for x in yields if x))
        return [*before, *_resident(inside, wanted), *after]

    def _is_awaited(self, unknown: set[Var], waiting: list[Stmt]) -> bool:
        """Whether later statements need scalars of the device, and none of them makes the host wait anyway."""
        users = [stmt for stmt in waiting if not unknown.isdisjoint(needed([stmt]))] if unknown else []
        return bool(users) and not any(_has(stmt, Print) or self._needs_sizes(stmt, unknown) for stmt in users)


def _resident(body: list[Stmt], wanted: set[Var]) -> list[Stmt]:
    """The statements that run `body` on the device, and then fetch the scalars that are `wanted` of it."""
    if all(isinstance(stmt, Let) for stmt in body):
        return body
    if len(body) == 1 and isinstance(body[0], Wave) and len(body[0].tasks.body) == 1:
        return body[0].tasks.body
    left = [var for stmt in body for var in stmt.defines if var in wanted]
    notes = {var: Buffer("note", var.dtype, ()) for var in left if not isinstance(var, Buffer)}
    buffers = (*(var for var in left if isinstance(var, Buffer)), *notes.values())
    body = [stmt for stmt in body if not (isinstance(stmt, Let) and stmt.var in buffers)]
    if notes:
        body.append(Wave(Region([Task((), (), Region([Store(note, var) for var, note in notes.items()]))])))
    return [
        Resident(Region(body), buffers, location=body[0].location),
        *(Let(var, note) for var, note in notes.items()),
    ]
