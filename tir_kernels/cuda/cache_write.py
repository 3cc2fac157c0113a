"""RoPE, fused with the write of new keys and values into the cache."""

from tvm.script import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.cuda.tiles import CHUNK
from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.simple import BLOCK, OFFSET


def rope_and_write(spec: AttentionSpec) -> PrimFunc:
    """Stores rotated keys and plain values, and gives the rotated queries.

    A block takes one head of 16 tokens, which in a prefill is one contiguous stretch of the cache.
    A thread takes 16 bytes from each half of a head.
    """
    layout, dtype, dim, half = spec.layout, spec.layout.dtype, spec.head_dim, spec.head_dim // 2
    first_key, first_value = spec.num_heads, spec.num_heads + spec.num_kv_heads
    all_heads, row_threads = spec.qkv_width // dim, half // CHUNK

    @T.prim_func
    def rope_and_write(
        qkv_: T.handle,
        rotations_: T.handle,
        places_: T.handle,
        cache_: T.handle,
        layer: T.int64,
        q_: T.handle,
    ) -> None:
        tokens, layers, blocks = T.int64(), T.int64(), T.int64()
        qkv = T.match_buffer(qkv_, (tokens, spec.qkv_width), dtype)
        rotations = T.match_buffer(rotations_, (tokens, dim), "float32")
        places = T.match_buffer(places_, (tokens, 3), "int32")
        cache = T.match_buffer(cache_, (layers, blocks, layout.block_elements), dtype)
        q = T.match_buffer(q_, (tokens, spec.num_heads * dim), dtype)
        T.device_entry()
        task = T.cta_id([T.int32(T.ceildiv(tokens, RUN)) * all_heads])
        thread = T.thread_id([RUN * row_threads])
        token: T.let = T.int64(task // all_heads * RUN + thread // row_threads)
        head: T.let = task % all_heads
        first: T.let = thread % row_threads * CHUNK
        x = T.alloc_local((2, CHUNK), dtype)
        angles = T.alloc_local((2, CHUNK), "float32")
        if token < tokens:
            block: T.let = T.int64(places[token, BLOCK])
            offset: T.let = places[token, OFFSET]
            for side in T.unroll(2):
                for i in T.vectorized(CHUNK):
                    x[side, i] = qkv[token, head * dim + side * half + first + i]
            if head < first_value:
                for part in T.unroll(4):
                    for i in T.vectorized(4):
                        angles[part // 2, part % 2 * 4 + i] = rotations[
                            token, part // 2 * half + first + part % 2 * 4 + i
                        ]
                for i in T.unroll(CHUNK):
                    low: T.float32 = T.cast(x[0, i], "float32")
                    high: T.float32 = T.cast(x[1, i], "float32")
                    x[0, i] = T.cast(low * angles[0, i] - high * angles[1, i], dtype)
                    x[1, i] = T.cast(high * angles[0, i] + low * angles[1, i], dtype)
            for side in T.unroll(2):
                start = T.meta_var(side * half + first)
                if head < first_key:
                    for i in T.vectorized(CHUNK):
                        q[token, head * dim + start + i] = x[side, i]
                elif block >= 0:
                    if head < first_value:
                        for i in T.vectorized(CHUNK):
                            cache[
                                layer, block, layout.key_index(head - first_key, offset, start) + i
                            ] = x[side, i]
                    else:
                        for i in T.vectorized(CHUNK):
                            cache[
                                layer,
                                block,
                                layout.value_index(head - first_value, offset, start) + i,
                            ] = x[side, i]

    return rope_and_write
