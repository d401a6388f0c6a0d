"""Typed pointers. Each remembers the memory that it came from, and no access through it can leave that."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tegula.catalog import indexing, shapes
from tegula.catalog.formats import repacked
from tegula.catalog.values import Array, Value, as_dtype, as_integer, as_scalar, braces, plain, tensor
from tegula.ir import arrays, polynomial, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, ONE, ZERO, Expr, Shape
from tegula.pto.bridge import called, expect, instruction, require_scope
from tegula.types.dtypes import DType, f64, i64
from tegula.types.errors import BoundsError, DTypeError, ShapeError

__all__ = ["addptr", "castptr", "load_scalar", "store_scalar"]


@called("pointer")
class Pointer(NamedTuple):
    """A position, in elements, along the one axis of `memory`. As a tuple, it can be carried by loops and branches."""

    memory: Array
    offset: Value
    dtype: DType
    is_on_chip: bool = False


def as_pointer(value: Value) -> Pointer:
    """A pointer, or one to the start of a contiguous tensor."""
    if isinstance(value, Array) and not value.is_tile:
        return Pointer(_flattened(value), 0, value.dtype)
    hint = "pass a tensor, or use pto.tensor_view_addr or pto.tile_buf_addr"
    if (pointer := expect(value, Pointer, "the operand", hint)).is_on_chip:
        require_scope("a pointer into a tile buffer")
    return pointer


def _flattened(x: Array) -> Array:
    if x.expr.dtype is not x.dtype:
        raise DTypeError(f"this {x.dtype} value is not in memory yet", f"round it first with tg.cast(x, tg.{x.dtype})")
    if not arrays.is_memory(x.expr):  # it has been reinterpreted
        return shapes.reshape(x, [-1])
    root, indices = arrays.unview(x.expr)
    position, count = arrays.linear(indices, root.shape), scalar.product(x.extents)
    steps = [polynomial.coefficient(position, axis) or ZERO for axis in AXES[: x.rank]]
    is_contiguous = _has_no_gaps(x.extents, steps, 1)
    if root.op != "flat":
        is_contiguous &= _has_no_gaps(root.shape, arrays.members(root)[0].strides or (), x.dtype.size)
    hint = "pass the contiguous tensor that it is a view of, and give the strides to pto.make_tensor_view"
    current().check(is_contiguous | scalar.eq(count, 0), ShapeError, "a pointer needs a contiguous tensor", hint=hint)
    line = root if len(root.shape) == 1 else arrays.flat(root)
    return tensor(arrays.view(line, (count,), [arrays.at([position], [ZERO] * x.rank)[0] + AXES[0]]))


def _has_no_gaps(shape: Shape, strides: Shape | list[Expr], unit: int) -> Expr:
    dense = (step * unit for step in arrays.dense_strides(shape))
    each = (scalar.eq(stride, step) | (size <= 1) for size, stride, step in zip(shape, strides, dense))
    return scalar.every(each)


def check_reach(pointer: Pointer, shape: Shape, strides: Shape, what: str) -> None:
    """Checks that elements with these sizes and strides, none of them negative, lie in the pointer's memory."""
    start, (size,) = as_integer(pointer.offset, "an offset"), pointer.memory.extents
    may_wrap = start.hi + sum(n.hi * stride.hi for n, stride in zip(shape, strides)) > i64.high
    wide = functools.partial(scalar.cast, dtype=f64 if may_wrap else i64)  # f64 is exact for all that lies inside
    last = sum((wide(n - 1) * wide(stride) for n, stride in zip(shape, strides)), wide(start))
    fits = scalar.some([(start >= 0) & (last < wide(size)), *(scalar.eq(n, 0) for n in shape)])
    owner = "tile buffer" if pointer.is_on_chip else "tensor"
    message = (
        f"{what} of shape {braces(shape)} and strides {braces(strides)}, at element {{}}, overruns a {owner} of {{}}"
    )
    current().check(fits, BoundsError, message + " elements", *shape, *strides, start, size)


def elements(pointer: Pointer, shape: Shape, strides: Shape) -> Array:
    """The tensor at a pointer, which `check_reach` has passed."""
    position = sum((axis * stride for axis, stride in zip(AXES, strides)), as_integer(pointer.offset, "an offset"))
    return tensor(arrays.view(pointer.memory.expr, shape, [position]))


def run_at(pointer: Pointer, offset: Value, count: Expr) -> Array:
    """`count` consecutive elements, which are checked to exist."""
    check_reach(pointer := addptr(pointer, offset), (count,), (ONE,), "a vector")
    return elements(pointer, (count,), (ONE,))


@instruction
def addptr(pointer: Value, offset: Value) -> Pointer:
    """A pointer `offset` elements further on. It may point outside its memory, as long as it is not used there."""
    base = as_pointer(pointer)
    return base._replace(offset=plain(as_integer(base.offset, "an offset") + as_integer(offset, "the offset")))


@instruction
def castptr(pointer: Value, dtype: Value) -> Pointer:
    """The same address, as a pointer to another type. It must be a whole number of those from the memory's start."""
    base, target = as_pointer(pointer), as_dtype(dtype)
    offset, (size,) = as_integer(base.offset, "an offset"), base.memory.extents
    if (ratio := target.width // base.dtype.width) > 1:
        message = f"element {{}} of {base.dtype} is not aligned for {target}"
        hint = f"cast the pointer at a multiple of {ratio}"
        current().check(scalar.eq(offset % ratio, 0), BoundsError, message, offset, hint=hint)
        memory, offset = tensor(arrays.corner(base.memory.expr, (size // ratio * ratio,))), offset // ratio
    else:
        memory, offset = base.memory, offset * (base.dtype.width // target.width)
    return Pointer(repacked(memory, target), plain(offset), target, base.is_on_chip)


def element_at(pointer: Value, offset: Value) -> Array:
    """The tensor without axes at an offset, which is checked to exist."""
    at: Pointer = addptr(pointer, offset)
    return at.memory.viewed([], [indexing.checked_index(at.offset, at.memory.extents[0], 0)])


@instruction
def load_scalar(pointer: Value, offset: Value = 0) -> Value:
    """The element `offset` elements after a pointer, as a scalar."""
    return plain(as_scalar(element_at(pointer, offset)))


@instruction
def store_scalar(value: Value, pointer: Value, offset: Value = 0) -> None:
    """Writes a scalar `offset` elements after a pointer."""
    indexing.write_to(element_at(pointer, offset), plain(as_scalar(value, "the value")))
