"""Quantized checkpoints run as transformers runs the floats that they stand for."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from mlc_paged import LLM, CompiledModel
from mlc_paged.compiler.build import build
from mlc_paged.options import BuildOptions
from tests import families, reference
from tests.artifacts import zero_half
from tests.checkpoints import SCRATCH, RandomModel, build_library
from tests.engine.conftest import as_ids, greedy, prompts_of
from tests.lora.adapters import adapter, with_peft, worst_error
from tests.models.comparisons import round_inputs_to_8_bits
from tests.models.driver import EXTRA_TOKENS, logits_by_function
from tests.quantized.gguf_files import write_gguf
from tests.quantized.writers import Written, edit_tensors, gptq

QWEN2 = RandomModel(
    "qwen2-gguf",
    {"model_type": "qwen2", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1},
)
PHI3 = RandomModel("phi3-gptq", families.PHI3.settings | {"intermediate_size": 128})
KINDS = {"attn_v": "Q6_K", "attn_output": "Q5_K", "ffn_up": "F16", "ffn_down": "Q8_0"}
KEY_SCALE, VALUE_SCALE = 0.004, 0.003  # so small that a tenth of the cache saturates


def built(machine, model, **options):
    return build(str(model), build_library(machine, model, **options))


@functools.cache
def mixed_gguf():
    path = Path(SCRATCH.name, "mixed.gguf")
    floats = write_gguf(
        QWEN2.folder, path, lambda name: Type[KINDS.get(name.split(".")[-2], "Q4_K")]
    )
    return path, Written(path, floats, QWEN2).as_plain(Path(SCRATCH.name, "mixed-plain")).folder


def test_a_gguf_file_that_mixes_types(machine):
    """Its error is about that of transformers with inputs of 8 bits, which the CPU takes."""
    path, plain = mixed_gguf()
    artifact = built(machine, path)
    rounding = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    for name, module in rounding.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "lm_head")):
            module.register_forward_pre_hook(round_inputs_to_8_bits)
    tokens = prompts_of(*(length + EXTRA_TOKENS for length in (1, 17, 100, 300)))
    truth = [reference.logits(plain, own) for own in tokens]
    with torch.no_grad():
        peer = [rounding(torch.tensor([own])).logits[0].numpy() for own in tokens]
    for logits in logits_by_function(CompiledModel(artifact), tokens).values():
        error = np.std([row - truth[s][p] for (s, p), row in logits.items()])
        peer_error = np.std([peer[s][p] - truth[s][p] for s, p in logits])
        print(f"{error:.3g} (transformers {peer_error:.3g}, logits {truth[0].std():.3g})")
        assert error < 1.25 * peer_error


def test_damaged_weights_are_made_again_from_the_gguf_file(cpu):
    artifact = built(cpu, mixed_gguf()[0])
    layer = next(artifact.glob("weights-*-layers.0.*"))
    before = layer.read_bytes()
    zero_half(layer)
    build(str(artifact), BuildOptions())
    assert layer.read_bytes() == before


class ScaledCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        keys, values = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale
            for x, scale in ((keys, KEY_SCALE), (values, VALUE_SCALE))
        )
        return super().update(keys, values, *args, **kwargs)


@pytest.fixture(scope="module")
def calibrated():
    written = gptq(Path(SCRATCH.name, "calibrated"), 8, 64, sym=False, desc_act=True, base=PHI3)
    scales = {"k_scale": KEY_SCALE, "v_scale": VALUE_SCALE}
    edit_tensors(
        written.folder,
        {
            f"model.layers.{i}.self_attn.{n}": torch.tensor(s)
            for i in range(2)
            for n, s in scales.items()
        },
    )
    return written.folder, written.as_plain(Path(SCRATCH.name, "calibrated-plain")).folder


def test_activation_order_with_the_caches_scales_and_an_adapter(machine, calibrated):
    """The model also has fused tensors, and rows that are reordered for its RoPE."""
    folder, plain = calibrated
    llm = LLM(built(machine, folder, kv_cache_dtype="fp8", enable_lora=True), num_blocks=64)
    requests = [None, adapter("all", plain)]
    results = llm.generate(
        as_ids(prompts_of(60, 70)), greedy(10, logprobs=3), lora_request=requests
    )
    for result, request in zip(results, requests, strict=True):
        peer = with_peft(plain, request)
        error, saturation = worst_error(result, peer, ScaledCache()), worst_error(result, peer)
        print(f"{error:.3g} (with a cache of floats {saturation:.3g})")
        # A key that lies between two fp8 values may round either way.
        assert error < saturation / 4


def test_recurrent_layers_that_are_partly_quantized_take_an_adapter(machine, tmp_path):
    """The checkpoint and the adapter name four projections, which we join."""
    settings = {"num_hidden_layers": 2, "layer_types": [families.RECURRENT, families.FULL]}
    base = RandomModel("qwen3.5-gptq", families.QWEN3_5.settings | settings)
    written = gptq(tmp_path / base.name, 8, 32, base=base)
    assert sum("in_proj" in name for name in written.floats) == 2
    plain = written.as_plain(tmp_path / "qwen3.5-plain").folder
    llm = LLM(built(machine, written.folder, enable_lora=True), num_blocks=64)
    requests = [None, adapter("all", plain)]
    results = llm.generate(
        as_ids(prompts_of(60, 70)), greedy(10, logprobs=3), lora_request=requests
    )
    for result, request in zip(results, requests, strict=True):
        assert worst_error(result, with_peft(plain, request)) < (0.2 if machine.on_gpu else 0.05)
    assert worst_error(results[1], with_peft(plain, None)) > 1
