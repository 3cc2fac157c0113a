"""`SamplingParams`, with vLLM's names, defaults and meanings."""

import copy
import functools
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mlc_paged.artifact import Manifest
from mlc_paged.engine.grammar.source import GrammarSource
from mlc_paged.engine.structured import StructuredOutputsParams, grammar_source
from mlc_paged.errors import UserError
from mlc_paged.options import EngineOptions, check_integer, check_number

MAX_CHOICES = 16384
MAX_LOGPROBS = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 1024, 128
_LARGE = 1e30

log = logging.getLogger(__name__)


def load_sampling_defaults(artifact: Path, options: EngineOptions) -> dict[str, Any]:
    """The checkpoint's values for the fields of `SamplingParams` that a request leaves out.

    It logs them, so call it once.
    """
    if options.generation_config == "vllm":
        return {}
    defaults = dict(Manifest.read(artifact).sampling_defaults)
    if defaults:
        log.info(
            "Sampling defaults from generation_config.json: %s. To ignore them, set "
            "--generation_config vllm.",
            ", ".join(f"{name} {value}" for name, value in defaults.items()),
        )
    return defaults


@dataclass(unsafe_hash=True, kw_only=True)
class SamplingParams:
    n: int = 1
    """How many continuations of the prompt to generate."""
    temperature: float = 1.0
    """0 always picks the likeliest token."""
    top_p: float = 1.0
    """Keep the likeliest tokens that add up to this probability. 0 is greedy."""
    top_k: int = 0
    """Keep this many tokens. 0 or -1 keeps all."""
    min_p: float = 0.0
    """Keep tokens at least this likely, relative to the likeliest."""
    seed: int | None = None
    """Makes the output repeatable. -1 is the same as none."""
    max_tokens: int | None = 16
    """The most tokens to generate. None goes on to the end of the context."""
    stop: str | list[str] | None = None
    """End before the first of these strings."""
    stop_token_ids: list[int] | None = None
    """End at any of these tokens."""
    ignore_eos: bool = False
    """Go on past the model's own end tokens."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the output already has."""
    frequency_penalty: float = 0.0
    """The same, for each time that the output has it."""
    repetition_penalty: float = 1.0
    """Above 1, scales down the logits of tokens in the prompt or the output."""
    logit_bias: dict[int, float] | None = None
    """Added to the logits of these tokens. -inf bans one."""
    logprobs: int | None = None
    """Report the logprob of each generated token, and of this many of the likeliest."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    json_schema: str | dict[str, Any] | None = None
    """Generate only JSON that fits this schema."""
    regex: str | None = None
    """Generate only text that matches this regular expression."""
    structured_outputs: StructuredOutputsParams | dict[str, Any] | None = None
    """vLLM's form of those two, which also has choice, grammar and json_object."""
    min_tokens: int = 0
    """No end token or stop comes before this many tokens."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    include_stop_str_in_output: bool = False
    """Keep the stop string, or the stop token's text, at the end of the text."""
    truncate_prompt_tokens: int | None = None
    """Keep only the last so many tokens of the prompt. -1 keeps as many as fit."""
    bad_words: list[str] | None = None
    """Never generate the tokens of one of these words."""
    allowed_token_ids: list[int] | None = None
    """Generate only these tokens."""

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, MAX_CHOICES)
        check_integer("top_k", self.top_k, -1)
        check_number("temperature", self.temperature, 0, _LARGE)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0, _LARGE, above_least=True)
        optional = {
            "seed": (-(2**63), 2**64),
            "max_tokens": (1, None),
            "truncate_prompt_tokens": (-1, None),
            "logprobs": (0, MAX_LOGPROBS),
            "prompt_logprobs": (0, MAX_LOGPROBS),
        }
        for name, (least, most) in optional.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least, most)
        self._check_stops()
        self._check_bans()
        _ = self.grammar_source
        if not isinstance(self.logit_bias, Mapping | None):
            raise UserError("logit_bias must map token ids to numbers.")
        for token, bias in (self.logit_bias or {}).items():
            check_integer("A token id in logit_bias", token, 0)
            check_number("A bias in logit_bias", bias, -math.inf, _LARGE)
        if self.top_p == 0:
            self.temperature = 0.0
        if self.seed == -1:
            self.seed = None

    def clone(self) -> Self:
        """Fields can be set, as in vLLM. `LLM` takes a clone, which checks them again."""
        return copy.deepcopy(replace(self))

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or [])

    @functools.cached_property
    def grammar_source(self) -> GrammarSource | None:
        return grammar_source(self.json_schema, self.regex, self.structured_outputs)

    def _check_stops(self) -> None:
        if not isinstance(self.stop, Iterable | None) or not isinstance(
            self.stop_token_ids, Iterable | None
        ):
            raise UserError(
                "stop must be a string or a list of them, and stop_token_ids a list of ids."
            )
        stops = self.stop_strings
        if len(stops) > MAX_STOPS or not all(
            isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops
        ):
            raise UserError(
                f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters."
            )
        for token in self.stop_token_ids or []:
            check_integer("A token id in stop_token_ids", token, 0)

    def _check_bans(self) -> None:
        check_integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.truncate_prompt_tokens == 0:
            raise UserError("truncate_prompt_tokens must be -1 or at least 1.")
        words = self.bad_words or []
        if (
            not isinstance(words, list | tuple)
            or len(words) > MAX_BAD_WORDS
            or not all(
                isinstance(w, str) and 0 < len(w.strip()) <= MAX_BAD_WORD_LENGTH for w in words
            )
        ):
            raise UserError(
                f"bad_words takes up to {MAX_BAD_WORDS} words of 1 to {MAX_BAD_WORD_LENGTH} "
                "characters."
            )
        if self.allowed_token_ids is not None:
            if not isinstance(self.allowed_token_ids, list | tuple) or not self.allowed_token_ids:
                raise UserError("allowed_token_ids must be a list of at least one token id.")
            for token in self.allowed_token_ids:
                check_integer("A token id in allowed_token_ids", token, 0)
