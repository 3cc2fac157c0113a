"""Levels that are no plain field of a unit: 5 and 6 bits, and 4-bit floats.

Each is stored as an unsigned code, whose low 4 bits lie where a 4-bit integer's would.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from tir_kernels.formats import rounding
from tir_kernels.formats.base import DUMMY_STD, Array, Expr
from tir_kernels.formats.grouped import GROUP, CpuIntegers, CudaIntegers, GroupedIntegers
from tir_kernels.formats.quantized import Quantized
from tir_kernels.layout import Index


def look_up(table: tuple[int, ...], index: Expr) -> Expr:
    """`table[index]` in TIR, with no memory access."""
    from tvm import tirx

    chosen: Any = 0
    for number, value in enumerate(table):
        chosen = tirx.Select(index == number, value, chosen)
    return chosen


class Codes(GroupedIntegers):
    """After a block's scales and offsets come words with the codes' higher bits.

    Masking a word of nibbles gives the codes of 4 inputs, one in each byte, so 32 inputs take 8
    such steps. The higher bits of a code lie in the same byte of their word, step after step.
    """

    table: ClassVar[tuple[int, ...] | None] = None
    """Each code's level. Without one, a code is its level + `center`."""
    code_std: ClassVar[float]
    """Of the levels of random codes."""

    @property
    def field_bits(self) -> int:
        return 4

    @property
    def high_bits(self) -> int:
        return self.bits - 4

    @property
    def high_units(self) -> int:
        """Where a block's higher bits start."""
        return super().block_units

    @property
    def block_units(self) -> int:
        return self.high_units + self.high_bits * self.panel * self.block_inputs // 16

    def locate_high(self, row: Index, column: Index) -> tuple[Index, Index]:
        """The unit of its block that holds a code's higher bits, and their shift in that unit."""
        field = self.locate(row, column)[1]
        bit = (column % self.block_inputs // 8 * 2 + field % 2) * self.high_bits
        unit = self.high_units + 2 * (bit // 8 * self.panel + row % self.panel) + column % 2
        return unit, field // 2 * 8 + bit % 8

    def _codes(self, levels: Array) -> Array:
        if self.table is None:
            return (levels + self.center).view(np.uint8)
        order = np.argsort(self.table, kind="stable")
        return order[np.searchsorted(self.table, levels, sorter=order)].astype(np.uint8)

    def _sections(self, quantized: Quantized) -> Iterator[tuple[int, Array]]:
        yield from super()._sections(quantized)
        if self.high_bits:
            high = (self._codes(quantized.levels) >> 4).reshape(len(quantized), -1, GROUP)
            units, shifts = self.locate_high(0, np.arange(GROUP))
            shifted = high.astype(np.uint32) << (units % 2 * 16 + shifts).astype(np.uint32)
            owners = (units - self.high_units) // (2 * self.panel)
            words = [
                shifted[..., owners == i].sum(-1, dtype=np.uint32) for i in range(self.high_bits)
            ]
            yield self.high_units, np.stack(words, -1)

    def _level(self, units: Callable[[Expr], Expr], row: Expr, column: Expr) -> Expr:
        code = super()._level(units, row, column) & 15
        if self.high_bits:
            unit, shift = self.locate_high(row, column)
            high = units(unit).astype("int32") >> shift.astype("int32")
            code |= (high & 2**self.high_bits - 1) << 4
        return code - self.center if self.table is None else look_up(self.table, code)

    def dummy(self, index: Expr, normal: Callable[[Expr], Expr]) -> Expr:
        """The codes are uniform."""
        from tvm import tirx

        scale = DUMMY_STD / self.code_std
        numbers = np.array([scale, scale / 2], self.scale_dtype).view(np.uint16).tolist()
        unit = index % self.block_units
        bits = (normal(index) * 2**20).astype("int32") & 0xFFFF
        is_number = tirx.all(unit >= self.field_units, unit < self.high_units)
        number = tirx.Select(unit < self.offset_units, *numbers)
        if not self.has_offsets:  # the levels' mean is below 0, so the scales' signs alternate
            number |= (unit % 2).astype("int32") << 15
        return tirx.Select(is_number, number, bits).astype("uint16")


class FiveBits(Codes):
    """As GGUF's Q5_0."""

    scheme = "int5"
    bits = 5
    code_std = 9.23


class FiveBitsWithOffsets(FiveBits):
    """As GGUF's Q5_K."""

    scheme = "int5_offsets"
    has_offsets = True


class SixBits(Codes):
    """As GGUF's Q6_K."""

    scheme = "int6"
    bits = 6
    group = 16
    code_std = 18.5


class FourBitFloats(Codes):
    """As NVFP4. The levels are twice the values of e2m1, which makes them integers."""

    table: ClassVar[tuple[int, ...]]
    scheme = "e2m1"
    bits = 4
    group = 16
    code_std = 5.85

    @property
    def center(self) -> int:
        return max(self.table)

    def _round(self, groups: Array) -> tuple[Array, ...]:
        return rounding.to_table(groups, tuple(sorted(self.table)), self.scale_dtype)


class Int5(FiveBits, CpuIntegers):
    name = "panels-int5"
    version = 1


class Int5WithOffsets(FiveBitsWithOffsets, CpuIntegers):
    name = "panels-int5-offsets"
    version = 1


class Int6(SixBits, CpuIntegers):
    name = "panels-int6"
    version = 1


class Float4(FourBitFloats, CpuIntegers):
    name = "panels-e2m1"
    version = 1
    table = (-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12)


class CudaInt5(FiveBits, CudaIntegers):
    name = "cuda-int5"
    version = 1


class CudaInt5WithOffsets(FiveBitsWithOffsets, CudaIntegers):
    name = "cuda-int5-offsets"
    version = 1


class CudaInt6(SixBits, CudaIntegers):
    name = "cuda-int6"
    version = 1


class CudaFloat4(FourBitFloats, CudaIntegers):
    """A code is e2m1's own bits, so a shift makes a wider float of it."""

    name = "cuda-e2m1"
    version = 1
    table = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
