"""Register vectors on x86-64 and AArch64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tegula.ir import loops, scalar
from tegula.ir.expr import Expr, const
from tegula.targets.llvm import casts, mathematics_library
from tegula.targets.llvm.function import Value
from tegula.targets.llvm.operations import element_type
from tegula.targets.llvm.statements import Statements
from tegula.types.dtypes import DType, bf16, f16, f32, i8, i16, i32, integer


def elements(vector: Value) -> int:
    return int(vector.type[1:].split()[0])


class Vectors(Statements):
    """LLVM splits a wide vector into registers by itself, except for the processor's own intrinsics."""

    declarations: dict[str, None]

    @property
    def is_arm(self) -> bool:
        return self.machine.triple.startswith(("aarch64", "arm64"))

    def _constants(self, numbers: Sequence[float], dtype: DType) -> Value:
        lanes = ", ".join(str(self.value(const(number, dtype))) for number in numbers)
        return Value(self.type(dtype, len(numbers)), f"<{lanes}>")

    def _ramp(self, expr: Expr) -> Value:
        return self._constants(range(loops.lanes(expr)), expr.dtype)

    def shuffled(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        return self.pure(f"<{len(order)} x {a.type.split()[-1]}", f"shufflevector {a}, {b}, {mask}", a, b)

    def _shuffle(self, expr: Expr) -> Value:
        return self.shuffled(self.value(expr.args[0]), self.value(expr.args[1]), expr.attr)

    def _fold(self, expr: Expr) -> Value | Expr:
        (x,) = expr.args
        while (lanes := loops.lanes(x)) > max(loops.lanes(expr), 1):
            low, high = (loops.shuffle(x, x, range(at, at + lanes // 2)) for at in (0, lanes // 2))
            x = scalar.apply(expr.attr, low, high)
        return x if expr.shape else self._lane(self.value(x), 0, expr.dtype)

    def _lane(self, x: Value, lane: int, dtype: DType) -> Value:
        return self.pure(element_type(dtype), f"extractelement {x}, i32 {lane}", x)

    def _registers(self, x: Value, lanes: int, step: int) -> list[Value]:
        return [x] if lanes == step else [self.shuffled(x, x, range(at, at + step)) for at in range(0, lanes, step)]

    def _joined(self, parts: list[Value]) -> Value:
        while len(parts) > 1:
            parts = [self.shuffled(a, b, range(2 * elements(a))) for a, b in zip(parts[::2], parts[1::2])]
        return parts[0]

    def _by_register(self, expr: Expr, step: int, write: Callable[..., Value]) -> Value:
        """Applies `write` to `step` lanes of the operands at a time."""
        columns = [self._registers(x, loops.lanes(expr), step) for x in self.operands(expr)]
        return self._joined(list(map(write, *columns)))

    def _scalef(self, expr: Expr) -> Value:
        step, letter = min(512 // expr.dtype.bits, loops.lanes(expr)), "s" if expr.dtype is f32 else "d"
        bits = step * expr.dtype.bits
        rest = [Value(f"i{max(step, 8)}", "-1"), *[Value("i32", "4")] * (bits == 512)]
        name = f"llvm.x86.avx512.mask.scalef.p{letter}.{bits}"
        return self._by_register(expr, step, lambda x, n: self.call(x.type, name, x, n, x, *rest))

    def _picked(self, register: Value, places: Expr) -> Value:
        """The lanes of a register of integers that the low bits of each of `places` name."""
        letter = {16: "h", 32: "s", 64: "d"}[places.dtype.bits]
        name = f"llvm.x86.avx512.permvar.{letter}i.512" if self.machine.lanes == 16 else "llvm.x86.avx2.permd"
        parts = self._registers(self.value(places), loops.lanes(places), elements(register))
        return self._joined([self.call(register.type, name, register, part) for part in parts])

    def _permute(self, expr: Expr) -> Value:
        return self._picked(self.value(expr.args[0]), expr.args[1])

    def _entry(self, expr: Expr) -> Value:
        table = self.convert("bitcast", self._constants(expr.attr, f32), self.type(i32, 16))
        return self.convert("bitcast", self._picked(table, expr.args[0]), self.type_of(expr))

    def _multiply_add(self, expr: Expr) -> Value | Expr:
        packed, lanes = expr.attr, self.machine.lanes
        if packed is expr.dtype:
            return super()._multiply_add(expr)
        if packed is bf16 and packed not in self.machine.products:
            total, *words = expr.args
            for halves in [word << 16 for word in words], [word & -0x10000 for word in words]:
                total = loops.multiply_add(total, scalar.bitcast(halves[0], f32), scalar.bitcast(halves[1], f32), f32)
            return total
        kind = f"<{lanes * 4 // packed.size} x {'bfloat' if packed is bf16 else element_type(packed)}>"

        def write(total: Value, *words: Value) -> Value:
            a, b = (self.convert("bitcast", word, kind) for word in words)
            if packed is i16:
                name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[lanes]
                return self.instruction("add", total, self.call(total.type, f"llvm.x86.{name}", a, b))
            x86 = f"x86.avx512.vpdpbusd.{32 * lanes}" if packed is i8 else "x86.avx512bf16.dpbf16ps.512"
            arm = "aarch64.neon.sdot" if packed is i8 else "aarch64.neon.bfdot"
            return self.call(total.type, f"llvm.{arm if self.is_arm else x86}", total, a, b)

        return self._by_register(expr, lanes, write)

    def _cast(self, expr: Expr) -> Value | Expr:
        (x,), lanes = expr.args, loops.lanes(expr)
        pair, half = (x.dtype, expr.dtype), self.type(i16, lanes).replace("i16", "half")
        fills_registers = self.machine.lanes == 16 and expr.dtype.bits in (16, 32) and lanes * expr.dtype.bits >= 512
        if fills_registers and (found := casts.tabulated(expr, 512 // expr.dtype.bits)):
            return self._look_up(expr, *found)
        if pair == (f16, f32) and (self.is_arm or self.machine.has("f16c")):
            return self.convert("fpext", self.convert("bitcast", self.value(x), half), self.type_of(expr))
        if pair == (f32, f16) and (self.is_arm or self.machine.has("f16c")):
            return self.convert("bitcast", self.convert("fptrunc", self.value(x), half), self.type_of(expr))
        if pair == (f32, bf16) and lanes >= 16 and self.machine.has("avx512bf16"):
            return self._to_bf16(expr)
        return super()._cast(expr)

    def _look_up(self, expr: Expr, x: Expr, table: Expr) -> Value:
        """A function of four bits, as a permutation of a register of all its results."""
        word = integer(expr.dtype.bits)
        found = self._picked(self.value(scalar.bitcast(table, word)), casts.nibble(x, word))
        return self.convert("bitcast", found, self.type_of(expr))

    def _to_bf16(self, expr: Expr) -> Value:
        """The instruction flushes subnormals, so a vector that has any goes the long way."""
        registers = self._registers(self.value(expr.args[0]), loops.lanes(expr), 16)

        def native() -> list[Value]:
            name, pairs = "llvm.x86.avx512bf16.cvtne", zip(registers[1::2], registers[::2])
            parts = [self.call("<32 x bfloat>", f"{name}2ps2bf16.512", *pair) for pair in pairs]
            rounded = self._joined(parts or [self.call("<16 x bfloat>", f"{name}ps2bf16.512", *registers)])
            return [self.convert("bitcast", rounded, self.type_of(expr))]

        if expr.attr == "flushing":
            return native()[0]
        tests = [self.call("<16 x i1>", "llvm.x86.avx512.fpclass.ps.512", x, Value("i32", "32")) for x in registers]
        subnormal = functools.reduce(functools.partial(self.instruction, "or"), tests)
        return self.branch(self._any(subnormal, 16), lambda: [self._general_cast(expr)], native, rare=True)[0]

    def _general_cast(self, expr: Expr) -> Value:
        made = super()._cast(expr)
        return self.value(made) if isinstance(made, Expr) else made

    def _any(self, mask: Value, lanes: int) -> Value:
        if not lanes:
            return mask
        return self.instruction("icmp ne", self.convert("bitcast", mask, f"i{lanes}"), Value("", "0"), "i1")

    def _rarely(self, expr: Expr) -> Value:
        condition, _, usual = expr.args
        lanes = loops.lanes(expr)
        fast, needed = self.value(usual, lanes), self._any(self.value(condition), loops.lanes(condition))
        return self.branch(needed, lambda: [self.value(scalar.select(*expr.args), lanes)], lambda: [fast], rare=True)[0]

    def by_library(self, expr: Expr) -> Value:
        """The expansions beat a call for each lane, given the fused multiply-add that they are built on."""
        if expr.shape and (self.is_arm or self.machine.has("fma")):
            return self.value(mathematics_library.expand(expr), loops.lanes(expr))
        kind, operands, lanes = element_type(expr.dtype), self.operands(expr), loops.lanes(expr)
        name = expr.op + "f" * (expr.dtype is f32)
        self.declarations[f"declare {kind} @{name}({', '.join([kind] * len(operands))})"] = None
        if not lanes:
            return self.call(kind, name, *operands)
        result = Value(self.type_of(expr), "poison")
        for lane in range(lanes):
            value = self.call(kind, name, *(self._lane(x, lane, expr.dtype) for x in operands))
            result = self.pure(result.type, f"insertelement {result}, {value}, i32 {lane}", result, value)
        return result
