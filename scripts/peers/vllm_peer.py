"""vLLM as a peer. It runs in a process of its own, which may have another Python's packages."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.workloads import Engine, Times

RESULT = "Times: "  # before them, among whatever else vLLM prints
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}

_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
}
OPTIONS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"quantization": "fp8"},
    "machete": {"hf_overrides": {"quantization_config": _INT4}},
    "marlin": {"hf_overrides": {"quantization_config": _INT4}},
}
BY_SCHEME = {"plain": ["bf16"], "e4m3": ["fp8"], "int4": ["machete", "marlin"]}


class Peer:
    """It imports vLLM at once, and leaves the GPU alone until `measure`."""

    def __init__(self, python: Path, name: str) -> None:
        self.name = name
        environment = os.environ | ENVIRONMENT
        if name == "marlin":  # on Hopper, vLLM takes Machete where it may
            environment["VLLM_DISABLED_KERNELS"] = "MacheteLinearKernel"
        self.process = subprocess.Popen(
            [python, "-m", "peers.vllm_peer"],
            cwd=Path(__file__).parents[1],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def measure(self, checkpoint: Path, work: Sequence[str], adapters: Sequence[Path]) -> Times:
        request = [self.name, str(checkpoint), work, list(map(str, adapters))]
        printed, _ = self.process.communicate(json.dumps(request))
        print(printed, file=sys.stderr)
        if RESULT not in printed:
            raise RuntimeError(f"vLLM failed with {self.name} weights.")
        return json.loads(printed.partition(RESULT)[2].splitlines()[0])


def main() -> None:
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    name, checkpoint, work, folders = json.load(sys.stdin)
    adapters = [LoRARequest(folder, number, folder) for number, folder in enumerate(folders, 1)]
    options = OPTIONS[name] | (
        {"enable_lora": True, "max_loras": len(adapters)} if adapters else {}
    )
    if adapters:  # graphs for every size would double its start
        sizes = [int(own.split()[1]) for own in work if own.startswith("decode")]
        options["compilation_config"] = {"cudagraph_capture_sizes": sizes}
    llm = LLM(checkpoint, load_format="dummy", enable_prefix_caching=False, **options)
    engine = Engine(
        llm=llm,
        sampling_params=SamplingParams,
        stepper=llm.llm_engine,
        is_finished=lambda output: output.finished,
        adapters=adapters,
    )
    print(RESULT + json.dumps(engine.measure(work)), flush=True)


if __name__ == "__main__":
    main()
