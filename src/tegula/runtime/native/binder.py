"""The way from a Python call into compiled code, and back. `call_jitted` and `call_variants` are builtin functions."""

from __future__ import annotations

from tegula.runtime.native.gradients import end_watching, start_watching
from tegula.runtime.native.matching import mark_written, match_call
from tegula.runtime.native.memory import Owner, release_results, reset_heap, tidy
from tegula.runtime.native.notes import LOG, reset_log
from tegula.runtime.native.objects import Object, ask, call_with_integers, fail, items_of, new_reference, table_of
from tegula.runtime.native.overlap import ranges_meet
from tegula.runtime.native.pool import Worker, aligned_zeros, reset_pool
from tegula.runtime.native.results import result_of
from tegula.runtime.native.subset import WORD, Words, c, c_int, call, stack
from tegula.runtime.native.tables import HOST, Context, Resources, Signature, Variant, borrow_at
from tegula.runtime.native.workspace import accept_workspace, plan_workspace
from tegula.targets.cpu.abi import MISS, OK


def tegula_report(owner: Owner, site: int, words: int) -> None:
    context = Context(owner.call)
    state = c_int(c.PyGILState_Ensure())
    if not context.error_type:
        ask(context, context.variant.report, 2, site, words, 0)
    c.PyGILState_Release(state)


def open_context() -> Context:
    context = HOST.contexts
    if context:
        HOST.contexts = context.spare
        return context
    worker = Worker(aligned_zeros(Worker.SIZE))
    context = Context(aligned_zeros(Context.SIZE) if worker else 0)
    if context:
        context.call = context
        context.worker = worker
        worker.call = context
    return context


def close_context(context: Context) -> None:
    """Raises the call's error, if it had one."""
    tidy(context)
    tidy(Worker(context.worker))
    if context.failed:
        c.PyErr_Restore(context.error_type, context.error, context.traceback)
        context.error_type = 0
        context.error = 0
        context.traceback = 0
        context.failed = 0
    context.spare = HOST.contexts
    HOST.contexts = context


def execute_on_cpu(context: Context, variant: Variant) -> int:
    """Returns the entry's status, or `MISS` if the call failed before it."""
    copies = 0
    if context.suspect or ranges_meet(context, variant):
        copies = call_with_integers(variant.separate, 1, context, 0, 0)
        if not copies:
            fail(context)
            return MISS
    thread = c.PyEval_SaveThread()
    status = call(variant.entry, context, context.frame, context.frame + variant.words_at)
    c.PyEval_RestoreThread(thread)
    c.Py_DecRef(copies)
    return status


def run(context: Context, variant: Variant) -> int:
    """Runs a variant whose arguments fit. Returns its result, or 0 if it failed or one of its guards did."""
    if call(variant.plan, context.frame, context.frame + variant.slots_at if context.resources else 0) == MISS:
        return 0
    context.workspace = 0
    context.room = 0
    context.due = 0
    if context.resources:
        size = plan_workspace(context)
        if context.resources.measures:
            return int(c.PyLong_FromLongLong(size))
        if context.resources.place and not accept_workspace(context, size):
            return 0
    watcher = start_watching(context, variant)
    if context.failed:
        return 0
    yielded = Words[int](context.frame + variant.objects_at)
    for position in range(variant.object_count):
        yielded[position] = 0
    status = call(variant.execute, context, variant)
    result = 0
    if status != MISS:
        mark_written(context, variant)
    if status == OK and not context.failed:
        result = result_of(context)
        if not result:
            fail(context)
    elif not context.error_type:
        ask(context, variant.report, 2, -1, 0, 0)
    for position in range(variant.object_count):
        c.Py_DecRef(yielded[position])
    return end_watching(context, watcher, result) if watcher else result


def attempt(context: Context, variant: Variant, values: Words[int]) -> int:
    if context.frame_size < variant.frame_size:
        c.free(context.frame)
        context.frame = c.malloc(variant.frame_size)
        context.frame_size = variant.frame_size if context.frame else 0
        if not context.frame:
            c.PyErr_NoMemory()
            fail(context)
            return 0
    if variant.template_size:
        c.memcpy(context.frame, variant.template, variant.template_size)
    context.variant = variant
    context.held = 0
    context.suspect = variant.tangled
    result = run(context, variant) if match_call(context, variant, values) else 0
    release_results(context)
    if context.visit:
        c.Py_DecRef(context.visit)
        context.visit = 0
    for position in range(context.held):
        borrow = borrow_at(context, position)
        c.Py_DecRef(borrow.object)
        c.Py_DecRef(borrow.view)
    return result


def dispatch(variants: Object, handle: int, values: Words[int]) -> int:
    """Tries a list of variants in turn. Other threads may change the list while one of them runs."""
    context = open_context()
    if not context:
        return int(c.PyErr_NoMemory())
    resources = c.PyObject_GetAttr(handle, HOST.table_name) if handle != c._Py_NoneStruct else 0
    if handle != c._Py_NoneStruct and not resources:
        fail(context)
    context.resources = Resources(table_of(resources) if resources else 0)
    result = 0
    position = 0
    while position < variants.content and not result and not context.failed:
        pair = new_reference(variants.items[position])
        result = attempt(context, Variant(table_of(pair)), values)
        if result and position and position < variants.content and variants.items[position] == pair:
            c.memmove(variants.items + WORD, variants.items, position * WORD)
            variants.items[0] = pair
        c.Py_DecRef(pair)
        position += 1
    if not result and not context.failed:
        result = new_reference(HOST.missed)
    c.Py_DecRef(resources)
    close_context(context)
    return result


def arrange(signature: Signature, values: Words[int], args: Words[int], count: int, keywords: int) -> int:
    """Puts the arguments in the order of the parameters, but for `*args`. Returns whether they fit the signature.

    The handle, or `None`, follows them.
    """
    values[signature.count] = c._Py_NoneStruct
    if count > signature.positional and not signature.gathers:
        return 0
    for index in range(signature.count):
        values[index] = args[index] if index < min(count, signature.positional) else 0
    for position in range(Object(keywords).content if keywords else 0):
        name = items_of(keywords)[position]
        index = 0
        while index < signature.count and signature.names[index] != name:
            index += 1
        value = Object(args[count + position])
        if index < signature.count:
            if values[index]:
                return 0
        elif name != HOST.handle_name or (value.type != HOST.handle_type and value != c._Py_NoneStruct):
            return 0
        values[index] = value
    for index in range(signature.count):
        if not values[index]:
            values[index] = signature.defaults[index]
        if not values[index]:
            return 0
    return 1


def call_jitted(pair: int, args: Words[int], count: int, keywords: int) -> int:
    signature = Signature(table_of(pair))
    values = Words[int](stack(signature.count + 1))
    if arrange(signature, values, args, count, keywords):
        rest = 0
        if signature.gathers and count > signature.positional:
            rest = c.PyTuple_New(count - signature.positional)
            if not rest:
                return 0
            for index in range(signature.positional, count):
                items_of(rest)[index - signature.positional] = new_reference(args[index])
            values[signature.positional] = rest
        result = dispatch(
            Object(signature.profiled if LOG.is_on else signature.variants), values[signature.count], values
        )
        c.Py_DecRef(rest)
        if result != HOST.missed:
            return result
        c.Py_DecRef(result)
    return int(c.PyObject_Vectorcall(signature.slow_path, args, count, keywords))


def call_variants(unused: int, args: Words[int], count: int, keywords: int) -> int:
    """Takes a list of variants, a handle or `None`, and then the value of each parameter."""
    return dispatch(Object(args[0]), args[1], Words[int](args + 2 * WORD))


def after_fork() -> None:
    HOST.main_thread = c.pthread_self()
    reset_heap()
    reset_log()
    reset_pool()
