"""A Python function that is to be compiled."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from tegula.catalog.values import OPERATORS
from tegula.frontend.source import Definition, remember, source_of
from tegula.types.annotations import is_about_tensors, resolved
from tegula.types.errors import ArgumentError, CompileError, Error, Location


class Program:
    """A function's source, signature and annotations, as they are when it is decorated."""

    REFUSED = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_VARKEYWORDS

    def __init__(self, function: Any, scope: Mapping[str, Any], annotations: dict[str, Any] | None = None) -> None:
        """`scope` holds the local names that annotations in strings may use, unless the `annotations` are given."""
        if not isinstance(function, FunctionType):
            raise ArgumentError(f"tg.jit takes a Python function, not {type(function).__name__}")
        if function in OPERATORS:
            hint = f"call it in one: tg.jit(lambda x: tg.{function.__name__}(x))"
            raise ArgumentError("tg.jit takes a Python function, not an operator", hint)
        if function.__code__.co_flags & self.REFUSED:
            raise CompileError(f"{function.__name__} is async or takes **keywords", "use def, and name each parameter")
        self.function = function
        self.signature = inspect.signature(function, follow_wrapped=False)
        remember(function)
        try:
            self.annotations = annotations or all_annotations(function, scope)
        except Error as error:
            error.location = self.location
            raise
        except (NameError, AttributeError, SyntaxError) as error:
            message = f"cannot read the annotations of {function.__name__}: {error}"
            raise CompileError(message, "define the name before the function", self.location) from None

    @property
    def location(self) -> Location:
        """The line of the `def`."""
        source = source_of(self.function)
        return source.locate(source.tree)


def all_annotations(function: Any, scope: Mapping[str, Any]) -> dict[str, Any]:
    """A function's annotations, which must all be defined."""
    written = inspect.get_annotations(function, locals=dict(scope), eval_str=True)
    return {name: resolved(each, getattr(function, "__globals__", {}), scope) for name, each in written.items()}


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The values that a function closes over, as far as they are set."""
    scope = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the cell is empty
            scope[name] = cell.cell_contents
    return scope


def evaluated(function: FunctionType, annotation: Any) -> Any:
    """An annotation that may be text. It is `None` if it uses names that only a type checker has."""
    scope = closure_of(function)
    try:
        value = eval(annotation, function.__globals__, scope) if isinstance(annotation, str) else annotation
        return resolved(value, function.__globals__, scope)
    except Error:
        raise
    except (NameError, AttributeError, SyntaxError, TypeError):
        return None


def annotations_of(function: FunctionType, nested: Definition | None = None) -> dict[str, Any]:
    """The annotations of a plain helper, or of a function `nested` in it, if any of them is about tensors.

    Without one, it may be a formula for floats that serves tiles just as well.
    """
    written = function.__annotations__ if nested is None else _written(nested)
    annotations = {name: evaluated(function, annotation) for name, annotation in written.items()}
    return annotations if any(map(is_about_tensors, annotations.values())) else {}


@functools.lru_cache(maxsize=256)
def _written(tree: Definition) -> dict[str, str]:
    parameters = {node.arg: node.annotation for node in ast.iter_child_nodes(tree.args) if isinstance(node, ast.arg)}
    nodes = parameters | {"return": getattr(tree, "returns", None)}
    return {name: ast.unparse(node) for name, node in nodes.items() if node is not None}
