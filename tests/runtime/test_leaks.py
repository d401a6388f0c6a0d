"""Calls leak nothing. `--calls 1000000` makes a million of each quick kind, and a share of the others."""

import ctypes
import gc
import sys

import numpy as np
import pytest
import torch

import tegula as tg
from tegula.runtime.loader import runtime

pytestmark = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="asks glibc what is allocated")


class _Usage(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def allocated():
    """The bytes that `malloc` has given out, and Python's small objects."""
    gc.collect()
    (ask := ctypes.CDLL(None).mallinfo2).restype = _Usage
    usage = ask().words
    return np.array([usage[4] + usage[7], sys.getallocatedblocks()])


@pytest.fixture
def leaks(request):
    """Whether many calls leave memory behind, or references to some objects. The least leak is 16 bytes a call."""

    def measure(call, *watched, share=1, after=lambda: None):
        def census(count):
            for number in range(count):
                call()
                if number % 100 == 99:
                    after()
            return allocated(), [runtime().heap.allocated, *map(sys.getrefcount, watched)]

        count = int(request.config.option.calls * share) // 100 * 100
        limits, (before, counts) = [min(8 * count, 1 << 20), min(count // 2, 1000)], census(200)
        for _ in range(3):  # a table that is resized grows once, and a leak each time
            now, later = census(count)
            if later != counts or (now - before <= limits).all():
                return later != counts
            before = now
        return True

    return measure


@tg.jit
def function(x, parts, out: tg.Mut[tg.Tensor], *more, fail=False):
    y = x + parts[0]
    out[...] = y
    assert not fail, f"it fails for {more[0]}"
    return [y, (x, more[0] * 1.5, None)]


def failing(*args, **kwargs):
    try:
        function(*args, **kwargs)
    except tg.Error:
        return
    raise AssertionError("no error")


def test_the_measure_sees_a_leak(leaks):
    kept, x, malloc = [], np.zeros(1), ctypes.CDLL(None).malloc
    assert leaks(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(x)), x, share=0.1)
    assert leaks(lambda: malloc(1), share=0.1)
    assert leaks(lambda: kept.append(object()), share=0.1)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_arguments_results_and_errors(leaks, zeros):
    x, out, parts, handle = zeros(200), zeros(200), [zeros(200)], tg.Handle()

    def calls():
        function(x, parts, out, 1000)
        function(out, parts, out, 1000, handle=handle)
        failing(x, parts, out, 1000, fail=True)

    assert not leaks(calls, x, out, parts, parts[0], handle, x.dtype)


def test_detours_through_python(leaks):
    out, parts = np.zeros(200), [np.zeros(200)]
    subclass = np.zeros(200).view(type("Subclass", (np.ndarray,), {}))

    def calls():
        function(subclass, parts, out, np.int8(1))
        function(out[::-1], parts, out, 1000)

    assert not leaks(calls, subclass, out, parts, parts[0], share=0.2)
    assert not leaks(lambda: failing(None, parts, out, 1000), out, parts, share=0.05)


def test_a_gpu(leaks, gpu):
    if gpu:
        gpu.contexts[0].statistics = type(gpu.contexts[0].statistics)(maxlen=1)
    add, into = tg.jit(lambda x: x + 83), tg.jit(_into)
    x, out = tg.to_device(np.zeros(4, np.float32)), tg.to_device(np.zeros(4, np.float32))
    assert not leaks(lambda: into(x, out), x, x._view, out, share=0.1, after=tg.synchronize)
    held = gpu and len(gpu.contexts[0].sizes)
    assert not leaks(lambda: add(x), x, x._view, share=0.05, after=tg.synchronize)
    assert not gpu or len(gpu.contexts[0].sizes) == held


def _into(x, out: tg.Mut[tg.Tensor]):
    out[...] = x + 83
