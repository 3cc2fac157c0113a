"""On CUDA, each attention kernel has a tile, and so has each matrix at each of three row counts."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from mlc_paged.tuner.spaces.base import Slot, Space
from tir_kernels.cuda.tuning import ROW_TILES, CudaTuning
from tir_kernels.formats import WeightFormat
from tir_kernels.knobs import LinearTile, Tile, WgmmaTile

_EPILOGUES = {"add": "partial_sums", "silu_gate": "gate"}  # of `wgmma`, by the kind of slot


class CudaSpace(Space):
    has_attention_tiles = True
    decode_batches: ClassVar = [
        [1024],
        [32768],
        [4096] * 8,
        [3000] * 20,
        [1024] * 64,
        [4096] * 64,
        [*range(900, 1156)],
        [256] * 63 + [32768],
    ]
    gemm_order = (2, 3, 0, 1, 2, 3, 0, 4)  # most twice, since their neighbours have changed
    cold_bytes = 400 << 20

    def row_tiles(self, asked: Sequence[int]) -> Sequence[int]:
        return asked

    def batch_for(self, row_tile: int) -> list[int]:
        """A full batch has short sequences, to save time."""
        return [1024] if row_tile == ROW_TILES[0] else [128] * row_tile

    def compiled_rows(self, row_tile: int) -> range | None:
        return range(row_tile, row_tile + 1)

    def choose(self, slot: Slot, tuning: CudaTuning) -> None:
        if slot.matrix and slot.rows > tuning.few_row_limit(slot.matrix):
            tuning.wgmma(slot.matrix, slot.rows, _EPILOGUES.get(slot.kind, "store"))
        elif slot.matrix:
            tuning.linear(slot.matrix, slot.rows)
        elif slot.kind == "decode":
            tuning.decode(slot.spec, max_queries=1)
        else:
            tuning.prefill(slot.spec)

    def all_knobs(self, slot: Slot, tuning: CudaTuning) -> Iterator[Any]:
        if slot.matrix and slot.rows > tuning.few_row_limit(slot.matrix):
            return _wgmma_tiles(slot.matrix, slot.rows, _EPILOGUES.get(slot.kind, "store"), tuning)
        if slot.matrix:
            return _linear_tiles(slot.matrix, slot.rows, tuning)
        return itertools.starmap(
            Tile, itertools.product((2, 4, 8, 12), (32, 64, 128), (2, 3, 4, 6))
        )


def _wgmma_tiles(
    matrix: WeightFormat, rows: int, epilogue: str, tuning: CudaTuning
) -> Iterator[WgmmaTile]:
    for warpgroups, fragments, cluster, blocks in itertools.product((1, 2), repeat=4):
        if warpgroups * fragments * blocks <= 4:
            tile = WgmmaTile(rows, warpgroups, fragments, 2, 2, cluster, blocks)
            yield tuning.with_most_stages(matrix, tile, epilogue)


def _linear_tiles(matrix: WeightFormat, rows: int, tuning: CudaTuning) -> Iterator[LinearTile]:
    """Those that keep the machine busy, with stages of a useful size."""
    sizes = (32, 64, 96, 128, 224, 256), (64, 128, 256, 512, 1024, 2048), (1, 2, 3, 4, 6, 8)
    for channels, depth, splits in itertools.product(*sizes):
        waves = math.ceil(matrix.out_features / channels) * splits / tuning.multiprocessors
        if waves < (0.7 if splits < 8 else 0) or (waves > 4 and splits > 1) or channels < rows:
            continue
        for warp_channels, warps, stages in itertools.product(
            (16, 32, 64), (4, 8, 16), range(2, 9)
        ):
            across = channels // warp_channels
            with contextlib.suppress(ValueError):
                tile = LinearTile(
                    rows=rows,
                    channels=channels,
                    depth=depth,
                    stages=stages,
                    channel_warps=across,
                    depth_warps=max(warps // max(across, 1), 1),
                    splits=splits,
                )
                has_useful_stages = 2**12 <= 2 * channels * tile.step_units(matrix) <= 40 << 10
                has_enough_steps = matrix.in_features >= depth * splits * min(stages, 4)
                if has_useful_stages and has_enough_steps and rows * warp_channels <= 2**12:
                    fitting = tuning.shared_bytes() // (tile.shared_bytes(matrix) + 1024)
                    yield replace(tile, blocks=max(min(fitting, 512 // tile.threads), 1))
