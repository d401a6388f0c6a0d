"""Loads and stores of register vectors on x86-64 and AArch64."""

from __future__ import annotations

from tegula.ir import loops, scalar
from tegula.ir.expr import Expr, const
from tegula.schedule import copies, streaming
from tegula.schedule.layout import FEW
from tegula.targets.cpu.vectors import Vectors, elements
from tegula.targets.llvm.function import Value
from tegula.types.dtypes import DType, bool_, i32, u8

_AHEAD = 2048  # bytes


class Accesses(Vectors):
    def _mask(self, lanes: int, count: Expr | None) -> Value:
        if count is not None and count.shape:
            return self.value(count, lanes)
        if count is not None and self.machine.lanes == 16 and self.machine.has("bmi2"):
            bits = self.call("i64", "llvm.x86.bmi.bzhi.64", Value("i64", "-1"), self.value(count))
            return self.convert("bitcast", self.convert("trunc", bits, f"i{lanes}"), self.type(bool_, lanes))
        return self.value(const(True, bool_) if count is None else loops.ramp(lanes) < scalar.cast(count, i32), lanes)

    def _each_lane(self, dtype: DType, pointers: Value, count: Expr, stage: Value, gathers: bool) -> None:
        """Without masks, a scattered vector that is not whole goes through the stack, element by element."""
        kind, limit, table = f"i{dtype.bits}", self.value(count), self.alloca(8 * elements(pointers))
        self.effect("void", f"store {pointers}, {table}, align 8")

        def step(params: list[Value]) -> tuple[list[Value], Value]:
            entry, near = (
                self.pointer(base, [self.instruction("mul", params[0], Value("i64", str(size)))])
                for base, size in [(table, 8), (stage, dtype.size)]
            )
            far = self.effect("ptr", f"load ptr, {entry}")
            value = self.effect(kind, f"load {kind}, {far if gathers else near}, align 1")
            self.effect("void", f"store {value}, {near if gathers else far}, align 1")
            lane = self.instruction("add", params[0], Value("i64", "1"))
            return [lane], self.instruction("icmp slt", lane, limit, "i1")

        self.loop(self.value(count > 0), [Value("i64", "0")], step)

    def _piece(self, dtype: DType, pointer: Value, count: Expr, size: int) -> tuple[Value, Value]:
        """Part of a dense vector moves as one piece for each bit of `count`. Whether this piece does, and where."""
        count = scalar.maximum(count, 0)
        place = self.pointer(pointer, [self.value((count & -2 * size) * dtype.size)])
        return self.value((count & size) > 0), place

    def _load_pieces(self, dtype: DType, lanes: int, pointer: Value, count: Expr) -> Value:
        """The last and smallest comes first, and each pushes the others up."""
        if lanes == 1:
            return Value(self.type(dtype, 1), "zeroinitializer")
        rest, half = self._load_pieces(dtype, lanes // 2, pointer, count), lanes // 2
        moves, place = self._piece(dtype, pointer, count, half)
        return self.branch(
            moves,
            lambda: [self._joined([self.load(dtype, half, place, None), rest])],
            lambda: [self._joined([rest, Value(rest.type, "zeroinitializer")])],
        )[0]

    def _store_pieces(self, dtype: DType, x: Value, pointer: Value, count: Expr) -> None:
        if half := elements(x) // 2:
            (low, high), (moves, place) = self._registers(x, 2 * half, half), self._piece(dtype, pointer, count, half)

            def stored() -> list[Value]:
                self.effect("void", f"store {low}, {place}, align 1")
                return [high]

            self._store_pieces(dtype, self.branch(moves, stored, lambda: [low])[0], pointer, count)

    def load(self, dtype: DType, lanes: int, pointer: Value, count: Expr | None) -> Value:
        kind, scattered = self.type(dtype, lanes), pointer.type != "ptr"
        if count is None and not scattered:
            return self.effect(kind, f"load {kind}, {pointer}, align 1")
        if count is None or count.shape or (self.machine.has_masks(dtype) and (dtype.bits >= 32 or not scattered)):
            operands = f"{pointer.type} align 1 {pointer.name}, {self._mask(lanes, count)}, {kind} zeroinitializer"
            return self.effect(kind, f"call {kind} @llvm.masked.{'gather' if scattered else 'load'}({operands})")

        def part() -> list[Value]:
            if not scattered:
                return [self._load_pieces(dtype, lanes, pointer, count)]
            stage = self.alloca(lanes * dtype.size)
            self.effect("void", f"store {kind} zeroinitializer, {stage}")
            self._each_lane(dtype, pointer, count, stage, gathers=True)
            return [self.load(dtype, lanes, stage, None)]

        return self.branch(self.value(count < lanes), part, lambda: [self.load(dtype, lanes, pointer, None)])[0]

    def store(self, value: Expr, pointer: Value, count: Expr | None) -> None:
        x, dtype, lanes, scattered = self.value(value), value.dtype, loops.lanes(value), pointer.type != "ptr"

        if count is None and not scattered:
            self.effect("void", f"store {x}, {pointer}, align 1")
        elif count is None or (self.machine.has_masked_stores(dtype) and not scattered):
            operands = f"{x}, {pointer.type} align 1 {pointer.name}, {self._mask(lanes, count)}"
            self.effect("void", f"call void @llvm.masked.{'scatter' if scattered else 'store'}({operands})")
        else:

            def part() -> None:
                if scattered:
                    self.store(value, stage := self.alloca(lanes * dtype.size), None)
                    self._each_lane(dtype, pointer, count, stage, gathers=False)
                else:
                    self._store_pieces(dtype, x, pointer, count)

            self.branch(self.value(count < lanes), part, lambda: self.store(value, pointer, None))

    def _pieces(self, stmt: streaming.OrderedRead | streaming.OrderedWrite, x: Expr) -> tuple[int, list[Value]]:
        """The lanes of `x` that a piece holds, and the address of each piece."""
        size, pointer = min(4 * self.machine.lanes, stmt.piece), self.address(stmt.base, stmt.offset)
        offsets = range(0, loops.lanes(x) * x.dtype.size, size)
        return size // x.dtype.size, [self.pointer(pointer, [Value("i64", str(offset))]) for offset in offsets]

    def _store_in_order(self, stmt: streaming.OrderedWrite, options: str) -> None:
        lanes, places = self._pieces(stmt, stmt.value)
        for part, at in zip(self._registers(self.value(stmt.value), loops.lanes(stmt.value), lanes), places):
            self.effect("void", f"store volatile {part}, {at}, {options}")

    def OrderedRead(self, stmt: streaming.OrderedRead) -> None:
        lanes, places = self._pieces(stmt, stmt.var)
        kind = self.type(stmt.var.dtype, lanes)
        self.bind(stmt.var, self._joined([self.effect(kind, f"load volatile {kind}, {at}, align 1") for at in places]))

    def Stream(self, stmt: streaming.Stream) -> None:
        self._store_in_order(stmt, f"align {4 * self.machine.lanes}, !nontemporal !{{i32 1}}")

    def OrderedWrite(self, stmt: streaming.OrderedWrite) -> None:
        self._store_in_order(stmt, "align 1")

    def Copy(self, stmt: copies.Copy) -> None:
        target, source = (self.address(x, const(0)) for x in (stmt.target, stmt.source))
        self.effect("void", f"call void @llvm.memcpy({target}, {source}, {self.value(stmt.size)}, i1 false)")

    def Spread(self, stmt: loops.Spread) -> None:
        """Masked stores where the lanes are near each other, and otherwise single ones: a scatter is slower."""
        value = scalar.cast(stmt.value, u8) if stmt.value.dtype is bool_ else stmt.value
        x, dtype, lanes = self.value(value), value.dtype, loops.lanes(value)
        step, rest = divmod(stmt.step.value or 0, dtype.size)
        if rest or not 0 < abs(step) <= FEW or not (self.machine.has_masked_stores(dtype) or step == -1):
            for lane in range(lanes):
                pointer = self.address(stmt.base, stmt.offset + stmt.step * lane)
                self.effect("void", f"store {self._lane(x, lane, dtype)}, {pointer}, align 1")
            return
        owners = {lane * step: lane for lane in range(lanes)}
        for start in range(min(owners), max(owners) + 1, lanes):
            places = range(start, start + lanes)
            part = self.shuffled(x, x, [owners.get(place, 0) for place in places])
            mask = f"<{lanes} x i1> <{', '.join(f'i1 {int(place in owners)}' for place in places)}>"
            pointer = self.address(stmt.base, stmt.offset + start * dtype.size)
            if step > 1:  # a line that is only partly written has to be read
                self.Prefetch(loops.Prefetch(stmt.base, stmt.offset + start * dtype.size + _AHEAD))
            self.effect("void", f"call void @llvm.masked.store({part}, ptr align 1 {pointer.name}, {mask})")

    def Prefetch(self, stmt: loops.Prefetch) -> None:
        pointer = self.address(stmt.base, stmt.offset)
        self.effect("void", f"call void @llvm.prefetch({pointer}, i32 0, i32 3, i32 1)")
