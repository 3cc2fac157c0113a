"""The artifacts of every release keep working."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from mlc_paged import LLM, CompiledModel, SamplingParams
from mlc_paged.artifact import FORMAT_VERSION, Manifest, digest
from mlc_paged.compiler.build import build
from mlc_paged.options import BuildOptions
from mlc_paged.runtime.pool import pool_bytes
from mlc_paged.runtime.step_inputs import StepInputs
from mlc_paged.text.tokenizer import Tokenizer
from tests.artifacts import flip_bit, follow_remedy, zero_half
from tests.reference import packed
from tests.release.checkpoints import QWEN2
from tests.release.kept import FORMAT_1, NAMES, recompiled, with_library
from tests.release.record import PROMPT, TARGETS, folder_of, logits_of
from tir_kernels.formats import FORMATS


def stored_tensors(folder):
    tensors = {}
    for name in Manifest.read(folder).weights.files:
        tensors |= load_file(folder / name)
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in tensors.items()}


@pytest.mark.parametrize(("version", "kind"), [(v, kind) for v in NAMES for kind in NAMES[v]])
def test_it_recompiles_and_gives_the_logits_that_it_gave_then(machine, version, kind):
    if machine.target.device == "opencl":
        pytest.skip("no artifact of this back end is kept")
    folder = recompiled(machine, kind, version)
    released = folder_of(version) / f"{machine.target.device}-{kind}"
    assert stored_tensors(folder) == stored_tensors(released)
    logits = logits_of(CompiledModel(folder))
    then = np.load(f"{released}-logits.npy")
    # VNNI's sums are the same integers.
    arch = Manifest.read(released).library.arch
    is_alike = arch in (machine.target.arch, machine.target.arch.removesuffix("+vnni"))
    # The logits' spread is 1. Targets round activations differently, and a wrong order is noise.
    np.testing.assert_allclose(logits, then, rtol=0, atol=2e-3 if is_alike else 0.15)
    if version == 1:  # in its formats, both back ends have the same weights
        on_cpu = np.load(FORMAT_1 / f"cpu-{kind}-logits.npy")
        np.testing.assert_allclose(logits, on_cpu, rtol=0, atol=0.15)


def test_recompiling_upgrades_the_format_and_adds_checksums(cpu, tmp_path):
    folder = shutil.copytree(recompiled(cpu, "q0bf16"), tmp_path / "artifact")
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == FORMAT_VERSION
    params = SamplingParams(temperature=0, max_tokens=1)
    (result,) = LLM(folder).generate({"prompt_token_ids": PROMPT}, params)
    assert result.outputs[0].token_ids == [np.load(FORMAT_1 / "cpu-q0bf16-logits.npy")[-1].argmax()]
    zero_half(next(folder.glob("weights-*-head.*")))
    with pytest.raises(ValueError, match=r"head\.safetensors is damaged \(its checksum"):
        CompiledModel(folder)


@pytest.fixture
def whole(cpu, tmp_path):
    return with_library(cpu, tmp_path)


def test_it_runs_as_it_is_and_stays_unchanged(whole):
    before = (whole / "manifest.json").read_bytes()
    model = CompiledModel(whole)
    want = np.load(FORMAT_1 / "cpu-q0bf16-logits.npy")
    np.testing.assert_allclose(logits_of(model), want, rtol=0, atol=0.15)
    assert (model.manifest.eos_token_ids, model.manifest.sampling_defaults) == ([1], {})
    assert Tokenizer(whole).encode("AB") == [2, 3]
    assert (whole / "manifest.json").read_bytes() == before


@pytest.mark.parametrize(
    ("pattern", "place"),
    [("weights-*-head.*", 8), ("tokenizer-*/tokenizer.json", 0), ("library-*", 5000)],
)
def test_what_can_be_noticed_without_checksums_is(whole, pattern, place):
    (path,) = whole.glob(pattern)
    flip_bit(path, place)
    with pytest.raises(ValueError, match=f"{path.name} is (missing or )?damaged"):
        LLM(whole)


def test_a_build_from_the_checkpoint_replaces_weights_that_it_cannot_verify(whole):
    zero_half(next(whole.glob("weights-*-layers.0.*")))
    flip_bit(next(whole.glob("weights-*-head.*")), 8)
    with pytest.raises(ValueError, match="--model CHECKPOINT") as caught:
        CompiledModel(whole)
    follow_remedy(caught.value, QWEN2)
    assert stored_tensors(whole) == stored_tensors(FORMAT_1 / "cpu-q0bf16")


def test_a_build_of_the_library_alone_keeps_its_weights(whole):
    weights = Manifest.read(whole).weights
    options = BuildOptions(target="cpu", artifact_path=whole.parent, build_model_only=True)
    assert build(str(QWEN2), options) == whole
    assert Manifest.read(whole).weights == weights
    assert len(CompiledModel(whole).weights) == len(stored_tensors(whole))


@pytest.mark.parametrize("quantization", NAMES[1])
@pytest.mark.parametrize("device", TARGETS)
def test_todays_conversion_gives_the_same_recipe_and_bytes(tmp_path, device, quantization):
    options = BuildOptions(
        target=TARGETS[device],
        quantization=quantization,
        artifact_path=tmp_path,
        convert_weights_only=True,
    )
    today = build(str(QWEN2), options)
    released = FORMAT_1 / f"{device}-{quantization}"
    assert Manifest.read(today).recipe == Manifest.read(released).recipe
    assert stored_tensors(today) == stored_tensors(released)


def packed_digest(weight_format):
    """Of a matrix with several panels and blocks, whose values every packing holds exactly."""
    peak = 8 if weight_format.bits == 4 else 127
    channel, i = np.indices((40, 600))
    levels = np.where(i % 32 == 0, -peak, (channel * 7 + i * i) % (2 * peak - 1) - peak + 1)
    values = np.float32(levels * 0.5 ** ((channel + i // 32) % 5))
    matrix = weight_format(out_features=40, in_features=600, dtype="float16")
    return digest(packed(matrix, values)[1].tobytes())


def test_a_packing_keeps_its_bytes_or_raises_its_version():
    assert {(p.name, p.version): packed_digest(p) for p in FORMATS} == {
        ("cpu-panels", 1): "e3ddd286fbfd",
        ("cpu-int8", 1): "ec1d56154683",
        ("cpu-int4", 1): "3988f803108c",
        ("cuda-rows", 1): "a275dc7ce909",
        ("cuda-int8", 1): "86622d5d6b58",
        ("cuda-int4", 1): "9ea4c95bd469",
        ("panels-int8-offsets", 1): "57407af96f8e",
        ("panels-int4-offsets", 1): "1e18e55464cc",
        ("panels-int5-offsets", 1): "82c9d7f9be6a",
        ("panels-int6", 1): "699f8d508d26",
        ("panels-e4m3", 1): "710bb452c346",
        ("panels-e2m1", 1): "46fc993ab1d7",
        ("panels-int5", 1): "b34ac62a3e38",
        ("panels-e4m3-blocks", 1): "710bb452c346",
        ("cuda-int8-offsets", 1): "7b8328699d41",
        ("cuda-int4-offsets", 1): "b9dbd57a1160",
        ("cuda-int5-offsets", 1): "f7e40d0bbf62",
        ("cuda-int6", 1): "9a522c449f12",
        ("cuda-e4m3", 1): "6d019bc5e75c",
        ("cuda-e2m1", 1): "666c6a693d9c",
        ("cuda-int5", 1): "cf0a16465b46",
        ("cuda-e4m3-blocks", 1): "2ec53b21b512",
        ("panels-mxfp4", 1): "4f6e418597ca",
        ("cuda-mxfp4", 2): "399a01fee27d",
    }


def check_arguments_keep_their_order(released, artifact):
    today = CompiledModel(artifact).metadata["engine"]["arguments"]
    for function, names in released.items():
        assert list(names) == [name for name in today[function] if name in names]


def test_a_released_library_lists_enough_to_be_called(cpu):
    released = StepInputs(json.loads((FORMAT_1 / "step-inputs.json").read_text()), FORMAT_1)
    check_arguments_keep_their_order(released.arguments, recompiled(cpu, "q0bf16"))
    assert len(released.sample_fields) == 20


@pytest.mark.parametrize("kind", NAMES[2])
def test_the_engine_can_still_call_a_library_of_format_2(cpu, kind):
    engine = json.loads((folder_of(2) / f"cpu-{kind}-step-inputs.json").read_text())
    assert StepInputs(engine, folder_of(2)).arguments
    assert pool_bytes([{"engine": engine}], 4096, 512) > pool_bytes([{"engine": engine}], 512, 512)
    check_arguments_keep_their_order(engine["arguments"], recompiled(cpu, kind, 2))
