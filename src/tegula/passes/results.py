"""Computes a result where it is returned, if the program only reshapes or renames it at the end.

t = f(x); return reshape(t)    becomes    r = unwritten; reshape(r) = f(x); return r
"""

from __future__ import annotations

import dataclasses

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import AXES, ZERO, Buffer, Expr, Var
from tegula.ir.prune import prune
from tegula.ir.stmt import Function, Let, Region, Stmt, Store, written


def place_results(function: Function) -> Function:
    old, yields = function.body.body, list(function.body.yields)
    refs, body = written(old), list[Stmt]()
    made = {stmt.var: stmt.value for stmt in old if isinstance(stmt, Let)}
    for number, stmt in enumerate(old):
        body.append(stmt)
        if not (isinstance(stmt, Let) and isinstance(stmt.var, Buffer) and stmt.value):
            continue
        if stmt.var not in yields or stmt.var in refs:
            continue
        value = _through_views(stmt.value, made, refs)
        source = next(iter(value.buffers), None)
        if not arrays.is_memory(value) or len(value.buffers) != 1 or source not in made or source in yields:
            continue
        if value is source and source not in written(old[number:]):
            yields = [source if result is stmt.var else result for result in yields]
        elif source not in refs and is_reshape(value, source, function.assumptions):
            target = arrays.view(arrays.flat(stmt.var), source.shape, [arrays.linear(AXES, source.shape)])
            body[-1:] = [stmt.replace(value=None, composite=None), Store(target, source, location=stmt.location)]
    if body == old and tuple(yields) == function.body.yields:
        return function
    return prune(dataclasses.replace(function, body=Region(body, tuple(yields))))


def return_in_place(function: Function) -> Function:
    """Returns a tensor that stores have filled, in place of a copy of it under another shape."""
    body, yields, reshaped = function.body.body, list(function.body.yields), dict(function.reshaped)
    refs, made = written(body), {stmt.var: stmt for stmt in body if isinstance(stmt, Let)}
    for position, result in enumerate(yields):
        if not isinstance(result, Buffer) or result in refs or not (stmt := made.get(result)) or not stmt.value:
            continue
        if stmt.value.op not in ("view", "flat") or not arrays.is_memory(stmt.value):
            continue
        source, *others = stmt.value.buffers
        if (
            others
            or source not in refs
            or source not in made
            or source in {*yields, *written(body[body.index(stmt) :])}
        ):
            continue
        if all(map(function.assumptions.knows, result.shape)) and is_reshape(stmt.value, source, function.assumptions):
            yields[position], reshaped[position] = source, result.shape
    changed = dataclasses.replace(function, body=Region(body, tuple(yields)), reshaped=reshaped)
    return function if reshaped == function.reshaped else prune(changed)


def _through_views(x: Expr, made: dict[Var, Expr | None], refs: set[Buffer]) -> Expr:
    """The same value, without the names in between that stand for mere views."""
    source, indices = arrays.unview(x)
    value = made.get(source) if isinstance(source, Buffer) and source not in refs else None
    if value is None or not arrays.is_memory(value) or not refs.isdisjoint(value.free):
        return x
    return _through_views(arrays.view(value, x.shape, indices), made, refs)


def is_reshape(view: Expr, buffer: Buffer, assumptions: Assumptions) -> bool:
    """Whether a view has all the elements of its buffer, in their order."""
    source, indices = arrays.unview(view)
    gap = arrays.linear(indices, source.shape) - arrays.linear(arrays.positions(view.shape), view.shape)
    slopes = [polynomial.coefficient(gap, axis) for axis in AXES[: len(view.shape)]]
    if not buffer.shape or None in slopes or arrays.at([gap], [ZERO] * len(slopes))[0] is not ZERO:
        return False
    differences = [*filter(None, slopes), scalar.product(view.shape) - scalar.product(buffer.shape)]
    return all(assumptions.decide(scalar.eq(difference, 0)) for difference in differences)
