"""RoPE, fused with the write of new keys and values into the cache."""

import math

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cpu.vectors import lanes, parallel_if
from tir_kernels.fp8 import to_cache
from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.signature import with_optional
from tir_kernels.simple import BLOCK, IN_WHOLE_RUN, OFFSET

SERIAL_TOKENS = 2


def rope_and_write(spec: AttentionSpec, norm_eps: float | None) -> PrimFunc:
    """Stores rotated keys and plain values, and gives the rotated queries.

    With `norm_eps`, heads are first RMS-normalized: queries by the first half of `norms`, keys by
    the second.
    """
    layout, dim, half = spec.layout, spec.head_dim, spec.head_dim // 2
    heads, kv_heads, dtype = spec.num_heads, spec.num_kv_heads, layout.storage_dtype
    width = math.gcd(half, 16)

    @T.inline
    def rotate(
        inputs: tuple[Buffer, ...], token: Expr, head: Expr, out: Buffer, row: Expr, start: Expr
    ) -> None:
        qkv, norms, rotations = T.meta_var(inputs)
        x = T.alloc_local((dim,), "float32")
        for i in range(0, dim, width):
            x[lanes(i, width)] = qkv[token, lanes(head * dim + i, width)]
        if norm_eps is not None:
            squares: T.float32 = 0.0
            for i in range(dim):
                squares += x[i] * x[i]
            scale: T.float32 = T.rsqrt(squares / dim + norm_eps)
            for i in range(dim):
                x[i] *= scale * norms[T.Select(head < heads, 0, dim) + i]
        for i in range(0, half, width):
            low: T.let = x[lanes(i, width)]
            high: T.let = x[lanes(half + i, width)]
            cos: T.let = rotations[token, lanes(i, width)]
            sin: T.let = rotations[token, lanes(half + i, width)]
            out[row, lanes(start + i, width)] = low * cos - high * sin
            out[row, lanes(start + half + i, width)] = high * cos + low * sin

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
        qkv = T.match_buffer(qkv_, (tokens, spec.qkv_width), "float32")
        norms = T.match_buffer(norms_, (2 * dim,), "float32")
        rotations = T.match_buffer(rotations_, (tokens, dim), "float32")
        places = T.match_buffer(places_, (tokens, 3), "int32")
        cache = T.match_buffer(cache_, (layers, blocks, layout.block_elements), dtype)
        q = T.match_buffer(q_, (tokens, heads * dim), "float32")
        inputs = T.meta_var((qkv, norms, rotations))

        @T.inline
        def write(task: Expr) -> None:
            token: T.let = task // kv_heads
            head: T.let = task % kv_heads
            block: T.let = T.int64(places[token, BLOCK])
            offset: T.let = T.int64(places[token, OFFSET])
            keys = T.alloc_local((RUN, dim), "float32")
            for query_head in range(head * spec.group, (head + 1) * spec.group):
                rotate(inputs, token, query_head, q, token, query_head * dim)
            if block >= 0:
                for i in range(0, dim, width):
                    value: T.let = qkv[token, lanes((heads + kv_heads + head) * dim + i, width)]
                    cache[layer, block, lanes(layout.value_index(head, offset, i), width)] = (
                        to_cache(layout, value)
                    )
                if places[token, IN_WHOLE_RUN] == 0:
                    rotate(inputs, token, heads + head, keys, 0, 0)
                    for i in range(dim):
                        cache[layer, block, layout.key_index(head, offset, i)] = to_cache(
                            layout, keys[0, i]
                        )
                elif offset % RUN == 0:
                    # A run's first token transposes the keys of all, to store whole vectors.
                    for member in range(RUN):
                        rotate(inputs, token + member, heads + head, keys, member, 0)
                    for i in range(dim):
                        column: T.let = keys.view(RUN * dim)[T.ramp(i, dim, RUN)]
                        cache[
                            layer, block, lanes(layout.key_index(head, offset // RUN * RUN, i), RUN)
                        ] = to_cache(layout, column)

        parallel_if(tokens > SERIAL_TOKENS, tokens * kv_heads, write)

    return with_optional(rope_and_write, norms=norm_eps is not None)
