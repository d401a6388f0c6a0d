"""Branches, loops and tasks whose course is known only at run time.

`break`, `continue` and `return` set a flag among the frame's names, and what follows them runs only if none is set.
A path that has `FAILED` never reaches the end of its branch, so its names do not count there.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from tegula.catalog import elementwise, tasks
from tegula.catalog.blocks import PendingError
from tegula.catalog.scopes import Scope
from tegula.catalog.tasks import Grid, TaskId
from tegula.catalog.values import Array, Value, as_integer, as_scalar, plain
from tegula.frontend.merging import UNSET, Merge, renamed
from tegula.frontend.objects import Frame, Iteration, Unusable, leaves
from tegula.frontend.operators import negation
from tegula.frontend.sequences import check_length
from tegula.ir.builder import Builder
from tegula.ir.expr import Buffer, Expr, Var, index_var
from tegula.ir.stmt import If, Loop, Region, defined
from tegula.types import limits
from tegula.types.dtypes import i64
from tegula.types.errors import CompileError, Location, NotConstantError

CONTINUE, BREAK, RETURN, VALUE, FINISHED = "$continue", "$break", "$return", "$value", "$finished"
FAILED = "$failed"
STAYING = {CONTINUE: False, BREAK: False, RETURN: False}
STATEMENT_STEPS = 10

Names = dict[str, Value]
Body = Callable[[Value], None]

_ENDLESS = Iteration(i64.high, lambda _: None, True)
_ONE_PATH = Unusable("is set on only some of the paths that lead here", "give it a value before the branch or loop")
PENDING = Unusable("depends on a tile that has not been pushed yet", "push it first")
_IN_SCOPE = Unusable("is set inside a scope that has ended", "store it before the scope ends")
_IN_BLOCK = Unusable(
    "is set inside a block, and blocks can pass values to one another, or out, only through tensors",
    "store it in a tensor, or use another name inside the block",
)


class Flow:
    """Emits control flow around callbacks that evaluate the user's code in `frame`."""

    frame: Frame

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.carried_tiles: set[Expr] = set()
        self.steps = 0
        self._loop = Merge(is_loop=True)  # that of the innermost loop which is being rolled

    def _run(self, names: Names, body: Callable[[], object]) -> tuple[Region, Names]:
        """Evaluates one path in a region of its own."""
        if len(self.builder.regions) > limits.NESTING:
            hint = "flatten the code; recursion must end on a compile-time constant"
            raise CompileError(f"branches and loops nest more than {limits.NESTING} deep here", hint)
        self.steps += 2 * STATEMENT_STEPS
        frame, before = self.frame, self.frame.names
        frame.names = dict(names)
        try:
            with self.builder.region() as region:
                body()
            return region, frame.names
        finally:
            frame.names = before

    def _flows(self, merge: Merge, merged: Names, names: Names) -> dict[Var, Expr | None]:
        for leaf in leaves(list(merged.values())):
            if isinstance(leaf, Array) and leaf.is_tile:
                self.carried_tiles |= leaf.expr.buffers
        pairs = (merge.flows(value, names.get(name, UNSET)) for name, value in merged.items())
        return {var: source for flows in pairs for var, source in flows.items()}

    def branch(self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        if not isinstance(condition, Expr):
            (then if condition else otherwise)()
            return
        location, before = self.builder.location, self.frame.names
        paths = [self._run(before, body) for body in (then, otherwise)]
        if len(failed := [names for _, names in paths if names.get(FAILED) is True]) == 1:
            failed[0].clear()
        merge, merged = Merge(is_loop=False, keeps_shapes=self._loop.keeps_shapes), {}
        merge.local = defined(paths[0][0].body + paths[1][0].body)
        for name in paths[0][1] | paths[1][1]:
            for _, names in paths:
                if names.get(RETURN) is True and not name.startswith("$"):
                    names.pop(name, None)
            a, b = (self._on_path(names, name) for _, names in paths)
            if a is not UNSET or b is not UNSET:
                old = before.get(name, UNSET)
                merged[name] = old if all(new is old or new is UNSET for new in (a, b)) else merge.widen(a, b)
        self._loop.doubts_a_shape |= merge.doubts_a_shape
        self.builder.location = location
        for region, names in paths:
            with self.builder.region(region):
                flows = self._flows(merge, merged, names)
            region.yields = tuple(flows.values())
        self.builder.emit(If(condition, paths[0][0], paths[1][0], tuple(flows)))
        self.frame.names = merged

    def _on_path(self, names: Names, name: str) -> Value:
        if name in names or name == VALUE or not names or names[RETURN] is True:
            return names.get(name, UNSET)
        if names[BREAK] is True or names[CONTINUE] is True or names.get("$left"):
            self.frame.partial.add(name)
            return UNSET
        return _ONE_PATH

    def choose(self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        """`then() if condition else otherwise()`."""
        self.branch(
            condition,
            lambda: self._set("$choice", then()),
            lambda: self._set("$choice", otherwise()),
        )
        return usable(self.frame.names.pop("$choice"), "this expression")

    def _set(self, name: str, value: Value) -> None:
        self.frame.names[name] = value

    def is_staying(self) -> bool:
        return all(self.frame.names[flag] is False for flag in STAYING)

    def unless_leaving(self, body: Callable[[], object]) -> None:
        """Evaluates `body` on the paths that no `break`, `continue` or `return` has left."""
        flags = {flag: value for flag in STAYING if (value := self.frame.names[flag]) is not False}
        leaving: Value = False
        for value in flags.values():
            leaving = elementwise.or_(leaving, value)

        def stay() -> None:
            self.frame.names.update(STAYING)
            body()

        def leave() -> None:
            self.frame.names.update(dict.fromkeys(flags, True) if len(flags) == 1 else {"$left": True})

        self.branch(negation(leaving), stay, leave)
        self.frame.names.pop("$left", None)

    def loop(self, items: Iteration, body: Body) -> None:
        """Rolls the loop if it can. It is unrolled if its body needs the item at compile time."""
        if not isinstance(items.length, int) or (items.rolls and items.length > 1):
            doomed, unrolls = (
                len(self.builder.doomed),
                isinstance(items.length, int) and items.length <= limits.UNROLLED,
            )
            try:
                if self._roll(items, body, unrolls):
                    return
            except NotConstantError as error:
                if isinstance(items.length, int) and not unrolls:
                    error.message += f", and a loop of more than {limits.UNROLLED} iterations is not unrolled"
                if not unrolls:
                    raise
            del self.builder.doomed[doomed:]
        check_length(items.length)
        for index in range(items.length):
            with self._iteration():
                self.unless_leaving(functools.partial(lambda at: body(items.item(at)), index))
            if self._has_left():
                break

    def repeat(self, test: Callable[[], Value], body: Callable[[], None]) -> Value:
        """`while test(): body()`. Returns whether the test ended it.

        It is unrolled if it works on constants alone, or if the body needs what it changes at compile time.
        """
        frame, builder = self.frame, self.builder
        outer, start, doomed = frame.names.get(FINISHED, False), self.steps, len(builder.doomed)
        frame.names[FINISHED], unrolls = False, False

        def finish() -> None:
            frame.names.update({BREAK: True, FINISHED: True})

        def unroll(may_go_on: Callable[[], bool]) -> None:
            nonlocal unrolls
            for _ in range(limits.UNROLLED + 1):
                if not (self.is_staying() and may_go_on()) or isinstance(holds := test(), Expr):
                    return
                unrolls = True
                with self._iteration():
                    body() if holds else finish()

        def fold() -> None:
            with contextlib.suppress(NotConstantError):
                unroll(lambda: not builder.regions[-1].body and self.steps - start <= limits.FOLDED)

        region, after = self._run(frame.names, fold)
        del builder.doomed[doomed:]
        if not region.body and (after[BREAK] is True or after[RETURN] is True):
            frame.names = after
        else:
            try:
                self._roll(_ENDLESS, lambda _: self.branch(test(), body, finish), unrolls)
                if frame.names[BREAK] is False and VALUE in frame.names:
                    frame.names[RETURN] = True  # nothing else ends this loop
            except NotConstantError:
                del builder.doomed[doomed:]
                unroll(lambda: True)
                if not self._has_left():
                    raise
        finished, frame.names[FINISHED] = frame.names[FINISHED], outer
        return finished

    def _has_left(self) -> bool:
        return self.frame.names[BREAK] is True or self.frame.names[RETURN] is True

    @contextlib.contextmanager
    def _skipped_names(self) -> Iterator[set[str]]:
        """Collects the names that one loop's own `break` or `continue` may leave unset."""
        frame, outer = self.frame, self.frame.partial
        frame.partial = set()
        try:
            yield frame.partial
        finally:
            frame.partial = outer

    @contextlib.contextmanager
    def _iteration(self) -> Iterator[None]:
        """One pass through an unrolled loop."""
        known = set(self.frame.names)
        with self._skipped_names() as skipped:
            yield
        names = self.frame.names
        names.update(dict.fromkeys(skipped & names.keys() - known, _ONE_PATH))
        names[CONTINUE] = False

    def _settle(self, merge: Merge, index: Var, body: Callable[[], None]) -> tuple[Region, Names, Names, int]:
        """Evaluates a loop's body until the names at its head can stand for those at its end.

        Returns the body, the names at its head and at its end, and the steps that one pass took.
        """
        head, doomed = dict(self.frame.names), len(self.builder.doomed)
        while True:
            del self.builder.doomed[doomed:]
            start = self.steps
            region, after = self._run(head | STAYING, body)
            after[CONTINUE] = False
            merge.local = defined(region.body) | {index}
            changed = (name for name, value in head.items() if after.get(name, value) is not value)
            widened = {name: new for name in changed if (new := merge.widen(head[name], after[name])) is not head[name]}
            head |= widened
            if widened.keys() <= {BREAK, RETURN}:  # which the body does not read
                return region, head, after, self.steps - start

    def _roll(self, items: Iteration, body: Body, unrolls: bool, keeps_shapes: bool = False) -> bool:
        """Emits a loop, unless it `unrolls` and is better so."""
        builder, frame = self.builder, self.frame
        location, before, doomed = builder.location, frame.names, len(builder.doomed)
        count = as_integer(items.length, "a loop's length")
        index, merge = index_var("i", count), Merge(is_loop=True, keeps_shapes=keeps_shapes)
        outer, self._loop = self._loop, merge
        try:
            with self._skipped_names() as skipped:
                region, head, after, steps = self._settle(merge, index, lambda: body(items.item(plain(index))))
        except NotConstantError:
            if unrolls or keeps_shapes or not merge.doubts_a_shape:
                raise
            del builder.doomed[doomed:]
            return self._roll(items, body, unrolls, keeps_shapes=True)
        finally:
            self._loop = outer
        if unrolls and not region.body and steps * count.hi <= limits.FOLDED:
            return False  # only scalars change, and unrolled they may stay constants
        fresh = [name for name in after if isinstance(head.get(name, _ONE_PATH), Unusable)]
        for name in fresh:
            certain = count.lo > 0 and (name in head or name not in skipped)
            is_new_result = name == VALUE and name not in head
            head[name] = merge.introduce(after[name]) if certain or is_new_result else head.get(name, _ONE_PATH)
        builder.location = location
        inits = self._flows(merge, head, {name: value for name, value in before.items() if name not in fresh})
        with builder.region(region):
            stop = as_scalar(elementwise.or_(after[BREAK], after[RETURN]))
            region.yields = (*self._flows(merge, head, after).values(), stop)
        results = tuple(map(_twin, inits))
        outside: dict[Expr, Expr] = dict(zip(inits, results))
        self.carried_tiles |= {outside[var] for var in inits if var in self.carried_tiles}
        builder.emit(Loop(index, count, region, tuple(inits), tuple(inits.values()), results))
        frame.names = {name: renamed(value, outside) for name, value in head.items()}
        return True

    def task(self, grid: Grid, body: Body) -> TaskId:
        builder, location, names = self.builder, self.builder.location, self.frame.names
        assigned: Names = {}

        def block(position: Value) -> None:
            assigned.clear()
            while True:
                region, after = self._run(start := names | assigned, lambda: body(position))
                changed = {name: _IN_BLOCK for name in after if after[name] is not start.get(name, UNSET)}
                changed.pop(CONTINUE, None)
                builder.location = location
                if BREAK in changed or RETURN in changed:
                    raise CompileError("a block cannot break or return", "use continue to end this block early")
                stale = [name for name in changed if not isinstance(start.get(name, _IN_BLOCK), Unusable)]
                assigned.update(changed)
                if not stale or all(count.value == 1 for count in grid.counts):
                    break  # otherwise once more, in case a block reads what an earlier one would have set
            builder.regions[-1].body += region.body

        task = tasks.start(grid, block)
        self.frame.names = names | assigned
        return task

    def scope(self, scope: Scope, body: Body) -> None:
        builder, location, outer = self.builder, self.builder.location, self.builder.regions[-1]
        with scope.open() as value:
            region = builder.regions[-1]
            with self._iteration():
                body(value)
            builder.location = location
            if not self.is_staying():
                raise CompileError("break and return cannot leave this scope", "put the rest of its body under an if")
        inner = defined(region.body) if region is not outer else set()
        for name, held in self.frame.names.items() if inner else ():
            exprs = (leaf.expr if isinstance(leaf, Array) else leaf for leaf in leaves(held))
            if any(isinstance(expr, Expr) and not inner.isdisjoint(expr.free) for expr in exprs):
                self.frame.names[name] = _IN_SCOPE


def _twin(var: Var) -> Var:
    if isinstance(var, Buffer):
        return Buffer("r", var.dtype, var.shape)
    return Var("r", var.dtype, (), var.lo, var.hi)


def usable(value: Value, name: str, location: Location | None = None) -> Value:
    if value is PENDING:
        raise PendingError(f"{name} {value.reason}", value.hint, location)
    if isinstance(value, Unusable):
        raise NotConstantError(f"{name} {value.reason}", value.hint, location)
    return value
