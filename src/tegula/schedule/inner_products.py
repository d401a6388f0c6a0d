"""The kernel for products with few rows: it streams the right operand along the inner axis, and packs none of it.

A register of the left operand holds a few words from each of several rows. The same words of one column of the right
operand are repeated across a register, so each load from memory serves all those rows. With one row, this is a plain
inner product. The lanes that belong to one result are summed at the end.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import ONE, TRUE, ZERO, Expr, Shape, const
from tegula.schedule.context import Context
from tegula.schedule.keeping import kept
from tegula.schedule.layout import LINE, STREAMS, is_contiguous
from tegula.schedule.machine import Product
from tegula.schedule.nests import Output
from tegula.schedule.packing import BIAS, Words
from tegula.schedule.prefetching import prefetch
from tegula.schedule.sweeps import sweep
from tegula.types.dtypes import DType, bf16

_RUNS = 3  # columns far apart that a core streams fastest side by side
_CHUNK = 4096  # steps that are summed on their own, which keeps a long sum precise


class Tile(NamedTuple):
    """`registers` of the left operand, each with `depth` words of `stacked` rows, meet `columns` of the right.

    The columns are neighbours, and the next ones are prefetched, unless they lie far `apart`. Then each runs on into
    the next tile's, and the processor's own prefetching does best, given little arithmetic for each cache line.
    """

    registers: int
    stacked: int
    depth: int
    columns: int
    apart: bool = False

    @property
    def rows(self) -> int:
        return self.registers * self.stacked


def inner_words(context: Context, a: Expr, b: Expr, accumulator: DType) -> Words:
    """Pairs of bf16 pay even without their instruction, given registers to part them in with a shift and a mask.

    On narrow registers, one row meets several registers of a computed column at a time, which then share its scale.
    """
    machine = context.machine
    if machine.registers >= 32:
        return Words(context, Product(bf16, 2) if a.dtype is bf16 else machine.product(a.dtype), accumulator)
    is_row = context.assumptions.at_most(a.shape[-2], 1)
    if is_row and arrays.is_memory(b) and a.dtype is bf16:
        return Words(context, Product(bf16, 2), accumulator)
    is_wide = is_row and not arrays.is_memory(b) and accumulator.is_float
    return Words(context, machine.product(a.dtype), accumulator, machine.unroll if is_wide else 1)


def inner_tile(words: Words, rows: Expr, b: Expr) -> Tile:
    machine, at_most = words.context.machine, words.context.assumptions.at_most
    columns = STREAMS if machine.registers >= 32 else STREAMS // 2
    if words.lanes > machine.lanes:
        return Tile(1, 1, words.lanes, 2)
    if at_most(rows, 1):
        apart = words.lanes * words.size >= LINE // 2 and b.dtype is words.product.packed
        return Tile(1, 1, words.lanes, _RUNS if apart else STREAMS, apart)
    is_computed = not arrays.is_memory(b) and at_most(rows, 4)
    if b.dtype is not words.product.packed or is_computed:  # that is cheapest a whole register at a time
        return Tile(machine.registers // 8, 1, words.lanes, STREAMS // 2)
    stacked = max(min(2 if at_most(rows, 4) else 8, words.lanes // 2), 1)
    third = stacked * 2 == words.lanes and machine.registers >= 32 and not words.product.biased
    registers = 3 if third and not at_most(rows, 2 * stacked) and at_most(rows, 3 * stacked) else 2
    return Tile(registers, stacked, words.lanes // stacked, columns)


def inner_products(context: Context, out: Expr, a: Expr, b: Expr, initial: Expr | None) -> None:
    """`out = initial + a @ b`, or without `initial`, `out += a @ b`. `b` is contiguous along its first axis."""
    words, lines = inner_words(context, a, b, out.dtype), arrays.transpose(b)
    (rows, inner), columns, biased = a.shape, b.shape[1], words.product.biased
    tile = inner_tile(words, rows, b)
    span, bands = tile.depth * words.product.group, scalar.cdiv(rows, tile.rows)
    tiles = scalar.cdiv(columns, tile.columns)
    is_short = context.assumptions.at_most(inner, _CHUNK * span)
    steps, chunks = scalar.cdiv(inner, span), ONE if is_short else inner // span // _CHUNK + 1

    def pack(into: Expr) -> None:
        def piece(band: Expr, r: Expr, i: Expr) -> None:
            value = words.along(a, scalar.minimum(band * tile.rows + r, rows - 1), i * tile.depth, tile.depth)
            context.write(*context.address(into, (band, i, r * tile.depth)), value ^ BIAS if biased else value)

        context.nest((bands, const(tile.rows), steps), piece)

    def lefts(band: Expr, i: Expr, masked: bool) -> list[Expr]:
        if packed is None:
            return [words.along(a, band, i * tile.depth, masked=masked)]
        places = [context.address(packed, (band, i, const(n * words.lanes))) for n in range(tile.registers)]
        return [context.read(words.dtype, words.lanes, *place) for place in places] + [BIAS] * biased

    def results(n: Expr) -> None:
        """Computed columns pass through scratch memory, if they are read twice or a few words at a time."""
        if arrays.is_memory(b) or (tile.stacked == 1 and context.assumptions.at_most(rows, tile.rows)):
            context.nest((bands, chunks), functools.partial(tile_of_results, lines, ZERO, n))
            return
        first = n * tile.columns
        part = arrays.box(lines, (first, ZERO), (scalar.clamp(columns - first, 0, tile.columns), inner))
        with context.scratch(b.dtype, part.shape, context.row_multiples(part.shape)) as copy:
            sweep(context, [Output(copy, part, whole=True)])
            context.nest((bands, chunks), functools.partial(tile_of_results, copy, first, n))

    def tile_of_results(source: Expr, origin: Expr, n: Expr, band: Expr, chunk: Expr) -> None:
        first = chunk * _CHUNK
        count = inner // span if is_short else scalar.minimum(inner // span - first, _CHUNK)
        numbers = [n + c * tiles if tile.apart else n * tile.columns + c for c in range(tile.columns)]
        if tile.apart:  # the last runs may overlap
            sides = [n + scalar.minimum(c * tiles, columns - tiles) for c in range(tile.columns)]
        else:
            sides = words.rows(numbers[0], tile.columns, columns)

        def step(i: Expr, totals: Sequence[Expr], masked: bool) -> list[Expr]:
            for element in () if masked or tile.apart else range(0, span * tile.columns, LINE // b.dtype.size):
                prefetch(context, lines, (numbers[-1] + 1, i * span * tile.columns + element))
            registers, made = lefts(band, i, masked), []
            for side in sides:  # one at a time, so that few registers are live
                right = loops.repeat(
                    words.along(source, side - origin, i * tile.depth, tile.depth, masked), tile.stacked
                )
                made += [(left, right) for left in registers]
            return [words.multiply_add(total, *pair) for total, pair in zip(totals, made)]

        zeros = [loops.splat(const(0, out.dtype), words.lanes)] * (tile.registers + biased) * tile.columns
        whole = context.loop(count, lambda i, *totals: step(first + i, totals, False), zeros)
        is_ragged = (inner % span > 0) & (is_short or count < _CHUNK)
        totals = context.branch(is_ragged, lambda: step(inner // span, whole, True), lambda: whole)
        by_left = [totals[n :: tile.registers + biased] for n in range(tile.registers + biased)]
        if biased:
            by_left = [tuple(map(Expr.__sub__, each, by_left[-1])) for each in by_left[:-1]]
        totals = tuple(itertools.chain(*by_left))
        if not tile.apart:
            for r, sums in enumerate(_rows_of_sums(totals, tile)):
                add((band * tile.rows + r, numbers[0]), sums, chunk)
            return
        for c, (side, total) in enumerate(zip(sides, totals)):
            is_due = TRUE if initial is not None and is_short else side >= c * tiles
            context.branch(is_due, functools.partial(add, (band, side), loops.fold("add", total, 0), chunk))

    def add(index: Shape, sums: Expr, chunk: Expr) -> None:
        place = context.address(out, index)
        if initial is not None and is_short:
            context.write(*place, sums + initial)
        else:
            stored = context.read(out.dtype, loops.lanes(sums), *place)
            context.write(*place, sums + (scalar.select(chunk > 0, stored, initial) if initial else stored))

    is_ready = tile.rows == 1 and words.is_packed(a) and is_contiguous(a, 1, context.assumptions)
    shape = bands, steps, const(tile.registers * words.lanes)
    with contextlib.nullcontext() if is_ready else kept(context, a, words.dtype, shape, pack) as packed:
        context.loop(tiles, results)


def _rows_of_sums(totals: Sequence[Expr], tile: Tile) -> list[Expr]:
    """The results of each row. Each round adds the neighbouring lanes of two registers."""
    left, depth = list(totals), tile.depth
    while depth > 1:
        pairs = list(zip(left[::2], left[1::2])) or [(left[0], left[0])]
        lanes = loops.lanes(left[0]) * (1 + (len(left) > 1))
        left = [loops.shuffle(a, b, range(0, lanes, 2)) + loops.shuffle(a, b, range(1, lanes, 2)) for a, b in pairs]
        depth //= 2
    each = tile.columns * tile.stacked  # sums for one register of the left operand, column by column
    while loops.lanes(left[0]) < each:
        left = [loops.shuffle(a, b, range(2 * loops.lanes(a))) for a, b in zip(left[::2], left[1::2])]
    starts = [(x, at + r) for x in left for at in range(0, loops.lanes(x), each) for r in range(tile.stacked)]
    return [loops.shuffle(x, x, range(start, start + each, tile.stacked)) for x, start in starts]
