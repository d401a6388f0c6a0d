"""Carries the operations after a reshape out in a shape that splits both the old one and the new, so that they fuse.

    y = reshape(t[N, G, M], [N, C, S]) * w[C]    becomes    y = reshape(t[N, G, C / G, S] * w[G, C / G], [N, C, S])

The reshape that remains is then part of a store, and needs no memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from tegula.ir import arrays, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import AXES, ONE, ZERO, Buffer, Expr, Shape, nodes
from tegula.ir.prune import prune
from tegula.ir.stmt import Function, Let, Region, Stmt, Store, users_of, walk, written
from tegula.passes.fusion import is_plain
from tegula.passes.results import is_reshape
from tegula.types import limits

_SHORTEST_ROW = 16


class _Split(NamedTuple):
    """A shape, and the positions in it of the elements of the old shape and of the new."""

    shape: Shape
    old: Shape
    new: Shape


def postpone_reshapes(function: Function) -> Function:
    values = (stmt.value for stmt in function.body.body if isinstance(stmt, Let) and stmt.value)
    if not any(part.op == "flat" and not arrays.members(part)[0].strides for part in nodes(values)):
        return function
    postponer = _Postponer(function)
    body = Region([new for stmt in function.body.body for new in postponer.statement(stmt)], function.body.yields)
    return prune(dataclasses.replace(function, body=body)) if postponer.split else function


class _Postponer:
    def __init__(self, function: Function) -> None:
        self.assumptions, body = function.assumptions, function.body.body
        self.refs, self.yields = written(body), function.body.yields
        self.computed = {stmt.var for stmt in body if isinstance(stmt, Let) and stmt.value} - self.refs - {*self.yields}
        self.split: dict[Expr, tuple[Expr, _Split]] = {}  # each array that has been computed in a split shape
        self.users = users_of(walk(body))
        self.stored: set[Expr] = set()  # the arrays that lead to nothing but stores and results, element by element
        outermost = set(body)
        for stmt in filter(is_plain, reversed(body)):
            if stmt.uses[0].op != "reduce" and (var := stmt.defines[0]) not in self.refs:
                is_stored = all(user in outermost and self._passes_on(user, var) for user in self.users[var])
                self.stored.update([var] * is_stored)

    def _passes_on(self, user: Stmt, var: Expr) -> bool:
        if isinstance(user, Store):
            return user.value is var
        return isinstance(user, Let) and user.var in self.stored and var in arrays.leaves(user.uses[0])

    def statement(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Store) and stmt.value in self.split:
            held, split = self.split[stmt.value]
            yield Store(arrays.view(stmt.target, split.shape, split.new), held, location=stmt.location)
        elif isinstance(stmt, Let) and stmt.var in self.stored and (found := self._in_split_shape(stmt)):
            value, split = found
            self.split[stmt.var] = (held := Buffer(stmt.var.name, value.dtype, split.shape)), split
            back = arrays.view(arrays.flat(held), stmt.var.shape, [arrays.linear(AXES, stmt.var.shape)])
            yield from (Let(held, value, location=stmt.location), stmt.replace(value=back, composite=None))
        else:
            yield stmt

    def _in_split_shape(self, stmt: Let) -> tuple[Expr, _Split] | None:
        assert stmt.value
        leaves = arrays.leaves(stmt.value)
        sources = {leaf: self.split[leaf] for leaf in leaves if leaf in self.split}
        for leaf in leaves if scalar.is_elementwise(stmt.value) else ():
            if (buffer := self._reshaped(leaf, stmt)) and (split := _split(buffer.shape, leaf.shape, self.assumptions)):
                sources[leaf] = arrays.view(buffer, split.shape, split.old), split
        if not sources:
            return None
        split = next(iter(sources.values()))[1]
        own = {leaf: source for leaf, (source, other) in sources.items() if other.shape == split.shape}
        return arrays.with_leaves(stmt.value, lambda x: own.get(x) or arrays.view(x, split.shape, split.new)), split

    def _reshaped(self, leaf: Expr, user: Stmt) -> Buffer | None:
        """The array that is computed only to be reshaped to this leaf."""
        if leaf.op != "view" or leaf.args[0].op != "flat" or not isinstance(buffer := leaf.args[0].args[0], Buffer):
            return None
        is_private = buffer in self.computed and self.users[buffer] == [user]
        return buffer if is_private and is_reshape(leaf, buffer, self.assumptions) else None


def _split(old: Shape, new: Shape, assumptions: Assumptions) -> _Split | None:
    """For two shapes of the same size."""
    rests, positions = [list(old), list(new)], [[ZERO] * len(old), [ZERO] * len(new)]
    shape: list[Expr] = []
    while all(rests := [rest[next((k for k, n in enumerate(rest) if n.value != 1), len(rest)) :] for rest in rests]):
        a, b = (rest[0] for rest in rests)
        if assumptions.decide(scalar.eq(a, b)):
            size, left = b, [ONE, ONE]
        elif assumptions.decide((b > 0) & scalar.eq(a % scalar.maximum(b, 1), 0)):
            size, left = b, [a // scalar.maximum(b, 1), ONE]
        elif assumptions.decide((a > 0) & scalar.eq(b % scalar.maximum(a, 1), 0)):
            size, left = a, [ONE, b // scalar.maximum(a, 1)]
        else:
            return None
        if len(shape) == limits.RANK:
            return None
        for rest, position, remaining in zip(rests, positions, left):
            position[-len(rest)], rest[0] = position[-len(rest)] * size + AXES[len(shape)], remaining
        shape.append(size)
    if not shape or (shape[-1] is not new[-1] and assumptions.at_most(shape[-1], _SHORTEST_ROW - 1)):
        return None
    return _Split(tuple(shape), tuple(positions[0]), tuple(positions[1]))
