"""Turns `CudaMxfp4`'s weights into the tensor cores' operand, in about 4 instructions a pair.

A code's bits, at the low end of a bfloat16's exponent, are its value × 2^-126. Making up for all
of that would overflow any scale above 2. So the scale takes a part, and the sums the rest.
"""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cuda import ptx
from tir_kernels.cuda.linear_tiles import Stages, Warp
from tir_kernels.formats import CudaMxfp4
from tir_kernels.formats.cuda_mxfp4 import CODE_BITS, MAX_EXPONENT
from tir_kernels.layout import Index

_SCALE_POWER = 254 - MAX_EXPONENT
_SUM_FACTOR = 2.0 ** (126 - _SCALE_POWER)
_CODE = sum(1 << bit for bit in CODE_BITS[0])
_MANTISSA_BITS = 7


def sum_factor(matrix: CudaMxfp4) -> float:
    """What is still due to a sum of products with the pairs of `widen_group`."""
    return _SUM_FACTOR if matrix.dtype == "bfloat16" else 1.0


def _codes(word: Expr) -> list[Expr]:
    """The last chunk's bits need three shifts. A product makes them at once, and no two of the
    shifted bits meet.
    """
    last = (word >> T.uint32(10) & ptx.twice(0b11011)) * T.uint32(2**2 + 2**7 + 2**12)
    moved = word, word << T.uint32(3), word << T.uint32(6), last
    return [T.Bind(own & ptx.twice(_CODE)) for own in moved]


def _in_float16(pair: Expr) -> Expr:
    halves = pair << T.uint32(16), pair & T.uint32(0xFFFF0000)
    return ptx.pack("float16", *(T.reinterpret("float32", own) * _SUM_FACTOR for own in halves))


def widen_group(
    matrix: CudaMxfp4, stages: Buffer, panel: list[Expr], group: Index, lane: Expr
) -> list[Expr]:
    """A lane's pair of each of a group's chunks. `stages` is in shared memory, and `panel` indexes
    all but its last axis.
    """
    block = group // 2 * matrix.block_units
    (word,) = ptx.load("shared", stages.ptr_to([*panel, block + 2 * (group % 2 * 32 + lane)]), 1)
    byte = 2 * (block + matrix.field_units) + group % 2 * matrix.panel + lane // 4
    exponent = T.uint32(stages.view("uint8")[*panel, byte])
    scale = T.Bind(
        exponent * ptx.twice(1 << _MANTISSA_BITS) + ptx.twice(_SCALE_POWER << _MANTISSA_BITS)
    )
    pairs = [ptx.multiply_add_pairs("bfloat16", own, scale) for own in _codes(word)]
    return pairs if matrix.dtype == "bfloat16" else [_in_float16(pair) for pair in pairs]


@T.meta_class
class Mxfp4Warp(Warp):
    """For `mma.sync`. It takes no update."""

    matrix: CudaMxfp4

    def _load_weights(self, stages: Stages, fragment: Expr, group: Expr) -> None:
        for half in range(2):
            panel = [stages.current[0], self.first_channel // 8 + 2 * fragment + half]
            pairs = widen_group(self.matrix, stages.weights, panel, group, self.lane)
            for i, pair in enumerate(pairs):
                T.buffer_store(self.weights, pair, [fragment, i // 2, i % 2 * 2 + half])

    @T.inline
    def finish(self, update: Buffer | None) -> None:
        for fragment in T.unroll(self.fragments):
            for i in T.unroll(self.tile.rows // 2):
                self.sums[fragment, i // 4, i % 4] *= sum_factor(self.matrix)
