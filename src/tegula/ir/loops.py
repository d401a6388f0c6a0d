"""The loop IR: what remains when arrays have become loops, addresses and register vectors.

It keeps `Let`, `If`, `Loop`, `Check` and `Wave`, and every elementwise operation. An expression with one axis, of
constant size, is a register vector: on a CPU its lanes lie side by side, and on a GPU across a warp's threads.
Addresses are a base and an offset in bytes. A vector of offsets gathers or scatters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tegula.ir.expr import Expr, Shape, Var, const, node
from tegula.ir.stmt import Region, Stmt
from tegula.types.dtypes import DType, i32


@dataclass(eq=False)
class Read(Stmt):
    """Loads `var`. With a `count`, only that many leading lanes touch memory, and the others are zero.

    On a CPU, `count` may instead be a vector of bools that says which lanes do.
    """

    var: Var
    base: Expr
    offset: Expr
    count: Expr | None = None

    USES, DEFINES = ("base", "offset", "count"), ("var",)


@dataclass(eq=False)
class Write(Stmt):
    """Stores `value`, or its first `count` lanes."""

    base: Expr
    offset: Expr
    value: Expr
    count: Expr | None = None

    USES = ("base", "offset", "value", "count")


@dataclass(eq=False)
class Spread(Stmt):
    """Stores the lanes of `value` `step` bytes apart, and touches nothing between them."""

    base: Expr
    offset: Expr
    step: Expr
    value: Expr

    USES = ("base", "offset", "step", "value")


@dataclass(eq=False)
class Atomic(Stmt):
    """Combines a scalar, or a short aligned vector, with what is at an address: "add", "max" or "min", indivisibly.

    If there is an `old`, it gets what was there, and the step also orders the accesses around it.
    """

    kind: str
    base: Expr
    offset: Expr
    value: Expr
    old: Var | None = None

    USES, DEFINES = ("base", "offset", "value"), ("old",)


@dataclass(eq=False)
class Prefetch(Stmt):
    """Says that the cache line at an address, which need not be valid, will soon be used."""

    base: Expr
    offset: Expr

    USES = ("base", "offset")


@dataclass(eq=False)
class Reserve(Stmt):
    """The address of `size` bytes, or 0. They are scratch memory until `slot` is reserved again, or else a result."""

    var: Var
    size: Expr
    slot: int | None

    USES, DEFINES = ("size",), ("var",)


@dataclass(eq=False)
class Show(Stmt):
    """A `Print`. Each value has a dtype and a rank; an array's words are its address, its sizes and its strides."""

    message: str
    kinds: tuple[tuple[DType, int | None], ...]
    words: Shape

    USES = ("words",)


@dataclass(eq=False)
class Routine(Stmt):
    """Runs `body`, which cannot fail and uses nothing but its `params`. Equal bodies share their code."""

    params: tuple[Var, ...]
    args: Shape
    body: Region

    USES, BINDS, REGIONS = ("args",), ("params",), ("body",)


@dataclass(eq=False)
class Kernel(Stmt):
    """A task. Each worker that takes part runs `setup` once, and then `body` for some of the `count` blocks.

    They lie in a `grid`, slowest axis first, and have the `indices`.
    `arena` is the address of `arena_size` bytes that belong to the worker. `cost` estimates the task's nanoseconds.
    """

    count: Expr
    cost: Expr
    arena_size: int
    arena: Var
    grid: Shape
    indices: tuple[Var, ...]
    setup: Region
    body: Region

    USES, BINDS, REGIONS = ("count", "cost", "grid"), ("arena", "indices"), ("setup", "body")


def lanes(x: Expr) -> int:
    """The number of lanes; 0 for a scalar."""
    return int(x.shape[0].lo) if x.shape else 0


def vector(width: int) -> Shape:
    return (const(width),) if width else ()


def ramp(width: int, dtype: DType = i32) -> Expr:
    """0, 1, 2 and so on."""
    return node("ramp", (), dtype, vector(width), None, (0, width - 1))


def splat(x: Expr, width: int) -> Expr:
    """`x` in every lane, unless it is a vector already."""
    return x if x.shape or not width else node("splat", (x,), x.dtype, vector(width), None, (x.lo, x.hi))


def shuffle(a: Expr, b: Expr, order: Sequence[int]) -> Expr:
    """The lanes that `order` picks from those of `a` followed by those of `b`."""
    return node("shuffle", (a, b), a.dtype, vector(len(order)), tuple(order))


def permute(register: Expr, places: Expr) -> Expr:
    """The lanes of one register that the low bits of `places` pick. Both have one type."""
    return node("permute", (register, places), register.dtype, places.shape)


def repeat(x: Expr, times: int) -> Expr:
    """The lanes of `x`, several times over."""
    return x if times == 1 else shuffle(x, x, [*range(lanes(x))] * times)


def reinterpret(x: Expr, dtype: DType) -> Expr:
    """A vector's bytes, as lanes of another type."""
    return x if x.dtype is dtype else node("reinterpret", (x,), dtype, vector(lanes(x) * x.dtype.size // dtype.size))


def fold(kind: str, x: Expr, width: int) -> Expr:
    """Combines lanes that lie a multiple of `width` apart; with width 0, all of them into a scalar."""
    return x if lanes(x) == width else node("fold", (x,), x.dtype, vector(width), kind)


def multiply_add(total: Expr, a: Expr, b: Expr, packed: DType) -> Expr:
    """`total + a * b`. If `packed` is narrower, each lane of `a` and `b` holds several, and their products add up."""
    width = lanes(total)
    return node("multiply_add", (total, splat(a, width), splat(b, width)), total.dtype, total.shape, packed)


def choose(index: Expr, options: Sequence[Expr]) -> Expr:
    """`options[index]`, among scalars; any of them if the index is outside."""
    return options[0] if len(set(options)) == 1 else node("choose", (index, *options), options[0].dtype)
