"""Walks an array in chunks that fit the registers, once its operands are where the threads can read them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from tegula.ir import arrays, scalar, semantics
from tegula.ir.accesses import Role, everywhere, reached, varies
from tegula.ir.expr import AXES, ZERO, Buffer, Expr, Shape, const, nodes
from tegula.schedule.context import outer_count
from tegula.schedule.layout import memory_views
from tegula.schedule.sweeps import pieces, replaced_in
from tegula.targets.cuda.emitter import FP8
from tegula.targets.cuda.facts import UNBOUNDED
from tegula.targets.cuda.instructions import SHARED
from tegula.targets.cuda.layouts import Layout
from tegula.targets.cuda.schedule import transfers
from tegula.targets.cuda.schedule.coalescing import dense_axis, natural_layout
from tegula.targets.cuda.schedule.frames import Frame, route_to
from tegula.targets.cuda.schedule.kernel import Kernel

Totals = Sequence[Expr]

_IN_FLIGHT = 48  # words that a thread loads or stores for one chunk
_TOTALS = 64  # words of a reduction's totals in a thread
_LONGEST = 2500  # instructions for one chunk, roughly
_TURNED = range(256, (1 << 14) + 1)  # elements of a transposed operand that pass through shared memory


def _divides(x: Expr) -> bool:
    return x.op in ("floordiv", "mod") and x.args[1].value is None


def _cost(x: Expr) -> int:
    if x.op == "cast" and (x.dtype in FP8 or x.args[0].dtype in FP8):
        return 16  # older GPUs have no instruction for it
    cost = 8 if x.op in ("exp", "exp2", "div", "sqrt") else 60 if x.op in semantics.MATH or _divides(x) else 1
    return cost * (4 if x.dtype.bits == 64 and cost > 1 else 1)


def work(exprs: Sequence[Expr]) -> int:
    """About how many instructions an element takes."""
    return 1 + sum(_cost(part) for part in nodes(exprs) if part.shape and scalar.is_elementwise(part) and part.buffers)


class Sweep:
    """`exprs` are the arrays to evaluate, with shared memory standing in for what a thread cannot reach itself.

    `capacities` may be larger than the shape needs. With `at_once`, there is one chunk. Chunks of held buffers are
    unrolled, since a register has no run-time index.
    """

    def __init__(
        self,
        kernel: Kernel,
        layout: Layout,
        shape: Shape,
        exprs: Sequence[Expr],
        target: Expr | None,
        capacities: Sequence[int] | None = None,
        at_once: bool = False,
        reduced: Sequence[int] = (),
    ) -> None:
        self.kernel, self.layout, self.shape, self.exprs = kernel, layout, shape, list(exprs)
        self.capacities = tuple(capacities or kernel.facts.capacities(shape))
        self._reduced = reduced
        self._target, self._walks_all, self._copies = target, capacities is not None, list[Expr]()
        held = [kernel.held[x] for x, _ in self._sources(self.exprs) if x in kernel.held]
        is_bound = any(x.layout.registers(x.capacities) > 4 for x in held) and layout.registers(self.capacities) <= 256
        self.is_unrolled = is_bound or (target is not None and not kernel.held.keys().isdisjoint(target.buffers))
        self.chunk = self.capacities if at_once else self._chunk()
        self._bring_upright()
        self._leave_registers()
        kernel.touch(self.exprs, [target])

    def _sources(self, exprs: Sequence[Expr]) -> list[tuple[Expr, Shape]]:
        start = everywhere(self.shape)
        found = (pair for x in exprs for pair in reached(x, start if x.shape else start._replace(position=())))
        return list({(x, at.position): None for x, at in found if arrays.is_source(x) and at.role is not Role.STORED})

    def _chunk(self) -> tuple[int, ...]:
        """Short axes are taken whole first, since what is broadcast along them is then loaded once."""
        kernel, layout, capacities, fastest = self.kernel, self.layout, self.capacities, self.layout.fastest
        sources = self._sources([*self.exprs, *filter(None, [self._target])])
        spans = [(x, [k for k in range(len(capacities)) if any(_follows(f, k) for f in at)]) for x, at in sources]
        cost, room = 0 if self.is_unrolled else work(self.exprs), max(min(_IN_FLIGHT, kernel.room // 2), 8)

        def fits(chunk: Sequence[int], room: int = room) -> bool:
            counts, needed = [len(layout.offsets(axis, size)) for axis, size in enumerate(chunk)], 0.0
            for x, axes in (span for span in spans if span[0] not in kernel.held):
                rows = math.prod(counts[k] for k in axes if k != fastest)
                along, run = (
                    (counts[fastest], layout.run(fastest)) if fastest is not None and fastest in axes else (1, 1)
                )
                needed += rows * along * max(x.dtype.size / 4, 1 / run) + (rows - 1) // 2  # and their addresses
            totals = math.prod(count for k, count in enumerate(counts) if k not in self._reduced) * bool(self._reduced)
            is_light = self.is_unrolled or totals * max(self.exprs[0].dtype.size // 4, 1) <= _TOTALS
            return needed <= room and math.prod(counts) * cost <= _LONGEST and is_light

        is_alone = sum(x not in kernel.held for x, _ in spans) == 1  # then a later statement may find it in registers
        if layout.registers(capacities) <= 256 and fits(capacities, max(room, min(64, kernel.room) * is_alone)):
            return capacities
        chunk = [min(layout.span(axis), capacity) for axis, capacity in enumerate(capacities)]
        for axis in sorted(range(len(chunk)), key=lambda axis: (capacities[axis], -axis)):
            while chunk[axis] < capacities[axis]:
                larger = [min(2 * size, capacities[k]) if k == axis else size for k, size in enumerate(chunk)]
                if not fits(larger):
                    break
                chunk = larger
        return tuple(chunk)

    def _replace(self, old: Expr, layout: Layout | None, skewed: bool = False) -> Buffer:
        self.kernel.place(copy := Buffer("copy", old.dtype, old.shape), {}, skewed)
        self._copies.append(copy)
        compute(self.kernel, layout, copy, old)
        return copy

    def _bring_upright(self) -> None:
        """A view that is contiguous across the lanes' direction is read along its own, into shared memory."""
        kernel, across = self.kernel, self.layout.fastest
        for view in memory_views(self.exprs):
            along = dense_axis(kernel, view) if len(view.shape) == len(self.shape) else None
            if across is None or along is None or along == across or not varies(view, across):
                continue
            capacities, own = kernel.facts.capacities(view.shape), natural_layout(kernel, view.shape, [view])
            fills_sectors = min(self.layout.run(along), self.chunk[along]) * view.dtype.size >= 32
            if (
                math.prod(capacities) in _TURNED
                and capacities[along] >= 8
                and own.fastest == along
                and not fills_sectors
            ):
                copy = self._replace(view, own, skewed=True)
                self.exprs = [replaced_in(x, view, copy, {}) for x in self.exprs]

    def _leave_registers(self) -> None:
        """Registers of other threads are read through shared memory."""
        kernel, capacities = self.kernel, self.kernel.facts.capacities(self.shape)
        looped = [
            AXES[axis] for axis, size in enumerate(self.chunk) if size < self.capacities[axis] and not self.is_unrolled
        ]
        for source, formulas in self._sources(self.exprs):
            if (held := kernel.held.get(source)) and any(source in x.free for x in self.exprs):
                moves = any(axis in formula.free for axis in looped for formula in formulas)
                if moves or route_to(held, formulas, self.layout, capacities) is None:
                    copy = self._replace(source, held.layout)
                    self.exprs = [arrays.substitute(x, {source: copy}) for x in self.exprs]

    def frame(self, origin: Shape | None = None) -> Frame:
        frame = Frame(self.kernel, self.layout, self.shape, self.chunk, origin)
        frame.updated = self._target.buffers if self._target else set()
        return frame

    def walk(
        self,
        axes: Sequence[int],
        body: Callable[[Shape, Totals], Totals | None],
        totals: Totals = (),
        origin: Shape | None = None,
    ) -> Totals:
        """`totals = body(origin, totals)` for each chunk along some axes."""
        start = origin or (ZERO,) * len(self.shape)
        axes = [axis for axis in axes if self.chunk[axis] < self.capacities[axis]]
        if not axes:
            return body(start, totals) or ()
        if self.is_unrolled:
            for first in range(0, self.capacities[axes[0]], self.chunk[axes[0]]):
                totals = self.walk(axes[1:], body, totals, arrays.replaced(start, axes[0], const(first)))
            return totals
        axis, sizes = axes[0], tuple(map(const, self.capacities)) if self._walks_all else self.shape
        extent = outer_count(tuple(sizes[k] for k in axes))
        if self.capacities[axis] < UNBOUNDED:
            extent = scalar.minimum(extent, self.capacities[axis])
        return self.kernel.loop(
            scalar.cdiv(extent, self.chunk[axis]),
            lambda i, *carried: self.walk(axes[1:], body, carried, arrays.replaced(start, axis, i * self.chunk[axis])),
            totals,
        )

    def each_frame(self, body: Callable[[Frame], None]) -> None:
        self.walk(range(len(self.shape)), lambda origin, _: body(self.frame(origin)))

    def __enter__(self) -> Sweep:
        return self

    def __exit__(self, *_: object) -> None:
        for copy in self._copies:
            self.kernel.release(copy)


def _follows(formula: Expr, axis: int) -> bool:
    """A gathered position may differ along any axis."""
    return AXES[axis] in formula.free or any(var.name.startswith("@inner") for var in formula.free)


def common_shape(target: Expr, value: Expr) -> Shape:
    """Of two sizes that are equal at run time, the one that is better known."""
    return tuple(min(pair, key=lambda size: size.hi) for pair in zip(value.shape or target.shape, target.shape))


def compute(kernel: Kernel, layout: Layout | None, target: Expr, value: Expr, whole: bool = False) -> None:
    """Writes an elementwise value to a view of memory, or to the corner of a held buffer."""
    for box, piece in pieces(target, value):
        _compute_piece(kernel, layout, box, piece, whole)


def _compute_piece(kernel: Kernel, layout: Layout | None, target: Expr, value: Expr, whole: bool) -> None:
    held, shape = kernel.held.get(arrays.unview(target)[0]), common_shape(target, value)
    chosen = held.layout if held else layout or natural_layout(kernel, shape, [target, value])
    capacities = held and tuple(map(min, held.capacities, kernel.facts.capacities(shape)))
    with Sweep(kernel, chosen, shape, [value], target, capacities) as sweep:
        sweep.each_frame(lambda frame: deliver(frame, target, frame.values(sweep.exprs[0]), whole))


def deliver(frame: Frame, target: Expr, values: list[Expr], whole: bool = False) -> None:
    """Writes a frame's values. A held target has the frame's layout."""
    kernel, buffer = frame.kernel, arrays.unview(target)[0]
    if buffer not in kernel.held:
        if kernel.locate(buffer).base is not SHARED and dense_axis(kernel, target) == len(frame.shape) - 1:
            frame, values = transfers.widened(frame, values)
        transfers.store(frame, target, values)
        return
    old = dict(zip(itertools.product(*kernel.held[buffer].offsets), kernel.cells[buffer]))
    places = frame.places_in_buffer
    if not whole and target is not buffer:
        masks = frame.valid(range(len(frame.shape)))
        values = [scalar.select(mask, new, old.get(at, new)) for mask, new, at in zip(masks, values, places)]
    new = dict(zip(places, kernel.pinned(values)))
    kernel.cells[buffer] = tuple(new.get(at, value) for at, value in old.items())


@contextlib.contextmanager
def receiving(kernel: Kernel, target: Expr, layout: Layout | None, whole: bool) -> Iterator[Expr]:
    """A target that frames of a layout can be delivered to, or with `None` any frames: if need be, one in between."""
    held = kernel.held.get(arrays.unview(target)[0])
    if held is None or held.layout == layout:
        yield target
        return
    with kernel.scratch(target.dtype, target.shape, {}) as buffer:
        yield buffer
        compute(kernel, None, target, buffer, whole)
