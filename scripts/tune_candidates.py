"""The knobs that the tuner tries, and the libraries that hold them."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mlc_paged.artifact import digest
from mlc_paged.compiler.build import code_key
from mlc_paged.target import Target
from tir_kernels.knobs import CpuTile, LinearTile, Tile
from tir_kernels.layout import AttentionSpec
from tir_kernels.matrix import Matrix
from tir_kernels.tuning import Entries, Tuning


@dataclass(frozen=True)
class Slot:
    """A place in a layer that one of several kernels can fill: attention, or a product."""

    kind: str  # decode or prefill, or as in `products_only`
    spec: AttentionSpec
    matrix: Matrix | None = None
    rows: int = 0

    def choose(self, tuning: Tuning) -> tuple[str, Any]:
        """The key of its entry, and the knobs that `tuning` gives."""
        tuning = replace(tuning, used={})
        if not tuning.capability:
            tuning.registers(self.matrix.bits if self.matrix else None)
        elif self.matrix:
            tuning.linear(self.matrix, self.rows)
        elif self.kind == "decode":
            tuning.decode(self.spec, max_queries=1)
        else:
            tuning.prefill(self.spec)
        return tuning.used.popitem()


def _linear_tiles(matrix: Matrix, rows: int, tuning: Tuning) -> Iterator[LinearTile]:
    """Those that keep the machine busy, with stages of a useful size."""
    sizes = (32, 64, 96, 128, 224, 256), (64, 128, 256, 512, 1024, 2048), (1, 2, 3, 4, 6, 8)
    for channels, depth, splits in itertools.product(*sizes):
        blocks = math.ceil(matrix.channels / channels) * splits / tuning.multiprocessors
        if blocks < (0.7 if splits < 8 else 0) or (blocks > 4 and splits > 1) or channels < rows:
            continue
        for warp_channels, warps, stages in itertools.product(
            (16, 32, 64), (4, 8, 16), range(2, 9)
        ):
            across = channels // warp_channels
            with contextlib.suppress(ValueError):
                tile = LinearTile(
                    rows, channels, depth, stages, across, max(warps // max(across, 1), 1), splits
                )
                stage_bytes = 2 * channels * tile.step_units(matrix)
                enough_steps = matrix.depth >= depth * splits * min(stages, 4)
                blocks_that_fit = max(
                    tuning.shared_bytes() // (tile.shared_bytes(matrix) + 1024), 1
                )
                if (
                    2**12 <= stage_bytes <= 40 << 10
                    and enough_steps
                    and rows * warp_channels <= 2**12
                ):
                    yield replace(tile, blocks=min(blocks_that_fit, 512 // tile.threads or 1))


def _all_knobs(slot: Slot, tuning: Tuning) -> Iterator[Any]:
    if not tuning.capability:
        yield from itertools.starmap(CpuTile, itertools.product((16, 32), range(2, 13)))
    elif slot.matrix:
        yield from _linear_tiles(slot.matrix, slot.rows, tuning)
    else:
        sizes = (2, 4, 8, 12), (32, 64, 128), (2, 3, 4, 6)
        yield from itertools.starmap(Tile, itertools.product(*sizes))


def candidates(slot: Slot, tuning: Tuning, count: int, seed: int) -> list[Any]:
    """The present choice, and then others: half of them close to it, and half from anywhere."""
    key, present = slot.choose(tuning)

    def works(knobs: Any) -> bool:
        with contextlib.suppress(ValueError):
            return bool(slot.choose(Tuning(tuning.arch, {key: asdict(knobs)})))
        return False

    def distance(knobs: Any) -> float:
        pairs = zip(vars(knobs).values(), vars(present).values(), strict=True)
        return sum(a != b for a, b in pairs) + 2 * rng.random()

    rng = random.Random(f"{key} {seed}")
    others = [knobs for knobs in dict.fromkeys(_all_knobs(slot, tuning)) if knobs != present]
    others = sorted(filter(works, others), key=distance)
    near, far = others[: count // 2], others[count // 2 :]
    return [present, *near, *rng.sample(far, min(count - len(near), len(far)))]


@dataclass(frozen=True)
class Candidate:
    slot: Slot
    arch: str
    key: str
    knobs: Any

    @property
    def entries(self) -> Entries:
        return {self.key: asdict(self.knobs)}

    def path(self, folder: Path) -> Path:
        return folder / f"{digest([repr(self), code_key()])}.so"

    def compile(self, folder: Path) -> None:
        """Attention gets `attention_only`'s functions, and a product one named after its kind."""
        from mlc_paged.compiler.library import compile_library
        from relax_models.attention_only import attention_module
        from relax_models.products_only import add_product
        from relax_models.targets import make_ops

        slot = self.slot
        ops = make_ops(Tuning(self.arch, self.entries), slot.spec)
        if slot.matrix:
            ops.rows = range(slot.rows, slot.rows + 1) if ops.on_gpu else ops.rows
            add_product(ops, slot.kind, slot.kind, slot.matrix)
        module = ops.builder.get() if slot.matrix else attention_module(ops, kinds=[slot.kind])
        unfinished = self.path(folder).with_suffix(".part.so")
        compile_library(module, Target(self.arch), unfinished)
        unfinished.rename(self.path(folder))
