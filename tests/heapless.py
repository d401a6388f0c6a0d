"""Calls on the CPU for which the heap has no memory at all."""

import numpy as np

import tegula as tg
from tegula.runtime.loader import runtime
from tegula.runtime.native.memory import Owner
from tegula.runtime.native.subset import Words
from tegula.runtime.native.tables import Context


def _owners():
    pool, context = runtime().pool, Context(runtime().host.contexts)
    yield from (Owner(Words(pool.workers)[member]) for member in range(1, pool.started))
    while context:
        yield from (context, Owner(context.worker))
        context = Context(context.spare)


def call(function, *args, **keywords):
    """With a workspace of just the size that it asks for. What earlier calls have left in their slots is hidden."""
    size, heap = function.workspace_size(*args, **keywords), runtime().heap
    memory = np.full(size + 2, 0xFF, np.uint8)
    kept, capacity = [(owner, owner.slots, owner.slot_count) for owner in _owners()], heap.capacity
    for owner, _, _ in kept:
        owner.slots = owner.slot_count = 0
    heap.capacity = -1
    try:
        result = function(*args, **keywords, handle=tg.Handle(workspace=memory[1:-1]))
    finally:
        heap.capacity = capacity
        for owner, slots, count in kept:
            owner.slots, owner.slot_count = slots, count
    assert memory[0] == memory[-1] == 0xFF
    return result
