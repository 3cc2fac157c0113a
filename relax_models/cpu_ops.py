"""The operators on the CPU."""

from tvm.relax import Expr, Var

from relax_models.ops import AttentionPlan, Inputs, Linear, Norm, Ops, Size, Writes, rows_of
from tir_kernels.cpu import attention, cache_write, inputs
from tir_kernels.cpu.linear import Epilogue, linear


class CpuOps(Ops):
    on_gpu = False
    write_factory = staticmethod(cache_write.rope_and_write)
    partial_width = staticmethod(attention.partial_width)

    @property
    def tile_queries(self) -> int:
        return attention.TILE_QUERIES

    def attend_into(self, q: Expr, step: AttentionPlan, cache: Expr, layer: Size, out: Var) -> Var:
        kernel = self.kernel(attention.attention, step.spec, self.tuning.registers())
        for items in step.items:
            self.run(kernel, q, cache, layer, step.block_tables, items, *step.scratch, out)
        return out

    def _split_scratch(self, starts: Var, partials: Var, num_queries: Size) -> tuple[Var, ...]:
        return (partials,)

    def _product(self, x: Inputs, layer: Linear, epilogue: Epilogue, out: Var) -> Var:
        matrix, prepared = layer.matrix, [x.values]
        if matrix.bits or x.rest is not None:
            bits = matrix.input_bits(self.tuning.arch)
            shapes = inputs.prepared_shapes(rows_of(x.values), matrix.depth, bits)
            prepared = [self.new(shape, dtype) for shape, dtype in shapes]
            kernel = self.kernel(inputs.prepare, matrix.depth, bits, x.norm_eps)
            self.run(kernel, x.values, x.rest, *prepared)
        settings = (int(out.ty.shape[1]), epilogue, layer.bias is not None)
        tile = self.tuning.registers(matrix.bits)
        kernel = self.kernel(linear, matrix, *settings, tile, self.tuning.arch)
        return self.run(kernel, *prepared, layer.weight, layer.bias, out)

    def _linear(self, x: Inputs, layer: Linear, epilogue: Epilogue, width: int) -> Var:
        return self._product(x, layer, epilogue, self.new([rows_of(x.values), width], "float32"))

    def rms_norm(self, x: Expr, norm: Norm) -> Inputs:
        return Inputs(x, norm.eps, norm.weights)

    def add_and_norm(self, residual: Var, x: Expr, layer: Linear, norm: Norm) -> Inputs:
        return self.rms_norm(self._product(Inputs(x), layer, "add", residual), norm)

    def logits(self, x: Inputs, layer: Linear) -> Var:
        return self._linear(x, layer, "store", layer.matrix.channels)

    def gated_linear(self, x: Inputs, layer: Linear) -> Var:
        return self._linear(x, layer, "silu_gate", layer.matrix.channels // 2)

    def project_and_write(
        self, x: Inputs, qkv: Linear, norms: Norm | None, writes: Writes, cache: Expr, layer: Size
    ) -> Var:
        projected = self._linear(x, qkv, "store", self.spec.qkv_width)
        return self.rope_and_write(projected, norms, writes, cache, layer)
