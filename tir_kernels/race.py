"""Draws a token from a row of edited logits.

Sampling is a race: the largest probability / Exp(1) wins, where the noise is a hash of the row's
key and the token. So a result depends on nothing but the key and the logits.
"""

import functools
import math
from collections.abc import Callable

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cpu.vectors import LOG2_E, cast
from tir_kernels.row_scan import RowScan

Weight = Callable[[Expr], Expr]


def resolve(board: Buffer, token: Expr) -> Expr:
    """A token, or the one in the cell that it names."""
    return T.if_then_else(token < 0, T.max(board[-1 - token], 0), token)


@T.meta_class
class Race:
    """Over the row of `scratch` that `scan` reads. It leaves the winner in `token`."""

    def __init__(
        self,
        scan: RowScan,
        field: dict[str, Expr],
        board: Buffer,
        scratch: Buffer,
        token: Buffer,
        is_in_rejection: Expr,
    ) -> None:
        self.scan = scan
        self.field = field
        self.board = board
        self.scratch = scratch
        self.token = token
        self.is_in_rejection = is_in_rejection
        self.floor = T.alloc_local((1,), "float32")  # the least logit that may win

    def uniform(self, index: Expr) -> Expr:
        """Noise in (0, 1], finest near 0, where it decides whether a rare token wins."""
        x = cast(index, "uint32")
        for key in ("key_low", "key_high"):
            x = T.Bind(x ^ T.uint32(self.field[key]))
            for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
                x = T.Bind((x ^ (x >> T.uint32(shift))) * T.uint32(factor))
            x = x ^ (x >> T.uint32(16))
        return T.Bind((cast(cast(x >> T.uint32(1), "int32"), "float32") + 0.5) * 2.0**-31)

    @T.inline
    def _raise_floor(self, peak: Expr, measure: Weight, target: Expr) -> None:
        """To the highest logit from which `measure` adds up to `target`, by bisection.

        Both ends snap to logits of the row, so it takes a dozen passes and no sort.
        """
        scan = T.meta_var(self.scan)
        high: T.float32 = peak
        while self.floor[0] < high:
            middle: T.float32 = self.floor[0] + (high - self.floor[0]) * 0.5
            middle = T.Select(middle > self.floor[0], middle, high)
            amount, above, below = T.meta_var(
                scan.reduce(
                    ("sum", lambda x, _: scan.where(x >= middle, measure(x), 0)),
                    ("min", lambda x, _: scan.where(x >= middle, x, math.inf)),
                    ("max", lambda x, _: scan.where(x < middle, x, -math.inf)),
                )
            )
            if amount >= target:
                self.floor[0] = above
            else:
                high = below

    def _race_term(
        self, x: Expr, index: Expr, place: Expr, best: Expr, weight: Weight, total: Expr
    ) -> Expr:
        """Stores the probabilities, and runs the race on what the draft's leave of them."""
        scan, proposal = self.scan, self.field["proposal"]
        share, whole = scan.accumulator(0)
        T.buffer_store(share, weight(x) * (1.0 / total), [whole])
        T.buffer_store(self.scratch, share[whole], [scan.row, place])
        with T.If(proposal < 0), T.Then():
            T.buffer_store(
                share, share[whole] - self.scratch[T.int64(-1 - proposal), place], [whole]
            )
        return self._race_score(share[whole], index, best)

    def _race_score(self, share: Expr, index: Expr, best: Expr) -> Expr:
        scan = self.scan
        score, whole = scan.accumulator(-math.inf)
        u = self.uniform(index)
        # The noise is at least u, so most elements lose before any logarithm is taken.
        with T.If(scan.any(share > T.max(best, 0.0) * u)), T.Then():
            noise = T.Select(u < 0.01, u * (1.0 + u * (0.5 + u * (1 / 3))), -T.log(1.0 - u))
            T.buffer_store(score, scan.where(share > 0.0, share / noise, -math.inf), [whole])
        return score[whole]

    @T.inline
    def _draw_alone(self, weight: Weight) -> None:
        """A winner that lies inside top_p has also won among those that do. So this races first,
        and again above the winner only if it must, where finding the cut-off takes a dozen passes.
        """
        scan, top_p = T.meta_var((self.scan, self.field["top_p"]))
        target: T.float32 = -1.0
        is_open: T.int32 = 1
        while is_open > 0:
            self.token[0] = scan.argmax(
                lambda x, i, _, best: self._race_score(T.Bind(weight(x)), i, best)
            )[1]
            is_open = 0
            if top_p < 1.0 and self.token[0] >= 0:
                own: T.float32 = self.scratch[scan.row, self.token[0]]
                total, likelier, next_logit = T.meta_var(
                    scan.reduce(
                        ("sum", lambda x, _: weight(x)),
                        ("sum", lambda x, _: scan.where(x > own, weight(x), 0)),
                        ("min", lambda x, _: scan.where(x > own, x, math.inf)),
                    )
                )
                target = T.Select(target < 0.0, top_p * total, target)
                if likelier >= target and likelier > 0.0:
                    self.floor[0] = next_logit
                    is_open = 1

    @T.inline
    def draw(self, peak: Expr) -> None:
        """Applies min_p, top_k and top_p in vLLM's order, and draws from the rest."""
        scan, field = T.meta_var((self.scan, self.field))
        scale: T.let = LOG2_E / field["temperature"]
        weight = T.meta_var(
            lambda x: scan.where(x >= self.floor[0], scan.exp2((x - peak) * scale), 0)
        )
        self.floor[0] = peak + T.max(T.log2(field["min_p"]), -100.0) / scale
        if field["top_k"] > 0:
            self._raise_floor(peak, lambda _: scan.broadcast(1), T.float32(field["top_k"]))
        if self.is_in_rejection:
            self._draw_with_probabilities(peak, weight)
        else:
            self._draw_alone(weight)

    @T.inline
    def _draw_with_probabilities(self, peak: Expr, weight: Weight) -> None:
        """Rejection sampling needs those of the draft and of the target."""
        scan, field = T.meta_var((self.scan, self.field))
        total: T.float32 = scan.reduce(("sum", lambda x, _: weight(x)))[0]
        if field["top_p"] < 1.0:
            self._raise_floor(peak, weight, field["top_p"] * total)
            total = scan.reduce(("sum", lambda x, _: weight(x)))[0]
        self.token[0] = scan.argmax(functools.partial(self._race_term, weight=weight, total=total))[
            1
        ]
        if field["proposal"] < 0:
            scan.sync()
            drafted: T.int32 = resolve(self.board, field["proposal"])
            draft_share: T.let = self.scratch[T.int64(-1 - field["proposal"]), drafted]
            share: T.let = self.scratch[scan.row, drafted]
            # With equal distributions nothing is left to race for, and the draft stands.
            if self.token[0] < 0 or (
                share > 0.0 and self.uniform(scan.length) * draft_share <= share
            ):
                self.token[0] = drafted
