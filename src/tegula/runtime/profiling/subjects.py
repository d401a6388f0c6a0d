"""The pass that makes a function write notes for the profiler, and the things that those notes are about."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tegula.ir.stmt import Function, If, Loop, Region, Stmt, Task, Wave, walk
from tegula.runtime.profiling.work import Meter
from tegula.targets.cpu.abi import Watch
from tegula.targets.cpu.notes import CALL, READY, RETURN, Note
from tegula.types.errors import Location


class Subject(NamedTuple):
    """A function, or with a `meter` one of its tasks. On a GPU it is a kernel, which may run several `tasks`."""

    function: str
    location: Location
    gpu: int | None
    meter: Meter | None = None
    tasks: int = 0

    @property
    def name(self) -> str:
        if not self.meter:
            return self.function
        more = f" (and {self.tasks - 1} more in one kernel)" * (self.tasks > 1)
        return self.location.text.strip() + more


SUBJECTS: list[Subject] = []
"""By number. A subject stays for good, since a note can outlive its function."""


def noting(location: Location, gpu: int | None) -> Watch:
    """The pass, for the function at `location`."""

    def note(kind: int, subject: Subject) -> Note:
        SUBJECTS.append(subject)
        return Note(kind, len(SUBJECTS) - 1, subject.meter.needs if subject.meter else ())

    def noted(region: Region, name: str) -> Region:
        body: list[Stmt] = []
        for stmt in region.body:
            if isinstance(stmt, If | Loop):
                body.append(stmt.with_regions(noted, name))
                continue
            for unit in stmt.tasks.body if isinstance(stmt, Wave) else [stmt]:
                if tasks := [inner for inner in walk([unit]) if isinstance(inner, Task)]:
                    body.append(note(READY, Subject(name, tasks[0].location or location, gpu, Meter(unit), len(tasks))))
            body.append(stmt)
        return Region(body, region.yields)

    def watch(function: Function) -> Function:
        first, body = note(CALL, Subject(function.name, location, gpu)), noted(function.body, function.name)
        return dataclasses.replace(function, body=Region([first, *body.body, Note(RETURN, first.subject)], body.yields))

    return watch
