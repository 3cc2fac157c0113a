from dataclasses import dataclass
from pathlib import Path

import pytest

from mlc_paged.target import Target, gpu_capability
from tir_kernels.layout import BLOCK_SIZES

CROSS_TARGET = "cuda:sm_90a"


def pytest_addoption(parser):
    parser.addoption(
        "--prebuilt",
        type=Path,
        help="keep compiled libraries in this folder and reuse those in it. Without a GPU, the "
        "CUDA tests cross-compile into it before they skip",
    )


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
        return self.flag != "cpu"

    def skip_unless_runnable(self):
        if reason := self.target.mismatch():
            pytest.skip(reason)


@pytest.fixture(scope="session")
def libraries(request, tmp_path_factory):
    folder = request.config.getoption("--prebuilt") or tmp_path_factory.mktemp("libraries")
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


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session", params=BLOCK_SIZES)
def cache_type(request):
    return request.param
