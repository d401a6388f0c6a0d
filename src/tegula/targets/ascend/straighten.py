"""Fixes the sizes that the examples give, and removes needless control flow, and checks, which cannot raise."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from tegula.ir import arrays, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.builder import Builder
from tegula.ir.expr import ZERO, Buffer, Expr, Var, const, index_var
from tegula.ir.rewrite import Rewriter
from tegula.ir.stmt import Check, Function, If, Let, Loop, Stmt, Store, Task, defined, flows, walk
from tegula.targets.ascend.chips import EXTENT
from tegula.targets.ascend.reports import unexportable
from tegula.types import limits
from tegula.types.dtypes import f32
from tegula.types.errors import LoweringError

_DEEPEST = 64


def fix_sizes(function: Function) -> Function:
    """Tensors become row-major. A size with no example stays a variable, of at least 1.

    The record keeps just those sizes and the scalar parameters.
    """
    rewriter, known = Rewriter(function), function.assumptions
    mapping, layout = rewriter.mapping, set[Expr]()
    for param in function.params:
        for size in param.shape:
            if isinstance(size, Var) and size not in mapping:
                mapping[size] = const(known.example(size)) if known.knows(size) else Var(size.name, lo=1, hi=EXTENT)
        shape = tuple(mapping.get(size, size) for size in param.shape)
        for axis, stride in enumerate(param.strides or ()):
            if isinstance(stride, Var):
                mapping[stride] = scalar.product(shape[axis + 1 :]) * param.dtype.size
        strides = tuple(mapping.get(stride, stride) for stride in param.strides or ())
        mapping[param] = Buffer(param.name, param.dtype, shape, param.address, strides)
        layout.update(filter(None, [param.address, *(param.strides or ())]))
    params = tuple(buffer for param in function.params if isinstance(buffer := mapping[param], Buffer))
    sizes = [size for param in params for size in param.shape if isinstance(size, Var)]
    scalars = [word for word in function.record if word.free and word not in layout and word not in mapping]
    mapping.update({word: const(known.example(word)) for word in scalars if known.knows(word)})
    scalars = [word for word in scalars if not known.knows(word)]
    record = tuple(dict.fromkeys([*sizes, *scalars]))
    with rewriter.region() as body:
        values = rewriter.inline(function.body)
        body.yields = tuple(x if x is None or isinstance(x, Buffer) else _in_memory(rewriter, x) for x in values)
    return Function(function.name, record, params, body, Assumptions())


def _in_memory(builder: Builder, result: Expr) -> Buffer:
    """A kernel hands a scalar back through a pointer."""
    return builder.hold(scalar.cast(result, f32) if result.dtype.is_float else result)


def _sole_stores(function: Function) -> set[Stmt]:
    """Those that give a buffer the only contents that it ever has, in the region that makes it."""
    statements = list(walk(function.body.body))
    writes, found = Counter[Var](buffer for stmt in statements for buffer in stmt.writes), set[Stmt]()
    for region in function.body, *(region for stmt in statements for region in stmt.regions):
        own = {stmt.var for stmt in region.body if isinstance(stmt, Let) and writes[stmt.var] == 1}
        found.update(stmt for stmt in region.body if isinstance(stmt, Store) and stmt.whole and stmt.writes <= own)
    return found


class Straightener(Rewriter):
    """Writes scalars out where they are used, takes the branches that are certain, and unrolls the loops it is told to.

    `dropped` gets the checks that only run time could decide.
    """

    def __init__(self, function: Function, unrolls: Callable[[Loop], bool] = lambda _: False) -> None:
        super().__init__(function)
        self.dropped: list[Check] = []
        self._sole_stores = _sole_stores(function)
        self._unrolls, self._is_copying, self._is_certain = unrolls, False, True

    def define(self, var: Any) -> Any:
        """Each copy of a loop's body gets variables of its own."""
        if not self._is_copying or var is None:
            return super().define(var)
        shape = tuple(map(self.expr, var.shape))
        if isinstance(var, Buffer):
            self.mapping[var] = Buffer(var.name, var.dtype, shape)
        else:
            below = var.below and self.expr(var.below)
            self.mapping[var] = index_var(var.name, below) if below else Var(var.name, var.dtype, (), var.lo, var.hi)
        return self.mapping[var]

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Check):
            self._check(self.rewritten(stmt))
        elif isinstance(stmt, Let) and stmt.value and self._is_plain(stmt.var, self.expr(stmt.value)):
            self.mapping[stmt.var] = self.expr(stmt.value)
        elif isinstance(stmt, Store) and stmt in self._sole_stores:
            self._bind(tuple(stmt.writes), (self.expr(stmt.value),))
        elif isinstance(stmt, If) and (holds := self.expr(stmt.condition).value) is not None:
            self._bind(stmt.results, self.inline(stmt.then if holds else stmt.otherwise))
        elif isinstance(stmt, Loop) and (self.expr(stmt.count).hi <= 0 or self._unrolls(stmt)):
            self._unroll(stmt)
        else:
            if isinstance(stmt, Task):  # kernels run in order, which meets every dependency
                self.mapping.update({stmt.token: ZERO} if stmt.token else {})
                stmt = stmt.replace(token=None, deps=(), untracked=())
            was_certain = self._is_certain
            self._is_certain &= isinstance(stmt, Task | Loop) and all(self.expr(n).lo > 0 for n in _counts(stmt))
            self.emit(new := self.rewritten(stmt))
            self._is_certain = was_certain
            self._forward(stmt, new)

    def _is_plain(self, var: Var, value: Expr) -> bool:
        return not isinstance(var, Buffer) and value.depth < _DEEPEST and not arrays.is_array(value)

    def _check(self, check: Check) -> None:
        if check.condition.value:
            return
        if check.error is LoweringError or (check.condition.value is not None and self._is_certain):
            raise check.failure(
                value.value if value.value is not None else f"up to {value.hi}" for value in check.values
            )
        self.dropped.append(check)

    def _bind(self, variables: tuple[Var, ...], values: tuple[Expr | None, ...]) -> None:
        """An array that is handed on is copied now, in case its memory changes."""
        for var, value in zip(variables, values):
            if isinstance(var, Buffer):
                value = self.hold(value) if value else self.allocate(var.dtype, tuple(map(self.expr, var.shape)))
            self.mapping[var] = value or const(0, var.dtype)

    def _unroll(self, loop: Loop) -> None:
        was_copying, self._is_copying = self._is_copying, True
        count, carried = self.expr(loop.count), tuple(init and self.expr(init) for init in loop.inits)
        for position in range(count.hi):
            if self.emitted > limits.STATEMENTS:
                hint = "loops over tasks, or over both products and vector operators, are unrolled; shorten them"
                raise unexportable(f"more than {limits.STATEMENTS} statements", hint, loop)
            self._done.clear()
            self.mapping[loop.index] = const(position)
            self._bind(loop.params, carried)
            carried = self._if(count > position, loop, carried)
        self._is_copying = was_copying
        self._bind(loop.results, carried)

    def _if(self, runs: Expr, loop: Loop, carried: tuple[Expr | None, ...]) -> tuple[Expr | None, ...]:
        """One pass through a loop that carries scalars alone, which may lie beyond its count."""
        if runs.value:
            return self.inline(loop.body)[:-1]
        before = tuple(self.mapping[param] for param in loop.params)
        return self.branch(
            runs, lambda: [new or old for new, old in zip(self.inline(loop.body), before)], lambda: before
        )

    def _forward(self, old: Stmt, new: Stmt) -> None:
        """Gives a formula to each scalar result that does not depend on what its statement computes."""
        if not isinstance(new, If | Loop) or not new.results:
            return
        inner = defined([new])
        for before, result in zip(old.defines, new.results):
            sources = [source for var, source in flows(new) if var is result]
            if isinstance(result, Buffer) or any(x and (x.buffers or not inner.isdisjoint(x.free)) for x in sources):
                continue
            first, second = (source or const(0, result.dtype) for source in sources)
            self.mapping[before] = scalar.select(
                new.condition if isinstance(new, If) else new.count <= 0, first, second
            )


def _counts(stmt: Stmt) -> tuple[Expr, ...]:
    return stmt.counts if isinstance(stmt, Task) else (stmt.count,) if isinstance(stmt, Loop) else ()
