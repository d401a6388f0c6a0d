"""Transposes in registers, for memory that is contiguous along another axis than the one that a loop wants."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import ZERO, Expr, Shape, const
from tegula.schedule.context import Context
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.layout import LINE, is_contiguous, last_long_axis, turned_axis
from tegula.types.dtypes import DType, bool_, integer, u8, u32


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """A square of registers. Each round swaps one bit of the row's number with that bit of the lane's."""
    rows, width, bit = list(rows), len(rows), 1
    while bit < width:
        low = [width + lane - bit if lane & bit else lane for lane in range(width)]
        high = [width + lane if lane & bit else lane + bit for lane in range(width)]
        for r in (r for r in range(width) if not r & bit):
            rows[r], rows[r + bit] = (loops.shuffle(rows[r], rows[r + bit], order) for order in (low, high))
        bit *= 2
    return rows


def copy_turned(context: Context, target: Expr, along: int, source: Expr, across: int) -> None:
    """Stores elements that are best read `across`, in memory that is best written `along` another axis."""
    shape, dtype = target.shape, target.dtype
    if _has_many_bytes(context, target, along, source, across):
        _copy_bytes(context, target, along, source, across)
        return
    bits, word = integer(dtype.bits, signed=False), integer(max(dtype.bits, 32), signed=False)
    recast = scalar.cast if dtype is bool_ else scalar.bitcast
    lanes, at_most = context.machine.lanes_of(word), context.assumptions.at_most
    is_narrow = bool(context.streams.inputs) and any(at_most(shape[k], lanes - 1) for k in (along, across))

    def elements(count: Expr | None) -> Elements:
        row = Elements(context, lanes, count)
        row.reads_on = is_narrow
        return row

    def load(index: Shape, count: Expr | None = None) -> Expr:
        return scalar.cast(recast(elements(count).vector(source, index), bits), word)

    def store(index: Shape, register: Expr, count: Expr | None = None) -> None:
        elements(count).store(target, index, recast(scalar.cast(register, bits), dtype))

    def square(corner: Shape, rows: Expr, columns: Expr) -> None:
        def line(fixed: int, r: Expr | int, moving: int) -> Shape:
            return arrays.replaced(arrays.replaced(corner, fixed, corner[fixed] + r), moving, corner[moving] + LANE)

        def whole() -> None:
            for r, register in enumerate(transposed([load(line(along, r, across)) for r in range(lanes)])):
                store(line(across, r, along), register)

        def ragged() -> None:
            with context.scratch(word, (const(lanes), const(lanes))) as spare:
                full, start = Elements(context, lanes), context.pointer(spare, (ZERO, ZERO))
                context.loop(rows, lambda r: full.store(spare, (r, LANE), load(line(along, r, across), columns)))
                context.routine(functools.partial(_transpose_in_place, context, word), start)
                context.loop(columns, lambda r: store(line(across, r, along), full.vector(spare, (r, LANE)), rows))

        context.branch((rows >= lanes) & (columns >= lanes), whole, ragged)

    _each_square(context, shape, (along, across), lanes, square)


def _each_square(
    context: Context, shape: Shape, axes: tuple[int, int], side: int, square: Callable[[Shape, Expr, Expr], None]
) -> None:
    """`square(corner, rows, columns)`, in an order in which stores along the first axis run on through memory."""
    order = sorted(range(len(shape)), key=lambda axis: [axis == each for each in axes])

    def visit(*index: Expr) -> None:
        corner = tuple(at * side if axis in axes else at for axis, at in sorted(zip(order, index)))
        square(corner, *(scalar.minimum(shape[axis] - corner[axis], side) for axis in axes))

    context.nest(tuple(scalar.cdiv(shape[axis], side) if axis in axes else shape[axis] for axis in order), visit)


def _has_many_bytes(context: Context, target: Expr, along: int, source: Expr, across: int) -> bool:
    if (
        target.dtype.bits != 8
        or target.dtype is bool_
        or not (arrays.is_memory(source) and context.machine.has("avx512bw"))
    ):
        return False
    is_small = any(context.assumptions.at_most(target.shape[axis], LINE // 2) for axis in (along, across))
    return not is_small and is_contiguous(target, along, context.assumptions)


def _copy_bytes(context: Context, target: Expr, along: int, source: Expr, across: int) -> None:
    """Squares that are a cache line wide. Four rows share a word, which makes four squares of words side by side."""
    lanes, whole = context.machine.lanes, Elements(context, context.machine.lanes)

    def square(corner: Shape, rows: Expr, columns: Expr) -> None:
        def at(row: Expr, column: Expr) -> Shape:
            return arrays.replaced(arrays.replaced(corner, along, corner[along] + row), across, corner[across] + column)

        def pack(row: Expr, part: Expr) -> None:
            elements, words = Elements(context, lanes, scalar.clamp(columns - part * lanes, 0, lanes)), const(0, u32)
            for k in range(4):
                found = elements.vector(source, at(scalar.minimum(row * 4 + k, rows - 1), part * lanes + LANE))
                words |= scalar.cast(scalar.bitcast(found, u8), u32) << 8 * k
            whole.store(spare, (part, row, LANE), words)

        def store(column: Expr) -> None:
            line = loops.reinterpret(whole.vector(spare, (column // lanes, column % lanes, LANE)), u8)
            Elements(context, LINE, rows).store(target, at(LANE, column), scalar.bitcast(line, target.dtype))

        turn, parts = functools.partial(_transpose_in_place, context, u32), scalar.cdiv(columns, lanes)
        context.nest((scalar.cdiv(rows, 4), parts), pack)
        context.loop(parts, lambda part: context.routine(turn, context.pointer(spare, (part, ZERO, ZERO))))
        context.loop(columns, store)

    with context.scratch(u32, (const(4), const(lanes), const(lanes))) as spare:
        _each_square(context, target.shape, (along, across), LINE, square)


def _transpose_in_place(context: Context, word: DType, address: Expr) -> None:
    lanes = context.machine.lanes_of(word)
    offsets = [const(r * lanes * word.size) for r in range(lanes)]
    for offset, register in zip(offsets, transposed([context.read(word, lanes, address, at) for at in offsets])):
        context.write(address, offset, register)


@contextlib.contextmanager
def upright(context: Context, x: Expr) -> Iterator[Expr]:
    """`x` itself, or if it is a transposed view of memory, a copy that is contiguous along its last axis."""
    if (axis := turned_axis(x, context.assumptions)) is None:
        yield x
        return
    with context.scratch(x.dtype, x.shape, context.row_multiples(x.shape)) as copy:
        copy_turned(context, copy, last_long_axis(x.shape) or 0, x, axis)
        yield copy
