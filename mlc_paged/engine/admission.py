"""Checks a request against the model and the pool, before it can disturb any other."""

from dataclasses import dataclass

from mlc_paged.engine import beams
from mlc_paged.engine.grammar import Grammar, GrammarCompiler
from mlc_paged.engine.messages import Request
from mlc_paged.engine.sampling import Sampler
from mlc_paged.engine.sequence import Sequence
from mlc_paged.errors import UserError


@dataclass(frozen=True)
class Admission:
    vocab_size: int
    num_allowed: int  # the tokenizer's size, where the model's vocabulary is padded
    max_seq_len: int
    num_slots: int  # that a sequence can count on
    eos_token_ids: frozenset[int]
    grammars: GrammarCompiler

    @property
    def max_length(self) -> int:
        """Of a prompt and its output. The last token is never an input, so it needs no slot."""
        return min(self.max_seq_len, self.num_slots + 1)

    def prepare(self, request: Request) -> Sequence:
        prompt, params = request.prompt, request.params
        if not prompt:
            raise UserError("The prompt is empty. Give at least one token.")
        if len(prompt) >= self.max_seq_len:
            raise UserError(
                f"The prompt has {len(prompt)} tokens, and with the output at most "
                f"{self.max_seq_len} fit (max_seq_len). Shorten it, or build with a larger "
                "--max_seq_len if the model allows."
            )
        max_length = (
            min(len(prompt) + params.max_tokens, self.max_seq_len)
            if params.max_tokens
            else max(self.max_length, len(prompt) + 1)
        )
        if max_length > self.max_length:
            raise UserError(
                f"The prompt and its output need {max_length - 1} slots, and the cache has "
                f"{self.num_slots}. Shorten the prompt, lower max_tokens, or raise num_blocks."
            )
        named = {
            "the prompt": prompt,
            "logit_bias": params.logit_bias,
            "stop_token_ids": params.stop_token_ids,
        }
        for name, tokens in named.items():
            for token in (min(tokens), max(tokens)) if tokens else ():
                if not 0 <= token < self.vocab_size:
                    raise UserError(
                        f"Token id {token} in {name} is outside the vocabulary, 0 to "
                        f"{self.vocab_size - 1}."
                    )
        if request.is_beam_search and params.n > self.num_allowed:
            raise UserError(
                f"beam_width must be at most the vocabulary's size, {self.num_allowed}."
            )
        sampler = self.sampler_for(request, 0, self.grammars.start_of(params))
        seq = Sequence(request, 0, list(prompt), max_length, sampler)
        seq.num_unscored = 0 if params.prompt_logprobs is None else len(prompt) - 1
        seq.num_unforked = 0 if request.is_beam_search else params.n - 1
        return seq

    def sampler_for(self, request: Request, index: int, grammar: Grammar | None) -> Sampler:
        count = request.params.logprobs
        if request.is_beam_search:
            count = beams.num_candidates(request.params.n, len(self.eos_token_ids))
        return Sampler(request, index, grammar, self.clip_logprobs(count))

    def clip_logprobs(self, count: int | None) -> int:
        return -1 if count is None else min(count, self.vocab_size)
