"""Products of matrices. The operands' shapes and strides choose between two register kernels."""

from __future__ import annotations

from collections.abc import Callable

from tegula.ir import arrays
from tegula.ir.expr import AXES, Expr, Shape
from tegula.schedule.context import Context
from tegula.schedule.inner_products import inner_products
from tegula.schedule.layout import is_contiguous
from tegula.schedule.outer_products import Reuse, outer_products, register_tile
from tegula.schedule.sweeps import Output, sweep


def result_multiples(context: Context, dot: Expr) -> dict[int, int]:
    """The padding that lets a product write whole register tiles to its result."""
    rows, columns = register_tile(context, dot)
    return {len(dot.shape) - 2: rows, len(dot.shape) - 1: max(columns, context.machine.lanes)}


def product(context: Context, target: Expr, dot: Expr, reuse: Reuse | None) -> None:
    """Computes a product into the leading corner of a scratch buffer that has its `result_multiples`."""
    a, b, start = dot.args
    if start.value is None and start is not target:
        start = start if start.shape else arrays.view(start, dot.shape, ())
        if start.op == "fill" and start.args[0].value is not None:
            start = start.args[0]
        else:
            sweep(context, [Output(target, start, whole=True)])
    initial = start if start.value is not None else None
    assumptions, rank, skinny = context.assumptions, len(dot.shape), context.machine.skinny

    def matrices(batch: Shape) -> None:
        out, left, right = (arrays.view(x, x.shape[-2:], [*batch, *AXES[:2]]) for x in (target, a, b))
        few_rows = assumptions.at_most(a.shape[-2], skinny)
        if few_rows and is_contiguous(right, 0, assumptions):
            inner_products(context, out, left, right, initial)
        elif not few_rows and assumptions.at_most(b.shape[-1], skinny // 2) and is_contiguous(left, 1, assumptions):
            inner_products(context, *map(arrays.transpose, (out, right, left)), initial)
        else:
            outer_products(
                context,
                out,
                left,
                right,
                initial,
                not few_rows,
                reuse if rank == 2 or all(size.hi <= 1 for size in dot.shape[:-2]) else None,
            )

    _nest(context, dot.shape[:-2], (), matrices)


def _nest(context: Context, sizes: Shape, index: Shape, body: Callable[[Shape], None]) -> None:
    if sizes:
        context.loop(sizes[0], lambda i: _nest(context, sizes[1:], (*index, i), body))
    else:
        body(index)
