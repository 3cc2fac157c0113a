"""Turns quantized weights into 16-bit floats, in registers."""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda import ptx
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.matrix import Matrix

THREADS = 256
AND_XOR = 0x6A  # lop3's table for (a & b) ^ c

# Floats whose last place is worth 1, and the bits of -1.
_UNIT_STEP = {"float16": 0x6400, "bfloat16": 0x4300}
_MINUS_ONE = {"float16": 0xBC00, "bfloat16": 0xBF80}


def unpack(matrix: Matrix, words: list[Expr], scale: Expr) -> list[Expr]:
    """Pairs of adjacent weights. `scale` has the group's scale in both halves.

    A field goes into the low bits of a float whose last place is 1, and an exact subtraction
    leaves its value. bfloat16 has room for 7 bits, so at 8 the sign goes into what is subtracted.
    """
    dtype, base, pairs = matrix.dtype, _UNIT_STEP[matrix.dtype], []

    def as_float(word: Expr, mask: int, flipped: int = 0) -> Expr:
        constants = ptx.twice(mask), ptx.twice(base | flipped)
        return ptx.compute("lop3.b32", "uint32", word, *constants, AND_XOR)

    for word in words:
        for field in range(matrix.fields):
            shifted = T.Bind(word >> T.uint32(field * 16 // matrix.fields))
            if matrix.bits == 4:
                raised, offset = as_float(shifted, 0xF, 8), ptx.twice(base | 8)
            else:
                raised, offset = as_float(shifted, 0x7F), as_float(shifted, 0x80)
            value = ptx.multiply_add_pairs(dtype, offset, ptx.twice(_MINUS_ONE[dtype]), raised)
            pairs.append(ptx.multiply_add_pairs(dtype, value, scale))
    return pairs


def load(space: str, address: Expr, count: int) -> list[Expr]:
    """1, 2 or 4 words."""
    words = T.alloc_local((count,), "uint32")
    vector = f".v{count}" if count > 1 else ""
    T.evaluate(T.ptx[f"ld.{space}{vector}.b32"](*[words[i] for i in range(count)], address))
    return [words[i] for i in range(count)]


def dequantize(matrix: Matrix) -> PrimFunc:
    """Fills `[channels, padded depth]` for cuBLAS. `x` is there only for its row count."""
    padded_depth = matrix.num_blocks * matrix.block_depth
    chunks = padded_depth // CHUNK

    def pairs(weight: Buffer, channel: Expr, i: Expr) -> list[Expr]:
        block = [channel, i // matrix.block_depth]
        address = weight.ptr_to([*block, matrix.locate(0, i)[0]])
        scale = T.Bind(T.uint32(weight[*block, matrix.scale_unit(0, i)]) * T.uint32(0x10001))
        return unpack(matrix, load("global", address, CHUNK // 2 // matrix.fields), scale)

    @T.prim_func
    def dequantize(x_: T.handle, weight_: T.handle, out_: T.handle) -> None:
        rows = T.int64()
        x = T.match_buffer(x_, (rows, matrix.depth), matrix.dtype)  # noqa: F841
        weight = T.match_buffer(weight_, matrix.shape, "uint16")
        out = T.match_buffer(out_, (matrix.channels, padded_depth), matrix.dtype)
        T.device_entry()
        block = T.cta_id([T.ceildiv(matrix.channels * chunks, THREADS)])
        thread = T.thread_id([THREADS])
        channel: T.let = (block * THREADS + thread) // chunks
        i: T.let = (block * THREADS + thread) % chunks * CHUNK
        if channel < matrix.channels:
            T.ptx["st.global.v4.b32"](out.ptr_to([channel, i]), *pairs(weight, channel, i))

    return dequantize
