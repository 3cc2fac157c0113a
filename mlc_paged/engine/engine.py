"""The engine: requests go in, and each `step` gives deltas of token ids.

It launches step N + 1 before it reads step N, so on a GPU its own work hides behind the device's.
A beam search or a draft needs the last result first. A grammar needs it only for the sampler, so
its masks are computed while the forward pass runs. In free text it is taken to allow anything, and
the token after a call's marker is picked again.
"""

import itertools
import time
from dataclasses import dataclass
from functools import partial

from mlc_paged.engine import beams
from mlc_paged.engine.admission import Admission
from mlc_paged.engine.grammar import masks
from mlc_paged.engine.messages import Delta, Request
from mlc_paged.engine.quota import Pacer, Quota
from mlc_paged.engine.scheduler import Scheduler
from mlc_paged.engine.sequence import Chunk, Sequence
from mlc_paged.engine.speculation import Draft, Drafter
from mlc_paged.runtime.checks import IntArray
from mlc_paged.runtime.executor import TARGET, Executor
from mlc_paged.runtime.steps import Results, Sample
from tir_kernels.sampler_row import NO_TOKEN

ROWS_A_SEQ = 10  # in a long step, so that it far outlasts the host's work for each sequence
NO_DRAFT = Draft()
NO_TOKEN_ERROR = (
    "The logits are not finite, or every token is banned. If the model is q0f16, try q0bf16. "
    "Otherwise its checkpoint may hold a NaN."
)


@dataclass(slots=True)
class Launched:
    """A sequence's share of a step: the numbers of its samples, and its draft."""

    seq: Sequence
    scored: range  # prompt tokens
    picked: range  # the next token, and one more for each drafted token
    draft: Draft
    assumes_free_text: bool = False  # it was sampled before the token before it was known


def _compute_mask(seq: Sequence) -> None:
    grammar = seq.sampler.grammar
    if grammar and grammar.mask is None and not seq.is_done:
        grammar.compute_mask()
        seq.group.grammar_error = grammar.error


class Engine:
    """One thread drives it. `admission.prepare` may run in others."""

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        admission: Admission,
        drafter: Drafter | None,
    ) -> None:
        self.executor, self.scheduler = executor, scheduler
        self.admission, self.drafter = admission, drafter
        self.overlap = executor.device.is_asynchronous
        self.pacer: Pacer | None = None  # a server sets it, where a step can be long
        self._awaiting_masks: dict[Sequence, None] = {}
        self._choices: dict[int, dict[int, Sequence]] = {}  # by request and index
        self._searches: dict[int, beams.BeamSearch] = {}
        self._in_flight: tuple[list[Launched], Results] | None = None
        self._is_step_long = False  # of the one in flight
        self._num_steps = self._num_generated = 0

    @property
    def has_work(self) -> bool:
        return bool(self._choices or self._searches or self._in_flight)

    @property
    def is_too_early_to_plan(self) -> bool:
        """Whether a long step runs, and the next has room for requests that come meanwhile."""
        return self._is_step_long and self._in_flight is not None and not self.scheduler.has_backlog

    def add(self, seq: Sequence) -> None:
        """Takes what `admission.prepare` made of a request."""
        request, admission = seq.request, self.admission
        if request.is_beam_search:
            self._searches[request.id] = beams.BeamSearch(
                request, seq, admission.eos_token_ids, admission.num_allowed
            )
        else:
            self._choices[request.id] = {0: seq}
        self.scheduler.add(seq)

    def cancel(self, request_id: int, index: int | None = None) -> None:
        """Ends a request, or one choice that has given a delta, with no further deltas."""
        if search := self._searches.pop(request_id, None):
            for beam in search.beams:
                self._retire(beam)
        for seq in list(self._choices.get(request_id, {}).values()):
            if index in (None, seq.index):
                self._retire(seq)

    def reset(self) -> None:
        """Drops all requests and cached prefixes. It mends a step that was interrupted anywhere."""
        self._choices, self._searches, self._in_flight = {}, {}, None
        self._awaiting_masks.clear()
        self.scheduler.clear()

    def step(self) -> list[Delta]:
        """On a GPU it leaves a step running, so the caller's work on the deltas is hidden too."""
        deltas: list[Delta] = []
        draft_lengths = self._choose_draft_lengths()  # while the device is still busy
        if self._in_flight and (draft_lengths or any(map(self._needs_result, self._in_flight[0]))):
            deltas += self.wait()
            if self.drafter:
                draft_lengths = self.drafter.shortened(draft_lengths)
        deltas += self._compute_masks()
        quota = Quota(self._awaiting_masks, self.pacer, self.scheduler.running)
        started = time.perf_counter()
        latest = self._launch(draft_lengths, quota, deltas)
        deltas += self.wait()
        self._in_flight = latest
        for share in latest[0] if latest else ():
            seq = share.seq
            if share.assumes_free_text and not seq.is_done and seq.sampler.needs_last_token:
                seq.unread.pop()
                self._drop_pick(share)
        if not self.overlap:
            deltas += self.wait()
        if latest and self.pacer:
            self.pacer.record(quota.num_rows, time.perf_counter() - started)
        if not latest and self._awaiting_masks:
            time.sleep(masks.WAIT_S)  # all that is left waits for them
        return deltas

    def wait(self) -> list[Delta]:
        """Takes in the results of the step in flight, if there is one."""
        if self._in_flight is None:
            return []
        (shares, results), self._in_flight = self._in_flight, None
        deltas = []
        for share in shares:
            seq = share.seq
            if seq.is_done:
                continue
            if share.scored:
                if any(results.tokens[i] == NO_TOKEN for i in share.scored):
                    deltas += self._fail(seq.request, NO_TOKEN_ERROR)
                    continue
                scores = [results.logprobs(i) for i in share.scored]
                deltas.append(Delta(seq.request.id, seq.index, prompt_logprobs=scores))
            if share.picked:
                del seq.unread[0]
                deltas += (
                    self._extend_beam(share, results)
                    if seq.request.is_beam_search
                    else self._extend(share, results)
                )
        return deltas

    def stats(self) -> dict[str, float]:
        scheduler = self.scheduler
        drafted, accepted = (
            (self.drafter.num_drafted, self.drafter.num_accepted) if self.drafter else (0, 0)
        )
        return {
            "num_waiting": len(scheduler.waiting),
            "num_running": len(scheduler.running) + len(scheduler.parked),
            **scheduler.cache.stats(),
            "num_steps": self._num_steps,
            "num_preemptions": scheduler.num_preemptions,
            "num_prompt_tokens": scheduler.num_prompt_tokens,
            "num_cached_tokens": scheduler.num_cached_tokens,
            "num_generated_tokens": self._num_generated,
            "num_draft_tokens": drafted,
            "num_accepted_tokens": accepted,
            "draft_acceptance_rate": accepted / max(drafted, 1),
        }

    @staticmethod
    def _needs_result(share: Launched) -> bool:
        return bool(share.picked and (share.draft.tokens or share.seq.request.is_beam_search))

    def _choose_draft_lengths(self) -> dict[Sequence, int]:
        if self.drafter is None:
            return {}
        running = itertools.islice(self.scheduler.running, self.scheduler.limits.max_seqs)
        decoding = [seq for seq in running if seq.is_decoding]
        return self.drafter.choose_lengths(decoding) if decoding else {}

    def _compute_masks(self) -> list[Delta]:
        """Leaves in `_awaiting_masks` the sequences whose masks are late."""
        masks.run_briefly((seq.group, partial(_compute_mask, seq)) for seq in self._awaiting_masks)
        deltas = []
        for seq in list(self._awaiting_masks):
            if seq.is_done:  # it failed with another choice just now
                continue
            if seq.group.grammar_error:
                deltas += self._fail_grammar(seq.request, seq.group.grammar_error)
            elif seq.sampler.can_sample_after(0):
                del self._awaiting_masks[seq]
        return deltas

    def _launch(
        self, draft_lengths: dict[Sequence, int], quota: Quota, deltas: list[Delta]
    ) -> tuple[list[Launched], Results] | None:
        """Adds to `deltas`, if it has to take in the step before."""
        schedule = self.scheduler.schedule(draft_lengths, quota)
        if not schedule.chunks:
            return None
        self.executor.copy_blocks(schedule.copies)
        drafting = [chunk for chunk in schedule.chunks if chunk.num_drafts]
        drafts = self.drafter.propose(drafting) if self.drafter and drafting else {}
        spans, shares, samples = [], [], list[Sample]()
        for number, chunk in enumerate(schedule.chunks):
            seq, draft = chunk.seq, drafts.get(chunk.seq, NO_DRAFT)
            tokens = seq.tokens_between(chunk.start, chunk.end) + draft.tokens
            spans.append(seq.span(tokens, chunk.start, chunk.state))
            first = len(samples)
            if seq.num_unscored:
                samples += self._score_prompt(number, chunk)
            middle = len(samples)
            if chunk.end == seq.length:
                samples += self._pick_tokens(number, chunk, draft)
            shares.append(Launched(seq, range(first, middle), range(middle, len(samples)), draft))
        late = []
        for share in shares:
            if share.picked and share.seq.unread:
                if share.seq.sampler.needs_last_token:
                    late.append(share)
                    samples[share.picked[0]] = samples[share.picked[0]]._replace(mask=None)
                else:
                    share.assumes_free_text = True
        late_masks = partial(self._late_masks, late, deltas) if late else None
        results = self.executor.launch(TARGET, spans, samples, late_masks)
        for share in shares:
            if share.picked and not share.seq.is_done:
                if share.seq.num_unforked:
                    self._fork_choices(share.seq)
                share.seq.unread.append(results.name(share.picked[0]))
        self._num_steps += 1
        num_rows = self.scheduler.limits.max_tokens - schedule.tokens_left
        self._is_step_long = num_rows >= self.executor.long_step_rows + ROWS_A_SEQ * len(spans)
        return shares, results

    def _late_masks(self, late: list[Launched], deltas: list[Delta]) -> dict[int, IntArray]:
        """A sequence whose mask is not ready in time gets no token from this step."""
        deltas += self.wait()
        deltas += self._compute_masks()
        found = {}
        for share in late:
            if share.seq in self._awaiting_masks:
                self._drop_pick(share)
            elif not share.seq.is_done:
                found[share.picked[0]] = share.seq.sampler.mask_after(0)
        return found

    def _drop_pick(self, share: Launched) -> None:
        """A later step computes its last token again, and picks the next."""
        share.picked = range(0)
        self.scheduler.cache.rewind(share.seq)

    def _score_prompt(self, span: int, chunk: Chunk) -> list[Sample]:
        seq = chunk.seq
        positions = range(seq.first_unscored, min(chunk.end, seq.num_prompt_tokens - 1))
        seq.num_unscored -= len(positions)
        count = self.admission.clip_logprobs(seq.request.params.prompt_logprobs)
        return [
            Sample(span, p - chunk.start, num_logprobs=count, given=seq.tokens[p + 1])
            for p in positions
        ]

    @staticmethod
    def _pick_tokens(span: int, chunk: Chunk, draft: Draft) -> list[Sample]:
        seq, last = chunk.seq, chunk.end - 1 - chunk.start
        if not draft.tokens:
            return [seq.sampler.sample(span, last, chunk.end, seq.unread)]
        drafted = draft.tokens
        # A looked-up token is no random draw, so to accept it only when picked is already optimal.
        proposals = [*(draft.tokens if draft.sources else [0] * len(drafted)), 0]
        if not seq.sampler.can_sample_after(len(drafted)):
            proposals.pop()  # the whole draft is checked, and no token is added to it
        return [
            seq.sampler.sample(span, last + i, chunk.end + i, seq.unread + drafted[:i], proposal)
            for i, proposal in enumerate(proposals)
        ]

    def _fork_choices(self, seq: Sequence) -> None:
        """The others share the prompt's blocks, and compute its last token again for its logits."""
        for index in range(1, seq.num_unforked + 1):
            sampler = seq.sampler.fork(index)
            child = self._choices[seq.request.id][index] = seq.branch(
                index, list(seq.tokens), sampler
            )
            self.scheduler.fork(seq, child)
        seq.num_unforked = 0

    def _extend(self, share: Launched, results: Results) -> list[Delta]:
        seq, drafted, picked = (
            share.seq,
            share.draft.ids(),
            results.tokens[share.picked.start : share.picked.stop],
        )
        accepted = 0
        while accepted < len(drafted) and drafted[accepted] == picked[accepted]:
            accepted += 1
        if drafted and self.drafter:
            self.drafter.record(seq, len(drafted), accepted)
        delta = Delta(seq.request.id, seq.index)
        if seq.index == 0 and len(seq.tokens) == seq.num_prompt_tokens:
            delta.num_cached_tokens = seq.num_cached
            delta.queued_s = seq.queued_s
        for token in picked[: accepted + 1]:
            if token == NO_TOKEN:
                return self._fail(seq.request, NO_TOKEN_ERROR)
            self._append(seq, token, delta)
            if delta.finish_reason:
                break
        if seq.sampler.grammar and seq.sampler.grammar.error:
            return self._fail_grammar(seq.request, seq.sampler.grammar.error)
        if seq.sampler.num_logprobs >= 0:
            delta.logprobs = [results.logprobs(i) for i in share.picked[: len(delta.token_ids)]]
        self._num_generated += len(delta.token_ids)
        if drafted:
            self.scheduler.cache.rewind(seq)
        self.scheduler.cache.register(seq)
        if delta.finish_reason:
            self._retire(seq)
        elif not seq.sampler.can_sample_after(0):
            self._awaiting_masks[seq] = None
        return [delta]

    def _append(self, seq: Sequence, token: int, delta: Delta) -> None:
        params = seq.request.params
        seq.tokens.append(token)
        seq.sampler.commit(token)
        delta.token_ids.append(token)
        grammar = seq.sampler.grammar
        ignores_eos = params.ignore_eos and (grammar is None or grammar.is_in_gap)
        is_eos = token in self.admission.eos_token_ids and not ignores_eos
        if is_eos or token in (params.stop_token_ids or ()):
            delta.finish_reason, delta.stop_token = "stop", token
        elif grammar and grammar.is_complete:
            delta.finish_reason = "stop"
        elif len(seq.tokens) == seq.max_length:
            delta.finish_reason = "length"

    def _extend_beam(self, share: Launched, results: Results) -> list[Delta]:
        beam, search = share.seq, self._searches[share.seq.request.id]
        if results.tokens[share.picked[0]] == NO_TOKEN:
            return self._fail(beam.request, NO_TOKEN_ERROR)
        self.scheduler.park(beam)
        if not search.report(beam, results.logprobs(share.picked[0])):
            return []
        survivors = {}
        for index, candidate in enumerate(search.advance()):
            parent = candidate.parent
            child = parent.branch(index, [*parent.tokens, candidate.token], parent.sampler)
            self.scheduler.fork(parent, child)
            survivors[child] = candidate.logprob
        for parent in search.beams:
            self._retire(parent)
        search.beams = survivors
        self._num_generated += len(survivors)
        return [] if survivors else self._searches.pop(beam.request.id).results()

    def _fail_grammar(self, request: Request, cause: str) -> list[Delta]:
        source = request.params.grammar_source
        subject = f"this {source.option}" if source else "these tools"
        error = f"Cannot follow {subject}: {cause}"
        return self._fail(request, error, is_requests_fault=True)

    def _fail(self, request: Request, error: str, is_requests_fault: bool = False) -> list[Delta]:
        """Ends every choice that is not yet finished."""
        choices = self._choices.get(request.id, {})
        all_open = request.is_beam_search or any(seq.num_unforked for seq in choices.values())
        indices = list(range(request.params.n) if all_open else choices)
        self.cancel(request.id)
        return [
            Delta(
                request.id,
                index,
                finish_reason="error",
                error=error,
                is_requests_fault=is_requests_fault,
            )
            for index in indices
        ]

    def _retire(self, seq: Sequence) -> None:
        seq.is_done = True
        self.scheduler.remove(seq)
        self._awaiting_masks.pop(seq, None)
        if choices := self._choices.get(seq.request.id):
            del choices[seq.index]
            if not choices:
                del self._choices[seq.request.id]
