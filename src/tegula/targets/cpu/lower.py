"""A function as an LLVM module that keeps to `abi`: an entry, and a task function for each distinct kernel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tegula.ir import loops, scalar
from tegula.ir.expr import Expr, Var, const
from tegula.ir.printer import show
from tegula.ir.stmt import Check, Function, Wave, needed
from tegula.passes.pipeline import optimise
from tegula.schedule.lower import to_loops
from tegula.schedule.machine import Machine
from tegula.targets.cpu import abi
from tegula.targets.cpu.vectors import Vectors
from tegula.targets.llvm.function import Value
from tegula.types.dtypes import bool_, f64, i64, u64
from tegula.types.errors import ResourceError

_IMPORTS = (
    "declare i64 @tegula_allocate(ptr, i64)",
    "declare i64 @tegula_reserve(ptr, i64, i64)",
    "declare void @tegula_report(ptr, i64, ptr)",
    "declare i64 @tegula_run(ptr, ptr, i64)",
    "declare i64 @tegula_claim(ptr)",
)
_OWNER, _RECORD = Value("ptr", "%owner"), Value("ptr", "%record")


def lower(function: Function, machine: Machine) -> abi.Lowered:
    lowered = to_loops(optimise(function, machine), machine)
    module = _Module(machine)
    entry = _Function(module).entry(lowered)
    parts = [f"define i64 @{abi.ENTRY}({_OWNER}, {_RECORD}, ptr %results) #0 {{\n{entry}\n}}"]
    parts += [
        f"define internal i64 {name}({_OWNER}, {_RECORD}) #0 {{\n{body}\n}}" for body, name in module.tasks.items()
    ]
    attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }'
    return abi.Lowered(
        show(lowered), "\n\n".join([*parts, "\n".join(module.declarations), attributes, ""]), list(module.sites)
    )


class _Module:
    """Equal task functions, and equal sites, are kept once."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.tasks: dict[str, str] = {}
        self.sites: dict[abi.Site, int] = {}
        self.declarations = dict.fromkeys(_IMPORTS)


class _Function(Vectors):
    def __init__(self, module: _Module) -> None:
        super().__init__(module.machine)
        self.module, self.declarations = module, module.declarations
        self._slots: dict[Expr, int] = {}  # where each variable lies in the record
        self._numbered: list[Var] = []

    def _word(self, words: Value, position: int) -> Value:
        return self.pointer(words, [self.value(const(8 * position))])

    def _put(self, words: Value, values: Sequence[Value]) -> Value:
        for position, value in enumerate(values):
            self.effect("void", f"store {value}, {self._word(words, position)}")
        return words

    def _words(self, values: Sequence[Value]) -> Value:
        return self._put(self.alloca(8 * len(values)), values)

    def _var(self, var: Expr) -> Value:
        """A variable that no statement has bound comes from the record, which never changes."""
        pointer = self._word(_RECORD, self._slots.setdefault(var, len(self._slots)))
        return self.from_word(self.pure("i64", f"load i64, {pointer}", pointer), var.dtype)

    def _choose(self, expr: Expr) -> Value | Expr:
        """Like arguments lie at even steps in the record, so one load chooses among them."""
        index, *options = expr.args
        if self._is_entry and all(option in self._slots for option in options) and expr.dtype is i64:
            slots = [self._slots[option] for option in options]
            if len({b - a for a, b in itertools.pairwise(slots)}) == 1:
                within = scalar.minimum(scalar.maximum(index, 0), len(options) - 1)
                pointer = self.pointer(_RECORD, self.terms((within * (slots[1] - slots[0]) + slots[0]) * 8))
                return self.pure("i64", f"load i64, {pointer}", pointer)
        return super()._choose(expr)

    def entry(self, function: Function) -> str:
        self._is_entry, self.trusts_bounds = True, False
        self._slots = {word: slot for slot, word in reversed(list(enumerate(function.record)))}
        for guard in function.assumptions.guards:
            failed = self.instruction("xor", self.value(guard), Value("i1", "true"))
            self.leave_if(failed, lambda: f"i64 {abi.MISS}")
        self.trusts_bounds = True
        self.region(function.body)
        self._put(Value("ptr", "%results"), [self.as_word(word) for word in function.body.yields if word])
        return self.finish(f"i64 {abi.OK}")

    def task(self, kernel: loops.Kernel, outside: set[Var]) -> tuple[str, list[Expr]]:
        """The body of a task function, and what the host has to put in its argument."""
        self._is_entry, self._outside = False, outside
        self.Reserve(loops.Reserve(kernel.arena, size := const(kernel.arena_size), 0))
        message = "there is not enough memory for {} bytes"
        self.Check(Check(scalar.ne(kernel.arena, 0), ResourceError, message, (size,)))  # unlocated, to be shared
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
        return self.finish(f"i64 {abi.OK}"), list(self._slots)

    def value(self, expr: Expr, lanes: int = 0) -> Value:
        if expr.op == "choose" and not self._is_entry and expr.free <= self._outside and not lanes:
            return self._var(expr)  # the host chooses, so that the argument stays short
        return super().value(expr, lanes)

    def Wave(self, stmt: Wave) -> None:
        table: list[Value] = []
        for kernel in stmt.tasks.body:
            assert isinstance(kernel, loops.Kernel)
            body, captured = _Function(self.module).task(kernel, needed([kernel]))
            name = self.module.tasks.setdefault(body, f"@task{len(self.module.tasks)}")
            argument = self._words([self.as_word(expr) for expr in captured])
            table += [Value("ptr", name), argument, self.value(kernel.count), self.value(kernel.cost)]
        status = self.effect("i64", f"call i64 @tegula_run({_OWNER}, {self._words(table)}, i64 {len(stmt.tasks.body)})")
        self.leave_if(self.instruction("icmp ne", status, Value("i64", "0"), "i1"), lambda: f"i64 {abi.FAILED}")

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
