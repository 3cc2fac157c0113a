"""Decides which tokens each step computes, and which sequences give up their blocks.

Steps run on the device in the order of their launch. So a block counts as filled once its step is
scheduled, and can be given away as soon as no later step needs it.
"""

import itertools
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from mlc_paged.engine.adapter_turns import AdapterTurns
from mlc_paged.engine.kv_cache import KVCacheManager
from mlc_paged.engine.quota import Quota
from mlc_paged.engine.sequence import Chunk, Sequence


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_seqs: int
    max_tokens: int
    max_samples: int  # rows of logits
    max_adapters: int = 0


@dataclass
class Schedule:
    quota: Quota
    tokens_left: int
    extra_samples_left: int  # beyond one for each sequence
    chunks: list[Chunk] = field(default_factory=list)
    # (source, destination) blocks, to copy before the step
    copies: list[tuple[int, int]] = field(default_factory=list)


class Scheduler:
    """First come, first served. The oldest sequence can take all blocks, so it always advances."""

    def __init__(self, cache: KVCacheManager, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # these hold no blocks
        self.running: dict[Sequence, None] = {}  # oldest first
        self.parked: dict[Sequence, None] = {}  # beams that wait for the others of their step
        self.num_preemptions = self.num_prompt_tokens = self.num_cached_tokens = 0

    @property
    def has_backlog(self) -> bool:
        """Whether the waiting sequences alone would fill a step."""
        totals = itertools.accumulate(seq.length for seq in self.waiting)
        return any(total >= self.limits.max_tokens for total in totals)

    def add(self, seq: Sequence) -> None:
        seq.added_at = time.monotonic()
        self.waiting[seq] = None

    def clear(self) -> None:
        for group in (self.running, self.waiting, self.parked):
            group.clear()
        self.cache.clear()

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self.cache.fork(parent, child)
        if any(table.blocks for table in child.tables):
            self.running[child] = None
        else:
            self._requeue(child)

    def park(self, seq: Sequence) -> None:
        self._unlist(seq)
        self.parked[seq] = None

    def remove(self, seq: Sequence) -> None:
        self._unlist(seq)
        self.cache.release(seq)

    def schedule(self, draft_lengths: dict[Sequence, int], quota: Quota) -> Schedule:
        """Drafts get only the room that is left over, and never preempt."""
        limits = self.limits
        step = Schedule(quota, limits.max_tokens, limits.max_samples - limits.max_seqs)
        preemptions = self.num_preemptions
        has_own_slot = self.cache.has_own_slot
        for seq in list(self.running):
            if self._is_full(step) or seq not in self.running:
                break
            length = seq.length
            is_rationed = quota.applies_to_all or seq.group.max_seqs
            if length >= seq.max_length or (is_rationed and not quota.allows(seq)):
                continue
            if seq.num_computed == length - 1 and not is_rationed and has_own_slot(seq):
                step.chunks.append(Chunk(seq, length - 1, length))  # most are such, so be quick
                step.tokens_left -= 1
                seq.num_computed = length
            elif self._make_room(seq, step):
                self._take(seq, step)
        if preemptions == self.num_preemptions:
            self._admit_waiting(step)
        for chunk in step.chunks:
            if chunk.end - chunk.start == 1 and chunk.seq in draft_lengths:
                self._reserve_drafts(chunk, draft_lengths[chunk.seq], step)
        self.cache.finish_schedule(step.chunks)
        return step

    def _admit_waiting(self, step: Schedule) -> None:
        """In order, except that others may pass one that lacks quota or an adapter's slot."""
        if not self.waiting:
            return
        turns = AdapterTurns(self.limits.max_adapters, itertools.chain(self.running, self.parked))
        preemptions = self.num_preemptions
        admitted = []
        for seq in self.waiting:
            if self._is_full(step) or len(self.running) >= self.limits.max_seqs:
                break
            if not step.quota.allows(seq) or not turns.admits(seq):
                continue
            if preemptions != self.num_preemptions or not self._admit(seq):
                break
            admitted.append(seq)
            self._take(seq, step)
        for seq in admitted:
            del self.waiting[seq]

    def _is_full(self, step: Schedule) -> bool:
        return not step.tokens_left or len(step.chunks) == self.limits.max_seqs

    def _take(self, seq: Sequence, step: Schedule) -> None:
        start = seq.num_computed
        end = min(seq.length, start + self.cache.max_chunk, start + step.tokens_left)
        if seq.num_unscored:
            end = min(end, seq.first_unscored + 1 + step.extra_samples_left)
        end = start + step.quota.take(seq, end - start)
        if seq.num_unscored:
            step.extra_samples_left -= max(end - seq.first_unscored - 1, 0)
        step.chunks.append(Chunk(seq, start, end))
        step.tokens_left -= end - start
        seq.num_computed = end
        self.cache.register(seq)

    def _make_room(self, seq: Sequence, step: Schedule) -> bool:
        """Gives `seq` blocks of its own to write to, or preempts it if it is the youngest left."""
        self.cache.slide(seq)
        while not self.cache.can_extend(seq):
            if not self._strip_parked():
                youngest = next(reversed(self.running))
                self._requeue(youngest)
                self.num_preemptions += 1
                if youngest is seq:
                    return False
        step.copies += self.cache.extend(seq)
        return True

    def _admit(self, seq: Sequence) -> bool:
        prefix = self.cache.find_prefix(seq)
        while not self.cache.can_admit(seq, prefix):
            if self.running or not self._strip_parked():
                return False
        self.cache.admit(seq, prefix)
        if seq.num_cached is None:
            seq.num_cached = seq.num_computed
            seq.queued_s = time.monotonic() - seq.added_at
            self.num_prompt_tokens += seq.length
            self.num_cached_tokens += seq.num_cached
        self.running[seq] = None
        return True

    def _reserve_drafts(self, chunk: Chunk, wanted: int, step: Schedule) -> None:
        wanted = min(wanted, step.tokens_left, step.extra_samples_left)
        chunk.num_drafts = self.cache.reserve_drafts(chunk.seq, chunk.end, wanted)
        step.tokens_left -= chunk.num_drafts
        step.extra_samples_left -= chunk.num_drafts

    def _strip_parked(self) -> bool:
        """Takes the blocks of one parked beam, if any has some.

        Its successors compute them again.
        """
        holder = next((seq for seq in self.parked if seq.tables), None)
        if holder:
            self.cache.release(holder)
            self.num_preemptions += 1
        return holder is not None

    def _requeue(self, seq: Sequence) -> None:
        self.remove(seq)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)

    def _unlist(self, seq: Sequence) -> None:
        for group in (self.running, self.waiting, self.parked):
            group.pop(seq, None)
