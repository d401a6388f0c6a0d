"""Moves a loop that updates arrays elementwise inside the sweep, so that they stay in registers while it runs.

for k in range(n): acc += w[k] * x[k : k + m]    becomes    for each vector of acc: for k in range(n): ...
"""

from __future__ import annotations

import contextlib

from tegula.ir import arrays, loops, pointwise, polynomial, semantics
from tegula.ir.expr import AXES, FALSE, Buffer, Expr, Shape, Var, const, nodes
from tegula.ir.paddings import is_constant
from tegula.ir.stmt import Check, Let, Loop, Stmt, Store, defined, walk
from tegula.schedule.context import Context
from tegula.schedule.elements import Elements
from tegula.schedule.groups import outputs_of, sweep_shape
from tegula.schedule.layout import STREAMS, last_long_axis
from tegula.schedule.nests import Nest, Output, Totals, work

_MOST_CARRIED = 8  # arrays
_LONG_ROW = 512  # elements
_SCALAR_MATH = 24  # instructions for a function such as exp, in f64
_SLIDE = 8  # elements by which a read may move on in each step, and still mostly see the same cache lines


def is_start(group: list[Stmt], following: Stmt) -> bool:
    """Whether a statement fills an array with a constant, and a loop then changes just that array."""
    store, *others = group
    if others or not (isinstance(store, Store) and isinstance(following, Loop) and is_constant(store.value)):
        return False
    return any(isinstance(stmt, Store) and stmt.target is store.target for stmt in walk([following]))


def run_in_registers(context: Context, loop: Loop, start: Stmt | None = None) -> bool:
    """Writes the loop in this way if that is possible and pays. It then begins with the constant of its `start`."""
    stmts, inner = list(walk([loop])), defined([loop])
    swept = [stmt for stmt in stmts if not (pointwise.is_scalar(stmt) or isinstance(stmt, Loop) or _allocates(stmt))]
    shapes = {sweep_shape(context, stmt) for stmt in swept}
    if len(shapes) != 1 or not (shape := shapes.pop()) or any(not inner.isdisjoint(size.free) for size in shape):
        return False
    outputs, own = outputs_of(swept), [var for stmt in stmts for var in stmt.defines if isinstance(var, Buffer)]
    carried = {out.target: out.whole for out in outputs if inner.isdisjoint(out.target.buffers)}
    runs, innermost = _perfect_nest(loop, inner)
    if (
        any(isinstance(stmt, Loop) and stmt.stop is not FALSE for stmt in stmts)
        or any(out.value.op == "reduce" or not (inner - {*own}).isdisjoint(out.target.free) for out in outputs)
        or any(not inner.isdisjoint(size.free) for buffer in own for size in buffer.shape)
        or not 0 < len(carried) <= _MOST_CARRIED
        or not carried.keys() <= {out.target for out in outputs_of(innermost.body.body)}
        or not pointwise.are_in_step(stmts)
        or _is_mostly_scalar(context, stmts, outputs)
        or not (
            _stays_near(swept, inner, AXES[last_long_axis(shape) or 0])
            or _has_few_streams(context, loop, shape)
            or (_is_one_step(context, shape) and not _looks_up(stmts))
        )
    ):
        return False
    with contextlib.ExitStack() as stack:
        for buffer in own:  # never touched, but a nest asks how it lies
            context.place(buffer, context.row_multiples(buffer.shape))
            context.unstored.add(buffer)
            stack.callback(context.release, buffer)
            stack.callback(context.unstored.remove, buffer)
        starts = {start.target: start.value} if isinstance(start, Store) else {}
        nest = _Recurrence(context, outputs, loop, carried, starts)
        if nest.scattered:
            return False
        if loop.results or any(isinstance(stmt, Check) for stmt in stmts):
            context.statement([pointwise.scalar_part(loop)])
        context.branch(runs, nest.run, lambda: context.statement([start]) if start else None)
    return True


def _is_mostly_scalar(context: Context, stmts: list[Stmt], outputs: list[Output]) -> bool:
    """Whether math on scalars outweighs the work on vectors. It would be done again for each of them."""
    parts = nodes(x for stmt in stmts for x in stmt.uses)
    calls = [part for part in parts if part.op in semantics.MATH and not part.shape]
    return len(calls) * _SCALAR_MATH > work([out.value for out in outputs]) * context.machine.unroll


def _allocates(stmt: Stmt) -> bool:
    return isinstance(stmt, Let) and stmt.value is None


def _perfect_nest(loop: Loop, varying: set[Var]) -> tuple[Expr, Loop]:
    """The innermost loop that holds all the arrays' statements, after the condition under which its body runs."""
    only, *others = (stmt for stmt in loop.body.body if not pointwise.is_scalar(stmt))
    if others or not isinstance(only, Loop) or not varying.isdisjoint(only.count.free):
        return loop.count > 0, loop
    runs, innermost = _perfect_nest(only, varying)
    return runs & (loop.count > 0), innermost


def _is_one_step(context: Context, shape: Shape) -> bool:
    *rows, columns = shape
    return all(size.hi <= 1 for size in rows) and columns.hi <= context.machine.lanes * context.machine.unroll


def _has_few_streams(context: Context, loop: Loop, shape: Shape) -> bool:
    """Whether the steps are so few, and their rows so long, that it is best to read them all side by side."""
    is_innermost = not any(isinstance(stmt, Loop) for stmt in loop.body.body)
    return is_innermost and shape[-1].hi >= _LONG_ROW and context.assumptions.at_most(loop.count, STREAMS)


def _looks_up(stmts: list[Stmt]) -> bool:
    """Whether an index is read from memory. Such a loop gains more from prefetching."""
    return any(
        isinstance(s, Let) and pointwise.is_scalar(s) and s.var.dtype.is_integer and s.uses[0].buffers for s in stmts
    )


def _stays_near(stmts: list[Stmt], varying: set[Var], along: Expr) -> bool:
    """Whether the vectors that successive steps read overlap. If not, the loop streams best as it is written."""
    for found in pointwise.places(stmts).values():
        for place in filter(None, found):
            position = place[1]
            if not any(along in entry.free for entry in position):  # one element serves a whole vector
                continue
            for entry in position:
                steps = [polynomial.coefficient(entry, var) for var in varying & entry.free]
                if steps and entry.free.isdisjoint(AXES):
                    return False
                if not all(step and step.value is not None and abs(step.value) <= _SLIDE for step in steps):
                    return False
    return True


class _Recurrence(Nest):
    def __init__(
        self, context: Context, outputs: list[Output], loop: Loop, carried: dict[Expr, bool], starts: dict[Expr, Expr]
    ) -> None:
        super().__init__(context, outputs)
        self.loop, self.carried, self.starts = loop, carried, starts

    def _unroll(self) -> int:
        """Each step waits for the last, so even long ones want several registers at a time."""
        machine, widest = self.context.machine, max(target.dtype.bits for target in self.carried)
        return max(machine.unroll >> ((widest == 64) + (len(self.carried) > 3)), 1)

    def _far_gathers(self) -> list[Expr]:
        """Their indices may depend on the loop's step, which begins inside the sweep."""
        return []

    def _step(self, elements: Elements, index: Shape, totals: Totals, masked: bool) -> Totals:
        first = {target: elements.vector(self.starts.get(target, target), index) for target in self.carried}
        last = self._repeat(self.loop, elements, index, {}, first)
        for target, whole in self.carried.items():
            elements.store(target, index, last[target], whole)
        return ()

    def _repeat(
        self, loop: Loop, like: Elements, index: Shape, scalars: dict[Expr, Expr], held: dict[Expr, Expr]
    ) -> dict[Expr, Expr]:
        """Runs a loop at one position. `held` has each array's vector, and `scalars` gains the loop's results."""
        context, count, along = self.context, len(loop.params), AXES[self.axis or 0]
        changed = list({stmt.target: None for stmt in walk([loop]) if isinstance(stmt, Store)})
        held = {target: loops.splat(const(0, target.dtype), like.width) for target in changed} | held

        def scalar(expr: Expr | None, var: Expr, names: dict[Expr, Expr]) -> Expr:
            return arrays.substitute(expr, names) if expr else const(0, var.dtype)

        def body(step: Expr, *values: Expr) -> list[Expr]:
            names = scalars | {loop.index: step} | dict(zip(loop.params, values))
            now = held | dict(zip(changed, values[count:]))
            for stmt in loop.body.body:
                if isinstance(stmt, Loop):
                    now = self._repeat(stmt, like, index, names, now)
                elif pair := pointwise.assignment(stmt):
                    elements = Elements(context, like.width, like.count)
                    elements.reads_on = like.reads_on and not _stays_near([stmt], defined([self.loop]), along)
                    for target, vector in now.items():
                        elements.remember(target, index, vector)
                    now[pair[0]] = elements.vector(arrays.substitute(pair[1], names), index)
                elif isinstance(stmt, Let) and stmt.value:
                    names[stmt.var] = context.let(Elements(context).value(arrays.substitute(stmt.value, names), ()))
            nexts = [scalar(value, var, names) for value, var in zip(loop.nexts, loop.params)]
            return nexts + [now[target] for target in changed]

        inits = [scalar(value, var, scalars) for value, var in zip(loop.inits, loop.params)]
        results = context.loop(arrays.substitute(loop.count, scalars), body, inits + [held[x] for x in changed])
        scalars.update(zip(loop.results, results))
        return held | dict(zip(changed, results[count:]))
