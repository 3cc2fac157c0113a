"""The peer for attention alone: FlashInfer's kernels."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

Attend = Callable[[Any, Any, Any], Any]  # (q, pages of keys, pages of values) -> output


def is_installed() -> bool:
    return importlib.util.find_spec("flashinfer") is not None


class Pages:
    """Shuffled pages for sequences of these lengths."""

    def __init__(self, lengths: Sequence[int], size: int) -> None:
        import torch

        self.ints = partial(torch.tensor, dtype=torch.int32, device="cuda")
        counts = [math.ceil(length / size) for length in lengths]
        self.size, self.lengths = size, self.ints(lengths)
        self.order = torch.randperm(sum(counts), dtype=torch.int32, device="cuda")
        self.table = torch.nn.utils.rnn.pad_sequence(self.order.split(counts), batch_first=True)
        self.starts = self.ints([0, *counts]).cumsum(0).int()
        self.last_lengths = (self.lengths - 1) % size + 1


def attention(
    pages: Pages, heads: tuple[int, int, int], queries: int, order: str = "HND", split: int = 0
) -> Attend:
    """Tensor-core decode, or the Hopper kernel for a prefill. `split` fixes a split's keys."""
    import flashinfer
    import torch

    scratch = torch.zeros(2**29, dtype=torch.uint8, device="cuda")
    arguments = (pages.starts, pages.order, pages.last_lengths, *heads, pages.size)
    if queries == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch, order, use_tensor_cores=True, backend="fa2"
        )
        options = {"fixed_split_size": split // pages.size} if split else {}
        wrapper.plan(*arguments, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16, **options)
    else:
        backend = "fa2" if queries <= 16 else "fa3"
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch, order, backend=backend)
        query_starts = pages.ints(range(len(pages.lengths) + 1)) * queries
        wrapper.plan(query_starts, *arguments, causal=True, q_data_type=torch.bfloat16)
    return lambda q, k, v: wrapper.run(
        q, (k, v), out=torch.empty(q.shape, dtype=q.dtype, device="cuda")
    )
