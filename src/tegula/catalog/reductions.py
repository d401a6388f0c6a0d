"""Reductions. They see the valid region only, and an empty one gives their identity.

`row_*` reduce the last axis and `col_*` the first, which keeps size 1. On a tile they take a scratch `tmp_tile`, which
makes a sum or a product a binary tree: neighbours combine, then their results, and so on. That scratch needs half the
reduced axis, rounded up, and all of the others. An extreme is the same in any order, and takes any scratch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tegula.catalog.placement import check_scratch
from tegula.catalog.summation import combine_in_pairs, sum_in_sequence
from tegula.catalog.values import (
    Array,
    Value,
    array,
    axis_number,
    axis_numbers,
    constant_flag,
    named_operator,
    operator,
    require_length,
    result,
    unit,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, ONE, ZERO, Expr, const
from tegula.types import limits
from tegula.types.dtypes import DType, bool_, f32, i32, i64, u8
from tegula.types.errors import CompileError, ShapeError
from tegula.types.static import Result

_CACHED = 1 << 18  # elements that cost little to read twice
_STRETCHES = 32
_LONG = 16 * _STRETCHES**2  # an axis whose stretches overlap by a sixteenth at most


def _reduced_axes(x: Array, axis: Value) -> tuple[int, ...]:
    numbers = axis_numbers(x, axis)
    if len(set(numbers)) != len(numbers):
        raise ShapeError(f"an axis is repeated in {list(numbers)}")
    for number in numbers:
        require_length(x.axes[number], f"axis {number}")
    return tuple(sorted(numbers))


def _finish(x: Array, expr: Expr, dtype: DType, numbers: tuple[int, ...], keepdims: Value) -> Array:
    axes = [unit(x.is_tile) if k in numbers else axis for k, axis in enumerate(x.axes)]
    kept = result(expr, dtype, axes, x.is_tile)
    if constant_flag(keepdims, "keepdims"):
        return kept
    left = [k for k in range(x.rank) if k not in numbers]
    return kept.viewed([axes[k] for k in left], [AXES[left.index(k)] if k in left else ZERO for k in range(x.rank)])


def _combined(kind: str, x: Expr, numbers: tuple[int, ...]) -> Expr:
    return current().hold(arrays.reduce(kind, x, numbers)) if numbers else x


def _reduce(kind: str, value: Value, axis: Value, keepdims: Value) -> Array:
    x = array(value)
    numbers = _reduced_axes(x, axis)
    dtype = x.dtype if x.dtype.is_float or kind in ("max", "min") else x.dtype.accumulator
    if dtype is bool_:
        combined = _combined(kind, scalar.cast(x.expr, u8), numbers)
        return _finish(x, scalar.ne(combined, 0), dtype, numbers, keepdims)
    return _finish(x, _combined(kind, scalar.cast(x.expr, dtype.computed), numbers), dtype, numbers, keepdims)


def _first_extreme(kind: str, data: Expr, numbers: tuple[int, ...]) -> Expr:
    """The least position that holds the extreme, or a NaN: then the extreme is NaN too, and equals nothing."""
    shape = data.shape
    position = arrays.linear([AXES[k] for k in numbers], tuple(shape[k] for k in numbers))
    back = [ZERO if k in numbers else AXES[k] for k in range(len(shape))]
    extreme = arrays.view(_combined(kind, data, numbers), shape, back)
    found = scalar.eq(data, extreme) | scalar.ne(data, data) if data.dtype.is_float else scalar.eq(data, extreme)
    return _combined("min", scalar.select(found, scalar.cast(arrays.fill(shape, position), i32), i32.high), numbers)


def _first_extreme_by_stretches(kind: str, x: Expr, dtype: DType, numbers: tuple[int, ...], count: Expr) -> Expr:
    """The same, with the first of the axes cut into `count` stretches. Only the one that holds it is read twice.

    The stretches have one length, so they may overlap a little.
    """
    hold, axis, rank, size = current().hold, numbers[0], len(x.shape), x.shape[numbers[0]]
    step = ONE if count is size else size // count
    shape = *x.shape[:axis], count, size - step * (count - 1), *x.shape[axis + 1 :]
    cut = arrays.view(x, shape, [*AXES[:axis], AXES[axis] * step + AXES[axis + 1], *AXES[axis + 2 : rank + 1]])
    within = tuple(k + 1 for k in numbers)
    chosen = _first_extreme(kind, _combined(kind, scalar.cast(cut, dtype), within), (axis,))
    spread = [ZERO if k in (axis, *within) else AXES[k] for k in range(rank + 1)]
    index = arrays.view(hold(scalar.cast(chosen, i64)), arrays.replaced(shape, axis, ONE), spread)
    first = _first_extreme(kind, scalar.cast(hold(arrays.gather(cut, index, axis)), dtype), within)
    total = hold(chosen * scalar.cast(step * scalar.product(x.shape[k] for k in numbers[1:]), i32) + first)
    kept = tuple(ONE if k in numbers else n for k, n in enumerate(x.shape))
    return arrays.view(total, kept, [*AXES[:axis], ZERO, *AXES[axis:rank]])


def _stretches(x: Array, numbers: tuple[int, ...], count: Expr) -> tuple[tuple[int, ...], Expr] | None:
    """If the elements are too many to read twice: the axes from the one to cut on, and the number of stretches."""
    decide = current().assumptions.decide
    if x.rank == limits.RANK or not decide(count > _CACHED):
        return None
    numbers = tuple(itertools.dropwhile(lambda k: decide(scalar.eq(x.extents[k], 1)), numbers))
    if decide((size := x.extents[numbers[0]]) >= _LONG):
        return numbers, const(_STRETCHES)
    return (numbers, size) if decide(size > 1) else None


def _arg_reduce(kind: str, value: Value, axis: Value, keepdims: Value) -> Array:
    x = array(value)
    numbers, dtype = _reduced_axes(x, axis), u8 if x.dtype is bool_ else x.dtype.computed
    count = scalar.product(x.extents[k] for k in numbers)
    current().check(count <= i32.high, ShapeError, "{} elements are too many for an i32 index", count)
    if count.value is None and current().assumptions.decide(count <= 1):
        shape = tuple(ONE if k in numbers else size for k, size in enumerate(x.expr.shape))
        return _finish(x, scalar.cast(arrays.fill(shape, count - 1), i32), i32, numbers, keepdims)
    if cut := _stretches(x, numbers, count):
        return _finish(x, _first_extreme_by_stretches(kind, x.expr, dtype, *cut), i32, numbers, keepdims)
    first = _first_extreme(kind, scalar.cast(x.expr, dtype), numbers)
    return _finish(x, scalar.select(scalar.eq(first, i32.high), -1, first), i32, numbers, keepdims)


@operator
def sum(x: Value, axis: Value = None, keepdims: Value = False) -> Array:
    """The sum along an axis, several, or all. Floats add in f32 or wider; bool and narrow integers give i32."""
    return _reduce("add", x, axis, keepdims)


@operator
def prod(x: Value, axis: Value = None, keepdims: Value = False) -> Array:
    """The product along an axis, several, or all."""
    return _reduce("mul", x, axis, keepdims)


@operator
def amax(x: Value, axis: Value = None, keepdims: Value = False) -> Array:
    """The largest element. NaN passes through."""
    return _reduce("max", x, axis, keepdims)


@operator
def amin(x: Value, axis: Value = None, keepdims: Value = False) -> Array:
    """The smallest element. NaN passes through."""
    return _reduce("min", x, axis, keepdims)


@operator
def argmax(x: Value, axis: Value = None, keepdims: Value = False) -> Array:
    """The position of the first NaN or else the first largest element, as i32; -1 if there is none."""
    return _arg_reduce("max", x, axis, keepdims)


@operator
def argmin(x: Value, axis: Value = None, keepdims: Value = False) -> Array:
    """The position of the first NaN or else the first smallest element, as i32; -1 if there is none."""
    return _arg_reduce("min", x, axis, keepdims)


@operator
def mean(x: Value, axis: Value = None, keepdims: Value = False) -> Array:
    """The mean of the valid elements; NaN if there are none. Integers give f32."""
    numbers = _reduced_axes(array(x), axis)
    dtype = x.dtype if x.dtype.is_float else f32
    total = _combined("add", scalar.cast(x.expr, dtype.computed), numbers)
    count = scalar.cast(scalar.product(x.extents[k] for k in numbers), dtype.computed)
    return _finish(x, total / count, dtype, numbers, keepdims)


def _in_pairs(kind: str, x: Array, axis: int) -> Array:
    numbers = _reduced_axes(x, axis)
    if not x.dtype.is_float:  # integers give the same in any order
        return _reduce(kind, x, axis, True)
    return _finish(x, combine_in_pairs(kind, x.expr, numbers[0], x.dtype.computed), x.dtype, numbers, True)


def _with_scratch(kind: str, x: Array, axis: int, tmp_tile: Value) -> Array:
    number = axis_number(x, axis)
    check_scratch(tmp_tile, x, arrays.replaced(x.extents, number, scalar.cdiv(x.extents[number], 2)))
    return _in_pairs(kind, x, axis)


def _along(name: str, reduction: Callable[..., Array]) -> Callable[..., Result]:
    axis, kind = -1 if name.startswith("row") else 0, {"sum": "add", "prod": "mul"}.get(reduction.__name__)

    def function(x: Value, tmp_tile: Value = None) -> Array:
        if kind and tmp_tile is not None:
            return _with_scratch(kind, array(x), axis, tmp_tile)
        check_scratch(tmp_tile, x)
        return reduction(x, axis, True)

    return named_operator(name, f"`{reduction.__name__}` along the {'last' if axis else 'first'} axis.", function)


@operator
def col_sum(x: Value, tmp_tile: Value = None, *, is_binary: Value = False) -> Array:
    """Adds the rows one after another, first to last. `is_binary` selects the tree for a tensor.

    `sum(x, 0, keepdims=True)` may add in any order, so it fuses with what computes `x` and shares out long columns.
    """
    source = array(x)
    if constant_flag(is_binary, "is_binary") and source.is_tile:
        raise CompileError("col_sum takes is_binary= for tensors only", "for a tile, pass a scratch as tmp_tile")
    if tmp_tile is not None:
        return _with_scratch("add", source, 0, tmp_tile)
    if is_binary:
        return _in_pairs("add", source, 0)
    if not source.dtype.is_float:
        return sum(source, 0, True)
    numbers = _reduced_axes(source, 0)
    return _finish(source, sum_in_sequence(source.expr, source.dtype.computed), source.dtype, numbers, True)


row_sum = _along("row_sum", sum)
row_prod, col_prod = _along("row_prod", prod), _along("col_prod", prod)
row_max, col_max = _along("row_max", amax), _along("col_max", amax)
row_min, col_min = _along("row_min", amin), _along("col_min", amin)
row_argmax, col_argmax = _along("row_argmax", argmax), _along("col_argmax", argmax)
row_argmin, col_argmin = _along("row_argmin", argmin), _along("col_argmin", argmin)
