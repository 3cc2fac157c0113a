"""Each family against transformers, through all four forward functions and through the engine."""

import numpy as np
import pytest
import torch

from mlc_paged import CompiledModel
from relax_models.families import FAMILIES
from tests import reference
from tests.checkpoints import artifact_for
from tests.families import (
    GEMMA3,
    GEMMA4_31B_LAYERS,
    GPT_OSS,
    HYBRIDS,
    LIKE_LLAMA,
    OTHERS,
    PHI3,
    WITH_EXPERTS,
)
from tests.models.comparisons import check_logits, worst_error
from tests.models.driver import Sequences


def each(models):
    return pytest.mark.parametrize("checkpoint", models, ids=lambda model: model.name)


def test_every_family_is_tested():
    models = [*LIKE_LLAMA, *OTHERS, *WITH_EXPERTS, GPT_OSS, *HYBRIDS]
    assert {model.config.model_type for model in models} == set(FAMILIES)


@each(LIKE_LLAMA + OTHERS)
def test_logits_match_transformers(machine, checkpoint):
    check_logits(machine, checkpoint, "vllm", "q0f16" if machine.on_gpu else "q0f32")


# Gemma 3 has groups of layers, and norms whose stored gains quantizing rescales.
@pytest.mark.exhaustive(unless=lambda checkpoint, **_: checkpoint is GEMMA3)
@each(OTHERS)
def test_4_bit_weights_on_large_blocks(machine, checkpoint):
    quantization = "q4f16_1" if machine.on_gpu else "q4f32_1"
    artifact = artifact_for(machine, checkpoint, "flash-decoding", quantization)
    # In float32, transformers rounds enough inputs the other way to be 0.037 from itself.
    assert worst_error(checkpoint, artifact, torch.float64) < 0.04


@pytest.mark.gpu
def test_gemma4_31b_layers_on_the_gpu(gpu):
    check_logits(gpu, GEMMA4_31B_LAYERS, "vllm", "q0bf16", lengths=(1, 17, 255, 2100))


def test_longrope_takes_its_short_factors_in_a_library_of_the_trained_length(cpu):
    tokens = list(range(5, 13))
    model = CompiledModel(artifact_for(cpu, PHI3, max_seq_len=len(tokens)))
    logits = Sequences(model, [tokens]).run("evaluate_multi_query", len(tokens))
    np.testing.assert_allclose(
        list(logits.values()), reference.logits(PHI3.folder, tokens), atol=2e-3
    )


def test_longropes_table_depends_on_no_sequences_length(cpu):
    tokens = list(range(5, 45))
    model = CompiledModel(artifact_for(cpu, PHI3))
    alone = Sequences(model, [tokens]).run("evaluate_multi_query", 4)
    np.testing.assert_allclose(
        list(alone.values()), reference.logits(PHI3.folder, tokens)[:4], atol=2e-3
    )
