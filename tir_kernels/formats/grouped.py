"""Integers of 4 or 8 bits, in groups that share a 16-bit scale, and in some formats an offset.

The index functions take Python ints, NumPy arrays or TIR expressions alike.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from tir_kernels.formats import rounding
from tir_kernels.formats.base import DUMMY_STD, Array, Expr, WeightFormat
from tir_kernels.formats.plain import PANEL, num_panels
from tir_kernels.formats.quantized import Quantized, Rows
from tir_kernels.layout import Index

GROUP = 32
"""In most formats, weights share a scale among this many inputs of a row."""

CACHED_WEIGHTS = 2**16  # packed at a time, so that NumPy's passes stay in the CPU's cache
CACHED_LEVELS = 2**19  # of rows that are quantized already, which take a byte and few passes


class GroupedIntegers(WeightFormat):
    """`[panels, blocks, block_units]`, in 16-bit units.

    A weight is a two's-complement field of a unit, times its group's scale, plus any offset. A
    block holds the fields, the scales and then the offsets of `panel` rows by `block_inputs`
    inputs. Two units make a word, whose even inputs are in the first and odd ones in the second:
    one shift and mask then give the pair that `mma` and `pmaddwd` take.
    """

    bits: ClassVar[int]
    panel: ClassVar[int]
    block_inputs: ClassVar[int]
    group: ClassVar[int] = GROUP
    has_offsets: ClassVar[bool] = False

    @property
    def storage_dtype(self) -> str:
        return "uint16"

    @property
    def scale_dtype(self) -> str:
        return "float16" if self.dtype == "float16" else "bfloat16"

    @property
    def center(self) -> int:
        """What makes the lowest level 0."""
        return 2 ** (self.bits - 1)

    @property
    def field_bits(self) -> int:
        return self.bits

    @property
    def fields(self) -> int:
        """Weights in a unit."""
        return 16 // self.field_bits

    @property
    def num_blocks(self) -> int:
        return math.ceil(self.in_features / self.block_inputs)

    @property
    def padded_in_features(self) -> int:
        return self.num_blocks * self.block_inputs

    @property
    def field_units(self) -> int:
        """Where a block's scales start."""
        return self.panel * self.block_inputs // self.fields

    @property
    def offset_units(self) -> int:
        """Where a block's offsets start."""
        return self.field_units + self.panel * self.block_inputs // self.group

    @property
    def block_units(self) -> int:
        return self.offset_units + self.has_offsets * (self.offset_units - self.field_units)

    def locate(self, row: Index, column: Index) -> tuple[Index, Index]:
        """The unit of its block that holds a weight, and the field in that unit."""
        word = column % self.block_inputs // (2 * self.fields)
        unit = 2 * (word * self.panel + row % self.panel) + column % 2
        return unit, column // 2 % self.fields

    def scale_unit(self, row: Index, column: Index) -> Index:
        group = column % self.block_inputs // self.group
        return self.field_units + group * self.panel + row % self.panel

    def offset_unit(self, row: Index, column: Index) -> Index:
        return self.scale_unit(row, column) + self.offset_units - self.field_units

    def pack(self, stored: Array, rows: Array, values: Rows) -> None:
        count = CACHED_LEVELS if isinstance(values, Quantized) else CACHED_WEIGHTS
        step = max(1, count // self.padded_in_features)
        for start in range(0, len(rows), step):
            piece = values[start : start + step]
            if isinstance(piece, Quantized):
                quantized = piece.regrouped(self.group, self.padded_in_features)
            else:
                quantized = self._quantize(piece)
            panels, lanes = np.divmod(rows[start : start + step], self.panel)
            for first, items in self._sections(quantized):
                items = items.reshape(len(piece), self.num_blocks, -1)
                units = stored[..., first : first + self.panel * items[0, 0].nbytes // 2]
                by_lane = units.view(items.dtype).reshape(*stored.shape[:2], -1, self.panel)
                by_lane[panels, ..., lanes] = items

    def _quantize(self, values: Array) -> Quantized:
        padding = self.padded_in_features - self.in_features
        padded = np.pad(values.astype(np.float32), ((0, 0), (0, padding)))
        levels, scales, *offsets = self._round(padded.reshape(-1, self.group).T.copy())
        return Quantized(
            scheme=self.scheme,
            levels=levels.T.reshape(padded.shape),
            scales=scales.reshape(len(values), -1),
            offsets=offsets[0].reshape(len(values), -1) if offsets else None,
            group=self.group,
        )

    def _round(self, groups: Array) -> tuple[Array, ...]:
        method = rounding.with_offsets if self.has_offsets else rounding.symmetric
        return method(groups, self.bits, self.scale_dtype)

    def _codes(self, levels: Array) -> Array:
        """Bytes whose low bits are the fields."""
        return levels.view(np.uint8)

    def _words(self, levels: Array) -> Array:
        fields = self._codes(levels) & 2**self.field_bits - 1
        fields = fields.reshape(-1, 2 * self.fields)
        words = np.zeros(len(fields), np.uint32)
        for column in range(2 * self.fields):
            unit, field = self.locate(0, column)
            words |= fields[:, column].astype(np.uint32) << 16 * unit + self.field_bits * field
        return words

    def _sections(self, quantized: Quantized) -> Iterator[tuple[int, Array]]:
        """Each section of a block: its first unit, and each row's words or units of it."""
        yield 0, self._words(quantized.levels)
        sections = [(self.field_units, quantized.scales), (self.offset_units, quantized.offsets)]
        for first, numbers in sections:
            if numbers is not None:
                yield first, rounding.to_16_bits(numbers, self.scale_dtype).view(np.uint16)

    def unpack(self, stored: Any, row: Expr, column: Expr) -> Expr:
        def units(number: Expr) -> Expr:
            return stored[row // self.panel, column // self.block_inputs, number]

        level = self._level(units, row, column).astype("float32")
        value = level * self._widen(units(self.scale_unit(row, column)))
        if self.has_offsets:
            value += self._widen(units(self.offset_unit(row, column)))
        return value

    def _level(self, units: Callable[[Expr], Expr], row: Expr, column: Expr) -> Expr:
        unit, field = self.locate(row, column)
        to_top = (32 - self.field_bits * (field + 1)).astype("int32")
        return units(unit).astype("int32") << to_top >> 32 - self.field_bits

    def _widen(self, unit: Expr) -> Expr:
        from tvm import tirx

        if self.scale_dtype == "float16":
            return tirx.reinterpret("float16", unit).astype("float32")
        return tirx.reinterpret("float32", unit.astype("int32") << 16)

    def dummy(self, index: Expr, normal: Callable[[Expr], Expr]) -> Expr:
        from tvm import tirx

        levels = 2 ** (self.bits - 1) - 1  # they cover three standard deviations
        scale = np.array(3 * DUMMY_STD / levels, self.scale_dtype).view(np.uint16)

        def field(number: int) -> Expr:
            level = tirx.floor(normal(index * self.fields + number) * (levels / 3) + 0.5)
            clamped = tirx.max(tirx.min(level.astype("int32"), levels), -levels)
            return (clamped & 2**self.bits - 1) << self.bits * number

        unit = sum(field(number) for number in range(self.fields))
        holds_fields = index % self.block_units < self.field_units
        number = int(scale)
        if self.has_offsets:
            number = tirx.Select(index % self.block_units < self.offset_units, number, 0)
        return tirx.Select(holds_fields, unit, number).astype("uint16")


class CpuIntegers(GroupedIntegers):
    """A block is one group of a panel's rows."""

    panel = PANEL
    block_inputs = GROUP
    gate_panel = PANEL

    @property
    def shape(self) -> tuple[int, ...]:
        return num_panels(self.out_features), self.num_blocks, self.block_units


class CudaIntegers(GroupedIntegers):
    """A block is 256 inputs of one row."""

    panel = 1
    block_inputs = 8 * GROUP

    @property
    def shape(self) -> tuple[int, ...]:
        return self.out_features, self.num_blocks, self.block_units


class CpuInt8(CpuIntegers):
    name = "cpu-int8"
    version = 1
    scheme = "int8"
    bits = 8


class CpuInt4(CpuIntegers):
    name = "cpu-int4"
    version = 1
    scheme = "int4"
    bits = 4


class Int8WithOffsets(CpuIntegers):
    name = "panels-int8-offsets"
    version = 1
    scheme = "int8_offsets"
    bits = 8
    has_offsets = True


class Int4WithOffsets(CpuIntegers):
    name = "panels-int4-offsets"
    version = 1
    scheme = "int4_offsets"
    bits = 4
    has_offsets = True


class CudaInt8(CudaIntegers):
    name = "cuda-int8"
    version = 1
    scheme = "int8"
    bits = 8


class CudaInt4(CudaIntegers):
    name = "cuda-int4"
    version = 1
    scheme = "int4"
    bits = 4


class CudaInt8WithOffsets(CudaIntegers):
    name = "cuda-int8-offsets"
    version = 1
    scheme = "int8_offsets"
    bits = 8
    has_offsets = True


class CudaInt4WithOffsets(CudaIntegers):
    name = "cuda-int4-offsets"
    version = 1
    scheme = "int4_offsets"
    bits = 4
    has_offsets = True
