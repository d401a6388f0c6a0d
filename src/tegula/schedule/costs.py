"""A rough time for a task, by which the runtime decides whether it is worth waking other cores."""

from __future__ import annotations

from tegula.ir import scalar, semantics
from tegula.ir.accesses import varies
from tegula.ir.expr import Expr, Var, const, nodes
from tegula.ir.stmt import Let, Loop, Stmt, Store, Task, Update, defined
from tegula.schedule.amounts import Amounts
from tegula.schedule.layout import last_long_axis
from tegula.schedule.updates import row_axis
from tegula.types.dtypes import f64, i64

_UNKNOWN = 1024  # stands for a size that only the block knows
_SCATTERED = 0.5
_WEIGHTS = {"sort": 1.5, "merge": 0.5, "scan": 0.2} | dict.fromkeys(semantics.MATH, 0.1)


def nanoseconds(task: Task) -> Expr:
    """The cost of the first block's first iterations, scaled up."""
    inner, amounts = defined([task]), Amounts(task)

    def size(*extents: Expr) -> Expr:
        firsts = map(amounts.first, extents)
        return amounts.of(*(x if inner.isdisjoint(x.free) else const(min(x.hi, _UNKNOWN)) for x in firsts))

    def cost(body: list[Stmt]) -> Expr:
        weights: dict[Expr, float] = {const(1, f64): 2.0 * len(body)}
        for stmt in body:
            for part in _computed(stmt.value) if isinstance(stmt, Let | Store) and stmt.value else ():
                if part.op == "dot":
                    a, b, _ = part.args
                    amount, weight = size(*a.shape[:-2], a.shape[-2] + 4, *b.shape[-2:]), 0.002 * a.dtype.size
                else:
                    amount = size(*(part.args[0] if part.op in ("reduce", "sort", "scan") else part).shape)
                    weight = _SCATTERED if _is_scattered(part) else _WEIGHTS.get(part.op, 0.02)
                weights[amount] = weights.get(amount, 0) + weight
            if isinstance(stmt, Store) and not stmt.value.buffers:
                amount = size(*stmt.value.shape)
                weights[amount] = weights.get(amount, 0) + 0.02
            if isinstance(stmt, Update):
                amount = size(*stmt.value.shape)
                weights[amount] = weights.get(amount, 0) + (1.0 if row_axis(stmt) is None else 0.05)
            for region in stmt.regions:
                weights[cost(region.body) * (size(stmt.count) if isinstance(stmt, Loop) else 1.0)] = 1.0
        return sum((amount * weight for amount, weight in weights.items()), const(0, f64))

    return scalar.cast(cost(task.body.body) * size(*task.counts), i64)


def _computed(value: Expr) -> list[Expr]:
    """The arrays of which every element takes time. A gather reads only some of its table."""
    parts, swept = list(nodes([value])), {value}
    for part in reversed(parts):
        swept.update(part.args[part.op == "gather" :] if part in swept else ())
    return [part for part in parts if part in swept and part.shape and part.op != "fill" and not isinstance(part, Var)]


def _is_scattered(x: Expr) -> bool:
    """Whether it gathers single elements, as opposed to rows."""
    return x.op == "gather" and varies(x.args[1], last_long_axis(x.shape) or 0)
