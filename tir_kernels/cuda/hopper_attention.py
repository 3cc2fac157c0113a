"""Causal prefill attention on sm_90a, with `wgmma` and the Tensor Memory Accelerator (TMA).

One warp copies pages into shared memory, a run at a time. Each warpgroup takes 64 rows, and waits
only for that warp, so one's softmax runs while another has the tensor cores.
"""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda import hopper, ptx
from tir_kernels.cuda.hopper import COLUMNS, WARPGROUP, Boxes
from tir_kernels.cuda.prefill_attention import needs_mask, store_rows
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.cuda.tiles import Head, WarpSoftmax
from tir_kernels.knobs import WARP_ROWS, Tile
from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.plan import ITEM_FIELDS, Item
from tir_kernels.signature import with_optional

KEYS, VALUES, FREE = range(3)  # a stage's barriers
COPY = hopper.TENSOR_COPY.format(rank=2)


def _multiply(dtype: str, sums: Buffer, steps: list[list[Expr]]) -> None:
    """A step has both operands, whether to add to the sums, two signs, and what is transposed."""
    groups, kind = int(sums.ty.shape[0]), ptx.TYPES[dtype]
    registers = [sums[group, i] for group in range(groups) for i in range(4)]
    instruction = T.ptx[f"wgmma.mma_async.sync.aligned.m64n{8 * groups}k16.f32.{kind}.{kind}"]
    T.evaluate(T.ptx.wgmma.fence.sync.aligned())
    for operands in steps:
        T.evaluate(instruction(*registers, *operands))
    T.evaluate(T.ptx.wgmma.commit_group.sync.aligned())
    T.evaluate(T.ptx.wgmma.wait_group.sync.aligned(0))


@T.meta_class
class Stages:
    """Keys and values as `[stage, which, head_dim / COLUMNS, key, COLUMNS]`."""

    def __init__(self, spec: AttentionSpec, tile: Tile, pool: T.SMEMPool, item: Item) -> None:
        self.layout, self.tile, self.item = spec.layout, tile, item
        self.slices = spec.head_dim // COLUMNS
        self.num_tiles = T.Bind(T.ceildiv(item.key_end - item.key_start, tile.keys))
        shape: tuple[int, ...] = (tile.stages, 2, self.slices, tile.keys, COLUMNS)
        self.data = pool.alloc(shape, spec.layout.dtype, align=1024)
        shape = (self.slices, tile.warps * WARP_ROWS, COLUMNS)
        self.queries = pool.alloc(shape, spec.layout.dtype, align=1024)
        self.barriers = pool.alloc((tile.stages, 3), "uint64", align=8)

    def first_key(self, index: Expr) -> Expr:
        return self.item.key_start + index * self.tile.keys

    def barrier(self, index: Expr, which: Expr) -> Expr:
        return self.barriers.ptr_to([index % self.tile.stages, which])

    def wait(self, index: Expr, which: int) -> Expr:
        return T.cuda.mbarrier_wait(self.barrier(index, which), index // self.tile.stages % 2)

    def _descriptor(self, start: Expr) -> Expr:
        return hopper.descriptor(start, slice_bytes=2 * self.tile.keys * COLUMNS)

    def _steps(self, start: Expr, rows: int) -> list[Expr]:
        """Descriptors for each 16 dims of queries or keys."""
        first, dims = self._descriptor(start), range(0, self.layout.head_dim, 16)
        return [
            first + T.uint64((i // COLUMNS * rows * COLUMNS + i % COLUMNS) // CHUNK) for i in dims
        ]

    def score(self, warp: WarpSoftmax, index: Expr, thread: Expr) -> None:
        own = self.queries.ptr_to([0, thread // WARPGROUP * 4 * WARP_ROWS, 0])
        queries = self._steps(own, self.tile.warps * WARP_ROWS)
        keys = self._steps(
            self.data.ptr_to([index % self.tile.stages, KEYS, 0, 0, 0]), self.tile.keys
        )
        steps = [
            [*pair, T.bool(i > 0), 1, 1, 0, 0]
            for i, pair in enumerate(zip(queries, keys, strict=True))
        ]
        _multiply(warp.dtype, warp.scores, steps)

    def accumulate(self, warp: WarpSoftmax, index: Expr) -> None:
        first = self._descriptor(self.data.ptr_to([index % self.tile.stages, VALUES, 0, 0, 0]))
        steps = []
        for run in range(warp.runs):
            values = first + T.uint64(run * RUN * COLUMNS // CHUNK)
            steps.append([*(warp.weights[run, i] for i in range(4)), values, T.bool(True), 1, 1, 1])
        _multiply(warp.dtype, warp.values, steps)

    @T.inline
    def share_queries(self, warp: WarpSoftmax, thread: Expr) -> None:
        """`wgmma` could take them from registers, but ptxas 13.0 overwrites those in the loop."""
        for i in T.unroll(4 * warp.steps):
            row, group = T.meta_var((thread // 32 * WARP_ROWS + warp.row(i % 2), i // 2))
            place = T.meta_var([group // 8, row, warp.column(group % 8 ^ row % 8)])
            T.ptx["st.shared.b32"](self.queries.ptr_to(place), warp.queries[i // 4, i % 4])
        T.ptx.fence.proxy.async_.shared__cta()
        T.cuda.warpgroup_sync(1 + thread // WARPGROUP)

    @T.inline
    def set_up(self) -> None:
        for stage in T.unroll(self.tile.stages):
            for which in T.unroll(3):
                arrivals: T.let = T.Select(which == FREE, self.tile.warps, 1)
                T.ptx.mbarrier.init.shared.b64(self.barrier(stage, which), T.uint32(arrivals))
        T.ptx.fence.proxy.async_.shared__cta()

    @T.inline
    def produce(
        self,
        cache_map: Expr,
        first_block: Expr,
        start: Expr,
        tables: Buffer,
        kv_head: Expr,
        lane: Expr,
    ) -> None:
        """A lane copies one slice of one run. Rows before the cache's first arrive as zeros."""
        layout, tile = T.meta_var((self.layout, self.tile))
        run, part = T.meta_var((lane // self.slices, lane % self.slices))
        for index in range(self.num_tiles):
            first: T.let = self.first_key(index) + run * RUN
            row: T.int32 = -RUN - layout.block_size
            if run < tile.keys // RUN and first < self.item.key_end:
                block: T.let = first_block + tables[self.item.seq, first // layout.block_size]
                within: T.let = start + layout.key_index(kv_head, first % layout.block_size, 0)
                row = block * (layout.block_elements // layout.head_dim) + within // layout.head_dim
            if index >= tile.stages:
                self.wait(index - tile.stages, FREE)
            for which in T.unroll(2):
                if lane == 0:
                    T.ptx.mbarrier.arrive.expect_tx.shared.b64(
                        self.barrier(index, which), T.uint32(2 * tile.keys * layout.head_dim)
                    )
                T.cuda.warp_sync()
                if run < tile.keys // RUN:
                    T.ptx[COPY](
                        self.data.ptr_to([index % tile.stages, which, part, run * RUN, 0]),
                        cache_map,
                        part * COLUMNS,
                        row + which * layout.block_size,
                        self.barrier(index, which),
                    )

    @T.inline
    def clear_dead_values(self, index: Expr, thread: Expr) -> None:
        """The last run's dead slots may hold NaN, and 0 × NaN is NaN."""
        live: T.let = self.item.key_end - self.first_key(index)
        if live < self.tile.keys and live % RUN > 0:
            key: T.let = live // RUN * RUN + thread % WARPGROUP // 8
            if key >= live:
                for part in T.unroll(self.slices):
                    place = T.meta_var(
                        [index % self.tile.stages, VALUES, part, key, thread % 8 * 8]
                    )
                    T.ptx["st.shared.v4.b32"](self.data.ptr_to(place), *[T.uint32(0)] * 4)
            T.ptx.fence.proxy.async_.shared__cta()
            T.cuda.warpgroup_sync(1 + thread // WARPGROUP)


def hopper_attention(spec: AttentionSpec, tile: Tile) -> PrimFunc:
    """A block takes one item and KV head."""
    layout, dtype, kv_heads, dim = spec.layout, spec.layout.dtype, spec.num_kv_heads, spec.head_dim
    width, consumers = spec.num_heads * dim, 32 * tile.warps
    threads = consumers + WARPGROUP

    @T.prim_func
    def hopper_attention(
        q_: T.handle,
        cache_: T.handle,
        layer: T.int64,
        tables_: T.handle,
        sinks_: T.handle,
        items_: T.handle,
        out_: T.handle,
    ) -> None:
        tokens, layers, blocks = T.int64(), T.int64(), T.int64()
        seqs, table_width, num_items = T.int64(), T.int64(), T.int64()
        q = T.match_buffer(q_, (tokens, width), dtype)
        cache = T.match_buffer(cache_, (layers, blocks, layout.block_elements), dtype)
        tables = T.match_buffer(tables_, (seqs, table_width), "int32")
        sinks = T.match_buffer(sinks_, (spec.num_heads,), "float32")
        items = T.match_buffer(items_, (num_items, ITEM_FIELDS), "int32")
        out = T.match_buffer(out_, (tokens, width), dtype)
        cache_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        cache_rows = T.meta_var(layers * blocks * (layout.block_elements // dim))
        Boxes(extents=(dim, cache_rows), strides=(dim,), box=(COLUMNS, RUN)).encode(
            cache_map, cache
        )
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        task = T.cta_id([T.int32(num_items) * kv_heads])
        thread = T.thread_id([threads])
        kv_head, first_row = T.meta_var((task % kv_heads, thread // 32 * WARP_ROWS))
        item = Item(items, task // kv_heads)
        pool = T.SMEMPool()
        stages = Stages(spec, tile, pool, item)
        pool.commit()
        warp = WarpSoftmax(spec, tile.keys // RUN, thread % 32)
        if item.num_queries > 0:
            if thread == 0:
                stages.set_up()
            T.cuda.cta_sync()
            if thread >= consumers:
                T.ptx["setmaxnreg.dec.sync.aligned.u32"](hopper.PRODUCER_REGISTERS)
                if thread < consumers + 32:
                    first_block: T.let = T.int32(layout.slab(layer) * blocks)
                    start = T.meta_var(T.int32(layout.start(layer)))
                    stages.produce(
                        T.address_of(cache_map), first_block, start, tables, kv_head, thread % 32
                    )
            else:
                T.ptx["setmaxnreg.inc.sync.aligned.u32"](hopper.consumer_registers(consumers))
                warp.start(q, item, kv_head, first_row)
                if spec.has_sinks:
                    warp.start_from_sinks(sinks, kv_head, first_row)
                stages.share_queries(warp, thread)
                for index in range(stages.num_tiles):
                    stages.wait(index, KEYS)
                    stages.score(warp, index, thread)
                    if needs_mask(spec, tile, item, stages.first_key(index)):
                        warp.mask(stages.first_key(index))
                    warp.softmax()
                    stages.wait(index, VALUES)
                    stages.clear_dead_values(index, thread)
                    stages.accumulate(warp, index)
                    if thread % 32 == 0:
                        T.ptx.mbarrier.arrive.shared.b64(stages.barrier(index, FREE))
                store_rows(warp, out, item, Head(spec, kv_head), first_row)

    return with_optional(hopper_attention, sinks=spec.has_sinks)
