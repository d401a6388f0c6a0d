"""Has every multiprocessor compute a small operand for itself, where that saves waiting for the one that would.

A row's norm before a matrix-vector product is the usual case.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass

from tegula.ir import scalar
from tegula.ir.expr import ZERO, Var
from tegula.ir.stmt import Function, If, Let, Region, Stmt, Store, Task, defined, needed, walk, written
from tegula.targets.cuda.facts import Facts
from tegula.targets.cuda.passes.staging import is_streaming, products_of

_SMALL = 1 << 14  # elements


@dataclass(eq=False)
class Prepared(Task):
    """A task whose first `setup` statements are the same for every block, and need run only once in each."""

    setup: int = 0


def absorb_small_tasks(function: Function, facts: Facts) -> Function:
    def visit(region: Region) -> Region:
        body = [stmt if isinstance(stmt, Task) else _within(stmt) for stmt in region.body]
        needs = {stmt: needed([stmt]) for stmt in body}
        users = Counter(
            var for variables in [*needs.values(), *(x.free for x in region.yields if x)] for var in variables
        )
        allocations = {stmt.var: stmt for stmt in body if isinstance(stmt, Let) and stmt.value is None}
        for first in [stmt for stmt in body if isinstance(stmt, Task)]:
            result = _only_result(first, facts) if first in body else None
            if result is None or result not in allocations or users[result] != 2:
                continue
            after = body[body.index(first) + 1 :]
            for number, second in enumerate(after):
                if not needs[first].isdisjoint(written([second])):
                    break
                if result in needs[second] and type(second) is Task and is_streaming(second, facts):
                    body[body.index(after[number])] = joined = _joined(allocations[result], first, second)
                    needs[joined] = needs[first] | needs[second]
                    body = [stmt for stmt in body if stmt not in (first, allocations[result])]
                    break
        return Region(body, region.yields)

    def _within(stmt: Stmt) -> Stmt:
        return stmt.with_regions(visit)

    return dataclasses.replace(function, body=visit(function.body))


def _only_result(task: Task, facts: Facts) -> Var | None:
    """The buffer that a small task of one block fills, if it does nothing else."""
    results = written([task]) - defined([task])
    is_plain = all(isinstance(stmt, Let | Store) for stmt in task.body.body) and not products_of(task)
    if task.token or not is_plain or len(results) != 1 or any(count.hi > 1 for count in task.counts):
        return None
    shapes = [part.shape for stmt in walk([task]) for x in stmt.uses for part in (x, *x.args[: x.op == "reduce"])]
    return results.pop() if all(math.prod(facts.capacities(shape)) <= _SMALL for shape in shapes) else None


def _joined(allocation: Stmt, first: Task, second: Task) -> Task:
    once = If(scalar.product(first.counts) > 0, Region([*(Let(i, ZERO) for i in first.indices), *first.body.body]))
    body = Region([allocation, once, *second.body.body])
    return Prepared(**vars(second.replace(body=body)), setup=2)
