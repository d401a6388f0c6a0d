"""How much scratch memory a call needs, as far as its arguments tell."""

from __future__ import annotations

from collections.abc import Iterable

from tegula.ir import loops, polynomial, scalar
from tegula.ir.arrays import substitute
from tegula.ir.ceilings import Ceilings
from tegula.ir.expr import ZERO, Expr, Shape, const
from tegula.ir.stmt import Function, If, Let, Stmt, walk
from tegula.schedule.layout import TOO_MUCH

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
        self._named: dict[Expr, Expr] = {}
        arguments = set[Expr]().union(*(word.free for word in function.record))
        self._ceilings = _CappedCeilings(lambda x: x.free <= arguments, self._named)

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

    def _need(self, owner: dict[int, Expr], slot: int, size: Expr) -> None:
        most = self._ceilings.of(size)
        most = most if most is size else scalar.select(most <= _LOOSE, most, 0)
        owner[slot] = scalar.maximum(owner.get(slot, ZERO), most)


class _CappedCeilings(Ceilings):
    """Also bounds sizes whose arithmetic could overflow. A bound that passes `_CAP` on the way may be too small."""

    def derived(self, x: Expr) -> Expr:
        if x.op == "select" and self.knows(x.args[0]):
            return scalar.select(x.args[0], *map(self.of, x.args[1:]))
        if x.op == "select" and x.args[2].value == TOO_MUCH:
            return self.of(x.args[1])
        if x.op == "floordiv" and x.args[1].lo >= 0 and self.knows(x.args[1]):
            return scalar.maximum(self.of(x.args[0]), 0) // scalar.maximum(x.args[1], 1)
        if x.op == "mod" and x.args[1].lo >= 0:
            return self.of(x.args[1])
        if x.op in ("poly", "mul"):
            return self.total(polynomial.terms(x) if x.op == "poly" else {x.args: 1}, _capped_product)
        return super().derived(x)


def _capped_product(factors: Shape) -> Expr:
    total = scalar.clamp(factors[0], -_CAP, _CAP)
    for factor in factors[1:]:
        total = scalar.minimum(total * scalar.clamp(factor, 0, _CAP), _CAP)
    return total
