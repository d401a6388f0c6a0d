"""Element types, and the rules by which they mix."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any, ClassVar

import numpy as np

from tegula.types.errors import DTypeError


class DType:
    """An element type. There is one object for each: `DType("float32") is f32`."""

    _known: ClassVar[dict[Any, DType]] = {}

    name: str
    kind: str  # "b"ool, "i"nt, "u"nsigned or "f"loat
    bits: int
    numpy_name: str
    low: int  # the range of an integer type or bool
    high: int

    def __new__(cls, name: object) -> DType:
        if isinstance(name, DType):
            return name
        with contextlib.suppress(KeyError, TypeError):
            key = np.dtype(name) if isinstance(name, type) else name
            if key not in cls._known and isinstance(key, np.dtype) and (named := cls._known[key.name]).numpy == key:
                cls._known[key] = named
            return cls._known[key]
        names = " ".join(dict.fromkeys(dtype.name for dtype in cls._known.values()))
        raise DTypeError(f"{name!r} is not an element type of Tegula", f"use one of: {names}")

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(self._library, self.numpy_name))
        return dtype

    @property
    def finfo(self) -> Any:
        """A float type's limits, as `np.finfo` gives them."""
        return self._library.finfo(self.numpy)

    @property
    def _library(self) -> Any:
        """`ml_dtypes` takes several times as long to import as NumPy, so it waits until one of its types is used."""
        return np if hasattr(np, self.numpy_name) else importlib.import_module("ml_dtypes")

    @property
    def size(self) -> int:
        """Bytes per element."""
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def computed(self) -> DType:
        """The type that arithmetic uses: f32 for the narrow floats."""
        return f32 if self.is_float and self.bits < 32 else self

    @property
    def accumulator(self) -> DType:
        """The type that sums and products of matrices use."""
        return self.computed if self.is_float or self.bits >= 32 else i32

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[type[DType], tuple[str]]:
        return DType, (self.name,)


def _define(name: str, kind: str, bits: int, numpy_name: str) -> DType:
    dtype = object.__new__(DType)
    dtype.name, dtype.kind, dtype.bits, dtype.numpy_name = name, kind, bits, numpy_name
    dtype.low = -(1 << dtype.bits - 1) if kind == "i" else 0
    dtype.high = 1 if kind == "b" else dtype.low + (1 << dtype.bits) - 1
    DType._known.update({name: dtype, numpy_name: dtype})
    return dtype


bool_ = _define("bool", "b", 8, "bool")
i8 = _define("i8", "i", 8, "int8")
i16 = _define("i16", "i", 16, "int16")
i32 = _define("i32", "i", 32, "int32")
i64 = _define("i64", "i", 64, "int64")
u8 = _define("u8", "u", 8, "uint8")
u16 = _define("u16", "u", 16, "uint16")
u32 = _define("u32", "u", 32, "uint32")
u64 = _define("u64", "u", 64, "uint64")
f16 = _define("f16", "f", 16, "float16")
bf16 = _define("bf16", "f", 16, "bfloat16")
f32 = _define("f32", "f", 32, "float32")
f64 = _define("f64", "f", 64, "float64")
f8e4m3fn = _define("f8e4m3fn", "f", 8, "float8_e4m3fn")
f8e5m2 = _define("f8e5m2", "f", 8, "float8_e5m2")


class DataType:
    """The element types under their C++ names."""

    kBool = bool_
    kInt8, kInt16, kInt32, kInt64 = i8, i16, i32, i64
    kUInt8, kUInt16, kUInt32, kUInt64 = u8, u16, u32, u64
    kFloat16, kBFloat16, kFloat32, kFloat64 = f16, bf16, f32, f64


def integer(bits: int, signed: bool = True) -> DType:
    """The integer type of a given width."""
    return DType(f"{'i' if signed else 'u'}{bits}")


def promote(a: DType, b: DType) -> DType:
    """The type of an operation on arrays of `a` and `b`, as in PyTorch, except that bf16 and f16 do not mix."""
    if a is b:
        return a
    low, high = sorted((a, b), key=lambda dtype: (dtype.is_float, dtype.kind != "b", dtype.bits, dtype.kind != "u"))
    if high.is_float:
        mixes = not any(t.is_float and t.bits == 8 for t in (a, b)) and (low.kind, low.bits) != ("f", high.bits)
    else:
        mixes = not any(t.kind == "u" and t.bits > 8 for t in (a, b))
    if not mixes:
        raise DTypeError(f"{a} and {b} have no common type", "convert one operand with tg.cast")
    return i16 if (low, high) == (u8, i8) else high
