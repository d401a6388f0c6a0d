"""The compile-time stand-ins for Python's containers, functions and iterators."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from tegula.catalog.scopes import Scope
from tegula.catalog.tasks import Grid, TaskId, TaskSet, Untracked
from tegula.catalog.values import Value
from tegula.frontend.source import Source
from tegula.ir.builder import current
from tegula.ir.expr import Expr
from tegula.types.errors import Location


class LocalList(list[Value]):
    """A list that the program made. It can change only in the region that made it, since that happens just once."""

    NOUN = "list"

    def __init__(self, items: Iterable[Value] = ()) -> None:
        super().__init__(items)
        self.region = current().regions[-1]


@dataclass(frozen=True, eq=False)
class Record:
    """An instance of a dataclass."""

    NOUN = "dataclass"

    type: type
    fields: dict[str, Value]


@dataclass(frozen=True, eq=False)
class Unusable:
    """A name that has no single value here. Reading it is the error, so a name that is never read does no harm."""

    reason: str
    hint: str


@dataclass(frozen=True, eq=False)
class Iteration:
    """A range, or anything else that a loop can run over. Unless it `rolls`, the loop is unrolled."""

    NOUN = "range or iterator"

    length: Value
    item: Callable[[Value], Value]
    rolls: bool


@dataclass(frozen=True, eq=False)
class Text:
    """A string with run-time values in it, as a format string."""

    NOUN = "string with run-time values"

    template: str
    values: tuple[Expr, ...] = ()


@dataclass(eq=False)
class Frame:
    """The names of one call. Those that start with "$" say whether, and with what, it is leaving."""

    function: FunctionType  # where globals and closure values come from
    source: Source
    parent: Frame | None
    caller: Location | None
    local: frozenset[str]
    names: dict[str, Value]
    mutable: frozenset[str] = frozenset()  # parameters that are `Mut`
    partial: set[str] = field(default_factory=set)  # names that a `break` or `continue` may have left unset
    last_return: Location | None = None


@dataclass(frozen=True, eq=False)
class Closure:
    """A function or lambda that was defined in compiled code."""

    NOUN = "nested function"

    source: Source
    frame: Frame
    defaults: dict[str, Value]


@dataclass(frozen=True, eq=False)
class Method:
    """A function, and its first argument."""

    NOUN = "method"

    function: Any
    receiver: Value
    name: str = ""


def is_indexable(value: Value) -> bool:
    """Whether a program may use a value as a sequence. A tuple with a `NOUN` is one only so that loops can carry it."""
    return isinstance(value, list) or (isinstance(value, tuple) and not hasattr(value, "NOUN"))


def parts(value: Value) -> list[Value] | None:
    """What a container holds, or `None` if the value is not one."""
    if isinstance(value, Record):
        return list(value.fields.values())
    if isinstance(value, TaskId):
        return [value.number]
    if isinstance(value, TaskSet):
        return list(value.tasks)
    return list(value) if isinstance(value, tuple | list) else None


def class_of(value: Value) -> type:
    """The class that a value would have in Python."""
    return value.type if isinstance(value, Record) else list if isinstance(value, list) else type(value)


def layout(value: Value) -> object:
    """Equal for containers that hold their parts in the same way."""
    return class_of(value), len(parts(value) or ())


def with_parts(container: Value, old: Iterable[Value], new: list[Value]) -> Value:
    """The container itself, unless a part has changed."""
    return container if all(a is b for a, b in zip(new, old)) else refilled(container, new)


def refilled(container: Value, items: Iterable[Value]) -> Value:
    """A container of the same kind, with other parts."""
    if isinstance(container, Record):
        return Record(container.type, dict(zip(container.fields, items)))
    if isinstance(container, TaskId):
        return TaskId(*items)
    if isinstance(container, TaskSet):
        return TaskSet(tuple(items))
    if isinstance(container, list):
        return list(items)
    return container._make(items) if hasattr(container, "_make") else tuple(items)


def leaves(value: Value) -> list[Value]:
    held = parts(value)
    return [value] if held is None else [leaf for part in held for leaf in leaves(part)]


def weight(value: Value, most: int) -> int:
    """How many parts a container has at any depth, counted no further than `most`."""
    count, waiting = 0, [value]
    while waiting and count <= most:
        held = parts(waiting.pop()) or ()
        count += len(held)
        waiting += held
    return count


def is_opaque(value: Value) -> bool:
    """Whether a value may hold run-time values that `parts` does not show, so that it cannot leave its region."""
    if isinstance(value, slice):
        return not all(bound is None or isinstance(bound, int) for bound in (value.start, value.stop, value.step))
    return isinstance(value, Closure | Grid | Iteration | Method | Scope | Text | Untracked)
