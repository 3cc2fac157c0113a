"""Parses a reply's tokens into its thinking, its content and its calls, as they arrive."""

import codecs
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlc_paged.text.chat.answer import Answer, Growth
from mlc_paged.text.chat.conversation import ToolUse
from mlc_paged.text.chat.frame import Frame
from mlc_paged.text.chat.markers import Markers
from mlc_paged.text.chat.reader import EndOfTextError, Reader, Reading

if TYPE_CHECKING:
    from mlc_paged.text.detokenizer import Token


@dataclass(frozen=True, kw_only=True)
class ReplyFormat(ABC):
    """What the reply to one prompt can hold. Its parser reads whatever its grammar allows."""

    markers: Markers
    tool_use: ToolUse

    @property
    def is_only_text(self) -> bool:
        return False

    @abstractmethod
    def read(self, reader: Reader, answer: Answer) -> Reading[None]:
        """Goes on until the text ends."""

    @abstractmethod
    def frame(self, binds_answer: bool) -> Frame | None:
        """`binds_answer` says that the request has a schema or regex. None leaves that as it is."""


class ReplyParser:
    """For one choice. It reads tokens and not text, since a marker's spelling is no marker."""

    def __init__(self, reply: ReplyFormat) -> None:
        self.answer = Answer(reply.markers, may_call=bool(reply.tool_use.tools))
        self.num_thought_tokens = 0
        self._reply = reply
        self._reader = Reader()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parsing = reply.read(self._reader, self.answer)

    def push(self, tokens: Sequence["Token"], finish_reason: str | None) -> list[Growth]:
        characters = self._reply.markers.characters
        for token in tokens:
            if token.id in characters and token.is_whole:
                self._reader.text += self._decoder.decode(b"", True) + characters[token.id]
            else:
                self._reader.text += self._decoder.decode(token.data)
            was_thinking = self.answer.is_thinking
            self._advance()
            self.num_thought_tokens += was_thinking or self.answer.is_thinking
        if finish_reason:
            self._reader.text += self._decoder.decode(b"", True)
            self._reader.has_ended = True
            self._advance()
            self.answer.finish(is_cut=finish_reason != "stop")
        return self.answer.take_news()

    def finish_reason(self, reason: str | None) -> str | None:
        """OpenAI's, from the engine's. As there, a named tool's call ends with `stop`."""
        calls = self.answer.calls
        has_called = bool(calls) and calls[-1].is_complete and not self._reply.tool_use.is_named
        return "tool_calls" if reason == "stop" and has_called else reason

    def _advance(self) -> None:
        with contextlib.suppress(EndOfTextError):
            next(self._parsing, None)
