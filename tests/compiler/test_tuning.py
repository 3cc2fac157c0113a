import json
import shutil

import pytest

from mlc_paged import LLM
from mlc_paged.artifact import Manifest
from mlc_paged.compiler.build import build
from mlc_paged.compiler.tuning_file import read_tuning
from mlc_paged.options import BuildOptions
from mlc_paged.target import Target
from tests import reference
from tests.checkpoints import TINY, artifact_for
from tests.commands import succeeds
from tests.compiler.test_build import PROMPT, generated
from tir_kernels.cuda.backend import CUDA
from tir_kernels.cuda.tuning import CudaTuning
from tir_kernels.tuning import TuningError, measured_entries

DECODE = "sm_90a/decode/block16-32x8x128-16bit"


def spec_of(heads, kv_heads, head_dim, fp8=False):
    shape = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
    return CUDA.attention_spec(**shape, cache_type="vllm", dtype="bfloat16", fp8=fp8)


def test_the_tuners_file_is_used_recorded_and_kept(cpu, tmp_path):
    file, folder = tmp_path / "tuning.json", tmp_path / "tiny"
    flags = ["--model", TINY.folder, "--target", "cpu", "--quantization", "q0f32"]
    flags += [
        "--kernels",
        "decode",
        "linear",
        "--candidates",
        1,
        "--libraries",
        tmp_path,
        "--output",
        file,
    ]
    succeeds("scripts/tune.py", *flags)
    contents = json.loads(file.read_text())
    assert any("/splitting/block16-4x2x16" in key for key in contents["entries"])
    contents["entries"][f"{cpu.target.arch}/registers/16bit"] = {"width": 16, "rows": 1}
    file.write_text(json.dumps(contents))

    shutil.copytree(artifact_for(cpu, TINY), folder)
    untuned = Manifest.read(folder).library
    with pytest.raises(ValueError, match="another --tuning"):
        LLM(folder, tuning=file)
    build(str(folder), BuildOptions(tuning=file))
    tuned = Manifest.read(folder).library
    assert (tuned.tuning, untuned.tuning) == (contents["entries"], {})
    assert tuned.file != untuned.file
    assert generated(folder) == reference.greedy(TINY.folder, PROMPT, 8)
    build(str(folder), BuildOptions())
    assert Manifest.read(folder).library.tuning == tuned.tuning


def file_with(entries):
    return json.dumps({"format_version": 1, "entries": entries})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a usable tuning file"),
        ("[" * 100_000, "not a usable tuning file"),
        (" " * 2**21, "larger than"),
        ('{"entries": {}, "format_version": 2}', "format_version"),
        (file_with({"sm_90a/magic/1": {}}), "its kernel must be"),
        (file_with({DECODE: {"warps": 4}}), "keys"),
        (file_with({DECODE: {"warps": 4, "keys": "64", "stages": 2}}), "whole numbers"),
        (file_with({DECODE: {"warps": 3, "keys": 64, "stages": 2}}), "warps must be"),
        (file_with({"sm_80/decode/x": {"warps": 4, "keys": 64, "stages": 2}}), "no entries for"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "tuning.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_tuning(tmp_path / "tuning.json", Target("sm_90a"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    entries = {DECODE: {"warps": 4, "keys": 64, "stages": 2}}
    (tmp_path / "tuning.json").write_text(file_with(entries) + "\r\n", encoding)
    assert read_tuning(tmp_path / "tuning.json", Target("sm_90a")) == entries


def test_an_entry_that_does_not_fit_the_gpu_is_refused():
    with pytest.raises(TuningError, match="shared memory"):
        CudaTuning("sm_90a", {DECODE: {"warps": 4, "keys": 128, "stages": 8}}).decode(
            spec_of(32, 8, 128), 1
        )


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120"])
def test_every_shape_has_knobs_that_fit_every_gpu(arch):
    tuning = CudaTuning(arch)
    for heads in (32, 8, 128), (28, 4, 128), (9, 3, 64), (32, 1, 256), (4, 4, 16), (32, 1, 512):
        for fp8 in False, True:
            spec = spec_of(*heads, fp8)
            for tile in tuning.decode(spec, 1), tuning.decode(spec, 16), tuning.prefill(spec):
                assert tile.shared_bytes(spec) <= tuning.shared_bytes()
    for shape in (8, 8), (576, 1536), (4096, 4096), (28672, 4096), (8192, 28672), (152064, 3584):
        for scheme in CUDA.weight_formats:
            matrix = CUDA.weight_formats[scheme](
                out_features=shape[0], in_features=shape[1], dtype="bfloat16"
            )
            for _, tile in tuning.few_row_tiles(matrix):
                assert tile.shared_bytes(matrix) <= tuning.shared_bytes()
            for epilogue in "store", "gate", "partial_sums":
                for _, tile in tuning.wgmma_tiles(matrix, epilogue):
                    assert tile.shared_bytes(matrix, epilogue) <= tuning.shared_bytes(tile.blocks)


def test_the_measured_entries_are_a_valid_tuning_file(tmp_path):
    (tmp_path / "tuning.json").write_text(file_with(measured_entries()))
    assert read_tuning(tmp_path / "tuning.json", Target("sm_90a"))
