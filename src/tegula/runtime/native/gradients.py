"""Finds the calls that autograd has to hear of, and costs the others next to nothing."""

from __future__ import annotations

from tegula.runtime.native.matching import torch_impl
from tegula.runtime.native.objects import Object, call_python, call_with_integers, fail
from tegula.runtime.native.subset import Words, c, c_int
from tegula.runtime.native.tables import HOST, Context, Variant, borrow_at


def is_true(answer: int) -> int:
    """Takes a new reference to a bool. An exception counts as true, and is left for Python to meet again."""
    c.Py_DecRef(answer)
    if not answer:
        c.PyErr_Clear()
    return int(answer != c._Py_FalseStruct)


def concerns_autograd(context: Context, variant: Variant) -> int:
    """Whether a tensor may need a gradient or have a tangent, or is of a kind that only Python can tell about."""
    records = -1
    for position in range(variant.borrowed if HOST.torch_type else 0):
        tensor = Object(borrow_at(context, position).object)
        impl = torch_impl(tensor)
        if not impl and tensor.type != HOST.array_type and c_int(c.PyType_IsSubtype(tensor.type, HOST.torch_type)):
            return 1
        if impl and Words[int](impl + HOST.autograd_at)[0]:
            if records < 0:
                if c.PyLong_AsLongLong(c.PyDict_GetItem(HOST.forward_mode, HOST.level_name)) >= 0:
                    return 1
                records = is_true(call_python(HOST.is_grad_enabled, 0, 0, 0, 0))
            if records and is_true(c.PyObject_GetAttr(tensor, HOST.requires_grad_name)):
                return 1
    return 0


def start_watching(context: Context, variant: Variant) -> int:
    """A new reference to what must see the call's result, or 0. It may fail the call."""
    if not concerns_autograd(context, variant):
        return 0
    watcher = call_with_integers(variant.watch, 1, context, 0, 0)
    if not watcher:
        fail(context)
    if watcher == c._Py_NoneStruct:
        c.Py_DecRef(watcher)
        return 0
    return watcher


def end_watching(context: Context, watcher: int, result: int) -> int:
    """Takes both references, and returns the result, or 0 if there is none or the call has failed."""
    answer = call_python(watcher, 1, result, 0, 0) if result else 0
    if result and not answer:
        fail(context)
        c.Py_DecRef(result)
    c.Py_DecRef(answer)
    c.Py_DecRef(watcher)
    return result if answer else 0
