"""Loads the native runtime, once for each process, and tells it about the process."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tegula.frontend.arguments import scalar_kind
from tegula.frontend.patterns import ConstPattern, Pattern, ScalarPattern
from tegula.runtime import cache, system, tensors
from tegula.runtime.calls import number
from tegula.runtime.handle import Handle
from tegula.runtime.lock import compiling
from tegula.runtime.native.memory import Heap
from tegula.runtime.native.notes import Log
from tegula.runtime.native.pool import Pool
from tegula.runtime.native.subset import Words
from tegula.runtime.native.tables import Context, Host, Variant
from tegula.runtime.torch_layout import torch_layout
from tegula.targets.cpu.machines import cpu_machine
from tegula.targets.llvm import toolchain
from tegula.types.errors import Error

MISSED = object()
"""What a call gives in place of a result when no variant serves it."""

_ABI = """tegula_allocate tegula_scratch tegula_reserve tegula_report tegula_run tegula_try tegula_claim tegula_poll
    tegula_note"""
_SHARED = """HOST aligned_zeros ask call_python fail is_on_default_stream items_of planned ranges_meet
    tegula_note tegula_report torch_impl"""
_MODULES = "memory tables objects polling notes pool bypassing matching overlap results workspace gradients binder"
_OWN = "HEAP LOG POOL after_fork call_jitted call_variants execute_on_cpu"
_EXPORTS = {*_ABI.split(), *_SHARED.split(), *_OWN.split()}
_FASTCALL_WITH_KEYWORDS = 0x82
_IDLE_MEMORY = 1 << 30


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _modules() -> list[ModuleType]:
    return [importlib.import_module(f"tegula.runtime.native.{name}") for name in _MODULES.split()]


def native_code(name: str, modules: Callable[[], list[ModuleType]]) -> bytes:
    """The object code of some modules that keep to `native.subset`."""
    machine = cpu_machine("host")
    key = cache.key_for(name, machine, sys.version)
    if (code := next(cache.read(key), None)) is None:
        from tegula.runtime.native.translate import translate

        code = toolchain.object_code(translate(modules()), machine, promote=True)
        cache.write(key, "runtime", code, f"Tegula's {name}, for {machine.cpu}")
    return code


class Runtime:
    """The loaded code. `imports` are what a compiled module is linked with, and `shared` what the code for GPUs is."""

    def __init__(self) -> None:
        threads, memory = system.thread_count(), system.usable_memory()
        self._library = library = toolchain.load(native_code("runtime", _modules), _EXPORTS, {})
        toolchain.keep_forever(self)
        self.imports = {name: library[name] for name in _ABI.split()}
        self.shared, self.execute = {name: library[name] for name in _SHARED.split()}, library["execute_on_cpu"]
        self.pool, self.heap, self.host = Pool(library["POOL"]), Heap(library["HEAP"]), Host(library["HOST"])
        self.log = Log(library["LOG"])
        self.pool.size, self.heap.capacity, self.heap.idle_limit = threads, memory, min(memory // 8, _IDLE_MEMORY)
        self.host.main_thread = threading.main_thread().ident or 0
        api = Words[int](tensors.capsule_pointer(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API))
        self.host.new_array, self.host.same_dtype, self.host.set_base = api[94], api[182], api[282]
        self._borrowed = {"array_type": np.ndarray, "missed": MISSED, "convert": _convert, "to_torch": tensors.to_torch}
        self._borrowed |= {
            "handle_name": sys.intern("handle"),
            "handle_type": Handle,
            "table_name": sys.intern("_table"),
            "view_name": sys.intern("_view"),
            "place_name": sys.intern("_place"),
        }
        for name, value in self._borrowed.items():
            setattr(self.host, name, id(value))
        self._methods = {
            name: _MethodDef(name.encode(), library[name], _FASTCALL_WITH_KEYWORDS)
            for name in ("call_jitted", "call_variants")
        }
        self.call_variants = self.builtin("call_variants", None)
        os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library["after_fork"]))

    def builtin(self, name: str, receiver: object) -> Callable[..., Any]:
        """A function of the binder as a Python builtin, with `receiver` as its first argument."""
        function: Callable[..., Any] = _new_builtin(ctypes.addressof(self._methods[name]), receiver, None)
        return function

    def meet(self, value: Any) -> None:
        """Learns how to read torch's tensors, when `value` is the first of them."""
        if not self.host.torch_type and tensors.is_torch(value):
            with compiling:
                for name, word in torch_layout(sys.modules["torch"]).items():
                    setattr(self.host, name, word)


def runtime() -> Runtime:
    with compiling:
        return _runtime()


_runtime = functools.cache(Runtime)


def _convert(pattern: Pattern, value: Any, context: int) -> Any:
    """The binder's way with a value that it does not know. On `None`, tracing will say what is wrong, if anything."""
    if isinstance(pattern, ConstPattern):
        return _same(value, pattern.value) or None
    if isinstance(pattern, ScalarPattern):
        kinds: list[type | None] = [bool, int, float, None]
        given, wanted = kinds.index(scalar_kind(value)), kinds.index(pattern.kind)
        return number(pattern, value) if given == wanted or (pattern.declared and given < wanted) else None
    _runtime().meet(value)
    place = Variant(Context(context).variant).place
    try:
        if place == tensors.place(None):
            array = tensors.as_array(value)
        else:
            array = sys.modules["tegula.runtime.gpu.visits"].visit_of(context).borrow(value)
    except Error:
        return None
    if array is None or tensors.place(tensors.gpu_of(array)) != place:
        return None
    if getattr(pattern, "mutable", False):
        tensors.mark_written(value)
    return array


def _same(value: Any, constant: Any) -> bool:
    if isinstance(value, float | np.floating):
        return np.array(value).tobytes() == np.array(constant).tobytes()
    try:
        return bool(value == constant)
    except Exception:  # a user's `__eq__` may raise anything, or give an array
        return False
