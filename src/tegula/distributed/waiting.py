"""How compiled code waits for a signal, and keeps a task's other blocks going meanwhile. It is native code too."""

from __future__ import annotations

from tegula.distributed.native import JOB, clock
from tegula.runtime.native.polling import tegula_poll
from tegula.runtime.native.pool import OPAQUE, STACK, Worker
from tegula.runtime.native.subset import (
    WORD,
    Struct,
    Words,
    address_of,
    c,
    c_int,
    call,
    fetch_add,
    instruction,
    load_acquire,
    pause,
    stack,
    store_release,
    swap_if,
)
from tegula.runtime.native.workspace import tegula_reserve
from tegula.targets.cpu.abi import OK

NEVER = (1 << 63) - 1
MOST_HELPERS = 255

# Times of waiting, in nanoseconds.
SPIN = 20_000  # after which others may have the core
YIELD = 300_000  # after which the thread sleeps between looks
STALL = 1_000_000  # after which a task's other blocks get a thread of their own
LONELY = 1_000_000_000  # for which another thread may still signal, once no rank is left to


class Goal(Struct):
    address: int
    size: int
    value: int


class Wait(Struct):
    """A `Goal` follows for each of `count`."""

    count: int
    exact: int
    sender: int
    is_alone: int


class Crew(Struct):
    """A task whose blocks may wait. They start in order, and a further thread comes when all that run are stalled."""

    function: int
    argument: int
    blocks: int
    next: int
    running: int
    helpers: int


@instruction("$p = inttoptr i64 {0} to ptr", "$n = load atomic i32, ptr $p acquire, align 4", "$r = sext i32 $n to i64")
def load_acquire32(address: int) -> int:
    return 0


def arrived(wait: Wait) -> int:
    for number in range(wait.count):
        goal = Goal(wait + Wait.SIZE + number * Goal.SIZE)
        if goal.value != NEVER:
            value = load_acquire32(goal.address) if goal.size == 4 else load_acquire(goal.address)
            if value == goal.value or (value > goal.value and not wait.exact):
                return number
    return -1


def is_hopeless(worker: Worker, wait: Wait, waited: int) -> int:
    if waited > JOB.limit or load_acquire(address_of(JOB.failed)) or tegula_poll(worker) != OK:
        return 1
    if wait.sender >= 0:
        return int(load_acquire(JOB.ended + wait.sender * WORD))
    return wait.is_alone and waited > LONELY and not load_acquire(address_of(JOB.others))


def tegula_job_wait(worker: Worker, wait: Wait) -> int:
    """Gives the number of a goal that has been reached, or -1."""
    spare = stack(OPAQUE)
    start = 0
    crew = Crew(0)
    found = arrived(wait)
    while found < 0:
        for _ in range(1 if JOB.is_crowded or JOB.is_spread else 64):
            pause()
            found = arrived(wait)
            if found >= 0:
                break
        if found >= 0:
            break
        start = start if start else clock()
        waited = clock() - start
        if is_hopeless(worker, wait, waited):
            found = arrived(wait)
            break
        if JOB.is_spread:  # MPI delivers only while it is being called
            call(JOB.Iprobe, JOB.rank, 1, JOB.world, spare, spare + WORD)
        if waited > STALL and worker.crew and wait.sender < 0:
            if not crew:
                crew = Crew(worker.crew)
                fetch_add(address_of(crew.running), -1)
            find_helper(worker, crew)
        if waited > YIELD:
            c.usleep(min(waited >> 13, 50 if JOB.is_spread else 1000))
        elif waited > SPIN or JOB.is_crowded:
            c.sched_yield()
    if crew:
        fetch_add(address_of(crew.running), 1)
    return found


def run_blocks(worker: Worker, crew: Crew, is_helper: int) -> None:
    """A helper leaves as soon as some other thread runs again."""
    worker.crew = crew
    worker.reach = 0
    while not load_acquire(address_of(worker.call.failed)):
        worker.pending = fetch_add(address_of(crew.next), 1)
        worker.end = worker.pending + 1
        if worker.pending >= crew.blocks:
            break
        if call(crew.function, worker, crew.argument) != OK:
            store_release(address_of(worker.call.failed), 1)
        if is_helper and load_acquire(address_of(crew.running)) > 1:
            break
    worker.crew = 0
    fetch_add(address_of(crew.running), -1)


def help_out(worker: Worker) -> None:
    crew = Crew(worker.crew)
    run_blocks(worker, crew, 1)
    for slot in range(worker.slot_count):
        tegula_reserve(worker, slot, -1)  # which gives it back
    c.free(worker.slots)
    c.free(worker)
    fetch_add(address_of(crew.helpers), -1)


def find_helper(worker: Worker, crew: Crew) -> None:
    attributes = stack(OPAQUE)
    thread = Words[int](stack(1))
    if crew.next >= crew.blocks or crew.helpers >= MOST_HELPERS or not swap_if(address_of(crew.running), 0, 1):
        return
    fetch_add(address_of(crew.helpers), 1)
    helper = Worker(c.calloc(Worker.SIZE, 1))
    failed = 1
    if helper:
        helper.call = worker.call
        helper.crew = crew
        helper.member = -1
        c.pthread_attr_init(attributes)
        c.pthread_attr_setstacksize(attributes, STACK)
        failed = c_int(c.pthread_create(thread, attributes, help_out, helper))
        c.pthread_attr_destroy(attributes)
    if failed:
        c.free(helper)
        fetch_add(address_of(crew.helpers), -1)
        fetch_add(address_of(crew.running), -1)
    else:
        c.pthread_detach(thread[0])


def tegula_job_blocks(worker: Worker, crew: Crew) -> int:
    """A task function for the pool, which takes its blocks from the crew instead."""
    fetch_add(address_of(crew.running), 1)
    run_blocks(worker, crew, 0)
    while load_acquire(address_of(crew.helpers)):
        c.usleep(20)
    return OK
