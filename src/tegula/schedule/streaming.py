"""A task that moves more than the caches hold prefetches its inputs, and stores its outputs past the caches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tegula.ir import loops, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import TRUE, Buffer, Expr, Shape, Var, const
from tegula.ir.ranks import Invoke, Place
from tegula.ir.stmt import Check, If, Let, Loop, Store, Task, Wave, needed, walk
from tegula.schedule.amounts import Amounts, repeated
from tegula.schedule.layout import FEW, LINE
from tegula.schedule.machine import Machine
from tegula.types.dtypes import f64

_CROWDED = 20 * 2.0**20  # bytes, past which the last cache may not hold a task, if it is small or others use it too
_CACHES = 40 * 2.0**20  # bytes, up to which what a task has stored may still be there for the next
_FILLED = 92 * 2.0**20  # the same for a task that only stores, which the caches absorb for longer
_LARGE = 2.0**22  # bytes of a tensor that is worth the trouble
_SHORTEST_ROW = 512  # bytes of a row that is stored, unless it is made of whole cache lines
_LONG_ROW = 2048  # bytes, from which it matters little that the lines at a row's ends have to be read all the same
_PLAIN = Let, Store, Check, If, Loop, Place, Invoke


@dataclass(eq=False)
class OrderedRead(loops.Read):
    """Loads from the lowest address up, in pieces of at most `piece` bytes. LLVM would choose any order."""

    piece: int = LINE


@dataclass(eq=False)
class OrderedWrite(loops.Write):
    piece: int = LINE


@dataclass(eq=False)
class Stream(OrderedWrite):
    """Stores whole cache lines without reading them. Others see them once the kernel ends or calls its job."""


@dataclass(eq=False)
class Trial(Wave):
    """A wave that the runtime times, in order to choose `bypass` for its next runs."""

    bypass: Var

    BINDS = ("bypass",)


class Streams(NamedTuple):
    """The stores to `outputs` go past the caches if `bypass` holds."""

    inputs: frozenset[Buffer] = frozenset()
    outputs: frozenset[Buffer] = frozenset()
    bypass: Expr = TRUE

    def caches(self, view: Expr) -> Expr:
        """Whether stores to a view go to the caches."""
        return TRUE if self.outputs.isdisjoint(view.buffers) else scalar.eq(self.bypass, False)


def streams_of(
    task: Task, sizes: Mapping[Expr, Expr], ranks: int, tried: Var, machine: Machine, assumptions: Assumptions
) -> Streams:
    """`sizes` has the values of the host's scalars. The `ranks` do the same work, and may share the caches.

    Where the sizes leave it in doubt whether to bypass the caches, that is left to `tried`.
    """
    amounts = Amounts(task, sizes)

    def size(x: Expr, shape: Shape) -> Expr:
        return amounts.of(*shape) * x.dtype.size

    tensors = sorted((var for var in needed([task]) if isinstance(var, Buffer)), key=lambda var: var.order)
    known = {tensor: total for tensor in tensors if assumptions.knows(total := size(tensor, _distinct(tensor)))}
    total = sum(known.values(), const(0, f64)) * ranks
    if not assumptions.decide(total > _CROWDED):
        return Streams()
    stmts = list(walk(task.body.body))
    if machine.lanes < 16 and any(isinstance(stmt, Place) for stmt in stmts):
        return Streams()  # on these cores, it slows the lines that pass between ranks by a quarter
    amounts.name(stmts)
    uses = ([stmt.value] if isinstance(stmt, Store) else stmt.uses for stmt in stmts if not isinstance(stmt, Invoke))
    read = {x for each in uses for use in each for x in use.buffers}
    inputs = frozenset(tensor for tensor in known if tensor in read and assumptions.decide(known[tensor] >= _LARGE))
    if not machine.has("avx2") or not all(isinstance(stmt, _PLAIN) for stmt in stmts):
        return Streams(inputs)
    outputs: set[Buffer] = set()
    stored, has_long_rows = const(0, f64), TRUE
    stores = ((x.target, counts) for x, counts in repeated(task.body.body, task.counts) if isinstance(x, Store))
    for target, counts in stores:
        row = amounts.first(scalar.product(target.shape[-1:])) * target.dtype.size
        is_even, amount = scalar.eq(row % LINE, 0), size(target, target.shape + counts)
        is_long = (row >= scalar.select(is_even, LINE, _SHORTEST_ROW)) & (amount >= _LARGE)
        if target.buffers <= known.keys() - read and assumptions.decide(is_long):
            outputs |= target.buffers
            stored += amount
            has_long_rows &= row >= scalar.select(is_even, _SHORTEST_ROW, _LONG_ROW)
    is_certain = (total > (_CACHES if inputs else _FILLED)) & has_long_rows
    if outputs:  # little of an input may be read, as of a table
        is_certain &= stored * ranks > _CACHES / 2
    if assumptions.decide(is_certain):
        return Streams(inputs, frozenset(outputs))
    return Streams(inputs, frozenset(outputs), tried) if ranks == 1 else Streams(inputs)  # ranks wait for each other


def _distinct(tensor: Buffer) -> Shape:
    """Sizes whose product is the elements that its cache lines hold. What is broadcast counts once."""
    if not tensor.strides:
        return tensor.shape
    sizes = (scalar.select(scalar.eq(stride, 0), 1, size) for size, stride in zip(tensor.shape, tensor.strides))
    step = tensor.strides[-1] // tensor.dtype.size
    return *sizes, scalar.select((step > 1) & (step <= FEW) & (tensor.shape[-1] > FEW), step, 1)
