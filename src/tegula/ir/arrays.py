"""The array primitives. With the elementwise operations of `scalar`, every operator is written over these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tegula.ir import polynomial, scalar
from tegula.ir.expr import AXES, ONE, ZERO, Buffer, Expr, Shape, Var, const, node, nodes

T = TypeVar("T")

_BOUND = frozenset(AXES)
ORDERED = "sort", "merge", "scan"
"""The primitives in which the order of the elements along an axis matters."""


def fill(shape: Shape, value: Expr) -> Expr:
    """The array of a scalar, which may depend on the position through `AXES`: a constant or an iota."""
    if not shape:
        return value
    return node("fill", (value,), value.dtype, shape, None, (value.lo, value.hi), _BOUND)


def view(source: Expr, shape: Shape, indices: Sequence[Expr]) -> Expr:
    """The array whose element at `AXES` is `source[indices]`: a slice, a transpose, a broadcast or a split.

    The indices are linear in `AXES`, and lie within `source` unless the view is empty.
    """
    unit: dict[Expr, Expr] = {axis: ZERO for axis, size in zip(AXES, shape) if size is ONE}
    indices = [substitute(index, unit) for index in indices] if unit else indices
    if shape == source.shape and tuple(indices) == positions(shape):
        return source
    if source.op == "view":
        return view(source.args[0], shape, at(source.args[1:], indices))
    if source.op == "fill":
        return fill(shape, at(source.args, indices)[0])
    if not is_array(source):
        return fill(shape, source)
    return node("view", (source, *indices), source.dtype, shape, None, (source.lo, source.hi), _BOUND)


def flat(buffer: Expr) -> Expr:
    """A dense buffer as one axis. Views of it can merge axes."""
    return node("flat", (buffer,), buffer.dtype, (scalar.product(buffer.shape),))


def pick(index: Expr, buffers: Sequence[Expr]) -> Expr:
    """`buffers[index]`, among buffers of one type and shape. This keeps a loop over layers a loop."""
    if index.value is not None and 0 <= index.value < len(buffers):
        return buffers[int(index.value)]
    return node("pick", (index, *buffers), buffers[0].dtype, buffers[0].shape)


def reduce(kind: str, x: Expr, axes: tuple[int, ...]) -> Expr:
    """Combines along `axes`, which keep size 1, with "add", "mul", "max" or "min", in any fixed order."""
    shape = tuple(ONE if axis in axes else size for axis, size in enumerate(x.shape))
    return node("reduce", (x,), x.dtype, shape, (kind, axes))


def dot(a: Expr, b: Expr, start: Expr, precision: str | None = None) -> Expr:
    """`start + a @ b` in the dtype of `start`, which is a scalar or has the result's shape. Leading axes agree.

    With the `precision` "tf32", a target may round f32 operands to 10 bits of mantissa.
    """
    return node("dot", (a, b, start), start.dtype, (*a.shape[:-1], b.shape[-1]), precision)


def gather(source: Expr, index: Expr, axis: int) -> Expr:
    """`source`, with the position along `axis` taken from `index`. The other axes agree."""
    return node("gather", (source, index), source.dtype, index.shape, axis)


def concat(parts: Sequence[Expr], axis: int, size: Expr | None = None) -> Expr:
    """Joins arrays along `axis`. `size` is the sum of their sizes, where the caller has a simpler form of it."""
    size = size or sum((part.shape[axis] for part in parts), ZERO)
    shape = replaced(parts[0].shape, axis, size)
    parts = [part for part in parts if part.shape[axis] is not ZERO] or parts[:1]
    return corner(parts[0], shape) if len(parts) == 1 else node("concat", tuple(parts), parts[0].dtype, shape, axis)


def sort(keys: Expr, count: Expr, classes: range | None = None) -> Expr:
    """The `count` smallest of each row of i64 keys, or on a CPU i32 too, in ascending order. A row has that many.

    `classes` promises that the keys' upper halves lie in that range, and that their lower halves ascend already.
    """
    return node("sort", (keys,), keys.dtype, (*keys.shape[:-1], count), classes)


def merge(a: Expr, b: Expr, count: Expr) -> Expr:
    """The `sort` of all the keys of two ascending runs, which are contiguous memory. They have `count` in all."""
    return node("merge", (a, b), a.dtype, (*a.shape[:-1], count))


class Combiner(NamedTuple):
    """An associative function of two tuples of scalars: a formula for each component, in variables of its own."""

    earlier: Shape
    later: Shape
    formulas: Shape

    def __call__(self, earlier: Sequence[Expr], later: Sequence[Expr]) -> list[Expr]:
        """Applies it to scalars, or elementwise to arrays or to register vectors."""
        mapping, done = dict(zip((*self.earlier, *self.later), (*earlier, *later))), dict[Expr, Expr]()
        return [substitute(formula, mapping, done) for formula in self.formulas]


def scan(xs: Sequence[Expr], combine: Combiner, axis: int, total: bool = False, component: int = 0) -> Expr:
    """One component of the inclusive scan of arrays of one shape, grouped in any fixed way but never reordered.

    The `total` is its last element alone: the axis keeps size 1, and holds anything if it was empty.
    """
    kept = [component]  # the node's own component comes first, and then those that it depends on
    for k in kept:
        pairs = enumerate(zip(combine.earlier, combine.later))
        kept += [other for other, pair in pairs if other not in kept and not combine.formulas[k].free.isdisjoint(pair)]
    args = tuple(group[k] for group in (xs, *combine) for k in kept)
    if total and len(kept) == 1 and args[0].dtype.kind != "b":
        for kind in "add", "mul", "max", "min":
            if args[3] is scalar.apply(kind, args[1], args[2]):
                return reduce(kind, args[0], (axis,))
    shape = replaced(args[0].shape, axis, ONE) if total else args[0].shape
    bound = frozenset(var for var in (*combine.earlier, *combine.later) if isinstance(var, Var))
    return node("scan", args, args[0].dtype, shape, (axis, total), None, bound)


def scanned(args: Shape) -> tuple[Shape, Combiner]:
    """The operands of a scan, as its arrays and its function."""
    count = len(args) // 4
    return args[:count], Combiner(*(args[count * k : count * (k + 1)] for k in (1, 2, 3)))


def ordered_axis(x: Expr) -> int:
    """The axis along which a primitive of `ORDERED` works."""
    return int(x.attr[0]) if x.op == "scan" else len(x.shape) - 1


def updated(kind: str, old: Expr, value: Expr) -> Expr:
    """What an `Update` of this kind leaves where `old` was."""
    wide = old.dtype.computed
    return scalar.cast(scalar.apply(kind, scalar.cast(old, wide), scalar.cast(value, wide)), old.dtype)


def positions(shape: Shape) -> Shape:
    """The indices of the view that changes nothing."""
    return tuple([ZERO if size is ONE else axis for axis, size in zip(AXES, shape)])


def linear(indices: Sequence[Expr], shape: Shape) -> Expr:
    """The row-major position of an element."""
    position = ZERO
    for index, size in zip(indices, shape):
        position = position * size + index
    return position


def unravel(position: Expr, shape: Shape) -> list[Expr]:
    """The indices of the element at a row-major position."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(position % scalar.maximum(size, 1))
        position //= scalar.maximum(size, 1)
    return [position, *reversed(indices)] if shape else []


def steps(x: Expr) -> list[Expr]:
    """The bytes from one element to the next along each axis. What the compiler lays out counts as dense."""
    source, indices = unview(x)
    strides = members(source)[0].strides if source.op in ("var", "pick") else None
    if strides is None:
        offset = linear(indices, source.shape) * x.dtype.size
    else:
        offset = sum((index * stride for index, stride in zip(indices, strides)), ZERO)
    return [polynomial.coefficient(offset, axis) or ZERO for axis in AXES[: len(x.shape)]]


def dense_strides(shape: Shape) -> Shape:
    """The row-major strides, in elements."""
    return tuple(scalar.product(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(buffer: Expr) -> Expr:
    """Whether a buffer is laid out row-major without gaps. The compiler sees to that where it chooses the layout."""
    conditions: dict[Expr, None] = {}
    for member in members(buffer):
        step = const(member.dtype.size)
        for size, stride in zip(member.shape[::-1], (member.strides or ())[::-1]):
            conditions[scalar.eq(stride, step)] = None
            step *= size
    return scalar.every(conditions)


def merged(x: Expr, axes: Sequence[int], decide: Callable[[Expr], bool | None]) -> Expr | None:
    """`x` as a view of flat memory, if there the last of these axes can run on through the others."""
    root, indices = unview(x)
    if not is_memory(x):
        return None
    offset = linear(indices, root.shape)
    steps = [polynomial.coefficient(offset, AXES[k]) for k in axes]
    for outer, inner, k in zip(steps, steps[1:], axes[1:]):
        if outer is None or inner is None or not decide(scalar.eq(outer, inner * x.shape[k])):
            return None
    if root.op == "flat":
        return x
    return view(flat(root), x.shape, [offset]) if decide(is_dense(root)) else None


def in_line(x: Expr, decide: Callable[[Expr], bool | None]) -> Expr | None:
    """`x` as one axis, if that takes no copy."""
    long = [axis for axis, size in enumerate(x.shape) if size.value != 1]
    if (whole := merged(x, long, decide) if long[1:] else x) is None:
        return None
    along = [AXES[0] if [axis] == long[-1:] else ZERO for axis in range(len(x.shape))]
    return view(whole, (scalar.product(x.shape),), along)


def members(source: Expr) -> list[Buffer]:
    """The buffers that a buffer, a pick, or the flat form of one can stand for."""
    if source.op == "flat":
        return members(source.args[0])
    return [member for member in (source, *source.args) if isinstance(member, Buffer)]


def members_under(exprs: Iterable[Expr], *ops: str) -> set[Buffer]:
    """The buffers that expressions use in one of the forms "flat" and "pick"."""
    return {member for part in nodes(exprs) if part.op in ops for member in members(part)}


def replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def corner(x: Expr, shape: Shape) -> Expr:
    """The leading corner of `x`."""
    return view(x, shape, AXES[: len(shape)])


def box(x: Expr, offsets: Sequence[Expr], shape: Shape) -> Expr:
    return view(x, shape, [axis + offset for axis, offset in zip(AXES, offsets)])


def section(x: Expr, axis: int, position: Expr) -> Expr:
    """The elements at one position along an axis, without that axis."""
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return view(x, shape, [*AXES[:axis], position, *AXES[axis : len(shape)]])


def permute(x: Expr, order: Sequence[int]) -> Expr:
    return view(x, tuple(x.shape[axis] for axis in order), [AXES[order.index(axis)] for axis in range(len(order))])


def unpermute(x: Expr, order: Sequence[int]) -> Expr:
    return permute(x, [order.index(axis) for axis in range(len(order))])


def with_last(axis: int, rank: int) -> list[int]:
    """The order that moves one axis to the end."""
    return [*range(axis), *range(axis + 1, rank), axis]


def transpose(x: Expr) -> Expr:
    """Swaps the last two axes."""
    rank = len(x.shape)
    return permute(x, [*range(rank - 2), rank - 1, rank - 2])


def at(formulas: Sequence[Expr], indices: Sequence[Expr]) -> Shape:
    """Formulas in `AXES`, at a position."""
    mapping: dict[Expr, Expr] = dict(zip(AXES, indices))
    return tuple([substitute(formula, mapping) for formula in formulas])


def unview(x: Expr) -> tuple[Expr, Shape]:
    """`x` as a source and the indices into it."""
    return (x.args[0], x.args[1:]) if x.op == "view" else (x, positions(x.shape))


def is_source(expr: Expr) -> bool:
    """Whether `expr` is memory that views index into."""
    return isinstance(expr, Buffer) or expr.op in ("flat", "pick")


def is_memory(x: Expr) -> bool:
    """Whether `x` is a view of memory, so that it has addresses and can be stored to."""
    return is_source(x.args[0] if x.op == "view" else x)


def is_array(x: Expr) -> bool:
    """Whether `x` has axes, reads memory or takes an element of an array. The other expressions are plain scalars."""
    if x.shape or any(isinstance(var, Buffer) for var in x.free):
        return True
    return bool(x.args) and any(part.op == "view" for part in nodes([x]))


def leaves(x: Expr) -> list[Expr]:
    """The arrays that the elementwise operations at the top of `x` start from."""
    found, waiting = {x: None}, [x]
    while waiting:
        if scalar.is_elementwise(part := waiting.pop()):
            waiting += (arg for arg in part.args if arg.shape and arg not in found)
            found.update(dict.fromkeys(arg for arg in part.args if arg.shape))
    return [part for part in found if not scalar.is_elementwise(part)]


def with_leaves(x: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """The same elementwise operations, on changed `leaves` of any one shape."""

    @functools.cache
    def visit(part: Expr) -> Expr:
        if not part.shape:
            return part
        return rebuild(part, tuple(map(visit, part.args)), ()) if scalar.is_elementwise(part) else change(part)

    return visit(x)


def viewed_at_leaves(x: Expr) -> Expr:
    """Moves views of elementwise operations to their operands."""

    def moved(leaf: Expr) -> Expr:
        source, indices = unview(leaf)
        if leaf.op == "reduce":
            return reduce(leaf.attr[0], viewed_at_leaves(leaf.args[0]), leaf.attr[1])
        if not (source.shape and scalar.is_elementwise(source)):
            return leaf
        return viewed_at_leaves(with_leaves(source, lambda operand: view(operand, leaf.shape, indices)))

    return with_leaves(x, moved)


REBUILDERS: dict[str, Callable[[Expr, Shape, Shape], Expr]] = {
    "cast": lambda old, args, shape: scalar.cast(args[0], old.dtype),
    "bitcast": lambda old, args, shape: scalar.bitcast(args[0], old.dtype),
    "fill": lambda old, args, shape: fill(shape, args[0]),
    "view": lambda old, args, shape: view(args[0], shape, args[1:]),
    "flat": lambda old, args, shape: flat(args[0]),
    "pick": lambda old, args, shape: pick(args[0], args[1:]),
    "reduce": lambda old, args, shape: reduce(old.attr[0], args[0], old.attr[1]),
    "dot": lambda old, args, shape: dot(args[0], args[1], args[2], old.attr),
    "gather": lambda old, args, shape: gather(args[0], args[1], old.attr),
    "concat": lambda old, args, shape: concat(args, old.attr, shape[old.attr]),
    "sort": lambda old, args, shape: sort(args[0], shape[-1], old.attr),
    "merge": lambda old, args, shape: merge(args[0], args[1], shape[-1]),
    "scan": lambda old, args, shape: scan(*scanned(args), *old.attr),
}


def rebuild(old: Expr, args: Shape, shape: Shape) -> Expr:
    """The same operation on other operands, simplified again."""
    if old.op == "poly":
        if any(arg.shape for arg in args):
            return sum((scalar.product(args[at] for at in factors) * scale for factors, scale in old.attr), ZERO)
        result: polynomial.Terms = {}
        for factors, scale in old.attr:
            term: polynomial.Terms = {(): scale}
            for position in factors:
                term = polynomial.multiplied(term, polynomial.terms(args[position]))
            result = polynomial.added(result, term)
        return polynomial.total(result)
    if old.op in REBUILDERS:
        return REBUILDERS[old.op](old, args, shape)
    return scalar.apply(old.op, *args) if scalar.is_elementwise(old) else node(old.op, args, old.dtype, shape, old.attr)


def substitute(expr: Expr, mapping: Mapping[Expr, Expr], done: dict[Expr, Expr] | None = None) -> Expr:
    """Replaces variables, all at once. `done` remembers results between calls with one mapping."""
    if expr in mapping:
        return mapping[expr]
    if not expr.args or mapping.keys().isdisjoint(expr.free):
        return expr
    done = {} if done is None else done
    if expr not in done:
        args = tuple([substitute(arg, mapping, done) for arg in expr.args])
        done[expr] = rebuild(expr, args, tuple([substitute(size, mapping, done) for size in expr.shape]))
    return done[expr]
