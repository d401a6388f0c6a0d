"""Estimates of how much a task does, from its first block's first steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from tegula.ir import arrays, scalar
from tegula.ir.expr import ZERO, Expr, Shape, Var, const
from tegula.ir.stmt import Let, Loop, Stmt, Task, defined
from tegula.types.dtypes import f64


class Amounts:
    """`sizes` has the values of the host's scalars."""

    def __init__(self, task: Task, sizes: Mapping[Expr, Expr] | None = None) -> None:
        indices = (var for var in defined([task]) if isinstance(var, Var) and var.below is not None)
        self._first: dict[Expr, Expr] = {**dict.fromkeys(indices, ZERO), **(sizes or {})}

    def name(self, stmts: Iterable[Stmt]) -> None:
        """Looks through the scalars that these define."""
        for stmt in stmts:
            if isinstance(stmt, Let) and stmt.value is not None and not arrays.is_array(stmt.value):
                self._first[stmt.var] = self.first(stmt.value)

    def first(self, extent: Expr) -> Expr:
        return arrays.substitute(extent, self._first)

    def of(self, *extents: Expr) -> Expr:
        """Their product, as an f64, which cannot overflow."""
        total = const(1, f64)
        for extent in extents:
            total *= scalar.cast(self.first(extent), f64)
        return total


def repeated(body: list[Stmt], counts: Shape) -> Iterator[tuple[Stmt, Shape]]:
    """Each statement, with the counts of the loops around it after these."""
    for stmt in body:
        yield stmt, counts
        for region in stmt.regions:
            yield from repeated(region.body, (*counts, stmt.count) if isinstance(stmt, Loop) else counts)
