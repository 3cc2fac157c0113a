"""The main loop of a few-row GEMM: a block's tile, its stages and a warp's sums."""

import math
from collections.abc import Callable

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cuda import ptx
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.cuda.unpack import Row, row_scale
from tir_kernels.formats import WeightFormat
from tir_kernels.formats.float8 import HALF_FACTOR, CudaFloat8Rows, CudaQuantized
from tir_kernels.formats.grouped import GROUP
from tir_kernels.knobs import LinearTile, panel_rows


def num_tiles(matrix: WeightFormat, tile: LinearTile, span: int) -> int:
    """Along the channels."""
    return math.ceil(math.ceil(matrix.out_features / (2 * span)) * span / tile.pairs)


@T.meta_class
class Block:
    """One block's tile. It has the first channel of each of its pairs, and then the second."""

    def __init__(
        self,
        matrix: WeightFormat,
        tile: LinearTile,
        span: int,
        number: Expr,
        thread: Expr,
        x: Buffer,
    ) -> None:
        self.matrix, self.tile, self.span, self.thread, self.x = matrix, tile, span, thread, x
        row_tiles = T.int32(T.ceildiv(x.ty.shape[0], tile.rows))
        self.split = T.Bind(number % tile.splits)
        self.first_token = T.Bind(T.truncmod(number // tile.splits, row_tiles) * tile.rows)
        # The remainder changes nothing. Without a bound, TVM's simplifier can overflow an int32.
        channel_tile = T.truncdiv(number // tile.splits, row_tiles) % num_tiles(matrix, tile, span)
        self.first_pair = T.Bind(channel_tile * tile.pairs)
        self.num_tokens = T.Bind(T.min(T.int32(x.ty.shape[0]) - self.first_token, tile.rows))
        steps = math.ceil(matrix.in_features / tile.depth)
        self.first_step = T.Bind(self.split * steps // tile.splits)
        self.num_steps = T.Bind((self.split + 1) * steps // tile.splits - self.first_step)
        self.zero = T.Bind(ptx.hidden_zero())

    def channel(self, pair: Expr, side: Expr) -> Expr:
        pair += self.first_pair
        return pair // self.span * 2 * self.span + side * self.span + pair % self.span

    def clamp(self, channel: Expr) -> Expr:
        return T.min(channel, self.matrix.out_features - 1)

    def weight_row(self, row: Expr) -> Expr:
        """For a row of the tile."""
        return self.clamp(self.channel(row % self.tile.pairs, row // self.tile.pairs))

    def has_pair(self, pair: Expr, first_channel: Expr) -> Expr:
        last_pair = math.ceil(self.matrix.out_features / (2 * self.span)) * self.span
        return T.And(self.first_pair + pair < last_pair, first_channel < self.matrix.out_features)

    def input_row(self, row: Expr) -> Expr:
        """For a token of the tile."""
        return self.first_token + row

    def swizzle(self, row: Expr, chunk: Expr) -> Expr:
        """Rows of 16-bit values reorder each 8 of their chunks, which avoids bank conflicts."""
        return chunk // 8 * 8 + (chunk % 8 ^ (row % 2 * 4 + row // 2 % 4))

    def sync_splits(self) -> None:
        if self.tile.splits == 1:
            T.evaluate(T.cuda.cta_sync())
        else:
            T.evaluate(T.ptx["barrier.cluster.arrive.aligned"]())
            T.evaluate(T.ptx["barrier.cluster.wait.aligned"]())


@T.meta_class
class Stream:
    """Copies a matrix into `stages`, `units` of each row a step. Past its depth come zeros.

    With quantized weights, instructions are as scarce as bandwidth. So threads fill a stage in its
    own order, and work out only once where each of their chunks comes from.
    """

    def __init__(
        self,
        block: Block,
        stages: Buffer,
        source: Buffer,
        units: int,
        source_row: Callable[[Expr], Expr],
        is_padded: bool = False,
    ) -> None:
        self.block, self.stages, self.source, self.units = block, stages, source, units
        self.length, self.is_padded = int(source.ty.shape[1]), is_padded
        self.chunks = int(stages.ty.shape[2]) // CHUNK
        self.turns = math.ceil(int(stages.ty.shape[1]) * self.chunks / block.tile.threads)
        self.offsets = T.alloc_local((self.turns,), "uint32")  # in chunks
        for turn in range(self.turns):
            row, column = self._origin(turn)
            offset = source_row(row) * (self.length // CHUNK) + column
            T.buffer_store(self.offsets, T.uint32(offset), [turn])

    def _origin(self, turn: Expr) -> tuple[Expr, Expr]:
        """The row and chunk of a step that a thread copies. Padding repeats a row's last chunk."""
        chunk = turn * self.block.tile.threads + self.block.thread
        row, column = chunk // self.chunks, chunk % self.chunks
        last = self.units // CHUNK - 1
        return row, T.min(column, last) if self.is_padded else self.block.swizzle(row, column)

    def _size(self, turn: Expr, start: Expr) -> list[Expr]:
        is_inside = start + self._origin(turn)[1] * CHUNK < self.length
        return [T.uint32(T.Select(is_inside, 16, 0))] if self.length % self.units else []

    @T.inline
    def fetch(self, stage: Expr, step: Expr, rows: Expr, read_once: bool) -> None:
        block = T.meta_var(self.block)
        if step < block.num_steps:
            start: T.let = (block.first_step + step) * self.units
            own = T.meta_var(self.stages.ptr_to([stage, 0, block.thread * CHUNK]))
            to: T.let = T.cuda.cvta_generic_to_shared(own) ^ block.zero
            base: T.let = ptx.as_integer(self.source.ptr_to([0, start]))
            for turn in T.unroll(self.turns):
                if turn * block.tile.threads + block.thread < rows * self.chunks:
                    ptx.copy(
                        to + T.uint32(16 * turn * block.tile.threads),
                        T.reinterpret("handle", base + T.uint64(self.offsets[turn]) * T.uint64(16)),
                        *self._size(turn, start),
                        read_once=read_once,
                        run=128 if self.is_padded else 256,  # quantized steps are not aligned
                    )


@T.meta_class
class Stages:
    """Streams weights and inputs into shared memory."""

    def __init__(self, block: Block, pool: T.SMEMPool, weight: Buffer) -> None:
        matrix, tile = block.matrix, block.tile
        self.block, self.tile = block, tile
        self.weights = pool.alloc((tile.stages, *tile.weights_shape(matrix)), "uint16", align=128)
        self.inputs = pool.alloc((tile.stages, tile.rows, tile.depth), "uint16", align=128)
        panel = panel_rows(matrix)
        self.weight_stream = Stream(
            block,
            self.weights,
            weight.view(matrix.shape[0], math.prod(matrix.shape[1:])),
            tile.step_units(matrix),
            lambda row: block.weight_row(row * panel) // panel,
            is_padded=bool(matrix.bits),
        )
        self.input_stream = Stream(block, self.inputs, block.x, tile.depth, block.input_row)
        self.current = T.alloc_local((1,), "int32")  # counted, since a remainder costs much more

    def address(self, stages: Buffer, row: Expr, chunk: Expr) -> Expr:
        """Of 16-bit values in the current stage."""
        return stages.ptr_to([self.current[0], row, self.block.swizzle(row, chunk) * CHUNK])

    def _fetch_weights(self, stage: Expr, step: Expr) -> None:
        self.weight_stream.fetch(stage, step, self.weights.ty.shape[1], read_once=True)

    def _fetch_inputs(self, stage: Expr, step: Expr) -> None:
        """Rows past the end keep whatever was there, which reaches only their own results."""
        self.input_stream.fetch(stage, step, self.block.num_tokens, read_once=False)
        T.evaluate(T.ptx.cp.async_.commit_group())

    @T.inline
    def start(self, before_waiting: Callable[[], None] = lambda: None) -> None:
        self.current[0] = self.tile.stages - 1
        for step in range(self.tile.stages - 1):
            self._fetch_weights(step, step)
        before_waiting()
        ptx.wait_for_earlier_kernels()
        for step in range(self.tile.stages - 1):
            self._fetch_inputs(step, step)

    @T.inline
    def advance(self, step: Expr) -> None:
        """Waits for a step's data, and refills the stage that the step before it left."""
        last = T.meta_var(self.tile.stages - 1)
        T.ptx.cp.async_.wait_group(last - 1)
        T.cuda.cta_sync()
        self._fetch_weights(self.current[0], step + last)
        self._fetch_inputs(self.current[0], step + last)
        self.current[0] = T.Select(self.current[0] == last, 0, self.current[0] + 1)


@T.meta_class
class Warp:
    """A warp's sums.

    With `CudaQuantized` weights a lane takes 8 adjacent inputs of each group, of weights and rows
    alike. `mma` numbers them otherwise, but a dot product is the same in any order.
    """

    def __init__(self, block: Block) -> None:
        tile, warp = block.tile, block.thread // 32
        self.block, self.matrix, self.tile = block, block.matrix, tile
        self.lane = block.thread % 32
        self.line, self.quad = self.lane // 4, self.lane % 4
        self.fragments = tile.channels // 16 // tile.channel_warps
        self.groups = tile.depth // GROUP // tile.depth_warps
        self.depth_warp = warp // tile.channel_warps
        self.first_channel = warp % tile.channel_warps * self.fragments * 16
        self.sums = T.alloc_local((self.fragments, tile.rows // 8, 4), "float32")
        self.weights = T.alloc_local((self.fragments, 2, 4), "uint32")  # for two mma a group
        self.row_scales = T.alloc_local((self.fragments, 2), "float32")

    def _channel(self, fragment: Expr, half: Expr) -> Expr:
        """In the tile."""
        return self.first_channel + 16 * fragment + 8 * half + self.line

    def _load_weights(self, stages: Stages, fragment: Expr, group: Expr) -> None:
        first = self.first_channel + 16 * fragment
        for half in range(2):
            if isinstance(self.matrix, CudaQuantized):
                index = [stages.current[0], self._channel(fragment, half)]
                row = Row(self.matrix, "shared", stages.weights, index)
                for i, pair in enumerate(row.chunk(group, self.quad)):
                    T.buffer_store(self.weights, pair, [fragment, i // 2, i % 2 * 2 + half])
            else:
                chunk = group * (GROUP // CHUNK) + 2 * half + self.lane // 16
                address = stages.address(stages.weights, first + self.lane % 16, chunk)
                for i, pair in enumerate(ptx.load_matrices(address, 4)):
                    T.buffer_store(self.weights, pair, [fragment, half, i])

    def _load_inputs(self, stages: Stages, tokens: Expr, group: Expr) -> list[Expr]:
        by_chunks = isinstance(self.matrix, CudaQuantized)
        row, chunk = (self.line, self.quad) if by_chunks else (self.lane % 8, self.lane // 8)
        address = stages.address(stages.inputs, 8 * tokens + row, group * (GROUP // CHUNK) + chunk)
        return ptx.load("shared", address, 4) if by_chunks else ptx.load_matrices(address, 4)

    def _multiply(self, inputs: list[Expr], fragment: Expr, tokens: Expr) -> None:
        sums = [self.sums[fragment, tokens, i] for i in range(4)]
        for half in range(2):
            weights = [self.weights[fragment, half, i] for i in range(4)]
            T.evaluate(ptx.mma(self.matrix.dtype, sums, weights, inputs[2 * half : 2 * half + 2]))

    @T.inline
    def start(self, weight: Buffer, update: Buffer | None) -> None:
        for fragment in T.unroll(self.fragments):
            if isinstance(self.matrix, CudaFloat8Rows):
                for half in T.unroll(2):
                    channel = T.meta_var(self.block.weight_row(self._channel(fragment, half)))
                    self.row_scales[fragment, half] = row_scale(self.matrix, weight, channel)
            for i in T.unroll(self.tile.rows // 2):
                self.sums[fragment, i // 4, i % 4] = 0.0
        if not isinstance(self.matrix, CudaFloat8Rows):  # whose sums are not yet to scale
            self._add(update)

    @T.inline
    def accumulate(self, stages: Stages, rows: int) -> None:
        """For the tile's first `rows`, a multiple of 8."""
        for i in T.unroll(self.groups):
            group = T.meta_var(self.depth_warp * self.groups + i)
            for fragment in T.unroll(self.fragments):
                self._load_weights(stages, fragment, group)
            for tokens in T.unroll(rows // 8):
                inputs = T.meta_var(self._load_inputs(stages, tokens, group))
                for fragment in T.unroll(self.fragments):
                    self._multiply(inputs, fragment, tokens)

    def _place(self, fragment: Expr, i: Expr) -> tuple[Expr, Expr]:
        """A sum's token and channel in the tile."""
        return i // 4 * 8 + 2 * self.quad + i % 2, self._channel(fragment, i % 4 // 2)

    @T.inline
    def finish(self, update: Buffer | None) -> None:
        if isinstance(self.matrix, CudaFloat8Rows):
            for fragment in T.unroll(self.fragments):
                for i in T.unroll(self.tile.rows // 2):
                    scale = T.meta_var(self.row_scales[fragment, i % 4 // 2] * HALF_FACTOR)
                    self.sums[fragment, i // 4, i % 4] *= scale
            self._add(update)

    @T.inline
    def _add(self, update: Buffer | None) -> None:
        block = T.meta_var(self.block)
        if update is not None:
            if self.depth_warp == 0 and block.split == 0:
                for fragment in T.unroll(self.fragments):
                    for i in T.unroll(self.tile.rows // 2):
                        row, channel = T.meta_var(self._place(fragment, i))
                        token: T.let = T.int64(block.first_token + T.min(row, block.num_tokens - 1))
                        own: T.let = update[token, block.weight_row(channel)]
                        self.sums[fragment, i // 4, i % 4] += T.float32(own)

    @T.inline
    def spill(self, results: Buffer) -> None:
        for fragment in T.unroll(self.fragments):
            for i in T.unroll(self.tile.rows // 2):
                place = T.meta_var(self._place(fragment, i))
                results[self.depth_warp, *place] = self.sums[fragment, i // 4, i % 4]
