"""Finds the syntax tree of a Python function, and makes sure that it is the code that Python loaded."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import linecache
import warnings
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from tegula.types.errors import CompileError, Location

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_GENERIC = "annotated", "const", "final", "list", "mut", "optional", "owned", "sequence", "tuple", "union"


class Source(NamedTuple):
    """A function's definition, within the text of its file or cell."""

    file: str
    lines: list[str]
    tree: Definition

    def locate(self, node: Any, caller: Location | None = None) -> Location:
        return locate(self.file, self.lines, node, caller)


def locate(file: str, lines: list[str], node: Any, caller: Location | None = None) -> Location:
    text = lines[node.lineno - 1].rstrip()
    start, stop = node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else len(text.encode())
    if not text.isascii():  # the parser counts bytes
        start, stop = (len(text.encode()[:offset].decode()) for offset in (start, stop))
    return Location(file, node.lineno, start, stop - start, text, caller)


def annotated_names(tree: ast.AST) -> set[str]:
    """The names in annotations, which the code may hold only as text."""
    annotations = (getattr(node, "annotation", None) or getattr(node, "returns", None) for node in ast.walk(tree))
    return {name for annotation in annotations if annotation for name in _type_names(annotation)}


def _type_names(annotation: ast.expr) -> Iterator[str]:
    """Text stands for a type by itself and in a generic type, but not in a shape or as a key."""
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        with contextlib.suppress(SyntaxError, ValueError):
            yield from _type_names(ast.parse(annotation.value.strip(), mode="eval").body)
    for node in ast.walk(annotation):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).rpartition(".")[2].lower() in _GENERIC:
            items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            yield from (name for item in items if isinstance(item, ast.Constant) for name in _type_names(item))


_texts: dict[str, list[str]] = {}  # each file as it has been seen, newest first: it may be edited while Python runs
_sources: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, Source]] = weakref.WeakKeyDictionary()
_KEPT_VERSIONS = 8


def remember(function: FunctionType) -> None:
    """Reads the function's file now, and those of the functions that it names, before anyone can edit them."""
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    for each in function, *(value for value in named if isinstance(value, FunctionType)):
        file = each.__code__.co_filename
        linecache.checkcache(file)
        text = "".join(linecache.getlines(file, each.__globals__) or _interactive_lines(each.__code__))
        older = [version for version in _texts.get(file, ()) if version != text]
        _texts[file] = [text, *older][:_KEPT_VERSIONS] if text else older


def _interactive_lines(code: CodeType) -> list[str]:
    """Later releases of Python 3.13 keep the prompt's input by code object."""
    return getattr(linecache, "_getlines_from_code", lambda _: [])(code)


def source_of(function: FunctionType) -> Source:
    code = function.__code__
    if function not in _sources or _sources[function][0] is not code:
        remember(function)
        texts = _texts[code.co_filename]
        if not texts:
            hint = "define it in a file, a notebook, IPython or the prompt of Python 3.13; or register it in linecache"
            raise CompileError(f"Python kept no source for {function.__name__}, from {code.co_filename}", hint)
        found = next((source for text in texts for source in _matches(code, text)), None)
        if found is None:
            message = f"{code.co_filename} has changed since Python loaded {function.__name__} from it"
            raise CompileError(message, "reload the module, or restart Python")
        _sources[function] = code, found
    return _sources[function][1]


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[list[Definition], list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
            code = compile(module, "<tegula>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return [], []
    return list(_definitions(module)), list(_codes(code))


def _definitions(module: ast.Module) -> Iterator[Definition]:
    return (node for node in ast.walk(module) if isinstance(node, Definition))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _matches(code: CodeType, text: str) -> Iterator[Source]:
    definitions, codes = _parsed(text)
    twins = [other for other in codes if (other.co_name, other.co_firstlineno) == (code.co_name, code.co_firstlineno)]
    rewritten = any("@pytest_ar" in each.co_names for each in _codes(code))  # pytest recompiles `assert`
    if not any(rewritten or other == code or _essence(other) == _essence(code) for other in twins):
        return
    spans = [(line, column) for line, _, column, end in code.co_positions() if end]
    for tree in reversed(definitions):  # inner lambdas first
        if isinstance(tree, ast.Lambda):
            body = tree.body
            within = all((body.lineno, body.col_offset) <= at < (body.end_lineno, body.end_col_offset) for at in spans)
            same = code.co_name == "<lambda>" and tree.lineno == code.co_firstlineno and (within or len(twins) == 1)
        else:
            same = (
                tree.name == code.co_name
                and (tree.decorator_list[0] if tree.decorator_list else tree).lineno == code.co_firstlineno
            )
        if same:
            yield Source(code.co_filename, text.split("\n"), tree)


def _essence(code: CodeType) -> list[object]:
    """The names, constants and operators of some code: what stays when a cell is compiled a statement at a time."""
    telling = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare, dis.opmap["BINARY_OP"]}
    values = [step.argval for step in dis.get_instructions(code) if step.opcode in telling]
    return [_essence(value) if isinstance(value, CodeType) else repr(value) for value in values]
