"""The pool of cache blocks: reference counts, and the prefix cache with its LRU eviction."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full block by all tokens up to its end. A collision would leak another's text."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockPool:
    """A block is in use, evictable (unused, but known by its key), or free."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.clear()

    def clear(self) -> None:
        self.users = [0] * self.num_blocks
        self.drafted: set[int] = set()  # blocks that the draft model's cache has filled too
        self._free = list(reversed(range(self.num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self.drafted.discard(block)
        self.users[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self.users[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first, so that shared prefixes are evicted last.
        for block in reversed(blocks):
            self.users[block] -= 1
            if self.users[block] == 0:
                if block in self._key_of:
                    self._evictable[block] = None
                else:
                    self._free.append(block)

    def register(self, block: int, key: Hashable) -> None:
        if key not in self._block_of and block not in self._key_of:
            self._block_of[key], self._key_of[block] = block, key

    def is_private(self, block: int) -> bool:
        """Whether its one user may overwrite it."""
        return self.users[block] == 1 and block not in self._key_of

    def forget(self, block: int) -> None:
        """Takes it out of the prefix cache."""
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]
        if block in self._evictable:
            del self._evictable[block]
            self._free.append(block)

    def find(self, key: Hashable) -> int | None:
        return self._block_of.get(key)
