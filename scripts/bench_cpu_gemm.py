"""Times a layer's largest GEMM with and without this CPU's dot products."""

import functools
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlc_paged import arguments
from mlc_paged.compiler.library import compile_library
from mlc_paged.errors import UserError
from mlc_paged.host import cpu_name
from mlc_paged.runtime.devices import open_device
from mlc_paged.target import Target
from mlc_paged.target.cpu import host_cpu_archs
from mlc_paged.tuner.report import Report
from relax_models.ops import make_ops
from relax_models.standalone.gemm import add_gemm
from tir_kernels.cpu.backend import CPU
from tir_kernels.formats import WeightFormat

ROWS_A_TURN = 512


@dataclass(frozen=True)
class Arguments:
    """The gate and up GEMM with its norm, on weights in the CPU's cache. Set TVM_NUM_THREADS=1."""

    schemes: tuple[str, ...] = ("plain", "int8", "int4")
    """The weights. Those of `plain` are bfloat16."""
    archs: tuple[str, ...] = ()
    """By default the best two that this CPU runs."""
    rows: tuple[int, ...] = (1, 8, 32, 512)
    hidden: int = 576
    mlp: int = 1536
    repeats: int = 25
    output: Path | None = None
    """A JSON file for the results."""


def compiled(matrix: WeightFormat, arch: str, path: Path) -> Callable[..., Any]:
    ops = make_ops(CPU, CPU.tuning(arch), matrix.dtype)
    add_gemm(ops, "silu_gate", matrix)
    compile_library(ops.builder.get(), Target(arch), path)
    return open_device("cpu").open_library(path)["silu_gate"]


def main(args: Arguments) -> None:
    archs = args.archs or host_cpu_archs()[-2:]
    if not set(archs) <= set(host_cpu_archs()):
        raise UserError(f"Choose --archs from: {' '.join(host_cpu_archs())}.")
    if not set(args.schemes) <= set(CPU.weight_formats):
        raise UserError(f"Choose --schemes from: {' '.join(CPU.weight_formats)}.")
    report, device, rng = (
        Report(args.output, cpu_name()),
        open_device("cpu"),
        np.random.default_rng(0),
    )
    device.prepare_thread()
    gains = device.upload(np.ones(args.hidden, np.float32))
    for scheme in args.schemes:
        shape = 2 * args.mlp, args.hidden
        matrix = CPU.weight_formats[scheme](
            out_features=shape[0], in_features=shape[1], dtype="bfloat16"
        )
        stored = np.zeros(matrix.shape, matrix.storage_dtype)
        matrix.pack(stored, np.arange(shape[0]), 0.02 * rng.standard_normal(shape, np.float32))
        weight = device.upload(stored)
        with tempfile.TemporaryDirectory() as scratch:
            gemms = {arch: compiled(matrix, arch, Path(scratch, f"{arch}.so")) for arch in archs}
        for rows in args.rows:
            x = device.upload(rng.standard_normal((rows, args.hidden), np.float32))
            calls = max(1, ROWS_A_TURN // max(rows, 16))
            times: dict[str, list[float]] = {arch: [] for arch in archs}
            for _ in range(args.repeats):
                for arch, gemm in gemms.items():
                    call = functools.partial(gemm, x, gains, 1, weight)
                    times[arch].append(
                        timeit.timeit(call, timer=time.process_time, number=calls) / calls
                    )
            for arch, seconds in times.items():
                report.add(
                    scheme=scheme,
                    rows=rows,
                    arch=arch,
                    cpu_us=1e6 * min(seconds),
                    gflops=2e-9 * rows * shape[0] * shape[1] / min(seconds),
                    speedup=min(times[archs[0]]) / min(seconds),
                )


if __name__ == "__main__":
    with arguments.reporting():
        main(arguments.parse(Arguments))
