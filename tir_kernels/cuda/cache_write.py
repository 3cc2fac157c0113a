"""RoPE, fused with the write of new keys and values into the cache."""

from tvm.script import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.fp8 import to_cache
from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.signature import with_optional
from tir_kernels.simple import BLOCK, OFFSET


def rope_and_write(spec: AttentionSpec, norm_eps: float | None) -> PrimFunc:
    """Stores rotated keys and plain values, and gives the rotated queries.

    With `norm_eps`, heads are first RMS-normalized: queries by the first half of `norms`, keys by
    the second.

    A block takes one head of 16 tokens, which in a prefill is one contiguous stretch of the cache.
    A thread takes 16 bytes from each half of a head.
    """
    layout, dtype, dim, half = spec.layout, spec.layout.dtype, spec.head_dim, spec.head_dim // 2
    first_key, first_value = spec.num_heads, spec.num_heads + spec.num_kv_heads
    all_heads, row_threads = spec.qkv_width // dim, half // CHUNK

    @T.prim_func
    def rope_and_write(
        qkv_: T.handle,
        norms_: T.handle,
        rotations_: T.handle,
        places_: T.handle,
        cache_: T.handle,
        layer: T.int64,
        q_: T.handle,
    ) -> None:
        tokens, layers, blocks = T.int64(), T.int64(), T.int64()
        qkv = T.match_buffer(qkv_, (tokens, spec.qkv_width), dtype)
        norms = T.match_buffer(norms_, (2 * dim,), "float32")
        rotations = T.match_buffer(rotations_, (tokens, dim), "float32")
        places = T.match_buffer(places_, (tokens, 3), "int32")
        cache = T.match_buffer(
            cache_, (layers, blocks, layout.block_elements), layout.storage_dtype
        )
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
            for side in T.unroll(2):
                for i in T.vectorized(CHUNK):
                    x[side, i] = qkv[token, head * dim + side * half + first + i]
        scale: T.float32 = 0.0
        if norm_eps is not None:
            squares = T.alloc_shared((RUN * row_threads,), "float32")
            if token < tokens:
                for i in T.unroll(2 * CHUNK):
                    scale += T.float32(x[i // CHUNK, i % CHUNK]) * T.float32(
                        x[i // CHUNK, i % CHUNK]
                    )
            squares[thread] = scale
            T.cuda.cta_sync()
            scale = 0.0
            for other in T.unroll(row_threads):
                scale += squares[thread // row_threads * row_threads + other]
            scale = T.rsqrt(scale / dim + norm_eps)
        if token < tokens:
            block: T.let = T.int64(places[token, BLOCK])
            offset: T.let = places[token, OFFSET]
            if head < first_value:
                for part in T.unroll(4):
                    for i in T.vectorized(4):
                        angles[part // 2, part % 2 * 4 + i] = rotations[
                            token, part // 2 * half + first + part % 2 * 4 + i
                        ]
                for i in T.unroll(CHUNK):
                    low: T.float32 = T.cast(x[0, i], "float32")
                    high: T.float32 = T.cast(x[1, i], "float32")
                    if norm_eps is not None:
                        weights: T.let = T.Select(head < first_key, 0, dim) + first + i
                        low *= scale * norms[weights]
                        high *= scale * norms[weights + half]
                    x[0, i] = T.cast(low * angles[0, i] - high * angles[1, i], dtype)
                    x[1, i] = T.cast(high * angles[0, i] + low * angles[1, i], dtype)
            for side in T.unroll(2):
                start = T.meta_var(side * half + first)
                if head < first_key:
                    for i in T.vectorized(CHUNK):
                        q[token, head * dim + start + i] = x[side, i]
                elif block >= 0:
                    index: T.let = T.Select(
                        head < first_value,
                        layout.key_index(head - first_key, offset, start),
                        layout.value_index(head - first_value, offset, start),
                    )
                    if layout.fp8:
                        for i in T.unroll(CHUNK):
                            cache[layer, block, index + 2 * i] = to_cache(
                                layout, T.float32(x[side, i])
                            )
                    else:
                        for i in T.vectorized(CHUNK):
                            cache[layer, block, index // CHUNK * CHUNK + i] = x[side, i]

    return with_optional(rope_and_write, norms=norm_eps is not None)
