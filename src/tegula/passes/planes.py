"""Takes a tensor of a few planes apart, so that what works on its planes has one shape, and can share a task.

amax(x[3, H, W], 0)           becomes    max(max(x[0], x[1]), x[2])
concat([a[None], b[None]])    becomes    t[0] = a; t[1] = b
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from tegula.ir import arrays, scalar
from tegula.ir.expr import AXES, Buffer, Expr, const
from tegula.ir.stmt import Function, Let, Region, Stmt, Store
from tegula.schedule.layout import FEW


def split_planes(function: Function) -> Function:
    body = [new for stmt in function.body.body for new in _statement(stmt, function)]
    return dataclasses.replace(function, body=Region(body, function.body.yields))


def _plane(x: Expr, number: int) -> Expr:
    return arrays.section(x, 0, const(number))


def _statement(stmt: Stmt, function: Function) -> Iterator[Stmt]:
    if not (isinstance(stmt, Let) and stmt.value and len(stmt.value.shape) > 2):
        yield stmt
    elif stmt.value.op == "reduce" and (count := _reduced_planes(stmt.value, function)):
        planes = [_plane(stmt.value.args[0], number) for number in range(count)]
        total = functools.reduce(functools.partial(scalar.apply, stmt.value.attr[0]), planes)
        yield Let(held := Buffer(stmt.var.name, total.dtype, total.shape), total, location=stmt.location)
        yield stmt.replace(value=arrays.view(held, stmt.var.shape, AXES[1 : len(stmt.var.shape)]), composite=None)
    elif stmt.var in function.body.yields and _stacks_planes(stmt.value):
        yield stmt.replace(value=None, composite=None)
        for number, part in enumerate(stmt.value.args):
            yield Store(_plane(stmt.var, number), _plane(part, 0), location=stmt.location)
    else:
        yield stmt


def _reduced_planes(total: Expr, function: Function) -> int | None:
    """How many planes of an argument a reduction combines, if they are few."""
    (x,), assumptions = total.args, function.assumptions
    if total.attr[1] != (0,) or arrays.unview(x)[0] not in function.params or not assumptions.at_most(x.shape[0], FEW):
        return None
    return assumptions.fix(x.shape[0])


def _stacks_planes(x: Expr) -> bool:
    return x.op == "concat" and x.attr == 0 and all(part.shape[0].value == 1 for part in x.args)
