"""Keeps what a block derives from unchanging memory, such as a packed operand, for the blocks that follow it.

Each copy has a *note*: its address, and the integers that chose its source. It is made again only if those differ.
Where a loop goes through several sources, and the next block will go through the same, each step has a copy of its own.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import AXES, FALSE, ONE, ZERO, Buffer, Expr, Shape, Var, const, index_var
from tegula.ir.stmt import Loop, Region, defined
from tegula.schedule import layout
from tegula.schedule.context import SLACK, Block, Context
from tegula.types.dtypes import DType, i64

_KEPT_BYTES = 1 << 20  # of the copies of one operand that a worker has. Any further steps share the last
_MOST_COPIES = 128


@contextlib.contextmanager
def kept(
    context: Context, source: Expr, dtype: DType, shape: Shape, fill: Callable[[Buffer], None]
) -> Iterator[Buffer]:
    """Scratch memory that `fill` derives from `source`."""
    block = context.block
    if block is None or (steps := _steps(block, source)) is None:
        with context.scratch(dtype, shape) as buffer:
            fill(buffer)
            yield buffer
        return
    size, copies, number = layout.byte_size(dtype, shape), ONE, ZERO
    if steps:
        size = layout.byte_size(dtype, tuple(map(context.assumptions.ceiling, shape)))
        counts = tuple(loop.count for loop in steps)
        most = scalar.minimum(scalar.product(map(context.assumptions.ceiling, counts)), _MOST_COPIES)
        copies = scalar.maximum(scalar.minimum(_KEPT_BYTES // scalar.maximum(size, 1), most), 1)
        position = arrays.linear([loop.index for loop in steps], counts)
        number = scalar.clamp(position, 0, copies - 1)
    keys = _keys(source, block.steady - {index for index, _ in block.grid})
    note = _notes(context, block, copies.hi, 1 + len(keys)) + number * 8 * (1 + len(keys))
    places = [note + 8 * k for k in range(1 + len(keys))]
    buffer, strides = Buffer("kept", dtype, shape), layout.dense_strides(dtype, shape)

    def renew() -> None:
        total = scalar.select(copies > 1, copies * size, layout.byte_size(dtype, shape))
        start = context.reserve(total + SLACK, context.plan.take_slot(lasting=True)) + number * size
        context.memory[buffer] = layout.Memory(context.let(start), ZERO, strides)
        fill(buffer)
        for place, word in zip(places, (start, *keys)):
            context.write(block.arena, place, word)

    address, *noted = (context.read(i64, 0, block.arena, place) for place in places)
    context.branch(scalar.some([scalar.eq(address, 0), *map(scalar.ne, noted, keys)]), renew)
    context.memory[buffer] = layout.Memory(context.read(i64, 0, block.arena, note), ZERO, strides)
    yield buffer


def _steps(block: Block, source: Expr) -> list[Loop] | None:
    """The loops that go through several sources, or `None` if no copy is worth keeping."""
    own = source.free - block.steady
    if any(var.shape or var.dtype is not i64 or isinstance(var, Buffer) for var in own):
        return None
    steps = [loop for loop in block.loops if loop.index in own]
    if not own.isdisjoint(defined(block.loops[:1]) - {loop.index for loop in steps}):
        return None
    return None if steps and _sharing(block, source).hi <= 1 else steps


def successive_uses(block: Block, source: Expr) -> Expr:
    """How many blocks in a row can use one copy."""
    is_told_by_grid = placing(source) <= block.steady | {loop.index for loop in block.loops}
    return _sharing(block, source) if is_told_by_grid else ONE


def _sharing(block: Block, source: Expr) -> Expr:
    chosen = placing(source)
    return scalar.product(count for _, count in itertools.takewhile(lambda x: x[0] not in chosen, block.grid[::-1]))


def placing(source: Expr) -> frozenset[Var]:
    """What an array's elements depend on, as opposed to its sizes."""
    return source.free & set(_parts(source, lambda x: x.args))


def _keys(source: Expr, fixed: set[Var]) -> list[Expr]:
    """Integers such that two sources that agree in them are the same."""

    def is_key(x: Expr) -> bool:
        return x.dtype is i64 and not x.shape and not x.buffers and x.free.isdisjoint(AXES)

    parts = _parts(source, lambda x: () if is_key(x) else (*x.args, *x.shape))
    return [part for part in parts if is_key(part) and not part.free <= fixed]


def _parts(x: Expr, inner: Callable[[Expr], Shape]) -> list[Expr]:
    found, waiting = dict[Expr, None](), [x]
    while waiting:
        if (part := waiting.pop()) not in found:
            found[part] = None
            waiting += inner(part)
    return list(found)


def _notes(context: Context, block: Block, count: int, words: int) -> Expr:
    """Where some notes lie in the arena. A worker starts with none filled in."""
    start, index = context.plan.take_span(8 * count * words, lasting=True), index_var("i", const(count * words))
    clear = loops.Write(block.arena, index * 8 + start, ZERO)
    block.setup.body.append(Loop(index, const(count * words), Region([clear], (FALSE,))))
    return const(start)
