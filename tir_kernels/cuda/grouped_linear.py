"""The experts' GEMMs on `mma.sync`: the few-row GEMM's block, for each item and tile of channels.

The gate and up GEMM waits for the routing before it lets the next kernel start. So the down GEMM
can read the routing at once, and fetches its first weights while the other still runs.
"""

import math
from dataclasses import dataclass, replace

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.activations import Gating
from tir_kernels.cuda import ptx
from tir_kernels.cuda.epilogues import PART, Gate, Pair, Store
from tir_kernels.cuda.linear import Ending
from tir_kernels.cuda.linear_tiles import Block, Stages, Warp
from tir_kernels.cuda.mxfp4 import Mxfp4Warp
from tir_kernels.cuda.routing import EXPERT, FIRST_PAIR, ITEM_FIELDS, NUM_PAIRS, find_item
from tir_kernels.formats import CudaMxfp4, WeightFormat
from tir_kernels.knobs import LinearTile
from tir_kernels.signature import with_optional


@dataclass(frozen=True, kw_only=True)
class GroupedGemm:
    """One of a layer's two. Its results have a row for each pair."""

    matrix: WeightFormat  # of all the experts. With a gate, all their gates and then all their ups
    num_experts: int
    has_bias: bool
    gating: Gating | None = None

    @property
    def expert_matrix(self) -> WeightFormat:
        return replace(self.matrix, out_features=self.matrix.out_features // self.num_experts)

    @property
    def out_width(self) -> int:
        return self.expert_matrix.out_features // (2 if self.gating else 1)

    @property
    def out_dtype(self) -> str:
        """What is added to the residual could pass float16's range."""
        return (
            "float32" if self.matrix.dtype == "float16" and not self.gating else self.matrix.dtype
        )


@T.meta_class
class ExpertBlock(Block):
    """Its `first_token` and `num_tokens` count the pairs of an item. With `pair_tokens`, `x` has a
    row for each token, and otherwise one for each pair.

    The two channels that the epilogue takes together are a gate and its up, or else from the two
    halves of the expert's rows.
    """

    def __init__(
        self,
        gemm: GroupedGemm,
        tile: LinearTile,
        *,
        item: Buffer,
        channel_tile: Expr,
        thread: Expr,
        x: Buffer,
        pair_tokens: Buffer | None,
    ) -> None:
        self.matrix = gemm.matrix
        self.tile = tile
        self.thread = thread
        self.x = x
        self.pair_tokens = pair_tokens
        self.half = gemm.expert_matrix.out_features // 2
        self.span = gemm.matrix.out_features // 2 if gemm.gating else self.half
        self.first_channel = T.Bind(item[EXPERT] * gemm.out_width)
        self.first_pair = T.Bind(channel_tile * tile.pairs)
        self.first_token = T.Bind(item[FIRST_PAIR])
        self.num_tokens = T.Bind(item[NUM_PAIRS])
        self.split = self.first_step = T.int32(0)
        self.num_steps = T.int32(math.ceil(gemm.matrix.in_features / tile.depth))
        self.zero = T.Bind(ptx.hidden_zero())

    def channel(self, pair: Expr, side: Expr) -> Expr:
        """A tile that reaches past the expert's rows repeats its last ones."""
        return self.first_channel + side * self.span + T.min(self.first_pair + pair, self.half - 1)

    def has_pair(self, pair: Expr, first_channel: Expr) -> Expr:
        return self.first_pair + pair < self.half

    def input_row(self, row: Expr) -> Expr:
        pair = self.first_token + T.Select(row < self.num_tokens, row, 0)
        if self.pair_tokens is None:
            return pair
        return T.Bind(T.if_then_else(self.x.ty.shape[0] == 1, 0, self.pair_tokens[pair]))


@T.meta_class
class ExpertEpilogue(Store):
    """Numbers the channels from the expert's first."""

    def __init__(self, gemm: GroupedGemm, block: ExpertBlock, out: Buffer) -> None:
        self.inner = Gate(gemm.gating, out) if gemm.gating else Store(out)
        self.first_channel = block.first_channel

    def finish(self, token: Expr, channels: Pair, values: Pair, _: list[Expr], live: Expr) -> None:
        own = channels[0] - self.first_channel, channels[1] - self.first_channel
        self.inner.finish(token, own, values, [], live)


@T.inline
def _main_loop(block: ExpertBlock, stages: Stages, warp: Warp, rows: int) -> None:
    for step in range(block.num_steps):
        stages.advance(step)
        warp.accumulate(stages, rows)


def _multiply(block: ExpertBlock, stages: Stages, warp: Warp, rows: int) -> None:
    """Most items are far from full, so the loop comes in heights that double, from `rows` on."""
    if rows >= block.tile.rows:
        _main_loop(block, stages, warp, block.tile.rows)
        return
    with T.If(block.num_tokens <= rows):
        with T.Then():
            _main_loop(block, stages, warp, rows)
        with T.Else():
            _multiply(block, stages, warp, 2 * rows)


def grouped_linear(gemm: GroupedGemm, tile: LinearTile, norm_eps: float | None) -> PrimFunc:
    """With a gate, it gathers its inputs by `pair_tokens`, and finishes their norm."""
    matrix = gemm.matrix
    is_gated = gemm.gating is not None
    channel_tiles = math.ceil(gemm.expert_matrix.out_features / tile.channels)
    warp_kind = Mxfp4Warp if isinstance(matrix, CudaMxfp4) else Warp

    @T.prim_func
    def grouped_linear(
        scores_: T.handle,
        items_: T.handle,
        pair_tokens_: T.handle,
        x_: T.handle,
        squares_: T.handle,
        num_parts: T.int64,
        weight_: T.handle,
        bias_: T.handle,
        out_: T.handle,
    ) -> None:
        tokens, pairs, item_rows = T.int64(), T.int64(), T.int64()
        scores = T.match_buffer(scores_, (tokens, gemm.num_experts), "float32")
        items = T.match_buffer(items_, (item_rows, ITEM_FIELDS), "int32")
        pair_tokens = T.match_buffer(pair_tokens_, (pairs,), "int32")
        x = T.match_buffer(x_, (tokens if is_gated else pairs, matrix.in_features), matrix.dtype)
        squares = T.match_buffer(
            squares_, (tokens, math.ceil(matrix.in_features / PART)), "float32"
        )
        weight = T.match_buffer(weight_, matrix.shape, matrix.storage_dtype)
        bias = T.match_buffer(bias_, (matrix.out_features,), "float32")
        out = T.match_buffer(out_, (pairs, gemm.out_width), gemm.out_dtype)
        T.device_entry()
        T.attr({ptx.PLACES_OWN_WAIT: 1})
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": tile.blocks})
        number = T.cta_id([T.int32(item_rows) * channel_tiles])
        thread = T.thread_id([tile.threads])
        item = T.alloc_local((ITEM_FIELDS,), "int32")

        if is_gated:
            ptx.wait_for_earlier_kernels()
        ptx.let_next_kernel_start()
        find_item(item, scores, items, number // channel_tiles, thread % 32)
        block = ExpertBlock(
            gemm,
            tile,
            item=item,
            channel_tile=number % channel_tiles,
            thread=thread,
            x=x,
            pair_tokens=pair_tokens if is_gated else None,
        )
        pool = T.SMEMPool()
        stages = Stages(block, pool, weight)
        pool.move_base_to(0)
        ending = Ending(block, ExpertEpilogue(gemm, block, out), pool)
        pool.commit()
        warp = warp_kind(block)
        if block.num_tokens > 0:
            stages.start()
            ending.prepare(squares, T.int32(num_parts), norm_eps)
            warp.start(weight, None)
            _multiply(block, stages, warp, 8)
            warp.finish(None)
            T.cuda.cta_sync()
            warp.spill(ending.results)
            T.cuda.cta_sync()
            ending.finish(bias if gemm.has_bias else None, norm_eps is not None)

    return with_optional(
        grouped_linear,
        **dict.fromkeys(("squares", "num_parts"), norm_eps is not None),
        pair_tokens=is_gated,
        bias=gemm.has_bias,
    )
