"""Rearranging axes. On a tensor these give views wherever its strides allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tegula.catalog.broadcast import joint_dtype, meet
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    as_integer,
    axis_number,
    braces,
    capacities,
    check_rank,
    checked_sizes,
    constant_integer,
    describe,
    extents,
    fully_valid,
    items,
    operator,
    result,
)
from tegula.ir import arrays, retyping, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, TRUE, ZERO, Expr, Shape, const
from tegula.types import limits
from tegula.types.errors import DTypeError, ShapeError

_SAME_COUNT = "the number of elements must stay the same"
_COPIED = "this reshape had to copy, so a write through it would be lost", "write to the tensor in its own shape"


@operator
def permute(x: Value, axes: Value) -> Array:
    """Reorders the axes: axis k of the result is axis `axes[k]` of `x`."""
    source = array(x)
    order = [axis_number(source, axis) for axis in items(axes, "the axes")]
    if sorted(order) != list(range(source.rank)):
        raise ShapeError(f"{order} is not an order of the axes of {describe(x)}", "name each axis once")
    return source.viewed([source.axes[k] for k in order], [AXES[order.index(k)] for k in range(source.rank)])


@operator
def transpose(x: Value, axis0: Value = -2, axis1: Value = -1) -> Array:
    """Swaps two axes."""
    order = list(range(array(x).rank))
    a, b = axis_number(x, axis0), axis_number(x, axis1)
    order[a], order[b] = b, a
    return permute(x, order)


@operator
def concat(parts: Value, axis: Value = -1) -> Array:
    """Joins the valid regions of arrays along an axis. Their other axes must agree."""
    if not isinstance(parts, tuple | list) or not parts:
        raise DTypeError(f"concat takes a list of arrays, not {describe(parts)}", "write tg.concat([a, b], axis)")
    first = array(parts[0])
    number, dtype = axis_number(first, axis), joint_dtype([array(part) for part in parts])
    if any(part.rank != first.rank for part in parts):
        raise ShapeError(f"cannot join arrays of ranks {[part.rank for part in parts]}", "add axes with x[None]")
    axes, agree = list(first.axes), TRUE
    for part in parts[1:]:
        for k in set(range(first.rank)) - {number}:
            axes[k], condition = meet(axes[k], part.axes[k], broadcast=False)
            agree &= condition
    message = f"cannot join along axis {number}: the shapes are {', '.join([braces(axes)] * len(parts))}"
    sizes = [size for part in parts for size in part.extents]
    current().check(agree, ShapeError, message, *sizes, hint="the other axes must be equal")
    stored = dtype if all(part.expr.dtype is dtype for part in parts) else dtype.computed
    shapes = [arrays.replaced(extents(axes), number, part.extents[number]) for part in parts]
    pieces = [scalar.cast(arrays.corner(part.expr, shape), stored) for part, shape in zip(parts, shapes)]
    joined = arrays.concat(pieces, number)
    is_tile, size = all(part.is_tile for part in parts), joined.shape[number]
    current().check(size <= limits.EXTENT, ShapeError, "the joined size {} is more than the limit of 2**48", size)
    axes[number] = Axis(size, sum(part.axes[number].capacity for part in parts) if is_tile else None)
    return result(joined, dtype, axes, is_tile)


@operator
def reshape(x: Value, shape: Value) -> Array:
    """The same elements, in row-major order, in another shape. One size may be -1, to be inferred.

    A tile's new shape is its capacity, and the axes that change must be fully valid.
    """
    source, wanted = array(x), items(shape, "the shape")
    if sum(isinstance(size, int) and size == -1 for size in wanted) > 1:
        raise ShapeError("only one size of a shape can be -1")
    if source.is_tile:
        return _reshape_tile(source, [constant_integer(size, "a tile's shape") for size in wanted])
    old, new = source.extents, [as_integer(size, "a size") for size in wanted]
    current().assumptions.take_as_sizes(new)
    start = _common(old, new)
    tail = _common(old[start:][::-1], new[start:][::-1])
    changed, middle = old[start : len(old) - tail], new[start : len(new) - tail]
    count = scalar.product(changed)
    if (unknown := const(-1)) in middle:
        rest = scalar.product(size for size in middle if size is not unknown)
        middle[middle.index(unknown)] = count // scalar.maximum(rest, 1)
    sizes = checked_sizes(middle, "the new sizes")
    same = scalar.eq(scalar.product(sizes), count) | scalar.eq(scalar.product(old[:start] + old[len(old) - tail :]), 0)
    current().check(same, ShapeError, f"cannot reshape {braces(old)} to {braces(new)}", *old, *new, hint=_SAME_COUNT)
    return regrouped(source, start, changed, list(map(Axis, sizes)))


def _reshape_tile(x: Array, wanted: list[int]) -> Array:
    old = [axis.capacity or 0 for axis in x.axes]
    inferred = math.prod(old) // max(-math.prod(wanted), 1)
    new = capacities([inferred if size == -1 else size for size in wanted])
    if math.prod(new) != math.prod(old):
        raise ShapeError(f"cannot reshape a tile of capacity {old} to {wanted}", _SAME_COUNT)
    message, valid, made = f"cannot reshape a tile of capacity {old} while only {braces(old)} is valid", x.extents, x
    # Merging comes before splitting, so that no step has more axes than the start or the end.
    groups = _groups(old, new)
    for number in sorted(range(len(groups)), key=lambda k: len(groups[k][1]) - len(groups[k][0])):
        before, after = groups[number]
        start = sum(len(sizes) for sizes, _ in groups[:number])
        if before != after:
            full = scalar.every(map(scalar.eq, made.extents[start:], before))
            current().check(full, ShapeError, message, *valid, hint="fill it first with tg.fillpad")
            made = regrouped(made, start, tuple(map(const, before)), list(map(fully_valid, after)))
        groups[number] = after, after
    return made


def _groups(old: list[int], new: list[int]) -> list[tuple[list[int], list[int]]]:
    """Cuts two shapes of one size into the shortest runs of axes that have the same number of elements."""
    if not old and not new:
        return []
    cuts = ((i, j) for i in range(len(old) + 1) for j in range(len(new) + 1) if i + j)
    if old[:1] == new[:1] and old[0]:
        i, j = 1, 1
    else:
        i, j = next(((i, j) for i, j in cuts if math.prod(old[:i]) == math.prod(new[:j]) > 0), (len(old), len(new)))
    return [(old[:i], new[:j]), *_groups(old[i:], new[j:])]


def _common(a: Sequence[Expr], b: Sequence[Expr]) -> int:
    """How many leading sizes are the same."""
    same = (x is y or (x.value is not None and x.value == y.value) for x, y in zip(a, b))
    return next((k for k, equal in enumerate(same) if not equal), min(len(a), len(b)))


def regrouped(x: Array, start: int, old: Shape, new: list[Axis]) -> Array:
    """`x` with the axes of sizes `old`, which begin at `start`, replaced by the axes `new`."""
    axes = [*x.axes[:start], *new, *x.axes[start + len(old) :]]
    check_rank(len(axes))
    position = arrays.linear(AXES[start:], extents(new))
    before, after = AXES[:start], AXES[start + len(new) : len(axes)]
    long = [k for k, size in enumerate(old) if size.value != 1]
    indices = [*before, *(position if [k] == long[-1:] else ZERO for k in range(len(old))), *after]
    if len(long) > 1:
        merge = retyping.merged if arrays.unview(x.expr)[0].op == "retyped" else arrays.merged
        merged = merge(x.expr, [start + k for k in long], current().assumptions.decide)
        x = replace(x, expr=merged or _flat_copy(x.expr))
    return x.viewed(axes, indices)


def _flat_copy(x: Expr) -> Expr:
    copy = current().hold(x)
    current().read_only[copy] = _COPIED
    return arrays.view(arrays.flat(copy), x.shape, [arrays.linear(AXES, x.shape)])
