"""Updates a carried tile where it lies, even though a reduction or a product reads the new value first.

t = f(state); y = sum(t * c); state = t    becomes    state = f(state); y = sum(state * c)
"""

from __future__ import annotations

from tegula.ir import arrays, pointwise
from tegula.ir.accesses import contains
from tegula.ir.expr import Expr, Var
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, Let, Region, Stmt, Store, Task, needed, walk, written
from tegula.passes.fusion import is_elementwise


def update_states_in_place(function: Function) -> Function:
    updater = _Updater(function)
    return updater.run() if updater.homes else function


def _fits(let: Let, store: Store) -> bool:
    is_alike = (let.var.dtype, let.var.shape) == (store.target.dtype, store.target.shape)
    return is_alike and let.value is not None and is_elementwise(let.value) and pointwise.are_in_step([let, store])


class _Updater(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.homes: dict[Expr, Expr] = {}  # the arrays that are computed into a carried one
        for task in (stmt for stmt in walk(function.body.body) if isinstance(stmt, Task)):
            stmts = list(walk([task]))
            self._fixed = written(stmts) | arrays.members_under((x for s in stmts for x in s.uses), "flat", "pick")
            for region in (region for stmt in stmts for region in stmt.regions):
                self._plan(region)

    def _plan(self, region: Region) -> None:
        body, later = list(region.body), set[Var]().union(*(value.free for value in region.yields if value))
        for number in reversed(range(len(body))):
            store = body[number]
            if isinstance(store, Store) and (first := self._source(store, body, number, later)) is not None:
                self.homes[body[first].defines[0]] = store.target
                body[first] = store.replace(value=body[first].uses[0])
            later |= needed([store])

    def _source(self, store: Store, body: list[Stmt], end: int, later: set[Var]) -> int | None:
        """Which statement computes an operand of the store that could as well lie in its target."""
        target, dying, is_reduced = store.target, store.value.buffers - later - self._fixed, False
        if not (store.whole and is_elementwise(store.value) and target.buffers.isdisjoint(store.value.buffers)):
            return None
        for number in reversed(range(end)):
            stmt = body[number]
            if is_reduced and isinstance(stmt, Let) and stmt.var in dying and _fits(stmt, store):
                return number
            if not target.buffers.isdisjoint({*needed([stmt]), *stmt.defines}):
                break
            is_reduced |= any(contains(x, "reduce", "dot") for x in stmt.uses)
        return None

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let) and stmt.value and stmt.var in self.homes:
            self.mapping[stmt.var] = home = self.expr(self.homes[stmt.var])
            self.emit(Store(home, self.expr(stmt.value), whole=True))
        elif not (isinstance(stmt, Store) and self.expr(stmt.value) is self.expr(stmt.target)):
            super().statement(stmt)
