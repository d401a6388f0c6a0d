"""Makes one task of tensor-level statements that all keep to the same rows, so that what they share stays in a block.

`outline` fuses into one result at a time. A *band* takes what that cannot: several results with work in common, sums
down the columns beside them, a small product with what follows it, and whole loops. Its `depth` is the number of
leading axes that blocks may cut.
"""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field

from tegula.ir import arrays, pointwise, scalar
from tegula.ir.accesses import Role, everywhere, follows
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import AXES, FALSE, Buffer, Expr, Shape, nodes
from tegula.ir.stmt import Loop, Stmt, defined, walk, written

_SMALL_OPERAND = 1 << 17  # bytes of a right operand that every block may read again


@dataclass(eq=False)
class Member:
    """A statement, and how many leading axes of its `shape` it lets blocks cut. Later `level`s wait for earlier."""

    stmt: Stmt
    shape: Shape = ()
    depth: int = 0
    level: int = 0
    places: dict[Buffer, set[pointwise.Place]] = field(default_factory=dict)
    writes: set[Buffer] = field(default_factory=set)


@dataclass
class Band:
    members: list[Member]
    depth: int

    @property
    def values(self) -> list[Expr]:
        return [pair[1] for stmt in walk(m.stmt for m in self.members) if (pair := pointwise.assignment(stmt))]


class Finder:
    def __init__(self, assumptions: Assumptions) -> None:
        self.assumptions = assumptions

    def member(self, stmt: Stmt) -> Member | None:
        """`None` for a statement that nothing may pass."""
        if isinstance(stmt, Loop):
            return self._loop(stmt)
        if (pair := pointwise.assignment(stmt)) is None:
            return None
        places = pointwise.places([stmt], Role.ELEMENT if _joins_rows(pair[1]) else Role.INDEXED)
        return Member(stmt, pointwise.swept(pair[1]).shape, self._depth(pair[1]), 0, places, pair[0].buffers)

    def _depth(self, value: Expr) -> int:
        x = pointwise.swept(value)
        depth = len(x.shape)
        if value.op == "reduce":  # either the leading axes are kept, or each block gives a part of the total
            kinds = [(axis, axis in value.attr[1]) for axis, size in enumerate(x.shape) if size.hi > 1]
            depth = next((axis for axis, kind in kinds if kind != kinds[0][1]), depth)
        if value.op == "dot":
            b = value.args[1]
            depth -= 1
            if not self.assumptions.at_most(scalar.product(b.shape[-2:]) * b.dtype.size, _SMALL_OPERAND):
                return 0
        if value.op == "concat" and not _joins_rows(value):
            depth = value.attr
        inner = (part for part in nodes([x]) if part is not value)
        return 0 if value.op in arrays.ORDERED or any(part.op in _WHOLE for part in inner) else depth

    def _loop(self, loop: Loop) -> Member | None:
        stmts, inner = list(walk([loop])), defined([loop])
        if any(isinstance(stmt, Loop) and (stmt.params or stmt.stop is not FALSE) for stmt in stmts):
            return None
        others = [stmt for stmt in stmts if isinstance(stmt, Loop) or pointwise.is_scalar(stmt)]
        rest = [stmt for stmt in stmts if stmt not in others]
        if not rest or not all(map(pointwise.assignment, rest)):
            return None
        if any(not expr.buffers.isdisjoint(inner | written(stmts)) for stmt in others for expr in stmt.uses):
            return None
        parts = list(filter(None, map(self.member, rest)))
        depth = min(self.shared_depth(a, b) for a in parts for b in parts)
        totals = (value for stmt in rest if (value := stmt.uses[-1]).op == "reduce")
        depth = min([depth, *(min(value.attr[1], default=depth) for value in totals)])
        sizes = (size for part in parts for size in part.shape[:depth])
        if not depth or not all(inner.isdisjoint(size.free) for size in sizes):
            return None
        places = pointwise.places(others)
        for part in parts:
            for buffer, found in part.places.items():
                places[buffer] |= found
        return Member(loop, parts[0].shape, depth, 0, places, set().union(*(part.writes for part in parts)))

    def shared_depth(self, a: Member, b: Member) -> int:
        """How many axes blocks may cut, if each is to run both statements; 0 if that leaves nothing to cut."""
        found = [a.places[buffer] | b.places[buffer] for buffer in conflicts(a, b)]
        depth = 0
        while depth < min(a.depth, b.depth):
            size, other = a.shape[depth], b.shape[depth]
            if not (size.hi <= 1 and other.hi <= 1) and not all(_agree(places, depth) for places in found):
                break
            if size is not other and not self.assumptions.decide(scalar.eq(size, other)):
                break
            depth += 1
        return depth if any(size.hi > 1 for size in a.shape[:depth]) else 0

    def bands(self, members: list[Member], least: int = 1) -> list[Band]:
        """All the members, in groups of at `least` some depth, in an order in which the groups can run."""
        edges = {(a, b): self.shared_depth(a, b) for a, b in itertools.combinations(members, 2) if conflicts(a, b)}
        edges = {pair: depth * (depth >= least) for pair, depth in edges.items()}
        for member in members:
            member.level = 0
        for (a, b), depth in edges.items():
            b.level = max(b.level, a.level + (not depth))
        later = collections.defaultdict(list)
        for (a, b), depth in edges.items():
            later[a].append((b, depth))
        for a in reversed(members):  # as late as can be, if it might then share a band with what needs it
            if any(depth for _, depth in later[a]):
                a.level = min(b.level - (not depth) for b, depth in later[a])
        found = {member: Band([member], member.depth) for member in members}
        order = {member: number for number, member in enumerate(members)}
        for a, b in itertools.combinations(members, 2):
            if a.level == b.level and (depth := edges.get((a, b)) or self._sharing(a, b)) >= least:
                if found[a] is not found[b]:
                    joined = sorted(found[a].members + found[b].members, key=order.__getitem__)
                    found.update(dict.fromkeys(joined, Band(joined, min(found[a].depth, found[b].depth))))
                found[a].depth = min(depth, found[a].depth)
        firsts = [member for member in members if found[member].members[0] is member]
        return [found[member] for member in sorted(firsts, key=lambda member: member.level)]

    def _sharing(self, a: Member, b: Member) -> int:
        """The depth of two independent statements, if both stream through one array."""
        shared = a.places.keys() & b.places.keys()
        is_streamed = any(_streams(a, buffer) and _streams(b, buffer) for buffer in shared)
        return self.shared_depth(a, b) if is_streamed and a.shape[:1] == b.shape[:1] else 0


def _joins_rows(value: Expr) -> bool:
    """Whether a concat moves whole rows. A block can take its own from the parts, once those are complete."""
    return value.op == "concat" and value.attr < len(value.shape) - 1


def _streams(member: Member, buffer: Buffer) -> bool:
    """Whether a statement reads another element of a buffer at each of its positions."""
    axes = {axis for axis, _ in everywhere(member.shape).space}
    positions = (place[1] for place in member.places[buffer] if place)
    return any(axes <= set[Expr]().union(*(entry.free for entry in position)) for position in positions)


_WHOLE = "reduce", "dot", "concat", *arrays.ORDERED


def conflicts(a: Member, b: Member) -> set[Buffer]:
    return a.writes & b.places.keys() | b.writes & a.places.keys()


def _agree(places: set[pointwise.Place], axis: int) -> bool:
    """Whether accesses to a buffer all reach the same slice of it from one position along an axis."""
    found = {place and isinstance(place[0], Buffer) and follows(place[1], AXES[axis]) for place in places}
    return len(found) == 1 and all(found)
