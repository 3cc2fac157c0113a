"""LoRA's two products, where each token has an adapter of its own.

`adapters` is `[slots, elements]`. For each matrix a slot holds `down`, `[inputs, parts × rank]`,
and `up`, `[rank, outputs]`. A part is a run of outputs with one module's factors, such as the keys.
A token's slot is -1 if it has no adapter.

A back end with `adapters_in_rows` has both factors transposed, and ranks in steps of RANK_STEP.
"""

import itertools
import math
from dataclasses import dataclass

from tvm import te, tirx
from tvm.tirx import Expr, PrimFunc

from tir_kernels.backend import Backend
from tir_kernels.schedule import size, spread, wide

MAX_SLOTS = 1024
RANK_STEP = 16


@dataclass(frozen=True, kw_only=True)
class LowRank:
    in_features: int
    widths: tuple[int, ...]  # of the parts
    rank: int
    dtype: str  # of the adapters
    backend: Backend

    @property
    def inner_width(self) -> int:
        return len(self.widths) * self.rank

    def down_index(self, i: Expr, column: Expr) -> Expr:
        if self.backend.adapters_in_rows:
            return column * self.in_features + i
        return i * self.inner_width + column

    def up_index(self, r: int, column: Expr) -> Expr:
        if self.backend.adapters_in_rows:
            return column * self.rank + r
        return r * sum(self.widths) + column

    def operands(self, tokens: Expr) -> tuple[te.Tensor, te.Tensor, tirx.Var]:
        """The tokens' slots, the adapters, and where in a slot the factor starts."""
        slots = te.placeholder((tokens,), "int32", name="slots")
        adapters = te.placeholder((size("slots"), size("elements")), self.dtype, name="adapters")
        return slots, adapters, size("start")

    def lanes(self, *widths: int) -> int:
        return 1 if self.backend.has_thread_blocks else math.gcd(16, *widths)


def shrink(shape: LowRank, x_dtype: str) -> PrimFunc:
    """x · down. The rows of tokens with no adapter mean nothing."""
    x = te.placeholder((size("tokens"), shape.in_features), x_dtype, name="x")
    slots, adapters, start = shape.operands(x.shape[0])
    i = te.reduce_axis((0, shape.in_features), name="i")

    def element(token: Expr, column: Expr) -> Expr:
        slot = wide(tirx.max(slots[token], 0))
        factor = adapters[slot, start + shape.down_index(wide(i), column)]
        return te.sum(x[token, i].astype("float32") * factor.astype("float32"), axis=i)

    out = te.compute((x.shape[0], shape.inner_width), element, name="shrink")
    return spread([x, slots, adapters, start, out], shape.backend, shape.lanes(shape.inner_width))


def expand(shape: LowRank) -> PrimFunc:
    """result + inner · up, in float32. It may write over `result`."""
    width = sum(shape.widths)
    lanes = shape.lanes(*shape.widths)
    result = te.placeholder((size("tokens"), width), "float32", name="result")
    inner = te.placeholder((result.shape[0], shape.inner_width), "float32", name="inner")
    slots, adapters, start = shape.operands(result.shape[0])

    def element(token: Expr, column: Expr) -> Expr:
        first_lane = column // lanes * lanes  # so that a whole vector has one part
        ends = itertools.accumulate(shape.widths[:-1])
        part = sum(wide(first_lane >= end) for end in ends)
        slot = wide(slots[token])
        update = sum(
            inner[token, part * shape.rank + r]
            * adapters[slot, start + shape.up_index(r, column)].astype("float32")
            for r in range(shape.rank)
        )
        return tirx.if_then_else(slot >= 0, result[token, column] + update, result[token, column])

    out = te.compute(result.shape, element, name="expand")
    return spread([result, inner, slots, adapters, start, out], shape.backend, lanes)
