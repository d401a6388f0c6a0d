"""Takes sizes with different names to differ, whatever numbers stand in for them."""

from __future__ import annotations

from tegula.frontend.symbols import Symbols
from tegula.ir import arrays
from tegula.ir.assumptions import Assumptions
from tegula.ir.builder import Builder
from tegula.ir.expr import FALSE, Expr, Var, const, nodes
from tegula.types.errors import AssertError, CompileError, DomainError, Error, ShapeError

_RAGGED = 1_000_003  # a size that no tile divides
_GAP = 10_007


class NamedSizes(Symbols):
    """Shows sizes by name, and draws no conclusion from the numbers that stand in for them."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._compared: set[Var] = set()

    def tested(self, condition: Expr) -> None:
        """Makes the numbers such that the program's own equations hold."""
        super().tested(condition)
        self._compared |= condition.free
        assumptions = self.builder.assumptions
        for part in nodes([condition]):
            for size, other in (part.args, part.args[::-1]) if part.op in ("eq", "ne") else ():
                if size in self.named and size.value is None and assumptions.knows(other):
                    assumptions.observe(size, assumptions.example(other))
                    break

    def differ_at_the_edge(self, condition: Expr) -> list[str]:
        """The names of the sizes that must be equal for a condition to hold on the last tile of a loop, if any."""
        indices = [var for var in condition.free if var.below is not None and var.below.free <= self.named]
        lasts: dict[Expr, Expr] = {var: var.below - 1 for var in indices if var.below is not None}
        at_edge = arrays.substitute(condition, lasts)
        sizes = sorted((var for var in at_edge.free if var.value is None), key=lambda var: var.name)
        if not indices or not at_edge.free <= self.named or (condition.free | at_edge.free) & self._compared:
            return []

        def holds(gap: int) -> bool:
            values: dict[Expr, Expr] = {var: const(_RAGGED + gap * at) for at, var in enumerate(sizes)}
            return bool(arrays.substitute(at_edge, values).value != 0)

        differ = holds(0) and not holds(_GAP) and not holds(-_GAP)
        return [var.name for var in sizes if var in condition.free] if differ else []

    def require(self, condition: Expr, message: str, *values: Expr, hint: str | None = None) -> None:
        self.builder.check(condition, ShapeError, message, *values, hint=hint)

    def shown(self, value: Expr) -> object:
        if isinstance(value, Var) and value in self.named:
            return value.name
        return value.value if value.value is not None else repr(value) if value.free <= self.named else "?"


class _Assumptions(Assumptions):
    symbols: Symbols

    def decide(self, condition: Expr) -> bool | None:
        return False if self.knows(condition) and self.symbols.refutes(condition) else super().decide(condition)

    def offer(self, var: Expr, value: int) -> None:
        """The value is a guess."""

    def fix(self, expr: Expr) -> int | None:
        if isinstance(expr, Var) and self.knows(expr):
            expr.lo = expr.hi = self.example(expr)
        return super().fix(expr)


class StrictBuilder(Builder):
    def __init__(self, at_once: bool) -> None:
        super().__init__(assumptions := _Assumptions())
        self.symbols = assumptions.symbols = NamedSizes(self)
        self._at_once = at_once
        self.is_plausible = True  # until an assert or a raise shows that no real call is like this one

    def check(self, condition: Expr, error: type[Error], message: str, *values: Expr, hint: str | None = None) -> None:
        if error is ShapeError and not arrays.is_array(condition):
            if self.symbols.refutes(condition):
                condition = FALSE
            elif len(names := self.symbols.differ_at_the_edge(condition)) > 1:
                message = f"the valid shapes of the last tiles agree only if some of {', '.join(names)} are equal"
                condition, values, hint = FALSE, (), "check the order of the axes, or slice the longer tensor first"
        before = len(self.doomed)
        super().check(condition, error, message, *values, hint=hint)
        if len(self.doomed) > before:
            self.is_plausible &= error not in (AssertError, DomainError)
            if self._at_once and not issubclass(error, CompileError) and "{:" not in message:
                raise self.symbols.failure(self.doomed.pop())
