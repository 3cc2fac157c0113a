import numpy as np
import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mlc_paged import CompiledModel
from mlc_paged.compiler.model_config import read_spec
from mlc_paged.target import cpu as target
from tests import reference
from tests.checkpoints import (
    LLAMA3_ROPE,
    LLAMA_8B_LAYERS,
    MISTRAL,
    ODD,
    TINY,
    RandomModel,
    artifact_for,
    cut_down_smollm2,
    smollm2,
)
from tests.conftest import Machine
from tests.models.comparisons import check_logits
from tests.models.driver import Sequences

sixteen_bits = pytest.mark.parametrize("quantization", ["q0bf16", "q0f16"])


@pytest.mark.exhaustive(
    unless=lambda checkpoint, cache_type: checkpoint is TINY or cache_type == "vllm"
)
@pytest.mark.parametrize("checkpoint", [TINY, ODD], ids=lambda model: model.name)
def test_float32_logits_match_transformers(cpu, checkpoint, cache_type):
    check_logits(cpu, checkpoint, cache_type, "q0f32")


@pytest.mark.exhaustive(
    unless=lambda cache_type, quantization, **_: (
        (cache_type == "vllm") == (quantization == "q0bf16")
    )
)
@sixteen_bits
def test_odd_shapes_at_16_bits(machine, cache_type, quantization):
    check_logits(machine, ODD, cache_type, quantization)


@pytest.mark.exhaustive(unless=lambda cache_type: cache_type == "vllm")
def test_smollm2_float32_logits_match_transformers(cpu, cache_type):
    check_logits(cpu, smollm2(), cache_type, "q0f32")


# The odd shapes have the other dtype.
@pytest.mark.exhaustive(
    unless=lambda cache_type, quantization: (
        (cache_type, quantization) == ("flash-decoding", "q0bf16")
    )
)
@sixteen_bits
def test_smollm2_at_16_bits(cpu, cache_type, quantization):
    # torch is slow at 16 bits on many CPUs, hence the shorter prompts.
    check_logits(cpu, smollm2(), cache_type, quantization, lengths=(1, 260))


@pytest.mark.gpu
@sixteen_bits
def test_cut_down_smollm2_on_the_gpu(gpu, cache_type, quantization):
    check_logits(gpu, cut_down_smollm2(gpu.folder), cache_type, quantization)


@pytest.mark.gpu
def test_llama_8b_layers_on_the_gpu(gpu, cache_type):
    check_logits(gpu, LLAMA_8B_LAYERS, cache_type, "q0bf16", lengths=(1, 17, 255, 2100))


ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": LLAMA3_ROPE,
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    "yarn-set": {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 128,
        "attention_factor": 0.9,
        "beta_fast": 8.0,
        "beta_slow": 2.0,
        "truncate": False,
    },
    "yarn-mscale": {
        "rope_type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
    },
}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_matches_transformers(kind):
    config = RandomModel(kind, {"head_dim": 128, "rope_parameters": dict(ROPES[kind])}).config
    ours = read_spec(config.to_dict()).layers[0].mixer.rope
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[ours.kind](config)
    np.testing.assert_allclose(ours.frequencies(1024), frequencies.numpy(), rtol=5e-7)
    assert ours.amplitude == pytest.approx(amplitude)


def test_a_cpu_without_avx2(tmp_path, monkeypatch):
    if target.host_cpu_archs()[0] != "x86-64-v2":
        pytest.skip("needs an x86-64 CPU")
    monkeypatch.setattr(target, "host_cpu_archs", lambda: ("x86-64-v2",))
    check_logits(Machine("cpu", tmp_path), ODD, "vllm", "q0f16")


def test_a_window_on_large_blocks(machine):
    check_logits(machine, MISTRAL, "flash-decoding", "q0f16" if machine.on_gpu else "q0f32")


@pytest.mark.gpu
def test_qwen_7b_heads_on_the_gpu(gpu, cache_type):
    settings = {
        "model_type": "qwen2",
        "hidden_size": 3584,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    }
    check_logits(gpu, RandomModel("qwen-7b-heads", settings), cache_type, "q0bf16")


def test_table_entries_behind_the_window_may_hold_anything(cpu):
    sequences = Sequences(CompiledModel(artifact_for(cpu, MISTRAL)), [list(range(100))])
    sequences.run("prefill", 99)
    sequences.tables[0, :4] = -5  # position 99 sees 80 and on
    sequences.tables[0, 4] = 2**30
    np.testing.assert_allclose(
        sequences.run("decode", 1)[0, 99],
        reference.logits(MISTRAL.folder, range(100))[99],
        atol=2e-3,
    )
