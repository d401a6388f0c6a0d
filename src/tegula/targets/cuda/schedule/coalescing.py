"""Chooses the layout in which a statement's global memory is read and written in whole lines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tegula.ir import arrays, polynomial
from tegula.ir.accesses import Role, everywhere, reached
from tegula.ir.expr import AXES, ZERO, Expr, Shape
from tegula.targets.cuda.instructions import SHARED
from tegula.targets.cuda.layouts import Layout, blocked
from tegula.targets.cuda.schedule.kernel import Kernel

_WIDEST = 16
_SHORT = 32  # elements that one thread reduces sooner than several could share their totals


class _Stream(NamedTuple):
    """Global memory that a statement sweeps: how many of its elements, and the axis along which they are dense."""

    elements: int
    axis: int | None
    item_size: int
    address: Expr


def _streams(kernel: Kernel, shape: Shape, x: Expr) -> list[_Stream]:
    found, capacities = [], kernel.facts.capacities(shape)
    for source, access in reached(x, everywhere(shape)) if x.shape else ():
        if arrays.is_source(source) and access.role is not Role.STORED and arrays.members(source)[0] in kernel.memory:
            memory = kernel.locate(source)
            offset, size = memory.at(access.position), source.dtype.size
            steps = {k: polynomial.coefficient(offset, AXES[k]) for k in range(len(shape)) if AXES[k] in offset.free}
            dense = next((k for k, step in reversed(steps.items()) if step and step.value in (size, -size)), None)
            if steps and memory.base is not SHARED:
                rest = arrays.substitute(offset, {AXES[dense]: ZERO}) if dense is not None else offset
                found.append(_Stream(math.prod(capacities[k] for k in steps), dense, size, memory.base + rest))
    return found


def dense_axis(kernel: Kernel, x: Expr) -> int | None:
    """The axis along which the largest global memory under `x` is dense."""
    return max(_streams(kernel, x.shape, x), key=lambda s: s.elements, default=_Stream(0, None, 0, ZERO)).axis


def natural_layout(
    kernel: Kernel, shape: Shape, exprs: Sequence[Expr], others: Sequence[Expr] = (), reduced: Sequence[int] = ()
) -> Layout:
    """The first of equally large streams decides the direction. `others` of this shape will share the layout."""
    facts, capacities = kernel.facts, kernel.facts.capacities(shape)
    streams = [stream for x in (*exprs, *others) for stream in _streams(kernel, shape, x)]
    dense = [stream for stream in streams if stream.axis is not None]
    long = [axis for axis, capacity in enumerate(capacities) if capacity > 1]
    axis = max(dense, key=lambda stream: stream.elements).axis if dense else long[-1] if long else None
    most = max((stream.elements for stream in dense), default=0)
    along = [stream for stream in dense if stream.axis == axis and stream.elements == most]
    run = _WIDEST // min((stream.item_size for stream in along), default=max(x.dtype.size for x in exprs))
    run = min(run, max(math.prod(capacities) // kernel.threads, 1), 8 if any(s.item_size > 2 for s in along) else 16)
    run = 1 << run.bit_length() - 1
    aligned = [s for s in along if run == 1 or facts.divides(min(run * s.item_size, _WIDEST), s.address)]
    if 2 * len(aligned) < len(along):
        run = 1
    return blocked(kernel.threads, capacities, axis, run, [k for k in reduced if capacities[k] <= _SHORT])
