"""A merge sort of vectors, which no order of the keys can slow down.

Rows are copied to scratch memory and padded with the largest key. Networks sort short runs, which are then merged to
and fro. No run is kept longer than the number of keys that are wanted.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tegula.ir import arrays, loops, scalar
from tegula.ir.expr import AXES, FALSE, ONE, TRUE, ZERO, Expr, Shape, const
from tegula.schedule import networks
from tegula.schedule.context import Context
from tegula.schedule.layout import LINE, doublings, round_up
from tegula.schedule.nests import Output
from tegula.schedule.sweeps import sweep
from tegula.types.dtypes import DType, i64

_SORTED = 8  # registers that one network sorts
_MERGED = 4  # registers that a step of a merge takes in
_AHEAD = 2048  # bytes by which a prefetch leads


class _Run(NamedTuple):
    """Keys in memory. Past its `steps` it goes on at `rest`: a step of whatever is left, and then one of padding."""

    address: Expr
    steps: Expr
    rest: Expr


def sort(context: Context, output: Output) -> None:
    """Computes a "sort" or a "merge"."""
    sorter = _Sorter(context, output.value.dtype)
    (sorter.sort if output.value.op == "sort" else sorter.merge)(output)


class _Sorter:
    def __init__(self, context: Context, dtype: DType) -> None:
        self.context, self.dtype, self.width = context, dtype, context.machine.lanes_of(dtype)
        self.key = dtype.size  # bytes
        self.step = _MERGED * self.width

    def _read(self, address: Expr, count: int = 1) -> list[Expr]:
        return [
            self.context.read(self.dtype, self.width, address, const(r * self.width * self.key)) for r in range(count)
        ]

    def _write(self, address: Expr, registers: Sequence[Expr]) -> None:
        for r, keys in enumerate(registers):
            self.context.write(address, const(r * self.width * self.key), keys)

    def _pad(self, address: Expr, count: int) -> None:
        self._write(address, [loops.splat(const(self.dtype.high, self.dtype), self.width)] * count)

    @contextlib.contextmanager
    def _padding(self) -> Iterator[Expr]:
        """The address of two steps of the largest key."""
        with self.context.scratch(self.dtype, (const(2 * self.step),)) as keys:
            self._pad(address := self.context.pointer(keys, (ZERO,)), 2 * _MERGED)
            yield address

    def _copy(self, source: Expr, target: Expr, count: Expr) -> None:
        """For a few keys."""
        context = self.context
        context.loop(
            count, lambda i: context.write(target, i * self.key, context.read(self.dtype, 0, source, i * self.key))
        )

    def _merge_runs(self, a: _Run, b: _Run, steps: Expr, place: Callable[[Expr], Expr], is_far: bool = False) -> None:
        """Each step merges the keys that are held with those of the run whose next key is smaller."""
        context, size = self.context, self.step * self.key

        def head(run: _Run, done: Expr) -> Expr:
            past = scalar.select(scalar.eq(done, run.steps), run.rest, run.rest + size)
            return scalar.select(done < run.steps, run.address + done * size, past)

        def step(i: Expr, from_a: Expr, *held: Expr) -> Shape:
            first, second = head(a, from_a), head(b, i + 1 - from_a)
            takes_a = scalar.cast(
                context.read(self.dtype, 0, first, ZERO) < context.read(self.dtype, 0, second, ZERO), i64
            )
            chosen = second + ((first - second) & -takes_a)  # as arithmetic, which cannot become a branch
            for line in range(0, size, LINE) if is_far else ():  # each load waits for the last, so none runs ahead
                context.emit(loops.Prefetch(chosen, const(_AHEAD + line)))
            keys = networks.merged_keys(held, self._read(chosen, _MERGED))
            self._write(place(i), keys[:_MERGED])
            return from_a + takes_a, *keys[_MERGED:]

        context.loop(steps, step, (const(1), *self._read(head(a, ZERO), _MERGED)))

    def merge(self, output: Output) -> None:
        """Goes straight from memory to memory, except for what does not fill a step."""
        context, size, count = self.context, self.step * self.key, output.value.shape[0]
        with self._padding() as rest_a, self._padding() as rest_b, self._padding() as rest:
            a, b, target = (
                _Run(context.pointer(x, (ZERO,)), x.shape[0] // self.step, after)
                for x, after in zip((*output.value.args, output.target), (rest_a, rest_b, rest))
            )
            for run, x in zip((a, b), output.value.args):
                self._copy(run.address + run.steps * size, run.rest, x.shape[0] % self.step)
            steps = scalar.cdiv(count, self.step)
            self._merge_runs(
                a, b, steps, lambda i: scalar.select(i < target.steps, target.address + i * size, rest), is_far=True
            )
            self._copy(rest, target.address + target.steps * size, count % self.step)

    def sort(self, output: Output) -> None:
        context, (keys,) = self.context, output.value.args
        rows, length, positions = keys.shape[:-1], keys.shape[-1], AXES[: len(keys.shape)]
        is_tiny = context.assumptions.at_most(length, 2 * self.width)
        registers = 2 if is_tiny else _MERGED if length.hi <= self.step else _SORTED
        run = registers * self.width
        padded, merges = round_up(length, run), not is_tiny and length.hi > run
        passes = context.let(doublings(padded // run)) if merges else ZERO
        with context.scratch(self.dtype, (const(1 + merges), *rows, padded)) as sides, self._padding() as end:

            def pad(*at: Expr) -> None:
                self._pad(context.pointer(sides, (ZERO, *at, padded - run)), registers)

            def row(*at: Expr) -> None:
                first, second = (context.pointer(sides, (side, *at, ZERO)) for side in (ZERO, ONE))
                if merges:
                    context.routine(self._long_row, first, second, end, length, output.value.shape[-1], passes)
                else:
                    context.loop(padded // run, lambda _: self._network(first, registers))

            context.branch(length < padded, lambda: context.nest(rows, pad))
            sweep(context, [Output(arrays.view(sides, keys.shape, [ZERO, *positions]), keys)])
            context.nest(rows, row)
            sweep(context, [output._replace(value=arrays.view(sides, output.value.shape, [passes & 1, *positions]))])

    def _long_row(self, first: Expr, second: Expr, end: Expr, length: Expr, count: Expr, passes: Expr) -> None:
        """Sorts the keys at `first`. They end there, or after an odd number of passes at `second`."""
        context, run = self.context, _SORTED * self.width
        padded, wanted = round_up(length, run), scalar.cdiv(count, self.step)

        def merge_pass(_: Expr, source: Expr, target: Expr, pitch: Expr) -> Shape:
            def pair(i: Expr) -> None:
                starts, most = [i * pitch * 2, i * pitch * 2 + pitch], scalar.minimum(pitch // self.step, wanted)
                a, b = (
                    _Run(source + at * self.key, scalar.clamp((padded - at) // self.step, 0, most), end)
                    for at in starts
                )
                steps = scalar.minimum(a.steps + b.steps, wanted)
                self._merge_runs(a, b, steps, lambda done: target + (starts[0] + done * self.step) * self.key)

            context.loop(scalar.cdiv(padded, scalar.maximum(pitch * 2, 1)), pair)
            return target, source, pitch * 2

        def in_full() -> None:
            context.loop(padded // run, lambda i: self._network(first + i * run * self.key, _SORTED))
            context.loop(passes, merge_pass, (first, second, const(run)))

        self._unless_monotonic(first, second, first + (second - first) * (passes & 1), length, in_full)

    def _network(self, address: Expr, registers: int) -> None:
        self._write(address, networks.sorted_keys(self._read(address, registers)))

    def _unless_monotonic(self, keys: Expr, spare: Expr, final: Expr, length: Expr, sort: Callable[[], None]) -> None:
        """A row that only rises is copied to `final`, and one that only falls is turned round on the way."""
        context, width = self.context, self.width

        def each_vector(size: Expr, step: Callable[..., Sequence[Expr] | None], *inits: Expr) -> Shape:
            """The last vector overlaps the one before it."""
            count = scalar.cdiv(size, width)
            return context.loop(
                count, lambda i, *rest: step(scalar.minimum(i * width, size - width) * self.key, *rest), inits
            )

        def compare(offset: Expr, rises: Expr, falls: Expr) -> Shape:
            (left,), (right,) = self._read(keys + offset), self._read(keys + offset + self.key)
            return scalar.select(left < right, 1, rises), scalar.select(right < left, 1, falls)

        def directions() -> Shape:
            found = each_vector(length - 1, compare, *[loops.splat(const(0, self.dtype), width)] * 2)
            return tuple(loops.fold("max", lanes, 0) > 0 for lanes in found)

        def turn(offset: Expr) -> None:
            (lanes,) = self._read(keys + (length - width) * self.key - offset)
            self._write(spare + offset, [loops.shuffle(lanes, lanes, range(width)[::-1])])

        def copy() -> None:
            context.branch(falls, lambda: each_vector(length, turn))
            source = scalar.select(falls, spare, keys)
            each_vector(length, lambda offset: self._write(final + offset, self._read(source + offset)))

        def looks_monotonic() -> Shape:
            a, b, c, d = (context.read(self.dtype, 0, keys, const(k * 16 * self.key)) for k in range(4))
            return (scalar.eq(a < b, b < c) & scalar.eq(b < c, c < d),)

        (may_be,) = context.branch(length > 64, looks_monotonic, lambda: [FALSE])
        rises, falls = context.branch(may_be, directions, lambda: [TRUE, TRUE])
        context.branch(rises & falls, sort, copy)
