"""Moves a frame's elements between registers and memory, in accesses as wide as their addresses allow."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.accesses import everywhere
from tegula.ir.expr import AXES, FALSE, TRUE, ZERO, Expr, Shape, const
from tegula.targets.cuda.facts import split
from tegula.targets.cuda.instructions import SHARED
from tegula.targets.cuda.schedule import words

if TYPE_CHECKING:
    from tegula.targets.cuda.schedule.frames import Frame

WIDEST = 16
_MOST_KEPT = 64  # registers of one load that are worth keeping for a later statement


class Places(NamedTuple):
    """Each register's element lies at `base + start`, plus a part of its own that varies, plus a constant."""

    base: Expr
    start: Expr
    own: list[tuple[Expr, int]]
    axes: Sequence[int]  # that the addresses may depend on


class _Access(NamedTuple):
    """Neighbouring elements that move together, and the registers of each."""

    address: Expr
    when: Expr
    registers: list[list[int]]


def places(frame: Frame, source: Expr, formulas: Shape) -> Places:
    memory = frame.kernel.locate(source)
    offset, everything = memory.at(formulas), range(len(frame.shape))
    axes = [axis for axis in everything if AXES[axis] in offset.free]
    steps = [polynomial.coefficient(offset, AXES[axis]) for axis in axes]
    if None in steps or not offset.free.isdisjoint(frame.gathered):
        return Places(memory.base, ZERO, list(map(split, frame.spread(offset))), everything)
    start, shift = split(arrays.at([offset], frame.first)[0])
    parts = [{at: split(step * at) for at in frame.offsets[axis]} for axis, step in zip(axes, filter(None, steps))]
    total = functools.cache(lambda *varying: sum(varying, ZERO))
    rows = ([part[register[axis]] for axis, part in zip(axes, parts)] for register in frame.registers)
    own = [(total(*[x for x, _ in row if x is not ZERO]), shift + sum([n for _, n in row])) for row in rows]
    return Places(memory.base, start, own, axes)


def load(frame: Frame, source: Expr, formulas: Shape) -> list[Expr]:
    """The elements of memory at a position. Those outside the frame's shape are zero, unless they are broadcast."""
    kernel, dtype, is_steady = frame.kernel, source.dtype, frame.kernel.changing.isdisjoint(source.buffers)
    key = source, (formulas, frame.layout, frame.shape, frame.chunk, frame.origin)
    if key in kernel.loaded:
        return kernel.loaded[key]

    is_constant = kernel.written.isdisjoint(source.buffers)

    def read(accesses: list[_Access]) -> list[Expr]:
        values = [const(0, dtype)] * len(frame.registers)
        for address, when, registers in accesses:
            moved = kernel.load(address, len(registers) * dtype.size, when, is_constant, is_steady and not frame.shape)
            for element, numbers in zip(words.unpacked(kernel, moved, dtype), registers):
                for number in numbers:
                    values[number] = element
        return values

    found, owns = places(frame, source, formulas), TRUE
    if not frame.updated.isdisjoint(source.buffers):  # only the thread that will write an element reads it
        found, owns = found._replace(axes=range(len(frame.shape))), frame.is_owner
    others = [size > 0 for axis, size in enumerate(frame.shape) if axis not in found.axes]
    values = _transfer(frame, found, dtype.size, scalar.every([owns, *others]), read)
    if (is_steady or source.buffers <= kernel.unchanged) and owns is TRUE and len(set(values)) <= _MOST_KEPT:
        kernel.loaded[key] = values
    return values


def store(frame: Frame, target: Expr, values: Sequence[Expr], masks: Sequence[Expr] | None = None) -> None:
    """Writes the valid elements to a view of memory."""
    source, formulas = arrays.unview(target)
    store_at(frame, places(frame, source, arrays.at(formulas, everywhere(frame.shape).position)), values, masks)


def store_at(frame: Frame, found: Places, values: Sequence[Expr], masks: Sequence[Expr] | None = None) -> None:
    kernel, size = frame.kernel, values[0].dtype.size

    def write(accesses: list[_Access]) -> list[Expr]:
        for address, when, registers in accesses:
            elements = [values[numbers[0]] for numbers in registers]
            kernel.store(address, len(elements) * size, words.packed(kernel, elements), when)
        return []

    _transfer(frame, found._replace(axes=range(len(frame.shape))), size, frame.is_owner, write, masks)


def _transfer(
    frame: Frame,
    found: Places,
    size: int,
    also: Expr,
    move: Callable[[list[_Access]], list[Expr]],
    masks: Sequence[Expr] | None = None,
) -> list[Expr]:
    kernel, facts = frame.kernel, frame.kernel.facts
    start = kernel.let(found.base + found.start) if found.base is not SHARED else SHARED + found.start

    def accesses(width: int, granules: dict[int, int]) -> list[_Access]:
        conditions = frame.valid(found.axes, granules, also)
        return _grouped(
            start, found.own, list(map(Expr.__and__, conditions, masks)) if masks else conditions, size, width
        )

    axis, granule = _neighbours(frame, found, size)
    if axis is None:
        return move(accesses(size, {}))
    wide = accesses(WIDEST, {axis: granule})
    width = size * max((len(access.registers) for access in wide), default=1)
    terms = [
        found.start,
        *dict.fromkeys(varying for varying, _ in found.own),
        *[found.base] * (found.base is not SHARED),
    ]
    if width > size and not all(facts.divides(width, term) for term in terms):
        wide, width = accesses(size, {axis: granule}), size
    if width == size and len(wide) == len(narrow := accesses(size, {})):
        return move(narrow)
    if facts.divides(granule, frame.shape[axis], ask=found.base is not SHARED):
        return move(wide)
    is_cut = FALSE  # in one thread of a row, at most
    for offset in frame.offsets[axis][::granule]:
        is_cut |= frame.inside(axis, offset) & ~frame.inside(axis, offset + granule - 1)
    return list(kernel.branch(is_cut, lambda: move(accesses(size, {})), lambda: move(wide)))


def _neighbours(frame: Frame, found: Places, size: int) -> tuple[int | None, int]:
    """An axis along which a thread's registers lie side by side in memory, or share an element, and how many do."""
    stride = len(frame.registers)
    for axis, offsets in enumerate(frame.offsets):
        stride //= len(offsets)
        run = frame.layout.run(axis)
        granule = min(run if run <= 32 else WIDEST // size, len(offsets) & -len(offsets))
        if axis in found.axes and granule > 1:
            (first, here), (second, there) = found.own[0], found.own[stride]
            if first is second and there - here in (0, size):
                return axis, granule
    return None, 1


def _grouped(start: Expr, own: list[tuple[Expr, int]], conditions: list[Expr], size: int, widest: int) -> list[_Access]:
    groups: dict[tuple[Expr, Expr], dict[int, list[int]]] = collections.defaultdict(dict)
    for number, ((varying, shift), when) in enumerate(zip(own, conditions)):
        if when is not FALSE:
            groups[varying, when].setdefault(shift, []).append(number)
    found = []
    for (varying, when), registers in groups.items():
        for shift in sorted(registers):
            width = widest
            while width > size and (
                shift % width or any(at not in registers for at in range(shift, shift + width, size))
            ):
                width //= 2
            if shift in registers:
                together = [registers.pop(at) for at in range(shift, shift + width, size)]
                found.append(_Access(start + varying + shift, when, together))
    return found


def widened(frame: Frame, values: list[Expr]) -> tuple[Frame, list[Expr]]:
    """Has four lanes swap pairs of 16-bit elements, as a tensor core leaves them, so that each can store 16 bytes."""
    kernel, axis, layout = frame.kernel, len(frame.shape) - 1, frame.layout
    is_paired = layout.bits[:2] == ((axis, 1), (axis, 2)) and not layout.mask(axis) & 0b11000
    if not is_paired or values[0].dtype.size != 2 or frame.chunk[axis] % 32:
        return frame, values
    moved = words.packed(kernel, values)
    for bit in 0, 1:
        is_odd = scalar.ne(kernel.thread & 1 << bit, 0)
        for low in (number for number in range(len(moved)) if not number >> bit & 1):
            first, second = moved[low], moved[low + (1 << bit)]
            taken = kernel.exchange(scalar.select(is_odd, first, second), 1 << bit)
            moved[low], moved[low + (1 << bit)] = (
                scalar.select(is_odd, taken, first),
                scalar.select(is_odd, second, taken),
            )
    layout = layout._replace(bits=((axis, 3), (axis, 4), *layout.bits[2:]))
    return type(frame)(kernel, layout, frame.shape, frame.chunk, frame.origin), words.unpacked(
        kernel, moved, values[0].dtype
    )
