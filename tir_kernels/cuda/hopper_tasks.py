"""What a many-row GEMM computes, and how its blocks share the work."""

from dataclasses import dataclass
from typing import Any, Literal

from tvm.script import tirx as T
from tvm.tirx import Expr

from tir_kernels.activations import Gating
from tir_kernels.cuda.norm import float8_width
from tir_kernels.formats import WeightFormat
from tir_kernels.formats.float8 import CudaFloat8Rows
from tir_kernels.knobs import MAX_SPLITS, WgmmaTile

BAND_ROWS = 2048
"""Tasks go through all the channels for this many rows, which meanwhile stay in L2."""
MIN_SPLIT_DEPTH = 1024
HEIGHT_STEP = 16  # each block of a cluster copies a multiple of 8 rows


@dataclass(frozen=True, kw_only=True)
class ManyRowGemm:
    """A GEMM and what is fused with it.

    `partial_sums` gives `[rows, splits, channels]` in float32, for the next kernel to add up. The
    caller chooses the splits of K by that shape.
    """

    matrix: WeightFormat
    epilogue: Literal["store", "store_float32", "partial_sums", "gate"]
    has_bias: bool = False
    has_update: bool = False  # to add, as a bias that differs by token
    activation: Gating = ""  # for `gate`

    @property
    def is_float8(self) -> bool:
        """Whether the inputs are FP8 too, with a scale for each token."""
        return isinstance(self.matrix, CudaFloat8Rows)

    @property
    def input_row(self) -> tuple[int, str]:
        """Its width and dtype."""
        if self.is_float8:
            return float8_width(self.matrix.in_features), "uint8"
        return self.matrix.in_features, self.matrix.dtype

    @property
    def is_gated(self) -> bool:
        return self.epilogue == "gate"

    @property
    def channels_per_output(self) -> int:
        return 2 if self.is_gated else 1

    @property
    def out_width(self) -> int:
        return self.matrix.out_features // self.channels_per_output

    @property
    def out_dtype(self) -> str:
        return self.matrix.dtype if self.epilogue in ("store", "gate") else "float32"

    def out_shape(self, rows: Expr, splits: Expr | None) -> tuple[Expr, ...]:
        return (rows, self.out_width) if splits is None else (rows, splits, self.out_width)


def choose_splits(matrix: WeightFormat, tile: WgmmaTile, rows: Expr, multiprocessors: int) -> Expr:
    """As many as still leave every task a block of its own."""
    tiles = T.ceildiv(rows, tile.rows) * tile.channel_tiles(matrix) * tile.cluster
    most = min(MAX_SPLITS, matrix.in_features // MIN_SPLIT_DEPTH)
    return T.max(T.min(multiprocessors * tile.blocks // T.max(tiles, 1), most), 1)


@dataclass(frozen=True, kw_only=True)
class Task:
    """A tile, over some steps of K."""

    first_token: Expr
    end_token: Expr
    first_out: Expr  # column of the results
    split: Expr
    first_step: Expr
    end_step: Expr


@T.meta_class
class Tasks:
    """A cluster's blocks take neighbouring tiles of channels, for the same tokens.

    The rows are spread evenly over their tiles. TMA is slow to fill in rows that do not exist.
    """

    def __init__(
        self,
        gemm: ManyRowGemm,
        tile: WgmmaTile,
        rows: Expr,
        splits: Expr | None,
        multiprocessors: int,
    ) -> None:
        self.gemm = gemm
        self.tile = tile
        self.splits = T.int32(1 if splits is None else splits)
        self.rows = T.int32(rows)
        self.row_tiles = T.truncdiv(self.rows + (tile.rows - 1), tile.rows)
        step = HEIGHT_STEP * T.max(self.row_tiles, 1)
        self.height = T.truncdiv(self.rows + step - 1, step) * HEIGHT_STEP
        self.channel_tiles = tile.channel_tiles(gemm.matrix)
        self.count = self.row_tiles * self.channel_tiles * self.splits
        self.num_clusters = T.min(self.count, multiprocessors * tile.blocks // tile.cluster)

    def place(self, block: Expr) -> None:
        self.cluster = block // self.tile.cluster
        self.rank = block % self.tile.cluster
        self.height = T.Bind(self.height)

    def own(self) -> Any:
        """A loop over the numbers of this block's tasks."""
        return T.serial(self.cluster, self.count, step=self.num_clusters)

    def locate(self, number: Expr) -> Task:
        tile = self.tile
        band_tiles = BAND_ROWS // tile.rows
        tile_number, split = divide(number, self.splits)
        band, in_band = divide(tile_number, band_tiles * self.channel_tiles)
        own_tiles = T.min(self.row_tiles - band * band_tiles, band_tiles)
        channel_tile, row_tile = divide(in_band, own_tiles)
        steps = tile.num_steps(self.gemm.matrix)
        outputs = tile.channels // self.gemm.channels_per_output
        first_token = T.Bind((band * band_tiles + row_tile) * self.height)
        return Task(
            first_token=first_token,
            end_token=T.Bind(T.min(first_token + self.height, self.rows)),
            first_out=T.Bind((channel_tile * tile.cluster + self.rank) * outputs),
            split=split,
            first_step=T.Bind(T.truncdiv(split * steps, self.splits)),
            end_step=T.Bind(T.truncdiv((split + 1) * steps, self.splits)),
        )


def divide(number: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """In registers, where TVM's simplifier leaves the results alone."""
    results = T.alloc_local((2,), "int32")
    T.buffer_store(results, T.truncdiv(number, divisor), [0])
    T.buffer_store(results, number - results[0] * divisor, [1])
    return results[0], results[1]
