"""Where each tensor lies in global memory, and the kernels' parameters."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.expr import AXES, ZERO, Buffer, Expr, Shape, const
from tegula.ir.printer import sum_of_products
from tegula.ir.stmt import Function, Stmt, Task, Update, defined, walk, written
from tegula.targets.ascend.chips import spelled
from tegula.targets.ascend.reports import unexportable
from tegula.types.dtypes import DType
from tegula.types.errors import LoweringError
from tegula.types.traits import Layout

_SLOT = 512  # elements of scratch memory are given out in multiples of this, so that no two blocks share a cache line
_LONGEST_FORMULA = 4000
_LONGEST_TILE, _MOST_BLOCKS = 1 << 20, 1 << 12
_INFIX = {
    "floordiv": "//",
    "mod": "%",
    "mul": "*",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
}
_INFIX |= {"add": "+", "sub": "-", "div": "/", "xor": "^", "shl": "<<", "shr": ">>"}
_FORMS = {"select": "({1} if {0} else {2})", "not": "(not {})", "neg": "(-{})"}


class Parameter(NamedTuple):
    name: str
    dtype: DType
    meaning: str


class Memory:
    """Arguments and results have pointers of their own. Other tensors share a scratch pointer for each dtype.

    Blocks update those that are `contended` atomically.
    """

    def __init__(self, function: Function, layouts: Mapping[Buffer, Any]) -> None:
        self._known, self._names = set(function.record), set[str]()
        self._strides = {param: tuple(n // param.dtype.size for n in param.strides or ()) for param in function.params}
        self._strides |= {buffer: _strides_of(buffer, layout) for buffer, layout in layouts.items()}
        self._places: dict[Expr, tuple[str, Expr]] = {}
        self._scratch: dict[DType, tuple[str, Expr]] = {}
        self._taken: dict[Buffer, tuple[Expr, Expr]] = {}  # the size and the start of each part of scratch memory
        self._free: dict[tuple[DType, Expr], list[Expr]] = defaultdict(list)
        self._owners: dict[Expr, Task] = {}
        self.scalars = {word: self._name(getattr(word, "name", "")) for word in function.record}
        self._tensors: list[Parameter] = []
        tasks = (stmt for stmt in walk(function.body.body) if isinstance(stmt, Task))
        self.contended = written(stmt for stmt in walk(tasks) if isinstance(stmt, Update) and stmt.kind)
        changed = written(function.body.body)
        for param in function.params:
            self._add(param, param.name, "read and written" if param in changed else "read")
        for number, result in enumerate(function.body.yields):
            if not isinstance(result, Buffer) or not self._known >= result.free - {result}:
                source = next((stmt for stmt in function.body.body if result in stmt.defines), None)
                raise unexportable("a result whose shape depends on the data", "write it into a tg.Mut tensor", source)
            self._add(result, f"result{number if function.body.yields[1:] else ''}", "written")

    def _name(self, wanted: str) -> str:
        name = identifier(wanted)
        while name in self._names:
            name += "_"
        self._names.add(name)
        return f"%{name}"

    def _add(self, buffer: Buffer, name: str, use: str) -> None:
        self._places[buffer] = (pointer := self._name(name)), ZERO
        meaning, strides = f"{buffer.dtype}{self._listed(buffer.shape)}", self.strides(buffer)
        meaning += "" if strides == arrays.dense_strides(buffer.shape) else f" with strides {self._listed(strides)}"
        self._tensors.append(Parameter(pointer, buffer.dtype, f"{meaning}, {use}"))

    def _listed(self, sizes: Shape) -> str:
        return f"[{', '.join(map(self._formula, sizes))}]"

    def _formula(self, size: Expr) -> str:
        """An integer in terms of the scalar parameters, as Python would write it."""
        if size.value is not None or size in self.scalars:
            return str(size.value) if size.value is not None else self.scalars[size][1:]
        args = list(map(self._formula, size.args))
        if sum(map(len, args)) > _LONGEST_FORMULA:
            raise unexportable("a tensor whose size takes so long a formula", "pass the size as a parameter")
        if size.op == "poly":
            return sum_of_products(size, args)
        if size.op == "cast":
            return f"{'float' if size.dtype.is_float else 'bool' if size.dtype.kind == 'b' else 'int'}({args[0]})"
        if size.op in _INFIX:
            return f"({args[0]} {_INFIX[size.op]} {args[1]})"
        return _FORMS[size.op].format(*args) if size.op in _FORMS else f"{size.op}({', '.join(args)})"

    @property
    def pointers(self) -> Iterator[Parameter]:
        yield from self._tensors
        for dtype, (name, size) in self._scratch.items():
            yield Parameter(name, dtype, f"{dtype}{self._listed((size,))}, scratch")

    def note_owners(self, body: list[Stmt]) -> None:
        """A buffer that a block makes needs a place for each block."""
        for task in (stmt for stmt in walk(body) if isinstance(stmt, Task)):
            self._owners |= {var: task for var in defined(task.body.body)}

    def strides(self, buffer: Expr) -> Shape:
        return self._strides.get(buffer) or arrays.dense_strides(buffer.shape)  # type: ignore[call-overload]

    def offset(self, source: Expr, index: Shape) -> Expr:
        """How many elements after its buffer's start an element of a buffer, or of its flat form, lies."""
        if source.op == "flat":
            (buffer,) = source.args
            pairs = zip(buffer.shape, self.strides(buffer), arrays.dense_strides(buffer.shape))
            if any(size.hi > 1 and own is not dense for size, own, dense in pairs):
                raise unexportable("this reshape", "its tensor has been given a layout that is not row-major")
            return index[0]
        return sum(map(Expr.__mul__, index, self.strides(source)), ZERO)

    def steps(self, view: Expr) -> list[Expr | None]:
        """The distance in elements between neighbours along each axis of a view of memory."""
        offset = self.offset(*arrays.unview(view))
        return [polynomial.coefficient(offset, axis) for axis in AXES[: len(view.shape)]]

    def address(self, source: Expr, index: Shape) -> tuple[str, Expr]:
        """The pointer parameter for an element, and its offset from there."""
        offset, (buffer,) = self.offset(source, index), arrays.members(source)
        if buffer not in self._places:
            self._places[buffer] = self._reserve(buffer)
        pointer, start = self._places[buffer]
        return pointer, start + offset

    def _reserve(self, buffer: Buffer) -> tuple[str, Expr]:
        task = self._owners.get(buffer)
        indices, counts = (task.indices, task.counts) if task else ((), ())
        slot = scalar.cdiv(scalar.product(map(self._ceiling, buffer.shape)), _SLOT) * _SLOT
        size = slot * scalar.product(self._ceiling(count, _MOST_BLOCKS) for count in counts)
        pointer, end = self._scratch.get(buffer.dtype) or (self._name(f"scratch_{buffer.dtype}"), ZERO)
        start = free.pop() if (free := self._free[buffer.dtype, size]) else end
        self._scratch[buffer.dtype], self._taken[buffer] = (pointer, end + size if start is end else end), (size, start)
        return pointer, start + slot * arrays.linear(indices, counts)

    def release(self, buffers: Iterable[Buffer]) -> None:
        """Later kernels may have the scratch memory of these."""
        for buffer in sorted(self._taken.keys() & buffers, key=lambda buffer: buffer.order):
            size, start = self._taken.pop(buffer)
            self._free[buffer.dtype, size].append(start)

    def _ceiling(self, size: Expr, most: int = _LONGEST_TILE) -> Expr:
        """An upper bound that the caller can compute. A constant past `most` would say nothing of the real size."""
        if self._known >= size.free:
            return size
        if size.hi <= most:
            return const(size.hi)
        for bound in size.args if size.op == "min" else ():
            if self._known >= bound.free:
                return bound
        hint = "work on tiles, or bound the size or the number of blocks with min()"
        raise unexportable("scratch memory whose size depends on the data", hint)


def _strides_of(buffer: Buffer, layout: Any) -> Shape:
    if not isinstance(layout, Layout) or list(layout.shape) != [size.value for size in buffer.shape]:
        message = f"a plugin represents {buffer.name if buffer.address else 'the result'} on Ascend as {layout!r}"
        raise LoweringError(message, "it must answer with a tg.Layout of the tensor's shape")
    return tuple(map(const, layout.stride))


def identifier(name: str) -> str:
    """A user's name, as one that the text can hold. The exporter's own names have a dot, or are numbers."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:64]
    return plain if plain[:1].isalpha() else f"v{plain}"


def pointer_type(dtype: DType) -> str:
    return f"!pto.ptr<{spelled(dtype)}>"
