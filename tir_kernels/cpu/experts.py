"""Mixtures of experts: routing, GEMMs for groups of rows, and combining their results.

A *pair* is a token with one of its experts. Pairs are sorted by expert and then by token, and cut
into *blocks* of one expert each. So only the chosen experts are read, and every sum has one order.
"""

import math
from dataclasses import dataclass

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cpu.inputs import SERIAL_ELEMENTS, has_numbers, numbers_shape, values_type
from tir_kernels.cpu.linear import ROW_BLOCK, Gemm, input_rounding, task_runner
from tir_kernels.cpu.vectors import lanes, parallel_if, splat
from tir_kernels.formats.plain import PANEL
from tir_kernels.knobs import CpuTile
from tir_kernels.signature import with_optional

EXPERT, FIRST_PAIR, NUM_PAIRS = range(3)
BLOCK_FIELDS = 3


@dataclass(frozen=True, kw_only=True)
class Routing:
    num_experts: int
    top_k: int
    normalizes: bool  # a token's shares sum to 1, and are not those of a softmax over all experts
    has_scales: bool  # each expert's shares get a learned factor

    def max_blocks(self, num_tokens: Expr) -> Expr:
        return self.num_experts + num_tokens * self.top_k // ROW_BLOCK


def choose(routing: Routing) -> PrimFunc:
    """Each token's best experts and their shares. Of equal scores, the first expert's wins."""
    count, top_k = routing.num_experts, routing.top_k

    @T.inline
    def choose_for(buffers: tuple[Buffer, ...], token: Expr) -> None:
        scores, scales, choices, shares = T.meta_var(buffers)
        is_taken = T.alloc_local((count,), "int32")
        best = T.alloc_local((1,), "int32")
        total = T.alloc_local((1,), "float32")
        for expert in range(count):
            is_taken[expert] = 0
        for turn in range(top_k):
            best[0] = -1  # so that scores of NaN still give distinct experts
            for expert in range(count):
                if is_taken[expert] == 0:
                    if best[0] < 0 or scores[token, expert] > scores[token, T.max(best[0], 0)]:
                        best[0] = expert
            is_taken[best[0]] = 1
            choices[token, turn] = best[0]
        highest: T.let = scores[token, choices[token, 0]]
        total[0] = T.float32(0)
        for expert in range(count):
            if is_taken[expert] >= int(routing.normalizes):
                total[0] += T.exp(scores[token, expert] - highest)
        for turn in range(top_k):
            shares[token, turn] = T.exp(scores[token, choices[token, turn]] - highest) / total[0]
            if routing.has_scales:
                shares[token, turn] *= scales[choices[token, turn]]

    @T.prim_func
    def choose(scores_: T.handle, scales_: T.handle, choices_: T.handle, shares_: T.handle) -> None:
        tokens = T.int64()
        scores = T.match_buffer(scores_, (tokens, count), "float32")
        scales = T.match_buffer(scales_, (count,), "float32")
        choices = T.match_buffer(choices_, (tokens, top_k), "int32")
        shares = T.match_buffer(shares_, (tokens, top_k), "float32")
        parallel_if(
            tokens * count * top_k > SERIAL_ELEMENTS,
            tokens,
            lambda token: choose_for((scores, scales, choices, shares), token),
        )

    return with_optional(choose, scales=routing.has_scales)


def group(routing: Routing) -> PrimFunc:
    """A counting sort. It gives each choice's pair, each pair's token, and the blocks."""
    count, top_k = routing.num_experts, routing.top_k

    @T.prim_func
    def group(
        choices_: T.handle,
        pairs_: T.handle,
        tokens_: T.handle,
        blocks_: T.handle,
        num_blocks: T.Buffer((1,), "int32"),  # type: ignore[valid-type]
    ) -> None:
        num_tokens, num_pairs, max_blocks = T.int64(), T.int64(), T.int64()
        choices = T.match_buffer(choices_, (num_tokens, top_k), "int32")
        pairs = T.match_buffer(pairs_, (num_tokens, top_k), "int32")
        tokens = T.match_buffer(tokens_, (num_pairs,), "int32")
        blocks = T.match_buffer(blocks_, (max_blocks, BLOCK_FIELDS), "int32")
        loads = T.alloc_local((count,), "int32")
        next_pair = T.alloc_local((count + 1,), "int32")
        for expert in range(count):
            loads[expert] = 0
        for token, turn in T.grid(num_tokens, top_k):
            loads[choices[token, turn]] += 1
        next_pair[0] = 0
        num_blocks[0] = 0
        for expert in range(count):
            load: T.let = loads[expert]
            next_pair[expert + 1] = next_pair[expert] + load
            own_blocks: T.let = T.ceildiv(load, ROW_BLOCK)
            for block in range(own_blocks):
                first: T.let = block * load // own_blocks
                blocks[num_blocks[0], EXPERT] = expert
                blocks[num_blocks[0], FIRST_PAIR] = next_pair[expert] + first
                blocks[num_blocks[0], NUM_PAIRS] = (block + 1) * load // own_blocks - first
                num_blocks[0] += 1
        for token, turn in T.grid(num_tokens, top_k):
            chosen: T.let = choices[token, turn]
            pairs[token, turn] = next_pair[chosen]
            tokens[next_pair[chosen]] = T.int32(token)
            next_pair[chosen] += 1

    return group


def grouped_linear(gemm: Gemm, num_experts: int, tile: CpuTile, arch: str) -> PrimFunc:
    """As `linear`, with a row for each pair. `gemm` is one expert's, and the tensors have all."""
    matrix = gemm.matrix
    num_tasks = matrix.shape[0] // 2
    rounding = input_rounding(matrix, arch)
    x_width, x_dtype = values_type(matrix.in_features, rounding)
    run_task = task_runner(gemm, tile, arch)

    @T.prim_func
    def grouped_linear(
        x_: T.handle,
        numbers_: T.handle,
        weight_: T.handle,
        bias_: T.handle,
        blocks_: T.handle,
        num_blocks: T.Buffer((1,), "int32"),  # type: ignore[valid-type]
        out_: T.handle,
    ) -> None:
        rows, max_blocks = T.int64(), T.int64()
        x = T.match_buffer(x_, (rows, x_width), x_dtype)
        numbers = T.match_buffer(
            numbers_, (rows, *numbers_shape(matrix.in_features, rounding)), "float32"
        )
        weight = T.match_buffer(
            weight_, (num_experts * matrix.shape[0], *matrix.shape[1:]), matrix.storage_dtype
        )
        bias = T.match_buffer(bias_, (num_experts * matrix.out_features,), "float32")
        blocks = T.match_buffer(blocks_, (max_blocks, BLOCK_FIELDS), "int32")
        out = T.match_buffer(out_, (rows, gemm.out_width), "float32")
        for job in T.parallel(T.int64(num_blocks[0]) * num_tasks):
            block: T.let = job // num_tasks
            first_task: T.let = T.int64(blocks[block, EXPERT]) * num_tasks
            first_row: T.let = T.int64(blocks[block, FIRST_PAIR])
            num_rows: T.let = T.int64(blocks[block, NUM_PAIRS])
            run_task(
                (x, numbers, weight, bias, out), first_row, num_rows, job % num_tasks, first_task
            )

    return with_optional(grouped_linear, numbers=has_numbers(rounding), bias=gemm.has_bias)


def combine(width: int, top_k: int) -> PrimFunc:
    """Each token's sum of its pairs' rows, by their shares."""
    count = math.gcd(width, PANEL)

    @T.inline
    def combine_for(buffers: tuple[Buffer, ...], token: Expr) -> None:
        rows, pairs, shares, out = T.meta_var(buffers)
        for part in range(width // count):
            columns = T.meta_var(lanes(part * count, count))
            out[token, columns] = splat(0, count)
            for turn in T.unroll(top_k):
                out[token, columns] += shares[token, turn] * rows[pairs[token, turn], columns]

    @T.prim_func
    def combine(rows_: T.handle, pairs_: T.handle, shares_: T.handle, out_: T.handle) -> None:
        tokens, num_pairs = T.int64(), T.int64()
        rows = T.match_buffer(rows_, (num_pairs, width), "float32")
        pairs = T.match_buffer(pairs_, (tokens, top_k), "int32")
        shares = T.match_buffer(shares_, (tokens, top_k), "float32")
        out = T.match_buffer(out_, (tokens, width), "float32")
        parallel_if(
            tokens * width > SERIAL_ELEMENTS,
            tokens,
            lambda token: combine_for((rows, pairs, shares, out), token),
        )

    return combine
