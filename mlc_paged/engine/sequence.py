"""One choice of a request, or one beam, as the scheduler sees it."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from mlc_paged.engine.blocks import block_key
from mlc_paged.engine.messages import Request
from mlc_paged.runtime.steps import Adapter, BlockTable, Span, StateMoves

if TYPE_CHECKING:
    from mlc_paged.engine.sampling import Sampler


@dataclass(eq=False, kw_only=True)
class Group:
    """The sequences of one client's call: all choices of all its prompts."""

    is_streamed: bool  # then someone waits for each token
    max_seqs: int | None = None  # in one step
    is_computing_masks: bool = False
    grammar_error: str = ""  # one choice's ends them all, before the others spend as much


@dataclass(slots=True)
class Table(BlockTable):
    num_registered: int = 0  # blocks offered to the prefix cache, counted from the very first


@dataclass
class DraftState:
    num_computed: int = 0  # tokens in the draft model's cache
    text: str = ""  # the tokens as characters, for n-gram lookup
    # Decaying counts of drafted tokens that were put to the test. They start out hopeful.
    accepted: float = 1.4
    tested: float = 2.0


@dataclass(slots=True)
class HeldStates:
    """A sequence's slots for recurrent states. Lengths count the tokens that one has taken in."""

    by_length: dict[int, int] = field(default_factory=dict)
    spare: list[int] = field(default_factory=list)  # for the step that is being scheduled
    checkpoints: frozenset[int] = frozenset()  # the lengths to keep in the prefix cache
    passing_key: bytes = b""  # of the latest other block edge, which is kept there until the next


@dataclass(eq=False)
class Sequence:
    """It has no phases: it has tokens, and a count of those whose keys are in the cache."""

    request: Request
    group: Group
    index: int
    tokens: list[int]
    max_length: int
    sampler: "Sampler"
    adapter: Adapter | None = None
    num_computed: int = 0  # counts steps that are launched, too
    unread: list[int] = field(default_factory=list)  # names of tokens sampled after `tokens`
    tables: list[Table] = field(default_factory=list)  # one for each group of layers, or none
    block_keys: list[bytes] = field(default_factory=list)
    num_cached: int | None = None  # tokens found in the prefix cache at first admission
    added_at: float = 0
    queued_s: float = 0  # from then to that admission
    lacks_slot_since: float = math.inf  # for its adapter
    num_unscored: int = 0  # prompt tokens, counted from its end, whose logprobs are still due
    num_unforked: int = 0  # choices that will share this one's prompt
    is_done: bool = False
    states: HeldStates = field(default_factory=HeldStates)
    draft: DraftState = field(default_factory=DraftState)

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.unread)

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.request.prompt)

    @property
    def first_unscored(self) -> int:
        """The first position whose logits are still needed."""
        return (
            self.num_prompt_tokens - 1 - self.num_unscored if self.num_unscored else self.length - 1
        )

    @property
    def is_decoding(self) -> bool:
        return self.num_computed == self.length - 1 >= self.num_prompt_tokens

    def tokens_between(self, start: int, end: int) -> list[int]:
        known = len(self.tokens)
        if start >= known:
            return self.unread[start - known : end - known]
        return self.tokens[start:end] + self.unread[: max(end - known, 0)]

    def span(self, tokens: list[int], start: int, state: StateMoves | None = None) -> Span:
        return Span(tokens, start, self.tables, self.adapter, state)

    def key_of(self, block: int, block_size: int) -> bytes:
        keys = self.block_keys
        root = self.adapter.key if self.adapter else b""
        while len(keys) <= block:
            start = len(keys) * block_size
            keys.append(
                block_key(keys[-1] if keys else root, self.tokens[start : start + block_size])
            )
        return keys[block]

    def branch(self, index: int, tokens: list[int], sampler: "Sampler") -> "Sequence":
        """`tokens` must start with this one's own. The scheduler gives the branch its blocks."""
        child = Sequence(self.request, self.group, index, tokens, self.max_length, sampler)
        child.adapter = self.adapter
        child.num_computed = min(self.num_computed, len(tokens) - 1)
        child.block_keys = list(self.block_keys)
        child.num_cached = self.num_cached
        child.draft = replace(self.draft)
        return child


@dataclass(slots=True)
class Chunk:
    """A sequence's tokens in a step."""

    seq: Sequence
    start: int
    end: int
    num_drafts: int = 0  # tokens after `end` that have room in the step and in the cache
    state: StateMoves | None = None
