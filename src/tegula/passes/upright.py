"""Copies a transposed argument to row-major order, where blocks would take much of it an element from each cache line.

for i in spmd(m): f(load(x, [i, 0], [n]))    becomes    c = copy(x); for i in spmd(m): f(load(c, [i, 0], [n]))
"""

from __future__ import annotations

import dataclasses

from tegula.ir import arrays, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import AXES, Buffer, Expr, const, nodes
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, Let, Region, Stmt, Store, Task, walk, written
from tegula.schedule.amounts import Amounts, repeated
from tegula.schedule.layout import LINE, last_long_axis, turned_axis
from tegula.types.dtypes import f64

_SMALL = 4096  # elements of a tensor
_SPARSE = 4  # elements of a tensor for each that is read, past which a copy does not pay
_SHORTEST_ROW = 16  # elements, either way, which fill a square of registers


def copy_upright(function: Function) -> Function:
    stmts = list(walk(function.body.body))
    merged = arrays.members_under((expr for stmt in stmts for expr in stmt.uses), "flat", "pick")
    sources = set(function.params) - written(stmts) - merged
    chosen = {task: _badly_read(task, sources, function.assumptions) for task in stmts if isinstance(task, Task)}
    copies: dict[Expr, Buffer] = {
        x: Buffer("t", x.dtype, x.shape) for x in function.params if any(x in each for each in chosen.values())
    }
    if not copies:
        return function
    first = [stmt for x, copy in copies.items() for stmt in (Let(copy, None), Store(copy, x))]
    body = _Reader(function, {task: {x: copies[x] for x in own} for task, own in chosen.items()}).copy(function.body)
    return dataclasses.replace(function, body=Region(first + body.body, body.yields))


def _badly_read(task: Task, sources: set[Buffer], assumptions: Assumptions) -> set[Expr]:
    amounts, read = Amounts(task), dict[Expr, Expr]()
    for stmt, counts in repeated(task.body.body, task.counts):
        for view in (x for x in nodes(stmt.uses) if x.op == "view" and x.args[0] in sources):
            if _wastes_lines(view, assumptions):
                read[view.args[0]] = read.get(view.args[0], const(0, f64)) + amounts.of(*counts, *view.shape)
    sizes = {x: amounts.of(*x.shape) for x in read}
    return {x for x in read if assumptions.decide((sizes[x] > _SMALL) & (read[x] * _SPARSE >= sizes[x]))}


def _wastes_lines(view: Expr, assumptions: Assumptions) -> bool:
    """Whether a view runs along a last axis that is strided, and takes little along the one that is contiguous."""
    source, formulas = arrays.unview(view)

    def span(axis: int) -> int:
        return scalar.product(n for own, n in zip(AXES, view.shape) if own in formulas[axis].free).hi

    last = last_long_axis(source.shape)
    if not last or span(last) < _SHORTEST_ROW or (axis := turned_axis(source, assumptions)) is None:
        return False
    return span(axis) * source.dtype.size < LINE // 2 and not assumptions.at_most(source.shape[axis], _SHORTEST_ROW - 1)


class _Reader(Rewriter):
    def __init__(self, function: Function, copies: dict[Task, dict[Expr, Buffer]]) -> None:
        super().__init__(function)
        self.copies = copies

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Task) and self.copies[stmt]:
            inner = Rewriter(self.function)
            inner.mapping.update(self.copies[stmt])
            stmt = stmt.replace(body=inner.copy(stmt.body))
        super().statement(stmt)
