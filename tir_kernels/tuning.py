"""Chooses a kernel's knobs: from a tuning file, from `tuned.json`, or else by rule.

An entry's key is `architecture/kernel/shape`, and its value has the fields of that kernel's knobs.
"""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

from tir_kernels.knobs import WARP_ROWS, CpuTile, LinearTile, Splitting, Tile
from tir_kernels.layout import AttentionSpec
from tir_kernels.matrix import Matrix

Entries = dict[str, dict[str, int]]
KNOBS = {
    "splitting": Splitting,
    "decode": Tile,
    "prefill": Tile,
    "linear": LinearTile,
    "registers": CpuTile,
}
ROW_TILES = (8, 32, 64)

_CPU_TILES = {"x86-64-v2": (16, 2), "x86-64-v3": (16, 6), "x86-64-v4": (32, 12), "aarch64": (16, 5)}

# Multiprocessors of the usual card, and KiB of shared memory in each.
_GPUS = {80: (108, 164), 90: (132, 228), 100: (148, 228), 103: (148, 228)}
_OTHER_GPU = (84, 100)


class TuningError(ValueError):
    pass


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise TuningError(f"the entry {key!r} cannot work: {error}") from None


def parse_entry(key: str, values: Any) -> Any:
    with _blaming(key):
        kind = key.partition("/")[2].partition("/")[0]
        if kind not in KNOBS:
            raise ValueError(f"its kernel must be one of {', '.join(KNOBS)}")
        if not isinstance(values, dict) or not all(
            type(value) is int and 0 <= value <= 2**16 for value in values.values()
        ):
            raise ValueError("its values must be whole numbers from 0 to 65536")
        return KNOBS[kind](**values)


@functools.cache
def measured_entries() -> Entries:
    return json.loads((resources.files("tir_kernels") / "tuned.json").read_text())["entries"]


@dataclass
class Tuning:
    arch: str
    entries: Entries = field(default_factory=dict)
    used: dict[str, Any] = field(default_factory=dict)  # every choice made so far

    @property
    def capability(self) -> int:
        """0 for a CPU."""
        return int(self.arch[3:].rstrip("af")) if self.arch.startswith("sm_") else 0

    @property
    def multiprocessors(self) -> int:
        return _GPUS.get(self.capability, _OTHER_GPU)[0]

    def shared_bytes(self, blocks: int = 1) -> int:
        """For each of this many blocks on a multiprocessor."""
        return (_GPUS.get(self.capability, _OTHER_GPU)[1] // blocks - 1) * 1024

    def _choose(self, name: str, default: Any, check: Callable[[Any], None] | None = None) -> Any:
        key = f"{self.arch}/{name}"
        values = self.entries.get(key, measured_entries().get(key))
        self.used[key] = knobs = default if values is None else parse_entry(key, values)
        if check:
            with _blaming(key):
                check(knobs)
        return knobs

    @staticmethod
    def _shape(spec: AttentionSpec) -> str:
        heads = f"{spec.num_heads}x{spec.num_kv_heads}x{spec.head_dim}"
        return f"block{spec.layout.block_size}-{heads}-{8 if spec.layout.fp8 else 16}bit"

    def registers(self, bits: int | None = None) -> CpuTile:
        return self._choose(f"registers/{bits or 16}bit", CpuTile(*_CPU_TILES[self.arch]))

    def splitting(self, spec: AttentionSpec) -> Splitting:
        # A power of two puts the cuts between the sequences of an even batch.
        tasks = 1 << round(math.log2(2 * self.multiprocessors) - 0.5)
        default = Splitting(tasks, 128, 1024) if self.capability else Splitting(128, 256, 65536)
        return self._choose(f"splitting/{self._shape(spec)}", default, Splitting.check)

    def decode(self, spec: AttentionSpec, max_queries: int) -> Tile:
        # Two blocks share a multiprocessor, so that one's loads cover the other's start and end.
        keys = 64 if spec.head_dim <= 128 else 32
        fitting = (Tile(4, keys, stages) for stages in (4, 3))
        room = self.shared_bytes(blocks=2)
        default = next((t for t in fitting if t.shared_bytes(spec) <= room), Tile(4, keys, 2))
        tile = self._choose(
            f"decode/{self._shape(spec)}", default, lambda t: t.check(spec, self.shared_bytes())
        )
        doubled = replace(tile, warps=8)
        is_crowded = max_queries * spec.group > tile.warps * WARP_ROWS
        return doubled if is_crowded and doubled.shared_bytes(spec) <= self.shared_bytes() else tile

    def uses_wgmma(self, spec: AttentionSpec) -> bool:
        return self.arch == "sm_90a" and spec.head_dim in (64, 128) and not spec.layout.fp8

    def prefill(self, spec: AttentionSpec) -> Tile:
        def check(tile: Tile) -> None:
            tile.check(spec, self.shared_bytes())
            rows = 2 * tile.stages * tile.keys + tile.warps * WARP_ROWS
            fits = 2 * rows * spec.head_dim < self.shared_bytes()
            if self.uses_wgmma(spec) and not (tile.warps >= 8 and tile.keys >= 64 and fits):
                raise ValueError("wgmma needs 8 warps, 64 keys, and room for the queries too")

        default = Tile(8, 128, 2) if self.uses_wgmma(spec) else Tile(4, 32, 2)
        return self._choose(f"prefill/{self._shape(spec)}", default, check)

    def linear(self, matrix: Matrix, rows: int) -> LinearTile:
        def check(tile: LinearTile) -> None:
            tile.check(matrix, self.shared_bytes(), has_clusters=self.capability >= 90)

        name = f"linear/{rows}x{matrix.channels}x{matrix.depth}-{matrix.bits or 16}bit"
        return self._choose(name, self._linear_by_rule(matrix, rows), check)

    def _linear_by_rule(self, matrix: Matrix, rows: int) -> LinearTile:
        channels = 32 if rows <= 8 else 64 if rows <= 32 else 128
        depth = 256 if matrix.bits else 8192 // channels
        tiles, steps = math.ceil(matrix.channels / channels), math.ceil(matrix.depth / depth)
        splits = max(1, min(self.multiprocessors // tiles, steps // 4, 8))
        tile = LinearTile(
            rows, channels, depth, 2, channels // 32, min(256 // channels, depth // 32),
            splits if self.capability >= 90 else 1,
        )  # fmt: skip
        while tile.shared_bytes(matrix) > self.shared_bytes():
            tile = replace(tile, rows=tile.rows // 2)
        for stages in range(3, 7):
            if replace(tile, stages=stages).shared_bytes(matrix) <= self.shared_bytes(blocks=2):
                tile = replace(tile, stages=stages)
        return tile
