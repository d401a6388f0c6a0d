"""Evaluates the body of a block, and keeps what its matrix side and its lanes have to agree on.

A pop may be written before the push that gives its tile a type. Then the front end skips what depends on the pop, and
the body is evaluated again with all that was learnt meanwhile.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tegula.ir import rehearsal, sides, slots
from tegula.ir.builder import current
from tegula.ir.expr import Buffer, Var
from tegula.ir.pipes import Pipe, communicates
from tegula.ir.stmt import Let, Region, Stmt, walk
from tegula.types.dtypes import DType
from tegula.types.errors import CompileError, DeadlockError, Error, NotConstantError

_MOST_EVALUATIONS = 32
_PipeKey = tuple[int, bool]  # an id, and whether it is the direction to the lanes


class PendingError(DeadlockError):
    """Something depends on a push or a reservation that has not been seen yet."""


class TileType(NamedTuple):
    """What a pipe carries. The lanes' tiles are the parts of a tile along `split`, unless that is `None`."""

    dtype: DType
    capacity: tuple[int, ...]
    split: int | None

    def __str__(self) -> str:
        whole = f"{self.dtype} tiles of capacity {list(self.capacity)}"
        return whole if self.split is None else f"{whole}, split along axis {self.split}"


class Block:
    def __init__(self) -> None:
        self.lane: Var | None = None
        self.pipes: dict[_PipeKey, Pipe] = {}
        self.tiles: dict[_PipeKey, TileType] = {}  # what this evaluation has pushed so far
        self.slots: dict[int, int] = {}
        self.buffers: dict[str, Buffer] = {}
        self.owners: set[tuple[str, bool]] = set()  # each reserved name, and whether it was the lanes that reserved it
        self.gathers = 0
        self._earlier: dict[_PipeKey, TileType] = {}
        self._guesses: dict[_PipeKey, TileType] = {}  # those of earlier evaluations that this one relies on
        self._obstacles: list[Error] = []

    @property
    def index(self) -> Var:
        assert self.lane is not None
        return self.lane

    @property
    def lanes(self) -> int:
        return self.index.hi + 1

    def pipe(self, number: int, to_lanes: bool) -> Pipe:
        pipe = Pipe(f"pipe {number} to the {'lanes' if to_lanes else 'matrix side'}", to_lanes)
        return self.pipes.setdefault((number, to_lanes), pipe._replace(slots=self.slots.get(number, pipe.slots)))

    @contextlib.contextmanager
    def side(self, on_lanes: bool) -> Iterator[None]:
        builder = current()
        before, builder.on_lanes = builder.on_lanes, on_lanes
        try:
            yield
        finally:
            builder.on_lanes = before

    def carried(self, key: _PipeKey) -> TileType | None:
        """What a pipe carries, as far as anything tells yet."""
        if key not in self.tiles and key in self._earlier:
            self._guesses[key] = self._earlier[key]
        return self.tiles.get(key) or self._earlier.get(key)

    def may_learn_more(self, error: Error) -> bool:
        is_unsure = bool(self._obstacles or self._guesses) and not isinstance(error, NotConstantError)
        return is_unsure or isinstance(error, PendingError)

    def excuses(self, error: Error) -> bool:
        """Whether to skip a statement that failed, because a later evaluation may know more."""
        if is_excused := self.may_learn_more(error):
            self._obstacles.append(error)
        return is_excused

    def evaluate(self, body: Callable[[], object]) -> list[Stmt]:
        builder = current()
        doomed = len(builder.doomed)
        for _ in range(_MOST_EVALUATIONS):
            del builder.doomed[doomed:]
            known = self._earlier, len(self.owners), len(self.slots)
            self.tiles, self._guesses, self._obstacles, self.gathers, self.pipes = {}, {}, [], 0, {}
            with builder.region() as region:
                body()
            self._earlier = self._earlier | self.tiles
            if self._obstacles:
                if known == (self._earlier, len(self.owners), len(self.slots)):
                    raise self._cause()
            elif self._guesses.items() <= self._earlier.items() and all(map(self._is_set_up, self.pipes)):
                return self._finished(region.body)
        raise CompileError("the types of this block's pipes do not settle", "push tiles of one dtype and capacity")

    def _cause(self) -> Error:
        """A mistake of another kind may be why a push was never reached."""
        error = min(self._obstacles, key=lambda error: isinstance(error, PendingError))
        return DeadlockError(error.message, error.hint, error.location) if isinstance(error, PendingError) else error

    def _is_set_up(self, key: _PipeKey) -> bool:
        return self.pipes[key].slots == self.slots.get(key[0], Pipe._field_defaults["slots"])

    def _finished(self, body: list[Stmt]) -> list[Stmt]:
        builder = current()
        shared: list[Stmt] = [Let(buffer, None, location=builder.location) for buffer in self.buffers.values()]
        if self.lane is None:
            for stmt in walk(body):
                if not stmt.regions and (communicates([stmt]) or isinstance(stmt, slots.Release)):
                    raise DeadlockError("this block has no lanes to talk to", "add a tg.split_aiv", stmt.location)
            return shared + body
        mixed = sides.split(body, builder.lane_side, self.lane, self.lanes)
        audited: list[Region] = [slots.checked(builder, side) for side in mixed.regions]
        mixed = mixed.replace(matrix=audited[0], lanes=audited[1], location=builder.location)
        rehearsal.rehearse(mixed)
        return [*shared, mixed]


def block(name: str) -> Block:
    """The block that the operator `name` stands in."""
    if not isinstance(found := current().block, Block):
        raise CompileError(f"{name} needs a block round it", "use it inside tg.spmd or tg.at")
    return found
