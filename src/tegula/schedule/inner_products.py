"""The kernel for products with few rows: it streams the right operand along the inner axis, and packs none of it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tegula.ir import arrays, loops, scalar
from tegula.ir.accesses import Access, Role, is_source, reached
from tegula.ir.expr import ZERO, Expr, const
from tegula.schedule.context import Context
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.layout import is_contiguous
from tegula.schedule.packing import BIAS, Words


def inner_products(context: Context, out: Expr, a: Expr, b: Expr, initial: Expr | None) -> None:
    """`out = initial + a @ b`, or without `initial`, `out += a @ b`. `b` is contiguous along its first axis."""
    machine, assumptions = context.machine, context.assumptions
    words, lines = Words(context, machine.product(a.dtype), out.dtype), arrays.transpose(b)
    (rows, inner), columns = a.shape, b.shape[1]
    height, width = 1 if assumptions.at_most(rows, 1) else machine.registers // 8, 4
    span = words.lanes * words.product.group
    with contextlib.ExitStack() as stack:
        copy = None
        if words.product.biased or not (
            arrays.is_memory(a) and a.dtype is words.product.packed and is_contiguous(a, 1, assumptions)
        ):
            copy = stack.enter_context(context.scratch(words.dtype, (rows, words.count(inner)), {1: words.lanes}))
            words.copy_rows(a, ZERO, rows, ZERO, words.count(inner), copy)

        def tile(column: Expr, row: Expr) -> None:
            tops, sides = _numbers(row, height, rows), _numbers(column, width, columns)

            def step(i: Expr, totals: Sequence[Expr], masked: bool) -> list[Expr]:
                word = i * words.lanes
                rights = [words.along(lines, side, word, masked) for side in sides]
                if not masked:
                    for r in range(width):
                        _prefetch(context, lines, (column + r + _ahead(height, width), i * span))
                lefts = [
                    context.read(words.dtype, words.lanes, *context.address(copy, (top, word)))
                    if copy
                    else words.along(a, top, word, masked)
                    for top in tops
                ]
                pairs = [(left, right) for left in lefts + [BIAS] * words.product.biased for right in rights]
                return [words.multiply_add(total, *pair) for total, pair in zip(totals, pairs)]

            zeros = [loops.splat(const(0, out.dtype), words.lanes)] * (height + words.product.biased) * width
            totals = context.loop(inner // span, lambda i, *totals: step(i, totals, False), zeros)
            totals = context.branch(inner % span > 0, lambda: step(inner // span, totals, True), lambda: totals)
            if words.product.biased:
                totals = tuple(total - totals[n % width - width] for n, total in enumerate(totals[:-width]))
            _finish(context, out, row, column, totals, width, initial)

        context.loop(
            scalar.cdiv(columns, width),
            lambda n: context.loop(scalar.cdiv(rows, height), lambda m: tile(n * width, m * height)),
        )


def _ahead(height: int, width: int) -> int:
    return width


def _numbers(first: Expr, count: int, size: Expr) -> list[Expr]:
    """Rows past the edge repeat the last one."""
    even = (size % count).value == 0
    return [first + r if even or not r else scalar.minimum(first + r, size - 1) for r in range(count)]


def _prefetch(context: Context, x: Expr, index: tuple[Expr, Expr]) -> None:
    for source, access in reached(x, Access(index, (), Role.TOP)):
        if (
            is_source(source)
            and access.role is not Role.STORED
            and all(any(not e.free.isdisjoint(i.free) for e in access.index) for i in index)
        ):
            memory = context.locate(source)
            context.emit(loops.Prefetch(memory.base, memory.at(access.index)))


def _finish(
    context: Context, out: Expr, row: Expr, column: Expr, totals: Sequence[Expr], width: int, initial: Expr | None
) -> None:
    """Sums each register's lanes, and adds the sums to the results that exist."""
    (rows, columns), step = out.shape, width if context.machine.shuffles else 0
    sums = _sums(totals, width) if step else [loops.fold("add", total, 0) for total in totals]
    for n, value in enumerate(sums):
        r, c = divmod(n * (step or 1), width)
        index = row + r, column + c + (LANE if step else 0)

        def add(value: Expr = value, index: tuple[Expr, Expr] = index) -> None:
            elements = Elements(context, step, scalar.minimum(columns - column, width) if step else None)
            elements.store(out, index, value + (initial or elements.value(out, index)))

        context.branch(((row + r < rows) | (r == 0)) & ((column + c < columns) | (c == 0)), add)


def _sums(registers: Sequence[Expr], width: int) -> list[Expr]:
    """The sum of each register, in vectors of `width` sums. Each round adds neighbouring lanes of two registers."""
    left, each = list(registers), loops.lanes(registers[0])
    while each > 1:
        pairs = list(zip(left[::2], left[1::2])) or [(left[0], left[0])]
        lanes = loops.lanes(left[0]) * (1 + (len(left) > 1))
        left = [loops.shuffle(a, b, range(0, lanes, 2)) + loops.shuffle(a, b, range(1, lanes, 2)) for a, b in pairs]
        each //= 2
    while loops.lanes(left[0]) < width:
        left = [loops.shuffle(a, b, range(2 * loops.lanes(a))) for a, b in zip(left[::2], left[1::2])]
    return [loops.shuffle(x, x, range(at, at + width)) for x in left for at in range(0, loops.lanes(x), width)]
