"""What the tuner times: attention on a mix of batches, and whole layers of GEMMs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from mlc_paged.runtime.device import Device
from mlc_paged.runtime.tensors import Tensor, read, view, write
from mlc_paged.tuner.candidates import LayerShape
from mlc_paged.tuner.spaces import Space
from tir_kernels.backends import BACKENDS
from tir_kernels.formats import WeightFormat
from tir_kernels.formats.float8 import CudaFloat8Rows
from tir_kernels.knobs import Splitting
from tir_kernels.layout import AttentionSpec

SAMPLE_ROWS = 32  # of a matrix, which are then repeated

_rng = np.random.default_rng(0)


def _tiled(device: Device, values: Any, shape: Sequence[int]) -> Tensor:
    """Repeats the values, which costs the kernels no less."""
    tensor = device.empty(shape, values.dtype.name)
    size = math.prod(shape)
    values = np.tile(values.ravel(), 64 * math.ceil(min(size, 2**24) / values.size / 64))
    for start in range(0, size, len(values)):
        part = values[: size - start]
        write(view(tensor, part.shape, start), part)
    return tensor


def _normal(device: Device, shape: Sequence[int], dtype: str) -> Tensor:
    values = _rng.standard_normal(min(math.prod(shape), 2**18 + 1), np.float32)
    values = values.astype("float8_e4m3fn" if dtype == "uint8" else dtype).view(dtype)
    return _tiled(device, values, shape)


def _random_weights(device: Device, matrix: WeightFormat, copies: int) -> list[Tensor]:
    sample = replace(matrix, out_features=SAMPLE_ROWS)
    values = _rng.standard_normal((SAMPLE_ROWS, matrix.in_features), np.float32)
    stored = np.zeros(sample.shape, sample.storage_dtype)
    sample.pack(stored, np.arange(SAMPLE_ROWS), values / math.sqrt(matrix.in_features))
    if not isinstance(matrix, CudaFloat8Rows):
        return [_tiled(device, stored, matrix.shape) for _ in range(copies)]
    tensors = [_tiled(device, stored[:SAMPLE_ROWS], matrix.shape) for _ in range(copies)]
    scales = np.resize(stored[SAMPLE_ROWS:].ravel()[: 2 * SAMPLE_ROWS], 2 * matrix.out_features)
    for tensor in tensors:
        write(view(tensor, scales.shape, matrix.out_features * matrix.shape[1]), scales)
    return tensors


class Attention:
    """A batch in shuffled pages, with as many layers as keep the caches cold."""

    def __init__(
        self, device: Device, space: Space, spec: AttentionSpec, *, lengths: list[int], queries: int
    ) -> None:
        layout = spec.layout
        counts = [math.ceil(length / layout.block_size) for length in lengths]
        tables = np.zeros((len(lengths), max(counts)), np.int32)
        tables[np.arange(max(counts)) < np.c_[counts]] = _rng.permutation(sum(counts))
        layer_bytes = sum(counts) * layout.block_elements * np.dtype(layout.storage_dtype).itemsize
        self.device = device
        self.kind = "decode" if queries == 1 else "prefill"
        self.layers = min(max(space.cold_bytes // layer_bytes, 2), 64)
        cache_shape = [self.layers, sum(counts), layout.block_elements]
        self.cache = _normal(device, cache_shape, layout.storage_dtype)
        self.tables = device.upload(tables)
        self.lengths = device.upload(np.array(lengths, np.int32))
        self.queries = device.upload(np.full(len(lengths), queries, np.int32))
        dtype = BACKENDS[device.backend].activation_dtype(layout.dtype)
        self.q = _normal(device, [len(lengths) * queries, spec.q_width], dtype)
        self.out = device.empty(self.q.shape, dtype)

    def planned(self, library: Any, splitting: Splitting) -> Callable[[Tensor, int], Tensor]:
        sizes = (self.q.shape[0], *astuple(splitting))
        plan = library[f"plan_{self.kind}"](self.lengths, self.queries, *sizes)
        attend = library[f"attend_{self.kind}"]
        return lambda q, layer: attend(
            q, self.cache, layer % self.layers, self.tables, self.out, *plan
        )

    def run(self, library: Any, splitting: Splitting) -> tuple[float, list[Any]]:
        attend = self.planned(library, splitting)
        count = max(self.layers, 4)
        elapsed_s = self.device.best_seconds(lambda: [attend(self.q, i) for i in range(count)])
        return elapsed_s / count, [read(self.out)]


class Layers:
    """A model's kernels in their order. They overlap, so a kernel is timed among the others."""

    def __init__(self, device: Device, space: Space, shape: LayerShape) -> None:
        *matrices, head = shape.matrices
        layer_bytes = sum(2 * math.prod(matrix.shape) for matrix in matrices)
        self.device = device
        self.space = space
        self.spec = shape.attention
        self.count = min(max(space.cold_bytes // layer_bytes, 3), 24)
        self.weights = [_random_weights(device, matrix, self.count) for matrix in matrices]
        (self.head,) = _random_weights(device, head, 1)
        self.gains = _normal(device, [head.in_features], "float32")

    def start(
        self, lengths: list[int], attention: Any, splitting: Splitting, queries: int = 1
    ) -> None:
        """Sets the batch for the runs that follow."""
        device = self.device
        layout = self.spec.layout
        rows = len(lengths) * queries
        self.batch = Attention(device, self.space, self.spec, lengths=lengths, queries=queries)
        self.attend = self.batch.planned(attention, splitting)
        self.initial = _rng.standard_normal((rows, self.gains.shape[0]), np.float32)
        self.residual = device.upload(self.initial)
        rotations = _normal(device, [rows, layout.head_dim], "float32")
        stride = layout.block_size if queries == 1 else 1  # between the slots of two rows
        blocks, offsets = np.divmod(np.arange(rows) * stride, layout.block_size)
        places = device.upload(np.stack([blocks, offsets, 0 * blocks], 1).astype(np.int32))
        cache = _normal(
            device, [1, int(blocks[-1]) + 1, layout.block_elements], layout.storage_dtype
        )
        self.writes = (rotations, places, cache)

    def run(self, libraries: Sequence[Any], with_head: bool) -> tuple[float, list[Any]]:
        """`libraries` are those of qkv, out, gate_up, down and the head. Gives a layer's time."""
        write(self.residual, self.initial)
        results = [read(x) for x in (*self._launch(libraries, with_head), self.residual)]
        return self.seconds(libraries, with_head), results

    def seconds(self, libraries: Sequence[Any], with_head: bool = False) -> float:
        total = self.device.best_seconds(lambda: self._launch(libraries, with_head))
        return total / (1 if with_head else self.count)

    def _launch(self, libraries: Sequence[Any], with_head: bool) -> list[Tensor]:
        qkv, out, gate_up, down, head = libraries
        attended = self.batch.q
        for layer in range(1 if with_head else self.count):
            weights = [copies[layer] for copies in self.weights]
            normed = out["add"](self.residual, attended, self.gains, weights[1])
            gated = gate_up["silu_gate"](*normed, weights[2])
            normed = down["add"](self.residual, gated, self.gains, weights[3])
            q = qkv["rope_and_write"](*normed, *self.writes, weights[0])
            attended = self.attend(q, layer)
        return [q, head["logits"](*normed, self.head)] if with_head else [q]
