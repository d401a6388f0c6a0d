"""The exact test for two views that share memory, for where `overlap` has no closed form.

They do if a sum of multiples of their steps equals the distance between them. The search takes the longest step first.
Views of one shape leave it two choices at most for each, and views of different shapes one for each row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.builder import Builder
from tegula.ir.expr import AXES, FALSE, ONE, TRUE, ZERO, Expr, Shape, const, nodes

_UNROLLED = 2


class _Footprint(NamedTuple):
    """The row-major positions that a view takes in its `root`: `first`, plus up to `count - 1` of each step."""

    root: Expr
    first: Expr
    moves: list[tuple[Expr, Expr]]  # steps and counts

    def end(self, extreme: Callable[[Expr, int], Expr]) -> Expr:
        return sum((extreme(step * (count - 1), 0) for step, count in self.moves), self.first)


def _footprint(x: Expr, unit: int) -> _Footprint:
    """In `unit`s of bits. Where the width changes along an axis that is not the root's last, whole rows count."""
    source, indices = arrays.unview(x)
    run = [(ONE, const(x.dtype.width // unit))]
    if source.op != "retyped":
        root = source.args[0] if source.op == "flat" else source
        return _along(root, arrays.linear(indices, source.shape) * (x.dtype.width // unit), x.shape, run)
    root, first, moves = _footprint(inner := source.args[0], unit)
    *outer, (step, count), inner_run = moves
    start = sum((index * stride for index, (stride, _) in zip(indices, outer)), first)
    if x.dtype.width == inner.dtype.width:
        return _along(root, start + indices[-1] * step, x.shape, run)
    if step.value == inner.dtype.width // unit or count is ONE:
        return _along(root, start + indices[-1] * (x.dtype.width // unit), x.shape, run)
    return _along(root, start, x.shape, [(step, count), inner_run])


def _along(root: Expr, position: Expr, shape: Shape, rest: list[tuple[Expr, Expr]]) -> _Footprint:
    steps = (polynomial.coefficient(position, axis) or ZERO for axis in AXES)
    (first,) = arrays.at([position], [ZERO] * len(shape))
    return _Footprint(root, first, [*zip(steps, shape), *rest])


def _choices(root: Expr) -> list[tuple[Expr, Expr]]:
    """Each buffer that a root may be, and when it is."""
    if root.op != "pick":
        return [(root, TRUE)]
    return [(member, scalar.eq(root.args[0], at)) for at, member in enumerate(root.args[1:])]


def _are_one(a: Expr, b: Expr) -> Expr:
    both = (here & there for x, here in _choices(a) for y, there in _choices(b) if x is y)
    return TRUE if a is b else scalar.some(both)


def search(builder: Builder, a: Expr, b: Expr, possible: Expr, found: Callable[[Expr], None]) -> None:
    """Calls `found` with conditions. One of them holds just if the views share memory, which has to be `possible`."""
    unit = min(part.dtype.width for part in nodes([a, b]) if arrays.is_memory(part) or part.op == "retyped")
    first, second = _footprint(a, unit), _footprint(b, unit)
    most: dict[Expr, Expr] = {}
    for signed, count in first.moves + second.moves:
        step = scalar.maximum(signed, -signed)
        most[step] = most.get(step, ZERO) + scalar.select(step > 0, count - 1, 0)
    known = builder.assumptions
    steps = sorted(most, key=lambda step: known.example(step) if known.knows(step) else step.hi, reverse=True)

    def descend(levels: list[tuple[Expr, Expr]], distance: Expr, holds: Expr) -> None:
        if holds is FALSE or not levels:
            return found(holds & scalar.eq(distance, 0))
        (step, times), *lower = levels
        reach = sum((each * count for each, count in lower), ZERO)
        least = scalar.maximum(scalar.cdiv(distance - reach, step), 0)
        choices = scalar.minimum(distance // step, times) + 1 - least

        def choose(k: Expr) -> None:
            descend(lower, distance - (least + k) * step, holds & (k < choices))

        if (bound := min((reach // step + 1).hi, choices.hi)) <= _UNROLLED or not lower:
            for k in range(bound if lower else 1):
                choose(const(k))
        else:
            builder.loop(scalar.select(holds, choices, 0), choose)

    levels = [(scalar.maximum(step, 1), most[step]) for step in steps if most[step] is not ZERO]
    holds = scalar.every([possible, _are_one(first.root, second.root), *(size > 0 for size in a.shape + b.shape)])
    descend(levels, second.end(scalar.maximum) - first.end(scalar.minimum), holds)
