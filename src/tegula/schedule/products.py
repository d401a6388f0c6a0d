"""Products of matrices. The operands' shapes and strides choose the kernel, and which operand it packs."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from tegula.ir import arrays, scalar
from tegula.ir.expr import AXES, Expr, const
from tegula.schedule.context import Context
from tegula.schedule.epilogues import Epilogue, matrix, may_interleave
from tegula.schedule.inner_products import inner_products, inner_tile, inner_words
from tegula.schedule.keeping import successive_uses
from tegula.schedule.layout import is_contiguous
from tegula.schedule.machine import FEW_COLUMNS, TURNED_ROWS
from tegula.schedule.nests import Output
from tegula.schedule.outer_products import outer_products, register_tile
from tegula.schedule.sweeps import sweep

_SHARED_ROWS = 12
_FEW_ROWS = 8  # that inner products take at once in 16 registers
_SHORT_INNER = 128  # up to which, for more rows than that, summing the lanes costs more than packing


class _Way(enum.Enum):
    """Where one operand has few rows or columns, the other is read just once, so packing it would not pay."""

    PACKED = enum.auto()
    STREAMED = enum.auto()  # few rows, and the right operand is read row by row
    INNER = enum.auto()  # few rows, and the right operand is read column by column
    TURNED = enum.auto()  # the transposed product: it has few rows, or packs the smaller operand


def _way(context: Context, dot: Expr, may_turn: bool) -> _Way:
    """Each answer means more variants of the function, so a question is asked only where it changes the way."""
    (a, b, _), assumptions, machine = dot.args, context.assumptions, context.machine
    if may_turn and assumptions.at_most(dot.shape[-1], FEW_COLUMNS):
        return _Way.PACKED if assumptions.at_most(a.shape[-1], machine.lanes) else _Way.TURNED
    if assumptions.at_most(dot.shape[-2], machine.skinny) and not _is_shared(context, dot):
        if not is_contiguous(b, len(b.shape) - 2, assumptions):
            return _Way.STREAMED
        has_room = machine.registers >= 32 or assumptions.at_most(dot.shape[-2], _FEW_ROWS)
        return _Way.INNER if has_room or not assumptions.at_most(a.shape[-1], _SHORT_INNER) else _Way.PACKED
    if may_turn and _is_left_shared(context, dot):
        return _Way.TURNED
    return _Way.PACKED


def _is_shared(context: Context, dot: Expr) -> bool:
    """Whether successive blocks, with several rows each, use the same right operand. Then packing it pays."""
    *batch, rows, _ = dot.shape
    if context.block is None or rows.hi < _SHARED_ROWS or any(size.hi > 1 for size in batch):
        return False
    return not context.assumptions.at_most(successive_uses(context.block, dot.args[1]), 4 * context.machine.cores)


def _is_left_shared(context: Context, dot: Expr) -> bool:
    """Whether all blocks use the same left operand, and each its own columns, which lie along the inner axis."""
    block, (a, b, _) = context.block, dot.args
    own = {index for index, _ in block.grid} if block else set()
    if not block or not a.free <= block.steady - own or own.isdisjoint(b.free):
        return False
    is_along = is_contiguous(b, len(b.shape) - 2, context.assumptions)
    return is_along and context.assumptions.at_most(dot.shape[-2], TURNED_ROWS)


def result_multiples(context: Context, dot: Expr, may_turn: bool = True) -> dict[int, int]:
    """The padding that lets a product write whole register tiles to its result."""
    way, rows, columns = _way(context, dot, may_turn), 1, 1
    if way is _Way.INNER:
        words = inner_words(context, dot.args[0], dot.args[1], dot.dtype)
        tile = inner_tile(words, dot.shape[-2], dot.args[1])
        rows, columns = tile.rows, tile.columns
    elif way is not _Way.TURNED:
        rows, columns = register_tile(context, dot, way is _Way.PACKED)
    return {len(dot.shape) - 2: rows, len(dot.shape) - 1: max(columns, context.machine.lanes)}


def product(context: Context, target: Expr, dot: Expr, then: Output | None = None, may_turn: bool = True) -> None:
    """Computes a product into the leading corner of a scratch buffer that has its `result_multiples`.

    If it is `then` stored element by element, nothing else may read that buffer.
    """
    a, b, start = dot.args
    start = start.args[0] if start.op == "fill" and start.args[0].value is not None else start
    if start.value is None and start is not target:
        sweep(context, [Output(target, start if start.shape else arrays.view(start, dot.shape, ()), whole=True)])

    way, initial = _way(context, dot, may_turn), start if start.value is not None else None
    buffer = arrays.unview(target)[0]
    if then and way is _Way.TURNED and initial is not None and not dot.shape[:-2]:
        with _turned(context, a, b, initial) as turned:
            value = arrays.substitute(then.value, {buffer: arrays.view(turned, buffer.shape, (AXES[1], AXES[0]))})
            sweep(context, [then._replace(value=value)])
        return
    fused = then if then and way is _Way.PACKED and may_interleave(context, dot, then) else None

    def matrices(*batch: Expr) -> None:
        out, left, right = (matrix(x, batch) for x in (target, a, b))
        if way is _Way.INNER:
            inner_products(context, out, left, right, initial)
        elif way is _Way.TURNED:
            with _turned(context, left, right, const(0, out.dtype)) as turned:
                sweep(context, [Output(out, scalar.apply("add", arrays.transpose(turned), initial or out))])
        else:
            epilogue = fused and Epilogue(context, buffer, fused, batch)
            outer_products(context, out, left, right, initial, way is _Way.PACKED, epilogue, not may_turn)

    context.nest(dot.shape[:-2], matrices)
    if then and not fused:
        sweep(context, [then])


@contextlib.contextmanager
def _turned(context: Context, a: Expr, b: Expr, initial: Expr) -> Iterator[Expr]:
    """The transpose of `initial + a @ b`."""
    dot = arrays.dot(arrays.transpose(b), arrays.transpose(a), initial)
    with context.scratch(dot.dtype, dot.shape, result_multiples(context, dot, may_turn=False)) as buffer:
        product(context, buffer, dot, may_turn=False)
        yield buffer
