"""Evaluates array expressions at one position, or at a vector of positions."""

from __future__ import annotations

from collections.abc import Sequence

from tegula.ir import arrays, loops, polynomial, scalar, semantics
from tegula.ir.expr import ONE, TRUE, ZERO, Expr, Shape, Var, const, nodes
from tegula.ir.paddings import padded_part
from tegula.ir.repeats import division, parts_of
from tegula.schedule.context import Context
from tegula.schedule.divisions import by_reciprocal
from tegula.schedule.fields import Fields
from tegula.schedule.layout import LINE, is_short_step, step_kind
from tegula.schedule.powers import by_multiplying
from tegula.schedule.prefetching import AHEAD, has_many_short_rows, is_read_by_rows, lead_by_rows
from tegula.schedule.streaming import OrderedRead, OrderedWrite, Stream
from tegula.schedule.tables import looked_up, table_lanes
from tegula.types import limits
from tegula.types.dtypes import DType, bool_, i32, i64, integer, u8

_HALF = LINE // 2  # bytes. Where the last cache is nearly full, AMD's cores move whole lines up to a quarter slower

LANE = Var("@lane", lo=0, hi=1024)
"""In an index, the number of the lane."""


class Elements:
    """One step of a loop, `width` lanes wide (0 for a scalar), of which the first `count` are valid (`None` for all).

    The other lanes hold anything, unless `zeroed`.
    """

    def __init__(self, context: Context, width: int = 0, count: Expr | None = None, zeroed: bool = False) -> None:
        self.reads_on = False  # whether the loop goes on for long through the same memory
        self.is_light = False  # whether it does little but move that memory
        self.context, self.width, self.zeroed = context, width, zeroed
        self.count = None if count is None or count.lo >= width else count
        self.known: dict[tuple[Expr, Shape], Expr] = {}
        self._prefetched: list[tuple[Expr, Expr]] = []
        self._vectors: dict[Var, Expr] = {LANE: loops.ramp(width, i64)}  # the variables that differ from lane to lane

    @property
    def valid(self) -> Expr | None:
        return self.count and loops.ramp(self.width) < scalar.cast(self.count, i32)

    def vector(self, x: Expr, index: Shape) -> Expr:
        """The elements of `x`, in all lanes even if they are the same."""
        value = self.value(x, index)
        if self.zeroed and self.valid and not (arrays.is_memory(x) and value.shape):
            value = scalar.select(self.valid, value, 0)
        return loops.splat(value, self.width)

    def value(self, x: Expr, index: Shape) -> Expr:
        if not arrays.is_array(x):
            return x
        if (x, index) not in self.known:
            self.known[x, index] = self._evaluate(x, index)
        return self.known[x, index]

    def _evaluate(self, x: Expr, index: Shape) -> Expr:
        if arrays.is_source(x):
            return self._load(x, index)
        if x.op == "view":
            return self.value(x.args[0], arrays.at(x.args[1:], index))
        if x.op == "fill":
            return self._spread(arrays.at(x.args, index)[0], x.dtype)
        if x.op == "cast" and x.args[0].op == "fill" and x.args[0].dtype is i64:  # an iota needs no 64-bit lanes
            fits = i32.low <= x.args[0].lo and x.args[0].hi <= i32.high
            narrow = x.dtype if x.dtype.is_integer else i32 if fits else i64
            return scalar.cast(self._spread(arrays.at(x.args[0].args, index)[0], narrow), x.dtype)
        if x.op in semantics.COMPARISONS and (compared := self._compare_positions(x, index)):
            return compared
        if x.op == "cast" and (split := self._split_words(x, index)):
            return split
        if x.op == "mod" and (found := division(x)):
            first, steps = self._split(arrays.at(found[:1], index)[0])
            if steps == {LANE: ONE}:
                return scalar.cast((loops.ramp(self.width) + scalar.cast(first % found[1], i32)) % found[1], i64)
        if x.op == "gather" and x.args[1].op == "floordiv" and (found := division(x.args[1])):
            return self._repeated(x, index, arrays.at(found[:1], index)[0], found[1])
        if x.op == "gather":
            return self._gathered(x, index)
        if x.op == "concat":
            return self._load_padded(x, index)
        operands = tuple(self.value(arg, index if arg.shape else ()) for arg in x.args)
        return by_multiplying(by_reciprocal(arrays.rebuild(x, operands, ())))

    def _compare_positions(self, x: Expr, index: Shape) -> Expr | None:
        """Where one side counts the lanes, only its distance from the other matters, which needs no 64-bit lanes."""
        sides = [side.args[0] if side.op == "fill" else side for side in x.args]
        if any(side.shape or side.dtype is not i64 for side in sides):
            return None
        left, right = arrays.at(tuple(sides), index)
        if max(left.hi - right.lo, right.hi - left.lo) >= i64.high:
            return None
        first, steps = self._split(left - right)
        if steps.keys() != {LANE} or steps[LANE].value not in (1, -1):
            return None
        limit = scalar.cast(scalar.clamp(-first, -self.width, self.width), i32)
        return scalar.apply(x.op, loops.ramp(self.width) * steps[LANE].value, limit)

    def _split_words(self, x: Expr, index: Shape) -> Expr | None:
        """Lanes that are the successive parts of wider elements are just the bytes of a vector of those."""
        if (found := parts_of(x)) is None or self.width * x.dtype.size <= found[0].dtype.size:
            return None
        (words, axis, formula), ratio = found, found[0].dtype.size // x.dtype.size
        first, steps = self._split(arrays.at([formula], index)[0])
        others = arrays.replaced(index, axis, ZERO)
        if steps != {LANE: ONE} or (first % ratio).value != 0 or any(self._split(i)[1] for i in others):
            return None
        elements = Elements(self.context, self.width // ratio, self.count and scalar.cdiv(self.count, ratio))
        return loops.reinterpret(elements.vector(words, arrays.replaced(index, axis, first // ratio + LANE)), x.dtype)

    def _load_padded(self, x: Expr, index: Shape) -> Expr:
        """Along a long or a strided row, masks are kept for the few vectors that reach the padding."""
        memory, position, whole = x, index, TRUE
        while memory.op == "concat":
            axis, (memory, start) = memory.attr, padded_part(memory)
            position = arrays.replaced(position, axis, position[axis] - start)
            first, steps = self._split(position[axis])
            for end in first, first + steps.get(LANE, ZERO) * (self.width - 1):
                whole &= (end >= 0) & (end < memory.shape[axis])

        def masked() -> list[Expr]:
            return [loops.splat(self._padded(x, index, self.valid or TRUE), self.width)]

        def plain() -> list[Expr]:
            return [Elements(self.context, self.width, self.count).vector(memory, position)]

        offset = self.context.address(memory, position)[1]
        lanes = self.context.machine.lanes  # below 16, masks have no registers of their own
        is_long_row = (padded_part(x)[0] is memory or lanes < 16) and self.width > lanes
        if self._split(offset)[1].keys() != {LANE} or not (is_long_row or self._kind(offset, x.dtype)[1] == "strided"):
            return masked()[0]
        return self.context.branch(whole, plain, masked)[0]

    def _padded(self, x: Expr, index: Shape, inside: Expr) -> Expr:
        """Memory with constants around it. Only the lanes that are `inside` may be read."""
        if x.op != "concat":
            return self._load_where(x, index, inside)
        part, start = padded_part(x)
        filler = next(other.args[0] for other in x.args if other is not part)
        position, dtype = index[x.attr] - start, i32 if x.shape[x.attr].hi < 1 << 30 else i64
        unsigned = integer(dtype.bits, signed=False)
        within = scalar.bitcast(self._spread(position, dtype), unsigned) < scalar.cast(part.shape[x.attr], unsigned)
        value = self._padded(part, arrays.replaced(index, x.attr, position), inside & within)
        is_zero = filler is const(0, x.dtype) and all(o.args[0] is filler for o in nodes([x]) if o.op == "fill")
        return value if is_zero else scalar.select(within, value, filler)

    def _load_where(self, x: Expr, index: Shape, inside: Expr) -> Expr:
        """Elements of a view of memory, and zeros for the lanes that are not `inside`."""
        context, (base, offset) = self.context, self.context.address(x, index)
        first, kind, _ = self._kind(offset, x.dtype)
        if not self.width:
            zero = const(0, x.dtype)
            return context.branch(inside, lambda: [context.read(x.dtype, 0, base, first)], lambda: [zero])[0]
        offsets = first if kind == "dense" else loops.splat(self._spread(offset, i64), self.width)
        return context.read(x.dtype, self.width, base, offsets, loops.splat(inside, self.width))

    def _gathered(self, x: Expr, index: Shape) -> Expr:
        position = self.value(x.args[1], index)
        source, row = x.args[0], arrays.replaced(index, x.attr, LANE)
        if position.shape and not any(self._split(i)[1] for k, i in enumerate(row) if k != x.attr):
            if is_read_by_rows(self.context, x):
                base, offset = self.context.address(source, index)
                lead = lead_by_rows(self.context, arrays.unview(source)[0])
                self._prefetch(base, self._split(offset)[0] + lead, self.width * x.dtype.size)
            if lanes := table_lanes(self.context, x, self.width):
                table = Elements(self.context, lanes, scalar.minimum(source.shape[x.attr], lanes), zeroed=True)
                return looked_up(self.context, table.vector(source, row), position)
        if position.shape:
            self._vectors[stand_in := Var("@gathered", lo=0, hi=limits.EXTENT)] = position
            position = stand_in
        return self.value(source, arrays.replaced(index, x.attr, position))

    def _repeated(self, x: Expr, index: Shape, position: Expr, times: int) -> Expr:
        """A gather at `position // times`. Where runs of lanes share an element, it is computed once for each run."""
        (first, steps), run = self._split(position), min(times, self.width)
        start = arrays.replaced(index, x.attr, first // times)
        if not steps:
            return self.value(x.args[0], start)
        width = self.width // run
        is_regular = steps == {LANE: ONE} and max(times, self.width) % run == 0
        if not is_regular or any(self._split(i)[1] for i in start):
            return self._gathered(x, index)

        def shared() -> list[Expr]:
            count = self.count and scalar.cdiv(self.count, run)
            place = arrays.replaced(start, x.attr, start[x.attr] + LANE) if width > 1 else start
            value = Elements(self.context, width * (width > 1), count if width > 1 else None).value(x.args[0], place)
            return [loops.shuffle(value, value, [lane // run for lane in range(self.width)]) if value.shape else value]

        def apart() -> list[Expr]:
            return [loops.splat(Elements(self.context, self.width, self.count)._gathered(x, index), self.width)]

        if (aligned := scalar.eq(first % run, 0)).value:
            return shared()[0]
        return self.context.branch(aligned, lambda: [loops.splat(shared()[0], self.width)], apart)[0]

    def _split(self, formula: Expr) -> tuple[Expr, dict[Var, Expr]]:
        """A linear formula, as its value in lane 0 and its step for each variable that differs between lanes."""
        steps = {var: polynomial.coefficient(formula, var) or ZERO for var in self._vectors if var in formula.free}
        return arrays.substitute(formula, dict.fromkeys(steps, ZERO)), steps

    def _spread(self, formula: Expr, dtype: DType) -> Expr:
        first, steps = self._split(formula)
        total = scalar.cast(first, dtype)
        for var, step in steps.items():
            varying = loops.ramp(self.width, dtype) if var is LANE else scalar.cast(self._vectors[var], dtype)
            total += varying if step.value == 1 else varying * scalar.cast(step, dtype)
        return total

    def _kind(self, offset: Expr, dtype: DType) -> tuple[Expr, str, Expr]:
        """Lane 0's offset, how the other lanes follow it, and the condition under which they are dense."""
        first, steps = self._split(offset)
        step = steps.get(LANE, ZERO)
        kind = "strided" if steps.keys() - {LANE} else step_kind(step, dtype, self.context.assumptions)
        return first, kind, scalar.eq(step, dtype.size)

    def _load(self, source: Expr, index: Shape) -> Expr:
        context, dtype, memory = self.context, source.dtype, self.context.locate(source)
        first, kind, is_dense = self._kind(offset := memory.at(index), dtype)
        if kind == "same":
            return context.read(dtype, 0, memory.base, first)

        def dense() -> list[Expr]:
            masked = memory.padded is None or self.zeroed
            if (self.reads_on and source.buffers & context.streams.inputs) or self._is_unforeseen(source):
                self._prefetch(memory.base, first + AHEAD, self.width * dtype.size)
            if self.is_light and memory.padded is None and self._spans_lines(dtype):
                var = Var("v", dtype, loops.vector(self.width))
                context.emit(OrderedRead(var, memory.base, first, piece=_HALF))
                return [var]
            return [context.read(dtype, self.width, memory.base, first, self.count if masked else None)]

        def strided() -> list[Expr]:
            step = self._short_step(offset, dtype)
            if step and (step > 0 or self.count is None or context.machine.has_masks(dtype)):
                return self._every(step, source, first)
            return [context.read(dtype, self.width, memory.base, self._spread(offset, i64), self.count)]

        if kind == "unknown":
            return context.branch(is_dense, dense, strided)[0]
        return (dense if kind == "dense" else strided)()[0]

    def _is_unforeseen(self, source: Expr) -> bool:
        return self.count is not None and has_many_short_rows(self.context, source)

    def _spans_lines(self, dtype: DType) -> bool:
        return self.count is None and dtype is not bool_ and self.width * dtype.size > LINE

    def _prefetch(self, base: Expr, offset: Expr, size: int) -> None:
        """Once for reads that are all but the same. A light sweep into the caches runs far enough ahead by itself."""
        gaps = ((offset - other).value for place, other in self._prefetched if place is base)
        if not any(gap is not None and abs(gap) < LINE for gap in gaps):
            self._prefetched.append((base, offset))
            pays = self.context.streams.bypass if self.is_light else TRUE
            self.context.branch(pays, lambda: self.context.prefetch_lines(base, offset, size))

    def _short_step(self, offset: Expr, dtype: DType) -> int | None:
        """The elements from lane to lane, if they are so few that it pays to load those between as well."""
        steps, assumptions = self._split(offset)[1], self.context.assumptions
        if steps.keys() != {LANE} or not assumptions.knows(steps[LANE]):
            return None
        is_short = is_short_step(steps[LANE], dtype, assumptions)
        return (assumptions.fix(steps[LANE]) or 0) // dtype.size if is_short else None

    def _every(self, step: int, source: Expr, first: Expr, places: Sequence[int] = (0,)) -> list[Expr]:
        """Loads from the lowest element that is wanted to the highest, and picks the lanes' own at each place."""
        context, dtype, base, width = self.context, source.dtype, self.context.locate(source).base, self.width
        if self.reads_on and source.buffers & context.streams.inputs:
            lead = const(AHEAD) if step > 0 else lead_by_rows(context, source)
            self._prefetch(base, first + lead, width * abs(step) * dtype.size)
        behind, reach = (width - 1) * max(-step, 0), (width - 1) * abs(step) + places[-1]
        picked: dict[int, Expr] = {}
        for start in (min(start, reach + 1 - width) for start in range(0, reach + 1, width)):
            count = self.count and scalar.clamp((self.count - 1) * step + places[-1] + 1 - start, 0, width)
            if self.count and step < 0:
                count = loops.ramp(width) >= scalar.cast((self.count - 1) * step + behind - start, i32)
            elif count and self.count and places[-1] >= step:
                count = scalar.select(self.count > 0, count, 0)
            part = context.read(dtype, width, base, first + (start - behind) * dtype.size, count)
            for place in places:
                wanted = (lane * step + behind + place - start for lane in range(width))
                order = [width + at if 0 <= at < width else lane for lane, at in enumerate(wanted)]
                picked[place] = loops.shuffle(picked.get(place, part), part, order)
        return [picked[place] for place in places]

    def load_fields(self, fields: Fields, index: Shape) -> None:
        """Reads them all, for later calls of `value`."""
        first = self._split(self.context.address(fields.views[0], index)[1])[0]
        values = self._every(fields.step, arrays.unview(fields.views[0])[0], first, fields.places)
        for (source, formulas), value in zip(map(arrays.unview, fields.views), values):
            self.known[source, arrays.at(formulas, index)] = value

    def hold_field(self, target: Expr, index: Shape, value: Expr) -> None:
        """Changes one field for later calls of `value`, and leaves it to `store_fields`."""
        source = arrays.unview(target)[0]
        others = {key: old for key, old in self.known.items() if key[0] is source}
        self.remember(target, index, loops.splat(value, self.width))
        self.known = others | self.known

    def store_fields(self, fields: Fields, index: Shape) -> None:
        """Writes whole records, whose fields are all held."""
        (base, offset), step, width = self.context.address(fields.views[0], index), fields.step, self.width
        values, size = [self.value(view, index) for view in fields.views], fields.views[0].dtype.size
        for start in range(0, step * width, width):
            places, part = [divmod(start + lane, step) for lane in range(width)], values[0]
            for number, value in enumerate(values):
                order = [width + record if field == number else lane for lane, (record, field) in enumerate(places)]
                part = loops.shuffle(part, value, order)
            count = self.count and scalar.clamp(self.count * step - start, 0, width)
            self.context.write(base, self._split(offset)[0] + start * size, part, count)

    def assign(self, target: Expr, index: Shape, value: Expr, whole: bool = False) -> None:
        """Stores, for later outputs of the same step to read without a load."""
        if self.context.unstored.isdisjoint(target.buffers):
            self.store(target, index, value, whole)
        self.remember(target, index, value)

    def remember(self, target: Expr, index: Shape, value: Expr) -> None:
        source, formulas = arrays.unview(target)
        self.known = {key: old for key, old in self.known.items() if key[0].free.isdisjoint(source.buffers)}
        self.known[source, arrays.at(formulas, index)] = value

    def store(self, target: Expr, index: Shape, value: Expr, whole: bool = False) -> None:
        """Writes to a view of memory. If it is `whole`, what lies beside it in its buffer may be overwritten."""
        context, (source, formulas) = self.context, arrays.unview(target)
        memory, position, value = context.locate(source), arrays.at(formulas, index), loops.splat(value, self.width)
        first, kind, _ = self._kind(offset := memory.at(position), target.dtype)

        def cached() -> None:
            if kind == "dense" and memory.padded is None and self._spans_lines(target.dtype):
                context.emit(OrderedWrite(memory.base, first, value, piece=_HALF if self.is_light else LINE))
                return
            roomy = whole and memory.padded is not None and LANE in position[memory.padded].free
            count = None if roomy and self.width <= context.machine.lanes else self.count
            if count is not None and memory.padded is None and (self.reads_on or self._is_unforeseen(source)):
                self._prefetch(memory.base, first + AHEAD // 2, self.width * target.dtype.size)
            context.write(memory.base, first, value, count)

        if kind == "dense" and source.buffers & context.streams.outputs and self.width * target.dtype.size >= LINE:
            value = context.let(scalar.cast(value, u8) if value.dtype is bool_ else value)
            is_whole = TRUE if self.count is None else self.count >= self.width
            streams = context.streams.bypass & scalar.eq((memory.base + first) & (LINE - 1), 0) & is_whole
            context.branch(streams, lambda: context.emit(Stream(memory.base, first, value)), cached)
        elif not self.width or kind == "dense":
            cached()
        elif self.count is None and (steps := self._split(offset)[1]).keys() == {LANE}:
            short = self._short_step(offset, target.dtype)
            step = const(short * target.dtype.size) if short else steps[LANE]
            context.emit(loops.Spread(memory.base, first, step, value))
        else:
            context.write(memory.base, loops.splat(self._spread(offset, i64), self.width), value, self.count)
