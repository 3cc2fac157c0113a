"""Runs steps on a stream, and replays those that it has seen as CUDA graphs."""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import tvm_ffi

from mlc_paged.runtime.checks import IntArray
from mlc_paged.runtime.cuda import driver
from mlc_paged.runtime.queue import Fetch, LateInputs, Queue, Work

MAX_UNREAD_STEPS = 24  # a step's results must be fetched before this many more are submitted

POOL_LOCK = threading.Lock()
"""Held while TVM's pooled GPU memory is in use: a graph borrows it without asking."""


class CudaQueue(Queue):
    """One copy in, one graph launch and one copy out for each step, all on a stream.

    A step with late inputs has a second copy in, and a second graph. The first step of a shape
    launches its kernels one by one, and its graph is captured while they run.
    """

    initial_words = 2**22  # growing costs every graph

    def __init__(self, device: tvm_ffi.Device, prepare_thread: Callable[[], None]) -> None:
        super().__init__(device, prepare_thread)
        self.stream = driver.shared_stream()
        self._graphs: dict[Hashable, list[driver.Graph]] = {}
        self._transfers = itertools.cycle(
            [driver.Transfer(self.stream) for _ in range(MAX_UNREAD_STEPS)]
        )
        self.timeline: list[tuple[driver.Event, driver.Event]] | None = None
        """A benchmark sets this to a list, to get the start and end of each step on the GPU."""

    def submit(
        self,
        words: IntArray,
        num_results: int,
        prepare: Callable[[], Sequence[Work]],
        replay_as: Hashable = None,
        late: LateInputs | None = None,
    ) -> Fetch:
        with POOL_LOCK, self.stream:
            if self._make_room(late.max_words if late else len(words), num_results):
                self._graphs.clear()
            transfer = next(self._transfers)
            transfer.send([words], self.inputs, num_results)
            key = (replay_as, late is not None)
            graphs = self._graphs.get(key)
            launches = (
                [g.replay for g in graphs] if graphs else _launches(prepare(), late is not None)
            )
            start = None if self.timeline is None else driver.Event(self.stream)
            launches[0]()
            if late:
                transfer.receive(self.results, 0)  # so that its memory is not reused too soon
                transfer = next(self._transfers)
                transfer.send(late.get(), self.inputs, num_results)
                launches[1]()
            if start and self.timeline is not None:
                self.timeline.append((start, driver.Event(self.stream)))
            fetch = transfer.receive(self.results, num_results)
            if replay_as is not None and not graphs:
                self._graphs[key] = [driver.Graph(self.stream, launch) for launch in launches]
            return fetch


def _launches(parts: Sequence[Work], is_split: bool) -> list[Work]:
    runs = [parts[:-1], parts[-1:]] if is_split else [parts]
    return [partial(_run_all, run) for run in runs]


def _run_all(parts: Sequence[Work]) -> None:
    for part in parts:
        part()
