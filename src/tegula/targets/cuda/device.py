"""Every NVIDIA intrinsic that the back end uses. To run a kernel anywhere else, it is enough to define these."""

from __future__ import annotations

from typing import Literal

from tegula.targets.cuda.machines import WARP
from tegula.targets.llvm.function import FunctionText, Value

_ALL_LANES = Value("i32", "-1")


class Device:
    """A block is one warp. All of its lanes must reach each barrier and each shuffle."""

    def __init__(self, text: FunctionText) -> None:
        self._text = text

    def _register(self, name: str) -> Value:
        return self._text.pure("i32", f"call i32 @llvm.nvvm.read.ptx.sreg.{name}()")

    def lane(self) -> Value:
        return self._register("tid.x")

    def block(self) -> Value:
        return self._register("ctaid.x")

    def blocks(self) -> Value:
        return self._register("nctaid.x")

    def barrier(self) -> None:
        """Orders every lane's earlier memory accesses before any lane's later ones."""
        self._text.effect("void", f"call void @llvm.nvvm.bar.warp.sync({_ALL_LANES})")

    def shuffle(self, mode: Literal["idx", "bfly"], x: Value, lane: int) -> Value:
        """The i32 `x` of another lane: of `lane` itself, or with "bfly", of `lane` xor this one."""
        operands = f"{_ALL_LANES}, {x}, i32 {lane}, i32 {WARP - 1}"
        return self._text.pure("i32", f"call i32 @llvm.nvvm.shfl.sync.{mode}.i32({operands})", x)
