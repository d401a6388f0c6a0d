"""What is known about integers: how large a size can be, and what divides an address. Asking may add guards."""

from __future__ import annotations

import functools
import math
from collections.abc import Set

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.ceilings import Ceilings
from tegula.ir.expr import ZERO, Expr, Shape, Var
from tegula.ir.repeats import separated
from tegula.types.dtypes import i64

UNBOUNDED = 1 << 40
"""The capacity of an axis that has to be walked by a loop."""

_CLASSES = (4, 8, 32, 128, 256, *(size << power for power in range(10) for size in (512, 768)))  # each is a variant


class Facts:
    def __init__(self, assumptions: Assumptions, largest: int = 1 << 15) -> None:
        self.assumptions, self._classes = assumptions, [size for size in _CLASSES if size <= largest]
        self.values: dict[Expr, Expr] = {}  # of named scalars
        self.aligned: set[Expr] = set()  # addresses of memory that the compiler has allocated
        self._capacities: dict[Expr, int] = {}
        self._multiples: dict[tuple[int, Expr], bool] = {}

    def name(self, var: Var, value: Expr) -> None:
        if var.dtype is i64 and not value.buffers:
            self.values[var] = arrays.substitute(value, self.values)

    def capacity(self, size: Expr) -> int:
        """A constant that `size` never passes: its own bound, or else the class of what it is in this call."""
        if size.hi <= self._classes[-1]:
            return max(size.hi, 1)
        if size not in self._capacities:
            bound = self.assumptions.ceiling(arrays.substitute(size, self.values))
            self._capacities[size] = max(bound.hi, 1) if bound.hi <= self._classes[-1] else self._class_of(bound)
        return self._capacities[size]

    def capacities(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.capacity, shape))

    def _class_of(self, bound: Expr) -> int:
        now = self.assumptions.example(bound)
        fitting = next((size for size in self._classes if now <= size), UNBOUNDED)
        for edge in [size for size in self._classes if size < fitting][-1:] + [fitting] * (fitting != UNBOUNDED):
            self.assumptions.decide(bound <= edge)
        return fitting

    def divides(self, divisor: int, x: Expr, ask: bool = True) -> bool:
        """Whether `x` is surely a multiple of a power of two. Unless it may `ask`, it uses only earlier answers."""
        if (divisor, x) in self._multiples:
            return self._multiples[divisor, x]
        terms = polynomial.terms(x).items()
        holds = all(
            self._divides_product(divisor // math.gcd(divisor, scale), factors, ask) for factors, scale in terms
        )
        if ask:
            self._multiples[divisor, x] = holds
        return holds

    def _divides_product(self, divisor: int, factors: Shape, ask: bool) -> bool:
        if divisor == 1:
            return True
        known = [factor for factor in factors if self.assumptions.knows(factor) and factor.op != "choose"]
        if any(self._divides_factor(divisor, factor, ask) for factor in factors if factor not in known):
            return True
        key = divisor, (product := scalar.product(known))
        if known and ask and key not in self._multiples:
            self._multiples[key] = bool(self.assumptions.decide(scalar.eq(product % divisor, 0)))
        return self._multiples.get(key, False)

    def _divides_factor(self, divisor: int, x: Expr, ask: bool) -> bool:
        if x.op in ("min", "max", "select", "choose"):
            options = x.args if x.op in ("min", "max") else x.args[1:]
            return all(self.divides(divisor, option, ask) for option in options)
        return x in self.aligned or (x in self.values and self.divides(divisor, self.values[x], ask))

    def bound(self, x: Expr, unknown: Set[Expr]) -> Expr:
        """An upper bound of an integer, in which none of the `unknown` variables appears."""
        return Ceilings(lambda part: unknown.isdisjoint(part.free), self.values).of(x)

    def is_unbounded(self, shape: Shape, unknown: Set[Expr]) -> bool:
        """Whether nothing that the host knows keeps an array of this shape within reason."""
        bounds = [self.bound(size, unknown) for size in shape if not unknown.isdisjoint(size.free)]
        return math.prod(max(size.lo, 1) for size in bounds) >= 1 << 26


def split(x: Expr) -> tuple[Expr, int]:
    """An integer as the sum of what varies and a constant."""
    if x.op != "poly":
        return (x, 0) if x.value is None else (ZERO, x.value)
    constant = next((scale for factors, scale in x.attr if not factors), 0)
    return x - constant if constant else x, constant


@functools.lru_cache(maxsize=1024)
def divided(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """The quotient and the remainder, in a form in which neighbouring positions share as much as they can."""
    if not polynomial.is_exact(x):
        return x // divisor, x % divisor
    whole, rest = separated(x, divisor)
    varying, constant = split(rest)
    unit = math.gcd(divisor, *polynomial.terms(varying).values())
    units, per_divisor = varying // unit + constant // unit, divisor // unit
    return whole + units // per_divisor, units % per_divisor * unit + constant % unit


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
