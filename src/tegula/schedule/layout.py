"""Where arrays lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.accesses import everywhere, reached, varies
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import AXES, ZERO, Buffer, Expr, Shape, const
from tegula.ir.paddings import padded_memory
from tegula.ir.repeats import moving, undivided
from tegula.schedule.machine import Machine
from tegula.types.dtypes import DType, f64, i64

LINE = 64  # bytes of a cache line
TOO_MUCH = 1 << 60  # bytes
STREAMS = 8  # runs of memory that a core reads fastest side by side
FEW = 4  # elements in a short step, or in a row that is too short to be worth a whole register
_SHORT_ROW = 1024  # bytes, which are too few for the processor to start prefetching
_FIXED_PITCH = 512  # a scratch axis that cannot be longer gets all this room, so that its stride is a constant
_FIXED_ELEMENTS = 1 << 17


class Memory(NamedTuple):
    """An array's first element is `offset` bytes past `base`.

    In scratch memory the axis `padded` has room for whole vectors, so the last one needs no mask.
    """

    base: Expr
    offset: Expr
    strides: Shape
    padded: int | None = None

    def at(self, index: Shape) -> Expr:
        return sum((position * stride for position, stride in zip(index, self.strides)), self.offset)


def dense_strides(dtype: DType, shape: Shape) -> Shape:
    return tuple(stride * dtype.size for stride in arrays.dense_strides(shape))


def result_word(base: Expr, result: Buffer) -> Expr:
    """A result's address as the runtime is told it: if it has strides, plus 1 more than its innermost axis."""
    dense = [axis for axis, stride in enumerate(result.strides or ()) if stride.value == result.dtype.size]
    return base + (max(dense, default=-1) + 1)


def round_up(size: Expr, multiple: int) -> Expr:
    return scalar.cdiv(size, multiple) * multiple


def doublings(count: Expr) -> Expr:
    """How often 1 has to double to reach `count`. It is read from the exponent of a float."""
    exponent = scalar.bitcast(scalar.cast(scalar.maximum(count, 1) * 2 - 1, f64), i64) >> 52
    return scalar.clamp(exponent - 1023, 0, max(count.hi - 1, 0).bit_length())


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size.hi > 1]


def last_long_axis(shape: Shape) -> int | None:
    return max(long_axes(shape), default=None)


def room(shape: Shape, multiples: dict[int, int]) -> Shape:
    """The shape of a scratch array's memory: each size rounded up, and constant where that wastes little."""
    sizes, elements = list(shape), 1
    for axis, size in reversed(list(enumerate(shape))):
        elements *= size.hi
        if size.hi > _FIXED_PITCH or elements > _FIXED_ELEMENTS:
            break
        sizes[axis] = const(size.hi)
    return tuple(round_up(size, multiples.get(axis, 1)) for axis, size in enumerate(sizes))


def byte_size(dtype: DType, shape: Shape) -> Expr:
    """The bytes of a dense array, or more than any machine has if that number overflows."""
    size = scalar.product(shape) * dtype.size
    if polynomial.is_exact(size) and 0 <= size.lo <= size.hi < TOO_MUCH:
        return size
    estimate = const(dtype.size, f64)
    for extent in shape:
        estimate *= scalar.cast(extent, f64)
    return scalar.select(estimate < float(TOO_MUCH), size, TOO_MUCH)


def step_kind(step: Expr, dtype: DType, assumptions: Assumptions) -> str:
    """What a step in bytes from lane to lane is: "dense", "same", "strided", or "unknown" until run time."""
    if step is ZERO:
        return "same"
    dense = assumptions.decide(scalar.eq(step, dtype.size))
    if dense is None:
        return "unknown"
    return "dense" if dense else "same" if assumptions.decide(scalar.eq(step, 0)) else "strided"


def is_short_step(step: Expr, dtype: DType, assumptions: Assumptions) -> bool:
    """Whether so few elements lie between two lanes that it pays to take them into registers as well."""
    most = FEW * max(dtype.size, 2)
    return bool(assumptions.decide(scalar.eq(step % dtype.size, 0) & (scalar.apply("abs", step) <= most)))


def _step(x: Expr, axis: int) -> tuple[Expr | None, DType]:
    """The bytes of a step along an axis of `x`, if they are regular, in the largest array that it reads."""
    reads = [(part, access.position) for part, access in reached(x, everywhere(x.shape)) if arrays.is_source(part)]
    if not reads:
        return ZERO, x.dtype
    source, index = max(reads, key=lambda read: sum(bool(moving(entry)) for entry in read[1]))
    strides = arrays.members(source)[0].strides if source.op != "flat" else None
    offset = Memory(ZERO, ZERO, strides or dense_strides(source.dtype, source.shape)).at(tuple(map(undivided, index)))
    return polynomial.coefficient(offset, AXES[axis]), source.dtype


def _step_along(x: Expr, axis: int, assumptions: Assumptions, tell_short: bool = False) -> str:
    """The kind of that step. A strided one may be "short"."""
    step, dtype = _step(x, axis)
    kind = "strided" if step is None else step_kind(step, dtype, assumptions)
    is_short = tell_short and step and kind == "strided" and is_short_step(step, dtype, assumptions)
    return "short" if is_short else kind


def crossed_axis(x: Expr, assumptions: Assumptions) -> int | None:
    """The axis along which a view's short rows lie closest together, if it is not the one before the last."""
    *others, last = long_axes(x.shape) or [0]
    steps = {axis: step for axis in others if (step := _step(x, axis)[0]) and step is not ZERO}
    if not others[1:] or len(steps) < len(others):
        return None
    for axis in reversed(others[:-1]):
        is_closer = (steps[axis] > 0) & (steps[axis] < steps[others[-1]])
        if assumptions.decide(is_closer & (assumptions.ceiling(x.shape[last]) <= _SHORT_ROW // x.dtype.size)):
            return axis
    return None


def is_contiguous(x: Expr, axis: int, assumptions: Assumptions) -> bool:
    return _step_along(x, axis, assumptions) == "dense"


def is_reversed(x: Expr, axis: int, assumptions: Assumptions) -> bool:
    step, dtype = _step(x, axis)
    return step is not None and bool(assumptions.decide(scalar.eq(step, -dtype.size)))


def is_masked(x: Expr, machine: Machine, assumptions: Assumptions) -> bool:
    """Whether a concat only pads memory, so that a masked load reads it along its last axis."""
    memory, axis = padded_memory(x), last_long_axis(x.shape)
    if memory is None or axis is None or not machine.has_masks(x.dtype):
        return False
    return is_contiguous(memory, axis, assumptions)


def turned_axis(x: Expr, assumptions: Assumptions) -> int | None:
    """The axis along which a view of memory is contiguous or nearly so, if its last long one is strided."""
    *others, last = long_axes(x.shape) or [0]
    if not others or not arrays.is_memory(x) or _step_along(x, last, assumptions) != "strided":
        return None
    found = next((axis for axis in reversed(others) if is_contiguous(x, axis, assumptions)), None)
    if found is None and _step_along(x, last, assumptions, True) != "short":
        return next((axis for axis in reversed(others) if _step_along(x, axis, assumptions, True) == "short"), None)
    return found


def agreed_axis(operands: Sequence[Expr], assumptions: Assumptions, target: Expr | None = None) -> int | None:
    """The `turned_axis` of some operands, or else of their target, if no operand lies the other way."""
    axes = {turned_axis(operand, assumptions) for operand in operands} - {None}
    axes = axes or {None if target is None else turned_axis(target, assumptions)}
    if (axis := axes.pop()) is None or axes:
        return None
    last = last_long_axis(operands[0].shape) or 0
    return None if any(is_contiguous(x, last, assumptions) and varies(x, axis) for x in operands) else axis


def memory_views(exprs: Sequence[Expr]) -> list[Expr]:
    """The views of memory that are read whole."""
    return list(filter(arrays.is_memory, operands_of(exprs)))


def operands_of(exprs: Sequence[Expr]) -> list[Expr]:
    """All that is read whole: through elementwise operations and reductions alone."""
    found, waiting = dict.fromkeys(exprs), list(exprs)
    while waiting:
        if (x := waiting.pop()).op == "reduce" or scalar.is_elementwise(x):
            waiting += (arg for arg in x.args if arg not in found)
            found.update(dict.fromkeys(x.args))
    return list(found)
