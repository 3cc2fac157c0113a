"""Beam search, with the scoring and stopping of transformers' defaults."""

from dataclasses import dataclass

from mlc_paged.engine.messages import Delta, Logprobs, Request
from mlc_paged.engine.sequence import Sequence


def num_candidates(width: int, num_eos_tokens: int) -> int:
    """Enough that `width` are left even if every beam's best tokens end it."""
    return max(2, 1 + num_eos_tokens) * width


@dataclass(frozen=True)
class Candidate:
    parent: Sequence
    token: int
    logprob: float  # of all generated tokens

    @property
    def score(self) -> float:
        """Finished beams compete by their mean logprob."""
        return self.logprob / (len(self.parent.tokens) + 1 - self.parent.num_prompt_tokens)


class BeamSearch:
    def __init__(
        self, request: Request, first: Sequence, eos_token_ids: frozenset[int], num_allowed: int
    ) -> None:
        self.request, self.width = request, request.params.n
        self.eos_token_ids, self.num_allowed = eos_token_ids, num_allowed
        self.beams = {first: 0.0}  # and their logprobs so far
        self._candidates: dict[Sequence, list[Candidate]] = {}
        self._finished: list[Candidate] = []

    def report(self, beam: Sequence, logprobs: Logprobs) -> bool:
        """Gives whether every beam has now reported."""
        self._candidates[beam] = [
            Candidate(beam, token, self.beams[beam] + logprob)
            for token, logprob in logprobs.items()
            if token < self.num_allowed
        ]
        return len(self._candidates) == len(self.beams)

    def advance(self) -> list[Candidate]:
        """The beams to go on with: none once the search is over."""
        candidates = sorted(
            (c for beam in self.beams for c in self._candidates.pop(beam)), key=lambda c: -c.logprob
        )

        def ends(candidate: Candidate) -> bool:
            return (
                candidate.token in self.eos_token_ids
                or len(candidate.parent.tokens) + 1 == candidate.parent.max_length
            )

        self._finished += filter(ends, candidates[: self.width])
        self._finished = sorted(self._finished, key=lambda c: -c.score)[: self.width]
        live = [candidate for candidate in candidates if not ends(candidate)][: self.width]
        if live and len(self._finished) == self.width and live[0].score <= self._finished[-1].score:
            return []
        return live

    def results(self) -> list[Delta]:
        deltas = []
        for index, beam in enumerate(self._finished):
            tokens = [*beam.parent.tokens[beam.parent.num_prompt_tokens :], beam.token]
            delta = Delta(
                self.request.id,
                index,
                tokens,
                finish_reason="length",
                cumulative_logprob=beam.logprob,
            )
            if beam.token in self.eos_token_ids:
                delta.finish_reason, delta.stop_token = "stop", beam.token
            deltas.append(delta)
        return deltas
