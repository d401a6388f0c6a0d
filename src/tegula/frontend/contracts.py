"""Holds values to the annotations of the function that takes or returns them."""

from __future__ import annotations

from typing import Any

from tegula.catalog.indexing import converted
from tegula.catalog.values import Array, Value, as_scalar, braces, describe, is_scalar, plain, result
from tegula.frontend.arguments import item_annotations, reading
from tegula.frontend.objects import refilled
from tegula.ir import scalar
from tegula.ir.builder import current
from tegula.ir.expr import TRUE, Expr, const
from tegula.types.annotations import Tensor
from tegula.types.dtypes import f64
from tegula.types.errors import DTypeError, ShapeError


def conform(value: Value, annotation: Any, name: str, sizes: dict[str, Expr], is_result: bool) -> Value:
    """Checks `value`. A result converts to the declared dtype. `sizes` gains the symbolic names that are new."""
    wanted = reading(annotation, value)
    if wanted.base is float and is_scalar(value):
        return plain(scalar.cast(as_scalar(value), f64))
    if wanted.base in (int, float, bool) and isinstance(value, Array) and is_result:
        return conform(plain(as_scalar(value, name)), annotation, name, sizes, is_result)
    if isinstance(value, tuple | list) and is_result and wanted.base is not Tensor:
        hints = item_annotations(wanted.base, len(value))
        return refilled(value, [conform(item, hint, name, sizes, True) for item, hint in zip(value, hints)])
    if wanted.base is not Tensor:
        return value
    if not isinstance(value, Array):
        raise DTypeError(f"{name} must be a tensor, not {describe(value)}", "change the value or the annotation")
    if wanted.shape is not None:
        _check_shape(value, wanted.shape, name, sizes)
    dtype = wanted.dtype or value.dtype
    if dtype is not value.dtype and not is_result:
        raise DTypeError(f"{name} must be {dtype}, not {value.dtype}", "convert it with tg.cast")
    if is_result and wanted.dtype and (dtype is not value.dtype or dtype is not value.expr.dtype):
        converted(value, dtype, "return")
        return result(scalar.cast(value.expr, dtype), dtype, value.axes, value.is_tile)
    return value


def _check_shape(x: Array, dims: tuple[int | str, ...], name: str, sizes: dict[str, Expr]) -> None:
    if len(dims) != x.rank:
        raise ShapeError(f"{name} must have the shape {list(dims)}, but it is {describe(x)}")
    wanted = [const(dim) if isinstance(dim, int) else sizes.setdefault(dim, size) for dim, size in zip(dims, x.extents)]
    agree = TRUE
    for size, expected in zip(x.extents, wanted):
        agree &= scalar.eq(size, expected)
    message = f"{name} must have the shape {braces(dims)}, not {braces(dims)}"
    current().check(agree, ShapeError, message, *wanted, *x.extents, hint=f"the annotation says {list(dims)}")
