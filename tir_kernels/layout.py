"""The paged cache as data: its sizes, and where an element lives inside a block.

The index functions take Python ints, NumPy arrays or TIR expressions alike.
"""

from dataclasses import dataclass
from typing import Any

BLOCK_SIZES = {"vllm": 16, "flash-decoding": 256}

RUN = 16
"""Kernels move tokens in aligned runs of this many. A run never crosses a block."""

MAX_DECODE_QUERIES = 16
"""A sequence with at most this many new tokens takes split-KV attention."""

Index = Any


@dataclass(frozen=True)
class CacheLayout:
    """The cache is one tensor, `[layers, blocks, block_elements]`.

    A block holds each KV head's keys and then its values, so one head's share is contiguous.
    Values are `[token, dim]`. Keys are `[token / key_lanes, dim, key_lanes]`: the CPU keeps a run's
    tokens side by side so that they fill a vector, and CUDA keeps plain rows for `ldmatrix`.
    That moves 16-bit units, so with `fp8` each unit of a row holds two dims that are 8 apart.
    """

    block_size: int
    num_kv_heads: int
    head_dim: int
    dtype: str
    key_lanes: int
    fp8: bool = False

    @property
    def storage_dtype(self) -> str:
        return "uint8" if self.fp8 else self.dtype

    @property
    def block_elements(self) -> int:
        return 2 * self.num_kv_heads * self.block_size * self.head_dim

    def _column(self, dim: Index) -> Index:
        is_paired = self.fp8 and self.key_lanes == 1
        return dim // 16 * 16 + dim % 8 * 2 + dim // 8 % 2 if is_paired else dim

    def key_index(self, head: Index, offset: Index, dim: Index) -> Index:
        lanes = self.key_lanes
        within = (offset // lanes * self.head_dim + self._column(dim)) * lanes + offset % lanes
        return 2 * head * self.block_size * self.head_dim + within

    def value_index(self, head: Index, offset: Index, dim: Index) -> Index:
        return ((2 * head + 1) * self.block_size + offset) * self.head_dim + self._column(dim)


@dataclass(frozen=True)
class AttentionSpec:
    """All that the attention and cache-write factories know of a layer."""

    num_heads: int
    layout: CacheLayout
    window: int | None = None  # a query sees this many keys, its own included

    @classmethod
    def of(
        cls,
        heads: tuple[int, int, int],
        cache_type: str,
        dtype: str,
        on_gpu: bool,
        fp8: bool = False,
    ) -> "AttentionSpec":
        """`heads` has the numbers of query and KV heads, and their size."""
        key_lanes = 1 if on_gpu else RUN
        return cls(
            heads[0], CacheLayout(BLOCK_SIZES[cache_type], *heads[1:], dtype, key_lanes, fp8)
        )

    @property
    def num_kv_heads(self) -> int:
        return self.layout.num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.layout.head_dim

    @property
    def group(self) -> int:
        """Query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def score_scale(self) -> float:
        """Scales q·k for a softmax in base 2."""
        return 1.4426950408889634 * self.head_dim**-0.5

    @property
    def qkv_width(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
