"""MXFP4: e2m1 in groups of 32, whose scales are powers of two."""

import functools

import numpy as np

from tir_kernels.formats import rounding
from tir_kernels.formats.codes import CudaFloat4, Float4, FourBitFloats
from tir_kernels.formats.grouped import GROUP
from tir_kernels.formats.quantized import Array, Quantized, Rows

MXFP4 = "mxfp4"


@functools.cache
def _pair_codes(table: tuple[int, ...]) -> Array:
    """For the 16 bits of two levels, a byte with the first one's code in its low nibble."""
    codes = np.zeros(256, np.uint8)
    codes[list(table)] = [table.index(level) for level in table]
    return (codes | codes[:, None] << 4).ravel()


class Microscaled(FourBitFloats):
    """A scale takes 16 bits, as in the other formats, so that the same kernels read it."""

    scheme = MXFP4
    group = GROUP

    def pack(self, stored: Array, rows: Array, values: Rows) -> None:
        if isinstance(values, Quantized):  # CUDA multiplies levels by scales in the scales' dtype
            rounding.to_16_bits(values.scales.max(keepdims=True) * self.center, self.scale_dtype)
        super().pack(stored, rows, values)

    def _words(self, levels: Array) -> Array:
        """A model has tens of billions of these, so they go two and then eight at a time."""
        words = _pair_codes(self.table).take(levels.ravel().view(np.uint16)).view(np.uint32)
        # Swapping the middle nibbles of each unit, and then the middle bytes, puts even ones first.
        for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
            difference = (words ^ words >> shift) & mask
            words ^= difference | difference << shift
        return words


class Mxfp4(Microscaled, Float4):
    name = "panels-mxfp4"
    version = 1

    @property
    def scale_dtype(self) -> str:
        """It has all of E8M0's range, and the CPU widens it whatever the model's dtype."""
        return "bfloat16"


class CudaMxfp4(Microscaled, CudaFloat4):
    name = "cuda-mxfp4"
    version = 1
