"""What the schedule needs to know about a processor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tegula.types.dtypes import DType

TURNED_ROWS = 128  # up to which the left operand of a product may be packed in place of a larger right one
FEW_COLUMNS = 4  # up to which a product is computed transposed, as one with few rows


class Product(NamedTuple):
    """A multiply-accumulate instruction: each accumulator lane adds up `group` products of `packed` elements.

    If it is `biased`, its left operand is unsigned, and 128 is added to the signed values that go there.
    """

    packed: DType
    group: int
    biased: bool = False


@dataclass(frozen=True)
class Machine:
    """A processor, as LLVM names it and as the schedule sees it."""

    triple: str
    cpu: str
    features: str
    lanes: int  # 32-bit lanes of a register
    registers: int
    products: Mapping[DType, Product]  # by operand dtype; the others widen to their accumulator's
    cores: int  # of the machine, and not of the pool: tile sizes, and so results, must not depend on the thread count
    unroll: int = 4  # registers that a sweep works on at a time
    skinny: int = 32  # rows up to which a product streams its right operand, instead of packing it
    sorted_at_once: int = 1 << 16  # keys of a row that one block sorts; a multiple of 64
    scanned_at_once: int = 1 << 14  # elements of a row that one block scans or scatters, where rows are few
    cheap_atomics: bool = False  # whether an atomic update costs little more than a plain one

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def has_masks(self, dtype: DType) -> bool:
        """Whether one instruction loads or stores just some lanes of a CPU's register."""
        return self.lanes == 16 or (self.lanes == 8 and dtype.bits >= 32)

    def has_masked_stores(self, dtype: DType) -> bool:
        """Whether such a store beats a few plain ones. Before AVX-512, AMD's cores run it from microcode."""
        return self.has_masks(dtype) and (self.lanes == 16 or not self.cpu.startswith("znver"))

    def lanes_of(self, dtype: DType) -> int:
        """The lanes of a register of a 32-bit or 64-bit type."""
        return self.lanes * 32 // dtype.bits

    @property
    def atomic_bytes(self) -> int:
        """The most that one compare-and-swap takes."""
        return 16 if self.has("cx16") else 8

    def whole_lanes(self, size: int) -> int:
        """The lanes of a vector of elements of `size` bytes. Narrow ones fill a register."""
        return self.lanes * max(4 // size, 1)

    def masked_lanes(self, size: int) -> int:
        """The same for the end of a row, where narrow ones fill a register only if bytes have masks."""
        return self.whole_lanes(size) if self.has("avx512bw") else self.lanes

    def product(self, dtype: DType) -> Product:
        return self.products.get(dtype, Product(dtype.accumulator, 1))
