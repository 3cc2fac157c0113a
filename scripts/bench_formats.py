"""Times a layer on a GPU in each weight format, beside our own integers of the same size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlc_paged import arguments
from mlc_paged.compiler.code_key import code_key
from mlc_paged.compiler.library import compile_library
from mlc_paged.compiler.model_config import read_spec
from mlc_paged.runtime.devices import open_device
from mlc_paged.target import Target
from mlc_paged.tuner.candidates import LayerShape, space_for
from mlc_paged.tuner.report import Report
from mlc_paged.tuner.shapes import SHAPES, Shape
from mlc_paged.tuner.workloads import Layers
from relax_models.ops import Ops, make_ops
from relax_models.standalone.attention import attention_module
from relax_models.standalone.gemm import add_gemm
from tir_kernels.cuda.backend import CUDA

OWN = ("int4", "int8")
DTYPE = "float16"  # that of most quantized checkpoints
CASES = {f"decode {batch}": ([1024] * batch, 1) for batch in (1, 8, 64, 256)}
CASES["prefill"] = ([2048] * 4, 2048)


@dataclass(frozen=True)
class Arguments:
    """Time a layer's GEMMs and attention, in a CUDA graph with cold weights.

    A format whose size lies between our 4 and 8 bits is compared with the line through their times.
    """

    shape: Shape = "llama-3.1-8b"
    schemes: tuple[str, ...] = tuple(
        s for s in CUDA.weight_formats if s not in ("plain", "e4m3", "mxfp4", *OWN)
    )
    target: str = "cuda"
    """With a form like cuda:sm_90a and no GPU, only compiles into --libraries."""
    libraries: Path = Path("dist/benchmarks")
    """Kernels found here are not compiled again."""
    output: Path | None = None
    """A JSON file for the results."""


def layer_shape(shape: str, scheme: str) -> LayerShape:
    spec = read_spec(SHAPES[shape])
    mixer, mlp, hidden = spec.first_attention, spec.layers[0].feed_forward.width, spec.hidden_size
    attention = CUDA.attention_spec(
        num_heads=mixer.num_heads,
        num_kv_heads=mixer.num_kv_heads,
        head_dim=mixer.head_dim,
        cache_type="vllm",
        dtype=DTYPE,
    )
    sizes = [
        (attention.qkv_width, hidden),
        (hidden, attention.q_width),
        (2 * mlp, hidden),
        (hidden, mlp),
    ]
    sizes.append((hidden, hidden))  # in place of the head, which is not timed
    weight_format = CUDA.weight_formats[scheme]
    matrices = (weight_format(out_features=n, in_features=k, dtype=DTYPE) for n, k in sizes)
    return LayerShape(attention, tuple(matrices))


def library(args: Arguments, name: str, add_functions: Callable[[Ops], object]) -> Path:
    target = Target.parse(args.target)
    path = args.libraries / f"{args.shape}-{name}-{target.arch}-{code_key()}.so"
    if not path.exists():
        ops = make_ops(CUDA, CUDA.tuning(target.arch), DTYPE)
        add_functions(ops)
        path.parent.mkdir(parents=True, exist_ok=True)
        compile_library(ops.builder.get(), target, path)
    return path


def gemm_libraries(args: Arguments, scheme: str) -> list[Path]:
    """Of qkv, out, gate_up and down. Two have functions of one name, and so libraries apart."""
    spec, (qkv, out, gate_up, down, _) = layer_shape(args.shape, scheme)

    def add_first_three(ops: Ops) -> None:
        for kind, matrix in (("rope_and_write", qkv), ("add", out), ("silu_gate", gate_up)):
            add_gemm(ops, kind, matrix, spec=spec)

    last = library(args, f"{scheme}-down", lambda ops: add_gemm(ops, "add", down, spec=spec))
    return [*[library(args, scheme, add_first_three)] * 3, last]


def main(args: Arguments) -> None:
    target = Target.parse(args.target)
    spec = layer_shape(args.shape, OWN[0]).attention
    attention = library(args, "attention", lambda ops: attention_module(ops, spec))
    paths = {scheme: gemm_libraries(args, scheme) for scheme in (*OWN, *args.schemes)}
    if reason := target.mismatch():
        print(f"Compiled into {args.libraries}. Not run: {reason}.")
        return
    device = open_device(target.device)
    report = Report(args.output, device.describe())
    splitting = CUDA.tuning(target.arch).splitting(spec)
    bits: dict[str, float] = {}  # for each weight, with its scales
    times: dict[tuple[str, str], float] = {}
    for scheme, own_paths in paths.items():
        shape = layer_shape(args.shape, scheme)
        layers = Layers(device, space_for(target.arch), shape)
        libraries = [*map(device.open_library, own_paths), None]
        matrix = shape.matrices[0]
        bits[scheme] = 16 * math.prod(matrix.shape) / matrix.out_features / matrix.in_features
        for case, (lengths, queries) in CASES.items():
            layers.start(lengths, device.open_library(attention), splitting, queries)
            seconds = times[scheme, case] = layers.seconds(libraries)
            row = {"scheme": scheme, "case": case, "us": 1e6 * seconds}
            row["bits"] = bits[scheme]
            if scheme not in OWN:
                row["over_own"] = seconds / np.interp(
                    bits[scheme], [bits[s] for s in OWN], [times[s, case] for s in OWN]
                )
            report.add(**row)


if __name__ == "__main__":
    with arguments.reporting():
        main(arguments.parse(Arguments))
