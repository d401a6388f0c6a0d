"""Writes the IR of a parsed kernel, by calling the instructions that its operations name."""

from __future__ import annotations

import difflib
import functools
import inspect
import re
from collections import ChainMap
from collections.abc import Callable, Sequence

from lark import Token

from tegula.catalog.indexing import write_to
from tegula.catalog.values import Value, describe, plain, tensor
from tegula.ir import scalar
from tegula.ir.builder import current
from tegula.ir.expr import Expr, Shape, Var, const, index_var
from tegula.ir.stmt import Let, Loop
from tegula.pto import arithmetic, bridge, buffers, pointers, tiles, vectors, views
from tegula.pto.buffers import TileBuffer
from tegula.pto.syntax import Kernel, Operation, Text, Type, shown
from tegula.types.dtypes import DType, bool_, i64
from tegula.types.errors import CompileError, DomainError, DTypeError

_KINDS = {Expr: "scalar", pointers.Pointer: "pointer", views.TensorView: "view", TileBuffer: "tile"}
_KINDS |= {vectors.Vector: "vector"}
_TILE_INSTRUCTIONS = {name.replace("_", "."): getattr(tiles, name) for name in tiles.__all__}
_WITH_SCRATCH = re.compile(r"t(row|col)(sum|prod|max|min|argmax)|ttrans|trem|tpow|txor|trsqrt|tsel")
_MODES = {"tcmp": "cmpMode", "tcmps": "cmpMode", "tcvt": "rmode"}
_IGNORED = {"precisionType"}  # every result here is as precise as the catalogue says
_ENDS = {"return", "scf.yield", "scf.condition"}
_BOOL = Type("scalar", bool_)
_DERIVING = "addptr", "castptr", "make_tensor_view", "partition_view", "tensor_view_addr"  # from one pointer or view
_DEEPEST = 24


def _as_value(x: Value) -> Value:
    """A scalar of the file as a program's scalar. Anything else stays as it is."""
    if not isinstance(x, Expr):
        return x
    return plain(scalar.widened(x))


def _dtype(x: Value) -> DType:
    dtype: DType = (x.lanes if isinstance(x, vectors.Vector) else x).dtype
    return dtype


def _sizes(sizes: Sequence[Value]) -> str:
    return "x".join(str(size) if isinstance(size, int) else "?" for size in sizes)


def _agree(sizes: Sequence[Value], declared: Sequence[int | None]) -> bool:
    known = ((size, other) for size, other in zip(sizes, declared) if isinstance(size, int) and other is not None)
    return len(sizes) == len(declared) and all(size == other for size, other in known)


def _conform(x: Value, declared: Type, role: str) -> Value:
    """Holds a value to the type that the file gives it."""
    kind = next(kind for cls, kind in _KINDS.items() if isinstance(x, cls))
    if (kind, _dtype(x)) != declared[:2]:
        raise DTypeError(f"{role} is a {kind} of {_dtype(x)}, but its type says a {declared.kind} of {declared.dtype}")
    if kind == "tile" and (x.capacity, x.space) != (declared.shape, declared.space):
        raise DTypeError(f"{role} is a tile of capacity {list(x.capacity)} in {x.space.name}, but its type differs")
    if kind == "view" and not _agree(x.shape, declared.shape):
        raise DTypeError(f"{role} is a view of shape {_sizes(x.shape)}, but its type says {_sizes(declared.shape)}")
    if kind == "tile" and isinstance(x.valid, tuple) and not _agree(x.valid, declared.valid):
        raise DTypeError(f"{role} has the valid shape {_sizes(x.valid)}, but its type says {_sizes(declared.valid)}")
    return x


def _counted(items: Sequence[Value], count: int, what: str) -> Sequence[Value]:
    if len(items) != count:
        raise CompileError(f"expected {count} {what} here, not {len(items)}")
    return items


class Reader:
    """Reads a kernel as the body of one block."""

    def __init__(self, source: Text, kernel: Kernel, block: Expr, blocks: Expr) -> None:
        self._source, self._kernel, self._block, self._blocks = source, kernel, block, blocks
        self._names = ChainMap[str, Value]()
        self._resized = {
            name for op in operations(kernel.body) if op.name == "pto.set_validshape" for name in op.operands
        }

    def run(self, arguments: Sequence[Value]) -> None:
        body = self._kernel.body
        for op in operations(body):  # also those that can never run
            if not op.regions and str(op.name) not in _NAMES:
                close = difflib.get_close_matches(op.name[:40], sorted(_NAMES), 2)
                hint = f"did you mean {' or '.join(close)}?" if close else "docs/pto.md lists those that can be read"
                raise self._source.error(op.name, f"unknown operation {shown(op.name)}", hint)
        names = [name for name, _ in self._kernel.parameters]
        current().location = self._source.locate(self._kernel.name)
        self._region(body[:-1] if body and body[-1].name == "return" else body, names, arguments)

    def _region(
        self,
        body: list[Operation],
        names: Sequence[str] = (),
        values: Sequence[Value] = (),
        yields: Sequence[Type] = (),
        end: str = "scf.yield",
    ) -> Shape:
        builder, outer, start = current(), self._names, current().location
        self._names, last = outer.new_child(), body[-1] if body and body[-1].name == end else None
        self._define(names, values)
        for op in body[:-1] if last else body:
            builder.location = self._source.locate(op.name)
            self._define(op.results, self._operation(op))
        builder.location = self._source.locate(last.name) if last else start
        handed = self._carried(last.operands if last else [], yields)
        self._names, builder.location = outer, start
        return handed

    def _define(self, names: Sequence[str], values: Sequence[Value]) -> None:
        for name, value in zip(_counted(names, len(values), "names before the ="), values):
            if (name := name.removesuffix("#0")) in self._names:
                raise CompileError(f"{shown(name)} is defined twice", "rename one")
            self._names[name] = current().let(value) if isinstance(value, Expr) and value.depth > _DEEPEST else value

    def _get(self, token: Token) -> Value:
        if token.type == "NUMBER":
            return arithmetic.constant(token, i64)
        if (name := token.removesuffix("#0")) not in self._names:
            raise self._source.error(token, f"{shown(token)} is not defined here")
        return self._names[name]

    def _scalar(self, token: Token) -> Expr:
        if not isinstance(value := self._get(token), Expr):
            raise DTypeError(
                f"{shown(token)} must be a scalar, not {describe(value)}", None, self._source.locate(token)
            )
        return value

    def _carried(self, tokens: Sequence[Token], types: Sequence[Type]) -> Shape:
        pairs = zip(_counted(tokens, len(types), "values to hand on"), types)
        return tuple(_conform(self._scalar(token), declared, shown(token)) for token, declared in pairs)

    def _operation(self, op: Operation) -> Sequence[Value]:
        dialect, _, name = op.name.partition(".")
        if dialect == "pto" and name in _TILE_INSTRUCTIONS:
            return self._tile_instruction(op, name)
        if dialect == "arith" and name in arithmetic.ARITY:
            return [self._arithmetic(op, name)]
        if op.regions:
            return {"for": self._loop, "while": self._repeat, "if": self._branch, "vecscope": self._scope}[name](op)
        if op.name in _ENDS:
            raise CompileError(f"{op.name} can only end the body of a {'function' if dialect == op.name else 'region'}")
        return self._descriptor(op, name)

    def _only(self, op: Operation, **allowed: Value) -> None:
        """Refuses the parts of an operation that would otherwise be ignored."""
        for part in "outs", "literals", "groups":
            _counted(getattr(op, part), allowed.get(part, 0), {"groups": "lists"}.get(part, part))
        for part in "keywords", "attributes":
            for key in sorted(getattr(op, part).keys() - set(allowed.get(part, ()))):
                raise CompileError(f"{op.name} cannot be read with {shown(key)}", "leave it out")

    def _arithmetic(self, op: Operation, name: str) -> Expr:
        self._only(op, literals=int(name in arithmetic.LITERALS))
        operands = list(map(self._scalar, _counted(op.operands, arithmetic.ARITY[name], "operands")))
        literal = str(op.literals[0]) if op.literals else None
        declared = _BOOL if literal in ("true", "false") and not op.types else _result_type(op)
        if declared.kind != "scalar":
            raise DTypeError(f"{op.name} works on scalars, not on a {declared.kind}")
        if literal and name == "constant":
            return arithmetic.constant(literal, declared.dtype)
        return arithmetic.compute(name, operands, declared.dtype, literal)

    def _tile_instruction(self, op: Operation, name: str) -> Sequence[Value]:
        self._only(op, outs=1, attributes={_MODES.get(name), *_IGNORED})
        function, tokens, types = _TILE_INSTRUCTIONS[name], op.operands + op.outs, op.types + op.returns
        pairs = zip(tokens, _counted(types, len(tokens), "types"))
        *ins, out = (_as_value(_conform(self._get(token), declared, shown(token))) for token, declared in pairs)
        count = list(inspect.signature(function).parameters).index("out")
        if len(ins) == count + 1 and _WITH_SCRATCH.fullmatch(name):
            buffers.as_buffer(ins.pop(), "the scratch")
        setting = op.attributes.get(_MODES.get(name, ""))
        if setting is None and name == "tcvt":
            raise CompileError("pto.tcvt needs a rounding mode", "add {rmode = #pto<round_mode RINT>} to its ins")
        mode = [] if setting is None else re.findall(r"\w+", setting.lower())[-1:] or [""]
        function(*_counted(ins, count, "operands"), out, *(word[:20] for word in mode))
        return []

    def _descriptor(self, op: Operation, name: str) -> Sequence[Value]:
        function, count, groups, keywords = _FORMS[name]
        has_sizes = name in ("subset", "subview") and op.literals == ["sizes"]
        self._only(op, groups=groups, keywords=keywords, literals=int(has_sizes))
        arguments = [_as_value(self._get(token)) for token in _counted(op.operands, count, "operands")]
        arguments += map(self._entries, op.groups)
        if name != "alloc_tile":
            for key in sorted(set(keywords) - op.keywords.keys()):
                raise CompileError(f"{op.name} needs {key} = [...]")
        made = function(self, op, *arguments, **{key: self._entries(value) for key, value in op.keywords.items()})
        if made is None:
            return []
        if isinstance(made, int):
            made = arithmetic.constant(str(made), i64)
        return [_conform(made, _result_type(op), "the result") if op.types else made]

    def _entries(self, part: Token | list[Token]) -> Value:
        return list(map(self._entries, part)) if isinstance(part, list) else _as_value(self._get(part))

    def _loop(self, op: Operation) -> Shape:
        start, stop, step = bounds = [self._scalar(token) for token in op.operands[:3]]
        if not start.dtype.is_integer or len({bound.dtype for bound in bounds}) > 1:
            raise DTypeError("the bounds and the step of a loop must be integers of one type")
        dtype, (start, stop, step) = start.dtype, (scalar.cast(bound, i64) for bound in bounds)
        current().check(step > 0, DomainError, "the step of a loop must be positive, not {}", step)
        count = scalar.select(start < stop, scalar.maximum((stop - start - 1) // scalar.maximum(step, 1), 0) + 1, 0)

        def body(index: Expr, *carried: Expr) -> Shape:
            if (position := start + index * step).args:  # its bounds prove many checks, and a formula would lose them
                current().emit(Let(named := Var("i", lo=start.lo, hi=max(stop.hi - 1, start.lo)), position))
                position = named
            return self._region(op.regions[0], op.binds[0], [scalar.cast(position, dtype), *carried], op.returns)

        return current().loop(count, body, self._carried(op.operands[3:], op.returns))

    def _repeat(self, op: Operation) -> Shape:
        """The loop carries what the next test takes, and what the last one has handed on."""
        builder, (test, body), count = current(), op.regions, len(op.types)
        inits = *self._carried(op.operands, op.types), *(const(0, kind.dtype) for kind in op.returns)
        params, results = (tuple(Var("c", init.dtype) for init in inits) for _ in range(2))
        with builder.region() as region:
            goes_on, *handed = self._region(test, op.binds[0], params[:count], [_BOOL, *op.returns], "scf.condition")
            step = functools.partial(self._region, body, op.binds[1], handed, op.types)
            region.yields = (*builder.branch(goes_on, step, lambda: params[:count]), *handed, ~goes_on)
        builder.emit(Loop(index_var("i", forever := const(i64.high)), forever, region, params, inits, results))
        return results[count:]

    def _branch(self, op: Operation) -> Shape:
        (condition,) = self._carried(op.operands, [_BOOL])
        then, otherwise = (functools.partial(self._region, body, yields=op.returns) for body in op.regions)
        return current().branch(condition, then, otherwise)

    def _scope(self, op: Operation) -> Shape:
        with bridge.vecscope().open():
            return self._region(op.regions[0])

    def _handle(self, op: Operation, tile: TileBuffer, given: Sequence[Value] = (None, None)) -> TileBuffer:
        """A tile with the valid shape of its type. That is looked up at run time only if the kernel ever sets it."""
        declared = _result_type(op, "tile")
        if any(size is not None and known is not None for size, known in zip(given, declared.valid)):
            raise CompileError("this tile's type already gives its valid shape", "write valid=?x? in the type")
        choices = zip(given, declared.valid, tile.capacity)
        valid = [next(size for size in sizes if size is not None) for sizes in choices]
        return buffers.narrowed(tile, valid, None in declared.valid and not self._resized.isdisjoint(op.results))

    def alloc_tile(self, op: Operation, valid_row: Value = None, valid_col: Value = None) -> TileBuffer:
        declared = _result_type(op, "tile")
        tile = buffers.alloc_tile(declared.shape, declared.dtype, declared.space, col_major=declared.col_major)
        return self._handle(op, tile, (valid_row, valid_col))

    def subset(self, op: Operation, tile: Value, offsets: Value, sizes: Value) -> TileBuffer:
        return self._handle(op, buffers.subset(tile, offsets, sizes))

    def treshape(self, op: Operation, tile: Value) -> TileBuffer:
        declared = _result_type(op, "tile")
        return self._handle(op, buffers.treshape(tile, declared.shape, col_major=declared.col_major))

    def block_number(self, op: Operation) -> Expr:
        return self._block if op.name.endswith("idx") else self._blocks

    def store(self, op: Operation, value: Value, pointer: Value, offsets: Value) -> None:
        element = pointers.element_at(pointer, *_counted(offsets, 1, "offsets"))
        write_to(element, tensor(_conform(self._get(op.operands[0]), Type("scalar", element.dtype), "the value")))


def _result_type(op: Operation, kind: str | None = None) -> Type:
    if not op.types or kind not in (None, (op.returns or op.types)[-1].kind):
        raise DTypeError(f"{op.name} needs the type of its {kind or 'result'} after a colon")
    return (op.returns or op.types)[-1]


def _load(_: Reader, op: Operation, pointer: Value, offsets: Value) -> Expr:
    return current().let(pointers.element_at(pointer, *_counted(offsets, 1, "offsets")).expr)


def _vlds(_: Reader, op: Operation, pointer: Value, offsets: Value) -> Value:
    (count,) = _counted(_result_type(op, "vector").shape, 1, "sizes in the vector's type")
    return vectors.vlds(pointer, _counted(offsets, 1, "offsets")[0], count)


def _vdup(_: Reader, op: Operation, value: Value) -> Value:
    declared = _result_type(op, "vector")
    return vectors.vdup(value, declared.dtype, *_counted(declared.shape, 1, "sizes in the vector's type"))


def _direct(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, op, *args, **keywords: function(*args, **keywords)


_Form = tuple[Callable[..., Value], int, int, tuple[str, ...]]

_FORMS: dict[str, _Form] = {
    **{
        name: (_direct(function), len(inspect.signature(function).parameters), 0, ())
        for name in vectors.__all__
        if callable(function := getattr(vectors, name))
    },
    "vlds": (_vlds, 1, 1, ()),
    "vsts": (lambda _, op, v, p, at: vectors.vsts(v, p, *_counted(at, 1, "offsets")), 2, 1, ()),
    "vdup": (_vdup, 1, 0, ()),
    "make_tensor_view": (_direct(views.make_tensor_view), 1, 0, ("shape", "strides")),
    "partition_view": (_direct(views.partition_view), 1, 0, ("offsets", "sizes")),
    "get_tensor_view_dim": (_direct(views.get_tensor_view_dim), 2, 0, ()),
    "get_tensor_view_stride": (_direct(views.get_tensor_view_stride), 2, 0, ()),
    "tensor_view_addr": (_direct(views.tensor_view_addr), 1, 0, ()),
    "alloc_tile": (Reader.alloc_tile, 0, 0, ("valid_row", "valid_col")),
    **dict.fromkeys(["subset", "subview"], (Reader.subset, 1, 2, ())),
    "treshape": (Reader.treshape, 1, 0, ()),
    "set_validshape": (_direct(buffers.set_validshape), 3, 0, ()),
    "tile_buf_addr": (_direct(buffers.tile_buf_addr), 1, 0, ()),
    "addptr": (_direct(pointers.addptr), 2, 0, ()),
    "castptr": (lambda _, op, pointer: pointers.castptr(pointer, _result_type(op, "pointer").dtype), 1, 0, ()),
    **dict.fromkeys(["load", "load_scalar"], (_load, 1, 1, ())),
    **dict.fromkeys(["store", "store_scalar"], (Reader.store, 2, 1, ())),
    **dict.fromkeys(["get_block_idx", "get_block_num"], (Reader.block_number, 0, 0, ())),
}
"""For each other operation: what reads it, how many operands and lists in brackets it has, and its keywords."""

_NAMES = {f"pto.{name}" for name in (*_TILE_INSTRUCTIONS, *_FORMS)} | {f"arith.{name}" for name in arithmetic.ARITY}
_NAMES |= _ENDS


def operations(body: list[Operation]) -> list[Operation]:
    """Every operation, in the file's order."""
    return [inner for op in body for inner in (op, *(each for region in op.regions for each in operations(region)))]


def written_parameters(kernel: Kernel) -> set[int]:
    """The positions of the pointers that a kernel may write through."""
    roots: dict[str, set[int]] = {name: {position} for position, (name, _) in enumerate(kernel.parameters)}
    written: set[int] = set()
    for op in operations(kernel.body):
        if op.name.removeprefix("pto.") in _DERIVING:
            sources = {root for name in op.operands[:1] for root in roots.get(name.removesuffix("#0"), ())}
            roots.update((name.removesuffix("#0"), sources) for name in op.results)
        for name in op.operands[1:2] if op.name in ("pto.store", "pto.store_scalar") else op.outs:
            written.update(roots.get(name.removesuffix("#0"), ()))
    return written
