"""A function as kernels, and the statements by which the host launches them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from tegula.ir import loops, scalar
from tegula.ir.expr import ZERO, Buffer, Expr, Shape, Var
from tegula.ir.printer import show
from tegula.ir.ranks import Invoke, Place
from tegula.ir.stmt import Function, Let, Print, Region, Stmt, Task, defined, needed
from tegula.schedule import layout
from tegula.schedule.context import NO_MEMORY, Context
from tegula.schedule.elements import Elements
from tegula.schedule.peers import resolve
from tegula.schedule.planning import lifetimes
from tegula.targets.cuda.emitter import PRELUDE, Emitter
from tegula.targets.cuda.facts import Facts
from tegula.targets.cuda.instructions import BLOCK, BLOCKS, MAPS, SHARED, THREAD
from tegula.targets.cuda.launches import DeviceCode, Launch
from tegula.targets.cuda.machines import Gpu
from tegula.targets.cuda.passes.pipeline import optimise
from tegula.targets.cuda.passes.segments import Resident
from tegula.targets.cuda.schedule.kernel import Module
from tegula.targets.cuda.schedule.programs import program_for
from tegula.types.errors import ResourceError


def generate(function: Function, machine: Gpu, watch: Callable[[Function], Function] = lambda same: same) -> DeviceCode:
    """This may add guards to the function. `watch` is a last pass, which may add statements for the host."""
    facts = Facts(function.assumptions, machine.most_held)
    function = watch(optimise(function, facts, machine))
    host = _Host(function, Module(facts, machine))
    body = host.body(function.body)
    words: list[Expr | None] = []
    for position, value in enumerate(function.body.yields):
        if value:
            words += [host.memory[value].base if isinstance(value, Buffer) else value, *function.result_shape(position)]
    lowered = dataclasses.replace(function, params=(), body=Region(body.body, tuple(words)))
    kernels = [f"define ptx_kernel void @{name}{text}" for text, name in host.kernels.items()]
    llvm = "\n\n".join([PRELUDE, *kernels]) + "\n"
    return DeviceCode(lowered, host.results, llvm, list(host.module.sites), show(function) + show(lowered))


class _Host(Context):
    """Equal kernels are kept once."""

    def __init__(self, function: Function, module: Module) -> None:
        super().__init__(function.assumptions, module.machine)
        self.module, self.facts, self.memory = module, module.facts, module.memory
        self.kernels: dict[str, str] = {}
        self.results: dict[Var, tuple[int, Shape]] = {}
        self._yields, self._reshaped, self._may_have_failed = function.body.yields, function.reshaped, False
        self.take(function.params)

    def body(self, region: Region) -> Region:
        with self.region(Region([], region.yields)) as lowered:
            for stmt, dying in lifetimes(region.body):
                self.location = stmt.location
                self._statement(stmt)
                for buffer in dying:
                    self.release(buffer)
        return lowered

    def _statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let) and stmt.value is None:
            self._allocate(stmt.var, stmt.var.shape)
        elif isinstance(stmt, Let) and stmt.value is not None:
            self.facts.name(stmt.var, stmt.value)
            self.emit(Let(stmt.var, Elements(self).value(stmt.value, ())))
        elif isinstance(stmt, Place | Invoke):
            resolve(self, stmt)
        elif isinstance(stmt, Print):
            self.show(stmt)
        elif isinstance(stmt, Task | Resident):
            unknown = defined([stmt])
            for buffer in stmt.buffers if isinstance(stmt, Resident) else ():
                self._allocate(buffer, tuple(scalar.maximum(self.facts.bound(n, unknown), 0) for n in buffer.shape))
            self._launch(stmt)
        else:
            self.emit(stmt.with_regions(self.body))

    def _allocate(self, buffer: Expr, room: Shape) -> None:
        if buffer in self._yields:
            base = self.reserve(layout.byte_size(buffer.dtype, room), None)
            position = self._yields.index(buffer)
            self.results[base] = position, self._reshaped.get(position, room)
        else:
            slot = self.plan.take_slot()
            base = self.reserve(layout.byte_size(buffer.dtype, room), slot)
            self._releases[buffer] = functools.partial(self.plan.give_slot, slot)
        self.memory[buffer] = layout.Memory(base, ZERO, layout.dense_strides(buffer.dtype, buffer.shape))
        self.facts.aligned.add(base)

    def _launch(self, stmt: Task | Resident) -> None:
        program = program_for(self.module, stmt, self._may_have_failed)
        kernel, blocks = program.kernel, self.let(program.blocks, "blocks")
        slots = [self.plan.take_slot() for _ in kernel.borrowed]
        for slot, (base, (size, for_each_block)) in zip(slots, kernel.borrowed.items()):
            self.emit(loops.Reserve(base, size := size * blocks if for_each_block else size, slot))
            self.check(scalar.ne(base, 0), ResourceError, NO_MEMORY, size)
        outside = needed(program.body.body) - {BLOCK, BLOCKS, MAPS, SHARED, THREAD}
        emitter = Emitter(self.module.machine, outside, len(program.maps))
        text, words = emitter.kernel(program.body, program.threads, kernel.registers, kernel.cluster)
        name = self.kernels.setdefault(text, f"kernel{len(self.kernels)}")
        maps, geometry = tuple(m for m, _ in program.maps), tuple(x for _, sizes in program.maps for x in sizes)
        shared = kernel.plan.arena_size
        self.emit(
            Launch(
                name, blocks, program.threads, shared, tuple(words), maps, geometry, program.cooperative, kernel.prints
            )
        )
        self._may_have_failed |= kernel.may_fail
        for slot in slots:
            self.plan.give_slot(slot)
