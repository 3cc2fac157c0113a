"""Paged attention over a list of work items, reading the cache in place.

A task's rows are its queries × the heads of one group. It takes the keys a tile at a time and lets
all its rows use a tile while that is in L1, so K and V leave memory once.
"""

import math
from collections.abc import Callable

from tvm import DataType
from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cpu.vectors import (
    exp2,
    lanes,
    largest,
    multiply_tile,
    own_function,
    prefetch,
    splat,
)
from tir_kernels.fp8 import from_cache
from tir_kernels.knobs import CpuTile
from tir_kernels.layout import MAX_DECODE_QUERIES, RUN, AttentionSpec
from tir_kernels.plan import ITEM_FIELDS, NO_MAXIMUM, Item
from tir_kernels.signature import with_optional
from tir_kernels.sinks import sink_score

TILE_QUERIES = MAX_DECODE_QUERIES
TILE_RUNS = 4
TILE_KEYS = TILE_RUNS * RUN
MAX_TILE_ROWS = 12
CACHE_LINE = 64  # bytes


def partial_width(spec: AttentionSpec) -> int:
    """A split's result for one row: the weighted values, the maximum score, the sum of weights."""
    return spec.head_dim + 2


def _reciprocal(total: Expr) -> Expr:
    """A padding row has no keys, and comes out as zeros."""
    return T.Select(total == 0.0, T.float32(0), 1.0 / total)


@T.meta_class
class Task:
    """The online softmax of one item and KV head."""

    def __init__(
        self,
        spec: AttentionSpec,
        tile: CpuTile,
        item: Item,
        head: Expr,
        cache: Buffer,
        layer: Expr,
    ) -> None:
        self.spec, self.item, self.head, self.cache, self.layer = spec, item, head, cache, layer
        self.tile_rows = min(tile.rows, MAX_TILE_ROWS)
        self.width = math.gcd(spec.head_dim, tile.width)
        self.score_runs = tile.width // RUN
        self.num_rows = item.num_queries * spec.group
        max_rows = TILE_QUERIES * spec.group
        self.queries = T.alloc_local((max_rows, spec.head_dim), "float32")
        self.values = T.alloc_local((max_rows, spec.head_dim), "float32")
        self.maximum = T.alloc_local((max_rows,), "float32")
        self.sums = T.alloc_local((max_rows, RUN), "float32")
        self.weights = T.alloc_local((self.tile_rows, TILE_KEYS), "float32")
        self.decay = T.alloc_local((RUN,), "float32")  # a lane for each row of a tile
        self.places = T.alloc_local((2 * TILE_RUNS, 2), "int64")  # this tile's runs and the next's

    def _run_start(self, index: Callable[..., Expr], run: Expr) -> Expr:
        """Where in its block a run's keys or values are."""
        return self.spec.layout.start(self.layer) + index(self.head, self.places[run, 1] * RUN, 0)

    def reader(self, index: Callable[..., Expr], run: Expr, width: int) -> Callable[..., Expr]:
        """Reads vectors of a run's keys or values, and prefetches those of the next tile's."""
        layout = self.spec.layout
        slab = layout.slab(self.layer)
        blocks = []
        starts = []
        for place in (run, run + TILE_RUNS):
            blocks.append(T.Bind(self.places[place, 0]))
            starts.append(T.Bind(self._run_start(index, place)))

        def read(offset: Expr) -> Expr:
            T.evaluate(prefetch(self.cache.ptr_to([slab, blocks[1], starts[1] + offset])))
            return from_cache(layout, self.cache[slab, blocks[0], lanes(starts[0] + offset, width)])

        return read

    def key_reader(self, first_run: Expr) -> Callable[[Expr, int], Expr]:
        """Reads one dimension of the keys in one of `score_runs` runs."""
        index = self.spec.layout.key_index
        runs = [self.reader(index, first_run + part, RUN) for part in range(self.score_runs)]
        return lambda i, part: runs[part](T.int64(i) * RUN)

    def _sees(self, query: Expr, keys: Expr) -> Expr:
        window, before_end = self.spec.window, keys < self.item.visible_end(query)
        return (
            T.And(before_end, keys >= self.item.visible_start(window, query))
            if window
            else before_end
        )

    @T.inline
    def start(self, q: Buffer) -> None:
        self.decay[lanes(0, RUN)] = splat(0, RUN)
        for row in range(self.num_rows):
            token, first = T.meta_var(self.item.locate_row(self.spec, self.head, row))
            for i in range(0, self.spec.head_dim, self.width):
                part = T.meta_var(lanes(i, self.width))
                self.queries[row, part] = (
                    q[token, lanes(first + i, self.width)] * self.spec.score_scale
                )
                self.values[row, part] = splat(0, self.width)
            self.maximum[row] = NO_MAXIMUM
            self.sums[row, lanes(0, RUN)] = splat(0, RUN)

    @T.inline
    def start_from_sinks(self, sinks: Buffer) -> None:
        if self.item.split == 0:
            for row in range(self.num_rows):
                self.maximum[row] = sink_score(self.spec, sinks, self.head, row)
                self.sums[row, 0] = 1.0

    @T.inline
    def prefetch_tile(self, num_runs: Expr) -> None:
        """For a task's first tile. Each later one is prefetched while the last is read."""
        layout = T.meta_var(self.spec.layout)
        line = T.meta_var(CACHE_LINE // DataType(layout.storage_dtype).itemsize)
        for run in range(num_runs):
            block: T.let = self.places[run, 0]
            keys: T.let = self._run_start(layout.key_index, run)
            values: T.let = self._run_start(layout.value_index, run)
            for i in range(0, RUN * layout.head_dim, line):
                prefetch(self.cache.ptr_to([layout.slab(self.layer), block, keys + i]))
                prefetch(self.cache.ptr_to([layout.slab(self.layer), block, values + i]))

    @T.inline
    def score(self, first_row: Expr, height: Expr, num_runs: Expr) -> None:
        """A run past the last repeats that one, and `softmax` masks it."""
        own_function("score")
        layout, parts = T.meta_var((self.spec.layout, self.score_runs))
        for run in range(0, num_runs, parts):
            keys = T.meta_var(self.key_reader(run))
            acc = T.alloc_local((self.tile_rows, parts, RUN), "float32")
            for i in T.unroll(self.tile_rows * parts):
                acc[i // parts, i % parts, lanes(0, RUN)] = splat(0, RUN)
            multiply_tile(
                acc, height, layout.head_dim, lambda row, i: self.queries[first_row + row, i], keys
            )
            for row in T.unroll(self.tile_rows):
                if row < height:
                    for part in T.unroll(parts):
                        place = T.meta_var(lanes((run + part) * RUN, RUN))
                        self.weights[row, place] = acc[row, part, lanes(0, RUN)]

    @T.inline
    def mask(self, first_row: Expr, count: Expr, first_key: Expr) -> None:
        """By selection, which also drops a dead slot's NaN. Most tiles are seen whole."""
        first_query: T.let = first_row // self.spec.group
        last_query: T.let = (first_row + count - 1) // self.spec.group
        if not (
            self._sees(first_query, first_key + TILE_KEYS - 1) and self._sees(last_query, first_key)
        ):
            for row in range(count):
                query: T.let = (first_row + row) // self.spec.group
                for run in T.unroll(TILE_RUNS):
                    visible = T.meta_var(self._sees(query, T.ramp(first_key + run * RUN, 1, RUN)))
                    place = T.meta_var((row, lanes(run * RUN, RUN)))
                    self.weights[place] = T.Select(
                        visible, self.weights[place], splat(-math.inf, RUN)
                    )

    @T.inline
    def softmax(self, first_row: Expr, count: Expr) -> None:
        """Turns the scores into weights. Short loops let the CPU overlap the rows."""
        whole = T.meta_var(lanes(0, RUN))
        for row in range(count):
            peaks = T.alloc_local((RUN,), "float32")
            peaks[whole] = splat(self.maximum[first_row + row], RUN)
            for run in T.unroll(TILE_RUNS):
                peaks[whole] = T.max(peaks[whole], self.weights[row, lanes(run * RUN, RUN)])
            peak: T.let = largest(peaks[whole])
            self.decay[row] = self.maximum[first_row + row] - peak
            self.maximum[first_row + row] = peak
        self.decay[whole] = exp2(self.decay[whole])
        for row in range(count):
            self.sums[first_row + row, whole] *= self.decay[row]
            for run in T.unroll(TILE_RUNS):
                place = T.meta_var((row, lanes(run * RUN, RUN)))
                self.weights[place] = exp2(self.weights[place] - self.maximum[first_row + row])
                self.sums[first_row + row, whole] += self.weights[place]

    @T.inline
    def accumulate(self, first_row: Expr, height: Expr, first_key: Expr, num_runs: Expr) -> None:
        """Adds the weighted values. It stops at the last live key: 0 × NaN would be NaN."""
        own_function("accumulate")
        layout, width = T.meta_var((self.spec.layout, self.width))
        for i in range(0, layout.head_dim, width):
            acc = T.alloc_local((self.tile_rows, 1, width), "float32")
            for row in T.unroll(self.tile_rows):
                if row < height:
                    acc[row, 0, lanes(0, width)] = (
                        self.values[first_row + row, lanes(i, width)] * self.decay[row]
                    )
            for run in range(num_runs):
                values = T.meta_var(self.reader(layout.value_index, run, width))
                multiply_tile(
                    acc,
                    height,
                    T.min(self.item.key_end - first_key - run * RUN, RUN),
                    lambda row, key: self.weights[row, run * RUN + key],
                    lambda key, _: values(T.int64(key) * layout.head_dim + i),
                )
            for row in T.unroll(self.tile_rows):
                if row < height:
                    self.values[first_row + row, lanes(i, width)] = acc[row, 0, lanes(0, width)]

    @T.inline
    def attend(self, tables: Buffer, first_key: Expr) -> None:
        num_runs: T.let = T.ceildiv(T.min(self.item.key_end - first_key, TILE_KEYS), RUN)
        block_size = T.meta_var(self.spec.layout.block_size)
        for run in range(2 * TILE_RUNS):
            key: T.let = T.min(first_key + run * RUN, self.item.key_end - 1)
            self.places[run, 0] = T.int64(tables[self.item.seq, key // block_size])
            self.places[run, 1] = T.int64(key % block_size // RUN)
        if first_key == self.item.key_start:
            self.prefetch_tile(num_runs)
        groups: T.let = T.ceildiv(self.num_rows, self.tile_rows)
        for group in range(groups):
            first_row: T.let = group * self.num_rows // groups
            count: T.let = (group + 1) * self.num_rows // groups - first_row
            for height in T.unroll(1, self.tile_rows + 1):
                if count == height:
                    self.score(first_row, height, num_runs)
            self.mask(first_row, count, first_key)
            self.softmax(first_row, count)
            for height in T.unroll(1, self.tile_rows + 1):
                if count == height:
                    self.accumulate(first_row, height, first_key, num_runs)

    @T.inline
    def finish(self, partials: Buffer, index: Expr, out: Buffer) -> None:
        dim = T.meta_var(self.spec.head_dim)
        for row in range(self.num_rows):
            total: T.float32 = 0.0
            for lane in range(RUN):
                total += self.sums[row, lane]
            if self.item.num_splits == 1:
                token, first = T.meta_var(self.item.locate_row(self.spec, self.head, row))
                for i in range(dim):
                    out[token, first + i] = self.values[row, i] * _reciprocal(total)
            else:
                for i in range(dim):
                    partials[index, self.head, row, i] = self.values[row, i]
                partials[index, self.head, row, dim] = self.maximum[row]
                partials[index, self.head, row, dim + 1] = total


@T.inline
def _merge_splits(
    spec: AttentionSpec, item: Item, index: Expr, kv_head: Expr, partials: Buffer, out: Buffer
) -> None:
    """Combines by log-sum-exp the splits whose partials start at `index`."""
    dim = T.meta_var(spec.head_dim)
    for row in range(item.num_queries * spec.group):
        peak: T.float32 = NO_MAXIMUM
        total: T.float32 = 0.0
        values = T.alloc_local((dim,), "float32")
        for i in range(dim):
            values[i] = 0.0
        for split in range(item.num_splits):
            peak = T.max(peak, partials[index + split, kv_head, row, dim])
        for split in range(item.num_splits):
            weight: T.float32 = T.exp2(partials[index + split, kv_head, row, dim] - peak)
            total += weight * partials[index + split, kv_head, row, dim + 1]
            for i in range(dim):
                values[i] += weight * partials[index + split, kv_head, row, i]
        token, first = T.meta_var(item.locate_row(spec, kv_head, row))
        for i in range(dim):
            out[token, first + i] = values[i] * _reciprocal(total)


def attention(spec: AttentionSpec, tile: CpuTile) -> PrimFunc:
    layout, kv_heads = spec.layout, spec.num_kv_heads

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
        tokens, layers, blocks, seqs = T.int64(), T.int64(), T.int64(), T.int64()
        table_width, num_items, num_partials, partial_rows = (
            T.int64(),
            T.int64(),
            T.int64(),
            T.int64(),
        )
        q = T.match_buffer(q_, (tokens, spec.num_heads * spec.head_dim), "float32")
        cache = T.match_buffer(
            cache_, (layers, blocks, layout.block_elements), layout.storage_dtype
        )
        tables = T.match_buffer(tables_, (seqs, table_width), "int32")
        sinks = T.match_buffer(sinks_, (spec.num_heads,), "float32")
        items = T.match_buffer(items_, (num_items, ITEM_FIELDS), "int32")
        partials = T.match_buffer(
            partials_,
            (num_partials, kv_heads, partial_rows, partial_width(spec)),
            "float32",
        )
        out = T.match_buffer(out_, (tokens, spec.num_heads * spec.head_dim), "float32")
        threads: T.int32 = T.call_packed("runtime.NumThreads")
        num_tasks: T.int32 = 0
        most_splits: T.int32 = 0
        for index in range(num_items):
            item = Item(items, index)
            num_tasks += T.Select(item.num_queries > 0, kv_heads, 0)
            most_splits = T.max(most_splits, item.num_splits)
        if num_tasks > 0:
            for thread in T.parallel(threads):
                # Threads take tasks in turn, because neighbouring tasks are about equally long.
                turn: T.int32 = 0
                for index, head in T.grid(T.int32(num_items), kv_heads):
                    item = Item(items, index)
                    if item.num_queries > 0:
                        if turn % threads == thread:
                            task = Task(spec, tile, item, head, cache, layer)
                            task.start(q)
                            if spec.has_sinks:
                                task.start_from_sinks(sinks)
                            for first_key in range(item.key_start, item.key_end, TILE_KEYS):
                                task.attend(tables, first_key)
                            task.finish(
                                partials, item.first_partial(index - item.seq) + item.split, out
                            )
                        turn += 1
        if most_splits > 1:
            for thread in T.parallel(threads):
                for number in range(thread, T.int32(num_items) * kv_heads, threads):
                    item = Item(items, number // kv_heads)
                    if item.num_splits > 1 and item.split == 0:
                        first: T.let = item.first_partial(number // kv_heads - item.seq)
                        _merge_splits(spec, item, first, number % kv_heads, partials, out)

    return with_optional(attention, sinks=spec.has_sinks)
