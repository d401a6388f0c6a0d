"""Rewrites each product of a task into staged tiles that fit, and chooses how many threads multiply them."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from tegula.ir import arrays, scalar
from tegula.ir.builder import Builder
from tegula.ir.expr import AXES, ONE, ZERO, Buffer, Expr, const
from tegula.ir.stmt import Check, Let, Loop, Region, Stmt, Store, Task, defined, walk, written
from tegula.passes.windows import boxed
from tegula.schedule.layout import is_contiguous
from tegula.targets.cuda.facts import Facts, power_of_two, round_up
from tegula.targets.cuda.layouts import LANE_BITS, Layout, dealt
from tegula.targets.cuda.machines import CONSUMER_REGISTERS, WARP, WARPGROUP, Gpu
from tegula.targets.cuda.tiles import PANEL, STEP, Multiply, Stage, Unit
from tegula.types.dtypes import DType, bf16, f8e4m3fn, f8e5m2, f16, i8, u8

FEW = 4
"""Rows or columns up to which a long product only streams its other operand."""

_ON_TENSOR_CORES = f16, bf16, i8, u8, f8e4m3fn, f8e5m2
_TINY = 4096  # multiplications
_DEEPEST = 256  # inner size of operands that are staged whole


class Team(NamedTuple):
    """The threads that run a block, whether they multiply as warpgroups, and how many of the GPU's blocks they fill."""

    threads: int
    in_groups: bool = False
    cluster: int = 1
    registers: int = 255  # for each thread


def products_of(task: Task) -> list[Expr]:
    values = (stmt.value for stmt in walk([task]) if isinstance(stmt, Let | Store))
    return [value for value in values if value is not None and value.op == "dot"]


def suits_tensor_cores(dot: Expr) -> bool:
    return dot.args[0].dtype in _ON_TENSOR_CORES or dot.attr == "tf32"


def unit_of(dot: Expr, facts: Facts, in_groups: bool = False) -> Unit:
    *batch, rows, columns = facts.capacities(dot.shape)
    is_narrow, is_small = min(rows, columns) <= FEW, rows * columns <= 256
    if (is_narrow and not suits_tensor_cores(dot)) or (is_small and math.prod(batch) > 1):
        return Unit.SWEEP
    if is_narrow or is_small:
        depth = facts.capacity(dot.args[0].shape[-1])
        if rows * columns * depth <= _TINY or (is_narrow and depth > _DEEPEST):
            return Unit.SWEEP
    return Unit.THREAD if not suits_tensor_cores(dot) else Unit.GROUP if in_groups else Unit.WARP


def team_for(task: Task, facts: Facts, machine: Gpu) -> Team | None:
    """The team that a task's products want, if they have a wish."""
    units = {dot: unit for dot in products_of(task) if (unit := unit_of(dot, facts)) is not Unit.SWEEP}
    if not units:
        return None
    sizes = [facts.capacities(dot.shape[-2:]) for dot in units]
    rows, most = max(size[0] for size in sizes), max(map(math.prod, sizes))
    if Unit.THREAD in units.values():
        return Team(min(max(power_of_two(most) // 16, WARP), 256))
    if machine.is_hopper and min(size[0] for size in sizes) > 32:
        return Team(WARPGROUP * (1 + (rows > 64)), in_groups=True, registers=CONSUMER_REGISTERS)
    if len(units) > 1 and rows <= 64 and most <= 64 * 192:
        return Team(WARPGROUP)  # with a warp for every 16 rows, one product feeds the next in registers
    return Team(256 if most >= 128 * 128 or len(units) > 1 else 128)


def with_stages(task: Task, team: Team, facts: Facts, machine: Gpu, is_roomy: bool) -> Task:
    """Unless shared memory `is_roomy`, operands pass through it a chunk at a time, and none stays there."""
    return dataclasses.replace(task, body=_Stager(task, team, facts, machine, is_roomy).rewritten(task.body))


class _Stager(Builder):
    def __init__(self, task: Task, team: Team, facts: Facts, machine: Gpu, is_roomy: bool) -> None:
        super().__init__(facts.assumptions)
        self.team, self.facts, self.machine, self.is_roomy = team, facts, machine, is_roomy
        self.own, self.loops = defined([task]), 0
        self.is_chained = any(self._is_own(dot.args[0]) for dot in products_of(task))

    def _is_own(self, x: Expr) -> bool:
        return not self.own.isdisjoint(x.buffers)

    def rewritten(self, region: Region) -> Region:
        with self.region(Region([], region.yields)) as new:
            for stmt in region.body:
                self.location = stmt.location
                if isinstance(stmt, Let) and stmt.value is not None and stmt.value.op == "dot":
                    self.emit(Let(stmt.var, None))
                    self._product(stmt.var, stmt.value, whole=True)
                elif isinstance(stmt, Store) and stmt.value.op == "dot":
                    self._product(stmt.target, stmt.value, stmt.whole)
                elif isinstance(stmt, Loop):
                    self._loop(stmt)
                else:
                    self.emit(stmt.with_regions(self.rewritten))
        return new

    def _loop(self, loop: Loop) -> None:
        """An operand that never changes is staged once, before the loop, unless the loop would not get as far."""
        self.loops += 1
        body = self.rewritten(loop.body)
        self.loops -= 1
        varying, reached = defined([loop.replace(body=body)]) | written(body.body), [loop.count > 0]
        for stmt in list(body.body):
            if isinstance(stmt, Check) and varying.isdisjoint(stmt.condition.free):
                reached.append(stmt.condition)
            elif self.is_roomy and isinstance(stmt, Stage) and varying.isdisjoint(stmt.value.free):
                rows, depth = stmt.value.shape
                rows = scalar.select(scalar.every(reached), rows, 0)
                self.emit(stmt.replace(value=arrays.corner(stmt.value, (rows, depth))))
                body.body.remove(stmt)
        self.emit(loop.replace(body=body))

    def _product(self, target: Expr, dot: Expr, whole: bool) -> None:
        unit = unit_of(dot, self.facts, self.team.in_groups)
        *batch, rows, columns = self.facts.capacities(dot.shape)
        most = self.team.threads * (64 if unit is Unit.THREAD else 128)
        height = min(rows, 128 if self.team.threads > WARPGROUP or unit is not Unit.GROUP else 64, most // 64)
        width = min(256, most // max(power_of_two(height), 16))
        room = power_of_two(rows if unit is Unit.THREAD else max(rows, 64)) * power_of_two(columns)
        is_too_large = max(rows, columns) > 256 or room > (most if unit is Unit.THREAD else max(most, 64 * 256))
        if unit is Unit.SWEEP:
            self._as_reduction(target, dot, whole)
        elif math.prod(batch) > 1 or is_too_large:
            self._in_parts(target, dot, (*[1] * len(batch), height, min(columns, width)), unit)
        else:
            self._multiply(target, dot, whole, unit)

    def _as_reduction(self, target: Expr, dot: Expr, whole: bool) -> None:
        (a, b, start), rank = dot.args, len(dot.shape)
        shape, batch = (*dot.shape, a.shape[-1]), AXES[: rank - 2]
        row, column, inner = AXES[rank - 2 : rank + 1]
        left, right = arrays.view(a, shape, [*batch, row, inner]), arrays.view(b, shape, [*batch, inner, column])
        terms = scalar.cast(left, dot.dtype) * scalar.cast(right, dot.dtype)
        sums = arrays.view(self.hold(arrays.reduce("add", terms, (rank,))), dot.shape, [*AXES[:rank], ZERO])
        self.emit(Store(target, sums if start.value == 0 else sums + start, whole))

    def _in_parts(self, target: Expr, dot: Expr, sizes: tuple[int, ...], unit: Unit) -> None:
        """Loops over the windows of a result that the registers cannot hold."""
        a, b, start = dot.args

        def visit(window: tuple[tuple[Expr, Expr], ...]) -> None:
            if len(window) < len(sizes):
                extent, size = dot.shape[len(window)], sizes[len(window)]

                def span(i: Expr) -> None:
                    visit((*window, (i * size, ONE if size == 1 else scalar.clamp(extent - i * size, 0, size))))

                self.loop(scalar.cdiv(extent, size), span)
                return
            left, right = boxed(a, (*window[:-1], None)), boxed(b, (*window[:-2], None, window[-1]))
            part = arrays.dot(left, right, boxed(start, window) if start.shape else start, dot.attr)
            self._multiply(boxed(target, window), part, False, unit)

        visit(())

    def _multiply(self, target: Expr, dot: Expr, whole: bool, unit: Unit) -> None:
        a, b, start = dot.args
        dtype, rank = _staged_as(a.dtype, unit), len(dot.shape)
        origin, length = [ZERO] * (rank - 2), a.shape[-1]
        exists = scalar.every([size > 0 for size in dot.shape[:-2]])
        left, right = (
            scalar.cast(arrays.view(x, (scalar.select(exists, size, 0), length), [*origin, *order]), dtype)
            for x, size, order in ((a, dot.shape[-2], AXES[:2]), (b, dot.shape[-1], AXES[1::-1]))
        )
        turns = unit is Unit.THREAD or dtype.size == 2  # other tensor-core operands must run along the inner axis
        axes = [0 if turns and is_contiguous(x, 0, self.assumptions) else 1 for x in (left, right)]
        layout, rows, columns = self._layout(dot, unit, axes)
        step, chunk = STEP // dtype.size, PANEL // dtype.size * max(power_of_two(257 // (rows + columns) + 1) // 2, 1)
        chunk, depth = min(chunk, 32 if unit is Unit.THREAD else _DEEPEST), self.facts.capacity(length)
        room = max(64 << 10, self.machine.shared * 3 // 5) // ((rows + columns) * dtype.size)
        stays = self.is_roomy and (self.loops or self._is_own(a) or self._is_own(b))
        capacities = (*[1] * (rank - 2), rows, columns)

        def multiply(target: Expr, start: Expr, first: Expr, second: Expr, whole: bool) -> None:
            self.emit(Multiply(target, start, first, second, dot.shape, whole, unit, layout, capacities))

        def staged(x: Expr, side: int, size: int) -> Expr:
            tile = Buffer("tile", dtype, (const((rows, columns)[side]), const(size)))
            self.emit(Stage(tile, x, axes[side], swizzled=unit is not Unit.THREAD))
            return tile

        if depth <= chunk or (stays and depth <= min(room, _DEEPEST)):
            is_spread = any(bit and bit[0] == rank - 1 for bit in layout.bits[LANE_BITS:])
            in_registers = unit is not Unit.THREAD and a.dtype.size == 2 and self._is_own(a) and not is_spread
            first = a if in_registers else staged(left, 0, round_up(depth, step))
            multiply(target, start, first, staged(right, 1, round_up(depth, step)), whole)
            return
        total = self.hold(start if start.shape else arrays.fill(dot.shape, start))

        def add_chunk(i: Expr) -> None:
            span = i * chunk, scalar.clamp(length - i * chunk, 0, chunk)
            first, second = (staged(boxed(x, (None, span)), side, chunk) for side, x in enumerate((left, right)))
            multiply(total, total, first, second, whole=True)

        self.loop(scalar.cdiv(length, chunk), add_chunk)
        self.emit(Store(target, total, whole))

    def _layout(self, dot: Expr, unit: Unit, axes: list[int]) -> tuple[Layout, int, int]:
        """The accumulator's layout, and the rows and columns that are computed."""
        (rows, columns), threads = self.facts.capacities(dot.shape[-2:]), self.team.threads
        down, across = len(dot.shape) - 2, len(dot.shape) - 1
        if unit is Unit.THREAD:
            wide = min(max(threads // power_of_two(rows), 16), power_of_two(columns))
            tall, run = min(threads // wide, power_of_two(rows)), 16 // dot.dtype.size
            runs = [run if axis == 0 and n >= run * t else 1 for axis, n, t in zip(axes, (rows, columns), (tall, wide))]
            layout = dealt(threads, (across, runs[1], wide), (down, runs[0], tall))
            return layout, round_up(rows, runs[0] * tall), round_up(columns, runs[1] * wide)
        warps, wide = threads // WARP, 1
        tall = warps if unit is Unit.GROUP else min(warps, power_of_two(-(-rows // 16)))
        while unit is Unit.WARP and not self.is_chained and tall > 1 and rows // tall < columns * tall // warps // 2:
            tall //= 2
        wide = min(warps // tall, power_of_two(-(-columns // 16)))
        run = 32 if columns >= 32 * wide and wide > 1 else 16
        layout = dealt(threads, (across, 2, 4), (down, 1, 8), (down, 16, tall), (across, run, wide))
        multiple = PANEL // 2 if unit is Unit.GROUP and axes[1] == 0 else run * wide
        return layout, round_up(rows, 16 * tall), round_up(columns, multiple)


def _staged_as(dtype: DType, unit: Unit) -> DType:
    """Only warpgroups multiply fp8. It widens to f16 exactly."""
    if unit is Unit.THREAD:
        return dtype.accumulator
    return f16 if dtype in (f8e4m3fn, f8e5m2) and unit is Unit.WARP else dtype


def is_streaming(task: Stmt, facts: Facts) -> bool:
    """Whether a task has products, and each reads a matrix just once."""
    products = products_of(task) if isinstance(task, Task) else []
    return bool(products) and all(min(facts.capacities(dot.shape[-2:])) <= FEW for dot in products)
