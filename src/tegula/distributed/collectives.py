"""The collectives as operators: they check their operands, choose an algorithm and give it its channels."""

from __future__ import annotations

import enum
import functools
import zlib
from collections.abc import Callable
from dataclasses import replace

from tegula.catalog import elementwise, reductions
from tegula.catalog.broadcast import require_alike
from tegula.catalog.indexing import region, write_to
from tegula.catalog.values import (
    Array,
    Axis,
    Value,
    array,
    as_scalar,
    checked_sizes,
    describe,
    is_scalar,
    one_of,
    plain,
    result,
    tensor,
)
from tegula.distributed import algorithms, areas, links, primitives
from tegula.distributed.jobs import job
from tegula.distributed.places import operator
from tegula.ir import arrays, scalar
from tegula.ir.builder import current
from tegula.ir.expr import ONE, ZERO, Expr, Shape, const
from tegula.ir.ranks import Meet
from tegula.types.dtypes import DType, bool_, i64, require_numbers
from tegula.types.errors import CompileError, ShapeError

_CHANNEL_BYTES = 1 << 20  # the least that is worth one more channel
_SHORT = 1 << 14  # bytes to all peers together, up to which one step is quicker than two
_RING_BYTES = 1 << 20  # from which, between hosts, a ring of four ranks or more makes fewer round trips


class ReduceOp(enum.Enum):
    Sum = "sum"
    Max = "max"
    Min = "min"
    Prod = "prod"


_ARITHMETIC = {
    ReduceOp.Sum: (elementwise.add, reductions.sum),
    ReduceOp.Prod: (elementwise.mul, reductions.prod),
    ReduceOp.Max: (elementwise.maximum, reductions.amax),
    ReduceOp.Min: (elementwise.minimum, reductions.amin),
}


def _arithmetic(op: ReduceOp, dtype: DType) -> algorithms.Rule:
    """The sum of bools is their `or`, as in NumPy's `+`."""
    require_numbers(dtype)
    if dtype.kind == "b":
        op = ReduceOp.Max if op in (ReduceOp.Sum, ReduceOp.Max) else ReduceOp.Min
    return algorithms.Rule(*_ARITHMETIC[op])


def _in_line(x: Expr) -> Expr | None:
    """A view of memory as one axis, if its strides allow."""
    return arrays.in_line(x, current().assumptions.decide) if arrays.is_memory(x) else None


def _dense(x: Expr) -> Expr:
    """A buffer that the compiler lays out, as one axis."""
    return arrays.flat(x) if x.shape else arrays.view(x, (ONE,), ())


class _Call:
    """One collective, from `x` to a result of `shape`. `source` and `target` are their flat forms."""

    def __init__(self, name: str, x: Array, shape: Shape, out: Value, may_share: bool = False) -> None:
        builder, self.name, self.given, self.out = current(), name, x, out
        self._is_same_shape = shape == x.extents
        value = scalar.cast(x.expr, x.dtype)
        self.dtype, self.count, self.copy, target = x.dtype, scalar.product(x.extents), None, None
        if out is not None:
            wanted = replace(x, axes=tuple(map(Axis, shape)), is_tile=False)
            hint = "leave it out, and use the result"
            require_alike(primitives.may_write(array(out, "out")), wanted, f"out and the result of {name}", hint)
            target = _in_line(arrays.corner(out.expr, shape))
        if target is None:
            self.copy = builder.allocate(self.dtype, shape)
            target = _dense(self.copy)
        source = _in_line(value)
        if source is None or (source.buffers & target.buffers and not (may_share and source is target)):
            source = _dense(builder.hold(value))
        self.source, self.target = tensor(source), tensor(target)

    @property
    def bytes(self) -> Expr:
        return self.count * self.dtype.size

    @property
    def operand(self) -> str:
        """A format string for the sizes of `x`."""
        return f"{self.dtype}[{', '.join(['{}'] * self.given.rank)}]"

    def finish(self) -> Value:
        if self.copy is None:
            return self.out
        made = tensor(self.copy)
        if self.out is not None:
            write_to(self.out, made)
            return self.out
        if self.given.is_tile and self._is_same_shape:
            return result(made.expr, made.dtype, [axis._replace(size=axis.extent) for axis in self.given.axes], True)
        return made


def _run(
    name: str, text: str, values: Shape, dtype: DType, size: Expr, body: Callable[[algorithms.Link], object]
) -> None:
    """Gives `body` a link for each channel. The ranks must agree on `text`, a format string for `values`."""
    builder, ranks = current(), job().size
    if builder.task is not None and any(count.value != 1 for count in builder.task.counts):
        hint = "call it outside the task, or in a task of one block; blocks can use put, notify and wait"
        raise CompileError(f"{name} is one act of the whole rank, so the blocks of a task cannot each call it", hint)
    layout, rank = areas.Layout(ranks), plain(primitives.own_rank())
    tag: Expr = const(zlib.crc32(text.encode()) % links.TAGS)
    for value in values:
        tag = (tag * 257 + value % links.TAGS) % links.TAGS
    builder.emit(Meet(text, values))
    parts = (
        primitives.area(layout.steps, i64, areas.CHANNELS, areas.LINE),
        primitives.area(layout.flags, i64, areas.CHANNELS, 2, ranks, areas.LINE),
        primitives.area(layout.data, dtype, areas.CHANNELS, 2, ranks, layout.slot // dtype.size),
    )
    is_single = builder.assumptions.decide(size < 2 * _CHANNEL_BYTES)
    count = ONE if is_single else scalar.clamp(size // _CHANNEL_BYTES, 1, areas.CHANNELS)

    def channel(number: Value) -> None:
        steps, flags, slots = (region(part, number) for part in parts)
        body(algorithms.Link(steps, flags, slots, rank, ranks, job().is_spread, number, plain(count), tag, name))

    if builder.task is None:
        primitives.own_task(count, channel)
    else:
        builder.loop(count, lambda number: channel(plain(number)))


def _inline(algorithm: Value, *args: Value) -> None:
    current().call(algorithm, list(args), {})


def _either(condition: Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """Compiles just the one that is needed, where the arguments' sizes tell."""
    known = current().assumptions.decide(condition)
    current().branch(condition if known is None else const(known, bool_), then, otherwise)


def _in_mesh(call: _Call, rule: algorithms.Rule, link: algorithms.Link) -> None:
    operands = link, call.source, call.target, rule
    _either(
        call.bytes * (link.size - 1) <= _SHORT,
        lambda: _inline(algorithms.in_one_step, *operands),
        lambda: _inline(algorithms.in_two_steps, *operands),
    )


def _in_ring(call: _Call, combine: Value, link: algorithms.Link) -> None:
    start = areas.Layout(link.size).ring
    slots, sums = (
        region(primitives.area(start, dtype, areas.CHANNELS, 2, areas.RING_SPAN // dtype.size), link.channel)
        for dtype in (call.dtype, call.dtype.computed)
    )
    _inline(algorithms.round_a_ring, link._replace(slots=slots), call.source, call.target, combine, sums)


def _also_of_numbers(collective: Callable[..., Value]) -> Callable[..., Value]:
    """A number goes as a tensor without axes, and a result without axes is then a number again."""

    @functools.wraps(collective)
    def call(x: Value, *options: Value) -> Value:
        if not is_scalar(x):
            return collective(x, *options)
        made = collective(tensor(current().hold(as_scalar(x))), *options)
        return made if made.rank or options[-1] is not None else plain(as_scalar(made))

    return call


@operator
@_also_of_numbers
def allreduce(x: Value, op: Value, mode: Value, out: Value) -> Value:
    op, mode = primitives.member_of(ReduceOp, op, "op"), one_of(mode, (None, "mesh", "ring"), "mode")
    rule = _arithmetic(op, array(x).dtype)
    call, own = _Call("allreduce", x, x.extents, out, may_share=True), job()

    def body(link: algorithms.Link) -> None:
        may_choose = mode is None and own.is_spread and own.size > 3
        is_ring = call.bytes >= _RING_BYTES if may_choose else const(mode == "ring" and own.size > 1, bool_)
        _either(is_ring, lambda: _in_ring(call, rule.combine, link), lambda: _in_mesh(call, rule, link))

    text = f"allreduce({op.name}{f', {mode}' * bool(mode)}) of {call.operand}"
    _run("allreduce", text, x.extents, call.dtype, call.bytes, body)
    return call.finish()


@operator
@_also_of_numbers
def broadcast(x: Value, root: Value, out: Value) -> Value:
    call, sender = _Call("broadcast", array(x), x.extents, out, may_share=True), primitives.checked_rank(root, "root")
    body = functools.partial(_in_mesh, call, algorithms.Rule(root=plain(sender)))
    text = f"broadcast of {call.operand} from rank {{}}"
    _run("broadcast", text, (*x.extents, sender), call.dtype, call.bytes, body)
    return call.finish()


def _rows(x: Value, name: str) -> tuple[Expr, Shape]:
    if not array(x).rank:
        raise ShapeError(f"{name} splits the first axis, and {describe(x)} has none", "add one with x[None]")
    return x.extents[0], x.extents[1:]


@operator
def reduce_scatter(x: Value, op: Value, out: Value) -> Value:
    op, (rows, rest), size = primitives.member_of(ReduceOp, op, "op"), _rows(x, "reduce_scatter"), job().size
    own = rows // size
    if not current().assumptions.decide(scalar.eq(rows % size, 0)):
        own += scalar.cast(primitives.own_rank() < rows % size, i64)
    rule, row = _arithmetic(op, x.dtype), scalar.product(rest)
    call = _Call("reduce_scatter", x, (own, *rest), out)
    text = f"reduce_scatter({op.name}) of {call.operand}"

    def body(link: algorithms.Link) -> None:
        _inline(algorithms.scatter_totals, link, call.source, call.target, rule, plain(rows), plain(row))

    _run("reduce_scatter", text, x.extents, call.dtype, call.bytes, body)
    return call.finish()


def _exchange(call: _Call, count: Expr, stride: Expr) -> Value:
    def body(link: algorithms.Link) -> None:
        _inline(algorithms.exchange, link, call.source, call.target, plain(count), plain(stride))

    text = f"{call.name} of {call.operand}"
    _run(call.name, text, call.given.extents, call.dtype, count * job().size * call.dtype.size, body)
    return call.finish()


@operator
@_also_of_numbers
def allgather(x: Value, out: Value) -> Value:
    rows, *rest = array(x).extents or (ONE,)
    shape = checked_sizes((rows * job().size, *rest), "the shape of the result")
    call = _Call("allgather", x, shape, out)
    return _exchange(call, call.count, ZERO)


@operator
def all_to_all(x: Value, out: Value) -> Value:
    (rows, rest), size = _rows(x, "all_to_all"), job().size
    message, hint = f"all_to_all cannot split {{}} rows among {size} ranks", "pad the first axis to a multiple"
    current().check(scalar.eq(rows % size, 0), ShapeError, message, rows, hint=hint)
    count = rows // size * scalar.product(rest)
    return _exchange(_Call("all_to_all", x, x.extents, out), count, count)


@operator
def barrier() -> None:
    _run("barrier", "barrier", (), i64, ZERO, functools.partial(_inline, algorithms.barrier))
