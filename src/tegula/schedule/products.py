"""Products of matrices. The operands' shapes and strides choose the kernel, and which operand it packs."""

from __future__ import annotations

import math

from tegula.ir import arrays, scalar
from tegula.ir.expr import AXES, Expr, const
from tegula.schedule.context import Context
from tegula.schedule.inner_products import inner_products, inner_tile
from tegula.schedule.layout import is_contiguous
from tegula.schedule.outer_products import outer_products, register_tile
from tegula.schedule.packing import Words
from tegula.schedule.sweeps import Output, sweep


def result_multiples(context: Context, dot: Expr) -> dict[int, int]:
    """The padding that lets a product write whole register tiles to its result."""
    rows, columns = register_tile(context, dot)
    if context.assumptions.at_most(dot.shape[-2], context.machine.skinny):
        words = Words(context, context.machine.product(dot.args[0].dtype), dot.dtype)
        tile = inner_tile(words, dot.shape[-2], dot.args[1])
        rows, columns = math.lcm(rows, tile.rows), max(columns, tile.columns)
    return {len(dot.shape) - 2: rows, len(dot.shape) - 1: max(columns, context.machine.lanes)}


def product(context: Context, target: Expr, dot: Expr) -> None:
    """Computes a product into the leading corner of a scratch buffer that has its `result_multiples`."""
    a, b, start = dot.args
    start = start.args[0] if start.op == "fill" and start.args[0].value is not None else start
    if start.value is None and start is not target:
        sweep(context, [Output(target, start if start.shape else arrays.view(start, dot.shape, ()), whole=True)])

    def matrices(*batch: Expr) -> None:
        out, left, right = (arrays.view(x, x.shape[-2:], [*batch, *AXES[:2]]) for x in (target, a, b))
        _matrices(context, out, left, right, start if start.value is not None else None)

    context.nest(dot.shape[:-2], matrices)


def _matrices(context: Context, out: Expr, a: Expr, b: Expr, initial: Expr | None) -> None:
    """Where one operand has few rows or columns, the other is read just once, so packing it would not pay."""
    assumptions, skinny, (rows, columns) = context.assumptions, context.machine.skinny, out.shape
    if assumptions.at_most(rows, skinny):
        if is_contiguous(b, 0, assumptions):
            inner_products(context, out, a, b, initial)
        else:
            outer_products(context, out, a, b, initial, packs=False)
    elif assumptions.at_most(columns, skinny) and assumptions.at_most(columns, 4) and is_contiguous(a, 1, assumptions):
        turned = arrays.dot(arrays.transpose(b), arrays.transpose(a), const(0, out.dtype))
        with context.scratch(out.dtype, turned.shape, result_multiples(context, turned)) as buffer:
            product(context, buffer, turned)
            sweep(context, [Output(out, scalar.apply("add", arrays.transpose(buffer), initial or out))])
    else:
        outer_products(context, out, a, b, initial, packs=True)
