"""Puts a long axis last, where broadcasting makes an array with short rows, only to reduce them.

    d = p[N, 1, 3] - q[1, M, 3]; s = sum(d * d, 2)    becomes    d = p[N, 3, 1] - q.T[1, 3, M]; s = sum(d * d, 1)

Such an array has no layout but the one that the compiler gives it, and its operands are small enough to transpose.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from tegula.ir import arrays, pointwise, scalar
from tegula.ir.accesses import follows, varies
from tegula.ir.expr import AXES, Buffer, Expr
from tegula.ir.prune import prune
from tegula.ir.stmt import Function, Let, Region, Stmt, Store, users_of, walk, written
from tegula.passes.fusion import is_plain
from tegula.schedule.layout import is_contiguous, last_long_axis, long_axes

_SHORT = 32  # elements of a row that leaves lanes empty, or takes longer to fold than to compute
_LONG = 64


def turn_short_sums(function: Function) -> Function:
    stmts = list(walk(function.body.body))
    if not any(_sums_rows(stmt) for stmt in stmts):
        return function
    turner = _Turner(function, stmts)
    body = turner.region(function.body)
    return prune(dataclasses.replace(function, body=body)) if turner.turned else function


def _sums_rows(stmt: Stmt) -> bool:
    """Whether a statement reduces along the last long axis, and keeps another."""
    if not isinstance(stmt, Let) or not stmt.value or stmt.value.op != "reduce":
        return False
    shape = stmt.value.args[0].shape
    return last_long_axis(shape) in stmt.value.attr[1] and last_long_axis(stmt.value.shape) is not None


class _Turner:
    def __init__(self, function: Function, stmts: list[Stmt]) -> None:
        self.assumptions, self.refs = function.assumptions, written(stmts)
        self.views: dict[Expr, Expr] = {}  # the names of mere views and fills, and of the arrays that have turned
        self.turned: set[Expr] = set()
        self.reduced: set[Expr] = set()  # arrays that end in nothing but reductions
        self.summed: set[Expr] = set()  # those that end in one along their rows
        users = users_of(stmts)
        for stmt in reversed(stmts):
            if is_plain(stmt) and (var := stmt.defines[0]) not in self.refs and var not in function.body.yields:
                own = [user for user in users[var] if is_plain(user)]
                if own == users[var] and all(
                    user.uses[0].op == "reduce" or user.defines[0] in self.reduced for user in own
                ):
                    self.reduced.add(var)
                if any(_sums_rows(user) or user.defines[0] in self.summed for user in own):
                    self.summed.add(var)

    def region(self, region: Region) -> Region:
        return Region([new for stmt in region.body for new in self._statement(stmt)], region.yields)

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        if not is_plain(stmt) or (var := stmt.defines[0]) in self.refs:
            yield (stmt.with_regions(self.region) if stmt.regions else stmt)
            return
        value = stmt.uses[0]
        x = pointwise.swept(value)
        if arrays.is_memory(value) or value.op == "fill":
            self.views[var] = self._seen(value)
        elif value.op == "reduce" or var in self.reduced:
            axis = self._followed_axis(x)
            if axis is None and (_sums_rows(stmt) or var in self.summed):
                axis = self._long_axis(x)
            if axis is not None:
                yield from self._turn(stmt, arrays.with_last(axis, len(x.shape)))
                return
        yield stmt

    def _seen(self, leaf: Expr) -> Expr:
        """What a leaf stands for. That tells how it lies, but a ref may have changed since."""
        source, indices = arrays.unview(leaf)
        return arrays.view(self.views[source], leaf.shape, indices) if source in self.views else leaf

    def _followed_axis(self, x: Expr) -> int | None:
        """The axis along which an operand that has turned is contiguous."""
        for source, indices in (arrays.unview(self._seen(leaf)) for leaf in arrays.leaves(x)):
            for axis in range(last_long_axis(x.shape) or 0) if source in self.turned else ():
                if follows(indices[-1:], AXES[axis]):
                    return axis
        return None

    def _long_axis(self, x: Expr) -> int | None:
        *others, last = long_axes(x.shape) or [0]
        leaves = [self._seen(leaf) for leaf in arrays.leaves(x)]
        if any(all(varies(leaf, axis) for axis in (*others, last)) for leaf in leaves):
            return None
        if not others or not self.assumptions.at_most(x.shape[last], _SHORT):
            return None
        return next((axis for axis in reversed(others) if not self.assumptions.at_most(x.shape[axis], _LONG - 1)), None)

    def _turn(self, stmt: Stmt, order: Sequence[int]) -> Iterator[Stmt]:
        (var,), (value,), copies = stmt.defines, stmt.uses, list[Stmt]()

        def operand(leaf: Expr) -> Expr:
            leaf, seen = arrays.permute(leaf, order), arrays.permute(self._seen(leaf), order)
            moves, last = [varies(seen, axis) for axis in range(len(order))], len(order) - 1
            is_whole = all(moving or size.hi <= 1 for moving, size in zip(moves, leaf.shape))
            if is_whole or not moves[last] or seen.op == "fill" or seen.buffers <= self.turned:
                return leaf
            if is_contiguous(seen, last, self.assumptions):
                return leaf
            shape = tuple(size if moving else scalar.minimum(size, 1) for moving, size in zip(moves, leaf.shape))
            copy = Buffer("t", leaf.dtype, shape)
            copies.extend([Let(copy, None), Store(copy, arrays.corner(leaf, shape))])
            return arrays.view(copy, leaf.shape, [axis * moving for axis, moving in zip(AXES, moves)])

        new = arrays.with_leaves(pointwise.swept(value), operand)
        if value.op == "reduce":
            new = arrays.reduce(value.attr[0], new, tuple(sorted(map(order.index, value.attr[1]))))
        self.turned.add(held := Buffer(var.name, var.dtype, new.shape))
        self.views[var] = arrays.unpermute(held, order)
        for each in *copies, Let(held, new), Let(var, self.views[var]):
            yield each.replace(location=stmt.location)
