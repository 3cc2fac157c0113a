"""What the benchmarks share."""

import json
import statistics
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


class Report:
    """Prints rows as they come, and keeps them in a JSON file that names the machine and commit."""

    def __init__(self, path: Path | None, machine: str, revision: str | None = None) -> None:
        self.path = path
        self.contents: dict[str, Any] = {
            "machine": machine,
            "commit": revision or commit(),
            "rows": [],
        }
        print(machine)

    def add(self, **row: Any) -> None:
        row = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
        print("  ".join(f"{name} {value}" for name, value in row.items()), flush=True)
        self.contents["rows"].append(row)
        if self.path:
            self.path.write_text(json.dumps(self.contents, indent=1))


def graph_microseconds(calls: Sequence[Callable[[], Any]], replays: int = 15) -> float:
    """The median GPU time of one call, over replays of a CUDA graph that holds them all."""
    import torch
    import tvm_ffi

    calls[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with tvm_ffi.use_torch_stream(torch.cuda.graph(graph)):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 3)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in zip(events[2:], events[3:], strict=False)]
    return 1e3 * statistics.median(times) / len(calls)
