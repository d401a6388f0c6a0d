"""Merges the axes of a statement, so that short rows still fill whole vectors."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Sequence

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import AXES, ONE, ZERO, Expr, Shape
from tegula.schedule.layout import FEW, memory_views, turned_axis
from tegula.types import limits
from tegula.types.dtypes import i32, i64, u32

_MANY_ROWS = 1024
_LONG_ROW = 1024  # elements, past which a reduction gains nothing


class _UnevenError(Exception):
    """Some operand does not run on from one row into the next."""


def _long_axes(x: Expr) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size.value != 1]


def with_fewer_axes(exprs: Sequence[Expr], allowed: Collection[int], assumptions: Assumptions) -> Sequence[Expr]:
    """Elementwise expressions of one shape, with as many of their last axes merged as are `allowed` and fit."""
    with contextlib.suppress(_UnevenError):
        while len(pair := _long_axes(exprs[-1])[-2:]) == 2 and all(axis in allowed for axis in pair):
            exprs = _merged(exprs, pair, assumptions)
    return exprs


def transposing_fewer_axes(exprs: Sequence[Expr], assumptions: Assumptions) -> Sequence[Expr]:
    """If some of their memory is transposed, any axes are merged, which makes the sides of its squares long."""
    long = _long_axes(exprs[-1])
    if long[2:] and any(turned_axis(x, assumptions) is not None for x in memory_views(exprs)):
        for pair in itertools.permutations(long, 2):
            with contextlib.suppress(_UnevenError):
                return transposing_fewer_axes(_merged(exprs, pair, assumptions), assumptions)
    return exprs


def reducing_fewer_axes(value: Expr, target: Expr, assumptions: Assumptions) -> tuple[Expr, Expr]:
    """A reduction and its target. A short last axis is merged with those before it that are reduced, or kept, too."""
    (x,), (kind, axes) = value.args, value.attr
    with contextlib.suppress(_UnevenError):
        while len(pair := _long_axes(x)[-2:]) == 2 and (pair[0] in axes) == (pair[1] in axes):
            if not assumptions.at_most(x.shape[pair[1]], _LONG_ROW):
                break
            if pair[0] in axes:
                (x,) = _merged([x], pair, assumptions)
            else:
                x, target = _merged([x, target], pair, assumptions)
    return arrays.reduce(kind, x, axes), target


def _merged(exprs: Sequence[Expr], pair: Sequence[int], assumptions: Assumptions) -> list[Expr]:
    """The second axis of the pair takes in the first. Along these two, the expressions have the same sizes."""
    (outer, inner), old = pair, exprs[0].shape
    size = scalar.clamp(old[outer] * old[inner], 0, limits.EXTENT)
    index = arrays.replaced(AXES[: len(old)], outer, ZERO)

    @functools.cache
    def merge(x: Expr) -> Expr:
        if not x.shape:
            return x
        shape = arrays.replaced(arrays.replaced(x.shape, outer, ONE), inner, size)
        if scalar.is_elementwise(x):
            return arrays.rebuild(x, tuple(map(merge, x.args)), shape)
        if x.op in ("view", "fill") and all(arg.free.isdisjoint((AXES[outer], AXES[inner])) for arg in x.args):
            return arrays.view(x, shape, index)
        if x.op == "fill" and x.dtype is i64:
            down, along = (polynomial.coefficient(x.args[0], AXES[axis]) for axis in (outer, inner))
            if down and along and down is along * old[inner]:
                return arrays.view(x, shape, index)
        if x.op == "gather" and x.attr == inner:
            return merge_gather(x.args[0], x.args[1], shape)
        if x.op == "gather" and x.attr != outer:
            return arrays.gather(merge(x.args[0]), merge(x.args[1]), x.attr)
        if (flat := arrays.merged(x, (outer, inner), assumptions.decide)) is None:
            raise _UnevenError
        return arrays.view(flat, shape, index)

    def merge_gather(source: Expr, places: Expr, shape: Shape) -> Expr:
        """Within tiny rows, it becomes one that adds the start of each row to its indices."""
        is_tiny = (old[inner] > 0) & (old[inner] <= FEW) & (old[outer] > _MANY_ROWS) & (size <= i32.high)
        if not assumptions.decide(is_tiny) or not (flat := arrays.merged(source, (outer, inner), assumptions.decide)):
            raise _UnevenError
        length = scalar.clamp(old[outer] * source.shape[inner], 0, limits.EXTENT)
        rows = scalar.cast(arrays.fill(shape, AXES[inner]), u32) // (assumptions.fix(old[inner]) or 1)
        whole = arrays.view(flat, arrays.replaced(shape, inner, length), index)
        return arrays.gather(whole, scalar.cast(rows, i64) * source.shape[inner] + merge(places), inner)

    return list(map(merge, exprs))
