"""Split-KV attention for sequences with 1 to 16 new tokens, merged without a second launch.

A block takes one item and KV head. It needs a warp for each 16 rows, and the warps left over
share out the runs of each tile, so one query and many queries both keep the whole block working on
a single read of K and V. The warps' results merge in shared memory. Those of a split sequence then
go to scratch, and the block that arrives last merges them.
"""

from collections.abc import Callable

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda.tiles import WARP_ROWS, Pipeline, WarpSoftmax, exp2, pack, reciprocal
from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.plan import ITEM_FIELDS, NO_MAXIMUM, Item
from tir_kernels.tuning import Tile

LANES = 4  # values that a thread merges
MAXIMUM, TOTAL = LANES, LANES + 1  # where it keeps their statistics
SPLITS_IN_FLIGHT = 16


def partial_width(head_dim: int) -> int:
    """A partial row: weighted values, the maximum score, the sum of weights, and padding."""
    return head_dim + 8


def row_tiles(spec: AttentionSpec, tile: Tile, num_queries: Expr) -> Expr:
    """More than one only where queries × group passes what a block's warps hold."""
    return T.ceildiv(num_queries * spec.group, tile.warps * WARP_ROWS)


@T.meta_class
class Merge:
    """A thread's log-sum-exp merge of four columns of a row."""

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec
        self.sum = T.alloc_local((LANES + 2,), "float32")

    @T.inline
    def gather(
        self, count: Expr, batch: int, load: str, dim: Expr, address: Callable[[Expr, Expr], Expr]
    ) -> None:
        """Merges `count` partial rows, with the loads of `batch` in flight together."""
        parts = T.alloc_local((batch, LANES + 2), "float32")
        for i in T.unroll(LANES + 2):
            self.sum[i] = T.Select(i == MAXIMUM, NO_MAXIMUM, 0.0)
        for first in range(0, count, batch):
            for j in T.unroll(batch):
                part: T.let = T.min(first + j, count - 1)
                T.ptx[f"{load}.v4.f32"](*[parts[j, i] for i in range(LANES)], address(part, dim))
                T.ptx[f"{load}.v2.f32"](
                    parts[j, MAXIMUM], parts[j, TOTAL], address(part, self.spec.head_dim)
                )
            peak: T.float32 = self.sum[MAXIMUM]
            for j in T.unroll(batch):
                peak = T.max(peak, parts[j, MAXIMUM])
            decay: T.float32 = exp2(self.sum[MAXIMUM] - peak)
            for i in T.unroll(LANES + 2):
                self.sum[i] = T.Select(i == MAXIMUM, peak, self.sum[i] * decay)
            for j in T.unroll(batch):
                weight: T.float32 = T.Select(first + j < count, exp2(parts[j, MAXIMUM] - peak), 0.0)
                for i in T.unroll(LANES + 2):
                    if i != MAXIMUM:
                        self.sum[i] += weight * parts[j, i]

    @T.inline
    def store(self, out: Buffer, item: Item, kv_head: Expr, row: Expr, dim: Expr) -> None:
        token, first = T.meta_var(item.locate_row(self.spec, kv_head, row))
        scale: T.float32 = reciprocal(self.sum[TOTAL])
        pairs = T.meta_var(
            [
                pack(self.spec.layout.dtype, self.sum[i] * scale, self.sum[i + 1] * scale)
                for i in (0, 2)
            ]
        )
        T.ptx["st.global.v2.b32"](out.ptr_to([token, first + dim]), *pairs)

    @T.inline
    def store_partial(self, partials: Buffer, row: list[Expr], dim: Expr) -> None:
        T.ptx["st.global.v4.f32"](
            partials.ptr_to([*row, dim]), *[self.sum[i] for i in range(LANES)]
        )
        if dim == 0:
            T.ptx["st.global.v2.f32"](
                partials.ptr_to([*row, self.spec.head_dim]), self.sum[MAXIMUM], self.sum[TOTAL]
            )


@T.inline
def _spill(warp: WarpSoftmax, results: Buffer, first_row: Expr) -> None:
    """Puts a warp's partial rows in shared memory."""
    dim = T.meta_var(warp.spec.head_dim)
    for half in T.unroll(2):
        row = T.meta_var(first_row + warp.row(half))
        for group in T.unroll(dim // 8):
            T.ptx["st.shared.v2.f32"](
                results.ptr_to([row, warp.column(group)]),
                warp.values[group, 2 * half],
                warp.values[group, 2 * half + 1],
            )
        if warp.lane % 4 == 0:
            T.ptx["st.shared.v2.f32"](
                results.ptr_to([row, dim]), warp.maximum[half], warp.total[half]
            )


def decode_attention(spec: AttentionSpec, tile: Tile) -> PrimFunc:
    """`arrivals` has a zero for each split item, KV head and row tile, and is left that way."""
    layout, dtype, kv_heads, dim = spec.layout, spec.layout.dtype, spec.num_kv_heads, spec.head_dim
    threads, block_rows, runs = 32 * tile.warps, WARP_ROWS * tile.warps, tile.keys // RUN
    width, pieces = spec.num_heads * dim, dim // LANES

    @T.prim_func
    def decode_attention(
        q_: T.handle,
        cache_: T.handle,
        layer: T.int64,
        tables_: T.handle,
        items_: T.handle,
        partials_: T.handle,
        arrivals_: T.handle,
        out_: T.handle,
    ) -> None:
        tokens, layers, blocks, seqs, table_width = (
            T.int64(),
            T.int64(),
            T.int64(),
            T.int64(),
            T.int64(),
        )
        num_items, num_partials, max_rows, num_counters = T.int64(), T.int64(), T.int64(), T.int64()
        q = T.match_buffer(q_, (tokens, width), dtype)
        cache = T.match_buffer(cache_, (layers, blocks, layout.block_elements), dtype)
        tables = T.match_buffer(tables_, (seqs, table_width), "int32")
        items = T.match_buffer(items_, (num_items, ITEM_FIELDS), "int32")
        partials = T.match_buffer(
            partials_, (num_partials, kv_heads, max_rows, partial_width(dim)), "float32"
        )
        arrivals = T.match_buffer(arrivals_, (num_counters,), "int32")
        out = T.match_buffer(out_, (tokens, width), dtype)
        T.device_entry()
        task, row_tile = T.cta_id(
            [T.int32(num_items) * kv_heads, T.int32(T.ceildiv(max_rows, block_rows))]
        )
        thread = T.thread_id([threads])
        index, kv_head, first_row = T.meta_var(
            (task // kv_heads, task % kv_heads, row_tile * block_rows)
        )
        item = Item(items, index)
        pool = T.SMEMPool()
        pipeline = Pipeline(spec, tile, pool, item, kv_head, thread, cache, layer, tables)
        pool.move_base_to(0)
        results = pool.alloc((block_rows, partial_width(dim)), "float32")
        pool.commit()
        warp = WarpSoftmax(spec, 1, thread % 32)
        merge = Merge(spec)

        num_rows: T.let = T.min(item.num_queries * spec.group - first_row, block_rows)
        if num_rows > 0:
            row_warps: T.let = T.ceildiv(num_rows, WARP_ROWS)
            key_warps: T.let = T.min(T.truncdiv(tile.warps, row_warps), runs)
            key_warp: T.let = T.truncdiv(thread // 32, row_warps)
            pipeline.start()
            warp.start(
                q, item, kv_head, first_row + (thread // 32 - key_warp * row_warps) * WARP_ROWS
            )
            for step in range(pipeline.num_tiles):
                pipeline.advance(step)
                if key_warp < key_warps:
                    for run in range(key_warp, runs, key_warps):
                        warp.score(pipeline.keys, step % tile.stages, run * RUN)
                        warp.mask(pipeline.first_key(step) + run * RUN)
                        warp.softmax()
                        warp.accumulate(pipeline.values, step % tile.stages, run * RUN)
            warp.finish()
            T.cuda.cta_sync()
            _spill(warp, results, thread // 32 * WARP_ROWS)
            T.cuda.cta_sync()

            for piece in range(thread, num_rows * pieces, threads):
                row, column = T.meta_var((piece // pieces, piece % pieces * LANES))
                merge.gather(
                    key_warps,
                    runs,
                    "ld.shared",
                    column,
                    lambda part, i: results.ptr_to([part * row_warps * WARP_ROWS + row, i]),
                )
                if item.num_splits == 1:
                    merge.store(out, item, kv_head, first_row + row, column)
                else:
                    merge.store_partial(partials, [index, kv_head, first_row + row], column)

            if item.num_splits > 1:
                first: T.let = index - item.split
                counter: T.let = (row_tile * T.int32(num_partials) + first) * kv_heads + kv_head
                earlier: T.uint32 = T.uint32(0)
                T.cuda.cta_sync()
                if thread == 0:
                    # Releases the block's partial rows, acquires the others', and wraps to zero.
                    T.ptx["atom.acq_rel.gpu.global.inc.u32"](
                        earlier, arrivals.ptr_to([counter]), T.uint32(item.num_splits - 1)
                    )
                if T.cuda.syncthreads_or(earlier == T.uint32(item.num_splits - 1)) != 0:
                    for piece in range(thread, num_rows * pieces, threads):
                        row, column = T.meta_var(
                            (first_row + piece // pieces, piece % pieces * LANES)
                        )
                        merge.gather(
                            item.num_splits,
                            SPLITS_IN_FLIGHT,
                            "ld.global.cg",
                            column,
                            lambda part, i: partials.ptr_to([first + part, kv_head, row, i]),
                        )
                        merge.store(out, item, kv_head, row, column)

    return decode_attention
