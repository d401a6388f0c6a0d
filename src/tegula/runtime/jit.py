"""The `jit` decorator."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from tegula.frontend.program import Program
from tegula.types.annotations import Const
from tegula.types.errors import ArgumentError, LoweringError

TARGETS = ("cpu", "cuda", "interpret")


def jit(function: Callable[..., Any]) -> Jitted:
    """Compiles `function` when it is first called, and again for arguments that the code so far does not serve."""
    program = function.program if isinstance(function, Jitted) else Program(function, sys._getframe(1).f_locals)
    return Jitted(program)


class Jitted:
    """A function that runs as compiled code."""

    # A slot, so that a call goes straight to the native binder, with no Python frame.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(self, program: Program, target: str | None = None, arch: str | None = None) -> None:
        functools.update_wrapper(self, program.function)
        self.program, self._target, self._arch = program, target, arch
        self.__call__ = self._interpret
        self.compilations = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not (dataclasses.is_dataclass(instance) or isinstance(instance, tuple)):
            self.program.annotations.setdefault(next(iter(self.program.signature.parameters), ""), Const[object])
        return MethodType(self, instance)

    def on(self, target: str, arch: str | None = None) -> Jitted:
        """The same function, on one target."""
        if target not in TARGETS:
            raise LoweringError(f"{target!r} is not a target", f"use one of: {' '.join(TARGETS)}")
        return Jitted(self.program, target, arch)

    def _values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            given = self.program.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.program.function.__name__}: {error}", None, self.program.location) from None
        given.apply_defaults()
        return given.arguments

    def _interpret(self, /, *args: Any, **kwargs: Any) -> Any:
        from tegula.runtime.calls import interpret

        if (self._target or os.environ.get("TEGULA_TARGET") or "interpret") != "interpret":
            raise LoweringError("only the interpret target runs code so far")
        return interpret(self.program, self._values(args, kwargs))
