"""What the engine asks of the device in one step, and what comes back.

A token is an id, or a negative name for one that an earlier step sampled and the host may not have
seen yet.
"""

from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlc_paged.runtime.checks import IntArray
from mlc_paged.runtime.queues import Fetch

NO_TOKEN = -1  # sampled where the logits are not finite, or nothing is allowed


class Span(NamedTuple):
    """New tokens of one sequence."""

    tokens: list[int]
    start: int  # the position of the first
    blocks: "array[int]"  # int32, so that a long table is copied as bytes
    first_block: int = 0  # the number of earlier ones, which a sliding window has left behind


class Distribution(NamedTuple):
    """The default is greedy."""

    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    repetition: float = 1
    presence: float = 0
    frequency: float = 0
    top_k: int = 0


class Sample(NamedTuple):
    """A token to pick, or to score, from the logits after one token of a span."""

    span: int
    offset: int
    distribution: Distribution = Distribution()
    key: int = 0  # 64 bits that fix the noise
    num_logprobs: int = -1  # top tokens to report; with -1, not even the picked one is scored
    given: int = -1  # score this token and pick none
    proposal: int = 0  # the name of a drafted token, to accept or replace by rejection sampling
    mask: IntArray | None = None  # a bit for each allowed token
    edits: IntArray | None = None  # [n, 3]: token, count in the output or -1 if unseen, float bias
    recent: tuple[int, ...] = ()  # output tokens that `edits` does not count


@dataclass
class Results:
    """Reading a value waits for the step."""

    fetch: Fetch
    starts: list[int]  # of each sample's words, and then their end
    first_cell: int

    def name(self, sample: int) -> int:
        """Stands for the sample's token in the steps up to and including the next of the target."""
        return -1 - (self.first_cell + sample)

    @cached_property
    def _words(self) -> IntArray:
        return self.fetch()

    @cached_property
    def tokens(self) -> list[int]:
        return self._words[self.starts[:-1]].tolist()

    def logprobs(self, sample: int) -> dict[int, float]:
        """The sample's own token, and then the top ones, best first."""
        pairs = self._words[self.starts[sample] : self.starts[sample + 1]]
        return dict(zip(pairs[::2].tolist(), pairs[1::2].view(np.float32).tolist(), strict=True))
