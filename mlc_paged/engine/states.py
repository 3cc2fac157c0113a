"""Gives sequences their recurrent states, beside the blocks of their attention layers.

A state cannot be cut back. So wherever a sequence may have to go back, a step leaves a state in a
slot of its own: after each drafted token, and before a token that may be computed again. Otherwise
it advances in place.

A cached prefix must end at a cached state. Those are kept at a few block edges.
"""

from mlc_paged.engine.blocks import BlockPool
from mlc_paged.engine.kv_cache import KVCacheManager, Prefix
from mlc_paged.engine.sequence import Chunk, HeldStates, Sequence
from mlc_paged.runtime.steps import NO_STATE, StateMoves

# Checkpoints lie this far before a prompt's end. A chat's next turn changes its last few tokens,
# and another question changes all that follows the system prompt.
CHECKPOINT_DISTANCES = (8, 64, 512, 4096, 32768)


def _repeated_from(seq: Sequence) -> int | None:
    """Its other choices compute its last token again, as does a grammar whose mask is late."""
    sampler = seq.sampler
    may_pick_again = seq.unread and (sampler.grammar or sampler.bans.follow_the_output)
    return seq.length - 1 if seq.num_unforked or may_pick_again else None


class HybridCacheManager(KVCacheManager):
    """No attention layer slides."""

    def __init__(
        self, pool: BlockPool, num_states: int, *, step_tokens: int, prefix_caching: bool
    ) -> None:
        super().__init__(pool, (None,), step_tokens=step_tokens, prefix_caching=prefix_caching)
        self.states = BlockPool(num_states, block_size=1)

    def clear(self) -> None:
        super().clear()
        self.states.clear()

    def stats(self) -> dict[str, float]:
        count = self.states.num_blocks
        used = count - self.states.num_available
        return super().stats() | {"num_states": count, "num_used_states": used}

    def find_prefix(self, seq: Sequence) -> Prefix:
        """Where the keys go on but no state is, others branch off too. So one is kept there."""
        (hits,) = super().find_prefix(seq).hits
        size = self.block_size
        if self.prefix_caching:
            ends = [seq.num_prompt_tokens - distance for distance in CHECKPOINT_DISTANCES]
            seq.states.checkpoints = frozenset(e // size * size for e in [*ends, len(hits) * size])
        count = len(hits)
        while count and self._cached(seq, count * size) is None:
            count -= 1
        return Prefix(count, [hits[:count]])

    def can_admit(self, seq: Sequence, prefix: Prefix) -> bool:
        hit = self._cached(seq, prefix.num_blocks * self.block_size)
        needed = 1 + (hit is not None and not self.states.users[hit]) + bool(seq.num_unforked)
        return needed <= self.states.num_available and super().can_admit(seq, prefix)

    def admit(self, seq: Sequence, prefix: Prefix) -> None:
        length = prefix.num_blocks * self.block_size
        if (hit := self._cached(seq, length)) is not None:
            self.states.share([hit])
            seq.states.by_length[length] = hit
        super().admit(seq, prefix)

    def has_own_slot(self, seq: Sequence) -> bool:
        held = seq.states.by_length
        return len(held) == 1 and not self._num_fresh(seq) and super().has_own_slot(seq)

    def slide(self, seq: Sequence) -> None:
        """Keeps only the state that its next chunk starts from."""
        self._drop_states(seq, but=seq.num_computed)
        if not self.states.num_available:  # a checkpoint is not worth a preemption
            for slot in seq.states.by_length.values():
                self.states.forget(slot)

    def can_extend(self, seq: Sequence) -> bool:
        return self._num_fresh(seq) <= self.states.num_available and super().can_extend(seq)

    def extend(self, seq: Sequence) -> list[tuple[int, int]]:
        self._reserve(seq, self._num_fresh(seq))
        return super().extend(seq)

    def reserve_drafts(self, seq: Sequence, end: int, wanted: int) -> int:
        count = super().reserve_drafts(seq, end, min(wanted, self.states.num_available))
        self._reserve(seq, count)
        return count

    def finish_schedule(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.state = self._plan_moves(chunk)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        super().fork(parent, child)
        child.states.checkpoints = parent.states.checkpoints
        if child.num_computed:
            slot = parent.states.by_length[child.num_computed]
            child.states.by_length[child.num_computed] = slot
            self.states.share([slot])

    def release(self, seq: Sequence) -> None:
        self._drop_states(seq, but=None)
        seq.states = HeldStates()
        super().release(seq)

    def _key(self, seq: Sequence, length: int) -> bytes:
        return seq.key_of(length // self.block_size - 1, self.block_size)

    def _cached(self, seq: Sequence, length: int) -> int | None:
        return self.states.find(self._key(seq, length)) if length else None

    def _num_fresh(self, seq: Sequence) -> int:
        """The slots that its next chunk needs besides the one that it reads."""
        start = seq.num_computed
        slot = seq.states.by_length.get(start)
        repeated = _repeated_from(seq)
        is_in_place = slot is not None and repeated != start and self.states.is_private(slot)
        return (not is_in_place) + (repeated is not None and repeated > start)

    def _reserve(self, seq: Sequence, count: int) -> None:
        seq.states.spare += [self.states.allocate() for _ in range(count)]

    def _plan_moves(self, chunk: Chunk) -> StateMoves:
        """If no reserved slot is left for the end's state, it overwrites the start's."""
        held = chunk.seq.states
        read = held.by_length.get(chunk.start, NO_STATE)
        drafted = range(chunk.end + 1, chunk.end + 1 + chunk.num_drafts)
        writes = {length: held.spare.pop() for length in drafted}
        repeated = _repeated_from(chunk.seq)
        if repeated is not None and chunk.start < repeated < chunk.end:
            writes[repeated] = held.spare.pop()
        writes[chunk.end] = held.spare.pop() if held.spare else held.by_length.pop(chunk.start)
        self.states.release(held.spare)
        held.spare.clear()
        if chunk.end - chunk.start > 1:
            for length in sorted(held.checkpoints - writes.keys(), reverse=True):
                if chunk.start < length < chunk.end and self.states.num_available:
                    writes[length] = self.states.allocate()
        held.by_length |= writes
        return StateMoves(read, writes)

    def _drop_states(self, seq: Sequence, but: int | None) -> None:
        """First it offers the prefix cache those that are at block edges, after known tokens."""
        held = seq.states.by_length
        known = min(seq.num_computed, len(seq.tokens)) if self.prefix_caching else 0
        lengths = sorted(held)
        for length in lengths:
            if length <= known and length % self.block_size == 0:
                self._offer(seq, length)
        self.states.release([held.pop(length) for length in lengths if length != but])

    def _offer(self, seq: Sequence, length: int) -> None:
        held = seq.states
        key = self._key(seq, length)
        if self.states.find(key) is not None:
            return
        self.states.register(held.by_length[length], key)
        if length not in held.checkpoints:
            if (earlier := self.states.find(held.passing_key)) is not None:
                self.states.forget(earlier)
            held.passing_key = key
