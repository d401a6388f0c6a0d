"""Register vectors on a warp: each thread holds one lane.

Every thread holds the same value of a scalar, so the loop IR's branches and loops never split a warp.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from tegula.ir import loops, scalar
from tegula.ir.expr import TRUE, Expr, Var, const
from tegula.ir.stmt import Region
from tegula.schedule.machine import Machine
from tegula.targets.cuda.device import Device
from tegula.targets.cuda.machines import WARP
from tegula.targets.llvm import mathematics
from tegula.targets.llvm.function import Value
from tegula.targets.llvm.statements import Statements
from tegula.types.dtypes import DType, f32, i32, i64
from tegula.types.errors import Location, LoweringError

# LLVM aborts the process on an intrinsic that PTX has no instruction for.
_FLOAT_INTRINSICS = "sqrt", "floor", "ceil", "trunc", "roundeven", "fma", "fmuladd", "copysign", "fabs"
_INTRINSICS = {f"llvm.{name}" for name in (*_FLOAT_INTRINSICS, "abs", "smin", "smax", "umin", "umax")}
_SPELLINGS = {"fmod": "% or //"}


def unsupported(what: str, location: Location | None, hint: str = 'use the target "cpu"') -> LoweringError:
    return LoweringError(f"the cuda target does not support {what}", hint, location)


class Warps(Statements):
    """`location` is that of the statement that is being written."""

    def __init__(self, machine: Machine, location: Location | None) -> None:
        super().__init__(machine)
        self.device, self.location = Device(self), location

    def width(self, lanes: int) -> int:
        if lanes not in (0, WARP):
            raise unsupported(f"a register vector of {lanes} lanes", self.location)
        return 0

    def region(self, region: Region, like: Sequence[Expr] = ()) -> list[Value]:
        for stmt in region.body:
            self.location = stmt.location or self.location
            if not hasattr(self, kind := type(stmt).__name__):
                raise unsupported(f"the statement {kind}", self.location)
            getattr(self, kind)(stmt)
        return self._handed(region.yields, like)

    def call(self, result: str, name: str, *operands: Value) -> Value:
        if name not in _INTRINSICS:
            raise unsupported(name, self.location)
        return super().call(result, name, *operands)

    def by_library(self, expr: Expr) -> Value:
        what = f"{_SPELLINGS.get(expr.op, expr.op)} of {expr.dtype}"
        if mathematics.expand(scalar.apply(expr.op, *(Var("x", f32) for _ in expr.args)), False):
            raise unsupported(what, self.location, 'cast to f32, or use the target "cpu"')
        raise unsupported(what, self.location)

    def _ramp(self, expr: Expr) -> Value | Expr:
        if expr.dtype is i32:
            return self.device.lane()
        return scalar.cast(self.opaque(self.device.lane(), loops.ramp(WARP)), expr.dtype)

    def _shuffle(self, expr: Expr) -> Value:
        raise unsupported("a permutation of lanes", self.location)

    def exchanged(self, mode: Literal["idx", "bfly"], x: Value, dtype: DType, lane: int) -> Value:
        """`Device.shuffle` for any dtype."""
        kind, shift = "i1" if x.type == "i1" else f"i{dtype.bits}", Value("i64", "32")
        bits = self.convert("bitcast", x, kind)
        if kind != "i64":
            moved = self.device.shuffle(mode, self.convert("zext", bits, "i32"), lane)
            return self.convert("bitcast", self.convert("trunc", moved, kind), x.type)
        low, high = (
            self.convert("zext", self.device.shuffle(mode, self.convert("trunc", half, "i32"), lane), "i64")
            for half in (bits, self.instruction("lshr", bits, shift))
        )
        return self.convert("bitcast", self.instruction("or", low, self.instruction("shl", high, shift)), x.type)

    def _fold(self, expr: Expr) -> Value:
        """Lanes can end up unequal, as with the maximum of 0.0 and -0.0, so all take the first one's result."""
        (x,), distance = expr.args, WARP
        while distance := distance // 2:
            x = scalar.apply(expr.attr, x, self.opaque(self.exchanged("bfly", self.value(x), x.dtype, distance), x))
        return self.exchanged("idx", self.value(x), x.dtype, 0)

    def in_lanes(
        self,
        count: Expr | None,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = tuple,
    ) -> Sequence[Value]:
        """Only the first `count` lanes run `then`, which must therefore neither shuffle nor wait."""
        active = TRUE if count is None else loops.ramp(WARP) < scalar.cast(count, i32)
        return (then() or ()) if active is TRUE else self.branch(self.value(active), then, otherwise)

    def Read(self, stmt: loops.Read) -> None:
        super().Read(stmt.replace(offset=_own_offset(stmt.offset, stmt.var)))

    def Write(self, stmt: loops.Write) -> None:
        super().Write(stmt.replace(offset=_own_offset(stmt.offset, stmt.value)))

    def Prefetch(self, stmt: loops.Prefetch) -> None:
        """A hint that is meant for a CPU's caches."""

    def load(self, dtype: DType, lanes: int, pointer: Value, count: Expr | None) -> Value:
        kind = self.type(dtype, lanes)
        return self.in_lanes(
            count,
            lambda: [self.effect(kind, f"load {kind}, {pointer}, align {dtype.size}")],
            lambda: [self.value(const(0, dtype))],
        )[0]

    def store(self, value: Expr, pointer: Value, count: Expr | None) -> None:
        """Any lane may have read the old value, and any may read the new one."""
        x = self.value(value)

        def write() -> None:
            self.effect("void", f"store {x}, {pointer}, align {value.dtype.size}")

        self.device.barrier()
        self.in_lanes(count if value.shape else const(1), write)
        self.device.barrier()


def _own_offset(offset: Expr, value: Expr) -> Expr:
    """Where each thread finds its lane of a vector that starts at `offset`."""
    return offset + loops.ramp(WARP, i64) * value.dtype.size if value.shape and not offset.shape else offset
