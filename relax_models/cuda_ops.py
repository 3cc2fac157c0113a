"""The operators on CUDA.

A matrix product has two routes: our fused kernels for few rows, and cuBLAS and small kernels for
many. The row count is known only at run time, so all are called, and the host launches those whose
rows these are.
"""

import itertools
from typing import Any

from tvm import relax
from tvm.relax import Expr, Var

from relax_models.ops import AttentionPlan, Inputs, Linear, Norm, Ops, Size, Writes, rows_of
from tir_kernels import simple
from tir_kernels.cuda import cache_write, decode_attention, prefill_attention
from tir_kernels.cuda.bias import put_bias
from tir_kernels.cuda.epilogues import PART
from tir_kernels.cuda.hopper_attention import hopper_attention
from tir_kernels.cuda.linear import Product, linear
from tir_kernels.cuda.norm import rms_norm
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.cuda.unpack import dequantize
from tir_kernels.signature import ANY_ROWS
from tir_kernels.tuning import ROW_TILES

MAX_QUANTIZED_ROWS = 256  # past this, unpacking a matrix for cuBLAS takes less time


class CudaOps(Ops):
    on_gpu = True
    write_factory = staticmethod(cache_write.rope_and_write)
    partial_width = staticmethod(decode_attention.partial_width)

    @property
    def tile_queries(self) -> int:
        return prefill_attention.tile_queries(self.spec, self.tuning.prefill(self.spec))

    def attend_into(self, q: Expr, step: AttentionPlan, cache: Expr, layer: Size, out: Var) -> Var:
        spec, inputs = step.spec, (q, cache, layer, step.block_tables)
        tile = self.tuning.decode(spec, step.max_queries)
        decode = self.kernel(decode_attention.decode_attention, spec, tile, step.max_queries > 1)
        self.run(decode, *inputs, step.items[0], *step.scratch, out)
        for items in step.items[1:]:
            wide = self.tuning.uses_wgmma(spec)
            factory = hopper_attention if wide else prefill_attention.prefill_attention
            self.run(self.kernel(factory, spec, self.tuning.prefill(spec)), *inputs, items, out)
        return out

    def _split_scratch(self, starts: Var, partials: Var, num_queries: Size) -> tuple[Var, ...]:
        tiles = decode_attention.row_tiles(self.spec, self.tuning.decode(self.spec, 1), num_queries)
        return starts, partials, self.fill(rows_of(partials) * self.spec.num_kv_heads * tiles, 0)

    def _fused(
        self,
        x: Inputs,
        layer: Linear,
        epilogue: Any,
        *operands: Any,
        out: Var,
        possible: bool = True,
    ) -> range:
        """Calls our kernels, and gives the row counts that they leave to cuBLAS."""
        matrix = layer.matrix
        if matrix.depth % CHUNK or not possible:
            return range(ANY_ROWS)
        eps = None if epilogue == "add" else x.norm_eps
        product = Product(matrix, epilogue, layer.bias is not None, eps, self.spec)
        limits = [0, *ROW_TILES[:-1], MAX_QUANTIZED_ROWS if matrix.bits else ROW_TILES[-1]]
        routes = [
            (range(low + 1, high + 1), rows, x.num_parts)
            for (low, high), rows in zip(itertools.pairwise(limits), ROW_TILES, strict=True)
        ]
        if matrix.bits and epilogue == "logits":  # unpacked, the head could take gigabytes
            routes.append((range(limits[-1] + 1, ANY_ROWS), ROW_TILES[-1], 0))
        for rows, tile_rows, num_parts in routes:
            kernel = self.kernel(linear, product, self.tuning.linear(matrix, tile_rows), rows=rows)
            squares, parts = (None, None) if eps is None else (x.rest, num_parts)
            self.run(kernel, x.values, squares, layer.weight, layer.bias, *operands, parts, out)
        return range(routes[-1][0].stop, ANY_ROWS)

    def _cublas(self, rows: range, x: Inputs, layer: Linear, out: Var, add: bool = False) -> Var:
        matrix, weight = layer.matrix, layer.weight
        if rows.start >= self.rows.stop:
            return out
        if layer.bias is not None:
            bias = self.kernel(put_bias, matrix.channels, str(out.ty.dtype), add, rows=rows)
            self.run(bias, out, layer.bias)
        if matrix.bits:
            unpacked = self.new(
                [matrix.channels, matrix.num_blocks * matrix.block_depth], self.dtype
            )
            weight = self.run(
                self.kernel(dequantize, matrix, rows=rows), x.values, weight, unpacked
            )
        adds = int(add or layer.bias is not None)
        return self.run(relax.ExternFunc("cublas_linear"), rows.start, x.values, weight, adds, out)

    def _new_inputs(self, x: Expr, norm: Norm) -> Inputs:
        rows, width = rows_of(x), int(x.ty.shape[1])
        squares = self.new([rows, -(-width // PART)], "float32")
        return Inputs(self.new([rows, width], self.dtype), norm.eps, squares)

    def _normalize(self, rows: range, x: Expr, norm: Norm, out: Inputs) -> Inputs:
        kernel = self.kernel(rms_norm, int(x.ty.shape[1]), norm.eps, self.dtype, rows=rows)
        self.run(kernel, x, norm.weights, out.values)
        return out

    def rms_norm(self, x: Expr, norm: Norm) -> Inputs:
        return self._normalize(range(ANY_ROWS), x, norm, self._new_inputs(x, norm))

    def add_and_norm(self, residual: Var, x: Expr, layer: Linear, norm: Norm) -> Inputs:
        out, width = self._new_inputs(residual, norm), layer.matrix.channels
        operands = (residual, norm.weights, out.rest)
        many = self._fused(
            Inputs(x), layer, "add", *operands, out=out.values, possible=width % PART == 0
        )
        self._cublas(many, Inputs(x), layer, residual, add=True)
        # Before its division, a large residual could pass float16's range.
        if self.dtype == "float16" or many.start == 0:
            return self._normalize(range(ANY_ROWS), residual, norm, out)
        self._normalize(many, residual, norm, out)
        return Inputs(out.values, norm.eps, out.rest, num_parts=width // PART)

    def _linear(self, x: Inputs, layer: Linear, epilogue: str, dtype: str) -> Var:
        out = self.new([rows_of(x.values), layer.matrix.channels], dtype)
        return self._cublas(self._fused(x, layer, epilogue, out=out), x, layer, out)

    def logits(self, x: Inputs, layer: Linear) -> Var:
        return self._linear(x, layer, "logits", "float32")

    def gated_linear(self, x: Inputs, layer: Linear) -> Var:
        rows, width = rows_of(x.values), layer.matrix.channels // 2
        out = self.new([rows, width], self.dtype)
        many = self._fused(x, layer, "silu_gate", out=out)
        both = self._cublas(many, x, layer, self.new([rows, 2 * width], self.dtype))
        return self.run(self.kernel(simple.silu_gate, width, self.dtype, rows=many), both, out)

    def project_and_write(
        self, x: Inputs, qkv: Linear, norms: Norm | None, writes: Writes, cache: Expr, layer: Size
    ) -> Var:
        if norms:  # a head's norm needs more channels than a block may have
            projected = self._linear(x, qkv, "store", self.dtype)
            return self.rope_and_write(projected, norms, writes, cache, layer)
        q, operands = self.new_queries(x.values), (writes.rotations, writes.places, cache, layer)
        many = self._fused(x, qkv, "rope_and_write", *operands, out=q)
        projected = self._cublas(
            many, x, qkv, self.new([rows_of(q), self.spec.qkv_width], self.dtype)
        )
        kernel = self.kernel(self.write_factory, self.spec, None, rows=many)
        return self.run(kernel, projected, *operands, q)
