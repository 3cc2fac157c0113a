import contextlib
import fcntl
import inspect
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from mlc_paged.compiler.build import build, code_key
from mlc_paged.options import BuildOptions
from mlc_paged.target import Target
from mlc_paged.target.cuda import gpu_capability
from tir_kernels.backends import BACKENDS
from tir_kernels.layout import BLOCK_SIZES

CROSS_TARGET = "cuda:sm_90a"
# The workers take these first, so that short files are left to even out their ends. Files that need
# the same libraries are far apart, or one worker would wait while the other compiles.
LONG_FILES = [
    "compiler/test_build.py",
    "kernels/test_attention.py",
    "models/test_families.py",
    "kernels/test_linear.py",
    "engine/test_generation.py",
    "server/test_replicas.py",
    "kernels/test_delta_net.py",
    "quantized/test_running.py",
    "server/test_soak.py",
    "models/test_llama.py",
    "server/test_supervision.py",
    "native/test_runner.py",
    "server/test_isolation.py",
    "test_packaging.py",
]

if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads would spin on the other workers' cores
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
    os.environ.setdefault("MLC_PAGED_COMPILE_JOBS", "1")

# TVMScript calls `inspect.stack` for each kernel and for many buffers. For each frame that has no
# file, that searches the thousands of modules that the tests load, unless its cache has an answer.
inspect.modulesbyfile.update(dict.fromkeys(["<ast>", "<frozen runpy>", "<string>"]))


def pytest_configure(config):
    config.option.loadscopereorder = False  # or pytest-xdist sorts files by their number of tests
    if config.getoption("numprocesses", None):  # the workers inherit these before they load NumPy
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("MKL_NUM_THREADS", "1")  # for torch, also in the tests' subprocesses


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the cases marked `exhaustive`")
    parser.addoption(
        "--prebuilt",
        type=Path,
        help="keep compiled libraries in this folder and reuse those in it. Without a GPU, the "
        "CUDA tests cross-compile into it before they skip",
    )
    parser.addoption(
        "--opencl",
        metavar="TARGET",
        help="opencl, or a form like opencl:gfx942. Runs only OpenCL's tests, the slow ones too, "
        "and those of every back end, with this target in place of the CPU",
    )
    parser.addoption("--smollm2", type=Path, help="its checkpoint, for OpenCL's tests offline")


def is_in_sample(item):
    """Whether it runs without `--all`."""
    marker = item.get_closest_marker("exhaustive")
    if not marker or item.get_closest_marker("gpu"):
        return True
    return "unless" in marker.kwargs and marker.kwargs["unless"](**item.callspec.params)


def place_in_queue(item):
    name = item.path.relative_to(Path(__file__).parent).as_posix()
    return LONG_FILES.index(name) if name in LONG_FILES else len(LONG_FILES), name


@pytest.hookimpl(trylast=True)  # after pytest has sorted the tests by their fixtures' parameters
def pytest_collection_modifyitems(config, items):
    if config.getoption("--opencl"):
        items[:] = [
            item
            for item in items
            if item.path.parent.name == "opencl"
            or ("machine" in item.fixturenames and not item.get_closest_marker("gpu"))
        ]
    elif not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if not is_in_sample(item)])
        items[:] = filter(is_in_sample, items)
    if hasattr(config, "workerinput"):
        items.sort(key=place_in_queue)


@dataclass(frozen=True)
class Machine:
    """A target under test, and the folder for its libraries."""

    flag: str
    folder: Path

    @property
    def target(self):
        return Target.parse(self.flag)

    @property
    def on_gpu(self):
        """Through CUDA, with its 16-bit activations."""
        return self.flag.startswith("cuda")

    @property
    def backend(self):
        return BACKENDS[self.target.device]

    def new_ops(self, dtype):
        from relax_models.ops import make_ops

        return make_ops(self.backend, self.backend.tuning(self.target.arch), dtype)

    def skip_unless_runnable(self):
        if reason := self.target.mismatch():
            pytest.skip(reason)

    @contextlib.contextmanager
    def lock(self, name):
        with (self.folder / f"{name}.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def library(self, name, compile_into):
        """The path of a library that the first process to need it compiles."""
        path = self.folder / f"{name}-{self.target.arch}-{code_key()}.so"
        with self.lock(name):
            if not path.exists():
                compile_into(path)
        self.skip_unless_runnable()
        return path


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """Shared by pytest-xdist's workers, whose temporary folders lie side by side."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if hasattr(request.config, "workerinput") else base


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(shared_folder):
    """The tiny models have most of their kernels in common."""
    os.environ.setdefault("MLC_PAGED_KERNEL_CACHE", str(shared_folder / "kernels"))


@pytest.fixture(scope="session")
def libraries(request, shared_folder):
    folder = request.config.getoption("--prebuilt") or shared_folder / "libraries"
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


@pytest.fixture(scope="session")
def cpu(libraries):
    return Machine("cpu", libraries)


@pytest.fixture(scope="session")
def gpu(request, libraries):
    if gpu_capability():
        return Machine("cuda", libraries)
    if not request.config.getoption("--prebuilt"):
        pytest.skip("needs a GPU")
    return Machine(CROSS_TARGET, libraries)


@pytest.fixture(scope="session")
def opencl(request, libraries):
    """With no device, it cross-compiles as `gpu` does."""
    machine = Machine(request.config.getoption("--opencl") or "opencl:generic", libraries)
    if not request.config.getoption("--prebuilt"):
        machine.skip_unless_runnable()
    return machine


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    if request.param == "cpu" and request.config.getoption("--opencl"):
        return request.getfixturevalue("opencl")
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session", params=BLOCK_SIZES)
def cache_type(request):
    return request.param


@pytest.fixture
def convert(tmp_path):
    """Builds all but the library."""

    def convert(model, target="cpu", **options):
        options |= {"artifact_path": tmp_path / "dist", "convert_weights_only": True}
        return build(str(model), BuildOptions(target=target, **options))

    return convert
