"""Scatters and atomics: a row at a time where its elements share an index, and otherwise one by one, in order."""

from __future__ import annotations

from tegula.ir import arrays, loops, scalar, semantics
from tegula.ir.accesses import varies
from tegula.ir.expr import AXES, FALSE, ONE, ZERO, Expr, Shape, const
from tegula.ir.stmt import Update
from tegula.schedule.context import Context
from tegula.schedule.elements import LANE, Elements
from tegula.schedule.indirection import LONGEST_ROW, is_worth_prefetching, prefetch_row
from tegula.schedule.layout import last_long_axis, memory_views
from tegula.schedule.nests import Output
from tegula.schedule.prefetching import prefetch
from tegula.schedule.sweeps import sweep
from tegula.types.dtypes import DType, bool_, i64, u8

_BATCH = 4096  # addresses that are found at a time
_SHORT_ROW = 128  # elements of a row, up to which a batch takes several
NEAR = 1 << 15  # places that stay in the cache without being prefetched
_GROUP = 8  # elements in one step of the loop: a cache line of indices
_ROWS, _ROWS_AHEAD = 1024, 12  # rows that are listed at a time, and those by which a prefetch leads
_AHEAD = 128  # elements by which a prefetch leads


def update(context: Context, stmt: Update) -> None:
    shape, kind, index = stmt.value.shape, stmt.kind, stmt.index
    if (last := row_axis(stmt)) is not None:
        _by_rows(context, stmt, last)
    elif index is not None and not (kind and stmt.shared):
        _one_by_one(context, stmt, index)
    else:
        assert kind
        is_crowded = FALSE if index is None else stmt.target.shape[stmt.axis] * 2 <= shape[stmt.axis]
        context.branch(
            is_crowded, lambda: _through_totals(context, stmt, kind), lambda: _atomically(context, stmt, kind)
        )


def row_axis(stmt: Update) -> int | None:
    """The axis along which an update can write whole vectors."""
    last = last_long_axis(stmt.value.shape)
    if (stmt.kind and stmt.shared) or stmt.index is None or last is None or last == stmt.axis:
        return None
    return None if varies(stmt.index, last) else last


def total_dtype(dtype: DType) -> DType:
    """The type in which updates are combined with each other, before they meet their target."""
    return u8 if dtype is bool_ else dtype.computed


def _by_rows(context: Context, stmt: Update, last: int) -> None:
    """Short rows of a large target are prefetched. A list of those that are wanted spares branches by chance."""
    shape, axis, index = stmt.value.shape, stmt.axis, stmt.index
    assert index is not None
    rows, width = arrays.replaced(shape, last, scalar.minimum(shape[last], 1)), shape[last]

    def position(at: Shape) -> Expr:
        return context.let(Elements(context).value(index, arrays.replaced(at, last, ZERO)))

    def row(x: Expr, at: Shape) -> Expr:
        return arrays.view(x, (width,), arrays.replaced(at, last, AXES[0]))

    def write(*at: Expr) -> None:
        target, value = row(stmt.target, arrays.replaced(at, axis, place := position(at))), row(stmt.value, at)
        output = Output(target, arrays.updated(stmt.kind, target, value) if stmt.kind else value)
        context.branch(place >= 0, lambda: sweep(context, [output]))

    def batch(*outer: Expr) -> None:
        def at(i: Expr) -> Shape:
            return arrays.replaced(outer, axis, outer[axis] * _ROWS + i)

        def note(i: Expr, count: Expr) -> list[Expr]:
            Elements(context).store(wanted, (count,), i)
            return [count + scalar.cast(position(at(i)) >= 0, i64)]

        def listed(k: Expr) -> Shape:
            return at(Elements(context).value(wanted, (k,)))

        def step(k: Expr) -> None:
            later = listed(scalar.minimum(k + _ROWS_AHEAD, count - 1))
            prefetch_row(context, row(stmt.target, arrays.replaced(later, axis, position(later))))
            for x in memory_views([arrays.viewed_at_leaves(row(stmt.value, later))]):
                if x.shape and is_worth_prefetching(context, x):
                    prefetch_row(context, x)
            write(*listed(k))

        (count,) = context.loop(scalar.clamp(shape[axis] - outer[axis] * _ROWS, 0, _ROWS), note, [ZERO])
        context.loop(count, step)

    is_long = last_long_axis(rows) == axis and not context.assumptions.at_most(shape[axis], _ROWS)
    if not (is_long and is_worth_prefetching(context, row(stmt.target, (ZERO,) * len(shape)))):
        context.nest(rows, write)
        return
    lanes, longest = context.machine.lanes, LONGEST_ROW // stmt.target.dtype.size
    width = scalar.minimum(width, lanes if context.assumptions.at_most(width, lanes) else longest)  # for fewer loops
    with context.scratch(i64, (const(_ROWS),)) as wanted:
        context.nest(arrays.replaced(rows, axis, scalar.cdiv(shape[axis], _ROWS)), batch)


def _atomically(context: Context, stmt: Update, kind: str) -> None:
    def element(*at: Expr) -> None:
        elements = Elements(context)
        value, position = elements.value(stmt.value, at), ZERO
        if stmt.index is not None:
            at = arrays.replaced(at, stmt.axis, position := elements.value(stmt.index, at))
        atomic = loops.Atomic(kind, *context.address(stmt.target, at), value, stmt.old)
        context.branch(position >= 0, lambda: context.emit(atomic))

    shape, size, last = stmt.value.shape, stmt.value.dtype.size, last_long_axis(stmt.value.shape)
    if stmt.index is not None or last is None or stmt.value.dtype is bool_:
        context.nest(shape, element)
        return
    width = context.machine.atomic_bytes // size

    def row(*outer: Expr) -> None:
        """The aligned part of a dense row goes several elements at a time."""
        first, second = (context.pointer(stmt.target, arrays.replaced(outer, last, k)) for k in (ZERO, ONE))
        is_plain = scalar.eq(second - first, size) & scalar.eq(first % size, 0)
        head = scalar.select(is_plain, scalar.minimum(-first % (width * size) // size, shape[last]), shape[last])
        groups = (shape[last] - head) // width

        def group(i: Expr) -> None:
            value = Elements(context, width).vector(stmt.value, arrays.replaced(outer, last, head + i * width + LANE))
            context.emit(loops.Atomic(kind, first, (head + i * width) * size, value))

        def single(i: Expr) -> None:
            element(*arrays.replaced(outer, last, scalar.select(i < head, i, i + groups * width)))

        context.loop(groups, group)
        context.loop(shape[last] - groups * width, single)

    context.nest(arrays.replaced(shape, last, scalar.minimum(shape[last], 1)), row)


def _one_by_one(context: Context, stmt: Update, index: Expr) -> None:
    """Unless the places are near each other and all wanted, vectors first find a batch of addresses.

    Those can be prefetched. What is left out goes to spare memory, since no branch could be predicted. Where updates go
    down the columns, a batch takes several short rows.
    """
    shape, last = stmt.value.shape, last_long_axis(stmt.value.shape) or 0
    at_most, down = context.assumptions.at_most, last_long_axis(shape[:last])
    is_direct = index.lo >= 0 and stmt.axis == last and at_most(stmt.target.shape[last], NEAR)
    steps, (lead_axis, lead) = {last: const(_BATCH)}, _lead(shape, stmt.axis, last)
    if down == stmt.axis and at_most(shape[last], _SHORT_ROW):
        lead = _BATCH // scalar.clamp(shape[last], 1, _SHORT_ROW)
        steps = {stmt.axis: lead, **steps}
    room = (const(min(scalar.product(shape[axis] for axis in steps).hi, _BATCH)),)

    def batch(*outer: Expr) -> None:
        size = tuple(scalar.clamp(shape[axis] - outer[axis] * step, 0, step) for axis, step in steps.items())
        at, count = outer, context.let(scalar.minimum(scalar.product(size), room[0]))
        for own, (axis, step) in zip(AXES, steps.items()):
            at = arrays.replaced(at, axis, outer[axis] * step + own)
        first, second = (context.pointer(stmt.target, arrays.replaced(at, stmt.axis, k)) for k in (ZERO, ONE))
        positions, values = arrays.view(index, size, at), arrays.view(stmt.value, size, at)
        places = arrays.fill(size, first) + positions * (second - first)
        flat = (arrays.linear(AXES[: len(size)], size),)
        if index.lo < 0:
            places = scalar.select(positions < 0, arrays.fill(size, context.pointer(spare, flat)), places)
        if not is_direct:
            sweep(context, [Output(arrays.view(addresses, size, flat), places, whole=not size[1:])])
        if size[1:]:  # they wait where one that is left out goes
            sweep(context, [Output(arrays.view(spare, size, flat), values)])
            values = spare

        def element(i: Expr) -> None:
            elements = Elements(context)
            if is_direct:
                place = first, elements.value(positions, (i,)) * (second - first)
            else:
                place = elements.value(addresses, (i,)), ZERO
                context.emit(loops.Prefetch(elements.value(addresses, (i + _AHEAD,)), ZERO))
            value = elements.value(values, (i,))
            if stmt.kind:
                value = arrays.updated(stmt.kind, context.read(value.dtype, 0, *place), value)
            context.write(*place, value)

        def group(number: Expr) -> None:
            here = arrays.at(at, [*[ZERO] * len(size[1:]), number * _GROUP])  # past its end, a row runs on
            for x in index, stmt.value:
                prefetch(context, x, arrays.replaced(here, lead_axis, here[lead_axis] + lead))
            for i in range(_GROUP):
                element(number * _GROUP + i)

        context.loop(count // _GROUP, group)
        context.loop(count % _GROUP, lambda i: element(count // _GROUP * _GROUP + i))

    with (
        context.scratch(i64, (room[0] + _AHEAD,), {0: context.machine.lanes}) as addresses,
        context.scratch(stmt.value.dtype, room) as spare,
    ):
        context.nest(tuple(scalar.cdiv(n, steps[k]) if k in steps else n for k, n in enumerate(shape)), batch)


def _lead(shape: Shape, axis: int, last: int) -> tuple[int, Expr]:
    """How far ahead operands are prefetched: by a batch, by a few rows, or to the next block of short rows."""
    rows = last_long_axis(shape[:last])
    if rows is None:
        return last, const(_BATCH)
    return rows, const(4) if rows == axis else scalar.minimum(shape[rows], 16)


def _through_totals(context: Context, stmt: Update, kind: str) -> None:
    """Combines many updates of few places among themselves, and spends one atomic step on each place that has any."""
    dtype, shape = total_dtype(stmt.value.dtype), stmt.target.shape
    identity = const(semantics.identity(kind, dtype), dtype)
    with context.scratch(dtype, shape) as totals:
        sweep(context, [Output(totals, arrays.fill(shape, identity))])
        update(context, stmt.replace(target=totals, value=scalar.cast(stmt.value, dtype), shared=False))
        changed = scalar.select(scalar.ne(totals, identity), arrays.fill(shape, AXES[stmt.axis]), -ONE)
        _atomically(context, stmt.replace(value=scalar.cast(totals, stmt.value.dtype), index=changed), kind)
