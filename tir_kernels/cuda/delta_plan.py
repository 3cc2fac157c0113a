"""Divides a step's spans between the recurrent and the chunked kernels, once for all layers.

A span is cut into chunks if it is longer than one and has no padding, which the engine puts only
before short spans. The lists' lengths depend on shapes alone. Spare chunks have no tokens.
"""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda.delta_pieces import CHUNK_TOKENS, THREADS

FIELDS = 4


def max_chunks(num_seqs: Expr, num_tokens: Expr) -> Expr:
    """Of that many whole spans, and so also where the next span's chunks start."""
    return num_tokens // CHUNK_TOKENS + num_seqs


@T.meta_class
class Span:
    def __init__(self, spans: Buffer, seq: Expr) -> None:
        self.first, self.end, self.read, kind = (T.Bind(spans[seq, i]) for i in range(FIELDS))
        self.is_chunked = kind != 0


@T.meta_class
class Chunk:
    """Its tokens are those from `first` that lie before `end`, the end of its span."""

    def __init__(self, chunks: Buffer, index: Expr) -> None:
        self.first, self.end, self.read, number = (T.Bind(chunks[index, i]) for i in range(FIELDS))
        self.starts_span = number == 0


def _write_fields(items: Buffer, index: Expr, *fields: Expr) -> None:
    for field, value in enumerate(fields):
        T.buffer_store(items, value, [index, field])


def plan_spans() -> PrimFunc:
    """A block takes a sequence. It also clears the recurrent kernel's `arrivals`."""

    @T.prim_func
    def plan_spans(
        last_rows_: T.handle,
        query_lens_: T.handle,
        slot_mapping_: T.handle,
        reads_: T.handle,
        spans_: T.handle,
        chunks_: T.handle,
        arrivals_: T.handle,
    ) -> None:
        tokens, seqs, num_chunks, key_heads = T.int64(), T.int64(), T.int64(), T.int64()
        last_rows = T.match_buffer(last_rows_, (seqs,), "int32")
        query_lens = T.match_buffer(query_lens_, (seqs,), "int32")
        slot_mapping = T.match_buffer(slot_mapping_, (tokens,), "int32")
        reads = T.match_buffer(reads_, (seqs,), "int32")
        spans = T.match_buffer(spans_, (seqs, FIELDS), "int32")
        chunks = T.match_buffer(chunks_, (num_chunks, FIELDS), "int32")
        arrivals = T.match_buffer(arrivals_, (seqs, key_heads), "int32")
        T.device_entry()
        seq = T.cta_id([T.int32(seqs)])
        thread = T.thread_id([THREADS])
        end: T.let = last_rows[seq] + 1
        first: T.let = end - query_lens[seq]
        padding: T.int32 = 0
        for token in range(first + thread, end, THREADS):
            padding += T.Select(slot_mapping[token] < 0, 1, 0)
        has_padding: T.int32 = T.int32(T.cuda.syncthreads_or(padding > 0))
        is_chunked: T.int32 = T.Select(T.And(end - first > CHUNK_TOKENS, has_padding == 0), 1, 0)
        if thread == 0:
            _write_fields(spans, seq, first, end, reads[seq], is_chunked)
        for head in range(thread, T.int32(key_heads), THREADS):
            arrivals[seq, head] = 0
        own: T.let = max_chunks(seq, first)
        stop: T.let = T.Select(
            seq + 1 < T.int32(seqs), max_chunks(seq + 1, end), T.int32(num_chunks)
        )
        for number in range(thread, stop - own, THREADS):
            start: T.let = first + number * CHUNK_TOKENS
            _write_fields(chunks, own + number, start, end * is_chunked, reads[seq], number)

    return plan_spans
