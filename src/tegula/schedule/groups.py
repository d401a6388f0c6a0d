"""Finds statements that can share one sweep. What only they read then stays in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tegula.ir import arrays, pointwise
from tegula.ir.accesses import contains
from tegula.ir.expr import Expr, Shape
from tegula.ir.stmt import Check, Let, Stmt, Store
from tegula.schedule.context import Context
from tegula.schedule.layout import last_long_axis, turned_axis
from tegula.schedule.nests import Output
from tegula.schedule.sweeps import is_one_nest

_LOOKAHEAD = 80  # statements past which one may move up


def take_group(context: Context, waiting: list[Stmt]) -> tuple[list[Stmt], list[Stmt]]:
    """Removes the first statement and later ones that share its sweep, with the scalars that must then come first."""
    group = [waiting.pop(0)]
    if (shape := sweep_shape(context, group[0])) is None:
        return [], group
    before: list[Stmt] = []
    pending: list[Stmt] = []  # scalars that move up only if a later statement does
    passed: list[Stmt] = []
    for stmt in itertools.takewhile(lambda stmt: isinstance(stmt, Let | Store | Check), waiting[:_LOOKAHEAD]):
        is_free = not any(_conflict(stmt, other) for other in passed)
        if is_free and pointwise.is_scalar(stmt) and not any(_conflict(stmt, other) for other in group):
            pending.append(stmt)
        elif isinstance(stmt, Check):
            break
        elif is_free and sweep_shape(context, stmt) == shape and _joins(context, stmt, group, waiting):
            group.append(stmt)
            before, pending = before + pending, []
        else:
            passed.append(stmt)
    for stmt in before + group[1:]:
        waiting.remove(stmt)
    return before, group


def sweep_shape(context: Context, stmt: Stmt) -> Shape | None:
    """The shape that a statement sweeps, if it takes just one nest of loops."""
    pair = pointwise.assignment(stmt)
    if pair is None or contains(pair[1], "dot", *arrays.ORDERED) or not is_one_nest(context, pair[1]):
        return None
    return pointwise.swept(pair[1]).shape


def outputs_of(stmts: Iterable[Stmt]) -> list[Output]:
    pairs = ((stmt, pointwise.assignment(stmt)) for stmt in stmts)
    return [Output(*pair, whole=not isinstance(stmt, Store) or stmt.whole) for stmt, pair in pairs if pair]


def _reads(stmt: Stmt) -> set[Expr]:
    return set().union(*(expr.free for expr in (*stmt.uses, *stmt.defines)))


def _conflict(a: Stmt, b: Stmt) -> bool:
    return any(not _reads(x).isdisjoint((*y.defines, *y.writes)) for x, y in ((a, b), (b, a)))


def _joins(context: Context, stmt: Stmt, group: list[Stmt], waiting: list[Stmt]) -> bool:
    """A statement must share memory with the group, or else have a reader that does."""
    stmts = [*group, stmt]
    pairs = list(filter(None, map(pointwise.assignment, stmts)))
    *others, own = (target.buffers | value.buffers for target, value in pairs)
    readers = (_reads(later) for later in waiting[:_LOOKAHEAD] if not _reads(later).isdisjoint(stmt.defines))
    near = set[Expr](own).union(*readers)
    reduced = {value.attr[1] for _, value in pairs if value.op == "reduce"}
    if len(reduced) > 1 or all(map(near.isdisjoint, others)) or not pointwise.are_in_step(stmts, by_planes=True):
        return False
    stores = [stmt for stmt in stmts if isinstance(stmt, Store) and stmt.value.op != "reduce"]
    by_columns = any(last_long_axis(pointwise.swept(pairs[0][1]).shape) not in axes for axes in reduced)
    if by_columns and not all(store.whole for store in stores):
        return False
    return all(turned_axis(store.target, context.assumptions) is None for store in stores)
