"""A function as an LLVM module that keeps to `abi`: an entry, and a task function for each distinct kernel."""

from __future__ import annotations

from collections.abc import Callable

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import Expr, const, index_var
from tegula.ir.printer import show
from tegula.ir.ranks import Invoke
from tegula.ir.stmt import Check, Function, Region, Wave, needed, walk
from tegula.passes.peers import reach_peers, waits
from tegula.passes.pipeline import optimise
from tegula.schedule.context import NO_MEMORY
from tegula.schedule.grids import following_block
from tegula.schedule.lower import to_loops
from tegula.schedule.machine import Machine
from tegula.schedule.streaming import Stream, Trial
from tegula.targets.cpu import abi
from tegula.targets.cpu.entry import OWNER, Entry, HostFunction, Module
from tegula.targets.cpu.notes import START, STOP, Note
from tegula.targets.llvm.function import Value
from tegula.types.dtypes import bool_
from tegula.types.errors import ResourceError

_IMPORTS = (
    "declare i64 @tegula_allocate(ptr, i64)",
    "declare i64 @tegula_reserve(ptr, i64, i64)",
    "declare i64 @tegula_run(ptr, ptr, i64)",
    "declare i64 @tegula_try(ptr, ptr, i64, ptr)",
    "declare i64 @tegula_claim(ptr)",
)


def lower(function: Function, machine: Machine, watch: abi.Watch = lambda function: function) -> abi.Lowered:
    lowered = to_loops(reach_peers(watch(optimise(function, machine))), machine)
    module = Module(machine, _IMPORTS)
    return module.lowered(_Entry(module, lowered), show(lowered))


class _Entry(Entry):
    def result(self, stmt: loops.Reserve) -> Value:
        return self.runtime("allocate", self.value(stmt.size))

    def Wave(self, stmt: Wave) -> None:
        self.leave_if_failed(self.runtime("run", self._listed(stmt.tasks), len(stmt.tasks.body)))

    def Trial(self, stmt: Trial) -> None:
        record = Value("ptr", self.fresh("@trial"))
        self.declarations[f"{record.name} = internal global [{abi.TRIAL_WORDS} x i64] zeroinitializer"] = None
        self.bind(stmt.bypass, self.from_word(self.effect("i64", f"load volatile i64, {record}"), bool_))
        self.leave_if_failed(self.runtime("try", self._listed(stmt.tasks), len(stmt.tasks.body), record))

    def _listed(self, tasks: Region) -> Value:
        """The table that the runtime takes."""
        table: list[Value] = []
        for kernel in tasks.body:
            assert isinstance(kernel, loops.Kernel)
            body, captured = _TaskFunction(self.module, kernel).write(self.ready.pop(0) if self.ready else None)
            name = self.module.tasks.setdefault(body, f"@task{len(self.module.tasks)}")
            argument = self.words([self.as_word(expr) for expr in captured])
            if waits(kernel):  # its blocks must not wait for a thread as well
                crew = [Value("ptr", name), argument, self.value(kernel.count), *[Value("i64", "0")] * 3]
                name, argument = "@tegula_job_blocks", self.words(crew)
                self.declarations[f"declare i64 {name}(ptr, ptr)"] = None
            table += [Value("ptr", name), argument, self.value(kernel.count), self.value(kernel.cost)]
        return self.words(table)


class _TaskFunction(HostFunction):
    def __init__(self, module: Module, kernel: loops.Kernel) -> None:
        super().__init__(module)
        self.kernel, self.outside = kernel, needed([kernel])
        self.streams = any(isinstance(stmt, Stream) for stmt in walk([kernel]))

    def write(self, subject: int | None) -> tuple[str, list[Expr]]:
        """The function's body, and what the host has to put in its record. With a `subject`, it notes its times."""
        kernel = self.kernel
        ahead = following_block(list(zip(kernel.indices, kernel.grid)))
        if subject is not None:
            self.Note(Note(START, subject))
        if kernel.arena_size:
            self.Reserve(loops.Reserve(kernel.arena, size := const(kernel.arena_size), 0))
            # With no location in this check, equal kernels from different lines share their function.
            self.Check(Check(scalar.ne(kernel.arena, 0), ResourceError, NO_MEMORY, (size,)))
        self.region(kernel.setup)

        def claim() -> tuple[list[Value], Value]:
            first = self.runtime("claim")
            return [first], self.instruction("icmp sge", first, Value("i64", "0"), "i1")

        def run(first: list[Value]) -> tuple[list[Value], Value]:
            last = self.effect("i64", f"load i64, {OWNER}")

            def block(carried: list[Value]) -> tuple[list[Value], Value]:
                """The indices are counted on, since a division would hold up each block's first loads."""
                number, *indices = carried
                self._bind_all(kernel.indices, indices)
                self.region(kernel.body)
                following = self.instruction("add", number, Value("i64", "1"))
                again = self.instruction("icmp slt", following, last, "i1")
                return [following, *(self.value(ahead[index]) for index in kernel.indices)], again

            self.bind(start := index_var("block", kernel.count), first[0])
            self.loop(Value("i1", "true"), [*first, *map(self.value, arrays.unravel(start, kernel.grid))], block)
            return claim()

        first, any_left = claim()
        self.loop(any_left, first, run)
        self._fence()
        if subject is not None:
            self.Note(Note(STOP, subject))
        return self.finish(f"i64 {abi.OK}"), list(self.slots)

    def _fence(self) -> None:
        """Ends the stores that went past the caches, before anyone else can use their memory."""
        if self.streams:
            self.effect("void", "call void @llvm.x86.sse.sfence()")

    def Invoke(self, stmt: Invoke) -> None:
        self._fence()
        super().Invoke(stmt)

    def leave_if(self, condition: Value, result: Callable[[], str]) -> None:
        def fenced() -> str:
            self._fence()
            return result()

        super().leave_if(condition, fenced)

    def Reserve(self, stmt: loops.Reserve) -> None:
        assert stmt.slot is not None
        self.bind(stmt.var, self.runtime("reserve", stmt.slot, self.value(stmt.size)))

    def _var(self, var: Expr) -> Value:
        """What no statement has bound is the host's."""
        return self.recorded(const(self.slots.setdefault(var, len(self.slots))), var.dtype)

    def _choose(self, expr: Expr) -> Value | Expr:
        """The host chooses where it can, so that the record stays short."""
        return self._var(expr) if expr.free <= self.outside else super()._choose(expr)
