"""From a token's row to those of its pairs with experts, and back. A block takes a token."""

from dataclasses import dataclass

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cpu.experts import Routing
from tir_kernels.cuda import ptx
from tir_kernels.cuda.norm import BlockRow
from tir_kernels.cuda.routing import Ranking
from tir_kernels.signature import with_optional


def spread_rows(width: int, dtype: str, top_k: int) -> PrimFunc:
    """Copies each token's row to its pairs, since TMA cannot gather."""

    @T.prim_func
    def spread_rows(x_: T.handle, pairs_: T.handle, out_: T.handle) -> None:
        tokens, num_pairs = T.int64(), T.int64()
        x = T.match_buffer(x_, (tokens, width), dtype)
        pairs = T.match_buffer(pairs_, (tokens, top_k), "int32")
        out = T.match_buffer(out_, (num_pairs, width), dtype)
        T.device_entry()
        token = T.cta_id([T.int32(tokens)])
        thread = T.thread_id([BlockRow.num_threads(width)])
        block = BlockRow(width, thread)
        values = T.alloc_local(block.shape, dtype)
        own = T.alloc_local((top_k,), "int32")
        block.load(values, lambda i: x[T.int64(token), i])
        for choice in T.unroll(top_k):
            own[choice] = pairs[token, choice]
        for choice in T.unroll(top_k):
            block.store(out, own[choice], lambda turn, i: values[turn, i])

    return spread_rows


@dataclass(frozen=True, kw_only=True)
class AddAndNorm:
    """residual += sum × scale, and then the next norm."""

    scale: float
    eps: float
    dtype: str  # of the norm's result


def _shares(routing: Routing, ranking: Ranking, scales: Buffer) -> list[Expr]:
    """From the best expert's down."""
    experts, scores = zip(*[ranking.take() for _ in range(routing.top_k)], strict=True)
    terms = [T.Bind(T.exp(score - scores[0])) for score in scores]
    total = sum(terms[1:], terms[0])
    if not routing.normalizes:
        total += ranking.sum_of_rest(scores[0])
    inverse = T.Bind(1.0 / total)
    if routing.has_scales:
        terms = [term * scales[expert] for term, expert in zip(terms, experts, strict=True)]
    return [T.Bind(term * inverse) for term in terms]


def _own_pairs(pairs: Buffer, token: Expr) -> list[Expr]:
    tokens, top_k = pairs.ty.shape
    own = T.alloc_local((top_k,), "int32")
    for i in range(int(top_k)):
        ptx.load_early(own[i], pairs.ptr_to([token, i]))
    return [T.Bind(T.int64(T.Select(tokens == 1, i, own[i]))) for i in range(int(top_k))]


def _add_up(
    block: BlockRow, total: Buffer, rows: Buffer, pairs: list[Expr], shares: list[Expr]
) -> None:
    """All the loads come first, so that they are in flight together."""
    parts = [T.alloc_local(block.shape, rows.dtype) for _ in pairs]
    for part, pair in zip(parts, pairs, strict=True):
        block.load(part, lambda i, pair=pair: rows[pair, i])

    def weighted(*place: Expr) -> Expr:
        terms = [share * T.float32(part[place]) for part, share in zip(parts, shares, strict=True)]
        return sum(terms[1:], terms[0])

    block.update(total, weighted)


def combine_rows(routing: Routing, width: int, dtype: str, ending: AddAndNorm | None) -> PrimFunc:
    """Each token's sum of its pairs' rows, by their shares, in the order of its choices.

    It follows the grouped GEMMs, of which the first has waited for the routing. So it works out the
    shares while they still run.
    """
    out_dtype = ending.dtype if ending else "float32"

    @T.prim_func
    def combine_rows(
        scores_: T.handle,
        scales_: T.handle,
        pairs_: T.handle,
        rows_: T.handle,
        gains_: T.handle,
        residual_: T.handle,
        out_: T.handle,
    ) -> None:
        tokens, num_pairs = T.int64(), T.int64()
        scores = T.match_buffer(scores_, (tokens, routing.num_experts), "float32")
        scales = T.match_buffer(scales_, (routing.num_experts,), "float32")
        pairs = T.match_buffer(pairs_, (tokens, routing.top_k), "int32")
        rows = T.match_buffer(rows_, (num_pairs, width), dtype)
        gains = T.match_buffer(gains_, (width,), "float32")
        residual = T.match_buffer(residual_, (tokens, width), "float32")
        out = T.match_buffer(out_, (tokens, width), out_dtype)
        T.device_entry()
        T.attr({ptx.PLACES_OWN_WAIT: 1})
        token = T.cta_id([T.int32(tokens)])
        thread = T.thread_id([BlockRow.num_threads(width)])
        block = BlockRow(width, thread)
        total, before, weights = T.meta_var(
            [T.alloc_local(block.shape, "float32") for _ in range(3)]
        )
        scale = T.alloc_local((1,), "float32")
        ptx.let_next_kernel_start()
        if ending is not None:
            block.load(weights, lambda i: gains[i])
        own_pairs = T.meta_var(_own_pairs(pairs, token))
        shares = T.meta_var(_shares(routing, Ranking(scores, token, thread % 32), scales))
        ptx.wait_for_earlier_kernels()
        if ending is not None:
            block.load(before, lambda i: residual[T.int64(token), i])
        _add_up(block, total, rows, own_pairs, shares)
        if ending is not None:
            block.update(total, lambda *i: before[i] + total[i] * ending.scale)
            block.store(residual, token, lambda *i: total[i])
            block.find_inverse_rms(total, ending.eps, scale)
            block.update(total, lambda *i: total[i] * scale[0] * weights[i])
        block.store(out, token, lambda *i: total[i])

    return with_optional(
        combine_rows,
        scales=routing.has_scales,
        **dict.fromkeys(("gains", "residual"), ending is not None),
    )
