"""Loads artifacts and assembles an engine."""

import logging
import random
from pathlib import Path
from typing import Any

from mlc_paged.artifact import Manifest
from mlc_paged.engine.admission import Admission
from mlc_paged.engine.blocks import BlockPool
from mlc_paged.engine.engine import Engine
from mlc_paged.engine.grammar.compiler import GrammarCompiler
from mlc_paged.engine.kv_cache import KVCacheManager
from mlc_paged.engine.recurrent_drafter import MAX_DRAFTING_SEQS, STATES_A_DRAFT, RecurrentDrafter
from mlc_paged.engine.scheduler import Limits, Scheduler
from mlc_paged.engine.speculation import Drafter, ModelDrafter, NgramDrafter
from mlc_paged.engine.states import HybridCacheManager
from mlc_paged.errors import UserError
from mlc_paged.lora.store import AdapterStore
from mlc_paged.options import LARGE_GPU_MAX_SEQS, NGRAM, USUAL_MAX_SEQS, EngineOptions
from mlc_paged.runtime.adapter_slots import AdapterSlots, slot_bytes
from mlc_paged.runtime.executor import Executor
from mlc_paged.runtime.memory import choose_num_blocks, choose_num_states, has_ample_memory
from mlc_paged.runtime.model import CompiledModel
from mlc_paged.runtime.ranks.placement import LocalPlacement, Placement
from mlc_paged.runtime.ranks.sharded import GroupAdapterSlots, GroupExecutor, loaded_on_ranks
from mlc_paged.text.tokenizer import Tokenizer

EXTRA_SAMPLES = 256  # rows of logits a step, for drafts and prompt logprobs
CACHED_ADAPTERS = 16

log = logging.getLogger(__name__)


def _check_draft(target: Path, tokenizer: Tokenizer, draft: Path) -> None:
    ours, theirs = Manifest.read(target).recipe, Manifest.read(draft).recipe
    for name in ("device", "paged_kv_cache_type"):
        if getattr(ours, name) != getattr(theirs, name):
            raise UserError(
                f"The draft's {name} is {getattr(theirs, name)} and the model's is "
                f"{getattr(ours, name)}. Build both alike, or give the draft as a checkpoint."
            )
    if theirs.tensor_parallel_size not in (1, ours.tensor_parallel_size):
        raise UserError(
            f"The draft's tensor_parallel_size is {theirs.tensor_parallel_size}, and must be 1 or "
            f"the model's, which is {ours.tensor_parallel_size}."
        )
    other = Tokenizer(draft)
    if (
        tokenizer.exists
        and other.exists
        and tokenizer.backend.get_vocab() != other.backend.get_vocab()
    ):
        raise UserError(
            f"The draft {draft} has another tokenizer than the model. Use one of the same "
            f"family, or {NGRAM}."
        )


def _default_max_seqs(models: list[CompiledModel], options: EngineOptions) -> int:
    """A user who sizes the cache may have left no room for more logits."""
    is_large = (
        models[0].device.gains_from_large_batches
        and options.num_blocks is None
        and has_ample_memory(models, options.gpu_memory_utilization)
    )
    return LARGE_GPU_MAX_SEQS if is_large else USUAL_MAX_SEQS


def _step_limits(models: list[CompiledModel], options: EngineOptions, max_seq_len: int) -> Limits:
    """Memory is set aside for the largest step, so each limit is cut to what the others allow."""
    model = models[0]
    max_tokens = options.max_num_batched_tokens or model.device.step_tokens
    max_seqs = options.max_num_seqs or _default_max_seqs(models, options)
    most_seqs = max_tokens
    if model.state_elements and options.num_states:
        most_seqs = min(most_seqs, options.num_states)
    max_seqs = min(max_seqs, max(most_seqs, USUAL_MAX_SEQS))  # fewer would save little
    return Limits(
        max_seqs=max_seqs,
        max_tokens=min(max_tokens, max_seqs * max_seq_len),
        max_samples=max_seqs + EXTRA_SAMPLES,
        max_adapters=options.max_loras if "lora" in model.metadata["engine"] else 0,
    )


def _report_room(options: EngineOptions, limits: Limits, num_states: int, context: int) -> None:
    running = min(limits.max_seqs, limits.max_tokens, num_states or limits.max_seqs)
    log.info("Usable context: %d tokens. Sequences in a step: %d.", context, running)
    if context < (options.context_length or 0):
        log.warning(
            "max_model_len is %d, but the cache holds only %d tokens of a sequence.",
            options.context_length,
            context,
        )
    if options.max_num_seqs and not options.num_states and 0 < num_states < limits.max_seqs:
        log.warning(
            "max_num_seqs is %d, but only %d sequences can run: each takes a recurrent state. "
            "Set num_states, or lower max_num_seqs, whose working space leaves less for states.",
            options.max_num_seqs,
            num_states,
        )


def start_engine(
    artifact: Path, tokenizer: Tokenizer, options: EngineOptions, placement: Placement | None = None
) -> Engine:
    """A draft model in `options` must be an artifact. By default ranks run on this machine."""
    folders = [artifact]
    if options.draft and options.draft != NGRAM:
        folders.append(Path(options.draft))
        _check_draft(artifact, tokenizer, folders[1])
    if Manifest.read(artifact).recipe.tensor_parallel_size == 1:
        models = [CompiledModel(folder, options.load_format) for folder in folders]
        return _assemble(models, tokenizer, options, Executor, AdapterSlots)
    with loaded_on_ranks(folders, options.load_format, placement or LocalPlacement()) as models:
        engine = _assemble(models, tokenizer, options, GroupExecutor, GroupAdapterSlots)
    engine.overlap = True  # on the CPU too, the ranks compute while this process plans
    return engine


def _assemble(
    models: list[CompiledModel],
    tokenizer: Tokenizer,
    options: EngineOptions,
    executor_type: type[Executor],
    slots_type: type[AdapterSlots],
) -> Engine:
    model = models[0]
    metadata = model.metadata
    max_seq_len = options.context_length or metadata["max_seq_len"]
    if max_seq_len > metadata["max_seq_len"]:
        raise UserError(
            f"max_model_len is {max_seq_len}, and this model takes at most "
            f"{metadata['max_seq_len']} tokens."
        )
    limits = _step_limits(models, options, max_seq_len)
    step_tokens = limits.max_tokens
    store, adapter_bytes = None, 0
    if limits.max_adapters:
        adapter_bytes = limits.max_adapters * slot_bytes(model)
        model.device.require_memory(
            adapter_bytes, f"max_loras={options.max_loras}", "Ask for fewer."
        )
        named = options.named_adapters.values()
        store = AdapterStore(model, named, max_cached=options.max_cpu_loras or CACHED_ADAPTERS)
    room: dict[str, Any] = {
        "utilization": options.gpu_memory_utilization,
        "max_seqs": limits.max_seqs,
        "max_tokens": limits.max_tokens,
        "max_samples": limits.max_samples,
        "adapter_bytes": adapter_bytes,
    }
    num_states = [
        choose_num_states(
            models, requested=options.num_states, num_blocks=options.num_blocks, **room
        )
    ]
    num_drafting = min(limits.max_seqs, MAX_DRAFTING_SEQS)
    num_states += [STATES_A_DRAFT * num_drafting if m.state_elements else 0 for m in models[1:]]
    num_blocks = choose_num_blocks(
        models,
        requested=options.num_blocks,
        state_bytes=sum(4 * m.state_elements * n for m, n in zip(models, num_states, strict=True)),
        **room,
    )
    num_allowed = metadata["vocab_size"]
    if tokenizer.exists:
        num_allowed = min(num_allowed, tokenizer.size)
    executor = executor_type(
        models,
        num_blocks=num_blocks,
        max_samples=limits.max_samples,
        num_allowed=num_allowed,
        adapters=slots_type(model, limits.max_adapters) if limits.max_adapters else None,
        num_states=num_states,
    )
    pool = BlockPool(executor.num_pool_blocks, model.block_size)
    settings: dict[str, Any] = {
        "step_tokens": step_tokens,
        "prefix_caching": options.enable_prefix_caching,
    }
    cache = (
        HybridCacheManager(pool, num_states[0], **settings)
        if model.state_elements
        else KVCacheManager(pool, executor.windows, **settings)
    )

    drafter: Drafter | None = None
    if options.draft == NGRAM:
        drafter = NgramDrafter(options.num_speculative_tokens, executor.cheap_rows, token_cost=0)
    elif options.draft and models[1].state_elements:
        length = options.num_speculative_tokens
        drafter = RecurrentDrafter(length, executor, pool, step_tokens, num_drafting)
    elif options.draft:
        drafter = ModelDrafter(options.num_speculative_tokens, executor, pool, step_tokens)
    admission = Admission(
        vocab_size=metadata["vocab_size"],
        num_allowed=num_allowed,
        max_seq_len=max_seq_len,
        num_slots=cache.num_slots(max_seq_len),
        eos_token_ids=tokenizer.eos_token_ids,
        grammars=GrammarCompiler(tokenizer),
        seeds=random.Random(options.seed),
        adapters=store,
    )
    _report_room(options, limits, num_states[0], admission.max_length)
    return Engine(executor, Scheduler(cache, limits), admission, drafter)
