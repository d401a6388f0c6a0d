"""Makes long loops spend fuel, so that they poll the runtime now and then. A unit is about one statement.

The hottest loops are left as they are: memory bounds an innermost loop that walks through it, and the loop around it
pays for all of its turns at once.
"""

from __future__ import annotations

from dataclasses import dataclass

from tegula.ir import loops, polynomial, scalar
from tegula.ir.expr import FALSE, ZERO, Expr, const
from tegula.ir.stmt import Check, If, Let, Loop, Region, Stmt, defined, walk
from tegula.schedule.copies import Copy
from tegula.schedule.layout import LINE
from tegula.targets.cpu.abi import FUEL

_ACCESSES = loops.Read, loops.Write, loops.Spread
_QUICK = Let, If, Check, *_ACCESSES, loops.Atomic, loops.Prefetch
_SLOW = 1024  # what any other statement costs: it may wait, launch or call
_TURNS = 4096  # of an innermost loop, between payments
_GUESS = 64  # stands for the turns of a loop that may stop early


@dataclass(eq=False)
class Spend(Stmt):
    """Takes from the owner's fuel. When that runs out it polls, and leaves if the call has failed."""

    amount: Expr

    USES = ("amount",)


def paced(region: Region) -> tuple[Region, Expr]:
    """The region with its payments, and what one run of it leaves unpaid."""
    body, unpaid = [], const(1 + len(region.body))
    for stmt in region.body:
        if isinstance(stmt, Loop):
            stmt, cost = _loop(stmt)
        elif isinstance(stmt, loops.Kernel):
            stmt, cost = stmt.replace(body=_paying(*paced(stmt.body))), ZERO
        elif isinstance(stmt, Copy):
            cost = stmt.size // LINE
        elif isinstance(stmt, loops.Routine) or not stmt.regions:
            cost = ZERO if isinstance(stmt, _QUICK) else const(_SLOW)
        else:
            regions, costs = zip(*map(paced, stmt.regions))
            stmt = stmt.replace(**dict(zip(stmt.REGIONS, regions)))
            cost = _seen_from_outside(sum(costs, ZERO if isinstance(stmt, _QUICK) else const(_SLOW)), stmt)
        body.append(stmt)
        unpaid = unpaid if cost is ZERO else unpaid + cost
    return Region(body, region.yields), unpaid


def _paying(region: Region, amount: Expr) -> Region:
    return Region([*region.body, Spend(amount)], region.yields)


def _seen_from_outside(cost: Expr, stmt: Stmt) -> Expr:
    return const(min(cost.hi, _SLOW)) if cost.free and not cost.free.isdisjoint(defined([stmt])) else cost


def _loop(loop: Loop) -> tuple[Loop, Expr]:
    body, each = paced(loop.body)
    turns = scalar.maximum(loop.count, 0) if loop.stop is FALSE else const(min(loop.count.hi, _GUESS))
    if loop.count.hi * each.hi > FUEL:
        if not all(isinstance(stmt, _QUICK) for stmt in walk(body.body)):
            return loop.replace(body=_paying(body, each)), ZERO
        if not _walks_through_memory(loop):
            is_due = scalar.eq(loop.index & _TURNS - 1, _TURNS - 1)
            body.body.append(If(is_due, _paying(Region(), each * _TURNS)))
            turns = scalar.minimum(turns, _TURNS)
    return (loop := loop.replace(body=body)), _seen_from_outside(turns * each, loop)


def _walks_through_memory(loop: Loop) -> bool:
    """Whether each turn touches an address that moves in step with the index."""
    offsets = (stmt.offset for stmt in loop.body.body if isinstance(stmt, _ACCESSES))
    return loop.stop is FALSE and any(polynomial.coefficient(x, loop.index) not in (None, ZERO) for x in offsets)
