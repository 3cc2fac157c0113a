"""Times the OpenCL back end beside our CUDA one on the same GPU, at Llama-3.1-8B's shape.

Each measurement has a process of its own. They all start at once, so that the driver compiles their
kernels side by side, and then take the GPU in turn.
"""

import json
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from array import array
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from support.workloads import CONTEXT, Engine

from mlc_paged import arguments
from mlc_paged.artifact import Manifest, digest
from mlc_paged.compiler.build import build, code_key
from mlc_paged.compiler.tuning_file import read_tuning
from mlc_paged.errors import UserError
from mlc_paged.options import BuildOptions
from mlc_paged.precision import KEPT, MIXED, VAGUE_NAMES, Precision, Quantization
from mlc_paged.runtime.devices import open_device
from mlc_paged.runtime.steps import BlockTable, Sample, Span
from mlc_paged.target import Target, opencl
from mlc_paged.tuner.candidates import Candidate, Slot, space_for
from mlc_paged.tuner.report import Report
from mlc_paged.tuner.shapes import SHAPES, Shape
from mlc_paged.tuner.workloads import Attention
from tir_kernels.backends import BACKENDS
from tir_kernels.formats import WeightFormat
from tir_kernels.knobs import Splitting
from tir_kernels.portable.knobs import GemvTile
from tir_kernels.tuning import Tuning

ATTENTION_CASES = {"8x4096": [4096] * 8, "64x1024": [1024] * 64, "1x1024": [1024]}
CALLS = 48  # in a timing, which makes the wait at its end negligible
PREFILL_TOKENS = 2048
MAX_COMPILING_S = 25
COLD_BYTES = 200 << 20
SWEPT_WAVES_AND_KEYS = [(1, 32), (2, 64), (2, 128), (4, 64), (8, 128)]
SWEPT_TASK_FACTORS = [1, 0.375, 0.5, 2]
SWEPT_GEMV_TILES = [GemvTile(threads, loads) for threads in (128, 256) for loads in (2, 4, 8)]

Rows = Iterator[dict[str, Any]]
Job = Callable[[Callable[[], None]], Rows]  # it calls its argument, which waits for its turn


@dataclass(frozen=True)
class Arguments:
    """Time decode attention and whole steps through OpenCL and CUDA, with dummy weights."""

    shape: Shape = "llama-3.1-8b"
    quantizations: tuple[Quantization, ...] = ("q0bf16", "q4f16_1")
    """Each of one format and dtype, such as q8f16_1 or e4m3_e4m3_bf16."""
    batch: int = 64
    """Of the large decode step. With 1, that and the prefill are left out."""
    target: str = "opencl"
    opencl_device: str | None = None
    tuning: Path | None = None
    peer: bool = True
    """Time CUDA too."""
    cuda_target: str = "cuda"
    cuda_artifacts: tuple[Path, ...] = ()
    """Of this shape, to time in place of building them."""
    sweep: bool = False
    """At the end, also time other tiles of decode attention and of the GEMMs for one row."""
    other_tunings: tuple[Path, ...] = ()
    """At the end, also time a step of batch 1 with each of these."""
    build_only: bool = False
    """With targets like opencl:nvidia and cuda:sm_90a, this needs no GPU."""
    time_limit_s: float = math.inf
    artifact_path: Path = Path("dist")
    output: Path | None = None
    """A JSON file for the results."""


def time_attention(
    candidates: list[Candidate], splittings: list[Splitting], folder: Path, wait: Callable[[], None]
) -> Rows:
    """The first candidate and the first splitting are what a build takes."""
    first = candidates[0]
    spec = first.slot.spec
    device = open_device(Target(first.arch).device)
    libraries = [device.open_library(candidate.path(folder)) for candidate in candidates]
    device.compile_kernels()
    wait()
    for case, lengths in ATTENTION_CASES.items():
        batch = Attention(device, space_for(first.arch), spec, lengths=lengths, queries=1)
        for candidate, library in zip(candidates, libraries, strict=True):
            for splitting in splittings:
                attend = partial(batch.planned(library, splitting), batch.q)
                seconds = device.best_seconds(lambda f=attend: [f(i) for i in range(CALLS)])  # type: ignore[misc]
                knobs = asdict(candidate.knobs) | {"num_tasks": splitting.num_tasks}
                yield {"case": f"attention {case}", "us": 1e6 * seconds / CALLS, **knobs}


def decode_seconds(executor: Any, batch: int, steps: int = 8) -> float:
    """On blocks that nothing has filled, since so many prompts would take OpenCL a minute."""
    count = CONTEXT // executor.block_size
    tables = [[BlockTable(array("i", range(i * count, (i + 1) * count)))] for i in range(batch)]
    spans = [Span([100 + i], CONTEXT - 1, own) for i, own in enumerate(tables)]
    samples = [Sample(i, 0) for i in range(batch)]
    for repeats in (2, steps):
        started = time.perf_counter()
        for _ in range(repeats):
            executor.launch(0, spans, samples)
        executor.queue.wait()
    return (time.perf_counter() - started) / steps


def time_model(artifact: Path, batch: int, wait: Callable[[], None]) -> Rows:
    from mlc_paged import LLM, SamplingParams

    manifest = Manifest.read(artifact)
    assert manifest.library
    device = open_device(manifest.recipe.device)
    library = device.open_library(artifact / manifest.library.file)
    device.compile_kernels()
    block_size = json.loads(str(library["get_metadata"]()))["block_size"]
    wait()
    llm = LLM(
        artifact,
        load_format="dummy",
        enable_prefix_caching=False,
        num_blocks=(batch * CONTEXT + 2 * PREFILL_TOKENS) // block_size,
        max_num_batched_tokens=PREFILL_TOKENS,
    )
    engine = Engine(
        llm=llm,
        sampling_params=SamplingParams,
        stepper=llm._engine,
        is_finished=lambda delta: delta.finish_reason is not None,
    )
    name = manifest.recipe.quantization
    yield {"case": f"{name} decode 1", "us": 1e6 * statistics.median(engine.decode(1))}
    if batch == 1:
        return
    yield {
        "case": f"{name} decode {batch}",
        "us": 1e6 * decode_seconds(llm._engine.executor, batch),
    }
    seconds = min(engine.generate([PREFILL_TOKENS], [1]) for _ in range(2))
    yield {"case": f"{name} prefill {PREFILL_TOKENS}", "us": 1e6 * seconds}


@dataclass(frozen=True)
class SweptGemv:
    role: str  # the layer's name for the matrix
    matrix: WeightFormat
    tile: GemvTile

    @property
    def function(self) -> str:
        return f"{self.role}_{self.matrix.scheme}_{self.tile.threads}_{self.tile.loads}"

    @property
    def num_bytes(self) -> int:
        return math.prod(self.matrix.shape) * np.dtype(self.matrix.storage_dtype).itemsize

    @property
    def copies(self) -> int:
        return min(math.ceil(COLD_BYTES / self.num_bytes), CALLS // 2)


def swept_gemvs(args: Arguments) -> list[SweptGemv]:
    config = SHAPES[args.shape]
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    spec = attention_spec(args, "opencl")
    shapes = {
        "qkv": (spec.qkv_width, hidden),
        "out": (hidden, spec.q_width),
        "gate_up": (2 * mlp, hidden),
        "down": (hidden, mlp),
    }
    formats = BACKENDS["opencl"].weight_formats
    return [
        SweptGemv(role, formats[p.scheme](out_features=n, in_features=k, dtype=p.dtype), tile)
        for p in map(Precision.parse, args.quantizations)
        for role, (n, k) in shapes.items()
        for tile in SWEPT_GEMV_TILES
    ]


def compile_gemvs(swept: list[SweptGemv], target: Target, path: Path) -> None:
    """Each function launches its kernel on all its copies, as a model's function would."""
    from mlc_paged.compiler.library import compile_library
    from relax_models.ops.emitter import Emitter
    from relax_models.ops.values import tensor
    from tir_kernels.portable.gemv import gemv
    from tir_kernels.portable.operands import Gemm

    emitter = Emitter()
    for one in swept:
        matrix = one.matrix
        adds = one.role in ("out", "down")
        gemm = Gemm(matrix=matrix, gate="silu" if one.role == "gate_up" else None, adds=adds)
        x = tensor("x", [1, matrix.in_features], "float32")
        gains = tensor("gains", [matrix.in_features], "float32")
        weights = [tensor("weight", matrix.shape, matrix.storage_dtype) for _ in range(one.copies)]
        with emitter.builder.function(one.function, [x, gains, *weights], pure=False):
            out = emitter.new([1, gemm.out_width], "float32")
            kernel = emitter.kernel(gemv, gemm, one.tile, 1, None if adds else 1e-5)
            for call in range(CALLS):
                emitter.run(kernel, x, None if adds else gains, weights[call % one.copies], out)
            emitter.builder.emit_func_output(out)
    compile_library(emitter.builder.get(), target, path)


def time_gemvs(swept: list[SweptGemv], path: Path, wait: Callable[[], None]) -> Rows:
    """The weights are whatever the memory holds, which costs the kernels no less."""
    device = open_device("opencl")
    library = device.open_library(path)
    device.compile_kernels()
    wait()
    weights: dict[WeightFormat, list[Any]] = {}
    for one in swept:
        matrix = one.matrix
        if matrix not in weights:
            copies = [device.empty(matrix.shape, matrix.storage_dtype) for _ in range(one.copies)]
            weights = {matrix: copies}
        ones = np.ones(matrix.in_features, np.float32)
        inputs = device.upload(ones[None]), device.upload(ones), *weights[matrix]
        seconds = device.best_seconds(partial(library[one.function], *inputs)) / CALLS
        speed = {"us": 1e6 * seconds, "gb_per_s": one.num_bytes / seconds / 1e9}
        yield {"case": f"{one.role} {matrix.scheme}", **speed, **asdict(one.tile)}


def attention_spec(args: Arguments, backend: str) -> Any:
    config = SHAPES[args.shape]
    heads = config["num_attention_heads"]
    return BACKENDS[backend].attention_spec(
        num_heads=heads,
        num_kv_heads=config["num_key_value_heads"],
        head_dim=config.get("head_dim", config["hidden_size"] // heads),
        cache_type="vllm",
        dtype="bfloat16",
    )


def attention_job(args: Arguments, tuning: Tuning, sweeps: bool = False) -> Job:
    slot = Slot("decode", attention_spec(args, Target(tuning.arch).device))
    space_for(tuning.arch).choose(slot, tuning)
    key, usual = tuning.used.popitem()
    tiles = [usual]
    if sweeps:
        tiles += [
            replace(usual, waves=waves, keys=keys)
            for waves, keys in SWEPT_WAVES_AND_KEYS
            if waves * usual.wave <= opencl.MIN_THREADS
        ]
    candidates = [Candidate(slot=slot, arch=tuning.arch, key=key, knobs=tile) for tile in tiles]
    folder = args.artifact_path / "benchmarks"
    folder.mkdir(parents=True, exist_ok=True)
    for candidate in candidates:
        if not candidate.path(folder).exists():
            candidate.compile(folder)
    splitting = tuning.splitting(slot.spec)
    splittings = [
        replace(splitting, num_tasks=int(splitting.num_tasks * factor))
        for factor in (SWEPT_TASK_FACTORS if sweeps else [1])
    ]
    return partial(time_attention, candidates, splittings, folder)


def model_job(args: Arguments, target: Target, quantization: Quantization) -> Job:
    for artifact in args.cuda_artifacts:
        recipe = Manifest.read(artifact).recipe
        if (recipe.device, recipe.quantization) == (target.device, quantization):
            return partial(time_model, artifact, args.batch)
    checkpoint = args.artifact_path / "configs" / args.shape
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / "config.json").write_text(json.dumps(SHAPES[args.shape]))
    options = BuildOptions(
        target=target.flag,
        quantization=quantization,
        tuning=args.tuning if target.device == "opencl" else None,
        artifact_path=args.artifact_path,
        build_model_only=True,
    )
    return partial(time_model, build(str(checkpoint), options), args.batch)


def plan_jobs(args: Arguments) -> list[tuple[str, Job]]:
    """Builds what is missing. Gives the jobs in their order, each with its side's name."""
    ours = Target.parse(args.target)
    if ours.device != "opencl":
        raise UserError("--target must be opencl, or a form like opencl:nvidia.")
    for name in args.quantizations:
        if name in VAGUE_NAMES or Precision.parse(name).scheme in (KEPT, MIXED):
            raise UserError(f"{name} depends on a checkpoint. Name one format, such as q4f16_1.")
    entries = read_tuning(args.tuning, ours) if args.tuning else {}
    targets = [ours, *([Target.parse(args.cuda_target)] if args.peer else [])]
    tunings = [BACKENDS[target.device].tuning(target.arch, entries) for target in targets]
    jobs = [(t.device, attention_job(args, own)) for t, own in zip(targets, tunings, strict=True)]
    for target in targets:
        jobs += [(target.device, model_job(args, target, name)) for name in args.quantizations]
    if args.sweep:
        swept = swept_gemvs(args)
        path = args.artifact_path / "benchmarks" / f"gemvs-{digest([repr(swept), code_key()])}.so"
        if not path.exists():
            compile_gemvs(swept, ours, path)
        jobs.append(("sweep", attention_job(args, tunings[0], sweeps=True)))
        jobs.append(("sweep", partial(time_gemvs, swept, path)))
    for path in args.other_tunings:
        other = replace(args, tuning=path, batch=1, artifact_path=args.artifact_path / path.stem)
        jobs += [(path.stem, model_job(other, ours, name)) for name in args.quantizations]
    return jobs


def work(job: Job, connection: Connection) -> None:
    """Sends an empty row once it is ready, its rows, and then None or what went wrong."""

    def wait() -> None:
        connection.send({})
        connection.recv()

    try:
        for row in job(wait):
            connection.send(row)
        connection.send(None)
    except Exception:
        connection.send(traceback.format_exc())


def rows_from(connection: Connection, deadline: float) -> Rows:
    """Gives a job its turn."""
    try:
        connection.send(None)
        while connection.poll(min(max(deadline - time.monotonic(), 0), 3600)):
            message = connection.recv()
            if not isinstance(message, dict):
                if message:
                    raise RuntimeError(message)
                return
            if message:
                yield message
    except (EOFError, ConnectionError):
        raise RuntimeError("Its process has ended.") from None
    raise RuntimeError("The time is up.")


def main(args: Arguments) -> None:
    deadline = time.monotonic() + args.time_limit_s
    opencl.choose_device(args.opencl_device)
    jobs = plan_jobs(args)
    if args.build_only:
        return
    context = multiprocessing.get_context("spawn")
    started = []
    for side, job in jobs:
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(job, theirs), daemon=True)
        process.start()
        theirs.close()
        started.append((side, process, ours))
    report = Report(args.output, open_device("opencl").describe())
    quiet_by = min(time.monotonic() + MAX_COMPILING_S, deadline)
    for _, _, connection in started:  # compiling would disturb the host's share of a step
        connection.poll(max(quiet_by - time.monotonic(), 0))
    opencl_us: dict[str, float] = {}
    failures = 0
    for side, process, connection in started:
        try:
            for row in rows_from(connection, deadline):
                if side == "opencl":
                    opencl_us[row["case"]] = row["us"]
                elif side == "cuda" and row["case"] in opencl_us:
                    row["opencl_share"] = row["us"] / opencl_us[row["case"]]
                report.add(side=side, **row)
        except RuntimeError as error:
            failures += 1
            print(f"A measurement of {side} is incomplete. {error}", file=sys.stderr)
        process.kill()  # which frees its memory for the next
        process.join()
    sys.exit(failures > 0)


if __name__ == "__main__":
    with arguments.reporting():
        main(arguments.parse(Arguments))
