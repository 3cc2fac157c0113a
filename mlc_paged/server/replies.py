"""A call's pieces as OpenAI's objects, streamed or whole."""

import itertools
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from mlc_paged.engine.messages import Logprobs
from mlc_paged.server.client import Call, Piece
from mlc_paged.server.errors import ApiError
from mlc_paged.server.schemas import Body, ChatBody, CompletionBody

Json = dict[str, Any]


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"


def last_events(error: ApiError | None = None) -> str:
    return (_event(error.body) if error else "") + "data: [DONE]\n\n"


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, call: Call, model: str) -> None:
        self.body, self.call, self.tokenizer = body, call, call.client.tokenizer
        self.header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def collect(self) -> list[Piece]:
        whole = [Piece(choice) for choice in range(len(self.call.requests) * self.call.n)]
        texts: list[list[str]] = [[] for _ in whole]
        async for pieces in self.call.pieces():
            for piece in pieces:
                texts[piece.choice].append(piece.text)
                whole[piece.choice].token_ids += piece.token_ids
                whole[piece.choice].logprobs += piece.logprobs
                whole[piece.choice].finish_reason = piece.finish_reason
        for piece, parts in zip(whole, texts, strict=True):
            piece.text = "".join(parts)
        return whole

    def render(self, whole: list[Piece]) -> str:
        choices = [self._choice(piece, is_first=True) for piece in whole]
        if self.body.prompt_logprobs is not None:
            for choice in choices:
                choice["prompt_logprobs"] = self._vllm_prompt_logprobs(choice["index"])
        return json.dumps(
            self.header | {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        )

    async def events(self) -> AsyncIterator[str]:
        header: Json = self.header | {"object": self.chunk_object}
        with_usage = self.body.stream_options and self.body.stream_options.include_usage
        if with_usage:
            header["usage"] = None
        before, _, after = _event(header | {"choices": [0]}).rpartition("0")  # encoded only once
        started: set[int] = set()
        try:
            async for pieces in self.call.pieces():
                events = []
                for piece in pieces:
                    choice = self._choice(piece, is_first=piece.choice not in started)
                    events.append(before + json.dumps(choice) + after)
                    started.add(piece.choice)
                yield "".join(events)
            if with_usage:
                yield _event(header | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield last_events(error)
        else:
            yield last_events()

    def _usage(self) -> Json:
        prompt, generated = (
            sum(len(request.prompt) for request in self.call.requests),
            self._num_generated(),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self.call.num_cached_tokens},
        }

    def _num_generated(self) -> int:
        return self.call.num_generated_tokens

    def _text_of(self, token: int) -> str:
        return self.tokenizer.piece(token).decode(errors="replace")

    def _vllm_prompt_logprobs(self, choice: int) -> list[dict[int, Json] | None]:
        def describe(entry: Logprobs) -> dict[int, Json]:
            return {
                t: {"logprob": value, "decoded_token": self._text_of(t)}
                for t, value in entry.items()
            }

        return [None, *map(describe, self.call.prompt_logprobs[choice // self.call.n])]

    @abstractmethod
    def _choice(self, piece: Piece, is_first: bool) -> Json: ...


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, call: Call, model: str) -> None:
        super().__init__(body, call, model)
        self._offsets: dict[int, int] = {}  # of each choice's next token in its text

    def _num_generated(self) -> int:
        return 0 if self.body.echoes_only else super()._num_generated()

    def _choice(self, piece: Piece, is_first: bool) -> Json:
        if self.body.echoes_only:
            piece = Piece(piece.choice, finish_reason="length")
        text, tokens, entries = piece.text, piece.token_ids, list[Logprobs | None](piece.logprobs)
        if self.body.echo and is_first:
            number = piece.choice // self.call.n
            prompt, ids = self.body.prompts[number], self.call.requests[number].prompt
            text = (
                prompt
                if isinstance(prompt, str)
                else self.tokenizer.backend.decode(ids, skip_special_tokens=False)
            ) + text
            tokens, entries = (
                ids + tokens,
                [None, *self.call.prompt_logprobs.get(number, []), *entries],
            )
        logprobs = (
            None if self.body.logprobs is None else self._logprobs(piece.choice, tokens, entries)
        )
        return {
            "index": piece.choice,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _logprobs(self, choice: int, tokens: list[int], entries: list[Logprobs | None]) -> Json:
        texts = [self._text_of(token) for token in tokens]
        *offsets, self._offsets[choice] = itertools.accumulate(
            map(len, texts), initial=self._offsets.get(choice, 0)
        )

        def top(entry: Logprobs) -> dict[str, float]:
            # Parts of characters all read alike. The likeliest of them stands.
            by_text: dict[str, float] = {}
            for token in sorted(entry, key=lambda token: -entry[token]):
                by_text.setdefault(self._text_of(token), entry[token])
            return by_text

        return {
            "tokens": texts,
            "token_logprobs": [
                entry and entry[token] for token, entry in zip(tokens, entries, strict=True)
            ],
            "top_logprobs": [entry and top(entry) for entry in entries],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def _choice(self, piece: Piece, is_first: bool) -> Json:
        message = (
            {"role": "assistant", "content": piece.text} if is_first else {"content": piece.text}
        )
        logprobs = {"content": list(map(self._logprobs, piece.token_ids, piece.logprobs))}
        return {
            "index": piece.choice,
            "delta" if self.body.stream else "message": message,
            "logprobs": logprobs if self.body.logprobs else None,
            "finish_reason": piece.finish_reason,
        }

    def _logprobs(self, token: int, entry: Logprobs) -> Json:
        def describe(token: int) -> Json:
            return {
                "token": self._text_of(token),
                "logprob": entry[token],
                "bytes": list(self.tokenizer.piece(token)),
            }

        best = sorted(entry, key=lambda token: -entry[token])[: self.body.top_logprobs]
        return describe(token) | {"top_logprobs": [describe(token) for token in best]}
