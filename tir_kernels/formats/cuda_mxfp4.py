"""MXFP4 on CUDA: the file's 4.25 bits a weight, in the order that the tensor cores take them.

A block is 8 rows by 2 groups. For each group it has a word for each lane of a warp, and after all
the words a byte for each group and row: the scale in E8M0. Lane `4 × row + quad` has inputs
`2 × quad` and `2 × quad + 1` of each of the group's four chunks, in its word's low and high unit.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tir_kernels.formats import rounding
from tir_kernels.formats.base import DUMMY_STD, Array, Expr
from tir_kernels.formats.codes import CudaFloat4, FourBitFloats, look_up
from tir_kernels.formats.grouped import GROUP
from tir_kernels.formats.mxfp4 import EXPONENT_BIAS, MXFP4
from tir_kernels.formats.quantized import Quantized

CODE_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13))
"""For each chunk, where a unit has the mantissa, the exponent's two bits and the sign of its code.
The first are their places in a bfloat16, and a shift brings the second or third there."""
MAX_EXPONENT = 192  # of a scale, in E8M0. The kernels need the room above it
MAX_FLOAT16_POWER = 13  # under a larger scale, a weight of 6 would overflow float16


@functools.cache
def _placed_pairs(table: tuple[int, ...]) -> Array:
    """For each chunk and the 16 bits of two levels, their bits of a word."""
    codes = np.zeros(256, np.uint32)
    codes[list(table)] = [table.index(level) for level in table]
    bits = codes[:, None] >> np.arange(4, dtype=np.uint32) & 1
    units = (2 ** np.array(CODE_BITS, np.uint32)) @ bits.T
    return (units[:, None, :] | units[:, :, None] << 16).reshape(len(CODE_BITS), -1)


class CudaMxfp4(FourBitFloats):
    """Only the experts' GEMMs read it directly, since no checkpoint has other matrices in MXFP4."""

    name = "cuda-mxfp4"
    version = 2
    scheme = MXFP4
    group = GROUP
    table = CudaFloat4.table
    panel = 8
    block_inputs = 2 * GROUP

    @property
    def shape(self) -> tuple[int, ...]:
        return math.ceil(self.out_features / self.panel), self.num_blocks, self.block_units

    @property
    def block_units(self) -> int:
        return self.field_units + self.panel

    def _round(self, groups: Array) -> tuple[Array, ...]:
        return rounding.to_table_by_powers_of_two(groups, tuple(sorted(self.table)))

    def _sections(self, quantized: Quantized) -> Iterator[tuple[int, Array]]:
        """A model has tens of billions of levels, so they go in pairs."""
        chunks = quantized.levels.ravel().view(np.uint64).reshape(-1, len(CODE_BITS))
        words = np.zeros(chunks.size, np.uint32)
        for own, placed in zip(chunks.T, _placed_pairs(self.table), strict=True):
            words |= placed.take(own.copy().view(np.uint16))
        yield 0, words.view("V16")  # a row's four lanes stay together
        yield self.field_units, self._exponents(quantized.scales)

    def _exponents(self, scales: Array) -> Array:
        """A level is twice its value, so its scale is half of E8M0's. Padding has a scale of 0."""
        fractions, powers = np.frexp(np.where(scales == 0, 2.0 ** (-EXPONENT_BIAS - 1), scales))
        exponents = powers + EXPONENT_BIAS
        if (fractions != 0.5).any() or exponents.min() < 0:
            raise ValueError("it has scales that E8M0 cannot hold.")
        largest = exponents.max() - EXPONENT_BIAS
        if exponents.max() > MAX_EXPONENT:
            raise ValueError(
                f"it has a scale of 2^{largest}, and the CUDA kernels take up to "
                f"2^{MAX_EXPONENT - EXPONENT_BIAS}. Download the checkpoint again."
            )
        if self.dtype == "float16" and largest > MAX_FLOAT16_POWER:
            raise ValueError(
                f"it has a scale of 2^{largest}, which is too large for float16. "
                "Use --dtype bfloat16."
            )
        return exponents.astype(np.uint8)

    def unpack(self, stored: Any, row: Expr, column: Expr) -> Expr:
        from tvm import tirx

        def unit(number: Expr) -> Expr:
            return stored[row // self.panel, column // self.block_inputs, number].astype("int32")

        line = column // GROUP % 2 * self.panel + row % self.panel
        codes = unit(8 * line + column % 8)
        places = (look_up(own, column // 8 % 4) for own in zip(*CODE_BITS, strict=True))
        code = sum((codes >> place & 1) << bit for bit, place in enumerate(places))
        exponent = unit(self.field_units + line // 2) >> (line % 2 * 8).astype("int32") & 0xFF
        scale = tirx.reinterpret("float32", tirx.max(exponent << 23, 1 << 22))  # 0 is 2^-127
        return look_up(self.table, code).astype("float32") * 0.5 * scale

    def dummy(self, index: Expr, normal: Callable[[Expr], Expr]) -> Expr:
        """The codes are uniform. Two scales are mixed, since no one power of two has the spread."""
        from tvm import tirx

        wanted = 2 * DUMMY_STD / self.code_std
        power = math.floor(math.log2(wanted))
        share_of_larger = ((wanted / 2**power) ** 2 - 1) / 3
        bits = (normal(index) * 2**20).astype("int32") & 0xFFFF
        is_larger = (bits % 256 < round(256 * share_of_larger)).astype("int32")
        scales = (power + EXPONENT_BIAS + is_larger) * 0x0101
        is_scale = index % self.block_units >= self.field_units
        return tirx.Select(is_scale, scales, bits).astype("uint16")
