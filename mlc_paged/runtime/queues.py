"""Moves a step's inputs to the device, runs it, and brings its results back without waiting."""

import itertools
from collections.abc import Callable, Hashable

from mlc_paged.runtime.checks import IntArray
from mlc_paged.runtime.device import Device, read, view, write

Work = Callable[[], None]
Fetch = Callable[[], IntArray]

MAX_UNREAD_STEPS = 24  # a step's results must be fetched before this many more are submitted


class Queue:
    """Runs each step at once. Every step reads `inputs` and writes `results`, both int32."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.inputs, self.results = (device.empty([2**18], "int32") for _ in range(2))

    def submit(
        self,
        words: IntArray,
        num_results: int,
        prepare: Callable[[], Work],
        replay_as: Hashable = None,
    ) -> Fetch:
        """`prepare` gives the work.

        Steps with the same `replay_as` must launch the same kernels.
        """
        self.device.prepare_thread()
        self._make_room(len(words), num_results)
        write(view(self.inputs, words.shape), words)
        prepare()()
        results = read(view(self.results, [num_results]))
        return lambda: results

    def _make_room(self, num_inputs: int, num_results: int) -> bool:
        needed = max(num_inputs, num_results)
        if needed <= self.inputs.shape[0]:
            return False
        self.inputs, self.results = (self.device.empty([2 * needed], "int32") for _ in range(2))
        return True


class CudaQueue(Queue):
    """One copy in, one graph launch and one copy out for each step, all on a stream."""

    def __init__(self, device: Device) -> None:
        from mlc_paged.runtime import cuda

        super().__init__(device)
        self.stream = cuda.shared_stream()
        self._graphs: dict[Hashable, cuda.Graph] = {}
        self._transfers = itertools.cycle(
            [cuda.Transfer(self.stream) for _ in range(MAX_UNREAD_STEPS)]
        )
        self.timeline: list[tuple[cuda.Event, cuda.Event]] | None = None
        """A benchmark sets this to a list, to get the start and end of each step on the GPU."""

    def submit(
        self,
        words: IntArray,
        num_results: int,
        prepare: Callable[[], Work],
        replay_as: Hashable = None,
    ) -> Fetch:
        from mlc_paged.runtime import cuda

        with self.device.lock, self.stream:
            if self._make_room(len(words), num_results):
                self._graphs.clear()
            transfer = next(self._transfers)
            transfer.send(words, self.inputs, num_results)
            if replay_as is not None and replay_as not in self._graphs:
                self._graphs[replay_as] = cuda.Graph(self.stream, prepare())
            work = prepare() if replay_as is None else self._graphs[replay_as].replay
            if self.timeline is None:
                work()
            else:
                start = cuda.Event(self.stream)
                work()
                self.timeline.append((start, cuda.Event(self.stream)))
            return transfer.receive(self.results, num_results)


def queue_for(device: Device) -> Queue:
    return CudaQueue(device) if device.on_gpu else Queue(device)
