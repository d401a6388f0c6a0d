"""The kernel for most products: a tile of results stays in registers, and each step adds an outer product to it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tegula.ir import loops, scalar
from tegula.ir.expr import ONE, ZERO, Buffer, Expr, const
from tegula.ir.stmt import Region
from tegula.schedule import layout
from tegula.schedule.context import SLACK, Context
from tegula.schedule.packing import BIAS, Words
from tegula.types.dtypes import i16, i64

_CHUNK = 512  # words of the inner axis at a time: a strip of the left operand then stays in the first cache
_BAND = 256  # columns at a time: that chunk of the right operand then stays in the second
_STREAMED_CHUNK = 16  # words at a time where the right operand is read where it lies, a few rows side by side

Reader = Callable[[Expr], Sequence[Expr]]


class Reuse(NamedTuple):
    """The right operand depends on the block only through `key`, so a worker packs it again only when that changes."""

    key: Expr
    setup: Region


def register_tile(context: Context, dot: Expr) -> tuple[int, int]:
    """The rows and columns of results that fit in registers, beside their operands."""
    machine, (rows, columns) = context.machine, dot.shape[-2:]
    lanes = machine.lanes_of(dot.dtype)
    registers = min(machine.registers // 8, 1 << max(-(-columns.hi // lanes) - 1, 0).bit_length())
    return max(min(machine.registers * 3 // 4 // registers, 12, rows.hi), 1), registers * lanes


def outer_products(
    context: Context, out: Expr, a: Expr, b: Expr, initial: Expr | None, packs: bool, reuse: Reuse | None
) -> None:
    """`out = initial + a @ b`, or without `initial`, `out += a @ b`."""
    product = context.machine.product(a.dtype)
    words = Words(context, context.machine.product(i16) if product.biased and not packs else product, out.dtype)
    (rows, inner), columns = a.shape, b.shape[1]
    height, width = register_tile(context, out)
    count, panels = words.count(inner), scalar.cdiv(columns, width)
    most = _CHUNK if packs else _STREAMED_CHUNK
    chunks = scalar.maximum(scalar.cdiv(count, most), 1)
    chunk = (
        const(most)
        if chunks is ONE or not packs
        else context.let(scalar.minimum(layout.round_up(scalar.cdiv(count, chunks), words.lanes), most))
    )
    band = _BAND // width if packs else max(panels.hi, 1)
    ready = words.is_ready(a)
    with contextlib.ExitStack() as stack:
        packed = stack.enter_context(_packed(words, b, width, reuse)) if packs else None
        strip = (
            None
            if ready
            else stack.enter_context(
                context.scratch(words.dtype, (const(height), const(min(most, count.hi))), {1: words.lanes})
            )
        )

        def strip_of_tiles(first_panel: Expr, first_word: Expr, row: Expr) -> None:
            steps = scalar.clamp(count - first_word, 0, chunk)
            if strip is None:
                numbers = [
                    row + r if (rows % height).value == 0 else scalar.minimum(row + r, rows - 1) for r in range(height)
                ]
                places = [
                    lambda k, n=n: context.address(a, (n, (first_word + k) * words.product.group)) for n in numbers
                ]
            else:
                words.copy_rows(a, row, scalar.minimum(rows - row, height), first_word, steps, strip)
                places = [lambda k, r=r: context.address(strip, (const(r), k)) for r in range(height)]

            def tile(panel: Expr) -> None:
                corners = [context.address(out, (row + r, panel * width)) for r in range(height)]

                def stored() -> list[Expr]:
                    return [context.read(out.dtype, width, *corner) for corner in corners]

                def first() -> list[Expr]:
                    totals = stored() if initial is None else [loops.splat(initial, width)] * height
                    if words.product.biased and packed:
                        excess = context.read(
                            out.dtype, width, *context.address(packed, (panel, packed.shape[1] - 1, ZERO))
                        )
                        return [total - excess for total in totals]
                    return totals

                def step(k: Expr, *totals: Expr) -> list[Expr]:
                    if packed:
                        right: Expr = context.read(
                            words.dtype, width, *context.address(packed, (panel, first_word + k, ZERO))
                        )
                    else:
                        right = words.across(b, first_word + k, panel * width, width)
                    return [
                        words.multiply_add(total, context.read(words.dtype, 0, *place(k)), right)
                        for total, place in zip(totals, places)
                    ]

                plain = initial is None and not words.product.biased
                start = stored() if plain else context.branch(scalar.eq(first_word, 0), first, stored)
                for corner, total in zip(corners, context.loop(steps, step, start)):
                    context.write(*corner, total)

            context.loop(scalar.minimum(panels - first_panel, band), lambda p: tile(first_panel + p))

        context.loop(
            scalar.maximum(scalar.cdiv(panels, band), 1),
            lambda n: context.loop(
                chunks,
                lambda k: context.loop(
                    scalar.cdiv(rows, height), lambda m: strip_of_tiles(n * band, k * chunk, m * height)
                ),
            ),
        )


@contextlib.contextmanager
def _packed(words: Words, b: Expr, width: int, reuse: Reuse | None) -> Iterator[Buffer]:
    """The right operand, in panels. For a biased instruction, a panel's last row holds what the bias adds."""
    context, count = words.context, words.count(b.shape[0])
    panels = scalar.cdiv(b.shape[1], width)
    rows = layout.room((count,), {0: words.lanes})[0] + words.product.biased

    def pack(buffer: Buffer) -> None:
        words.pack_columns(b, buffer)

        def excess(panel: Expr) -> None:
            def step(k: Expr, total: Expr) -> list[Expr]:
                return [
                    words.multiply_add(
                        total, BIAS, context.read(words.dtype, width, *context.address(buffer, (panel, k, ZERO)))
                    )
                ]

            (total,) = context.loop(count, step, [loops.splat(const(0, words.dtype), width)])
            context.write(*context.address(buffer, (panel, rows - 1, ZERO)), total)

        if words.product.biased:
            context.loop(panels, excess)

    shape = panels, rows, const(width)
    if reuse is None or context.arena is None:
        with context.scratch(words.dtype, shape) as buffer:
            pack(buffer)
            yield buffer
        return
    buffer, arena, note = (
        Buffer("packed", words.dtype, shape),
        context.arena,
        const(context.plan.take_span(16, lasting=True)),
    )
    reuse.setup.body.append(loops.Write(arena, note, const(-1)))
    strides = layout.dense_strides(words.dtype, shape)

    def renew() -> None:
        base = context.reserve(layout.byte_size(words.dtype, shape) + SLACK, context.plan.take_slot(lasting=True))
        context.memory[buffer] = layout.Memory(base, ZERO, strides)
        pack(buffer)
        context.write(arena, note, reuse.key)
        context.write(arena, note + 8, base)

    context.branch(scalar.ne(context.read(i64, 0, arena, note), reuse.key), renew)
    context.memory[buffer] = layout.Memory(context.read(i64, 0, arena, note + 8), ZERO, strides)
    yield buffer
