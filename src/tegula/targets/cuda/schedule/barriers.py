"""Puts a barrier wherever threads hand memory to one another, and nowhere else."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from tegula.ir.stmt import If, Loop, Region, Stmt

Keys = frozenset[Hashable]


class Accesses(NamedTuple):
    reads: Keys = frozenset()
    writes: Keys = frozenset()

    def joined(self, other: Accesses) -> Accesses:
        return Accesses(self.reads | other.reads, self.writes | other.writes)

    def conflict(self, other: Accesses) -> bool:
        return _overlap(self.reads | self.writes, other.writes) or _overlap(self.writes, other.reads)


@dataclass(eq=False)
class Touch(Stmt):
    """What the accesses that follow read and write: spans of shared memory, or anything else that names memory.

    `barrier` runs here if they conflict with an access since the last one. It waits for a block, or for the `grid`.
    """

    accesses: Accesses
    barrier: Region
    is_due: bool | None = None
    grid: bool = False

    REGIONS = ("barrier",)


def _overlap(some: Keys, others: Keys) -> bool:
    spans = [span for span in others if isinstance(span, range)]
    return not some.isdisjoint(others) or any(
        key.start < span.stop and span.start < key.stop for key in some if isinstance(key, range) for span in spans
    )


class _Placer:
    def __init__(self, grid: bool) -> None:
        self.grid = grid
        self.needed: set[Stmt] = set()
        self._ends: dict[Stmt, Accesses] = {}  # what each loop's body leaves pending for its next run

    def settle(self, body: Region) -> None:
        known = None
        while known != (known := (len(self.needed), dict(self._ends))):
            self._follow(body, Accesses())

    def _follow(self, region: Region, pending: Accesses) -> Accesses:
        for stmt in region.body:
            if isinstance(stmt, Touch) and stmt.grid == self.grid:
                if stmt.is_due or (stmt.is_due is None and stmt.accesses.conflict(pending)):
                    self.needed.add(stmt)
                pending = (Accesses() if stmt in self.needed else pending).joined(stmt.accesses)
            elif isinstance(stmt, If):
                pending = self._follow(stmt.then, pending).joined(self._follow(stmt.otherwise, pending))
            elif isinstance(stmt, Loop):
                end = self._ends[stmt] = self._follow(stmt.body, pending.joined(self._ends.get(stmt, Accesses())))
                pending = pending.joined(end)
        return pending

    def resolved(self, region: Region) -> Region:
        body: list[Stmt] = []
        for stmt in region.body:
            if isinstance(stmt, Touch) and stmt.grid == self.grid:
                body += stmt.barrier.body if stmt in self.needed else ()
            elif isinstance(stmt, If | Loop):
                body.append(stmt.with_regions(self.resolved))
            else:
                body.append(stmt)
        return Region(body, region.yields)


def with_barriers(body: Region, grid: bool = False) -> tuple[Region, bool]:
    """A program without the `Touch` statements of one level, and whether any of them has left a barrier."""
    (placer := _Placer(grid)).settle(body)
    return placer.resolved(body), bool(placer.needed)
