"""The first NVIDIA GPU as a device."""

import itertools
from collections.abc import Callable
from typing import Any

from mlc_paged.errors import UserError
from mlc_paged.runtime.device import GIB, Device
from mlc_paged.runtime.queue import Queue
from mlc_paged.runtime.tensors import load_tvm_library
from mlc_paged.target.cuda import CUDA_EXTRA_HINT


def _missing_libraries(error: Exception) -> UserError:
    cause = str(error).splitlines()[0]
    return UserError(f"Cannot load the CUDA 13 libraries ({cause}). {CUDA_EXTRA_HINT}")


try:
    from cuda import pathfinder

    from mlc_paged.runtime.cuda import driver
    from mlc_paged.runtime.cuda.queue import POOL_LOCK, CudaQueue
except ImportError as error:
    raise _missing_libraries(error) from None


class CudaDevice(Device):
    backend = "cuda"
    is_asynchronous = True
    replays_graphs = True
    step_tokens = 8192
    gains_from_large_batches = True
    copy_bytes = 2**24  # each copy has some overhead
    reserved_bytes = GIB // 2  # for graphs and cuBLAS
    lock = POOL_LOCK

    def __init__(self) -> None:
        super().__init__()
        try:
            for name in ("cudart", "cublas"):
                pathfinder.load_nvidia_dynamic_lib(name)
            load_tvm_library("tvm_runtime_cuda")
        except (OSError, RuntimeError) as error:
            raise _missing_libraries(error) from None

    def describe(self) -> str:
        return driver.gpu_name()

    def prepare_thread(self) -> None:
        pass  # TVM selects the GPU in every call

    def memory(self) -> tuple[int, int]:
        return driver.memory()

    def cache_budget(self, *, weight_bytes: int, working_bytes: int, utilization: float) -> float:
        free, total = self.memory()
        return min(utilization * total - weight_bytes, free) - working_bytes

    def cheap_rows(self, weight_bits: int) -> float:
        return 128 if weight_bits == 16 else 4 * weight_bits

    def new_queue(self) -> Queue:
        return CudaQueue(self.handle, self.prepare_thread)

    def best_seconds(self, work: Callable[[], Any]) -> float:
        with driver.shared_stream() as stream:
            work()
            graph = driver.Graph(stream, work)
            events = []
            for _ in range(8):
                graph.replay()
                events.append(driver.Event(stream))
        return min(end.seconds_since(start) for start, end in itertools.pairwise(events))


DEVICE = CudaDevice
