"""Processes that help a build to fill its `KernelCache`.

They are fresh interpreters, so the caller's `__main__`, threads and CUDA context do not matter. A
build never depends on them: what one leaves undone, it compiles itself, and so meets any error.
"""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlc_paged import host, processes
from mlc_paged.errors import UserError

if TYPE_CHECKING:  # a worker hides torch before it imports TVM
    from mlc_paged.compiler.kernel_cache import Batch, KernelCache

log = logging.getLogger(__name__)

JOBS_VARIABLE = "MLC_PAGED_COMPILE_JOBS"
PROCESS_BYTES = 512 * 2**20
MIN_KERNELS = 3  # for each process, since importing TVM takes as long as compiling a few


def max_jobs() -> int:
    """How many processes may compile at once, this one included."""
    jobs = os.environ.get(JOBS_VARIABLE) or str(host.num_cpus())
    if not jobs.isdecimal() or int(jobs) < 1:
        raise UserError(f"{JOBS_VARIABLE} must be a whole number from 1 up, and not {jobs!r}.")
    return max(1, min(int(jobs), host.memory()[0] // PROCESS_BYTES))


@contextlib.contextmanager
def helping(cache: "KernelCache", batches: Sequence["Batch"], jobs: int) -> Iterator[None]:
    """Meanwhile, fewer than `jobs` workers compile these."""
    count = min(jobs, len(batches), sum(map(len, batches)) // MIN_KERNELS) - 1
    job = pickle.dumps((cache.folder, cache.target, batches))
    workers: dict[Path, subprocess.Popen[bytes]] = {}
    try:
        for _ in range(count):
            scratch = Path(tempfile.mkdtemp(dir=cache.scratch))
            (scratch / "job").write_bytes(job)
            try:
                workers[scratch] = _start(scratch)
            except OSError as error:
                log.warning("Compiling in fewer processes, since one did not start: %s", error)
                break
        yield
        for scratch, worker in workers.items():
            if status := worker.poll():
                output = (scratch / "output").read_text(errors="replace")
                ending = processes.describe_exit(status)
                log.warning("A compiling process %s, and others did its work. %s", ending, output)
    finally:
        for worker in workers.values():
            worker.kill()
        for worker in workers.values():
            worker.wait()


def _start(scratch: Path) -> subprocess.Popen[bytes]:
    with (scratch / "output").open("wb") as output:
        return subprocess.Popen(
            processes.python_command(__name__, str(scratch)),
            env=processes.python_environment() | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def _work(scratch: Path) -> None:
    processes.hide_torch()
    with processes.loading_for_good():
        from mlc_paged.compiler.kernel_cache import KernelCache
        from mlc_paged.compiler.toolchains import toolchain_for

    folder, target, batches = pickle.loads((scratch / "job").read_bytes())
    toolchain_for(target).prepare(target.arch, scratch)
    KernelCache(folder, target, scratch).fill(batches)


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
