"""Applying the scales of MX data, alone or in a product."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tegula.catalog.broadcast import anywhere, meet
from tegula.catalog.formats import repacked
from tegula.catalog.mx_quantising import BLOCK, NAN_CODE, counted_in, is_by_rows, number_type
from tegula.catalog.products import matmul, matmul_acc
from tegula.catalog.spaces import Mem
from tegula.catalog.values import (
    Array,
    Value,
    array,
    as_dtype,
    braces,
    describe,
    extents,
    operator,
    require_space,
    result,
    rounded,
)
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import AXES, Expr
from tegula.ir.repeats import divided_view
from tegula.ir.stmt import Store
from tegula.types.dtypes import DType, bf16, f8e8m0, f32, f64, u8
from tegula.types.errors import DTypeError, ShapeError

_MODERATE = 17, 238  # the codes of scales at which every number of every format is a normal bf16


class _Scaled(NamedTuple):
    """Single numbers, and scales for blocks along their `axis`, which have been found to agree."""

    numbers: Array
    scales: Expr
    axis: int

    def each(self, by_block: Expr) -> Expr:
        """For each number, its block's element of an array."""
        shape = self.numbers.extents
        return divided_view(by_block, shape, AXES[: len(shape)], self.axis, BLOCK)

    def values(self, dtype: DType) -> Array:
        x, wide = self.numbers, f64 if dtype is f64 else f32
        exact = scalar.cast(x.expr, wide) * self.each(scalar.cast(self.scales, wide))
        return result(scalar.cast(exact, dtype), dtype, x.axes, x.is_tile)

    def has_extreme_scale(self) -> Expr:
        return anywhere(_is_extreme(self.scales))

    def has_extreme_value(self) -> Expr:
        """A block of zeros has the least scale, and does no harm."""
        return anywhere(_is_extreme(self.each(self.scales)) & scalar.ne(scalar.cast(self.numbers.expr, f32), 0))


def _is_extreme(scales: Expr) -> Expr:
    codes = scalar.bitcast(scales, u8)
    return (codes < _MODERATE[0]) | ((codes > _MODERATE[1]) & (codes < NAN_CODE))


def _scaled(data: Value, scales: Value, axis: int) -> _Scaled:
    x, factors = array(data, "MX data"), array(scales, "the scales")
    element = number_type(x.dtype)
    if factors.dtype is not f8e8m0:
        hint = "view raw exponents with tg.reinterpret_view(scales, tg.f8e8m0)"
        raise DTypeError(f"MX scales must be f8e8m0, not {factors.dtype}", hint)
    if x.rank != factors.rank or x.rank < -axis:
        raise ShapeError(f"{describe(factors)} cannot hold the scales of {describe(x)}", "give both the same axes")
    x, axis = x if element is x.dtype else repacked(x, element), x.rank + axis
    x = rounded(x)
    wanted = arrays.replaced(x.axes, axis, counted_in(x.axes[axis], BLOCK))
    joint, agree = zip(*(meet(own, other, broadcast=False) for own, other in zip(wanted, factors.axes)))
    message = f"data of shape {braces(wanted)} needs scales of shape {braces(wanted)}, not {braces(wanted)}"
    sizes, hint = (*x.extents, *extents(wanted), *factors.extents), "tg.quant_mx(b, axis=0) makes a right operand"
    current().check(scalar.every(agree), ShapeError, message, *sizes, hint=hint)
    numbers = replace(x, is_tile=x.is_tile or factors.is_tile).viewed(
        arrays.replaced(joint, axis, x.axes[axis]), AXES[: x.rank]
    )
    return _Scaled(numbers, arrays.corner(scalar.cast(factors.expr, f8e8m0), extents(joint)), axis)


@operator
def dequant_mx(data: Value, scales: Value, dtype: Value = f32, axis: Value = 1) -> Array:
    """Each number times its block's scale, rounded once to the float type `dtype`.

    `axis` is that of `quant_mx`. The result lies as the data does, so with `axis=0` it is `[K, N]`.
    """
    if not (target := as_dtype(dtype)).is_float:
        raise DTypeError(f"dequant_mx gives floats, not {target}", "convert its result with tg.cast")
    return _scaled(data, scales, -1 if is_by_rows(array(data), axis) else -2).values(target)


def _product(start: Array | None, a: Value, a_scales: Value, b: Value, b_scales: Value) -> Array:
    """Multiplies in bf16, which holds the operands exactly. In the rare case that it cannot, f64 does it again."""
    builder, operands = current(), (_scaled(a, a_scales, -1), _scaled(b, b_scales, -2))
    require_space(a, Mem.Left, "the left operand")
    require_space(b, Mem.Right, "the right operand")

    def multiply(dtype: DType) -> Array:
        left, right = (x.values(dtype) for x in operands)
        if start is None:
            return matmul(left, right)
        initial = result(scalar.cast(start.expr, dtype.accumulator), dtype.accumulator, start.axes, start.is_tile)
        return matmul_acc(initial, left, right)

    def correct() -> None:
        builder.emit(Store(made.expr, builder.hold(scalar.cast(multiply(f64).expr, f32))))

    def examine() -> None:
        builder.branch(operands[0].has_extreme_value() | operands[1].has_extreme_value(), correct)

    made = multiply(bf16)
    builder.branch(operands[0].has_extreme_scale() | operands[1].has_extreme_scale(), examine)
    return replace(made, space=Mem.Acc) if any(x and x.space for x in (start, a, a_scales, b, b_scales)) else made


@operator
def matmul_mx(a: Value, a_scales: Value, b: Value, b_scales: Value) -> Array:
    """The f32 product of MX operands: `a` is `[M, K]` with scales `[M, K/32]`, and `b` `[K, N]` with `[K/32, N]`.

    Each may have any format of `quant_mx`, and leading axes broadcast. Scales are applied exactly, even where a scaled
    element lies outside the range of f32.
    """
    return _product(None, a, a_scales, b, b_scales)


@operator
def matmul_mx_acc(acc: Value, a: Value, a_scales: Value, b: Value, b_scales: Value) -> Array:
    """`acc + matmul_mx(a, a_scales, b, b_scales)`."""
    if (start := array(acc, "the accumulator")).dtype is not f32:
        raise DTypeError(f"the accumulator must be f32, not {start.dtype}", "make it with tg.full(..., tg.f32)")
    require_space(start, Mem.Acc, "the accumulator")
    return _product(start, a, a_scales, b, b_scales)


@operator
def matmul_mx_bias(a: Value, a_scales: Value, b: Value, b_scales: Value, bias: Value) -> Array:
    """`matmul_mx(a, a_scales, b, b_scales) + bias`. The bias is a row of floats, or anything else that broadcasts."""
    if not (start := array(bias, "the bias")).dtype.is_float:
        raise DTypeError(f"the bias must hold floats, not {start.dtype}", "convert it with tg.cast")
    require_space(start, Mem.Bias, "the bias")
    return _product(start, a, a_scales, b, b_scales)
