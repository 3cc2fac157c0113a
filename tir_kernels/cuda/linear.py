"""Matrix products for few rows, whose time is that of reading the weights once.

Weights are the tall operand of `mma`, so 8 rows fill it. A block takes a tile of channels, and its
warps divide the channels and the depth. On Hopper the blocks of a cluster can divide the depth
further. A block asks for its first weights before the kernels ahead of it have ended, which keeps
memory busy from one product to the next.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda import epilogues, ptx
from tir_kernels.cuda.epilogues import PART, Pair, Store
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.cuda.unpack import load, unpack
from tir_kernels.layout import AttentionSpec
from tir_kernels.matrix import GROUP, Matrix
from tir_kernels.signature import with_optional
from tir_kernels.knobs import LinearTile


@dataclass(frozen=True)
class Product:
    """What is fused with a matrix product."""

    matrix: Matrix
    epilogue: Literal["store", "logits", "add", "silu_gate", "rope_and_write"]
    has_bias: bool
    norm_eps: float | None  # where the input may come from an `add`, with its norm unfinished
    attention: AttentionSpec

    @property
    def out_width(self) -> int:
        if self.epilogue == "rope_and_write":
            return self.attention.num_heads * self.attention.head_dim
        return self.matrix.channels // (2 if self.epilogue == "silu_gate" else 1)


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
                channel = T.meta_var(self.first_channel + 16 * fragment + i % 4 // 2 * 8 + self.line)
                results[self.depth_warp, token, channel] = self.sums[fragment, i // 4, i % 4]


@T.meta_class
class Ending:
    """Adds up the warps' and splits' sums for the epilogue. The splits take the rows in turn."""

    def __init__(self, block: Block, epilogue: Store, pool: T.SMEMPool) -> None:
        tile = block.tile
        self.block, self.tile, self.epilogue = block, tile, epilogue
        self.turns = math.ceil(math.ceil(tile.rows / tile.splits) * tile.pairs / tile.threads)
        self.operands = T.alloc_local((self.turns, max(epilogue.num_operands, 1)), "float32")
        self.scales = T.alloc_shared((tile.rows,), "float32")
        self.results = pool.alloc(tile.results_shape, "float32")

    def _place(self, turn: Expr) -> tuple[Expr, Expr, Pair, Expr]:
        """A thread's row and pair in the tile, its channels, and whether they exist."""
        block, piece = self.block, turn * self.tile.threads + self.block.thread
        row, pair = piece // self.tile.pairs * self.tile.splits + block.split, piece % self.tile.pairs
        channels = T.Bind(block.channel(pair, 0)), T.Bind(block.channel(pair, 1))
        last_pair = math.ceil(block.matrix.channels / (2 * block.span)) * block.span
        exists = T.And(block.first_pair + pair < last_pair, channels[0] < block.matrix.channels)
        return T.Bind(row), pair, channels, T.And(row < block.num_tokens, exists)

    def _total(self, row: Expr, column: Expr) -> Expr:
        total = T.float32(0)
        for split in range(self.tile.splits):
            for warp in range(self.tile.depth_warps):
                if self.tile.splits == 1:
                    total += self.results[warp, row, column]
                else:
                    own = T.cuda.cvta_generic_to_shared(self.results.ptr_to([warp, row, column]))
                    remote = ptx.compute("mapa.shared::cluster.u32", "uint32", own, T.uint32(split))
                    total += ptx.compute("ld.shared::cluster.f32", "float32", remote)
        return total

    def _load_operands(self, turn: Expr) -> None:
        row, _, channels, live = self._place(turn)
        with T.If(live), T.Then():
            token = T.int64(self.block.first_token + row)
            for i, value in enumerate(self.epilogue.operands(token, channels)):
                T.buffer_store(self.operands, value, [turn, i])

    @T.inline
    def prepare(self, squares: Buffer, num_parts: Expr, eps: float | None) -> None:
        """With no parts of squares, the input is normalized already."""
        block, tile = T.meta_var((self.block, self.tile))
        if self.epilogue.num_operands > 0:
            for turn in T.unroll(self.turns):
                self._load_operands(turn)
        if eps is not None:
            lanes = T.meta_var(min(32, 1 << (tile.threads // tile.rows).bit_length() - 1))
            row: T.let = block.thread // lanes
            total: T.float32 = 0.0
            if row < block.num_tokens:
                for i in T.unroll(math.ceil(block.matrix.depth / PART / lanes)):
                    part: T.let = i * lanes + block.thread % lanes
                    total += T.if_then_else(
                        part < num_parts, squares[T.int64(block.first_token + row), part], 0.0
                    )
            total = ptx.sum_over_lanes(total, lanes)
            if row < tile.rows and block.thread % lanes == 0:
                scale: T.let = T.rsqrt(total / block.matrix.depth + eps)
                self.scales[row] = T.Select(num_parts > 0, scale, 1.0)

    def _finish(self, turn: Expr, bias: Buffer | None, scaled: bool) -> None:
        block, (row, pair, channels, live) = self.block, self._place(turn)
        values, held = [], T.Bind(T.min(row, self.tile.rows - 1))
        for side, channel in enumerate(channels):
            value = self._total(held, side * self.tile.pairs + pair)
            value = value * self.scales[held] if scaled else value
            values.append(T.Bind(value if bias is None else value + bias[block.clamp(channel)]))
        operands = [self.operands[turn, i] for i in range(self.epilogue.num_operands)]
        self.epilogue.finish(T.int64(block.first_token + row), channels, values, operands, live)

    @T.inline
    def finish(self, bias: Buffer | None, scaled: bool) -> None:
        if self.epilogue.num_operands > 0:
            for turn in T.unroll(self.turns):
                self._finish(turn, bias, scaled)
        else:
            for turn in range(self.turns):
                self._finish(turn, bias, scaled)


def linear(product: Product, tile: LinearTile) -> PrimFunc:
    """The depth must be a multiple of CHUNK, and with `add` the channels one of PART."""
    matrix, kind, spec, eps = product.matrix, product.epilogue, product.attention, product.norm_eps
    span = {"silu_gate": product.out_width, "rope_and_write": spec.head_dim // 2}.get(kind, Store.span)
    num_tiles = math.ceil(math.ceil(matrix.channels / (2 * span)) * span / tile.pairs)
    out_dtype = "float32" if kind == "logits" else matrix.dtype

    @T.prim_func
    def linear(
        x_: T.handle,
        squares_: T.handle,
        weight_: T.handle,
        bias_: T.handle,
        residual_: T.handle,
        gains_: T.handle,
        new_squares_: T.handle,
        rotations_: T.handle,
        places_: T.handle,
        cache_: T.handle,
        layer: T.int64,
        num_parts: T.int64,
        out_: T.handle,
    ) -> None:
        rows, layers, blocks = T.int64(), T.int64(), T.int64()
        x = T.match_buffer(x_, (rows, matrix.depth), matrix.dtype)
        squares = T.match_buffer(squares_, (rows, math.ceil(matrix.depth / PART)), "float32")
        weight = T.match_buffer(weight_, matrix.shape, matrix.storage_dtype)
        bias = T.match_buffer(bias_, (matrix.channels,), "float32")
        residual = T.match_buffer(residual_, (rows, matrix.channels), "float32")
        gains = T.match_buffer(gains_, (matrix.channels,), "float32")
        new_squares = T.match_buffer(new_squares_, (rows, matrix.channels // PART), "float32")
        rotations = T.match_buffer(rotations_, (rows, spec.head_dim), "float32")
        places = T.match_buffer(places_, (rows, 3), "int32")
        cache = T.match_buffer(
            cache_, (layers, blocks, spec.layout.block_elements), spec.layout.storage_dtype
        )
        out = T.match_buffer(out_, (rows, product.out_width), out_dtype)
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": tile.blocks})
        if tile.splits > 1:
            T.cta_id_in_cluster([tile.splits])
        number = T.cta_id([T.int32(T.ceildiv(rows, tile.rows)) * num_tiles * tile.splits])
        thread = T.thread_id([tile.threads])
        if kind == "add":
            epilogue = epilogues.AddToResidual(residual, gains, new_squares, out)
        elif kind == "rope_and_write":
            epilogue = epilogues.RopeAndWrite(spec, rotations, places, cache, layer, out)
        elif kind == "silu_gate":
            epilogue = epilogues.SiluGate(out)
        else:
            epilogue = Store(out)
        block = Block(matrix, tile, span, number, thread, x)
        pool = T.SMEMPool()
        stages = Stages(block, pool, weight)
        pool.move_base_to(0)
        ending = Ending(block, epilogue, pool)
        pool.commit()
        warp = Warp(block)

        ptx.let_next_kernel_start()
        stages.start()
        ending.prepare(squares, T.int32(num_parts), eps)
        warp.clear()
        for step in range(block.num_steps):
            stages.advance(step)
            warp.accumulate(stages)
        T.cuda.cta_sync()
        warp.spill(ending.results)
        block.sync_splits()
        ending.finish(bias if product.has_bias else None, eps is not None)
        if tile.splits > 1:
            block.sync_splits()  # a block's shared memory must outlast the others' reads

    adds, writes = kind == "add", kind == "rope_and_write"
    return with_optional(
        linear,
        **dict.fromkeys(("squares", "num_parts"), eps is not None),
        **dict.fromkeys(("residual", "gains", "new_squares"), adds),
        **dict.fromkeys(("rotations", "places", "cache", "layer"), writes),
        bias=product.has_bias,
    )
