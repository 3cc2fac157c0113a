"""MXFP4: e2m1 in groups of 32, whose scales are powers of two."""

import functools

import numpy as np

from tir_kernels.formats.codes import Float4
from tir_kernels.formats.grouped import GROUP
from tir_kernels.formats.quantized import Array

MXFP4 = "mxfp4"
EXPONENT_BIAS = 127  # of E8M0, in which files have the scales


@functools.cache
def _pair_codes(table: tuple[int, ...]) -> Array:
    """For the 16 bits of two levels, a byte with the first one's code in its low nibble."""
    codes = np.zeros(256, np.uint8)
    codes[list(table)] = [table.index(level) for level in table]
    return (codes | codes[:, None] << 4).ravel()


class Mxfp4(Float4):
    """A scale takes 16 bits, as in the other formats, so that the same kernels read it."""

    name = "panels-mxfp4"
    version = 1
    scheme = MXFP4
    group = GROUP

    @property
    def scale_dtype(self) -> str:
        """It has all of E8M0's range, and the CPU widens it whatever the model's dtype."""
        return "bfloat16"

    def _words(self, levels: Array) -> Array:
        """A model has tens of billions of these, so they go two and then eight at a time."""
        words = _pair_codes(self.table).take(levels.ravel().view(np.uint16)).view(np.uint32)
        # Swapping the middle nibbles of each unit, and then the middle bytes, puts even ones first.
        for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
            difference = (words ^ words >> shift) & mask
            words ^= difference | difference << shift
        return words
