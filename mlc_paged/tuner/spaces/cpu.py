"""On the CPU, one register tile serves attention and all matrices of a format."""

import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

from mlc_paged.tuner.spaces.base import Slot, Space
from tir_kernels.cpu.tuning import CpuTuning
from tir_kernels.knobs import CpuTile

BATCH = 32


class CpuSpace(Space):
    has_attention_tiles = False
    decode_batches: ClassVar = [[512], [4096], [256] * 8]
    gemm_order = (2,)
    cold_bytes = 128 << 20

    def row_tiles(self, asked: Sequence[int]) -> Sequence[int]:
        return [BATCH]

    def batch_for(self, row_tile: int) -> list[int]:
        return [128] * row_tile

    def compiled_rows(self, row_tile: int) -> range | None:
        return None

    def choose(self, slot: Slot, tuning: CpuTuning) -> None:
        tuning.registers(slot.matrix)

    def all_knobs(self, slot: Slot, tuning: CpuTuning) -> Iterator[CpuTile]:
        return itertools.starmap(CpuTile, itertools.product((16, 32), range(2, 13)))
