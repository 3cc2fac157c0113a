"""Split-KV attention for sequences with 1 to 16 new tokens, merged without a second launch.

A block takes one worker's items, for one KV head. It needs a warp for each 16 rows, and the warps
left over share out the runs of each tile, so one query and many queries both keep the whole block
working on a single read of K and V. The warps' results merge in shared memory. Those of a split
sequence then go to scratch, and the block that arrives last merges them.
"""

from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda import ptx
from tir_kernels.cuda.ptx import exp2, pack
from tir_kernels.cuda.tiles import Head, Pipeline, WarpSoftmax, reciprocal
from tir_kernels.knobs import WARP_ROWS, Tile
from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.plan import ITEM_FIELDS, NO_MAXIMUM, Item
from tir_kernels.signature import with_optional

LANES = 4  # floats in a load
LOADS_IN_FLIGHT = 16
EARLY_BLOCKS = 384  # later ones start when there is nothing left to wait for


def partial_width(spec: AttentionSpec) -> int:
    """A partial row: weighted values, the maximum score, the sum of weights, and padding."""
    return spec.value_dim + 8


def row_tiles(spec: AttentionSpec, tile: Tile, num_queries: Expr) -> Expr:
    """More than one only where queries × group passes what a block's warps hold."""
    return T.ceildiv(num_queries * spec.group, tile.warps * WARP_ROWS)


@T.meta_class
class Merge:
    """A thread's log-sum-exp merge of `vectors` × 4 columns of a row."""

    def __init__(self, spec: AttentionSpec, vectors: int) -> None:
        self.spec, self.vectors, self.stride = spec, vectors, spec.value_dim // vectors
        self.sums = T.alloc_local((vectors, LANES), "float32")
        self.maximum, self.total = (T.alloc_local((1,), "float32") for _ in range(2))

    @T.inline
    def gather(
        self, count: Expr, batch: int, load: str, dim: Expr, address: Callable[[Expr, Expr], Expr]
    ) -> None:
        """Merges `count` partial rows, with the loads of `batch` in flight together."""
        parts = T.alloc_local((batch, self.vectors, LANES), "float32")
        maxima, totals = T.meta_var([T.alloc_local((batch,), "float32") for _ in range(2)])
        self.maximum[0] = NO_MAXIMUM
        self.total[0] = 0.0
        for i in T.unroll(self.vectors * LANES):
            self.sums[i // LANES, i % LANES] = 0.0
        for first in range(0, count, batch):
            for j in T.unroll(batch):
                part: T.let = T.min(first + j, count - 1)
                for v in T.unroll(self.vectors):
                    values = T.meta_var([parts[j, v, i] for i in range(LANES)])
                    T.ptx[f"{load}.v4.f32"](*values, address(part, dim + v * self.stride))
                T.ptx[f"{load}.v2.f32"](maxima[j], totals[j], address(part, self.spec.value_dim))
            peak: T.float32 = self.maximum[0]
            for j in T.unroll(batch):
                peak = T.max(peak, maxima[j])
            decay: T.float32 = exp2(self.maximum[0] - peak)
            self.maximum[0] = peak
            self.total[0] *= decay
            for i in T.unroll(self.vectors * LANES):
                self.sums[i // LANES, i % LANES] *= decay
            for j in T.unroll(batch):
                weight: T.float32 = T.Select(first + j < count, exp2(maxima[j] - peak), 0.0)
                self.total[0] += weight * totals[j]
                for i in T.unroll(self.vectors * LANES):
                    self.sums[i // LANES, i % LANES] += weight * parts[j, i // LANES, i % LANES]

    @T.inline
    def store(self, out: Buffer, item: Item, head: Head, row: Expr, dim: Expr) -> None:
        token, first = T.meta_var(head.locate_output(item, row))
        scale: T.float32 = reciprocal(self.total[0])
        for v in T.unroll(self.vectors):
            values = T.meta_var([self.sums[v, i] * scale for i in range(LANES)])
            pairs = T.meta_var([pack(self.spec.layout.dtype, *values[i : i + 2]) for i in (0, 2)])
            T.ptx["st.global.v2.b32"](out.ptr_to([token, first + dim + v * self.stride]), *pairs)

    @T.inline
    def store_partial(self, partials: Buffer, row: list[Expr], dim: Expr) -> None:
        for v in T.unroll(self.vectors):
            values = T.meta_var([self.sums[v, i] for i in range(LANES)])
            T.ptx["st.global.v4.f32"](partials.ptr_to([*row, dim + v * self.stride]), *values)
        if dim == 0:
            statistics = T.meta_var(partials.ptr_to([*row, self.spec.value_dim]))
            T.ptx["st.global.v2.f32"](statistics, self.maximum[0], self.total[0])


@T.inline
def _spill(warp: WarpSoftmax, results: Buffer, first_row: Expr) -> None:
    """Puts a warp's partial rows in shared memory."""
    dim = T.meta_var(warp.spec.value_dim)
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


@T.meta_class
class Task:
    """A block's work on one item."""

    def __init__(
        self, pipeline: Pipeline, item: Item, merge: Merge, row_tile: Expr, width: int
    ) -> None:
        """A warp takes `width` keys at a time."""
        self.width = width
        self.pipeline, self.item, self.merge, self.row_tile = pipeline, item, merge, row_tile
        self.spec = spec = merge.spec
        self.tile = pipeline.tile
        self.head = pipeline.head
        self.thread = pipeline.thread
        block_rows, self.runs = WARP_ROWS * self.tile.warps, self.tile.keys // width
        self.first_row = row_tile * block_rows
        self.num_rows = T.Bind(T.min(item.num_queries * spec.group - self.first_row, block_rows))
        self.row_warps = T.Bind(T.max(T.ceildiv(self.num_rows, WARP_ROWS), 1))
        self.key_warps = T.Bind(T.min(T.truncdiv(self.tile.warps, self.row_warps), self.runs))

    def pieces(self) -> Any:
        """A loop over this thread's share of the rows' values."""
        count = self.num_rows * (self.merge.stride // LANES)
        return T.serial(self.thread, count, step=32 * self.tile.warps)

    def locate(self, piece: Expr) -> tuple[Expr, Expr]:
        per_row = self.merge.stride // LANES
        return piece // per_row, piece % per_row * LANES

    @T.inline
    def attend(self, q: Buffer, sinks: Buffer, results: Buffer) -> None:
        pipeline, item, index = T.meta_var((self.pipeline, self.item, self.thread // 32))
        warp = WarpSoftmax(self.spec, self.width // RUN, self.thread % 32)
        key_warp: T.let = T.truncdiv(index, self.row_warps)
        pipeline.start(item)
        own_rows: T.let = (index - key_warp * self.row_warps) * WARP_ROWS
        warp.start(q, item, self.head.kv_head, self.first_row + own_rows)
        if self.spec.has_sinks:
            if item.split == 0 and key_warp == 0:
                warp.start_from_sinks(sinks, self.head.kv_head, self.first_row + own_rows)
        for step in range(pipeline.num_tiles(item)):
            pipeline.advance(item, step)
            if key_warp < self.key_warps:
                for run in range(key_warp, self.runs, self.key_warps):
                    warp.score(pipeline.keys, step % self.tile.stages, run * self.width)
                    warp.mask(pipeline.first_key(item, step) + run * self.width)
                    warp.softmax()
                    warp.accumulate(pipeline.values, step % self.tile.stages, run * self.width)
        warp.finish()
        T.cuda.cta_sync()
        _spill(warp, results, index * WARP_ROWS)
        T.cuda.cta_sync()

    @T.inline
    def merge_warps(self, results: Buffer, partials: Buffer, worker: Expr, out: Buffer) -> None:
        for piece in self.pieces():
            row, column = T.meta_var(self.locate(piece))
            self.merge.gather(
                self.key_warps,
                min(self.runs, self.tile.warps, 4),
                "ld.shared",
                column,
                lambda part, i: results.ptr_to([part * self.row_warps * WARP_ROWS + row, i]),
            )
            if self.item.num_splits == 1:
                self.merge.store(out, self.item, self.head, self.first_row + row, column)
            else:
                slot: T.let = self.item.first_partial(worker) + self.item.split
                self.merge.store_partial(
                    partials, [slot, self.head.index, self.first_row + row], column
                )
        T.cuda.cta_sync()

    @T.inline
    def merge_splits(self, partials: Buffer, arrivals: Buffer, worker: Expr, out: Buffer) -> None:
        item, head = T.meta_var((self.item, self.head))
        first: T.let = item.first_partial(worker)
        slot: T.let = self.row_tile * T.int32(partials.ty.shape[0]) + first
        earlier: T.uint32 = T.uint32(0)
        if self.thread == 0:
            # Releases the block's partial rows, acquires the others', and wraps to zero.
            T.ptx["atom.acq_rel.gpu.global.inc.u32"](
                earlier,
                arrivals.ptr_to([slot * self.spec.num_head_tasks + head.index]),
                T.uint32(item.num_splits - 1),
            )
        if T.cuda.syncthreads_or(earlier == T.uint32(item.num_splits - 1)) != 0:
            for piece in self.pieces():
                row, column = T.meta_var(self.locate(piece))
                self.merge.gather(
                    item.num_splits,
                    LOADS_IN_FLIGHT // self.merge.vectors,
                    "ld.global.cg",
                    column,
                    lambda part, i: partials.ptr_to(
                        [first + part, head.index, self.first_row + row, i]
                    ),
                )
                self.merge.store(out, item, head, self.first_row + row, column)


def decode_attention(spec: AttentionSpec, tile: Tile, many_queries: bool) -> PrimFunc:
    """`arrivals` has a zero for each partial, KV head and row tile, and is left that way."""
    layout = spec.layout
    dtype = layout.dtype
    head_tasks = spec.num_head_tasks
    # With many rows a warp has more runs to itself, and two at a time keep it busier.
    takes_two_runs = many_queries and spec.head_dim <= 128 and not layout.fp8
    warp_keys = min(2 * RUN, tile.keys) if takes_two_runs else RUN
    min_blocks = 1
    if tile.warps <= 4 and spec.head_dim <= 128:
        min_blocks = 2 if takes_two_runs and spec.head_dim > 64 else 3
    vectors = 4 if many_queries else 1  # so that the merge of several queries is still one pass
    block_rows = WARP_ROWS * tile.warps
    width = spec.q_width

    @T.prim_func
    def decode_attention(
        q_: T.handle,
        cache_: T.handle,
        layer: T.int64,
        tables_: T.handle,
        sinks_: T.handle,
        items_: T.handle,
        starts_: T.handle,
        partials_: T.handle,
        arrivals_: T.handle,
        out_: T.handle,
    ) -> None:
        tokens, layers, blocks, seqs = T.int64(), T.int64(), T.int64(), T.int64()
        table_width, num_items, num_starts = T.int64(), T.int64(), T.int64()
        num_partials, max_rows, num_counters = T.int64(), T.int64(), T.int64()
        q = T.match_buffer(q_, (tokens, width), dtype)
        cache = T.match_buffer(
            cache_, (layers, blocks, layout.block_elements), layout.storage_dtype
        )
        tables = T.match_buffer(tables_, (seqs, table_width), "int32")
        sinks = T.match_buffer(sinks_, (spec.num_heads,), "float32")
        items = T.match_buffer(items_, (num_items, ITEM_FIELDS), "int32")
        starts = T.match_buffer(starts_, (num_starts,), "int32")
        partials = T.match_buffer(
            partials_, (num_partials, head_tasks, max_rows, partial_width(spec)), "float32"
        )
        arrivals = T.match_buffer(arrivals_, (num_counters,), "int32")
        out = T.match_buffer(out_, (tokens, width), dtype)
        T.device_entry()
        T.attr({ptx.PLACES_OWN_WAIT: 1})
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": min_blocks})
        number, row_tile = T.cta_id(
            [T.int32(num_starts - 1) * head_tasks, T.int32(T.ceildiv(max_rows, block_rows))]
        )
        thread = T.thread_id([32 * tile.warps])
        worker = T.meta_var(number // head_tasks)
        head = Head(spec, number % head_tasks)
        pool = T.SMEMPool()
        pipeline = Pipeline(spec, tile, pool, head, thread, cache, layer, tables, read_once=True)
        pool.move_base_to(0)
        results = pool.alloc((block_rows, partial_width(spec)), "float32")
        pool.commit()

        # The plan can be read at once: a kernel that waited for the planner has come between.
        ptx.let_next_kernel_start()
        first: T.let = starts[worker]
        end: T.let = starts[worker + 1]
        if first < end:
            if number < EARLY_BLOCKS:
                pipeline.prefetch(Item(items, first))
            ptx.wait_for_earlier_kernels()
        for index in range(first, end):
            task = Task(pipeline, Item(items, index), Merge(spec, vectors), row_tile, warp_keys)
            if task.num_rows > 0:
                task.attend(q, sinks, results)
                if index + 1 < end:
                    pipeline.prefetch(Item(items, index + 1))
                task.merge_warps(results, partials, worker, out)
                if task.item.num_splits > 1:
                    task.merge_splits(partials, arrivals, worker, out)

    return with_optional(decode_attention, sinks=spec.has_sinks)
