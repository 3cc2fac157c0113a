"""FP8 weights, in e4m3, with a scale for each row or for each block of a row.

Hopper's tensor cores multiply the first kind as it is, by activations that are also FP8.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tir_kernels.formats.base import DUMMY_STD, Array, Expr, WeightFormat
from tir_kernels.formats.grouped import CudaIntegers
from tir_kernels.formats.plain import PANEL, num_panels
from tir_kernels.formats.quantized import Quantized, Rows
from tir_kernels.formats.rounding import inverse, require_finite, to_16_bits
from tir_kernels.layout import Index

E4M3 = "float8_e4m3fn"
LARGEST = 448.0
BLOCK_INPUTS = 128  # that share a scale, as in checkpoints with a scale for each block
VALUE_UNITS = BLOCK_INPUTS * PANEL // 2
HALF_FACTOR = 256.0
"""Put at the top of a float16's fields, an e4m3's bits stand for its value over this."""
HALF_MASK = 0xBF80
DUMMY_LEVEL_STD = LARGEST / 8
DUMMY_SCALE = DUMMY_STD / DUMMY_LEVEL_STD

ROW_SCALED, BLOCK_SCALED = "e4m3", "e4m3_blocks"  # the schemes


def _rounded(values: Array, scales: Array) -> Array:
    return np.clip(values * inverse(scales), -LARGEST, LARGEST).astype(E4M3)


def _checked(values: Rows) -> Quantized:
    """Floats get a scale for each row."""
    if not isinstance(values, Quantized):
        floats = values.astype(np.float32)
        scales = np.abs(floats).max(1, keepdims=True) / LARGEST
        require_finite(scales)
        levels = _rounded(floats, scales)
        return Quantized(scheme=ROW_SCALED, levels=levels, scales=scales, group=floats.shape[1])
    require_finite(values.scales)
    require_finite(values.levels[values.levels.view(np.uint8) & 0x7F == 0x7F].astype(np.float32))
    return values


def _level(unit: Expr, field: Expr) -> Expr:
    """Of the low or the high byte of a unit, over HALF_FACTOR."""
    from tvm import tirx

    at_top = unit.astype("int32") << (24 - 8 * field).astype("int32")
    half = tirx.reinterpret("float16", (at_top >> 17 & HALF_MASK).astype("uint16"))
    return half.astype("float32")


def _float32(low: Expr, high: Expr) -> Expr:
    from tvm import tirx

    return tirx.reinterpret("float32", low.astype("int32") | high.astype("int32") << 16)


def _dummy_unit(index: Expr, normal: Callable[[Expr], Expr], is_levels: Expr, scale: Expr) -> Expr:
    from tvm import tirx

    def code(counter: Expr) -> Expr:
        half = (normal(counter) * (DUMMY_LEVEL_STD / HALF_FACTOR)).astype("float16")
        bits = tirx.reinterpret("uint16", half).astype("int32") + 0x40  # rounds to nearest
        return bits >> 8 & 0x80 | bits >> 7 & 0x7F

    pair = code(2 * index) | code(2 * index + 1) << 8
    return tirx.Select(is_levels, pair, scale).astype("uint16")


def _dummy_scale_half(index: Expr) -> Expr:
    from tvm import tirx

    low, high = np.array([DUMMY_SCALE], np.float32).view(np.uint16).tolist()
    return tirx.Select(index % 2 == 0, low, high)


class Float8Panels(WeightFormat):
    """`[panels, blocks, units]`, in 16-bit units.

    A block has the bytes `[BLOCK_INPUTS, PANEL]`, and then a float32 scale for each row. A scale
    for a whole row or tensor is repeated.
    """

    name = "panels-e4m3"
    version = 1
    scheme = ROW_SCALED
    bits = 8
    gate_panel = PANEL

    @property
    def shape(self) -> tuple[int, ...]:
        num_blocks = math.ceil(self.in_features / BLOCK_INPUTS)
        return num_panels(self.out_features), num_blocks, VALUE_UNITS + 2 * PANEL

    @property
    def storage_dtype(self) -> str:
        return "uint16"

    def pack(self, stored: Array, rows: Array, values: Rows) -> None:
        quantized = _checked(values).regrouped(BLOCK_INPUTS, self.shape[1] * BLOCK_INPUTS)
        codes = quantized.levels.view(np.uint8)
        panels, lanes = np.divmod(rows, PANEL)
        all_codes = stored[..., :VALUE_UNITS].view(np.uint8).reshape(*self.shape[:2], -1, PANEL)
        all_codes[panels, ..., lanes] = codes.reshape(len(rows), -1, BLOCK_INPUTS)
        stored[..., VALUE_UNITS:].view(np.float32)[panels, :, lanes] = quantized.scales

    def unpack(self, stored: Any, row: Expr, column: Expr) -> Expr:
        def unit(number: Expr) -> Expr:
            return stored[row // PANEL, column // BLOCK_INPUTS, number]

        lane = row % PANEL
        level = _level(unit((column % BLOCK_INPUTS * PANEL + lane) // 2), lane % 2)
        scale = _float32(unit(VALUE_UNITS + 2 * lane), unit(VALUE_UNITS + 2 * lane + 1))
        return level * HALF_FACTOR * scale

    def dummy(self, index: Expr, normal: Callable[[Expr], Expr]) -> Expr:
        is_levels = index % self.shape[2] < VALUE_UNITS
        return _dummy_unit(index, normal, is_levels, _dummy_scale_half(index))


class Float8BlockPanels(Float8Panels):
    name = "panels-e4m3-blocks"
    scheme = BLOCK_SCALED


class CudaFloat8Rows(WeightFormat):
    """Rows of bytes, padded to whole blocks. Further rows hold a float32 scale for each."""

    name = "cuda-e4m3"
    version = 1
    scheme = ROW_SCALED
    bits = 8
    # As in `CudaIntegers`, for the kernels that widen both.
    block_inputs = CudaIntegers.block_inputs
    block_units = block_inputs // 2
    fields = 2

    @property
    def padded_in_features(self) -> int:
        return math.ceil(self.in_features / self.block_inputs) * self.block_inputs

    @property
    def shape(self) -> tuple[int, ...]:
        width = self.padded_in_features
        return self.out_features + math.ceil(4 * self.out_features / width), width // 2

    @property
    def storage_dtype(self) -> str:
        return "uint16"

    @property
    def dummy_name(self) -> str:
        return f"{super().dummy_name}_{self.out_features}_{self.in_features}"

    def locate(self, row: Index, column: Index) -> tuple[Index, Index]:
        """The unit of its block that holds a weight, and the byte in that unit."""
        return column % self.block_inputs // 2, column % 2

    def locate_scale(self, row: Index) -> tuple[Index, Index]:
        """The row and the first unit of the stored tensor."""
        return self.out_features + 2 * row // self.shape[1], 2 * row % self.shape[1]

    def pack(self, stored: Array, rows: Array, values: Rows) -> None:
        quantized = _checked(values)
        stored.view(np.uint8)[rows, : self.in_features] = quantized.levels.view(np.uint8)
        stored[self.out_features :].view(np.float32).ravel()[rows] = quantized.scales.squeeze(1)

    def unpack(self, stored: Any, row: Expr, column: Expr) -> Expr:
        scale_row, unit = self.locate_scale(row)
        scale = _float32(stored[scale_row, unit], stored[scale_row, unit + 1])
        return _level(stored[row, column // 2], column % 2) * HALF_FACTOR * scale

    def dummy(self, index: Expr, normal: Callable[[Expr], Expr]) -> Expr:
        is_levels = index < self.out_features * self.shape[1]
        return _dummy_unit(index, normal, is_levels, _dummy_scale_half(index))


class CudaFloat8Blocks(CudaIntegers):
    """Laid out as 8-bit integers are. A scale is stored times HALF_FACTOR, to suit float16."""

    name = "cuda-e4m3-blocks"
    version = 1
    scheme = BLOCK_SCALED
    bits = 8

    def pack(self, stored: Array, rows: Array, values: Rows) -> None:
        is_kept = isinstance(values, Quantized)
        super().pack(stored, rows, _checked(values) * HALF_FACTOR if is_kept else values)

    def _round(self, groups: Array) -> tuple[Array, ...]:
        scales = np.abs(groups).max(0) * (HALF_FACTOR / LARGEST)
        scales = to_16_bits(scales, self.scale_dtype).astype(np.float32)
        return _rounded(groups * HALF_FACTOR, scales), scales

    def _level(self, units: Callable[[Expr], Expr], row: Expr, column: Expr) -> Expr:
        unit, field = self.locate(row, column)
        return _level(units(unit), field)

    def dummy(self, index: Expr, normal: Callable[[Expr], Expr]) -> Expr:
        scale = np.array(DUMMY_SCALE * HALF_FACTOR, self.scale_dtype).view(np.uint16)
        return _dummy_unit(index, normal, index % self.block_units < self.field_units, int(scale))


CudaQuantized = CudaIntegers | CudaFloat8Rows
"""The formats that CUDA's kernels can widen to 16 bits."""
