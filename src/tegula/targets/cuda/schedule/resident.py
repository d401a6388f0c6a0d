"""A kernel that stays on the multiprocessors for many tasks. Its blocks all follow the control flow between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.expr import AXES, TRUE, ZERO, Buffer, Expr, Var, const
from tegula.ir.stmt import Check, Let, Print, Task, Wave, defined, needed, walk, written
from tegula.schedule.layout import Memory, dense_strides
from tegula.schedule.planning import Plan
from tegula.targets.cuda.instructions import BLOCK, BLOCKS
from tegula.targets.cuda.passes.staging import Team, products_of, with_stages
from tegula.targets.cuda.schedule.barriers import Accesses, Touch
from tegula.targets.cuda.schedule.kernel import Kernel
from tegula.targets.cuda.schedule.scalars import element
from tegula.targets.cuda.schedule.statements import Walker
from tegula.targets.cuda.schedule.tasks import TaskWriter
from tegula.types.errors import DeviceError

THREADS = 256
_LINE = 128
_ROUNDS = 2  # of lines that each thread asks for ahead, of each of a block's operands


class ResidentWriter(Walker):
    """`blocks` is the most that any wave can use. If it `is_single`, no wave has more than one."""

    def __init__(self, kernel: Kernel, is_single: bool) -> None:
        super().__init__(kernel)
        self.is_single, self.blocks = is_single, const(1)
        self._plan, self._slots, self._bases = Plan(), dict[Expr, int](), dict[int, Var]()

    def release(self, buffer: Expr) -> None:
        self._plan.give_slot(self._slots.pop(buffer))

    def Let(self, stmt: Let) -> None:
        kernel, var = self.kernel, stmt.var
        if stmt.value is None:
            slot = self._slots[var] = self._plan.take_slot()
            base, _ = kernel.borrow(var, self._bases.setdefault(slot, Var("scratch")), for_each_block=False)
            kernel.memory[var] = Memory(base, ZERO, dense_strides(var.dtype, var.shape))
            return
        if stmt.value.buffers:
            self._meet(stmt.value.buffers, ())
        kernel.changing, kernel.tracked = set(kernel.written), set()
        kernel.facts.name(var, stmt.value)
        kernel.emit(Let(var, element(kernel, stmt.value)))

    def Wave(self, stmt: Wave) -> None:
        """Tasks take turns with the multiprocessors, each from where the last one stopped."""
        kernel, tasks = self.kernel, [task for task in stmt.tasks.body if isinstance(task, Task)]
        firsts, taken = list[Expr](), ZERO
        for task in tasks:
            firsts.append(
                ZERO if self.is_single else kernel.let((BLOCK + BLOCKS - taken % BLOCKS) % BLOCKS) if firsts else BLOCK
            )
            taken += scalar.minimum(scalar.product(task.counts), 1 << 20)
        self.blocks = scalar.maximum(self.blocks, kernel.facts.bound(taken, kernel.inside))

        def meanwhile() -> None:
            for task, first in zip(tasks, firsts):
                _prefetch(kernel, task, first)

        prints = [Print] * any(isinstance(inner, Print) for inner in walk([stmt]))
        self._meet(
            {x for x in needed([stmt]) if isinstance(x, Buffer)}, written([stmt]) - defined([stmt]), meanwhile, prints
        )
        for task, first in zip(tasks, firsts):
            staged = with_stages(task, Team(kernel.threads), kernel.facts, kernel.machine, kernel.budget.holds_buffers)
            TaskWriter(kernel, staged).write(first, BLOCKS)

    def _meet(
        self,
        reads: Iterable[Expr],
        writes: Iterable[Expr],
        meanwhile: Callable[[], None] = lambda: None,
        also_writes: Iterable[type] = (),
    ) -> None:
        """Marks where the blocks may have to wait for one another. They do what they can before that."""
        kernel = self.kernel
        with kernel.region() as barrier:
            kernel.touch(is_due=True)
            if not self.is_single:
                before = kernel.arrive_at_grid(kernel.is_first)
                meanwhile()
                (met,) = kernel.branch(kernel.is_first, lambda: [kernel.wait_for_grid(before)], lambda: [TRUE])
                message = "the blocks of a kernel have waited ten minutes for one another"
                is_stuck = kernel.any_thread(~met, kernel.threads)
                kernel.require(Check(~is_stuck, DeviceError, message, location=kernel.location))
        read, changed = (frozenset(kernel.memory[x].base for x in buffers) for buffers in (reads, writes))
        kernel.emit(Touch(Accesses(read, changed.union(also_writes)), barrier, grid=True))


def _prefetch(kernel: Kernel, task: Task, first: Expr) -> None:
    """Starts the matrices that nothing writes on their way to the second cache, for this block's first turn."""
    own = defined([task]) - set(task.indices)
    if any(isinstance(stmt, Check) for stmt in walk([task])):
        return
    operands = [x for dot in products_of(task) for x in dot.args[:2] if arrays.is_memory(x)]
    operands = [x for x in operands if x.free.isdisjoint(own | kernel.written) and not x.free.isdisjoint(task.indices)]

    def request() -> None:
        place, rest = dict[Expr, Expr](), first
        for index, count in zip(task.indices[::-1], task.counts[::-1]):
            place[index], rest = (
                kernel.let(rest % scalar.clamp(count, 1, 1 << 30)),
                rest // scalar.clamp(count, 1, 1 << 30),
            )
        for x in operands:
            _request_lines(kernel, arrays.substitute(x, place))

    if operands:
        kernel.branch(first < scalar.product(task.counts), request)


def _request_lines(kernel: Kernel, x: Expr) -> None:
    origin, size = [ZERO] * (len(x.shape) - 2), x.dtype.size
    offset = kernel.address(x, (*origin, *AXES[:2]))[1]
    dense = next((k for k in (0, 1) if (polynomial.coefficient(offset, AXES[k]) or ZERO).value == size), None)
    if dense is None:
        return
    lines = scalar.clamp(scalar.cdiv(x.shape[dense - 2] * size, _LINE), 1, 1 << 20)
    exists = scalar.every([extent > 0 for extent in x.shape])
    for number in (kernel.thread + kernel.threads * turn for turn in range(_ROUNDS)):
        row, position = number // lines, number % lines * (_LINE // size)
        base, offset = kernel.address(x, (*origin, *((row, position) if dense else (position, row))))
        kernel.prefetch(base + offset, exists & (row < x.shape[-1 - dense]))
