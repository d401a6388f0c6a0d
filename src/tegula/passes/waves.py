"""Derives the dependencies between tasks, and gathers those that have none on each other into waves.

Two tasks conflict if one writes a buffer that the other reads or writes. Every view leads back to its buffer, and
writable arguments overlap nothing, so this misses no conflict.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tegula.ir.expr import Var
from tegula.ir.stmt import Check, Function, Let, Print, Region, Stmt, Task, Wave, needed, walk, written


def form_waves(function: Function) -> Function:
    return dataclasses.replace(function, body=_arranged(function.body))


class _Node(NamedTuple):
    task: Task
    touches: set[Var]
    writes: set[Var]
    speaks: bool  # it can print or fail, which should happen in the program's order
    level: int


def _arranged(region: Region) -> Region:
    done: list[Stmt] = []
    waiting: list[_Node] = []
    buffers: dict[Var, Stmt] = {}  # allocated just before their first wave, so that memory can be reused

    def flush() -> None:
        for level in range(max((node.level for node in waiting), default=-1) + 1):
            wave = [node for node in waiting if node.level == level]
            done.extend(buffers.pop(var) for var in list(buffers) if any(var in node.touches for node in wave))
            done.append(Wave(Region([node.task for node in wave]), location=wave[0].task.location))
        done.extend(buffers.values())
        waiting.clear()
        buffers.clear()

    for stmt in region.body:
        if isinstance(stmt, Task):
            waiting.append(_node(stmt, waiting))
        elif isinstance(stmt, Let) and stmt.value is None:
            buffers[stmt.var] = stmt
        else:
            if not _may_go_first(stmt, waiting, buffers):
                flush()
            done.append(stmt.replace(**{name: _arranged(getattr(stmt, name)) for name in stmt.REGIONS}))
    flush()
    return Region(done, region.yields)


def _node(task: Task, earlier: list[_Node]) -> _Node:
    touches, writes = needed([task]), set[Var](written([task]))
    speaks = any(isinstance(stmt, Check | Print) for stmt in walk([task]))
    levels = [
        node.level
        for node in earlier
        if node.writes & touches or node.touches & writes or (speaks and node.speaks) or node.task.token in task.deps
    ]
    return _Node(task, touches, writes, speaks, max(levels, default=-1) + 1)


def _may_go_first(stmt: Stmt, waiting: list[_Node], buffers: dict[Var, Stmt]) -> bool:
    if isinstance(stmt, Check):
        return not any(node.speaks for node in waiting)
    reads = needed([stmt]) if isinstance(stmt, Let) else None
    return reads is not None and reads.isdisjoint(buffers) and not any(node.writes & reads for node in waiting)
