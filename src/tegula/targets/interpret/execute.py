"""Runs a function, with every check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tegula.ir.expr import Buffer, Expr
from tegula.ir.stmt import Function, Stmt
from tegula.targets.interpret import debugger, mixed, network, ranks, statements, tasks, views  # noqa: F401 - handlers
from tegula.targets.interpret.coroutines import Coroutine, complete
from tegula.targets.interpret.dependencies import Dependencies
from tegula.targets.interpret.order import Strand
from tegula.targets.interpret.runner import Run, Runner, Step
from tegula.targets.interpret.unwritten import Shadow
from tegula.types.errors import UninitializedError


def execute(function: Function, words: Sequence[float], tensors: Sequence[Any]) -> list[Any]:
    """Runs a function on the values of its record and an array for each parameter, and returns what it yields."""
    with np.errstate(all="ignore"):
        if (member := network.member_for(function)) is None:
            return complete(call(Runner(Run(function), Strand()), words, tensors))
        runner = Runner(Run(function), member.strand)
        runner.context[network.Member] = member
        runner.watched = {x: found for x, y in zip(function.params, tensors) if (found := member.section(y))}
        return member.complete(call(runner, words, tensors))


def call(runner: Runner, words: Sequence[float], tensors: Sequence[Any]) -> Coroutine[list[Any]]:
    """One call as a coroutine, so that several can run `together`, with histories that their runners share."""
    function = runner.run.function
    for word, value in zip(function.record, words, strict=True):
        runner.variables[word] = word.dtype.numpy.type(value)
    runner.variables.update(zip(function.params, tensors, strict=True))
    Dependencies.install(runner, function)
    yield from runner.region(function.body)
    if Dependencies in runner.context:
        runner.context[Dependencies].finish(runner.strand)
    for param in function.params:
        _require_sound(runner, runner.shadows.get(param), param.name)
    results = {position: _result(runner, expr) for position, expr in enumerate(function.body.yields) if expr}
    for position, shape in function.reshaped.items():
        results[position] = results[position].reshape([_result(runner, size) for size in shape])
    return list(results.values())


def _result(runner: Runner, expr: Expr) -> Any:
    if not isinstance(expr, Buffer):
        value, shadow, _ = Step(runner, Stmt()).hold(expr)
        _require_sound(runner, shadow, "the result")
        return value.item()
    _require_sound(runner, shadow := runner.shadows.get(expr), "the result")
    if shadow and shadow.written is not None and not shadow.written.all():
        written = shadow.written
        first = views.subscript(int(written.argmin()), written.shape)
        missing = f"{written.size - np.count_nonzero(written)} of its {written.size} elements, the first at {first}"
        hint = "write every element, start from tg.full, or return a slice of those that are written"
        raise UninitializedError(f"this tensor is returned, but nothing has written {missing}", hint, shadow.created)
    return runner.variables[expr]


def _require_sound(runner: Runner, shadow: Shadow | None, name: str) -> None:
    if shadow and shadow.marks is not None and shadow.marks.any():
        element = views.subscript(int(np.argmax(shadow.marks != 0)), shadow.marks.shape) if shadow.marks.ndim else ""
        raise runner.run.origins.error(shadow.marks, f"reaches {name}{' at ' * bool(element)}{element}")
