"""Drafts with a model that has recurrent layers, and so cannot forget a rejected token."""

from collections import OrderedDict
from dataclasses import dataclass

from mlc_paged.engine.blocks import BlockPool
from mlc_paged.engine.sequence import Chunk, Sequence
from mlc_paged.engine.speculation import Draft, ModelDrafter
from mlc_paged.runtime.executor import Executor
from mlc_paged.runtime.steps import NO_STATE, Span, StateMoves

MAX_DRAFTING_SEQS = 32  # in larger batches a draft seldom pays
STATES_A_DRAFT = 2


@dataclass
class _Slots:
    known: int  # has taken in only the sequence's own tokens
    drafted: int  # goes on from there, and is thrown away
    length: int = 0  # of `known`


class RecurrentDrafter(ModelDrafter):
    """The next draft takes the accepted tokens in again.

    A sequence that is new, or has lost its slots to another, starts from its first token.
    """

    def __init__(
        self, max_tokens: int, executor: Executor, pool: BlockPool, step_tokens: int, max_seqs: int
    ) -> None:
        super().__init__(max_tokens, executor, pool, step_tokens)
        self._max_seqs = max_seqs
        self._slots: OrderedDict[Sequence, _Slots] = OrderedDict()  # the latest user last

    def propose(self, chunks: list[Chunk]) -> dict[Sequence, Draft]:
        chunks = chunks[: self._max_seqs]
        for chunk in chunks:
            if chunk.seq in self._slots:
                self._slots.move_to_end(chunk.seq)
        for chunk in chunks:
            if chunk.seq not in self._slots:
                self._slots[chunk.seq] = self._take_slots()
        return super().propose(chunks)

    def _take_slots(self) -> _Slots:
        first = STATES_A_DRAFT * len(self._slots)
        if len(self._slots) == self._max_seqs:
            owner = next((seq for seq in self._slots if seq.is_done), next(iter(self._slots)))
            first = self._slots.pop(owner).known
        return _Slots(known=first, drafted=first + 1)

    def _num_reusable(self, drafted: int, accepted: int) -> int:
        return 0

    def _resume_point(self, chunk: Chunk) -> int:
        length = self._slots[chunk.seq].length
        return length if length <= super()._resume_point(chunk) else 0

    def _known_span(self, seq: Sequence, start: int, end: int) -> Span:
        slots = self._slots[seq]
        read = slots.known if 0 < start == slots.length else NO_STATE
        slots.length = end
        return seq.span(seq.tokens[start:end], start, StateMoves(read, {end: slots.known}))

    def _drafted_span(self, seq: Sequence, token: int, position: int) -> Span:
        slots = self._slots[seq]
        read = slots.known if position == slots.length else slots.drafted
        return seq.span([token], position, StateMoves(read, {position + 1: slots.drafted}))
