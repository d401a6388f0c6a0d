"""Orders a grid, so that blocks that read the same memory follow one another."""

from __future__ import annotations

from collections.abc import Iterator

from tegula.ir import arrays, pointwise, scalar
from tegula.ir.expr import AXES, FALSE, TRUE, Expr, Var, nodes
from tegula.ir.stmt import Let, Loop, Task, defined, walk
from tegula.schedule.keeping import placing
from tegula.types.dtypes import i64

_TILE = 256  # elements, from which it matters where a tile comes from


def grid_order(task: Task, steady: set[Var]) -> list[tuple[Var, Expr]]:
    """Each index and its count, slowest first. Those that choose a product's packed operand matter most."""
    values = [pair[1] for stmt in walk([task]) if (pair := pointwise.assignment(stmt))]
    if rights := [placing(value.args[1]) for value in values if value.op == "dot"]:
        steps = {stmt.index for stmt in walk([task]) if isinstance(stmt, Loop)}
        slow = next((free for free in rights if free <= steady | steps), frozenset())
    else:
        slow = frozenset(_choosing(task))
    return sorted(zip(task.indices, task.counts), key=lambda axis: axis[0] not in slow)


def _choosing(task: Task) -> Iterator[Var]:
    """What chooses the tiles that the task's loops read. A scalar that only moves one along its row does not count."""
    own, loops = defined([task]), (stmt for stmt in task.body.body if isinstance(stmt, Loop))
    scalars = {stmt.var for stmt in walk([task]) if isinstance(stmt, Let) and pointwise.is_scalar(stmt)}
    values = [pair[1] for stmt in walk(loops) if (pair := pointwise.assignment(stmt))]
    for view in (x for x in nodes(values) if x.op == "view" and arrays.is_memory(x) and own.isdisjoint(x.buffers)):
        spanned = [size for axis, size in zip(AXES, view.shape) if any(axis in i.free for i in view.args[1:])]
        if scalar.product(spanned).hi >= _TILE:
            yield from view.free
            if any(not scalars.isdisjoint(i.free) for i in view.args[1:-1]):
                yield from task.indices  # it is looked up


def following_block(grid: list[tuple[Var, Expr]]) -> dict[Expr, Expr]:
    """The indices of the next block."""
    indices, carry = dict[Expr, Expr](), TRUE
    for position, (index, count) in reversed(list(enumerate(grid))):
        advanced = index + scalar.cast(carry, i64)
        carry = advanced >= count if position else FALSE
        indices[index] = scalar.select(carry, 0, advanced)
    return indices
