"""Turns a loop of independent steps on single elements into stores of arrays. So too a grid of such steps.

    for k in range(n): out[a + k] = f(x[b + k])    becomes    out[a : a + n] = f(x[b : b + n])

The loop remains for when one of its checks would fail.
"""

from __future__ import annotations

import dataclasses
import functools

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.expr import AXES, FALSE, ZERO, Buffer, Expr, index_var, nodes
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Check, Function, If, Let, Loop, Region, Stmt, Store, Task, defined, walk, written
from tegula.types import limits
from tegula.types.dtypes import i64

_FEWEST = 8  # steps
_STRETCH = 4096  # blocks of a grid that become one


class _DependentError(Exception):
    """The steps cannot be taken all at once."""


def widen_scalar_loops(function: Function) -> Function:
    return _Widener(function).run() if any(map(_steps_by_element, walk(function.body.body))) else function


def _steps_by_element(stmt: Stmt) -> bool:
    if isinstance(stmt, Loop):
        repeats = not stmt.params and stmt.stop is FALSE and stmt.count.hi >= _FEWEST
    else:
        repeats = isinstance(stmt, Task) and bool(stmt.counts) and stmt.counts[-1].hi >= _FEWEST
    body = stmt.regions[0].body if repeats else []
    if not all(isinstance(step, Let | Store | Check) and step.uses for step in body):
        return False
    outputs = written(body)
    return bool(outputs) and outputs.isdisjoint(defined(body)) and not any(x.shape for step in body for x in step.uses)


class _Widener(Rewriter):
    in_block = False

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Task):
            self.in_block = True
            super().statement(_in_stretches(stmt) if _steps_by_element(stmt) else stmt)
            self.in_block = False
        elif isinstance(stmt, Loop) and self.in_block and _steps_by_element(stmt):
            self.regions[-1].body += _widened(stmt) or [stmt]
        else:
            super().statement(stmt)


def _in_stretches(task: Task) -> Stmt:
    index, total = task.indices[-1], task.counts[-1]
    stretch = index_var("block", count := scalar.cdiv(total, _STRETCH))
    step = index_var("i", steps := scalar.clamp(total - stretch * _STRETCH, 0, _STRETCH))
    body = Region([Let(index, stretch * _STRETCH + step), *task.body.body], (FALSE,))
    if not _widened(loop := Loop(step, steps, body, location=task.location)):
        return task
    indices, counts = (*task.indices[:-1], stretch), (*task.counts[:-1], count)
    return dataclasses.replace(task, indices=indices, counts=counts, body=Region([loop]))


def _widened(loop: Loop) -> list[Stmt]:
    names: dict[Expr, Expr] = {}
    passes, stores = loop.count > 0, list[Store]()
    try:
        for stmt in loop.body.body:
            uses = [arrays.substitute(expr, names) for expr in stmt.uses]
            if isinstance(stmt, Check):
                passes &= _in_every_step(uses[0], loop)
            elif isinstance(stmt, Let):
                names[stmt.var] = uses[0]
            else:
                stores.append(Store(uses[0], uses[1], location=stmt.location))
        _require_independence(stores, loop)
        wide: list[Stmt] = [Store(_lifted(s.target, loop), _lifted(s.value, loop), location=s.location) for s in stores]
    except _DependentError:
        return []
    return [If(passes, Region(wide), location=loop.location), loop.replace(count=scalar.select(passes, 0, loop.count))]


def _in_every_step(condition: Expr, loop: Loop) -> Expr:
    """A comparison of numbers that move steadily holds throughout if it does at both ends."""
    if arrays.is_array(condition):
        raise _DependentError
    if loop.index not in condition.free:
        return condition
    if condition.op == "and":
        return scalar.every([_in_every_step(part, loop) for part in condition.args])
    if condition.op not in ("lt", "le"):
        raise _DependentError

    def ends(x: Expr) -> list[Expr]:
        return [arrays.substitute(x, {loop.index: at}) for at in (ZERO, loop.count - 1)]

    conditions = ends(condition)
    for side in condition.args:
        if (slope := polynomial.coefficient(side, loop.index)) is None:
            raise _DependentError
        if slope is not ZERO and not polynomial.is_exact(side):  # it must not wrap on the way
            if slope.value is None:
                raise _DependentError
            low, high = ends(side)[:: 1 if slope.value > 0 else -1]
            conditions += [low <= high, loop.count <= i64.high // abs(slope.value)]
    return scalar.every(conditions)


def _require_independence(stores: list[Store], loop: Loop) -> None:
    """Each step stores to elements of its own, and a store reads nothing else that any of them writes."""
    outputs, seen = written(stores), set[Buffer]()
    for store in stores:
        slopes = (polynomial.coefficient(formula, loop.index) for formula in arrays.unview(store.target)[1])
        if not any(slope and slope.value for slope in slopes) or not seen.isdisjoint(store.writes):
            raise _DependentError
        reads = (x for x in nodes([store.value]) if x.op == "view" or (isinstance(x, Buffer) and not x.shape))
        if any(x is not store.target and not outputs.isdisjoint(x.free) for x in reads):
            raise _DependentError
        seen |= store.writes


def _lifted(x: Expr, loop: Loop) -> Expr:
    """The array of a scalar's values in all the steps."""
    shape, along = (scalar.clamp(loop.count, 0, limits.EXTENT),), dict[Expr, Expr]({loop.index: AXES[0]})

    @functools.cache
    def lift(part: Expr) -> Expr:
        if part.op == "view" or isinstance(part, Buffer):
            source, formulas = arrays.unview(part)
            choice = source.args[:1] if source.op == "pick" else ()
            is_linear = all(polynomial.coefficient(at, loop.index) for at in formulas)
            if not (is_linear and arrays.is_memory(source)) or loop.index in source.free:
                raise _DependentError
            if any(map(arrays.is_array, [*formulas, *choice])):
                raise _DependentError
            return arrays.view(source, shape, [arrays.substitute(at, along) for at in formulas])
        if loop.index not in part.free and not arrays.is_array(part):
            return part
        if not arrays.is_array(part) and polynomial.coefficient(part, loop.index):
            return arrays.fill(shape, arrays.substitute(part, along))
        if part.op != "poly" and not scalar.is_elementwise(part):
            raise _DependentError
        return arrays.rebuild(part, tuple(map(lift, part.args)), shape)

    return made if (made := lift(x)).shape else arrays.fill(shape, made)
