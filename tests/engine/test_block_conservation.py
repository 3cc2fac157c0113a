"""The whole engine on a simulated device, whose slots hold the very prefix that was written."""

import itertools
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mlc_paged import SamplingParams
from mlc_paged.engine.admission import Admission
from mlc_paged.engine.bans import ANY_TOKEN
from mlc_paged.engine.blocks import BlockPool
from mlc_paged.engine.engine import Engine
from mlc_paged.engine.kv_cache import KVCacheManager
from mlc_paged.engine.messages import Request
from mlc_paged.engine.quota import Pacer
from mlc_paged.engine.recurrent_drafter import RecurrentDrafter
from mlc_paged.engine.scheduler import Limits, Scheduler
from mlc_paged.engine.speculation import ModelDrafter, NgramDrafter
from mlc_paged.engine.states import HybridCacheManager
from mlc_paged.runtime.executor import DRAFT
from mlc_paged.runtime.steps import NO_STATE, Adapter, Results

BLOCK_SIZE, VOCABULARY, MAX_LENGTH, EXTRA_SAMPLES = 4, 5, 40, 6
ADAPTERS = [Adapter(key=bytes([number]), values=None) for number in range(3)]
WINDOWS = [(None,), (None,), (2,), (5,), (11,), (None, 2), (None, 5, 5), (None, None, 11), (11, 3)]


def next_token(prefix, is_draft=False):
    mixed = hash(tuple(prefix)) >> 8
    return (mixed + (is_draft and mixed % 3 == 0)) % VOCABULARY


class SimulatedExecutor:
    cheap_rows, draft_cost, long_step_rows = 100, 0.01, 0

    def __init__(self, limits, windows, overlap, has_states):
        self.limits, self.windows, self.has_states = limits, windows, has_states
        self.device = SimpleNamespace(is_asynchronous=overlap)
        self.models = [None, SimpleNamespace(metadata={"max_seq_len": 30})]
        self.caches, self.states, self.board = [{}, {}], [{}, {}], []

    def copy_blocks(self, pairs):
        for cache in self.caches:
            for source, destination in pairs:
                cache |= {(destination, i): cache.get((source, i)) for i in range(BLOCK_SIZE)}

    def launch(self, which, spans, samples, late_masks=None):
        assert len(spans) <= self.limits.max_seqs
        assert len(samples) <= self.limits.max_samples
        assert sum(len(span.tokens) for span in spans) <= self.limits.max_tokens
        assert len({span.adapter for span in spans} - {None}) <= self.limits.max_adapters
        cache = self.caches[which]

        def slot(span, position, group=0):
            table = span.tables[group]
            number = position // BLOCK_SIZE - table.first_block
            assert number >= 0
            return table.blocks[number], position % BLOCK_SIZE

        # A slot holds its group's number with its adapter, and then the tokens up to its own.
        windows = self.windows[:1] if which == DRAFT else self.windows
        for span, group in itertools.product(spans, range(len(windows))):
            # Only a draft may start with nothing before it, where a window has moved on.
            origin = span.tables[0].first_block * BLOCK_SIZE if which == DRAFT else 0
            for position, token in enumerate(span.tokens, span.start):
                owner = (group, span.adapter)
                before = (owner,) if position == origin else cache[slot(span, position - 1, group)]
                token = token if token >= 0 else self.board[-1 - token]
                cache[slot(span, position, group)] = (*before, token)
        for span, (group, window) in itertools.product(spans, enumerate(windows)):
            end = span.start + len(span.tokens)
            tokens = cache[slot(span, end - 1)][1:]
            if which != DRAFT or not window:
                for p in range(max(span.start + 1 - (window or MAX_LENGTH), 0), end):
                    assert cache[slot(span, p, group)] == ((group, span.adapter), *tokens[: p + 1])

        if self.has_states[which]:
            self.move_states(which, spans, lambda span, length: cache[slot(span, length - 1)])

        # The forward pass has read the tables by the time that the masks are asked for.
        prefixes = [cache[slot(spans[s.span], spans[s.span].start + s.offset)][1:] for s in samples]
        if late_masks:
            late_masks()
        first_cell, words, starts = len(self.board), [], [0]
        for sample, prefix in zip(samples, prefixes, strict=True):
            best = next_token(prefix, which == DRAFT)
            self.board.append(best if sample.given < 0 else sample.given)
            for token in [self.board[-1], *range(max(sample.num_logprobs, 0))]:
                words += [token, np.float32(-1 - (token - best) % VOCABULARY).view(np.int32)]
            starts.append(len(words))
        return Results(lambda: np.array(words, np.int32), starts, first_cell)

    def move_states(self, which, spans, prefix):
        """A state is the prefix that it has taken in. The spans run side by side."""
        states = self.states[which]
        written = [slot for span in spans for slot in span.state.writes.values()]
        assert len(set(written)) == len(written)
        for span in spans:
            read, writes = span.state
            assert states[read] == prefix(span, span.start) if span.start else read == NO_STATE
            assert read not in written or read in writes.values()
            for length, slot in writes.items():
                assert length > span.start
                is_reached = length <= span.start + len(span.tokens)
                states[slot] = prefix(span, length) if is_reached else None


class SlowGrammar:
    """It allows everything. Some stretches are free text, and every third other mask is late."""

    is_complete = is_in_gap = False
    error = ""

    def __init__(self):
        self.mask = ANY_TOKEN
        self.num_tries = 0
        self.num_tokens = 0
        self.is_in_free_text = True

    def fork(self):
        return SlowGrammar()

    def consume(self, token):
        self.num_tokens += 1
        self.is_in_free_text = self.num_tokens % 5 < 2
        self.mask = ANY_TOKEN if self.is_in_free_text else None

    def compute_mask(self):
        self.num_tries += 1
        self.mask = ANY_TOKEN if self.num_tries % 3 else None

    def mask_after(self, num_drafted):
        return None if num_drafted else self.mask

    def lookahead(self):
        return SimpleNamespace(follow=lambda draft: None)


class Blocks(RuleBasedStateMachine):
    @initialize(
        num_blocks=st.integers(3, 16),
        max_seqs=st.integers(1, 6),
        max_tokens=st.integers(1, 24),
        caching=st.booleans(),
        overlap=st.booleans(),
        draft=st.sampled_from([None, "ngram", "model", "recurrent"]),
        num_states=st.sampled_from([0, 0, 0, 3, 4, 7, 30]),
        windows=st.sampled_from(WINDOWS),
        slots=st.integers(1, 2),
        paced_rows=st.sampled_from([None, 1, 5]),
    )
    def start(
        self,
        num_blocks,
        max_seqs,
        max_tokens,
        caching,
        overlap,
        draft,
        num_states,
        windows,
        slots,
        paced_rows,
    ):
        if num_states or draft == "recurrent":
            windows = (None,)
        limits = Limits(
            max_seqs=max_seqs,
            max_tokens=max_tokens,
            max_samples=max_seqs + EXTRA_SAMPLES,
            max_adapters=slots,
        )
        self.pool = BlockPool(num_blocks * len(windows), BLOCK_SIZE)
        executor = SimulatedExecutor(limits, windows, overlap, (num_states, draft == "recurrent"))
        drafters = {
            "ngram": NgramDrafter(4, 100, 0),
            "model": ModelDrafter(4, executor, self.pool, max_tokens),
            "recurrent": RecurrentDrafter(4, executor, self.pool, max_tokens, max_seqs=2),
        }
        options = {"step_tokens": max_tokens, "prefix_caching": caching}
        cache = KVCacheManager(self.pool, windows, **options)
        if num_states:
            cache = HybridCacheManager(self.pool, num_states, **options)
        scheduler = Scheduler(cache, limits)
        self.num_slots = cache.num_slots(MAX_LENGTH)
        assert self.num_slots >= min(num_blocks * BLOCK_SIZE, MAX_LENGTH)
        admission = Admission(
            VOCABULARY, VOCABULARY, MAX_LENGTH, self.num_slots, frozenset([0]), grammars=None
        )
        self.engine = Engine(executor, scheduler, admission, drafters.get(draft))
        if paced_rows:
            self.engine.pacer = Pacer(paced_rows, hidden_size=8)
            self.engine.pacer.record = lambda rows, seconds: None  # the clock has no say
        self.requests, self.open, self.scored = [], {}, {}

    @rule(
        prompt=st.builds(
            lambda n, tail: [1] * n + tail,
            st.integers(0, 12),
            st.lists(st.integers(1, 2), min_size=1, max_size=6),
        ),
        n=st.integers(1, 3),
        max_tokens=st.integers(1, 20),
        kind=st.sampled_from(["plain", "plain", "scored", "beams", "masked"]),
        is_streamed=st.booleans(),
        max_seqs=st.sampled_from([None, None, 1, 2]),
        adapter=st.sampled_from([None, None, *ADAPTERS]),
    )
    def admit(self, prompt, n, max_tokens, kind, is_streamed, max_seqs, adapter):
        params = SamplingParams(
            n=n,
            temperature=0,
            max_tokens=max_tokens,
            ignore_eos=True,
            prompt_logprobs=0 if kind == "scored" else None,
        )
        request = Request(len(self.requests), prompt, params, kind == "beams")
        if len(prompt) + max_tokens - 1 <= self.num_slots:
            (seq,) = self.engine.admission.prepare_group(
                [request], is_streamed=is_streamed, cancelled=threading.Event()
            )
            seq.adapter = adapter
            seq.group.max_seqs = max_seqs
            seq.sampler.grammar = SlowGrammar() if kind == "masked" else None
            self.engine.add(seq)
            self.scored[request.id] = []
            self.requests.append(request)
            self.open |= {(request.id, index): list(prompt) for index in range(n)}

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        request_id, index = data.draw(st.sampled_from(sorted(self.open)))
        has_started = len(self.open[request_id, index]) > len(self.requests[request_id].prompt)
        self.engine.cancel(request_id, index if has_started else None)
        self.open = {
            key: v
            for key, v in self.open.items()
            if key[0] != request_id or (has_started and key[1] != index)
        }

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for delta in (delta for _ in range(count) for delta in self.engine.step()):
            request, tokens = (
                self.requests[delta.request_id],
                self.open[delta.request_id, delta.index],
            )
            logprob = 0
            for token in delta.token_ids:
                assert request.is_beam_search or token == next_token(tokens)
                logprob -= 1 + (token - next_token(tokens)) % VOCABULARY
                tokens.append(token)
            assert delta.cumulative_logprob == (logprob if request.is_beam_search else None)
            self.scored[request.id] += [next(iter(entry)) for entry in delta.prompt_logprobs or []]
            if delta.token_ids and request.params.prompt_logprobs is not None:
                assert self.scored[request.id] == request.prompt[1:]
            if delta.finish_reason:
                assert (
                    delta.finish_reason == "stop"
                    or len(tokens) == len(request.prompt) + request.params.max_tokens
                )
                del self.open[delta.request_id, delta.index]

    @invariant()
    def blocks_are_conserved(self):
        scheduler, pool = self.engine.scheduler, self.pool
        held = Counter(
            block
            for seq in [*scheduler.running, *scheduler.parked]
            for table in seq.tables
            for block in table.blocks
        )
        assert [held[block] for block in range(pool.num_blocks)] == pool.users
        assert sorted([*held, *pool._free, *pool._evictable]) == list(range(pool.num_blocks))
        assert not any(seq.tables for seq in scheduler.waiting)

    @invariant()
    def states_are_conserved(self):
        scheduler = self.engine.scheduler
        if pool := getattr(scheduler.cache, "states", None):
            seqs = [*scheduler.running, *scheduler.parked, *scheduler.waiting]
            held = Counter(slot for seq in seqs for slot in seq.states.by_length.values())
            assert [held[slot] for slot in range(pool.num_blocks)] == pool.users
            assert sorted([*held, *pool._free, *pool._evictable]) == list(range(pool.num_blocks))

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        for _ in range(20_000):
            if not self.engine.has_work:
                break
            self.step(1)
        assert not self.open
        assert self.pool.num_available == self.pool.num_blocks
        assert self.engine.stats()["num_used_states"] == 0


@pytest.mark.parametrize("examples", [400, pytest.param(1200, marks=pytest.mark.exhaustive)])
def test_blocks_and_states_are_conserved(examples):
    options = settings(
        max_examples=examples,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],  # shrinking a failure would take many minutes
        suppress_health_check=list(HealthCheck),  # as a state machine's own test case does
    )
    run_state_machine_as_test(Blocks, settings=options)
