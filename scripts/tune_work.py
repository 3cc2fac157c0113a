"""What the tuner times: attention on a mix of batches, and whole layers of matrix products."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from tune_candidates import Slot

from mlc_paged.compiler.convert import convert_tensor
from mlc_paged.runtime.device import Device, Tensor, read, view, write
from relax_models.weights import WeightSpec
from tir_kernels.knobs import Splitting
from tir_kernels.layout import AttentionSpec
from tir_kernels.matrix import Matrix

_rng = np.random.default_rng(0)


def cold_bytes(device: Device) -> int:
    """This much is read before anything is read again, so that no cache holds it."""
    return (400 if device.on_gpu else 128) << 20


def seconds(device: Device, work: Callable[[], Any]) -> float:
    """The best of a few runs. On a GPU they are replays of a graph."""
    if not device.on_gpu:
        times = []
        for _ in range(3):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return min(times)
    from mlc_paged.runtime import cuda

    with cuda.shared_stream() as stream:
        graph, events = cuda.Graph(stream, work), []
        for _ in range(8):
            graph.replay()
            events.append(cuda.Event(stream))
    return min(end.seconds_since(start) for start, end in itertools.pairwise(events))


def _tiled(device: Device, values: Any, shape: Sequence[int]) -> Tensor:
    """Repeats the values, which costs the kernels no less."""
    tensor, size = device.empty(shape, values.dtype.name), math.prod(shape)
    values = np.tile(values.ravel(), 64 * math.ceil(min(size, 2**24) / values.size / 64))
    for start in range(0, size, len(values)):
        part = values[: size - start]
        write(view(tensor, part.shape, start), part)
    return tensor


def _normal(device: Device, shape: Sequence[int], dtype: str) -> Tensor:
    values = _rng.standard_normal(min(math.prod(shape), 2**18 + 1), np.float32)
    values = values.astype("float8_e4m3fn" if dtype == "uint8" else dtype).view(dtype)
    return _tiled(device, values, shape)


class Attention:
    """A batch in shuffled pages, with as many layers as keep the caches cold."""

    def __init__(
        self, device: Device, spec: AttentionSpec, lengths: list[int], queries: int
    ) -> None:
        layout, self.kind = spec.layout, "decode" if queries == 1 else "prefill"
        counts = [math.ceil(length / layout.block_size) for length in lengths]
        tables = np.zeros((len(lengths), max(counts)), np.int32)
        tables[np.arange(max(counts)) < np.c_[counts]] = _rng.permutation(sum(counts))
        layer_bytes = sum(counts) * layout.block_elements * np.dtype(layout.storage_dtype).itemsize
        self.layers = min(max(cold_bytes(device) // layer_bytes, 2), 64)
        self.cache = _normal(
            device, [self.layers, sum(counts), layout.block_elements], layout.storage_dtype
        )
        self.lengths, self.tables, self.queries = (
            device.upload(np.array(x, np.int32))
            for x in (lengths, tables, [queries] * len(lengths))
        )
        shape = [len(lengths) * queries, spec.num_heads * spec.head_dim]
        self.q, self.out = (
            _normal(device, shape, layout.dtype if device.on_gpu else "float32") for _ in range(2)
        )

    def planned(self, library: Any, splitting: Splitting) -> Callable[[Tensor, int], Tensor]:
        sizes = self.q.shape[0], *astuple(splitting)
        plan = library[f"plan_{self.kind}"](self.lengths, self.tables, self.queries, *sizes)
        attend = library[f"attend_{self.kind}"]
        return lambda q, layer: attend(
            q, self.cache, layer % self.layers, self.tables, self.out, *plan
        )

    def run(self, device: Device, library: Any, splitting: Splitting) -> tuple[float, list[Any]]:
        attend, count = self.planned(library, splitting), max(self.layers, 4)
        elapsed = seconds(device, lambda: [attend(self.q, layer) for layer in range(count)])
        return elapsed / count, [read(self.out)]


def _random_weights(device: Device, matrix: Matrix, copies: int) -> list[Tensor]:
    sample = Matrix(32, matrix.depth, matrix.dtype, matrix.on_gpu, matrix.bits)
    spec = WeightSpec("", sample.shape, sample.storage_dtype, {"": (32, matrix.depth)}, sample)
    rows = _rng.standard_normal((32, matrix.depth), np.float32) / math.sqrt(matrix.depth)
    stored = convert_tensor(spec, lambda _: [rows])
    return [_tiled(device, stored, matrix.shape) for _ in range(copies)]


class Layers:
    """A model's kernels in their order. They overlap, so a kernel is timed among the others."""

    def __init__(self, device: Device, matrices: Sequence[Matrix]) -> None:
        layer_bytes = sum(2 * math.prod(matrix.shape) for matrix in matrices[:-1])
        self.device, self.count = device, min(max(cold_bytes(device) // layer_bytes, 3), 24)
        self.weights = [_random_weights(device, m, self.count) for m in matrices[:-1]]
        (self.head,) = _random_weights(device, matrices[-1], 1)
        self.gains = _normal(device, [matrices[-1].depth], "float32")

    def start(self, slot: Slot, rows: int, attention: Any, splitting: Splitting) -> None:
        """Sets the batch for the runs that follow. Each sequence has 128 tokens, to save time."""
        device, spec = self.device, slot.spec
        self.batch = Attention(
            device, spec, [1024 if rows == 1 and device.on_gpu else 128] * rows, 1
        )
        self.attend = self.batch.planned(attention, splitting)
        self.initial = _rng.standard_normal((rows, self.gains.shape[0]), np.float32)
        self.residual = device.upload(self.initial)
        self.writes = (
            _normal(device, [rows, spec.head_dim], "float32"),
            device.upload(np.array([[row, 0, 0] for row in range(rows)], np.int32)),
            _normal(device, [1, rows, spec.layout.block_elements], spec.layout.storage_dtype),
        )

    def run(self, libraries: Sequence[Any], with_head: bool) -> tuple[float, list[Any]]:
        """`libraries` are those of qkv, out, gate_up, down and the head. Gives a layer's time."""
        qkv, out, gate_up, down, head = libraries
        count = 1 if with_head else self.count

        def work() -> Any:
            attended = self.batch.q
            for layer in range(count):
                weights = [copies[layer] for copies in self.weights]
                normed = out["add"](self.residual, attended, self.gains, weights[1])
                gated = gate_up["silu_gate"](*normed, weights[2])
                normed = down["add"](self.residual, gated, self.gains, weights[3])
                q = qkv["rope_and_write"](*normed, *self.writes, weights[0])
                attended = self.attend(q, layer)
            return [q, head["logits"](*normed, self.head)] if with_head else [q]

        write(self.residual, self.initial)
        results = [read(x) for x in (*work(), self.residual)]
        return seconds(self.device, work) / count, results
