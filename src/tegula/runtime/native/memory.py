"""Memory for results and scratch. Blocks are reused, because fresh pages cost more than most kernels."""

from __future__ import annotations

import mmap

from tegula.runtime.native.subset import (
    WORD,
    Struct,
    Words,
    address_of,
    bit_length,
    c,
    c_int,
    exchange,
    fetch_add,
    stack,
    static,
    store_release,
)

HEADER = 64
HUGE_PAGE = 2 << 20
ADVICE = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)
CLASSES = 512
SCRATCH_KEPT = 16 << 20
"""An owner whose scratch has grown past this gives it back to the heap when it is done."""


class Block(Struct):
    """Lies `HEADER` bytes before the memory that it describes."""

    following: Block
    allocation: int
    size: int
    references: int


class Heap(Struct, spare_words=CLASSES):
    capacity: int  # the machine's memory
    idle_limit: int
    lock: int
    allocated: int
    idle: int  # the bytes in the lists
    hand: int  # the list that is emptied next
    color: int
    lists: int  # idle blocks, by size class


class Owner(Struct):
    """A call, or a thread's part in one."""

    end: int  # of the blocks that a worker claimed last
    fuel: int  # what compiled code may spend before it polls
    call: Call
    slots: Words[Block]
    slot_count: int
    scratch: int  # bytes in the slots


class Call(Owner):
    """The `context` of the ABI, as far as compiled code and the pool are concerned."""

    failed: int
    due: int  # when to look for signals; 0 until the first poll
    results: Block
    worker: int  # the calling thread's


HEAP = static(Heap)


def lock_heap() -> None:
    while exchange(address_of(HEAP.lock), 1):
        c.sched_yield()


def unlock_heap() -> None:
    store_release(address_of(HEAP.lock), 0)


def granule(size: int) -> int:
    """The power of two to which a size is rounded up. That wastes a quarter at most."""
    return max(int(bit_length(size - 1)) - 3, 6)


def list_for(size: int) -> Words[Block]:
    return Words[Block](address_of(HEAP.lists) + (granule(size) * 8 + ((size - 1) >> granule(size))) * WORD)


def trim(limit: int) -> None:
    """Frees idle blocks, a size class at a time, until `limit` bytes are left. The heap is locked."""
    lists = Words[Block](address_of(HEAP.lists))
    while HEAP.idle > max(limit, 0):
        block = lists[HEAP.hand]
        if block:
            lists[HEAP.hand] = block.following
            HEAP.idle -= block.size + HEADER
            discard(block)
        else:
            HEAP.hand = (HEAP.hand + 1) % CLASSES


def discard(block: Block) -> None:
    HEAP.allocated -= block.size
    c.free(block.allocation)


def create(size: int) -> Block:
    """A block from the system, or 0. The heap is locked."""
    found = Words[int](stack(1))
    if HEAP.allocated + size > HEAP.capacity:
        trim(0)
    huge = size >= HUGE_PAGE
    # Blocks that start at the same place in a huge page would compete for the same sets of every cache.
    HEAP.color = (HEAP.color + 67 * HEADER) % 65536
    skip = HEAP.color if huge else 0
    if HEAP.allocated + size > HEAP.capacity:
        return Block(0)
    if c_int(c.posix_memalign(found, HUGE_PAGE if huge else HEADER, skip + HEADER + size)):
        return Block(0)
    if huge:
        c.madvise(found[0], skip + HEADER + size, ADVICE)
    HEAP.allocated += size
    block = Block(found[0] + skip)
    block.allocation = found[0]
    block.size = size
    return block


def obtain(size: int) -> Block:
    """A block of at least `size` bytes with one reference, or 0."""
    if size < 0 or size > HEAP.capacity:
        return Block(0)
    size = ((max(size, 1) - 1) | ((1 << granule(max(size, 1))) - 1)) + 1
    idle = list_for(size)
    lock_heap()
    block = idle[0]
    if block:
        idle[0] = block.following
        HEAP.idle -= size + HEADER
    else:
        block = create(size)
    unlock_heap()
    if block:
        block.references = 1
    return block


def release(block: Block) -> None:
    """Drops a reference, on any thread."""
    if fetch_add(address_of(block.references), -1) != 1:
        return
    lock_heap()
    if block.size + HEADER > HEAP.idle_limit:
        discard(block)
    else:
        trim(HEAP.idle_limit - block.size - HEADER)
        idle = list_for(block.size)
        block.following = idle[0]
        idle[0] = block
        HEAP.idle += block.size + HEADER
    unlock_heap()


def tegula_allocate(call: Call, size: int) -> int:
    block = obtain(size)
    if not block:
        return 0
    block.following = call.results
    call.results = block
    return block + HEADER


def reserve(owner: Owner, slot: int, size: int) -> int:
    if slot >= owner.slot_count:
        count = 2 * slot + 16
        slots = Words[Block](c.realloc(owner.slots, count * WORD))
        if not slots:
            return 0
        c.memset(slots + owner.slot_count * WORD, 0, (count - owner.slot_count) * WORD)
        owner.slots = slots
        owner.slot_count = count
    block = owner.slots[slot]
    if not block or block.size < size or size < 0:
        vacate(owner, slot)
        block = obtain(size)
        if not block:
            return 0
        owner.slots[slot] = block
        owner.scratch += block.size
    return block + HEADER


def vacate(owner: Owner, slot: int) -> None:
    block = owner.slots[slot]
    if block:
        owner.scratch -= block.size
        owner.slots[slot] = Block(0)
        release(block)


def tidy(owner: Owner) -> None:
    """Bounds the scratch that an owner keeps until its next turn."""
    if owner.scratch > SCRATCH_KEPT:
        for slot in range(owner.slot_count):
            vacate(owner, slot)


def release_results(call: Call) -> None:
    """Drops the call's own references. What has become a tensor lives on."""
    while call.results:
        block = call.results
        call.results = block.following
        release(block)


def reset_heap() -> None:
    """After a fork. If a thread that no longer exists held the lock, its lists cannot be trusted."""
    if HEAP.lock:
        c.memset(address_of(HEAP.lists), 0, CLASSES * WORD)
        HEAP.idle = 0
        HEAP.lock = 0
