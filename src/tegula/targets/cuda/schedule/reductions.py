"""Reductions: within each thread, then across lanes, and last across warps through shared memory."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tegula.ir import arrays, loops, scalar, semantics
from tegula.ir.accesses import everywhere
from tegula.ir.expr import AXES, TRUE, ZERO, Buffer, Expr, Shape, const
from tegula.targets.cuda.instructions import SHARED, THREAD
from tegula.targets.cuda.layouts import LANE_BITS, Layout
from tegula.targets.cuda.machines import WARP
from tegula.targets.cuda.schedule import words
from tegula.targets.cuda.schedule.frames import Frame
from tegula.targets.cuda.schedule.kernel import DeclinedError, Kernel
from tegula.targets.cuda.schedule.sweeps import Sweep, Totals, deliver, receiving
from tegula.types.dtypes import f8e8m0, i64

_WORTH_A_BRANCH = 16  # registers whose masks a full tile skips
_MOST_PINNED = 64  # terms that are computed before that branch, and so are all in registers at once


def reduce(kernel: Kernel, layout: Layout, target: Expr, value: Expr, whole: bool) -> None:
    (kind, axes), (x,) = value.attr, value.args
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    with Sweep(kernel, layout, x.shape, [x], None, reduced=axes) as sweep:
        is_one_frame = sweep.is_unrolled or all(sweep.chunk[axis] == sweep.capacities[axis] for axis in kept)
        chunk = [1 if axis in axes else size for axis, size in enumerate(sweep.chunk)]

        def results(origin: Shape, _: Totals) -> None:
            frame = Frame(kernel, layout.without(axes), value.shape, chunk, origin)
            nothing = [const(semantics.identity(kind, x.dtype), x.dtype)] * len(frame.registers)

            def add(start: Shape, totals: Totals) -> Totals:
                return accumulate(sweep.frame(start), sweep.exprs[0], kind, axes, totals)

            totals = across_threads(kernel, layout, kind, axes, sweep.walk(axes, add, nothing, origin))
            kernel.touch((), [place])
            deliver(frame, place, totals, whole)

        with receiving(kernel, target, layout.without(axes) if is_one_frame else None, whole) as place:
            sweep.walk(kept, results)


def accumulate(frame: Frame, x: Expr, kind: str, axes: Sequence[int], totals: Totals) -> Totals:
    """Adds a frame of `x` to each thread's totals, of which there is one for each of its positions along other axes."""
    kernel, identity = frame.kernel, const(semantics.identity(kind, x.dtype), x.dtype)
    is_product = kind == "add" and x.op == "mul" and x.dtype.is_float
    operands = [frame.values(arg) for arg in x.args] if is_product else [frame.values(x)]
    groups = collections.defaultdict(list)
    for number, register in enumerate(frame.registers):
        groups[tuple([at for axis, at in enumerate(register) if axis not in axes])].append(number)

    def added(masks: Sequence[Expr]) -> list[Expr]:
        if not is_product:
            terms = [scalar.select(mask, term, identity) for mask, term in zip(masks, operands[0])]
            return [
                _tree(kind, [total] * (total is not identity) + [terms[number] for number in numbers])
                for total, numbers in zip(totals, groups.values())
            ]
        running = list(totals)
        for step in zip(*groups.values()):
            for k, n in enumerate(step):
                new = loops.multiply_add(running[k], operands[0][n], operands[1][n], x.dtype)
                running[k] = kernel.let(scalar.select(masks[n], new, running[k]))
        return running

    unmasked = [TRUE] * len(frame.registers)
    if kind == "add" and is_zero_outside(kernel, x, [axis for axis in axes if frame.all_valid([axis]) is not TRUE]):
        return added(unmasked)
    granules = {axis: _granule(frame, axis) for axis in axes}
    if len(frame.registers) < _WORTH_A_BRANCH or frame.all_valid(axes) is TRUE:
        return added(frame.valid(axes, granules))
    if len(frame.registers) <= _MOST_PINNED:
        operands = list(map(kernel.pinned, operands))

    def at_an_edge() -> list[Expr]:
        return added(frame.at_an_edge(axes).valid(axes, granules))

    return kernel.branch(frame.all_valid(axes), lambda: added(unmasked), at_an_edge)


def _granule(frame: Frame, axis: int) -> int:
    run = frame.layout.run(axis)
    return run if run <= 32 and frame.kernel.facts.divides(run, frame.shape[axis], ask=False) else 1


def is_zero_outside(kernel: Kernel, x: Expr, axes: Sequence[int]) -> bool:
    """Whether the registers past the end of these axes hold zeros, as loads leave them."""
    if not axes:
        return True
    if arrays.is_memory(x):
        formulas = arrays.at(arrays.unview(x)[1], everywhere(x.shape).position)
        moves = all(any(AXES[axis] in formula.free for formula in formulas) for axis in axes)
        return moves and kernel.held.keys().isdisjoint(x.buffers) and x.dtype is not f8e8m0  # which has no zero
    return x.op in ("cast", "mul") and all(is_zero_outside(kernel, arg, axes) for arg in x.args)


def _tree(kind: str, terms: list[Expr]) -> Expr:
    while terms[1:]:
        terms = [*map(functools.partial(scalar.apply, kind), terms[::2], terms[1::2]), *terms[len(terms) & ~1 :]]
    return terms[0]


def across_threads(kernel: Kernel, layout: Layout, kind: str, axes: Sequence[int], totals: Totals) -> list[Expr]:
    """Combines the totals of the threads that lie along some axes. All of them get the same bits."""
    along = [number for number, bit in enumerate(layout.bits) if bit and bit[0] in axes]
    values = _across_lanes(kernel, kind, (bit for bit in along if bit < LANE_BITS), totals)
    warps = [bit for bit in along if bit >= LANE_BITS]
    if not warps:
        return values
    others = [bit for bit, supplied in enumerate(layout.bits) if supplied and bit not in along]
    dtype, size = values[0].dtype, max(values[0].dtype.size, 4)
    row, pitch = _packed_bits(kernel, others) * (size << len(warps)), size << len(warps) + len(others)
    parts = Buffer("parts", dtype, ())
    start = SHARED + kernel.take_shared(parts, pitch * len(values), in_each=True) + row
    spare = sum(1 << bit for bit in range(len(layout.bits)) if bit not in warps and bit not in others)
    own = start + _packed_bits(kernel, warps) * size
    given = {own + number * pitch: words.packed(kernel, [x]) for number, x in enumerate(values)}
    lanes = WARP if len(warps) > LANE_BITS else 1  # that share the reading
    share = (size << len(warps)) // lanes
    start, width = start + kernel.thread % lanes * share, min(share, 16)
    with (_shared_by_cluster if kernel.cluster > 1 else _shared_by_block)(kernel, parts, given, spare):
        for number in range(len(values)):
            loaded = [word for at in range(0, share, width) for word in kernel.load(start + number * pitch + at, width)]
            values[number] = _tree(kind, words.unpacked(kernel, loaded, dtype)[:: size // dtype.size])
    kernel.release(parts)
    return _across_lanes(kernel, kind, range(lanes.bit_length() - 1), values)


def _across_lanes(kernel: Kernel, kind: str, bits: Iterable[int], totals: Totals) -> list[Expr]:
    values = kernel.pinned(totals)
    for bit in bits:
        values = kernel.pinned([scalar.apply(kind, x, words.exchanged(kernel, x, 1 << bit)) for x in values])
    return values


@contextlib.contextmanager
def _shared_by_block(kernel: Kernel, parts: Buffer, given: Mapping[Expr, list[Expr]], copies: int) -> Iterator[None]:
    """Fills a buffer with words, by their address. Threads that differ only in the bits `copies` hold the same ones."""
    kernel.touch((), [parts])
    for address, value in given.items():
        kernel.store(address, 4 * len(value), value, scalar.eq(kernel.thread & copies, 0))
    kernel.touch([parts])
    yield


@contextlib.contextmanager
def _shared_by_cluster(kernel: Kernel, parts: Buffer, given: Mapping[Expr, list[Expr]], copies: int) -> Iterator[None]:
    """The same for each block's copy of the buffer. A signal counts the bytes in, since a full barrier is slow."""
    if ~copies & kernel.cluster - 1:
        raise DeclinedError
    signal, is_first = SHARED + kernel.take_shared(Buffer("signal", i64, ()), 8, in_each=True), scalar.eq(THREAD, 0)

    def prepare() -> None:
        kernel.make_signal(signal, 1)
        kernel.expect(signal, len(kernel.spans[parts]))

    kernel.branch(is_first, prepare)
    kernel.show_signals_to_cluster()
    sends = scalar.eq(kernel.thread & (copies & -kernel.cluster), 0)
    for address, value in given.items():
        for number, word in enumerate(value):
            kernel.send_to_block(kernel.thread % kernel.cluster, address + 4 * number, word, signal, sends)
    kernel.wait_for_signal(signal, ZERO)
    yield
    kernel.barrier(kernel.threads // kernel.cluster)
    kernel.branch(is_first, lambda: kernel.drop_signal(signal))


def _packed_bits(kernel: Kernel, bits: Sequence[int]) -> Expr:
    """Some bits of the thread's number, side by side."""
    chosen = tuple((0, bits.index(bit)) if bit in bits else None for bit in range(kernel.threads.bit_length() - 1))
    return Layout(chosen).place(0) if bits else ZERO
