"""Python and C++ judge a machine alike: its cgroups, and its GPU's shared memory."""

import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash

from mlc_paged import LLM, CompiledModel, host
from mlc_paged.runtime.device import GIB
from mlc_paged.runtime.tensors import runtime_function
from tests.artifacts import edit_manifest
from tests.checkpoints import TINY, artifact_for
from tests.commands import run
from tests.native.conftest import compile_program, run_program
from tests.release.kept import FORMAT_1

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 23 0:27 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 23 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 23 0:29 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "34 23 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
V1_MEMBER = "5:cpuset:/\n4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/\n"
V1_UNLIMITED = 2**63 - 4096

# /proc/self/cgroup, mountinfo, the files under /sys/fs/cgroup, and then the CPUs and the available
# and total GiB that they leave of 64 cores and 100 of 128 GiB.
MACHINES = {
    "no cgroups": ("", "", {}, (64, 100, 128)),
    "v2 with no limits": (
        "0::/a\n",
        V2,
        {"a/cpu.max": "max 100000", "a/memory.max": "max", "a/memory.current": GIB},
        (64, 100, 128),
    ),
    "v2 container, whose page cache can be taken back": (
        "0::/\n",
        V2,
        {
            "cpu.max": "250000 100000",
            "memory.max": 8 * GIB,
            "memory.current": 7 * GIB,
            "memory.stat": f"file {6 * GIB}\nactive_file {2 * GIB}\ninactive_file {3 * GIB}",
        },
        (3, 6, 8),
    ),
    "v2 parent that is tighter, and that others use": (
        "0::/pod/app:1\n",
        V2,
        {
            "pod/cpu.max": "25000 50000",
            "pod/memory.max": 16 * GIB,
            "pod/memory.current": 14 * GIB,
            "pod/app:1/cpu.max": "400000 100000",
            "pod/app:1/memory.max": 8 * GIB,
            "pod/app:1/memory.current": GIB,
        },
        (1, 2, 8),
    ),
    "v2 past memory.high": (
        "0::/\n",
        V2,
        {"memory.max": "max", "memory.high": 4 * GIB, "memory.current": 5 * GIB},
        (64, 0, 4),
    ),
    "v2 limits above the machine's": (
        "0::/\n",
        V2,
        {"cpu.max": "9900000 100000", "memory.max": 500 * GIB},
        (64, 100, 128),
    ),
    "v2 mounted at a path with a space": (
        "0::/\n",
        V2.replace("cgroup rw", "cgroup/my\\040groups rw"),
        {"my groups/cpu.max": "100000 100000", "my groups/memory.max": GIB},
        (1, 1, 1),
    ),
    "v2 mount of a namespace that the process is outside": (
        "0::/../other\n",
        V2,
        {"cpu.max": "100000 100000", "memory.max": GIB},
        (64, 100, 128),
    ),
    "v1 container, whose mounts start at its own cgroup": (
        V1_MEMBER.format(path="/docker/1"),
        V1.format(top="/docker/1"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 50000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.usage_in_bytes": 3 * GIB,
            "memory/memory.stat": f"inactive_file 0\nhierarchical_memory_limit {4 * GIB}\n"
            f"total_inactive_file {GIB}",
        },
        (1, 2, 4),
    ),
    "v1 limits on a parent": (
        V1_MEMBER.format(path="/job/step"),
        V1.format(top="/"),
        {
            "cpu,cpuacct/job/cpu.cfs_quota_us": 400000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/job/step/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/job/step/cpu.cfs_period_us": 100000,
            "memory/job/memory.limit_in_bytes": 10 * GIB,
            "memory/job/memory.usage_in_bytes": GIB,
            "memory/job/step/memory.limit_in_bytes": V1_UNLIMITED,
        },
        (4, 9, 10),
    ),
}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return compile_program("tests/native/probe.cc", tmp_path_factory.mktemp("probe"))


@pytest.mark.parametrize("name", MACHINES)
def test_cpus_and_memory_follow_the_cgroups(probe, tmp_path, monkeypatch, name):
    membership, mounts, limits, (cpus, available_gib, total_gib) = MACHINES[name]
    files = {f"sys/fs/cgroup/{path}": f"{value}\n" for path, value in limits.items()}
    files["proc/self/cgroup"] = membership
    files["proc/self/mountinfo"] = "23 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts
    files["proc/meminfo"] = (
        f"MemTotal: {128 << 20} kB\nHugePages: 0\nMemAvailable: {100 << 20} kB\n"
    )
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    cores = len(os.sched_getaffinity(0))
    output = run_program(probe, "host", tmp_path)[1]
    assert output == f"{min(cpus, cores)} {available_gib * GIB}\n"
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert host.num_cpus(tmp_path) == cpus
    assert host.memory(tmp_path) == (available_gib * GIB, total_gib * GIB)


def test_the_cache_and_the_threads_follow_the_host(cpu, monkeypatch):
    artifact = artifact_for(cpu, TINY)
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    monkeypatch.setattr(host, "num_cpus", lambda: 1)
    monkeypatch.setattr(host, "memory", lambda: (2**22, 2**22))

    def count_threads():
        model = CompiledModel(artifact)
        with pytest.raises(ValueError, match="1024 blocks would take"):
            model.allocate_kv_cache(1024)
        return runtime_function("NumThreads")()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_threads).result() == 1
    with pytest.raises(ValueError, match="No memory is left for the cache"):
        LLM(artifact)


@pytest.mark.parametrize("piece", [1, 5, 32, 45, 1000])
def test_the_header_computes_xxh64(probe, piece):
    data = random.Random(0).randbytes(200)
    output = run_program(probe, "checksum", piece, stdin=data)[1]
    assert output.split() == [xxhash.xxh64_hexdigest(data[:end]) for end in range(201)]


A10_DRIVER = """
extern "C" {
int cuInit(int) { return 0; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuDeviceComputeCapability(int* major, int* minor, int) { *major = 8; *minor = 6; return 0; }
int cuDeviceGetAttribute(int* value, int which, int) { *value = 99 * 1024; return which != 97; }
}
"""


@pytest.fixture(scope="module")
def a10(tmp_path_factory):
    """An environment in which the driver reports an A10."""
    folder = tmp_path_factory.mktemp("driver")
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=A10_DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("version", "library", "cause"),
    [
        (1, {"arch": "sm_80"}, "it needs 163 KiB of shared memory, and this GPU (sm_86) has 99"),
        (1, {"arch": "sm_86"}, "missing or damaged"),
        (2, {"arch": "sm_80", "shared_memory_bytes": 99 * 1024 + 1}, "it needs 100 KiB"),
        (2, {"arch": "sm_80", "shared_memory_bytes": 99 * 1024}, "missing or damaged"),
        (2, {"arch": "sm_89", "shared_memory_bytes": 0}, "this GPU is sm_86"),
    ],
)
def test_a_library_must_fit_the_gpus_shared_memory(
    cpu, runner, a10, tmp_path, version, library, cause
):
    """The library's file is left out, so one that fits gets as far as being missed."""
    source = FORMAT_1 / "cuda-q0bf16" if version == 1 else artifact_for(cpu, TINY)
    folder = shutil.copytree(source, tmp_path / "a", ignore=shutil.ignore_patterns("*.so"))
    edit_manifest(folder, lambda manifest: manifest["library"].update(library))
    code = "import sys, mlc_paged; mlc_paged.CompiledModel(sys.argv[1])"
    in_python = run("-c", code, folder, env=os.environ | a10).stderr
    in_cxx = run_program(runner, folder, env=a10)[2]
    for message in (in_python, in_cxx):
        assert cause in message
        assert message.endswith(f"Recompile it: mlc-paged build --model {folder}\n")
