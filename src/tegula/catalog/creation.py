"""New arrays. Inside a block they are tiles whose axes stretch; outside they are writable tensors."""

from __future__ import annotations

from tegula.catalog.broadcast import joint_dtype, number_as
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    as_dtype,
    as_integer,
    capacities,
    constant_flag,
    extents,
    operator,
    result,
    stretching,
    tensor,
    tensor_sizes,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES
from tegula.types.dtypes import bool_, i32
from tegula.types.errors import ShapeError


def new_axes(shape: Value) -> tuple[list[Axis], bool]:
    """The axes of a new array, and whether it is a tile."""
    if current().task:
        return [stretching(size) for size in capacities(shape)], True
    return [Axis(size) for size in tensor_sizes(shape)], False


@operator
def create_tensor(shape: Value, dtype: Value, manual_dep: Value = False) -> Array:
    """A writable tensor whose elements are not set yet. With `manual_dep`, only `deps=` orders the tasks on it."""
    buffer = current().allocate(as_dtype(dtype), tensor_sizes(shape))
    if constant_flag(manual_dep, "manual_dep"):
        current().manual.add(buffer)
    return tensor(buffer)


@operator
def full(shape: Value, value: Value, dtype: Value = None) -> Array:
    """`value` everywhere. Without a dtype, a float gives f32 and an integer i32."""
    axes, is_tile = new_axes(shape)
    dtype = joint_dtype([value]) if dtype is None else as_dtype(dtype, "the order is tg.full(shape, value, dtype)")
    return result(arrays.fill(extents(axes), number_as(value, dtype)), dtype, axes, is_tile)


@operator
def arange(n: Value, dtype: Value = i32) -> Array:
    """0, 1, ..., n - 1. `tg.tensor.ci` is another name for it."""
    axes, is_tile = new_axes([n])
    dtype = as_dtype(dtype, "arange takes a count alone; for other bounds, write start + tg.arange(n) * step")
    if not dtype.is_float:
        number_as(scalar.maximum(axes[0].size - 1, 0), dtype)
    return result(scalar.cast(arrays.fill(extents(axes), AXES[0]), dtype), dtype, axes, is_tile)


@operator
def tri(shape: Value, upper: Value = False, diagonal: Value = 0) -> Array:
    """A bool mask that holds where `column <= row + diagonal`, or if `upper`, where `column >= row + diagonal`."""
    axes, is_tile = new_axes(shape)
    if len(axes) != 2:
        raise ShapeError(f"tri makes a matrix, so its shape has 2 sizes, not {len(axes)}")
    size = extents(axes)
    shift = scalar.clamp(as_integer(diagonal, "diagonal"), -size[0], size[1])
    row, column = arrays.fill(size, AXES[0] + shift), arrays.fill(size, AXES[1])
    if is_tile:
        row, column = scalar.cast(row, i32), scalar.cast(column, i32)
    return result(column >= row if constant_flag(upper, "upper") else column <= row, bool_, axes, is_tile)
