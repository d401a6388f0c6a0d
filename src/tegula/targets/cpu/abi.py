"""The contract between a compiled module and the runtime. Every argument, result and word is 64 bits wide.

A module exports two functions:

    tegula_plan(record, sizes) -> status
    tegula_entry(context, record, results) -> status

`record` holds the arguments as `Function.record` says; a bool is 0 or 1, and a float is the bits of an f64. The caller
has checked the record's constants and repeated variables. The plan checks the guards, and returns `MISS` if one fails.
It has no effect but to write to `sizes` the bytes that each slot of `tegula_scratch`, and then of `tegula_reserve`,
will need, as far as it can tell. `sizes` may be null.

The entry may then run. It writes what the function yields to `results`: a scalar as one word, and a tensor as its
address and then its sizes. Its memory came from `tegula_allocate`, and has no gaps. It is row-major, unless k + 1 has
been added to the address: then axis k lies innermost, and the others keep their order.

The module imports the functions below. `context` belongs to one call, and a `worker` to one thread's part in that call.

    tegula_allocate(context, bytes) -> address or 0
        Memory for a result, aligned to 64 bytes. The runtime takes it back if the call fails.
    tegula_scratch(context, slot, bytes) -> address or 0
    tegula_reserve(worker, slot, bytes) -> address or 0
        Scratch memory, aligned to 64 bytes. It stays valid until the owner reserves that slot again, or its call or
        task function ends. Slots count from 0, and there may be thousands. `bytes` is at most 2**62.
        It comes from the caller's workspace, if there is one.
    tegula_report(context or worker, site, words)
        Prints, or records an error, as `sites[site]` says. The first error of a call is the one that is raised.
        A scalar is one word; an array is its address, its sizes and its strides in bytes.
    tegula_run(context, table, count) -> status
        Runs `count` independent tasks, and returns when all have ended. Each has `TASK_WORDS` words in `table`:
        its function, its argument, its number of blocks (which may be 0) and an estimate of its nanoseconds on one
        core. Any thread that takes part in a task calls `function(worker, argument) -> status`.
    tegula_try(context, table, count, record) -> status
        The same, and timed. `record` is `TRIAL_WORDS` words that start as zeros and belong to this place in the module.
        Its first word says whether the stores of the next run should bypass the caches.
    tegula_claim(worker) -> first block, or -1 when none is left or the call has failed
        Called by a task function until it gets -1. The block after the last one claimed is then at `worker[0]`.
        A worker should be given runs of consecutive blocks, and the same ones each time.
    tegula_poll(context or worker) -> status
        Long loops subtract their work from word 1 of their owner, and call this when that is negative. It sets the word
        to `FUEL` and, now and then, runs Python's handlers of signals. The caller must leave if the call has failed.
    tegula_note(context or worker, words, count)
        Adds to the profile's log, with the time. `notes` says what the words are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tegula.ir.stmt import Function
from tegula.types.dtypes import DType
from tegula.types.errors import Error, Location

PLAN, ENTRY = "tegula_plan", "tegula_entry"
OK, MISS, FAILED = 0, 1, 2
TASK_WORDS = 4
TRIAL_WORDS = 4
FUEL = 1 << 18

Watch = Callable[[Function], Function]
"""A last pass, which sees a function once it has been divided into tasks. It may add notes."""


class Site(NamedTuple):
    """A place where compiled code fails with `error`, or prints if that is `None`."""

    error: type[Error] | None
    message: str  # a format string
    hint: str | None
    location: Location | None  # that of a statement of the traced function
    values: tuple[tuple[DType, int | None], ...]  # dtypes and ranks; a scalar (None) is a bool, i64, u64 or f64


class Kernel(NamedTuple):
    """All that is constant about a launch on a GPU."""

    name: str
    threads: int
    shared: int
    cooperative: bool
    prints: bool
    maps: int
    words: int


class DevicePart(NamedTuple):
    """A function's code for a GPU: LLVM's text or, once compiled, PTX. It `reports` if it can fail or print."""

    code: str
    kernels: list[Kernel]
    reports: bool


class Lowered(NamedTuple):
    """A function, ready for LLVM. Lowering may have added guards to its assumptions."""

    loops: str
    llvm: str
    sites: list[Site]
    slots: tuple[int, int]  # of the host, and of each worker
    device: DevicePart | None = None
