"""Subscripts, and writing through them."""

from __future__ import annotations

import builtins

from tegula.catalog.broadcast import number_as, spread_into
from tegula.catalog.gathering import gather_row
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    as_integer,
    as_scalar,
    axis_number,
    constant_integer,
    describe,
    items,
    operator,
    plain,
    result,
    tensor,
    unit,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, FALSE, ZERO, Expr, const
from tegula.ir.polynomial import proves_le
from tegula.ir.stmt import Store
from tegula.types import limits
from tegula.types.dtypes import DType, bool_
from tegula.types.errors import BorrowError, BoundsError, CompileError, DTypeError, ShapeError

_NO_WRAP = "only constant subscripts count from the end"


def checked_index(value: Value, size: Expr, axis: int, wraps: bool = False) -> Expr:
    """A position along an axis, which is checked to exist."""
    given = as_integer(value, "an index")
    index = given + size if wraps and isinstance(value, int) and value < 0 else given
    message = f"index {{}} is outside axis {axis}, of size {{}}"
    hint = _NO_WRAP if given.lo < 0 and given.value is None else None
    current().check((index >= 0) & (index < size), BoundsError, message, given, size, hint=hint)
    return index


def room(size: Expr, start: Expr) -> Expr:
    """How many elements lie at or after a start that is not negative."""
    return size - start if proves_le(start, size) and start.lo >= 0 else scalar.clamp(size - start, 0, size.hi)


def _bound(value: Value, size: Expr, floor: int) -> Expr:
    if isinstance(value, int):
        value = min(max(value, -2 * limits.EXTENT), 2 * limits.EXTENT)
        return scalar.maximum(size + value, floor) if value < 0 else const(value)
    bound = as_integer(value, "a slice bound")
    message = "the slice bound {} is negative"
    current().check((bound >= 0) | scalar.eq(size, 0), BoundsError, message, bound, hint=_NO_WRAP)
    return bound


def _span(cut: builtins.slice, step: int, size: Expr) -> tuple[Expr, Expr]:
    """The first position of a slice, and its length."""
    if step > 0:
        start = ZERO if cut.start is None else _bound(cut.start, size, 0)
        length = room(size, start)
        if cut.stop is not None:
            length = scalar.minimum(scalar.maximum(_bound(cut.stop, size, 0) - start, 0), length)
    else:
        start = size - 1 if cut.start is None else scalar.minimum(_bound(cut.start, size, -1), size - 1)
        length = scalar.clamp(start - (-1 if cut.stop is None else _bound(cut.stop, size, -1)), 0, size.hi)
    if any(isinstance(bound, Expr | Array) and as_integer(bound, "").lo < 0 for bound in (cut.start, cut.stop)):
        length = scalar.minimum(length, size)  # an empty axis lets negative bounds pass
    return start, scalar.cdiv(length, abs(step))


def _sliced(axis: Axis, cut: builtins.slice) -> tuple[Axis, Expr, int]:
    step = 1 if cut.step is None else constant_integer(cut.step, "a slice's step")
    if step == 0:
        raise CompileError("a slice's step cannot be 0")
    step = min(max(step, -limits.EXTENT), limits.EXTENT)
    start, length = _span(cut, step, axis.extent)
    if axis.capacity is None:
        return Axis(length), start, step
    bounds = [bound for bound in (cut.start, cut.stop) if bound is not None]
    if all(isinstance(bound, int) for bound in bounds) and not (
        len(bounds) == 2 and (bounds[0] < 0) != (bounds[1] < 0)
    ):
        capacity = len(range(axis.capacity)[cut.start : cut.stop : step])
        if capacity == 1 or axis.stretches is FALSE:
            return Axis(length, capacity), start, step
        return Axis(_span(cut, step, axis.size)[1], capacity, axis.stretches), start, step
    return Axis(length, min(axis.capacity, length.hi)), start, step


def region(x: Array, key: Value) -> Array:
    """The view that a subscript selects, even if it is one element."""
    parts = list(key) if isinstance(key, tuple) else [key]
    taken = sum(part is not None and part is not ... for part in parts)
    dots = [at for at, part in enumerate(parts) if part is ...]
    if taken > x.rank or len(dots) > 1:
        raise ShapeError("a subscript can have only one ..." if dots[1:] else f"{taken} indices for {describe(x)}")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [builtins.slice(None)] * (x.rank - taken)
    axes: list[Axis] = []
    indices: list[Expr] = []
    for part in parts:
        if len(axes) > limits.RANK:
            break
        if part is None:
            axes.append(unit(x.is_tile))
        elif isinstance(part, builtins.slice):
            axis, start, step = _sliced(x.axes[len(indices)], part)
            indices.append(start + AXES[len(axes)] * step)
            axes.append(axis)
        elif isinstance(part, bool | list) or (isinstance(part, Array) and part.rank):
            hint = "use tg.gather to read by an array of indices, or tg.where for a mask"
            raise CompileError(f"{describe(part)} cannot be this subscript: only x[rows] takes an array, to read", hint)
        else:
            indices.append(checked_index(part, x.extents[len(indices)], len(indices), wraps=True))
    return x.viewed(axes, indices)


def subscript(x: Array, key: Value) -> Value:
    """`x[key]`: a view of a tensor, a value of a tile, or a scalar if every axis has an index."""
    if isinstance(key, Array) and key.rank:
        return gather_row(x, key)
    part = region(x, key)
    keeps = any(item is ... for item in (key if isinstance(key, tuple) else [key]))
    return part if part.rank or keeps else plain(as_scalar(part))


def converted(value: Value, dtype: DType, action: str) -> Value:
    """Checks that `value` may become `dtype` without a cast."""
    own = value.dtype if isinstance(value, Array) else dtype
    if own is not dtype and (dtype is bool_ or (own.is_float and not dtype.is_float)):
        raise DTypeError(f"cannot {action} {own} values as {dtype}", f"use tg.cast(value, tg.{dtype})")
    return value


def write_to(target: Array, value: Value) -> None:
    """Writes a scalar or an array, which broadcasts, to all of `target`."""
    builder = current()
    for buffer in target.expr.buffers & builder.read_only.keys():
        raise BorrowError(*builder.read_only[buffer])
    if isinstance(converted(value, target.dtype, "store"), Array):
        expr = scalar.cast(spread_into(value, target.axes), target.dtype)
    else:
        expr = arrays.fill(target.extents, number_as(value, target.dtype))
    builder.emit(Store(target.expr, builder.hold(scalar.cast(expr, target.expr.dtype))))


def assign(x: Array, key: Value, value: Value) -> Array:
    """`x[key] = value`. A tensor is written, and returned; a tile gives a changed copy."""
    if not x.is_tile:
        write_to(region(x, key), value)
        return x
    copy = result(x.expr, x.dtype, x.axes, True)
    write_to(region(tensor(copy.expr, x.dtype), key), value)
    return copy


def _window(offsets: Value, sizes: list[Value]) -> tuple[builtins.slice, ...]:
    starts = [as_integer(offset, "an offset") for offset in items(offsets, "the offsets")]
    if len(starts) != len(sizes):
        raise ShapeError(f"{len(starts)} offsets do not go with {len(sizes)} sizes", "give one of each for each axis")
    return tuple(builtins.slice(start, start + as_integer(size, "a size")) for start, size in zip(starts, sizes))


@operator
def slice(x: Value, offsets: Value, shape: Value) -> Array:
    """`x[offset : offset + size]` along each axis."""
    return region(array(x), _window(offsets, items(shape, "the shape")))


@operator
def assemble(dst: Value, src: Value, offsets: Value) -> Array:
    """`dst[offset : offset + size] = src` along each axis. Writes into a tensor; gives a changed copy of a tile."""
    return assign(array(dst), _window(offsets, list(array(src).extents)), src)


def _element(x: Array, index: Value) -> Array:
    parts = items(index, "the index")
    if len(parts) != x.rank:
        raise ShapeError(f"an element of {describe(x)} has {x.rank} indices, not {len(parts)}")
    return x.viewed([], [checked_index(part, size, k) for k, (part, size) in enumerate(zip(parts, x.extents))])


@operator
def read(x: Value, index: Value) -> Value:
    """One element, as a scalar."""
    return plain(as_scalar(_element(array(x), index)))


@operator
def write(x: Value, index: Value, value: Value) -> None:
    """Writes one element of a tensor."""
    write_to(_element(writable(x), index), value)


def writable(value: Value) -> Array:
    if (x := array(value, "the destination")).is_tile:
        raise DTypeError(
            "the destination must be a tensor: a tile is a value",
            "check the order of the arguments; tg.assemble changes a copy of a tile",
        )
    return x


@operator
def dim(x: Value, axis: Value) -> Value:
    """`x.shape[axis]`."""
    return plain(array(x).extents[axis_number(x, axis)])
