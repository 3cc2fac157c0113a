"""Sizes the block pool from the memory that the weights leave."""

import logging
import math
from collections.abc import Sequence

from mlc_paged.errors import UserError
from mlc_paged.options import MIN_STATES
from mlc_paged.runtime.cache import cache_shapes
from mlc_paged.runtime.device import GIB
from mlc_paged.runtime.executor import MAX_PADDED_ROWS, scratch_width
from mlc_paged.runtime.loading import weight_bytes
from mlc_paged.runtime.model import CompiledModel

MIN_USEFUL_TOKENS = 2**16  # leaves room for cached prefixes where few or short sequences run
AMPLE_BYTES = 32 * GIB
STATES_SHARE = 0.5  # of the cache's memory, at most
STATES_A_SEQ = 4  # the rest are for drafts and for the prefix cache
MIN_USEFUL_STATES = 64

log = logging.getLogger(__name__)


def _working_bytes(models: Sequence[CompiledModel], max_tokens: int, max_samples: int) -> int:
    """An upper estimate.

    Pooled buffers come in powers of two, which costs up to 4 times the largest.
    """
    metadata = models[0].metadata
    heads = (metadata["num_heads"] + metadata["num_kv_heads"]) * metadata["head_dim"]
    of_first_layer = metadata["hidden_size"] + heads + metadata["intermediate_size"]
    token_bytes = 6 * metadata["engine"].get("activations_per_token", of_first_layer)
    logit_rows = 4 * max(max_samples, MAX_PADDED_ROWS) + 2 * max_samples
    logit_bytes = 4 * logit_rows * scratch_width(models)
    return 4 * max_tokens * token_bytes + logit_bytes + models[0].device.reserved_bytes


def _weight_bytes(models: Sequence[CompiledModel]) -> int:
    return sum(weight_bytes(model.metadata["weights"]) for model in models)


def has_ample_memory(models: Sequence[CompiledModel], utilization: float) -> bool:
    """Whether the weights leave room for the cache and the logits of very large batches."""
    budget = models[0].device.cache_budget(
        weight_bytes=_weight_bytes(models), working_bytes=0, utilization=utilization
    )
    return budget >= AMPLE_BYTES


def choose_num_states(
    models: Sequence[CompiledModel],
    *,
    requested: int | None,
    utilization: float,
    max_seqs: int,
    max_tokens: int,
    max_samples: int,
) -> int:
    """The first model's slots for recurrent states, of which a running sequence needs one."""
    state_bytes = 4 * models[0].state_elements
    if not state_bytes:
        return 0
    device = models[0].device
    budget = device.cache_budget(
        weight_bytes=_weight_bytes(models),
        working_bytes=_working_bytes(models, max_tokens, max_samples),
        utilization=utilization,
    )
    useful = max(STATES_A_SEQ * max_seqs, MIN_USEFUL_STATES)
    count = requested or max(min(int(STATES_SHARE * budget // state_bytes), useful), MIN_STATES)
    remedy = "Ask for fewer." if count > MIN_STATES else "Use a smaller model or precision."
    device.require_memory(count * state_bytes, f"num_states={count}", remedy)
    log.info(
        "Recurrent states: %.2f GiB (%d of %.1f MB). A running sequence takes one.",
        count * state_bytes / GIB,
        count,
        state_bytes / 1e6,
    )
    return count


def choose_num_blocks(
    models: Sequence[CompiledModel],
    *,
    requested: int | None,
    utilization: float,
    max_seqs: int,
    max_tokens: int,
    max_samples: int,
    adapter_bytes: int = 0,
    state_bytes: int = 0,
) -> int:
    """As users count them: one holds its tokens in every layer, so in a block of each group."""
    device = models[0].device
    block_size = models[0].block_size
    shapes = cache_shapes([model.metadata for model in models])
    num_groups = len(shapes[0].windows)
    block_bytes = num_groups * sum(shape.block_bytes for shape in shapes)
    weights = adapter_bytes + _weight_bytes(models)
    working = _working_bytes(models, max_tokens, max_samples)
    free, total = device.memory()
    if requested:
        num_blocks = requested
        num_bytes = num_blocks * block_bytes + state_bytes
        device.require_memory(num_bytes, f"num_blocks={requested}", "Ask for fewer.")
    else:
        budget = device.cache_budget(
            weight_bytes=weights, working_bytes=working + state_bytes, utilization=utilization
        )
        sequence_blocks = math.ceil(models[0].metadata["max_seq_len"] / block_size)
        useful = max(max_seqs * sequence_blocks, MIN_USEFUL_TOKENS // block_size)
        addressable = 2**31 // (block_size * num_groups)
        num_blocks = min(int(budget // block_bytes), useful, addressable)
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
        weights / GIB,
        working / GIB,
        num_blocks * block_bytes / GIB,
        num_blocks,
        block_size,
        free / GIB,
    )
    return num_blocks
