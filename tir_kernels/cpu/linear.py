"""Matrix products with weights kept in their storage dtype and widened in registers.

A schedule has one tile height for a dynamic row count, so it either pads a decode step to many
rows or reads the weights again for the remainder. Here each group of rows gets a register tile of
its own height while the weights are still in cache.
"""

from typing import Literal

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cpu.inputs import prepared_shapes
from tir_kernels.cpu.integers import IntegerTile
from tir_kernels.cpu.vectors import LOG2_E, exp2, lanes, multiply_tile, own_function, prefetch
from tir_kernels.knobs import CpuTile
from tir_kernels.matrix import PANEL, Matrix
from tir_kernels.signature import with_optional

Epilogue = Literal["store", "add", "silu_gate"]

ROW_BLOCK = 48  # rows whose activations stay in L2 while all the weights pass
PREFETCH_STEPS = 64


def linear(
    matrix: Matrix, width: int, epilogue: Epilogue, has_bias: bool, tile: CpuTile, arch: str
) -> PrimFunc:
    """out[rows, width] from rows as `inputs.prepare` leaves them.

    A task is two panels. With `silu_gate` they are a panel of gates and its panel of ups.
    """
    panels, depth = matrix.num_panels, matrix.depth
    (_, x_width), x_dtype = prepared_shapes(0, depth, matrix.input_bits(arch))[0]
    tile_rows, tile_panels = tile.rows, tile.width // PANEL
    whole = lanes(0, PANEL)

    def load(weight: Buffer, panel: Expr, k: Expr) -> Expr:
        T.evaluate(prefetch(weight.ptr_to([panel, k + PREFETCH_STEPS, 0])))
        return weight[panel, k, whole]

    @T.inline
    def store(
        out: Buffer, row: Expr, start: Expr, result: Buffer, tile_row: Expr, half: Expr
    ) -> None:
        if start + PANEL <= width:
            if epilogue == "add":
                result[tile_row, half, whole] += out[row, lanes(start, PANEL)]
            out[row, lanes(start, PANEL)] = result[tile_row, half, whole]
        else:
            for i in range(T.max(width - start, 0)):
                if epilogue == "add":
                    result[tile_row, half, i] += out[row, start + i]
                out[row, start + i] = result[tile_row, half, i]

    @T.inline
    def add_bias(bias: Buffer, result: Buffer, tile_row: Expr, task: Expr) -> None:
        gated = T.meta_var(epilogue == "silu_gate")
        for half, i in T.grid(2, PANEL):
            column: T.let = (task if gated else 2 * task + half) * PANEL + i
            if column < width:
                result[tile_row, half, i] += bias[column + (half * width if gated else 0)]

    @T.inline
    def multiply(
        operands: tuple[Buffer, Buffer, Buffer],
        result: Buffer,
        first_row: Expr,
        height: Expr,
        task: Expr,
        parts: int,
    ) -> None:
        x, _, weight = T.meta_var(operands)
        for half in range(2 // parts):
            own_function("tile")
            acc = T.alloc_local((tile_rows, parts, PANEL), "float32")
            for row in T.unroll(tile_rows):
                for part in T.unroll(parts):
                    acc[row, part, whole] = T.broadcast(T.float32(0), PANEL)
            if matrix.bits is None:
                multiply_tile(
                    acc,
                    height,
                    depth,
                    lambda row, k: x[first_row + row, k],
                    lambda k, part: load(weight, 2 * task + half + part, k),
                )
            else:
                IntegerTile(matrix, arch, *operands).multiply(
                    acc, first_row, height, 2 * task + half
                )
            for row in T.unroll(tile_rows):
                if row < height:
                    for part in T.unroll(parts):
                        result[row, half + part, whole] = acc[row, part, whole]

    @T.prim_func
    def linear(
        x_: T.handle, scales_: T.handle, weight_: T.handle, bias_: T.handle, out_: T.handle
    ) -> None:
        rows = T.int64()
        x = T.match_buffer(x_, (rows, x_width), x_dtype)
        scales = T.match_buffer(scales_, (rows, matrix.num_blocks, 2), "float32")
        weight = T.match_buffer(weight_, matrix.shape, matrix.storage_dtype)
        bias = T.match_buffer(bias_, (2 * width if epilogue == "silu_gate" else width,), "float32")
        out = T.match_buffer(out_, (rows, width), "float32")
        for block in range(T.ceildiv(rows, ROW_BLOCK)):
            block_rows: T.let = T.min(rows - block * ROW_BLOCK, ROW_BLOCK)
            groups: T.let = T.ceildiv(block_rows, tile_rows)
            for task in T.parallel(T.int64(panels // 2)):
                result = T.alloc_local((tile_rows, 2, PANEL), "float32")
                for group in range(groups):
                    first: T.let = block * ROW_BLOCK + group * block_rows // groups
                    count: T.let = block * ROW_BLOCK + (group + 1) * block_rows // groups - first
                    for height in T.unroll(1, tile_rows + 1):
                        if T.int32(count) == height:
                            # Few rows leave registers for both panels, which hides FMA latency.
                            if height * 2 < tile_rows * tile_panels:
                                multiply((x, scales, weight), result, first, height, task, 2)
                            else:
                                multiply(
                                    (x, scales, weight), result, first, height, task, tile_panels
                                )
                    for row in range(count):
                        if has_bias:
                            add_bias(bias, result, row, task)
                        if epilogue == "silu_gate":
                            gate: T.let = result[row, 0, whole]
                            result[row, 0, whole] = (
                                gate / (1.0 + exp2(gate * -LOG2_E)) * result[row, 1, whole]
                            )
                            store(out, first + row, task * PANEL, result, row, 0)
                        else:
                            for half in range(2):
                                store(
                                    out, first + row, (2 * task + half) * PANEL, result, row, half
                                )

    return with_optional(linear, scales=matrix.bits is not None, bias=has_bias)
