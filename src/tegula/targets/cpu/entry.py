"""The code that a call enters, for any target: its plan and its entry, as `abi` describes them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Sequence

from tegula.ir import loops, scalar
from tegula.ir.expr import Expr, const
from tegula.ir.ranks import Invoke
from tegula.ir.stmt import Check, Function
from tegula.schedule.machine import Machine
from tegula.schedule.workspace import slot_sizes
from tegula.targets.cpu import abi
from tegula.targets.cpu.gathers import Gathers
from tegula.targets.cpu.notes import READY, Note
from tegula.targets.cpu.pacing import Spend, paced
from tegula.targets.llvm.function import Value
from tegula.types.dtypes import DType

OWNER, RECORD, _RESULTS = Value("ptr", "%owner"), Value("ptr", "%record"), Value("ptr", "%results")
_IMPORTS = (
    "declare i64 @tegula_scratch(ptr, i64, i64)",
    "declare void @tegula_report(ptr, i64, ptr)",
    "declare i64 @tegula_poll(ptr)",
    "declare i64 @tegula_note(ptr, ptr, i64)",
)
_ATTRIBUTES = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }\n'


class Module:
    """Equal task functions, and equal sites, are kept once. The host's sites follow those that are `given`."""

    def __init__(self, machine: Machine, imports: Iterable[str], given: Sequence[abi.Site] = ()) -> None:
        self.machine = machine
        self.tasks: dict[str, str] = {}
        self.declarations = dict.fromkeys([*_IMPORTS, *imports])
        self._given, self._sites = given, dict[abi.Site, int]()

    def number(self, site: abi.Site) -> int:
        return self._sites.setdefault(site, len(self._given) + len(self._sites))

    def lowered(self, entry: Entry, text: str) -> abi.Lowered:
        """The whole module. `text` shows its loop IR."""
        host, worker = slot_sizes(entry.function)
        plan = Entry(self, entry.function).plan(host + worker)
        parts = [
            f"define i64 @{abi.PLAN}({RECORD}, {_RESULTS}) #0 {{\n{plan}\n}}",
            f"define i64 @{abi.ENTRY}({OWNER}, {RECORD}, {_RESULTS}) #0 {{\n{entry.write()}\n}}",
        ]
        parts += [
            f"define internal i64 {name}({OWNER}, {RECORD}) #0 {{\n{body}\n}}" for body, name in self.tasks.items()
        ]
        llvm = "\n\n".join([*parts, "\n".join(self.declarations), _ATTRIBUTES])
        return abi.Lowered(text, llvm, [*self._given, *self._sites], (len(host), len(worker)))


class HostFunction(Gathers):
    """What the entry and the task functions share: a record of words, and the calls of the runtime."""

    def __init__(self, module: Module) -> None:
        super().__init__(module.machine)
        self.module, self.declarations = module, module.declarations
        self.slots: dict[Expr, int] = {}  # where each value lies in the record

    def put(self, words: Value, values: Sequence[Value]) -> Value:
        for position, value in enumerate(values):
            self.effect("void", f"store {value}, {self.pointer(words, [self.value(const(8 * position))])}")
        return words

    def words(self, values: Sequence[Value]) -> Value:
        return self.put(self.alloca(8 * len(values)), values)

    def recorded(self, slot: Expr, dtype: DType) -> Value:
        """The record never changes, so reading it is pure."""
        pointer = self.pointer(RECORD, self.terms(slot * 8))
        return self.from_word(self.pure("i64", f"load i64, {pointer}", pointer), dtype)

    def runtime(self, name: str, *operands: Value | int) -> Value:
        """Calls one of the imports that give a word."""
        listed = ", ".join(f"i64 {x}" if isinstance(x, int) else str(x) for x in (OWNER, *operands))
        return self.effect("i64", f"call i64 @tegula_{name}({listed})")

    def leave_if_failed(self, status: Value) -> None:
        self.leave_if(self.instruction("icmp ne", status, Value("i64", "0"), "i1"), lambda: f"i64 {abi.FAILED}")

    def _report(self, site: abi.Site, words: Sequence[Expr]) -> None:
        values = self.words([self.as_word(word) for word in words])
        self.effect("void", f"call void @tegula_report({OWNER}, i64 {self.module.number(site)}, {values})")

    def fail(self, check: Check) -> str:
        values = list(map(scalar.reported, check.values))
        kinds = tuple((x.dtype, None) for x in values)
        self._report(abi.Site(check.error, check.message, check.hint, check.location, kinds), values)
        return f"i64 {abi.FAILED}"

    def Routine(self, stmt: loops.Routine) -> None:
        routine, params = HostFunction(self.module), [Value("i64", f"%p{k}") for k in range(len(stmt.params))]
        routine._bind_all(stmt.params, params)
        routine.region(stmt.body)
        text = f"({', '.join(map(str, params))}) #0 {{\n{routine.finish('void')}\n}}"
        name = f"@routine.{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        self.declarations[f"define internal void {name}{text}"] = None
        self.effect("void", f"call void {name}({', '.join(str(self.value(arg)) for arg in stmt.args)})")

    def Note(self, stmt: Note) -> None:
        words = [self.as_word(word) for word in (const(stmt.kind), const(stmt.subject), *stmt.values)]
        self.runtime("note", self.words(words), len(words))

    def Spend(self, stmt: Spend) -> None:
        fuel = self.pointer(OWNER, [self.value(const(8))])
        left = self.instruction("sub", self.effect("i64", f"load i64, {fuel}"), self.value(stmt.amount))
        self.effect("void", f"store {left}, {fuel}")
        is_empty = self.instruction("icmp slt", left, Value("i64", "0"), "i1")
        self.branch(is_empty, lambda: self.leave_if_failed(self.runtime("poll")), rare=True)

    def Invoke(self, stmt: Invoke) -> None:
        self.declarations[f"declare i64 @tegula_job_{stmt.name}(ptr, ptr)"] = None
        self.bind(stmt.var, self.runtime(f"job_{stmt.name}", self.words(list(map(self.as_word, stmt.words)))))

    def Show(self, stmt: loops.Show) -> None:
        self._report(abi.Site(None, stmt.message, None, stmt.location, stmt.kinds), stmt.words)


class Entry(HostFunction):
    """A target adds `result`, and the statements that start its tasks."""

    def __init__(self, module: Module, function: Function) -> None:
        super().__init__(module)
        self.function = function
        self.slots = {word: slot for slot, word in reversed(list(enumerate(function.record)))}
        self.ready: list[int] = []  # the subjects of the notes for the next wave or launch

    def plan(self, sizes: Sequence[Expr]) -> str:
        self.trusts_bounds = False  # no check has been made yet
        for guard in self.function.assumptions.guards:
            failed = self.instruction("xor", self.value(guard), Value("i1", "true"))
            self.leave_if(failed, lambda: f"i64 {abi.MISS}")
        self.leave_if(self.instruction("icmp eq", _RESULTS, Value("ptr", "null"), "i1"), lambda: f"i64 {abi.OK}")
        return self._yield(sizes)

    def write(self) -> str:
        self.region(paced(self.function.body)[0])
        return self._yield([word for word in self.function.body.yields if word])

    def _yield(self, words: Sequence[Expr]) -> str:
        self.put(_RESULTS, [self.as_word(word) for word in words])
        return self.finish(f"i64 {abi.OK}")

    def result(self, stmt: loops.Reserve) -> Value:
        """The address of the memory for a result, or 0."""
        raise NotImplementedError

    def Note(self, stmt: Note) -> None:
        super().Note(stmt)
        self.ready += [stmt.subject] * (stmt.kind == READY)

    def Reserve(self, stmt: loops.Reserve) -> None:
        if stmt.slot is None:
            self.bind(stmt.var, self.result(stmt))
        else:
            self.bind(stmt.var, self.runtime("scratch", stmt.slot, self.value(stmt.size)))

    def _var(self, var: Expr) -> Value:
        return self.recorded(const(self.slots[var]), var.dtype)

    def _choose(self, expr: Expr) -> Value | Expr:
        """Like arguments lie at even steps in the record, so one load chooses among them."""
        index, *options = expr.args
        slots = [self.slots[option] for option in options if option in self.slots]
        if len(slots) < len(options) or len({b - a for a, b in itertools.pairwise(slots)}) > 1:
            return super()._choose(expr)
        return self.recorded(scalar.clamp(index, 0, len(slots) - 1) * (slots[1] - slots[0]) + slots[0], expr.dtype)
