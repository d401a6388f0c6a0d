"""Statements that could run one position at a time: all of them at the first, then all at the next, and so on."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable

from tegula.ir import arrays
from tegula.ir.accesses import Role, everywhere, reached
from tegula.ir.expr import AXES, Buffer, Expr, Shape
from tegula.ir.stmt import Check, Let, Loop, Region, Stmt, Store

Place = tuple[Expr, Shape] | None
"""A source and a position in it, as formulas in the statement's own position; `None` for anywhere."""


def assignment(stmt: Stmt) -> tuple[Expr, Expr] | None:
    """The target and the value of a statement that computes an array."""
    if isinstance(stmt, Store):
        return stmt.target, stmt.value
    return (stmt.var, stmt.value) if isinstance(stmt, Let) and isinstance(stmt.var, Buffer) and stmt.value else None


def is_scalar(stmt: Stmt) -> bool:
    return isinstance(stmt, Check) or (isinstance(stmt, Let) and not isinstance(stmt.var, Buffer))


def swept(value: Expr) -> Expr:
    """The array whose shape the loops of a statement have."""
    return value.args[0] if value.op == "reduce" else value


def places(stmts: Iterable[Stmt], deepest: Role = Role.ELEMENT) -> dict[Buffer, set[Place]]:
    """Where statements touch each buffer. A read through a role past `deepest` counts as anywhere."""
    found: dict[Buffer, set[Place]] = collections.defaultdict(set)
    for stmt in stmts:
        touched: list[tuple[Expr, Place]] = [(expr, None) for expr in stmt.uses]
        if pair := assignment(stmt):
            (target, value), own = pair, everywhere(swept(pair[1]).shape)
            source, formulas = arrays.unview(target)
            touched = [(source, (source, arrays.at(formulas, everywhere(value.shape).position)))]
            for part, (position, _, role) in reached(swept(value), own):
                if arrays.is_source(part) and role is not Role.STORED:
                    touched.append((part, (part, position) if role <= deepest else None))
        for part, place in touched:
            for buffer in part.buffers:
                found[buffer].add(place)
    return found


def are_in_step(stmts: list[Stmt], by_planes: bool = False) -> bool:
    """Whether statements of one shape touch what any of them writes at one place only, and a total not at all.

    With `by_planes`, each plane of a buffer may have a place of its own.
    """
    pairs, found = list(filter(None, map(assignment, stmts))), places(stmts)
    totals = [buffer for target, value in pairs if value.op == "reduce" for buffer in target.buffers]
    if any(sum(any(buffer in x.free for x in (*stmt.uses, *stmt.defines)) for stmt in stmts) > 1 for buffer in totals):
        return False
    stored = {buffer for target, _ in pairs for buffer in target.buffers}
    others = (pair for buffer in stored for pair in itertools.combinations(found[buffer], 2))
    return all(by_planes and _are_other_planes(*pair) for pair in others)


def _are_other_planes(a: Place, b: Place) -> bool:
    """Whether two places differ in an index that is the same at all positions."""
    if a is None or b is None or a[0] is not b[0] or not isinstance(a[0], Buffer):
        return False
    return any(p.free.isdisjoint(AXES) and (p - q).value for p, q in zip(a[1], b[1]))


def scalar_part(loop: Loop) -> Loop:
    """The loop without its arrays: what it checks, and the scalars that it carries."""
    body = (scalar_part(stmt) if isinstance(stmt, Loop) else stmt for stmt in loop.body.body)
    kept = [stmt for stmt in body if is_scalar(stmt) or isinstance(stmt, Loop)]
    return loop.replace(body=Region(kept, loop.body.yields))  # type: ignore[no-any-return]
