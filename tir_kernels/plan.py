"""Plans a step's attention once, for all layers: which queries meet which keys in which task.

The plan is two lists of work items, and attention runs one task per item and KV head.

- The decode list serves sequences with few new tokens. An item holds all of a sequence's queries
  and a range of its keys. The range's length is the same for the whole batch and is chosen so that
  the tasks fill the machine, however skewed the lengths. Split sequences come first: their tasks
  are the longest, and an item's index is then also its place in the scratch for partial results.
- The prefill list serves the others. An item holds a tile of queries and every key that they see.

Under a sliding window, items start at the first run that a query can see.

The lists' lengths depend on shapes alone, so a CUDA graph stays valid as sequences grow. Spare
items have no queries.
"""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.layout import MAX_DECODE_QUERIES, RUN, AttentionSpec

ITEM_FIELDS = 8
SPLIT_ALIGNMENT = 64  # keys; a multiple of every kernel's tile

NO_MAXIMUM = -1e30
"""A row's maximum before it sees a key. Finite, so that a wholly masked split makes no NaN."""


def max_decode_items(num_seqs: Expr, num_tasks: Expr, num_kv_heads: int) -> Expr:
    return num_seqs + num_tasks // num_kv_heads + 1


def max_split_items(num_tasks: Expr, num_kv_heads: int) -> Expr:
    """Rounding up at most doubles the pieces of a sequence that is longer than one piece."""
    return 2 * num_tasks // num_kv_heads + 1


def max_prefill_items(num_seqs: Expr, num_tokens: Expr, tile_queries: int) -> Expr:
    return num_tokens // tile_queries + T.min(num_seqs, num_tokens // MAX_DECODE_QUERIES) + 1


@T.meta_class
class Item:
    """One work item, read into registers."""

    def __init__(self, items: Buffer, index: Expr) -> None:
        fields = [T.Bind(items[index, field]) for field in range(ITEM_FIELDS)]
        self.seq, self.first_token, self.num_queries, self.first_position = fields[:4]
        self.key_start, self.key_end, self.split, self.num_splits = fields[4:]

    def locate_row(self, spec: AttentionSpec, kv_head: Expr, row: Expr) -> tuple[Expr, Expr]:
        """The token and first column of a task's row. Rows are queries × the heads of a group."""
        head = kv_head * spec.group + row % spec.group
        return T.int64(self.first_token + row // spec.group), head * spec.head_dim

    def visible_end(self, query: Expr) -> Expr:
        """The item's query number `query` sees its keys before this one."""
        return T.min(self.first_position + query + 1, self.key_end)

    def visible_start(self, window: int, query: Expr) -> Expr:
        """And under a sliding window, none before this one."""
        return self.first_position + query + 1 - window


def _write_item(items: Buffer, index: Expr, *fields: Expr) -> None:
    for field, value in enumerate(fields):
        T.buffer_store(items, value, [index, field])


def plan_attention(
    num_kv_heads: int, tile_queries: int, window: int | None, on_gpu: bool
) -> PrimFunc:
    """Also finds the row of each sequence's last token."""
    threads = 64 if on_gpu else 1
    tokens, split, whole, tiles = range(4)  # what is counted, and then summed over threads

    def first_key(position: Expr) -> Expr:
        """The start of the run that holds the first key seen from `position`."""
        return T.max(position + 1 - window, 0) // RUN * RUN if window else T.int32(0)

    @T.prim_func
    def plan(
        seq_lens_: T.handle,
        query_lens_: T.handle,
        num_tasks: T.int64,
        min_keys: T.int64,
        decode_: T.handle,
        prefill_: T.handle,
        last_rows_: T.handle,
    ) -> None:
        num_seqs, num_decode, num_prefill = T.int64(), T.int64(), T.int64()
        seq_lens = T.match_buffer(seq_lens_, (num_seqs,), "int32")
        query_lens = T.match_buffer(query_lens_, (num_seqs,), "int32")
        decode = T.match_buffer(decode_, (num_decode, ITEM_FIELDS), "int32")
        prefill = T.match_buffer(prefill_, (num_prefill, ITEM_FIELDS), "int32")
        last_rows = T.match_buffer(last_rows_, (num_seqs,), "int32")
        if on_gpu:
            T.device_entry()
            T.cta_id([1])
            thread = T.thread_id([threads])
        else:
            thread = T.meta_var(0)
        keys = T.alloc_buffer((threads,), "int64", scope="shared" if on_gpu else "local")
        counts = T.alloc_buffer((threads, 4), "int32", scope="shared" if on_gpu else "local")
        cursor = T.alloc_local((4,), "int32")
        total = T.alloc_local((4,), "int32")
        share: T.let = T.ceildiv(T.int32(num_seqs), threads)
        first: T.let = T.min(thread * share, T.int32(num_seqs))
        last: T.let = T.min(first + share, T.int32(num_seqs))

        keys[thread] = T.int64(0)
        for seq in range(first, last):
            if query_lens[seq] <= MAX_DECODE_QUERIES:
                keys[thread] += T.int64(seq_lens[seq] - first_key(seq_lens[seq] - query_lens[seq]))
        if on_gpu:
            T.cuda.cta_sync()
        all_keys: T.int64 = T.int64(0)
        for other in range(threads):
            all_keys += keys[other]
        even_span: T.let = T.max(T.ceildiv(all_keys * num_kv_heads, num_tasks), min_keys)
        span: T.int32 = T.int32(T.ceildiv(T.min(even_span, 2**30), SPLIT_ALIGNMENT))
        span *= SPLIT_ALIGNMENT

        @T.inline
        def walk(write: bool) -> None:
            """Advances `cursor` over this thread's sequences."""
            for seq in range(first, last):
                length: T.int32 = seq_lens[seq]
                queries: T.int32 = query_lens[seq]
                if queries > MAX_DECODE_QUERIES:
                    num_tiles: T.let = T.ceildiv(queries, tile_queries)
                    if write:
                        for tile in range(num_tiles):
                            # Last tile first: it sees the most keys.
                            start: T.let = (num_tiles - 1 - tile) * tile_queries
                            count: T.let = T.min(tile_queries, queries - start)
                            position: T.let = length - queries + start
                            _write_item(
                                prefill, cursor[tiles] + tile, seq, cursor[tokens] + start,
                                count, position, first_key(position),
                                T.max(position + count, 0), 0, 1,
                            )  # fmt: skip
                    cursor[tiles] += num_tiles
                elif queries > 0:
                    oldest: T.let = first_key(length - queries)
                    pieces: T.let = T.max(T.ceildiv(length - oldest, span), 1)
                    if write:
                        index: T.let = T.Select(
                            pieces > 1, cursor[split], total[split] + cursor[whole]
                        )
                        for piece in range(pieces):
                            _write_item(
                                decode, index + piece, seq, cursor[tokens], queries,
                                length - queries, oldest + piece * span,
                                T.min(oldest + (piece + 1) * span, length), piece, pieces,
                            )  # fmt: skip
                    cursor[split] += T.Select(pieces > 1, pieces, 0)
                    cursor[whole] += T.Select(pieces > 1, 0, 1)
                cursor[tokens] += queries
                if write:
                    last_rows[seq] = T.max(cursor[tokens] - 1, 0)

        for kind in T.unroll(4):
            cursor[kind] = 0
        walk(False)
        for kind in T.unroll(4):
            counts[thread, kind] = cursor[kind]
            cursor[kind] = 0
            total[kind] = 0
        if on_gpu:
            T.cuda.cta_sync()
        for other in range(threads):
            for kind in T.unroll(4):
                cursor[kind] += T.Select(other < thread, counts[other, kind], 0)
                total[kind] += counts[other, kind]
        walk(True)

        for spare in range(total[split] + total[whole] + thread, T.int32(num_decode), threads):
            _write_item(decode, spare, 0, 0, 0, 0, 0, 0, 0, 0)
        for spare in range(total[tiles] + thread, T.int32(num_prefill), threads):
            _write_item(prefill, spare, 0, 0, 0, 0, 0, 0, 0, 0)

    return plan
