"""What a signature can say: tensor types, borrows and compile-time constants."""

from __future__ import annotations

import enum
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

from tegula.types.dtypes import DType
from tegula.types.errors import ShapeError

T = TypeVar("T")


class Passing(enum.Enum):
    """How a parameter is passed."""

    READ = enum.auto()
    MUT = enum.auto()
    CONST = enum.auto()


Mut = Annotated[T, Passing.MUT]
Const = Annotated[T, Passing.CONST]


class Shape:
    """The dimensions of a tensor type: sizes, or names that stand for one size throughout a call."""

    def __init__(self, *dims: int | str) -> None:
        for dim in dims:
            if not (isinstance(dim, str) or (type(dim) is int and dim >= 0)):
                raise ShapeError(f"{dim!r} is not a dimension", "use a non-negative integer or a name")
        self.dims = dims

    def __repr__(self) -> str:
        return f"Shape{self.dims}"


class Tensor:
    """`Tensor[dtype, shape]`, `Tensor[dtype]` or bare `Tensor`: an array of any framework, with any strides."""

    def __class_getitem__(cls, item: Any) -> Any:
        dtype, *shape = item if isinstance(item, tuple) else (item,)
        if not shape:
            return Annotated[cls, DType(dtype)]
        if len(shape) > 1 or not isinstance(shape[0], tuple | list):
            raise ShapeError("a tensor type's shape is one tuple", 'write tg.Tensor[tg.f32, ("M", 4)], or (4,)')
        return Annotated[cls, DType(dtype), Shape(*shape[0])]


class Declared(NamedTuple):
    """An annotation, taken apart. What it leaves open is `None`."""

    base: Any
    passing: Passing
    dtype: DType | None
    shape: tuple[int | str, ...] | None


def declared(annotation: Any) -> Declared:
    """Reads an annotation."""
    base, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    passing = next((mark for mark in marks if isinstance(mark, Passing)), Passing.READ)
    dtype = next((mark for mark in marks if isinstance(mark, DType)), None)
    shape = next((mark.dims for mark in marks if isinstance(mark, Shape)), None)
    return Declared(base, passing, dtype, shape)
