"""The register tile for bfloat16 weights on a CPU that multiplies them in pairs (`vdpbf16ps`).

The rows are rounded to bfloat16 too. Products are exact, and their sums are float32.
"""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cpu.floats import PlainTile
from tir_kernels.cpu.inputs import ToBfloat16
from tir_kernels.cpu.vectors import cast, lanes, prefetch_weights
from tir_kernels.formats import WeightFormat
from tir_kernels.formats.plain import PANEL

# TVM turns bfloat16 into other types before LLVM sees it, so it cannot call the intrinsic itself.
ADD_PAIRS = """
define <16 x float> @add_pairs(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %result = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sums, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %result
}
"""


@T.meta_class
class PairTile(PlainTile):
    """acc[row, part] += x[row] · weight[panel + part], two inputs at a time."""

    llvm_source = ADD_PAIRS

    @staticmethod
    def rounding(matrix: WeightFormat) -> ToBfloat16:
        return ToBfloat16()

    def _pairs(self, panel: Expr, k: Expr, count: int) -> Expr:
        """A lane for each channel, with its weights for `count` inputs from `k` on."""
        units = T.reinterpret(
            f"uint16x{count * PANEL}", self.weight[panel, k, lanes(0, count * PANEL)]
        )
        if count == 1:
            return cast(units, "int32")
        order = [half * PANEL + channel for channel in range(PANEL) for half in range(2)]
        return T.reinterpret(f"int32x{PANEL}", T.Shuffle([units], order))

    @T.inline
    def _step(
        self, acc: Buffer, first_row: Expr, height: Expr, panel: Expr, k: Expr, count: int
    ) -> None:
        rows, parts = T.meta_var([int(extent) for extent in acc.ty.shape][:2])
        whole = T.meta_var(lanes(0, PANEL))
        weights = T.alloc_local((parts, PANEL), "int32")
        for part in T.unroll(parts):
            prefetch_weights(self.weight, panel + part, k * PANEL, parts)
            weights[part, whole] = self._pairs(panel + part, k, count)
        for row in T.unroll(rows):
            if row < height:
                pair: T.let = T.reinterpret("int32", self.x[first_row + row, lanes(k, 2)])
                for part in T.unroll(parts):
                    acc[row, part, whole] = T.call_pure_extern(
                        f"float32x{PANEL}",
                        "add_pairs",
                        acc[row, part, whole],
                        weights[part, whole],
                        T.broadcast(pair, PANEL),
                    )

    @T.inline
    def multiply(self, acc: Buffer, first_row: Expr, height: Expr, panel: Expr) -> None:
        with T.attr(0, "pragma_import_llvm", self.llvm_source):
            for pair in range(self.depth // 2):
                self._step(acc, first_row, height, panel, 2 * pair, 2)
            if self.depth % 2 == 1:
                self._step(acc, first_row, height, panel, self.depth - 1, 1)
