"""How much scratch memory a call needs, as far as its arguments tell."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tegula.ir import loops, polynomial, scalar
from tegula.ir.arrays import substitute
from tegula.ir.expr import ZERO, Expr, Shape, Var, const
from tegula.ir.stmt import Function, If, Let, Stmt, walk
from tegula.schedule.layout import TOO_MUCH
from tegula.types.dtypes import i64

_LOOSE = 1 << 30  # past this, a size that is merely bounded is most likely bounded by its type alone
_CAP = 1 << 31  # whose square fits a scalar


def slot_sizes(function: Function) -> tuple[list[Expr], list[Expr]]:
    """The most bytes that each slot of the host needs, and each slot of a worker, in terms of the record.

    A size that nothing but the data bounds is left out.
    """
    sizes = _Sizes(function)
    sizes.visit(function.body.body, sizes.host)
    return _in_order(sizes.host), _in_order(sizes.worker)


def _in_order(sizes: dict[int, Expr]) -> list[Expr]:
    return [sizes.get(slot, ZERO) for slot in range(max(sizes, default=-1) + 1)]


class _Sizes:
    def __init__(self, function: Function) -> None:
        self.host, self.worker = dict[int, Expr](), dict[int, Expr]()
        self._arguments = set[Expr]().union(*(word.free for word in function.record))
        self._named, self._ceilings = dict[Expr, Expr](), dict[Expr, Expr]()

    def visit(self, body: Iterable[Stmt], owner: dict[int, Expr]) -> None:
        for stmt in body:
            if isinstance(stmt, Let) and stmt.value is not None and not stmt.value.shape:
                self._name(stmt.var, stmt.value)
            elif isinstance(stmt, loops.Reserve) and stmt.slot is not None:
                self._need(owner, stmt.slot, substitute(stmt.size, self._named))
            elif isinstance(stmt, loops.Kernel):
                self._need(self.worker, 0, const(stmt.arena_size))
                if any(isinstance(inner, loops.Reserve) for inner in walk([stmt])):
                    self.visit([*stmt.setup.body, *stmt.body.body], self.worker)
            else:
                for region in stmt.regions:
                    self.visit(region.body, owner)
            if isinstance(stmt, If):
                for var, first, second in zip(stmt.results, stmt.then.yields, stmt.otherwise.yields):
                    self._name(var, scalar.select(stmt.condition, first or ZERO, second or ZERO))

    def _name(self, var: Expr, value: Expr) -> None:
        self._named[var] = substitute(value, self._named)

    def _knows(self, expr: Expr) -> bool:
        return expr.free <= self._arguments

    def _need(self, owner: dict[int, Expr], slot: int, size: Expr) -> None:
        most = size if self._knows(size) else scalar.select((most := self._ceiling(size)) <= _LOOSE, most, 0)
        owner[slot] = scalar.maximum(owner.get(slot, ZERO), most)

    def _floor(self, expr: Expr) -> Expr:
        return expr if self._knows(expr) else const(expr.lo)

    def _ceiling(self, expr: Expr) -> Expr:
        """An upper bound in terms of the record. One that passes `_LOOSE` on the way may be too small."""
        if expr not in self._ceilings:
            self._ceilings[expr] = expr if self._knows(expr) else scalar.minimum(self._derived(expr), expr.hi)
        return self._ceilings[expr]

    def _derived(self, expr: Expr) -> Expr:
        if expr.dtype is not i64:
            return const(min(expr.hi, i64.high))
        if isinstance(expr, Var) and expr.below is not None:
            return self._ceiling(substitute(expr.below, self._named)) - 1
        if expr.op == "select" and self._knows(expr.args[0]):
            return scalar.select(expr.args[0], *map(self._ceiling, expr.args[1:]))
        if expr.op == "select" and expr.args[2].value == TOO_MUCH:
            return self._ceiling(expr.args[1])
        if expr.op in ("min", "max", "select"):
            return scalar.apply("min" if expr.op == "min" else "max", *map(self._ceiling, expr.args[-2:]))
        if expr.op == "floordiv" and expr.args[1].lo >= 0:
            return scalar.maximum(self._ceiling(expr.args[0]), 0) // scalar.maximum(self._floor(expr.args[1]), 1)
        if expr.op == "mod" and expr.args[1].lo >= 0:
            return self._ceiling(expr.args[1])
        if expr.op in ("poly", "mul"):
            terms = polynomial.terms(expr) if expr.op == "poly" else {expr.args: 1}
            return sum((self._term(factors, scale) for factors, scale in terms.items()), ZERO)
        return const(expr.hi)

    def _term(self, factors: Shape, scale: int) -> Expr:
        if all(map(self._knows, factors)):
            return scalar.product(factors) * scale
        if scale > 0 and (len(factors) == 1 or all(factor.lo >= 0 for factor in factors)):
            return functools.reduce(_capped_product, map(self._ceiling, factors), const(scale))
        return const(min(max(polynomial.bounds({factors: scale})[1], -_CAP), _CAP))


def _capped_product(a: Expr, b: Expr) -> Expr:
    return scalar.minimum(scalar.clamp(a, 0, _CAP) * scalar.clamp(b, 0, _CAP), _CAP)
