"""The kernel for most products: a tile of results stays in registers, and each step adds an outer product to it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

from tegula.ir import loops, scalar
from tegula.ir.expr import FALSE, ONE, TRUE, Expr, Shape, const
from tegula.schedule.context import Context
from tegula.schedule.epilogues import Epilogue
from tegula.schedule.layout import LINE, STREAMS, is_contiguous, round_up
from tegula.schedule.packing import Words, packed_columns
from tegula.schedule.prefetching import prefetch
from tegula.schedule.transposes import upright
from tegula.types.dtypes import i16

_CHUNK = 512  # words of the inner axis at a time: a strip of the left operand then stays in the first cache
_STREAMED_WORDS = 4096  # in a chunk of a right operand that is not packed
_IN_FLIGHT = 4  # the registers of totals that keep a multiplier busy
_BAND = 256  # columns at a time: that chunk of the right operand then stays in the second


def register_tile(context: Context, out: Expr, packs: bool) -> tuple[int, int]:
    """The rows and columns of results that fit in registers, beside their operands."""
    machine, (rows, columns), at_most = context.machine, out.shape[-2:], context.assumptions.at_most
    lanes = machine.lanes_of(out.dtype)
    most = machine.lanes if at_most(columns, machine.lanes) else columns.hi
    registers = min(machine.registers // 8, 1 << max(-(-most // lanes) - 1, 0).bit_length())
    height = 1 if not packs and at_most(rows, 1) else min(machine.registers * 3 // 4 // registers, 12, rows.hi)
    if packs and 4 < height < rows.hi and rows.hi % 4 == 0 and -rows.hi % height * 10 > rows.hi:
        height = 8 if height > 8 else 4  # a little slower, but a tile of 16 or 32 rows leaves no strip part empty
    return max(height, 1), registers * lanes


def outer_products(
    context: Context,
    out: Expr,
    a: Expr,
    b: Expr,
    initial: Expr | None,
    packs: bool,
    epilogue: Epilogue | None,
    is_turned: bool,
) -> None:
    """`out = initial + a @ b`, or without `initial`, `out += a @ b`. Unless it `packs` `b`, it streams it."""
    product = context.machine.product(a.dtype)
    words = Words(context, context.machine.product(i16) if product.biased and not packs else product, out.dtype)
    kernel = _Kernel(words, out, a, b, initial, packs)
    with contextlib.ExitStack() as stack:
        if packs:
            kernel.epilogue, kernel.is_turned = epilogue, is_turned
            kernel.packed = stack.enter_context(packed_columns(words, b, kernel.width))
        if not (words.is_ready(a) and (packs or not is_contiguous(a, 1, context.assumptions))):
            kernel.a = stack.enter_context(upright(context, a))
            shape = const(kernel.height), const(min(kernel.chunk.hi, kernel.count.hi))
            kernel.strip = stack.enter_context(context.scratch(words.dtype, shape, {1: words.lanes}))
        bands = scalar.maximum(scalar.cdiv(kernel.panels, kernel.band), 1)
        context.nest((bands, kernel.chunks, kernel.strips), kernel.strip_of_tiles)


class _Kernel:
    """The right operand is cut into bands of panels, the inner axis into chunks, and the left operand into strips."""

    def __init__(self, words: Words, out: Expr, a: Expr, b: Expr, initial: Expr | None, packs: bool) -> None:
        self.context, self.words, self.out, self.a, self.b, self.initial = words.context, words, out, a, b, initial
        self.height, self.width = register_tile(self.context, out, packs)
        self.count = words.count(a.shape[1])
        self.strips, self.panels = scalar.cdiv(a.shape[0], self.height), scalar.cdiv(b.shape[1], self.width)
        self.band = _BAND // self.width if packs else max(self.panels.hi, 1)
        self.packed: Expr | None = None
        self.strip: Expr | None = None
        self.epilogue: Epilogue | None = None
        self.is_turned = self.is_vector = False
        if self.panels.hi <= 1 or self.width == words.lanes:
            most = const(_CHUNK * _BAND // self.width // 2)
        elif packs:
            most = const(_CHUNK)
        else:  # a few long rows side by side, or as many short ones as the first cache holds
            self.is_vector = self.height == words.product.group == 1
            least = (STREAMS if self.height > 1 or self.is_vector else STREAMS // 2) // words.product.group
            most = scalar.clamp(_STREAMED_WORDS // scalar.maximum(b.shape[1], 1), least, _CHUNK)
        self.chunks = scalar.maximum(scalar.cdiv(self.count, most), 1)
        even = scalar.minimum(round_up(scalar.cdiv(self.count, self.chunks), words.lanes), most)
        self.chunk = even if packs and self.chunks is not ONE else most

    def strip_of_tiles(self, band: Expr, chunk: Expr, strip: Expr) -> None:
        first, row = chunk * self.chunk, strip * self.height
        steps = scalar.clamp(self.count - first, 0, self.chunk)
        if self.strip:
            self.words.copy_rows(self.a, row, first, steps, self.strip)
        panels = scalar.minimum(self.panels - band * self.band, self.band)
        self.context.loop(panels, lambda panel: self._tile(strip, band * self.band + panel, first, steps))

    def _tile(self, strip: Expr, panel: Expr, first: Expr, steps: Expr) -> None:
        """A last panel that is at most half full takes half the registers."""
        context, epilogue = self.context, self.epilogue
        rows, columns = (epilogue or self.out).shape
        row, column = strip * self.height, panel * self.width
        is_final = FALSE if not epilogue else TRUE if self.chunks is ONE else first + self.chunk >= self.count
        is_masked = self.width <= self.words.lanes and context.machine.has_masks(self.out.dtype)
        is_full = (rows - row >= self.height) & (columns - column >= (1 if is_masked else self.width))
        valid = scalar.clamp(columns - column, 0, self.width)
        is_direct = is_final & is_full if epilogue and epilogue.is_light else FALSE

        def compute(width: int) -> None:
            spans = _spans(width)
            results = self._results(strip, panel, first, steps, spans)

            def keep() -> None:
                top, left = (context.let(scalar.select(is_final, 0, start)) for start in (row, column))
                for (r, span), result in zip(itertools.product(range(self.height), spans), results):
                    context.write(*context.address(self.out, (top + r, left + span.start)), result)

            if epilogue and width == self.width:
                context.branch(
                    is_direct, lambda: epilogue.from_registers(row, column, results, valid if is_masked else None), keep
                )
            else:
                keep()

        def narrowest(width: int, *wider: int) -> None:
            fits = columns - column <= width if wider else TRUE
            context.branch(fits, lambda: compute(width), lambda: narrowest(*wider))

        is_ragged = (columns % self.width).value != 0
        parts = [self.width // 2, self.width // 4 * 3][: 1 + self.is_turned] if is_ragged else []
        narrowest(*(width for width in parts if width % self.words.lanes == 0), self.width)
        if epilogue:
            shape = scalar.clamp(rows - row, 0, self.height), valid
            context.branch(is_final & ~is_direct, lambda: epilogue.from_corner(row, column, shape))

    def _results(self, strip: Expr, panel: Expr, first: Expr, steps: Expr, spans: list[range]) -> Shape:
        """Each span of each row of a tile, after one more chunk, which for precision is summed on its own."""
        context, words, row, dtype = self.context, self.words, strip * self.height, self.out.dtype
        cells = list(itertools.product(range(self.height), spans))

        def step(k: Expr, *totals: Expr, ragged: bool = False) -> list[Expr]:
            if self.packed:
                rights = self._packed_row(panel, first + k, spans)
            else:
                rights = [self._streamed_row(strip, panel, first, k, len(spans[0]))]
            if self.packed and (self.strip or context.machine.lanes == 16):
                # One line of the next strip. In the 8-way caches of narrower cores, it would evict rows read in place.
                turn = k & ((1 << (self.height - 1).bit_length()) - 1)
                prefetch(context, self.a, (row + self.height + turn, (first + k - turn) * words.product.group))
            pairs = itertools.product(self._lefts(row, first, k, ragged), rights)
            return [words.multiply_add(total, *pair) for total, pair in zip(totals, pairs)]

        def stored() -> list[Expr]:
            places = (context.address(self.out, (row + r, panel * self.width + span.start)) for r, span in cells)
            olds = (context.read(dtype, loops.lanes(total), *place) for place, total in zip(places, totals))
            return [context.let(old + total) for old, total in zip(olds, totals)]

        def fresh() -> list[Expr]:
            sums = stored() if self.initial is None else [self.initial + total for total in totals]
            if self.packed and words.product.biased:
                excess = self._packed_row(panel, self.packed.shape[1] - 1, spans)
                return list(map(Expr.__sub__, sums, itertools.cycle(excess)))
            return sums

        zeros = [loops.splat(const(0, dtype), len(span)) for _, span in cells]
        inner, group = self.a.shape[1], words.product.group
        is_even = self.strip or (inner % group).value == 0
        whole = steps if is_even else scalar.clamp(inner // group - first, 0, steps)
        is_regular = self.is_vector and len(spans[0]) == self.width
        sums = context.branch(
            scalar.eq(steps, STREAMS) & ((panel + 1) * self.width <= self.b.shape[1]) if is_regular else FALSE,
            lambda: [self._side_by_side(row, panel, first, zeros[0])],
            lambda: self._summed(whole, step, zeros),
        )
        totals = context.branch(whole < steps, lambda: step(whole, *sums, ragged=True), lambda: sums)
        differs = self.initial is not None or words.product.biased
        return context.branch(scalar.eq(first, 0) & differs, fresh, stored)

    def _side_by_side(self, row: Expr, panel: Expr, first: Expr, total: Expr) -> Expr:
        """The steps of a vector's chunk. Given a plain load of its own for each row, the processor foresees them."""
        for k in map(const, range(STREAMS)):
            right = self.words.across(self.b, first + k, panel * self.width, self.width, masked=False)
            total = self.words.multiply_add(total, self._lefts(row, first, k, False)[0], right)
        return total

    def _summed(self, count: Expr, step: Callable[..., list[Expr]], zeros: list[Expr]) -> Shape:
        """The steps of a very small tile take turns among several totals, so that none waits for the one before."""
        context, size = self.context, len(zeros)
        ways = _IN_FLIGHT // (self.height * self.width // self.words.lanes)
        if ways < 2 or count.hi < _CHUNK:
            return context.loop(count, step, zeros)

        def steps(k: Expr, *totals: Expr) -> list[Expr]:
            return [x for way in range(ways) for x in step(k * ways + way, *totals[way * size : (way + 1) * size])]

        parts = context.loop(count // ways, steps, zeros * ways)
        sums = [context.let(functools.reduce(Expr.__add__, parts[cell::size])) for cell in range(size)]
        return context.loop(count % ways, lambda k, *totals: step(count // ways * ways + k, *totals), sums)

    def _lefts(self, row: Expr, first: Expr, k: Expr, ragged: bool) -> Sequence[Expr]:
        """One word from each row of the strip. A `ragged` one reaches past the end of its row."""
        context, words = self.context, self.words
        if self.strip:
            places = [context.address(self.strip, (const(r), k)) for r in range(self.height)]
        else:
            numbers = words.rows(row, self.height, self.a.shape[0])
            if ragged:
                return [loops.fold("add", words.along(self.a, number, first + k, 1), 0) for number in numbers]
            places = [context.address(self.a, (number, (first + k) * words.product.group)) for number in numbers]
        return [context.read(words.dtype, 0, *place) for place in places]

    def _packed_row(self, panel: Expr, word: Expr, spans: list[range]) -> list[Expr]:
        assert self.packed
        places = [self.context.address(self.packed, (panel, word, const(span.start))) for span in spans]
        return [self.context.read(self.words.dtype, len(span), *place) for span, place in zip(spans, places)]

    def _streamed_row(self, strip: Expr, panel: Expr, first: Expr, k: Expr, width: int) -> Expr:
        """While the tiles work on one chunk, they fetch the next between them, in the order of memory."""
        group, (_, columns) = self.words.product.group, self.b.shape
        if self.chunks is not ONE:
            pace = scalar.cdiv(scalar.minimum(columns, self.width) * group, scalar.maximum(self.strips, 1))
            done, length = (strip * self.panels + panel) * self.chunk * pace, scalar.maximum(columns, 1)
            row, column = (first + self.chunk) * group + done // length, done % length + k * pace
            for element in range(0, group * self.width, LINE // self.b.dtype.size):
                prefetch(self.context, self.b, (row, column + element))
        return self.words.across(self.b, first + k, panel * self.width, width)


def _spans(width: int) -> list[range]:
    """The lanes of one or two vectors, whose sizes are powers of two."""
    cut = 1 << width.bit_length() - 1
    return [span for span in (range(cut), range(cut, width)) if span]
