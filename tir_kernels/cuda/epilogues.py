"""The epilogues of a few-row GEMM: what it does with its results, in place of further kernels.

A thread gets one token's results for a pair of channels, `span` apart. It can load operands for
them before the main loop starts, so that no read of global memory is left for the kernel's end.
"""

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels import activations
from tir_kernels.cuda import ptx
from tir_kernels.fp8 import to_cache
from tir_kernels.layout import AttentionSpec
from tir_kernels.rope import rotate
from tir_kernels.simple import BLOCK, OFFSET

PART = 32
"""Channels whose squares the residual's epilogue adds up."""

Pair = tuple[Expr, Expr]


@T.meta_class
class Store:
    span = PART // 2
    num_operands = 0

    def __init__(self, out: Buffer) -> None:
        self.out = out

    def operands(self, token: Expr, channels: Pair) -> list[Expr]:
        return []

    @T.inline
    def finish(self, token: Expr, channels: Pair, values: Pair, _: list[Expr], live: Expr) -> None:
        """Whole warps call this. `live` is false for a token or pair past the end."""
        if live:
            self.out[token, channels[0]] = T.cast(values[0], self.out.dtype)
            if channels[1] < self.out.ty.shape[1]:
                self.out[token, channels[1]] = T.cast(values[1], self.out.dtype)


@T.meta_class
class Gate(Store):
    """The matrix has all gates, and then all ups."""

    def __init__(self, gating: activations.Gating, out: Buffer) -> None:
        self.gating = gating
        self.out = out
        self.span = int(out.ty.shape[1])

    @T.inline
    def finish(self, token: Expr, channels: Pair, values: Pair, _: list[Expr], live: Expr) -> None:
        gate, up = T.meta_var(values)
        if live:
            gated: T.let = activations.gated(self.gating, gate, up, ptx.FAST_ARITHMETIC)
            self.out[token, channels[0]] = T.cast(gated, self.out.dtype)


@T.meta_class
class AddToResidual(Store):
    """Also does the next RMS norm's half that needs no whole row.

    `out` gets the residual times the norm's weights, and `squares` the sums of its squares, in
    parts. The GEMM that reads `out` then divides its own results by the root mean square.
    """

    num_operands = 4

    def __init__(self, residual: Buffer, gains: Buffer, squares: Buffer, out: Buffer) -> None:
        self.residual, self.gains, self.squares, self.out = residual, gains, squares, out

    def operands(self, token: Expr, channels: Pair) -> list[Expr]:
        return [*(self.residual[token, c] for c in channels), *(self.gains[c] for c in channels)]

    @T.inline
    def finish(
        self, token: Expr, channels: Pair, values: Pair, operands: list[Expr], live: Expr
    ) -> None:
        low: T.let = operands[0] + values[0]
        high: T.let = operands[1] + values[1]
        total = T.meta_var(ptx.sum_over_lanes(low * low + high * high, self.span))
        if live:
            self.residual[token, channels[0]] = low
            self.residual[token, channels[1]] = high
            self.out[token, channels[0]] = T.cast(low * operands[2], self.out.dtype)
            self.out[token, channels[1]] = T.cast(high * operands[3], self.out.dtype)
            if channels[0] % PART == 0:
                self.squares[token, channels[0] // PART] = total


@T.meta_class
class RopeAndWrite(Store):
    """Stores rotated keys and plain values in the cache, and rotated queries in `out`."""

    num_operands = 4

    def __init__(
        self,
        spec: AttentionSpec,
        rotations: Buffer,
        places: Buffer,
        cache: Buffer,
        layer: Expr,
        out: Buffer,
    ) -> None:
        self.spec, self.span, self.out = spec, spec.head_dim // 2, out
        self.rotations, self.places, self.cache, self.layer = rotations, places, cache, layer

    def operands(self, token: Expr, channels: Pair) -> list[Expr]:
        place = [T.reinterpret("float32", self.places[token, i]) for i in (BLOCK, OFFSET)]
        return [*(self.rotations[token, c % self.spec.head_dim] for c in channels), *place]

    @T.inline
    def finish(
        self, token: Expr, channels: Pair, values: Pair, operands: list[Expr], live: Expr
    ) -> None:
        spec, layout = T.meta_var((self.spec, self.spec.layout))
        cos, sin = T.meta_var(operands[:2])
        block, offset = T.meta_var([T.reinterpret("int32", bits) for bits in operands[2:]])
        key_head: T.let = channels[0] // spec.head_dim - spec.num_heads
        value_head: T.let = key_head - spec.num_kv_heads
        if live:
            for side in T.unroll(2):
                own: T.let = T.Select(side == 0, *values)
                rotated: T.let = T.Select(side == 0, *rotate(*values, cos, sin))
                dim: T.let = channels[0] % spec.head_dim + side * self.span
                if key_head < 0:
                    self.out[token, channels[0] + side * self.span] = T.cast(rotated, layout.dtype)
                elif block >= 0:
                    index: T.let = layout.start(self.layer) + T.Select(
                        value_head < 0,
                        layout.key_index(key_head, offset, dim),
                        layout.value_index(value_head, offset, dim),
                    )
                    self.cache[layout.slab(self.layer), T.int64(block), index] = to_cache(
                        layout, T.Select(value_head < 0, rotated, own)
                    )
