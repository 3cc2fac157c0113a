"""Which device a build takes, and what it says where none fits. The devices are made up."""

from dataclasses import replace

import pytest

from mlc_paged.artifact import Library, Manifest
from mlc_paged.compiler.build import _own_target
from mlc_paged.errors import UserError
from mlc_paged.runtime.devices import open_device
from mlc_paged.runtime.loading import runnable_library
from mlc_paged.target import Target, cuda, opencl, opencl_driver
from mlc_paged.tuner.spaces import SPACES
from mlc_paged.tuner.spaces.base import Slot
from tests.checkpoints import TINY
from tests.commands import run
from tir_kernels.portable.backend import OPENCL
from tir_kernels.tuning import TuningError

INSTINCT = opencl_driver.DeviceInfo(
    handle=1,
    name="gfx90a:sramecc+:xnack-",
    platform="AMD Accelerated Parallel Processing",
    vendor=0x1002,
    is_gpu=True,
    shares_host_memory=False,
    memory_bytes=64 << 30,
    max_buffer_bytes=16 << 30,
    local_bytes=64 << 10,
    max_threads=256,
)
T4 = replace(INSTINCT, name="Tesla T4", platform="NVIDIA CUDA", vendor=0x10DE)
POCL = replace(INSTINCT, name="cpu-haswell", platform="PoCL", vendor=0x8086, is_gpu=False)


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setenv(opencl.DEVICE_VARIABLE, "")
    monkeypatch.setattr(opencl, "has_gpu_files", lambda: True)

    def install(*devices, capability=None, loader="loader"):
        monkeypatch.setattr(opencl_driver, "devices", lambda: list(devices))
        monkeypatch.setattr(opencl_driver, "loader_path", lambda: loader)
        monkeypatch.setattr(cuda, "gpu_capability", lambda: capability)

    return install


@pytest.mark.parametrize(
    ("devices", "capability", "flag"),
    [
        ([INSTINCT, POCL], None, "opencl:gfx90a"),
        ([T4], 75, "opencl:nvidia"),
        ([T4], 90, "cuda:sm_90a"),
        ([POCL], None, "cpu"),
        ([], None, "cpu"),
    ],
)
def test_auto_takes_a_gpu_that_cuda_does_not(install, devices, capability, flag):
    install(*devices, capability=capability)
    assert Target.parse("auto").flag == flag


def test_a_cpu_driver_is_taken_when_asked_for(install):
    install(POCL)
    assert Target.parse("opencl").flag == "opencl:generic"


def test_the_flag_chooses_by_number_or_name(install, convert):
    install(INSTINCT, T4, POCL)
    for choice, arch in [("1", "nvidia"), ("tesla", "nvidia"), ("amd", "gfx90a"), (2, "generic")]:
        assert convert(TINY.folder, "opencl", opencl_device=choice).name.endswith(f"opencl-{arch}")
    with pytest.raises(
        UserError, match=r"3 is none of this machine's, which are 0: gfx90a.*2: cpu"
    ):
        convert(TINY.folder, "opencl", opencl_device="3")


def test_a_choice_of_device_warns_when_the_model_is_not_for_opencl(install, convert, caplog):
    install(POCL)
    assert convert(TINY.folder, "auto", opencl_device="pocl").name.endswith("-cpu")
    assert "--opencl_device has no effect on a model for cpu" in caplog.text


def with_gfx942_library(folder, **needs):
    """The folder's manifest, as if a library with these needs had been compiled."""
    library = Library(key="", files={}, arch="gfx942", tvm_version="", tuning={}, **needs)
    return replace(Manifest.read(folder), library=library)


def test_a_device_that_auto_passes_over_is_still_one_to_recompile_for(install, convert):
    install(replace(POCL, local_bytes=32 << 10))
    folder = convert(TINY.folder, "opencl:gfx942")
    manifest = with_gfx942_library(folder, shared_memory_bytes=33 << 10)
    with pytest.raises(UserError, match=r"33 KiB of local memory.*Recompile it"):
        runnable_library(folder, manifest)
    assert Target.parse(_own_target(manifest)).flag == "opencl:generic"


def test_recompiling_is_no_remedy_for_small_work_groups(install, convert):
    folder = convert(TINY.folder, "opencl:gfx942")
    install(replace(T4, max_threads=128))
    manifest = with_gfx942_library(folder, shared_memory_bytes=0)
    with pytest.raises(UserError, match=r"work-groups of 256.*with --target cpu"):
        runnable_library(folder, manifest)


def test_replicas_are_refused_by_name(convert):
    artifact = convert(TINY.folder, "opencl:gfx942")
    result = run("-m", "mlc_paged", "serve", artifact, "--port", 0, "--replicas", 2)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "--replicas does not run with OpenCL" in result.stderr


@pytest.mark.parametrize(("loader", "remedy"), [(None, r"\.\[opencl\]"), ("loader", "rocm-opencl")])
def test_a_missing_driver_is_one_message_with_the_remedy(install, loader, remedy):
    install(loader=loader)
    with pytest.raises(UserError, match=remedy):
        Target.parse("opencl")
    assert "no OpenCL" in Target.parse("opencl:gfx942").mismatch()


def test_a_library_runs_on_any_device_with_room_for_it(install):
    install(replace(T4, local_bytes=48 << 10))
    assert Target("gfx942").mismatch(48 << 10) is None
    assert "needs 49 KiB of local memory" in Target("gfx942").mismatch((48 << 10) + 4)
    install(replace(T4, max_threads=128))
    assert "work-groups of 256" in Target("gfx942").mismatch()


def test_the_cache_is_no_larger_than_a_buffer(install):
    install(INSTINCT)
    budget = open_device("opencl").cache_budget(weight_bytes=0, working_bytes=0, utilization=0.9)
    assert budget == INSTINCT.max_buffer_bytes


def spec_of(num_heads=32, num_kv_heads=8, head_dim=128):
    heads = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
    return OPENCL.attention_spec(**heads, cache_type="vllm", dtype="bfloat16")


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1100", "nvidia", "intel", "generic"])
def test_every_head_that_a_build_accepts_has_tiles(arch):
    tuning = OPENCL.tuning(arch)
    for head_dim in range(8, 513, 8):
        for group in (1, 3, 8, 32):
            spec = spec_of(group, 1, head_dim)
            for tile in (tuning.decode(spec), tuning.prefill(spec)):
                tile.check(spec, tuning.chip.local_bytes)


def test_the_tuner_offers_each_knob_and_a_tile_too_large_is_refused():
    tuning = OPENCL.tuning("gfx942")
    first = tuning.decode(spec_of())
    assert (first.wave, first.waves, first.splits) == (64, 1, 16)
    tiles = list(SPACES["opencl"].all_knobs(Slot("decode", spec_of()), tuning))
    for knob in ("waves", "keys", "splits"):
        assert len({getattr(tile, knob) for tile in tiles}) > 2
    key = "generic/tiled_attention/block16-32x8x128-16bit"
    entries = {key: {"wave": 64, "waves": 4, "keys": 128, "rows": 64}}
    with pytest.raises(TuningError, match="too much local memory"):
        OPENCL.tuning("generic", entries).prefill(spec_of())
