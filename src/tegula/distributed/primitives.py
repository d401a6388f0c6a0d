"""The operators that reach a peer's window, as compiled code has them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tegula.catalog import tasks, tiles
from tegula.catalog.broadcast import number_as, spread_into
from tegula.catalog.indexing import converted, element_at, writable, write_to
from tegula.catalog.values import (
    Array,
    Value,
    array,
    as_integer,
    capacities,
    describe,
    is_scalar,
    plain,
    tensor,
)
from tegula.distributed.jobs import job
from tegula.distributed.places import operator
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import ONE, ZERO, Buffer, Expr, Shape, Var, const
from tegula.ir.paddings import room
from tegula.ir.ranks import NEVER, Area, Defer, Find, Join, Signal, Transfer, awaited
from tegula.ir.retyping import retyped
from tegula.ir.stmt import Check, Stmt
from tegula.types.dtypes import DType, i32, i64
from tegula.types.errors import (
    ArgumentError,
    BorrowError,
    BoundsError,
    CompileError,
    DTypeError,
    RankError,
    ShapeError,
)

S = TypeVar("S", bound=Stmt)
E = TypeVar("E", bound=enum.Enum)

_BLOCK_BYTES = 1 << 17
_WINDOWS = "make it with pld.window, and pass it or a view of it as an argument that overlaps no Mut one"


class NotifyOp(enum.Enum):
    AtomicAdd = "add"
    Set = "set"


class WaitCmp(enum.Enum):
    Ge = "ge"
    Eq = "eq"


class AtomicType(enum.Enum):
    None_ = None
    Add = "add"


def member_of(kind: type[E], value: Value, role: str) -> E:
    """A member of an enum, which may be given by its name or its value."""
    for member in kind:
        if value is member or (isinstance(value, str | None) and value in (member.name, member.value)):
            return member
    shown = repr(value) if isinstance(value, str | enum.Enum) else describe(value)
    raise CompileError(f"{role} cannot be {shown}", f"use one of: {', '.join(f'pld.{member}' for member in kind)}")


def _at_start(is_it: Callable[[Stmt], bool], make: Callable[[], S], *after: Callable[[S], Stmt]) -> S:
    """The statement of the function's prologue that `is_it`, made now if there is none yet."""
    builder = current()
    body, at = builder.regions[0].body, 0
    while at < len(body) and (isinstance(body[at], Join | Area | Find) or (at == 1 and isinstance(body[0], Join))):
        if is_it(body[at]):
            return body[at]  # type: ignore[return-value]
        at += 1
    stmt = make()
    body[at:at] = [stmt, *(follow(stmt) for follow in after)]
    for each in body[at : at + 1 + len(after)]:
        each.location = builder.location
    return stmt


def own_rank() -> Expr:
    size = job().size
    message = f"this code was compiled for a job of {size} ranks, and runs in another"
    join = _at_start(
        lambda stmt: isinstance(stmt, Join),
        lambda: Join(Var("rank", lo=-1, hi=size - 1), size),
        lambda join: Check(join.rank >= 0, RankError, message, hint="compile it within the job"),
    )
    return scalar.maximum(join.rank, 0)


def area(offset: int, dtype: DType, *shape: int) -> Array:
    """A part of the collectives' window."""
    own_rank()
    found = _at_start(
        lambda stmt: isinstance(stmt, Area) and (stmt.offset, stmt.var.dtype) == (offset, dtype),
        lambda: Area(Buffer("area", dtype, tuple(map(const, shape))), offset),
    )
    return tensor(found.var)


def _is_area(buffer: Buffer) -> bool:
    return any(isinstance(stmt, Area) and stmt.var is buffer for stmt in current().regions[0].body)


def _handle_of(buffer: Buffer) -> Expr:
    if buffer.address is None and not _is_area(buffer):
        raise CompileError("a tensor that compiled code has made cannot be a window", _WINDOWS)
    own_rank()
    found = _at_start(
        lambda stmt: isinstance(stmt, Find) and stmt.buffer is buffer, lambda: Find(Var("window"), buffer)
    )
    return found.handle


def _as_stored(x: Array) -> Array:
    """A view of elements as another type of the same width, as a view of the elements themselves."""
    source, index = arrays.unview(x.expr)
    if source.op != "retyped" or (stored := source.args[0]).dtype.width != x.dtype.width:
        return x
    return replace(x, expr=arrays.view(stored, x.extents, index), dtype=stored.dtype)


def handle(x: Array) -> Expr:
    """That of the window of which `x` is a view. It is checked to be one, unless it is empty."""
    source = arrays.unview(x.expr)[0]
    if x.is_tile or not arrays.is_memory(x.expr):
        kind = "a tile" if x.is_tile else "a tensor that is seen with another width of element"
        raise CompileError(f"{kind} cannot be a window", _WINDOWS)
    members, pick = arrays.members(source), source.args[0] if source.op == "flat" else source
    found = _handle_of(members[0])
    if _is_area(members[0]):
        return found
    for number, member in enumerate(members[1:], 1):
        found = scalar.select(scalar.eq(pick.args[0], number), _handle_of(member), found)
    message = f"{name_of(x).replace('{', '{{').replace('}', '}}')} is not in a window on the device that runs this"
    is_fine = scalar.ne(found, 0) | scalar.eq(scalar.product(x.extents), 0)
    current().check(is_fine, ArgumentError, message, hint=_WINDOWS)
    return found


def name_of(x: Array) -> str:
    return arrays.members(arrays.unview(x.expr)[0])[0].name


def checked_rank(value: Value, role: str) -> Expr:
    number, size = as_integer(value, role), job().size
    message, hint = f"{role} is {{}}, but the ranks are 0 to {size - 1}", "ranks do not wrap; use % pld.size()"
    current().check((number >= 0) & (number < size), BoundsError, message, number, hint=hint)
    return scalar.clamp(number, 0, size - 1)


def may_write(x: Array) -> Array:
    for buffer in writable(x).expr.buffers & (read_only := current().read_only).keys():
        raise BorrowError(*read_only[buffer])
    return x


def own_task(count: Expr, body: Callable[[Value], object]) -> None:
    """The task of an operator that stands outside any block. As for all tensor-level code, nothing opts out of it."""
    tasks.start(tasks.Grid((count,), ()), body)
    current().tasks_started -= 1  # so a submitted function still becomes one block
    statements = current().regions[-1].body
    statements[-1] = statements[-1].replace(token=None, untracked=())


def _in_block(body: Callable[[], object]) -> None:
    body() if current().task is not None else own_task(ONE, lambda _: body())


def _transfer(target: Expr, value: Expr, peer: Expr, window: Expr, fetches: bool = False, adds: bool = False) -> None:
    """Outside a block, each block of a new task takes some positions along the first long axis."""
    builder, shape = current(), target.shape

    def move(target: Expr, value: Expr) -> None:
        transfer = Transfer(target, value, peer, window, fetches, adds)
        builder.branch(scalar.ne(window, 0), lambda: builder.emit(transfer))

    axis = next((k for k, size in enumerate(shape) if size.hi > 1), None)
    if builder.task is not None or axis is None:
        _in_block(functools.partial(move, target, value))
        return
    row = scalar.maximum(scalar.product(shape[axis + 1 :]) * value.dtype.size, 1)
    step = scalar.clamp(_BLOCK_BYTES // row, 1, _BLOCK_BYTES)

    def part(block: Value) -> None:
        start = as_integer(block, "a block") * step
        offsets = arrays.replaced([ZERO] * len(shape), axis, start)
        sizes = arrays.replaced(shape, axis, scalar.minimum(step, room(shape[axis], start)))
        move(arrays.box(target, offsets, sizes), arrays.box(value, offsets, sizes))

    own_task(scalar.cdiv(shape[axis], step), part)


@operator
def put(dst: Value, peer: Value, src: Value, atomic: Value = None) -> None:
    adds = member_of(AtomicType, atomic, "atomic") is AtomicType.Add
    target = may_write(array(dst, "the destination"))
    if adds and target.dtype.kind == "p":
        raise DTypeError(f"{target.dtype} holds pairs of numbers, which cannot be added")
    stored = _as_stored(target)
    if adds and stored.dtype is not target.dtype:
        raise CompileError(f"cannot add {target.dtype} to a window of {stored.dtype}", f"make it of {target.dtype}")
    window, rank = handle(stored), checked_rank(peer, "the peer")
    if is_scalar(src):
        value = arrays.fill(target.extents, number_as(src, target.dtype))
    else:
        value = spread_into(converted(array(src, "the source"), target.dtype, "put"), target.axes)
    value = retyped(scalar.cast(value, target.dtype), stored.dtype, value.shape)
    if not arrays.is_memory(value) or value.buffers & target.expr.buffers:
        value = current().hold(value)
    _transfer(stored.expr, value, rank, window, adds=adds)


@operator
def get(dst: Value, peer: Value, src: Value) -> None:
    target, source = may_write(array(dst, "the destination")), array(src, "the source")
    stored = _as_stored(source)
    window, rank = handle(stored), checked_rank(peer, "the peer")
    is_plain = arrays.is_memory(target.expr) and target.expr.buffers.isdisjoint(source.expr.buffers)
    if is_plain and stored.dtype is source.dtype is target.dtype:
        _transfer(target.expr, spread_into(source, target.axes), rank, window, fetches=True)
    else:
        _transfer(copy := current().allocate(stored.dtype, stored.extents), stored.expr, rank, window, fetches=True)
        write_to(target, tensor(retyped(copy, source.dtype, copy.shape)))


def _box(x: Array, offsets: Value, sizes: Shape, may_be_negative: bool = False) -> tuple[Array, list[Expr]]:
    """The part of `x` that a tile covers, and how far the tile starts before it."""
    source, starts = tiles._origin(x, offsets, len(sizes), may_be_negative)
    gaps = [-scalar.clamp(start, -size, 0) if may_be_negative else ZERO for start, size in zip(starts, sizes)]
    starts = [scalar.maximum(start, 0) for start in starts]
    valid = [scalar.minimum(room(n, at), size - gap) for n, at, size, gap in zip(source.shape, starts, sizes, gaps)]
    return tensor(arrays.box(source, starts, tuple(valid)), x.dtype), gaps


@operator
def remote_load(window: Value, peer: Value, offsets: Value, shape: Value, pad: Value = None) -> Array:
    part, gaps = _box(array(window, "the window"), offsets, tuple(map(const, capacities(shape))), pad is not None)
    get(copy := tensor(current().allocate(part.dtype, part.extents)), peer, part)
    return tiles.load(copy, [-gap for gap in gaps], shape, pad)


@operator
def remote_store(tile: Value, window: Value, peer: Value, offsets: Value, atomic: Value = None) -> None:
    value = array(tile, "the tile")
    part, _ = _box(writable(window), offsets, value.extents)
    put(part, peer, tensor(arrays.corner(value.expr, part.extents), value.dtype), atomic)


def _signal(signals: Value, offsets: Value) -> Array:
    """One element of a window of signals."""
    x = array(signals, "the signals") if not is_scalar(signals) else None
    if x is None:
        raise DTypeError("the signals must be a window, not one of its numbers", "pass the window, and offsets=[i]")
    if x.dtype not in (i32, i64):
        raise DTypeError(f"signals must be i32 or i64, not {x.dtype}", "make them with pld.window(n, tg.i32)")
    if offsets is None:
        message, hint = "there are {} signals here, and no offsets to choose one", "pass offsets=[i]"
        current().check(scalar.eq(count := scalar.product(x.extents), 1), ShapeError, message, count, hint=hint)
        return x.viewed([], [ZERO] * x.rank)
    return element_at(x, offsets)


def _amount(value: Value, signal: Array) -> Expr:
    return scalar.minimum(scalar.cast(number_as(value, signal.dtype), i64), NEVER - ONE)


@operator
def notify(signals: Value, peer: Value, offsets: Value = None, value: Value = 1, op: Value = None) -> None:
    signal, adds = may_write(_signal(signals, offsets)), member_of(NotifyOp, op, "op") is NotifyOp.AtomicAdd
    parts = signal.expr, _amount(value, signal), checked_rank(peer, "the peer"), handle(signal)
    is_bare = current().task is None
    _in_block(lambda: current().emit(Signal(*parts, adds, is_bare)))


def await_signal(signal: Array, value: Expr, what: str, exact: bool = False, sender: Expr | None = None) -> None:
    for stmt in awaited(own_rank(), (signal.expr,), (value,), handle(signal), what, exact, sender):
        current().emit(stmt)


@operator
def wait(signals: Value, offsets: Value = None, expected: Value = 1, cmp: Value = None) -> None:
    signal, exact = _signal(signals, offsets), member_of(WaitCmp, cmp, "cmp") is WaitCmp.Eq
    value = _amount(expected, signal)
    _in_block(lambda: await_signal(signal, value, name_of(signal), exact))


@operator
def defer_wait(signals: Value, offsets: Value, expected: Value, cmp: Value, deps: Value) -> tasks.TaskId | None:
    if member_of(WaitCmp, cmp, "cmp") is not WaitCmp.Ge:
        raise CompileError("a deferred wait can only compare with Ge", "let the signal count up, or use wait")
    if deps and current().task is not None:
        raise CompileError("inside a block, a deferred wait belongs to the block's task", "give that task the deps")
    signal = _signal(signals, offsets)
    stmt = Defer(signal.expr, _amount(expected, signal), handle(signal), name_of(signal))
    if current().task is None:
        return tasks.start(tasks.at(deps), lambda _: current().emit(stmt))
    current().emit(stmt)
    return None


@operator
def rank() -> Value:
    return plain(own_rank())
