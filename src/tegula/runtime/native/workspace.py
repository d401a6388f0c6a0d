"""The caller's workspace. It holds the host's scratch slots, those of each thread, and then copies of arguments."""

from __future__ import annotations

from tegula.runtime.borrows import ALIGNMENT
from tegula.runtime.native.memory import reserve
from tegula.runtime.native.objects import ask
from tegula.runtime.native.overlap import is_copied
from tegula.runtime.native.pool import POOL, Worker
from tegula.runtime.native.subset import Words
from tegula.runtime.native.tables import Context, borrow_at

ABSURD = 1 << 56


def aligned(size: int) -> int:
    return (min(max(size, 0), ABSURD) + ALIGNMENT - 1) & -ALIGNMENT


def start_of(context: Context, slot: int) -> int:
    return Words[int](context.frame + context.variant.slots_at)[slot - 1] if slot else 0


def start_of_member(context: Context, member: int) -> int:
    """A thread's slots are numbered after the host's, and each thread's lie after those of the one before."""
    shared = start_of(context, context.variant.host_slots)
    return shared + min(start_of(context, context.variant.slot_count) - shared, ABSURD // POOL.size) * member


def plan_workspace(context: Context) -> int:
    """Turns the size of each slot into its end. Returns the bytes that a workspace of any alignment needs."""
    ends = Words[int](context.frame + context.variant.slots_at)
    for slot in range(context.variant.slot_count):
        ends[slot] = min(start_of(context, slot) + aligned(ends[slot]), ABSURD)
    total = start_of_member(context, POOL.size)
    for position in range(context.variant.borrowed):
        if is_copied(context, position):
            borrow = borrow_at(context, position)
            total += aligned(borrow.high - borrow.low) + ALIGNMENT
    return total + ALIGNMENT if total else 0


def accept_workspace(context: Context, size: int) -> int:
    variant = context.variant
    given = context.resources
    fits = given.place == variant.home and given.high - given.low >= size
    for position in range(variant.borrowed if given.place == variant.place and given.high else 0):
        borrow = borrow_at(context, position)
        if borrow.low < given.high and given.low < borrow.high:
            fits = False
    if fits:
        context.workspace = (given.low + ALIGNMENT - 1) & -ALIGNMENT
        context.room = context.workspace + start_of_member(context, POOL.size) if given.high else 0
    else:
        ask(context, variant.refuse, 2, context, size, 0)
    return fits


def planned(context: Context, slot: int, size: int) -> int:
    """A slot's place in the workspace; 0 if there is none, or if the plan could not tell this size."""
    if not context.workspace:
        return 0
    start = start_of(context, slot)
    return context.workspace + start if size >= 0 and size <= start_of(context, slot + 1) - start else 0


def tegula_scratch(context: Context, slot: int, size: int) -> int:
    address = planned(context, slot, size)
    return address if address else reserve(context, slot, size)


def tegula_reserve(worker: Worker, slot: int, size: int) -> int:
    context = Context(worker.call)
    address = planned(context, context.variant.host_slots + slot, size) if worker.member >= 0 else 0
    if not address:
        return reserve(worker, slot, size)
    return address + start_of_member(context, worker.member) - start_of_member(context, 0)
