"""Warp specialisation: one spare thread has the copy engine fill rings of tiles, while the others multiply.

The kernel is written once. The producer's program is the slice of it that leads to the `Produce` statements, so it
meets the same branches, loops and checks as the consumers do, only sooner.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tegula.ir import arrays, scalar
from tegula.ir.accesses import follows
from tegula.ir.expr import AXES, FALSE, ZERO, Buffer, Expr, Shape, const
from tegula.ir.prune import prune
from tegula.ir.stmt import Function, If, Let, Loop, Region, Stmt, needed, walk
from tegula.targets.cuda.instructions import MAPS, SHARED, THREAD, Leave, Ptx
from tegula.targets.cuda.launches import MAP_BYTES, TensorMap
from tegula.targets.cuda.machines import CONSUMER_REGISTERS, PRODUCER_REGISTERS, WARP, WARPGROUP
from tegula.targets.cuda.schedule.copies import HEADROOM, TILE_ALIGNMENT
from tegula.targets.cuda.schedule.kernel import DeclinedError, Kernel
from tegula.targets.cuda.schedule.products import Tile
from tegula.targets.cuda.tiles import PANEL, Stage
from tegula.types.dtypes import i32, i64, u32

_MOST_MAPS = 16
_FARTHEST = 1 << 30  # size of a source. Coordinates have 32 bits, so a tile that lies further out is moved to here.


@dataclass(eq=False)
class Produce(Stmt):
    """What the producer alone runs."""

    body: Region

    REGIONS = ("body",)


class _Box(NamedTuple):
    """A tile as the copy engine finds it. `zeros_from` is where its source ends along the inner axis of the product."""

    tensor_map: TensorMap
    geometry: Shape
    position: Shape
    zeros_from: Expr


class _Ring(NamedTuple):
    box: _Box
    start: Expr
    signals: Expr  # for each slot, one that says that it is full and one that it is free
    depth: int


def _box(kernel: Kernel, stage: Stage) -> _Box | None:
    (source, formulas), size, facts = arrays.unview(stage.value), stage.var.dtype.size, kernel.facts
    if not stage.swizzled or not arrays.is_memory(stage.value) or source.op == "flat" or len(formulas) > 5:
        return None
    found = [follows(formulas, axis) for axis in AXES[:2]]
    if not source.free.isdisjoint(kernel.inside | kernel.written) or not found[0] or not found[1] or stage.lines > 256:
        return None
    (inner, start), (outer, _) = found[stage.axis] or found[0], found[1 - stage.axis] or found[0]
    memory, order = kernel.locate(source), [inner, outer, *(k for k in range(len(formulas)) if k not in (inner, outer))]
    strides, sizes = [memory.strides[k] for k in order[1:]], [source.shape[k] for k in order]
    if (
        inner == outer
        or memory.strides[inner].value != size
        or not all(facts.assumptions.at_most(n, _FARTHEST) for n in sizes)
    ):
        return None
    is_usable = scalar.every([x > 0 for x in (*sizes, *strides)] + [x < 1 << 40 for x in strides])
    if not facts.assumptions.decide(is_usable) or not all(
        facts.divides(16, x) for x in (memory.base, start * size, *strides)
    ):
        return None
    position = tuple(scalar.minimum(x, _FARTHEST) for x in arrays.at([formulas[k] for k in order], (ZERO, ZERO)))
    end = source.shape[found[1][0]] - found[1][1]
    tensor_map = TensorMap(size, (PANEL // size, stage.lines, *[1] * (len(order) - 2)))
    return _Box(tensor_map, (memory.base, *sizes, *strides), position, scalar.clamp(end, 0, stage.capacities[1]))


class Producer:
    """The rings of those stages of a task that the copy engine can fill. A stage's cell has its slot and its phase."""

    def __init__(self, kernel: Kernel, body: list[Stmt]) -> None:
        self.kernel, self.rings = kernel, dict[Stage, _Ring]()
        stages = [stmt for stmt in walk(body) if isinstance(stmt, Stage)]
        possible = kernel.in_groups and kernel.budget.specialises
        boxes = dict([(stage, box) for stage in stages if possible and (box := _box(kernel, stage))][:_MOST_MAPS])
        looped = {stage for loop in walk(body) if isinstance(loop, Loop) for stage in walk([loop]) if stage in boxes}
        free = kernel.machine.shared - HEADROOM - sum(stage.size for stage in stages if stage not in looped)
        depth = min(kernel.budget.stages, free // max(sum(stage.size for stage in stages if stage in looped), 1))
        self.maps = list(dict.fromkeys(box[:2] for box in boxes.values()))
        for stage, box in boxes.items() if depth > 0 else ():
            slots = depth if stage in looped else 1
            start = kernel.take_shared(Buffer("ring", i64, ()), stage.size * slots, TILE_ALIGNMENT)
            self.rings[stage] = _Ring(
                box, start, SHARED + kernel.take_shared(Buffer("signals", i64, ()), 16 * slots), slots
            )
            kernel.cells[stage] = const(0, i32), const(0, i32)

    def receive(self, stage: Stage) -> Tile:
        kernel, (box, start, signals, depth) = self.kernel, self.rings[stage]
        number, phase = kernel.cells[stage]
        slot = scalar.cast(number, i64)
        tile, full = Tile(stage, start + slot * stage.size), signals + slot * 16
        with kernel.region() as region:
            kernel.wait_for_signal(full + 8, phase ^ 1)
            kernel.expect(full, stage.size)
            for panel in range(stage.pitch // PANEL):
                position = box.position[0] + panel * box.tensor_map.box[0], *box.position[1:]
                target = SHARED + tile.start + panel * stage.lines * PANEL
                kernel.copy_box(target, MAPS + MAP_BYTES * self.maps.index(box[:2]), position, full)
        kernel.emit(Produce(region))
        kernel.wait_for_signal(full, phase)
        wraps = scalar.eq(number, depth - 1)
        kernel.cells[stage] = tuple(
            kernel.pinned([scalar.select(wraps, 0, number + 1), phase ^ scalar.cast(wraps, i32)])
        )
        kernel.branch(stage.value.shape[1] < box.zeros_from, lambda: self._clear_rest(tile))
        return tile

    def _clear_rest(self, tile: Tile) -> None:
        """The engine has also copied what lies past the end of a view, which may be anything."""
        kernel, stage, valid = self.kernel, tile.stage, tile.stage.value.shape[1]
        (rows, depth), size = stage.capacities, stage.var.dtype.size

        def clear(i: Expr) -> None:
            number = i * kernel.threads + kernel.thread
            position = kernel.let(number % rows), kernel.let(valid + number // rows)
            kernel.store(SHARED + tile.start + stage.offset(position), size, [const(0, u32)], position[1] < depth)

        kernel.loop(scalar.cdiv((depth - valid) * rows, kernel.threads), clear)
        kernel.show_to_engines()
        kernel.touch(is_due=True)

    def release(self, stage: Stage, back: int = 0, when: Expr | None = None) -> None:
        """Each warp gives up the slot that was filled last, or the one before."""
        ring, (following, _) = self.rings[stage], self.kernel.cells[stage]
        slot = following + (ring.depth - 1 - back) % ring.depth
        slot = scalar.select(slot >= ring.depth, slot - ring.depth, slot)
        is_leader = scalar.eq(self.kernel.thread % WARP, 0)
        self.kernel.signal(ring.signals + scalar.cast(slot, i64) * 16 + 8, is_leader & when if when else is_leader)

    def specialise(self, program: Region) -> None:
        """Writes both roles of a whole program, or declines if the tiles depend on what the consumers compute."""
        kernel, threads = self.kernel, self.kernel.threads
        produced = prune(Function("producer", (), (), _for_producer(program), kernel.assumptions)).body
        if not needed(produced.body) <= needed(program.body) - {kernel.thread}:
            raise DeclinedError

        def make_signals() -> None:
            for ring in self.rings.values():
                for slot in range(ring.depth):
                    kernel.make_signal(ring.signals + 16 * slot, 1)
                    kernel.make_signal(ring.signals + 16 * slot + 8, threads // WARP)
            kernel.show_to_engines()

        def role(body: Sequence[Stmt], registers: int) -> None:
            if threads > WARPGROUP:
                kernel.set_registers(registers, more=registers == CONSUMER_REGISTERS)
            kernel.regions[-1].body += body

        kernel.branch(scalar.eq(THREAD, 0), make_signals)
        kernel.barrier(threads + WARPGROUP, 0)
        kernel.branch(
            kernel.agreed(THREAD // WARPGROUP) < threads // WARPGROUP,
            lambda: role(_for_consumers(program).body, CONSUMER_REGISTERS),
            lambda: role([If(scalar.eq(THREAD, threads), produced)], PRODUCER_REGISTERS),
        )


def _for_producer(region: Region) -> Region:
    body: list[Stmt] = []
    for stmt in region.body:
        if isinstance(stmt, Produce):
            body += stmt.body.body
        elif isinstance(stmt, If | Loop):
            body.append(stmt.with_regions(_for_producer))
        elif isinstance(stmt, Leave) and stmt.condition is not FALSE:
            body.append(Leave(stmt.condition, Region()))
        elif isinstance(stmt, Let) or (isinstance(stmt, Ptx) and stmt.is_scalar):
            body.append(stmt)
    return Region(body, region.yields)


def _for_consumers(region: Region) -> Region:
    body = [stmt for stmt in region.body if not isinstance(stmt, Produce)]
    return Region([stmt.with_regions(_for_consumers) if stmt.regions else stmt for stmt in body], region.yields)
