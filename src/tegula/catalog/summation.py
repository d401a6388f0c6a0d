"""Sums and products of floats in a stated order. The `reduce` primitive leaves the order to the target."""

from __future__ import annotations

import math

from tegula.catalog.bands import in_bands
from tegula.ir import arrays, scalar, semantics
from tegula.ir.builder import current
from tegula.ir.expr import AXES, ONE, Expr, as_index, const
from tegula.ir.sequential import IN_SEQUENCE, add_up, slices, store
from tegula.types.dtypes import DType

_GROUP = 8  # slices that one statement combines, in registers
_BAND = 512  # the most totals that one block keeps
_SQUARE = 64


def _filled(x: Expr, axis: int, size: int, kind: str, dtype: DType) -> Expr:
    return arrays.fill(arrays.replaced(x.shape, axis, as_index(size)), const(semantics.identity(kind, dtype), dtype))


def _runs_down_columns(x: Expr) -> bool:
    """Whether the first axis is the one that is contiguous in memory."""
    source, indices = arrays.unview(x)
    along = [k for k, index in enumerate(indices) if AXES[0] in index.free]
    if len(along) != 1 or not arrays.is_memory(x):
        return False
    strides = arrays.members(source)[0].strides if source.op != "flat" else None
    if strides is None:
        return along[0] == len(indices) - 1 > 0
    return bool(current().assumptions.decide(scalar.eq(strides[along[0]], x.dtype.size)))


def sum_in_sequence(x: Expr, dtype: DType) -> Expr:
    """`(x[0] + x[1]) + x[2]` and so on, along the first axis, which keeps size 1."""
    totals = current().allocate(dtype, (ONE, *x.shape[1:]))
    across = next((axis for axis, size in enumerate(totals.shape) if size.hi > 1), None)
    is_turned, is_local = across is not None and _runs_down_columns(x), current().task is not None

    def add_band(source: Expr, target: Expr) -> None:
        own = target if is_local else current().allocate(dtype, target.shape)  # whole vectors, which no core shares
        add_up(source, own, _SQUARE if is_turned else None)  # the schedule transposes such copies in registers
        if own is not target:
            store(target, own)

    if across is None:
        in_bands(ONE, ONE, lambda *_: add_band(x, totals))
    else:
        inner = scalar.maximum(scalar.product(x.shape[across + 1 :]), 1)
        half = scalar.clamp(scalar.cdiv(x.shape[across] * inner, 2 * _SQUARE) * _SQUARE, _SQUARE, _BAND)
        band = scalar.maximum((_SQUARE if is_turned else half) // inner, 1)
        in_bands(x.shape[across], band, lambda *span: add_band(*(slices(y, across, *span) for y in (x, totals))))
    return totals if is_local else current().hold(totals, (IN_SEQUENCE, (x,), {}))


def combine_in_pairs(kind: str, x: Expr, axis: int, dtype: DType) -> Expr:
    """Combines neighbours along `axis`, then their results, and so on. One that has no partner moves up as it is."""
    builder, size = current(), x.shape[axis]
    partial = builder.allocate(dtype, arrays.replaced(x.shape, axis, size // _GROUP + 1))

    def trees(source: Expr, count: Expr) -> Expr:
        level = [scalar.cast(slices(source, axis, k, count, _GROUP), dtype) for k in range(_GROUP)]
        while level[1:]:
            level = [scalar.apply(kind, *pair) for pair in zip(level[::2], level[1::2])]
        return level[0]

    def shorten(source: Expr, count: Expr) -> tuple[Expr]:
        """Three levels at once. Gives how many results they leave."""
        whole, rest = count // _GROUP, count % _GROUP
        last = builder.hold(_filled(x, axis, _GROUP, kind, dtype))
        store(slices(last, axis, 0, rest), scalar.cast(slices(source, axis, whole * _GROUP, rest), dtype))
        store(slices(partial, axis, 0, whole), trees(source, whole))
        store(slices(partial, axis, whole, ONE), trees(last, ONE))
        return (scalar.cdiv(count, _GROUP),)

    def again(_: Expr, count: Expr) -> tuple[Expr, ...]:
        count = scalar.clamp(count, 0, partial.shape[axis])
        return builder.branch(count > 1, lambda: shorten(partial, count), lambda: (count,))

    steps = math.ceil(max(size.hi - 1, 0).bit_length() / math.log2(_GROUP))
    builder.loop(steps - 1, again, shorten(x, size))
    return slices(partial, axis, 0, ONE)
