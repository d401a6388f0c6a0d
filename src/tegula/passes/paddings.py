"""Fuses padded loads into what reads them, where the machine can read them under a mask."""

from __future__ import annotations

from tegula.ir import arrays
from tegula.ir.accesses import Access, Role, contains
from tegula.ir.expr import Expr, nodes
from tegula.ir.paddings import padded_memory
from tegula.ir.stmt import Function, Let, Update, walk
from tegula.passes.fusion import Fuser, Root, Use
from tegula.schedule.layout import is_masked
from tegula.schedule.machine import Machine


def fuse_paddings(function: Function, machine: Machine) -> Function:
    values = (stmt.value for stmt in walk(function.body.body) if isinstance(stmt, Let) and stmt.value)
    if not any(value.op == "concat" and padded_memory(value) for value in values):
        return function
    return _PaddingFuser(function, machine).run()


class _PaddingFuser(Fuser):
    def __init__(self, function: Function, machine: Machine) -> None:
        self.machine = machine
        super().__init__(function)

    def repeats(self, value: Expr, here: Root, uses: list[Use]) -> bool:
        return False

    def admits(self, value: Expr, root: Root, accesses: list[Access]) -> bool:
        if value.op != "concat" or not root.stmt or isinstance(root.stmt, Update):
            return False
        if any(contains(expr, "dot", *arrays.ORDERED) for expr in root.stmt.uses):
            return False
        joined = (x for x in nodes([value, *root.stmt.uses]) if x.op == "concat")
        return _is_read_once(accesses) and all(is_masked(x, self.machine, self.assumptions) for x in joined)


def _is_read_once(accesses: list[Access]) -> bool:
    """Whether no element is read twice: several accesses each take another slice along the first axis."""
    slices = {access.position[0].value for access in accesses}
    if accesses[1:] and (None in slices or len(slices) < len(accesses)):
        return False
    return all(access.role in (Role.ELEMENT, Role.REDUCED) and access.is_once for access in accesses)
