"""The operators, as far as they are the same on every back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from tvm import relax, tirx
from tvm.relax import Expr, Var

from relax_models.ops.emitter import Emitter
from relax_models.ops.ranks import inputs_in_order
from relax_models.ops.stages import AddAdapters, RmsNorm, Stage
from relax_models.ops.values import (
    AttentionPlan,
    DeltaNetLayer,
    ExpertLayer,
    JoinedLinear,
    Linear,
    Norm,
    Normed,
    Size,
    StatePlan,
    States,
    rows_of,
    sizes,
    tensor,
    width_of,
)
from tir_kernels import delta_net, lora, plan, pointwise, simple
from tir_kernels.backend import Backend
from tir_kernels.copy_blocks import copy_blocks
from tir_kernels.knobs import Splitting
from tir_kernels.layout import MAX_DECODE_QUERIES, AttentionSpec, CacheLayout, DeltaNetSpec
from tir_kernels.pointwise import Rows
from tir_kernels.tuning import Tuning

Factory = Callable[..., tirx.PrimFunc]


class Ops(Emitter, ABC):
    """A back end's lowering defines the abstract methods."""

    backend: ClassVar[Backend]
    write_factory: ClassVar[Factory]  # of the kernel behind `RopeAndWrite`
    pending_ndim: ClassVar[int]  # of what `rms_norm` leaves pending

    def __init__(self, tuning: Tuning, dtype: str) -> None:
        super().__init__()
        self.tuning = tuning
        self.dtype = dtype
        self.activation_dtype = self.backend.activation_dtype(dtype)

    def linear(
        self, x: Var | Normed, layer: Linear | JoinedLinear, stages: Sequence[Stage] = ()
    ) -> Var | Normed:
        """x · layerᵀ + bias, and then each stage. With no stages, the result is float32."""
        inputs = x if isinstance(x, Normed) else Normed(values=self.as_activations(x))
        unfused = list(stages)
        if isinstance(layer, JoinedLinear):
            result = self._join([self.linear(inputs, part) for part in layer.parts], layer.bias)
        else:
            result, unfused = self.gemm(self._in_order(inputs, layer), layer, unfused)
        return self.apply(result, unfused)

    def apply(self, x: Var, stages: Sequence[Stage]) -> Var | Normed:
        """Runs each stage as plain kernels."""
        for stage in stages:
            x = stage.run(self, x)
        return x

    def mix_experts(
        self, x: Normed, scores: Var, layer: ExpertLayer, stages: Sequence[Stage] = ()
    ) -> Var | Normed:
        """`[tokens, hidden]` in float32, and then each stage. For a back end with `has_experts`."""
        raise NotImplementedError

    def plan_adapters(self, slots: Var, adapters: Var) -> Var:
        """Whatever a back end's LoRA kernels want to know of each token's slot."""
        return slots

    def add_adapters(self, x: Var, stage: AddAdapters) -> Var:
        inputs = stage.finished_inputs(self)
        inner = self.new([rows_of(x), stage.shape.inner_width], "float32")
        shrink = self.kernel(lora.shrink, stage.shape, str(inputs.ty.dtype))
        self.run(shrink, inputs, stage.slots, stage.adapters, stage.down_start, inner)
        expand = self.kernel(lora.expand, stage.shape)
        return self.run(expand, x, inner, stage.slots, stage.adapters, stage.up_start, x)

    def _join(self, results: list[Var], bias: Expr | None) -> Var:
        widths = tuple(map(width_of, results))
        out = self.new([rows_of(results[0]), sum(widths)], "float32")
        kernel = self.kernel(simple.join_columns, widths, bias is not None, self.backend)
        return self.run(kernel, *results, bias, out)

    def _in_order(self, x: Normed, layer: Linear) -> Normed:
        if layer.column_order is None:
            return x
        values = self.finish_norm(x)
        if layer.ranks:
            return Normed(values=inputs_in_order(self, values, layer.column_order, layer.ranks))
        out = self.new([rows_of(values), width_of(values)], self.activation_dtype)
        kernel = self.kernel(
            simple.gather_columns, width_of(out), self.activation_dtype, self.backend
        )
        return Normed(values=self.run(kernel, values, layer.column_order, out))

    @abstractmethod
    def gemm(
        self, x: Normed, layer: Linear, stages: list[Stage]
    ) -> tuple[Var | Normed, list[Stage]]:
        """Fuses as many of the first stages as it can. Gives its result, and the stages left."""

    @abstractmethod
    def rms_norm(self, x: Expr, norm: Norm) -> Normed: ...

    @abstractmethod
    def finish_norm(self, x: Normed) -> Var:
        """The rows with nothing pending, for a kernel other than a GEMM."""

    def pointwise(
        self, factory: Factory, x: Expr, *parameters: Any, rows: range | None = None
    ) -> Expr | None:
        """A kernel of `tir_kernels.pointwise`, for rows like `x`."""
        return self.kernel(factory, self.rows_like(x), *parameters, rows=rows)

    def rows_like(self, x: Expr) -> Rows:
        return Rows(width=width_of(x), dtype=str(x.ty.dtype), backend=self.backend)

    def as_activations(self, x: Var) -> Var:
        return self._cast(x, self.activation_dtype)

    def _cast(self, x: Var, dtype: str) -> Var:
        if str(x.ty.dtype) == dtype:
            return x
        out = self.new([rows_of(x), width_of(x)], dtype)
        return self.run(self.pointwise(pointwise.cast, x, dtype), x, out)

    def embed(self, token_ids: Expr, table: Linear, scale: float) -> Var:
        """`[tokens, width]` in float32."""
        out = self.new([rows_of(token_ids), table.matrix.in_features], "float32")
        kernel = self.kernel(simple.embed, table.matrix, scale, self.backend)
        return self.run(kernel, token_ids, table.weight, out)

    def gather_rows(self, x: Expr, rows: Expr) -> Var:
        dtype = str(x.ty.dtype)
        out = self.new([rows_of(rows), width_of(x)], dtype)
        return self.run(
            self.kernel(simple.gather_rows, width_of(x), dtype, self.backend), x, rows, out
        )

    def gather_items(self, vector: Expr, rows: Expr) -> Var:
        column = self.builder.emit(relax.op.reshape(vector, [rows_of(vector), 1]))
        return self.builder.emit(relax.op.reshape(self.gather_rows(column, rows), [rows_of(rows)]))

    def fill(self, length: Size, value: Size) -> Var:
        return self.run(self.kernel(simple.fill, self.backend), value, self.new([length], "int32"))

    def cache_parameter(self, layout: CacheLayout, num_slabs: Size) -> Var:
        shape = [num_slabs, *sizes("blocks"), layout.block_elements]
        return tensor("kv_cache", shape, layout.storage_dtype)

    def new_cache(self, layout: CacheLayout, num_slabs: int, num_blocks: Size) -> Var:
        elements = layout.block_elements
        blocks = self.new([num_slabs * num_blocks, elements], layout.storage_dtype)
        self.run(self.clearing_kernel(layout), blocks)
        return self.builder.emit(relax.op.reshape(blocks, [num_slabs, num_blocks, elements]))

    def clearing_kernel(self, layout: CacheLayout) -> Expr | None:
        elements, dtype = layout.block_elements, layout.storage_dtype
        return self.kernel(simple.clear_cache, elements, dtype, self.backend)

    def add_copy_blocks(self, layout: CacheLayout, num_slabs: Size) -> None:
        cache = self.cache_parameter(layout, num_slabs)
        pairs = tensor("pairs", [*sizes("num_pairs"), 2])
        kernel = self.kernel(copy_blocks, layout, self.backend)
        self.export_kernel("copy_blocks", kernel, cache, pairs)

    def rotations(
        self, positions: Expr, frequencies: Expr, *, num_turning: int, amplitude: float
    ) -> Var:
        """`[tokens, head_dim]`, from `frequencies`, `[head_dim / 2]`."""
        head_dim = 2 * int(frequencies.ty.shape[0])
        kernel = self.kernel(simple.rotations, head_dim, num_turning, amplitude, self.backend)
        out = self.new([rows_of(positions), head_dim], "float32")
        return self.run(kernel, positions, frequencies, out)

    def locate_slots(self, slot_mapping: Expr, block_size: int) -> Var:
        kernel = self.kernel(simple.locate_slots, block_size, self.backend)
        return self.run(kernel, slot_mapping, self.new([rows_of(slot_mapping), 3], "int32"))

    def plan_decode(
        self,
        spec: AttentionSpec,
        seq_lens: Expr,
        *,
        num_queries: Size,
        splitting: Splitting | None = None,
    ) -> AttentionPlan:
        """Every sequence has `num_queries` new tokens: 1, or a run-time value of at most 16."""
        both_lists = self.plan_prefill(
            spec,
            seq_lens,
            query_lens=self.fill(rows_of(seq_lens), num_queries),
            num_tokens=0,
            decode_queries=num_queries,
            splitting=splitting,
        )
        return replace(both_lists, items=both_lists.items[:1])

    def plan_prefill(
        self,
        spec: AttentionSpec,
        seq_lens: Expr,
        *,
        query_lens: Expr,
        num_tokens: Size,
        decode_queries: Size = MAX_DECODE_QUERIES,
        splitting: Splitting | None = None,
    ) -> AttentionPlan:
        """`decode_queries` is the most that an item of the decode list can have."""
        splitting = splitting or self.tuning.splitting(spec)
        seqs = rows_of(seq_lens)
        tile_queries = self.tile_queries(spec)
        wave = plan.wave_workers(splitting.num_tasks, spec)
        workers = self.max_workers(wave, seqs)
        num_prefill_items = plan.max_prefill_items(seqs, num_tokens, tile_queries)
        decode = self.new([seqs + workers, plan.ITEM_FIELDS], "int32")
        prefill = self.new([num_prefill_items, plan.ITEM_FIELDS], "int32")
        starts = self.new([workers + 1], "int32")
        last_rows = self.new([seqs], "int32")
        kernel = self.kernel(plan.plan_attention, tile_queries, spec.window, self.backend)
        limits = (wave, splitting.min_keys, splitting.wave_keys, splitting.item_keys)
        self.run(kernel, seq_lens, query_lens, *limits, decode, starts, prefill, last_rows)
        return AttentionPlan(
            spec=spec,
            items=(decode, prefill),
            query_lens=query_lens,
            last_rows=last_rows,
            max_queries=decode_queries if isinstance(decode_queries, int) else MAX_DECODE_QUERIES,
            scratch=self.split_scratch(spec, starts, workers, decode_queries),
        )

    def attention(
        self,
        q: Expr,
        step: AttentionPlan,
        *,
        block_tables: Expr,
        cache: Expr,
        layer: Size,
        sinks: Expr | None = None,
    ) -> Var:
        """`[tokens, heads × head_dim]`, as `q` is. `sinks` is `[heads]`."""
        out = self.new([rows_of(q), step.spec.q_width], self.activation_dtype)
        self.attend_into(out, step, q, cache, layer, block_tables, sinks)
        return out

    def plan_states(self, spec: DeltaNetSpec, states: States, step: AttentionPlan) -> StatePlan:
        """A kernel that waits at its start must come between this and the first `delta_net`."""
        return StatePlan(
            states=states,
            query_lens=step.query_lens,
            last_rows=step.last_rows,
            has_long_spans=len(step.items) > 1,
        )

    def delta_net(self, x: Var, layer: DeltaNetLayer, *, plan: StatePlan, start: int) -> Var:
        """Each head's normalized result × SiLU(gates), as activations: `[tokens, value_width]`.

        `x` is the projection, also as activations. The layer's part of a state begins at `start`.
        """
        spec = layer.spec
        states = plan.states
        tokens = rows_of(x)
        x = self._cast(x, "float32")
        where = [plan.last_rows, plan.query_lens, states.slot_mapping]
        where += [states.reads, states.writes, states.values]
        qkv = self.new([tokens, spec.conv_width], "float32")
        convolve = self.kernel(delta_net.convolve, spec, self.backend)
        self.run(convolve, x, layer.taps, *where, start, qkv)
        squares = self.new([tokens, spec.conv_width // spec.key_dim], "float32")
        self.run(self.pointwise(pointwise.sum_squares, qkv, spec.key_dim), qkv, squares)
        out = self.new([tokens, spec.value_width], "float32")
        recur = self.kernel(delta_net.recur, spec, self.backend)
        self.run(recur, x, layer.rates, qkv, squares, *where, start, out)
        normed = RmsNorm(layer.norm).run(self, out)
        dtype = self.activation_dtype
        gate = self.pointwise(
            pointwise.gate_by_columns, normed, "silu", self.rows_like(x), spec.first_gate, dtype
        )
        return self.run(gate, normed, x, self.new([tokens, spec.value_width], dtype))

    def max_workers(self, wave: Size, num_seqs: Size) -> Size:
        """Of the decode list. TVM allocates their scratch for the largest value of this."""
        return plan.max_workers(wave, num_seqs)

    def new_partials(self, spec: AttentionSpec, workers: Size, queries: Size, width: int) -> Var:
        """For the results of splits. A worker has at most two.

        TVM allocates for a size's bound, so drafts of every length use one buffer, a prefill's.
        """
        queries = tirx.min(queries, MAX_DECODE_QUERIES)
        return self.new([2 * workers, spec.num_head_tasks, queries * spec.group, width], "float32")

    @abstractmethod
    def tile_queries(self, spec: AttentionSpec) -> int:
        """Queries in a prefill item."""

    @abstractmethod
    def split_scratch(
        self, spec: AttentionSpec, starts: Var, workers: Size, queries: Size
    ) -> tuple[Var, ...]:
        """What `attend_into` needs besides the lists of items."""

    @abstractmethod
    def attend_into(self, out: Var, step: AttentionPlan, *inputs: Expr) -> None:
        """`inputs` are the queries, the cache, the layer, the block tables and any sinks."""
