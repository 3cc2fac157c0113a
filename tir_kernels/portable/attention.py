"""Paged attention for both lists of the plan, and the merge of a sequence's splits.

A work-group takes some rows of one item and one KV head, a tile of keys at a time. A thread holds
4 rows by 8 keys of the scores, and 4 rows by 8 dims of the result. It reads keys and values
straight from the cache, 8 at a time. With few rows, the threads left over divide the sums: over the
dims for scores, and over the keys for values. Threads meet only in local memory.

Each phase fetches the first loads of the next, so that memory is busy during the softmax.
"""

import math
from typing import Any

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.fp8 import from_cache
from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.plan import ITEM_FIELDS, NO_MAXIMUM, Item
from tir_kernels.portable.intrinsics import (
    barrier,
    converge,
    load,
    not_unrolled,
    store,
    unrolled,
    widen,
)
from tir_kernels.portable.knobs import OCTET, QUAD, AttentionTile
from tir_kernels.signature import with_optional
from tir_kernels.sinks import sink_score

LOADS_IN_FLIGHT = 8
MERGE_THREADS = 128


def partial_width(spec: AttentionSpec) -> int:
    """A partial row: weighted values, the maximum score, and the sum of weights."""
    return spec.head_dim + 2


def tile_queries(spec: AttentionSpec, tile: AttentionTile) -> int:
    return max(tile.rows // spec.group, 1)


def _normalized(value: Expr, total: Expr) -> Expr:
    """A row that sees no key gives 0."""
    return value / T.Select(total == 0.0, 1.0, total)


@T.meta_class
class Octets:
    """Registers for several loads of 8 adjacent elements of the cache."""

    def __init__(
        self, spec: AttentionSpec, cache: Buffer, layer: Expr, tables: Buffer, seq: Expr
    ) -> None:
        self.layout = layout = spec.layout
        self.cache, self.layer, self.tables, self.seq = cache, layer, tables, seq
        self.num_words = 2 if layout.fp8 else 8 if layout.dtype == "float32" else 4
        self.most = min(LOADS_IN_FLIGHT, 4 * LOADS_IN_FLIGHT // self.num_words)
        self.words = T.alloc_local((self.most, self.num_words), "uint32")
        self.factors = T.alloc_local((QUAD,), "float32")

    def block_of(self, key: Expr) -> Expr:
        return T.Bind(T.int64(self.tables[T.int64(self.seq), key // self.layout.block_size]))

    def fetch(self, slot: Expr, block: Expr, index: Expr) -> None:
        layout = self.layout
        for word in range(0, self.num_words, 4):
            at = [layout.slab(self.layer), block, layout.start(self.layer) + index + word]
            load(self.words, [slot, word], self.cache, at, min(self.num_words, 4))

    def _element(self, slot: Expr, i: Expr) -> Expr:
        if self.layout.fp8:
            byte = self.words[slot, i // 4] >> T.uint32(8 * (i % 4))
            return from_cache(self.layout, T.cast(byte, "uint8"))
        if self.layout.dtype == "float32":
            return T.reinterpret("float32", self.words[slot, i])
        return widen(self.words[slot, i // 2], i % 2, self.layout.dtype)

    @T.inline
    def add_product(self, sums: Buffer, slot: Expr, factors: Buffer, at: Expr) -> None:
        """Adds the outer product of a load and 4 factors in local memory to `[OCTET, QUAD]`."""
        load(self.factors, [0], factors, [at])
        for i in unrolled(OCTET):
            element: T.float32 = self._element(slot, i)
            for row in unrolled(QUAD):
                sums[i, row] += element * self.factors[row]


@T.meta_class
class Task:
    """A work-group's rows of one item. In the softmax, a thread has a part of one row's keys."""

    def __init__(
        self,
        spec: AttentionSpec,
        tile: AttentionTile,
        item: Item,
        octets: Octets,
        head: Expr,
        first_row: Expr,
        thread: Expr,
    ) -> None:
        self.spec, self.tile, self.item, self.octets = spec, tile, item, octets
        self.head, self.first_row, self.thread = head, first_row, thread
        self.num_rows = T.Bind(item.num_queries * spec.group)  # of the whole item
        self.dim_slices, self.key_slices = tile.dim_slices(spec), tile.key_slices(spec)
        self.key_batch = math.gcd(spec.head_dim // self.dim_slices, octets.most)
        self.value_batch = min(tile.keys // self.key_slices, octets.most)  # which lies in one run
        self.quad, self.in_quad = thread % tile.quads * QUAD, thread // tile.quads
        self.row, self.part = thread % tile.rows, thread // tile.rows
        self.num_parts = tile.threads // tile.rows
        self.queries = T.alloc_shared((spec.head_dim * tile.rows,), "float32")  # [dim, row]
        self.scratch = T.alloc_shared((tile.scratch_floats(spec),), "float32")
        self.exchange = T.alloc_shared((tile.threads,), "float32")  # [part, row]
        self.by_row = T.alloc_shared((2 * tile.rows,), "float32")
        self.values = T.alloc_local((OCTET, QUAD), "float32")
        self.maximum, self.total = (T.alloc_local((1,), "float32") for _ in range(2))

    def item_row(self, row: Expr) -> Expr:
        """Spare rows repeat the last."""
        return T.min(self.first_row + row, self.num_rows - 1)

    def _sees(self, key: Expr) -> Expr:
        query = self.item_row(self.row) // self.spec.group
        is_seen = key < self.item.visible_end(query)
        if self.spec.window:
            return T.And(is_seen, key >= self.item.visible_start(self.spec.window, query))
        return is_seen

    @T.inline
    def start(self, q: Buffer, sinks: Buffer) -> None:
        spec, tile = T.meta_var((self.spec, self.tile))
        self.fetch_keys(self.item.key_start, 0)
        for element in range(self.thread, tile.rows * spec.head_dim, tile.threads):
            row, dim = T.meta_var((element // spec.head_dim, element % spec.head_dim))
            token, first = T.meta_var(self.item.locate_row(spec, self.head, self.item_row(row)))
            self.queries[dim * tile.rows + row] = q[token, first + dim] * spec.score_scale
        for i in unrolled(OCTET * QUAD):
            self.values[i // QUAD, i % QUAD] = 0.0
        self.maximum[0] = NO_MAXIMUM
        self.total[0] = 0.0
        if spec.has_sinks:
            if self.item.split == 0:
                self.maximum[0] = sink_score(spec, sinks, self.head, self.item_row(self.row))
                self.total[0] = T.Select(self.part == 0, 1.0, 0.0)
        barrier()

    def _key_place(self) -> tuple[Expr, Expr]:
        """This thread's slice of the dims, and its first key.

        Neighbouring threads read both halves of a run, and then the next dim.
        """
        run = self.in_quad // (2 * self.dim_slices)
        return self.in_quad // 2 % self.dim_slices, run * RUN + self.in_quad % 2 * OCTET

    def _has_keys(self, first_key: Expr) -> Expr:
        key = self._key_place()[1]
        return T.And(key < self.tile.keys, first_key + key < self.item.key_end)

    @T.inline
    def fetch_keys(self, first_key: Expr, turn: Expr) -> None:
        layout, octets = T.meta_var((self.spec.layout, self.octets))
        own_slice, key = T.meta_var(self._key_place())
        if self._has_keys(first_key):
            block = T.meta_var(octets.block_of(first_key + key))
            offset: T.int32 = (first_key + key) % layout.block_size
            dim: T.int32 = turn * self.key_batch * self.dim_slices + own_slice
            start: T.int32 = layout.key_index(self.head, offset, dim)
            for slot in unrolled(self.key_batch):
                octets.fetch(slot, block, start + slot * self.dim_slices * RUN)

    @T.inline
    def score(self, first_key: Expr) -> None:
        """Leaves each slice's part of q·k in the scratch, as `[slice, key, row]`."""
        tile, slices, batch = T.meta_var((self.tile, self.dim_slices, self.key_batch))
        own_slice, key = T.meta_var(self._key_place())
        turns = T.meta_var(self.spec.head_dim // slices // batch)
        scores = T.alloc_local((OCTET, QUAD), "float32")
        for i in unrolled(OCTET * QUAD):
            scores[i // QUAD, i % QUAD] = 0.0
        if self._has_keys(first_key):
            for turn in not_unrolled(turns):
                for slot in unrolled(batch):
                    dim = T.meta_var((turn * batch + slot) * slices + own_slice)
                    self.octets.add_product(scores, slot, self.queries, dim * tile.rows + self.quad)
                if turn + 1 < turns:
                    self.fetch_keys(first_key, turn + 1)
        self.fetch_values(first_key, 0)
        barrier()  # the last tile's weights have been read
        if key < tile.keys:
            for i in unrolled(OCTET):
                at = T.meta_var(own_slice * tile.slice_floats + (key + i) * tile.rows + self.quad)
                store(self.scratch, [at], scores, [i, 0])
        barrier()

    @T.inline
    def weigh(self, first_key: Expr) -> None:
        """Leaves the weights in place of the first slice, and each row's decay in `by_row`."""
        tile = T.meta_var(self.tile)
        count = T.meta_var(tile.keys // self.num_parts)
        scores = T.alloc_local((count,), "float32")
        peak: T.float32 = self.maximum[0]
        for j in unrolled(count):
            total: T.float32 = 0.0
            for other in unrolled(self.dim_slices):
                total += self.scratch[other * tile.slice_floats + j * tile.threads + self.thread]
            is_seen = T.meta_var(self._sees(first_key + j * self.num_parts + self.part))
            scores[j] = T.Select(is_seen, total, -T.infinity("float32"))
            peak = T.max(peak, scores[j])
        self.exchange[self.thread] = peak
        barrier()
        for part in unrolled(self.num_parts):
            peak = T.max(peak, self.exchange[part * tile.rows + self.row])
        decay: T.float32 = T.exp2(self.maximum[0] - peak)
        self.maximum[0] = peak
        self.total[0] *= decay
        for j in unrolled(count):
            weight: T.float32 = T.exp2(scores[j] - peak)
            self.total[0] += weight
            self.scratch[j * tile.threads + self.thread] = weight
        if self.part == 0:
            self.by_row[self.row] = decay
        barrier()

    def _value_place(self) -> tuple[Expr, Expr]:
        """This thread's slice of the keys, and its first dim."""
        num_octets = self.spec.head_dim // OCTET
        return self.in_quad // num_octets, self.in_quad % num_octets * OCTET

    def _value_keys(self, first_key: Expr, turn: Expr) -> tuple[Expr, Expr]:
        """The first key of this thread's batch, and how many the item has from there on."""
        own_slice = self._value_place()[0]
        key = own_slice * (self.tile.keys // self.key_slices) + turn * self.value_batch
        left = self.item.key_end - first_key - key
        return key, T.Select(own_slice < self.key_slices, left, 0)

    @T.inline
    def fetch_values(self, first_key: Expr, turn: Expr) -> None:
        spec, octets = T.meta_var((self.spec, self.octets))
        key, left = T.meta_var(self._value_keys(first_key, turn))
        if left > 0:
            block = T.meta_var(octets.block_of(first_key + key))
            offset: T.int32 = (first_key + key) % spec.layout.block_size
            start: T.int32 = spec.layout.value_index(self.head, offset, self._value_place()[1])
            last: T.int32 = left - 1
            for slot in unrolled(self.value_batch):
                # A dead slot may hold NaN, which a weight of 0 would not hide.
                octets.fetch(slot, block, start + T.min(slot, last) * spec.head_dim)

    @T.inline
    def add_values(self, first_key: Expr) -> None:
        tile, octets = T.meta_var((self.tile, self.octets))
        turns = T.meta_var(tile.keys // self.key_slices // self.value_batch)
        load(octets.factors, [0], self.by_row, [self.quad])
        for i in unrolled(OCTET * QUAD):
            self.values[i // QUAD, i % QUAD] *= octets.factors[i % QUAD]
        for turn in not_unrolled(turns):
            key, left = T.meta_var(self._value_keys(first_key, turn))
            if left > 0:
                for slot in unrolled(self.value_batch):
                    at = T.meta_var((key + slot) * tile.rows + self.quad)
                    octets.add_product(self.values, slot, self.scratch, at)
            if turn + 1 < turns:
                self.fetch_values(first_key, turn + 1)
        self.fetch_keys(first_key + tile.keys, 0)

    @T.inline
    def finish(self, out: Buffer, partials: Any, partial: Expr) -> None:
        """Adds up the slices. A split's result goes to `partials`, which a prefill has not."""
        spec, tile, item = T.meta_var((self.spec, self.tile, self.item))
        own_slice, first_dim = T.meta_var(self._value_place())
        size = T.meta_var(tile.rows * spec.head_dim)
        barrier()
        if own_slice < self.key_slices:
            for i in unrolled(OCTET * QUAD):
                at = T.meta_var((self.quad + i // OCTET) * spec.head_dim + first_dim + i % OCTET)
                self.scratch[own_slice * size + at] = self.values[i % OCTET, i // OCTET]
        self.exchange[self.thread] = self.total[0]
        barrier()
        if self.part == 0:
            total: T.float32 = 0.0
            for part in unrolled(self.num_parts):
                total += self.exchange[part * tile.rows + self.row]
            self.by_row[self.row] = self.maximum[0]
            self.by_row[tile.rows + self.row] = total
        barrier()
        for element in range(self.thread, size, tile.threads):
            row, dim = T.meta_var((element // spec.head_dim, element % spec.head_dim))
            item_row: T.let = self.first_row + row
            value: T.float32 = 0.0
            for other in unrolled(self.key_slices):
                value += self.scratch[other * size + element]
            if item_row < self.num_rows:
                if item.num_splits == 1:
                    token, first = T.meta_var(item.locate_row(spec, self.head, item_row))
                    out[token, first + dim] = _normalized(value, self.by_row[tile.rows + row])
                elif partials is not None:
                    partials[partial, self.head, item_row, dim] = value
                    if dim < 2:
                        number: T.let = self.by_row[dim * tile.rows + row]
                        partials[partial, self.head, item_row, spec.head_dim + dim] = number


def attention(spec: AttentionSpec, tile: AttentionTile, has_splits: bool) -> PrimFunc:
    """For the decode list, which `has_splits`, or for the prefill list."""
    layout = spec.layout
    heads = spec.num_kv_heads
    prefill_tiles = math.ceil(tile_queries(spec, tile) * spec.group / tile.rows)

    @T.prim_func
    def attention(
        q_: T.handle,
        cache_: T.handle,
        layer: T.int64,
        tables_: T.handle,
        sinks_: T.handle,
        items_: T.handle,
        partials_: T.handle,
        out_: T.handle,
    ) -> None:
        tokens, slabs, blocks, seqs, width = T.int64(), T.int64(), T.int64(), T.int64(), T.int64()
        num_items, num_partials, max_rows = T.int64(), T.int64(), T.int64()
        q = T.match_buffer(q_, (tokens, spec.q_width), "float32")
        cache = T.match_buffer(cache_, (slabs, blocks, layout.block_elements), layout.storage_dtype)
        tables = T.match_buffer(tables_, (seqs, width), "int32")
        sinks = T.match_buffer(sinks_, (spec.num_heads,), "float32")
        items = T.match_buffer(items_, (num_items, ITEM_FIELDS), "int32")
        partials = T.match_buffer(
            partials_, (num_partials, heads, max_rows, partial_width(spec)), "float32"
        )
        out = T.match_buffer(out_, (tokens, spec.q_width), "float32")
        row_tiles = T.meta_var(
            T.int32(T.ceildiv(max_rows, tile.rows)) if has_splits else T.int32(prefill_tiles)
        )
        T.device_entry()
        group = T.cta_id([T.int32(num_items) * heads * row_tiles])
        thread = T.thread_id([tile.threads])
        # The row tiles of a head are neighbours, so that its keys are still in a cache for each.
        head_task: T.int32 = T.truncdiv(group, row_tiles)
        first_row: T.int32 = (group - head_task * row_tiles) * tile.rows
        index: T.int32 = head_task // heads
        head: T.int32 = head_task % heads
        item = Item(items, index)
        octets = Octets(spec, cache, layer, tables, item.seq)
        task = Task(spec, tile, item, octets, head, first_row, thread)
        if first_row < task.num_rows:
            task.start(q, sinks)
            for step in range(T.ceildiv(item.key_end - item.key_start, tile.keys)):
                first_key: T.int32 = item.key_start + step * tile.keys
                task.score(first_key)
                task.weigh(first_key)
                task.add_values(first_key)
            partial: T.let = T.int64(item.first_partial(index - item.seq) + item.split)
            task.finish(out, partials if has_splits else None, partial)
            converge()

    return with_optional(attention, sinks=spec.has_sinks, partials=has_splits)


def merge_splits(spec: AttentionSpec) -> PrimFunc:
    """By log-sum-exp. A thread takes one value of a sequence whose first split is its item."""
    heads, dim, batch = spec.num_kv_heads, spec.head_dim, LOADS_IN_FLIGHT
    item_groups = math.ceil(spec.q_width / MERGE_THREADS)

    @T.prim_func
    def merge_splits(items_: T.handle, partials_: T.handle, out_: T.handle) -> None:
        tokens, num_items, num_partials, max_rows = T.int64(), T.int64(), T.int64(), T.int64()
        items = T.match_buffer(items_, (num_items, ITEM_FIELDS), "int32")
        partials = T.match_buffer(
            partials_, (num_partials, heads, max_rows, partial_width(spec)), "float32"
        )
        out = T.match_buffer(out_, (tokens, spec.q_width), "float32")
        T.device_entry()
        group = T.cta_id([T.int32(num_items) * item_groups])
        thread = T.thread_id([MERGE_THREADS])
        column: T.let = group % item_groups * MERGE_THREADS + thread
        item = Item(items, group // item_groups)
        first: T.let = item.first_partial(group // item_groups - item.seq)
        loaded = T.alloc_local((batch, 3), "float32")  # a value, its maximum and its total
        if item.split == 0 and item.num_splits > 1 and column < spec.q_width:
            for query in range(item.num_queries):
                head: T.let = column // dim // spec.group
                row: T.let = query * spec.group + column // dim % spec.group
                maximum: T.float32 = NO_MAXIMUM
                value: T.float32 = 0.0
                total: T.float32 = 0.0
                for split in range(0, item.num_splits, batch):
                    for j in unrolled(batch):
                        partial: T.let = T.int64(first + T.min(split + j, item.num_splits - 1))
                        loaded[j, 0] = partials[partial, head, row, column % dim]
                        loaded[j, 1] = partials[partial, head, row, dim]
                        loaded[j, 2] = partials[partial, head, row, dim + 1]
                    peak: T.float32 = maximum
                    for j in unrolled(batch):
                        peak = T.max(peak, loaded[j, 1])
                    value *= T.exp2(maximum - peak)
                    total *= T.exp2(maximum - peak)
                    maximum = peak
                    for j in unrolled(batch):
                        weight: T.float32 = T.Select(
                            split + j < item.num_splits, T.exp2(loaded[j, 1] - peak), 0.0
                        )
                        value += weight * loaded[j, 0]
                        total += weight * loaded[j, 2]
                out[T.int64(item.first_token + query), column] = _normalized(value, total)

    return merge_splits
