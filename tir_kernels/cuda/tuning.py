"""The CUDA kernels' knobs, where no entry sets them."""

import itertools
import math
from dataclasses import dataclass, replace

from tir_kernels.formats import CudaMxfp4, WeightFormat
from tir_kernels.formats.float8 import CudaFloat8Rows
from tir_kernels.knobs import ANY_ROWS, WARP_ROWS, LinearTile, Splitting, Tile, WgmmaTile
from tir_kernels.layout import AttentionSpec
from tir_kernels.tuning import Tuning

USUAL_QUERIES = 8  # of a sequence that verifies a draft. With more, the keys may be read twice
ROW_TILES = (8, 32, 64)
MAX_QUANTIZED_ROWS = 256  # without `wgmma`: past this, dequantizing for cuBLAS takes less time
MAX_WIDENED_ROWS = 2048  # and with it
MAX_PLAIN_ROWS = 192  # for 16-bit weights
WGMMA_ROWS = (64, 128, 256, 2048)  # each has a tile, and the last one's serves any more
MAX_ROUTER_CHANNELS = 256
MIN_GROUPED_TOKENS = 64  # up to here a norm may be pending, which only `mma.sync` tiles finish

# Multiprocessors of the usual card, and KiB of shared memory in each.
_GPUS = {80: (108, 164), 90: (132, 228), 100: (148, 228), 103: (148, 228)}
_OTHER_GPU = (84, 100)


@dataclass(frozen=True)
class GroupedRoute:
    """The experts' GEMMs for some numbers of tokens."""

    tokens: range
    rows: int  # of a tile
    uses_wgmma: bool


class CudaTuning(Tuning):
    @property
    def capability(self) -> int:
        """As in `sm_90`."""
        return int(self.arch[3:].rstrip("af"))

    @property
    def multiprocessors(self) -> int:
        return _GPUS.get(self.capability, _OTHER_GPU)[0]

    def shared_bytes(self, blocks: int = 1) -> int:
        """For each of this many blocks on a multiprocessor."""
        return (_GPUS.get(self.capability, _OTHER_GPU)[1] // blocks - 1) * 1024

    @staticmethod
    def _decode_blocks(spec: AttentionSpec) -> int:
        """Blocks share a multiprocessor, so that one's loads cover another's start and end."""
        return 3 if spec.layout.fp8 or spec.head_dim <= 64 else 2

    def default_splitting(self, spec: AttentionSpec) -> Splitting:
        # A multiple of 128 puts the cuts between the sequences of an even batch.
        tasks = self._decode_blocks(spec) * self.multiprocessors // 128 * 128
        return Splitting(num_tasks=tasks, min_keys=64, wave_keys=1024, item_keys=368)

    def decode(self, spec: AttentionSpec, max_queries: int) -> Tile:
        keys = 64 if spec.head_dim <= 128 else 32
        fitting = (Tile(4, keys, stages) for stages in ((2,) if spec.layout.fp8 else (4, 3)))
        room = self.shared_bytes(self._decode_blocks(spec))
        default = next((t for t in fitting if t.shared_bytes(spec) <= room), Tile(4, keys, 2))
        tile = self._choose(
            f"decode/{self._shape(spec)}", default, lambda t: t.check(spec, self.shared_bytes())
        )
        doubled = replace(tile, warps=8)
        is_crowded = min(max_queries, USUAL_QUERIES) * spec.group > tile.warps * WARP_ROWS
        return doubled if is_crowded and doubled.shared_bytes(spec) <= self.shared_bytes() else tile

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    def suits_wgmma(self, spec: AttentionSpec, tile: Tile) -> bool:
        """Prefill attention with any other tile takes `mma.sync`."""
        rows = (2 * tile.stages + spec.layout.fp8) * tile.keys + tile.warps * WARP_ROWS
        fits = 2 * rows * spec.head_dim < self.shared_bytes()
        if spec.head_dim == 256 and not spec.layout.fp8:
            has_warps = tile.warps == 8  # more would lack the registers
        else:
            has_warps = spec.head_dim in (64, 128) and tile.warps >= 8
        return self.has_wgmma and has_warps and tile.keys >= 64 and fits

    def prefill(self, spec: AttentionSpec) -> Tile:
        needs_wgmma = self.has_wgmma and spec.head_dim in (64, 128) and not spec.layout.fp8

        def check(tile: Tile) -> None:
            tile.check(spec, self.shared_bytes())
            if needs_wgmma and not self.suits_wgmma(spec, tile):
                raise ValueError("wgmma needs 8 warps, 64 keys, and room for the queries too")

        largest_first = Tile(12, 128, 2), Tile(8, 64, 2)
        default = next((t for t in largest_first if self.suits_wgmma(spec, t)), Tile(4, 32, 2))
        return self._choose(f"prefill/{self._shape(spec)}", default, check)

    def few_row_limit(self, matrix: WeightFormat) -> int:
        if not matrix.bits:
            return ROW_TILES[-1]
        return ROW_TILES[1] if self.has_wgmma else MAX_QUANTIZED_ROWS

    def few_row_tiles(self, matrix: WeightFormat) -> list[tuple[range, LinearTile]]:
        """With the row counts that each serves."""
        limit = self.few_row_limit(matrix)
        heights = [rows for rows in ROW_TILES if rows <= limit]
        bounds = itertools.pairwise([0, *heights[:-1], limit])
        return [
            (range(low + 1, high + 1), self.linear(matrix, rows))
            for (low, high), rows in zip(bounds, heights, strict=True)
        ]

    def wgmma_tiles(
        self, matrix: WeightFormat, epilogue: str, allows_cublas: bool = True
    ) -> list[tuple[range, WgmmaTile]]:
        """For the row counts after `few_row_limit`. cuBLAS takes any that are left.

        cuBLAS is faster for the most rows, unless that costs a gate's kernel or FP8's speed.
        """
        if not self.has_wgmma:
            return []
        if epilogue == "gate" or isinstance(matrix, CudaFloat8Rows) or not allows_cublas:
            most = ANY_ROWS - 1
        else:
            most = MAX_WIDENED_ROWS if matrix.bits else MAX_PLAIN_ROWS
        tiles: list[tuple[range, WgmmaTile]] = []
        start = self.few_row_limit(matrix) + 1
        for rows in WGMMA_ROWS:
            stop = 1 + (min(rows, most) if rows < WGMMA_ROWS[-1] else most)
            if start < stop:
                tile = self.wgmma(matrix, rows, epilogue)
                if tiles and tiles[-1][1] == tile:  # one kernel serves both
                    start = tiles.pop()[0].start
                tiles.append((range(start, stop), tile))
                start = stop
        return tiles

    def wgmma(self, matrix: WeightFormat, rows: int, epilogue: str) -> WgmmaTile:
        def check(tile: WgmmaTile) -> None:
            tile.check(matrix, epilogue, self.shared_bytes(tile.blocks))

        name = f"wgmma/{rows}x{matrix.out_features}x{matrix.in_features}-{matrix.scheme}"
        return self._choose(name, self._wgmma_by_rule(matrix, rows, epilogue), check)

    def _wgmma_by_rule(self, matrix: WeightFormat, rows: int, epilogue: str) -> WgmmaTile:
        """The largest tile that gives most multiprocessors a task.

        Widening takes a warpgroup about as long as it waits for the tensor cores, so a
        multiprocessor needs two.
        """
        if rows == 256 and epilogue == "gate" and not matrix.bits:
            wide = WgmmaTile(128, 3, 1, 2, 2)  # taken if each half of the rows is one full wave
            if 0.9 * self.multiprocessors <= wide.channel_tiles(matrix) <= self.multiprocessors:
                return self.with_most_stages(matrix, wide, epilogue)
        splits = 2 if epilogue == "partial_sums" else 1
        for height, warpgroups in ((256, 2), (128, 2), (128, 1), (64, 2), (64, 1)):
            tile = WgmmaTile(height, warpgroups, 1, 2, 2)
            tasks = rows // height * tile.channel_tiles(matrix) * splits
            suits = tile.widens(matrix) or (height, warpgroups) != (128, 1)
            if suits and (rows == WGMMA_ROWS[-1] or tasks >= 0.7 * self.multiprocessors):
                break
        if tile.rows == 256:
            tile = replace(tile, cluster=2)
        elif tile.widens(matrix) and (tile.warpgroups == 1 or tile.rows == 64):
            paired = replace(tile, blocks=2)
            if paired.shared_bytes(matrix, epilogue) <= self.shared_bytes(paired.blocks):
                tile = paired
        return self.with_most_stages(matrix, tile, epilogue)

    def with_most_stages(self, matrix: WeightFormat, tile: WgmmaTile, epilogue: str) -> WgmmaTile:
        """A stage of quantized weights lasts for four of inputs."""
        widened = ((3, 2), (4, 2), (4, 3), (5, 4), (6, 6), (8, 8))
        even = ((count, count) for count in range(3, 13))
        for inputs, weights in widened if tile.widens(matrix) else even:
            deeper = replace(tile, input_stages=inputs, weight_stages=weights)
            if deeper.shared_bytes(matrix, epilogue) <= self.shared_bytes(deeper.blocks):
                tile = deeper
        return tile

    def linear(self, matrix: WeightFormat, rows: int) -> LinearTile:
        """A tile that was measured for our own integers also suits other formats of their size."""

        def check(tile: LinearTile) -> None:
            tile.check(matrix, self.shared_bytes(), has_clusters=self.capability >= 90)

        shape = f"linear/{rows}x{matrix.out_features}x{matrix.in_features}"
        default = self._linear_by_rule(matrix, rows)
        if not matrix.bits or matrix.scheme in ("int4", "int8"):
            return self._choose(f"{shape}-{matrix.bits or 16}bit", default, check)
        alike = self._entry(f"{shape}-{4 if matrix.bits < 8 else 8}bit")
        default = self._shrunk(matrix, alike) if alike else default
        return self._choose(f"{shape}-{matrix.scheme}", default, check)

    def grouped_routes(
        self, matrix: WeightFormat, num_experts: int, top_k: int
    ) -> list[GroupedRoute]:
        """Routing is uneven, so a tile has room for more than an expert's mean number of pairs.

        Reading MXFP4 weights is too quick to hide the work on empty rows, so their tiles are short.
        """

        def tokens_at(mean_pairs: int, at_least: int = MIN_GROUPED_TOKENS) -> int:
            return max(mean_pairs * num_experts // top_k, at_least)

        mma = {8: 8, 32: tokens_at(16)}  # the most tokens, by a tile's rows
        wgmma = {128: tokens_at(96), 256: ANY_ROWS - 1}
        if not self.has_wgmma:
            mma, wgmma = mma | {64: ANY_ROWS - 1}, {}
        elif isinstance(matrix, CudaMxfp4):
            mma = {8: tokens_at(4, at_least=8), 16: tokens_at(8)}
            wgmma = {64: tokens_at(48)} | wgmma
        bounds = itertools.pairwise([0, *mma.values(), *wgmma.values()])
        return [
            GroupedRoute(range(low + 1, high + 1), rows, uses_wgmma=rows in wgmma)
            for (low, high), rows in zip(bounds, [*mma, *wgmma], strict=True)
            if low < high
        ]

    def grouped_linear(self, matrix: WeightFormat, top_k: int, rows: int) -> LinearTile:
        """`matrix` is one expert's."""

        def check(tile: LinearTile) -> None:
            if tile.rows != rows or tile.splits > 1:
                raise ValueError(f"these experts need {rows} rows and no splits")
            tile.check(matrix, self.shared_bytes(), has_clusters=False)

        name = f"linear/{rows}x{top_k}x{matrix.out_features}x{matrix.in_features}-{matrix.scheme}"
        return self._choose(name, self._grouped_by_rule(matrix, top_k, rows), check)

    def grouped_wgmma(self, matrix: WeightFormat, rows: int, epilogue: str) -> WgmmaTile:
        """`matrix` is one expert's. A cluster halves the inputs' share of L2's bandwidth."""

        def check(tile: WgmmaTile) -> None:
            if tile.rows != rows:
                raise ValueError(f"these experts need {rows} rows")
            tile.check(matrix, epilogue, self.shared_bytes(tile.blocks))

        if rows > 64:
            tile = WgmmaTile(rows, 2, 1, 2, 2, cluster=2 if rows == 256 or matrix.bits else 1)
        else:  # few sums for each channel leave registers for more channels
            warpgroups, fragments = (2, 2) if epilogue == "gate" else (3, 1)
            tile = WgmmaTile(rows, warpgroups, fragments, 2, 2)
        default = self.with_most_stages(matrix, tile, epilogue)
        name = f"wgmma/{rows}x{matrix.out_features}x{matrix.in_features}-{matrix.scheme}-experts"
        return self._choose(name, default, check)

    def _grouped_by_rule(self, matrix: WeightFormat, top_k: int, rows: int) -> LinearTile:
        """Blocks are short, so several share a multiprocessor, and one's loads cover another's
        start and end. The thinnest tiles spread a single token's experts over the whole machine.
        """
        is_wide = top_k * matrix.out_features >= 2 * 64 * self.multiprocessors
        if rows == 16 and is_wide:
            options = [LinearTile(rows, 128, 256, 4, 4, 2, blocks=2)]
        elif rows == 16:
            options = [LinearTile(rows, 64, 256, 4, 2, 2, blocks=3)]
        elif rows > 8 and matrix.bits:
            options = [LinearTile(rows, 32 * n, 256, 3, n, 2, blocks=2) for n in (4, 2, 1)]
        elif rows > 32:
            options = [LinearTile(rows, 128, 64, 4, 4, 1, blocks=2)]
        elif rows > 8:
            options = [LinearTile(rows, 64, 128, 3, 2, 2, blocks=3)]
        elif not matrix.bits and matrix.in_features < 1024:
            options = [LinearTile(rows, 32, 128, 4, 1, 4, blocks=4)]
        elif not matrix.bits:
            options = [LinearTile(rows, 32, 256, 3, 1, 8, blocks=3)]
        elif is_wide:
            options = [LinearTile(rows, 64, 256, 5, 2, 2, blocks=3)]
        else:
            options = [LinearTile(rows, 32, 512, 4, 1, 4, blocks=3)]
        tiles = [self._shrunk(matrix, tile) for tile in options]
        return next((t for t in tiles if t.shared_bytes(matrix) <= self.shared_bytes()), tiles[-1])

    def _linear_by_rule(self, matrix: WeightFormat, rows: int) -> LinearTile:
        """Every block reads all the rows, so more rows need fewer and wider blocks.

        Where there are no more blocks than multiprocessors, each takes a whole one's shared
        memory, because one that got two would hold up the rest. A router has too few channels to
        keep the machine busy, so its blocks divide the rows.
        """
        if matrix.out_features <= MAX_ROUTER_CHANNELS and not matrix.bits:
            rows = ROW_TILES[0]
        is_narrow = matrix.out_features <= 64 * self.multiprocessors and not matrix.bits
        if rows <= (32 if is_narrow else 8):
            tile = self._thin_tile(matrix, rows)
        else:
            tile = self._wide_tile(matrix, rows)
        return self._shrunk(matrix, tile, min_stages=3)

    def _shrunk(self, matrix: WeightFormat, tile: LinearTile, min_stages: int = 2) -> LinearTile:
        """Until it fits shared memory."""

        def fits(stages: int, blocks: int = 1) -> bool:
            return replace(tile, stages=stages).shared_bytes(matrix) <= self.shared_bytes(blocks)

        while tile.depth > 256 and (tile.depth > matrix.in_features or not fits(min_stages)):
            tile = replace(tile, depth=tile.depth // 2)
        while tile.stages > 2 and not fits(tile.stages, tile.blocks):
            tile = replace(tile, stages=tile.stages - 1)
        return tile

    def _splits(self, matrix: WeightFormat, channels: int) -> int:
        """Two, if tiles of this many channels would leave half the machine idle."""
        is_idle = 2 * matrix.out_features <= channels * self.multiprocessors
        return 2 if is_idle and self.capability >= 90 and matrix.in_features >= 1024 else 1

    def _thin_tile(self, matrix: WeightFormat, rows: int) -> LinearTile:
        splits = self._splits(matrix, 32)
        waves = matrix.out_features * splits / 32 / self.multiprocessors
        if waves <= 1:
            depth = 1024 if matrix.bits else 512 if rows <= 8 else 256
            return LinearTile(rows, 32, depth, 8, 1, 8, splits)
        if 2 < waves <= 3 and not matrix.bits and self.capability >= 90:
            return LinearTile(rows, 32, 256, 3, 1, 8, blocks=3)  # all blocks run at once
        depth = 512 if matrix.bits else 256
        return LinearTile(
            rows, 32, depth, 5, 1, 8, blocks=3 if matrix.bits == 4 and waves > 2 else 2
        )

    def _wide_tile(self, matrix: WeightFormat, rows: int) -> LinearTile:
        splits = self._splits(matrix, 64)
        share = math.ceil(matrix.out_features * splits / self.multiprocessors / 32)
        wanted = math.ceil(share / math.ceil(share / 8))  # up to 8 warps across, in even waves
        # The widest tiles, which a vocabulary takes, have room for enough stages only if shallow.
        depth = 256 if matrix.bits else 64 if rows > 32 and share > 16 else 128
        for across in range(wanted, 0, -1):
            along = 4 if across <= 3 else 2 if across == 4 else 1
            tile = LinearTile(rows, 32 * across, depth, 6, across, along, splits)
            if replace(tile, stages=2).shared_bytes(matrix) <= self.shared_bytes():
                break
        return tile
