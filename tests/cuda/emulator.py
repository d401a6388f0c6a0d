"""Runs the LLVM text of CUDA kernels on the host, with the device's intrinsics replaced.

A warp's lanes are 32 coroutines. Each runs alone up to its next barrier or shuffle, so a missing barrier gives a wrong
result every time. The interpreter runs the host's statements. This checks the LLVM text, and not the PTX made from it.
"""

import ctypes
import itertools
import re

import numpy as np

from tegula.frontend.trace import trace
from tegula.ir.expr import Buffer
from tegula.runtime import calls, tensors
from tegula.targets.cpu.machines import cpu_machine
from tegula.targets.cuda.lower import lower
from tegula.targets.cuda.machines import cuda_machine
from tegula.targets.interpret.evaluate import Evaluator
from tegula.targets.interpret.execute import _Machine
from tegula.targets.llvm import toolchain

LIBC = ctypes.CDLL(None)
CONTEXT_BYTES, STACK_BYTES, FILLER = 8192, 1 << 16, 0xFF  # the filler is NaN in every float type

INTRINSICS = f"""
@contexts = global [33 x [{CONTEXT_BYTES} x i8]] zeroinitializer, align 64
@grid = global [2 x i32] zeroinitializer
@lane = internal global i32 0
@offered = internal global [32 x i32] zeroinitializer
declare i32 @swapcontext(ptr, ptr)

define i32 @device.read.ptx.sreg.tid.x() {{ %v = load i32, ptr @lane  ret i32 %v }}
define i32 @device.read.ptx.sreg.ctaid.x() {{ %v = load i32, ptr @grid  ret i32 %v }}
define i32 @device.read.ptx.sreg.nctaid.x() {{ %v = load i32, ptr getelementptr (i32, ptr @grid, i32 1)  ret i32 %v }}

define void @device.bar.warp.sync(i32 %mask) {{
  %me = load i32, ptr @lane
  %more = add i32 %me, 1
  %next = and i32 %more, 31
  %from = getelementptr [{CONTEXT_BYTES} x i8], ptr @contexts, i32 %me
  %to = getelementptr [{CONTEXT_BYTES} x i8], ptr @contexts, i32 %next
  call i32 @swapcontext(ptr %from, ptr %to)
  store i32 %me, ptr @lane
  ret void
}}
define i32 @device.shfl.sync.idx.i32(i32 %mask, i32 %x, i32 %source, i32 %last) {{
  %me = load i32, ptr @lane
  %mine = getelementptr i32, ptr @offered, i32 %me
  %theirs = getelementptr i32, ptr @offered, i32 %source
  store i32 %x, ptr %mine
  call void @device.bar.warp.sync(i32 %mask)
  %taken = load i32, ptr %theirs
  call void @device.bar.warp.sync(i32 %mask)
  ret i32 %taken
}}
define i32 @device.shfl.sync.bfly.i32(i32 %mask, i32 %x, i32 %distance, i32 %last) {{
  %me = load i32, ptr @lane
  %source = xor i32 %me, %distance
  %taken = call i32 @device.shfl.sync.idx.i32(i32 %mask, i32 %x, i32 %source, i32 %last)
  ret i32 %taken
}}
@words = global [512 x i64] zeroinitializer
"""


def _starter(name, count):
    """Where a lane begins: it calls an entry with `words`."""
    loads = [f"%w{n} = load i64, ptr getelementptr (i64, ptr @words, i32 {n})" for n in range(1, count)]
    call = f"call void @{name}(ptr %errors, {', '.join(f'i64 %w{n}' for n in range(1, count))})"
    lines = ["store i32 %me, ptr @lane", "%errors = load ptr, ptr @words", *loads, call, "ret void"]
    return f"define void @start_{name}(i32 %me) {{ {' '.join(lines)} }}\n"


def _at(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(int(address)), dtype)


class _Evaluator(Evaluator):
    def _choose(self, expr):
        return self(expr.args[1 + np.clip(self(expr.args[0]), 0, len(expr.args) - 2)])


class Host(_Machine):
    """Launches `warps` warps, one after another, with `workspace` bytes for each."""

    def __init__(self, lowered, warps, workspace):
        super().__init__()
        self.lowered, self.warps, self.workspace, self.blocks = lowered, warps, workspace, []
        self.errors = np.zeros(lowered.error_words, np.int64)
        counts = {entry.name: 3 + len(entry.captured) for entry in lowered.entries.values()}
        text = re.sub(r"addrspacecast ptr addrspace\(3\)", "bitcast ptr", lowered.llvm)
        text = text.replace("@llvm.nvvm.", "@device.").replace("ptx_kernel ", "").replace("addrspace(3) ", "")
        text += INTRINSICS + "".join(_starter(*item) for item in counts.items())
        exports = ["contexts", "grid", "words", *(f"start_{name}" for name in counts)]
        self.code = toolchain.load(toolchain.object_code(text, cpu_machine("host")), exports, {})

    def value(self, expr):
        return None if expr is None else _Evaluator(self.variables)(expr)

    def allocate(self, size):
        self.blocks.append((block := np.full(size + 192, FILLER, np.uint8), size))
        return -(-block.ctypes.data // 64) * 64 + 64

    def wrote_outside(self):
        starts = [-block.ctypes.data % 64 + 64 for block, _ in self.blocks]
        return any((np.delete(x, np.s_[at : at + n]) != FILLER).any() for (x, n), at in zip(self.blocks, starts))

    def _reserve(self, stmt):
        self.define([stmt.var], [self.allocate(int(self.value(stmt.size)))])

    def _read(self, stmt):
        self.define([stmt.var], _at(self.value(stmt.base + stmt.offset), 1, stmt.var.dtype.numpy))

    def _write(self, stmt):
        _at(self.value(stmt.base + stmt.offset), 1, stmt.value.dtype.numpy)[0] = self.value(stmt.value)

    def _kernel(self, kernel):
        entry, size = self.lowered.entries[kernel], self.warps * self.workspace
        captured = [np.array(self.value(x)).astype("f8" if x.dtype.is_float else "i8") for x in entry.captured]
        words = [self.errors.ctypes.data, self.allocate(size), size, *(x.view("i8") for x in captured)]
        _at(self.code["words"], len(words), np.int64)[:] = words
        stacks = np.empty((32, STACK_BYTES), np.uint8)
        contexts = [ctypes.c_void_p(self.code["contexts"] + n * CONTEXT_BYTES) for n in range(33)]
        for warp in range(self.warps):
            _at(self.code["grid"], 2, np.int32)[:] = warp, self.warps
            for lane, (context, following) in enumerate(itertools.pairwise(contexts)):
                LIBC.getcontext(context)
                # uc_link, where a lane goes when it ends, and uc_stack
                _at(context.value + 8, 4, np.int64)[:] = following.value, stacks[lane].ctypes.data, 0, STACK_BYTES
                LIBC.makecontext(context, ctypes.c_void_p(self.code[f"start_{entry.name}"]), 1, lane)
            LIBC.swapcontext(contexts[32], contexts[0])


def emulate(function, *args, warps=3, workspace=1 << 20):
    """Calls a `tg.jit` function on NumPy arrays, through the CUDA back end."""
    given = function.program.signature.bind(*args)
    given.apply_defaults()
    traced = trace(function.program, given.arguments, tensors.describe)
    filled = calls.Filled(function.program, calls.arguments_of(traced, given.arguments))
    host = Host(lowered := lower(traced.function, cuda_machine()), warps, workspace)
    host.define(traced.function.record, [filled.words[slot] for slot in sorted(filled.words)])
    with np.errstate(all="ignore"):
        assert all(map(host.value, lowered.function.assumptions.guards))
        words = iter(host.region(lowered.function.body))
    assert not host.wrote_outside()
    if host.errors[0]:
        site = lowered.sites[host.errors[0] - 1]
        raise site.failure(w.view("f8") if x.dtype.is_float else w for x, w in zip(site.values, host.errors[1:]))

    def result(value):
        if not isinstance(value, Buffer):
            return next(words).item()
        address, shape = next(words), [int(next(words)) for _ in value.shape]
        return _at(address, int(np.prod(shape)), value.dtype.numpy).reshape(shape).copy()

    return calls._result(traced.result, list(map(result, traced.function.body.yields)), filled.objects)
