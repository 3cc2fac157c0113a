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
from tir_kernels.layout import MAX_DECODE_QUERIES, AttentionSpec
from tir_kernels.matrix import Matrix
from tir_kernels.quick_parser import quick_parser
from tir_kernels.signature import ANY_ROWS, for_rows
from tir_kernels.tuning import Tuning

Size = Any  # an int or a symbolic extent


def sizes(*names: str) -> list[tirx.Var]:
    return [tirx.Var(name, "int64") for name in names]


def tensor(name: str, shape: Sequence[Size], dtype: str = "int32") -> Var:
    return Var(name, relax.TensorType(shape, dtype))


def rows_of(x: Expr) -> Size:
    return x.ty.shape[0]


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    weight: Expr
    bias: Expr | None = None


@dataclass(frozen=True)
class Norm:
    weights: Expr
    eps: float


@dataclass(frozen=True)
class Inputs:
    """Rows for a matrix product, which does the `rest` of their RMS norm.

    On the CPU the whole norm is left, and `rest` is its weights. On CUDA only the division can be
    left, and `rest` has each row's sum of squares in `num_parts` parts. With none, it is done.
    """

    values: Expr
    norm_eps: float | None = None
    rest: Expr | None = None
    num_parts: Size = 0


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
    write_factory: Callable[..., tirx.PrimFunc]
    partial_width: Callable[[int], int]

    def __init__(self, builder: relax.BlockBuilder, spec: AttentionSpec, tuning: Tuning) -> None:
        self.builder, self.spec, self.tuning = builder, spec, tuning
        self.dtype, self.splitting = spec.layout.dtype, tuning.splitting(spec)
        self.activation_dtype = self.dtype if self.on_gpu else "float32"
        self.rows = range(ANY_ROWS)  # the counts that the functions must serve
        self._kernels: dict[tuple[Any, ...], relax.GlobalVar] = {}

    def kernel(
        self, factory: Callable[..., tirx.PrimFunc], *parameters: Any, rows: range | None = None
    ) -> relax.GlobalVar | None:
        """Makes each distinct kernel once, so that compile time does not follow the layer count."""
        if rows and (rows.stop <= self.rows.start or rows.start >= self.rows.stop):
            return None
        key = (factory, rows, *parameters)
        if key not in self._kernels:
            with quick_parser():
                function = factory(*parameters)
            function = for_rows(function, rows) if rows else function
            function = function.without_attr("global_symbol")
            self._kernels[key] = self.builder.add_func(function, f"tir_{factory.__name__}")
        return self._kernels[key]

    def new(self, shape: Sequence[Size], dtype: str) -> Var:
        return self.builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), dtype, 0))

    def run(self, kernel: Expr | None, *args: Any) -> Var:
        """Kernels write into their last arguments. Gives the very last. None is left out."""
        values = [
            tirx.const(arg, "int64") if isinstance(arg, int) else arg
            for arg in args
            if arg is not None
        ]
        types = [relax.TupleType([])] if isinstance(kernel, relax.ExternFunc) else None
        if kernel is not None:
            self.builder.emit(relax.Call(kernel, values, ty_args=types))
        return args[-1]

    def fill(self, length: Size, value: Size) -> Var:
        return self.run(self.kernel(simple.fill, self.on_gpu), value, self.new([length], "int32"))

    def cache_parameter(self, num_layers: Size) -> Var:
        layout = self.spec.layout
        shape = [num_layers, *sizes("blocks"), layout.block_elements]
        return tensor("kv_cache", shape, layout.storage_dtype)

    def new_cache(self, num_layers: int, num_blocks: Size) -> Var:
        elements, dtype = self.spec.layout.block_elements, self.spec.layout.storage_dtype
        blocks = self.new([num_layers * num_blocks, elements], dtype)
        self.run(self.kernel(simple.clear_cache, elements, dtype, self.on_gpu), blocks)
        return self.builder.emit(relax.op.reshape(blocks, [num_layers, num_blocks, elements]))

    def export_kernel(self, name: str, kernel: Expr, *parameters: Var) -> None:
        with self.builder.function(name, list(parameters), pure=False):
            self.run(kernel, *parameters)
            self.builder.emit_func_output(relax.Tuple([]))

    def add_copy_blocks(self, num_layers: Size) -> None:
        cache, pairs = self.cache_parameter(num_layers), tensor("pairs", [*sizes("num_pairs"), 2])
        kernel = self.kernel(copy_blocks, self.spec.layout, self.on_gpu)
        self.export_kernel("copy_blocks", kernel, cache, pairs)

    def embed(self, token_ids: Expr, table: Linear) -> Var:
        out = self.new([rows_of(token_ids), table.matrix.depth], "float32")
        return self.run(self.kernel(simple.embed, table.matrix), token_ids, table.weight, out)

    def gather_rows(self, x: Expr, rows: Expr) -> Var:
        width, dtype = int(x.ty.shape[1]), str(x.ty.dtype)
        out = self.new([rows_of(rows), width], dtype)
        return self.run(self.kernel(simple.gather_rows, width, dtype, self.on_gpu), x, rows, out)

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

    def new_queries(self, like: Expr) -> Var:
        width = self.spec.num_heads * self.spec.head_dim
        return self.new([rows_of(like), width], self.activation_dtype)

    def rope_and_write(
        self, qkv: Expr, norms: Norm | None, writes: Writes, cache: Expr, layer: Size
    ) -> Var:
        """Writes the keys and values in place, and gives the queries.

        `norms` has the weights for the heads of the queries, and then of the keys.
        """
        kernel = self.kernel(self.write_factory, self.spec, norms and norms.eps)
        operands = (norms and norms.weights, writes.rotations, writes.places, cache, layer)
        return self.run(kernel, qkv, *operands, self.new_queries(qkv))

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
        spec, seqs = replace(self.spec, window=window), rows_of(seq_lens)
        wave = plan.wave_workers(self.splitting.num_tasks, spec.num_kv_heads)
        workers = plan.max_workers(wave, seqs)
        lengths = seqs + workers, plan.max_prefill_items(seqs, prefill_tokens, self.tile_queries)
        decode, prefill = (self.new([length, plan.ITEM_FIELDS], "int32") for length in lengths)
        starts = self.new([workers + 1], "int32")
        last_rows = self.run(
            self.kernel(plan.plan_attention, self.tile_queries, window, self.on_gpu),
            *(
                seq_lens,
                query_lens,
                wave,
                self.splitting.min_keys,
                self.splitting.wave_keys,
                self.splitting.item_keys,
            ),
            *(decode, starts, prefill, self.new([seqs], "int32")),
        )
        rows, width = num_queries * spec.group, self.partial_width(spec.head_dim)
        partials = self.new([2 * workers, spec.num_kv_heads, rows, width], "float32")
        scratch = self._split_scratch(starts, partials, num_queries)
        max_queries = num_queries if isinstance(num_queries, int) else MAX_DECODE_QUERIES
        return AttentionPlan(spec, block_tables, (decode, prefill), last_rows, max_queries, scratch)

    def attention(self, q: Expr, step: AttentionPlan, cache: Expr, layer: int) -> Var:
        return self.attend_into(q, step, cache, layer, self.new_queries(q))

    @property
    @abstractmethod
    def tile_queries(self) -> int:
        """Queries in a prefill item."""

    @abstractmethod
    def attend_into(
        self, q: Expr, step: AttentionPlan, cache: Expr, layer: Size, out: Var
    ) -> Var: ...

    @abstractmethod
    def _split_scratch(self, starts: Var, partials: Var, num_queries: Size) -> tuple[Var, ...]: ...

    @abstractmethod
    def rms_norm(self, x: Expr, norm: Norm) -> Inputs: ...

    @abstractmethod
    def project_and_write(
        self, x: Inputs, qkv: Linear, norms: Norm | None, writes: Writes, cache: Expr, layer: Size
    ) -> Var:
        """`rope_and_write` of x · qkvᵀ."""

    @abstractmethod
    def add_and_norm(self, residual: Var, x: Expr, layer: Linear, norm: Norm) -> Inputs:
        """Adds x · layerᵀ to the residual in place, and gives its `rms_norm`."""

    @abstractmethod
    def gated_linear(self, x: Inputs, layer: Linear) -> Var:
        """silu(x · gateᵀ) * (x · upᵀ)"""

    @abstractmethod
    def logits(self, x: Inputs, layer: Linear) -> Var:
        """x · layerᵀ in float32."""
