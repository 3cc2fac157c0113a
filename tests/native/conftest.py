import os
import shlex
import subprocess

import pytest

from mlc_paged.artifact import Manifest
from tests.commands import ROOT, succeeds


def compile_program(source, folder):
    """As docs/native.md says, but with no optimization, which halves the time."""
    flags = shlex.split(succeeds("-m", "mlc_paged", "cxxflags").stdout)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-D_GLIBCXX_ASSERTIONS"]
    program = folder / "program"
    subprocess.run([*command, ROOT / source, *flags, "-o", program], check=True)
    return program


@pytest.fixture(scope="session")
def runner(cpu, shared_folder):
    """The first worker to need it compiles it."""
    with cpu.lock("runner"):
        if not (shared_folder / "program").exists():
            compile_program("scripts/run_llama_batched.cc", shared_folder)
    return shared_folder / "program"


def driver_environment(artifact):
    """Variables find an OpenCL driver and choose its device, and PoCL runs `ld` from the PATH."""
    return os.environ if Manifest.read(artifact).recipe.device == "opencl" else None


def run_program(*command, stdin=b"", env=None):
    """With an empty environment but for `env`. Gives the status, stdout and stderr."""
    result = subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        env=env or {},
        timeout=120,
        check=False,
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()
