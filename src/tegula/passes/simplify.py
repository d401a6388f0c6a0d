"""Uses what the guards have fixed, drops what can no longer happen, and computes equal arrays once."""

from __future__ import annotations

from tegula.ir import arrays
from tegula.ir.expr import ZERO, Buffer, Expr, Var, const
from tegula.ir.prune import prune
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Check, Function, If, Let, Region, Stmt, Store, written


def simplify(function: Function) -> Function:
    return prune(_Simplifier(function).run())


def _has_many_parts(value: Expr) -> bool:
    return value.op == "concat" and len(value.args) > 4


class _Simplifier(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._refs = written(function.body.body)
        self._named: dict[tuple[Region, Expr], Var] = {}
        self._joined: dict[Expr, Expr] = {}  # the concats that have been stored part by part
        self.mapping.update(_equalities(function))

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Check) and self.expr(stmt.condition).value:
            return
        if isinstance(stmt, If) and not stmt.results and (holds := self.expr(stmt.condition).value) is not None:
            self.inline(stmt.then if holds else stmt.otherwise)
            return
        if isinstance(stmt, Let) and stmt.value and _has_many_parts(self.expr(stmt.value)):
            self.emit(Let(buffer := self.define(stmt.var), None))
            self._store_parts(buffer, joined := self.expr(stmt.value))
            if self._is_value(stmt.var, stmt.value):
                self._joined[buffer] = joined
        elif isinstance(stmt, Store) and self.expr(stmt.value) in self._joined:
            self._store_parts(self.expr(stmt.target), self._joined[self.expr(stmt.value)])
        elif isinstance(stmt, Let) and stmt.value is not None and self._is_value(stmt.var, stmt.value):
            key = self.regions[-1], self.expr(stmt.value)
            if isinstance(key[1], Buffer) or key in self._named:
                self.mapping[stmt.var] = self._named.get(key, key[1])
                return
            self.emit(new := self.rewritten(stmt))
            self._named[key] = new.var
        else:
            super().statement(stmt)

    def _store_parts(self, target: Expr, joined: Expr) -> None:
        """A store for each part, so that no block has to consider them all."""
        start: Expr = ZERO
        for part in joined.args:
            offsets = arrays.replaced([ZERO] * len(part.shape), joined.attr, start)
            place, value = arrays.box(target, offsets, part.shape), part
            if part.shape[joined.attr].value == 1 and 0 < len(arrays.unview(part)[0].shape) < len(part.shape):
                place, value = (arrays.section(x, joined.attr, ZERO) for x in (place, part))  # as it was computed
            self.emit(Store(place, self.hold(value)))
            start = self.let(start + part.shape[joined.attr])

    def _is_value(self, var: Var, value: Expr) -> bool:
        """Whether `var` holds `value` for good, and nobody minds where. A parameter's layout is not a copy's."""
        is_parameter = isinstance(settled := self.expr(value), Buffer) and settled.strides is not None
        if not isinstance(var, Buffer) or is_parameter or var in self.function.body.yields:
            return False
        return var not in self._refs and self._refs.isdisjoint(value.free)


def _equalities(function: Function) -> dict[Expr, Expr]:
    """Each size that a guard ties to a constant or to another size, and the one that stands for them all."""
    same: dict[Expr, Expr] = {word: const(word.lo) for word in function.record if word.lo == word.hi and word.free}
    for guard in function.assumptions.guards:
        if guard.op == "eq" and all(isinstance(arg, Var) for arg in guard.args):
            kept, dropped = sorted((same.get(arg, arg) for arg in guard.args), key=lambda size: size.order)
            if isinstance(dropped, Var) and dropped is not kept:
                same = {var: kept if size is dropped else size for var, size in same.items()} | {dropped: kept}
    return same
