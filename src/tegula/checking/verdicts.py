"""Finds the functions of a file, and keeps the errors that do not depend on what had to be guessed."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, GenericAlias
from typing import Any, NamedTuple

from tegula.checking.files import Problem, loaded
from tegula.checking.guesses import Guess, Guessed, Inventor
from tegula.checking.tolerance import Usage, errors_of
from tegula.frontend.program import Program, annotations_of
from tegula.frontend.source import source_of
from tegula.types.annotations import has_fields
from tegula.types.dtypes import DType, bf16, f16, f32, i64, u8
from tegula.types.errors import ArgumentError, BorrowError, BoundsError, CompileError, DTypeError, Error, ShapeError

_TYPES = (2, f32), (1, f16), (3, i64), (4, u8), (0, bf16)
_UNITS = 128, 120
_KINDS = ArgumentError, BorrowError, BoundsError, DTypeError, ShapeError


class Report(NamedTuple):
    functions: int
    problems: list[Problem]


class _AnyProgram(Program):
    """Plain Python may be async, or take `**keywords`."""

    REFUSED = 0


class _Subject(NamedTuple):
    """A function that is not `decorated` may be plain Python, so it is no error if it does not compile."""

    program: Program
    decorated: bool


def check_files(paths: Iterable[Path]) -> Report:
    """Every problem once, in the order of the source."""
    count, found = 0, dict[object, Problem]()
    for path in paths:
        with loaded(path) as (names, problems):
            subjects, usage = list(dict.fromkeys(_subjects(names, str(path), None, problems))), Usage()
            verdicts = {subject: _problems(subject, usage) for subject in subjects}
            for subject, verdict in verdicts.items():  # a function is judged as its callers use it
                if verdict and subject.program.function not in usage.on_tiles:
                    problems += _problems(subject, usage) if subject.program.function in usage.in_blocks else verdict
        count += len(subjects)
        for problem in sorted(problems, key=lambda problem: (problem.place, _is_from_a_call(problem))):
            found.setdefault((problem.place, problem.kind), problem)
    return Report(count, list(found.values()))


def _is_from_a_call(problem: Problem) -> bool:
    return bool(problem.error.location and problem.error.location.caller)


def _subjects(names: Any, file: str, owner: type | None, problems: list[Problem]) -> Iterator[_Subject]:
    for value in list(names.values()):
        if isinstance(value, type):
            if owner is None and value.__module__ == names["__name__"]:
                yield from _subjects(vars(value), file, value, problems)
            continue
        function, decorated = value, False
        while callable(wrapped := getattr(function, "__wrapped__", None)) and wrapped is not function:
            function, decorated = wrapped, decorated or isinstance(getattr(function, "program", None), Program)
        if not isinstance(function, FunctionType) or function.__code__.co_filename != file:
            continue
        try:
            annotations = annotations_of(function)
            if decorated or annotations:
                program = _AnyProgram(function, {}, None if decorated else annotations)
                if has_fields(owner) and not isinstance(value, staticmethod | classmethod):
                    program.annotations.setdefault(next(iter(program.signature.parameters), ""), owner)
                yield _Subject(program, decorated)
        except CompileError:
            continue  # its source or its annotations cannot be had
        except Error as error:
            error.location = error.location or (source := source_of(function)).locate(source.tree)
            problems.append(Problem(type(error).__name__, error))


def _problems(subject: _Subject, usage: Usage) -> list[Problem]:
    """A borrow error depends on no guess. Any other must come up alike for the dtypes and ranks that are open."""
    first, guessed = _for_types(subject, usage, *_TYPES[0])
    if not guessed & (Guessed.DTYPE | Guessed.RANK):
        return first
    attempts = [first, *(_for_types(subject, usage, *types)[0] for types in _TYPES[1:])]
    votes: dict[object, list[Problem]] = collections.defaultdict(list)
    for problems, (_, dtype) in zip(attempts, _TYPES):
        for problem in problems:
            if isinstance(problem.error, ShapeError) and Guessed.DTYPE in guessed:
                problem.error.message = problem.error.message.replace(f" {dtype} ", " ")
            votes[problem.place, problem.error.message].append(problem)
    needed = {BorrowError: 1, ShapeError: len(_TYPES) if Guessed.RANK in guessed else 2}
    return [alike[0] for alike in votes.values() if len(alike) >= needed.get(type(alike[0].error), len(_TYPES))]


def _for_types(subject: _Subject, usage: Usage, rank: int, dtype: DType) -> tuple[list[Problem], Guessed]:
    """The problems that other sizes confirm. For those, a check fails only if it still does once its loop is whole."""
    first, guessed = _attempt(subject, usage, Guess(rank, dtype, _UNITS[0]), at_once=True)
    if not first and Guessed.CONSTANT not in guessed:
        return [], guessed
    second, _ = _attempt(subject, usage, Guess(rank, dtype, _UNITS[1]), at_once=False)

    def key(problem: Problem) -> object:
        return problem.place, problem.kind, Guessed.CONSTANT in guessed and problem.error.message

    confirmed = set(map(key, second))
    kept = [problem for problem in first if key(problem) in confirmed or isinstance(problem.error, BorrowError)]
    kept += [problem for problem in second if isinstance(problem.error, BorrowError)]
    return list({(problem.place, problem.kind): problem for problem in reversed(kept)}.values()), guessed


def _attempt(subject: _Subject, usage: Usage, guess: Guess, at_once: bool) -> tuple[list[Problem], Guessed]:
    program, inventor, values = subject.program, Inventor(guess), {}
    try:
        for name, parameter in program.signature.parameters.items():
            annotation = program.annotations.get(name)
            if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
                annotation = GenericAlias(tuple, (annotation, ...))
            values[name] = inventor.argument(parameter, annotation)
        with inventor.job():
            errors = errors_of(program, values, usage, at_once)
    except CompileError as error:
        errors = [error]
    kinds = (*_KINDS, CompileError) if subject.decorated else _KINDS
    for each in errors:
        each.location = each.location or program.location
    return [Problem(_kind(each), each) for each in errors if isinstance(each, kinds)], inventor.guessed


def _kind(error: Error) -> str:
    return "CompileError" if isinstance(error, CompileError) else type(error).__name__
