"""The parts of CUDA that TVM's runtime does not offer."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from mlc_paged.runtime.device import runtime_function

_CUDA = 2  # DLPack's device type


def call(function: Callable[..., Any], *args: Any) -> Any:
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def use_first_gpu() -> None:
    """Gives this thread the context that TVM's runtime uses."""
    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, 0))


def memory() -> tuple[int, int]:
    use_first_gpu()
    free, total = call(driver.cuMemGetInfo)
    return free, total


def gpu_name() -> str:
    return call(driver.cuDeviceGetName, 256, 0).split(b"\0")[0].decode()


class Stream:
    """While entered, this thread's TVM calls run on it."""

    def __init__(self) -> None:
        use_first_gpu()
        self.handle = call(driver.cuStreamCreate, 0)

    def __enter__(self) -> "Stream":
        runtime_function("TVMSetStream")(_CUDA, 0, ctypes.c_void_p(int(self.handle)))
        return self

    def __exit__(self, *_: object) -> None:
        runtime_function("TVMSetStream")(_CUDA, 0, None)

    def synchronize(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)


class Event:
    def __init__(self, stream: Stream) -> None:
        """Marks the point that `stream` has been given work up to."""
        self.handle = call(driver.cuEventCreate, 0)
        weakref.finalize(self, driver.cuEventDestroy, self.handle)
        call(driver.cuEventRecord, self.handle, stream.handle)

    def wait(self) -> None:
        call(driver.cuEventSynchronize, self.handle)

    def seconds_since(self, earlier: "Event") -> float:
        self.wait()
        return call(driver.cuEventElapsedTime, earlier.handle, self.handle) / 1e3


class Graph:
    """What `work` launches on `stream`, to be replayed.

    A graph keeps the addresses of TVM's pooled temporaries. Other calls on the same stream may
    borrow them between replays, but must not keep one: a pooled result is valid only until then.
    """

    def __init__(self, stream: Stream, work: Callable[[], Any]) -> None:
        self.stream = stream
        work()  # fills the pool, since nothing can be allocated during capture
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call(driver.cuStreamBeginCapture, stream.handle, mode)
        try:
            self.result = work()
        finally:
            graph = call(driver.cuStreamEndCapture, stream.handle)
        self.handle = call(driver.cuGraphInstantiate, graph, 0)
        weakref.finalize(self, driver.cuGraphExecDestroy, self.handle)
        call(driver.cuGraphDestroy, graph)

    def replay(self) -> Any:
        call(driver.cuGraphLaunch, self.handle, self.stream.handle)
        return self.result
