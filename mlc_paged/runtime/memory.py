"""Sizes the recurrent states and the block pool from the memory that the weights leave."""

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
from mlc_paged.runtime.pool import pool_bytes

MIN_USEFUL_TOKENS = 2**16  # leaves room for cached prefixes where few or short sequences run
AMPLE_BYTES = 32 * GIB
STATES_SHARES = (1 / 2, 2 / 3)  # of the cache's memory: the most that leaves one whole context
STATES_A_SEQ = 4  # the rest are for drafts and for the prefix cache
MIN_USEFUL_STATES = 16  # the prefix cache keeps up to 7 for one chat

log = logging.getLogger(__name__)


def _size(num_bytes: int) -> str:
    if num_bytes >= GIB:
        return f"{num_bytes / GIB:.2f} GiB"
    return f"{num_bytes / 2**20:.1f} MiB" if num_bytes >= 2**20 else f"{num_bytes / 2**10:.1f} KiB"


def _scratch_bytes(models: Sequence[CompiledModel], max_samples: int) -> int:
    """The sampler's. It is allocated at the start, and the other working space as steps need it."""
    return 2 * max_samples * scratch_width(models) * 4


def _working_bytes(models: Sequence[CompiledModel], max_tokens: int, max_samples: int) -> int:
    """An upper bound for the steps' temporaries, the sampler's scratch and the driver's needs."""
    rows = max(max_samples, MAX_PADDED_ROWS)
    pooled = pool_bytes([model.metadata for model in models], max(max_tokens, rows), rows)
    return pooled + _scratch_bytes(models, max_samples) + models[0].device.reserved_bytes


def _weight_bytes(models: Sequence[CompiledModel]) -> int:
    return sum(weight_bytes(model.metadata["weights"]) for model in models)


def _block_bytes(models: Sequence[CompiledModel]) -> int:
    shapes = cache_shapes([model.metadata for model in models])
    return len(shapes[0].windows) * sum(shape.block_bytes for shape in shapes)


def _sequence_blocks(model: CompiledModel) -> int:
    return math.ceil(int(model.metadata["max_seq_len"]) / model.block_size)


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
    adapter_bytes: int = 0,
    num_blocks: int | None = None,
) -> int:
    """The first model's slots for recurrent states, of which a running sequence needs one."""
    state_bytes = 4 * models[0].state_elements
    if not state_bytes:
        if requested:
            log.warning("num_states has no effect: this model has no recurrent layers.")
        return 0
    device = models[0].device
    budget = device.cache_budget(
        weight_bytes=_weight_bytes(models),
        working_bytes=_working_bytes(models, max_tokens, max_samples) + adapter_bytes,
        utilization=utilization,
    )
    useful = max(STATES_A_SEQ * max_seqs, MIN_USEFUL_STATES)
    if num_blocks:  # a running sequence and a cached state each need a block too
        useful = min(useful, num_blocks)
    least, most = (share * budget for share in STATES_SHARES)
    room = min(max(budget - _sequence_blocks(models[0]) * _block_bytes(models), least), most)
    count = requested or max(min(int(room // state_bytes), useful), MIN_STATES)
    remedy = "Ask for fewer." if count > MIN_STATES else "Use a smaller model or precision."
    device.require_memory(count * state_bytes, f"num_states={count}", remedy)
    log.info(
        "Recurrent states: %d, each of %s. A running sequence takes one.", count, _size(state_bytes)
    )
    return count


def _breakdown(weights: int, working: int, adapters: int, states: int) -> str:
    """Of the bytes that the engine takes besides the cache."""
    parts = [f"weights {_size(weights)}", f"working space up to {_size(working)}"]
    if adapters:
        parts.append(f"adapters {_size(adapters)}")
    if states:
        parts.append(f"recurrent states {_size(states)}")
    return ", ".join(parts)


def _remedy(*, has_adapters: bool, has_states: bool) -> str:
    """Names the options that would leave more for the cache."""
    options = ["max_num_seqs", "max_num_batched_tokens"]
    if has_adapters:
        options.append("max_loras")
    if has_states:
        options.append("num_states")
    return f"Lower {' or '.join(options)}."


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
    num_groups = len(cache_shapes([model.metadata for model in models])[0].windows)
    block_bytes = _block_bytes(models)
    weights = _weight_bytes(models)
    working = _working_bytes(models, max_tokens, max_samples)
    other_bytes = adapter_bytes + state_bytes
    breakdown = _breakdown(weights, working, adapter_bytes, state_bytes)
    remedy = _remedy(has_adapters=adapter_bytes > 0, has_states=state_bytes > 0)
    free, _ = device.memory()
    is_free = f"{_size(free)} are free beside the weights"

    def budget(share: float) -> float:
        needed = working + other_bytes
        return device.cache_budget(weight_bytes=weights, working_bytes=needed, utilization=share)

    if requested:
        num_blocks = requested
        cache = num_blocks * block_bytes
        device.require_memory(cache, f"num_blocks={requested}", "Ask for fewer.")
        if cache + other_bytes + _scratch_bytes(models, max_samples) > free:
            raise UserError(
                f"num_blocks={requested} takes {_size(cache)}, which does not fit with the rest: "
                f"{breakdown}, and {is_free}. {remedy}"
            )
        if cache + other_bytes + working > free:
            log.warning(
                "A large step may run out of memory with num_blocks=%d. %s", requested, remedy
            )
    else:
        useful = max(max_seqs * _sequence_blocks(models[0]), MIN_USEFUL_TOKENS // block_size)
        addressable = 2**31 // (block_size * num_groups)
        num_blocks = min(int(budget(utilization) // block_bytes), useful, addressable)
        if num_blocks < 1:
            if budget(1) >= block_bytes:
                remedy += " Or raise gpu_memory_utilization."
            raise UserError(
                f"No memory is left for the cache: {breakdown}, and {is_free}. {remedy}"
            )
    log.info(
        "Memory: %s, cache %s (%d blocks of %d tokens). %s.",
        breakdown,
        _size(num_blocks * block_bytes),
        num_blocks,
        block_size,
        is_free,
    )
    return num_blocks
