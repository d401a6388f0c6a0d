"""Gives a name one value where control flow meets: after a branch, or at the head of a loop."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tegula.catalog.broadcast import number_as
from tegula.catalog.tasks import NO_TASK, TaskId, TaskSet
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    as_scalar,
    braces,
    describe,
    extents,
    is_scalar,
    stretching,
    tensor,
)
from tegula.frontend.objects import Unusable, is_opaque, layout, leaves, parts, with_parts
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import TRUE, Buffer, Expr, Shape, Var, const
from tegula.types.dtypes import DType, bool_, f64, i64
from tegula.types.errors import ShapeError

UNSET = object()
"""The value of a name on a path that never reads it."""

_KEEP_SHAPE = "create the tensor beforehand and write into it, or give the value of another shape another name"


class Merge:
    """The variables through which values cross one branch or loop.

    `widen` makes a value general enough to stand for another as well; `flows` then says what each variable receives.
    """

    def __init__(self, is_loop: bool, keeps_shapes: bool = False) -> None:
        """With `keeps_shapes`, a tensor whose shape only run time can compare is checked then to have kept it.

        A branch within such a loop does so too, where a path's sizes are not known before the branch.
        """
        self.is_loop, self.keeps_shapes = is_loop, keeps_shapes
        self.doubts_a_shape = False  # whether `keeps_shapes` would have helped
        self.own: set[Var] = set()
        self.local: set[Var] = set()  # defined within the branch or loop, and so of no use outside

    def _escapes(self, expr: Expr) -> bool:
        return self.local.isdisjoint(expr.free) and self.own.isdisjoint(expr.free)

    def _new(self, var: Var) -> Var:
        self.own.add(var)
        return var

    def widen(self, a: Value, b: Value) -> Value:
        """A value that can stand for both. It is `a` itself if that already can."""
        if a is UNSET or b is UNSET:
            a = b = b if a is UNSET else a
            for leaf in filter(is_opaque, leaves(a)):
                return Unusable(f"holds {describe(leaf)} from inside a run-time branch or loop", "make it beforehand")
        if isinstance(a, Unusable) or isinstance(b, Unusable):
            return a if isinstance(a, Unusable) else b
        if isinstance(a, Array) or isinstance(b, Array):
            return self._arrays(a, b)
        if is_scalar(a) and is_scalar(b):
            return self._scalars(a, b)
        a, b = _padded(a, b), _padded(b, a)
        if (held := parts(a)) is not None and layout(a) == layout(b):
            widened = list(map(self.widen, held, parts(b) or ()))
            unusable = next((part for part in widened if isinstance(part, Unusable)), None)
            return unusable or with_parts(a, held, widened)
        return a if a is b or (isinstance(a, str) and a == b) else _differs(a, b)

    def introduce(self, value: Value) -> Value:
        """What stands for a name that a loop's body is the first to set. It shares no variable with another name."""
        fresh = Merge(self.is_loop)
        fresh.local = self.local | self.own
        value = fresh.widen(UNSET, value)
        self.own |= fresh.own
        return value

    def _scalars(self, a: Value, b: Value) -> Value:
        if not isinstance(a, Expr) and type(a) is type(b) and repr(a) == repr(b):
            return a
        if any(type(x) is int and not i64.low <= x <= i64.high for x in (a, b)):
            return _differs(a, b)
        x, y = as_scalar(a), as_scalar(b)
        dtype = max(x.dtype, y.dtype, key=[bool_, i64, f64].index)
        bounds = (None, None) if self.is_loop or dtype is f64 else (min(x.lo, y.lo, 0), max(x.hi, y.hi, 0))
        return a if self._leaf(x, y, dtype) else self._new(Var("c", dtype, (), *bounds))

    def _leaf(self, x: Expr, y: Expr, dtype: DType) -> bool:
        """Whether `x` can stay as it is."""
        return (x in self.own and x.dtype is dtype) or (x is y and self._escapes(x))

    def _arrays(self, a: Value, b: Value) -> Value:
        if a is b and (self._escapes(a.expr) or a.expr in self.own) and self._leaf(a.phase, a.phase, i64):
            return a
        like = a if isinstance(a, Array) else b
        if not all(isinstance(x, Array) or is_scalar(x) for x in (a, b)):
            return _differs(a, b)
        if not like.dtype.is_float and any(is_scalar(x) and as_scalar(x).dtype.is_float for x in (a, b)):
            return _differs(a, b)
        x, y = (value if isinstance(value, Array) else _blank(like) for value in (a, b))
        if x.is_tile != y.is_tile and x.rank:
            x, y = _as_tile(x), _as_tile(y)
        if (x.is_tile and x.rank, x.dtype, x.rank) != (y.is_tile and y.rank, y.dtype, y.rank):
            return _differs(a, b)
        if x.space and y.space and x.space is not y.space:
            return Unusable(f"is in {x.space.name} on one path and in {y.space.name} on another", "tg.move it on one")
        space = x.space or y.space
        phase = x.phase if self._leaf(x.phase, y.phase, i64) else self._new(Var("phase", lo=0, hi=2))
        axes: list[Axis] = []
        room: list[Expr] = []
        for p, q in zip(x.axes, y.axes):
            joined = self._tile_axis(p, q) if x.is_tile else self._tensor_axis(p.size, q.size)
            if isinstance(joined, Unusable):
                return joined
            axes.append(joined[0])
            room.append(joined[1])
        stored = x.expr.dtype if x.expr.dtype is y.expr.dtype else x.dtype.computed
        is_carried = x is a and _root(x) in self.own and x.expr is arrays.corner(_root(x), x.extents)
        if is_carried and (x.axes, x.space, x.phase) == (tuple(axes), space, phase) and x.expr.dtype is stored:
            return a
        buffer = self._new(Buffer("c", stored, tuple(room)))
        return Array(arrays.corner(buffer, extents(axes)), x.dtype, tuple(axes), x.is_tile, space, phase)

    def _tile_axis(self, a: Axis, b: Axis) -> tuple[Axis, Expr] | Unusable:
        capacity = max(a.capacity or 0, b.capacity or 0)
        narrower = min(a, b, key=lambda axis: axis.capacity or 0)
        if a.capacity != b.capacity and (narrower.capacity == 1 or narrower.stretches.value != 0):
            reason = f"is a tile whose capacity changes from {a.capacity} to {b.capacity} along one axis"
            return Unusable(reason, "give it the same shape on every path")
        # The size of an axis that stretches does not matter.
        size, other = (b.size if a.stretches is TRUE else a.size), (a.size if b.stretches is TRUE else b.size)
        if not self._leaf(size, other, i64) or (size in self.own and (size.hi != capacity or size is not a.size)):
            size = self._new(Var("n", lo=0, hi=capacity))
        flag = a.stretches if self._leaf(a.stretches, b.stretches, bool_) else self._new(Var("stretches", bool_))
        return Axis(size, capacity, flag), const(capacity)

    def _tensor_axis(self, a: Expr, b: Expr) -> tuple[Axis, Expr] | Unusable:
        if not self.is_loop and not self._escapes(a):
            a, b = b, a
        if self._escapes(a):
            same = current().assumptions.decide(scalar.eq(a, b))
            if not same and self._escapes(b) and not self.is_loop:
                return Axis(self._new(Var("n", lo=0, hi=max(a.hi, b.hi)))), scalar.maximum(a, b)
            if same or (same is None and self.keeps_shapes):
                return Axis(a), a
            self.doubts_a_shape |= same is None
        return Unusable("is a tensor whose shape may depend on the path taken", _KEEP_SHAPE)

    def flows(self, merged: Value, value: Value) -> dict[Var, Expr | None]:
        """What each variable in `merged` receives from a path on which the name holds `value`."""
        if (held := parts(merged)) is not None:
            given = [UNSET] * len(held) if value is UNSET else parts(_padded(value, merged)) or ()
            return {var: source for pair in zip(held, given) for var, source in self.flows(*pair).items()}
        pairs: Iterable[tuple[Expr, Expr | None]] = ()
        if isinstance(merged, Expr) and merged in self.own:
            pairs = [(merged, None if value is UNSET else scalar.cast(as_scalar(value), merged.dtype))]
        elif isinstance(merged, Array) and (buffer := _root(merged)) in self.own:
            if self.keeps_shapes and isinstance(value, Array) and not merged.is_tile:
                kept = (given if size in self.own else size for size, given in zip(merged.extents, value.extents))
                value = _checked_shape(value, tuple(kept))
            variables = [buffer, merged.phase, *(part for axis in merged.axes for part in (axis.size, axis.stretches))]
            pairs = zip(variables, [None] * len(variables) if value is UNSET else _contents(merged, value))
        return {var: source for var, source in pairs if isinstance(var, Var) and var in self.own}


def renamed(value: Value, mapping: dict[Expr, Expr]) -> Value:
    """`value`, with variables replaced."""
    if isinstance(value, Expr):
        return arrays.substitute(value, mapping)
    if isinstance(value, Array) and not mapping.keys().isdisjoint(value.expr.free | value.phase.free):
        axes = [Axis(renamed(a.size, mapping), a.capacity, renamed(a.stretches, mapping)) for a in value.axes]
        return replace(value, expr=renamed(value.expr, mapping), axes=tuple(axes), phase=renamed(value.phase, mapping))
    held = parts(value) or []
    changed = [renamed(part, mapping) for part in held]
    return with_parts(value, held, changed)


def _padded(value: Value, like: Value) -> Value:
    """Among tasks, `None` and the missing items of a shorter list stand for no task."""
    if value is None and isinstance(like, TaskId):
        return NO_TASK
    own, other = (x.tasks if isinstance(x, TaskSet) else x for x in (value, like))
    if not (isinstance(own, tuple | list) and isinstance(other, tuple | list)) or layout(value) == layout(like):
        return value
    if not all(isinstance(item, TaskId) for item in [*own, *other]):
        return value
    if isinstance(value, TaskSet) and len(own) >= len(other):
        return value
    return TaskSet((*own, *[NO_TASK] * (len(other) - len(own))))


def _root(x: Array) -> Expr:
    return arrays.unview(x.expr)[0]


def _checked_shape(x: Array, shape: Shape) -> Array:
    same = scalar.every(map(scalar.eq, x.extents, shape))
    message = f"this loop changes the shape of a tensor from {braces(shape)} to {braces(shape)}"
    current().check(same, ShapeError, message, *shape, *x.extents, hint=_KEEP_SHAPE)
    return tensor(arrays.corner(x.expr, shape), x.dtype)


def _as_tile(x: Array) -> Array:
    """A tensor of constant shape, as `full` makes outside a block, can be merged with a tile."""
    if x.is_tile or any(axis.size.value is None for axis in x.axes):
        return x
    return Array(x.expr, x.dtype, tuple(Axis(axis.size, axis.size.value) for axis in x.axes), True)


def _blank(like: Array) -> Array:
    """The type that a number takes when it is merged with an array."""
    axes = [stretching(axis.capacity or 0) for axis in like.axes] if like.is_tile else like.axes
    return Array(arrays.fill(extents(axes), const(0, like.dtype.computed)), like.dtype, tuple(axes), like.is_tile)


def _contents(merged: Array, value: Value) -> list[Expr]:
    if isinstance(value, Array):
        data = scalar.cast(value.expr, merged.expr.dtype)
    else:
        number, value = number_as(value, merged.expr.dtype), _blank(merged)
        data = arrays.fill(value.extents if value.is_tile else _root(merged).shape, number)
        value = value if value.is_tile else tensor(data)
    return [data, value.phase, *(part for axis in value.axes for part in (axis.size, axis.stretches))]


def _differs(a: Value, b: Value) -> Unusable:
    if describe(a) == describe(b):
        return Unusable(f"is {describe(a)} that depends on the path taken", "choose it at compile time")
    cast = isinstance(a, Array) and isinstance(b, Array) and a.dtype is not b.dtype
    hint = "tg.cast it to one dtype on every path" if cast else "give it the same type on every path"
    return Unusable(f"is {describe(a)} on one path and {describe(b)} on another", hint)
