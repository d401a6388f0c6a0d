"""A function as an LLVM module that keeps to `abi`: an entry, and a task function for each distinct kernel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tegula.ir import loops, scalar
from tegula.ir.expr import Expr, const
from tegula.ir.printer import show
from tegula.ir.stmt import Check, Function, Wave, needed
from tegula.passes.pipeline import optimise
from tegula.schedule.context import NO_MEMORY
from tegula.schedule.lower import to_loops
from tegula.schedule.machine import Machine
from tegula.targets.cpu import abi
from tegula.targets.cpu.vectors import Vectors
from tegula.targets.llvm.function import Value
from tegula.types.dtypes import DType, bool_, f64, i64, u64
from tegula.types.errors import ResourceError

_IMPORTS = (
    "declare i64 @tegula_allocate(ptr, i64)",
    "declare i64 @tegula_reserve(ptr, i64, i64)",
    "declare void @tegula_report(ptr, i64, ptr)",
    "declare i64 @tegula_run(ptr, ptr, i64)",
    "declare i64 @tegula_claim(ptr)",
)
_ATTRIBUTES = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }\n'
_OWNER, _RECORD = Value("ptr", "%owner"), Value("ptr", "%record")


def lower(function: Function, machine: Machine) -> abi.Lowered:
    lowered, module = to_loops(optimise(function, machine), machine), _Module(machine)
    entry = _Entry(module, lowered).write()
    parts = [f"define i64 @{abi.ENTRY}({_OWNER}, {_RECORD}, ptr %results) #0 {{\n{entry}\n}}"]
    for body, name in module.tasks.items():
        parts.append(f"define internal i64 {name}({_OWNER}, {_RECORD}) #0 {{\n{body}\n}}")
    text = "\n\n".join([*parts, "\n".join(module.declarations), _ATTRIBUTES])
    return abi.Lowered(show(lowered), text, list(module.sites))


class _Module:
    """Equal task functions, and equal sites, are kept once."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.tasks: dict[str, str] = {}
        self.sites: dict[abi.Site, int] = {}
        self.declarations = dict.fromkeys(_IMPORTS)


class _Function(Vectors):
    """What the entry and the task functions share: a record of words, and the calls of the runtime."""

    def __init__(self, module: _Module) -> None:
        super().__init__(module.machine)
        self.module, self.declarations = module, module.declarations
        self.slots: dict[Expr, int] = {}  # where each value lies in the record

    def _word(self, words: Value, position: int) -> Value:
        return self.pointer(words, [self.value(const(8 * position))])

    def _put(self, words: Value, values: Sequence[Value]) -> Value:
        for position, value in enumerate(values):
            self.effect("void", f"store {value}, {self._word(words, position)}")
        return words

    def _words(self, values: Sequence[Value]) -> Value:
        return self._put(self.alloca(8 * len(values)), values)

    def _recorded(self, slot: Expr, dtype: DType) -> Value:
        """The record never changes, so reading it is pure."""
        pointer = self.pointer(_RECORD, self.terms(slot * 8))
        return self.from_word(self.pure("i64", f"load i64, {pointer}", pointer), dtype)

    def Reserve(self, stmt: loops.Reserve) -> None:
        size = self.value(stmt.size)
        call = f"allocate({_OWNER}, {size})" if stmt.slot is None else f"reserve({_OWNER}, i64 {stmt.slot}, {size})"
        self.bind(stmt.var, self.effect("i64", f"call i64 @tegula_{call}"))

    def _report(self, site: abi.Site, words: Sequence[Expr]) -> None:
        number = self.module.sites.setdefault(site, len(self.module.sites))
        values = self._words([self.as_word(word) for word in words])
        self.effect("void", f"call void @tegula_report({_OWNER}, i64 {number}, {values})")

    def fail(self, check: Check) -> str:
        values = [
            scalar.cast(x, f64 if x.dtype.is_float else x.dtype if x.dtype in (bool_, u64) else i64)
            for x in check.values
        ]
        kinds = tuple((x.dtype, None) for x in values)
        self._report(abi.Site(check.error, check.message, check.hint, check.location, kinds), values)
        return f"i64 {abi.FAILED}"

    def Show(self, stmt: loops.Show) -> None:
        self._report(abi.Site(None, stmt.message, None, stmt.location, stmt.kinds), stmt.words)


class _Entry(_Function):
    def __init__(self, module: _Module, function: Function) -> None:
        super().__init__(module)
        self.function = function
        self.slots = {word: slot for slot, word in reversed(list(enumerate(function.record)))}

    def write(self) -> str:
        self.trusts_bounds = False
        for guard in self.function.assumptions.guards:
            failed = self.instruction("xor", self.value(guard), Value("i1", "true"))
            self.leave_if(failed, lambda: f"i64 {abi.MISS}")
        self.trusts_bounds = True
        self.region(self.function.body)
        self._put(Value("ptr", "%results"), [self.as_word(word) for word in self.function.body.yields if word])
        return self.finish(f"i64 {abi.OK}")

    def _var(self, var: Expr) -> Value:
        return self._recorded(const(self.slots[var]), var.dtype)

    def _choose(self, expr: Expr) -> Value | Expr:
        """Like arguments lie at even steps in the record, so one load chooses among them."""
        index, *options = expr.args
        slots = [self.slots[option] for option in options if option in self.slots]
        if len(slots) < len(options) or len({b - a for a, b in itertools.pairwise(slots)}) > 1:
            return super()._choose(expr)
        return self._recorded(scalar.clamp(index, 0, len(slots) - 1) * (slots[1] - slots[0]) + slots[0], expr.dtype)

    def Wave(self, stmt: Wave) -> None:
        table: list[Value] = []
        for kernel in stmt.tasks.body:
            assert isinstance(kernel, loops.Kernel)
            body, captured = _TaskFunction(self.module, kernel).write()
            name = self.module.tasks.setdefault(body, f"@task{len(self.module.tasks)}")
            argument = self._words([self.as_word(expr) for expr in captured])
            table += [Value("ptr", name), argument, self.value(kernel.count), self.value(kernel.cost)]
        status = self.effect("i64", f"call i64 @tegula_run({_OWNER}, {self._words(table)}, i64 {len(stmt.tasks.body)})")
        self.leave_if(self.instruction("icmp ne", status, Value("i64", "0"), "i1"), lambda: f"i64 {abi.FAILED}")


class _TaskFunction(_Function):
    def __init__(self, module: _Module, kernel: loops.Kernel) -> None:
        super().__init__(module)
        self.kernel, self.outside = kernel, needed([kernel])

    def write(self) -> tuple[str, list[Expr]]:
        """The function's body, and what the host has to put in its record."""
        kernel = self.kernel
        self.Reserve(loops.Reserve(kernel.arena, size := const(kernel.arena_size), 0))
        # With no location in this check, equal kernels from different lines share their function.
        self.Check(Check(scalar.ne(kernel.arena, 0), ResourceError, NO_MEMORY, (size,)))
        self.region(kernel.setup)

        def claim() -> tuple[list[Value], Value]:
            first = self.effect("i64", f"call i64 @tegula_claim({_OWNER})")
            return [first], self.instruction("icmp sge", first, Value("i64", "0"), "i1")

        def run(first: list[Value]) -> tuple[list[Value], Value]:
            last = self.effect("i64", f"load i64, {_OWNER}")

            def block(number: list[Value]) -> tuple[list[Value], Value]:
                self.bind(kernel.block, number[0])
                self.region(kernel.body)
                following = self.instruction("add", number[0], Value("i64", "1"))
                return [following], self.instruction("icmp slt", following, last, "i1")

            self.loop(Value("i1", "true"), first, block)
            return claim()

        first, any_left = claim()
        self.loop(any_left, first, run)
        return self.finish(f"i64 {abi.OK}"), list(self.slots)

    def _var(self, var: Expr) -> Value:
        """What no statement has bound is the host's."""
        return self._recorded(const(self.slots.setdefault(var, len(self.slots))), var.dtype)

    def _choose(self, expr: Expr) -> Value | Expr:
        """The host chooses where it can, so that the record stays short."""
        return self._var(expr) if expr.free <= self.outside else super()._choose(expr)
