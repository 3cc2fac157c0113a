"""The bias and the adapters' update for cuBLAS's GEMMs, which then add to them."""

from dataclasses import dataclass

from tvm.script import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.signature import with_optional

THREADS = 256
TURNS = 8  # a thread's loads that are in flight together


@dataclass(frozen=True, kw_only=True)
class Addends:
    width: int
    dtype: str  # of the update
    out_dtype: str
    has_bias: bool
    has_update: bool
    keeps_out: bool  # or else what it held is overwritten


def put_addends(addends: Addends) -> PrimFunc:
    width = addends.width

    @T.prim_func
    def put_addends(out_: T.handle, bias_: T.handle, update_: T.handle) -> None:
        rows = T.int64()
        out = T.match_buffer(out_, (rows, width), addends.out_dtype)
        bias = T.match_buffer(bias_, (width,), "float32")
        update = T.match_buffer(update_, (rows, width), addends.dtype)
        T.device_entry()
        row, part = T.cta_id([T.int32(rows), T.ceildiv(width, TURNS * THREADS)])
        thread = T.thread_id([THREADS])
        totals = T.alloc_local((TURNS,), "float32")
        for turn in T.unroll(TURNS):
            i: T.let = T.min((part * TURNS + turn) * THREADS + thread, width - 1)
            totals[turn] = T.float32(out[T.int64(row), i]) if addends.keeps_out else 0.0
            if addends.has_bias:
                totals[turn] += bias[i]
            if addends.has_update:
                totals[turn] += T.float32(update[T.int64(row), i])
        for turn in T.unroll(TURNS):
            column: T.let = (part * TURNS + turn) * THREADS + thread
            if column < width:
                out[T.int64(row), column] = T.cast(totals[turn], addends.out_dtype)

    return with_optional(put_addends, bias=addends.has_bias, update=addends.has_update)
