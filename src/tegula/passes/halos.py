"""Loads once, with its padding, the tile over which a loop slides. Each step then reads plain memory.

for k in range(n): load(x, [i + k], [64], pad=0)    becomes    h = load(x, [i], [63 + n], pad=0); h[k : k + 64]
"""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import AXES, FALSE, TRUE, ZERO, Buffer, Expr, Shape, Var, as_index, nodes
from tegula.ir.paddings import padded_box
from tegula.ir.stmt import Check, Function, Let, Loop, Region, Stmt, defined, walk, written
from tegula.types import limits
from tegula.types.dtypes import i64

_FEWEST_STEPS = 10  # below which masks cost less than a copy
_FEW_STEPS = 33  # up to which the tile has a fixed place and pitch
_SLIDES = 8  # steps that a tile takes, at least, to move by its own size


class _Load(NamedTuple):
    """A padded load: `leading` indices into a tensor, and a box in its other axes."""

    tensor: Expr
    leading: Shape
    starts: Shape
    shape: Shape
    filler: Expr

    def value(self, is_safe: Expr = TRUE) -> Expr:
        """It is nothing but padding, and reads no memory, unless it `is_safe`."""
        extents = self.tensor.shape[len(self.leading) :]
        extents = arrays.replaced(extents, 0, scalar.select(is_safe, extents[0], 0))
        source = arrays.view(self.tensor, extents, [*self.leading, *AXES[: len(extents)]])
        return padded_box(source, self.starts, self.shape, self.filler)


def load_halos(function: Function) -> Function:
    stmts = list(walk(function.body.body))
    if not any(isinstance(stmt, Loop) for stmt in stmts) or not any(map(_padded_load, stmts)):
        return function
    return dataclasses.replace(function, body=_Stager(written(stmts), function.assumptions).region(function.body, []))


def _padded_load(stmt: Stmt) -> _Load | None:
    """The operator's arguments are only a hint, which counts if it gives the very same value."""
    if not (isinstance(stmt, Let) and stmt.value and stmt.value.op == "concat" and stmt.composite):
        return None
    (name, operands, options), rank = stmt.composite, len(stmt.value.shape)
    if name != "load" or len(operands) != 1 or "offsets" not in options or not arrays.is_memory(operands[0]):
        return None
    offsets = [as_index(x) for x in options["offsets"] if isinstance(x, int | Expr)]
    if len(offsets) != len(operands[0].shape) or any(offset.dtype is not i64 for offset in offsets):
        return None
    filler = next(part.args[0] for part in nodes([stmt.value]) if part.op == "fill")
    load = _Load(operands[0], tuple(offsets[:-rank]), tuple(offsets[-rank:]), stmt.value.shape, filler)
    return load if load.value() is stmt.value else None


class _Stager:
    def __init__(self, refs: set[Buffer], assumptions: Assumptions) -> None:
        self.refs, self.assumptions = refs, assumptions
        self.halos: dict[Loop, list[Stmt]] = {}  # what has to come before each loop
        self.passed: dict[Loop, list[Expr]] = collections.defaultdict(list)  # what its own body has checked so far

    def region(self, region: Region, around: list[Loop]) -> Region:
        """`around` holds the loops that run this region in every step, outermost first."""
        body: list[Stmt] = []
        for stmt in region.body:
            if isinstance(stmt, Check) and around:
                self.passed[around[-1]].append(stmt.condition)
            inner = [*around, stmt] if isinstance(stmt, Loop) and stmt.stop is FALSE else []
            new = stmt.with_regions(self.region, inner)
            if (load := _padded_load(stmt)) and (view := self._from_halo(load, around)):
                new = stmt.replace(value=view, composite=None)
            body += (
                [*self.halos.pop(stmt, ()), new] if isinstance(stmt, Loop) else [new if stmt.regions or load else stmt]
            )
        return Region(body, region.yields)

    def _from_halo(self, load: _Load, around: list[Loop]) -> Expr | None:
        loops = next((around[k:] for k in range(len(around)) if self._slides(load, around[k:])), [])
        if not loops or scalar.product(loop.count for loop in loops).hi < _FEWEST_STEPS:
            return None
        starts, shape = list(load.starts), list(load.shape)
        for loop in loops:
            most = _FEW_STEPS if self.assumptions.at_most(loop.count, _FEW_STEPS) else limits.EXTENT
            last = scalar.clamp(loop.count - 1, 0, most - 1)
            for axis, start in enumerate(load.starts):
                step = _step(start, loop.index) or 0
                starts[axis] = arrays.substitute(starts[axis], {loop.index: last if step < 0 else ZERO})
                shape[axis] += last * abs(step)
        halo = load._replace(starts=tuple(starts), shape=tuple(scalar.minimum(n, limits.EXTENT) for n in shape))
        inner = defined(loops[:1])  # the halo comes before the checks of the load's view and leading indices
        is_safe = scalar.every(x for loop in loops for x in self.passed[loop] if inner.isdisjoint(x.free))
        let = Let(buffer := Buffer("halo", load.tensor.dtype, halo.shape), halo.value(is_safe))
        self.halos.setdefault(loops[0], []).append(let.replace(location=loops[0].location))
        return arrays.box(buffer, [own - first for own, first in zip(load.starts, starts)], load.shape)

    def _slides(self, load: _Load, loops: list[Loop]) -> bool:
        """Whether these loops move the box along by a little, each along one axis, and change nothing else."""
        inner, indices = defined(loops[:1]), {loop.index for loop in loops}
        fixed = [load.tensor, *load.leading, load.filler, *(loop.count for loop in loops)]
        if any(not expr.free.isdisjoint(inner | self.refs) for expr in fixed):
            return False
        for loop in loops:
            steps = [_step(start, loop.index) for start in load.starts]
            is_slow = all(
                step is not None and abs(step) <= max(n.lo // _SLIDES, 1) for step, n in zip(steps, load.shape)
            )
            if not is_slow or sum(map(bool, steps)) != 1:
                return False
        return all(start.free.isdisjoint(inner - indices) for start in load.starts)


def _step(start: Expr, index: Var) -> int | None:
    step = polynomial.coefficient(start, index)
    return step.value if step else None
