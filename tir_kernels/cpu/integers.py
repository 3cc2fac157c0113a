"""The register tile for quantized weights: integer dot products, scaled once a group."""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cpu.vectors import cast, lanes, prefetch, reinterpret
from tir_kernels.matrix import GROUP, PANEL, Matrix

PREFETCH_BYTES = 2048

# The 32-bit lanes of a vector, and the instruction that adds two 16-bit products into each.
_DOT_PAIRS = {
    "x86-64-v2": (4, "llvm.x86.sse2.pmadd.wd"),
    "x86-64-v3": (8, "llvm.x86.avx2.pmadd.wd"),
    "x86-64-v4": (16, "llvm.x86.avx512.pmaddw.d.512"),
}


@T.meta_class
class IntegerTile:
    """acc[row, part] += x[row] · weight[panel + part], as `multiply_tile` does for floats."""

    def __init__(self, matrix: Matrix, arch: str, x: Buffer, scales: Buffer, weight: Buffer) -> None:
        self.matrix, self.x, self.scales, self.weight = matrix, x, scales, weight
        self.count, self.instruction = _DOT_PAIRS.get(arch, (4, None))
        self.vectors, self.whole = PANEL // self.count, lanes(0, self.count)

    def _dot_pairs(self, a: Expr, b: Expr) -> Expr:
        if self.instruction is None:
            return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)
        halves = (T.reinterpret(f"int16x{2 * self.count}", pairs) for pairs in (a, b))
        return T.call_llvm_pure_intrin(f"int32x{self.count}", self.instruction, *halves)

    def _weights(self, panel: Expr, group: Expr, word: Expr, field: Expr, vector: Expr) -> Expr:
        """A pair of weights for each channel. Two shifts extend the sign."""
        bits, start = 16 // self.matrix.fields, 2 * (word * PANEL + vector * self.count)
        units = reinterpret(self.weight[panel, group, lanes(start, 2 * self.count)], "int16")
        values = units << T.int16(16 - bits - bits * field) >> T.int16(16 - bits)
        return T.reinterpret(f"int32x{self.count}", values)

    def _scales(self, panel: Expr, group: Expr, vector: Expr) -> Expr:
        place = lanes(self.matrix.field_units + vector * self.count, self.count)
        units = self.weight[panel, group, place]
        if self.matrix.scale_dtype == "float16":
            return cast(reinterpret(units, "float16"), "float32")
        return reinterpret(cast(units, "uint32") << T.uint32(16), "float32")

    @T.inline
    def multiply(self, acc: Buffer, first_row: Expr, height: Expr, panel: Expr) -> None:
        matrix, vectors, whole = T.meta_var((self.matrix, self.vectors, self.whole))
        rows, columns = T.meta_var((int(acc.ty.shape[0]), int(acc.ty.shape[1]) * vectors))
        words = T.meta_var(GROUP // 2 // matrix.fields)
        stride = T.meta_var(matrix.block_units // words)
        for group in range(matrix.num_blocks):
            sums = T.alloc_local((rows, columns, self.count), "int32")
            weights = T.alloc_local((columns, self.count), "int32")
            for i in T.unroll(rows * columns):
                sums[i // columns, i % columns, whole] = T.broadcast(0, self.count)
            for word in range(words):
                for part in T.unroll(columns // vectors):
                    ahead = T.meta_var([panel + part, group, PREFETCH_BYTES // 2 + word * stride])
                    prefetch(self.weight.ptr_to(ahead))
                for field in T.unroll(matrix.fields):
                    for i in T.unroll(columns):
                        weights[i, whole] = self._weights(
                            panel + i // vectors, group, word, field, i % vectors
                        )
                    start: T.let = group * GROUP + 2 * (word * matrix.fields + field)
                    for row in T.unroll(rows):
                        if row < height:
                            pair: T.let = T.reinterpret("int32", self.x[first_row + row, lanes(start, 2)])
                            for i in T.unroll(columns):
                                sums[row, i, whole] += self._dot_pairs(
                                    weights[i, whole], T.broadcast(pair, self.count)
                                )
            for i in T.unroll(columns):
                scales: T.let = self._scales(panel + i // vectors, group, i % vectors)
                for row in T.unroll(rows):
                    if row < height:
                        acc[row, i // vectors, lanes(i % vectors * self.count, self.count)] += cast(
                            sums[row, i, whole], "float32"
                        ) * (scales * self.scales[first_row + row, group])
