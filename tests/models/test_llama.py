import functools

import numpy as np
import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mlc_paged import CompiledModel
from relax_models.config import LlamaConfig
from tests import reference
from tests.checkpoints import (
    LLAMA3_ROPE,
    LLAMA_8B_LAYERS,
    ODD,
    TINY,
    artifact_for,
    cut_down_smollm2,
    smollm2,
)
from tests.models.driver import EXTRA_TOKENS, logits_by_function

DTYPES = {"q0f32": "float32", "q0f16": "float16", "q0bf16": "bfloat16"}
LENGTHS = (1, 17, 255, 600)
sixteen_bits = pytest.mark.parametrize("quantization", ["q0bf16", "q0f16"])


@functools.lru_cache(maxsize=3)
def expected(folder, vocab_size, lengths, dtype):
    rng = np.random.default_rng(0)
    tokens = [rng.integers(0, vocab_size, length + EXTRA_TOKENS) for length in lengths]
    return tokens, [reference.logits(folder, sequence, dtype) for sequence in tokens]


def check_logits(machine, checkpoint, cache_type, quantization, lengths=LENGTHS):
    """Within 2e-3 in float32. At 16 bits, within twice the error of transformers at those bits."""
    model = CompiledModel(artifact_for(machine, checkpoint, cache_type, quantization))
    case = checkpoint.folder, model.metadata["vocab_size"], lengths
    tokens, truth = expected(*case, "float32")
    _, peer = expected(*case, DTYPES[quantization])
    for function, logits in logits_by_function(model, tokens).items():
        error = np.max([np.abs(row - truth[s][p]).max() for (s, p), row in logits.items()])
        peer_error = np.max([np.abs(peer[s][p] - truth[s][p]).max() for s, p in logits])
        print(
            f"{checkpoint.name} {cache_type} {quantization} {function}: {error:.2g} "
            f"(transformers {peer_error:.2g})"
        )
        assert error <= (2e-3 if quantization == "q0f32" else 2 * peer_error), function


@pytest.mark.parametrize("checkpoint", [TINY, ODD], ids=lambda model: model.name)
def test_float32_logits_match_transformers(cpu, checkpoint, cache_type):
    check_logits(cpu, checkpoint, cache_type, "q0f32")


@sixteen_bits
def test_odd_shapes_at_16_bits(machine, cache_type, quantization):
    check_logits(machine, ODD, cache_type, quantization)


def test_smollm2_float32_logits_match_transformers(cpu, cache_type):
    check_logits(cpu, smollm2(), cache_type, "q0f32")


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


def test_llama3_frequencies_match_transformers():
    scaling = {name: value for name, value in LLAMA3_ROPE.items() if not name.startswith("rope")}
    ours = LlamaConfig(1, 1, 1, 1, 1, 1, 128, 1, 1e-5, False, 5e5, "llama3", scaling)
    theirs, _ = ROPE_INIT_FUNCTIONS["llama3"](LLAMA_8B_LAYERS.config)
    np.testing.assert_allclose(ours.rope_frequencies(), theirs.numpy(), rtol=3e-7)
