"""Parses a reply's messages: analysis is the thought, and final and commentary are the content."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from mlc_paged.text.chat.answer import Answer, Kind
from mlc_paged.text.chat.frame import Frame
from mlc_paged.text.chat.harmony.frame import harmony_frame
from mlc_paged.text.chat.harmony.tokens import CHANNEL, CONSTRAIN, END, MESSAGE, NAMESPACE, START
from mlc_paged.text.chat.reader import Reader, Reading
from mlc_paged.text.chat.reply import ReplyFormat

Place = Literal["before_message", "after_role", "in_answer"]
_RECIPIENT = " to="


@dataclass(frozen=True, kw_only=True)
class HarmonyReply(ReplyFormat):
    starts: Place
    thought_kind: Kind | None  # what a thought becomes. With None it is left out
    sees_tools: bool  # the prompt lists some, even if none may be called

    def read(self, reader: Reader, answer: Answer) -> Reading[None]:
        return _Parser(self, reader, answer).parse()

    def frame(self, binds_answer: bool) -> Frame | None:
        return harmony_frame(self, binds_answer) if self.sees_tools or binds_answer else None


class _Header(NamedTuple):
    role: str = "assistant"
    channel: str = ""
    recipient: str = ""

    @property
    def is_for_user(self) -> bool:
        """What the model sends to a tool that it was not given, such as its browser, is not."""
        if self.role != "assistant":
            return False
        return self.channel == "final" or (
            self.channel in ("commentary", "") and not self.recipient
        )


class _Parser:
    """A chat with no tools and no schema has no grammar, so this takes any text."""

    def __init__(self, reply: HarmonyReply, reader: Reader, answer: Answer) -> None:
        self._reply = reply
        self._reader = reader
        self._answer = answer
        self._as_read = reply.markers.as_read
        self._tool_names = {NAMESPACE + tool.name: tool.name for tool in reply.tool_use.tools}
        self._kinds_with_text: set[Kind] = set()

    def parse(self) -> Reading[None]:
        if self._reply.starts == "in_answer":
            yield from self._read_text("content")
        while True:
            header = yield from self._read_header()
            if name := self._tool_names.get(header.recipient):
                yield from self._read_call(name)
            elif header.is_for_user:
                yield from self._read_text("content")
            else:
                self._answer.is_thinking = True
                yield from self._read_text(self._reply.thought_kind)
                self._answer.is_thinking = False

    def _read_header(self) -> Reading[_Header]:
        """Text that comes with no header is an answer."""
        reader = self._reader
        start, channel, message = map(self._as_read, (START, CHANNEL, MESSAGE))
        first = yield from reader.sees(start, channel, message, _RECIPIENT)
        if first is None and not _RECIPIENT.startswith(reader.text):  # else it was cut in a header
            return _Header()
        text = yield from reader.text_through(message)
        text = text.removeprefix(start) if first == start else f"assistant{text}"
        words = text.replace(channel, " channel=").replace(self._as_read(CONSTRAIN), " ").split()
        fields = dict(word.split("=", 1) for word in words if "=" in word)
        role = words[0] if words else ""
        return _Header(role, fields.get("channel", ""), fields.get("to", ""))

    def _read_call(self, name: str) -> Reading[None]:
        """The grammar allows only an object here, and ends the reply with it."""
        self._answer.begin_call(name)
        yield from self._reader.take("{")
        yield from self._reader.json_members(self._answer.add_arguments)
        self._answer.end_call()
        yield from self._read_text(None)

    def _read_text(self, kind: Kind | None) -> Reading[None]:
        """As in vLLM, a newline joins the messages of one kind."""
        separator = "\n" if kind in self._kinds_with_text else ""

        def emit(text: str) -> None:
            nonlocal separator
            if kind and (text := self._reply.markers.spell_out(text)):
                self._answer.add_verbatim(kind, separator + text)
                self._kinds_with_text.add(kind)
                separator = ""

        yield from self._reader.stream_through(self._as_read(END), emit)
