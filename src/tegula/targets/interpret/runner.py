"""Runs regions of statements for one strand, and gives each statement's handler checked access to memory.

A kind of statement gets its meaning from a function marked `@interprets(Kind)`, in any module that `execute` imports.
A handler that may have to wait, or that runs regions, is a generator.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tegula.ir import arrays
from tegula.ir.expr import Buffer, Expr, Var
from tegula.ir.races import READ, array_name, reads
from tegula.ir.stmt import Function, Region, Stmt, evaluated, needed, walk, written
from tegula.targets.interpret import views
from tegula.targets.interpret.coroutines import Coroutine, together
from tegula.targets.interpret.evaluate import Evaluator
from tegula.targets.interpret.history import Access, History, Race, Section
from tegula.targets.interpret.order import Counter, Fork, Strand
from tegula.targets.interpret.unwritten import Marker, Origins, Shadow
from tegula.types.dtypes import bool_, i64
from tegula.types.errors import Error, LoweringError, ResourceError

S = TypeVar("S", bound=Stmt)
K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

Handler = Callable[["Step", S], Coroutine[None] | None]
_HANDLERS: dict[type, Handler[Any]] = {}

OBSERVER = "observer"
"""The key, in a runner's context, of a function that is given the runner and each statement before it runs.

It is given a branch or a loop again whenever that hands values on.
"""


def interprets(kind: type[S]) -> Callable[[Handler[S]], Handler[S]]:
    return lambda handler: _HANDLERS.setdefault(kind, handler)


class Held(NamedTuple):
    """A value that no later store changes. It is `fresh` if nothing else refers to its memory."""

    value: Any
    shadow: Shadow | None = None
    fresh: bool = False


class Run:
    """What all the strands of one call share."""

    def __init__(self, function: Function) -> None:
        self.function, self.origins, self.tokens = function, Origins(), itertools.count()
        exprs = [expr for stmt in walk(function.body.body) for expr in evaluated(stmt)]
        self.refs = written(function.body.body)
        self.owners: set[Expr | None] = {*self.refs, *function.body.yields}  # each needs dense memory of its own
        self.owners.update(arrays.members_under(exprs, "flat"))
        self.counters: dict[int, Counter] = {}  # by address
        self._answers: dict[tuple[object, object], Any] = {}

    def once(self, question: Callable[[K], T], subject: K) -> T:
        """`question(subject)`, for a question about the program's text."""
        if (key := (question, subject)) not in self._answers:
            self._answers[key] = question(subject)
        answer: T = self._answers[key]
        return answer


def outer_variables(stmt: Stmt) -> tuple[set[Var], set[Buffer]]:
    """The variables that a statement takes from outside, and those of them that it may write."""
    taken = needed([stmt])
    return taken, {buffer for buffer in written([stmt]) if buffer in taken}


def _plan(region: Region) -> list[tuple[Handler[Any], Stmt, list[Var]]]:
    """Each statement with its handler, and with the region's buffers that are not needed after it."""
    own: set[Var] = {var for stmt in region.body for var in stmt.defines if isinstance(var, Buffer)}
    own.difference_update(*(value.free for value in region.yields if value))
    plan = []
    for stmt in reversed(region.body):
        if type(stmt) not in _HANDLERS:
            raise LoweringError(f"the interpreter cannot run {type(stmt).__name__}", None, stmt.location)
        dead = own & {*needed([stmt]), *stmt.defines} if own else set()
        own -= dead
        plan.append((_HANDLERS[type(stmt)], stmt, list(dead)))
    return plan[::-1]


class Runner:
    """One strand's variables, their `shadows`, and the history of each buffer that is `watched` for races.

    `context` holds what a kind of statement keeps for the strands within it, under a key of its own.
    """

    __slots__ = ("context", "run", "shadows", "strand", "variables", "watched")

    def __init__(self, run: Run, strand: Strand) -> None:
        self.run, self.strand = run, strand
        self.variables: dict[Expr, Any] = {}
        self.shadows: dict[Expr, Shadow] = {}
        self.watched: dict[Expr, History | Section] = {}
        self.context: dict[object, Any] = {}

    def region(self, region: Region) -> Coroutine[None]:
        """Runs the statements. The caller takes the yields, in a `Step` of its own."""
        observe = self.context.get(OBSERVER)
        for handler, stmt, dead in self.run.once(_plan, region):
            try:
                if observe:
                    observe(self, stmt)
                if (running := handler(Step(self, stmt), stmt)) is not None:
                    yield from running
            except Error as error:
                error.location = error.location or stmt.location
                raise
            except MemoryError:
                raise ResourceError("there is not enough memory for this tensor", None, stmt.location) from None
            for var in dead:
                del self.variables[var]
                self.shadows.pop(var, None)

    def define(self, variables: Sequence[Var], values: Iterable[Held | None], at: Evaluator | None = None) -> None:
        """Sets variables, in order. A buffer is new, and its leading corner holds the value, if there is one.

        `at` is an evaluator that may know their shapes already.
        """
        for var, held in zip(variables, values):
            value, shadow, fresh = held or (None, None, False)
            if not isinstance(var, Buffer):
                if type(value) is not var.dtype.numpy.type:
                    value = var.dtype.numpy.type(0 if value is None else value)
            else:
                shape = (at or Evaluator(self.variables)).shape(var)
                if value is None or value.shape != shape:
                    value = _enlarged(value, shape, var.dtype.numpy)
                elif not shape or (var in self.run.owners and not (fresh and value.flags.c_contiguous)):
                    value = np.array(value, order="C")
                if shadow:
                    marks, known = (
                        x if x is None else _enlarged(x, shape, x.dtype) for x in (shadow.marks, shadow.written)
                    )
                    shadow = Shadow(marks, known, shadow.created)
            self.variables[var] = value
            if shadow:
                self.shadows[var] = shadow
            elif self.shadows:
                self.shadows.pop(var, None)

    def within(self, stmt: Stmt, strand: Strand) -> Runner:
        """A runner for another strand, which has the variables that `stmt` needs and shares their memory."""
        taken, changed = self.run.once(outer_variables, stmt)
        for buffer in changed:
            self.shadows.setdefault(buffer, Shadow())
        inner = Runner(self.run, strand)
        inner.variables = {var: self.variables[var] for var in taken}
        inner.shadows = {var: self.shadows[var] for var in taken if var in self.shadows}
        inner.watched, inner.context = self.watched, self.context
        return inner

    def fork(self, stmt: Stmt, parts: Iterable[Part], hint: str, can_race: bool = True) -> Coroutine[None]:
        """Runs the parts of `stmt` as concurrent strands, until all have ended."""
        fork, model = Fork(self.strand, hint), self.within(stmt, self.strand)
        if can_race:
            unwatched = self.run.once(outer_variables, stmt)[1] - self.watched.keys()
            model.watched = self.watched | {buffer: History(self.variables[buffer].shape) for buffer in unwatched}
        yield from together(model._part(fork, part) for part in parts)
        fork.join()

    def _part(self, fork: Fork, part: Part) -> Coroutine[None]:
        inner = Runner(self.run, Strand(part.name, part.details, fork))
        inner.variables, inner.shadows = self.variables | part.variables, self.shadows.copy()
        inner.watched, inner.context = self.watched, self.context | part.context if part.context else self.context
        yield from inner.region(part.body)
        inner.strand.finish()


class Part(NamedTuple):
    """What one strand of a fork runs, its name as `Strand` takes it, and what it adds to the variables and context."""

    body: Region
    name: str
    details: tuple[object, ...]
    variables: dict[Expr, Any]
    context: dict[object, Any] | None = None


def _enlarged(value: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    buffer: Any = np.zeros(shape, dtype)
    if value is not None:
        buffer[(*map(slice, value.shape), ...)] = value
    return buffer


class Step:
    """One moment of one statement. Whatever it evaluates counts as read."""

    def __init__(self, runner: Runner, stmt: Stmt) -> None:
        self.runner, self.stmt, self.evaluate = runner, stmt, Evaluator(runner.variables)

    @functools.cached_property
    def marker(self) -> Marker:
        return Marker(self.evaluate, self.runner.shadows, self.runner.run.origins, self.stmt.location)

    def integer(self, expr: Expr, role: str) -> int:
        """An integer or a condition. `role` says what it does, in case it comes from unwritten memory."""
        if not self.runner.shadows.keys().isdisjoint(expr.free):
            self.marker.require([expr], role)
        if self.runner.watched:
            self._note_reads(expr)
        return self.evaluate.integer(expr)

    def require_written(self, exprs: Iterable[Expr], role: str) -> None:
        for expr in exprs:
            if not self.runner.shadows.keys().isdisjoint(expr.free):
                self.marker.require([expr], role)

    def read(self, expr: Expr) -> tuple[Any, Any]:
        """A value, which may be a view of memory, and its marks."""
        marks = None if self.runner.shadows.keys().isdisjoint(expr.free) else self.marker(expr)
        value = self.evaluate(expr)
        self._note_reads(expr)
        return value, marks

    def hold(self, expr: Expr, is_move: bool = True) -> Held:
        """A value to keep. If this `is_move` of a buffer's leading corner, unwritten elements do not count as read."""
        runner, evaluate, shadow = self.runner, self.evaluate, None
        if not runner.shadows.keys().isdisjoint(expr.free):
            source, indices = arrays.unview(expr)
            if is_move and expr.shape and source in runner.shadows and indices == arrays.positions(expr.shape):
                self.marker.require_address(expr)
                old = runner.shadows[source]
                marks, known = (x if x is None else evaluate.through(expr, x) for x in (old.marks, old.written))
                marks = marks.copy() if marks is not None and marks.any() else None
                known = known.copy() if known is not None and not known.all() else None
                shadow = None if marks is None and known is None else Shadow(marks, known, old.created)
            elif (marks := self.marker(expr)) is not None:
                shadow = Shadow(marks.copy())
        if runner.watched:
            self._note_reads(expr)
        if not expr.shape:
            is_integer = expr.args and (expr.dtype is i64 or expr.dtype is bool_)
            return Held(expr.dtype.numpy.type(evaluate.integer(expr)) if is_integer else evaluate(expr)[()], shadow)
        value = evaluate(expr)
        if value.base is None and not arrays.is_memory(expr):
            return Held(value, shadow, True)
        return Held(value, shadow) if runner.run.refs.isdisjoint(expr.free) else Held(value.copy(), shadow, True)

    def handed(self, exprs: Sequence[Expr | None]) -> list[Held | None]:
        """What a region of this statement yields."""
        if observe := self.runner.context.get(OBSERVER):
            observe(self.runner, self.stmt)
        return self.hold_all(exprs)

    def hold_all(self, exprs: Iterable[Expr | None]) -> list[Held | None]:
        """Values that are handed on together. None counts as fresh, since two may be the same."""
        values = [self.hold(expr) if expr else None for expr in exprs]
        return [held._replace(fresh=False) if held and held.fresh else held for held in values]

    def note(self, kind: str, memory: Expr, place: views.Place | None = None) -> None:
        """Checks an access to a view of memory, or to its elements at `place`, for races."""
        runner = self.runner
        if (history := runner.watched.get(buffer := self.evaluate.buffer(memory))) is not None:
            access = Access(kind, self.stmt, runner.strand, runner.strand.time)
            try:
                history.note(access, self.evaluate.through(memory, history.cells), place)
            except Race as race:
                name = history.name if isinstance(history, Section) else array_name(runner.run.function, buffer)
                raise race.error(name) from None

    def _note_reads(self, expr: Expr) -> None:
        watched = self.runner.watched.keys()
        if not watched.isdisjoint(expr.free):
            for memory, gather, mask in self.runner.run.once(reads, expr):
                if gather is None:
                    self.note(READ, memory)
                elif not watched.isdisjoint(memory.free):
                    index, kept = self.evaluate(gather.args[1]), mask and self.evaluate(mask)
                    self.note(READ, memory, views.along(index, gather.attr, kept))

    def target(self, memory: Expr) -> Any:
        """The view of memory that is about to be written."""
        if not self.runner.shadows.keys().isdisjoint(memory.free):
            self.marker.require_address(memory)
        return self.evaluate(memory)

    def wrote(self, kind: str, memory: Expr, marks: Any, place: views.Place | None = None) -> None:
        """Notes a write to a view of memory, or to its elements at `place`, of values with these marks."""
        self.note(kind, memory, place)
        shadows, buffer = self.runner.shadows, self.evaluate.buffer(memory)
        if (shadow := shadows.get(buffer) if marks is None else shadows.setdefault(buffer, Shadow())) is None:
            return
        key: Any = ... if place is None else place
        if shadow.written is not None:
            self.evaluate.through(memory, shadow.written)[key] = True
        if shadow.marks is None and marks is not None:
            shadow.marks = np.zeros(self.runner.variables[buffer].shape, np.int64)
        if shadow.marks is not None:
            self.evaluate.through(memory, shadow.marks)[key] = 0 if marks is None else marks
