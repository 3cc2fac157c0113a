"""AWQ, GPTQ, FP8, NVFP4 and compressed-tensors checkpoints keep their own numbers."""

import json
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from mlc_paged.artifact import Manifest
from mlc_paged.compiler.checkpoints import stored_tensor
from tests import families
from tests.checkpoints import RandomModel
from tests.quantized import writers
from tests.quantized.stored import assert_holds, plan_of, tensors_of
from tests.quantized.writers import BASE, awq, edit_config, edit_tensors, fp8, gptq

DOWN = "model.layers.1.mlp.down_proj"
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
PHI3 = RandomModel("phi3-wide", families.PHI3.settings | {"intermediate_size": 128})


def compressed(kind, **weights):
    return partial(writers.compressed_tensors, kind=f"{kind}-quantized", weights=weights)


CHECKPOINTS = {
    "gptq": (gptq, "int4"),
    "gptq-zeros": (partial(gptq, sym=False, group=32), "int4_offsets"),
    "gptq-v2": (partial(gptq, sym=False, version=2), "int4_offsets"),
    "gptq-8-rows": (partial(gptq, bits=8, group=-1), "int8"),
    "gptq-8-order": (partial(gptq, bits=8, sym=False, desc_act=True), "int8_offsets"),
    "gptq-uneven-order": (partial(gptq, group=96, desc_act=True), "int4"),
    "gptq-fused": (partial(gptq, base=PHI3, desc_act=True), "int4"),
    "awq": (awq, "int4_offsets"),
    "awq-8": (partial(awq, bits=8, group=64), "int8_offsets"),
    "fp8-tensor": (fp8, "e4m3"),
    "fp8-channel": (partial(fp8, block=(1, None)), "e4m3"),
    "fp8-block": (partial(fp8, block=(128, 128)), "e4m3_blocks"),
    "w4a16": (compressed("pack", num_bits=4, group_size=128), "int4"),
    "w4a16-zeros": (compressed("pack", num_bits=4, group_size=64, symmetric=False), "int4_offsets"),
    "w8a16": (compressed("pack", strategy="channel", symmetric=False), "int8_offsets"),
    "w8a8": (compressed("int", strategy="channel"), "int8"),
    "w4a8": (compressed("int", num_bits=4, group_size=32), "int4"),
    "int8-tensor": (compressed("naive", strategy="tensor", symmetric=False), "int8_offsets"),
    "float-tensor": (compressed("float", type="float", strategy="tensor"), "e4m3"),
    "float-channel": (compressed("float", type="float", strategy="channel"), "e4m3"),
    "float-block": (
        compressed("float", type="float", strategy="block", block_structure=[128, 128]),
        "e4m3_blocks",
    ),
    "nvfp4": (compressed("nvfp4-pack", **NVFP4, scale_dtype=torch.float8_e4m3fn), "e2m1"),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_artifact_holds_the_checkpoints_numbers(name, tmp_path, convert, monkeypatch):
    monkeypatch.setattr(stored_tensor, "PIECE_ELEMENTS", 5000)  # pieces end inside words and blocks
    writer, scheme = CHECKPOINTS[name]
    written = writer(tmp_path / name)
    for target in ("cpu", "cuda:sm_90a"):
        artifact = convert(written.folder, target)
        assert Manifest.read(artifact).recipe.quantization == "kept_f16"
        layers = [s.matrix for s in plan_of(artifact).values() if s.matrix and "layers" in s.name]
        assert [matrix.scheme for matrix in layers] == [scheme] * 8
        # compressed-tensors decodes NVFP4 to bfloat16.
        assert_holds(artifact, written.floats, 2**-8 if name == "nvfp4" else 2**-10)


def test_compressed_tensors_reads_our_awq_as_we_do(tmp_path, convert):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.entrypoints.convert import AutoAWQConverter
    from compressed_tensors.quantization import QuantizationScheme

    folder = awq(tmp_path / "awq").folder
    tensors = AutoAWQConverter().process(load_file(folder / "model.safetensors"))
    state = {name.rpartition(".")[2]: t for name, t in tensors.items() if name.startswith(DOWN)}
    weights = {"num_bits": 4, "group_size": 128, "symmetric": False}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    theirs = BaseCompressor.get_value_from_registry("pack-quantized").decompress(state, scheme)
    assert_holds(convert(folder), {f"{DOWN}.weight": theirs["weight"]}, 2**-9)


def test_transformers_reads_our_fp8_blocks_as_we_do(tmp_path, convert):
    whole_blocks = RandomModel("blocks", {"hidden_size": 256, "intermediate_size": 384})
    folder = fp8(tmp_path / "fp8", (128, 128), base=whole_blocks).folder
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = {n: w.detach().cpu().float() for n, w in model.named_parameters() if "_proj" in n}
    assert len(theirs) == 14
    assert_holds(convert(folder), theirs)


def test_modelopts_nvfp4(tmp_path, convert):
    written = CHECKPOINTS["nvfp4"][0](tmp_path / "nvfp4")
    changes = {}
    for name, tensor in load_file(written.folder / "model.safetensors").items():
        if name.endswith("_packed"):
            changes |= {name: None, name.removesuffix("_packed"): tensor.clone()}
        elif name.endswith("global_scale"):
            changes |= {name: None, name.replace("global_scale", "scale_2"): 1 / tensor[0]}
    edit_tensors(written.folder, changes)
    edit_config(written.folder, quantization_config=None)
    settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (written.folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_holds(convert(written.folder), written.floats, 2**-8)


def test_autogptqs_own_files(tmp_path, convert):
    """Its settings lie beside config.json, its file has another name, and it adds biases of 0."""
    written = gptq(tmp_path / "old")
    folder = written.folder
    edit_tensors(folder, {f"{DOWN}.bias": torch.zeros(256)})
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    assert_holds(convert(folder), written.floats)


def test_layers_left_in_floats_stay_so(tmp_path, convert):
    written = awq(tmp_path / "awq", skips=["0.self_attn.v_proj", "1.mlp.down_proj"])
    artifact = convert(written.folder)
    schemes = {name: spec.matrix.scheme for name, spec in plan_of(artifact).items() if spec.matrix}
    assert schemes["layers.0.qkv_part0"] == schemes["layers.1.qkv"] == "int4_offsets"
    assert schemes["layers.0.qkv_part1"] == schemes["layers.1.down"] == schemes["head"] == "plain"
    base = load_file(BASE.folder / "model.safetensors")
    assert_holds(artifact, {n: w for n, w in base.items() if w.ndim == 2} | written.floats)


def test_an_explicit_quantization_converts(tmp_path, convert):
    written = gptq(tmp_path / "gptq", sym=False, desc_act=True)
    artifact = convert(written.folder, quantization="q0bf16")
    assert not any(spec.matrix and spec.matrix.bits for spec in plan_of(artifact).values())
    assert_holds(artifact, written.floats, 2**-8)
    eight_bits = tensors_of(convert(written.folder, quantization="q8f16_1"))[f"{DOWN}.weight"]
    np.testing.assert_allclose(eight_bits, written.floats[f"{DOWN}.weight"], atol=2e-3)


def test_vllms_names_keep_the_checkpoints_numbers(tmp_path, convert):
    written = awq(tmp_path / "awq")
    folder = written.folder
    assert convert(folder, quantization="awq_marlin") == convert(folder)
    assert Manifest.read(convert(folder, dtype="bfloat16")).recipe.quantization == "kept_bf16"
    assert_holds(convert(folder, dtype="float32"), written.floats)
    with pytest.raises(ValueError, match=r"quantized already, and .* is not"):
        convert(BASE.folder, quantization="awq")


def test_converting_holds_about_one_layer(tmp_path, convert):
    deep = RandomModel("deep-awq", BASE.settings | {"num_hidden_layers": 48})
    folder = awq(tmp_path / "deep", base=deep).folder
    convert(folder, dtype="bfloat16")  # imports what is needed
    tracemalloc.start()
    convert(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (folder / "model.safetensors").stat().st_size / 4


def in_group(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"bits": 8}, r"qzeros has shape \[3, 32\], but .* implies \[2, 64\]"),
        ("gptq", {"group_size": 64}, "qzeros has shape"),
        ("gptq", {"group_size": 16}, "groups have 16 weights"),
        ("gptq", {"group_size": "128"}, "group_size is '128'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"quant_method": "awq"}, "qzeros has shape"),
        ("gptq", {"quant_method": "bitsandbytes"}, "BITSANDBYTES"),
        ("gptq", {"quant_method": "fp8"}, "stored as I32"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("fp8-block", {"weight_block_size": [64, 128]}, "weight_scale_inv has shape"),
        ("fp8-block", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("w4a16", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w4a16", {"config_groups": [1]}, "must be JSON objects"),
        ("w4a16", in_group(num_bits=8, group_size=128), "integers of 4 bits"),
        ("w4a16", in_group(num_bits=4, group_size=128, symmetric=False), "weight_zero_point"),
        ("w8a8", in_group(num_bits=4, strategy="channel"), "do not fit its 4 bits"),
    ],
    ids=str,
)
def test_a_config_that_is_not_read_or_not_true_is_refused(
    name, changes, message, tmp_path, convert
):
    folder = CHECKPOINTS[name][0](tmp_path / name).folder
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | changes)
    with pytest.raises(ValueError, match=message):
        convert(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": None}, "calls for .*down_proj.scales"),
        ({"scales": torch.full((3, 256), torch.nan)}, "down_proj.*not finite"),
        ({"g_idx": torch.zeros(384, dtype=torch.int32)}, "does not make groups of 128"),
        ({"g_idx": -torch.arange(384, dtype=torch.int32)}, "does not make groups of 128"),
        ({"qweight": torch.zeros(48, 256)}, "qweight is stored as float32"),
        ({"bias": torch.ones(256)}, "down_proj.bias.* no place"),
        ({"pre_quant_scale": torch.ones(384)}, "pre_quant_scale.* no place"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damaged_tensors_are_named(changes, message, tmp_path, convert):
    folder = gptq(tmp_path / "gptq").folder
    edit_tensors(folder, {f"{DOWN}.{part}": tensor for part, tensor in changes.items()})
    with pytest.raises(ValueError, match=message):
        convert(folder)
