"""Drafts: how many tokens each sequence should try, and which."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial

from mlc_paged.engine.blocks import BlockPool
from mlc_paged.engine.grammar import masks
from mlc_paged.engine.sequence import Chunk, Sequence
from mlc_paged.runtime.executor import DRAFT, Executor
from mlc_paged.runtime.steps import Results, Span

MEMORY = 0.9  # what is kept of a sequence's acceptance record at each new draft
PROBE_INTERVAL = 16  # steps without drafts, after which a few sequences try one again
MIN_CHANCE = 0.1  # of being reached, for a drafted token to be worth its row
MIN_GAIN = 1.03
MAX_DRAFT_COST = 0.3  # a costlier draft model cannot pay, but the user asked for it
NGRAM_SIZES = (4, 3, 2)


@dataclass
class Draft:
    """`tokens` go to the device.

    A draft model's are names, and `sources` say where they are from.
    """

    tokens: list[int] = field(default_factory=list)
    sources: list[tuple[Results, int]] = field(default_factory=list)

    def ids(self) -> list[int]:
        """Waits for the draft model."""
        return (
            [max(results.tokens[i], 0) for results, i in self.sources]
            if self.sources
            else self.tokens
        )


def _look_ahead(drafts: dict[Sequence, Draft]) -> None:
    """Computes the grammars' masks after the drafted tokens, as far as a short wait allows."""
    tasks = []
    for seq, draft in drafts.items():
        if grammar := seq.sampler.grammar:
            tasks.append((seq.group, partial(grammar.lookahead().follow, draft.ids())))
    masks.run_briefly(tasks)


class Drafter(ABC):
    def __init__(self, max_tokens: int, cheap_rows: float, token_cost: float) -> None:
        """`token_cost` is the time to draft one token, in target steps."""
        self.max_tokens, self.cheap_rows, self.token_cost = max_tokens, cheap_rows, token_cost
        self.num_drafted = self.num_accepted = 0
        self._idle_steps = PROBE_INTERVAL
        self._next_probe = 0

    def choose_lengths(self, seqs: list[Sequence]) -> dict[Sequence, int]:
        """The lengths with the most expected tokens for the time, given each one's record."""
        rates = {seq: seq.draft.accepted / seq.draft.tested for seq in seqs if self.room(seq) > 0}
        lengths: dict[Sequence, int] = {}
        best: dict[Sequence, int] = {}
        tokens, rows = float(len(seqs)), len(seqs)
        best_speed = MIN_GAIN * tokens / self._step_time(rows)
        for length in range(1, self.max_tokens + 1):
            chances = {
                seq: rate**length
                for seq, rate in rates.items()
                if rate**length >= MIN_CHANCE and self.room(seq) >= length
            }
            lengths |= dict.fromkeys(chances, length)
            tokens, rows = tokens + sum(chances.values()), rows + len(chances)
            speed = tokens / (
                self._step_time(rows) + length * self.token_cost * self._step_time(len(lengths))
            )
            if speed > best_speed:
                best, best_speed = dict(lengths), speed
            elif rows > self.cheap_rows:
                break
        self._idle_steps = 0 if best else self._idle_steps + 1
        return self._probe(list(rates)) if rates and self._idle_steps > PROBE_INTERVAL else best

    def shortened(self, lengths: dict[Sequence, int]) -> dict[Sequence, int]:
        """To the room that is left, if the sequences have grown since `choose_lengths`."""
        rooms = {seq: self.room(seq) for seq in lengths if not seq.is_done}
        return {seq: min(lengths[seq], room) for seq, room in rooms.items() if room > 0}

    def record(self, seq: Sequence, drafted: int, accepted: int) -> None:
        """Tokens after the first rejection say nothing of the draft's quality."""
        self.num_drafted, self.num_accepted = (
            self.num_drafted + drafted,
            self.num_accepted + accepted,
        )
        seq.draft.accepted = MEMORY * seq.draft.accepted + accepted
        seq.draft.tested = MEMORY * seq.draft.tested + min(accepted + 1, drafted)

    def room(self, seq: Sequence) -> int:
        """The longest draft that could be of use: the target adds one token of its own."""
        if seq.request.is_beam_search or seq.sampler.bans.follow_the_output:
            return 0
        return seq.max_length - seq.length - 1

    def _step_time(self, rows: int) -> float:
        return max(1, rows / self.cheap_rows)

    def _probe(self, seqs: list[Sequence]) -> dict[Sequence, int]:
        count = max(1, len(seqs) // 8)
        self._idle_steps, self._next_probe = 0, self._next_probe + count
        return {seqs[(self._next_probe - i) % len(seqs)]: 1 for i in range(1, count + 1)}

    @abstractmethod
    def propose(self, chunks: list[Chunk]) -> dict[Sequence, Draft]:
        """Up to `num_drafts` tokens for each chunk."""


class NgramDrafter(Drafter):
    """Proposes what followed the last time that the sequence ended as it does now."""

    def propose(self, chunks: list[Chunk]) -> dict[Sequence, Draft]:
        drafts = {}
        for chunk in chunks:
            seq = chunk.seq
            text = seq.draft.text = seq.draft.text + "".join(
                map(chr, seq.tokens[len(seq.draft.text) :])
            )
            for size in NGRAM_SIZES:
                if len(text) > size and (found := text.rfind(text[-size:], 0, -1)) >= 0:
                    following = seq.tokens[found + size : found + size + chunk.num_drafts]
                    tokens = list(itertools.islice(itertools.cycle(following), chunk.num_drafts))
                    drafts[seq] = Draft(tokens)
                    break
        _look_ahead(drafts)
        for seq, draft in drafts.items():
            while not seq.sampler.can_sample_after(len(draft.tokens)):
                draft.tokens.pop()
        return drafts


class ModelDrafter(Drafter):
    """Samples from a smaller model. Its cache lags, and catches up only when a draft is due."""

    def __init__(
        self, max_tokens: int, executor: Executor, pool: BlockPool, step_tokens: int
    ) -> None:
        super().__init__(max_tokens, executor.cheap_rows, min(executor.draft_cost, MAX_DRAFT_COST))
        self.executor, self.pool, self.step_tokens = executor, pool, step_tokens
        self.max_seq_len = executor.models[DRAFT].metadata["max_seq_len"]

    def room(self, seq: Sequence) -> int:
        return min(super().room(seq), self.max_seq_len - seq.length + 1)

    def record(self, seq: Sequence, drafted: int, accepted: int) -> None:
        super().record(seq, drafted, accepted)
        seq.draft.num_computed += self._num_reusable(drafted, accepted)

    def propose(self, chunks: list[Chunk]) -> dict[Sequence, Draft]:
        """Each step feeds on the device's last samples, so without a grammar none waits."""
        spans = self._catch_up(chunks)
        active = [c for c in chunks if c.seq in spans and c.seq.draft.num_computed == c.end]
        drafts = {chunk.seq: Draft() for chunk in active}
        while spans:
            numbers = {seq: number for number, seq in enumerate(spans)}
            samples = []
            for chunk in active:
                seq = chunk.seq
                recent = drafts[seq].tokens
                place = (numbers[seq], len(spans[seq].tokens) - 1, chunk.end + len(recent))
                samples.append(seq.sampler.sample(*place, recent, for_draft=True))
            results = self.executor.launch(DRAFT, list(spans.values()), samples)
            for number, chunk in enumerate(active):
                drafts[chunk.seq].tokens.append(results.name(number))
                drafts[chunk.seq].sources.append((results, number))
            _look_ahead({chunk.seq: drafts[chunk.seq] for chunk in active})
            spans = {}
            for chunk in active:
                seq = chunk.seq
                tokens = drafts[seq].tokens
                if len(tokens) < chunk.num_drafts and seq.sampler.can_sample_after(len(tokens)):
                    spans[seq] = self._drafted_span(seq, tokens[-1], chunk.start + len(tokens))
            active = [chunk for chunk in active if chunk.seq in spans]
        return drafts

    def _catch_up(self, chunks: list[Chunk]) -> dict[Sequence, Span]:
        """The tokens that the draft has not seen, as far as one step's budget goes."""
        spans, budget, size = {}, self.step_tokens, self.pool.block_size
        for chunk in sorted(chunks, key=lambda chunk: chunk.end - chunk.seq.draft.num_computed):
            # The draft does without whatever the target's sliding window has left behind.
            seq = chunk.seq
            table = seq.tables[0]
            origin = table.first_block * size
            start = max(self._resume_point(chunk), origin)
            end = min(chunk.end, start + budget)
            if end > start:
                budget -= end - start
                seq.draft.num_computed = end
                self.pool.drafted.update(
                    table.blocks[max((start - origin) // size - 1, 0) : (end - origin) // size]
                )
                spans[seq] = self._known_span(seq, start, end)
        return spans

    def _num_reusable(self, drafted: int, accepted: int) -> int:
        """Of a draft's tokens, in its cache. The last was never an input."""
        return min(accepted, drafted - 1)

    def _resume_point(self, chunk: Chunk) -> int:
        return min(chunk.seq.draft.num_computed, chunk.start)

    def _known_span(self, seq: Sequence, start: int, end: int) -> Span:
        return seq.span(seq.tokens[start:end], start)

    def _drafted_span(self, seq: Sequence, token: int, position: int) -> Span:
        return seq.span([token], position)
