"""Turns a sequence's sampling settings and history into rows for the device's sampler."""

import functools
import hashlib
import secrets
from collections.abc import Sequence

import numpy as np

from mlc_paged.engine.grammar import Grammar
from mlc_paged.engine.messages import Request
from mlc_paged.runtime.checks import IntArray
from mlc_paged.runtime.steps import Distribution, Sample

GREEDY_BELOW = 1e-5  # as in vLLM; smaller temperatures would only overflow
_TINY = 1e-30  # a positive setting must stay positive in float32


class History:
    """The `edits` of a sample: each token that is biased, in the prompt or in the output."""

    def __init__(self, biases: dict[int, float], prompt: list[int]) -> None:
        tokens = list(dict.fromkeys([*prompt, *biases]))
        self._row_of = {token: row for row, token in enumerate(tokens)}
        self._rows = np.zeros((len(tokens) + 64, 3), np.int32)
        self._rows[: len(tokens), 0] = tokens
        self._rows[len(set(prompt)) : len(tokens), 1] = -1
        self._rows.view(np.float32)[[self._row_of[token] for token in biases], 2] = [
            bias if bias > -1e30 else -np.inf for bias in biases.values()
        ]

    @property
    def edits(self) -> IntArray:
        return self._rows[: len(self._row_of)]

    def count(self, token: int) -> None:
        row = self._row_of.setdefault(token, len(self._row_of))
        if row == len(self._rows):
            self._rows = np.concatenate([self._rows, np.zeros_like(self._rows)])
        self._rows[row, :2] = token, max(self._rows[row, 1], 0) + 1


class Sampler:
    """The sampling state of one choice.

    Its noise is a function of the seed, the choice and the position. A seeded choice shares that
    noise with its draft and accepts just the tokens that it would have picked alone, so its output
    does not depend on how much was drafted. An unseeded one accepts by rejection sampling, which
    accepts a little more.
    """

    def __init__(
        self, request: Request, index: int, grammar: Grammar | None, num_logprobs: int
    ) -> None:
        params = request.params
        self.request, self.grammar, self.num_logprobs = request, grammar, num_logprobs
        self.is_greedy = params.temperature < GREEDY_BELOW
        self.distribution = Distribution(
            0 if self.is_greedy else params.temperature,
            max(params.top_p, _TINY),
            params.min_p,
            max(params.repetition_penalty, _TINY),
            params.presence_penalty,
            params.frequency_penalty,
            min(max(params.top_k, 0), 2**30),
        )
        self.uses_rejection = params.seed is None and not self.is_greedy
        self._has_penalties = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        seed = secrets.randbits(64) if params.seed is None else params.seed
        self._stream = f"{seed} {index} "

    @functools.cached_property
    def _history(self) -> History | None:
        """Made at the first sample, so that a waiting request stays small."""
        params = self.request.params
        if not self._has_penalties and not params.logit_bias:
            return None
        return History(
            params.logit_bias or {}, self.request.prompt if params.repetition_penalty != 1 else []
        )

    def sample(
        self,
        span: int,
        offset: int,
        position: int,
        recent: Sequence[int],
        proposal: int = 0,
        for_draft: bool = False,
    ) -> Sample:
        """For the token at `position`, where `recent` follow those that were committed.

        With a grammar, `recent` must be ids and not names.
        """
        key = 0
        if not self.is_greedy:
            name = f"{self._stream}{position} {for_draft and self.uses_rejection}"
            key = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())
        return Sample(
            span,
            offset,
            self.distribution,
            key,
            -1 if for_draft else self.num_logprobs,
            proposal=proposal if self.uses_rejection else 0,
            mask=self.grammar.after(recent).mask if self.grammar else None,
            edits=self._history.edits if self._history else None,
            recent=tuple(recent) if self._has_penalties else (),
        )

    def commit(self, token: int) -> None:
        if self._has_penalties and self._history:
            self._history.count(token)
        if self.grammar:
            self.grammar = self.grammar.after([token])
