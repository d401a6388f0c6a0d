"""Brings the operands of a product into the form that its instruction takes.

A *word* is as wide as an accumulator lane, and holds a group of neighbours along the inner axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import Expr, const
from tegula.schedule.context import Context
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.layout import is_contiguous
from tegula.schedule.machine import Product
from tegula.types.dtypes import DType, i8, i16, i32

BIAS = const(0x80808080, i32)
"""A word of zeros, as a biased instruction's left operand has them."""


class Words:
    """Reads words for one instruction. Past the end of the inner axis they hold zeros."""

    def __init__(self, context: Context, product: Product, accumulator: DType) -> None:
        self.context, self.product, self.accumulator = context, product, accumulator
        self.dtype = accumulator if product.group == 1 else i32
        self.size = accumulator.size
        self.lanes = context.machine.lanes_of(accumulator)

    def count(self, inner: Expr) -> Expr:
        return scalar.cdiv(inner, self.product.group)

    def multiply_add(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return loops.multiply_add(total, a, b, self.product.packed)

    def along(self, x: Expr, row: Expr, word: Expr, masked: bool = True) -> Expr:
        """A register of consecutive words from one row of `x`, whose last axis is the inner one."""
        group = self.product.group
        width, start = self.lanes * group, word * group
        masked = masked and (x.shape[1] % width).value != 0
        elements = Elements(self.context, width, scalar.minimum(x.shape[1] - start, width) if masked else None, True)
        return loops.reinterpret(scalar.cast(elements.vector(x, (row, start + LANE)), self.product.packed), self.dtype)

    def across(self, x: Expr, word: Expr, column: Expr, width: int) -> Expr:
        """One word from each of `width` columns of `x`, whose first axis is the inner one."""
        (inner, columns), group, rows = x.shape, self.product.group, []
        count = None if (columns % width).value == 0 else scalar.minimum(columns - column, width)
        for k in (word * group + r for r in range(group)):
            inside = (k < inner) | (const(len(rows)) < 1) | scalar.eq(inner % group, 0)
            at = k if inside.value else scalar.minimum(k, inner - 1)
            row = scalar.cast(Elements(self.context, width, count).vector(x, (at, column + LANE)), self.product.packed)
            rows.append(scalar.select(inside, row, 0))
        while len(rows) > 1:
            wider = i16 if rows[0].dtype is i8 else i32
            rows = [loops.reinterpret(_interleaved(a, b), wider) for a, b in zip(rows[::2], rows[1::2])]
        return rows[0]

    def is_ready(self, a: Expr) -> bool:
        """Whether words of a left operand can be read from where it lies."""
        group, assumptions = self.product.group, self.context.assumptions
        if not arrays.is_memory(a) or a.dtype is not self.product.packed or self.product.biased:
            return False
        if group == 1:
            is_contiguous(a, 1, assumptions)  # any stride will do, but a constant one makes better code
            return True
        return is_contiguous(a, 1, assumptions) and bool(assumptions.decide(scalar.eq(a.shape[1] % group, 0)))

    def copy_rows(self, a: Expr, first_row: Expr, rows: Expr, first_word: Expr, words: Expr, into: Expr) -> None:
        """Copies words of a left operand to a padded scratch buffer."""
        context = self.context

        def register(row: Expr, i: Expr) -> None:
            value = self.along(a, first_row + row, first_word + i * self.lanes)
            context.write(*context.address(into, (row, i * self.lanes)), value ^ BIAS if self.product.biased else value)

        context.loop(rows, lambda row: context.loop(scalar.cdiv(words, self.lanes), lambda i: register(row, i)))

    def pack_columns(self, b: Expr, into: Expr) -> None:
        """Copies a right operand to scratch memory of shape [panels, words, columns of a panel]."""
        context, (inner, columns), width = self.context, b.shape, int(into.shape[2].lo)
        if (
            context.machine.shuffles
            and not is_contiguous(b, 1, context.assumptions)
            and is_contiguous(b, 0, context.assumptions)
        ):
            self._pack_transposed(arrays.transpose(b), into, width)
            return

        def register(word: Expr, panel: Expr) -> None:
            context.write(*context.address(into, (panel, word, const(0))), self.across(b, word, panel * width, width))

        panels = scalar.cdiv(columns, width)
        context.loop(self.count(inner), lambda word: context.loop(panels, lambda panel: register(word, panel)))

    def _pack_transposed(self, rows: Expr, into: Expr, width: int) -> None:
        context, lanes, (columns, inner) = self.context, self.lanes, rows.shape

        def square(band: Expr, i: Expr) -> None:
            numbers = [band * lanes + r for r in range(lanes)]
            numbers = numbers if (columns % lanes).value == 0 else [scalar.minimum(n, columns - 1) for n in numbers]
            panel, column = band // (width // lanes), band % (width // lanes) * lanes
            for r, register in enumerate(_transposed([self.along(rows, number, i * lanes) for number in numbers])):
                context.write(*context.address(into, (panel, i * lanes + r, column)), register)

        squares = scalar.cdiv(self.count(inner), lanes)
        context.loop(scalar.cdiv(columns, lanes), lambda band: context.loop(squares, lambda i: square(band, i)))


def _interleaved(a: Expr, b: Expr) -> Expr:
    width = loops.lanes(a)
    return loops.shuffle(a, b, [lane + side for lane in range(width) for side in (0, width)])


def _transposed(rows: Sequence[Expr]) -> list[Expr]:
    """Swaps one bit of the row's number with that bit of the lane's, for each bit in turn."""
    rows, width, bit = list(rows), len(rows), 1
    while bit < width:
        low = [width + lane - bit if lane & bit else lane for lane in range(width)]
        high = [width + lane if lane & bit else lane + bit for lane in range(width)]
        for r in (r for r in range(width) if not r & bit):
            rows[r], rows[r + bit] = (loops.shuffle(rows[r], rows[r + bit], order) for order in (low, high))
        bit *= 2
    return rows
