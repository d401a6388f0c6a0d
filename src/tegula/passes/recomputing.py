"""Computes a cheap array again for each use, where it would otherwise pass through memory.

That is so if a total over all of it comes between two uses, or if stencils for several results read it:

    d = x - mean; v = sum(d * d); y = d / v    becomes    v = sum((x - mean) * (x - mean)); y = (x - mean) / v
    f = p * q; y = f[2:] - f[:-2]              becomes    y = p[2:] * q[2:] - p[:-2] * q[:-2]
"""

from __future__ import annotations

import collections
import dataclasses

from tegula.ir import arrays, pointwise, scalar, semantics
from tegula.ir.accesses import varies
from tegula.ir.expr import ZERO, Buffer, Expr, nodes
from tegula.ir.prune import prune
from tegula.ir.stmt import Function, Let, Region, Stmt, Store, Task, mentioned, walk, written
from tegula.passes.fusion import is_elementwise
from tegula.passes.stencils import boxes_of, cross_rows
from tegula.schedule.layout import long_axes

_MOST_OPERATIONS = 8
_MOST_STREAMS = 2  # arrays of the full size that the operand of a total may read
_MOST_REPEATED = 16  # operations that a stencil may add for each element


def recompute(function: Function) -> Function:
    stmts = list(walk(function.body.body))
    repeats = _repeats(stmts, function)
    if not repeats and not any(map(_is_total, stmts)):
        return function
    recomputer = _Recomputer(written(stmts), repeats)
    body = recomputer.region(function.body)
    return prune(dataclasses.replace(function, body=body)) if recomputer.has_changed else function


def _repeats(stmts: list[Stmt], function: Function) -> dict[Expr, int]:
    """How often each element is read, for the arrays whose boxes are best computed one by one."""
    made = {stmt.defines[0] for stmt in stmts if _is_elementwise(stmt)}
    found = {x: boxes for x, boxes in boxes_of([use for stmt in stmts for use in stmt.uses]).items() if x in made}
    if not found:
        return {}
    ends = _ends(stmts, function)
    is_stored = any(cross_rows(found[x]) and not _is_one_sweep(ends[x]) for x in found)  # else blocks keep margins
    repeats: dict[Expr, int] = {}
    for x, boxes in found.items():
        sizes = {box.args[1:]: scalar.product(box.shape) for box in boxes}
        if function.assumptions.decide(sum(sizes.values(), ZERO) <= scalar.product(x.shape)):
            repeats[x] = 1
        elif is_stored:
            repeats[x] = len(sizes)
    return repeats


def _is_elementwise(stmt: Stmt) -> bool:
    return isinstance(stmt, Let) and isinstance(stmt.var, Buffer) and bool(stmt.value and is_elementwise(stmt.value))


def _ends(stmts: list[Stmt], function: Function) -> dict[Expr, set[Stmt]]:
    """The statements in which each array's chains of elementwise operations end."""
    ends: dict[Expr, set[Stmt]] = collections.defaultdict(set)
    for stmt in reversed(stmts):
        goes_on = _is_elementwise(stmt) and stmt.defines[0] not in function.body.yields
        for var in mentioned(stmt):
            ends[var] |= ends[stmt.defines[0]] if goes_on else {stmt}
    return ends


def _is_one_sweep(ends: set[Stmt]) -> bool:
    return len(ends) == 1 and all(isinstance(stmt, Store) or _is_elementwise(stmt) for stmt in ends)


def _is_total(stmt: Stmt) -> bool:
    """Whether a statement reduces along its first long axis."""
    if not isinstance(stmt, Let) or not stmt.value or stmt.value.op != "reduce":
        return False
    return next((k for k, size in enumerate(stmt.value.args[0].shape) if size.hi > 1), None) in stmt.value.attr[1]


def _operations(x: Expr) -> list[str]:
    return [part.op for part in nodes([x]) if part.shape and scalar.is_elementwise(part)]


def _is_cheap(x: Expr) -> bool:
    work = _operations(x)
    if len(work) > _MOST_OPERATIONS or any(op in (*semantics.MATH, "sqrt", "floordiv", "mod") for op in work):
        return False
    return all(arrays.is_memory(leaf) or leaf.op == "fill" for leaf in arrays.leaves(x))


def _streams(x: Expr) -> int:
    long = long_axes(x.shape)
    return sum(all(varies(leaf, axis) for axis in long) for leaf in arrays.leaves(x))


def _written_out(x: Expr, cheap: dict[Expr, Expr]) -> Expr:
    return arrays.with_leaves(x, lambda leaf: cheap.get(leaf, leaf))


class _Recomputer:
    def __init__(self, refs: set[Buffer], repeats: dict[Expr, int]) -> None:
        self.refs, self.repeats, self.has_changed = refs, repeats, False

    def region(self, region: Region) -> Region:
        cheap: dict[Expr, Expr] = {}  # each array, in terms of memory that has not changed since
        body: list[Stmt] = []
        for stmt in region.body:
            if isinstance(stmt, Let) and isinstance(stmt.var, Buffer) and stmt.value:
                if (value := self._recomputed(stmt.value, _is_total(stmt), cheap)) is not stmt.value:
                    stmt, self.has_changed = stmt.replace(value=value, composite=None), True
                if scalar.is_elementwise(value) and stmt.var not in self.refs:
                    value = _written_out(value, cheap)
                    cheap.update({stmt.var: value} if _is_cheap(value) else {})
            elif not isinstance(stmt, Task):
                stmt = stmt.with_regions(self.region)
            if changed := written([stmt]):
                cheap = {var: value for var, value in cheap.items() if changed.isdisjoint(value.free)}
            body.append(stmt)
        return Region(body, region.yields)

    def _recomputed(self, value: Expr, is_total: bool, cheap: dict[Expr, Expr]) -> Expr:
        def operand(leaf: Expr) -> Expr:
            source, indices = arrays.unview(leaf)
            if source not in cheap:
                return leaf
            if (
                source in self.repeats
                and (self.repeats[source] - 1) * len(_operations(cheap[source])) <= _MOST_REPEATED
            ):
                return arrays.viewed_at_leaves(arrays.view(cheap[source], leaf.shape, indices))
            return cheap[source] if is_total and leaf is source and _streams(cheap[source]) <= _MOST_STREAMS else leaf

        x = arrays.with_leaves(pointwise.swept(value), operand)
        return arrays.reduce(value.attr[0], x, value.attr[1]) if value.op == "reduce" else x
