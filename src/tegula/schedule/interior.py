"""What is true of every block away from a grid's edges: there, tiles are whole and checks pass."""

from __future__ import annotations

from collections.abc import Mapping

from tegula.ir import arrays, polynomial
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import FALSE, TRUE, Expr, Var
from tegula.types.dtypes import i64


class Interior:
    """The blocks from `firsts` up to `counts`. What `settled` gives is right for them if `condition` holds."""

    def __init__(self, firsts: Mapping[Var, Expr], counts: Mapping[Var, Expr], assumptions: Assumptions) -> None:
        self.firsts, self.counts, self.assumptions, self.condition = firsts, counts, assumptions, TRUE
        self._done: dict[Expr, Expr] = {}

    def settled(self, x: Expr) -> Expr:
        """Without the comparisons of indices that have one outcome for all these blocks, in the call at hand."""
        if not x.args:
            return x
        if x not in self._done:
            made = arrays.rebuild(x, tuple(map(self.settled, x.args)), tuple(map(self.settled, x.shape)))
            is_comparison = made.op in ("min", "max", "le", "lt") and made.args[0].dtype is i64 and not made.shape
            self._done[x] = self._decided(made) if is_comparison else made
        return self._done[x]

    def is_empty(self, x: Expr) -> bool:
        """Whether an array has no elements in any of these blocks, in the call at hand."""
        return any(self._is_at_least(-self.settled(size), 0) for size in x.shape)

    def _decided(self, x: Expr) -> Expr:
        a, b = x.args[::-1] if x.op == "min" and x.args[1].value is not None else x.args  # a tie gives the constant
        if self.counts.keys().isdisjoint(x.free) or not (polynomial.is_exact(a) and polynomial.is_exact(b)):
            return x
        if self._is_at_least(b - a, int(x.op == "lt")):
            return {"min": a, "max": b}.get(x.op, TRUE)
        if self._is_at_least(a - b, int(x.op == "le")):
            return {"min": b, "max": a}.get(x.op, FALSE)
        return x

    def _is_at_least(self, x: Expr, bound: int) -> bool:
        slopes = {index: (polynomial.coefficient(x, index) or index).value for index in self.counts}
        if None in slopes.values() or not polynomial.is_exact(x):
            return False
        corner: dict[Expr, Expr] = {i: self.counts[i] - 1 if n < 0 else self.firsts[i] for i, n in slopes.items()}
        holds = arrays.substitute(x, corner) >= bound
        if not (self.assumptions.knows(holds) and self.assumptions.example(holds)):
            return False
        self.condition &= holds
        return True
