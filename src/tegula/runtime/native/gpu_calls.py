"""A call on a GPU, and the imports of its host code. It holds the GIL except while the driver launches or waits.

Whatever is rare is left to Python's `Visit`, which exists only for the calls that need it.
"""

from __future__ import annotations

from tegula.runtime.native.binder import tegula_report
from tegula.runtime.native.gpu_tables import GPUS, Launch, Launcher, Queue, Slot
from tegula.runtime.native.launching import OUT_OF_MEMORY, Geometry, encode, enter, launch_each, launch_graph, leave
from tegula.runtime.native.matching import is_on_default_stream, torch_impl
from tegula.runtime.native.notes import tegula_note
from tegula.runtime.native.objects import DLPACK_CUDA, DLTensor, ask, call_python, fail, items_of
from tegula.runtime.native.overlap import ranges_meet
from tegula.runtime.native.subset import WORD, Words, address_of, c, c_int, call, stack, store_release
from tegula.runtime.native.tables import HOST, Context, Variant
from tegula.runtime.native.workspace import planned
from tegula.targets.cpu.abi import FAILED, MISS, OK
from tegula.targets.cuda.launches import CONTROL_BYTES, FIXED_WORDS, MAP_BYTES, REPORT_BYTES

NOWHERE = 256  # the address of a result without elements
MOST_LAUNCHES = 4096  # in one graph
WATCHED = 16  # queues whose reports one call looks at
SCRATCH_KEPT = 128 << 20
"""A queue whose scratch has grown past this gives it back to the device's pool when the call ends."""


def visit(context: Context, function: int, first: int, second: int) -> int:
    return ask(context, function, 3, context, first, second)


def retire(queue: Queue) -> None:
    """The driver calls this, on a thread of its own, when the last graph that uses a queue has gone."""
    store_release(address_of(queue.retired), 1)


def choose_stream(context: Context, launcher: Launcher) -> None:
    """A call with no `Visit` is on the default stream, or on torch's current one."""
    if not context.visit and is_on_default_stream(context):
        context.stream = 0
    elif context.visit or not launcher.makers:
        visit(context, GPUS.begin, 0, 0)
    elif c_int(call(HOST.torch_stream, DLPACK_CUDA, launcher.device.ordinal, address_of(context.stream))):
        fail(context)
    elif context.resources and context.resources.has_stream and context.resources.stream != context.stream:
        visit(context, GPUS.begin, 0, 0)


def any_has_failed() -> int:
    """Looks at some of the queues, or at all if they are few."""
    first = GPUS.watched
    for _ in range(WATCHED if first else 0):
        if GPUS.watched.report[0] and not GPUS.watched.busy:
            return 1
        GPUS.watched = GPUS.watched.next_watched
        if GPUS.watched == first:
            break
    return 0


def take_queue(context: Context, launcher: Launcher) -> Queue:
    """The queue of the call's stream; 0 if the call has failed, or an earlier one has."""
    found = Words[int](stack(2))
    found[0] = 0
    pushed = enter(launcher.device)
    status = c_int(c.cuStreamIsCapturing(context.stream, found))
    if not status and not found[0]:
        status = c_int(c.cuStreamGetId(context.stream, found + WORD))
    leave(pushed)
    if status:
        visit(context, GPUS.complain, status, 0)
    elif not found[0] and any_has_failed():
        visit(context, GPUS.check, 0, 0)
    if context.failed:
        return Queue(0)
    queue = Queue(0 if found[0] else launcher.device.queues)
    while queue and (queue.stream_id != found[1] or queue.busy):
        queue = queue.following
    if not queue:
        return Queue(visit(context, GPUS.open_queue, found[0], found[1]))
    queue.busy = 1
    return queue


def submit(context: Context, queue: Queue, address: int, size: int) -> int:
    """A captured graph zeroes the control words each time, so that one failure does not spoil later replays."""
    status = 0
    if queue.count and queue.dirty and (Launcher(context.variant.gpu).reports or not queue.captured):
        status = c_int(c.cuMemsetD8Async(queue.control, 0, CONTROL_BYTES, context.stream))
        queue.dirty = status
    if not status:
        alone = queue.count < 2 or queue.captured
        status = launch_each(queue, context.stream) if alone else launch_graph(queue, context.stream)
    if not status and size:
        status = c_int(c.cuMemcpyDtoHAsync(queue.report + REPORT_BYTES, address, size, context.stream))
    return status


def flush(context: Context, waits: int, address: int, size: int) -> int:
    """Launches what has been put off. If it `waits`, it may also fetch some bytes, and it passes the report on."""
    queue = Queue(context.queue)
    if waits and queue.captured:
        visit(context, GPUS.refuse_to_wait, 0, 0)
    elif not context.failed and (waits or queue.count):
        thread = c.PyEval_SaveThread()
        pushed = enter(Launcher(context.variant.gpu).device)
        status = submit(context, queue, address, size)
        if waits and not status:
            status = c_int(c.cuStreamSynchronize(context.stream))
        leave(pushed)
        c.PyEval_RestoreThread(thread)
        if status:
            visit(context, GPUS.complain, status, 0)
        elif waits and (queue.report[0] or queue.report[2]):
            visit(context, GPUS.collect, 0, 0)
    queue.count = 0
    queue.size = 0
    return FAILED if context.failed else OK


def execute_on_gpu(context: Context, variant: Variant) -> int:
    """As `execute_on_cpu`."""
    launcher = Launcher(variant.gpu)
    if GPUS.forked:
        visit(context, GPUS.begin, 0, 0)
    else:
        choose_stream(context, launcher)
    queue = Queue(0 if context.failed else take_queue(context, launcher))
    if not queue:
        return MISS
    context.queue = queue
    queue.used = 0
    if queue.report[0] and not queue.captured:
        visit(context, GPUS.collect, 0, 0)
    tangled = context.suspect or ranges_meet(context, variant)
    if (tangled or launcher.stages) and not context.failed:
        visit(context, GPUS.prepare, tangled, 0)
    status = MISS
    if not context.failed:
        status = call(variant.entry, context, context.frame, context.frame + variant.words_at)
        flush(context, launcher.stages, 0, 0)
    if context.visit or queue.scratch > SCRATCH_KEPT:
        visit(context, GPUS.finish, 0, 0)
    queue.busy = 0
    return status


def tegula_processors(context: Context) -> int:
    return Launcher(context.variant.gpu).device.processors


def tegula_launch(context: Context, number: int, blocks: int, words: int, maps: int) -> int:
    launcher = Launcher(context.variant.gpu)
    kernel = launcher.kernels[number]
    queue = Queue(context.queue)
    if blocks <= 0 or context.failed:
        return FAILED if context.failed else OK
    fixed_at = Launch.SIZE + kernel.maps * MAP_BYTES
    size = fixed_at + (((FIXED_WORDS + kernel.words) * WORD + 63) & -64)
    if queue.size + size > queue.capacity:
        larger = c.realloc(queue.launches, 2 * (queue.size + size))
        if not larger:
            visit(context, GPUS.complain, OUT_OF_MEMORY, 0)
            return FAILED
        queue.launches = larger
        queue.capacity = 2 * (queue.size + size)
    launch = Launch(queue.launches + queue.size)
    launch.kernel = kernel
    launch.blocks = blocks
    launch.size = size
    for index in range(kernel.maps):
        geometry = Geometry(maps + index * Geometry.SIZE)
        status = encode(launcher.device, queue, geometry, launch + Launch.SIZE + index * MAP_BYTES)
        if status:
            visit(context, GPUS.complain, status, 0)
            return FAILED
    c.memset(launch + size - 64, 0, 64)
    fixed = Words[int](launch + fixed_at)
    fixed[0] = queue.control
    fixed[1] = queue.report_address
    fixed[2] = launcher.origin
    c.memcpy(fixed + FIXED_WORDS * WORD, words, kernel.words * WORD)
    queue.size += size
    queue.count += 1
    queue.used = 1
    return flush(context, kernel.prints, 0, 0) if kernel.prints or queue.count == MOST_LAUNCHES else OK


def tegula_fetch(context: Context, address: int, size: int, word: int) -> int:
    if flush(context, 1, address, size) != OK:
        return FAILED
    c.memcpy(word, Queue(context.queue).report + REPORT_BYTES, size)
    return OK


def tegula_stamp(context: Context, kind: int, subject: int) -> int:
    """Notes an event that follows all that has been launched. A call that is being captured runs nothing yet."""
    if Queue(context.queue).captured:
        return OK
    flush(context, 0, 0, 0)
    device = Launcher(context.variant.gpu).device
    words = Words[int](stack(4))
    words[0] = kind
    words[1] = subject
    words[2] = device.ordinal
    pushed = enter(device)
    status = c_int(c.cuEventCreate(address_of(words[3]), 0))
    if not status:
        status = c_int(c.cuEventRecord(words[3], context.stream))
        if status or not tegula_note(context, words, 4):
            c.cuEventDestroy(words[3])
    leave(pushed)
    if status:
        visit(context, GPUS.complain, status, 0)
    return FAILED if context.failed else OK


def report_in_order(context: Context, site: int, words: int) -> None:
    """The host's `tegula_report`. What has been launched comes earlier in the program, and may fail first."""
    queue = Queue(context.queue)
    if Launcher(context.variant.gpu).reports and queue.used and not queue.captured:
        flush(context, 1, 0, 0)
    tegula_report(context, site, words)


def scratch_on_gpu(context: Context, slot: int, size: int) -> int:
    """The host's `tegula_scratch`."""
    address = planned(context, slot, size)
    queue = Queue(context.queue)
    if not address and slot < queue.slot_count:
        kept = Slot(queue.slots + slot * Slot.SIZE)
        address = kept.address if size >= 0 and size <= kept.size else 0
    return address if address else visit(context, GPUS.grow, slot, size)


def new_torch_result(maker: int, rank: int, sizes: Words[int]) -> int:
    """A tensor that torch has allocated on its current stream, or 0."""
    shape = int(c.PyTuple_New(rank))
    for axis in range(rank if shape else 0):
        items_of(shape)[axis] = c.PyLong_FromLongLong(sizes[axis])
    tensor = 0 if c.PyErr_Occurred() else call_python(maker, 1, shape, 0, 0)
    c.Py_DecRef(shape)
    return tensor


def tegula_result(context: Context, position: int, sizes: Words[int]) -> int:
    node = context.variant.yields
    for _ in range(position):
        node = node.following
    if not context.visit and Launcher(context.variant.gpu).makers:
        tensor = new_torch_result(Launcher(context.variant.gpu).makers[position], node.size, sizes)
        view = DLTensor(stack(DLTensor.SIZE // WORD))
        if tensor and torch_impl(tensor) and not c_int(call(HOST.torch_view, tensor, view)):
            Words[int](context.frame + context.variant.objects_at)[position] = tensor
            return view.data + view.offset if view.data else NOWHERE
        c.Py_DecRef(tensor)
        if c.PyErr_Occurred() and not c_int(c.PyErr_ExceptionMatches(Words[int](c.PyExc_Exception)[0])):
            fail(context)
            return 0
        c.PyErr_Clear()  # Python tries again, and knows what went wrong
    return visit(context, GPUS.allocate, position, sizes)
