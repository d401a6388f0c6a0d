"""The builder of the loop IR, which knows where each buffer is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tegula.ir import arrays, loops, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.builder import Builder
from tegula.ir.expr import ZERO, Buffer, Expr, Shape, Var, const
from tegula.ir.stmt import Loop, Print, Region, Stmt
from tegula.schedule import layout
from tegula.schedule.layout import Memory
from tegula.schedule.machine import Machine
from tegula.schedule.planning import Plan
from tegula.schedule.streaming import Streams
from tegula.types import limits
from tegula.types.dtypes import DType
from tegula.types.errors import ResourceError

NO_MEMORY = "there is not enough memory for {} bytes"
_LARGEST_IN_ARENA = 1 << 20
SLACK = 8 * layout.LINE  # past every scratch buffer, so that a vector that starts inside it can be read whole


def outer_count(sizes: Shape) -> Expr:
    """The first size of a nest of loops, or 0 if it may be huge and an inner loop is empty."""
    count = sizes[0]
    for size in sizes[1:] if count.hi > limits.TILE_ELEMENTS else ():
        count = scalar.select(size > 0, count, 0)
    return count


class Block(NamedTuple):
    """The kernel that is being written."""

    arena: Var
    setup: Region
    grid: list[tuple[Var, Expr]]  # each index and its count, slowest first
    steady: set[Var]  # what never changes within a block, nor between blocks with the same indices
    loops: list[Loop]  # of the program, around the statement that is being written


class Context(Builder):
    """`plan` belongs to the kernel that is being written, or to the host."""

    def __init__(self, assumptions: Assumptions, machine: Machine) -> None:
        super().__init__(assumptions)
        self.machine = machine
        self.memory: dict[Expr, Memory] = {}
        self.unstored: set[Expr] = set()  # buffers that only one sweep uses, which keeps them in registers
        self.sizes: dict[Expr, Expr] = {}  # the host's scalars that follow from the arguments' sizes
        self.streams = Streams()
        self.plan = Plan()
        self.block: Block | None = None
        self._releases: dict[Expr, Callable[[], None]] = {}

    def statement(self, group: list[Stmt]) -> None:
        """Writes the loops of one statement, or of several that share a sweep."""
        raise NotImplementedError

    def take(self, params: Iterable[Buffer]) -> None:
        """Notes where a function's tensors are."""
        for param in params:
            self.memory[param] = Memory(param.address or ZERO, ZERO, param.strides or ())

    def locate(self, source: Expr) -> Memory:
        """Where a buffer, a pick or a flat buffer is."""
        if source.op == "flat":
            return self.locate(source.args[0])._replace(strides=(const(source.dtype.size),))
        if source.op != "pick":
            return self.memory[source]
        places = [self.memory[member] for member in source.args[1:]]
        base, offset, *strides = (
            loops.choose(source.args[0], column) for column in zip(*((m.base, m.offset, *m.strides) for m in places))
        )
        return Memory(base, offset, tuple(strides))

    def address(self, x: Expr, index: Shape) -> tuple[Expr, Expr]:
        """The base and offset of an element of a view of memory."""
        source, formulas = arrays.unview(x)
        memory = self.locate(source)
        return memory.base, memory.at(arrays.at(formulas, index))

    def pointer(self, x: Expr, index: Shape) -> Expr:
        """The same, as one number."""
        base, offset = self.address(x, index)
        return base + offset

    def read(self, dtype: DType, width: int, base: Expr, offset: Expr, count: Expr | None = None) -> Var:
        self.emit(loops.Read(var := Var("v", dtype, loops.vector(width)), base, offset, count))
        return var

    def write(self, base: Expr, offset: Expr, value: Expr, count: Expr | None = None) -> None:
        self.emit(loops.Write(base, offset, value, count))

    def prefetch_lines(self, base: Expr, offset: Expr, size: int) -> None:
        for line in range(0, size, layout.LINE):
            self.emit(loops.Prefetch(base, offset + line))

    def show(self, stmt: Print) -> None:
        words: list[Expr] = []
        for value in stmt.values:
            memory = self.memory.get(value)
            words += [memory.base + memory.offset, *value.shape, *memory.strides] if memory else [value]
        kinds = tuple((value.dtype, len(value.shape) if value in self.memory else None) for value in stmt.values)
        self.emit(loops.Show(stmt.message, kinds, tuple(words)))

    def reserve(self, size: Expr, slot: int | None) -> Var:
        self.emit(loops.Reserve(base := Var("address"), size, slot))
        self.check(scalar.ne(base, 0), ResourceError, NO_MEMORY, size)
        return base

    def place(self, buffer: Expr, multiples: dict[int, int] | None = None) -> None:
        """Finds memory for a buffer until it is released. With `multiples`, its axes are padded to them."""
        shape = buffer.shape if multiples is None else layout.room(buffer.shape, multiples)
        size = layout.byte_size(buffer.dtype, shape)
        if self.block and size.hi <= _LARGEST_IN_ARENA:
            start = self.plan.take_span(size.hi)
            base, offset, release = self.block.arena, const(start), functools.partial(self.plan.give_span, start)
        else:
            slot = self.plan.take_slot()
            base, offset, release = self.reserve(size + SLACK, slot), ZERO, functools.partial(self.plan.give_slot, slot)
        padded = max(multiples) if multiples else None
        self.memory[buffer] = Memory(base, offset, layout.dense_strides(buffer.dtype, shape), padded)
        self._releases[buffer] = release

    def place_by_columns(self, buffer: Expr, axis: int) -> None:
        """Like `place`, but so that whole vectors run along `axis`."""
        order = arrays.with_last(axis, len(buffer.shape))
        self.place(turned := arrays.permute(buffer, order), {len(order) - 1: self.machine.lanes})
        memory, self._releases[buffer] = self.memory.pop(turned), self._releases.pop(turned)
        strides = tuple(memory.strides[order.index(k)] for k in range(len(order)))
        self.memory[buffer] = memory._replace(strides=strides, padded=axis)

    def release(self, buffer: Expr) -> None:
        if buffer in self._releases:
            self._releases.pop(buffer)()

    def row_multiples(self, shape: Shape) -> dict[int, int]:
        axis = layout.last_long_axis(shape)
        return {} if axis is None else {axis: self.machine.lanes}

    def column_axis(self, shape: Shape) -> int | None:
        """The long axis before a tiny last one, as in a list of points."""
        *_, rows, last = [None, None, *(axis for axis, size in enumerate(shape) if size.hi > 1)]
        if rows is None or last is None:
            return None
        return rows if shape[last].hi <= layout.FEW and shape[rows].hi >= self.machine.lanes * layout.FEW else None

    def nest(self, sizes: Shape, body: Callable[..., None], index: Shape = ()) -> None:
        """`body(*index)` for each index within `sizes`."""
        if sizes:
            self.loop(outer_count(sizes), lambda i: self.nest(sizes[1:], body, (*index, i)))
        else:
            body(*index)

    def routine(self, body: Callable[..., None], *args: Expr) -> None:
        """`body(*args)`, for long code that is often repeated. Its arguments are sizes and addresses."""
        params = tuple(Var("p", lo=0, hi=1 << 60) for _ in args)
        with self.region() as region:
            body(*params)
        self.emit(loops.Routine(params, args, region))

    @contextlib.contextmanager
    def scratch(self, dtype: DType, shape: Shape, multiples: dict[int, int] | None = None) -> Iterator[Buffer]:
        self.place(buffer := Buffer("scratch", dtype, shape), multiples)
        yield buffer
        self.release(buffer)
