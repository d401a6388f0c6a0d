"""Reduces a tensor along an axis that it repeats, by a stride of 0, without reading it again for each position."""

from __future__ import annotations

from tegula.ir import arrays, scalar
from tegula.ir.expr import ONE, Expr
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, Let, Stmt, walk

_LONG = 64  # repeats that are worth a variant of the function


def skip_repeats(function: Function) -> Function:
    skipper = _Skipper(function)
    return skipper.run() if any(map(skipper.repeated_axes, walk(function.body.body))) else function


class _Skipper(Rewriter):
    def repeated_axes(self, stmt: Stmt) -> list[int]:
        if not (isinstance(stmt, Let) and stmt.value and stmt.value.op == "reduce"):
            return []
        (x,), (kind, axes) = stmt.value.args, stmt.value.attr
        return [axis for axis in axes if kind != "mul" and x.dtype.kind != "b" and self._repeats(x, axis)]

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let) and stmt.value and (repeated := self.repeated_axes(stmt)):
            (x,), (kind, axes) = stmt.value.args, stmt.value.attr
            shape = tuple(ONE if axis in repeated else size for axis, size in enumerate(x.shape))
            once = arrays.reduce(kind, arrays.viewed_at_leaves(arrays.corner(x, shape)), axes)
            times = scalar.cast(scalar.product(x.shape[axis] for axis in repeated), x.dtype)
            stmt = stmt.replace(value=self.hold(self.expr(once)) * times if kind == "add" else once)
        super().statement(stmt)

    def _repeats(self, x: Expr, axis: int) -> bool:
        leaves = arrays.leaves(x)
        if not all(arrays.unview(leaf)[0] in self.function.params for leaf in leaves):
            return False
        same = scalar.every(scalar.eq(arrays.steps(leaf)[axis], 0) for leaf in leaves)
        return bool(self.assumptions.decide(same & (x.shape[axis] > _LONG)))
