"""From a traced function to machine code, by way of this process's memory and the disk cache."""

from __future__ import annotations

import collections
import functools
import importlib
import json
import os
from typing import Any, NamedTuple

from tegula.ir.expr import Expr, const, node, nodes
from tegula.ir.printer import show
from tegula.ir.stmt import Function, walk
from tegula.runtime import cache
from tegula.runtime.loader import runtime
from tegula.runtime.lock import compiling
from tegula.schedule.machine import Machine
from tegula.targets.cpu import abi
from tegula.targets.cpu.machines import cpu_machine, runs_here
from tegula.targets.cuda.machines import cuda_machine
from tegula.targets.llvm import toolchain
from tegula.types import errors
from tegula.types.dtypes import DType
from tegula.types.errors import ArgumentError, Location

_KEPT = 256


class BackEnd(NamedTuple):
    """How a target is compiled for. The host's code keeps to `abi`."""

    machine: Machine
    lowering: str  # the module with `lower`, which a cache hit never imports
    host: Machine

    @property
    def runs(self) -> bool:
        return runs_here(self.host)


def gpu_arch(arch: str | None) -> str | None:
    """The one that the call or the environment names, if any."""
    return arch or os.environ.get("TEGULA_CUDA_ARCH") or None


def back_end(target: str, arch: str | None) -> BackEnd:
    if target == "cuda":
        return BackEnd(cuda_machine(arch), "tegula.targets.cuda.host", cpu_machine("host"))
    return BackEnd(cpu_machine(arch), "tegula.targets.cpu.lower", cpu_machine(arch))


class Module:
    """An entry of the cache: a line of JSON, and then the host's object code.

    The line has the guards that lowering added, the sites, the numbers of scratch slots, and any code for a GPU.
    """

    def __init__(self, content: bytes) -> None:
        header, _, self._code = content.partition(b"\n")
        self.guards, self.sites, self.slots, device = json.loads(header)
        self.device = device and abi.DevicePart(device[0], [abi.Kernel(*each) for each in device[1]], device[2])

    @functools.cached_property
    def library(self) -> Any:
        imports = runtime().imports
        if self.device:
            from tegula.runtime.gpu.launchers import gpu_runtime

            imports = gpu_runtime().imports
        if b"tegula_job_rank" in self._code:  # among the names that it imports
            from tegula.distributed.jobs import linked

            imports = imports | linked()
        return toolchain.load(self._code, [abi.PLAN, abi.ENTRY], imports)


_modules: collections.OrderedDict[str, list[Module]] = collections.OrderedDict()  # the last used at the end


class Build:
    """A traced function on its way through a back end. Lowering changes the function, so all else is noted first.

    With a `watch`, it goes past the caches.
    """

    def __init__(self, function: Function, back_end: BackEnd, watch: abi.Watch | None = None) -> None:
        self.function, self.back_end, self.ir, self.watch = function, back_end, show(function), watch
        self.compiled = False
        self._lowered: abi.Lowered | None = None
        self._module: Module | None = None
        self._given = len(function.assumptions.guards)
        self._slots = {word: slot for slot, word in enumerate(function.record)}
        located = [stmt.location for stmt in walk(function.body.body)]
        self._locations = {location: position for position, location in enumerate(dict.fromkeys([None, *located]))}
        known = [function.assumptions.knows(word) for word in function.record]
        self._key = cache.key_for(self.ir, back_end, known, [self._locations[each] for each in located])

    def lowered(self) -> abi.Lowered:
        if self._lowered is None:
            lower = importlib.import_module(self.back_end.lowering).lower
            self._lowered = lower(self.function, self.back_end.machine, self.watch or (lambda function: function))
        return self._lowered

    def text(self, stage: str) -> str:
        """For a GPU, "llvm" and "asm" are the device's code."""
        if stage not in ("ir", "loops", "llvm", "asm"):
            hint = 'compile with target="ascend"' if stage == "pto" else "use one of: ir loops llvm asm"
            raise ArgumentError(f"{stage!r} is not a stage of compilation for this target", hint)
        with compiling:
            if stage in ("ir", "loops"):
                return self.ir if stage == "ir" else self.lowered().loops
            if stage == "asm" and self._module and self._module.device:
                return str(self._module.device.code)
            llvm = device.code if (device := self.lowered().device) else self.lowered().llvm
            return llvm if stage == "llvm" else toolchain.assembly(llvm, self.back_end.machine)

    def module(self) -> Module:
        """The code that serves the call that was traced."""
        if self.watch:
            return self._compile()
        kept = _modules[self._key] = _modules.pop(self._key, [])
        if len(_modules) > _KEPT:
            _modules.popitem(last=False)
        if (found := next(filter(self._serves, kept), None)) is None:
            found = next(filter(self._serves, map(Module, cache.read(self._key))), None) or self._compile()
            kept[:] = [found, *kept][:_KEPT]
        self._module = found
        return found

    def sites(self, module: Module, function: Location) -> list[abi.Site]:
        """A module's sites, at the locations of this trace, or else at that of the `function`."""
        locations = [location or function for location in self._locations]
        return [
            abi.Site(
                error and getattr(errors, error), message, hint, locations[at], tuple((DType(t), n) for t, n in values)
            )
            for error, message, hint, at, values in module.sites
        ]

    def _compile(self) -> Module:
        code, device = toolchain.object_code(self.lowered().llvm, self.back_end.host), self.lowered().device
        if device:
            device = device._replace(code=toolchain.assembly(device.code, self.back_end.machine))
        guards = self._encode(self.function.assumptions.guards[self._given :])
        sites = [
            [error and error.__name__, message, hint, self._locations.get(at, 0), [(t.name, n) for t, n in values]]
            for error, message, hint, at, values in self.lowered().sites
        ]
        content = json.dumps([guards, sites, self.lowered().slots, device]).encode() + b"\n" + code
        if not self.watch:
            label = f"{self.function.name}, for {self.back_end.machine.cpu}"
            cache.write(self._key, cache.key_for(guards), content, label)
        self.compiled = True
        return Module(content)

    def _serves(self, module: Module) -> bool:
        return all(map(self.function.assumptions.example, self._decode(module.guards)))

    def _encode(self, guards: list[Expr]) -> Any:
        """Each node once, as a slot of the record or as an operation on earlier nodes; and which are the guards."""
        at = {expr: position for position, expr in enumerate(nodes(guards))}
        rows = [self._slots.get(x) if x.op == "var" else [x.op, x.dtype.name, x.attr, *map(at.get, x.args)] for x in at]
        return rows, [at[guard] for guard in guards]

    def _decode(self, code: Any) -> list[Expr]:
        made: list[Expr] = []
        for row in code[0]:
            if isinstance(row, int):
                made.append(self.function.record[row])
                continue
            op, dtype, attr, *args = row
            operands = tuple(made[position] for position in args)
            made.append(
                const(attr[0], DType(dtype)) if op == "const" else node(op, operands, DType(dtype), (), _tuples(attr))
            )
        return [made[position] for position in code[1]]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
