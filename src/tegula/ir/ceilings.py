"""Upper bounds of integers, in terms of what is known at an earlier point."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tegula.ir import polynomial, scalar
from tegula.ir.expr import ZERO, Expr, Shape, Var, const
from tegula.types.dtypes import i64


class Ceilings:
    """`values` gives the scalars that have names."""

    def __init__(self, knows: Callable[[Expr], bool], values: Mapping[Expr, Expr]) -> None:
        self.knows, self._values, self._found = knows, values, dict[Expr, Expr]()

    def of(self, x: Expr) -> Expr:
        if x not in self._found:
            self._found[x] = x if self.knows(x) else scalar.minimum(self.derived(x), x.hi)
        return self._found[x]

    def derived(self, x: Expr) -> Expr:
        if x in self._values:
            return self.of(self._values[x])
        if isinstance(x, Var) and x.below is not None:
            return self.of(x.below)
        if x.op in ("min", "max", "select"):
            return scalar.apply("min" if x.op == "min" else "max", *map(self.of, x.args[-2:]))
        if x.op == "floordiv" and x.args[1].lo > 0:
            return scalar.maximum(self.of(x.args[0]), 0) // x.args[1].lo
        if x.op == "poly" and polynomial.is_exact(x):
            terms = polynomial.terms(x)
            if all(polynomial.bounds({factors: scale})[1] <= i64.high for factors, scale in terms.items()):
                return self.total(terms, scalar.product)
        return const(x.hi)

    def total(self, terms: polynomial.Terms, multiply: Callable[[Shape], Expr]) -> Expr:
        def term(factors: Shape, scale: int) -> Expr:
            if all(map(self.knows, factors)):
                return polynomial.total({factors: scale})
            if scale > 0 and (len(factors) == 1 or all(factor.lo >= 0 for factor in factors)):
                return multiply((const(scale), *map(self.of, factors)))
            return multiply((const(min(polynomial.bounds({factors: scale})[1], i64.high)),))

        return sum((term(*each) for each in terms.items()), ZERO)
