"""Which elements of which memory an array expression reads for one element of its result."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from tegula.ir import arrays
from tegula.ir.expr import AXES, ZERO, Expr, Shape, Var, nodes
from tegula.ir.repeats import division
from tegula.types import limits


class Role(enum.IntEnum):
    """How an expression is reached from the top of its statement. Later roles leave less freedom to fuse."""

    TOP = enum.auto()  # it is the whole value
    ELEMENT = enum.auto()
    JOINED = enum.auto()  # a part of a concat
    REDUCED = enum.auto()  # or sorted, scanned or scattered
    RIGHT = enum.auto()  # an operand of a product
    LEFT = enum.auto()
    INDEXED = enum.auto()  # the source of a gather
    STORED = enum.auto()  # it has to be in memory


class Access(NamedTuple):
    """A position, as a formula in the variables of `space`: the loops around it, each with its size."""

    position: Shape
    space: tuple[tuple[Expr, Expr], ...]
    role: Role

    @property
    def is_once(self) -> bool:
        """Whether the position moves with every loop, so that no element is visited twice."""
        return all(any(var in entry.free for entry in self.position) for var, _ in self.space)


_INNER: dict[int, Var] = {}


def _inner(number: int) -> Var:
    """The position along an axis that is summed over."""
    if number not in _INNER:
        _INNER[number] = Var(f"@inner{number}", lo=0, hi=limits.EXTENT)
    return _INNER[number]


def is_position(var: Expr) -> bool:
    return isinstance(var, Var) and var.name.startswith("@")


def everywhere(shape: Shape, role: Role = Role.TOP) -> Access:
    """The access of a statement that computes each element once."""
    index = tuple(ZERO if size.hi <= 1 else axis for axis, size in zip(AXES, shape))
    return Access(index, tuple((axis, size) for axis, size in zip(AXES, shape) if size.hi > 1), role)


def reached(expr: Expr, access: Access) -> Iterator[tuple[Expr, Access]]:
    """Each array under `expr`, itself included, with the place at which it is read."""
    waiting, seen = [(expr, access)], set()
    while waiting:
        if (pair := waiting.pop()) not in seen:
            seen.add(pair)
            yield pair
            waiting += (operand for operand in operands(*pair) if arrays.is_array(operand[0]))


def operands(expr: Expr, access: Access) -> Iterator[tuple[Expr, Access]]:
    """Where the operands of `expr` are read, when it is read at `access`."""
    index, space, role = access
    role = max(role, Role.ELEMENT)
    if expr.op == "view":
        yield expr.args[0], Access(arrays.at(expr.args[1:], index), space, role)
    elif expr.op in ("flat", "pick"):
        yield from ((member, Access(index, space, Role.STORED)) for member in arrays.members(expr))
    elif expr.op == "reduce":
        (operand,) = expr.args
        for axis in expr.attr[1]:
            if operand.shape[axis].hi > 1:
                space += ((inner := _inner(len(space)), operand.shape[axis]),)
                index = arrays.replaced(index, axis, inner)
        yield operand, Access(index, space, max(role, Role.REDUCED))
    elif expr.op in arrays.ORDERED:
        axis, inner = arrays.ordered_axis(expr), _inner(len(space))
        others = tuple(pair for pair in space if pair[0] not in index[axis].free)
        index = arrays.replaced(index, axis, inner)
        for operand in (arg for arg in expr.args if arg.shape):
            yield operand, Access(index, (*others, (inner, operand.shape[axis])), max(role, Role.REDUCED))
    elif expr.op == "dot":
        a, b, start = expr.args
        inner = _inner(len(space))
        for operand, at, side in (a, (*index[:-1], inner), Role.LEFT), (b, (*index[:-2], inner, index[-1]), Role.RIGHT):
            own = tuple(pair for pair in (*space, (inner, a.shape[-1])) if any(pair[0] in entry.free for entry in at))
            yield operand, Access(at, own, max(role, side))
        yield start, Access(index if start.shape else (), space, role)
    elif expr.op == "gather":
        found = division(expr.args[1]) if expr.args[1].op == "floordiv" else None
        position = arrays.at(found[:1], index)[0] // found[1] if found else _inner(len(space))
        anywhere = arrays.replaced(index, expr.attr, position)
        yield expr.args[0], Access(anywhere, space, max(role, Role.INDEXED))
        yield expr.args[1], Access(index, space, role)
    elif expr.op == "concat":
        for part, start in zip(expr.args, starts(expr)):
            yield (
                part,
                Access(arrays.replaced(index, expr.attr, index[expr.attr] - start), space, max(role, Role.JOINED)),
            )
    elif expr.op != "fill":
        yield from ((arg, Access(index if arg.shape else (), space, role)) for arg in expr.args)


def starts(concat: Expr) -> list[Expr]:
    """Where each part of a concat begins."""
    found = [ZERO]
    for part in concat.args[:-1]:
        found.append(found[-1] + part.shape[concat.attr])
    return found


def follows(index: Shape, axis: Expr) -> tuple[int, Expr] | None:
    """The one entry of `index` that is `axis` plus a fixed offset: its place, and the offset."""
    places = [place for place, entry in enumerate(index) if axis in entry.free]
    if len(places) == 1 and not any(map(is_position, (offset := index[places[0]] - axis).free)):
        return places[0], offset
    return None


def varies(x: Expr, axis: int) -> bool:
    """Whether elements of `x` can differ along an axis."""
    for part, (position, _, _) in reached(x, everywhere(x.shape)):
        formulas = arrays.at(part.args, position) if part.op == "fill" else position if arrays.is_source(part) else ()
        if any(AXES[axis] in formula.free for formula in formulas):
            return True
    return False


def contains(expr: Expr, *ops: str) -> bool:
    return any(part.op in ops for part in nodes([expr]))
