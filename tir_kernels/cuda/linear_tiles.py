"""The main loop of a few-row matrix product: a block's tile, its stages and a warp's sums."""

import math
from typing import Any

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cuda import ptx
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.cuda.unpack import load, unpack
from tir_kernels.knobs import LinearTile
from tir_kernels.matrix import GROUP, Matrix


@T.meta_class
class Block:
    """One block's tile. It has the first channel of each of its pairs, and then the second."""

    def __init__(
        self, matrix: Matrix, tile: LinearTile, span: int, number: Expr, thread: Expr, x: Buffer
    ) -> None:
        self.matrix, self.tile, self.span, self.thread, self.x = matrix, tile, span, thread, x
        row_tiles = T.int32(T.ceildiv(x.ty.shape[0], tile.rows))
        self.split = T.Bind(number % tile.splits)
        self.first_token = T.Bind(T.truncmod(number // tile.splits, row_tiles) * tile.rows)
        self.first_pair = T.Bind(T.truncdiv(number // tile.splits, row_tiles) * tile.pairs)
        self.num_tokens = T.Bind(T.min(T.int32(x.ty.shape[0]) - self.first_token, tile.rows))
        steps = math.ceil(matrix.depth / tile.depth)
        self.first_step = T.Bind(self.split * steps // tile.splits)
        self.num_steps = T.Bind((self.split + 1) * steps // tile.splits - self.first_step)

    def channel(self, pair: Expr, side: Expr) -> Expr:
        pair += self.first_pair
        return pair // self.span * 2 * self.span + side * self.span + pair % self.span

    def clamp(self, channel: Expr) -> Expr:
        return T.min(channel, self.matrix.channels - 1)

    def sync_splits(self) -> None:
        if self.tile.splits == 1:
            T.evaluate(T.cuda.cta_sync())
        else:
            T.evaluate(T.ptx["barrier.cluster.arrive.aligned"]())
            T.evaluate(T.ptx["barrier.cluster.wait.aligned"]())


def _size_if_partial(unit: Expr, length: int, step: int) -> list[Expr]:
    return [T.uint32(T.Select(unit < length, 16, 0))] if length % step else []


@T.meta_class
class Stages:
    """Streams weights and inputs into shared memory. What lies past the depth arrives as zeros."""

    def __init__(self, block: Block, pool: T.SMEMPool, weight: Buffer) -> None:
        matrix, tile = block.matrix, block.tile
        self.block, self.tile = block, tile
        self.row_units, self.step_units = math.prod(matrix.shape[1:]), tile.step_units(matrix)
        self.source = weight.view(matrix.channels, self.row_units)
        shape = (tile.stages, tile.channels, tile.weight_stride(matrix))
        self.weights = pool.alloc(shape, "uint16", align=128)
        self.inputs = pool.alloc((tile.stages, tile.rows, tile.depth), "uint16", align=128)
        self.current = T.alloc_local((1,), "int32")  # counted, since a remainder costs much more

    def address(self, stages: Buffer, stage: Expr, row: Expr, unit: Expr) -> Expr:
        """Rows of 16-bit values reorder their chunks, which avoids bank conflicts."""
        is_padded = stages is self.weights and self.block.matrix.bits
        place = unit if is_padded else unit ^ (row % 2 * 4 + row // 2 % 4) * CHUNK
        return stages.ptr_to([stage, row, place])

    def _channel(self, row: Expr) -> Expr:
        block = self.block
        return T.int64(block.clamp(block.channel(row % self.tile.pairs, row // self.tile.pairs)))

    @T.inline
    def _copy(
        self, stages: Buffer, stage: Expr, step: Expr, source: Buffer, rows: Expr, source_row: Any
    ) -> None:
        tile = T.meta_var(self.tile)
        units = T.meta_var(self._units(stages))
        chunks = T.meta_var(units // CHUNK)
        if step < self.block.num_steps:
            for i in T.unroll(math.ceil(int(stages.ty.shape[1]) * chunks / tile.threads)):
                chunk = T.meta_var(i * tile.threads + self.block.thread)
                row, column = T.meta_var((chunk // chunks, chunk % chunks * CHUNK))
                unit: T.let = (self.block.first_step + step) * units + column
                if row < rows:
                    ptx.copy(
                        self.address(stages, stage, row, column),
                        source.ptr_to([source_row(row), unit]),
                        *_size_if_partial(unit, int(source.ty.shape[1]), units),
                        read_once=self._is_read_once(stages),
                    )

    def _is_read_once(self, stages: Buffer) -> bool:
        return stages is self.weights

    def _units(self, stages: Buffer) -> int:
        return self.step_units if stages is self.weights else self.tile.depth

    def _fetch_weights(self, stage: Expr, step: Expr) -> None:
        self._copy(self.weights, stage, step, self.source, self.tile.channels, self._channel)

    def _fetch_inputs(self, stage: Expr, step: Expr) -> None:
        """Rows past the end keep whatever was there, which reaches only their own results."""
        block = self.block
        first = T.int64(block.first_token)
        self._copy(self.inputs, stage, step, block.x, block.num_tokens, lambda row: first + row)
        T.evaluate(T.ptx.cp.async_.commit_group())

    @T.inline
    def start(self) -> None:
        self.current[0] = self.tile.stages - 1
        for step in range(self.tile.stages - 1):
            self._fetch_weights(step, step)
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

    With quantized weights a lane takes 8 adjacent inputs of each group, of weights and rows alike.
    That is not the order in which `mma` numbers them, but a dot product is the same in any order.
    """

    def __init__(self, block: Block) -> None:
        tile, warp = block.tile, block.thread // 32
        self.matrix, self.tile = block.matrix, tile
        self.lane = block.thread % 32
        self.line, self.quad = self.lane // 4, self.lane % 4
        self.fragments = tile.channels // 16 // tile.channel_warps
        self.groups = tile.depth // GROUP // tile.depth_warps
        self.depth_warp = warp // tile.channel_warps
        self.first_channel = warp % tile.channel_warps * self.fragments * 16
        self.sums = T.alloc_local((self.fragments, tile.rows // 8, 4), "float32")
        self.weights = T.alloc_local((self.fragments, 2, 4), "uint32")  # for two mma a group

    def _unpack(self, stages: Stages, channel: Expr, group: Expr) -> list[Expr]:
        matrix, row = self.matrix, [stages.current[0], channel]
        start = group // 8 * matrix.block_units
        unit = start + (group % 8 * GROUP + self.quad * CHUNK) // matrix.fields
        words = load("shared", stages.weights.ptr_to([*row, unit]), CHUNK // 2 // matrix.fields)
        scale = T.uint32(stages.weights[*row, start + matrix.field_units + group % 8])
        return unpack(matrix, words, ptx.compute("prmt.b32", "uint32", scale, scale, 0x1010))

    def _load_weights(self, stages: Stages, fragment: Expr, group: Expr) -> None:
        first = self.first_channel + 16 * fragment
        for half in range(2):
            if self.matrix.bits:
                for i, pair in enumerate(self._unpack(stages, first + 8 * half + self.line, group)):
                    T.buffer_store(self.weights, pair, [fragment, i // 2, i % 2 * 2 + half])
            else:
                place = first + self.lane % 16, group * GROUP + 16 * half + self.lane // 16 * CHUNK
                address = stages.address(stages.weights, stages.current[0], *place)
                for i, pair in enumerate(ptx.load_matrices(address, 4)):
                    T.buffer_store(self.weights, pair, [fragment, half, i])

    def _load_inputs(self, stages: Stages, tokens: Expr, group: Expr) -> list[Expr]:
        row, chunk = (self.line, self.quad) if self.matrix.bits else (self.lane % 8, self.lane // 8)
        place = stages.current[0], 8 * tokens + row, group * GROUP + chunk * CHUNK
        address = stages.address(stages.inputs, *place)
        return load("shared", address, 4) if self.matrix.bits else ptx.load_matrices(address, 4)

    def _multiply(self, inputs: list[Expr], fragment: Expr, tokens: Expr) -> None:
        sums = [self.sums[fragment, tokens, i] for i in range(4)]
        for half in range(2):
            weights = [self.weights[fragment, half, i] for i in range(4)]
            T.evaluate(ptx.mma(self.matrix.dtype, sums, weights, inputs[2 * half : 2 * half + 2]))

    @T.inline
    def clear(self) -> None:
        for fragment in T.unroll(self.fragments):
            for i in T.unroll(self.tile.rows // 2):
                self.sums[fragment, i // 4, i % 4] = 0.0

    @T.inline
    def accumulate(self, stages: Stages) -> None:
        for i in T.unroll(self.groups):
            group = T.meta_var(self.depth_warp * self.groups + i)
            for fragment in T.unroll(self.fragments):
                self._load_weights(stages, fragment, group)
            for tokens in T.unroll(self.tile.rows // 8):
                inputs = T.meta_var(self._load_inputs(stages, tokens, group))
                for fragment in T.unroll(self.fragments):
                    self._multiply(inputs, fragment, tokens)

    @T.inline
    def spill(self, results: Buffer) -> None:
        for fragment in T.unroll(self.fragments):
            for i in T.unroll(self.tile.rows // 2):
                token = T.meta_var(i // 4 * 8 + 2 * self.quad + i % 2)
                channel = T.meta_var(
                    self.first_channel + 16 * fragment + i % 4 // 2 * 8 + self.line
                )
                results[self.depth_warp, token, channel] = self.sums[fragment, i // 4, i % 4]
