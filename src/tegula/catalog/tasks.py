"""Tasks: their grids, their order, and a block's place in its grid."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tegula.catalog.blocks import Block
from tegula.catalog.values import Array, Value, array, as_integer, checked_sizes, describe, operator, plain
from tegula.ir import arrays, output, scalar
from tegula.ir.builder import current
from tegula.ir.chains import chained
from tegula.ir.expr import ONE, Buffer, Shape, Var, index_var
from tegula.ir.output import dump_to
from tegula.ir.stmt import Print, Region, Task, needed
from tegula.types.errors import ArgumentError, CompileError, DTypeError, Error

__all__ = [
    "TaskId",
    "at",
    "dump_tag",
    "dump_to",
    "get_block_idx",
    "get_block_num",
    "no_dep",
    "spmd",
    "spmd_submit",
    "submit",
]

_LONGEST_TAG = 200  # bytes of a file's name


@dataclass(frozen=True, eq=False)
class TaskId:
    """Names one run of a task, for the `deps=` of later ones. Branches, loops and lists can carry it."""

    NOUN = "task"

    number: Value


@dataclass(frozen=True, eq=False)
class TaskSet:
    """What lists of tasks become where their lengths differ between paths."""

    NOUN = "list of tasks whose length depends on the path taken, which only deps= can take"

    tasks: tuple[TaskId, ...]


NO_TASK = TaskId(-1)
"""What `None` becomes where it meets a task."""


def names_a_task(value: TaskId | TaskSet) -> Value:
    """Whether this is more than `None`, or than an empty list."""
    return plain(scalar.some([number >= 0 for number in _dependencies(value)]))


@dataclass(frozen=True, eq=False)
class Grid:
    """A task that is about to be given its body."""

    NOUN = "task that has not started"

    counts: Shape
    deps: Shape


@dataclass(frozen=True, eq=False)
class Untracked:
    NOUN = "result of tg.no_dep, which outside a block is only for the arguments of tg.submit and tg.spmd_submit"

    tensor: Array


def _dependencies(deps: Value) -> Shape:
    if deps is None or isinstance(deps, TaskId):
        return () if deps is None else (as_integer(deps.number, "a task"),)
    if not isinstance(listed := deps.tasks if isinstance(deps, TaskSet) else deps, tuple | list):
        raise DTypeError(f"deps must hold tasks, not {describe(deps)}", "name one: with tg.spmd(n) as task")
    return tuple(number for dep in listed for number in _dependencies(dep))


def start(grid: Grid, body: Callable[[Value], object]) -> TaskId:
    """Emits a task. `body` takes a block's position, and may be evaluated several times."""
    builder = current()
    if builder.task is not None:
        raise CompileError("a task cannot start inside a block", "give one tg.spmd several axes, or use range")
    builder.tasks_started += 1
    indices = tuple(index_var("block", count) for count in grid.counts)
    task = Task(indices, grid.counts, Region(), token := Var("task", lo=0), grid.deps, location=builder.location)
    position = tuple(map(plain, indices))
    builder.task, builder.block = task, (block := Block())
    try:
        task.body.body = block.evaluate(lambda: body(position if position[1:] else position[0]))
    finally:
        builder.task = builder.block = None
    task.untracked = _in_order(builder.manual.union(*(x.buffers for x in task.untracked)) & needed(task.body.body))
    builder.emit(task)
    return TaskId(token)


@operator
def spmd(*counts: Value, deps: Value = ()) -> Grid:
    """A task of independent blocks, one for each point of a grid: `for i, j in tg.spmd(m, n)`, or in a `with`.

    The counts may also be one tuple. It starts after the tasks in `deps` have ended; `None` there stands for no task.
    """
    counts = tuple(counts[0]) if len(counts) == 1 and isinstance(counts[0], tuple | list) else counts
    if not counts:
        raise CompileError("tg.spmd needs the number of blocks", "use tg.at() for a task of one block")
    sizes = [scalar.maximum(as_integer(count, "a number of blocks"), 0) for count in counts]
    return Grid(checked_sizes(sizes, "a grid's shape"), _dependencies(deps))


@operator
def at(deps: Value = ()) -> Grid:
    """A task of one block: `with tg.at() as task`."""
    return Grid((ONE,), _dependencies(deps))


@operator
def submit(fn: Value, /, *args: Value, deps: Value = (), **kwargs: Value) -> TaskId:
    """Runs `fn(*args, **kwargs)` as a task of one block. It gives its results through the tensors that it writes.

    If `fn` starts tasks of its own, they run one after another, and count as one task.
    """
    call, grid = _Call(fn, args, kwargs), at(deps)
    return (current().task is None and _as_chain(call, grid)) or start(grid, call.in_block)


@operator
def spmd_submit(fn: Value, n: Value, /, *args: Value, deps: Value = (), **kwargs: Value) -> TaskId:
    """Runs `fn(*args, **kwargs)` in each of `n` blocks, which tell themselves apart by `get_block_idx`."""
    return start(spmd(n, deps=deps), _Call(fn, args, kwargs).in_block)


class _Call:
    """A submitted function and its arguments, with `no_dep` taken off them."""

    def __init__(self, fn: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> None:
        self._tracked: set[Buffer] = set()
        self._opted_out: set[Buffer] = set()
        self.fn, self.args = fn, list(map(self._passed, args))
        self.kwargs = {name: self._passed(value) for name, value in kwargs.items()}
        self.untracked = _in_order(self._opted_out - self._tracked)

    def _passed(self, value: Value) -> Value:
        if isinstance(value, Untracked):
            self._opted_out |= value.tensor.expr.buffers
            return value.tensor
        if isinstance(value, Array):
            self._tracked |= value.expr.buffers
        elif isinstance(value, tuple | list):
            parts = list(map(self._passed, value))
            if any(new is not old for new, old in zip(parts, value)):
                return getattr(value, "_make", tuple)(parts)
        return value

    def inline(self) -> None:
        _require_no_result(current().call(self.fn, self.args, self.kwargs), [*self.args, *self.kwargs.values()])

    def in_block(self, _: Value) -> None:
        _task().untracked += self.untracked
        self.inline()


def _as_chain(call: _Call, grid: Grid) -> TaskId | None:
    """Inlines a function outside any block, and keeps that only if the function starts tasks."""
    builder = current()
    started, doomed = builder.tasks_started, len(builder.doomed)
    try:
        with builder.region() as region:
            call.inline()
    except Error:
        if builder.tasks_started > started:
            raise
    if builder.tasks_started == started:
        del builder.doomed[doomed:]
        return None
    body, last = chained(region, start(grid, lambda _: None).number, call.untracked)
    for stmt in body:
        builder.emit(stmt)
    return TaskId(last)


def _in_order(buffers: set[Buffer]) -> Shape:
    return tuple(sorted(buffers, key=lambda buffer: buffer.order))


def _require_no_result(result: Value, arguments: list[Value]) -> None:
    given = [argument.expr.buffers for argument in arguments if isinstance(argument, Array)]
    for value in result if isinstance(result, tuple | list) else [result]:
        if value is not None and not (isinstance(value, Array) and value.expr.buffers in given):
            message = f"a submitted function cannot return {describe(value)}: the caller gets its task instead"
            raise CompileError(message, "pass it a tensor to write the result into")


def _tensor(value: Value, name: str) -> Array:
    if (x := array(value, f"the argument of {name}")).is_tile:
        raise DTypeError(f"{name} takes a tensor, not {describe(x)}", "store the tile in a tensor")
    return x


@operator
def no_dep(tensor: Value) -> Value:
    """Opts one task out of ordering by the memory under `tensor`, so that only `deps=` orders it against other tasks.

    Write it round an argument of `submit` or `spmd_submit`; another view of that memory among the arguments keeps it
    tracked. Inside a block it opts the block's task out, and returns the tensor.
    """
    x, task = _tensor(tensor, "no_dep"), current().task
    if task is None:
        return Untracked(x)
    task.untracked += _in_order(x.expr.buffers)
    return x


@operator
def dump_tag(tensor: Value, tag: Value = "tensor") -> Array:
    """Marks a tensor, as it is at this point, and returns it. It stands outside any block.

    Under `dump_to(folder)`, or with `TEGULA_DUMP_DIR` set, it is written to `tag.npy` there, or if that exists to
    `tag.1.npy` and so on. Types that NumPy lacks are widened to f32 or i8. Otherwise it compiles to nothing.
    """
    x, builder = _tensor(tensor, "dump_tag"), current()
    if builder.task is not None:
        raise CompileError("dump_tag cannot stand inside a block", "mark the tensor after the task that writes it")
    if not isinstance(tag, str):
        raise DTypeError(f"a tag must be a constant string, not {describe(tag)}", "repeated tags are numbered")
    if not 0 < len((stem := output.file_stem(tag)).encode()) <= _LONGEST_TAG:
        raise ArgumentError(f"a tag names a file, so it takes 1 to {_LONGEST_TAG} bytes", "shorten it")
    if builder.watch(output.request, "is_made"):
        builder.emit(Print(output.DUMP + stem, (builder.hold(scalar.cast(x.expr, x.dtype)),)))
    return x


def _task() -> Task:
    if (task := current().task) is None:
        raise CompileError("there is no block here", "use this inside tg.spmd")
    return task


@operator
def get_block_idx() -> Value:
    """This block's number, counting through the grid in row-major order."""
    return plain(arrays.linear(_task().indices, _task().counts))


@operator
def get_block_num() -> Value:
    """The number of blocks in this task."""
    return plain(scalar.product(_task().counts))
