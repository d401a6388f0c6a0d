"""Computes on transposed tensors in the order in which they lie in memory.

    t = exp(x.T); s = sum(t, 0)    becomes    u = exp(x); s = sum(u, 1).T

The later passes cut blocks and choose lanes from the last axis, so this is what lets them stream such memory. An
elementwise array stays as it was for any statement that cannot turn with it. A store turns its target instead.
A result lies as the arguments do that it was computed from, unless the program has moved their axes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from tegula.ir import arrays, scalar
from tegula.ir.expr import AXES, Buffer, Expr
from tegula.ir.prune import prune
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, Let, Region, Stmt, Store, Task, walk, written
from tegula.schedule.layout import agreed_axis, dense_strides, turned_axis

_CACHED = 1 << 16  # elements of a tensor that can be gathered from in any order
_SPARSE = 16  # elements of a tensor for each that is gathered, past which a copy of it does not pay


def orient(function: Function) -> Function:
    orienter = _Orienter(function)
    body = orienter.region(function.body)
    if not orienter.has_turned:
        return function
    rewriter = Rewriter(dataclasses.replace(function, body=body))
    rewriter.mapping.update(orienter.results)
    return prune(rewriter.run() if orienter.results else rewriter.function)


def _leaves(value: Expr) -> list[Expr]:
    parts = value.args if value.op in ("reduce", "concat") else [value]
    return [leaf for part in parts for leaf in arrays.leaves(part)]


class _Orienter:
    def __init__(self, function: Function) -> None:
        self.function, self.refs, self.has_turned = function, written(function.body.body), False
        self.turned: dict[Expr, Expr] = {}  # each array, as a view of its turned form
        self.repeated: dict[Expr, Expr] = {}  # those that are mere views or fills, and so have no order of their own
        self.unmoved: set[Expr] = set(function.params)  # those that have their axes in the arguments' order
        self.results: dict[Expr, Buffer] = {}  # what takes the place of each one that is laid out as they are

    def region(self, region: Region) -> Region:
        return Region([new for stmt in region.body for new in self._statement(stmt)], region.yields)

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Store) and (order := self._order(stmt.value, stmt.target)):
            target, value = arrays.permute(stmt.target, order), self._permuted(stmt.value, order)
            yield Store(target, value, location=stmt.location)
        elif isinstance(stmt, Let) and isinstance(stmt.var, Buffer) and stmt.value and stmt.var not in self.refs:
            yield from self._let(stmt, stmt.var, stmt.value)
        elif stmt.regions and not isinstance(stmt, Task):
            yield stmt.with_regions(self.region)
        else:
            yield stmt

    def _let(self, stmt: Let, var: Buffer, value: Expr) -> Iterator[Stmt]:
        if all(map(self._is_unmoved, _leaves(value))):
            self.unmoved.add(var)
        if value.op == "gather":
            yield from self._gather(stmt, value)
            return
        if not (order := self._order(value)):
            if value.op == "fill" or arrays.is_memory(value):
                self.repeated[var] = value
            yield stmt
            return
        new = self._permuted(value, order)
        yield stmt.replace(var=(held := Buffer(var.name, var.dtype, new.shape)), value=new, composite=None)
        self.turned[var] = back = arrays.unpermute(held, order)
        if var not in self.function.body.yields:
            yield stmt.replace(value=back, composite=None) if value.op == "reduce" else stmt
            return
        if value.op != "reduce" and self._may_lie_turned(var):
            strides = dense_strides(var.dtype, new.shape)
            self.results[var] = Buffer(
                var.name, var.dtype, var.shape, None, tuple(strides[order.index(k)] for k in sorted(order))
            )
        yield stmt.replace(var=self.results.get(var, var), value=None, composite=None)
        yield Store(arrays.permute(var, order), held, location=stmt.location)

    def _is_unmoved(self, leaf: Expr) -> bool:
        source, indices = arrays.unview(leaf)
        axes = [k for index in indices for k, axis in enumerate(AXES) if axis in index.free]
        return leaf.op == "fill" or (source in self.unmoved and axes == sorted(axes))

    def _may_lie_turned(self, result: Buffer) -> bool:
        exprs = [expr for stmt in walk(self.function.body.body) for expr in stmt.uses]
        is_merged = result in arrays.members_under(exprs, "flat", "pick")
        return result in self.unmoved and not is_merged and all(map(self.function.assumptions.knows, result.shape))

    def _gather(self, stmt: Let, value: Expr) -> Iterator[Stmt]:
        """Where much of a large transposed argument is wanted, it is copied first."""
        source, assumptions = self._seen(value.args[0], self.repeated), self.function.assumptions
        root, indices = arrays.unview(source)
        if root in self.function.params and turned_axis(root, assumptions) is not None:
            size = scalar.product(root.shape)
            if assumptions.decide((size > _CACHED) & (scalar.product(value.shape) >= size // _SPARSE)):
                yield Let(copy := Buffer("t", root.dtype, root.shape), None, location=stmt.location)
                yield Store(copy, root, location=stmt.location)
                value = arrays.gather(arrays.view(copy, source.shape, indices), value.args[1], value.attr)
                stmt, self.has_turned = stmt.replace(value=value, composite=None), True
        yield stmt

    def _seen(self, leaf: Expr, mapping: dict[Expr, Expr]) -> Expr:
        source, indices = arrays.unview(leaf)
        return arrays.view(mapping[source], leaf.shape, indices) if source in mapping else leaf

    def _order(self, value: Expr, target: Expr | None = None) -> list[int] | None:
        """The axes with the contiguous one last, if the operands agree that it is not last already."""
        leaves = _leaves(value)
        if len(value.shape) < 2 or not all(arrays.is_memory(leaf) or leaf.op == "fill" for leaf in leaves):
            return None
        operands = [self._seen(self._seen(leaf, self.repeated), self.turned) for leaf in leaves]
        if (axis := agreed_axis(operands, self.function.assumptions, target)) is None:
            return None
        self.has_turned = True
        return arrays.with_last(axis, len(value.shape))

    def _permuted(self, value: Expr, order: Sequence[int]) -> Expr:
        if value.op == "reduce":
            axes = tuple(sorted(map(order.index, value.attr[1])))
            return arrays.reduce(value.attr[0], self._permuted(value.args[0], order), axes)
        if value.op == "concat":
            parts = [self._permuted(part, order) for part in value.args]
            return arrays.concat(parts, order.index(value.attr), value.shape[value.attr])
        return arrays.with_leaves(value, lambda leaf: arrays.permute(self._seen(leaf, self.turned), order))
