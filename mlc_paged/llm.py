"""`LLM`: batched generation from Python."""

import contextlib
import dataclasses
import gc
import itertools
import numbers
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from tqdm import tqdm

from mlc_paged.engine.constraints import Constraints
from mlc_paged.engine.messages import Delta, Request
from mlc_paged.engine.outputs import Collector, RequestOutput
from mlc_paged.engine.params import MAX_LOGPROBS, SamplingParams, load_sampling_defaults
from mlc_paged.engine.sequence import Sequence as EngineSequence
from mlc_paged.engine.start import start_engine
from mlc_paged.engine.truncation import prompt_limit, truncated
from mlc_paged.errors import UserError, blaming
from mlc_paged.logs import show_progress
from mlc_paged.lora.request import LoRARequest
from mlc_paged.options import (
    DEFAULT_MODEL,
    BuildOptions,
    ChatOptions,
    EngineOptions,
    check_integer,
)
from mlc_paged.resolve import resolve_models
from mlc_paged.text.chat.conversation import Chat
from mlc_paged.text.chat.format import ChatPrompt, check_parsers
from mlc_paged.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class Collecting(Protocol):
    @property
    def num_open(self) -> int:
        """Choices that have not ended."""

    def push(self, delta: Delta) -> bool:
        """Gives whether a choice has ended here that the engine would go on with."""


Kept = TypeVar("Kept", bound=Collecting)


@dataclasses.dataclass(frozen=True)
class Job(Generic[Kept]):
    """Prompts that have passed every check and have not started, and what takes their deltas."""

    seqs: list[EngineSequence]
    collector: Kept


def _split_options(options: dict[str, Any]) -> tuple[BuildOptions, EngineOptions, ChatOptions]:
    if options.get("quantization", "") is None:  # vLLM's default
        del options["quantization"]
    build, engine, chat = (
        {f.name: options.pop(f.name) for f in dataclasses.fields(kind) if f.name in options}
        for kind in (BuildOptions, EngineOptions, ChatOptions)
    )
    if options:
        raise UserError(
            f"Unknown LLM option {next(iter(options))!r}. They are the flags that "
            "mlc-paged batch --help lists for the engine, chats and the build."
        )
    return BuildOptions(**build), EngineOptions(**engine), ChatOptions(**chat)


@contextlib.contextmanager
def _no_full_collections() -> Iterator[None]:
    """A full garbage collection walks every imported module, and would idle a GPU for 10 steps."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class LLM:
    """Takes an artifact, or a checkpoint folder or Hugging Face id, which is built once and kept.

    `options` are the fields of `EngineOptions`, `BuildOptions` and `ChatOptions`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        show_progress()
        build_options, engine_options, chat_options = _split_options(options)
        check_parsers(chat_options)
        artifact, engine_options = resolve_models(model, build_options, engine_options)
        self._tokenizer = Tokenizer(artifact, chat_options)
        self._engine = start_engine(artifact, self._tokenizer, engine_options)
        self._sampling_defaults = load_sampling_defaults(artifact, engine_options)
        self._ids = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """A prompt is a string, a list of token ids or `{"prompt_token_ids": [...]}`.

        Results keep the prompts' order. With no `sampling_params`, the checkpoint's defaults apply.
        """
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        return self._finish(self._prepare_all(prompts, sampling_params, lora_request), use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Takes one conversation, a list of OpenAI's messages, or a list of conversations.

        An output's `text` is also there in parts: `reasoning`, `content` and `tool_calls`.
        """
        options = {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "reasoning_effort": reasoning_effort,
            "chat_template": chat_template,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        is_batch = (
            isinstance(messages, list | tuple)
            and messages
            and isinstance(messages[0], list | tuple)
        )
        prompts = [
            {"messages": conversation, **options}
            for conversation in (messages if is_batch else [messages])
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        beam_width: int,
        max_tokens: int,
        *,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Each result's outputs are its beams, by falling mean logprob."""
        check_integer("beam_width", beam_width, 1, MAX_LOGPROBS)
        params = SamplingParams(n=beam_width, max_tokens=max_tokens, temperature=0)
        return self._finish(self._prepare_all(prompts, params, lora_request, is_beam_search=True))

    def get_default_sampling_params(self) -> SamplingParams:
        """What the checkpoint's generation_config.json sets, unless `generation_config` is vllm."""
        return SamplingParams(**self._sampling_defaults)

    def get_tokenizer(self) -> Any:
        """As one of transformers' tokenizers."""
        return self._tokenizer.for_transformers()

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix. As in vLLM, it gives whether it could."""
        with self._lock:
            self._engine.reset()
        return True

    def stats(self) -> dict[str, float]:
        """Counters since the start, and the present state of the queue and the cache."""
        return self._engine.stats()

    def _prepare_all(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params,
        lora_request: Adapters = None,
        is_beam_search: bool = False,
    ) -> list[Job[Collector]]:
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        adapters = _adapter_for_each(lora_request, len(listed))
        jobs = []
        for number, settings in enumerate(_for_each(params, len(listed))):
            with blaming(f"prompts[{number}]") if len(listed) > 1 else contextlib.nullcontext():
                jobs.append(
                    self._prepare(listed[number], settings, is_beam_search, adapters[number])
                )
        return jobs

    def _prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        is_beam_search: bool = False,
        lora_request: LoRARequest | None = None,
    ) -> Job[Collector]:
        admission = self._engine.admission
        fields = _as_fields(prompt)
        text, tokens, chat = self._tokenize(fields, prompt_limit(params, admission.max_seq_len))
        if params.stop_strings:
            self._tokenizer.require()
        request = Request(
            next(self._ids),
            truncated(tokens, params, admission.max_length),
            params,
            is_beam_search,
            Constraints.of(self._tokenizer, params, chat),
            lora_request,
        )
        collector = Collector(self._tokenizer, request, text, chat.reply if chat else None)
        return Job([admission.prepare(request)], collector)

    def _tokenize(self, prompt: Any, limit: int) -> tuple[str | None, list[int], ChatPrompt | None]:
        fields = prompt if isinstance(prompt, Mapping) else {}
        media = fields.get("multi_modal_data")
        if media is not None and not (isinstance(media, Mapping) and not media):
            raise UserError("multi_modal_data cannot be read: this model runs on text alone.")
        if (ids := fields.get("prompt_token_ids")) is not None:
            ids = ids.tolist() if hasattr(ids, "tolist") else ids
            kinds = set(map(type, ids)) if isinstance(ids, Sequence) else {object}
            if bool in kinds or not all(issubclass(kind, numbers.Integral) for kind in kinds):
                raise UserError("prompt_token_ids must be a list of integers.")
            return None, list(map(int, ids)), None
        if fields.get("messages") is not None:
            names = (field.name for field in dataclasses.fields(Chat))
            given = {name: fields[name] for name in names if fields.get(name) is not None}
            chat = self._tokenizer.prepare_chat(Chat(**given), limit)
            return chat.text, chat.ids, chat
        if isinstance(fields.get("prompt"), str):
            return fields["prompt"], self._tokenizer.encode(fields["prompt"], limit=limit), None
        raise UserError('A prompt must be a string or {"prompt_token_ids": [...]}.')

    def _finish(self, jobs: list[Job[Collector]], use_tqdm: bool = False) -> list[RequestOutput]:
        for _ in tqdm(self._run(jobs), total=len(jobs), unit="prompt", disable=not use_tqdm):
            pass
        return [job.collector.result for job in jobs]

    def _run(self, jobs: Sequence[Job[Any]]) -> Iterator[int]:
        """Gives each job's number as it finishes. Leaving early cancels the others."""
        engine = self._engine
        open_jobs = {seq.request.id: number for number, job in enumerate(jobs) for seq in job.seqs}
        with self._lock, _no_full_collections():
            try:
                for number, job in enumerate(jobs):
                    for seq in job.seqs:
                        engine.add(seq)
                    if not job.seqs:  # it was refused, and says so in its result
                        yield number
                while open_jobs:
                    for delta in engine.step():
                        if delta.request_id not in open_jobs:
                            continue
                        number = open_jobs[delta.request_id]
                        job = jobs[number]
                        if job.collector.push(delta):
                            engine.cancel(delta.request_id, delta.index)
                        if not job.collector.num_open:
                            for seq in job.seqs:
                                engine.cancel(seq.request.id)  # what a failure has left running
                                del open_jobs[seq.request.id]
                            yield number
            finally:
                if open_jobs:
                    engine.reset()


def _as_fields(prompt: Prompt) -> Any:
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    return {"prompt": prompt} if isinstance(prompt, str) else prompt


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if isinstance(params, SamplingParams):
        return [params.clone()] * count
    if (
        not isinstance(params, Sequence)
        or len(params) != count
        or not all(isinstance(p, SamplingParams) for p in params)
    ):
        raise UserError(
            f"Give one SamplingParams, or a list of one for each of the {count} prompts."
        )
    return [each.clone() for each in params]


def _adapter_for_each(given: Adapters, count: int) -> Sequence[LoRARequest | None]:
    each: Any = given if isinstance(given, list | tuple) else [given] * count
    if len(each) != count or not all(isinstance(one, LoRARequest | None) for one in each):
        raise UserError(f"Give one LoRARequest, or a list of one for each of the {count} prompts.")
    return each
