"""Asks the questions about the arguments that make sizes simpler, so that equal ones are seen to be equal."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import TRUE, ZERO, Expr, Var, const, nodes
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Check, Function, Loop, Stmt, Store, Task, walk
from tegula.schedule.layout import FEW
from tegula.types.dtypes import i64

_SMALL = 256  # elements of a row whose loops cost as much as its work
_MANY = 1 << 14  # records


def settle_sizes(function: Function) -> Function:
    _fix_records(function)
    for task in (stmt for stmt in walk(function.body.body) if isinstance(stmt, Task)):
        _equate(function, task)
    settler = _Settler(function)
    return settler.run() if settler.ends or settler.full else function


def _fix_records(function: Function) -> None:
    """Among very many records such as points or pixels, the few fields of each are worth constant sizes."""
    assumptions, shapes = function.assumptions, [param.shape for param in function.params if param.shape[1:]]
    shapes = [shape for shape in shapes if all(map(assumptions.knows, shape))]
    if not any(shape[-1].value is None for shape in shapes):
        return
    if assumptions.decide(scalar.some((x[-1] <= FEW) & (scalar.product(x[:-1]) >= _MANY) for x in shapes)):
        for shape in shapes:
            for size in itertools.takewhile(lambda size: assumptions.at_most(size, FEW), shape[:0:-1]):
                assumptions.fix(size)


def _equate(function: Function, task: Task) -> None:
    """Tiles that meet must agree, and they do for certain if the tensors that they are cut from are equally long."""
    exprs = [stmt.condition for stmt in walk([task]) if isinstance(stmt, Check)]
    exprs += [size for stmt in walk([task]) if isinstance(stmt, Store) for size in stmt.target.shape]
    for part in (part for part in nodes(exprs) if part.op in ("eq", "min")):
        is_settled_by_sizes(function, part)


def is_settled_by_sizes(function: Function, x: Expr) -> bool:
    """Whether a comparison holds, or a minimum is between equals, since two sizes of the arguments are equal."""
    (a, b), sizes = (arg.free for arg in x.args), {size for param in function.params for size in param.shape}
    if not (len(a - b) == len(b - a) == 1 and a ^ b <= sizes):
        return False
    (old,), (new,) = a - b, b - a
    is_simpler = arrays.substitute(x, {old: new}) in (TRUE, arrays.substitute(x.args[0], {old: new}), x.args[1])
    return is_simpler and bool(function.assumptions.decide(scalar.eq(old, new)))


def _full_sizes(function: Function) -> Iterator[tuple[Expr, Expr]]:
    """Each size of a small tile or a narrow slice that no edge cuts short, with its constant value."""
    stmts = list(walk(function.body.body))
    tiled = walk(stmt for stmt in stmts if isinstance(stmt, Task))
    sizes = [size for stmt in tiled for var in stmt.defines for size in var.shape if size.hi <= _SMALL]
    sizes += [size for x in nodes(use for stmt in stmts for use in stmt.uses) for size in x.shape if size.hi <= FEW]
    for size in dict.fromkeys(sizes):
        if size.op == "min" and function.assumptions.decide(scalar.eq(size, size.hi)):
            yield size, const(size.hi)


class _Settler(Rewriter):
    """In a loop over tensors, a slice such as `x[k : k + n]` has the size n if it fits at both ends of the loop."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.ends: dict[Var, Expr] = {}  # the last value of each loop's index
        self._settled: dict[Expr, Expr] = {}
        self._find(function.body.body)
        self.full = dict(_full_sizes(function))
        self._open = set(self.ends).union(*(size.free for size in self.full))

    def _find(self, body: list[Stmt]) -> None:
        for stmt in body:
            if isinstance(stmt, Loop) and self.assumptions.knows(stmt.count):
                inner = (size for each in walk(stmt.body.body) for var in each.defines for size in var.shape)
                if any(stmt.index in size.free for size in inner):
                    self.ends[stmt.index] = stmt.count - 1
            for region in () if isinstance(stmt, Task) else stmt.regions:
                self._find(region.body)

    def expr(self, expr: Expr) -> Expr:
        return self._settle(super().expr(expr))

    def _settle(self, x: Expr) -> Expr:
        if x in self.full:
            return self.full[x]
        if not x.args or self._open.isdisjoint(x.free):
            return x
        if x not in self._settled:
            made = arrays.rebuild(x, tuple(map(self._settle, x.args)), tuple(map(self._settle, x.shape)))
            self._settled[x] = made if self.ends.keys().isdisjoint(x.free) else self._in_every_step(made)
        return self._settled[x]

    def _in_every_step(self, x: Expr) -> Expr:
        if x.op == "min" and x.dtype is i64 and not x.shape:
            return next((a for a, b in (x.args, x.args[::-1]) if _never_exceeds(a, b, self.ends, self.assumptions)), x)
        if x.op in ("eq", "ne") and (holds := self.assumptions.decide(x)) is not None:
            return const(holds, x.dtype)
        return x


def _never_exceeds(a: Expr, b: Expr, ends: dict[Var, Expr], assumptions: Assumptions) -> bool:
    if not assumptions.knows(a):
        return False
    if b.op in ("min", "max"):
        return (all if b.op == "min" else any)(_never_exceeds(a, arg, ends, assumptions) for arg in b.args)
    slopes = {index: (polynomial.coefficient(b, index) or index).value for index in ends if index in b.free}
    if None in slopes.values() or not polynomial.is_exact(b):
        return False
    least = arrays.substitute(b, {index: ends[index] if slope < 0 else ZERO for index, slope in slopes.items()})
    return bool(assumptions.decide(a <= least))
