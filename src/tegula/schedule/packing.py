"""Brings the operands of a product into the form that its instruction takes.

A *word* is as wide as an accumulator lane, and holds a group of neighbours along the inner axis.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import TRUE, ZERO, Expr, const, node
from tegula.schedule import layout
from tegula.schedule.context import Context
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.keeping import kept
from tegula.schedule.layout import LINE, STREAMS, is_contiguous
from tegula.schedule.machine import Product
from tegula.schedule.prefetching import prefetch
from tegula.schedule.transposes import transposed
from tegula.types.dtypes import DType, bf16, i8, i16, i32

BIAS = const(0x80808080, i32)
"""A word of zeros, as a biased instruction's left operand has them."""


class Words:
    """Reads words for one instruction, some `registers` at a time. Past the end of the inner axis they hold zeros."""

    def __init__(self, context: Context, product: Product, accumulator: DType, registers: int = 1) -> None:
        self.context, self.product, self.accumulator = context, product, accumulator
        self.dtype = accumulator if product.group == 1 else i32
        self.size = accumulator.size
        self.lanes = context.machine.lanes_of(accumulator) * registers

    def count(self, inner: Expr) -> Expr:
        return scalar.cdiv(inner, self.product.group)

    def multiply_add(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return loops.multiply_add(total, a, b, self.product.packed)

    def _operand(self, vector: Expr) -> Expr:
        """A product may flush subnormals, and so may the rounding of its operands."""
        x = scalar.cast(vector, self.product.packed)
        return node("cast", x.args, bf16, x.shape, "flushing") if x.op == "cast" and x.dtype is bf16 else x

    def along(self, x: Expr, row: Expr, word: Expr, count: int = 0, masked: bool = True) -> Expr:
        """`count` consecutive words, or a register of them, from one row of `x`, whose last axis is the inner one."""
        group = self.product.group
        width, start = (count or self.lanes) * group, word * group
        masked = masked and (x.shape[1] % width).value != 0
        elements = Elements(self.context, width, scalar.minimum(x.shape[1] - start, width) if masked else None, True)
        return loops.reinterpret(self._operand(elements.vector(x, (row, start + LANE))), self.dtype)

    def across(self, x: Expr, word: Expr, column: Expr, width: int, masked: bool = True) -> Expr:
        """One word from each of `width` columns of `x`, whose first axis is the inner one."""
        (inner, columns), group = x.shape, self.product.group
        rows: list[Expr] = []
        count = scalar.minimum(columns - column, width) if masked and (columns % width).value != 0 else None
        for k in (word * group + r for r in range(group)):
            inside = TRUE if not rows or (inner % group).value == 0 else k < inner
            at = k if inside.value else scalar.minimum(k, inner - 1)
            row = self._operand(Elements(self.context, width, count).vector(x, (at, column + LANE)))
            rows.append(scalar.select(inside, row, 0))
        while len(rows) > 1:
            wider = i16 if rows[0].dtype is i8 else i32
            rows = [loops.reinterpret(_interleaved(a, b), wider) for a, b in zip(rows[::2], rows[1::2])]
        return rows[0]

    def is_packed(self, a: Expr) -> bool:
        """Whether a left operand is in memory, in the type that the instruction takes."""
        return arrays.is_memory(a) and a.dtype is self.product.packed and not self.product.biased

    def is_ready(self, a: Expr) -> bool:
        """Whether words of a left operand can be read from where it lies."""
        # With single elements any stride will do, but asking fixes it, which makes better code.
        return self.is_packed(a) and (is_contiguous(a, 1, self.context.assumptions) or self.product.group == 1)

    def copy_rows(self, a: Expr, first_row: Expr, first_word: Expr, words: Expr, into: Expr) -> None:
        """Copies words of a left operand to a padded scratch buffer, until that or the operand has no more rows."""
        context, height, registers = self.context, into.shape[0].hi, scalar.cdiv(words, self.lanes)

        def register(row: Expr, source: Expr, i: Expr) -> None:
            value = self.along(a, source, first_word + i * self.lanes)
            context.write(*context.address(into, (row, i * self.lanes)), value ^ BIAS if self.product.biased else value)

        def side_by_side(i: Expr) -> None:
            for row, source in enumerate(self.rows(first_row, height, a.shape[0])):
                register(const(row), source, i)

        if arrays.is_memory(a):
            context.loop(registers, side_by_side)
        else:
            rows = scalar.minimum(a.shape[0] - first_row, height)
            context.nest((rows, registers), lambda row, i: register(row, first_row + row, i))

    @staticmethod
    def rows(first: Expr, count: int, size: Expr) -> list[Expr]:
        """The numbers of `count` rows. Those past the edge repeat the last one."""
        even = (size % count).value == 0
        return [first + r if even or not r else scalar.minimum(first + r, size - 1) for r in range(count)]

    def transpose(self, x: Expr, use: Callable[[Expr, Expr, Expr], None]) -> None:
        """Calls `use(word, row, register)` with that word from each of the next rows of `x`, a square at a time."""
        context, lanes, (rows, inner) = self.context, self.lanes, x.shape

        def square(band: Expr, i: Expr) -> None:
            registers = [self.along(x, row, i * lanes) for row in self.rows(band * lanes, lanes, rows)]
            for r in range(lanes):
                prefetch(context, x, ((band + 1) * lanes + r, i * lanes * self.product.group))
            for r, register in enumerate(transposed(registers)):
                use(i * lanes + r, band * lanes, register)

        context.nest((scalar.cdiv(rows, lanes), scalar.cdiv(self.count(inner), lanes)), square)


def _pack(words: Words, b: Expr, into: Expr, width: int) -> None:
    context, assumptions, group = words.context, words.context.assumptions, words.product.group
    count, panels, last = words.count(b.shape[0]), into.shape[0], into.shape[1] - 1

    def put(word: Expr, column: Expr, register: Expr) -> None:
        context.write(*context.address(into, (column // width, word, column % width)), register)

    def row(word: Expr, panel: Expr) -> None:
        for r in range(group):
            for lane in range(0, width, LINE // b.dtype.size):
                prefetch(context, b, (word * group + r + STREAMS, panel * width + lane))
        put(word, panel * width, words.across(b, word, panel * width, width))

    def excess(panel: Expr) -> None:
        def step(k: Expr, total: Expr) -> list[Expr]:
            register = context.read(words.dtype, width, *context.address(into, (panel, k, ZERO)))
            return [words.multiply_add(total, BIAS, register)]

        put(last, panel * width, context.loop(count, step, [loops.splat(const(0, words.dtype), width)])[0])

    if not is_contiguous(b, 1, assumptions) and is_contiguous(b, 0, assumptions):
        words.transpose(arrays.transpose(b), put)
    else:
        context.nest((count, panels), row)
    if words.product.biased:
        context.loop(panels, excess)


@contextlib.contextmanager
def packed_columns(words: Words, b: Expr, width: int) -> Iterator[Expr]:
    """A right operand as [panels, words, columns]. For a biased instruction, each panel ends with what the bias adds.

    If `b` is the same for several blocks, a worker keeps it from one to the next.
    """
    context = words.context
    rows = layout.room((words.count(b.shape[0]),), {0: words.lanes})[0] + words.product.biased
    shape = scalar.cdiv(b.shape[1], width), rows, const(width)
    with kept(context, b, words.dtype, shape, lambda into: _pack(words, b, into, width)) as buffer:
        yield buffer


def _interleaved(a: Expr, b: Expr) -> Expr:
    width = loops.lanes(a)
    return loops.shuffle(a, b, [lane + side for lane in range(width) for side in (0, width)])
