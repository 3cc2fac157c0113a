"""The operators that models are written in. Each emits kernel calls into a Relax function.

The residual stream is float32 on both targets. Other activations are float32 on the CPU, and have
the weights' dtype on CUDA.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import relax, tirx
from tvm.relax import Expr, Var

from tir_kernels import plan, simple
from tir_kernels.copy_blocks import copy_blocks
from tir_kernels.cpu import attention as cpu_attention
from tir_kernels.cpu import cache_write as cpu_write
from tir_kernels.cpu.linear import Epilogue, linear
from tir_kernels.cuda import cache_write as cuda_write
from tir_kernels.cuda import decode_attention, prefill_attention
from tir_kernels.cuda.bias import put_bias
from tir_kernels.cuda.tiles import WARP_ROWS
from tir_kernels.layout import MAX_DECODE_QUERIES, RUN, AttentionSpec, CacheLayout
from tir_kernels.tuning import CpuTuning, CudaTuning, Tile, cpu_tuning, cuda_tuning

Size = Any  # an int or a symbolic extent


def sizes(*names: str) -> list[tirx.Var]:
    return [tirx.Var(name, "int64") for name in names]


def tensor(name: str, shape: Sequence[Size], dtype: str = "int32") -> Var:
    return Var(name, relax.TensorType(shape, dtype))


def rows_of(x: Expr) -> Size:
    return x.ty.shape[0]


def _static_shape(x: Expr) -> tuple[int, ...]:
    return tuple(int(extent) for extent in x.ty.shape)


@dataclass(frozen=True)
class Linear:
    weight: Expr
    bias: Expr | None = None


@dataclass(frozen=True)
class HeadNorms:
    weights: Expr  # of the queries, and then of the keys
    eps: float


@dataclass(frozen=True)
class Writes:
    """What the cache write of every layer in a step shares."""

    rotations: Var
    places: Var


@dataclass(frozen=True)
class AttentionPlan:
    """What the attention of a step's layers with the same window shares."""

    spec: AttentionSpec
    block_tables: Expr
    items: tuple[Var, ...]  # the decode list, and the prefill list where queries can be many
    last_rows: Var
    max_queries: int  # of a decode item
    scratch: tuple[Var, ...]


class Ops(ABC):
    on_gpu: bool

    def __init__(self, builder: relax.BlockBuilder, spec: AttentionSpec, tuning: Any) -> None:
        self.builder, self.spec, self.tuning = builder, spec, tuning
        self.dtype = spec.layout.dtype
        self.activation_dtype = self.dtype if self.on_gpu else "float32"
        self._kernels: dict[tuple[Any, ...], relax.GlobalVar] = {}

    def kernel(self, factory: Callable[..., tirx.PrimFunc], *parameters: Any) -> relax.GlobalVar:
        """Makes each distinct kernel once, so that compile time does not follow the layer count."""
        key = (factory, *parameters)
        if key not in self._kernels:
            function = factory(*parameters).without_attr("global_symbol")
            self._kernels[key] = self.builder.add_func(function, f"tir_{factory.__name__}")
        return self._kernels[key]

    def new(self, shape: Sequence[Size], dtype: str) -> Var:
        return self.builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), dtype, 0))

    def run(self, kernel: Expr, *args: Any) -> Var:
        """Kernels write into their last arguments. Gives the very last. None is left out."""
        values = [
            tirx.const(arg, "int64") if isinstance(arg, int) else arg
            for arg in args
            if arg is not None
        ]
        types = [relax.TupleType([])] if isinstance(kernel, relax.ExternFunc) else None
        self.builder.emit(relax.Call(kernel, values, ty_args=types))
        return args[-1]

    def fill(self, length: Size, value: Size) -> Var:
        return self.run(self.kernel(simple.fill, self.on_gpu), value, self.new([length], "int32"))

    def cache_parameter(self, num_layers: Size) -> Var:
        return tensor(
            "kv_cache", [num_layers, *sizes("blocks"), self.spec.layout.block_elements], self.dtype
        )

    def new_cache(self, num_layers: int, num_blocks: Size) -> Var:
        elements = self.spec.layout.block_elements
        blocks = self.new([num_layers * num_blocks, elements], self.dtype)
        self.run(self.kernel(simple.clear_cache, elements, self.dtype, self.on_gpu), blocks)
        return self.builder.emit(relax.op.reshape(blocks, [num_layers, num_blocks, elements]))

    def export_kernel(self, name: str, kernel: Expr, *parameters: Var) -> None:
        with self.builder.function(name, list(parameters), pure=False):
            self.run(kernel, *parameters)
            self.builder.emit_func_output(relax.Tuple([]))

    def add_copy_blocks(self, num_layers: Size) -> None:
        cache, pairs = self.cache_parameter(num_layers), tensor("pairs", [*sizes("num_pairs"), 2])
        kernel = self.kernel(copy_blocks, self.spec.layout, self.on_gpu)
        self.export_kernel("copy_blocks", kernel, cache, pairs)

    def embed(self, token_ids: Expr, table: Expr) -> Var:
        shape = _static_shape(table)
        out = self.new([rows_of(token_ids), shape[1]], "float32")
        return self.run(
            self.kernel(simple.embed, shape, self.dtype, self.on_gpu), token_ids, table, out
        )

    def gather_rows(self, x: Expr, rows: Expr) -> Var:
        width = int(x.ty.shape[1])
        out = self.new([rows_of(rows), width], "float32")
        return self.run(self.kernel(simple.gather_rows, width, self.on_gpu), x, rows, out)

    def rms_norm(self, x: Expr, weight: Expr, eps: float) -> Var:
        width, dtype = int(x.ty.shape[1]), self.activation_dtype
        kernel = self.kernel(simple.rms_norm, width, eps, dtype, self.on_gpu)
        return self.run(kernel, x, weight, self.new([rows_of(x), width], dtype))

    def plan_writes(
        self, positions: Expr, frequencies: Expr, slot_mapping: Expr, amplitude: float = 1.0
    ) -> Writes:
        tokens, layout = rows_of(positions), self.spec.layout
        rotate = self.kernel(simple.rotations, layout.head_dim, amplitude, self.on_gpu)
        locate = self.kernel(simple.locate_slots, layout.block_size, self.on_gpu)
        return Writes(
            self.run(
                rotate, positions, frequencies, self.new([tokens, layout.head_dim], "float32")
            ),
            self.run(locate, slot_mapping, self.new([tokens, 3], "int32")),
        )

    def rope_and_write(
        self, qkv: Expr, norms: HeadNorms | None, writes: Writes, cache: Expr, layer: Size
    ) -> Var:
        """Writes the keys and values in place, and gives the queries."""
        spec, factory = self.spec, (cuda_write if self.on_gpu else cpu_write).rope_and_write
        kernel = self.kernel(factory, spec, norms and norms.eps)
        q = self.new([rows_of(qkv), spec.num_heads * spec.head_dim], self.activation_dtype)
        return self.run(
            kernel, qkv, norms and norms.weights, writes.rotations, writes.places, cache, layer, q
        )

    def plan_decode(
        self, seq_lens: Expr, block_tables: Expr, num_queries: Size, window: int | None
    ) -> AttentionPlan:
        """Every sequence has `num_queries` new tokens: 1, or a run-time value of at most 16."""
        query_lens = self.fill(rows_of(seq_lens), num_queries)
        step = self._plan(seq_lens, block_tables, query_lens, 0, num_queries, window)
        return replace(step, items=step.items[:1])

    def plan_prefill(
        self,
        seq_lens: Expr,
        block_tables: Expr,
        query_lens: Expr,
        num_tokens: Size,
        window: int | None,
    ) -> AttentionPlan:
        return self._plan(
            seq_lens, block_tables, query_lens, num_tokens, MAX_DECODE_QUERIES, window
        )

    def _plan(
        self,
        seq_lens: Expr,
        block_tables: Expr,
        query_lens: Expr,
        prefill_tokens: Size,
        num_queries: Size,
        window: int | None,
    ) -> AttentionPlan:
        seqs, kv_heads, splitting = rows_of(seq_lens), self.spec.num_kv_heads, self.tuning.splitting
        lengths = (
            plan.max_decode_items(seqs, splitting.num_tasks, kv_heads),
            plan.max_prefill_items(seqs, prefill_tokens, self.tile_queries),
        )
        decode, prefill = (self.new([length, plan.ITEM_FIELDS], "int32") for length in lengths)
        last_rows = self.run(
            self.kernel(plan.plan_attention, kv_heads, self.tile_queries, window, self.on_gpu),
            *(seq_lens, query_lens, splitting.num_tasks, splitting.min_keys),
            *(decode, prefill, self.new([seqs], "int32")),
        )
        max_queries = num_queries if isinstance(num_queries, int) else MAX_DECODE_QUERIES
        scratch = self._split_scratch(
            plan.max_split_items(splitting.num_tasks, kv_heads), num_queries
        )
        spec = replace(self.spec, window=window)
        return AttentionPlan(spec, block_tables, (decode, prefill), last_rows, max_queries, scratch)

    def _new_partials(self, num_items: Size, num_queries: Size, width: int) -> Var:
        return self.new(
            [num_items, self.spec.num_kv_heads, num_queries * self.spec.group, width], "float32"
        )

    def attention(self, q: Expr, step: AttentionPlan, cache: Expr, layer: int) -> Var:
        return self.attend_into(
            q, step, cache, layer, self.new(q.ty.shape.values, self.activation_dtype)
        )

    def linear(self, x: Expr, layer: Linear, width: int, dtype: str | None = None) -> Var:
        out = self.new([rows_of(x), width], dtype or self.activation_dtype)
        return self._product(x, layer, "store", out)

    def add_linear(self, residual: Var, x: Expr, layer: Linear) -> None:
        self._product(x, layer, "add", residual)

    def gated_linear(self, x: Expr, layer: Linear, width: int) -> Var:
        """silu(x · gateᵀ) * (x · upᵀ)"""
        out = self.new([rows_of(x), width], self.activation_dtype)
        return self._product(x, layer, "silu_gate", out)

    @property
    @abstractmethod
    def tile_queries(self) -> int:
        """Queries in a prefill item."""

    @abstractmethod
    def attend_into(
        self, q: Expr, step: AttentionPlan, cache: Expr, layer: Size, out: Var
    ) -> Var: ...

    @abstractmethod
    def _split_scratch(self, num_items: Size, num_queries: Size) -> tuple[Var, ...]: ...

    @abstractmethod
    def _product(self, x: Expr, layer: Linear, epilogue: Epilogue, out: Var) -> Var: ...


class CpuOps(Ops):
    on_gpu = False
    tuning: CpuTuning

    @property
    def tile_queries(self) -> int:
        return cpu_attention.TILE_QUERIES

    def attend_into(self, q: Expr, step: AttentionPlan, cache: Expr, layer: Size, out: Var) -> Var:
        kernel = self.kernel(cpu_attention.attention, step.spec, self.tuning)
        for items in step.items:
            self.run(kernel, q, cache, layer, step.block_tables, items, *step.scratch, out)
        return out

    def _split_scratch(self, num_items: Size, num_queries: Size) -> tuple[Var, ...]:
        return (
            self._new_partials(
                num_items, num_queries, cpu_attention.partial_width(self.spec.head_dim)
            ),
        )

    def _product(self, x: Expr, layer: Linear, epilogue: Epilogue, out: Var) -> Var:
        shape, width = _static_shape(layer.weight), int(out.ty.shape[1])
        kernel = self.kernel(
            linear, shape, self.dtype, width, epilogue, layer.bias is not None, self.tuning
        )
        return self.run(kernel, x, layer.weight, layer.bias, out)


class CudaOps(Ops):
    on_gpu = True
    tuning: CudaTuning

    @property
    def tile_queries(self) -> int:
        return prefill_attention.tile_queries(self.spec, self.tuning.prefill)

    def _decode_tile(self, max_queries: int) -> Tile:
        """Doubles the warps where they could not hold a task's rows."""
        tile = self.tuning.decode
        crowded = max_queries * self.spec.group > tile.warps * WARP_ROWS
        return replace(tile, warps=8) if crowded else tile

    def attend_into(self, q: Expr, step: AttentionPlan, cache: Expr, layer: Size, out: Var) -> Var:
        inputs = (q, cache, layer, step.block_tables)
        decode = self.kernel(
            decode_attention.decode_attention, step.spec, self._decode_tile(step.max_queries)
        )
        self.run(decode, *inputs, step.items[0], *step.scratch, out)
        for items in step.items[1:]:
            prefill = self.kernel(
                prefill_attention.prefill_attention, step.spec, self.tuning.prefill
            )
            self.run(prefill, *inputs, items, out)
        return out

    def _split_scratch(self, num_items: Size, num_queries: Size) -> tuple[Var, ...]:
        spec = self.spec
        counters = (
            num_items
            * spec.num_kv_heads
            * decode_attention.row_tiles(spec, self.tuning.decode, num_queries)
        )
        partials = self._new_partials(
            num_items, num_queries, decode_attention.partial_width(spec.head_dim)
        )
        return partials, self.fill(counters, 0)

    def _product(self, x: Expr, layer: Linear, epilogue: Epilogue, out: Var) -> Var:
        width, add = int(out.ty.shape[1]), epilogue == "add"
        if epilogue == "silu_gate":
            both = self.linear(x, layer, 2 * width)
            return self.run(self.kernel(simple.silu_gate, width, self.dtype), both, out)
        if layer.bias is not None:
            self.run(self.kernel(put_bias, width, str(out.ty.dtype), add), layer.bias, out)
            add = True
        return self.run(relax.ExternFunc("cublas_linear"), x, layer.weight, int(add), out)


def make_ops(
    arch: str, block_size: int, num_heads: int, num_kv_heads: int, head_dim: int, dtype: str
) -> Ops:
    """Operators for a CUDA `sm_*` or a CPU architecture, on a new module."""
    on_gpu = arch.startswith("sm_")
    layout = CacheLayout(block_size, num_kv_heads, head_dim, dtype, key_lanes=1 if on_gpu else RUN)
    builder, spec = relax.BlockBuilder(), AttentionSpec(num_heads, layout)
    if on_gpu:
        return CudaOps(builder, spec, cuda_tuning(arch, head_dim))
    return CpuOps(builder, spec, cpu_tuning(arch))
