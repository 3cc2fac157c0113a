"""The register tiles for weights that are widened to float32."""

import math

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cpu.inputs import ToBfloat16
from tir_kernels.cpu.vectors import cast, lanes, multiply_tile, prefetch_weights, reinterpret
from tir_kernels.formats import WeightFormat
from tir_kernels.formats.float8 import BLOCK_INPUTS, HALF_FACTOR, HALF_MASK, VALUE_UNITS
from tir_kernels.formats.plain import PANEL


@T.meta_class
class PlainTile:
    """acc[row, part] += x[row] · weight[panel + part], for the first `height` rows."""

    def __init__(
        self, matrix: WeightFormat, arch: str, x: Buffer, numbers: Buffer, weight: Buffer
    ) -> None:
        self.depth = matrix.in_features
        self.x = x
        self.weight = weight

    @staticmethod
    def rounding(matrix: WeightFormat) -> ToBfloat16 | None:
        """The rows stay float32."""
        return None

    def _load(self, panel: Expr, k: Expr, parts: int) -> Expr:
        T.evaluate(prefetch_weights(self.weight, panel, k * PANEL, parts))
        return self.weight[panel, k, lanes(0, PANEL)]

    def multiply(self, acc: Buffer, first_row: Expr, height: Expr, panel: Expr) -> None:
        multiply_tile(
            acc,
            height,
            self.depth,
            lambda row, k: self.x[first_row + row, k],
            lambda k, part: self._load(panel + part, k, int(acc.ty.shape[1])),
        )


@T.meta_class
class Float8Tile(PlainTile):
    """Each byte is moved into a float16, and a block's sums are scaled at its end."""

    def _widen(self, panel: Expr, block: Expr, k: Expr, parts: int) -> Expr:
        unit = k * (PANEL // 2)
        start = block * int(self.weight.ty.shape[2])
        T.evaluate(prefetch_weights(self.weight, panel, start + unit, parts))
        codes = T.reinterpret(f"int8x{PANEL}", self.weight[panel, block, lanes(unit, PANEL // 2)])
        extended = reinterpret(cast(codes, "int16"), "uint16")
        return reinterpret(extended << T.uint16(7) & T.uint16(HALF_MASK), "float16")

    @T.inline
    def multiply(self, acc: Buffer, first_row: Expr, height: Expr, panel: Expr) -> None:
        rows, parts = T.meta_var([int(extent) for extent in acc.ty.shape][:2])
        whole = T.meta_var(lanes(0, PANEL))
        for block in range(math.ceil(self.depth / BLOCK_INPUTS)):
            sums = T.alloc_local((rows, parts, PANEL), "float32")
            for i in T.unroll(rows * parts):
                sums[i // parts, i % parts, whole] = T.broadcast(T.float32(0), PANEL)
            multiply_tile(
                sums,
                height,
                T.min(self.depth - block * BLOCK_INPUTS, BLOCK_INPUTS),
                lambda row, k: self.x[first_row + row, block * BLOCK_INPUTS + k],
                lambda k, part: self._widen(panel + part, block, k, parts),
            )
            for part in T.unroll(parts):
                units: T.let = self.weight[panel + part, block, lanes(VALUE_UNITS, 2 * PANEL)]
                scales: T.let = T.reinterpret(f"float32x{PANEL}", units) * HALF_FACTOR
                for row in T.unroll(rows):
                    if row < height:
                        acc[row, part, whole] += sums[row, part, whole] * scales
