"""Tegula: a tile language and compiler."""

# ruff: noqa: F401, F403
# mypy: implicit-reexport

from tegula import tensor, tile
from tegula.catalog import *
from tegula.catalog.tasks import TaskId
from tegula.runtime.jit import jit
from tegula.types.annotations import Const, Mut, Shape, Tensor
from tegula.types.dtypes import (
    DataType,
    DType,
    bf16,
    f8e4m3fn,
    f8e5m2,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from tegula.types.dtypes import bool_ as bool
from tegula.types.errors import (
    ArgumentError,
    AssertError,
    BorrowError,
    BoundsError,
    CompileError,
    DivisionError,
    DomainError,
    DTypeError,
    Error,
    InternalError,
    LoweringError,
    ResourceError,
    ShapeError,
)

BOOL = bool
INT8, INT16, INT32, INT64 = i8, i16, i32, i64
UINT8, UINT16, UINT32, UINT64 = u8, u16, u32, u64
FP16, BF16, FP32, FP64 = f16, bf16, f32, f64
FP8E4M3FN, FP8E5M2 = f8e4m3fn, f8e5m2
