"""Sliding layers free their blocks beside full ones."""

import threading

import pytest

from mlc_paged import SamplingParams
from mlc_paged.compiler.model_config import read_spec
from mlc_paged.engine.admission import Admission
from mlc_paged.engine.blocks import BlockPool
from mlc_paged.engine.kv_cache import KVCacheManager
from mlc_paged.engine.messages import Request
from mlc_paged.engine.quota import Quota
from mlc_paged.engine.scheduler import Limits, Scheduler
from mlc_paged.tuner.shapes import SHAPES
from relax_models import cache
from tests.checkpoints import TINY
from tests.engine.conftest import as_ids, greedy, prompts_of
from tests.families import GEMMA3, GEMMA4_SHARED, GEMMA4_WIDE, OTHERS, PHI3, SMOLLM3

HYBRIDS = [SMOLLM3, GEMMA3, GEMMA4_SHARED, GEMMA4_WIDE]


def each(models):
    return pytest.mark.parametrize("model", models, ids=lambda model: model.name)


@each(OTHERS)
@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_chunks_preemption_forks_and_drafts_change_no_token(new_llm, assert_greedy, model, draft):
    llm = new_llm(
        model, draft=model if draft == "itself" else draft, num_blocks=9, max_num_batched_tokens=24
    )
    prompts = prompts_of(9, 70, 33, 100, 47, 90, 64)
    assert_greedy(llm.generate(as_ids(prompts), greedy(25, n=2)), 25, model)
    assert llm.stats()["num_preemptions"] > 0
    assert llm.stats()["draft_acceptance_rate"] > (0.7 if draft == "itself" else -1)


@each(HYBRIDS)
def test_a_cached_prefix_needs_only_the_window_of_a_sliding_layer(new_llm, assert_greedy, model):
    llm = new_llm(model, max_num_batched_tokens=32)
    (start,) = prompts_of(200)
    llm.generate(as_ids([start]), greedy(1))
    results = llm.generate(as_ids([[*start[:n], 7, 8] for n in (200, 100, 17)]), greedy(12))
    assert [result.num_cached_tokens for result in results] == [192, 96, 16]
    assert_greedy(results, 12, model)


def test_a_sequence_can_be_longer_than_the_cache(new_llm, assert_greedy):
    llm = new_llm(GEMMA3, num_blocks=16, max_num_batched_tokens=16)
    (prompt,) = prompts_of(700)
    assert_greedy(llm.generate(as_ids([prompt]), greedy(30)), 30, GEMMA3)
    # The full layer still has the start, but the sliding ones' blocks there have been reused.
    (result,) = llm.generate(as_ids([prompt[:100]]), greedy(10))
    assert result.num_cached_tokens == 0
    assert_greedy([result], 10, GEMMA3)
    with pytest.raises(ValueError, match="raise num_blocks"):
        llm.generate(as_ids(prompts_of(900)), greedy(2))


@pytest.mark.parametrize(
    ("model", "draft"), [(GEMMA3, TINY), (PHI3, GEMMA3)], ids=["target", "draft"]
)
def test_only_one_of_a_model_and_its_draft_has_groups(new_llm, assert_greedy, model, draft):
    llm = new_llm(model, draft=draft)
    assert_greedy(llm.generate(as_ids(prompts_of(40, 90)), greedy(20)), 20, model)


@pytest.mark.parametrize("block_size", [16, 256])
def test_gemma_27b_at_32768_tokens_never_holds_30_percent(block_size):
    spec = read_spec(SHAPES["gemma-3-27b"])
    groups = cache.plan_groups(spec, block_size)
    pool = BlockPool(2**20 // block_size, block_size)
    manager = KVCacheManager(pool, groups.windows, step_tokens=8192, prefix_caching=True)
    scheduler = Scheduler(manager, Limits(max_seqs=1, max_tokens=8192, max_samples=1))
    admission = Admission(10, 10, 2**16, 2**16, frozenset(), grammars=None)
    request = Request(0, [1] * 32768, SamplingParams(max_tokens=1))
    (seq,) = admission.prepare_group([request], is_streamed=False, cancelled=threading.Event())
    scheduler.add(seq)
    held = []
    while seq.num_computed < 32768:
        scheduler.schedule({}, Quota({}, None, []))
        held.append(pool.num_blocks - pool.num_available)
    without = cache.plan_one_table(spec, block_size).num_slabs * 32768 // block_size
    assert max(held) <= manager.peak_blocks(32768)
    assert manager.peak_blocks(32768) * groups.num_slabs < 0.3 * without


@each(HYBRIDS)
def test_no_two_layers_share_a_place_unless_they_share_a_cache(model):
    spec = read_spec(model.config.to_dict())
    for plan in cache.plan_one_table(spec, 16), cache.plan_groups(spec, 16):
        taken = set()
        for layer, (group, index) in zip(spec.layers, plan.places.values(), strict=True):
            size = 2 * 16 * layer.mixer.num_kv_heads * layer.mixer.head_dim
            slab, part = divmod(index, plan.slab_elements // size)
            own = {(group, slab, i) for i in range(part * size, (part + 1) * size)}
            assert slab < plan.num_slabs
            assert own <= taken if layer.mixer.kv_from is not None else not own & taken
            taken |= own
