"""Times whole steps and whole loads through `LLM.generate` on a GPU, beside vLLM.

The bandwidth limit needs a CUDA build of torch.
"""

import gc
import importlib.util
import itertools
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from peers import vllm_peer
from support.benchmarking import read_bytes_per_s, save_random_adapters, shape_artifact
from support.workloads import CONTEXT, Engine, Times

from mlc_paged import LLM, LoRARequest, SamplingParams, arguments
from mlc_paged.artifact import Manifest
from mlc_paged.precision import Precision, Quantization
from mlc_paged.runtime.loading import weight_bytes
from mlc_paged.tuner.report import Report
from mlc_paged.tuner.shapes import Shape


@dataclass(frozen=True)
class Arguments:
    """Time decode steps at 1,024 tokens of context and some loads, with dummy weights."""

    shape: Shape = "llama-3.1-8b"
    batches: tuple[int, ...] = (1, 8, 64, 256)
    loads: tuple[Literal["prefill", "chat", "long"], ...] = ("prefill",)
    """4 prompts of 2,048 tokens, 1,000 chats, and 8 prompts of 16,384 with 128 tokens out."""
    caches: tuple[Literal["vllm", "flash-decoding"], ...] = ("vllm", "flash-decoding")
    quantizations: tuple[Quantization, ...] = ("q0bf16",)
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    adapters: int = 0
    """The prompts take turns among this many LoRA adapters, of rank 16 on every matrix."""
    tuning: Path | None = None
    peer: bool = True
    """Time vLLM too, where it has weights of the same precision and the cache is 16 bits."""
    peer_python: Path | None = None
    """A Python that has vLLM, if this one does not."""
    target: str = "cuda"
    """With a form like cuda:sm_90a and no GPU, only compiles."""
    artifact_path: Path = Path("dist")
    output: Path | None = None
    """A JSON file for the results."""

    @property
    def work(self) -> list[str]:
        return [*(f"decode {batch}" for batch in self.batches), *self.loads]


def peer_names(artifact: Path) -> list[str]:
    scheme = Precision.parse(Manifest.read(artifact).recipe.quantization).scheme
    return vllm_peer.BY_SCHEME.get(scheme, [])


def time_peers(
    args: Arguments, names: list[str], checkpoint: Path, adapters: list[Path]
) -> dict[str, Times]:
    python = args.peer_python or (importlib.util.find_spec("vllm") and Path(sys.executable))
    if not (python and args.peer and args.kv_cache_dtype == "auto"):
        return {}
    peers = [vllm_peer.Peer(python, name) for name in dict.fromkeys(names)]
    return {peer.name: peer.measure(checkpoint, args.work, adapters) for peer in peers}


def time_ours(
    args: Arguments, artifact: Path, adapters: list[Path]
) -> tuple[Times, dict[str, float]]:
    """Also gives the bytes that each decode step must read."""
    llm = LLM(
        artifact, load_format="dummy", enable_prefix_caching=False, max_loras=max(len(adapters), 1)
    )
    engine = Engine(
        llm=llm,
        sampling_params=SamplingParams,
        stepper=llm._engine,
        is_finished=lambda delta: delta.finish_reason is not None,
        adapters=[
            LoRARequest(path.name, number, str(path)) for number, path in enumerate(adapters, 1)
        ],
    )
    metadata = llm._engine.executor.models[0].metadata
    weights = weight_bytes(
        [w for w in metadata["weights"] if w["name"] != "embedding" or metadata["tie_embeddings"]]
    )
    sequence = CONTEXT * metadata["block_bytes"] / metadata["block_size"]
    return engine.measure(args.work), {f"decode {n}": weights + n * sequence for n in args.batches}


def summary(name: str, seconds: list[float]) -> dict[str, float]:
    """The median, and the range as a share of it."""
    median = statistics.median(seconds)
    return {f"{name}ms": 1e3 * median, f"{name}spread": (max(seconds) - min(seconds)) / median}


def compared(case: str, seconds: list[float], peers: dict[str, Times]) -> dict[str, Any]:
    """With the fastest of the peers."""
    row: dict[str, Any] = {"case": case, "repeats": len(seconds), **summary("", seconds)}
    if peers:
        best = min((times[case] for times in peers.values()), key=statistics.median)
        row |= summary("peer_", best)
        row["ratio"] = row["peer_ms"] / row["ms"]
    if len(peers) > 1:
        row |= {f"{name}_ms": 1e3 * statistics.median(times[case]) for name, times in peers.items()}
    return row


def main(args: Arguments, scratch: Path) -> None:
    checkpoints = (
        args.artifact_path / "shapes"
    )  # they stay, since vLLM's compile cache goes by path
    built = {
        (quantization, cache): shape_artifact(
            *(args.shape, checkpoints, args.target, args.artifact_path),
            quantization=quantization,
            paged_kv_cache_type=cache,
            kv_cache_dtype=args.kv_cache_dtype,
            enable_lora=args.adapters > 0,
            tuning=args.tuning,
        )
        for quantization, cache in itertools.product(args.quantizations, args.caches)
    }
    artifacts = {key: artifact for key, artifact in built.items() if artifact}
    if not artifacts:
        return
    adapters = save_random_adapters(args.shape, scratch, args.adapters)
    names = [name for artifact in artifacts.values() for name in peer_names(artifact)]
    peers = time_peers(
        args, names, (checkpoints / args.shape).resolve(), adapters
    )  # while the GPU is empty

    from mlc_paged.runtime.cuda.driver import gpu_name

    report = Report(args.output, gpu_name())
    bytes_per_s = read_bytes_per_s() if importlib.util.find_spec("torch") else None
    for (quantization, cache), artifact in artifacts.items():
        times, num_bytes = time_ours(args, artifact, adapters)
        gc.collect()
        own_peers = {name: peers[name] for name in peer_names(artifact) if name in peers}
        for case, seconds in times.items():
            row = compared(case, seconds, own_peers)
            if bytes_per_s and case in num_bytes:
                row["limit_ms"] = 1e3 * num_bytes[case] / bytes_per_s
            report.add(shape=args.shape, quantization=quantization, cache=cache, **row)


if __name__ == "__main__":
    with arguments.reporting(), tempfile.TemporaryDirectory() as folder:
        main(arguments.parse(Arguments), Path(folder))
