"""Compiles kernels into a folder, which any number of processes may fill at once."""

import fcntl
import importlib.metadata
import math
import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm_ffi
from tvm import IRModule, tirx

from mlc_paged.artifact import digest
from mlc_paged.compiler import lowering
from mlc_paged.compiler.code_key import code_key
from mlc_paged.compiler.kernel_types import Parameter, parameters_of
from mlc_paged.compiler.toolchains import toolchain_for
from mlc_paged.target import Target
from tir_kernels.deferred import DeferredKernel

Batch = tuple[DeferredKernel, ...]  # compiled together


@dataclass(frozen=True, kw_only=True)
class CompiledBatch:
    host_object: bytes  # an object file
    device_modules: list[tuple[str, bytes]]  # each one's kind, and what TVM saves of it
    parameters: dict[str, list[Parameter | None]]  # by each kernel's symbol
    shared_memory_bytes: int


def in_batches(kernels: Sequence[DeferredKernel], target: Target) -> list[Batch]:
    """They do not follow the number of cores, so every machine builds the same library."""
    size = getattr(toolchain_for(target), "batch_size", lambda: 1)()
    count = math.ceil(len(kernels) / size)
    return [tuple(kernels[first::count]) for first in range(count)]


class KernelCache:
    """The toolchain must be prepared before anything is compiled."""

    def __init__(self, folder: Path, target: Target, scratch: Path) -> None:
        self.folder = folder
        self.target = target
        self.scratch = scratch  # this process's own
        self._tvm_target = toolchain_for(target).tvm_target(target.arch)
        self._key = [str(self._tvm_target), importlib.metadata.version("apache-tvm"), code_key()]

    def read(self, batch: Batch) -> CompiledBatch | None:
        """None if it is missing, half written or damaged."""
        path = self._path(batch)
        checksum, _, data = (path.read_bytes() if path.exists() else b"").partition(b"\n")
        return pickle.loads(data) if checksum == digest(data).encode() else None

    def get(self, batch: Batch) -> CompiledBatch:
        """Compiles it, or waits for the process that does."""
        return self.read(batch) or self._fill(batch, fcntl.LOCK_EX)

    def fill(self, batches: Sequence[Batch]) -> None:
        """Compiles those that no other process has begun."""
        for batch in batches:
            try:
                self._fill(batch, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue

    def _path(self, batch: Batch) -> Path:
        return self.folder / digest([self._key, [kernel.symbol for kernel in batch]])

    def _fill(self, batch: Batch, lock: int) -> CompiledBatch:
        with self._path(batch).open("ab") as file:
            fcntl.flock(file, lock)
            compiled = self.read(batch)
            if compiled is None:
                compiled = self._compile(batch)
                data = pickle.dumps(compiled)
                file.truncate(0)
                file.write(digest(data).encode() + b"\n" + data)
            return compiled

    def _compile(self, batch: Batch) -> CompiledBatch:
        functions = {kernel.symbol: kernel.make() for kernel in batch}
        mod = IRModule(functions)
        with self._tvm_target, lowering.pass_context():
            host = tirx.build(mod, self._tvm_target, pipeline=lowering.PIPELINE)
        path = self.scratch / "kernels.o"
        host.write_to_file(str(path))
        return CompiledBatch(
            host_object=path.read_bytes(),
            device_modules=_saved_imports(host),
            parameters={name: parameters_of(f) for name, f in functions.items()},
            shared_memory_bytes=lowering.shared_memory_bytes(mod),
        )


def _saved_imports(host: tvm_ffi.Module) -> list[tuple[str, bytes]]:
    """TVM saves a module only as part of a library's blob, which `library_module.cc` describes."""
    blob = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(host).numpy().tobytes()
    position = 8  # after the blob's size

    def take(item_bytes: int = 1) -> bytes:
        nonlocal position
        start = position + 8
        position = start + item_bytes * struct.unpack_from("<Q", blob, position)[0]
        return blob[start:position]

    take(8), take(8), take()  # the tree of imports in two arrays, and the host's placeholder
    return [(take().decode(), take()) for _ in host.imports]
