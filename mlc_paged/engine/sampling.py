"""Turns a sequence's sampling settings and history into rows for the device's sampler."""

import bisect
import copy
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np

from mlc_paged.engine.bans import Bans, both
from mlc_paged.engine.grammar.matcher import Grammar
from mlc_paged.engine.messages import Request
from mlc_paged.runtime.checks import IntArray
from mlc_paged.runtime.steps import Sample
from tir_kernels.sampler_row import IS_DRAFT, row_with

GREEDY_BELOW = 1e-5  # as in vLLM; smaller temperatures would only overflow
_TINY = 1e-30  # a positive setting must stay positive in float32


_TOKEN, _COUNT, _BIAS = range(3)  # the columns of a sample's `edits`
_UNSEEN = -1  # the count of a token that is in neither the prompt nor the output


def bias_edits(biases: Mapping[int, float]) -> IntArray:
    """[tokens, 3], in the order of the tokens."""
    values = np.fromiter(biases.values(), np.float64, len(biases))
    edits = np.full((len(biases), 3), _UNSEEN, np.int32)
    edits[:, _TOKEN] = list(biases)
    edits.view(np.float32)[:, _BIAS] = np.where(values > -1e30, values, -np.inf)
    return edits[np.argsort(edits[:, _TOKEN])]


def _with_prompt(biases: IntArray, prompt: list[int]) -> IntArray:
    """Adds the prompt's tokens, with a count of 0, for the repetition penalty."""
    seen = np.unique(np.array(prompt, np.int32))
    tokens = np.union1d(biases[:, _TOKEN], seen)
    edits = np.zeros((len(tokens), 3), np.int32)
    edits[np.searchsorted(tokens, biases[:, _TOKEN])] = biases
    edits[:, _TOKEN] = tokens
    edits[np.searchsorted(tokens, seen), _COUNT] = 0
    return edits


class History:
    """The `edits` of a sample: each token that is biased, in the prompt or in the output."""

    def __init__(self, start: IntArray) -> None:
        """`start` is in the order of the tokens. Choices share it, so it is never written."""
        self.start = start
        self._rows = start
        self._num_rows = len(start)
        self._row_of: dict[int, int] = {}  # of the output's tokens

    @property
    def edits(self) -> IntArray:
        return self._rows[: self._num_rows]

    def count(self, token: int) -> None:
        if self._num_rows == len(self._rows):
            room = np.zeros((len(self._row_of) + 64, 3), np.int32)
            self._rows = np.concatenate([self._rows, room])
        if token not in self._row_of:
            self._row_of[token] = self._find_row(token)
        row = self._rows[self._row_of[token]]
        row[_TOKEN] = token
        row[_COUNT] = max(row[_COUNT], 0) + 1

    def _find_row(self, token: int) -> int:
        tokens = self.start[:, _TOKEN]
        row = bisect.bisect_left(tokens, token)
        if row < len(tokens) and tokens[row] == token:
            return row
        self._num_rows += 1
        return self._num_rows - 1


class Sampler:
    """The sampling state of one choice.

    Its noise is a function of the seed, the choice and the position. A seeded choice shares that
    noise with its draft and accepts just the tokens that it would have picked alone, so its output
    does not depend on how much was drafted. An unseeded one accepts by rejection sampling, which
    accepts a little more.
    """

    def __init__(
        self,
        request: Request,
        *,
        biases: IntArray,
        bans: Bans,
        grammar: Grammar | None,
        num_logprobs: int,
        spare_seed: int,
    ) -> None:
        """For choice 0. `biases` are from `bias_edits`. `spare_seed` serves if it has none."""
        params = request.params
        self.request, self.grammar, self.num_logprobs = request, grammar, num_logprobs
        self.is_greedy = params.temperature < GREEDY_BELOW
        self.settings = row_with(
            temperature=0 if self.is_greedy else params.temperature,
            top_k=min(max(params.top_k, 0), 2**30),
            top_p=max(params.top_p, _TINY),
            min_p=params.min_p,
            repetition=max(params.repetition_penalty, _TINY),
            presence=params.presence_penalty,
            frequency=params.frequency_penalty,
        )
        self.uses_rejection = params.seed is None and not self.is_greedy
        self._has_penalties = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        self._biases = biases
        self._seed = spare_seed if params.seed is None else params.seed
        self._index = 0
        self.bans = bans
        self._output: list[int] = []  # kept only if the bans follow it
        self._first_end_position = len(request.prompt) + params.min_tokens

    def fork(self, index: int) -> "Sampler":
        """For another choice of the request, before either has a token."""
        child = copy.copy(self)
        child._index = index
        child._output = []
        child._history = History(self._history.start) if self._history else None
        child.grammar = self.grammar.fork() if self.grammar else None
        return child

    @functools.cached_property
    def _history(self) -> History | None:
        """Made at the first sample, so that a waiting request stays small."""
        if self.request.params.repetition_penalty != 1:
            return History(_with_prompt(self._biases, self.request.prompt))
        return History(self._biases) if self._has_penalties or len(self._biases) else None

    @property
    def needs_last_token(self) -> bool:
        """Whether its mask can be known only once the token before is."""
        is_bound = self.grammar is not None and not self.grammar.is_in_free_text
        return is_bound or self.bans.follow_the_output

    def mask_after(self, num_drafted: int) -> IntArray:
        mask = self.bans.mask_after(self._output)
        of_grammar = self.grammar.mask_after(num_drafted) if self.grammar else None
        return mask if of_grammar is None else both(mask, of_grammar)

    def can_sample_after(self, num_drafted: int) -> bool:
        """Not if the grammar's mask there is late, or the draft has left the grammar."""
        return self.grammar is None or self.grammar.mask_after(num_drafted) is not None

    def sample(
        self,
        span: int,
        offset: int,
        position: int,
        recent: Sequence[int],
        proposal: int = 0,
        for_draft: bool = False,
    ) -> Sample:
        """For the token at `position`, where `recent` follow those that were committed."""
        key = 0
        if not self.is_greedy:
            name = f"{self._seed} {self._index} {position} {for_draft and self.uses_rejection}"
            key = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())
        return Sample(
            span,
            offset,
            self.settings,
            key,
            -1 if for_draft else self.num_logprobs,
            proposal=(IS_DRAFT if for_draft else proposal) if self.uses_rejection else 0,
            mask=self.mask_after(len(recent)),
            edits=self._edits_at(position),
            recent=tuple(recent) if self._has_penalties else (),
        )

    def _edits_at(self, position: int) -> IntArray | None:
        edits = self._history.edits if self._history else None
        if position >= self._first_end_position:
            return edits
        if edits is None:
            return self._end_bans
        others = edits[~np.isin(edits[:, _TOKEN], self.bans.end_tokens)]
        return np.concatenate([others, self._end_bans])

    @functools.cached_property
    def _end_bans(self) -> IntArray:
        return bias_edits(dict.fromkeys(self.bans.end_tokens, -math.inf))

    def commit(self, token: int) -> None:
        if self.bans.follow_the_output:
            self._output.append(token)
        if self._has_penalties and self._history:
            self._history.count(token)
        if self.grammar:
            self.grammar.consume(token)
