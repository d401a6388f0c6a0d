"""Holds values to the annotations of the function that takes or returns them."""

from __future__ import annotations

from collections.abc import Callable

from tegula.catalog.formats import repacked
from tegula.catalog.indexing import converted
from tegula.catalog.values import Array, Value, as_scalar, braces, describe, is_scalar, plain, result
from tegula.frontend.objects import Record, Unusable, class_of, parts, with_parts
from tegula.frontend.symbols import Symbols
from tegula.frontend.traits import laid_out, rearranged
from tegula.ir import scalar
from tegula.ir.expr import Expr, const
from tegula.types.annotations import (
    Declared,
    Passing,
    Tensor,
    field_annotations,
    has_fields,
    is_sequence,
    item_annotations,
    reading,
    reading_for_tensor,
    require_container,
)
from tegula.types.dtypes import f4e2m1x2, f64, u8
from tegula.types.errors import DTypeError, ShapeError

Visit = Callable[[str, Value, Declared], Value]

_NUMBERS = (bool, int, float)


def mapped(visit: Visit, name: str, value: Value, annotation: object, passing: Passing = Passing.READ) -> Value:
    """`value`, with each part that has an annotation of its own replaced by what `visit` makes of it."""
    if isinstance(value, Array):
        wanted = reading_for_tensor(annotation, name, value.dtype, value.rank)
    else:
        wanted = reading(annotation, value)
    wanted = wanted._replace(passing=passing) if wanted.passing is Passing.READ else wanted
    held, is_container = parts(value), is_sequence(wanted.base) or has_fields(wanted.base)
    if isinstance(value, Unusable):
        return value
    cls = class_of(value)
    if is_container:
        require_container(wanted.base, cls, name, describe(value))
    if held is None or wanted.base is Tensor or not (is_container or wanted.passing.writes):
        return visit(name, value, wanted)
    if fields := value.fields if isinstance(value, Record) else getattr(value, "_fields", ()):
        known = field_annotations(cls)
        hints = {f"{name}.{field}": known.get(field) for field in fields}
    else:
        hints = {f"{name}[{at}]": hint for at, hint in enumerate(item_annotations(wanted.base, len(held), name))}
    made = [mapped(visit, key, item, hint, wanted.passing) for item, (key, hint) in zip(held, hints.items())]
    return with_parts(value, held, made)


class Contract:
    """The annotations of one call. `sizes` holds the size for which each symbolic name has stood so far."""

    def __init__(self, symbols: Symbols, sizes: dict[str, Expr]) -> None:
        self.symbols, self.sizes = symbols, dict(sizes)

    def argument(self, name: str, value: Value, wanted: Declared) -> Value:
        _require_number(name, value, wanted)
        if wanted.trait is not None:
            return laid_out(self.symbols, value, wanted.trait, name)
        if wanted.dtype is f4e2m1x2 and isinstance(value, Array) and value.dtype is u8:
            value = repacked(value, f4e2m1x2)
        value = self._shaped(name, value, wanted)
        if wanted.base is Tensor and wanted.dtype not in (None, value.dtype):
            raise DTypeError(f"{name} must be {wanted.dtype}, not {value.dtype}", "convert it with tg.cast")
        return value

    def result(self, name: str, value: Value, wanted: Declared) -> Value:
        """Unlike an argument, it converts to the declared dtype and layout."""
        if wanted.base in _NUMBERS and isinstance(value, Array):
            value = plain(as_scalar(value, name))
        _require_number(name, value, wanted)
        value, dtype = self._shaped(name, value, wanted), wanted.dtype
        if wanted.base is Tensor and dtype and (dtype is not value.dtype or dtype is not value.expr.dtype):
            converted(value, dtype, "return")
            value = result(scalar.cast(value.expr, dtype), dtype, value.axes, value.is_tile)
        return value if wanted.trait is None else rearranged(self.symbols, value, wanted.trait)

    def _shaped(self, name: str, value: Value, wanted: Declared) -> Value:
        if wanted.base is float and is_scalar(value):
            return plain(scalar.cast(as_scalar(value), f64))
        if wanted.base is not Tensor:
            return value
        if not isinstance(value, Array):
            raise DTypeError(f"{name} must be a tensor, not {describe(value)}", "change the value or the annotation")
        if (dims := wanted.shape) is None:
            return value
        if len(dims) != value.rank:
            raise ShapeError(f"{name} must have the shape {list(dims)}, but it is {describe(value)}")
        sizes = [
            const(dim) if isinstance(dim, int) else self.sizes.setdefault(dim, size)
            for dim, size in zip(dims, value.extents)
        ]
        agree = scalar.every(map(scalar.eq, value.extents, sizes))
        message = f"{name} must have the shape {braces(dims)}, not {braces(dims)}"
        self.symbols.require(agree, message, *sizes, *value.extents, hint=f"the annotation says {list(dims)}")
        return value


def _require_number(name: str, value: Value, wanted: Declared) -> None:
    if wanted.base in _NUMBERS and value is not None and not _is_number(value, wanted.base):
        message = f"{name} must be {wanted.base.__name__}, not {describe(value)}"
        raise DTypeError(message, "convert it, or change the annotation")


def _is_number(value: Value, kind: type) -> bool:
    """Whether a value is a number of this kind. An array of one element counts."""
    if isinstance(value, Array) and not all(axis.is_unit for axis in value.axes):
        return False
    if isinstance(value, Array | Expr):
        return kind is float or not value.dtype.is_float
    return isinstance(value, int) or (isinstance(value, float) and kind is float)
