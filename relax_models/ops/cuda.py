"""The operators on CUDA: which stages are fused with a GEMM, on each of its routes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm.relax import Expr, Var

from relax_models.ops.cuda_delta_net import CudaDeltaNetOps
from relax_models.ops.cuda_experts import Mixture
from relax_models.ops.cuda_routes import Routes
from relax_models.ops.ranks import SumOverRanks
from relax_models.ops.stages import (
    AddAdapters,
    AddTo,
    AsActivations,
    Gate,
    Multiply,
    NextNorm,
    RmsNorm,
    RopeAndWrite,
    Scale,
    Stage,
)
from relax_models.ops.values import (
    AttentionPlan,
    ExpertLayer,
    Linear,
    Norm,
    Normed,
    Size,
    rows_of,
    width_of,
)
from tir_kernels import pointwise, simple
from tir_kernels.cuda import cache_write, decode_attention, lora, prefill_attention
from tir_kernels.cuda.add_sum import WARP_COLUMNS, add_sum
from tir_kernels.cuda.backend import CUDA
from tir_kernels.cuda.epilogues import PART
from tir_kernels.cuda.hopper_attention import hopper_attention
from tir_kernels.cuda.norm import ResidualUpdate, rms_norm, update_residual
from tir_kernels.cuda.pair_rows import AddAndNorm
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.cuda.tuning import CudaTuning
from tir_kernels.formats import CudaMxfp4
from tir_kernels.formats.float8 import CudaQuantized
from tir_kernels.formats.plain import CudaRows
from tir_kernels.knobs import ANY_ROWS
from tir_kernels.layout import AttentionSpec

ALL_ROWS = range(1, ANY_ROWS)

_RESIDUAL_STAGES = (RmsNorm, Scale, AddTo, Multiply, NextNorm)  # in `update_residual`'s order


def _is_residual_update(stages: list[Stage], width: int) -> bool:
    """Whether they add to the residual, with no more than `update_residual` does, in its order."""
    kinds = list(map(type, stages))
    norms = [stage.norm for stage in stages if isinstance(stage, RmsNorm)]
    return (
        AddTo in kinds
        and kinds == [kind for kind in _RESIDUAL_STAGES if kind in kinds]
        and all(norm.weights.ty.shape[0] == width for norm in norms)
    )


class CudaOps(CudaDeltaNetOps):
    backend = CUDA
    write_factory = staticmethod(cache_write.rope_and_write)
    pending_ndim = 2
    tuning: CudaTuning

    def gemm(
        self, x: Normed, layer: Linear, stages: list[Stage]
    ) -> tuple[Var | Normed, list[Stage]]:
        layer = self._in_rows(layer)
        if x.pending_rows and x.pending_rows.stop != self.tuning.few_row_limit(layer.matrix) + 1:
            # The two GEMMs differ in the row counts that they fuse.
            x = Normed(values=self.finish_norm(x), eps=x.eps, pending=x.pending)
        update = None
        match stages:
            case [AddAdapters() as adapters, *later] if lora.is_aligned(adapters.shape):
                # The update is linear in `x`, so the GEMM can finish the norm of both at once.
                is_in_order = layer.column_order is None
                update = self._adapters_update(adapters, x.values if is_in_order else None)
                stages = later
        updates_residual = _is_residual_update(stages, layer.matrix.out_features)
        is_gated = bool(stages) and isinstance(stages[0], Gate)
        epilogue = "partial_sums" if updates_residual else "gate" if is_gated else "store"
        routes = Routes(self, self.tuning, x, layer, update=update, epilogue=epilogue)
        match stages:
            case [AddTo(residual), NextNorm(norm)] if routes.few and width_of(residual) % PART == 0:
                return self._add_and_norm(routes, residual, norm), []
            case [AsActivations(), *unfused] if layer.matrix.out_features % CHUNK == 0:
                return self._store(routes, self.dtype), unfused
            case [SumOverRanks(), *later] if _is_residual_update(later, layer.matrix.out_features):
                return self._sum_and_update(routes, later), []
            case [Gate(activation), *unfused]:
                return self._gate(routes, activation), unfused
            case [RopeAndWrite() as write, *unfused]:
                # A head's norm needs more channels than a block may have.
                if write.heads.norm_eps is None and write.heads.has_keys:
                    return self._rope_and_write(routes, write), unfused
                return self._store(routes, self.dtype), stages
        if updates_residual:
            return self._store_and_update(routes, stages), []
        return self._store(routes, "float32"), stages

    def mix_experts(
        self, x: Normed, scores: Var, layer: ExpertLayer, stages: Sequence[Stage] = ()
    ) -> Var | Normed:
        """The kernel that combines a token's results also takes the usual stages after it."""
        gate_up, down = (
            own if isinstance(own.matrix, CudaMxfp4) else self._in_rows(own)
            for own in (layer.gate_up, layer.down)
        )
        layer = replace(layer, gate_up=gate_up, down=down)
        mixture = Mixture(self, self.tuning, scores, layer)
        results = mixture.run_experts(x)
        match stages:
            case [AddTo(residual), NextNorm(norm)]:
                factor = 1.0
            case [Scale(factor), AddTo(residual), NextNorm(norm)]:
                pass
            case _:
                return self._apply_after_experts(mixture.combine(results), list(stages))
        out = self._new_normed(residual, norm)
        ending = AddAndNorm(scale=factor, eps=norm.eps, dtype=self.dtype)
        mixture.combine_into(results, ending, norm.weights, residual, out.values)
        return out

    def plan_adapters(self, slots: Var, adapters: Var) -> Var:
        count = lora.max_items(rows_of(slots), rows_of(adapters))
        items = self.new([count, lora.ITEM_TOKENS + 1], "int32")
        return self.run(self.kernel(lora.sort_tokens), slots, rows_of(adapters), items)

    def add_adapters(self, x: Var, stage: AddAdapters) -> Var:
        if not lora.is_aligned(stage.shape):
            return super().add_adapters(x, stage)
        update = self._adapters_update(stage, None)
        return self.run(self.pointwise(pointwise.add, update), update, x, x)

    def rms_norm(self, x: Expr, norm: Norm) -> Normed:
        out = self._new_normed(x, norm)
        self._normalize(ALL_ROWS, x, norm, out)
        return out

    def finish_norm(self, x: Normed) -> Var:
        """Into new rows, since another GEMM may yet take the pending ones."""
        return self.rms_norm(*x.origin).values if x.origin else x.values

    def tile_queries(self, spec: AttentionSpec) -> int:
        return prefill_attention.tile_queries(spec, self.tuning.prefill(spec))

    def split_scratch(
        self, spec: AttentionSpec, starts: Var, workers: Size, queries: Size
    ) -> tuple[Var, ...]:
        partials = self.new_partials(spec, workers, queries, decode_attention.partial_width(spec))
        tiles = decode_attention.row_tiles(spec, self.tuning.decode(spec, 1), queries)
        arrivals = self.fill(rows_of(partials) * spec.num_head_tasks * tiles, 0)
        return starts, partials, arrivals

    def attend_into(self, out: Var, step: AttentionPlan, *inputs: Expr) -> None:
        spec = step.spec
        tile = self.tuning.decode(spec, step.max_queries)
        decode = self.kernel(decode_attention.decode_attention, spec, tile, step.max_queries > 1)
        self.run(decode, *inputs, step.items[0], *step.scratch, out)
        for items in step.items[1:]:
            tile = self.tuning.prefill(spec)
            uses_wgmma = self.tuning.suits_wgmma(spec, tile)
            factory = hopper_attention if uses_wgmma else prefill_attention.prefill_attention
            self.run(self.kernel(factory, spec, tile), *inputs, items, out)

    def _in_rows(self, layer: Linear) -> Linear:
        """Dequantizes a matrix whose format has no GEMM here."""
        stored = layer.matrix
        if isinstance(stored, CudaRows | CudaQuantized):
            return layer
        rows = CudaRows(
            out_features=stored.out_features, in_features=stored.in_features, dtype=stored.dtype
        )
        kernel = self.kernel(simple.dequantize_rows, stored, self.backend)
        weight = self.run(kernel, layer.weight, self.new(rows.shape, rows.dtype))
        self.fill(1, 0)  # a GEMM reads its weights at once, so a kernel that waits comes between
        return replace(layer, matrix=rows, weight=weight)

    def _apply_after_experts(self, x: Var, stages: list[Stage]) -> Var | Normed:
        """With one kernel for as many of the last stages as `update_residual` can do."""
        for start in range(len(stages)):
            last = stages[start:]
            if _is_residual_update(last, width_of(x)) and isinstance(last[-1], NextNorm):
                out = self._new_normed(x, last[-1].norm)
                self._update_residual(ALL_ROWS, self.apply(x, stages[:start]), last, out)
                return out
        return self.apply(x, stages)

    def _adapters_update(self, stage: AddAdapters, x: Expr | None) -> Var:
        """`[tokens, out_features]`, for `x` or else for the stage's own inputs."""
        shape = stage.shape
        x = self.as_activations(stage.finished_inputs(self)) if x is None else x
        inner = self.new([rows_of(x), lora.num_splits(shape), shape.inner_width], "float32")
        self.run(
            self.kernel(lora.shrink, shape), x, stage.plan, stage.adapters, stage.down_start, inner
        )
        out = self.new([rows_of(x), sum(shape.widths)], self.dtype)
        factors = stage.plan, stage.adapters, stage.up_start, stage.upcoming_elements
        return self.run(self.kernel(lora.expand, shape), inner, *factors, out)

    def _store(self, routes: Routes, dtype: str) -> Var:
        out = self.new([routes.num_rows, routes.matrix.out_features], dtype)
        epilogue = "store_float32" if dtype == "float32" else "store"
        routes.run_few(out, epilogue=epilogue)
        routes.run_wgmma(out, epilogue=epilogue)
        return routes.run_cublas(out)

    def _gate(self, routes: Routes, activation: str) -> Var:
        width = routes.matrix.out_features
        out = self.new([routes.num_rows, width // 2], self.dtype)
        routes.run_few(out, epilogue="gate", activation=activation)
        routes.run_wgmma(out, epilogue="gate", activation=activation)
        if routes.cublas:
            both = routes.run_cublas(self.new([routes.num_rows, width], self.dtype))
            self.run(
                self.pointwise(pointwise.gate, both, activation, rows=routes.cublas), both, out
            )
        return out

    def _rope_and_write(self, routes: Routes, write: RopeAndWrite) -> Var:
        spec = write.heads.attention
        q = self.new([routes.num_rows, spec.q_width], self.dtype)
        routes.run_few(q, *write.operands, epilogue="rope_and_write", attention=spec)
        qkv = self.new([routes.num_rows, spec.qkv_width], self.dtype)
        rounded_rows = routes.many
        if routes.matrix.bits and routes.wgmma and routes.cublas:
            # Widening has cost the weights a rounding, so these are spared the one before RoPE.
            exact = self.new([routes.num_rows, spec.qkv_width], "float32")
            routes.run_wgmma(exact, epilogue="store_float32")
            kernel = self.kernel(self.write_factory, write.heads, "float32", rows=routes.wgmma)
            self.run(kernel, exact, *write.operands, q)
            rounded_rows = routes.cublas
        else:
            routes.run_wgmma(qkv, epilogue="store")
        routes.run_cublas(qkv)
        kernel = self.kernel(self.write_factory, write.heads, rows=rounded_rows)
        return self.run(kernel, qkv, *write.operands, q)

    def _add_and_norm(self, routes: Routes, residual: Var, norm: Norm) -> Normed:
        out = self._new_normed(residual, norm, routes)
        routes.run_few(out.values, residual, norm.weights, out.pending, epilogue="add")
        if routes.wgmma:
            stages = [AddTo(residual), NextNorm(norm)]
            self._update_residual(routes.wgmma, routes.partial_sums(), stages, out)
        if routes.cublas:
            self._normalize(routes.cublas, routes.run_cublas(residual, adds=True), norm, out)
        if self.dtype == "float16":  # before its division, a large residual could pass its range
            self._normalize(routes.few, residual, norm, out)
            return out
        num_parts = width_of(residual) // PART
        return replace(out, num_parts=num_parts, pending_rows=routes.few, origin=(residual, norm))

    def _store_and_update(self, routes: Routes, stages: list[Stage]) -> Var | Normed:
        """Where more lies between two GEMMs than an epilogue can do, one kernel does it all."""
        residual = next(stage.residual for stage in stages if isinstance(stage, AddTo))
        last = stages[-1]
        out = self._new_normed(residual, last.norm, routes) if isinstance(last, NextNorm) else None
        product = self.new([routes.num_rows, width_of(residual)], "float32")
        routes.run_few(product, epilogue="store_float32")
        routes.run_cublas(product)
        for rows in filter(None, [routes.few, routes.cublas] if routes.wgmma else [ALL_ROWS]):
            self._update_residual(rows, product, stages, out)
        if routes.wgmma:
            self._update_residual(routes.wgmma, routes.partial_sums(), stages, out)
        return out or residual

    def _sum_and_update(self, routes: Routes, stages: list[Stage]) -> Var | Normed:
        """The ranks exchange bfloat16, or float32 in a float16 model, whose sums could overflow."""
        is_rounded = self.dtype == "bfloat16"
        total = SumOverRanks().run(
            self, self._store(routes, self.dtype if is_rounded else "float32")
        )
        residual = next(stage.residual for stage in stages if isinstance(stage, AddTo))
        last = stages[-1]
        out = self._new_normed(residual, last.norm) if isinstance(last, NextNorm) else None
        num_parts, rest = divmod(width_of(residual), WARP_COLUMNS)
        match stages:
            case [AddTo(), NextNorm(norm)] if out and is_rounded and routes.few and not rest:
                kernel = self.kernel(add_sum, width_of(residual), self.dtype, rows=routes.few)
                self.run(kernel, total, norm.weights, residual, out.pending, out.values)
                self._update_residual(routes.many, total, stages, out)
                origin = residual, norm
                return replace(out, num_parts=num_parts, pending_rows=routes.few, origin=origin)
        self._update_residual(ALL_ROWS, total, stages, out)
        return out or residual

    def _update_residual(
        self, rows: range, x: Var, stages: Sequence[Stage], out: Normed | None
    ) -> None:
        by_kind: dict[type, Any] = {type(stage): stage for stage in stages}
        post_norm, scale, add, multiply, next_norm = map(by_kind.get, _RESIDUAL_STAGES)
        assert add
        has_splits = len(x.ty.shape) == 3
        float8 = out.float8 if out and has_splits else None
        update = ResidualUpdate(
            width=width_of(add.residual),
            dtype=self.dtype,
            post_norm_eps=post_norm.norm.eps if post_norm else None,
            scale=scale.factor if scale else 1.0,
            has_multiplier=multiply is not None,
            next_norm_eps=next_norm.norm.eps if next_norm else None,
            has_splits=has_splits,
            gives_float8=float8 is not None,
        )
        x_dtype = [] if str(x.ty.dtype) == "float32" else [str(x.ty.dtype)]
        self.run(
            self.kernel(update_residual, update, *x_dtype, rows=rows),
            x,
            post_norm.norm.weights if post_norm else None,
            multiply.weight if multiply else None,
            next_norm.norm.weights if next_norm else None,
            add.residual,
            out.values if out else None,
            *(float8 or ()),
        )

    def _new_normed(self, x: Expr, norm: Norm, after: Routes | None = None) -> Normed:
        """After an FP8 GEMM the next is likely to be one too, so the norm gives FP8 as well."""
        squares = self.new([rows_of(x), -(-width_of(x) // PART)], "float32")
        values = self.new([rows_of(x), width_of(x)], self.dtype)
        has_float8 = after and after.takes_float8 and width_of(x) % CHUNK == 0
        float8 = after.new_float8(width_of(x)) if after and has_float8 else None
        return Normed(values=values, eps=norm.eps, pending=squares, float8=float8)

    def _normalize(self, rows: range, x: Expr, norm: Norm, out: Normed) -> None:
        kernel = self.kernel(rms_norm, width_of(x), norm.eps, self.dtype, rows=rows)
        self.run(kernel, x, norm.weights, out.values)
