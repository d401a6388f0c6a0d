"""The quick test for arguments that share memory. Python's rules decide what it cannot."""

from __future__ import annotations

from tegula.runtime.borrows import ALIGNMENT
from tegula.runtime.native.memory import tegula_allocate
from tegula.runtime.native.subset import c
from tegula.runtime.native.tables import Borrow, Context, Resources, Variant, borrow_at


def room_for_copy(context: Context, low: int, high: int) -> int:
    """A place in the workspace for a copy of a range, equally aligned; or 0. Python uses this too."""
    if not context.room:
        return 0
    start = context.room + low % ALIGNMENT
    if start + high - low > Resources(context.resources).high:
        return 0
    context.room = (start + high - low + ALIGNMENT - 1) & -ALIGNMENT
    return start


def moved_away(context: Context, other: Borrow, written: Borrow) -> int:
    """Copies a dense read-only tensor in which a `Mut` one starts, as in `f(x, out=x)`. Returns whether it did."""
    if not other.movable or other.low > written.low:
        return 0
    copy = room_for_copy(context, other.low, other.high)
    copy = copy if copy else tegula_allocate(context, other.high - other.low)
    if copy:
        c.memcpy(copy, other.low, other.high - other.low)
        other.movable[0] += copy - other.low
        other.high = 0
    return copy


def take_turns(first: Borrow, second: Borrow) -> int:
    """Whether two tensors keep to different parts of each period, as slices of a matrix's columns do."""
    if not first.period or first.period != second.period or first.low > second.low:
        return 0
    start = (second.low - first.low) % first.period
    return first.width <= start and start + second.width <= first.period


def may_share(other: Borrow, written: Borrow) -> int:
    meets = other.low < written.high and written.low < other.high and other != written
    return meets and not take_turns(other, written) and not take_turns(written, other)


def ranges_meet(context: Context, variant: Variant) -> int:
    """Whether the range of a `Mut` tensor meets that of another. Two bound tensors have been compared before."""
    borrows = context.frame + variant.borrows_at
    for position in range(variant.mutable_count):
        written = Borrow(borrows + variant.mutables[position] * Borrow.SIZE)
        for index in range(variant.borrowed if variant.mutables[position] < variant.passed else variant.passed):
            other = Borrow(borrows + index * Borrow.SIZE)
            if may_share(other, written) and not moved_away(context, other, written):
                return 1
    return 0


def is_copied(context: Context, position: int) -> int:
    """Whether a call may copy a tensor: to the GPU, or out of the way of a `Mut` one."""
    variant = context.variant
    if variant.place != variant.home:
        return 1
    is_endangered = 0
    for index in range(variant.mutable_count):
        written = variant.mutables[index]
        if written == position:
            return 0
        if min(written, position) < variant.passed or variant.tangled:
            is_endangered |= may_share(borrow_at(context, position), borrow_at(context, written))
    return is_endangered
