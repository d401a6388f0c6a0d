"""Views by subscript, single elements, and all writing to tensors."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Sequence

from tegula.catalog.broadcast import meet, number_as, spread_into
from tegula.catalog.gathering import check_indices, require_integers
from tegula.catalog.spaces import Mem
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    as_integer,
    as_scalar,
    axis_number,
    check_rank,
    constant_integer,
    describe,
    extents,
    items,
    operator,
    plain,
    require_space,
    result,
    tensor,
    unit,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, FALSE, ZERO, Expr, Var, const
from tegula.ir.paddings import room
from tegula.ir.stmt import Store, Update
from tegula.types import limits
from tegula.types.dtypes import DType, bool_, i64, u64
from tegula.types.errors import BorrowError, BoundsError, CompileError, DTypeError, ShapeError

_NO_WRAP = "only constant subscripts count from the end"
_OUTSIDE = "index {} is outside an axis of size {}", "indices do not wrap; tg.mscatter leaves some out"


def checked_index(value: Value, size: Expr, axis: int, wraps: bool = False) -> Expr:
    """A position along an axis, which is checked to exist."""
    given = as_integer(value, "an index")
    index = given + size if wraps and isinstance(value, int) and value < 0 else given
    message = f"index {{}} is outside axis {axis}, of size {{}}"
    hint = _NO_WRAP if given.lo < 0 and given.value is None else None
    current().check((index >= 0) & (index < size), BoundsError, message, given, size, hint=hint)
    return index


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


def spelled_out(x: Array, key: Value) -> list[Value]:
    """The parts of a subscript, with one for each axis of `x`, and no `...`."""
    parts = list(key) if isinstance(key, tuple) else [key]
    taken = sum(part is not None and part is not ... for part in parts)
    dots = [at for at, part in enumerate(parts) if part is ...]
    if taken > x.rank or len(dots) > 1:
        raise ShapeError("a subscript can have only one ..." if dots[1:] else f"{taken} indices for {describe(x)}")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [builtins.slice(None)] * (x.rank - taken)
    return parts


def region(x: Array, key: Value) -> Array:
    """The view that integers, slices, `None` and `...` select, even if it is one element."""
    axes: list[Axis] = []
    indices: list[Expr] = []
    for part in spelled_out(x, key):
        if len(axes) > limits.RANK:
            break
        if part is None:
            axes.append(unit(x.is_tile))
        elif isinstance(part, builtins.slice):
            axis, start, step = _sliced(x.axes[len(indices)], part)
            indices.append(start + AXES[len(axes)] * step)
            axes.append(axis)
        elif isinstance(part, bool) or (isinstance(part, Expr) and part.dtype is bool_):
            raise DTypeError(f"{describe(part)} cannot be a subscript", "convert it with int(...)")
        else:
            indices.append(checked_index(part, x.extents[len(indices)], len(indices), wraps=True))
    return x.viewed(axes, indices)


def converted(value: Value, dtype: DType, action: str) -> Value:
    """Checks that `value` may become `dtype` without a cast."""
    own = value.dtype if isinstance(value, Array) else dtype
    if own is not dtype and (dtype is bool_ or (own.is_float and not dtype.is_float)):
        raise DTypeError(f"cannot {action} {own} values as {dtype}", f"use tg.cast(value, tg.{dtype})")
    return value


def _written(target: Array, value: Value, axes: Sequence[Axis]) -> Expr:
    """What is to be written to `target`, which has to allow that."""
    for buffer in target.expr.buffers & (read_only := current().read_only).keys():
        raise BorrowError(*read_only[buffer])
    return _as_element_of(target, value, axes)


def _as_element_of(target: Array, value: Value, axes: Sequence[Axis]) -> Expr:
    """A scalar or an array, converted for `target`, and broadcast to `axes`."""
    if isinstance(converted(value, target.dtype, "store"), Array):
        expr = scalar.cast(spread_into(value, axes), target.dtype)
    else:
        expr = arrays.fill(extents(axes), number_as(value, target.dtype))
    return current().hold(scalar.cast(expr, target.expr.dtype))


def _update_kind(atomic: Value, dtype: DType) -> str | None:
    if atomic is not None and not (isinstance(atomic, str) and atomic in ("add", "max", "min")):
        given = repr(atomic) if isinstance(atomic, str) else describe(atomic)
        raise CompileError(f"atomic cannot be {given}", 'use "add", "max", "min" or None')
    return "max" if atomic == "add" and dtype is bool_ else atomic


def write_to(target: Array, value: Value, atomic: Value = None) -> None:
    """Writes a scalar or an array, which broadcasts, to all of `target`; or combines it with what is there."""
    kind, expr = _update_kind(atomic, target.dtype), _written(target, value, target.axes)
    current().emit(Update(target.expr, expr, kind) if kind else Store(target.expr, expr))


def _checked_indices(index: Array, size: Expr, mask: Value = None) -> Array:
    """Indices as i64, which are checked to lie within `size`. Where `mask` does not hold, they are -1 instead."""
    require_integers(index)
    wide = scalar.cast(index.expr, i64)
    if mask is None:
        check_indices(wide, size, _OUTSIDE)
        return result(scalar.maximum(wide, 0), i64, index.axes, index.is_tile)
    builder, chosen = current(), spread_into(mask, list(map(Axis, index.extents)))
    outside = (scalar.cast(wide, u64) >= scalar.cast(size, u64)) & chosen
    faults = scalar.select(outside, scalar.maximum(wide, i64.low + 1), i64.low)
    faults = builder.hold(arrays.view(faults, wide.shape, AXES[: len(faults.shape)]))
    worst = builder.hold(arrays.reduce("max", faults, tuple(range(index.rank))))
    fault = builder.let(arrays.view(worst, (), [ZERO] * index.rank))
    builder.check(scalar.eq(fault, i64.low), BoundsError, _OUTSIDE[0], fault, size, hint=_OUTSIDE[1])
    return result(scalar.select(chosen, scalar.maximum(wide, 0), -1), i64, index.axes, index.is_tile)


def _fitted(index: Array, value: Value, trailing: int = 0) -> Array:
    """Indices whose stretching axes have met those of `value`, which has `trailing` more axes after them."""
    axes = list(index.axes)
    theirs = value.axes[: max(value.rank - trailing, 0)] if isinstance(value, Array) else ()
    for back, other in enumerate(theirs[::-1][: index.rank], 1):
        if axes[-back].stretches is not FALSE and not other.is_unit:
            met = meet(axes[-back], other, broadcast=False)[0]
            axes[-back] = met._replace(size=scalar.minimum(met.size, axes[-back].extent))
    return index.viewed(axes, AXES[: index.rank])


def written_along(x: Array, index: Array, value: Value, axis: int) -> Array:
    """A copy of `x` with each element of `value` at the position along `axis` that `index` gives. Both broadcast."""
    index = _checked_indices(_fitted(index, value), x.extents[axis])
    axes = list(map(Axis, arrays.replaced(x.extents, axis, index.extents[axis])))
    expr = _as_element_of(x, value, axes)
    copy = result(x.expr, x.dtype, x.axes, x.is_tile)
    current().emit(Update(copy.expr, expr, None, spread_into(index, axes), axis))
    return copy


def write_rows(target: Array, rows: Array, value: Value, atomic: Value = None, mask: Value = None) -> None:
    """`target[rows] = value`, for the rows where `mask` holds."""
    size, kind = target.extents[axis_number(target, 0)], _update_kind(atomic, target.dtype)
    if not rows.rank:
        raise ShapeError("the rows must have at least one axis", "write x[row] = src for a single row")
    check_rank(rows.rank + target.rank - 1)
    rows = _checked_indices(_fitted(_fitted(rows, mask), value, target.rank - 1), size, mask)
    expr, index = _written(target, value, list(map(Axis, rows.extents + target.extents[1:]))), rows.expr
    shape = (scalar.product(rows.extents), *target.extents[1:])
    if rows.rank > 1:
        expr, index = arrays.view(arrays.flat(expr), shape, [arrays.linear(AXES, shape)]), arrays.flat(index)
    current().emit(Update(target.expr, expr, kind, arrays.view(index, shape, AXES[:1])))


def write_where(target: Array, mask: Array, value: Value) -> None:
    """Writes a scalar where `mask` holds. The other elements are written too, with what they held."""
    chosen = scalar.select(
        spread_into(mask, target.axes, "broadcast"), _written(target, value, target.axes), target.expr
    )
    current().emit(Store(target.expr, current().hold(chosen)))


def assigned(x: Array, value: Value) -> tuple[Array, Array]:
    """What `x` is once a part of it has been given `value`, and the tensor to write that to. A tile is copied."""
    if isinstance(value, Array) and not (x.space is value.space is Mem.Mat):
        require_space(value, Mem.Vec, "the value")
    if not x.is_tile:
        return x, x
    copy = dataclasses.replace(result(x.expr, x.dtype, x.axes, True), space=x.space, phase=x.phase)
    return copy, tensor(copy.expr, x.dtype)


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
    window = _window(offsets, list(array(src).extents))
    changed, target = assigned(array(dst), src)
    write_to(region(target, window), src)
    return changed


def element_at(x: Array, index: Value) -> Array:
    parts = items(index, "the index")
    if len(parts) != x.rank:
        raise ShapeError(f"an element of {describe(x)} has {x.rank} indices, not {len(parts)}")
    return x.viewed([], [checked_index(part, size, k) for k, (part, size) in enumerate(zip(parts, x.extents))])


@operator
def read(x: Value, index: Value) -> Value:
    """One element, as a scalar."""
    return plain(as_scalar(element_at(array(x), index)))


@operator
def write(x: Value, index: Value, value: Value, atomic: Value = None) -> Value:
    """Writes one element of a tensor.

    With `atomic` "add", "max" or "min", it combines `value` with the element in one indivisible step, which other
    blocks may take too, and returns what the element held before. NaN passes through "max" and "min". Scalars
    are i64, so the upper half of u64 comes back negative.
    """
    element = element_at(writable(x), index)
    if (kind := _update_kind(atomic, element.dtype)) is None:
        write_to(element, value)
        return None
    old = Var("old", element.expr.dtype)
    current().emit(Update(element.expr, _written(element, value, ()), kind, old=old))
    return plain(scalar.widened(old))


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
