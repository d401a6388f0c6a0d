"""Loads a file for checking: its imports and definitions run, and of the rest only what they need."""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from tegula.checking.tolerance import UNKNOWN
from tegula.frontend.source import annotated_names, locate
from tegula.types.errors import Error, Location

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_IMPORTS = ast.Import, ast.ImportFrom


class Problem(NamedTuple):
    """An error, and the name of its kind, which need not be one of Tegula's."""

    kind: str
    error: Error

    @property
    def place(self) -> tuple[str, int, int]:
        where = self.error.location
        return ("", 0, 0) if where is None else (os.path.realpath(where.file), where.line, where.column)

    def __str__(self) -> str:
        return str(Error(f"{self.kind}: {self.error.message}", self.error.hint, self.error.location))


class _Statement(NamedTuple):
    node: ast.stmt
    code: CodeType
    binds: set[str]
    changes: set[str]  # the names whose items or attributes it sets, or whose methods it calls
    reads: set[str]


@contextlib.contextmanager
def loaded(path: Path) -> Iterator[tuple[dict[str, Any], list[Problem]]]:
    """The file's names, and what went wrong in getting them. Meanwhile it can import its neighbours."""
    root, package = path.resolve().parent, list[str]()
    while (root / "__init__.py").is_file() and root != root.parent:
        root, package = root.parent, [root.name, *package]
    name = ".".join(package if path.stem == "__init__" else [*package, path.stem])
    is_taken = name in (*sys.modules, "__main__") or (package and path.stem != "__init__")  # its package may import it
    module = ModuleType(f"{name}_checked" if is_taken else name)
    module.__file__, module.__package__ = str(path), ".".join(package)
    search, known = list(sys.path), {name.partition(".")[0] for name in sys.modules}
    sys.path.insert(0, str(root))
    if path.stem == "__init__":
        module.__path__ = [str(path.parent)]
    sys.modules[module.__name__] = module
    try:
        yield vars(module), _run(path, vars(module))
    finally:
        sys.path[:] = search
        sys.modules.pop(module.__name__, None)
        for name in list(sys.modules):  # the next file's neighbours may have the same names
            top = name.partition(".")[0]
            if top not in known and ((root / f"{top}.py").is_file() or (root / top / "__init__.py").is_file()):
                del sys.modules[name]


def _run(path: Path, names: dict[str, Any]) -> list[Problem]:
    file, start = str(path), Location(str(path), 1, 0, 1, "")
    try:
        data = path.read_bytes()
        compile(data, file, "exec", dont_inherit=True)
        text = importlib.util.decode_source(data)
    except SyntaxError as error:
        column, line = max((error.offset or 1) - 1, 0), (error.text or "").rstrip()
        return [Problem("SyntaxError", Error(error.msg, None, Location(file, error.lineno or 1, column, 1, line)))]
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        return [Problem(type(error).__name__, Error(f"cannot read the file: {error}", None, start))]
    problems, missing = [], set[str]()
    for statement in _needed(_statements(ast.parse(text), file)):
        try:
            exec(statement.code, names)
        except (Exception, SystemExit) as error:
            if not any(f"name '{name}' is not defined" in str(error) for name in missing):
                problems.append(_problem(error, statement.node, file, text.split("\n")))
            missing |= statement.binds
    names.update(dict.fromkeys(missing - names.keys(), UNKNOWN))
    return problems


def _problem(error: BaseException, statement: ast.stmt, file: str, lines: list[str]) -> Problem:
    """An exception, at the last expression of this file that it passed through."""
    frame = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file][-1]
    span = SimpleNamespace(
        lineno=frame.lineno, col_offset=frame.colno, end_lineno=frame.end_lineno, end_col_offset=frame.end_colno
    )
    where = locate(file, lines, statement if frame.colno is None else span)
    if isinstance(error, Error):
        return Problem(type(error).__name__, Error(error.message, error.hint, error.location or where))
    return Problem(type(error).__name__, Error(str(error), None, where))


def _statements(module: ast.Module, file: str) -> list[_Statement]:
    futures = [node for node in module.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    flags = sum({getattr(__future__, alias.name).compiler_flag for node in futures for alias in node.names})
    statements = []
    for node in module.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            continue
        code = compile(ast.Module([node], []), file, "exec", flags, dont_inherit=True)
        binds = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"}
        statements.append(_Statement(node, code, binds, _changed(node), _globals(code) | annotated_names(node)))
    return statements


def _globals(code: CodeType) -> set[str]:
    found = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    return found.union(*(_globals(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _changed(statement: ast.stmt) -> set[str]:
    found = set()
    for node in () if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
        target = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else node
        if isinstance(target, ast.Attribute | ast.Subscript) and (target is not node or type(target.ctx) is ast.Store):
            found.add(ast.unparse(target).replace("[", ".").partition(".")[0])
        if isinstance(node, ast.Attribute) and ast.unparse(node) in ("sys.path", "os.environ"):
            found.add("")  # which imports depend on
    return found


def _needed(statements: list[_Statement]) -> list[_Statement]:
    """Imports, definitions, and whatever sets a name that these read, directly or not."""
    chosen = [any(isinstance(node, (*_IMPORTS, *_DEFINITIONS)) for node in ast.walk(each.node)) for each in statements]
    defined = set().union(*(each.binds for each, is_chosen in zip(statements, chosen) if is_chosen))
    last_import = max((at for at, each in enumerate(statements) if isinstance(each.node, _IMPORTS)), default=0)
    chosen = [chosen[at] or (at < last_import and "" in each.changes) for at, each in enumerate(statements)]
    while True:
        wanted = set().union(*(each.reads for each, is_chosen in zip(statements, chosen) if is_chosen))
        now = [
            is_chosen or bool(wanted & (each.binds | (each.changes - defined)))
            for each, is_chosen in zip(statements, chosen)
        ]
        if now == chosen:
            return [each for each, is_chosen in zip(statements, chosen) if is_chosen]
        chosen = now
