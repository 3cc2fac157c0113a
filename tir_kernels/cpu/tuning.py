"""The CPU kernels' knobs, where no entry sets them."""

from tir_kernels.cpu.archs import level_of
from tir_kernels.formats import WeightFormat
from tir_kernels.formats.grouped import CpuIntegers
from tir_kernels.knobs import CpuTile, Splitting
from tir_kernels.layout import AttentionSpec
from tir_kernels.tuning import Tuning

_REGISTER_TILES = {
    "x86-64-v2": CpuTile(width=16, rows=2),
    "x86-64-v3": CpuTile(width=16, rows=6),
    "x86-64-v4": CpuTile(width=32, rows=12),
    "aarch64": CpuTile(width=16, rows=5),
}
MAX_INTEGER_ROWS = 8  # each has a group's integer sums beside its float32 ones


class CpuTuning(Tuning):
    def default_splitting(self, spec: AttentionSpec) -> Splitting:
        return Splitting(num_tasks=128, min_keys=256, wave_keys=65536, item_keys=48)

    def registers(self, matrix: WeightFormat | None = None) -> CpuTile:
        """Attention has no matrix, and shares the tile of 16-bit weights."""
        tile = _REGISTER_TILES[level_of(self.arch)]
        if isinstance(matrix, CpuIntegers):
            tile = CpuTile(width=tile.width, rows=min(tile.rows, MAX_INTEGER_ROWS))
        return self._choose(f"registers/{(matrix and matrix.bits) or 16}bit", tile)
