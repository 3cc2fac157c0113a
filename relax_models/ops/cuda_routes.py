"""A GEMM's three routes on CUDA: our fused kernels for few rows, `wgmma` for many, and cuBLAS.

The row count is known only at run time, so all are called, and the host launches those whose rows
these are.
"""

from typing import Any

from tvm import relax, tirx
from tvm.relax import Expr, Var

from relax_models.ops.emitter import Emitter
from relax_models.ops.values import Linear, Normed, Size, rows_of
from tir_kernels.cuda.addends import Addends, put_addends
from tir_kernels.cuda.hopper_linear import hopper_linear
from tir_kernels.cuda.hopper_tasks import ManyRowGemm, choose_splits
from tir_kernels.cuda.linear import Gemm, linear
from tir_kernels.cuda.norm import float8_width, round_to_float8
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.cuda.tuning import CudaTuning
from tir_kernels.cuda.unpack import dequantize
from tir_kernels.formats.float8 import CudaFloat8Rows, CudaQuantized
from tir_kernels.formats.plain import CudaRows
from tir_kernels.knobs import ANY_ROWS


class Routes:
    """Of one GEMM. Its `few`, `wgmma` and `cublas` row counts follow each other, and may be none.

    `update` is `[tokens, out_features]`, to be added to the product. `epilogue` is `wgmma`'s.
    """

    def __init__(
        self,
        ops: Emitter,
        tuning: CudaTuning,
        x: Normed,
        layer: Linear,
        *,
        update: Var | None,
        epilogue: str,
    ) -> None:
        self.ops = ops
        self.tuning = tuning
        self.x = x
        self.layer = layer
        self.matrix = matrix = layer.matrix
        self.update = update
        self.num_rows = rows_of(x.values)
        is_aligned = matrix.in_features % CHUNK == 0
        self.few = range(1, tuning.few_row_limit(matrix) + 1 if is_aligned else 1)
        allows_cublas = not (is_aligned and matrix.bits and layer.is_head)
        self._wgmma_tiles = []
        if is_aligned and not (epilogue == "gate" and matrix.out_features // 2 % CHUNK):
            self._wgmma_tiles = tuning.wgmma_tiles(matrix, epilogue, allows_cublas)
        stop = self._wgmma_tiles[-1][0].stop if self._wgmma_tiles else self.few.stop
        self.wgmma = range(self.few.stop, stop)
        self.cublas = range(stop, ANY_ROWS)
        self._overflow = range(0)  # many rows that the few-row kernel takes, a tile at a time
        if not (allows_cublas or self.wgmma):
            self._overflow, self.cublas = self.cublas, range(0)

    @property
    def many(self) -> range:
        return range(self.few.stop, ANY_ROWS)

    @property
    def takes_float8(self) -> bool:
        """Whether the inputs of many rows are rounded to FP8."""
        return bool(self.wgmma) and isinstance(self.matrix, CudaFloat8Rows)

    def run_few(self, out: Var, *operands: Any, **fused: Any) -> None:
        """`fused` are fields of `Gemm`, and `operands` are its epilogue's."""
        if not self.few:
            return
        x = self.x
        gemm = Gemm(matrix=self.matrix, norm_eps=x.eps, **self._addends, **fused)
        tiles = self.tuning.few_row_tiles(self.matrix)
        routes = [(rows, tile, x.num_parts) for rows, tile in tiles]
        if self._overflow:
            routes.append((self._overflow, tiles[-1][1], 0))
        for rows, tile, num_parts in routes:
            upcoming = self._upcoming() if 1 in rows else None
            parameters = [gemm, tile, upcoming.matrix] if upcoming else [gemm, tile]
            kernel = self.ops.kernel(linear, *parameters, rows=rows)
            weights = [*self._weights, upcoming.weight if upcoming else None]
            parts = None if x.eps is None else num_parts
            self.ops.run(kernel, x.values, x.pending, *weights, *operands, parts, out)

    def run_wgmma(self, out: Var, **fused: Any) -> Var:
        """`fused` are fields of `ManyRowGemm`."""
        gemm = ManyRowGemm(matrix=self.matrix, **self._addends, **fused)
        inputs = self._float8_inputs() if self.takes_float8 else [self.x.values]
        for rows, tile in self._wgmma_tiles:
            kernel = self.ops.kernel(
                hopper_linear, gemm, tile, self.tuning.multiprocessors, rows=rows
            )
            self.ops.run(kernel, *inputs, *self._weights, out)
        return out

    def partial_sums(self) -> Var:
        """`wgmma`'s product, as `[tokens, splits, out_features]`."""
        splits: Size = tirx.const(0, "int64")  # for the other routes
        for rows, tile in self._wgmma_tiles:
            own = choose_splits(self.matrix, tile, self.num_rows, self.tuning.multiprocessors)
            splits = tirx.Select(self._is_in(rows), own, splits)
        out = self.ops.new([self.num_rows, splits, self.matrix.out_features], "float32")
        return self.run_wgmma(out, epilogue="partial_sums")

    def run_cublas(self, out: Var, *, adds: bool = False) -> Var:
        ops = self.ops
        matrix = self.matrix
        rows = self.cublas
        if not rows or rows.start >= ops.rows.stop:
            return out
        has_addends = any(self._addends.values())
        if has_addends:
            addends = Addends(
                width=matrix.out_features,
                dtype=matrix.dtype,
                out_dtype=str(out.ty.dtype),
                keeps_out=adds,
                **self._addends,
            )
            ops.run(ops.kernel(put_addends, addends, rows=rows), out, self.layer.bias, self.update)
        weight = self.layer.weight
        if isinstance(matrix, CudaQuantized):
            plain = ops.new([matrix.out_features, matrix.padded_in_features], matrix.dtype)
            weight = ops.run(
                ops.kernel(dequantize, matrix, rows=rows), self.x.values, weight, plain
            )
        beta = int(adds or has_addends)
        return ops.run(
            relax.ExternFunc("cublas_linear"), rows.start, self.x.values, weight, beta, out
        )

    def new_float8(self, width: int) -> tuple[Var, Var]:
        """Room for rows in FP8, and for their scales."""
        values = self.ops.new([self.num_rows, float8_width(width)], "uint8")
        return values, self.ops.new([self.num_rows], "float32")

    @property
    def _addends(self) -> dict[str, Any]:
        return {"has_bias": self.layer.bias is not None, "has_update": self.update is not None}

    @property
    def _weights(self) -> list[Expr | None]:
        return [self.layer.weight, self.layer.bias, self.update]

    def _upcoming(self) -> Linear | None:
        """Only 16-bit weights gain from a prefetch."""
        upcoming = self.layer.upcoming
        if upcoming is None or upcoming.matrix.in_features % CHUNK:
            return None
        are_plain = all(isinstance(matrix, CudaRows) for matrix in (self.matrix, upcoming.matrix))
        return upcoming if are_plain else None

    def _is_in(self, rows: range) -> tirx.Expr:
        return tirx.And(self.num_rows >= rows.start, self.num_rows < rows.stop)

    def _float8_inputs(self) -> tuple[Var, Var]:
        if self.x.float8:
            return self.x.float8
        matrix = self.matrix
        rounded = self.new_float8(matrix.in_features)
        kernel = self.ops.kernel(round_to_float8, matrix.in_features, matrix.dtype, rows=self.wgmma)
        self.ops.run(kernel, self.x.values, *rounded)
        return rounded
