"""Compiles a Relax module and its kernels into a shared library."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, relax, tirx

from mlc_paged.compiler import lowering, workers
from mlc_paged.compiler.kernel_cache import CompiledBatch, KernelCache, in_batches
from mlc_paged.compiler.kernel_types import check_calls
from mlc_paged.compiler.toolchains import cxx, toolchain_for
from mlc_paged.errors import UserError
from mlc_paged.target import Target
from relax_models.temporaries import plan_memory
from tir_kernels.deferred import DeferredKernel

CACHE_VARIABLE = "MLC_PAGED_KERNEL_CACHE"
MIN_ALLOCATION = 4096


def _map_calls(function: relax.Function, op_name: str, rewrite: Any) -> relax.Function:
    op = tvm.ir.Op.get(op_name)
    return tvm_ffi.structural_map(
        function, (relax.Call, lambda call: rewrite(call) if call.op.same_as(op) else call)
    )


@tvm.transform.module_pass(opt_level=0)
def _bucket_allocations(mod: IRModule, _context: Any) -> IRModule:
    """Rounds the sizes of temporaries up to powers of two.

    TVM's pool reuses only a buffer of the very same size, so it would otherwise keep one set of
    temporaries for every token count that it ever saw.
    """

    def round_up(call: relax.Call) -> relax.Call:
        (size,) = call.args[0].values
        if isinstance(size, tirx.IntImm):
            return call
        leading_zeros = tirx.clz(tirx.max(size, MIN_ALLOCATION) - 1).astype("int64")
        rounded = tirx.const(1, "int64") << (64 - leading_zeros)
        return relax.Call(
            call.op, [relax.ShapeExpr([rounded]), *call.args[1:]], call.attrs, call.ty_args
        )

    for name, function in list(mod.functions_items()):
        if isinstance(function, relax.Function) and name.name_hint != "allocate_kv_cache":
            mod[name] = _map_calls(function, "relax.memory.alloc_storage", round_up)
    return relax.transform.Normalize()(mod)


def _relax_passes() -> tvm.transform.Pass:
    """Models call finished kernels, so nothing is left to legalize, fuse or schedule."""
    passes = relax.transform
    return tvm.transform.Sequential(
        [
            plan_memory(),
            _bucket_allocations,
            passes.LowerRuntimeBuiltin(),
            passes.ComputePrimValue(),
            passes.VMShapeLower(),
            passes.AttachGlobalSymbol(),
        ]
    )


def kernel_calls(mod: IRModule) -> dict[DeferredKernel, list[relax.Call]]:
    calls: dict[DeferredKernel, list[relax.Call]] = {}

    def note(call: relax.Call) -> None:
        if kernel := DeferredKernel.behind(call.op):
            calls.setdefault(kernel, []).append(call)

    for function in mod.functions.values():
        if isinstance(function, relax.Function):
            for block in function.body.blocks:
                tvm_ffi.structural_walk([b.value for b in block.bindings], (relax.Call, note))
    return calls


def _link(
    executable: relax.VMExecutable,
    compiled: Sequence[CompiledBatch],
    objects: Sequence[bytes],
    path: Path,
    scratch: Path,
) -> None:
    """The host's code finds a device's kernel by name, among the modules that it imports."""
    (host,) = executable.mod.imports
    for batch in compiled:
        for kind, saved in batch.device_modules:
            host.import_module(tvm_ffi.get_global_func(f"ffi.Module.load_from_bytes.{kind}")(saved))
    files = []
    for number, code in enumerate([*objects, *(batch.host_object for batch in compiled)]):
        files.append(scratch / f"{number}.o")
        files[-1].write_bytes(code)
    executable.export_library(str(path), addons=list(map(str, files)))


def compile_library(mod: IRModule, target: Target, path: Path, jobs: int | None = None) -> int:
    """Gives the most shared memory that a block of any kernel takes.

    `jobs` is the most processes that compile, and by default as many as the machine has room for.
    """
    toolchain = toolchain_for(target)
    tvm_target = toolchain.tvm_target(target.arch)
    calls = kernel_calls(mod)
    batches = in_batches(sorted(calls), target)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sources = toolchain.prepare(target.arch, scratch)
        folder = Path(os.environ.get(CACHE_VARIABLE) or scratch).expanduser()
        if folder.is_file():
            raise UserError(f"{CACHE_VARIABLE} must name a folder, and {folder} is a file.")
        folder.mkdir(parents=True, exist_ok=True)
        cache = KernelCache(folder, target, scratch)
        missing = [batch for batch in batches if cache.read(batch) is None]
        with workers.helping(cache, missing, jobs or workers.max_jobs()):
            with tvm_target, lowering.pass_context():
                executable = tvm.compile(
                    mod, tvm_target, relax_pipeline=_relax_passes(), tir_pipeline=lowering.PIPELINE
                )
            objects = [cxx.compile_object(source) for source in sources]
            cache.fill(missing)
            compiled = [cache.get(batch) for batch in batches]
        parameters = {name: its for batch in compiled for name, its in batch.parameters.items()}
        for kernel in calls:
            check_calls(kernel.symbol, parameters[kernel.symbol], calls[kernel])
        _link(executable, compiled, objects, path, scratch)
    return max([lowering.shared_memory_bytes(mod), *(b.shared_memory_bytes for b in compiled)])
