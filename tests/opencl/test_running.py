"""A sample of the kernels and of the engine. With --opencl, every back end's tests run here too."""

import numpy as np
import pytest

from mlc_paged import LLM, CompiledModel
from mlc_paged.errors import UserError
from mlc_paged.runtime.opencl import library
from mlc_paged.runtime.tensors import read, view, write
from tests.checkpoints import TINY, RandomModel, artifact_for
from tests.engine.conftest import always_draft, prompts_of
from tests.families import QWEN3_MOE
from tests.kernels import test_linear
from tests.kernels import test_sinks as sink_tests
from tests.kernels.harness import LAYER, Shape, layer_for
from tests.models.comparisons import check_generation
from tests.models.driver import Sequences
from tests.opencl.conftest import slow


@pytest.fixture
def layer(opencl):
    return layer_for(opencl, "flash-decoding", Shape(9, 3, 80, "float16", window=300))


def test_attention_of_every_kind_of_span(layer):
    spans = [(300, 300), (700, 1), (17, 17), (0, 0), (400, 40), (530, 16), (0, 20), (9, 0)]
    layer.check("prefill", [layer.random_sequence(*span) for span in spans], min_keys=64)


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF], ids=hex)
def test_any_nan_is_still_one_in_a_bfloat16_cache(opencl, bits):
    """NVIDIA's arithmetic makes the second, which rounding would carry over into -0."""
    layer = layer_for(opencl, "vllm", Shape(dtype="bfloat16"))
    q, k, v = layer.random_sequence(1, 1)
    v.view(np.uint32)[0, 0, :3] = bits, 0x7F800000, 0xFF800000
    cache = layer.new_cache(1, fill=0)
    layer.write(cache, [0], k, v, q)
    np.testing.assert_array_equal(layer.contents(cache)[1][LAYER, :1], v)


def test_4_bit_gemms_with_a_norm_and_a_gate(opencl):
    gemms = test_linear.Gemms(opencl, test_linear.CASES[3], row_counts=[3, 33])
    test_linear.test_the_gated_gemm(gemms)


def test_views_reach_into_a_buffer_whose_size_is_limited(layer):
    device = layer.device
    tensor = device.upload(np.zeros(64, np.int32))
    write(view(tensor, [8], 16), np.arange(8))
    np.testing.assert_array_equal(read(tensor), np.pad(np.arange(8), (16, 40)))
    with pytest.raises(UserError, match="a buffer of this OpenCL device holds at most"):
        device.empty([device.info.max_buffer_bytes + 1], "uint8")


def test_the_engine_gives_transformers_tokens_for_experts(opencl):
    """Through chunks, preemption, drafts and the sampler, with steps that overlap."""
    options = {"num_blocks": 12, "max_num_batched_tokens": 32, "draft": "ngram"}
    llm = always_draft(LLM(artifact_for(opencl, QWEN3_MOE), **options))
    check_generation(llm, QWEN3_MOE, prompts_of(50, 3, 90, 20), 30)
    assert llm.stats()["num_preemptions"] > 0


@slow
def test_the_splits_of_many_heads_that_share_their_keys_fit_the_reserved_memory(opencl):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 1, "head_dim": 256}
    model = RandomModel("one-kv-head", heads)
    llm = LLM(artifact_for(opencl, model), num_blocks=64)
    held = library.function("allocated_bytes")
    before = held()
    check_generation(llm, model, prompts_of(300, 3), 3)
    assert held() - before < llm._engine.executor.device.reserved_bytes / 2


@slow
@pytest.mark.parametrize("kind", ["decode", "multi_query", "prefill"])
def test_sinks(opencl, kind):
    layer = layer_for(opencl, "vllm", Shape(64, 8, 64, "bfloat16", window=128, sinks=True))
    sink_tests.test_each_head_has_its_own_sink(layer, kind)


@slow
@pytest.mark.parametrize("quantization", ["q0bf16", "q4bf16_1"])
def test_bfloat16_with_adapters_dummy_weights_and_a_new_cache(opencl, quantization):
    artifact = artifact_for(opencl, TINY, "vllm", quantization, enable_lora=True)
    model = CompiledModel(artifact, load_format="dummy")
    assert not read(model.allocate_kv_cache(3).tensor).view(np.uint16).any()
    logits = Sequences(model, prompts_of(3)).run("prefill", 3)[0, 2]
    assert 0.05 < logits.std() < 0.5  # 64 inputs of about 1, and weights of about 0.02
