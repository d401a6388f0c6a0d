"""Moving tiles to and from tensors, and changing what part of a tile is valid. All of a tensor is valid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tegula.catalog.broadcast import joint_dtype, number_as
from tegula.catalog.indexing import checked_index, writable, write_to
from tegula.catalog.phases import hand_over
from tegula.catalog.placement import first_space
from tegula.catalog.spaces import AccPhase, Mem, STPhase
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    as_integer,
    axis_numbers,
    braces,
    capacities,
    describe,
    extents,
    fully_valid,
    is_scalar,
    items,
    named_operator,
    one_of,
    operator,
    require_space,
    result,
    tensor,
    tensor_sizes,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, ONE, ZERO, Expr, const
from tegula.ir.paddings import padded, padded_box, room
from tegula.types.dtypes import i64
from tegula.types.errors import BoundsError, CompileError, DTypeError, ShapeError
from tegula.types.static import Result


def _origin(x: Array, offsets: Value, rank: int, may_be_negative: bool = False) -> tuple[Expr, list[Expr]]:
    """The last `rank` axes of `x`, at the leading offsets; and the offsets along those axes."""
    given = items(offsets, "the offsets")
    if len(given) != x.rank or rank > x.rank:
        message = f"{len(given)} offsets and a {rank}-d tile do not fit {describe(x)}"
        raise ShapeError(message, "give one offset for each axis of the tensor; the tile cannot have more axes")
    lead = x.rank - rank
    indices = [checked_index(offset, size, k) for k, (offset, size) in enumerate(zip(given[:lead], x.extents))]
    starts = [as_integer(offset, "an offset") for offset in given[lead:]]
    for k, start in enumerate(() if may_be_negative else starts, lead):
        hint = "offsets do not wrap; tg.load(..., pad=value) reads before the start"
        current().check(start >= 0, BoundsError, f"the offset {{}} along axis {k} is negative", start, hint=hint)
    return arrays.view(x.expr, x.extents[lead:], [*indices, *AXES[:rank]]), starts


@operator
def load(tensor: Value, offsets: Value, shape: Value, pad: Value = None, target_memory: Value = None) -> Array:
    """The tile `tensor[offset : offset + size]`, cut short at the edge, or filled with `pad` outside the tensor.

    If the tile has fewer axes than the tensor, the leading offsets are plain indices. `target_memory` may be `Vec` or
    `Mat`; without it, the tile goes wherever its uses need it.
    """
    space = first_space(target_memory, (Mem.Vec, Mem.Mat), "load")
    x, sizes = array(tensor, "the source"), capacities(shape)
    source, starts = _origin(x, offsets, len(sizes), pad is not None)
    if pad is None:
        valid = (scalar.minimum(room(n, start), size) for n, start, size in zip(source.shape, starts, sizes))
        expr = arrays.box(source, starts, tuple(valid))
    else:
        expr = padded_box(source, starts, tuple(map(const, sizes)), scalar.cast(number_as(pad, x.dtype), source.dtype))
    return replace(result(expr, x.dtype, [Axis(n, size) for n, size in zip(expr.shape, sizes)], True), space=space)


@operator
def store(
    tile: Value, offsets: Value, tensor: Value, atomic: Value = None, st_phase: Value = STPhase.Unspecified
) -> None:
    """Writes the valid region of `tile`, from `Vec` or `Acc`, at `offsets`, and stops at the tensor's edge.

    With `atomic` "add", "max" or "min", each element is combined with what is there in one indivisible step, and other
    blocks may do the same meanwhile. `st_phase=tg.STPhase.Final` stores the result of an `AccPhase.Final` product.
    """
    if is_scalar(tile):
        raise DTypeError(f"store takes a tile, not {describe(tile)}", "write one element with tensor[index] = value")
    value = array(tile, "the value to store")
    if one_of(st_phase, STPhase, "st_phase") is STPhase.Final:
        message, hint = "this tile is not the result of a Final product", "give its last product AccPhase.Final"
        current().check(scalar.eq(value.phase, AccPhase.Final.value), CompileError, message, hint=hint)
        hand_over(-1)
    else:
        require_space(value, Mem.Vec, "the tile to store")
    _store(value, offsets, writable(tensor), atomic)


def _store(tile: Array, offsets: Value, out: Array, atomic: Value) -> None:
    target, starts = _origin(out, offsets, tile.rank)
    shape = tuple(scalar.minimum(n, room(size, start)) for n, size, start in zip(tile.extents, target.shape, starts))
    value = tensor(arrays.corner(tile.expr, shape), tile.dtype)
    write_to(tensor(arrays.box(target, starts, shape), out.dtype), value, atomic)


def _filled(x: Array, value: Expr, axes: Sequence[Axis]) -> Expr:
    expr = scalar.cast(x.expr, value.dtype)
    for k in reversed(range(x.rank)):
        if axes[k].extent is not expr.shape[k]:
            expr = padded(expr, k, ZERO, axes[k].extent, value)
    return expr


@operator
def fillpad(tile: Value, value: Value, axis: Value = None) -> Array:
    """Fills what is not valid with `value`, along an axis, several or all, and makes it valid."""
    x = array(tile)
    chosen = axis_numbers(x, axis)
    return _fill(x, value, [_whole(own) if k in chosen else own for k, own in enumerate(x.axes)])


def _whole(axis: Axis) -> Axis:
    return axis if axis.capacity is None else fully_valid(axis.capacity)


def _fill(x: Array, value: Value, axes: Sequence[Axis]) -> Array:
    return result(_filled(x, scalar.cast(number_as(value, x.dtype), x.expr.dtype), axes), x.dtype, axes, x.is_tile)


@operator
def fillpad_expand(tile: Value, value: Value, shape: Value) -> Array:
    """`fillpad`, to a `shape` that is at least the capacity. An axis of capacity 1 broadcasts instead."""
    x = array(tile)
    axes = list(map(fully_valid, capacities(shape)) if x.is_tile else map(Axis, tensor_sizes(shape)))
    if len(axes) != x.rank:
        raise ShapeError(f"{len(axes)} sizes do not fit {describe(x)}", "give one size for each axis")
    own = [_whole(axis).size for axis in x.axes]
    fits = scalar.every(map(Expr.__le__, own, extents(axes)))
    message, hint = f"cannot expand {braces(own)} to {braces(axes)}", "no axis can shrink; slice it first"
    current().check(fits, ShapeError, message, *own, *extents(axes), hint=hint)
    spread, steps = zip(*map(_repeated, x.axes, axes)) if x.rank else ((), ())
    return _fill(x.viewed(spread, list(map(Expr.__mul__, AXES, steps))), value, axes)


def _repeated(old: Axis, new: Axis) -> tuple[Axis, Expr]:
    """An axis after broadcasting, and its step in the source. A tensor's size may turn out to be 1 only at run time."""
    if old.decide_unit():
        return new._replace(size=new.size * old.extent), ZERO
    if old.capacity is not None or current().assumptions.knows(old.size):
        return old, ONE
    is_long = scalar.ne(old.size, 1)
    return Axis(scalar.select(is_long, old.size, new.size)), scalar.cast(is_long, i64)


@operator
def set_validshape(tile: Value, shape: Value) -> Array:
    """Narrows the valid region to `shape`. Its axes no longer stretch. Of a tensor, this is the leading corner."""
    x = array(tile)
    sizes = [as_integer(size, "a valid size") for size in items(shape, "the valid shape")]
    if len(sizes) != x.rank:
        raise ShapeError(f"{len(sizes)} sizes do not fit {describe(x)}", "give one size for each axis")
    fits = scalar.every((n >= 0) & (n <= valid) for n, valid in zip(sizes, x.extents))
    message = f"the valid shape {braces(sizes)} does not lie within {braces(sizes)}"
    current().check(fits, ShapeError, message, *sizes, *x.extents, hint="it can only narrow; tg.fillpad widens")
    axes = [Axis(scalar.clamp(n, 0, _whole(own).size.hi), own.capacity) for n, own in zip(sizes, x.axes)]
    return x.viewed(axes, AXES[: x.rank])


def _partial(name: str, op: str) -> Callable[[Value, Value], Result]:
    def function(a: Value, b: Value) -> Array:
        x, y = array(a), array(b)
        if x.rank != y.rank:
            raise ShapeError(f"{name} needs operands of one rank, not {x.rank} and {y.rank}")
        inside, around = (scalar.every(map(order, x.extents, y.extents)) for order in (Expr.__le__, Expr.__ge__))
        message = f"neither valid shape contains the other: {braces(x.axes)} and {braces(y.axes)}"
        current().check(inside | around, ShapeError, message, *x.extents, *y.extents, hint="pad one with tg.fillpad")
        is_tile = x.is_tile and y.is_tile
        axes = [
            Axis(scalar.maximum(p.extent, q.extent), max(p.capacity or 0, q.capacity or 0) if is_tile else None)
            for p, q in zip(x.axes, y.axes)
        ]
        dtype = joint_dtype([x, y])
        combine = {"add": "or", "mul": "and"}.get(op, op) if dtype.kind == "b" else op
        operands = [scalar.cast(z.expr, dtype.computed) for z in (x, y)]
        common, whole = tuple(map(scalar.minimum, x.extents, y.extents)), extents(axes)
        expr = scalar.apply(combine, *(arrays.corner(z, common) for z in operands))
        for k in reversed(range(x.rank)):  # only the larger operand has anything beyond the common corner
            starts = arrays.replaced([ZERO] * x.rank, k, common[k])
            rests = [
                arrays.box(z, starts, (*common[:k], room(z.shape[k], common[k]), *whole[k + 1 :])) for z in operands
            ]
            expr = arrays.concat([expr, *rests], k, whole[k])
        return result(expr, dtype, axes, is_tile)

    meaning = f"`{op}` where both are valid, and the valid one elsewhere. One valid shape must contain the other."
    return named_operator(name, meaning, function)


part_add, part_mul = _partial("part_add", "add"), _partial("part_mul", "mul")
part_max, part_min = _partial("part_max", "max"), _partial("part_min", "min")
