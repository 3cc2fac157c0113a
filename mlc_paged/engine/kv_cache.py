"""Gives sequences their blocks: a table for each group of layers, all from one pool.

A group with a sliding window gives back the blocks behind it. Those stay in the prefix cache until
they are evicted. A cached prefix counts only if every group has the blocks that it would read.
"""

import bisect
import math
from array import array
from dataclasses import dataclass

from mlc_paged.engine.blocks import BlockPool
from mlc_paged.engine.sequence import Chunk, Sequence, Table

MIN_CHUNK = 2048  # GEMMs are at full speed with this many rows


@dataclass(frozen=True)
class Prefix:
    num_blocks: int
    hits: list[list[int]]  # for each group, the last of those blocks, as far as it sees


class KVCacheManager:
    def __init__(
        self,
        pool: BlockPool,
        windows: tuple[int | None, ...],
        *,
        step_tokens: int,
        prefix_caching: bool,
    ) -> None:
        self.pool = pool
        self.windows = windows
        self.prefix_caching = prefix_caching
        self.block_size = pool.block_size
        self.max_chunk = self._choose_max_chunk(step_tokens)

    def clear(self) -> None:
        self.pool.clear()

    def stats(self) -> dict[str, float]:
        pool = self.pool
        num_groups = len(self.windows)  # users count a block of each as one
        return {
            "num_blocks": pool.num_blocks // num_groups,
            "num_used_blocks": math.ceil((pool.num_blocks - pool.num_available) / num_groups),
            "cache_usage": 1 - pool.num_available / pool.num_blocks,
            "num_states": 0,
            "num_used_states": 0,
        }

    def num_slots(self, max_seq_len: int) -> int:
        """The longest sequence that the pool holds, if it is alone."""
        lengths = range(max_seq_len + 1)
        return bisect.bisect_right(lengths, self.pool.num_blocks, key=self.peak_blocks) - 1

    def peak_blocks(self, length: int) -> int:
        """The most that a sequence holds on its way to this length."""
        whole = self.pool.blocks_for(length)
        total = 0
        for window in self.windows:
            # A chunk and the window before it can start at a block's last slot.
            in_view = self.pool.blocks_for(window + self.max_chunk - 2) + 1 if window else whole
            total += min(whole, in_view)
        return total

    def find_prefix(self, seq: Sequence) -> Prefix:
        """The longest cached start of a waiting sequence."""
        found: list[list[int]] = [[] for _ in self.windows]
        run_starts = [0] * len(self.windows)  # of each group's latest unbroken hits
        longest = 0
        for number in range(seq.first_unscored // self.block_size if self.prefix_caching else 0):
            key = seq.key_of(number, self.block_size)
            is_usable = True
            for group, window in enumerate(self.windows):
                block = self.pool.find((group, key))
                found[group].append(-1 if block is None else block)
                if block is None:
                    run_starts[group] = number + 1
                next_position = (number + 1) * self.block_size
                is_usable &= run_starts[group] <= self._first_visible(window, next_position)
            if is_usable:
                longest = number + 1
            elif self.windows[0] is None and run_starts[0]:
                break
        firsts = (self._first_visible(window, longest * self.block_size) for window in self.windows)
        hits = [blocks[first:longest] for blocks, first in zip(found, firsts, strict=True)]
        return Prefix(longest, hits)

    def can_admit(self, seq: Sequence, prefix: Prefix) -> bool:
        start = prefix.num_blocks * self.block_size
        needed = sum(not self.pool.users[block] for hits in prefix.hits for block in hits)
        for window in self.windows:
            needed += self.pool.blocks_for(self._reach(seq, start, window)) - prefix.num_blocks
        return needed <= self.pool.num_available

    def admit(self, seq: Sequence, prefix: Prefix) -> None:
        for hits in prefix.hits:
            self.pool.share(hits)
            first_block = prefix.num_blocks - len(hits)
            seq.tables.append(Table(array("i", hits), first_block, prefix.num_blocks))
        seq.num_computed = prefix.num_blocks * self.block_size
        self.extend(seq)
        hits = prefix.hits[0]  # a draft model uses the first table
        drafted = next((i for i, b in enumerate(hits) if b not in self.pool.drafted), len(hits))
        seq.draft.num_computed = (seq.tables[0].first_block + drafted) * self.block_size

    def has_own_slot(self, seq: Sequence) -> bool:
        """Whether the next token neither starts nor fills a block, nor has to copy one."""
        number, offset = divmod(seq.num_computed, self.block_size)
        table = seq.tables[0]  # an unfilled block is shared in every group or in none
        return (
            0 < offset < self.block_size - 1
            and self.pool.users[table.blocks[number - table.first_block]] == 1
        )

    def slide(self, seq: Sequence) -> None:
        """Releases the blocks that the next token cannot see."""
        for window, table in zip(self.windows, seq.tables, strict=True):
            if behind := self._first_visible(window, seq.num_computed) - table.first_block:
                self.pool.release(table.blocks[:behind])
                del table.blocks[:behind]
                table.first_block += behind
                table.num_registered = max(table.num_registered, table.first_block)

    def can_extend(self, seq: Sequence) -> bool:
        needed = 0
        for window, table in zip(self.windows, seq.tables, strict=True):
            needed += self._num_missing(table, self._reach(seq, seq.num_computed, window))
            needed += self._shared_place(table, seq.num_computed) is not None
        return needed <= self.pool.num_available

    def extend(self, seq: Sequence) -> list[tuple[int, int]]:
        """Gives it blocks of its own for its next chunk, and says which to copy into them."""
        copies = []
        for window, table in zip(self.windows, seq.tables, strict=True):
            if (place := self._shared_place(table, seq.num_computed)) is not None:
                source = table.blocks[place]
                table.blocks[place] = self.pool.allocate()
                copies.append((source, table.blocks[place]))
                self.pool.release([source])
            self._grow(table, self._reach(seq, seq.num_computed, window))
        return copies

    def reserve_drafts(self, seq: Sequence, end: int, wanted: int) -> int:
        """Gives how many tokens after `end` now have slots."""
        held = (seq.tables[0].first_block + len(seq.tables[0].blocks)) * self.block_size
        spare = self.pool.num_available // len(seq.tables) * self.block_size
        count = min(wanted, held + spare - end) if seq.length == end else 0
        for table in seq.tables:
            self._grow(table, end + count)
        return count

    def finish_schedule(self, chunks: list[Chunk]) -> None:
        """Once a step's chunks are settled. Blocks need nothing more."""

    def register(self, seq: Sequence) -> None:
        """Offers the prefix cache the blocks that are full of known tokens."""
        num_full = min(seq.num_computed, len(seq.tokens)) // self.block_size
        for group, table in enumerate(seq.tables if self.prefix_caching else ()):
            while table.num_registered < num_full:
                key = seq.key_of(table.num_registered, self.block_size)
                block = table.blocks[table.num_registered - table.first_block]
                self.pool.register(block, (group, key))
                table.num_registered += 1

    def rewind(self, seq: Sequence) -> None:
        """After a draft: keeps the keys of accepted tokens, and only their blocks."""
        seq.num_computed = len(seq.tokens) - 1
        for table in seq.tables:
            needed = self.pool.blocks_for(seq.num_computed) - table.first_block
            self.pool.release(table.blocks[needed:])
            del table.blocks[needed:]

    def fork(self, parent: Sequence, child: Sequence) -> None:
        end = self.pool.blocks_for(child.num_computed)
        for table in parent.tables:
            blocks = table.blocks[: end - table.first_block]
            self.pool.share(blocks)
            child.tables.append(Table(blocks, table.first_block, table.num_registered))

    def release(self, seq: Sequence) -> None:
        # The widest group last, so that its blocks are evicted last.
        for table in reversed(seq.tables):
            self.pool.release(table.blocks)
        seq.tables = []
        seq.num_computed = 0

    def _choose_max_chunk(self, step_tokens: int) -> int:
        """A sliding group holds a whole chunk besides its window."""
        widest = max(filter(None, self.windows), default=None)
        if widest is None:
            return step_tokens
        if self.windows[0] is None:
            return min(step_tokens, max(2 * widest, MIN_CHUNK))
        # If every layer slides and the pool holds a window, any length fits, a chunk at a time.
        room = (self.pool.num_blocks // len(self.windows) - 1) * self.block_size - widest + 2
        return min(step_tokens, room) if room > 0 else step_tokens

    def _reach(self, seq: Sequence, start: int, window: int | None) -> int:
        """The end of the tokens to hold blocks for: all, so that no prompt is begun in vain."""
        return min(seq.length, start + self.max_chunk) if window else seq.length

    def _first_visible(self, window: int | None, position: int) -> int:
        """In blocks."""
        return max(position + 1 - window, 0) // self.block_size if window else 0

    def _num_missing(self, table: Table, end: int) -> int:
        return max(self.pool.blocks_for(end) - table.first_block - len(table.blocks), 0)

    def _grow(self, table: Table, end: int) -> None:
        table.blocks.extend([self.pool.allocate() for _ in range(self._num_missing(table, end))])

    def _shared_place(self, table: Table, position: int) -> int | None:
        """Where the table has this position's block, if another sequence holds that too."""
        place = position // self.block_size - table.first_block
        is_shared = place < len(table.blocks) and self.pool.users[table.blocks[place]] > 1
        return place if is_shared else None
