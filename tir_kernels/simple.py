"""Operators simple enough to be defined once and scheduled for each target with S-TIR."""

import math

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from tvm import s_tir, te, tirx
from tvm.tirx import Expr, PrimFunc

from tir_kernels.layout import RUN
from tir_kernels.matrix import PANEL, Matrix

GPU_THREADS = 256


def _size(name: str) -> tirx.Var:
    return tirx.Var(name, "int64")


def _wide(index: Expr) -> Expr:
    return index.astype("int64")


def _elementwise(args: list[te.Tensor], on_gpu: bool, width: int = 1) -> PrimFunc:
    """Spreads the last of `args` over the machine, `width` adjacent elements at a time."""
    sch = s_tir.Schedule(te.create_prim_func(args))
    loops = list(sch.get_loops(sch.get_sblock(args[-1].op.name)))
    if width > 1:
        loops[-1], lanes = sch.split(loops[-1], [None, width])
        sch.vectorize(lanes)
    if on_gpu:
        blocks, threads = sch.split(sch.fuse(*loops), [None, GPU_THREADS])
        sch.bind(blocks, "blockIdx.x")
        sch.bind(threads, "threadIdx.x")
    else:
        sch.parallel(loops[0])
    return sch.mod["main"]


def fill(on_gpu: bool) -> PrimFunc:
    """Sets an int32 vector to one value."""
    value = _size("value")
    out = te.compute((_size("n"),), lambda i: value.astype("int32"), name="fill")
    return _elementwise([value, out], on_gpu)


def clear_cache(block_elements: int, dtype: str, on_gpu: bool) -> PrimFunc:
    shape = (_size("blocks"), block_elements)
    out = te.compute(shape, lambda block, i: tirx.const(0, dtype), name="clear")
    return _elementwise([out], on_gpu, width=4 if on_gpu else 1)  # LLVM makes a memset


DUMMY_STD = 0.02


def mix_bits(x: Expr) -> Expr:
    """SplitMix64's output function: a counter in, 64 random bits out."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> shift)) * tirx.const(factor, "uint64")
    return x ^ (x >> 31)


def _normal(seed: Expr, i: Expr) -> Expr:
    """By the Box-Muller transform."""
    bits = mix_bits(((seed << 40) + i).astype("uint64"))
    radius, turn = (
        (((bits >> shift) & 0x7FFFFF).astype("float32") + 0.5) / 2**23 for shift in (0, 32)
    )
    return tirx.sqrt(-2 * tirx.log(radius)) * tirx.cos(2 * math.pi * turn)


def fill_dummy(like: Matrix) -> PrimFunc:
    """Random weights for a flattened matrix of this format."""
    seed, bits = _size("seed"), 16 // like.fields
    levels = 2 ** (bits - 1) - 1  # they cover three standard deviations
    scale = np.array(3 * DUMMY_STD / levels, like.scale_dtype).view(np.uint16)

    def field(i: Expr, number: int) -> Expr:
        level = tirx.floor(_normal(seed, i * like.fields + number) * (levels / 3) + 0.5)
        clamped = tirx.max(tirx.min(level.astype("int32"), levels), -levels)
        return (clamped & 2**bits - 1) << bits * number

    def element(i: Expr) -> Expr:
        if not like.bits:
            return (DUMMY_STD * _normal(seed, i)).astype(like.dtype)
        unit = sum(field(i, number) for number in range(like.fields))
        return tirx.Select(i % like.block_units < like.field_units, unit, int(scale)).astype(
            "uint16"
        )

    return _elementwise([seed, te.compute((_size("n"),), element, name="normal")], like.on_gpu)


def _weight(matrix: Matrix, table: te.Tensor, channel: Expr, i: Expr) -> Expr:
    if not matrix.bits:
        stored = table[channel, i] if matrix.on_gpu else table[channel // PANEL, i, channel % PANEL]
        return stored.astype("float32")
    block, (unit, field) = (
        (channel // matrix.panel, i // matrix.block_depth),
        matrix.locate(channel, i),
    )
    raised = table[*block, unit].astype("int32") << (32 - matrix.bits * (field + 1)).astype("int32")
    scale = table[*block, matrix.scale_unit(channel, i)]
    if matrix.scale_dtype == "float16":
        scale = tirx.reinterpret("float16", scale).astype("float32")
    else:
        scale = tirx.reinterpret("float32", scale.astype("int32") << 16)
    return (raised >> 32 - matrix.bits).astype("float32") * scale


def embed(matrix: Matrix) -> PrimFunc:
    """Looks tokens up in the output head's own format, so that tied embeddings are stored once."""
    ids = te.placeholder((_size("tokens"),), "int32", name="ids")
    table = te.placeholder(matrix.shape, matrix.storage_dtype, name="table")
    out = te.compute(
        (ids.shape[0], matrix.depth),
        lambda token, i: _weight(matrix, table, _wide(ids[token]), _wide(i)),
        name="embed",
    )
    return _elementwise([ids, table, out], matrix.on_gpu)


def gather_rows(width: int, dtype: str, on_gpu: bool) -> PrimFunc:
    x = te.placeholder((_size("tokens"), width), dtype, name="x")
    rows = te.placeholder((_size("rows"),), "int32", name="rows")
    out = te.compute((rows.shape[0], width), lambda r, i: x[_wide(rows[r]), i], name="gather")
    return _elementwise([x, rows, out], on_gpu, width=math.gcd(width, 4))


def rotations(head_dim: int, amplitude: float, on_gpu: bool) -> PrimFunc:
    """Each token's RoPE cosines and then its sines: `[tokens, head_dim]`."""
    half = head_dim // 2
    positions = te.placeholder((_size("tokens"),), "int32", name="positions")
    frequencies = te.placeholder((half,), "float32", name="frequencies")

    def element(token: Expr, i: Expr) -> Expr:
        angle = positions[token].astype("float32") * frequencies[i % half]
        return amplitude * tirx.if_then_else(i < half, tirx.cos(angle), tirx.sin(angle))

    out = te.compute((positions.shape[0], head_dim), element, name="rotations")
    return _elementwise([positions, frequencies, out], on_gpu)


BLOCK, OFFSET, IN_WHOLE_RUN = range(3)
"""The columns that `locate_slots` writes. Padding has a negative block."""


def locate_slots(block_size: int, on_gpu: bool) -> PrimFunc:
    """Each token's block and offset, and whether it and its neighbours fill an aligned run."""
    slots = te.placeholder((_size("tokens"),), "int32", name="slots")
    num_tokens = slots.shape[0]

    def element(token: Expr, column: Expr) -> Expr:
        slot = slots[token]
        first_token, first_slot = token - _wide(slot % RUN), slot - slot % RUN
        in_run = tirx.if_then_else(
            tirx.all(slot >= 0, first_token >= 0, first_token + RUN <= num_tokens),
            tirx.all(*(slots[first_token + i] == first_slot + i for i in range(RUN))).astype(
                "int32"
            ),
            0,
        )
        place = tirx.Select(column == BLOCK, slot // block_size, slot % block_size)
        return tirx.if_then_else(column == IN_WHOLE_RUN, in_run, place)

    return _elementwise([slots, te.compute((num_tokens, 3), element, name="locate")], on_gpu)


def silu_gate(width: int, dtype: str) -> PrimFunc:
    """silu(gate) · up on the GPU, from rows that hold the gates and then the ups."""
    both = te.placeholder((_size("tokens"), 2 * width), dtype, name="gate_up")

    def element(token: Expr, i: Expr) -> Expr:
        gate, up = (both[token, start + i].astype("float32") for start in (0, width))
        return (gate / (1 + tirx.exp(-gate)) * up).astype(dtype)

    out = te.compute((both.shape[0], width), element, name="gate")
    return _elementwise([both, out], on_gpu=True, width=math.gcd(width, 4))
