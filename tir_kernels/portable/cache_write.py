"""RoPE and the heads' norms, fused with the write of new keys and values into the cache."""

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from tvm.script import tirx as T
from tvm.tirx import Expr, PrimFunc

from tir_kernels.fp8 import to_cache
from tir_kernels.layout import CacheLayout, HeadsSpec
from tir_kernels.portable.intrinsics import load, store
from tir_kernels.rope import rotate
from tir_kernels.signature import with_optional
from tir_kernels.simple import BLOCK, OFFSET

THREADS = 64

_INFINITY, _PLAIN_NAN = 0x7F800000, 0x7FC00000


def _stored(layout: CacheLayout, value: Expr) -> Expr:
    """TVM rounds to bfloat16 by adding to the bits, which turns NVIDIA's NaN, all ones, into -0."""
    if layout.storage_dtype == "bfloat16":
        bits = T.reinterpret("int32", value)
        is_nan = (bits & 0x7FFFFFFF) > _INFINITY
        value = T.reinterpret("float32", T.Select(is_nan, _PLAIN_NAN, bits))
    return to_cache(layout, value)


def clear(layout: CacheLayout) -> PrimFunc:
    """A work-group takes a block. TVM cannot store vectors of bfloat16, so it stores words."""
    step = 16 // np.dtype(layout.storage_dtype).itemsize

    @T.prim_func
    def clear(cache_: T.handle) -> None:
        blocks = T.int64()
        cache = T.match_buffer(cache_, (blocks, layout.block_elements), layout.storage_dtype)
        T.device_entry()
        block = T.cta_id([T.int32(blocks)])
        thread = T.thread_id([THREADS])
        zeros = T.alloc_local((4,), "uint32")
        for i in T.unroll(4):
            zeros[i] = T.uint32(0)
        for i in range(thread * step, layout.block_elements, THREADS * step):
            store(cache, [T.int64(block), i], zeros, [0])

    return clear


def rope_and_write(heads: HeadsSpec) -> PrimFunc:
    """Stores rotated keys and plain values, and gives the rotated queries.

    A thread takes one pair of dims. For a norm it reads its whole head, which needs no barrier.
    """
    spec = heads.attention
    layout = spec.layout
    dim = spec.head_dim
    half = dim // 2
    norm_eps = heads.norm_eps
    first_key = spec.num_heads
    first_value = first_key + spec.num_kv_heads
    num_pairs = heads.width // 2
    token_groups = -(-num_pairs // THREADS)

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
        qkv = T.match_buffer(qkv_, (tokens, heads.width), "float32")
        norms = T.match_buffer(norms_, (heads.norms_width,), "float32")
        rotations = T.match_buffer(rotations_, (tokens, dim), "float32")
        places = T.match_buffer(places_, (tokens, 3), "int32")
        cache = T.match_buffer(
            cache_, (layers, blocks, layout.block_elements), layout.storage_dtype
        )
        q = T.match_buffer(q_, (tokens, spec.q_width), "float32")
        T.device_entry()
        group = T.cta_id([T.int32(tokens) * token_groups])
        thread = T.thread_id([THREADS])
        token: T.let = T.int64(group // token_groups)
        pair: T.let = group % token_groups * THREADS + thread
        head: T.let = pair // half
        i: T.let = pair % half
        x = T.alloc_local((2,), "float32")
        if pair < num_pairs:
            for side in T.unroll(2):
                x[side] = qkv[token, head * dim + side * half + i]
            if norm_eps is not None:
                four = T.alloc_local((4,), "float32")
                squares: T.float32 = 0.0
                for part in range(dim // 4):
                    load(four, [0], qkv, [token, head * dim + 4 * part])
                    for j in T.unroll(4):
                        squares += four[j] * four[j]
                scale: T.float32 = T.rsqrt(squares / dim + norm_eps)
                for side in T.unroll(2):
                    if head < first_value:
                        first: T.let = T.Select(head < first_key, 0, dim)
                        x[side] *= scale * norms[first + side * half + i]
                    elif heads.normalizes_values:
                        x[side] *= scale
            if head < first_value:
                low: T.float32 = x[0]
                high: T.float32 = x[1]
                angle = T.meta_var((rotations[token, i], rotations[token, half + i]))
                x[0] = rotate(low, high, *angle)[0]
                x[1] = rotate(low, high, *angle)[1]
            for side in T.unroll(2):
                if head < first_key:
                    q[token, head * dim + side * half + i] = x[side]
                elif heads.has_keys:
                    block: T.let = T.int64(places[token, BLOCK])
                    offset: T.let = places[token, OFFSET]
                    index: T.let = layout.start(layer) + T.Select(
                        head < first_value,
                        layout.key_index(head - first_key, offset, side * half + i),
                        layout.value_index(head - first_value, offset, side * half + i),
                    )
                    if block >= 0:
                        cache[layout.slab(layer), block, index] = _stored(layout, x[side])

    return with_optional(
        rope_and_write,
        norms=norm_eps is not None,
        **dict.fromkeys(("places", "cache", "layer"), heads.has_keys),
    )
