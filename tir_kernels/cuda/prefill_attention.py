"""Causal attention for long spans of new tokens, on top of whatever the cache already holds."""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda.ptx import pack
from tir_kernels.cuda.tiles import Head, Pipeline, WarpSoftmax, reciprocal
from tir_kernels.knobs import WARP_ROWS, Tile
from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.plan import ITEM_FIELDS, Item
from tir_kernels.signature import with_optional


def tile_queries(spec: AttentionSpec, tile: Tile) -> int:
    return tile.warps * WARP_ROWS // spec.group


def needs_mask(spec: AttentionSpec, tile: Tile, item: Item, first_key: Expr) -> Expr:
    """Most tiles are wholly visible to every query."""
    is_late = first_key + tile.keys > item.visible_end(0)
    if spec.window is None:
        return is_late
    return T.Or(is_late, first_key < item.visible_start(spec.window, item.num_queries - 1))


@T.inline
def store_rows(warp: WarpSoftmax, out: Buffer, item: Item, head: Head, first_row: Expr) -> None:
    warp.finish()
    for half in T.unroll(2):
        row: T.let = first_row + warp.row(half)
        if row < item.num_queries * warp.spec.group:
            token, first = T.meta_var(head.locate_output(item, row))
            scale: T.float32 = reciprocal(warp.total[half])
            for group in T.unroll(warp.spec.value_dim // 8):
                pair = T.meta_var([warp.values[group, 2 * half + i] * scale for i in range(2)])
                T.ptx["st.global.b32"](
                    out.ptr_to([token, first + warp.column(group)]), pack(warp.dtype, *pair)
                )


def prefill_attention(spec: AttentionSpec, tile: Tile) -> PrimFunc:
    """A block takes one item and KV head, and each of its warps takes 16 rows."""
    layout = spec.layout
    dtype = layout.dtype
    head_tasks = spec.num_head_tasks
    width = spec.q_width

    @T.prim_func
    def prefill_attention(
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
        cache = T.match_buffer(
            cache_, (layers, blocks, layout.block_elements), layout.storage_dtype
        )
        tables = T.match_buffer(tables_, (seqs, table_width), "int32")
        sinks = T.match_buffer(sinks_, (spec.num_heads,), "float32")
        items = T.match_buffer(items_, (num_items, ITEM_FIELDS), "int32")
        out = T.match_buffer(out_, (tokens, width), dtype)
        T.device_entry()
        task = T.cta_id([T.int32(num_items) * head_tasks])
        thread = T.thread_id([32 * tile.warps])
        head = Head(spec, task % head_tasks)
        first_row = T.meta_var(thread // 32 * WARP_ROWS)
        item = Item(items, task // head_tasks)
        pool = T.SMEMPool()
        pipeline = Pipeline(spec, tile, pool, head, thread, cache, layer, tables, read_once=False)
        pool.commit()
        warp = WarpSoftmax(spec, tile.keys // RUN, thread % 32)
        if item.num_queries > 0:
            pipeline.start(item)
            warp.start(q, item, head.kv_head, first_row)
            if spec.has_sinks:
                warp.start_from_sinks(sinks, head.kv_head, first_row)
            for index in range(pipeline.num_tiles(item)):
                pipeline.advance(item, index)
                warp.score(pipeline.keys, index % tile.stages, 0)
                if needs_mask(spec, tile, item, pipeline.first_key(item, index)):
                    warp.mask(pipeline.first_key(item, index))
                warp.softmax()
                warp.accumulate(pipeline.values, index % tile.stages, 0)
            store_rows(warp, out, item, head, first_row)

    return with_optional(prefill_attention, sinks=spec.has_sinks)
