"""Specialisation on demand: a question about the arguments' sizes or strides is answered from the call at hand.

The answer becomes a guard, which every later call must pass to use the same code. What nobody asked stays general.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tegula.ir import scalar
from tegula.ir.arrays import substitute
from tegula.ir.ceilings import Ceilings
from tegula.ir.expr import Expr, Var, const


class Assumptions:
    """The values of the call that is being compiled, and the guards that have been drawn from them."""

    def __init__(self) -> None:
        self._examples: dict[Expr, Expr] = {}
        self._offered: dict[Expr, int] = {}
        self._guards: dict[Expr, None] = {}

    def observe(self, var: Expr, value: int) -> None:
        """Notes what a size or a stride is in this call."""
        self._examples[var] = const(value)

    def offer(self, var: Expr, value: int) -> None:
        """Notes what an integer argument is. Nothing can be asked about it unless it is taken as a size."""
        self._offered[var] = value

    def take_as_sizes(self, sizes: Sequence[Expr]) -> None:
        for var, value in self._offered.items():
            if any(var in size.free for size in sizes):
                self.observe(var, value)

    @property
    def guards(self) -> list[Expr]:
        """Conditions that the code relies on. A guard narrows its variable's bounds, so evaluate it without them."""
        return list(self._guards)

    def knows(self, expr: Expr) -> bool:
        """Whether `expr` depends on the arguments' sizes and strides alone."""
        return self._examples.keys() >= expr.free

    def example(self, expr: Expr) -> Any:
        """The value, in this call, of an expression that it `knows`. This makes no guard."""
        return substitute(expr, self._examples).value

    def decide(self, condition: Expr) -> bool | None:
        """Whether a condition holds, or `None` if only run time can tell."""
        if condition.value is not None:
            return bool(condition.value)
        if not self.knows(condition) or (answer := self.example(condition)) is None:  # not every operation folds
            return None
        holds = bool(answer)
        self._guards[condition if holds else ~condition] = None
        self._narrow(condition, holds)
        return holds

    def fix(self, expr: Expr) -> int | None:
        """The value of an integer, at the price of a compilation for each value; `None` if only run time can tell."""
        if expr.value is not None:
            return int(expr.value)
        if not self.knows(expr):
            return None
        value = int(self.example(expr))
        self.decide(scalar.eq(expr, value))
        return value

    def at_most(self, expr: Expr, limit: int) -> bool:
        """Whether an integer certainly stays within `limit`."""
        if expr.hi <= limit or expr.lo > limit:
            return expr.hi <= limit
        bound = self.ceiling(expr)
        return bool(self.decide(bound <= limit))

    def ceiling(self, expr: Expr) -> Expr:
        """An upper bound of an integer that depends on the arguments' sizes alone."""
        return Ceilings(self.knows, {}).of(expr)

    def _narrow(self, condition: Expr, holds: bool) -> None:
        if condition.op == "eq" and holds:
            var, other = condition.args
            if isinstance(var, Var) and other.value is not None:
                var.lo = var.hi = other.value
