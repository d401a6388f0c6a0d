"""Derives the dependencies between tasks, and gathers those that have none on each other into waves.

Two tasks conflict if one writes a buffer that the other reads or writes. Every view leads back to its buffer, and
writable arguments overlap nothing, so this misses no conflict. A task that the user wrote can opt out of the conflicts
with others of its kind, and can name tasks to wait for. Afterwards the waves alone state the order.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tegula.ir.expr import ZERO, Var
from tegula.ir.stmt import (
    Check,
    Function,
    If,
    Let,
    Loop,
    Print,
    Region,
    Stmt,
    Task,
    Wave,
    mentioned,
    needed,
    walk,
    written,
)


def form_waves(function: Function) -> Function:
    carried = {var for stmt in walk(function.body.body) if not isinstance(stmt, Task) for var in mentioned(stmt)}
    return dataclasses.replace(function, body=_arranged(function.body, carried))


class _Node(NamedTuple):
    task: Task
    touches: set[Var]
    writes: set[Var]
    untracked: set[Var]
    speaks: bool  # it prints, or can fail and has not opted out: that should happen in the program's order
    level: int = 0

    def follows(self, other: _Node) -> bool:
        shared = self.writes & other.touches | self.touches & other.writes
        if self.task.token and other.task.token:
            shared -= self.untracked | other.untracked
        return bool(shared) or (self.speaks and other.speaks)


def _arranged(region: Region, carried: set[Var]) -> Region:
    """A token that is `carried` by other statements still needs a value, though nothing reads it in the end."""
    done: list[Stmt] = []
    waiting: list[_Node] = []
    buffers: dict[Var, Stmt] = {}  # allocated just before their first wave, so that memory can be reused
    after: dict[Var, int] = {}  # the first level that follows each waiting task, and each scalar that may name one

    def flush() -> None:
        for level in sorted({node.level for node in waiting}):
            wave = [node for node in waiting if node.level == level]
            done.extend(buffers.pop(var) for var in list(buffers) if any(var in node.touches for node in wave))
            tasks: list[Stmt] = [node.task.replace(token=None) for node in wave]
            done.append(Wave(Region(tasks), location=wave[0].task.location))
        done.extend(buffers.values())
        for pending in waiting, buffers, after:
            pending.clear()

    for stmt in region.body:
        if isinstance(stmt, Task):
            node = _node(stmt, waiting, max((after.get(var, 0) for dep in stmt.deps for var in dep.free), default=0))
            waiting += [node] if stmt.body.body else []
            if stmt.token:
                done += [Let(stmt.token, ZERO)] if stmt.token in carried else []
                after[stmt.token] = node.level + bool(stmt.body.body)
        elif isinstance(stmt, Let) and stmt.value is None:
            buffers[stmt.var] = stmt
        else:
            if not _may_go_first(stmt, waiting, buffers):
                flush()
            elif after:
                after.update(dict.fromkeys(stmt.defines, max((after.get(var, 0) for var in needed([stmt])), default=0)))
            done.append(stmt.with_regions(_arranged, carried))
    flush()
    return Region(done, region.yields)


def _node(task: Task, earlier: list[_Node], least: int) -> _Node:
    untracked = {var for tensor in task.untracked for var in tensor.buffers}
    task = task.replace(deps=(), untracked=())
    kinds = set(map(type, walk([task])))
    speaks = Print in kinds or (Check in kinds and not untracked)
    node = _Node(task, needed([task]), set(written([task])), set(untracked), speaks)
    return node._replace(level=max([least, *(other.level + 1 for other in earlier if node.follows(other))]))


def _may_go_first(stmt: Stmt, waiting: list[_Node], buffers: dict[Var, Stmt]) -> bool:
    if isinstance(stmt, Check):
        return not any(node.speaks for node in waiting)
    if not all(isinstance(inner, Let | If | Loop) for inner in walk([stmt])):
        return False
    reads = needed([stmt])
    return reads.isdisjoint(buffers) and not any(node.writes & reads for node in waiting)
