"""Statements: everything that has an effect or a place in time."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import FALSE, Buffer, Expr, Shape, Var
from tegula.types.errors import Error, Location

Composite = tuple[str, Shape, dict[str, Any]]


@dataclass(eq=False)
class Stmt:
    """A statement names its fields by their role, so that passes can walk and rewrite any kind of it."""

    location: Location | None = field(default=None, kw_only=True)

    USES: ClassVar[tuple[str, ...]] = ()  # evaluated before the regions run
    BINDS: ClassVar[tuple[str, ...]] = ()  # defined within the regions
    REGIONS: ClassVar[tuple[str, ...]] = ()
    DEFINES: ClassVar[tuple[str, ...]] = ()  # defined for the statements that follow

    def _gather(self, names: tuple[str, ...]) -> list[Any]:
        items: list[Any] = []
        for name in names:
            item = getattr(self, name)
            items += item if isinstance(item, tuple) else [item]
        return [item for item in items if item is not None]

    @property
    def uses(self) -> list[Expr]:
        return self._gather(self.USES)

    @property
    def binds(self) -> list[Var]:
        return self._gather(self.BINDS)

    @property
    def regions(self) -> list[Region]:
        return self._gather(self.REGIONS)

    @property
    def defines(self) -> list[Var]:
        return self._gather(self.DEFINES)

    @property
    def writes(self) -> set[Buffer]:
        """The buffers that this statement itself may change, its regions aside."""
        return set()

    def replace(self, **changes: Any) -> Any:
        return dataclasses.replace(self, **changes)

    def with_regions(self, change: Callable[..., Region], *more: Any) -> Self:
        changes: dict[str, Any] = {name: change(getattr(self, name), *more) for name in self.REGIONS}
        return dataclasses.replace(self, **changes)


@dataclass(eq=False)
class Region:
    """Statements, and the values that they hand on. `None` hands on nothing that will be read.

    An array is handed to a buffer that is at least as large, and fills its leading corner.
    """

    body: list[Stmt] = field(default_factory=list)
    yields: tuple[Expr | None, ...] = ()


@dataclass(eq=False)
class Let(Stmt):
    """Gives `var` the present value of an expression. A buffer without a value starts unwritten.

    A catalogue operator leaves its name, its array operands and its other arguments by name in `composite`, for
    targets that have it as one instruction.
    """

    var: Var
    value: Expr | None
    composite: Composite | None = None

    USES, DEFINES = ("value",), ("var",)


@dataclass(eq=False)
class Store(Stmt):
    """Writes `value` to a view of a buffer that `value` does not read, or reads only where it writes.

    If `whole`, the view is the buffer's leading corner, and the rest of the buffer is no longer needed.
    """

    target: Expr
    value: Expr
    whole: bool = False

    USES = ("target", "value")

    @property
    def writes(self) -> set[Buffer]:
        return self.target.buffers


@dataclass(eq=False)
class Update(Stmt):
    """Writes `value` to a view of a buffer that it does not read: by index, or atomically, or both.

    `index` has the shape of `value`, and gives each element's position along `axis` of `target`; the other axes agree.
    An element whose index is negative is left out. With no `kind`, the last of several elements for one place wins.
    With "add", "max" or "min", each is combined atomically with what is there, and `old` gets what a target without
    axes held before. Unless it is `shared`, no other block touches the target meanwhile. If it is `unique`,
    no two elements go to one place.
    """

    target: Expr
    value: Expr
    kind: str | None = None
    index: Expr | None = None
    axis: int = 0
    old: Var | None = None
    shared: bool = True
    unique: bool = False

    USES, DEFINES = ("target", "value", "index"), ("old",)

    @property
    def writes(self) -> set[Buffer]:
        return self.target.buffers


@dataclass(eq=False)
class Check(Stmt):
    """Ends the call with an error unless `condition` holds. `message` is a format string for the scalar `values`."""

    condition: Expr
    error: type[Error]
    message: str
    values: Shape = ()
    hint: str | None = None

    USES = ("condition", "values")

    def failure(self, values: Iterable[object]) -> Error:
        return self.error(self.message.format(*values), self.hint, self.location)


@dataclass(eq=False)
class Print(Stmt):
    """Writes `message`, a format string for `values`, to standard output."""

    message: str
    values: Shape = ()

    USES = ("values",)


@dataclass(eq=False)
class If(Stmt):
    """Runs one of two regions, whose yields become `results`."""

    condition: Expr
    then: Region
    otherwise: Region = field(default_factory=Region)
    results: tuple[Var, ...] = ()

    USES, REGIONS, DEFINES = ("condition",), ("then", "otherwise"), ("results",)


@dataclass(eq=False)
class Loop(Stmt):
    """Runs `body` with `index` from 0 up to `count`, carrying `params` from `inits` through the yields to `results`.

    The body yields one more value, after the carried ones: whether to stop early.
    """

    index: Var
    count: Expr
    body: Region
    params: tuple[Var, ...] = ()
    inits: tuple[Expr | None, ...] = ()
    results: tuple[Var, ...] = ()

    USES, BINDS, REGIONS, DEFINES = ("count", "inits"), ("index", "params"), ("body",), ("results",)

    @property
    def nexts(self) -> tuple[Expr | None, ...]:
        return self.body.yields[:-1]

    @property
    def stop(self) -> Expr:
        return self.body.yields[-1] or FALSE


@dataclass(eq=False)
class Task(Stmt):
    """Runs `body` once for each point of a grid. The blocks are independent.

    A task that the user wrote has a `token`: a number for this run of it, which the `deps` of later tasks can hold.
    A negative one there names no task. Between two tasks with tokens, a buffer that either lists as `untracked` sets
    no order.
    """

    indices: tuple[Var, ...]
    counts: Shape
    body: Region
    token: Var | None = None
    deps: Shape = ()
    untracked: Shape = ()

    USES, BINDS, REGIONS, DEFINES = ("counts", "deps", "untracked"), ("indices",), ("body",), ("token",)


@dataclass(eq=False)
class Wave(Stmt):
    """Tasks that do not conflict. They may run at the same time, and all end before the next statement starts."""

    tasks: Region

    REGIONS = ("tasks",)


@dataclass(eq=False)
class Function:
    """A whole program.

    Its arguments arrive as a `record` of 64-bit words: a scalar is one word, and a tensor is its address, its sizes and
    its strides in bytes. A variable that stands twice in the record has the same value in both places. The body
    yields the results: scalars, and dense buffers that it defines itself. The caller gets those at the positions in
    `reshaped` under another shape, which follows from the arguments' sizes.
    """

    name: str
    record: Shape
    params: tuple[Buffer, ...]
    body: Region
    assumptions: Assumptions
    reshaped: Mapping[int, Shape] = field(default_factory=dict)

    def result_shape(self, position: int) -> Shape:
        result = self.body.yields[position]
        return self.reshaped.get(position, result.shape if result else ())


def escaped(text: str) -> str:
    """Text, as a part of the format string of a `Check` or a `Print`."""
    return text.replace("{", "{{").replace("}", "}}")


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, outer ones first."""
    for stmt in body:
        yield stmt
        for region in stmt.regions:
            yield from walk(region.body)


def flows(stmt: Stmt) -> Iterator[tuple[Var, Expr | None]]:
    """Each variable that a branch or a loop carries, with each value that it can receive."""
    if isinstance(stmt, If):
        for region in stmt.regions:
            yield from zip(stmt.results, region.yields)
    elif isinstance(stmt, Loop):
        for targets in stmt.params, stmt.results:
            yield from (*zip(targets, stmt.inits), *zip(targets, stmt.nexts))


def written(body: Iterable[Stmt]) -> set[Buffer]:
    return {buffer for stmt in walk(body) for buffer in stmt.writes}


def defined(body: Iterable[Stmt]) -> set[Var]:
    return {var for stmt in walk(body) for var in stmt.binds + stmt.defines}


def evaluated(stmt: Stmt) -> list[Expr]:
    """A statement's operands, and what its regions yield."""
    return stmt.uses + [value for region in stmt.regions for value in region.yields if value is not None]


def mentioned(stmt: Stmt) -> set[Var]:
    """The variables that `stmt` itself needs: in what it evaluates, and in the shapes that it defines."""
    exprs = evaluated(stmt) + [size for var in stmt.defines for size in var.shape]
    return set().union(*[expr.free for expr in exprs])


def users_of(stmts: Iterable[Stmt]) -> dict[Expr, list[Stmt]]:
    """The statements that mention each variable."""
    users: dict[Expr, list[Stmt]] = collections.defaultdict(list)
    for stmt in stmts:
        for var in mentioned(stmt):
            users[var].append(stmt)
    return users


def needed(body: list[Stmt]) -> set[Var]:
    """The variables that `body` takes from outside."""
    return set().union(*map(mentioned, walk(body))) - defined(body)
