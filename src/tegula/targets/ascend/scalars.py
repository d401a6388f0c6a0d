"""Scalars and loops, as `arith` and `scf` operations. Every integer is an `index`, and every float an f32."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tegula.ir import arrays, scalar
from tegula.ir.expr import AXES, FALSE, ONE, ZERO, Expr, Shape, Var, const, index_var, nodes
from tegula.targets.ascend.chips import spelled
from tegula.targets.ascend.memory import pointer_type
from tegula.targets.ascend.reports import unexportable
from tegula.targets.ascend.text import Writer
from tegula.types.dtypes import DType, bf16, bool_, f16, f32, f64, i8, i16, i32, i64, u64

_LOGIC = {"and": "andi", "or": "ori", "xor": "xori"}
_ON_INTEGERS = _LOGIC | {"add": "addi", "sub": "subi", "mul": "muli", "min": "minsi", "max": "maxsi"}
_ON_INTEGERS |= {"shl": "shli", "shr": "shrsi", "floordiv": "floordivsi"}
_ON_INTEGERS |= {"eq": "cmpi eq,", "ne": "cmpi ne,", "lt": "cmpi slt,", "le": "cmpi sle,"}
_ON_UNSIGNED = {"add": "addi", "sub": "subi", "floordiv": "divui", "min": "minui", "max": "maxui"}
_ON_FLOATS = {"add": "addf", "sub": "subf", "mul": "mulf", "div": "divf", "neg": "negf"}
_ON_FLOATS |= {"min": "minimumf", "max": "maximumf"}
_ON_FLOATS |= {"eq": "cmpf oeq,", "ne": "cmpf une,", "lt": "cmpf olt,", "le": "cmpf ole,"}
_ON_BOOLS = _LOGIC | {"min": "andi", "max": "ori", "eq": "cmpi eq,", "ne": "cmpi ne,"}
_ROUNDINGS = "floor", "ceil", "trunc"
_TYPES = bool_, i8, i16, i32, i64, f32, f64

Address = Callable[[Expr, Shape], tuple[str, Expr]]


def type_of(dtype: DType) -> str:
    return "f32" if dtype.is_float else "i1" if dtype is bool_ else "index"


def _operations(dtype: DType) -> dict[str, str]:
    return _ON_FLOATS if dtype.is_float else _ON_BOOLS if dtype is bool_ else _ON_INTEGERS


def _rewritten(x: Expr) -> Expr | None:
    """The same value by operations that `arith` has."""
    a = x.args[0]
    if x.op == "abs":
        return scalar.maximum(a, -a)
    if x.op in _ROUNDINGS:
        whole = scalar.cast(scalar.cast(a, i64), a.dtype)
        beyond = {"floor": (whole > a, whole - 1.0), "ceil": (whole < a, whole + 1.0)}.get(x.op, (FALSE, whole))
        return scalar.select(scalar.apply("abs", a) < 2.0**23, scalar.select(*beyond, whole), a)
    if x.op == "not":
        return a ^ -1
    if x.op == "neg" and not x.dtype.is_float:
        return 0 - a
    if x.op == "cast" and x.dtype is bool_:
        return scalar.ne(a, 0)
    if x.op == "cast" and a.dtype is bool_:
        return scalar.select(a, const(1, x.dtype), 0)
    return None


def lacks(x: Expr) -> bool:
    """Whether the scalar unit has no operation for the top of `x`."""
    if x.value is not None or x.op in ("var", "poly"):
        return False
    if x.dtype is u64:  # in which the length of a range is computed
        return x.op not in ("cast", *_ON_UNSIGNED) or x.args[0].dtype not in (i64, u64)
    known = x.op in ("cast", "select", "mod", "abs", "not", "neg", *_ROUNDINGS) or (
        x.args and x.op in _operations(x.args[0].dtype)
    )
    return x.dtype not in _TYPES or not known


def is_computable(x: Expr) -> bool:
    """Whether the scalar unit can compute `x` from other scalars."""
    return not arrays.is_array(x) and not any(map(lacks, nodes([x])))


def needs_64_bits(x: Expr) -> bool:
    """Whether `x` is an array that no tile can hold. A position fits an i32, since no axis is longer than `EXTENT`."""
    if x.dtype is not i64 or not arrays.is_array(x) or (x.op == "fill" and not x.args[0].free.isdisjoint(AXES)):
        return False
    return arrays.is_source(arrays.unview(x)[0]) or x.lo < i32.low or x.hi > i32.high


class Scalars:
    def __init__(self, writer: Writer, address: Address) -> None:
        self._writer, self._address = writer, address

    def bind(self, var: Expr, name: str) -> None:
        self._writer.known[var] = name

    def __call__(self, x: Expr) -> str:
        """The name of a scalar that reads no memory."""
        if x.value is not None:
            return self._constant(x.value, type_of(x.dtype))
        if x not in self._writer.known:
            if lacks(x):
                hint = "the scalar unit has only arithmetic; compute it on a tile, or pass it in"
                raise unexportable(f"this scalar {x.op} of {x.dtype}", hint)
            self.bind(x, self._compute(x))
        name: str = self._writer.known[x]
        return name

    def _constant(self, value: float, kind: str) -> str:
        if kind == "i1":
            return self._writer.constant("true" if value else "false")
        if kind != "f32":
            return self._writer.constant(f"{int(value)} : {kind}", f"{int(value)}" if kind == "index" else None)
        single = np.float32(const(value, f32).value)
        text = np.format_float_scientific(single, trim="0") if math.isfinite(single) else f"0x{single.view('u4'):08X}"
        return self._writer.constant(f"{text} : f32")

    def typed(self, x: Expr) -> tuple[str, str]:
        """A scalar as the operand of a tile instruction, which is an f32 or an i32; and that type."""
        if x.dtype.is_float:
            return self(x), "f32"
        if x.value is not None:
            return self._constant(const(x.value, i32).value, "i32"), "i32"
        return self._arith("index_cast", self(scalar.cast(x, i64)), kind="index to i32"), "i32"

    def _arith(self, op: str, *operands: str, kind: str) -> str:
        if (text := f"arith.{op} {', '.join(operands)} : {kind}") not in self._writer.known:
            self._writer.known[text] = self._writer.define(text)
        name: str = self._writer.known[text]
        return name

    def _compute(self, x: Expr) -> str:
        if x.op == "poly":
            terms = ([*(x.args[k] for k in at), *[const(scale)] * (scale != 1 or not at)] for at, scale in x.attr[::-1])
            return self._fold("addi", [self._fold("muli", list(map(self, factors))) for factors in terms])
        if other := _rewritten(x):
            return self(other)
        args = list(map(self, x.args))
        if x.op == "cast":
            return self._cast(args[0], x)
        if x.op == "select":
            return self._arith("select", *args, kind=type_of(x.dtype))
        if x.dtype is u64:
            return self._arith(_ON_UNSIGNED[x.op], *args, kind="index")
        if x.op in ("floordiv", "mod") and x.args[0].lo >= 0 and x.args[1].lo >= 0:
            return self._arith("divsi" if x.op == "floordiv" else "remsi", *args, kind="index")
        if x.op == "mod":
            return self._fold("subi", [args[0], self._fold("muli", [self._fold("floordivsi", args), args[1]])])
        dtype = x.args[0].dtype
        return self._wrapped(self._arith(_operations(dtype)[x.op], *args, kind=type_of(dtype)), x.dtype)

    def _fold(self, op: str, names: list[str]) -> str:
        return functools.reduce(lambda a, b: self._arith(op, a, b, kind="index"), names)

    def _wrapped(self, name: str, dtype: DType) -> str:
        if dtype not in (i8, i16, i32):
            return name
        return self._arith(
            "index_cast", self._arith("index_cast", name, kind=f"index to {dtype}"), kind=f"{dtype} to index"
        )

    def _cast(self, name: str, x: Expr) -> str:
        (source,) = x.args
        if source.dtype.is_float and not x.dtype.is_float:
            return self._arith("index_cast", self._arith("fptosi", name, kind="f32 to i64"), kind="i64 to index")
        if x.dtype.is_float and not source.dtype.is_float:
            return self._arith("sitofp", self._arith("index_cast", name, kind="index to i64"), kind="i64 to f32")
        fits = x.dtype.is_float or (x.dtype.low <= source.lo and source.hi <= x.dtype.high)
        return name if fits else self._wrapped(name, x.dtype)

    def element(self, x: Expr, index: Shape = ()) -> Expr:
        """An element of an array as a plain scalar. What it needs from memory is loaded now."""
        if not arrays.is_array(x):
            return x
        if arrays.is_source(x):
            return self._load(x, index)
        if x.op == "fill":
            return arrays.at(x.args, index)[0]
        if x.op == "view":
            return self.element(x.args[0], arrays.at(x.args[1:], index))
        if x.op == "gather":
            return self.element(x.args[0], self.gathered(x, index))
        if not scalar.is_elementwise(x) and x.op != "poly":
            raise unexportable("this use of an element as a scalar", "store the array in a tensor first")
        return arrays.rebuild(x, tuple(self.element(arg, index if arg.shape else ()) for arg in x.args), ())

    def gathered(self, gather: Expr, index: Shape) -> Shape:
        """Where a gather reads its source. An index that is out of range takes the nearest one that is not."""
        source, indices = gather.args
        position = scalar.clamp(self.element(indices, index), 0, source.shape[gather.attr] - 1)
        return arrays.replaced(index, gather.attr, position)

    def _load(self, source: Expr, index: Shape) -> Expr:
        if (dtype := source.dtype) not in (*_TYPES, f16, bf16) or dtype is f64:
            raise unexportable(f"a scalar that is read from a tensor of {dtype}", "tg.cast the tensor first")
        (pointer, offset), kind = self._address(source, index), spelled(dtype)
        name = self._writer.define(f"pto.load {pointer}[{self(offset)}] : {pointer_type(dtype)}, index -> {kind}")
        if dtype is not f32:
            name = self._arith(
                "extf" if dtype.is_float else "index_cast",
                name,
                kind=f"{kind} to {type_of(i8 if dtype is bool_ else dtype)}",
            )
        self.bind(var := Var("element", i8 if dtype is bool_ else dtype), name)
        return scalar.cast(var, dtype)

    def store(self, value: Expr, source: Expr, index: Shape) -> None:
        """Writes an element of an i64 tensor, which no tile can hold."""
        name = self._arith("index_cast", self(value), kind="index to i64")
        pointer, offset = self._address(source, index)
        self._writer.emit(f"pto.store {name}, {pointer}[{self(offset)}] : {pointer_type(i64)}, index, i64")

    @contextlib.contextmanager
    def loop(self, count: Expr, is_shared: bool = False) -> Iterator[Expr]:
        """Gives each number below `count`. If `is_shared`, the blocks take turns, however many there are."""
        if count.value == 1 and not is_shared:
            yield ZERO
            return
        start, step = self(ZERO), self(ONE)
        if is_shared:
            numbers = (self._writer.define(f"pto.get_block_{what}") for what in ("idx", "num"))
            start, step = (self._arith("index_cast", name, kind="i64 to index") for name in numbers)
        name, index = self._writer.fresh("i"), index_var("i", count)
        with self._writer.region(f"scf.for {name} = {start} to {self(count)} step {step}"):
            self.bind(index, name)
            yield index if count.hi > 1 else ZERO

    @contextlib.contextmanager
    def grid(self, counts: Sequence[Expr], is_shared: bool = False) -> Iterator[list[Expr]]:
        """Gives each point of a grid."""
        with contextlib.ExitStack() as stack:
            if not is_shared:
                yield [stack.enter_context(self.loop(count)) for count in counts]
                return
            rest, point = stack.enter_context(self.loop(scalar.product(counts), is_shared=True)), list[Expr]()
            for axis, count in reversed(list(enumerate(counts))):
                is_first = all(outer.value == 1 for outer in counts[:axis])
                point.append(index := index_var("i", count) if count.hi > 1 else ZERO)
                if count.hi > 1:
                    self.bind(index, self(rest if is_first else rest % count))
                    rest //= count
            yield point[::-1]

    @contextlib.contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        with contextlib.nullcontext() if condition.value else self._writer.region(f"scf.if {self(condition)}"):
            yield


def span(size: Expr, step: int, number: Expr) -> tuple[Expr, Expr]:
    """The start and the length of one of the pieces into which `step` cuts a size. None of them is empty."""
    is_even = (size % step).value == 0 or step == 1
    return number * step, const(step) if is_even else scalar.clamp(size - number * step, 1, step)
