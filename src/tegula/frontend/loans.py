"""What a call within compiled code may do with the tensors that it is given: read, write or keep them."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tegula.catalog.values import Array, Value
from tegula.frontend import footprints
from tegula.frontend.arguments import Arguments
from tegula.frontend.contracts import Contract, mapped
from tegula.frontend.objects import Closure, Frame, Method, leaves
from tegula.frontend.overlap import overlap
from tegula.frontend.ownership import Handover
from tegula.frontend.traits import require_distinct
from tegula.ir.expr import FALSE, TRUE, Buffer, Expr, Var
from tegula.ir.stmt import If, Stmt, mentioned, walk, written
from tegula.types.annotations import Declared, Passing, Tensor
from tegula.types.errors import BorrowError, NotConstantError

Names = dict[str, Value]


class Loans:
    """The arguments of one call, held to its annotations. A tensor whose parameter has none keeps its permissions."""

    def __init__(self, arguments: Arguments, callee: str, names: Names, annotations: Mapping[str, Any]) -> None:
        self._arguments, self._builder, self._callee = arguments, arguments.builder, callee
        self._annotations = annotations
        self.contract = Contract(arguments.symbols, {})
        self.lent: dict[Passing, dict[str, Array]] = {Passing.READ: {}, Passing.MUT: {}, Passing.OWNED: {}}
        self.unannotated: list[Value] = []
        self.names = {name: mapped(self._lend, name, value, annotations.get(name)) for name, value in names.items()}
        self._writable = self.lent[Passing.MUT] | self.lent[Passing.OWNED]
        self._require_disjoint()

    def _lend(self, name: str, value: Value, wanted: Declared) -> Value:
        value = self.contract.argument(name, value, wanted)
        if not isinstance(value, Array) or not (wanted.base is Tensor or wanted.passing.writes):
            self.unannotated.append(value)
        elif wanted.passing.writes:
            self._require_permission(name, value, wanted)
            self.lent[wanted.passing][name] = value
        elif not value.is_tile:
            self.lent[Passing.READ][name] = value
        return value

    def _require_permission(self, name: str, x: Array, wanted: Declared) -> None:
        owns = wanted.passing is Passing.OWNED
        takes = f"{self._callee} takes {name} as {'Owned' if owns else 'Mut'}"
        if x.is_tile:
            raise BorrowError(f"{takes}, but a tile is a value", "pass a tensor, or return the changed tile")
        for buffer in x.expr.buffers:
            if owns and buffer in self._arguments.borrowed:
                message = f"{takes}, but {self._arguments.borrowed[buffer]} is only borrowed"
                raise BorrowError(message, "declare that parameter as tg.Owned[...], or pass a copy, made with + 0")
            if buffer in self._builder.read_only:
                reason, hint = self._builder.read_only[buffer]
                raise BorrowError(f"{takes}: {reason}", hint)
        if wanted.trait is not None:
            require_distinct(wanted.trait.layout, name)

    def _require_disjoint(self) -> None:
        users: dict[Buffer, list[str]] = {}
        for name, x in self._writable.items():
            for buffer in x.expr.buffers:
                users.setdefault(buffer, []).append(name)
        for a, b in dict.fromkeys(pair for names in users.values() for pair in itertools.combinations(names, 2)):
            first, second = self._writable[a].expr, self._writable[b].expr
            refuse = functools.partial(self._refuse, f"{self._callee} may write to both {a} and {b}")
            possible, certain = overlap(first, second)
            refuse(TRUE if first is second else certain)
            if possible is not certain:
                footprints.search(self._builder, first, second, possible, refuse)

    def _refuse(self, both: str, shared: Expr) -> None:
        message, hint = f"{both}, and they share elements", "pass tensors that are disjoint"
        if shared is TRUE:
            raise BorrowError(message, hint)
        self._builder.check(~shared, BorrowError, message, hint=hint)

    def call(self, body: Callable[[Names], Value]) -> Value:
        """Evaluates `body` on the arguments, with no more permissions than the annotations give.

        Permissions belong to buffers. So where a read-only tensor shares one with a tensor that may be written, a
        trial on a copy of it finds any write through it, and whether the body could tell the copy from the original.
        """
        if not any(self.lent.values()):
            return body(self.names)
        free = _reachable(self.unannotated)
        writable = (free | _buffers(self._writable)) - self._builder.read_only.keys()
        shared = [name for name, x in self.lent[Passing.READ].items() if x.expr.buffers & writable]
        needed = self._trial(body, shared, free) if shared else []
        owned = _buffers(self.lent[Passing.OWNED])
        self._hand_over(owned, gives=False)
        value = self._run(body, self._copies(needed), free)
        self._hand_over(owned - _reachable([value]), gives=True)
        return value

    def endangered(self, names: Iterable[str]) -> list[str]:
        """Those of these read-only tensors that a write to another argument may change."""
        read, others = self.lent[Passing.READ], [x.expr for x in self._writable.values()]
        return [name for name in names if any(overlap(read[name].expr, x).possible is not FALSE for x in others)]

    def _copies(self, names: Iterable[str]) -> dict[str, Array]:
        originals = {name: self.lent[Passing.READ][name] for name in names}
        return {name: dataclasses.replace(x, expr=self._builder.hold(x.expr)) for name, x in originals.items()}

    def _trial(self, body: Callable[[Names], Value], shared: list[str], free: set[Buffer]) -> list[str]:
        """Returns the tensors that must really be copied."""
        doomed = len(self._builder.doomed)
        try:
            with self._builder.region() as region:
                copies = self._copies(shared)
                returned = _reachable([self._run(body, copies, free)])
        except NotConstantError:  # such as a change to the caller's list, which a trial cannot make
            return self.endangered(shared)
        finally:
            del self._builder.doomed[doomed:]
        targets = _buffers(self._writable)
        late = _read_late(region.body, targets) | (returned if written(region.body) & targets else set())
        return self.endangered(name for name, copy in copies.items() if copy.expr in late)

    def _run(self, body: Callable[[Names], Value], copies: dict[str, Array], free: set[Buffer]) -> Value:
        def copied(name: str, value: Value, _: Declared) -> Value:
            return copies.get(name, value)

        names = {name: mapped(copied, name, value, self._annotations.get(name)) for name, value in self.names.items()}
        read, hint = self.lent[Passing.READ] | copies, "declare the parameter as tg.Mut[...]"
        kept = free | _buffers(self.lent[Passing.OWNED])
        borrowed = _holders(self.lent[Passing.MUT] | read, kept)
        frozen = _holders(read, free | _buffers(self._writable))
        reasons = {buffer: (f"cannot write to {name}, which is read-only", hint) for buffer, name in frozen.items()}
        with _overlaid(self._builder.read_only, reasons), _overlaid(self._arguments.borrowed, borrowed):
            return body(names)

    def _hand_over(self, buffers: set[Buffer], gives: bool) -> None:
        if buffers:
            self._builder.emit(Handover(Var("handover"), None, buffers=frozenset(buffers), gives=gives))


def _buffers(tensors: Mapping[str, Array]) -> set[Buffer]:
    return {buffer for x in tensors.values() for buffer in x.expr.buffers}


def _holders(tensors: Mapping[str, Array], others: set[Buffer]) -> dict[Buffer, str]:
    """The name of a tensor in each buffer, but for the `others`."""
    return {buffer: name for name, x in tensors.items() for buffer in x.expr.buffers - others}


@contextlib.contextmanager
def _overlaid(table: dict[Buffer, Any], entries: Mapping[Buffer, Any]) -> Iterator[None]:
    """Adds entries for a while."""
    hidden = {buffer: table[buffer] for buffer in entries if buffer in table}
    table.update(entries)
    try:
        yield
    finally:
        for buffer in entries:
            del table[buffer]
        table.update(hidden)


def _reachable(values: list[Value]) -> set[Buffer]:
    """The memory of the tensors in these values, and of those that functions among them can name."""
    found: set[Buffer] = set()
    waiting, seen = leaves(values), set()
    while waiting:
        if isinstance(leaf := waiting.pop(), Array):
            found |= leaf.expr.buffers
        elif isinstance(leaf, Method):
            waiting += leaves(leaf.receiver)
        elif isinstance(leaf, Closure) and leaf not in seen:
            seen.add(leaf)
            waiting += leaves([*leaf.defaults.values(), *_closed_over(leaf)])
    return found


def _closed_over(closure: Closure) -> Iterator[Value]:
    tree = closure.source.tree
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names -= {node.arg for node in ast.iter_child_nodes(tree.args) if isinstance(node, ast.arg)}
    frame: Frame | None = closure.frame
    while frame is not None:
        yield from (frame.names[name] for name in names & frame.names.keys())
        frame = frame.parent


def _read_late(body: list[Stmt], targets: set[Buffer]) -> set[Expr]:
    """The variables that may be read after a write to one of `targets`."""
    late: set[Expr] = set()
    wrote = False
    for stmt in body:
        writes = not targets.isdisjoint(written([stmt]))
        if isinstance(stmt, If) and not wrote:
            for region in stmt.regions:
                late |= _read_late(region.body, targets)
            late |= mentioned(stmt) if writes else set()
        elif wrote or (writes and stmt.regions):
            late.update(*map(mentioned, walk([stmt])))
        wrote |= writes
    return late
