"""Reduces a tensor along an axis that it repeats, by a stride of 0, without reading it again for each position."""

from __future__ import annotations

from tegula.ir import arrays, scalar
from tegula.ir.expr import ONE, Expr
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Function, Let, Stmt

_LONG = 64  # repeats that are worth a variant of the function


def skip_repeats(function: Function) -> Function:
    return _Skipper(function).run()


class _Skipper(Rewriter):
    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let) and stmt.value and stmt.value.op == "reduce" and stmt.value.attr[0] != "mul":
            (x,), (kind, axes) = stmt.value.args, stmt.value.attr
            repeated = [axis for axis in axes if self._repeats(x, axis)]
            if repeated and x.dtype.kind != "b":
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
