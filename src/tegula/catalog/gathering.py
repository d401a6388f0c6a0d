"""Reading by arrays of indices."""

from __future__ import annotations

from collections.abc import Sequence

from tegula.catalog.broadcast import joint_axes, number_as, spread
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    axis_number,
    check_rank,
    describe,
    extents,
    operator,
    result,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, ZERO, Expr
from tegula.ir.stmt import Store
from tegula.types.dtypes import i32, i64, u32, u64
from tegula.types.errors import BoundsError, DTypeError, ShapeError

_OUTSIDE = "index {} is outside an axis of size {}", "indices do not wrap; pad= gives a value for those outside"


def require_integers(index: Value) -> None:
    if not array(index, "the index").dtype.is_integer:
        raise DTypeError(f"indices must be integers, not {index.dtype}", "convert them with tg.cast")


def check_indices(wide: Expr, size: Expr, outside: tuple[str, str]) -> None:
    """Checks that i64 indices lie within `size`. Without their sign, negative ones are the largest."""
    builder, (message, hint), rank = current(), outside, len(wide.shape)
    is_narrow = wide.op == "cast" and wide.args[0].dtype is i32  # then twice as many fit a register
    largest = scalar.cast(wide.args[0], u32) if is_narrow else scalar.cast(wide, u64)
    largest = builder.hold(arrays.reduce("max", largest, tuple(range(rank)))) if rank else largest
    worst: Expr = builder.let(arrays.view(largest, (), [ZERO] * rank))
    worst = scalar.cast(scalar.cast(worst, i32), u64) if is_narrow else worst
    inside = (worst < scalar.cast(size, u64)) | scalar.eq(scalar.product(wide.shape), 0)
    builder.check(inside, BoundsError, message, scalar.cast(worst, i64), size, hint=hint)


def wide_indices(index: Value, size: Expr, pad: Value, outside: tuple[str, str] = _OUTSIDE) -> Array:
    """The indices as i64. Without a pad, they are checked to lie within `size`."""
    require_integers(index)
    wide = result(scalar.cast(index.expr, i64), i64, index.axes, index.is_tile)
    if pad is None:
        check_indices(scalar.cast(index.expr, i64) if index.is_tile else wide.expr, size, outside)
    return wide


def _take(x: Array, source: Expr, index: Expr, axis: int, axes: list[Axis], is_tile: bool, pad: Value) -> Array:
    if pad is None:
        return result(arrays.gather(source, index, axis), x.dtype, axes, is_tile)
    size, filler = source.shape[axis], number_as(pad, x.expr.dtype)
    out = result(arrays.fill(extents(axes), filler), x.dtype, axes, is_tile)

    def overwrite() -> None:
        taken = arrays.gather(source, scalar.clamp(index, 0, size - 1), axis)
        current().emit(Store(out.expr, current().hold(scalar.select((index >= 0) & (index < size), taken, filler))))

    current().branch(size > 0, overwrite)
    return out


def other_axes(x: Array, index: Array, number: int) -> list[Axis]:
    """All but one, which broadcast between an array and its index."""
    return list(joint_axes([[*y.axes[:number], *y.axes[number + 1 :]] for y in (x, index)], "the other axes"))


@operator
def gather(x: Value, index: Value, axis: Value = -1, pad: Value = None) -> Array:
    """`np.take_along_axis(x, index, axis)`. An index outside the axis is an error, or gives `pad`."""
    number = axis_number(array(x), axis)
    if array(index, "the index").rank != x.rank:
        raise ShapeError(f"the index must have as many axes as {describe(x)}", "use tg.gather_row to take whole rows")
    wide = wide_indices(index, x.extents[number], pad)
    axes = other_axes(x, wide, number)
    source = spread(x, [*axes[:number], x.axes[number], *axes[number:]])
    axes.insert(number, wide.axes[number])
    return _take(x, source, spread(wide, axes), number, axes, x.is_tile or wide.is_tile, pad)


def row_axes(axes: Sequence[Axis], index: Array) -> list[Axis]:
    """The axes of the rows that `index` takes. For a tile their sizes become capacities, if the arguments give them."""
    fix = current().assumptions.fix
    return [Axis(axis.size, fix(axis.size)) if index.is_tile and axis.capacity is None else axis for axis in axes]


@operator
def gather_row(x: Value, rows: Value, pad: Value = None) -> Array:
    """`x[rows]`. A row outside `x` is an error, or is filled with `pad`."""
    wide = wide_indices(rows, array(x).extents[axis_number(x, 0)], pad)
    if not wide.rank:
        raise ShapeError("the rows must have at least one axis", "write x[row] for a single row")
    return rows_at(x, wide, pad)


def rows_at(x: Array, wide: Array, pad: Value = None) -> Array:
    """`x[wide]`, for i64 indices. Without a pad, they have been checked."""
    axes, last = [*wide.axes, *row_axes(x.axes[1:], wide)], wide.rank - 1
    check_rank(len(axes))
    source = arrays.view(x.expr, arrays.replaced(extents(axes), last, x.extents[0]), AXES[last : len(axes)])
    index = arrays.view(wide.expr, extents(axes), AXES[: wide.rank])
    return _take(x, source, index, last, axes, x.is_tile or wide.is_tile, pad)
