"""The one request that every protocol turns its body into, and its way to token ids."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlc_paged.engine.constraints import NO_CONSTRAINTS, Constraints
from mlc_paged.engine.messages import Request
from mlc_paged.engine.params import SamplingParams
from mlc_paged.engine.truncation import prompt_limit, truncated
from mlc_paged.errors import ContextLengthError, blaming
from mlc_paged.lora.request import LoRARequest
from mlc_paged.server.errors import ApiError
from mlc_paged.text.chat.conversation import Chat
from mlc_paged.text.chat.reply import ReplyFormat
from mlc_paged.text.tokenizer import Tokenizer

MAX_MESSAGES = 2**14
MAX_PROMPT_TOKENS = 2**19  # of several prompts together: about a second of tokenizing
MAX_COUNTED_TOKENS = 2**17
MAX_LOGPROBS_AT_ONCE = 2**24  # that wait in memory for the rest of their reply

Defaults = Mapping[str, float]


def sampling_settings(defaults: Defaults, **given: Any) -> dict[str, Any]:
    return {**defaults, **{name: value for name, value in given.items() if value is not None}}


def require_logprobs_fit(count: int) -> None:
    if count > MAX_LOGPROBS_AT_ONCE:
        raise ApiError(
            400,
            f"The reply would hold over {MAX_LOGPROBS_AT_ONCE} logprobs at once. Ask for fewer, "
            "send fewer prompts at a time, or stream the output.",
        )


@dataclass(frozen=True, kw_only=True)
class Task:
    """It has prompts or a chat."""

    params: SamplingParams
    prompts: Sequence[str | list[int]] = ()
    add_special_tokens: bool = True
    chat: Chat | None = None
    echoes: bool = False
    lowers_max_tokens: bool = False  # to the room that is left, where others are refused


@dataclass(frozen=True, kw_only=True)
class Prepared:
    prompts: list[list[int]]
    params: SamplingParams
    constraints: Constraints = NO_CONSTRAINTS
    reply_format: ReplyFormat | None = None  # of a chat
    lora_request: LoRARequest | None = None

    def requests(self, first_id: int) -> list[Request]:
        return [
            Request(
                number,
                prompt,
                self.params,
                constraints=self.constraints,
                lora_request=self.lora_request,
            )
            for number, prompt in enumerate(self.prompts, first_id)
        ]


@dataclass(frozen=True, kw_only=True)
class Preparer:
    """A server calls it in a thread, so that a long prompt stalls no stream."""

    tokenizer: Tokenizer
    max_length: int
    defaults: Defaults

    @property
    def max_counted(self) -> int:
        """Clients count tokens to find out that a text does not fit."""
        return max(self.max_length, MAX_COUNTED_TOKENS)

    @contextlib.contextmanager
    def counting(self) -> Iterator[int]:
        """Gives the limit, which the usual message would call the context's length."""
        try:
            yield self.max_counted
        except ContextLengthError:
            raise ContextLengthError(
                f"At most {self.max_counted} tokens are counted, and this text is longer. The "
                f"maximum context length is {self.max_length} tokens."
            ) from None

    def prepare(self, task: Task, lora_request: LoRARequest | None = None) -> Prepared:
        params = task.params
        is_scored = params.logprobs is not None or params.prompt_logprobs is not None
        if params.stop_strings or is_scored or task.echoes:
            self.tokenizer.require()
        chat = None
        if task.chat:
            chat = self.tokenizer.prepare_chat(task.chat, prompt_limit(params, self.max_length))
            prompts = [self._fitted(chat.ids, task)]
        else:
            prompts = self._encode_prompts(task)
        if wanted := params.max_tokens or self.defaults.get("max_tokens"):
            max_tokens = min(int(wanted), self.max_length - max(map(len, prompts)))
            if max_tokens != params.max_tokens:
                params = dataclasses.replace(params, max_tokens=max_tokens)
        if params.prompt_logprobs is not None:
            require_logprobs_fit(sum(map(len, prompts)) * (params.prompt_logprobs + 1))
        return Prepared(
            prompts=prompts,
            params=params,
            constraints=Constraints.of(self.tokenizer, params, chat),
            reply_format=chat.reply if chat else None,
            lora_request=lora_request,
        )

    def _encode_prompts(self, task: Task) -> list[list[int]]:
        """The longest go first, so that a refusal does not wait for all the others."""
        given = task.prompts
        limit = prompt_limit(task.params, self.max_length)
        most = max(MAX_PROMPT_TOKENS, self.max_length)
        prompts: list[list[int]] = [[] for _ in given]
        num_tokens = 0
        for number in sorted(range(len(given)), key=lambda number: -len(given[number])):
            with blaming(f"prompt[{number}]") if len(given) > 1 else contextlib.nullcontext():
                ids = given[number]
                if isinstance(ids, str):
                    ids = self.tokenizer.encode(ids, task.add_special_tokens, limit)
                prompts[number] = self._fitted(ids, task)
            num_tokens += len(ids)
            if num_tokens > most:
                message = f"The prompts have over {most} tokens together. Send fewer at a time."
                raise ApiError(400, message, "prompt")
        return prompts

    def _fitted(self, ids: list[int], task: Task) -> list[int]:
        prompt = truncated(ids, task.params, self.max_length)
        wanted = 1 if task.lowers_max_tokens else task.params.max_tokens or 1
        if len(prompt) + wanted > self.max_length:
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_length} tokens, and a prompt "
                f"of {len(prompt)} with {wanted} to generate is more. Shorten the prompt or "
                "lower max_tokens."
            )
        return prompt
