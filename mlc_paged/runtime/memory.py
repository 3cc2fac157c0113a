"""Sizes the block pool from the memory that the weights leave."""

import logging
import math
from collections.abc import Sequence

from mlc_paged.errors import UserError
from mlc_paged.runtime.device import GIB
from mlc_paged.runtime.executor import MAX_PADDED_ROWS, scratch_width
from mlc_paged.runtime.loading import weight_bytes
from mlc_paged.runtime.model import CompiledModel

CPU_SHARE = 0.25  # of free memory, which other programs need too
MIN_USEFUL_TOKENS = 2**16  # leaves room for cached prefixes where few or short sequences run

log = logging.getLogger(__name__)


def _working_bytes(models: Sequence[CompiledModel], max_tokens: int, max_samples: int) -> int:
    """An upper estimate.

    Pooled buffers come in powers of two, which costs up to 4 times the largest.
    """
    config = models[0].metadata
    heads = (config["num_heads"] + config["num_kv_heads"]) * config["head_dim"]
    token_bytes = 6 * config["hidden_size"] + 6 * heads + 6 * config["intermediate_size"]
    logit_rows = 4 * max(max_samples, MAX_PADDED_ROWS) + 2 * max_samples
    graphs_and_cublas = GIB // 2 if models[0].device.on_gpu else 0
    return 4 * max_tokens * token_bytes + 4 * logit_rows * scratch_width(models) + graphs_and_cublas


def choose_num_blocks(
    models: Sequence[CompiledModel],
    requested: int | None,
    utilization: float,
    max_seqs: int,
    max_tokens: int,
    max_samples: int,
) -> int:
    device, block_size, max_seq_len = (
        models[0].device,
        models[0].block_size,
        models[0].metadata["max_seq_len"],
    )
    block_bytes = sum(model.metadata["block_bytes"] for model in models)
    weights = sum(weight_bytes(model.metadata["weights"]) for model in models)
    working = _working_bytes(models, max_tokens, max_samples)
    free, total = device.memory()
    if requested:
        num_blocks = requested
        device.require_memory(
            num_blocks * block_bytes, f"num_blocks={num_blocks}", "Ask for fewer."
        )
    else:
        budget = (
            min(utilization * total - weights, free) - working
            if device.on_gpu
            else CPU_SHARE * (free - working)
        )
        useful = max(
            max_seqs * math.ceil(max_seq_len / block_size), MIN_USEFUL_TOKENS // block_size
        )
        num_blocks = min(int(budget // block_bytes), useful, 2**31 // block_size)
        if num_blocks < 1:
            raise UserError(
                f"No memory is left for the cache: the weights take {weights / GIB:.1f} GiB of "
                f"{total / GIB:.1f}, a step up to {working / GIB:.1f}, and {free / GIB:.1f} "
                "are free. Raise gpu_memory_utilization, or lower max_num_batched_tokens or "
                "max_num_seqs."
            )
    log.info(
        "Memory: weights %.2f GiB, working space up to %.2f GiB, cache %.2f GiB (%d blocks of "
        "%d tokens) of %.2f GiB free.",
        *(
            weights / GIB,
            working / GIB,
            num_blocks * block_bytes / GIB,
            num_blocks,
            block_size,
            free / GIB,
        ),
    )
    return num_blocks
