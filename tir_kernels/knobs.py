"""The sizes that a kernel's speed depends on and its results do not, and which of them can work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tir_kernels.formats import CudaMxfp4, WeightFormat
from tir_kernels.formats.float8 import CudaFloat8Rows, CudaQuantized
from tir_kernels.formats.grouped import GROUP, CudaIntegers
from tir_kernels.formats.plain import PANEL
from tir_kernels.layout import RUN, AttentionSpec

ANY_ROWS = 2**31
WARP_ROWS = 16  # the height of an mma
FRAGMENT = 64  # and of a wgmma
STAGED_ROWS = 32  # tokens whose results a many-row GEMM passes through shared memory at a time
MAX_SPLITS = 4  # of a many-row GEMM's K
WIDENED_DEPTH = CudaIntegers.block_inputs  # of a many-row GEMM's stage of quantized weights


def row_units(spec: AttentionSpec, dims: int) -> int:
    """The 16-bit units that this many dims of a key or value take."""
    return dims // 2 if spec.layout.fp8 else dims


def padding(units: int) -> int:
    """After a row of keys in shared memory. A padded row is never a multiple of 64 units."""
    return 0 if units % 64 == 0 else 24 if units % 64 == 56 else 8


def panel_rows(matrix: WeightFormat) -> int:
    """The channels that a CUDA format stores together, and that a GEMM copies as one row."""
    return matrix.panel if isinstance(matrix, CudaMxfp4) else 1


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise ValueError(rule)


@dataclass(frozen=True)
class Splitting:
    """How the planner divides decode attention's keys."""

    num_tasks: int  # (worker, KV head) pairs that keep the whole machine busy
    min_keys: int  # a context this short takes one pass
    wave_keys: int  # with more for each task, a batch gets further waves of tasks
    item_keys: int  # starting and ending a sequence takes as long as this many keys

    def check(self) -> None:
        require(min(self.num_tasks, self.min_keys, self.wave_keys) > 0, "all must be positive")


@dataclass(frozen=True)
class CpuTile:
    """The float32 sums that stay in registers."""

    width: int
    rows: int

    def __post_init__(self) -> None:
        require(self.width in (PANEL, 2 * PANEL), f"width must be {PANEL} or {2 * PANEL}")
        require(1 <= self.rows <= 16, "rows must be from 1 to 16")


@dataclass(frozen=True)
class Tile:
    """The shape of a CUDA attention block."""

    warps: int
    keys: int  # per pipeline stage
    stages: int

    def __post_init__(self) -> None:
        require(self.warps in (2, 4, 8, 12), "warps must be 2, 4, 8 or 12")
        require(self.keys in (16, 32, 64, 128), "keys must be 16, 32, 64 or 128")
        require(2 <= self.stages <= 8, "stages must be from 2 to 8")

    def shared_bytes(self, spec: AttentionSpec) -> int:
        rows = [row_units(spec, dims) for dims in (spec.head_dim, spec.value_dim)]
        stages = 2 * self.stages * self.keys * sum(units + padding(units) for units in rows)
        results = 4 * self.warps * WARP_ROWS * (spec.value_dim + 8)
        return max(stages, results)

    def check(self, spec: AttentionSpec, shared_bytes: int) -> None:
        require(self.warps * WARP_ROWS >= spec.group, "its warps cannot hold a group of heads")
        require(32 * self.warps * RUN % self.keys == 0, "its threads cannot share out its keys")
        require(self.shared_bytes(spec) <= shared_bytes, "it needs too much shared memory")


@dataclass(frozen=True)
class LinearTile:
    """The shape of a few-row GEMM's block. Tuning files have these names."""

    rows: int  # M: tokens
    channels: int  # N: output features
    depth: int  # K: input features in a pipeline stage
    stages: int
    channel_warps: int
    depth_warps: int
    splits: int = 1  # split-K, over the blocks of a cluster
    blocks: int = 1  # that a multiprocessor's registers must hold

    def __post_init__(self) -> None:
        require(self.rows in range(8, 129, 8), "rows must be a multiple of 8 up to 128")
        require(self.rows <= self.threads <= 1024, "it needs a thread a row, and at most 1,024")
        require(
            self.channels > 0 and self.channels % math.lcm(32, 16 * self.channel_warps) == 0,
            "channels must be a multiple of 32, and of 16 for each channel warp",
        )
        require(
            self.depth > 0 and self.depth % (GROUP * math.lcm(2, self.depth_warps)) == 0,
            f"depth must be a multiple of {2 * GROUP}, and of {GROUP} for each depth warp",
        )
        require(2 <= self.stages <= 16, "stages must be from 2 to 16")
        require(1 <= self.splits <= 8, "splits must be from 1 to 8")
        require(0 < self.blocks * self.threads <= 1536, "blocks must have up to 1,536 threads")

    @property
    def threads(self) -> int:
        return 32 * self.channel_warps * self.depth_warps

    @property
    def pairs(self) -> int:
        return self.channels // 2

    @property
    def results_shape(self) -> tuple[int, int, int]:
        return self.depth_warps, self.rows, self.channels + 4

    def step_units(self, matrix: WeightFormat) -> int:
        """The 16-bit units of one stored row in a stage."""
        if isinstance(matrix, CudaQuantized | CudaMxfp4):
            return self.depth // matrix.block_inputs * matrix.block_units
        return self.depth

    def weights_shape(self, matrix: WeightFormat) -> tuple[int, int]:
        """Of a stage. An odd number of groups avoids bank conflicts between channels."""
        units = self.step_units(matrix)
        if isinstance(matrix, CudaQuantized):
            group = GROUP // matrix.fields
            units = (math.ceil(units / group) | 1) * group
        return self.channels // panel_rows(matrix), units

    def shared_bytes(self, matrix: WeightFormat) -> int:
        stage = 2 * (math.prod(self.weights_shape(matrix)) + self.rows * self.depth)
        return max(self.stages * stage, 4 * math.prod(self.results_shape)) + 4 * self.rows

    def check(self, matrix: WeightFormat, shared_bytes: int, has_clusters: bool) -> None:
        if isinstance(matrix, CudaQuantized):
            step = matrix.block_inputs
            require(self.depth % step == 0, f"quantized weights need a depth in steps of {step}")
        require(has_clusters or self.splits == 1, "splits need sm_90 or later")
        require(self.shared_bytes(matrix) <= shared_bytes, "it needs too much shared memory")


@dataclass(frozen=True)
class WgmmaTile:
    """The shape of a many-row GEMM's block, on sm_90a."""

    rows: int  # tokens
    warpgroups: int
    fragments: int  # of 64 channels, for each warpgroup
    weight_stages: int
    input_stages: int
    cluster: int = 1  # blocks that share their reads of the inputs
    blocks: int = 1  # on a multiprocessor

    def __post_init__(self) -> None:
        require(self.rows in (64, 128, 256), "rows must be 64, 128 or 256")
        require(0 < self.channels <= 256, "it must have from 1 to 4 fragments in all")
        require(self.rows * self.fragments <= 256, "its sums do not fit a thread's registers")
        stages = self.weight_stages, self.input_stages
        require(all(2 <= count <= 16 for count in stages), "stages must be from 2 to 16")
        require(self.cluster in (1, 2), "cluster must be 1 or 2")
        require(self.blocks in (1, 2), "blocks must be 1 or 2")

    @property
    def channels(self) -> int:
        return FRAGMENT * self.fragments * self.warpgroups

    def channel_tiles(self, matrix: WeightFormat) -> int:
        """Each is a whole cluster's."""
        return math.ceil(matrix.out_features / (self.channels * self.cluster))

    @staticmethod
    def widens(matrix: WeightFormat) -> bool:
        """Whether the weights pass through registers."""
        return isinstance(matrix, CudaIntegers | CudaMxfp4)

    def instruction_rows(self, matrix: WeightFormat) -> Sequence[int]:
        """A large tile that is not full takes smaller instructions. Each size costs code."""
        if self.rows < 256:
            return [self.rows]
        return range(256, 128, -64 if self.widens(matrix) else -32)[::-1]

    def moves_registers(self, matrix: WeightFormat) -> bool:
        """Whether the multiplying warps need more than an even share of them."""
        is_large = self.rows * self.fragments > 192 or self.fragments > 1
        return self.warpgroups > 1 and self.widens(matrix) and is_large and self.blocks == 1

    def num_steps(self, matrix: WeightFormat) -> int:
        if self.widens(matrix):
            return math.ceil(matrix.in_features / WIDENED_DEPTH)
        return math.ceil(matrix.in_features / (128 if isinstance(matrix, CudaFloat8Rows) else 64))

    def weights_shape(self, matrix: WeightFormat) -> tuple[int, int]:
        """Of a stage. An odd number of 16 bytes avoids bank conflicts between channels."""
        if isinstance(matrix, CudaMxfp4):
            blocks = WIDENED_DEPTH // matrix.block_inputs
            return self.channels // matrix.panel, blocks * matrix.block_units
        return self.channels, matrix.block_units | 8 if isinstance(matrix, CudaIntegers) else 64

    def shared_bytes(self, matrix: WeightFormat, epilogue: str) -> int:
        weights = 2 * self.weight_stages * math.prod(self.weights_shape(matrix))
        inputs = 128 * self.input_stages * self.rows
        staged_width = {"gate": self.channels // 2, "partial_sums": 0}.get(epilogue, self.channels)
        staged = 4 * STAGED_ROWS * (staged_width + 8 * self.warpgroups)
        scales_and_barriers = 1024 * (self.warpgroups + 2)
        return weights + inputs + staged + scales_and_barriers

    def check(self, matrix: WeightFormat, epilogue: str, shared_bytes: int) -> None:
        require(
            self.shared_bytes(matrix, epilogue) <= shared_bytes, "it needs too much shared memory"
        )
