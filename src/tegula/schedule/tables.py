"""Gathers from a row so short that a few registers hold it, by permuting those."""

from __future__ import annotations

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import Expr
from tegula.schedule.context import Context
from tegula.schedule.layout import is_contiguous
from tegula.types.dtypes import DType, bool_, integer

_REGISTERS = 4


def _word(dtype: DType) -> DType:
    return integer(max(dtype.bits, 32), signed=False)


def table_lanes(context: Context, gather: Expr, width: int) -> int:
    """The lanes that hold a row of the source of a gather, which is `width` lanes wide; 0 if that does not pay."""
    source, machine, dtype = gather.args[0], context.machine, gather.dtype
    if not (machine.has("avx2") and machine.has_masks(dtype) and 8 <= dtype.bits <= 4 * machine.lanes):
        return 0
    step, size = machine.lanes_of(_word(dtype)), source.shape[gather.attr]
    if width % step or not arrays.is_memory(source) or not context.assumptions.at_most(size, _REGISTERS * step):
        return 0
    lanes = next((lanes for lanes in (step, 2 * step) if size.hi <= lanes), _REGISTERS * step)
    return lanes if is_contiguous(source, gather.attr, context.assumptions) else 0


def looked_up(context: Context, table: Expr, positions: Expr) -> Expr:
    """The lanes of `table` at `positions`."""
    word, bits = _word(table.dtype), bool_ if table.dtype is bool_ else integer(table.dtype.bits, signed=False)
    words, places = scalar.cast(scalar.bitcast(table, bits), word), scalar.cast(positions, word)
    step = context.machine.lanes_of(word)
    registers = (loops.shuffle(words, words, range(at, at + step)) for at in range(0, loops.lanes(table), step))
    found = [loops.permute(register, places) for register in registers]
    while found[1:]:
        found = [scalar.select(scalar.eq(places & step, 0), *pair) for pair in zip(found[::2], found[1::2])]
        step *= 2
    return scalar.bitcast(scalar.cast(found[0], bits), table.dtype)
