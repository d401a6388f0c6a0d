"""Finds out whether a wave is faster with stores that bypass the caches.

For a wave that about fills the last cache, that depends on the processor and on what else is running. Each way is kept
until it has been slower than the other several times in a row. The other's time is slowly forgotten, so that it gets
another trial when things may have changed. Calls on several threads can mix up their times, which changes no result.
"""

from __future__ import annotations

from tegula.runtime.native.memory import Call
from tegula.runtime.native.polling import now
from tegula.runtime.native.pool import Task, cost, tegula_run
from tegula.runtime.native.subset import Struct

PATIENCE = 5  # runs. The caches take a few to fill
MARGIN = 3  # bypassing must save 2**-MARGIN of the time, since it leaves nothing in the caches for the next task
FORGETS_CACHED, FORGETS_BYPASSED = 8, 10  # the time of the way that is not in use shrinks by 2**-n in each run
UNIT = 1 << 16  # a time is a multiple of the wave's estimate, in these parts, so that its size may vary


class Record(Struct):
    bypasses: int
    own: int  # the best time since this way was last ahead
    other: int
    behind: int  # runs in a row


def learn(record: Record, time: int) -> None:
    time += time >> MARGIN if record.bypasses else 0
    record.other -= record.other >> (FORGETS_CACHED if record.bypasses else FORGETS_BYPASSED)
    if time <= record.other:
        record.behind = 0
    elif not record.behind or time < record.own - (record.own >> MARGIN):  # or the caches are still filling
        record.own = time
        record.behind = 1
    else:
        record.own = min(record.own, time)
        record.behind += 1
    if record.behind >= PATIENCE:
        record.bypasses = not record.bypasses
        record.other = record.own
        record.behind = 0


def tegula_try(context: Call, table: int, count: int, record: Record) -> int:
    estimate = 1
    for position in range(count):
        estimate += cost(Task(table + position * Task.SIZE))
    start = now()
    status = tegula_run(context, table, count)
    learn(record, (now() - start) * UNIT // estimate)
    return status
