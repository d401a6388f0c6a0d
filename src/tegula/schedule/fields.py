"""Finds the fields of records, such as `x[:, 0]`, `x[:, 1]` and `x[:, 2]`, that one sweep reads or writes.

Whole registers of records then move between memory and the processor, and shuffles part or join their fields.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.expr import AXES, Expr
from tegula.schedule.context import Context
from tegula.types.dtypes import bool_

_LONGEST = 16  # elements of a record
_SPARSEST = 3  # of them for each field that is read


class Fields(NamedTuple):
    """Views that take `step` elements from lane to lane. Each lies its number of `places` after the first."""

    views: list[Expr]
    places: list[int]
    step: int


def fields_among(context: Context, views: Sequence[Expr], axis: int) -> Iterator[Fields]:
    alike: dict[tuple[Expr, Expr], dict[Expr, Expr]] = collections.defaultdict(dict)
    for view in views:
        if view.dtype is not bool_ and view.buffers.isdisjoint(context.unstored):
            offset = context.address(view, arrays.positions(view.shape))[1]
            if step := polynomial.coefficient(offset, AXES[axis]):
                alike[arrays.unview(view)[0], step][view] = offset
    for (source, step), offsets in alike.items():
        size, most = source.dtype.size, min(_SPARSEST * len(offsets), _LONGEST)
        is_short = (step > size) & (step <= most * size) & scalar.eq(step % size, 0)
        if len(offsets) > 1 and context.assumptions.decide(is_short):
            yield from _in_records(context, offsets, context.assumptions.fix(step) or 0, size)


def _in_records(context: Context, offsets: dict[Expr, Expr], step: int, size: int) -> Iterator[Fields]:
    assumptions, waiting = context.assumptions, list(offsets)
    while waiting:
        gaps = {view: offsets[view] - offsets[waiting[0]] for view in waiting}
        is_near = {x: (scalar.apply("abs", gap) < step) & scalar.eq(gap % size, 0) for x, gap in gaps.items()}
        near = {x: (assumptions.fix(gaps[x]) or 0) // size for x in waiting if assumptions.decide(is_near[x])}
        waiting = [view for view in waiting if view not in near]
        if len(near) > 1:
            views = sorted(near, key=near.__getitem__)
            yield Fields(views, [near[view] - near[views[0]] for view in views], step // size)
