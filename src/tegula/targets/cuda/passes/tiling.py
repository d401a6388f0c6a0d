"""Block sizes for a GPU. They are constants, so that a block's arrays can lie in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tegula.ir import scalar
from tegula.ir.expr import ONE, Expr, Shape, const
from tegula.passes.tiling import Sizes, Tiling
from tegula.schedule.layout import is_contiguous, last_long_axis, memory_views, turned_axis
from tegula.targets.cuda.emitter import FP8
from tegula.targets.cuda.facts import Facts, power_of_two
from tegula.targets.cuda.machines import Gpu
from tegula.targets.cuda.passes.staging import FEW, suits_tensor_cores

_BYTES = 8192  # of the widest operand of a block
_TURNED = 32
_LINE = 64  # elements that a block takes of a row that it does not reduce


class GpuTiling(Tiling):
    streamed = 2048
    machine: Gpu

    def __init__(self, facts: Facts, machine: Gpu) -> None:
        super().__init__(facts.assumptions, machine)
        self.facts = facts

    def by_budget(self, shape: Shape, parallel: int, budget: Expr) -> Sizes:
        left = self._power_below(budget)
        sizes: Sizes = [None] * len(shape)
        long = [axis for axis in range(parallel) if shape[axis].hi > 1]
        for axis in reversed(long):
            is_whole = left > 1 and axis != long[0] and self.assumptions.at_most(shape[axis], left // 2)
            taken = min(power_of_two(self.facts.capacity(shape[axis])), left) if is_whole else left
            sizes[axis], left = const(taken), left // taken
        return sizes

    def _power_below(self, budget: Expr) -> int:
        if budget.value is not None:
            return 1 << max(budget.value, 1).bit_length() - 1
        return next((size for size in (2048, 256, 32, 4) if self.assumptions.decide(budget >= size)), 1)

    def for_sweeps(self, exprs: Sequence[Expr], parallel: int, row: Expr, swept_again: bool) -> Sizes:
        shape, views = exprs[0].shape, memory_views(exprs)
        widest = max((view.dtype.size for view in views if view.shape == shape), default=4)
        budget = max(_BYTES // max(widest, 2) // power_of_two(self.facts.capacity(row)), 1)
        last = last_long_axis(shape)
        if last is not None and last < parallel and is_contiguous(exprs[0], last, self.assumptions):
            budget = max(budget, _LINE)
        turned = {turned_axis(view, self.assumptions) for view in views if len(view.shape) == len(shape)}
        across = next((axis for axis in range(parallel) if axis in turned and budget >= _TURNED**2), None)
        if across is None:
            return self.by_budget(shape, parallel, const(budget))
        height = min(power_of_two(self.facts.capacity(shape[across])), _TURNED)
        sizes = self.by_budget(shape, parallel, const(budget // height))
        sizes[across] = const(max((sizes[across] or ONE).hi, height))
        return sizes

    def product_block(self, dot: Expr, products: int) -> tuple[Expr | None, Expr | None]:
        at_most, (a, b, _), (rows, columns) = self.assumptions.at_most, dot.args, dot.shape[-2:]
        for side, few, many, x in (0, rows, columns, b), (1, columns, rows, a):
            if at_most(few, 1 if side == 0 and suits_tensor_cores(dot) else FEW):
                is_inner = is_contiguous(x, len(x.shape) - 2 + side, self.assumptions)
                streamed = const((8 if at_most(many, 8 * self.machine.cores) else 16) if is_inner else 32)
                sizes = ONE if at_most(few, 1) else const(FEW), streamed
                return sizes[side], sizes[1 - side]
        results = scalar.product(dot.shape)
        if at_most(rows, 16):
            return const(16), const(32 if at_most(results, 16 * 64 * self.machine.cores) else 64)
        if at_most(rows, 64) or at_most(results, 128 * 128 * self.machine.cores // 2):
            return const(64), const(64)
        is_narrow = products > 1 or dot.dtype.size > 4
        is_roomy = suits_tensor_cores(dot) and a.dtype not in FP8 and self.machine.shared >= 3 * 48 << 10
        is_wide = is_roomy and not is_narrow and not at_most(results, 128 * 256 * self.machine.cores)
        return const(128), const(256 if is_wide else 64 if is_narrow else 128)

    def for_split(self, x: Expr, axes: tuple[int, ...]) -> Sizes:
        is_huge = not self.assumptions.at_most(scalar.product(x.shape[axis] for axis in axes), 1 << 24)
        last = last_long_axis(x.shape) or 0
        if last in axes:
            return self.by_budget(x.shape, len(x.shape), const(1 << 15 if is_huge else 1 << 13))
        width = min(power_of_two(self.facts.capacity(x.shape[last])), 128)
        is_tall = not self.assumptions.at_most(scalar.product(x.shape[axis] for axis in axes), 1 << 14)
        return self.for_bands(x.shape, axes, const((1 << 17 if is_tall else 1 << 14) // width), width)

    def matrices(self, dot: Expr) -> Expr:
        return ONE

    def cuts_inner_axis(self, dot: Expr) -> bool:
        return False  # that would leave most multiprocessors idle

    def for_long_product(self, inner: Expr) -> Expr:
        return const(512 if self.assumptions.at_most(inner, 1 << 17) else 1 << 13)
