"""Writes the tables that the native binder reads."""

from __future__ import annotations

import functools
import inspect
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from tegula.frontend.patterns import (
    Capture,
    ConstPattern,
    Pattern,
    RecordPattern,
    ScalarPattern,
    SequencePattern,
    TensorPattern,
    Yielded,
)
from tegula.frontend.program import Program
from tegula.frontend.trace import Traced
from tegula.ir.expr import Buffer, Expr
from tegula.runtime import borrows, gradients, sites, tensors
from tegula.runtime.calls import Filled, container, device_name, locate, parts, view_in, views_in
from tegula.runtime.loader import runtime
from tegula.runtime.native import tables
from tegula.runtime.native.overlap import room_for_copy
from tegula.runtime.native.subset import WORD, Words
from tegula.runtime.native.tables import Borrow, Context, Node, Resources, Signature, Variant
from tegula.runtime.native.writer import Writer
from tegula.targets.cpu import abi
from tegula.types.dtypes import DType
from tegula.types.errors import ArgumentError, BorrowError, DeviceError, InternalError

if TYPE_CHECKING:
    from tegula.runtime.builds import Module
    from tegula.runtime.gpu.devices import Device
    from tegula.runtime.gpu.launchers import Launcher

Table = tuple[int, list[Any]]
"""An address, and what keeps it and all that it points to alive."""

_SCALARS = {bool: tables.BOOL, int: tables.INT, float: tables.FLOAT}
_YIELDS = {"b": tables.BOOL, "i": tables.INT, "u": tables.UNSIGNED, "f": tables.FLOAT}


class Twin(NamedTuple):
    """The pattern of an argument that is the very tensor that an earlier `position` has."""

    position: int


class _Writer(Writer):
    def chain(self, nodes: Iterable[dict[str, int]]) -> int:
        first = 0
        for fields in reversed(list(nodes)):
            first = self.new(Node, following=first, **fields)
        return first

    def tensor(self, dtype: DType, rank: int) -> dict[str, int]:
        return {"kind": tables.TENSOR, "size": rank, "item_size": dtype.size, "dlpack_type": tensors.dlpack_type(dtype)}


def signature_table(
    signature: inspect.Signature, variants: list[Table], profiled: list[Table], slow_path: Callable[..., Any]
) -> Table:
    writer, parameters = _Writer(), signature.parameters.values()
    named = (each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters)
    defaults = (() if each.kind is each.VAR_POSITIONAL else each.default for each in parameters)
    table = writer.new(
        Signature,
        count=len(parameters),
        positional=sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters),
        gathers=any(each.kind is each.VAR_POSITIONAL for each in parameters),
        names=writer.words(writer.keep(sys.intern(each.name)) * has for each, has in zip(parameters, named)),
        defaults=writer.words(0 if value is signature.empty else writer.keep(value) for value in defaults),
        variants=writer.keep(variants),
        profiled=writer.keep(profiled),
        slow_path=writer.keep(slow_path),
    )
    return table, writer.kept


class VariantWriter(_Writer):
    """Describes the calls that pass `names`, with `captures` fetched each time and all else as in `bound`."""

    tells_twins = False

    def __init__(
        self, program: Program, traced: Traced, names: Sequence[str], captures: Sequence[Capture], bound: Filled
    ) -> None:
        super().__init__()
        self._program, self._traced, self._bound = program, traced, bound
        self._holders = {id(capture.holder) for capture in captures}
        self._borrows: dict[TensorPattern, int] = {}
        self.classes: Mapping[int, int] = {}  # the slots whose sizes must stay in their class, and those classes
        self._parameters = self.chain(self._argument(traced.parameters[name]) for name in names)
        given = list(self._borrows)
        self._captures = self.chain(map(self._capture, captures))
        self._passed = len(self._borrows)
        self.leader = next(iter([*given, *bound.arrays, *self._borrows]), None)
        self._borrows.update((tensor, position) for position, tensor in enumerate(bound.arrays, self._passed))

    def table(
        self, module: Module, located: list[abi.Site], launcher: Launcher | None = None, leader: Any = None
    ) -> Table:
        """For a GPU, there is a `launcher`, and `leader` is an example of that argument."""
        function, borrowed = self._traced.function, self._borrows
        yields = [expr for expr in function.body.yields if expr is not None]
        checks = [*self._checks(function.record), *((at, tables.HAS_CLASS, n) for at, n in self.classes.items())]
        mutables = [position for tensor, position in borrowed.items() if tensor.mutable]
        borrows_at = len(function.record) * WORD
        words_at = borrows_at + len(borrowed) * Borrow.SIZE
        objects_at = words_at + sum(1 + len(expr.shape) for expr in yields) * WORD
        slots_at = objects_at + len(yields) * WORD
        library = module.library
        self.keep(library)
        where = {"execute": runtime().execute, "place": tensors.place(None), "home": tensors.place(None)}
        if launcher:
            self.keep(launcher)
            launcher.serve(list(borrowed), yields, leader, self._bound.arrays)
            where |= {"execute": launcher.execute, "gpu": launcher.table, "home": tensors.place(launcher.gpu.ordinal)}
            if launcher.framework:
                where |= {"place": where["home"], "leader_type": self.keep(launcher.framework.kind) * bool(borrowed)}
        table = self.new(
            Variant,
            **where,
            plan=library[abi.PLAN],
            entry=library[abi.ENTRY],
            parameters=self._parameters,
            tells_twins=self.tells_twins,
            captures=self._captures,
            checks=self.words(word for check in checks for word in check),
            check_count=len(checks),
            template=self.words(self._template(len(function.record))) if self._bound.words else 0,
            template_size=words_at if self._bound.words else 0,
            borrows_at=borrows_at,
            words_at=words_at,
            objects_at=objects_at,
            object_count=len(yields),
            slots_at=slots_at,
            slot_count=sum(module.slots),
            host_slots=module.slots[0],
            frame_size=slots_at + (sum(module.slots) + 1) * WORD,
            passed=self._passed,
            borrowed=len(borrowed),
            mutables=self.words(mutables),
            mutable_count=len(mutables),
            tangled=bool(self._bound.endangered),
            leader=-1 if self.leader is None else borrowed[self.leader],
            yields=self.chain(self._yields(yields)),
            result=self.chain([self._result(self._traced.result)]),
            separate=self.keep(functools.partial(_separate, self._program, list(borrowed))),
            report=self.keep(functools.partial(_report, self._program, located, launcher.gpu if launcher else None)),
            watch=self.keep(functools.partial(gradients.watch_borrows, self._program)),
            refuse=self.keep(functools.partial(_refuse, self._program, list(borrowed))),
        )
        return table, self.kept

    def _argument(self, pattern: Pattern | Twin) -> dict[str, int]:
        if isinstance(pattern, Twin):
            return {"kind": tables.TWIN, "slot": pattern.position}
        if isinstance(pattern, TensorPattern):
            self._borrows[pattern] = len(self._borrows)
            where = {"slot": pattern.slot, "mutable": pattern.mutable, "pattern": self.keep(pattern)}
            return (
                self.tensor(pattern.dtype, pattern.rank)
                | where
                | {"object": self.keep(tensors.viewed_as(pattern.dtype))}
            )
        if isinstance(pattern, ScalarPattern):
            kind = _SCALARS[pattern.kind]
            return {"kind": kind, "slot": pattern.slot, "widens": pattern.declared, "pattern": self.keep(pattern)}
        if isinstance(pattern, ConstPattern):
            # Captures are fetched from the holder that was traced, so an equal one will not do.
            alone = (
                id(pattern.value) in self._holders
                or inspect.getattr_static(type(pattern.value), "__eq__") is object.__eq__
            )
            compared = 0 if alone else self.keep(pattern)
            return {"kind": tables.CONSTANT, "object": self.keep(pattern.value), "pattern": compared}
        assert not isinstance(pattern, Yielded)
        indexed = isinstance(pattern, SequencePattern)
        held = [
            self._argument(part) | {"key": self.keep(key), "is_item": indexed} for key, part in parts(pattern).items()
        ]
        size = len(held) if indexed else -1
        return {"kind": tables.CONTAINER, "object": self.keep(pattern.type), "size": size, "first": self.chain(held)}

    def _capture(self, capture: Capture) -> dict[str, int]:
        holder, key, is_item = capture.holder, capture.key, capture.is_item
        if type(holder) is ModuleType and key in vars(holder):
            holder, is_item = vars(holder), True  # the quicker way to the same value
        return self._argument(capture.pattern) | {
            "holder": self.keep(holder),
            "key": self.keep(key),
            "is_item": is_item,
        }

    def _checks(self, record: Sequence[Expr]) -> Iterator[tuple[int, int, int]]:
        """What the record's constants and repeated variables ask of the words that each call fills in."""
        first: dict[Expr, int] = {}
        for slot, word in enumerate(record):
            other = tables.EQUALS if word.op == "const" else first.setdefault(word, slot)
            if other != slot and not (slot in self._bound.words and (other < 0 or other in self._bound.words)):
                yield slot, other, word.value if other < 0 else 0

    def _template(self, length: int) -> Iterator[int]:
        for slot in range(length):
            word = self._bound.words.get(slot, 0)
            yield struct.unpack("q", struct.pack("d", word))[0] if isinstance(word, float) else word
        yield from [0] * (self._passed * Borrow.SIZE // WORD)
        for tensor, view in self._bound.arrays.items():
            yield from (self.keep(self._bound.objects[tensor]), self.keep(view), *borrows.span(view), 0, 0, 0)

    def _yields(self, yields: Iterable[Expr]) -> Iterator[dict[str, int]]:
        slot = 0
        for expr in yields:
            if isinstance(expr, Buffer):
                types = {"object": self.keep(expr.dtype.numpy), "pattern": self.keep(expr.dtype)}
                fields = self.tensor(expr.dtype, len(expr.shape)) | types
            else:
                fields = {"kind": _YIELDS[expr.dtype.kind]}
            yield fields | {"slot": slot}
            slot += 1 + len(expr.shape)

    def _result(self, pattern: Pattern) -> dict[str, int]:
        if isinstance(pattern, SequencePattern | RecordPattern):
            make = 0 if pattern.type is tuple else self.keep(functools.partial(container, pattern))
            held = list(map(self._result, parts(pattern).values()))
            return {"kind": tables.CONTAINER, "object": make, "size": len(held), "first": self.chain(held)}
        if isinstance(pattern, Yielded):
            return {"kind": tables.YIELDED, "slot": pattern.position}
        if isinstance(pattern, TensorPattern):
            return {"kind": tables.TENSOR, "slot": self._borrows[pattern]}
        assert isinstance(pattern, ConstPattern)
        return {"kind": tables.CONSTANT, "object": self.keep(pattern.value)}


def _separate(program: Program, patterns: list[TensorPattern], address: int) -> list[tensors.NDArray]:
    context = Context(address)
    record = Words[int](context.frame)
    arrays = views_in(record, patterns)
    copies = []
    for tensor in borrows.endangered(arrays, functools.partial(locate, program)):
        copies.append(borrows.set_aside(arrays[tensor], room_for_copy(context, *borrows.span(arrays[tensor]))))
        record[tensor.slot] = copies[-1].ctypes.data
    return copies


def _report(program: Program, located: list[abi.Site], gpu: Device | None, index: int, address: int) -> None:
    if index < 0:
        raise InternalError("compiled code failed and gave no reason", "please report this", program.location)
    site, words, slot = located[index], Words[int](address), 0
    values = []
    for dtype, rank in site.values:
        if rank is None:
            values.append(sites.scalar(dtype, words[slot]))
        else:
            view = view_in(words, slot, dtype, rank, gpu.ordinal if gpu else None)
            values.append((gpu.download(view) if gpu else view).view(dtype.numpy))
        slot += 1 + 2 * (rank or 0)
    sites.speak(site, values)


def _refuse(program: Program, patterns: list[TensorPattern], address: int, size: int) -> None:
    """Says why a workspace will not do."""
    context = Context(address)
    given, home = Resources(context.resources), Variant(context.variant).home
    if given.place != home:
        here, there = (device_name(None if at == tensors.place(None) else at >> 32) for at in (given.place, home))
        raise DeviceError(f"the workspace is on {here}, but the call runs on {there}", "move it", program.location)
    if given.high - given.low < size:
        message = f"the workspace has {given.high - given.low} bytes, but this call needs {size}"
        raise ArgumentError(message, "fn.workspace_size(*args) gives the size", program.location)
    for tensor, view in views_in(Words[int](context.frame), patterns, 0).items():
        if borrows.span(view)[0] < given.high and given.low < borrows.span(view)[1]:
            hint = "give the workspace memory of its own"
            raise BorrowError(f"the workspace overlaps {tensor.name}", hint, locate(program, tensor.name))
