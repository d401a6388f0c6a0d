"""Sorting and selection, along the last axis.

All of it is stable: equal elements keep their order, whichever the direction. -0.0 equals 0.0, and NaN is the largest.
A NaN stays a NaN, but need not keep its payload.
"""

from __future__ import annotations

from collections.abc import Sequence

from tegula.catalog.broadcast import joint_axes, require, spread
from tegula.catalog.ranking import Ranked, ranked, ranked_in_groups
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    as_integer,
    axis_number,
    constant_flag,
    constant_integer,
    operator,
    require_length,
    result,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, ZERO, const
from tegula.ir.keys import SORTED, order_of
from tegula.types.dtypes import i32, i64
from tegula.types.errors import CompileError, DomainError, ShapeError

__all__ = ["mrgsort", "sort", "sort32", "topk"]


def _rows(value: Value) -> Array:
    x = array(value)
    require_length(x.axes[axis_number(x, -1)], "the last axis")
    current().check(x.extents[-1] <= i32.high, ShapeError, "{} elements are too many for an i32 index", x.extents[-1])
    return x


def _results(x: Array, found: Ranked, axes: Sequence[Axis]) -> tuple[Array, Array]:
    return result(found.values, x.dtype, axes, x.is_tile), result(found.indices, i32, axes, x.is_tile)


def _sorted(x: Array, descending: bool) -> tuple[Array, Array]:
    found = ranked(x.expr, x.extents[-1], descending)
    values = current().hold(found.values, (SORTED, (x.expr,), {"descending": descending}))
    return _results(x, found._replace(values=values), x.axes)


@operator
def sort(x: Value, descending: Value = False) -> tuple[Array, Array]:
    """`(values, indices)`: each row in order, and where each value was, as i32. It is stable, with NaN the largest."""
    return _sorted(_rows(x), constant_flag(descending, "descending"))


@operator
def topk(x: Value, k: Value) -> tuple[Array, Array]:
    """The first `k` values and indices of `sort(x, descending=True)`.

    A tensor must have `k` elements in a row. A tile must have the capacity, and gives fewer if fewer are valid.
    """
    x = _rows(x)
    length, capacity = x.extents[-1], x.axes[-1].capacity
    wanted = as_integer(k, "k") if capacity is None else const(constant_integer(k, "a tile's k"))
    most = length if capacity is None else const(capacity)
    message, hint = "cannot take the largest {} of {} elements", "k must lie between 0 and the size of the last axis"
    current().check((wanted >= 0) & (wanted <= most), ShapeError, message, wanted, most, hint=hint)
    count = scalar.clamp(wanted, 0, i32.high)
    axis = Axis(count) if capacity is None else Axis(scalar.minimum(count, length), min(count.hi, capacity))
    return _results(x, ranked(x.expr, axis.size, True), [*x.axes[:-1], axis])


@operator
def sort32(x: Value) -> tuple[Array, Array]:
    """`(values, indices)` with each group of 32 consecutive elements in descending order; the last may be shorter.

    The indices are positions in the whole row, so that `mrgsort(values, indices, 32)` completes the sort.
    """
    x = _rows(x)
    return _results(x, ranked_in_groups(x.expr, 32, True), x.axes)


@operator
def mrgsort(values: Value, indices: Value, run: Value) -> tuple[Array, Array]:
    """Merges all of a row's descending runs of `run` values into one; the last run may be shorter.

    `indices` may be any array of the same shape, and moves with the values. A run that is out of order is an error.
    """
    size = constant_integer(run, "run")
    if size < 1:
        raise CompileError(f"a run cannot have {size} elements", "pass the length of the runs that are in order")
    axes = joint_axes([array(values).axes, array(indices, "the indices").axes], "the values and the indices")
    x = _rows(result(spread(values, axes), values.dtype, axes, values.is_tile or indices.is_tile))
    last = x.rank - 1
    pairs = (*x.extents[:-1], scalar.maximum(x.extents[-1] - 1, 0))
    left, right = (order_of(arrays.box(x.expr, [*[ZERO] * last, const(at)], pairs), True) for at in (0, 1))
    starts_run = scalar.eq(scalar.cast(arrays.fill(pairs, AXES[last] + 1), i32) % min(size, i32.high), 0)
    message = f"the values are not in descending runs of {size}"
    require((left <= right) | starts_run, DomainError, message, "sort them with tg.sort32, or use tg.sort")
    merged, places = _sorted(x, True)
    moved = arrays.gather(spread(indices, axes), scalar.cast(places.expr, i64), last)
    return merged, result(moved, indices.dtype, axes, x.is_tile)
