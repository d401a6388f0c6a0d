"""A front end that goes on after an error.

The names that a failed statement would have set become `UNKNOWN`, and what reads one fails in silence. So an error
is never reported only because of an earlier one. The parts of a failed statement that were not reached are then checked
by themselves: the arguments of a call that only Python can make, say, or the body of a `try`.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

from tegula.catalog import tasks
from tegula.catalog.blocks import Block
from tegula.catalog.spaces import Mem
from tegula.catalog.values import Array, Value
from tegula.checking.sizes import StrictBuilder
from tegula.frontend.aliases import check_aliases
from tegula.frontend.arguments import Arguments
from tegula.frontend.calls import Evaluator
from tegula.frontend.flow import RETURN, VALUE, usable
from tegula.frontend.objects import Frame, LocalList, Unusable, leaves
from tegula.frontend.ownership import misuses
from tegula.frontend.patterns import ConstPattern, Pattern, TensorInfo
from tegula.frontend.program import Program
from tegula.frontend.source import Definition, Source, source_of
from tegula.frontend.trace import certain_failures, read_parameters
from tegula.ir.expr import Expr
from tegula.ir.stmt import Function
from tegula.runtime import tensors
from tegula.types import limits
from tegula.types.annotations import Declared, Passing
from tegula.types.errors import BorrowError, CompileError, Error, NotConstantError
from tegula.types.traits import TensorTrait, TPosition

UNKNOWN = Unusable("is not known", "annotate it, or correct the error that comes first")
_CLOSED = Definition | ast.ClassDef | ast.Match | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
"""These have names of their own."""
_GUARDING = ast.BoolOp | ast.IfExp | ast.Assert


@dataclasses.dataclass
class Usage:
    """How the functions that have been inlined were called."""

    in_blocks: set[FunctionType] = dataclasses.field(default_factory=set)
    on_tiles: set[FunctionType] = dataclasses.field(default_factory=set)


def errors_of(program: Program, values: Mapping[str, Any], usage: Usage, at_once: bool) -> list[Error]:
    """The errors of one call. Unless a check that is certain to fail does so `at_once`, its statement goes on."""
    builder = StrictBuilder(at_once)
    evaluator = _Evaluator(builder, arguments := _Arguments(builder), usage)

    def call(_: Value = None) -> None:
        evaluator.inline(program.function, source_of(program.function), names, program.annotations, arguments.sizes)

    with builder.active():
        try:
            names, _ = read_parameters(program, values, arguments)
            names |= dict.fromkeys(values.keys() - names.keys(), UNKNOWN)
            tasks.start(tasks.spmd(2), call) if program.function in usage.in_blocks else call()
            record, params = tuple(arguments.record), tuple(arguments.params)
            function = Function("", record, params, builder.regions[0], builder.assumptions)
            check_aliases(function, evaluator.carried_tiles, builder.read_only)
        except RecursionError:
            evaluator.note(CompileError("the function nests too deeply to compile", None, program.location))
        except Error as error:
            error.location = error.location or builder.location
            evaluator.note(error)
        doomed = certain_failures(arguments) if builder.is_plausible else ()
        return [*evaluator.errors, *doomed, *misuses(builder.regions[0], arguments.borrowed)]


class _Arguments(Arguments):
    def __init__(self, builder: StrictBuilder) -> None:
        super().__init__(builder, lambda x: x if isinstance(x, TensorInfo) else tensors.describe_example(x))
        self.symbols = builder.symbols

    def read(
        self, name: str, value: Any, annotation: Any, passing: Passing | None = Passing.READ, depth: int = 0
    ) -> tuple[Value, Pattern]:
        if value is UNKNOWN:
            return usable(value, name) if passing is None else value, ConstPattern(value)
        return super().read(name, value, annotation, passing, depth)

    def _tensor(self, name: str, info: TensorInfo, wanted: Declared, passing: Passing | None) -> tuple[Array, Pattern]:
        """A helper may take a `LocalTensor`."""
        if (trait := wanted.trait) is None or trait.position.space is None:
            return super()._tensor(name, info, wanted, passing)
        outside = wanted._replace(trait=TensorTrait(trait.LiteType, TPosition.GM, trait.layout))
        x, pattern = super()._tensor(name, info, outside, passing)
        return dataclasses.replace(x, space=Mem[trait.position.space]), pattern


class _Evaluator(Evaluator):
    builder: StrictBuilder

    def __init__(self, builder: StrictBuilder, arguments: Arguments, usage: Usage) -> None:
        super().__init__(builder, arguments)
        self.errors: list[Error] = []
        self._usage = usage
        self._failures = 0
        self._may_have_returned: set[Frame] = set()
        self._visits: list[tuple[ast.AST, bool]] = []

    def note(self, error: Error) -> None:
        follows = isinstance(error, NotConstantError) and (self._failures or error.hint is UNKNOWN.hint)
        if not follows and (self.builder.is_plausible or isinstance(error, BorrowError)):
            self.errors.append(error)
        self._failures += 1

    def visit(self, node: ast.AST) -> Value:
        frame, since, failures = self.frame, len(self._visits), self._failures
        self._visits.append((node, False))
        try:
            value = super().visit(node)
        except Error as error:
            if not isinstance(node, ast.stmt) or self._is_for_an_outer_statement(error):
                raise
            if not hasattr(node, "body") or self._failures == failures:  # or else it lacks some of its statements
                self.note(error)
            self._look_inside(node, dict(self._visits[since:]))
            frame.names.update(dict.fromkeys(_spoiled(node, frame), UNKNOWN))
            if isinstance(node, ast.Return):
                frame.names.update({RETURN: True, VALUE: UNKNOWN})
            elif any(isinstance(part, ast.Return) for part in ast.walk(node)):
                self._may_have_returned.add(frame)
            return None
        self._visits[since] = node, True
        return value

    def _is_for_an_outer_statement(self, error: Error) -> bool:
        """A loop may yet be unrolled, or a block with pipes be evaluated again."""
        may_unroll = isinstance(error, NotConstantError) and error.hint is not UNKNOWN.hint
        may_wait = isinstance(block := self.builder.block, Block) and block.may_learn_more(error)
        return (may_unroll and len(self.builder.regions) > 1) or may_wait or self.steps > limits.STEPS

    def _look_inside(self, node: ast.AST, visits: dict[ast.AST, bool]) -> None:
        """`visits` tells which parts of a node that failed were reached, and whether they passed."""
        parts = [] if isinstance(node, _CLOSED) else list(ast.iter_child_nodes(node))
        for part in parts:
            if isinstance(part, ast.stmt) or visits.get(part) or (part not in visits and isinstance(node, _GUARDING)):
                continue
            if part in visits or not _has_value(part):
                self._look_inside(part, visits)
            else:
                self._apart(node, functools.partial(self._value_of, part))
        if parts and not any(isinstance(part, ast.stmt) and part in visits for part in parts):
            for block in filter(None, (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))):
                if isinstance(block, list):
                    self._apart(node, functools.partial(self.block, block))

    def _value_of(self, node: ast.AST) -> None:
        since = len(self._visits)
        try:
            self.visit(node)
        except Error as error:
            self.note(error)
            self._look_inside(node, dict(self._visits[since:]))

    def _apart(self, node: ast.AST, evaluate: Callable[[], object]) -> None:
        """Checks a part of `node` that may never run, and may be plain Python or a task's body."""
        frame, names, known = self.frame, dict(self.frame.names), len(self.errors)
        heads = (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt))
        frame.names.update({name: UNKNOWN for head in heads for name in _spoiled(head, frame)})
        with self.builder.region(), contextlib.suppress(Error):
            evaluate()
        frame.names.clear()
        frame.names.update(names)
        self.errors[known:] = [error for error in self.errors[known:] if not isinstance(error, CompileError)]

    def Await(self, node: ast.Await) -> Value:
        return self.visit(node.value)

    def returning(self, value: Value) -> Value:
        if self.frame not in self._may_have_returned:
            return super().returning(value)
        if value is not None:
            super().returning(value)
        return UNKNOWN

    def inline(
        self,
        function: FunctionType,
        source: Source,
        names: dict[str, Value],
        annotations: dict[str, Any],
        sizes: dict[str, Expr],
        parent: Frame | None = None,
    ) -> Value:
        if parent is None and self.builder.task is not None:
            self._usage.in_blocks.add(function)
        if parent is None and any(isinstance(x, Array) and x.is_tile for x in leaves(list(names.values()))):
            self._usage.on_tiles.add(function)
        return super().inline(function, source, names, annotations, sizes, parent)


def _has_value(node: ast.AST) -> bool:
    is_place = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    return isinstance(node, ast.expr) and not is_place and not isinstance(node, ast.Starred | ast.FormattedValue)


def _spoiled(statement: ast.AST, frame: Frame) -> Iterator[str]:
    """The names that a statement might have set, and the lists that it might have changed."""
    written_into = statement.target if isinstance(statement, ast.AugAssign) else None
    loops = (node for node in ast.walk(statement) if isinstance(node, ast.comprehension))
    own = {name for loop in loops for name in ast.walk(loop.target)}
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and node.id not in frame.mutable and node not in own:
            value = frame.names.get(node.id)
            stays = node is written_into and isinstance(value, Array)
            if isinstance(value, LocalList) or (isinstance(node.ctx, ast.Store) and not stays):
                yield node.id
