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
_CPU_SPLITTING = Splitting(num_tasks=128, min_keys=256, wave_keys=65536, item_keys=48)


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

    @staticmethod
    def _decode_blocks(spec: AttentionSpec) -> int:
        """Blocks share a multiprocessor, so that one's loads cover another's start and end."""
        return 3 if spec.layout.fp8 or spec.head_dim <= 64 else 2

    def splitting(self, spec: AttentionSpec) -> Splitting:
        # A multiple of 128 puts the cuts between the sequences of an even batch.
        tasks = self._decode_blocks(spec) * self.multiprocessors
        default = (
            Splitting(tasks // 128 * 128, 64, 1024, 368) if self.capability else _CPU_SPLITTING
        )
        return self._choose(f"splitting/{self._shape(spec)}", default, Splitting.check)

    def decode(self, spec: AttentionSpec, max_queries: int) -> Tile:
        keys = 64 if spec.head_dim <= 128 else 32
        fitting = (Tile(4, keys, stages) for stages in ((2,) if spec.layout.fp8 else (4, 3)))
        room = self.shared_bytes(self._decode_blocks(spec))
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

        default = Tile(12, 128, 2) if self.uses_wgmma(spec) else Tile(4, 32, 2)
        return self._choose(f"prefill/{self._shape(spec)}", default, check)

    def linear(self, matrix: Matrix, rows: int) -> LinearTile:
        def check(tile: LinearTile) -> None:
            tile.check(matrix, self.shared_bytes(), has_clusters=self.capability >= 90)

        name = f"linear/{rows}x{matrix.channels}x{matrix.depth}-{matrix.bits or 16}bit"
        return self._choose(name, self._linear_by_rule(matrix, rows), check)

    def _linear_by_rule(self, matrix: Matrix, rows: int) -> LinearTile:
        """Every block reads all the rows, so more rows need fewer and wider blocks.

        Where there are no more blocks than multiprocessors, each takes a whole one's shared
        memory, because one that got two would hold up the rest.
        """
        is_narrow = matrix.channels <= 64 * self.multiprocessors and not matrix.bits
        tile = (self._thin_tile if rows <= (32 if is_narrow else 8) else self._wide_tile)(
            matrix, rows
        )

        def fits(stages: int, blocks: int = 1) -> bool:
            return replace(tile, stages=stages).shared_bytes(matrix) <= self.shared_bytes(blocks)

        while tile.depth > 256 and (tile.depth > matrix.depth or not fits(stages=3)):
            tile = replace(tile, depth=tile.depth // 2)
        while tile.stages > 2 and not fits(tile.stages, tile.blocks):
            tile = replace(tile, stages=tile.stages - 1)
        return tile

    def _splits(self, matrix: Matrix, channels: int) -> int:
        """Two, if tiles of this many channels would leave half the machine idle."""
        is_idle = 2 * matrix.channels <= channels * self.multiprocessors
        return 2 if is_idle and self.capability >= 90 and matrix.depth >= 1024 else 1

    def _thin_tile(self, matrix: Matrix, rows: int) -> LinearTile:
        splits = self._splits(matrix, 32)
        waves = matrix.channels * splits / 32 / self.multiprocessors
        if waves <= 1:
            depth = 1024 if matrix.bits else 512 if rows <= 8 else 256
            return LinearTile(rows, 32, depth, 8, 1, 8, splits)
        depth = 512 if matrix.bits else 256
        return LinearTile(
            rows, 32, depth, 5, 1, 8, blocks=3 if matrix.bits == 4 and waves > 2 else 2
        )

    def _wide_tile(self, matrix: Matrix, rows: int) -> LinearTile:
        splits = self._splits(matrix, 64)
        share = math.ceil(matrix.channels * splits / self.multiprocessors / 32)
        wanted = math.ceil(share / math.ceil(share / 8))  # up to 8 warps across, in even waves
        depth = 256 if matrix.bits else 128
        for across in range(wanted, 0, -1):
            along = 4 if across <= 3 else 2 if across == 4 else 1
            tile = LinearTile(rows, 32 * across, depth, 6, across, along, splits)
            if replace(tile, stages=2).shared_bytes(matrix) <= self.shared_bytes():
                break
        return tile
