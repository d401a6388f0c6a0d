"""Spares a task its atomics, where its many blocks only accumulate into a small tensor.

The blocks run in a few shares, each of which has a copy of the tensor to itself. The copies are combined afterwards.
"""

from __future__ import annotations

from typing import Any

from tegula.ir import arrays, scalar, semantics
from tegula.ir.expr import AXES, ZERO, Buffer, Expr, Var, const, index_var
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Check, Function, If, Let, Loop, Region, Stmt, Store, Task, Update, defined, mentioned, walk
from tegula.passes.exclusive import runs_alone, update_plainly
from tegula.schedule.layout import LINE, round_up
from tegula.schedule.machine import Machine
from tegula.types import limits
from tegula.types.dtypes import bool_, f64

_SHARES = 4  # for each core
_LARGEST = 1 << 18  # elements of a tensor that is copied
_SLACK = 8  # elements of a copy that cost as much as one atomic update
_PLAIN = Let, Store, Update, Check, If, Loop


def use_private_totals(function: Function, machine: Machine, as_last_resort: bool = False) -> Function:
    """As a last resort, each core gets just one copy, which may then be larger and have fewer updates."""
    tasks = [stmt for stmt in walk(function.body.body) if isinstance(stmt, Task)]
    if not any(map(_totals, tasks)) or not runs_alone(function):
        return function
    return _Privatiser(function, machine, as_last_resort).run()


def _totals(task: Task) -> dict[Buffer, str]:
    """The tensors that a task touches by atomics of one kind alone, and that kind."""
    stmts = list(walk(task.body.body))
    updates = [stmt for stmt in stmts if isinstance(stmt, Update) and stmt.kind and stmt.shared]
    if not updates or not all(isinstance(stmt, _PLAIN) for stmt in stmts) or any(stmt.old for stmt in updates):
        return {}
    found, own = {}, defined([task])
    for update in updates:
        buffer, kind = arrays.unview(update.target)[0], update.kind
        if not isinstance(buffer, Buffer) or buffer in own or buffer.dtype is bool_ or not kind:
            continue
        users = [stmt for stmt in stmts if buffer in mentioned(stmt)]
        alike = [stmt for stmt in updates if stmt.kind == kind and arrays.unview(stmt.target)[0] is buffer]
        if users == alike and 0 < len(buffer.shape) < limits.RANK and buffer.dtype is buffer.dtype.computed:
            found[buffer] = kind
    return found


class _Privatiser(Rewriter):
    def __init__(self, function: Function, machine: Machine, as_last_resort: bool) -> None:
        super().__init__(function)
        self.shares = machine.cores * (1 if as_last_resort else _SHARES)
        self.slack = _SLACK if as_last_resort else 1

    def statement(self, stmt: Stmt) -> None:
        if not isinstance(stmt, Task) or not stmt.counts or not (totals := _totals(stmt)):
            super().statement(stmt)
            return
        updates = (each for each in walk([stmt]) if isinstance(each, Update) and not each.writes.isdisjoint(totals))
        most = max(min(scalar.product(each.value.shape).hi, _LARGEST) for each in updates)
        blocks, size = scalar.product(stmt.counts), sum((scalar.product(buffer.shape) for buffer in totals), ZERO)
        is_crowded = scalar.cast(blocks, f64) * float(most * self.slack) >= scalar.cast(size, f64) * float(self.shares)
        pays = (size <= _LARGEST * self.slack) & (blocks > 0) & is_crowded
        if (known := self.assumptions.decide(pays)) is None:
            with self.region() as private:
                self._privately(stmt.replace(token=None, deps=()), totals)
            self.emit(If(pays, private))
            self.emit(stmt.replace(counts=(scalar.select(pays, 0, stmt.counts[0]), *stmt.counts[1:])))
        elif known:
            self._privately(stmt, totals)
        else:
            self.emit(stmt)

    def _privately(self, task: Task, totals: dict[Buffer, str]) -> None:
        blocks, copier = scalar.product(task.counts), _Copier(self.function)
        shares = scalar.clamp(blocks, 0, self.shares)
        share, parts = index_var("share", shares), {}
        for buffer, kind in totals.items():
            *rows, columns = buffer.shape
            spaced = round_up(columns, LINE // buffer.dtype.size)  # so that no two shares write one cache line
            parts[buffer] = self.allocate(buffer.dtype, (shares, *rows, spaced))
            own = arrays.view(parts[buffer], buffer.shape, [share, *AXES[: len(buffer.shape)]])
            copier.mapping[buffer] = own
            copier.private.add(parts[buffer])
            copier.emit(Store(own, arrays.fill(own.shape, const(semantics.identity(kind, own.dtype), own.dtype))))
        first, end = (at * blocks // scalar.maximum(shares, 1) for at in (share, share + 1))

        def block(step: Expr) -> None:
            for index, value in zip(task.indices, arrays.unravel(first + step, task.counts)):
                copier.emit(Let(copier.define(index), value))
            copier.inline(task.body)

        copier.loop(scalar.maximum(end - first, 0), block)
        self.emit(task.replace(indices=(share,), counts=(shares,), body=Region(copier.regions[0].body)))
        for buffer, kind in totals.items():
            total = self.hold(arrays.reduce(kind, arrays.corner(parts[buffer], (shares, *buffer.shape)), (0,)))
            change = arrays.view(total, buffer.shape, [ZERO, *arrays.positions(buffer.shape)])
            if kind == "add" and buffer.dtype.is_float:  # where nothing was added, a negative zero stays one
                change = self.hold(scalar.select(scalar.eq(change, 0), const(-0.0, buffer.dtype), change))
            self.emit(Update(buffer, change, kind))


class _Copier(Rewriter):
    """Copies statements under new names, and updates the `private` buffers without atomics."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.private: set[Buffer] = set()

    def define(self, var: Any) -> Any:
        shape = tuple(map(self.expr, var.shape))
        if isinstance(var, Buffer):
            self.mapping[var] = Buffer(var.name, var.dtype, shape)
        else:
            self.mapping[var] = new = Var(var.name, var.dtype, shape, var.lo, var.hi)
            new.below = var.below and self.expr(var.below)
        return self.mapping[var]

    def statement(self, stmt: Stmt) -> None:
        new = self.rewritten(stmt)
        if not isinstance(new, Update) or not new.kind or self.private.isdisjoint(new.writes):
            self.emit(new)
        else:
            update_plainly(self, new)
