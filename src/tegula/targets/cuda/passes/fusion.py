"""Fusion for a GPU, where arithmetic is cheap beside memory, and operands of products should be plain memory."""

from __future__ import annotations

import math

from tegula.ir import arrays, scalar
from tegula.ir.accesses import Access, Role, everywhere, reached
from tegula.ir.expr import ONE, Expr, nodes
from tegula.ir.stmt import Function, Let, Store
from tegula.passes.fusion import Fuser, Root, Use, is_elementwise, is_free
from tegula.passes.outline import Outliner
from tegula.targets.cuda.facts import Facts
from tegula.targets.cuda.machines import Gpu
from tegula.targets.cuda.passes.staging import FEW
from tegula.targets.cuda.passes.tiling import GpuTiling

_FEW_ROWS = 32


def _is_better_repeated(value: Expr, here: Root, uses: list[Use]) -> bool:
    """Whether a few roots each sweep `value` once, and its operands take no more reading than it would itself."""
    if not 1 < len({use.root for use in uses}) == len(uses) <= 3 or not is_elementwise(value):
        return False
    if not all(root.region is here.region and access.role <= Role.REDUCED and access.is_once for root, access in uses):
        return False
    own = everywhere(value.shape)
    reads = [(part, at.position) for part, at in reached(value, own) if arrays.is_source(part)]
    swept = [part for part, at in reads if all(any(axis in entry.free for entry in at) for axis, _ in own.space)]
    is_light = not any(part.op in ("gather", "pow", "sin", "cos") for part in nodes([value]))
    return is_light and sum(part.dtype.size for part in swept) <= value.dtype.size


class GpuOutliner(Outliner):
    def __init__(self, function: Function, tiling: GpuTiling) -> None:
        self._rows: dict[Root, Expr] = {}  # of the product in each root
        self.short = tiling.machine.most_held
        super().__init__(function, tiling)

    def repeats(self, value: Expr, here: Root, uses: list[Use]) -> bool:
        return is_free(value) or (not here.in_block and _is_better_repeated(value, here, uses))

    def _splits(self, value: Expr) -> bool:
        if value.op != "dot":
            return super()._splits(value)
        at_most, results = self.assumptions.at_most, scalar.product(value.shape)
        if at_most(value.args[0].shape[-1], 1 << 13) or not at_most(results, 1 << 14):
            return False
        return at_most(results, 256) or not at_most(scalar.minimum(*value.shape[-2:]), FEW)

    def iterated(self, value: Expr, root: Root) -> Expr:
        if value.op == "dot":
            self._rows[root] = value.shape[-2]
        return super().iterated(value, root)

    def admits(self, value: Expr, root: Root, accesses: list[Access]) -> bool:
        """A right operand that many rows use is computed beforehand, so that it can be copied asynchronously."""
        is_operand = any(access.role is Role.RIGHT for access in accesses) and isinstance(root.stmt, Let | Store)
        if is_operand and not self.assumptions.at_most(self._rows.get(root, ONE), _FEW_ROWS):
            return False
        if value.op == "dot":
            self._rows[root] = value.shape[-2]
        return super().admits(value, root, accesses)


class BlockFuser(Fuser):
    """Within a block, what the registers cannot hold is computed again rather than stored."""

    def __init__(self, function: Function, facts: Facts, machine: Gpu) -> None:
        self.facts, self.machine = facts, machine
        super().__init__(function)

    def repeats(self, value: Expr, here: Root, uses: list[Use]) -> bool:
        if is_free(value):
            return True
        is_better = here.in_block and _is_better_repeated(value, here, uses)
        return is_better and math.prod(self.facts.capacities(value.shape)) > self.machine.most_held
