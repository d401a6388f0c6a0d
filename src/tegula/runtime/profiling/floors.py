"""What the hardware allows: the peak rate of multiply-adds, and the rate at which all cores stream memory.

Both come from small LLVM loops that share no code with the compiler. Matrix units such as AMX are not counted.
"""

import ctypes
import functools
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

from tegula.runtime import system
from tegula.runtime.tensors import NDArray

Probe = Callable[[], float]
"""Takes one measurement, in seconds."""

PINS = hasattr(os, "sched_setaffinity")
CORES = (sorted(os.sched_getaffinity(0)) if PINS else list(range(os.cpu_count() or 1)))[: system.thread_count()]
"""As many as the pool may use."""

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()

FEATURES = llvm.get_host_cpu_features()
LANES = 16 if FEATURES.get("avx512f") else 8 if FEATURES.get("avx2") else 4
VECTOR = f"<{LANES} x float>"
CHAINS = 12 if LANES == 8 else 24  # independent accumulators: enough to hide latency, and they fit the registers
LINE = 64
TRAFFIC = 1 << 30  # bytes in one measurement, so that starting the threads does not count

# By preference: the feature, the instruction that updates $0, and its operations per 32-bit lane.
DOT_PRODUCTS: dict[str, list[tuple[str, str, int]]] = {
    "f32": [],
    "bf16": [("avx512bf16", "vdpbf16ps $1, $1, $0", 4)],
    "int8": [
        ("avx512vnni", "vpdpbusd $1, $1, $0", 8),
        ("avxvnni", "{vex} vpdpbusd $1, $1, $0", 8),
        ("avx2", "vpmaddwd $1, $0, $0", 4),
    ],
}


def aligned(size: int) -> NDArray:
    """Bytes that start on a cache line, on huge pages where NumPy asks for them."""
    block = np.empty(size + LINE, np.uint8)
    return block[-block.ctypes.data % LINE :][:size]


@functools.cache
def _compiled(text: str) -> Callable[[int, int, int], None]:
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), FEATURES.flatten())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(engine.get_function_address("run"))
    function.engine = engine  # type: ignore[attr-defined]  # which owns the code
    return function


def _loop(body: list[str], step: int, after: list[str]) -> Callable[[int, int, int], None]:
    """`run(data, end, repeats)`, which runs `body` for `%i` in `range(0, end, step)`, `repeats` times over."""
    lines = [
        "define void @run(ptr %data, i64 %end, i64 %repeats) {",
        f"entry: %first = load {VECTOR}, ptr %data",
        "br label %outer",
        "outer: %round = phi i64 [0, %entry], [%round.next, %again]",
        "br label %inner",
        "inner: %i = phi i64 [0, %outer], [%i.next, %inner]",
        *body,
        f"%i.next = add i64 %i, {step}",
        "%more = icmp ult i64 %i.next, %end",
        "br i1 %more, label %inner, label %again",
        "again: %round.next = add i64 %round, 1",
        *after,
        "%repeat = icmp ult i64 %round.next, %repeats",
        "br i1 %repeat, label %outer, label %done",
        "done: ret void }",
        "!0 = !{i32 1}",
    ]
    return _compiled("\n".join(lines))


def _on_all_cores(work: Callable[[int], None]) -> float:
    """Seconds from the first start to the last end of `work(0)`, `work(1)` and so on, each on its own core."""
    ready = threading.Barrier(len(CORES))

    def run(number: int) -> tuple[float, float]:
        if PINS:
            os.sched_setaffinity(0, [CORES[number]])
        ready.wait()
        start = time.perf_counter()
        work(number)
        return start, time.perf_counter()

    with ThreadPoolExecutor(len(CORES)) as pool:
        starts, ends = zip(*pool.map(run, range(len(CORES))))
    return float(max(ends) - min(starts))


def arithmetic(operations: float, kind: str) -> Probe:
    """The time for so many operations at peak. Without an instruction for `kind`, the peak is that of f32."""
    instruction, per_lane = next((each[1:] for each in DOT_PRODUCTS[kind] if FEATURES.get(each[0])), ("", 2))
    callee = f'asm "{instruction}", "=v,v,0"(' if instruction else f"@llvm.fma.v{LANES}f32({VECTOR} %first, "
    chains, steps = range(CHAINS), 1 << 22
    body = [f"%sum{k} = phi {VECTOR} [splat (float {k}.0), %outer], [%new{k}, %inner]" for k in chains]
    body += [f"%new{k} = call {VECTOR} {callee}{VECTOR} %first, {VECTOR} %sum{k})" for k in chains]
    run = _loop(body, 1, [f"store volatile {VECTOR} %new{k}, ptr %data" for k in chains])
    done = len(CORES) * steps * CHAINS * LANES * per_lane

    def work(_: int) -> None:
        operand = aligned(LINE).view(np.float32)
        operand[:] = 0.5
        run(operand.ctypes.data, steps, 1)

    return lambda: min(_on_all_cores(work) for _ in range(3)) * operations / done


def _streamer(reads: int, writes: int, pitch: int, width: int, hint: str) -> Callable[[int, int, int], None]:
    """Walks arrays that lie `pitch` bytes apart, side by side, four cache lines at a time and `width` bytes at once."""
    chunk, starts = f"<{width // 4} x i32>", range(0, 4 * LINE, width)
    places = [k * pitch + start for k in range(reads + writes) for start in starts]
    loads = reads * len(starts)
    body = ["%at = getelementptr i8, ptr %data, i64 %i"]
    body += [f"%at{k} = getelementptr i8, ptr %at, i64 {place}" for k, place in enumerate(places)]
    body += [f"%got{k} = load volatile {chunk}, ptr %at{k}, align {width}" for k in range(loads)]
    values = [f"%got{k}" if k < loads else "splat (i32 1)" for k in range(len(places) - loads)]
    body += [f"store volatile {chunk} {x}, ptr %at{loads + k}, align {width}{hint}" for k, x in enumerate(values)]
    return _loop(body, 4 * LINE, [])


def memory(size: int, reads: int = 1, writes: int = 0) -> Probe:
    """The time to read `reads` arrays of `size` bytes and write `writes` more, from the cache level that holds them.

    It is the best of several ways: each array in one piece or in several at once, by whole or half cache lines, and
    with stores that bypass the cache.
    """
    walked = max(size, len(CORES) * 8 * 4 * LINE)  # at least one step in each piece
    arrays, repeats = reads + writes, math.ceil(TRAFFIC / walked / (reads + writes))
    stagger = 17 * LINE  # keeps the pieces out of each other's cache sets
    share = arrays * (walked // len(CORES) // LINE * LINE + 8 * 2 * stagger)
    data = aligned(share * len(CORES))
    data[:] = 1

    def measure(pieces: int, width: int, hint: str) -> float:
        length = walked // len(CORES) // pieces // (4 * LINE) * (4 * LINE)
        run = _streamer(reads * pieces, writes * pieces, length + stagger, width, hint)
        seconds = _on_all_cores(lambda core: run(data.ctypes.data + core * share, length, repeats))
        return seconds / repeats * size / (length * pieces * len(CORES))

    ways: list[tuple[int, int, str]] = [(1, LINE // 2, ""), (1, LINE, ""), (2, LINE, "")]
    ways += [(1, LINE, ", !nontemporal !0")] if writes else [(4, LINE, ""), (8, LINE, "")]
    return lambda: min(measure(*way) for way in ways * 2)
