"""The epilogues of a many-row GEMM.

Of each fragment a thread has two channels, 8 apart, and of each 8 tokens two neighbours. For a gate
the two channels are a gate and its up.
"""

import math

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.activations import Arithmetic, gated
from tir_kernels.cuda import ptx
from tir_kernels.cuda.hopper import WARPGROUP
from tir_kernels.cuda.hopper_tasks import ManyRowGemm, Task
from tir_kernels.cuda.mxfp4 import sum_factor
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.cuda.unpack import row_scale
from tir_kernels.formats import CudaMxfp4
from tir_kernels.formats.float8 import CudaFloat8Rows
from tir_kernels.knobs import FRAGMENT, STAGED_ROWS, WgmmaTile

_ARITHMETIC = Arithmetic(exp=lambda x: ptx.exp2(x * math.log2(math.e)), divide=T.cuda.fdividef)


@T.meta_class
class Results:
    """Scales a warpgroup's sums, adds what there is to add, and stores them."""

    def __init__(
        self, gemm: ManyRowGemm, tile: WgmmaTile, pool: T.SMEMPool, thread: Expr, out: Buffer
    ) -> None:
        self.gemm = gemm
        self.tile = tile
        self.out = out
        self.out_width = int(out.ty.shape[-1])
        self.warpgroup, self.member = thread // WARPGROUP, thread % WARPGROUP
        self.lane = thread % 32
        self.fragment_width = FRAGMENT // gemm.channels_per_output
        self.width = tile.fragments * self.fragment_width  # of a warpgroup's results
        self.biases, self.channel_scales = (
            T.alloc_local((tile.fragments, 2), "float32") for _ in range(2)
        )
        self.scale_turns = math.ceil(tile.rows / WARPGROUP)
        self.fetched_scales = T.alloc_local((self.scale_turns,), "float32")
        if gemm.is_float8:
            shape: tuple[int, ...] = (tile.warpgroups, self.scale_turns * WARPGROUP)
            self.token_scales = pool.alloc(shape, "float32", align=16)
        if gemm.out_dtype != "float32":
            shape = (tile.warpgroups, 2, STAGED_ROWS, self.width + CHUNK)
            self.staged = pool.alloc(shape, "uint16", align=16)

    def _sync(self) -> Expr:
        return T.cuda.warpgroup_sync(1 + self.warpgroup)

    def _warp_column(self, fragment: Expr) -> Expr:
        """The first of a warp's results, among its warpgroup's."""
        return fragment * self.fragment_width + self.member // 32 * (self.fragment_width // 4)

    def _column(self, task: Task, fragment: Expr) -> Expr:
        """Of the thread's first result in a fragment."""
        first = task.first_out + self.warpgroup * self.width
        return first + self._warp_column(fragment) + self.lane // 4

    def _channel(self, task: Task, fragment: Expr, side: Expr) -> Expr:
        span = self.gemm.out_width if self.gemm.is_gated else 8
        return T.min(self._column(task, fragment) + side * span, self.gemm.matrix.out_features - 1)

    def out_column(self, task: Task, channel: Expr) -> Expr:
        return channel

    def _row(self, eighth: Expr, neighbour: Expr) -> Expr:
        """In the tile."""
        return 8 * eighth + 2 * (self.lane % 4) + neighbour

    @T.inline
    def prepare(self, task: Task, weight: Buffer, bias: Buffer, x_scales: Buffer) -> None:
        """Starts the loads whose results `store` needs."""
        for i in T.unroll(2 * self.tile.fragments):
            channel = T.meta_var(self._channel(task, i // 2, i % 2))
            if self.gemm.has_bias:
                self.biases[i // 2, i % 2] = T.Select(task.split == 0, bias[channel], 0.0)
            if isinstance(self.gemm.matrix, CudaFloat8Rows):
                self.channel_scales[i // 2, i % 2] = row_scale(self.gemm.matrix, weight, channel)
        if self.gemm.is_float8:
            for turn in T.unroll(self.scale_turns):
                token = T.meta_var(task.first_token + turn * WARPGROUP + self.member)
                self.fetched_scales[turn] = x_scales[T.min(token, task.end_token - 1)]

    def _value(self, task: Task, sums: Buffer, update: Buffer, place: list[Expr]) -> Expr:
        fragment, eighth, side, neighbour = place
        value = sums[fragment, 4 * eighth + 2 * side + neighbour]
        row = self._row(eighth, neighbour)
        if self.gemm.is_float8:
            value *= self.channel_scales[fragment, side] * self.token_scales[self.warpgroup, row]
        if isinstance(self.gemm.matrix, CudaMxfp4):
            value *= sum_factor(self.gemm.matrix)
        if self.gemm.has_bias:
            value += self.biases[fragment, side]
        if self.gemm.has_update:
            token = T.int64(T.min(task.first_token + row, task.end_token - 1))
            own = T.float32(update[token, self._channel(task, fragment, side)])
            value += T.Select(task.split == 0, own, T.float32(0))
        return T.Bind(value)

    @T.inline
    def _store_float32(self, task: Task, sums: Buffer, update: Buffer) -> None:
        """The 8 lanes that have a token fill a sector of memory, so these go straight out."""
        splits = T.meta_var([task.split] if self.gemm.epilogue == "partial_sums" else [])
        for row in T.unroll(self.tile.rows // 4):
            token: T.let = task.first_token + self._row(row // 2, row % 2)
            for i in T.unroll(2 * self.tile.fragments):
                channel: T.let = self._column(task, i // 2) + i % 2 * 8
                value = T.meta_var(
                    self._value(task, sums, update, [i // 2, row // 2, i % 2, row % 2])
                )
                place = T.meta_var(self.out_column(task, channel))
                if T.And(token < task.end_token, place < self.out_width):
                    self.out[T.int64(token), *splits, place] = value

    def _stage(self, task: Task, sums: Buffer, update: Buffer, batch: Expr, fragment: Expr) -> None:
        """`stmatrix` transposes, so that a token's results lie side by side."""

        def result(eighth: Expr, side: int, neighbour: int) -> Expr:
            value = self._value(task, sums, update, [fragment, eighth, side, neighbour])
            if not self.gemm.is_gated:
                return value
            up = self._value(task, sums, update, [fragment, eighth, 1, neighbour])
            return gated(self.gemm.activation, value, up, _ARITHMETIC)

        for side in range(2 // self.gemm.channels_per_output):
            pairs = [
                ptx.pack(self.gemm.out_dtype, *(result(4 * batch + i, side, n) for n in range(2)))
                for i in range(4)
            ]
            place = [self.warpgroup, batch % 2, self.lane, self._warp_column(fragment) + 8 * side]
            instruction = T.ptx["stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"]
            T.evaluate(instruction(self.staged.ptr_to(place), *pairs))

    @T.inline
    def _store_16_bits(self, task: Task, sums: Buffer, update: Buffer) -> None:
        chunks = T.meta_var(self.width // CHUNK)
        self._sync()  # the last task's results have been read
        for batch in T.unroll(self.tile.rows // STAGED_ROWS):
            first: T.let = task.first_token + batch * STAGED_ROWS
            if first < task.end_token:
                for fragment in T.unroll(self.tile.fragments):
                    self._stage(task, sums, update, batch, fragment)
                self._sync()
                for turn in T.unroll(STAGED_ROWS * chunks // WARPGROUP):
                    piece = T.meta_var(turn * WARPGROUP + self.member)
                    row, column = T.meta_var((piece // chunks, piece % chunks * CHUNK))
                    place = T.meta_var([self.warpgroup, batch % 2, row, column])
                    words = T.meta_var(ptx.load("shared", self.staged.ptr_to(place), 4))
                    channel: T.let = task.first_out + self.warpgroup * self.width + column
                    own = T.meta_var(self.out_column(task, channel))
                    if T.And(first + row < task.end_token, own < self.out_width):
                        ptx.store("global", self.out.ptr_to([T.int64(first + row), own]), words)

    @T.inline
    def store(self, task: Task, sums: Buffer, update: Buffer) -> None:
        if self.gemm.is_float8:
            self._sync()
            for turn in T.unroll(self.scale_turns):
                self.token_scales[self.warpgroup, turn * WARPGROUP + self.member] = (
                    self.fetched_scales[turn]
                )
            self._sync()
        if self.gemm.out_dtype == "float32":
            self._store_float32(task, sums, update)
        else:
            self._store_16_bits(task, sums, update)
