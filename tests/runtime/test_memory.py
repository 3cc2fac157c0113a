"""How the engine divides a host's memory at its start, and what it says when that is too little."""

import re

import pytest

from mlc_paged import LLM, CompiledModel, host
from mlc_paged.runtime.adapter_slots import slot_bytes
from tests.checkpoints import TINY, artifact_for
from tests.engine.conftest import as_ids, greedy, prompts_of
from tests.families import QWEN3_5

MIB = 2**20


@pytest.fixture
def leave_free(monkeypatch):
    return lambda num_bytes: monkeypatch.setattr(host, "memory", lambda: (num_bytes, num_bytes))


@pytest.fixture
def working_space(caplog):
    """As the log gives it for an engine with these options."""
    caplog.set_level("INFO", "mlc_paged")

    def logged(artifact, **options):
        LLM(artifact, num_blocks=64, **options)
        return re.findall(r"working space up to ([\d.]+ \w+)", caplog.text)[-1]

    return logged


@pytest.mark.parametrize(
    ("others", "option", "possible"),
    [
        ({"num_states": 300}, "max_num_seqs", 300),
        ({"num_states": 2000, "max_num_batched_tokens": 400}, "max_num_seqs", 400),
        ({"max_num_seqs": 4, "max_model_len": 256}, "max_num_batched_tokens", 1024),
    ],
    ids=["states", "tokens", "context"],
)
def test_no_space_is_set_aside_for_a_step_that_cannot_happen(
    cpu, working_space, others, option, possible
):
    artifact = artifact_for(cpu, QWEN3_5)
    asked = working_space(artifact, **others, **{option: 2**14})
    assert asked == working_space(artifact, **others, **{option: possible})
    assert asked != working_space(artifact, **others, **{option: possible // 2})


def test_the_cache_leaves_room_for_adapters_that_are_not_loaded_yet(cpu, leave_free):
    artifact = artifact_for(cpu, TINY, enable_lora=True)
    adapter_bytes = 100 * slot_bytes(CompiledModel(artifact))
    leave_free(64 * MIB)
    with_one = LLM(artifact, max_loras=1).stats()["num_blocks"]
    assert LLM(artifact, max_loras=101).stats()["num_blocks"] < with_one
    leave_free(64 * MIB + adapter_bytes)
    assert LLM(artifact, max_loras=101).stats()["num_blocks"] == with_one


def test_a_given_cache_must_fit_with_what_the_start_allocates(cpu, leave_free):
    artifact = artifact_for(cpu, TINY)
    leave_free(16 * MIB)
    with pytest.raises(ValueError, match=r"num_blocks=8 .* does not fit .* Lower max_num_seqs"):
        LLM(artifact, num_blocks=8, max_num_seqs=2**14, max_num_batched_tokens=2**14)


def test_a_given_cache_only_gets_a_warning_where_the_largest_step_would_not_fit(
    cpu, leave_free, caplog
):
    artifact = artifact_for(cpu, TINY)
    leave_free(64 * MIB)
    LLM(artifact, num_blocks=8)
    assert "may run out of memory" not in caplog.text
    llm = LLM(artifact, num_blocks=8, max_num_batched_tokens=2**18)
    assert "may run out of memory" in caplog.text
    (result,) = llm.generate(as_ids(prompts_of(20)), greedy(3))
    assert len(result.outputs[0].token_ids) == 3


def test_a_refusal_counts_the_states_and_names_only_options_that_help(cpu, leave_free):
    artifact = artifact_for(cpu, QWEN3_5)
    state_bytes = 4 * CompiledModel(artifact).state_elements
    leave_free(64 * MIB)
    with pytest.raises(ValueError, match=r"recurrent states 6\d\.\d MiB.* or num_states\.$"):
        LLM(artifact, num_states=64 * MIB // state_bytes - 1)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"max_model_len": 512}, "max_model_len is 512, but the cache holds only 129 tokens"),
        ({"max_num_seqs": 20}, "max_num_seqs is 20, but only 8 sequences can run"),
    ],
    ids=["max_model_len", "max_num_seqs"],
)
def test_a_limit_that_memory_cannot_honour_gets_a_warning(cpu, caplog, options, warning):
    artifact = artifact_for(cpu, QWEN3_5)
    LLM(artifact, num_blocks=8)
    assert ", but " not in caplog.text
    LLM(artifact, num_blocks=8, **options)
    assert warning in caplog.text
