"""Seeing an array's bits as another type, and converting packed pairs."""

from __future__ import annotations

from dataclasses import replace

from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    as_dtype,
    check_capacity,
    describe,
    extents,
    operator,
    result,
    rounded,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import const
from tegula.ir.retyping import retyped
from tegula.types import limits
from tegula.types.dtypes import DType, f4e2m1, f4e2m1x2
from tegula.types.errors import ShapeError


@operator
def reinterpret_view(x: Value, dtype: Value) -> Array:
    """The same bits as elements of another type. The last axis is rescaled, and low bits come first.

    Of a tensor this is a view, which can be written where the tensor can. If the width changes, the last axis must be
    contiguous and hold whole elements of the new type. `i4` and `f4e2m1` are four bits wide, and `f4e2m1x2` eight.
    """
    source, target = rounded(array(x)), as_dtype(dtype)
    if source.rank and target.width != source.dtype.width and not source.is_tile:
        message = f"cannot view {source.dtype} as {target}: the last axis is not contiguous"
        hint = "view the tensor before slicing or transposing it, or pass a contiguous copy"
        is_contiguous = scalar.eq(arrays.steps(source.expr)[-1], source.expr.dtype.size) | (source.extents[-1] <= 1)
        current().check(is_contiguous, ShapeError, message, hint=hint)
    return replace(repacked(source, target), space=x.space, phase=x.phase)


def repacked(x: Array, dtype: DType) -> Array:
    """`reinterpret_view`, whatever the strides are."""
    axes = x.axes if dtype.width == x.dtype.width else (*x.axes[:-1], _rescaled(x, dtype))
    expr = retyped(x.expr, dtype, extents(axes))
    return result(expr, dtype, axes, True) if x.is_tile else Array(expr, dtype, axes, False)


def _rescaled(x: Array, dtype: DType) -> Axis:
    """The last axis of `x`, counted in elements of `dtype`."""
    if not x.rank:
        raise ShapeError(f"cannot view {describe(x)} as {dtype}, which has another width", "add an axis with x[None]")
    size, capacity, stretches = last = x.axes[-1]
    if (ratio := x.dtype.width // dtype.width) > 1:
        check_capacity([(capacity or 0) * ratio])
        current().check(size <= limits.EXTENT // ratio, ShapeError, "{} elements are too many to split", size)
        return Axis(size * ratio, capacity and capacity * ratio, stretches)
    ratio = dtype.width // x.dtype.width
    message = f"the last axis has {{}} elements of {x.dtype}, and it takes {ratio} to make one {dtype}"
    for count in const(capacity or 0), last.extent:
        hint = f"slice or pad it to a multiple of {ratio}"
        current().check(scalar.eq(count % ratio, 0), ShapeError, message, count, hint=hint)
    if capacity and capacity <= ratio:
        return Axis(last.extent // ratio, 1)
    return Axis(size // ratio, capacity and capacity // ratio, stretches)


def cast_pairs(x: Array, dtype: DType) -> Array:
    """`cast` from or to `f4e2m1x2`, which doubles or halves the last axis."""
    numbers = repacked(x, f4e2m1) if x.dtype is f4e2m1x2 else x
    each = f4e2m1 if dtype is f4e2m1x2 else dtype
    made = result(scalar.cast(numbers.expr, each), each, numbers.axes, x.is_tile)
    pairs = repacked(made, dtype)
    return made if dtype is each else result(pairs.expr, dtype, pairs.axes, x.is_tile)
