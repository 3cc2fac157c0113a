"""Text into token ids, and deltas of ids into text. The engine itself sees only ids."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from mlc_paged.artifact import Manifest
from mlc_paged.engine.messages import Delta, FinishReason, Request
from mlc_paged.errors import UserError

CONTEXT_TOKENS = 4  # of the prompt, by which a decoder tells whether to drop a leading space


class Tokenizer:
    """An artifact's tokenizer. Without one, prompts must be ids and outputs have no text."""

    def __init__(self, artifact: Path) -> None:
        manifest = Manifest.read(artifact)
        self.artifact, self.folder = artifact, manifest.tokenizer_folder(artifact)
        if manifest.tokenizer and (damaged := manifest.tokenizer.first_damaged_file(artifact)):
            raise UserError(f"{damaged} is missing or damaged. Copy or build the artifact again.")

    @property
    def exists(self) -> bool:
        return self.folder is not None

    def require(self) -> Path:
        if self.folder is None:
            raise UserError(
                f"{self.artifact} has no tokenizer. Give prompts as prompt_token_ids, with no "
                "stop strings or grammar."
            )
        return self.folder

    @functools.cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_file(str(self.require() / "tokenizer.json"))

    @functools.cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @functools.cached_property
    def templates(self) -> Any:
        """Takes seconds to import, and only chat needs it."""
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(self.require())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"The prompt has half of a surrogate pair at character {error.start}. Remove it."
            ) from None
        # Only the batch form lets other threads run meanwhile.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def render_chat(self, messages: Any) -> str:
        """Encode the result without special tokens: a template writes its own."""
        import jinja2

        plain = _plain_messages(messages)
        if not self.templates.chat_template:
            raise UserError(
                "This model has no chat template, so it takes prompts and not messages."
            )
        try:
            return self.templates.apply_chat_template(
                plain, tokenize=False, add_generation_prompt=True
            )
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template refuses these messages: {error}") from None


def _plain_messages(messages: Any) -> list[dict[str, Any]]:
    """Joins content that comes as a list of text parts, with newlines as vLLM does."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError("messages must be a list of at least one message.")
    plain = []
    for number, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str) or not isinstance(message.get("role"), str):
            raise UserError(
                f"messages[{number}] needs a role, and content that is a string or a list of "
                "text parts."
            )
        plain.append({**message, "content": content})
    return plain


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


class TextStream:
    """One choice's text.

    It holds back half a character, and what may be the start of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._stops = request.params.stop_strings
        self._backend = tokenizer.backend if tokenizer.exists else None
        self._stream = DecodeStream(self._context(request.prompt), skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""
        self.finish_reason: FinishReason | None = None

    def _context(self, prompt: Sequence[int]) -> list[int]:
        tails = (list(prompt[-count:]) for count in range(CONTEXT_TOKENS, 0, -1))
        return next(
            (t for t in tails if self._backend and "\ufffd" not in self._backend.decode(t)), []
        )

    def push(self, delta: Delta) -> tuple[str, int]:
        """The text that is now certain, and how many of the delta's tokens count.

        If this sets `finish_reason` and the delta has none, the caller must cancel the choice.
        """
        self.finish_reason, count = delta.finish_reason, len(delta.token_ids)
        if self._backend is None:
            return "", count
        for used, token in enumerate(delta.token_ids[: count - (delta.stop_token is not None)], 1):
            self._undecoded.append(token)
            if piece := self._stream.step(self._backend, token):
                self._undecoded.clear()
                if self._hits_stop(piece):
                    return self._held, used
        if self.finish_reason:
            self._hits_stop(self._backend.decode(self._undecoded))
            return self._held, count
        certain = len(self._held) - max(map(self._overlap, self._stops), default=0)
        text, self._held = self._held[:certain], self._held[certain:]
        return text, count

    def _hits_stop(self, piece: str) -> bool:
        self._held += piece
        found = [index for stop in self._stops if (index := self._held.find(stop)) >= 0]
        if found:
            self._held, self.finish_reason = self._held[: min(found)], "stop"
        return bool(found)

    def _overlap(self, stop: str) -> int:
        """The length of the longest end of the held text with which `stop` begins."""
        start = self._held.find(stop[0])
        while start >= 0 and not stop.startswith(self._held[start:]):
            start = self._held.find(stop[0], start + 1)
        return len(self._held) - start if start >= 0 else 0
