"""Compiling kernels in other processes, and keeping them in a folder."""

import subprocess
import sys

import pytest
from tvm import relax

from mlc_paged import host, processes
from mlc_paged.compiler import workers
from mlc_paged.compiler.kernel_cache import KernelCache
from mlc_paged.compiler.library import CACHE_VARIABLE, compile_library, kernel_calls
from mlc_paged.errors import UserError
from relax_models.ops.values import sizes, tensor
from tir_kernels import simple

WIDTHS = range(1, 7)  # enough kernels for two processes


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    monkeypatch.delenv(CACHE_VARIABLE)
    monkeypatch.delenv(workers.JOBS_VARIABLE, raising=False)


def gathers(cpu, widths=WIDTHS):
    ops = cpu.new_ops("float32")
    for width in widths:
        x, rows = tensor("x", [*sizes("n"), width], "float32"), tensor("rows", sizes("m"))
        with ops.builder.function(f"gather_{width}", [x, rows], pure=False):
            ops.builder.emit_func_output(ops.gather_rows(x, rows))
    return ops.builder.get()


@pytest.fixture
def compiled(cpu, tmp_path):
    def compiled(module, jobs=1):
        compile_library(module, cpu.target, tmp_path / "library.so", jobs)
        return (tmp_path / "library.so").read_bytes()

    return compiled


@pytest.fixture
def compiled_here(monkeypatch):
    """The batches that this process compiles."""
    batches, compile_batch = [], KernelCache._compile
    monkeypatch.setattr(
        KernelCache, "_compile", lambda cache, b: batches.append(b) or compile_batch(cache, b)
    )
    return batches


@pytest.fixture
def workers_go_first(monkeypatch):
    start = workers._start

    def run_to_its_end(scratch):
        worker = start(scratch)
        worker.wait()
        return worker

    monkeypatch.setattr(workers, "_start", run_to_its_end)


@pytest.mark.usefixtures("workers_go_first")
def test_a_worker_makes_the_very_same_library(cpu, compiled, compiled_here):
    by_worker = compiled(gathers(cpu), jobs=2)
    assert not compiled_here
    assert compiled(gathers(cpu)) == by_worker
    assert len(compiled_here) == len(WIDTHS)


@pytest.mark.usefixtures("workers_go_first")
@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], "killed by SIGKILL"),
        (["/nonexistent"], "did not start"),
    ],
)
def test_a_build_outlasts_its_workers(
    cpu, compiled, compiled_here, monkeypatch, caplog, command, warning
):
    monkeypatch.setattr(processes, "python_command", lambda *_: command)
    monkeypatch.setattr(workers.log, "handlers", [caplog.handler])
    compiled(gathers(cpu), jobs=2)
    assert len(compiled_here) == len(WIDTHS)
    assert warning in caplog.text


def test_a_failed_build_leaves_no_worker(cpu, compiled, monkeypatch):
    worker = subprocess.Popen(["sleep", "60"])
    monkeypatch.setattr(workers, "_start", lambda _: worker)
    monkeypatch.setattr(KernelCache, "_compile", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compiled(gathers(cpu), jobs=2)
    assert worker.returncode == -9


def test_a_cache_serves_other_libraries_and_mends_itself(
    cpu, compiled, compiled_here, monkeypatch, tmp_path
):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "kernels"))
    compiled(gathers(cpu, [1, 2]))
    library = compiled(gathers(cpu, [2, 3]))
    assert len(compiled_here) == 3
    for file in (tmp_path / "kernels").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert compiled(gathers(cpu, [2, 3])) == compiled(gathers(cpu, [2, 3])) == library
    assert len(compiled_here) == 5


def test_cores_memory_and_the_variable_limit_the_processes(monkeypatch):
    monkeypatch.setattr(host, "num_cpus", lambda: 16)
    for gibibytes, expected in ((0, 1), (2, 4), (64, 16)):
        monkeypatch.setattr(host, "memory", lambda free=gibibytes: (free << 30, 64 << 30))
        assert workers.max_jobs() == expected
    monkeypatch.setenv(workers.JOBS_VARIABLE, "3")
    assert workers.max_jobs() == 3
    monkeypatch.setenv(workers.JOBS_VARIABLE, "many")
    with pytest.raises(UserError, match=workers.JOBS_VARIABLE):
        workers.max_jobs()


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ([((5, 4), "float32")], "Number of arguments"),
        ([((5, 4), "float16"), ((2,), "int32"), ((2, 4), "float32")], "Argument 0"),
        ([((5, 4), "float32"), ((2,), "int32"), ((2, 3), "float32")], "Argument 2"),
    ],
)
def test_a_wrong_call_of_a_kernel_does_not_compile(cpu, compiled, types, message):
    ops = cpu.new_ops("float32")
    kernel = ops.kernel(simple.gather_rows, 4, "float32", ops.backend)
    ops.export_kernel("main", kernel, *(tensor("x", *kind) for kind in types))
    with pytest.raises(ValueError, match=f"tir_gather_rows.*{message}"):
        compiled(ops.builder.get())


def test_a_factory_that_no_worker_could_import_runs_at_once(cpu):
    def local(backend):
        return simple.fill(backend)

    ops = cpu.new_ops("float32")
    assert isinstance(ops.kernel(local, ops.backend), relax.GlobalVar)
    assert len(kernel_calls(gathers(cpu))) == len(WIDTHS)
