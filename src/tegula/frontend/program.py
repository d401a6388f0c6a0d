"""A Python function that is to be compiled."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from tegula.frontend.source import remember, source_of
from tegula.types.errors import ArgumentError, CompileError, Location


class Program:
    """A function's source, signature and annotations, as they are when it is decorated."""

    def __init__(self, function: Any, scope: Mapping[str, Any]) -> None:
        """`scope` holds the local names that annotations in strings may use."""
        if not isinstance(function, FunctionType):
            raise ArgumentError(f"tg.jit takes a Python function, not {type(function).__name__}")
        if function.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_VARKEYWORDS):
            raise CompileError(f"{function.__name__} is async or takes **keywords", "use def, and name each parameter")
        self.function = function
        self.signature = inspect.signature(function, follow_wrapped=False)
        remember(function)
        try:
            self.annotations = inspect.get_annotations(function, locals=dict(scope), eval_str=True)
        except (NameError, AttributeError, SyntaxError) as error:
            message = f"cannot read the annotations of {function.__name__}: {error}"
            raise CompileError(message, "define the name before the function", self.location) from None

    @property
    def location(self) -> Location:
        """The line of the `def`."""
        source = source_of(self.function)
        return source.locate(source.tree)
