"""Calls: of operators, of Python's own functions, and of helpers, which are inlined."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Hashable
from types import FunctionType, GenericAlias, MethodType
from typing import Any, cast

from tegula import catalog
from tegula.catalog.values import OPERATORS, Value, as_dtype, describe
from tegula.frontend import breakpoints, formulas, methods, python_builtins, spellings
from tegula.frontend.arguments import Arguments
from tegula.frontend.contracts import Contract, mapped
from tegula.frontend.expressions import is_shipped
from tegula.frontend.externs import call_extern
from tegula.frontend.flow import RETURN, STAYING, VALUE, usable
from tegula.frontend.foreign import INSTRUCTIONS, Checker, PluginOperator, make_tensor
from tegula.frontend.loans import Loans
from tegula.frontend.objects import Closure, Frame, Method, Record, class_of
from tegula.frontend.operators import is_constant
from tegula.frontend.program import Program, annotations_of, evaluated
from tegula.frontend.source import Definition, Source, source_of
from tegula.frontend.statements import Statements
from tegula.frontend.traits import created
from tegula.ir.builder import Builder
from tegula.ir.expr import Expr
from tegula.types import limits
from tegula.types.annotations import Passing, Shape, declared, has_fields, is_about_tensors
from tegula.types.dtypes import DType
from tegula.types.errors import ArgumentError, CompileError, Location, NotConstantError
from tegula.types.traits import Layout, TensorTrait, make_tensor_trait

_LIBRARIES = {"numpy", "torch", "jax", "scipy", "cupy", "tegula"}
_TYPE_MAKERS = Layout, Shape, TensorTrait, make_tensor_trait


class _Hidden(Source):
    """The source of a stand-in for one of Python's functions. What happens in it happens at its call."""

    def locate(self, node: Any, caller: Location | None = None) -> Location:
        return caller or super().locate(node)


class Evaluator(Statements):
    """Evaluates a function's body."""

    def __init__(self, builder: Builder, arguments: Arguments) -> None:
        super().__init__(builder, arguments)
        builder.call = self.call
        self._contracts: list[tuple[Any, dict[str, Expr]]] = []  # each open call's result type, and its named sizes

    def call(self, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
        if isinstance(function, Method):
            if isinstance(function.receiver, Record | tuple):
                return self.call(function.function, [function.receiver, *args], kwargs)
            kwargs = methods.keywords(function, args, kwargs)
            return _checked(function.function, [function.receiver, *args], kwargs, function.name)
        if isinstance(function, MethodType):
            receiver = self.arguments.capture(function, "__self__", False, "self")
            return self.call(function.__func__, [receiver, *args], kwargs)
        if isinstance(function, functools.partial):
            fixed = self.arguments.capture(function, "args", False, "args")
            named = {key: self.arguments.capture(function.keywords, key, True, key) for key in function.keywords}
            return self.call(function.func, [*fixed, *args], named | kwargs)
        if isinstance(function, Closure):
            names = _bind(function.source, args, kwargs, function.defaults.__getitem__)
            outer, source = function.frame.function, function.source
            return self._lend(outer, source, names, annotations_of(outer, source.tree), function.frame)
        if isinstance(program := getattr(function, "program", None), Program):
            return self._helper(program.function, program.annotations, args, kwargs)
        if (value := self._typed(function, args, kwargs)) is not NotImplemented:
            return value
        method = inspect.getattr_static(cls := class_of(function), "__call__", None)
        if isinstance(method, FunctionType) and not _is_library(method.__module__ or ""):
            return self.call(self.arguments.capture(cls, "__call__", False, "__call__"), [function, *args], kwargs)
        if not callable(function):
            hint = "convert with tg.cast(x, dtype)" if isinstance(function, DType) else None
            raise CompileError(f"cannot call {describe(function)}", hint)
        module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", describe(function))
        if isinstance(function, FunctionType) and (function in OPERATORS or function in INSTRUCTIONS):
            return _checked(function, args, kwargs)
        if function is DType:
            return _checked(as_dtype, args, kwargs, name)
        if function is breakpoint:
            breakpoints.stop(self.frame, args, kwargs)
            return None
        if (value := self._standard(function, name, args, kwargs)) is not NotImplemented:
            return value
        if not _is_library(module):
            if has_fields(function):
                return self._construct(function, args, kwargs)
            if isinstance(function, FunctionType):
                return self._helper(function, annotations_of(function), args, kwargs)
        hint = spellings.hint(name) or "use Tegula's operators, or compute it outside and pass the result in"
        raise CompileError(f"compiled code cannot call {name}", hint)

    def _standard(self, function: Value, name: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
        """A call of a function of Python's library that has a meaning here; `NotImplemented` for any other."""
        module = getattr(function, "__module__", None) or ""
        if name in ("finfo", "iinfo") and module.partition(".")[0] in ("numpy", "torch", "ml_dtypes"):
            return _checked(python_builtins.limits_of, args, kwargs, name)
        if module not in ("builtins", "math", "itertools", "_functools") or not isinstance(function, Hashable):
            return NotImplemented
        if (value := python_builtins.on_constants(function, args, kwargs)) is not NotImplemented:
            return value
        if function in python_builtins.FUNCTIONS:
            return _checked(python_builtins.FUNCTIONS[function], args, kwargs, name)
        if function in formulas.FORMULAS:
            return self._helper(cast(FunctionType, formulas.FORMULAS[function]), {}, args, kwargs)
        if module == "math":
            message = f"the arguments of math.{name} must be known at compile time"
            raise NotConstantError(message, "pass them as tg.Const parameters, or compute it outside")
        return NotImplemented

    def _typed(self, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
        """A call that makes, checks or declares a type; `NotImplemented` for any other."""
        if isinstance(function, PluginOperator):
            return call_extern(self.arguments, function, args, kwargs)
        if isinstance(function, Checker):
            return _checked(lambda value: self._conform("the value", value, function.wanted()), args, kwargs, "check")
        if function is make_tensor:
            return _checked(self._make_tensor, args, kwargs)
        if (trait := declared(function).trait) is not None:
            return _checked(self._make_tensor, [trait, *args], kwargs)
        if any(function is maker for maker in _TYPE_MAKERS):
            if not is_constant([*args, *kwargs.values()]):
                message = f"the arguments of {function.__name__} must be known at compile time"
                raise NotConstantError(message, "pass them as tg.Const parameters")
            return _checked(function, args, kwargs)
        return NotImplemented

    def _make_tensor(self, trait: Value, storage: Value = None) -> Value:
        return created(self.arguments.symbols, trait, storage)

    def _conform(self, name: str, value: Value, annotation: Any) -> Value:
        """Checks a value in a function's body, where the names of sizes mean what they do in its signature."""
        return mapped(Contract(self.arguments.symbols, self._contracts[-1][1]).argument, name, value, annotation)

    def AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            value, annotation = self.visit(node.value), evaluated(self.frame.function, ast.unparse(node.annotation))
            name = ast.unparse(node.target)
            self.assign(node.target, self._conform(name, value, annotation) if is_about_tensors(annotation) else value)

    def _construct(self, cls: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
        """An instance of a named tuple or a dataclass."""
        signature, is_tuple = _signature(cls), hasattr(cls, "_fields")
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(f"{cls.__name__}: {error}") from None
        fields = () if is_tuple else dataclasses.fields(cls)
        names = list(cls._fields) if is_tuple else [field.name for field in fields]
        made_anew = {field.name for field in fields if field.default_factory is not dataclasses.MISSING}
        is_plain = names == list(signature.parameters) and not hasattr(cls, "__post_init__")
        if not is_plain or not given.keys() >= made_anew:
            hint = "give every field a value, in a dataclass without __post_init__"
            raise CompileError(f"compiled code cannot run the initialiser of {cls.__name__}", hint)
        capture = self.arguments.capture
        values = [
            given[name] if name in given else capture(signature.parameters[name], "default", False, name)
            for name in names
        ]
        return cls._make(values) if is_tuple else Record(cls, dict(zip(names, values)))

    def _helper(
        self, function: FunctionType, annotations: dict[str, Any], args: list[Value], kwargs: dict[str, Value]
    ) -> Value:
        capture, source = self.capturing(function), source_of(function)
        source = _Hidden(*source) if function.__module__ == formulas.__name__ else source
        capture(function, "__code__", False, function.__name__)

        def default(name: str) -> Value:
            if name in (function.__kwdefaults__ or ()):
                return capture(function.__kwdefaults__, name, True, name)
            positional = function.__code__.co_varnames[: function.__code__.co_argcount]
            values = capture(function, "__defaults__", False, name) or ()
            return dict(zip(reversed(positional), reversed(values)))[name]

        return self._lend(function, source, _bind(source, args, kwargs, default), annotations)

    def _lend(
        self,
        function: FunctionType,
        source: Source,
        names: dict[str, Value],
        annotations: dict[str, Any],
        parent: Frame | None = None,
    ) -> Value:
        """Holds the arguments of a call to the function's annotations, and inlines it."""
        if (rest := source.tree.args.vararg) and rest.arg in annotations:
            annotations = annotations | {rest.arg: GenericAlias(tuple, (annotations[rest.arg], ...))}
        loans = Loans(self.arguments, getattr(source.tree, "name", "the lambda"), names, annotations)
        loans.unannotated += [Closure(source, parent, {})] if parent else []
        return loans.call(lambda given: self.inline(function, source, given, annotations, loans.contract.sizes, parent))

    def inline(
        self,
        function: FunctionType,
        source: Source,
        names: dict[str, Value],
        annotations: dict[str, Any],
        sizes: dict[str, Expr],
        parent: Frame | None = None,
    ) -> Value:
        """Evaluates a function's body with its parameters bound, and returns its result."""
        if len(self._contracts) > limits.CALL_DEPTH:
            hint = "calls are inlined, so recursion must end on a compile-time constant; use a loop"
            raise CompileError(f"calls nest more than {limits.CALL_DEPTH} deep", hint)
        if isinstance(source.tree, ast.AsyncFunctionDef) and not hasattr(self, "Await"):
            raise CompileError(f"{source.tree.name} is async, which compiled code cannot call", "use def")
        outer = self.frame if self._contracts else None
        mutable = frozenset(name for name in names if declared(annotations.get(name)).passing is Passing.MUT)
        caller = self.builder.location if outer else None
        self.frame = Frame(function, source, parent, caller, _assigned(source.tree), names | STAYING, mutable)
        self._contracts.append((annotations.get("return"), sizes))
        try:
            if isinstance(source.tree, ast.Lambda):
                return self.returning(self.visit(source.tree.body))
            self.block(source.tree.body)
            self.unless_leaving(lambda: self.frame.names.update({RETURN: True, VALUE: self.returning(None)}))
            return usable(self.frame.names[VALUE], f"the result of {source.tree.name}", self.frame.last_return)
        finally:
            self._contracts.pop()
            self.frame = outer or self.frame

    def returning(self, value: Value) -> Value:
        annotation, sizes = self._contracts[-1]
        return mapped(Contract(self.arguments.symbols, sizes).result, "the result", value, annotation)


def _is_library(module: str) -> bool:
    """Whether a module's functions are not written for Tegula. A user's file may have a standard module's name."""
    if is_shipped(module):
        return False
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or file.startswith(os.path.dirname(os.__file__))


@functools.lru_cache(maxsize=256)
def _assigned(tree: ast.AST) -> frozenset[str]:
    """The names that are local to a function because it assigns them."""
    names, waiting = set(), list(ast.iter_child_nodes(tree))
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not isinstance(node, Definition | ast.ListComp | ast.GeneratorExp):
            waiting += ast.iter_child_nodes(node)
    return frozenset(names)


_signature = functools.lru_cache(maxsize=512)(inspect.signature)


def _checked(function: Callable[..., Value], args: list[Value], kwargs: dict[str, Value], name: str = "") -> Value:
    """Calls one of Tegula's own functions, with an error in the user's terms if the arguments do not fit."""
    signature, name = _signature(function), name or function.__name__.lstrip("_")
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        hint = f"it takes ({', '.join(signature.parameters)})"
        hint += f"; {spellings.hint(name)}" if function in (catalog.max, catalog.min) else ""
        raise ArgumentError(f"{name}: {error}", hint) from None
    return function(*args, **kwargs)


def _bind(
    source: Source, args: list[Value], kwargs: dict[str, Value], default: Callable[[str], Value]
) -> dict[str, Value]:
    spec, name, kind = source.tree.args, getattr(source.tree, "name", "the lambda"), inspect.Parameter
    if spec.kwarg:
        raise CompileError(f"{name} takes **{spec.kwarg.arg}, which compiled code cannot", "name each parameter")
    groups = [
        (spec.posonlyargs, kind.POSITIONAL_ONLY),
        (spec.args, kind.POSITIONAL_OR_KEYWORD),
        ([spec.vararg] if spec.vararg else [], kind.VAR_POSITIONAL),
        (spec.kwonlyargs, kind.KEYWORD_ONLY),
    ]
    signature = inspect.Signature([kind(arg.arg, passing) for group, passing in groups for arg in group])
    try:
        bound = signature.bind_partial(*args, **kwargs).arguments
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}") from None
    if spec.vararg:
        bound.setdefault(spec.vararg.arg, ())
    try:
        return {key: bound[key] if key in bound else default(key) for key in signature.parameters}
    except KeyError as error:
        raise ArgumentError(f"{name}: missing the argument {error}") from None
