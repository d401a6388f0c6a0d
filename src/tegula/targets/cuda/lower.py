"""A function's kernels as an LLVM module for NVPTX. The host's statements stay in the loop IR.

Each entry is launched with any number of blocks of one warp, and strides over its kernel's blocks. Its parameters are
64-bit words (a bool is 0 or 1, and a float is the bits of an f64):

    entry(errors, workspace, workspace_size, *captured)

`errors` is the address of `Lowered.error_words` words. The first is 0 until a check fails; it then becomes 1 plus the
check's place in `Lowered.sites`, and the check's values follow it. The first failure stays, and an entry that finds one
does nothing. `workspace` is global memory, aligned to 64 bytes, that the warps share out evenly and need not find
cleared; a part that is too small fails a check. Tensors must be aligned to their elements.
"""

from __future__ import annotations

from typing import NamedTuple

from tegula.ir import loops, scalar
from tegula.ir.expr import ONE, Expr, Var, const
from tegula.ir.printer import show
from tegula.ir.stmt import Check, Function, needed, walk
from tegula.passes.pipeline import optimise
from tegula.schedule.layout import LINE
from tegula.schedule.lower import to_loops
from tegula.schedule.machine import Machine
from tegula.targets.cuda.machines import WARP
from tegula.targets.cuda.warps import Warps, unsupported
from tegula.targets.llvm.function import Value
from tegula.types.dtypes import i64
from tegula.types.errors import ResourceError

_SHARED_BYTES = 48 << 10  # that a block has without asking for more
_MOST_PARAMETERS = 4096 // 8
_FIXED = _ERRORS, _WORKSPACE, _WORKSPACE_SIZE = (
    Value("ptr", "%errors"),
    Value("i64", "%workspace"),
    Value("i64", "%workspace_size"),
)


class Entry(NamedTuple):
    """A kernel's PTX entry, and the scalars that the host evaluates for it."""

    name: str
    captured: list[Expr]


class Lowered(NamedTuple):
    """`entries` has each kernel of `function`, which is the loop IR. Lowering may have added guards to it."""

    loops: str
    llvm: str
    sites: list[Check]
    function: Function
    entries: dict[loops.Kernel, Entry]

    @property
    def error_words(self) -> int:
        return 1 + max((len(site.values) for site in self.sites), default=0)


def lower(function: Function, machine: Machine) -> Lowered:
    lowered, module = to_loops(optimise(function, machine), machine), _Module(machine)
    statements = list(walk(lowered.body.body))
    for stmt in statements:
        if isinstance(stmt, loops.Show):
            raise unsupported("print", stmt.location, 'return the value, or use the target "cpu"')
    entries = {stmt: _Kernel(module, stmt).entry() for stmt in statements if isinstance(stmt, loops.Kernel)}
    return Lowered(show(lowered), module.text(), module.sites, lowered, entries)


class _Module:
    """Equal entries, and equal sites, are kept once."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.names: dict[str, str] = {}  # of each entry, by its parameters and body
        self.arenas: set[int] = set()  # the sizes of those in shared memory
        self.sites: list[Check] = []
        self._numbers: dict[object, int] = {}

    def site(self, check: Check) -> int:
        key = check.error, check.message, check.hint, check.location, *(x.dtype for x in check.values)
        if key not in self._numbers:
            self._numbers[key] = len(self.sites)
            self.sites.append(check)
        return self._numbers[key]

    def text(self) -> str:
        parts = [
            f"@arena{n} = internal addrspace(3) global [{n} x i8] undef, align {LINE}" for n in sorted(self.arenas)
        ]
        parts += [f"define ptx_kernel void @{name}{text}" for text, name in self.names.items()]
        return "\n\n".join([*parts, f'attributes #0 = {{ convergent nounwind "nvvm.reqntid"="{WARP}" }}\n'])


class _Kernel(Warps):
    def __init__(self, module: _Module, kernel: loops.Kernel) -> None:
        super().__init__(module.machine, kernel.location)
        self.module, self.kernel, self._outside = module, kernel, needed([kernel])
        self._captured: dict[Expr, Value] = {}
        self._slots: dict[int | None, Expr] = {}  # the address of each
        self._slot_size = const(0)

    def entry(self) -> Entry:
        kernel = self.kernel
        failure = self.effect("i64", f"load atomic i64, {_ERRORS} monotonic, align 8")
        failure = self.exchanged("idx", failure, i64, 0)  # another warp may fail between two lanes' loads
        self.leave_if(self.instruction("icmp ne", failure, Value("i64", "0"), "i1"), lambda: "void")
        first, step = (self.convert("zext", x, "i64") for x in (self.device.block(), self.device.blocks()))
        self._find_scratch(first, step)
        self.region(kernel.setup)
        count = self.value(kernel.count)

        def block(number: list[Value]) -> tuple[list[Value], Value]:
            self.bind(kernel.block, number[0])
            self.region(kernel.body)
            following = self.instruction("add", number[0], step)
            return [following], self.instruction("icmp slt", following, count, "i1")

        self.loop(self.instruction("icmp slt", first, count, "i1"), [first], block)
        parameters = [*_FIXED, *self._captured.values()]
        if len(parameters) > _MOST_PARAMETERS:
            what = f"a task that needs more than {_MOST_PARAMETERS - len(_FIXED)} scalars, addresses, sizes and strides"
            raise unsupported(what, kernel.location, "split the task, or stack its tensors into one")
        text = f"({', '.join(map(str, parameters))}) #0 {{\n{self.finish('void')}\n}}"
        return Entry(self.module.names.setdefault(text, f"kernel{len(self.module.names)}"), list(self._captured))

    def _var(self, var: Expr) -> Value:
        """A variable that no statement has bound is a parameter."""
        return self.from_word(self._captured.setdefault(var, Value("i64", f"%p{len(self._captured)}")), var.dtype)

    def _choose(self, expr: Expr) -> Value | Expr:
        """The host chooses where it can, so that the parameters stay few."""
        return self._var(expr) if expr.free <= self._outside else super()._choose(expr)

    def _named(self, name: str, word: Value) -> Var:
        self.bind(var := Var(name), word)
        return var

    def _find_scratch(self, warp: Value, warps: Value) -> None:
        """The warp's part of the workspace holds an arena too large for shared memory, and then slots of one size."""
        arena, size = self.kernel.arena, self.kernel.arena_size
        slots = dict.fromkeys(stmt.slot for stmt in walk([self.kernel]) if isinstance(stmt, loops.Reserve))
        if size <= _SHARED_BYTES:
            self.module.arenas.add(size)
            generic = self.convert("addrspacecast", Value("ptr addrspace(3)", f"@arena{size}"), "ptr")
            self.bind(arena, self.convert("ptrtoint", generic, "i64"))
            size = 0
        part = self._named("part", self.instruction("udiv", _WORKSPACE_SIZE, warps)) // LINE * LINE
        start = self._named("workspace", _WORKSPACE) + self._named("warp", warp) * part
        if size:
            message = "there is not enough memory for {} bytes"
            self.Check(Check(part >= size, ResourceError, message, (const(size),), location=self.location))
            self.bind(arena, self.value(start))
        self._slot_size = (part - size) // max(len(slots), 1) // LINE * LINE
        self._slots = {slot: start + size + self._slot_size * n for n, slot in enumerate(slots)}

    def Reserve(self, stmt: loops.Reserve) -> None:
        self.bind(stmt.var, self.value(scalar.select(stmt.size <= self._slot_size, self._slots[stmt.slot], 0)))

    def fail(self, check: Check) -> str:
        """A trap would end the whole context, so the warp only leaves."""
        site, words = self.module.site(check), [self.as_word(x) for x in check.values]

        def write_values() -> None:
            for position, word in enumerate(words, 1):
                self.effect("void", f"store {word}, {self.pointer(_ERRORS, [self.value(const(8 * position))])}")

        def record() -> None:
            swap = self.effect("{i64, i1}", f"cmpxchg {_ERRORS}, i64 0, i64 {site + 1} monotonic monotonic")
            self.branch(self.effect("i1", f"extractvalue {swap}, 1"), write_values)

        self.in_lanes(ONE, record)
        return "void"
