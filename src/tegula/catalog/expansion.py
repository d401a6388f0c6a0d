"""Broadcasting, spelled out. For `row_*`, `v` has a last axis of size 1, as `row_max` gives; for `col_*`, a first."""

from __future__ import annotations

from collections.abc import Callable

from tegula.catalog import elementwise, mathematics
from tegula.catalog.broadcast import joint_axes, number_as, spread, spread_into
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    axis_number,
    braces,
    capacities,
    describe,
    extents,
    fully_valid,
    named_operator,
    operator,
    result,
    tensor_sizes,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES
from tegula.types.errors import ShapeError
from tegula.types.static import Result


def _reduced(name: str, x: Array, v: Array) -> Array:
    """`v`, checked to have one value for each row or column of `x`, and made to broadcast."""
    by_rows = name.startswith("row")
    axis, hint = axis_number(x, -1 if by_rows else 0), f"add the axis with {'v[..., None]' if by_rows else 'v[None]'}"
    if v.rank != x.rank:
        raise ShapeError(f"{name} cannot spread {describe(v)} over {describe(x)}", hint)
    size = v.extents[axis]
    message = f"{name} needs size 1 along axis {axis} of its second operand, whose shape is {braces(v.axes)}"
    hint = "row_ forms take [rows, 1], and col_ forms [1, columns]"
    current().check(size <= 1, ShapeError, message, *v.extents, hint=hint)
    one = Axis(scalar.minimum(size, 1), 1) if v.is_tile else v.axes[axis]
    return v.viewed(arrays.replaced(v.axes, axis, one), AXES[: v.rank])


def _expanding(name: str, meaning: str, combine: Callable[[Array, Array], Array]) -> Callable[[Value, Value], Result]:
    def function(x: Value, v: Value) -> Array:
        return combine(array(x), _reduced(name, x, array(v, "the second operand")))

    return named_operator(name, meaning, function)


def _both(
    suffix: str, meaning: str, combine: Callable[[Array, Array], Array]
) -> list[Callable[[Value, Value], Result]]:
    return [_expanding(f"{side}_expand{suffix}", meaning, combine) for side in ("row", "col")]


def _repeated(x: Array, v: Array) -> Array:
    axes = joint_axes([x.axes, v.axes])
    return result(spread(v, axes), v.dtype, axes, x.is_tile or v.is_tile)


row_expand, col_expand = _both("", "`v`, repeated to the shape of `x`.", _repeated)
row_expand_add, col_expand_add = _both("_add", "`x + v`.", elementwise.add)
row_expand_sub, col_expand_sub = _both("_sub", "`x - v`.", elementwise.sub)
row_expand_mul, col_expand_mul = _both("_mul", "`x * v`.", elementwise.mul)
row_expand_div, col_expand_div = _both("_div", "`x / v`.", elementwise.div)
row_expand_max, col_expand_max = _both("_max", "`maximum(x, v)`.", elementwise.maximum)
row_expand_min, col_expand_min = _both("_min", "`minimum(x, v)`.", elementwise.minimum)
row_expand_expdif, col_expand_expdif = _both(
    "_expdif", "`exp(x - v)`.", lambda x, v: mathematics.exp(elementwise.sub(x, v))
)


@operator
def expand_clone(x: Value, shape: Value) -> Array:
    """A copy of `x`, broadcast to `shape`, which may also be an array whose shape to take.

    For a tile, a list of sizes is the capacity, and the axes that do not broadcast keep their valid size.
    """
    source = array(x)
    if isinstance(shape, Array):
        axes = list(shape.axes)
    elif source.is_tile:
        axes = list(map(fully_valid, capacities(shape)))
        for back, own in zip(range(1, len(axes) + 1), reversed(source.axes)):
            axes[-back] = own if own.capacity == axes[-back].capacity else axes[-back]
    else:
        axes = list(map(Axis, tensor_sizes(shape)))
    if len(axes) < source.rank:
        raise ShapeError(f"cannot broadcast {describe(x)} to {len(axes)} axes", "broadcasting only adds axes")
    expr = spread_into(source, axes, "broadcast")
    return result(expr, source.dtype, axes, source.is_tile or (isinstance(shape, Array) and shape.is_tile))


@operator
def expands(x: Value, scalar: Value) -> Array:
    """`scalar` everywhere, in the shape and dtype of `x`."""
    like = array(x)
    value = number_as(elementwise.require_scalar(scalar, "expands", "expand_clone"), like.dtype)
    return result(arrays.fill(extents(like.axes), value), like.dtype, like.axes, like.is_tile)
