"""The IR as text. Equal programs print alike in every process, so the text also serves as a key."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

from tegula.ir.expr import AXES, Buffer, Expr, Var
from tegula.ir.origins import mark
from tegula.ir.stmt import Function, Let, Region, Stmt

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "and": "&", "or": "|"}
_INFIX |= {"xor": "^", "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LONG = 60  # an expression of more characters gets a line and a name of its own


def sum_of_products(poly: Expr, factors: list[str]) -> str:
    terms = [[str(scale)] * (scale != 1 or not at) + [factors[k] for k in at] for at, scale in poly.attr]
    return "(" + " + ".join("*".join(term) for term in reversed(terms)) + ")"


class Printer:
    """Names variables in the order in which they appear."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Expr, str] = {axis: axis.name for axis in AXES}
        self._counts: collections.Counter[str] = collections.Counter()
        self._indent = ""

    def _fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return stem if self._counts[stem] == 1 else f"{stem}'{self._counts[stem] - 1}"

    def expr(self, expr: Expr | None) -> str:
        if expr is None:
            return "_"
        if expr not in self._names:
            text = self._fresh(expr.name) if isinstance(expr, Var) else self._operation(expr)
            if len(text) > _LONG:
                self.lines.append(f"{self._indent}where {(name := self._fresh('e'))} = {text}")
                text = name
            self._names[expr] = text
        return self._names[expr]

    def _list(self, exprs: Iterable[Expr | None]) -> str:
        return ", ".join(map(self.expr, exprs))

    def _operation(self, expr: Expr) -> str:
        if expr.op == "const":
            return f"{expr.value}" + ("" if expr.dtype.name in ("i64", "bool") else f":{expr.dtype}")
        args = [self.expr(arg) for arg in expr.args]
        if expr.op == "poly":
            return sum_of_products(expr, args)
        if expr.op in _INFIX:
            return f"({args[0]} {_INFIX[expr.op]} {args[1]})"
        if expr.op == "view":
            return f"{args[0]}[{', '.join(args[1:])} | {self._list(expr.shape)}]"
        if expr.op in ("cast", "bitcast"):
            args.append(expr.dtype.name)
        elif expr.op == "fill":
            args.append(f"[{self._list(expr.shape)}]")
        elif expr.attr is not None:
            args.append(repr(expr.attr))
        return f"{expr.op}({', '.join(args)})"

    def declaration(self, var: Var) -> str:
        shape = self._list(var.shape)
        suffix = f"[{shape}]" if isinstance(var, Buffer) else f"<{shape}>" if shape else ""
        return f"{self.expr(var)}: {var.dtype}{suffix}"

    def _field(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(self._field, value))})"
        if value is None or isinstance(value, Expr):
            return self.expr(value)
        return value.__name__ if isinstance(value, type) else repr(value)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let):
            text = "unwritten" if stmt.value is None else self.expr(stmt.value)
            text += f"  # {stmt.composite[0]}" if stmt.composite else ""
        else:
            hidden = {"location", *stmt.BINDS, *stmt.REGIONS, *stmt.DEFINES}
            fields = [field for field in dataclasses.fields(stmt) if field.name not in hidden]
            shown = [(field.name, value) for field in fields if (value := getattr(stmt, field.name)) != field.default]
            text = " ".join([type(stmt).__name__.lower(), *(f"{name}={self._field(value)}" for name, value in shown)])
            text += f" with {', '.join(map(self.declaration, stmt.binds))}" if stmt.binds else ""
        if stmt.defines:
            text = f"{', '.join(map(self.declaration, stmt.defines))} = {text}"
        self.lines.append(self._indent + text + mark(stmt.location))
        for position, region in enumerate(stmt.regions):
            if position and (region.body or region.yields):
                self.lines.append(f"{self._indent}{stmt.REGIONS[position]}")
            self.region(region)

    def region(self, region: Region) -> None:
        self._indent += "  "
        for stmt in region.body:
            self.statement(stmt)
        if region.yields:
            text = self._list(region.yields)
            self.lines.append(f"{self._indent}yield {text}")
        self._indent = self._indent[:-2]


def show(function: Function) -> str:
    """The text of a function, at any stage."""
    printer = Printer()
    printer.lines.append(f"function {function.name}")
    for param in function.params:
        strides = ", ".join(map(printer.expr, param.strides or ()))
        printer.lines.append(f"  param {printer.declaration(param)} at {printer.expr(param.address)} by ({strides})")
    words = [printer.declaration(word) if isinstance(word, Var) else printer.expr(word) for word in function.record]
    printer.lines.append(f"  record {', '.join(words)}")
    for guard in function.assumptions.guards:
        text = printer.expr(guard)
        printer.lines.append(f"  assume {text}")
    printer.region(function.body)
    return "\n".join(printer.lines) + "\n"
