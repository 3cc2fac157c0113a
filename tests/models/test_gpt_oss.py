"""gpt-oss against transformers, from floats and from MXFP4."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from mlc_paged import LLM, CompiledModel
from mlc_paged.artifact import Manifest
from mlc_paged.compiler.checkpoints import open_checkpoint, stored_tensor
from mlc_paged.compiler.convert import convert_for_ranks
from relax_models.sources import Levels, Tensor
from relax_models.weights import WeightSpec
from tests import reference
from tests.checkpoints import SCRATCH, RandomModel, artifact_for
from tests.engine.conftest import always_draft, as_ids, greedy, prompts_of, tokens_of
from tests.families import GPT_OSS
from tests.models.comparisons import round_inputs_to_8_bits
from tests.models.driver import EXTRA_TOKENS, logits_by_function
from tests.models.routing import check_routed_logits
from tests.quantized.stored import plan_of, tensors_of
from tests.quantized.test_running import built
from tests.quantized.writers import edit_config, edit_tensors
from tir_kernels.formats import CudaMxfp4, Mxfp4

# As in the published models, no shape tells a matrix from its transpose.
SQUARE = RandomModel("gpt-oss-square", GPT_OSS.settings | {"hidden_size": 96})
EXPERTS = "model.layers.1.mlp.experts"
BLOCKS, SCALES = f"{EXPERTS}.down_proj_blocks", f"{EXPERTS}.down_proj_scales"


@functools.cache
def in_mxfp4(model):
    """The experts are random bytes, so that only transformers says what they stand for."""
    folder = shutil.copytree(model.folder, Path(SCRATCH.name, f"{model.name}-mxfp4"))
    rng = np.random.default_rng(0)
    changes = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        changes[name] = weight.bfloat16()
        if weight.ndim == 3:
            experts, inputs, outputs = weight.shape
            shape = experts, outputs, inputs // 32
            changes[name] = None
            changes[f"{name}_blocks"] = rng.integers(0, 256, (*shape, 16), np.uint8)
            changes[f"{name}_scales"] = rng.integers(120, 124, shape, np.uint8)
    edit_tensors(folder, changes)
    edit_config(folder, dtype=None, quantization_config={"quant_method": "mxfp4"})
    return folder


def dequantized(folder):
    settings = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, experts_implementation="eager", device_map="cpu"
    )
    return reference.with_own_clamp(model).float()


def expert_matrices(model):
    """By our names, with every expert's rows in turn."""
    matrices = {}
    for index, layer in enumerate(model.model.layers):
        gate_up, down = layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj
        for kind, stack in {
            "gate": gate_up[..., ::2],
            "up": gate_up[..., 1::2],
            "down": down,
        }.items():
            rows = stack.detach().mT.flatten(0, 1).cpu().numpy()
            matrices[f"model.layers.{index}.experts.{kind}_proj.weight"] = rows
    return matrices


def with_exponents(tmp_path, exponents):
    folder = shutil.copytree(in_mxfp4(SQUARE), tmp_path / "mxfp4")
    shape = load_file(folder / "model.safetensors")[SCALES].shape
    edit_tensors(folder, {SCALES: np.resize(np.array(exponents, np.uint8), shape)})
    return folder


def down_as_stored(folder, weight_format, dtype):
    """What the kernels read of layer 1's, and what transformers does."""
    name = "model.layers.1.experts.down_proj.weight"
    want = expert_matrices(dequantized(folder))[name]
    matrix = weight_format(out_features=len(want), in_features=want.shape[1], dtype=dtype)
    spec = WeightSpec.of_matrix("w", matrix, [Levels(source=Tensor(name=name, shape=want.shape))])
    (stored,) = convert_for_ranks(spec, open_checkpoint(str(folder)).read_rows, num_ranks=1)
    return reference.stored_weights(spec, stored)[0], want


def test_logits_match_transformers(machine):
    check_routed_logits(machine, GPT_OSS, "vllm")


def test_chunks_preemption_and_speculation_change_no_token(cpu):
    options = {"num_blocks": 12, "max_num_batched_tokens": 32, "draft": "ngram"}
    llm = always_draft(LLM(artifact_for(cpu, GPT_OSS), **options))
    prompts = prompts_of(3, 50, 90, 20)
    want = [reference.greedy(GPT_OSS.folder, prompt, 30) for prompt in prompts]
    assert tokens_of(llm.generate(as_ids(prompts), greedy(30))) == want
    assert llm.stats()["num_preemptions"] > 0


@pytest.mark.parametrize(
    ("is_mxfp4", "quantization", "scheme"),
    [
        (False, "q0bf16", "plain"),
        (True, "auto", "mxfp4"),
        (True, "mxfp4", "mxfp4"),
        (True, "kept_f32", "mxfp4"),
        (True, "q0bf16", "plain"),
    ],
)
def test_experts_are_exactly_transformers(is_mxfp4, quantization, scheme, convert, monkeypatch):
    monkeypatch.setattr(stored_tensor, "PIECE_ELEMENTS", 96 * 130)  # pieces straddle experts
    folder = in_mxfp4(SQUARE) if is_mxfp4 else SQUARE.folder
    artifact = convert(folder, quantization=quantization)
    assert plan_of(artifact)["layers.0.experts_gate_up"].matrix.scheme == scheme
    stored = tensors_of(artifact)
    model = dequantized(folder) if is_mxfp4 else reference.load(folder)
    for name, want in expert_matrices(model).items():
        np.testing.assert_array_equal(stored[name], want, name)


def test_mxfp4_needs_no_flag_and_runs_as_in_transformers(machine):
    """Its error is about that of transformers with the roundings that our kernels make.

    Those can change a token's experts, on either side, so the median row is judged.
    """
    folder = in_mxfp4(SQUARE)
    artifact = built(machine, folder)
    assert Manifest.read(artifact).recipe.quantization == "kept_bf16"
    exact, rounding = dequantized(folder), dequantized(folder)
    if machine.on_gpu:
        rounding.bfloat16()
    else:
        for layer in rounding.model.layers:
            round_like_the_cpu(layer)
    tokens = prompts_of(*(length + EXTRA_TOKENS for length in (1, 17, 40, 100, 300)))
    with torch.no_grad():
        truth, peer = (
            [model(torch.tensor([own])).logits[0].float().numpy() for own in tokens]
            for model in (exact, rounding)
        )
    for function, logits in logits_by_function(CompiledModel(artifact), tokens).items():
        error = np.median([np.std(row - truth[s][p]) for (s, p), row in logits.items()])
        peer_error = np.median([np.std(peer[s][p] - truth[s][p]) for s, p in logits])
        print(f"{function}: {error:.3g} (transformers {peer_error:.3g})")
        assert error < 1.5 * peer_error, function


def round_like_the_cpu(layer):
    """The experts' inputs have 8 bits, and the cache's have bfloat16's."""
    experts = layer.mlp.experts
    gate = experts._apply_gate
    experts._apply_gate = lambda x: round_inputs_to_8_bits(None, [gate(x)])
    experts.register_forward_pre_hook(lambda _, x: (round_inputs_to_8_bits(None, x[:1]), *x[1:]))
    for module in (layer.self_attn.k_proj, layer.self_attn.v_proj):
        module.register_forward_hook(lambda _module, _inputs, out: out.bfloat16().float())


@pytest.mark.parametrize(
    ("weight_format", "dtype", "exponents"),
    [
        (Mxfp4, "float16", range(253)),
        (CudaMxfp4, "bfloat16", range(193)),
        (CudaMxfp4, "float16", range(141)),
    ],
)
def test_every_scale_in_range_is_kept(weight_format, dtype, exponents, tmp_path):
    folder = with_exponents(tmp_path, exponents)
    np.testing.assert_array_equal(*down_as_stored(folder, weight_format, dtype))


@pytest.mark.parametrize(
    ("dtype", "exponent", "message"),
    [
        ("float16", 141, "too large for float16. Use --dtype"),
        ("bfloat16", 193, r"2\^66, .* up to 2\^65"),
    ],
)
def test_cuda_refuses_a_scale_that_its_kernels_would_overflow(dtype, exponent, message, tmp_path):
    with pytest.raises(ValueError, match=f"down_proj.*{message}"):
        down_as_stored(with_exponents(tmp_path, [120, exponent]), CudaMxfp4, dtype)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SCALES, lambda _: None, "down_proj_scales, which the weights lack"),
        (BLOCKS, lambda _: None, "down_proj_blocks, which the weights lack"),
        (SCALES, lambda t: t.float(), "down_proj_scales is stored as float32"),
        (SCALES, lambda t: t.mT, r"down_proj_scales has shape \[6, 3, 96\]"),
        (SCALES, lambda t: t | 255, "down_proj_scales has the exponent 255"),
        (SCALES, lambda t: t * 0 + 253, "down_proj_scales has the exponent 253"),
        (BLOCKS, lambda t: t.flatten(2), r"down_proj_blocks has shape \[6, 96, 48\]"),
        (f"{EXPERTS}.down_proj", lambda _: torch.zeros(6, 96, 96), "both in floats and in MXFP4"),
        (f"{EXPERTS}.down_proj_bias", lambda t: t.mT, "down_proj_bias and .* numbers of experts"),
        (f"{EXPERTS}.down_proj_bias", lambda t: t[..., None], "down_proj_bias has shape"),
        (f"{EXPERTS}.down_proj_bias", lambda t: t.int(), "down_proj.bias is stored as I32"),
        (f"{EXPERTS}.gate_up_proj_bias", lambda t: t[:, 1:], "gate_up_proj_bias has shape"),
        (f"{EXPERTS}.gate_up_proj_bias", lambda _: None, "gate_proj.bias, which the weights lack"),
        ("model.layers.1.self_attn.sinks", lambda t: t[1:], "sinks has shape"),
    ],
)
def test_damaged_tensors_are_refused_by_name(name, change, message, tmp_path, convert):
    folder = shutil.copytree(in_mxfp4(SQUARE), tmp_path / "damaged")
    edit_tensors(folder, {name: change(load_file(folder / "model.safetensors").get(name))})
    with pytest.raises(ValueError, match=message):
        convert(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": None}, "which no quantization_config in config.json accounts"),
        ({"intermediate_size": 64}, "experts.gate_proj.weight has shape"),
    ],
)
def test_a_config_that_the_tensors_contradict_is_refused(changes, message, tmp_path, convert):
    folder = shutil.copytree(in_mxfp4(SQUARE), tmp_path / "lying")
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        convert(folder)
