"""What a program's names hold at compile time: Python constants, scalar expressions, tensors and tiles."""

from __future__ import annotations

import enum
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tegula.catalog.spaces import MOVES, Mem, route
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Shape, const
from tegula.ir.stmt import Let
from tegula.types import limits
from tegula.types.dtypes import DType, bool_, f64, i4, i64, is_dtype, u64
from tegula.types.errors import CompileError, DTypeError, NotConstantError, ShapeError
from tegula.types.static import Result

P = ParamSpec("P")
T = TypeVar("T")

Value = Any
"""Anything that a program can name."""


class Axis(NamedTuple):
    """An axis of a tensor, or with a `capacity`, of a tile. While it `stretches`, all of its capacity is valid."""

    size: Expr
    capacity: int | None = None
    stretches: Expr = FALSE

    @property
    def extent(self) -> Expr:
        return self.size if self.capacity is None else scalar.select(self.stretches, self.capacity, self.size)

    @property
    def is_unit(self) -> bool:
        """Whether it broadcasts, whatever the arguments are."""
        return self.capacity == 1 or (self.capacity is None and self.size.value == 1)

    def decide_unit(self) -> bool:
        """Whether it broadcasts, if need be by specialising on the arguments' sizes."""
        return self.is_unit or (self.capacity is None and bool(current().assumptions.decide(scalar.eq(self.size, 1))))


def fully_valid(capacity: int) -> Axis:
    return Axis(const(capacity), capacity)


def stretching(capacity: int) -> Axis:
    return Axis(const(capacity), capacity, FALSE if capacity == 1 else TRUE)


@dataclass(frozen=True, eq=False)
class Array:
    """A tensor, which is a view of memory, or a tile, which is a value.

    `expr` covers the valid region. Its dtype is f32 where `dtype` is a narrower float that has not been rounded yet.
    A tile that the program has placed has a `space`, and in `Mem.Acc` the value of an `AccPhase` as its `phase`.
    """

    expr: Expr
    dtype: DType
    axes: tuple[Axis, ...]
    is_tile: bool
    space: Mem | None = None
    phase: Expr = ZERO

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def extents(self) -> Shape:
        return extents(self.axes)

    def viewed(self, axes: Sequence[Axis], indices: Sequence[Expr]) -> Array:
        check_rank(len(axes))
        return replace(self, expr=arrays.view(self.expr, extents(axes), indices), axes=tuple(axes))


def require_length(axis: Axis, name: str) -> None:
    """Refuses an axis that can only ever stretch. In a loop that shows only at the end, so this is a check."""
    if axis.stretches is TRUE:
        message = f"{name} stretches, so it has no length of its own to reduce over"
        current().check(FALSE, CompileError, message, hint="give it one with tg.set_validshape")


def extents(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


def tensor(expr: Expr, dtype: DType | None = None) -> Array:
    return Array(expr, dtype or expr.dtype, tuple(map(Axis, expr.shape)), False)


def unit(is_tile: bool) -> Axis:
    return Axis(ONE, 1 if is_tile else None)


def result(expr: Expr, dtype: DType, axes: Sequence[Axis], is_tile: bool) -> Array:
    """Computes `expr` at this point of the program. With an axis that has no capacity, it is a tensor."""
    check_rank(len(axes))
    expr = scalar.cast(expr, dtype) if dtype is i4 else expr  # computed in i8, so it has yet to wrap
    if len(expr.shape) != len(axes):
        expr = arrays.view(expr, extents(axes), ())
    held = current().hold(expr)
    if is_tile and all(axis.capacity is not None for axis in axes):
        check_capacity([axis.capacity or 0 for axis in axes])
        return Array(held, dtype, tuple(axes), True)
    return tensor(held, dtype)


def require_space(x: Array, space: Mem, role: str = "an operand") -> None:
    """Checks that `x` is in `space` or one move away, and is not part of a phased accumulation."""
    if x.space is not None and x.space is not space and space not in MOVES[x.space]:
        raise CompileError(f"{role} must be in {space.name}, but it is in {x.space.name}", route(x.space, space))
    hint = "accumulate a Partial result further, and store a Final one with st_phase=tg.STPhase.Final"
    current().check(scalar.eq(x.phase, 0), CompileError, f"{role} is the result of a phased product", hint=hint)


OPERATORS: set[Callable[..., Value]] = set()


def operator(function: Callable[P, Value]) -> Callable[P, Result]:
    """Makes a function an operator: the statement that gives its result records its name and arguments.

    One whose result has no `space` has computed it on the vector unit, so that is where its operands must be.
    """
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[: code.co_argcount]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Value:
        body = current().regions[-1].body
        before = len(body)
        made = function(*args, **kwargs)
        last, results = body[-1] if len(body) > before else None, _arrays_among([made])
        operands = _arrays_among([*args, *kwargs.values()])
        if isinstance(made, Array) and isinstance(last, Let) and last.var in made.expr.free:
            given = (dict(zip(names, args)) | kwargs).items()
            options = {name: value for name, value in given if not _arrays_among([value])}
            last.composite = call.__name__, tuple(x.expr for x in operands), options
        if any(x.space is None for x in results):
            for x in operands:
                require_space(x, Mem.Vec)
        return made

    OPERATORS.add(call)
    return call


def named_operator(name: str, meaning: str, function: Callable[P, Value]) -> Callable[P, Result]:
    """An operator from a family of like ones, with its own name and docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return operator(function)


def _arrays_among(values: Sequence[Value]) -> list[Array]:
    groups = (value if isinstance(value, tuple | list) else [value] for value in values)
    return [x for group in groups for x in group if isinstance(x, Array)]


def describe(value: Value) -> str:
    """What a value is, in the user's terms."""
    if isinstance(value, Array):
        return f"a {value.rank}-d {value.dtype} {'tile' if value.is_tile else 'tensor'}"
    if isinstance(value, Expr):
        if value.value is not None:
            return repr(value.value)
        return f"a run-time {'float' if value.dtype.is_float else 'bool' if value.dtype is bool_ else 'int'}"
    if value is None or isinstance(value, int | float | DType):
        return "a huge integer" if isinstance(value, int) and value.bit_length() > 200 else repr(value)
    if isinstance(value, type):
        return f"the class {value.__name__}"
    noun = getattr(type(value), "NOUN", None) or type(value).__name__
    return f"an {noun}" if noun[0].lower() in "aeiou" else f"a {noun}"


def array(value: Value, role: str = "the operand") -> Array:
    if not isinstance(value, Array):
        raise DTypeError(f"{role} must be a tensor or a tile, not {describe(value)}")
    return value


def is_scalar(value: Value) -> bool:
    return isinstance(value, Expr | int | float)


def is_single(value: Value) -> bool:
    """Whether a value is a scalar, or an array without axes, which serves as one."""
    return is_scalar(value) or (isinstance(value, Array) and not value.rank)


def rounded(x: Array) -> Array:
    """With just the bits of its dtype, which arithmetic on narrow types does not keep to."""
    return x if x.expr.dtype is x.dtype else result(scalar.cast(x.expr, x.dtype), x.dtype, x.axes, x.is_tile)


def plain(expr: Expr) -> Value:
    """A scalar as a program holds it: a Python number if it is known."""
    if expr.value is not None:
        return bool(expr.value) if expr.dtype is bool_ else expr.value
    return current().let(expr) if expr.depth > 24 else expr  # keeps expressions shallow


def as_scalar(value: Value, role: str = "the operand") -> Expr:
    """A number, or an array of one element, as a bool, i64 or f64 expression."""
    if isinstance(value, Array) and all(axis.decide_unit() for axis in value.axes):
        require_space(value, Mem.Vec, "a tile whose element is read")
        current().check(scalar.eq(scalar.product(value.extents), 1), ShapeError, f"{role} is an empty tile")
        element = arrays.view(value.expr, (), [const(0)] * value.rank)
        element = current().let(element) if element.buffers else element
        if value.dtype is u64:
            current().check(element <= i64.high, DTypeError, "{} does not fit a scalar, which is an i64", element)
        return scalar.widened(element)
    if isinstance(value, Expr):
        return value
    if isinstance(value, float | bool):
        return const(value, f64 if isinstance(value, float) else bool_)
    if not isinstance(value, int):
        hint = "take one element with a subscript, or reduce it" if isinstance(value, Array) else None
        raise DTypeError(f"{role} must be a scalar, not {describe(value)}", hint)
    if not i64.low <= value <= i64.high:
        raise DTypeError(f"{describe(value)} does not fit a scalar, which is an i64", "write it as a float")
    return const(value)


def as_integer(value: Value, role: str) -> Expr:
    expr = as_scalar(value, role)
    if expr.dtype.is_float:
        raise DTypeError(f"{role} must be an integer, not {describe(value)}", "use // or int(...)")
    return scalar.cast(expr, i64)


def constant_integer(value: Value, role: str, hint: str = "pass it as a tg.Const[int] parameter") -> int:
    """An integer that is known at compile time. A dimension of an argument becomes one by being specialised on."""
    known = current().assumptions.fix(as_integer(value, role))
    if known is None:
        raise NotConstantError(f"{role} must be known at compile time", hint)
    return known


def constant_flag(value: Value, role: str) -> bool:
    """An integer is no flag: in `tg.sort(x, -1)` it is meant as an axis."""
    if isinstance(value, Expr | Array) and value.dtype is bool_:
        raise NotConstantError(f"{role} must be known at compile time", "pass it as a tg.Const[bool] parameter")
    if not isinstance(value, bool):
        raise DTypeError(f"{role} must be True or False, not {describe(value)}", "pass the other arguments by name")
    return value


def one_of(value: Value, choices: Iterable[T], role: str) -> T:
    """The value of a keyword that takes one of a few strings or members of an enum."""
    if value not in (known := list(choices)):
        shown = _spelled(value) if isinstance(value, str | enum.Enum) else describe(value)
        raise CompileError(f"{role} cannot be {shown}", f"use one of: {', '.join(map(_spelled, known))}")
    return known[known.index(value)]


def _spelled(choice: object) -> str:
    return f"tg.{choice}" if isinstance(choice, enum.Enum) else repr(choice)


def as_dtype(value: Value, hint: str | None = None) -> DType:
    if not (is_dtype(value) or isinstance(value, str | type)):
        raise DTypeError(f"expected an element type such as tg.f32, not {describe(value)}", hint)
    return DType(value)


def items(value: Value, role: str) -> list[Value]:
    """A shape, offsets or axes. A single number stands for a list of one."""
    if isinstance(value, tuple | list):
        return list(value)
    if not is_single(value):
        raise DTypeError(f"{role} must be a list or a tuple, not {describe(value)}")
    return [value]


def axis_number(x: Array, axis: Value) -> int:
    number = constant_integer(axis, "an axis")
    if not -x.rank <= number < x.rank:
        raise ShapeError(f"axis {number} does not exist in {describe(x)}")
    return number % x.rank


def axis_numbers(x: Array, axis: Value) -> Sequence[int]:
    """One axis, several, or with `None` all."""
    return range(x.rank) if axis is None else [axis_number(x, item) for item in items(axis, "axis")]


def check_rank(rank: int) -> None:
    if rank > limits.RANK:
        raise ShapeError(f"{rank} axes are more than the limit of {limits.RANK}", "merge some axes first")


def check_capacity(sizes: Sequence[int]) -> None:
    if math.prod(max(size, 1) for size in sizes) > limits.TILE_ELEMENTS:
        message = f"a tile of capacity {list(sizes)} has more than the limit of {limits.TILE_ELEMENTS} elements"
        raise CompileError(message, "use smaller tiles and a loop, or work on tensors")


def capacities(shape: Value) -> list[int]:
    """The shape of a new tile."""
    hint = "pass it as a tg.Const[int] parameter; for a tile like t, write t.capacity"
    sizes = [constant_integer(size, "a tile's shape", hint) for size in items(shape, "the shape")]
    if min(sizes, default=0) < 0:
        raise ShapeError(f"a tile cannot have the shape {sizes}", "sizes cannot be negative")
    check_rank(len(sizes))
    check_capacity(sizes)
    return sizes


def checked_sizes(shape: Value, role: str) -> Shape:
    """Run-time sizes, which are checked to be within the limits."""
    sizes = tuple(as_integer(size, role) for size in items(shape, role))
    check_rank(len(sizes))
    fits = scalar.every((size >= 0) & (size <= limits.EXTENT) for size in sizes)
    if math.prod(max(size.hi, 1) for size in sizes) > limits.EXTENT:
        count = functools.reduce(Expr.__mul__, [scalar.cast(size, f64) for size in sizes])
        fits &= count <= float(limits.EXTENT)
    hint = "sizes cannot be negative, and their product is at most 2**48"
    current().check(fits, ShapeError, f"{role} cannot be {braces(sizes)}", *sizes, hint=hint)
    return tuple(scalar.clamp(size, 0, limits.EXTENT) for size in sizes)


def tensor_sizes(shape: Value) -> Shape:
    """The same, for a new tensor. The compiler may then ask about the integer arguments in them."""
    sizes = checked_sizes(shape, "a tensor's shape")
    current().assumptions.take_as_sizes(sizes)
    return sizes


def braces(shape: Sequence[object]) -> str:
    """The place for a shape in a message."""
    return "[" + ", ".join(["{}"] * len(shape)) + "]"
