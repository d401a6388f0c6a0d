"""Raises a loop that accumulates products of consecutive slices to one product, which the schedule blocks anew.

    for k in range(0, K, 64): acc = acc + a[:, k:k+64] @ b[k:k+64]    becomes    acc = acc + a[:, :K] @ b[:K]

This is sound because the loop stores nothing, and a sum may be reassociated. Where slices are padded, it may take a
condition at run time, and the loop remains for when that fails.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.accesses import contains
from tegula.ir.expr import AXES, FALSE, TRUE, ZERO, Buffer, Expr, Shape, Var
from tegula.ir.prune import prune
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Check, Function, If, Let, Loop, Region, Stmt, Store, defined, walk
from tegula.passes.sizes import is_settled_by_sizes
from tegula.passes.zero_padding import UsedCorners, unpadded

_DEEPEST = 40  # operations from the slices to the next accumulator, past which the loop is surely something else


def raise_products(function: Function) -> Function:
    return prune(_Raiser(function).run())


class _Raised(NamedTuple):
    """The leading corner of what a loop comes to, if it runs at all and the `condition` holds."""

    product: Expr
    condition: Expr


class _Raiser(Rewriter):
    @functools.cached_property
    def _used(self) -> UsedCorners:
        return UsedCorners(self.function)

    def statement(self, stmt: Stmt) -> None:
        loop = self.rewritten(stmt)
        found = self._raised(stmt, loop) if isinstance(stmt, Loop) and loop.stop is FALSE else {}
        condition = scalar.every([each.condition for each in found.values()])
        if holds := self.assumptions.decide(condition):
            self.emit(loop)  # it stays for its checks; pruning removes the rest
            for number, each in found.items():
                self._replace(stmt.defines[number], loop, number, each.product)
        elif holds is None and len(found) == len(loop.params) and not any(isinstance(s, Check) for s in walk([loop])):
            results = tuple(Buffer("r", result.dtype, result.shape) for result in loop.results)
            raised = Region([], tuple(each.product for each in found.values()))
            self.emit(If(condition & (loop.count > 0), raised, Region([loop], loop.results), results))
            self.mapping.update(zip(stmt.defines, results))
        else:
            self.emit(loop)

    def _replace(self, old: Var, loop: Loop, number: int, product: Expr) -> None:
        self.mapping[old] = result = Buffer("r", old.dtype, loop.results[number].shape)
        if self.assumptions.decide(loop.count > 0):
            self.emit(Let(result, None))
            self.emit(Store(arrays.corner(result, product.shape), self.hold(product), whole=True))
        else:
            self.emit(If(loop.count > 0, Region([], (product,)), Region([], (loop.inits[number],)), (result,)))

    def _raised(self, old: Loop, loop: Loop) -> dict[int, _Raised]:
        """By the number of each array that the loop carries, where each step adds the product of the next slices."""
        if not all(isinstance(inner, Let | Check) for inner in loop.body.body):
            return {}
        values: dict[Expr, Expr] = {}
        for inner in loop.body.body:
            if isinstance(inner, Let) and isinstance(inner.var, Buffer) and inner.value is not None:
                values[inner.var] = arrays.substitute(inner.value, values)
                if values[inner.var].depth > _DEEPEST:
                    return {}
        found, varying = {}, defined([loop])
        for number, (param, init, step) in enumerate(zip(loop.params, loop.inits, loop.nexts)):
            if init and step and (dot := _added_product(param, arrays.substitute(step, values))):
                is_padded = any(contains(x, "concat") for x in dot.args[:2])
                used = tuple(map(self.expr, self._used.of(old.results[number], old))) if is_padded else dot.shape
                whole = self._whole(loop, dot, init, used)
                if whole and all(varying.isdisjoint(x.free) for x in whole):
                    found[number] = whole
        return found

    def _whole(self, loop: Loop, dot: Expr, init: Expr, used: Shape) -> _Raised | None:
        (a, left_is_corner), (b, right_is_corner), rank = *map(unpadded, dot.args[:2]), len(dot.shape)
        if any(contains(x, "reduce", "dot", "concat", "gather") for x in (a, b)):
            return None
        span, other = _span(a.shape[-1], loop), _span(b.shape[-2], loop)
        if not span or not other or span[0] != other[0] or not self.assumptions.decide(scalar.eq(span[1], other[1])):
            return None
        left, right = _joined(a, rank - 1, loop.index, *span), _joined(b, rank - 2, loop.index, *span)
        if not (left and right):
            return None
        shape, condition = tuple(map(scalar.minimum, used, dot.shape)), left_is_corner & right_is_corner
        sides = (*shape[:-1], span[1]), (*shape[:-2], span[1], shape[-1])
        for fits in map(Expr.__le__, (*sides[0], *sides[1]), (*left.shape, *right.shape)):
            condition &= TRUE if fits.op == "le" and is_settled_by_sizes(self.function, fits) else fits
        left, right = map(arrays.corner, (left, right), sides)
        return _Raised(arrays.dot(left, right, arrays.corner(init, shape), dot.attr), condition)


def _added_product(param: Var, step: Expr) -> Expr | None:
    """The product that a step adds to `param`."""
    start = arrays.corner(param, step.shape) if isinstance(param, Buffer) else None
    if step.op == "add" and start in step.args:
        dot = step.args[step.args[0] is start]
        return dot if dot.op == "dot" and dot.args[2].value == 0 else None
    return step if step.op == "dot" and step.args[2] is start else None


def _span(size: Expr, loop: Loop) -> tuple[int, Expr] | None:
    """The width of the slices and their total length, if all of them but the last that is not empty are full."""
    if size.value is not None:
        return size.value, loop.count * size.value
    if size.op != "min" or (width := size.args[1].value) is None:
        return None
    left = size.args[0].args[0] if size.args[0].op == "max" and size.args[0].args[1] is ZERO else size.args[0]
    length = left + loop.index * width
    if loop.index in length.free or not polynomial.is_exact(left):
        return None
    if loop.count is scalar.cdiv(length, width):
        return width, length
    return (width, scalar.clamp(length, 0, loop.count * width)) if polynomial.is_exact(loop.count * width) else None


def _joined(x: Expr, axis: int, index: Var, width: int, length: Expr) -> Expr | None:
    """The slices that `x` is for each `index`, side by side along `axis`."""
    if not x.shape:
        return x
    if scalar.is_elementwise(x):
        args = [_joined(arg, axis, index, width, length) for arg in x.args]
        return None if None in args else arrays.rebuild(x, tuple(filter(None, args)), ())
    if x.op != "view":
        return None
    for formula in x.args[1:]:
        along = polynomial.coefficient(formula, AXES[axis])
        if along is None or polynomial.coefficient(formula, index) is not along * width:
            return None
    formulas = [arrays.substitute(formula, {index: ZERO}) for formula in x.args[1:]]
    return arrays.view(x.args[0], arrays.replaced(x.shape, axis, length), formulas)
