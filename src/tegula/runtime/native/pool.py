"""The thread pool.

The caller of `tegula_run` is member 0 of a team, and posts the tasks to the mailbox of each other member. Every member
owns one contiguous share of each task. It claims chunks from the front of that, and then steals from the back of the
others. In the end the caller takes back the posts that nobody has picked up, so a slow thread delays nothing.
"""

from __future__ import annotations

import sys

from tegula.runtime.native.memory import Call, Owner, tidy
from tegula.runtime.native.polling import now, tegula_poll
from tegula.runtime.native.subset import (
    WORD,
    Struct,
    Words,
    address_of,
    bit_count,
    bit_length,
    c,
    c_int,
    call,
    exchange,
    load_acquire,
    pause,
    stack,
    static,
    store_release,
    swap_if,
)
from tegula.targets.cpu.abi import FAILED, OK

LINUX = sys.platform == "linux"
ASLEEP, IDLE, POSTED, RUNNING = range(4)

# Times, in nanoseconds.
MEMBER_WORK = 1_500  # the least that is worth one more spinning member
WAKE_WORK = 60_000  # the least that is worth waking the members
CHUNK_WORK = 400  # the least that is worth one more claim
SPIN = 300_000  # for which a member spins before it sleeps
COURTESY = 30_000  # after which a spinning thread lets others have its core

BATCH = 248  # tasks that a mailbox holds
LINE = 128
STACK = 16 << 20
OPAQUE = 16  # words that hold any pthread object
CPU_WORDS = 64


class Task(Struct):
    function: int
    argument: int
    blocks: int
    estimate: int


class Mailbox(Struct, spare_words=BATCH + 2):
    """A post and the claims on its first tasks share one cache line."""

    state: int
    call: Call
    table: int
    count: int
    team: int
    claims: int  # for each task: the units gone from the front of this member's share, plus those from its back << 32


class Worker(Owner, spare_words=2 * OPAQUE):
    member: int  # -1 for a thread that is not the pool's or a caller
    mailboxes: int
    team: int
    position: int  # of the current task in the table
    blocks: int
    shift: int  # a unit is 2**shift blocks, so that units can be counted in 32 bits
    least: int  # units in the smallest chunk
    distance: int  # to the member whose share is being claimed
    reach: int  # the distance at which to stop
    pending: int  # a chunk that was claimed before the task function was called, or -1
    crew: int  # of the task whose blocks wait for signals, while this runs one
    thread: int
    bell: int  # a mutex, and then a condition variable


class Pool(Struct):
    size: int
    busy: int
    started: int  # members, the caller included
    mailboxes: int
    workers: Words[Worker]
    avoided: int  # the caller's core, when the other members were last told to keep off it
    forgone: int  # recent work that the caller did alone because the members slept
    forgone_at: int


POOL = static(Pool)


def aligned_zeros(size: int) -> int:
    """Memory that shares no cache line with any other, and is never freed; or 0."""
    address = int(c.calloc(size + 2 * LINE, 1))
    return (address + LINE) & -LINE if address else 0


def mailbox_of(mailboxes: int, member: int) -> Mailbox:
    return Mailbox(mailboxes + member * Mailbox.SIZE)


def cost(task: Task) -> int:
    return min(max(task.estimate, 1), 1 << 50) if task.blocks > 0 else 0


def take(worker: Worker) -> int:
    """Claims a quarter of what is left of one share. Returns its first block, or -1."""
    team = worker.team
    member = (worker.member + worker.distance) % team
    share = (member + worker.position * (team - 1)) % team  # tasks of one block go to different members
    units = ((worker.blocks - 1) >> worker.shift) + 1
    start = (units * share + team - 1) // team
    stop = (units * share + units + team - 1) // team
    claims = address_of(mailbox_of(worker.mailboxes, member).claims) + worker.position * WORD
    while start < stop:
        gone = int(load_acquire(claims))
        front = start + (gone & 0xFFFFFFFF)
        back = stop - (gone >> 32)
        if front >= back:
            break
        count = min(back - front, max(worker.least, (back - front + 3) >> 2))
        if swap_if(claims, gone, gone + (count << 32 if worker.distance else count)):
            first = back - count if worker.distance else front
            worker.end = min((first + count) << worker.shift, worker.blocks)
            return first << worker.shift
    return -1


def tegula_claim(worker: Worker) -> int:
    first = worker.pending
    worker.pending = -1
    while first < 0 and worker.distance < worker.reach and not load_acquire(address_of(worker.call.failed)):
        first = take(worker)
        if first < 0:
            worker.distance += 1
    return first


def enter(worker: Worker, task: Task) -> None:
    if call(task.function, worker, task.argument) != OK:
        store_release(address_of(worker.call.failed), 1)


def join_task(worker: Worker, table: int, position: int, reach: int) -> None:
    task = Task(table + position * Task.SIZE)
    if task.blocks > 0:
        worker.position = position
        worker.blocks = task.blocks
        worker.shift = max(bit_length(task.blocks) - 30, 0)
        worker.least = (task.blocks >> worker.shift) * CHUNK_WORK // cost(task)
        worker.distance = 0
        worker.reach = reach
        worker.pending = -1
        worker.pending = tegula_claim(worker)
        if worker.pending >= 0:
            enter(worker, task)


def take_part(worker: Worker, table: int, count: int) -> None:
    """A member's own shares of all tasks come before anything that it steals."""
    for position in range(count):
        join_task(worker, table, position, worker.team if position == count - 1 else 1)
    for position in range(count - 1):
        join_task(worker, table, position, worker.team)


def run_alone(worker: Worker, table: int, count: int) -> None:
    worker.reach = 0
    for position in range(count):
        task = Task(table + position * Task.SIZE)
        if task.blocks > 0 and not worker.call.failed:
            worker.pending = 0
            worker.end = task.blocks
            enter(worker, task)


def spin_while(mailbox: Mailbox, state: int) -> int:
    """Waits up to `SPIN` for the state to change, and returns whether it did."""
    start = 0
    while True:
        for _ in range(64):
            if load_acquire(address_of(mailbox.state)) != state:
                return 1
            pause()
        start = start if start else now()
        waited = now() - start
        if waited > SPIN:
            return 0
        if waited > COURTESY:
            c.sched_yield()


def sleep(worker: Worker, mailbox: Mailbox) -> None:
    mutex = address_of(worker.bell)
    c.pthread_mutex_lock(mutex)
    while load_acquire(address_of(mailbox.state)) == ASLEEP:
        c.pthread_cond_wait(mutex + OPAQUE * WORD, mutex)
    c.pthread_mutex_unlock(mutex)


def wake(worker: Worker) -> None:
    mutex = address_of(worker.bell)
    c.pthread_mutex_lock(mutex)
    c.pthread_mutex_unlock(mutex)
    c.pthread_cond_signal(mutex + OPAQUE * WORD)


def serve(worker: Worker) -> None:
    """The life of a thread."""
    mailbox = mailbox_of(worker.mailboxes, worker.member)
    while True:
        sleep(worker, mailbox)
        while spin_while(mailbox, IDLE) or not swap_if(address_of(mailbox.state), IDLE, ASLEEP):
            if swap_if(address_of(mailbox.state), POSTED, RUNNING):
                worker.call = mailbox.call
                worker.team = mailbox.team
                take_part(worker, mailbox.table, mailbox.count)
                store_release(address_of(mailbox.state), IDLE)
                tidy(worker)


def start_threads() -> None:
    """Starts as many members as the system allows."""
    attributes = stack(OPAQUE)
    POOL.started = 1
    POOL.avoided = -1
    POOL.mailboxes = aligned_zeros(POOL.size * Mailbox.SIZE)
    POOL.workers = Words[Worker](aligned_zeros(POOL.size * WORD))
    c.pthread_attr_init(attributes)
    c.pthread_attr_setstacksize(attributes, STACK)
    while POOL.mailboxes and POOL.workers and POOL.started < POOL.size:
        worker = Worker(aligned_zeros(Worker.SIZE))
        if not worker:
            break
        worker.member = POOL.started
        worker.mailboxes = POOL.mailboxes
        c.pthread_mutex_init(address_of(worker.bell), 0)
        c.pthread_cond_init(address_of(worker.bell) + OPAQUE * WORD, 0)
        if c_int(c.pthread_create(address_of(worker.thread), attributes, serve, worker)):
            break
        POOL.workers[POOL.started] = worker
        POOL.started += 1
    c.pthread_attr_destroy(attributes)


def steer_members() -> None:
    """Keeps the members off the caller's core, where Linux likes to wake them. The caller stays free to move."""
    allowed = Words[int](stack(CPU_WORDS))
    if LINUX:
        core = c_int(c.sched_getcpu())
        if core == POOL.avoided or core < 0 or c_int(c.sched_getaffinity(0, CPU_WORDS * WORD, allowed)):
            return
        POOL.avoided = core
        cores = 0
        for index in range(CPU_WORDS):
            cores += bit_count(allowed[index])
        if cores >= POOL.started:
            allowed[core >> 6] &= ~(1 << (core & 63))
        for member in range(1, POOL.started):
            c.pthread_setaffinity_np(POOL.workers[member].thread, CPU_WORDS * WORD, allowed)


def worth_waking(work: int) -> int:
    """A run of small waves wakes the members as one large wave does."""
    time = now()
    POOL.forgone = work + (POOL.forgone if time - POOL.forgone_at < SPIN else 0)
    POOL.forgone_at = time
    return POOL.forgone >= WAKE_WORK


def run_together(worker: Worker, table: int, count: int, team: int) -> None:
    for member in range(team):
        mailbox = mailbox_of(POOL.mailboxes, member)
        mailbox.call = worker.call
        mailbox.table = table
        mailbox.count = count
        mailbox.team = team
        for position in range(count):
            Words[int](address_of(mailbox.claims))[position] = 0
    for member in range(1, team):
        if exchange(address_of(mailbox_of(POOL.mailboxes, member).state), POSTED) == ASLEEP:
            wake(POOL.workers[member])
    worker.mailboxes = POOL.mailboxes
    worker.team = team
    take_part(worker, table, count)
    for member in range(1, team):
        mailbox = mailbox_of(POOL.mailboxes, member)
        if load_acquire(address_of(mailbox.state)) != POSTED or not swap_if(address_of(mailbox.state), POSTED, IDLE):
            while not spin_while(mailbox, RUNNING):
                tegula_poll(worker)
                c.usleep(20)


def team_for(work: int, blocks: int) -> int:
    """How many members should share a wave. The caller holds the pool."""
    asleep = POOL.started < 2 or load_acquire(address_of(mailbox_of(POOL.mailboxes, 1).state)) == ASLEEP
    if asleep and not worth_waking(work):
        return 1
    if not POOL.started:
        start_threads()
    steer_members()
    return min(POOL.started, min(blocks, work // MEMBER_WORK))


def run_batch(worker: Worker, table: int, count: int) -> None:
    work = 0
    blocks = 0
    for position in range(count):
        task = Task(table + position * Task.SIZE)
        work += cost(task)
        blocks += min(max(task.blocks, 0), POOL.size)
    team = 1
    if work >= 2 * MEMBER_WORK and blocks > 1 and POOL.size > 1 and not exchange(address_of(POOL.busy), 1):
        team = team_for(work, blocks)
        if team > 1:
            run_together(worker, table, count, team)
        store_release(address_of(POOL.busy), 0)
    if team == 1:
        run_alone(worker, table, count)
        if work >= 2 * MEMBER_WORK:
            POOL.forgone_at = now()  # or a wave that far outlasts its estimate would never seem recent


def tegula_run(context: Call, table: int, count: int) -> int:
    while count > 0 and not context.failed:
        run_batch(Worker(context.worker), table, min(count, BATCH))
        table += BATCH * Task.SIZE
        count -= BATCH
    return FAILED if context.failed else OK


def reset_pool() -> None:
    """After a fork, which leaves no thread but the caller."""
    POOL.started = 0
    POOL.busy = 0
