"""The loop IR's expressions as LLVM instructions: what every processor shares."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from tegula.ir import loops, scalar, semantics
from tegula.ir.expr import Expr, const, node
from tegula.schedule.machine import Machine
from tegula.targets.llvm import casts, mathematics
from tegula.targets.llvm.function import FunctionText, Value
from tegula.types.dtypes import DType, bool_, f32, f64, i64, integer

_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "and": "and", "or": "or", "xor": "xor"}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven"}
_INTRINSICS |= {"fma": "fma", "copysign": "copysign"}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def element_type(dtype: DType) -> str:
    """The narrow floats are held as their bits."""
    return "float" if dtype is f32 else "double" if dtype is f64 else "i1" if dtype is bool_ else f"i{dtype.bits}"


def literal(value: float, dtype: DType) -> str:
    if dtype in (f32, f64):
        return f"0x{struct.pack('>d', value).hex().upper()}"
    if dtype.is_float:
        return str(np.array(value, dtype.numpy).view(f"i{dtype.size}"))
    return str(bool(value)).lower() if dtype is bool_ else str(value)


class Operations(FunctionText):
    """A method `_op` writes each operation that is more than one plain instruction."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.trusts_bounds = True  # a guard is evaluated before the bounds that it establishes hold

    def width(self, lanes: int) -> int:
        """The elements of the LLVM vector that holds so many lanes; 0 for an LLVM scalar."""
        return lanes

    def type(self, dtype: DType, lanes: int = 0) -> str:
        return f"<{width} x {element_type(dtype)}>" if (width := self.width(lanes)) else element_type(dtype)

    def type_of(self, expr: Expr) -> str:
        return self.type(expr.dtype, loops.lanes(expr))

    def bind(self, var: Expr, value: Value) -> None:
        self.scopes[-1].known[var] = value

    def value(self, expr: Expr, lanes: int = 0) -> Value:
        """The value of an expression; with `lanes`, a scalar is spread over them."""
        if lanes and not expr.shape:
            return self.spread(self.value(expr), expr.dtype, lanes)
        if expr.op == "const":
            return Value(element_type(expr.dtype), literal(expr.value, expr.dtype))
        if (value := self.recall(expr)) is None:
            made = getattr(self, f"_{expr.op}", self._elementwise)(expr)
            value = self.value(made, loops.lanes(expr)) if isinstance(made, Expr) else made
            self.scopes[value.depth].known[expr] = value
        return value

    def operands(self, expr: Expr) -> list[Value]:
        return [self.value(arg, loops.lanes(expr)) for arg in expr.args]

    def opaque(self, value: Value, like: Expr) -> Expr:
        """A value that has been written, as an expression to build on."""
        expr = node("written", (), like.dtype, like.shape, value)
        self.scopes[value.depth].known[expr] = value
        return expr

    def spread(self, x: Value, dtype: DType, lanes: int) -> Value:
        kind = self.type(dtype, lanes)
        if kind == x.type:
            return x
        if not x.name.startswith("%"):
            return Value(kind, f"splat ({x})")
        one = self.pure(kind, f"insertelement {kind} poison, {x}, i32 0", x)
        return self.pure(kind, f"shufflevector {one}, {kind} poison, <{self.width(lanes)} x i32> zeroinitializer", one)

    def instruction(self, name: str, a: Value, b: Value, result: str = "") -> Value:
        return self.pure(result or a.type, f"{name} {a}, {b.name}", a, b)

    def convert(self, name: str, x: Value, result: str) -> Value:
        return x if x.type == result else self.pure(result, f"{name} {x} to {result}", x)

    def by_library(self, expr: Expr) -> Value:
        """A math function that has no expansion."""
        raise NotImplementedError

    def _elementwise(self, expr: Expr) -> Value | Expr:
        op, dtype = expr.op, expr.args[0].dtype
        if op in semantics.MATH:
            return mathematics.expand(expr, self.machine.has("avx512f") and bool(expr.shape)) or self.by_library(expr)
        operands = self.operands(expr)
        if op in _INTRINSICS:
            return self.call(operands[0].type, f"llvm.{_INTRINSICS[op]}", *operands)
        if op in _BINARY:
            return self.instruction("f" * dtype.is_float + _BINARY[op], operands[0], operands[1])
        sign = "" if op in ("eq", "ne") else "s" if dtype.kind == "i" else "u"
        test = f"fcmp {_FLOAT_TESTS[op]}" if dtype.is_float else f"icmp {sign}{op}"
        return self.instruction(test, operands[0], operands[1], self.type_of(expr))

    def terms(self, expr: Expr) -> list[Value]:
        """Values that add up to an integer: one for each depth of scope, outermost first, and then a constant."""
        if expr.op != "poly":
            return [self.value(expr)]
        products: list[Value] = []
        constant: list[Value] = []
        for factors, scale in expr.attr:
            values = [Value("i64", str(scale))] * (scale != 1 or not factors)
            values += sorted((self.value(expr.args[at]) for at in factors), key=lambda value: value.depth)
            for value in values[1:]:
                values[0] = self.instruction("mul", values[0], value)
            (products if factors else constant).append(values[0])
        sums: dict[int, Value] = {}
        for value in sorted(products, key=lambda value: value.depth):
            sums[value.depth] = self.instruction("add", sums[value.depth], value) if value.depth in sums else value
        return [*sums.values(), *constant]

    def _poly(self, expr: Expr) -> Value:
        total, *rest = self.terms(expr)
        for value in rest:
            total = self.instruction("add", total, value)
        return total

    def _splat(self, expr: Expr) -> Value:
        return self.value(expr.args[0], loops.lanes(expr))

    def _select(self, expr: Expr) -> Value:
        condition = self.value(expr.args[0])
        a, b = (self.value(arg, loops.lanes(expr)) for arg in expr.args[1:])
        hint = "" if expr.shape else ", !unpredictable !{}"  # or LLVM may make a branch of it
        return self.pure(a.type, f"select {condition}, {a}, {b}{hint}", condition, a, b)

    def _rarely(self, expr: Expr) -> Value | Expr:
        return scalar.select(*expr.args)

    def _choose(self, expr: Expr) -> Value | Expr:
        index, chosen, *others = expr.args
        for position, option in enumerate(others, 1):
            chosen = self.opaque(self.value(scalar.select(scalar.eq(index, position), option, chosen)), expr)
        return chosen

    def _neg(self, expr: Expr) -> Value | Expr:
        (x,) = self.operands(expr)
        return self.pure(x.type, f"fneg {x}", x) if expr.dtype.is_float else const(0, expr.dtype) - expr.args[0]

    def _not(self, expr: Expr) -> Expr:
        return expr.args[0] ^ const(-1, expr.dtype)

    def _abs(self, expr: Expr) -> Value:
        (x,) = self.operands(expr)
        if expr.dtype.is_float:
            return self.call(x.type, "llvm.fabs", x)
        return self.call(x.type, "llvm.abs", x, Value("i1", "false")) if expr.dtype.kind == "i" else x

    def _sealed(self, x: Value) -> Value:
        """Hides how an index was computed. LLVM's strength reduction would compute it again inside inner loops."""
        return self.pure(x.type, f"freeze {x}", x) if x.type == "i64" else x

    def _min(self, expr: Expr) -> Value | Expr:
        if not expr.dtype.is_float:
            sign = "s" if expr.dtype.kind == "i" else "u"
            return self._sealed(self.call(self.type_of(expr), f"llvm.{sign}{expr.op}", *self.operands(expr)))
        a, b = expr.args if expr.args[0].value is None else expr.args[::-1]
        plain = scalar.select(b < a if expr.op == "min" else a < b, b, a)  # one instruction, which keeps a NaN in `a`
        return scalar.select(scalar.eq(b, b), plain, b)

    _max = _min

    def _floordiv(self, expr: Expr) -> Value | Expr:
        (a, b), dtype, is_mod = expr.args, expr.dtype, expr.op == "mod"
        if b.op == "const" and b.value > 0 and b.value.bit_count() == 1:
            return a & int(b.value - 1) if is_mod else a >> int(b.value.bit_length() - 1)
        lanes, positive = loops.lanes(expr), b.lo > 0 and (self.trusts_bounds or b.op == "const")
        signed = dtype.kind == "i" and not (positive and a.lo >= 0 and self.trusts_bounds)
        traps = node("eq", (b, const(0, dtype)), bool_, b.shape)
        traps |= node("eq", (b, const(-1, dtype)), bool_, b.shape) if signed else traps
        x, y = self.value(a, lanes), self.value(b if positive else scalar.select(traps, 1, b), lanes)
        if not signed:
            return self._sealed(self.instruction("urem" if is_mod else "udiv", x, y))
        rest, quotient = (self.opaque(self.instruction(name, x, y), expr) for name in ("srem", "sdiv"))
        rounded_up = scalar.ne(rest, 0) & ((rest ^ b) < 0)
        if is_mod:
            return scalar.select(rounded_up, rest + b, rest)
        return scalar.select(scalar.eq(b, -1), -a, quotient - scalar.cast(rounded_up, dtype))

    _mod = _floordiv

    def _shl(self, expr: Expr) -> Value | Expr:
        (x, count), dtype, lanes = expr.args, expr.dtype, loops.lanes(expr)
        name = "shl" if expr.op == "shl" else "ashr" if dtype.kind == "i" else "lshr"
        within = (count >= 0) & (count < dtype.bits)
        shifted = self.instruction(
            name, self.value(x, lanes), self.value(scalar.select(within, count, dtype.bits - 1), lanes)
        )
        return shifted if name == "ashr" else scalar.select(within, self.opaque(shifted, expr), 0)

    _shr = _shl

    def _bitcast(self, expr: Expr) -> Value:
        return self.convert("bitcast", self.value(expr.args[0]), self.type_of(expr))

    _reinterpret = _bitcast

    def _cast(self, expr: Expr) -> Value | Expr:
        if (expanded := casts.expand(expr)) is not None:
            return expanded
        (x,), target, result = expr.args, expr.dtype, self.type_of(expr)
        source, value = x.dtype, self.value(x)
        if target is bool_:
            return scalar.ne(x, 0)
        if target.is_float:
            widens = "fpext" if target is f64 else "fptrunc"
            return self.convert(
                widens if source.is_float else "sitofp" if source.kind == "i" else "uitofp", value, result
            )
        if not source.is_float:
            widens = "sext" if source.kind == "i" else "zext"
            return self.convert("trunc" if target.bits < source.bits else widens, value, result)
        whole = self.opaque(self.convert("fptosi" if target.kind == "i" else "fptoui", value, result), expr)
        low = scalar.select(scalar.eq(x, x), const(target.low, target), 0)
        return scalar.select(x >= float(target.high + 1), target.high, scalar.select(x > float(target.low), whole, low))

    def _multiply_add(self, expr: Expr) -> Value | Expr:
        total, a, b = expr.args
        if not expr.dtype.is_float:
            return total + a * b
        return self.call(self.type_of(expr), "llvm.fmuladd", self.value(a), self.value(b), self.value(total))

    def as_word(self, x: Expr) -> Value:
        """A scalar's bits, widened to 64. An integer keeps its value."""
        return self.value(scalar.cast(scalar.bitcast(x, integer(x.dtype.bits)) if x.dtype.is_float else x, i64))

    def from_word(self, word: Value, dtype: DType) -> Value:
        bits = self.convert("trunc", word, "i1" if dtype is bool_ else f"i{dtype.bits}")
        return self.convert("bitcast", bits, element_type(dtype))

    def pointer(self, base: Value, offsets: Sequence[Value]) -> Value:
        pointer = self.convert("inttoptr", base, "ptr") if base.type != "ptr" else base
        for offset in offsets:
            if offset.name != "0":
                kind = offset.type.replace("i64", "ptr")
                pointer = self.pure(kind, f"getelementptr i8, {pointer}, {offset}", pointer, offset)
        return pointer
