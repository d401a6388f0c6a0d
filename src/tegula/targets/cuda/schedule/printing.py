"""Writes what a block prints to the log that `launches` describes."""

from __future__ import annotations

from collections.abc import Sequence

from tegula.ir import scalar
from tegula.ir.expr import ZERO, Buffer, Expr, const
from tegula.ir.stmt import Print
from tegula.schedule import layout
from tegula.targets.cpu.abi import Site
from tegula.targets.cuda.instructions import REPORT
from tegula.targets.cuda.launches import LOG, REPORT_BYTES
from tegula.targets.cuda.schedule.kernel import Kernel, as_word
from tegula.targets.cuda.schedule.scalars import by_first_thread
from tegula.targets.cuda.schedule.sweeps import compute
from tegula.types.dtypes import i64


def show(kernel: Kernel, stmt: Print) -> None:
    values = [x if isinstance(x, Buffer) else scalar.reported(x) for x in stmt.values]
    kinds = tuple((x.dtype, len(x.shape) if isinstance(x, Buffer) else None) for x in values)
    lengths = [len(x.shape) + scalar.cdiv(layout.byte_size(x.dtype, x.shape), 8) for x in values]
    length = sum(lengths, const(2))
    first = by_first_thread(kernel, i64, lambda: kernel.fetch_and_combine("add", REPORT + 16, length))

    def put(address: Expr, some: Sequence[Expr]) -> None:
        for place, word in enumerate(some):
            kernel.store_word(address + 8 * place, word, kernel.is_first)

    def write() -> None:
        address = REPORT + (first + LOG) * 8
        put(address, [length, const(kernel.site(Site(None, stmt.message, None, stmt.location, kinds)))])
        address += 16
        for x, words in zip(values, lengths):
            put(address, x.shape if isinstance(x, Buffer) else [as_word(x)])
            if isinstance(x, Buffer):
                entry, strides = Buffer("entry", x.dtype, x.shape), layout.dense_strides(x.dtype, x.shape)
                kernel.memory[entry] = layout.Memory(kernel.let(address + 8 * len(x.shape)), ZERO, strides)
                compute(kernel, kernel.held[x].layout if x in kernel.held else None, entry, x)
            address += words * 8

    kernel.branch(first + length <= REPORT_BYTES // 8 - LOG, write)
    kernel.prints = True
