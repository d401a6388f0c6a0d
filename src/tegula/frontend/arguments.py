"""Turns a call's arguments and captured values into compile-time values, patterns and the argument record."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tegula.catalog.formats import repacked
from tegula.catalog.values import Array, Value, tensor
from tegula.frontend.objects import Record, refilled
from tegula.frontend.patterns import (
    Capture,
    ConstPattern,
    Pattern,
    RecordPattern,
    ScalarPattern,
    SequencePattern,
    TensorInfo,
    TensorPattern,
)
from tegula.frontend.symbols import Symbols
from tegula.frontend.traits import laid_out, require_distinct
from tegula.ir.builder import Builder
from tegula.ir.expr import Buffer, Expr, Shape, Var, const
from tegula.types import limits
from tegula.types.annotations import (
    Declared,
    Passing,
    Tensor,
    declared,
    field_annotations,
    item_annotations,
    reading,
    reading_for_tensor,
    require_container,
)
from tegula.types.dtypes import bool_, f4e2m1x2, f64, i64, is_dtype
from tegula.types.errors import ArgumentError, DTypeError, ShapeError
from tegula.types.traits import Layout, TensorTrait, TPosition

Describe = Callable[[Any], TensorInfo | None]

SCALARS = {bool: bool_, int: i64, float: f64}
_WIDENING = tuple(SCALARS)  # each converts to those after it
_PLAIN = str | enum.Enum | ModuleType | TensorTrait | Layout
_LEAVES = 1 << 16
_DEPTH = 16
ROLLED = 3
"""A list of at least this many like items is read with one set of sizes and strides, so a loop over it can roll."""


def scalar_kind(value: Any) -> type | None:
    """`bool`, `int` or `float` for a Python or NumPy number."""
    if isinstance(value, enum.Enum):
        return None
    if isinstance(value, bool | np.bool_):
        return bool
    if isinstance(value, int | np.integer):
        return int
    if isinstance(value, np.generic) and type(value).__module__ == "ml_dtypes":
        return int if "int" in value.dtype.name else float
    return float if isinstance(value, float | np.floating) else None


class Arguments:
    """Reads arguments one by one. `sizes` holds the size for which each symbolic name stands."""

    def __init__(self, builder: Builder, describe_tensor: Describe) -> None:
        self.builder, self.describe = builder, describe_tensor
        self.record: list[Expr] = []
        self.params: list[Buffer] = []
        self.patterns: dict[Expr, TensorPattern] = {}
        self.captures: list[Capture] = []
        self.sizes: dict[str, Expr] = {}
        self.symbols = Symbols(builder)
        self.borrowed: dict[Buffer, str] = {}  # what cannot be given away, and its name
        self._named_by: dict[str, tuple[str, int | str]] = {}
        self._captured: dict[tuple[int, Any], Value] = {}
        self._twins: Iterator[Buffer] | None = None
        self._count = 0

    def capture(self, holder: Any, key: Any, is_item: bool, name: str) -> Value:
        """A value from outside the function. Each call fetches it again, and compares it."""
        if (id(holder), key) not in self._captured:
            value, pattern = self.read(name, holder[key] if is_item else getattr(holder, key), None, None)
            self.captures.append(Capture(holder, key, is_item, pattern))
            self._captured[id(holder), key] = value
        return self._captured[id(holder), key]

    def read(
        self, name: str, value: Any, annotation: Any, passing: Passing | None = Passing.READ, depth: int = 0
    ) -> tuple[Value, Pattern]:
        """One argument. `passing` is inherited from the container; it is `None` for a captured value."""
        self._count += 1
        if depth > _DEPTH or self._count > _LEAVES:
            message = f"{name.partition('[')[0]} nests more than {_DEPTH} deep, or holds more than {_LEAVES} values"
            raise ArgumentError(message, "pass the data as a tensor")
        wanted = reading(annotation, value)
        constant = passing in (Passing.CONST, None) or wanted.passing is Passing.CONST
        is_type = constant and declared(value).base is Tensor  # which `compile` would take for a tensor
        info, kind = None if is_type else self.describe(value), scalar_kind(value)
        wanted = reading_for_tensor(annotation, name, info.dtype, len(info.shape)) if info else wanted
        passing = passing if wanted.passing is Passing.READ or passing is None else wanted.passing
        number = wanted.base if wanted.base in _WIDENING else None
        require_container(wanted.base, type(value), name, "a tensor" if info else type(value).__name__)
        if info is not None:
            if number:
                raise DTypeError(f"{name} must be {number.__name__}, not a tensor", "pass a Python number")
            return self._tensor(name, info, wanted, passing)
        if wanted.base is Tensor:
            hint = "pass a NumPy array, or anything that speaks DLPack"
            raise DTypeError(f"{name} must be a tensor, not {type(value).__name__}", hint)
        if number and value is not None and kind not in _WIDENING[: _WIDENING.index(number) + 1]:
            message = f"{name} must be {number.__name__}, not {type(value).__name__}"
            raise DTypeError(message, "convert it, or change the annotation")
        if kind is not None:
            kind = number or kind
            if constant:
                if kind is float and isinstance(value, int) and abs(value) > sys.float_info.max:
                    raise DTypeError(f"{name} is too large for a float")
                return kind(value), ConstPattern(value)
            self.record.append(var := Var(name, SCALARS[kind]))
            if kind is int and abs(int(value)) <= limits.EXTENT:
                self.builder.assumptions.offer(var, int(value))
            return var, ScalarPattern(name, kind, number is not None, len(self.record) - 1)
        if isinstance(value, tuple | list):
            return self._sequence(name, value, wanted, passing, depth + 1)
        if _is_record(value):
            hints = field_annotations(value.__class__)
            read = {
                key: self.read(f"{name}.{key}", item, hints.get(key), passing, depth + 1)
                for key, item in _fields(value).items()
            }
            values, patterns = ({key: pair[side] for key, pair in read.items()} for side in (0, 1))
            return Record(type(value), values), RecordPattern(type(value), patterns)
        plain = value is None or callable(value) or is_dtype(value) or isinstance(value, _PLAIN)
        if not (constant or plain):
            hint = "pass tensors, numbers, tuples, lists or dataclasses, or declare the parameter as tg.Const"
            raise ArgumentError(f"{name} is a {type(value).__name__}, which compiled code cannot take", hint)
        return value, ConstPattern(value)

    def _sequence(
        self, name: str, items: Any, wanted: Declared, passing: Passing | None, depth: int
    ) -> tuple[Value, Pattern]:
        hints = item_annotations(wanted.base, len(items), name)
        if hasattr(items, "_fields"):
            hints = list(map(field_annotations(items.__class__).get, items._fields))
        shares = self._twins is None and len(items) >= ROLLED and all(hint == hints[0] for hint in hints)
        shares = shares and len({self._outline(item, depth) for item in items}) == 1
        start, read = len(self.params), []
        for position, (item, hint) in enumerate(zip(items, hints)):
            self._twins = iter(self.params[start:]) if shares and position else self._twins
            read.append(self.read(f"{name}[{position}]", item, hint, passing, depth))
        self._twins = None if shares else self._twins
        values = [value for value, _ in read]
        return refilled(items, values), SequencePattern(type(items), tuple(pattern for _, pattern in read))

    def _outline(self, value: Any, depth: int) -> object:
        """Equal for values whose tensors have the same types, shapes and strides."""
        self._count += 1
        held = value if isinstance(value, tuple | list) else _fields(value).values() if _is_record(value) else None
        if held is None or depth > _DEPTH or self._count > _LEAVES:
            return (info := self.describe(value)) and info._replace(misalignment=0)
        return type(value), *(self._outline(item, depth + 1) for item in held)

    def _tensor(self, name: str, info: TensorInfo, wanted: Declared, passing: Passing | None) -> tuple[Array, Pattern]:
        rank, trait = len(info.shape), wanted.trait
        if rank > limits.RANK:
            raise ShapeError(f"{name} has {rank} axes, more than the limit of {limits.RANK}", "reshape it first")
        if trait is None:
            _require_type(name, info, wanted)
        if self._twins is not None:
            twin = next(self._twins)
            shape, strides = twin.shape, twin.strides or ()
        elif trait is not None:
            shape, strides = self._fixed(name, info, trait)
        else:
            dims = wanted.shape if wanted.shape is not None else (None,) * rank
            shape = tuple(self._size(name, axis, dim, size) for axis, (dim, size) in enumerate(zip(dims, info.shape)))
            strides = tuple(Var(f"{name}.stride{axis}") for axis in range(rank))
            examples = enumerate(info.strides) if info.strides is not None else [(-1, info.dtype.size)][:rank]
            for axis, stride in examples:
                self.builder.assumptions.observe(strides[axis], stride)
        buffer = Buffer(name, info.dtype, shape, address := Var(f"{name}.address"), strides)
        self.builder.assumptions.observe(address, info.misalignment)
        pattern = TensorPattern(name, info.dtype, rank, passing is not None and passing.writes, len(self.record))
        self.patterns[buffer] = pattern
        self.record += [address, *shape, *strides]
        self.params.append(buffer)
        if passing is not Passing.OWNED:
            self.borrowed[buffer] = name
        if not pattern.mutable:
            hint = "declare the parameter as tg.Mut[...]" if passing else "pass it as a tg.Mut[...] parameter"
            self.builder.read_only[buffer] = f"cannot write to {name}, which is read-only", hint
        if trait is None:
            return repacked(tensor(buffer), f4e2m1x2) if wanted.dtype is f4e2m1x2 else tensor(buffer), pattern
        if pattern.mutable:
            require_distinct(trait.layout, name)
        return laid_out(self.symbols, tensor(buffer), trait, name), pattern

    def _fixed(self, name: str, info: TensorInfo, trait: TensorTrait) -> tuple[Shape, Shape]:
        """The shape and strides of an argument with a trait: constants, but for the length of flat storage."""
        layout, size = trait.layout, info.dtype.size
        if trait.position is not TPosition.GM:
            hint = "take a tg.GlobalTensor, and copy it to a tensor from tg.make_tensor"
            raise ArgumentError(f"{name} is a LocalTensor, which only compiled code can make and pass", hint)
        is_flat = len(info.shape) == 1 and info.shape != layout.shape
        steps = layout.stride if info.shape == layout.shape else (1,) * len(info.shape)
        strides = tuple(map(const, info.strides or [step * size for step in steps]))
        if is_flat and info.strides not in (None, (size,)):
            raise ShapeError(f"{name} must have {layout} or be contiguous, but it has gaps", "pass a copy")
        dims = [size if isinstance(size, int) and not is_flat else None for size in info.shape]
        return tuple(self._size(name, axis, *pair) for axis, pair in enumerate(zip(dims, info.shape))), strides

    def _size(self, name: str, axis: int, dim: int | str | None, size: int | str) -> Expr:
        if isinstance(dim, int):
            return const(dim)
        if isinstance(size, int) and size > limits.EXTENT:
            raise ShapeError(f"axis {axis} of {name} has size {size}, more than the limit of 2**48")
        dim = dim or (size if isinstance(size, str) else None)
        if dim in self.sizes:
            first, known = self._named_by[dim]
            if known != size:
                other = f"its axis {axis}" if name == first else name
                raise ShapeError(f"{dim} is {known} in {first}, but {size} in {other}", "one name stands for one size")
            return self.sizes[dim]
        var = Var(dim or f"{name}.size{axis}", lo=0, hi=limits.EXTENT)
        if isinstance(size, int):
            self.builder.assumptions.observe(var, size)
        if dim is not None:
            self.sizes[dim], self._named_by[dim] = var, (name, size)
            self.symbols.named.add(var)
        return var


def _require_type(name: str, info: TensorInfo, wanted: Declared) -> None:
    if not wanted.takes(info.dtype):
        raise DTypeError(f"{name} must be {wanted.dtype}, not {info.dtype}", "convert it, or change the annotation")
    if (dims := wanted.shape) is None:
        return
    if len(dims) != len(info.shape) or any(isinstance(dim, int) and dim != n for dim, n in zip(dims, info.shape)):
        message = f"{name} must have the shape {list(dims)}, not {list(info.shape)}"
        raise ShapeError(message, "reshape it, or change the annotation")


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
