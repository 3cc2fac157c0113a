"""Quantized weights and the 8-bit cache, against transformers with the same roundings."""

import numpy as np
import pytest
import torch

from mlc_paged import LLM, CompiledModel, SamplingParams
from mlc_paged.batch.replay import check_replay
from relax_models.weights import WeightSpec
from tests import reference
from tests.checkpoints import ODD, RandomModel, artifact_for
from tests.engine.conftest import always_draft, as_ids, greedy, prompts_of, tokens_of
from tests.models.comparisons import round_inputs_to_float8, with_stored_weights, worst_error
from tir_kernels.cpu.backend import CPU

# Unlike ODD's, its rows are aligned, so on a GPU it takes our fused kernels.
ALIGNED = RandomModel("aligned", {"hidden_size": 288, "head_dim": 64, "intermediate_size": 520})


@pytest.fixture
def compact(machine):
    quantization = "q4f16_1" if machine.on_gpu else "q4f32_1"
    return artifact_for(machine, ALIGNED, "vllm", quantization, kv_cache_dtype="fp8")


def test_8_bit_weights_of_odd_sizes(machine):
    assert worst_error(ODD, artifact_for(machine, ODD, "flash-decoding", "q8f16_1")) < 0.004


@torch.no_grad()
def float8_error(artifact):
    """What transformers' worst row loses when its layers' inputs are rounded to FP8."""
    model = with_stored_weights(ALIGNED, artifact)
    tokens = torch.tensor(prompts_of(300), device=reference.DEVICE)
    truth = model(tokens).logits[0]
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(round_inputs_to_float8)
    return float(((model(tokens).logits[0] - truth).std(1) / truth.std(1)).max())


def test_fp8_weights(machine):
    artifact = artifact_for(machine, ALIGNED, "vllm", "e4m3_e4m3_f16")
    takes_float8 = machine.target.arch == "sm_90a"
    assert worst_error(ALIGNED, artifact) < (
        1.25 * float8_error(artifact) if takes_float8 else 0.004
    )
    assert LLM(artifact, quantization="fp8", dtype="half", num_blocks=8).generate("Hi", greedy(1))
    with pytest.raises(ValueError, match="built with --quantization e4m3_e4m3_f16"):
        LLM(artifact, quantization="fp8", dtype="bfloat16")


def test_4_bit_weights_with_the_8_bit_cache(compact):
    # A key that lies between two fp8 values may round either way, and they are 6 to 12% apart.
    assert worst_error(ALIGNED, compact) < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["q4bf16_1", "q8bf16_1"])
def test_bfloat16_forms_on_the_gpu(gpu, quantization):
    assert worst_error(ALIGNED, artifact_for(gpu, ALIGNED, "vllm", quantization)) < 0.02


def test_balanced_8_bit_weights_stay_close_to_the_checkpoints(cpu):
    (tokens,) = prompts_of(40)
    stored = with_stored_weights(ODD, artifact_for(cpu, ODD, "flash-decoding", "q8f16_1"))
    with torch.no_grad():
        got = stored(torch.tensor([tokens], device=reference.DEVICE)).logits[0].cpu().numpy()
    want = reference.logits(ODD.folder, tokens)
    assert (got - want).std() < 0.03 * want.std()


def test_only_the_compact_forms_are_held(compact):
    metadata = CompiledModel(compact).metadata
    bits = {w["name"]: w["bits"] for w in metadata["weights"] if len(w["shape"]) > 1}
    assert bits.pop("embedding") == 8
    assert set(bits.values()) == {4}
    assert metadata["block_bytes"] == 2 * 2 * 2 * 16 * 64  # layers, K and V, heads, slots, dims


def test_engine_features_work_with_both(machine, compact):
    plain = LLM(compact, num_blocks=256)
    drafting = always_draft(LLM(compact, draft=str(compact), num_blocks=256))
    prompts = as_ids(prompts_of(5, 40, 100))
    results = plain.generate(prompts, greedy(20, logprobs=0))
    for llm in (plain, drafting):  # from cached prefixes, and by speculation
        for result, tokens in zip(
            results, tokens_of(llm.generate(prompts, greedy(20))), strict=True
        ):
            whole = as_ids([result.prompt_token_ids + tokens])
            scored = plain.generate(whole, greedy(1, prompt_logprobs=1))[0].prompt_logprobs[-20:]
            for token, entry in zip(tokens, scored, strict=True):
                assert entry[token].logprob > max(e.logprob for e in entry.values()) - 0.1
    assert plain.stats()["num_cached_tokens"] > 0
    assert drafting.stats()["draft_acceptance_rate"] > 0.8
    choices = plain.generate(prompts[1], SamplingParams(n=3, seed=1, max_tokens=9))[0].outputs
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
    assert len(plain.beam_search(prompts[:1], beam_width=3, max_tokens=5)[0].outputs) == 3
    check_replay(CompiledModel(compact), results[1].prompt_token_ids, tokens_of(results)[1])


def test_dummy_weights_have_the_usual_spread(compact):
    from mlc_paged.runtime.tensors import read

    model = CompiledModel(compact, load_format="dummy")
    for fields, tensor in zip(model.manifest.recipe.weight_plan, model.weights, strict=True):
        if fields["matrix"]:
            for values in reference.stored_weights(WeightSpec.from_json(fields), read(tensor)):
                assert values.std() == pytest.approx(0.02, rel=0.05)
                assert abs(values.mean()) < 1e-3


def quantized(values, bits, dtype="float16"):
    rows, columns = values.shape
    matrix = CPU.weight_formats[f"int{bits}"](out_features=rows, in_features=columns, dtype=dtype)
    return reference.stored_weights(*reference.packed(matrix, values))[0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [1e-20, 1e-3, 1, 1e15])
def test_rounding_beats_plain_rounding_at_any_size(bits, size):
    values = size * np.random.default_rng(0).standard_t(5, (64, 32))
    step = np.abs(values).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    plain = np.linalg.norm(np.rint(values / step) * step - values)
    error = np.linalg.norm(quantized(values, bits, "bfloat16") - values)
    assert error < plain * (0.9 if bits == 4 else 1.02)


def test_zeros_stay_zeros_and_what_cannot_be_held_is_refused():
    assert not quantized(np.zeros((3, 40)), 4).any()
    for value, message in (np.nan, "not finite"), (np.inf, "not finite"), (1e6, "too large"):
        with pytest.raises(ValueError, match=f"Cannot convert 0: .*{message}"):
            quantized(np.full((1, 32), value), 4)
