"""A store on the vector unit: loops over the tiles of its target, and computes the value of each."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from tegula.ir import arrays, polynomial, scalar, semantics
from tegula.ir.accesses import Access, Role, contains, is_position, reached
from tegula.ir.expr import AXES, ZERO, Expr, Shape, Var, const, nodes
from tegula.targets.ascend import formulas
from tegula.targets.ascend.chips import EXTENT, carrier, round_up
from tegula.targets.ascend.places import Places, TooWideError, at_origin, lanes_in
from tegula.targets.ascend.reports import unexportable
from tegula.targets.ascend.scalars import is_computable, needs_64_bits, span
from tegula.targets.ascend.vectors import Held, Lane, Lanes, Operand, Vectors
from tegula.types.dtypes import bool_, f32, i32

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
_UNARY = "exp", "log", "sqrt", "abs", "neg"
_BINARY = "add", "sub", "mul", "div", "max", "min", "pow", "and", "or", "xor", "shl", "shr"
_WRAPPING = "add", "sub", "mul", "neg", "shl", "not"
_LATER = Var("@later", lo=0, hi=EXTENT)  # the position in a loop that has not started yet

OPERATIONS = {
    *_UNARY,
    *_BINARY,
    *formulas.ON_FLOATS,
    *semantics.COMPARISONS,
    "cast",
    "select",
    "not",
    "mod",
    "floordiv",
}


class Limits(NamedTuple):
    """The most rows and columns of a tile."""

    rows: int
    columns: int


def _reduces(x: Expr) -> bool:
    return x.op == "reduce" or (x.op == "native" and x.attr[0] in ("tcolsum", "trowargmax"))


class Sweep:
    """One attempt at a store. `used` says how large its tiles have come out."""

    def __init__(self, vectors: Vectors, places: Places, limits: Limits) -> None:
        self._vectors, self._places, self._limits = vectors, places, limits
        self._scalars, self._writer = vectors.tiles.scalars, vectors.tiles.writer
        self._lanes: dict[tuple[int, Expr, int], Lane] = {}
        self.used = Limits(0, 0)

    def _capacity(self, size: Expr, is_row: bool) -> int:
        field = "rows" if is_row else "columns"
        capacity = min(round_up(size.hi, self._vectors.unit), getattr(self._limits, field))
        self.used = self.used._replace(**{field: max(capacity, getattr(self.used, field))})
        return capacity

    def _lane(self, capacity: int, valid: Expr, taken: Lanes) -> Lane:
        """Like lanes are one, so that what a reduction and its user both need is computed once."""
        for number in itertools.count():
            lane = self._lanes.setdefault(
                (capacity, valid, number), Lane(Var("lane", lo=0, hi=capacity - 1), capacity, valid)
            )
            if lane not in taken:
                break
        return lane

    def store(self, target: Expr, value: Expr, width: int, is_shared: bool) -> None:
        """The last `width` axes that are longer than 1 become lanes."""
        shape, (source, place) = target.shape, arrays.unview(target)
        along = [axis for axis, size in enumerate(shape) if size.hi > 1][::-1][:width][::-1]
        by_rows = any(
            x.op == "reduce" and x.attr[1] == (len(x.shape) - 1,) and len(x.shape) > 1 for x in nodes([value])
        )
        steps = {axis: self._capacity(shape[axis], axis != along[-1] or (by_rows and not along[1:])) for axis in along}
        counts = [scalar.cdiv(size, steps.get(axis, 1)) for axis, size in enumerate(shape)]
        inner = along[-1] if along and counts[along[-1]].hi > 1 and self._repeats(value, along[-1]) else None
        outer = [const(1) if axis == inner else count for axis, count in enumerate(counts)]
        with self._scalars.grid(outer, is_shared) as point:

            def tile(numbers: Shape) -> tuple[Shape, Lanes]:
                index, lanes = list(numbers), tuple[Lane, ...]()
                for axis, step in steps.items():
                    start, valid = span(shape[axis], step, numbers[axis])
                    lanes += (self._lane(step, valid, lanes),)
                    index[axis] = start + lanes[-1].var
                return tuple(index), lanes

            if inner is not None:
                index, lanes = tile(tuple(point))
                self._hoist(value, arrays.replaced(index, inner, _LATER), lanes[:-1])
            with self._scalars.loop(const(1) if inner is None else counts[inner]) as number:
                index, lanes = tile(tuple(point) if inner is None else arrays.replaced(point, inner, number))
                made = self._unwidened(value, index, lanes)
                if isinstance(made, Expr) or made.lanes != lanes:
                    made = self._vectors.spread(self._vectors.widened(made), lanes)
                self._places.write(source, arrays.at(place, index), made)

    def _repeats(self, value: Expr, axis: int) -> bool:
        """Whether some reduction has one result all along an axis."""
        found = reached(value, Access(AXES[: len(value.shape)], (), Role.TOP))
        return any(x.op == "reduce" and all(AXES[axis] not in at.free for at in access.position) for x, access in found)

    def _hoist(self, x: Expr, index: Shape, lanes: Lanes) -> None:
        """Computes the reductions that a loop over `_LATER` would otherwise repeat."""
        found = [pair for pair in reached(x, Access(index, (), Role.TOP)) if _reduces(pair[0])]
        wrapped = {part.args[0] for part, _ in found if part.op == "native"}
        for part, (position, _, _) in found:
            if part not in wrapped and not any(is_position(var) for entry in position for var in entry.free):
                self._value(part, position, lanes)

    def _remembered(self, key: tuple[object, ...], make: Callable[[], Operand]) -> Operand:
        if (self, *key) not in self._writer.known:
            made = make()
            self._writer.known[self, *key] = made
        found: Operand = self._writer.known[self, *key]
        return found

    def _value(self, x: Expr, index: Shape, lanes: Lanes) -> Operand:
        """The elements of `x` at `index`, as f32 or i32."""
        made = self._unwidened(x, index, lanes)
        return self._remembered((made,), lambda: self._vectors.widened(made))

    def _unwidened(self, x: Expr, index: Shape, lanes: Lanes) -> Operand:
        index = tuple(ZERO if size.hi <= 1 else entry for entry, size in zip(index, x.shape))
        lanes = lanes_in(lanes, *index)
        return self._remembered((x, index, lanes), lambda: self._compute(x, index, lanes))

    def _compute(self, x: Expr, index: Shape, lanes: Lanes) -> Operand:
        if is_computable(x):
            return x
        if needs_64_bits(x) or (scalar.is_elementwise(x) and any(map(needs_64_bits, x.args))):
            return self._by_scalars(x, index, lanes)
        if arrays.is_source(x):
            return self._places.read(x, index, lanes)
        if x.op == "view":
            return self._unwidened(x.args[0], arrays.at(x.args[1:], index), lanes)
        if x.op == "fill":
            return self._formula(arrays.at(x.args, index)[0], lanes)
        if x.op == "gather":
            if lanes_in(lanes, *self._reach(x.args[1], index)):
                raise TooWideError
            return self._unwidened(x.args[0], self._scalars.gathered(x, index), lanes)
        if x.op == "concat":
            return self._padded(x, index, lanes)
        return self._reduction(x, index, lanes) if _reduces(x) else self._elementwise(x, index, lanes)

    def _by_scalars(self, x: Expr, index: Shape, lanes: Lanes) -> Operand:
        """The scalar unit computes one element at a time."""
        if lanes_in(lanes, *self._reach(x, index)):
            raise TooWideError
        element = self._scalars.element(x, index)
        if element.op == "cast" and element.dtype.is_float:
            element = scalar.cast(scalar.cast(element.args[0], f32), element.dtype)
        return self._unwidened(element, (), ())

    def _reach(self, x: Expr, index: Shape) -> list[Expr]:
        """The positions that an element of `x` depends on."""
        found = reached(x, Access(index, (), Role.TOP))
        groups = (
            arrays.at(part.args, at) if part.op == "fill" else at if arrays.is_source(part) else ()
            for part, (at, _, _) in found
        )
        return [entry for group in groups for entry in group]

    def _formula(self, value: Expr, lanes: Lanes) -> Operand:
        """A scalar, or one that grows evenly along some lanes."""
        if not (lanes := lanes_in(lanes, value)):
            return self._unwidened(value, (), ())
        steps = [polynomial.coefficient(value, lane.var) for lane in lanes]
        total: Operand = at_origin(value, lanes)
        for count, (lane, step) in enumerate(zip(lanes, steps), 1):
            if step is None or lanes_in(lanes, step):
                raise TooWideError
            if isinstance(total, Expr) and step.value == 1:
                total = self._vectors.run("tci", [total], i32, (lane,))
            else:
                ramp = self._vectors.binary("mul", self._vectors.run("tci", [ZERO], i32, (lane,)), step, (lane,))
                total = self._vectors.binary("add", total, ramp, lanes[:count])
        return total

    def _operands(self, args: Shape, index: Shape, lanes: Lanes) -> tuple[list[Operand], Lanes]:
        """The values of elementwise operands, and the lanes that any of them has."""
        values = [self._value(arg, index, lanes) for arg in args]
        return values, tuple(lane for lane in lanes if any(isinstance(x, Held) and lane in x.lanes for x in values))

    def _elementwise(self, x: Expr, index: Shape, lanes: Lanes) -> Operand:
        vectors, op = self._vectors, x.op
        if op == "select" or op in semantics.COMPARISONS:
            condition, a, b = x.args if op == "select" else (x, const(1, i32), const(0, i32))
            return self._select(condition, a, b, index, lanes)
        if op == "cast" and x.dtype is bool_:
            return self._unwidened(scalar.ne(x.args[0], 0), index, lanes)
        if x.dtype.is_float and op in formulas.ON_FLOATS:
            return self._unwidened(formulas.ON_FLOATS[op](*(scalar.cast(arg, f32) for arg in x.args)), index, lanes)
        if op not in ("cast", "native") and not x.dtype.is_float and (other := formulas.on_integers(x)):
            return self._unwidened(other, index, lanes)
        values, lanes = self._operands(x.args, index, lanes)
        if op == "cast":
            return self._cast(vectors.spread(values[0], lanes), x)
        if op == "native":
            instruction, setting = x.attr
            if instruction == "tcvt":
                return vectors.convert(vectors.spread(values[0], lanes), x.dtype, setting)
            if instruction == "tlrelu":
                return vectors.run(instruction, [vectors.spread(values[0], lanes).tile, x.args[1]], f32, lanes)
            return vectors.elementwise(instruction, values, lanes, setting)
        if op == "not":
            made = vectors.binary(
                "add", vectors.elementwise("tneg", values, lanes), const(1 if x.dtype is bool_ else -1), lanes
            )
        elif op in _BINARY:
            made = vectors.binary(op, values[0], values[1], lanes)
        elif op in _UNARY or op == "mod":
            made = vectors.elementwise("trem" if op == "mod" else f"t{op}", values, lanes)
        else:
            raise unexportable(f"{op} of {x.dtype}")
        return vectors.wrapped(made, x.dtype) if x.dtype.is_integer and op in _WRAPPING else made

    def _cast(self, held: Held, x: Expr) -> Held:
        vectors, (source,), dtype = self._vectors, x.args, x.dtype
        if dtype.is_float:
            return vectors.convert(vectors.convert(held, f32), dtype if dtype.bits < 32 else f32)
        if not source.dtype.is_float:
            return held if dtype.low <= source.lo and source.hi <= dtype.high else vectors.wrapped(held, dtype)
        held = vectors.convert(held, i32, "trunc")
        for op, bound in (("max", dtype.low), ("min", dtype.high)) if dtype.bits < 32 else ():
            held = vectors.binary(op, held, const(bound), held.lanes)
        return held

    def _select(self, condition: Expr, a: Expr, b: Expr, index: Shape, lanes: Lanes) -> Held:
        if condition.op == "view" and condition.args[0].op in semantics.COMPARISONS:
            condition = arrays.viewed_at_leaves(condition)
        is_direct = condition.op in semantics.COMPARISONS and not is_computable(condition)
        is_direct &= not any(map(needs_64_bits, condition.args))
        op, compared = (condition.op, condition.args) if is_direct else ("ne", (condition, ZERO))
        (left, right, first, second), lanes = self._operands((*compared, a, b), index, lanes)
        return self._vectors.select(self._vectors.mask(op, left, right, lanes), first, second, lanes)

    def _padded(self, x: Expr, index: Shape, lanes: Lanes) -> Held:
        """Fills a tile with the padding, and copies what there is of the first part over its corner."""
        vectors, (part, padding), position = self._vectors, x.args, index[x.attr]
        made = vectors.spread(self._value(padding.args[0], (), ()), lanes)
        made = made if is_computable(padding.args[0]) else vectors.elementwise("tmov", [made], lanes)
        left = part.shape[x.attr] - at_origin(position, lanes)
        if along := lanes_in(lanes, position):
            old, others = along[0], [entry for axis, entry in enumerate(index) if axis != x.attr]
            if position is not at_origin(position, lanes) + old.var or lanes_in((old,), *others):
                raise TooWideError
            new = self._lane(old.capacity, scalar.clamp(left, 1, old.valid), lanes)
            index = arrays.replaced(index, x.attr, position - old.var + new.var)
            lanes = tuple(new if lane is old else lane for lane in lanes)
        with self._scalars.only_if(left > 0):
            first = vectors.spread(self._value(part, index, lanes), lanes).tile
            vectors.tiles.run("tmov", [first], vectors.tiles.alias(made.tile, first.valid))
        return made

    def _reduction(self, x: Expr, index: Shape, lanes: Lanes) -> Operand:
        """Takes a tile at a time along the axis where it can, and otherwise one position at a time."""
        instruction, reduction = (x.attr[0], x.args[0]) if x.op == "native" else (None, x)
        (operand,), (axis,) = reduction.args, reduction.attr[1]
        size, is_last = operand.shape[axis], all(later.hi <= 1 for later in operand.shape[axis + 1 :])
        if lanes[1:] and (is_last or instruction == "trowargmax") and size.hi > 1:
            raise TooWideError
        self._hoist(operand, arrays.replaced(index, axis, _LATER), lanes)
        is_row = bool(lanes_in(lanes, *index[axis + 1 :]))
        if instruction == "trowargmax":
            if size.hi <= 0:
                return const(-1, i32)
            whole = self._lane(round_up(size.hi, self._vectors.unit), size, lanes)
            if size.lo > 0:
                return self._piece("argmax", reduction, index, lanes, ZERO, whole)
            made = self._vectors.spread(const(-1), lanes)
            with self._scalars.only_if(size > 0):
                self._vectors.tiles.run(
                    "tmov", [self._piece("argmax", reduction, index, lanes, ZERO, whole).tile], made.tile
                )
            return made
        capacity = self._capacity(size, is_row) if not lanes[1:] and size.hi > 1 else 1
        if capacity > 1 and (instruction != "tcolsum" or (is_row and size.hi <= capacity)):
            try:
                with self._writer.attempt():
                    return self._accumulate(reduction, index, lanes, capacity)
            except TooWideError:
                if is_last and lanes and not contains(operand, "reduce"):
                    raise
        return self._accumulate(reduction, index, lanes, 1)

    def _accumulate(self, x: Expr, index: Shape, lanes: Lanes, step: int) -> Operand:
        (operand,), (kind, (axis,)), vectors = x.args, x.attr, self._vectors
        size = operand.shape[axis]

        def piece(number: Expr) -> Held:
            start, valid = span(size, step, number)
            if step == 1:
                return vectors.spread(self._value(operand, arrays.replaced(index, axis, start), lanes), lanes)
            return self._piece(_REDUCTIONS[kind], x, index, lanes, start, self._lane(step, valid, lanes))

        if (count := scalar.cdiv(size, step)).value == 1:
            return piece(ZERO)
        total = vectors.spread(const(semantics.identity(kind, x.dtype), carrier(x.dtype)), lanes)
        if count.hi > 0:
            with self._scalars.loop(count) as number:
                vectors.tiles.run(f"t{kind}", [total.tile, piece(number).tile], total.tile)
        return total

    def _piece(self, name: str, x: Expr, index: Shape, lanes: Lanes, start: Expr, lane: Lane) -> Held:
        (axis,) = x.attr[1]
        lanes = (lane, *lanes) if lanes_in(lanes, *index[axis + 1 :]) else (*lanes, lane)
        values = self._value(x.args[0], arrays.replaced(index, axis, start + lane.var), lanes)
        return self._vectors.reduce(name, self._vectors.spread(values, lanes), lane)
