"""Walks a function whose arrays have been fused and tiled, and writes its loop IR."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from tegula.ir import arrays, loops, scalar
from tegula.ir.accesses import contains
from tegula.ir.expr import ONE, ZERO, Buffer, Expr, Var
from tegula.ir.ranks import Invoke, Place
from tegula.ir.stmt import (
    Function,
    Let,
    Loop,
    Print,
    Region,
    Stmt,
    Store,
    Task,
    Update,
    Wave,
    mentioned,
    needed,
    walk,
    written,
)
from tegula.schedule import costs, layout
from tegula.schedule.context import SLACK, Block, Context
from tegula.schedule.elements import Elements
from tegula.schedule.epilogues import is_epilogue
from tegula.schedule.grids import grid_order
from tegula.schedule.groups import outputs_of, sweep_shape, take_group
from tegula.schedule.indirection import prefetch_lookups
from tegula.schedule.interleaving import interleaved
from tegula.schedule.lookahead import lookahead, prefetch_later_steps, prefetch_narrow_tiles
from tegula.schedule.machine import Machine
from tegula.schedule.nests import Output, swept_shape
from tegula.schedule.peers import resolve
from tegula.schedule.planning import Plan
from tegula.schedule.products import product, result_multiples
from tegula.schedule.recurrences import is_start, run_in_registers
from tegula.schedule.scans import scan
from tegula.schedule.sorts import sort
from tegula.schedule.streaming import Streams, Trial, streams_of
from tegula.schedule.sweeps import sweep
from tegula.schedule.updates import update
from tegula.types.dtypes import bool_


def to_loops(function: Function, machine: Machine) -> Function:
    """The function in the loop IR. It yields a word for each scalar result, and an address and sizes for a tensor."""
    lowering = _Lowering(function, machine)
    body = lowering.body(function.body)
    words: list[Expr | None] = []
    for position, value in enumerate(function.body.yields):
        if isinstance(value, Buffer):
            words += [layout.result_word(lowering.memory[value].base, value), *function.result_shape(position)]
        elif value:
            words.append(value)
    return dataclasses.replace(function, params=(), body=Region(body.body, tuple(words)))


def _needs_rows(stmt: Stmt) -> bool:
    """Whether a statement is computed by something other than a sweep, which takes any layout."""
    return not isinstance(stmt, Let | Store | Loop) or any(contains(x, "dot", *arrays.ORDERED) for x in stmt.uses)


class _Lowering(Context):
    def __init__(self, function: Function, machine: Machine) -> None:
        super().__init__(function.assumptions, machine)
        self.results = set(function.body.yields)
        self.take(function.params)
        statements = list(walk(function.body.body))
        self.dense = set[Expr](arrays.members_under((expr for stmt in statements for expr in stmt.uses), "flat"))
        special = (stmt for stmt in statements if _needs_rows(stmt))
        self.by_rows = {var for stmt in special for var in (*mentioned(stmt), *stmt.defines)}
        self.loop_around = {each: loop for loop in statements if isinstance(loop, Loop) for each in loop.body.body}
        self.ranks, self.tried = 1, Var("bypass", bool_)
        self.ahead: dict[Stmt, list[Expr]] = {}
        self.products: dict[Expr, Expr] = {}  # a product that each buffer is padded for, to be written straight to it
        for stmt in statements:
            if isinstance(stmt, Let) and stmt.value and stmt.value.op == "dot":
                self.products[stmt.var] = stmt.value
            elif isinstance(stmt, Store) and stmt.whole and stmt.value.op == "dot":
                self.products[arrays.unview(stmt.target)[0]] = stmt.value

    def body(self, region: Region) -> Region:
        waiting = list(region.body)
        owned = {var for stmt in waiting for var in stmt.defines if isinstance(var, Buffer)}
        touched = {
            stmt: sorted(owned & {*needed([stmt]), *stmt.defines}, key=lambda var: var.order) for stmt in waiting
        }
        uses_left = collections.Counter[Expr](buffer for buffers in touched.values() for buffer in buffers)
        with self.region() as lowered:
            while waiting:
                scalars, group = take_group(self, waiting)
                is_shared = bool(group[1:])
                if (
                    waiting and uses_left[made := self._product_of(group[0])] == 2 and is_epilogue(waiting[0], made)
                ) or (waiting and self.block and is_start(group, waiting[0])):
                    group.append(waiting.pop(0))
                for stmt in scalars:
                    self.statement([stmt])
                used = [buffer for stmt in scalars + group for buffer in touched[stmt]]
                uses_left.subtract(used)
                if self.block and is_shared:
                    fresh = (stmt.var for stmt in group if isinstance(stmt, Let))
                    self.unstored.update(buffer for buffer in fresh if not uses_left[buffer])
                self.statement(group)
                for buffer in used:
                    if not uses_left[buffer]:
                        self.release(buffer)
        lowered.yields = region.yields
        return lowered

    def _product_of(self, stmt: Stmt) -> Expr:
        """The buffer that a statement computes a product straight into, or `ZERO`."""
        (target, value, whole), *_ = *outputs_of([stmt]), Output(ZERO, ZERO)
        buffer = arrays.unview(target)[0]
        return buffer if whole and self.products.get(buffer) is value and buffer not in self.dense else ZERO

    def statement(self, group: list[Stmt]) -> None:
        stmt = group[0]
        self.location = stmt.location
        if isinstance(loop := group[-1], Loop) and self.block:
            self._loop(loop, group[:-1], self.block)
        elif isinstance(stmt, Store) or (isinstance(stmt, Let) and isinstance(stmt.var, Buffer)):
            outputs, buffers = outputs_of(group), [buffer for each in group for buffer in each.defines]
            if buffers and sweep_shape(self, stmt):
                shape = swept_shape(self, outputs)  # rows that the sweep takes as one are best left without padding
                self.dense.update(x for x in buffers if any(n is ONE and m.hi > 1 for n, m in zip(shape, x.shape)))
            for buffer in buffers:
                self._allocate(buffer)
            self._compute(outputs, [view for each in group for view in self.ahead.get(each, ())])
        elif isinstance(stmt, Let) and stmt.value:
            self.emit(Let(stmt.var, Elements(self).value(stmt.value, ())))
            if not self.block and self.assumptions.knows(value := arrays.substitute(stmt.value, self.sizes)):
                self.sizes[stmt.var] = value
            if self.block and stmt in self.loop_around:
                prefetch_lookups(self, self.loop_around[stmt], stmt)
        elif isinstance(stmt, Update):
            update(self, stmt)
        elif isinstance(stmt, Print):
            self.show(stmt)
        elif isinstance(stmt, Place | Invoke):
            resolve(self, stmt)
            if isinstance(stmt, Invoke) and stmt.name == "rank":  # the first rank's sizes stand for those of all
                self.sizes[stmt.var], self.ranks = ZERO, stmt.words[0].value
        elif isinstance(stmt, Wave):
            self.tried = Var("bypass", bool_)
            wave = stmt.with_regions(self.body)
            self.emit(Trial(wave.tasks, self.tried, location=wave.location) if self.tried in needed([wave]) else wave)
        elif isinstance(stmt, Task):
            self._kernel(interleaved(stmt, self.machine, self.assumptions))
        else:
            self.emit(stmt.with_regions(self.body))

    def _loop(self, loop: Loop, start: list[Stmt], block: Block) -> None:
        """A loop in a block, after the statement that gives its array a first value, if there is one."""
        if run_in_registers(self, loop, *start):
            return
        if start:
            self.statement(start)
        self.location = loop.location
        block.loops.append(loop)
        with self.region() as ahead:
            prefetch_later_steps(self, loop, block)
        body = self.body(loop.body)
        self.emit(loop.replace(body=Region(ahead.body + body.body, body.yields)))
        block.loops.pop()

    def _allocate(self, buffer: Expr) -> None:
        if buffer in self.results:
            base = self.reserve(layout.byte_size(buffer.dtype, buffer.shape), None)
            strides = arrays.members(buffer)[0].strides or layout.dense_strides(buffer.dtype, buffer.shape)
            self.memory[buffer] = layout.Memory(base, ZERO, strides)
        elif self.block is None or buffer in self.dense:
            self.products.pop(buffer, None)
            self.place(buffer)
        elif buffer in self.products:
            self.place(buffer, result_multiples(self, self.products[buffer]))
        elif buffer not in self.by_rows and (axis := self.column_axis(buffer.shape)) is not None:
            self.place_by_columns(buffer, axis)
        else:
            self.place(buffer, self.row_multiples(buffer.shape))

    def _compute(self, outputs: list[Output], ahead: Sequence[Expr]) -> None:
        if not outputs:
            return
        target, value, whole = outputs[0]
        if value.op in arrays.ORDERED:
            (scan if value.op == "scan" else sort)(self, outputs[0])
        elif value.op != "dot":
            sweep(self, outputs, ahead)
        elif whole and self.products.get(arrays.unview(target)[0]) is value:
            product(self, target, value, outputs[1] if outputs[1:] else None)
        else:
            with self.scratch(value.dtype, value.shape, result_multiples(self, value)) as buffer:
                product(self, buffer, value, Output(target, buffer, whole))

    def _kernel(self, task: Task) -> None:
        steady = (needed([task]) | set(task.indices)) - written([task])
        host, self.plan = self.plan, Plan()
        self.block = block = Block(Var("arena"), Region(), grid_order(task, steady), steady, [])
        self.streams = streams_of(task, self.sizes, self.ranks, self.tried, self.machine, self.assumptions)
        self.ahead = lookahead(task, block.grid, self.streams, self.assumptions)
        grid, indices = tuple(size for _, size in block.grid), tuple(index for index, _ in block.grid)
        with self.region() as body:
            prefetch_narrow_tiles(self, task, block.grid)
            body.body += self.body(task.body).body
        arena_size, cost = self.plan.arena_size and self.plan.arena_size + SLACK, costs.nanoseconds(task)
        self.plan, self.block, self.streams, self.location = host, None, Streams(), task.location
        self.emit(loops.Kernel(scalar.product(grid), cost, arena_size, block.arena, grid, indices, block.setup, body))
