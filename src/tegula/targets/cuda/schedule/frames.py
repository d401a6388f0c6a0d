"""Evaluates array expressions in a thread's registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from tegula.ir import arrays, scalar
from tegula.ir.accesses import everywhere
from tegula.ir.expr import AXES, TRUE, ZERO, Buffer, Expr, Shape, Var, const
from tegula.ir.repeats import division, undivided
from tegula.targets.cuda.facts import divided, split
from tegula.targets.cuda.layouts import Layout
from tegula.targets.cuda.schedule import transfers
from tegula.targets.cuda.schedule.kernel import Held, Kernel
from tegula.types import limits
from tegula.types.dtypes import f32, i32, i64, u32

_SHARERS = 8  # quotients with one divisor, from which its reciprocal pays
_WORTH_A_BRANCH = 16  # different conditions of one select


class Frame:
    """The part of an array of some `shape` that the threads hold at one time: a `chunk` that starts at `origin`.

    `registers` has the coordinates of each register, counted from the thread's `first` element. A register whose
    element lies outside the shape holds anything.
    """

    def __init__(
        self, kernel: Kernel, layout: Layout, shape: Shape, chunk: Sequence[int], origin: Shape | None = None
    ) -> None:
        self.kernel, self.layout, self.shape, self.chunk = kernel, layout, shape, tuple(chunk)
        self.origin = origin or (ZERO,) * len(shape)
        self.first = tuple(start + layout.place(axis) for axis, start in enumerate(self.origin))
        self.offsets = Held(layout, self.chunk).offsets
        self.registers = list(itertools.product(*self.offsets))
        self.gathered: dict[Expr, list[Expr]] = {}  # in each register, the position that a variable stands for
        self.updated: set[Buffer] = set()  # memory that only the thread that writes an element may read
        self._known: dict[tuple[Expr, Shape], list[Expr]] = {}
        self._inside: dict[tuple[int, int], Expr] = {}

    def inside(self, axis: int, offset: int) -> Expr:
        if (axis, offset) not in self._inside:
            self._inside[axis, offset] = const(offset) < self.shape[axis] - self.first[axis]
        return self._inside[axis, offset]

    def valid(self, axes: Collection[int], granules: Mapping[int, int] = {}, also: Expr = TRUE) -> list[Expr]:
        """Whether each register is inside along some axes. Along one with a granule, so many are in or out together."""

        @functools.cache
        def both(place: tuple[int, ...]) -> Expr:
            return scalar.every([also, *map(self.inside, axes, place)])

        steps = [(axis, granules.get(axis, 1)) for axis in axes]
        return [both(tuple([at[axis] // step * step for axis, step in steps])) for at in self.registers]

    def at_an_edge(self, axes: Collection[int]) -> Frame:
        """The same frame, for a rare branch: its masks are computed there, and not kept from one to the next."""
        sizes = [self.kernel.hidden(n) if k in axes and n.hi <= i32.high else n for k, n in enumerate(self.shape)]
        return Frame(self.kernel, self.layout, tuple(sizes), self.chunk, self.origin)

    def all_valid(self, axes: Iterable[int]) -> Expr:
        return scalar.every([self.inside(axis, self.offsets[axis][-1]) for axis in axes])

    @property
    def places_in_buffer(self) -> list[tuple[int, ...]]:
        """Each register's coordinates in a held buffer, which a chunk that a loop moves does not follow."""
        return [
            tuple([at + (start.value or 0) for at, start in zip(register, self.origin)]) for register in self.registers
        ]

    @property
    def is_owner(self) -> Expr:
        """Holds in one of the threads that have copies of the same elements."""
        return scalar.eq(self.kernel.thread & self.layout.copies, 0) if self.layout.copies else TRUE

    def values(self, x: Expr, formulas: Shape | None = None) -> list[Expr]:
        """The elements of `x` at a position, which is a formula in `AXES`, for each register."""
        if not arrays.is_array(x):
            return [x] * len(self.registers)
        key = x, (everywhere(self.shape).position if formulas is None else formulas) if x.shape else ()
        if key not in self._known:
            self._known[key] = self._evaluate(*key)
        return self._known[key]

    def stand_in(self, positions: list[Expr]) -> Var:
        self.gathered[var := Var("@gathered", lo=0, hi=limits.EXTENT)] = positions
        return var

    def _evaluate(self, x: Expr, formulas: Shape) -> list[Expr]:
        if x in self.kernel.held:
            return self._look_up(x, formulas)
        if arrays.is_source(x):
            return transfers.load(self, x, formulas)
        if x.op == "view":
            return self.values(x.args[0], arrays.at(x.args[1:], formulas))
        if x.op == "fill":
            return self.spread(arrays.at(x.args, formulas)[0])
        if x.op == "gather":
            found = division(x.args[1]) if x.args[1].op == "floordiv" else None
            position = arrays.at(found[:1], formulas)[0] // found[1] if found else None
            if position is None or undivided(position) is not position:  # else `reached` has this formula too
                position = self.stand_in(self.values(x.args[1], formulas))
            return self.values(x.args[0], arrays.replaced(formulas, x.attr, position))
        operands = [self.values(arg, formulas) for arg in x.args]
        if x.op == "select" and (everywhere_true := _all_of(operands[0])):
            usual = self.kernel.pinned(operands[1])
            return list(
                self.kernel.branch(everywhere_true, lambda: usual, lambda: each(x, operands[0], usual, operands[2]))
            )
        if x.op == "div" and x.dtype is f32 and _SHARERS * len(set(operands[1])) <= len(set(operands[0])):
            return _quotients(self.kernel, *map(self.kernel.pinned, operands))
        return each(x, *operands)

    def spread(self, formula: Expr) -> list[Expr]:
        """A scalar formula in `AXES`, for each register."""
        columns = {var: column for var, column in self.gathered.items() if var in formula.free}
        for axis, start in enumerate(self.first):
            if AXES[axis] in formula.free:
                places = {offset: start + offset for offset in self.offsets[axis]}
                columns[AXES[axis]] = [places[register[axis]] for register in self.registers]
        at = functools.cache(lambda *position: arrays.substitute(formula, dict(zip(columns, position))))
        return list(map(at, *columns.values())) if columns else [formula] * len(self.registers)

    def _look_up(self, buffer: Expr, formulas: Shape) -> list[Expr]:
        held, contents = self.kernel.held[buffer], self.kernel.cells[buffer]
        by_place, nothing = dict(zip(itertools.product(*held.offsets), contents)), const(0, buffer.dtype)
        route = route_to(held, formulas, self.layout, self.kernel.facts.capacities(self.shape))
        assert route is not None
        return [
            by_place.get(tuple([shift if axis is None else at[axis] + shift for axis, shift in route]), nothing)
            for at in self.places_in_buffer
        ]


def route_to(
    held: Held, formulas: Shape, layout: Layout, capacities: Sequence[int]
) -> list[tuple[int | None, int]] | None:
    """For each axis of a held array, the axis of a frame that it follows and by what shift, if every thread finds what
    it reads at `formulas` among its own registers."""
    route: list[tuple[int | None, int]] = []
    for own, formula in enumerate(formulas):
        varying, shift = split(formula)
        if varying is not ZERO and varying not in AXES:
            return None
        axis = None if varying is ZERO else AXES.index(varying)
        if axis is not None and capacities[axis] > held.capacities[own] << 6:
            return None
        offsets = [0] if axis is None else layout.offsets(axis, capacities[axis])
        if any(offset + shift & held.layout.mask(own) for offset in offsets) or shift < 0:
            return None
        route.append((axis, shift))
    followed = [axis for axis, _ in route]
    for theirs, ours in zip(held.layout.bits, layout.bits):
        if ours and 1 << ours[1] >= capacities[ours[0]]:
            continue  # a thread with this bit has no elements
        if theirs and 1 << theirs[1] >= held.capacities[theirs[0]]:
            return None
        wanted = [(own, ours[1]) for own, axis in enumerate(followed) if ours and axis == ours[0]]
        if wanted != [theirs] * bool(theirs):
            return None
    return route


def each(x: Expr, *operands: Sequence[Expr]) -> list[Expr]:
    """The operation at the top of `x`, register by register."""
    return list(map(functools.cache(lambda *args: _applied(x, args)), *operands))


def _applied(x: Expr, args: Shape) -> Expr:
    """Positions stay polynomials as far as they can, so that registers share all but a constant."""
    if x.op == "floordiv" and x.dtype is i64 and (args[1].value or 0) > 0:
        return divided(args[0], args[1].value)[0]
    if x.op in ("lt", "le") and (a := _position(args[0])) and (b := _position(args[1])):
        varying, shift = split(b - a)
        if varying.lo > -(1 << 62) and varying.hi < 1 << 62:
            return const(-shift - (x.op == "le")) < varying
    return arrays.rebuild(x, args, ())


def _position(x: Expr) -> Expr | None:
    """An integer as a small i64, if it is one already or a harmless cast of one."""
    if x.op == "cast" and x.dtype.is_integer and x.dtype.low <= x.args[0].lo and x.args[0].hi <= x.dtype.high:
        x = x.args[0]
    return x if x.dtype is i64 and x.lo > -(1 << 60) and x.hi < 1 << 60 else None


def _all_of(conditions: Sequence[Expr]) -> Expr | None:
    """One cheap test of whether many conditions all hold, as they do in a tile that a mask does not cut."""
    distinct = dict.fromkeys(conditions)
    if len(distinct) < _WORTH_A_BRANCH or any(x.op != "lt" or x.args[0].op != "const" for x in distinct):
        return None
    strictest: dict[Expr, Expr] = {}
    for condition in sorted(distinct, key=lambda condition: condition.args[0].value):
        strictest[condition.args[1]] = condition
    return scalar.every(strictest.values()) if len(strictest) <= 4 else None


def _quotients(kernel: Kernel, tops: list[Expr], bottoms: list[Expr]) -> list[Expr]:
    """A product with the reciprocal, corrected once by its exact remainder, is the rounded quotient (Markstein).

    That holds while nothing overflows or underflows, so a thread with extreme values divides.
    """
    sizes = [scalar.bitcast(top, u32) << 1 for top in dict.fromkeys(tops)]
    least = functools.reduce(scalar.minimum, [size - 1 for size in sizes])  # zero wraps round
    is_tame = (least >= 127 - 80 << 24) & (functools.reduce(scalar.maximum, sizes) < 127 + 80 << 24)
    for bottom in dict.fromkeys(bottoms):
        is_tame &= (bottom > 2.0**-40) & (bottom < 2.0**40)

    def quickly(top: Expr, bottom: Expr) -> Expr:
        guess = top * (reciprocal := 1.0 / bottom)
        return scalar.apply("fma", -scalar.apply("fma", guess, bottom, -top), reciprocal, guess)

    slowly = functools.partial(map, Expr.__truediv__, tops, bottoms)
    return list(kernel.branch(is_tame, lambda: list(map(quickly, tops, bottoms)), lambda: list(slowly())))
