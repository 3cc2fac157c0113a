"""A choice's position in its grammar, and the tokens that may come next."""

import copy
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlc_paged.engine.bans import ANY_TOKEN
from mlc_paged.engine.grammar.source import explain
from mlc_paged.runtime.checks import IntArray
from mlc_paged.text.chat.frame import Gaps

MAX_MASK_CPU_S = 0.25  # a usual mask takes under a millisecond


class Grammar:
    """The engine's thread leaves it alone while `mask` is None: another thread computes that.

    In a gap, the text is free. The matcher then sees only the token that ends the gap.
    """

    def __init__(self, matcher: Any, gaps: Gaps, thought_mask: IntArray) -> None:
        """`thought_mask` keeps a reply from ending before the answer that it owes."""
        self._matcher = matcher
        self._gaps = gaps
        self._thought_mask = thought_mask
        self._is_shared = True  # with the cache of compiled grammars, and with other choices
        self._lookahead: Lookahead | None = None
        self._gap_ends_at: frozenset[int] | None = None
        self._thought_starts_at = gaps.thought_starts_at
        self.mask: IntArray | None = None
        self.is_complete = False  # whether nothing more can follow
        self.error = explain(matcher.get_error())
        self._look_for_gap(starts_thought=gaps.starts_in_thought)

    @property
    def is_in_gap(self) -> bool:
        return self._gap_ends_at is not None

    @property
    def is_in_free_text(self) -> bool:
        return self.mask is ANY_TOKEN

    def fork(self) -> "Grammar":
        """Goes on by itself from here."""
        self._is_shared = True
        twin = copy.copy(self)
        twin._lookahead = None
        return twin

    def consume(self, token: int) -> None:
        self._lookahead = None
        if self._gap_ends_at is not None and token not in self._gap_ends_at:
            return
        if self._is_shared:
            self._matcher = self._matcher.deep_copy()
            self._is_shared = False
        self._matcher.consume_token(token)
        self.is_complete = self._matcher.is_stopped()
        self.error = explain(self._matcher.get_error())
        starts_thought = token == self._thought_starts_at or (
            token == self._gaps.header_ends_at and self._may_end_thought()
        )
        self._look_for_gap(starts_thought)
        self._thought_starts_at = None  # later that token is text, as in a string

    def compute_mask(self, max_cpu_s: float = MAX_MASK_CPU_S) -> None:
        """Afterwards there is a mask or an error. llguidance releases the GIL meanwhile."""
        if self.mask is not None or self.error:
            return
        started = time.thread_time()
        mask = np.empty_like(self._thought_mask)
        # It checks the size, and takes a third of the time of `compute_bitmask`.
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if time.thread_time() - started > max_cpu_s:
            self.error = f"finding the tokens that may come next took over {max_cpu_s} s"
        else:
            self.error = explain(self._matcher.get_error())
        if not self.error:
            self.mask = mask

    def lookahead(self) -> "Lookahead":
        """The same one until the next token is consumed."""
        if self._lookahead is None:
            self._lookahead = Lookahead(self.fork())
        return self._lookahead

    def mask_after(self, num_drafted: int) -> IntArray | None:
        """None if it is not known yet."""
        if num_drafted == 0:
            return self.mask
        masks = self._lookahead.masks if self._lookahead else []
        return masks[num_drafted - 1] if num_drafted <= len(masks) else None

    def _may_end_thought(self) -> bool:
        return any(self._matcher.validate_tokens([end]) for end in self._gaps.thought_ends_at)

    def _look_for_gap(self, starts_thought: bool) -> None:
        gaps = self._gaps
        self._gap_ends_at = None
        self.mask = None
        if self.is_complete or self.error:
            return
        if starts_thought:
            self._gap_ends_at = gaps.thought_ends_at
            self.mask = self._thought_mask
        elif gaps.text_ends_at is not None and self._matcher.is_accepting():
            self._gap_ends_at = gaps.text_ends_at
            self.mask = ANY_TOKEN


class Lookahead:
    """The masks after each token of a draft. It has its own grammar, so it may finish late."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self.masks: list[IntArray] = []

    def follow(self, draft: Sequence[int]) -> None:
        """Goes on from the part of it that was followed before, up to a token that is forbidden."""
        for token in draft[len(self.masks) :]:
            self._grammar.consume(token)
            self._grammar.compute_mask()
            if self._grammar.mask is None:
                return
            self.masks.append(self._grammar.mask)
