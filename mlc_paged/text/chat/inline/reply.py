"""Parses a reply whose thought and calls lie between markers."""

import contextlib
from dataclasses import dataclass

from mlc_paged.text.chat.answer import Answer
from mlc_paged.text.chat.frame import Frame
from mlc_paged.text.chat.inline.frame import inline_frame
from mlc_paged.text.chat.reader import MismatchError, Reader, Reading
from mlc_paged.text.chat.reasoning import ReasoningFormat
from mlc_paged.text.chat.reply import ReplyFormat
from mlc_paged.text.chat.tools.base import CallReader, ToolFormat


@dataclass(frozen=True, kw_only=True)
class InlineReply(ReplyFormat):
    reasoning: ReasoningFormat | None  # if it may think
    is_thinking: bool  # the prompt has opened the thought
    calls: ToolFormat | None  # if it may call

    @property
    def is_only_text(self) -> bool:
        return self.reasoning is None and self.calls is None

    def read(self, reader: Reader, answer: Answer) -> Reading[None]:
        return _Parser(self, reader, answer).parse()

    def frame(self, binds_answer: bool) -> Frame | None:
        return inline_frame(self, binds_answer)


class _Parser:
    def __init__(self, reply: InlineReply, reader: Reader, answer: Answer) -> None:
        self._reply = reply
        self._reader = reader
        self._answer = answer
        openings = reply.calls.openings if reply.calls else ()
        self._openings = tuple(map(reply.markers.as_read, openings))

    def parse(self) -> Reading[None]:
        reader = self._reader
        calls = self._reply.calls
        ends = yield from self._parse_thought()
        if calls and calls.only_starts_a_reply:
            if self._reply.markers.token_of(calls.prelude) is not None:
                self._answer.say((yield from reader.whitespace()))
                yield from reader.take(self._reply.markers.as_read(calls.prelude))
            self._answer.say((yield from reader.whitespace()))
            heads = calls.heads(tool.name for tool in self._reply.tool_use.tools)
            if head := (yield from reader.sees(*heads)):
                yield from self._parse_calls(calls, heads[head])
        else:
            ends += self._openings
        while True:
            end = yield from reader.stream_to(ends, self._answer.say)
            if calls and end in self._openings:
                yield from self._parse_calls(calls, end)
            else:
                yield from reader.take(end)

    def _parse_thought(self) -> Reading[tuple[str, ...]]:
        """Gives the marker that closes the answer after it, if there is one."""
        reader = self._reader
        reasoning = self._reply.reasoning
        as_read = self._reply.markers.as_read
        if reasoning is None:
            return ()
        if not self._reply.is_thinking:
            spaces = yield from reader.whitespace()
            if not (yield from reader.take(as_read(reasoning.start))):
                self._answer.say(spaces)
                return ()
        self._answer.is_thinking = True
        if not self._reply.is_thinking:
            yield from reader.take(reasoning.label)
        calls = self._reply.calls
        # Some models go from a thought straight into a call.
        openings = () if calls and calls.only_starts_a_reply else self._openings
        yield from reader.stream_to((as_read(reasoning.end), *openings), self._answer.think)
        yield from reader.take(as_read(reasoning.end))
        self._answer.is_thinking = False
        self._answer.end_thinking()
        if reasoning.around_answer:
            yield from reader.whitespace()
            if (yield from reader.take(reasoning.around_answer[0])):
                return reasoning.around_answer[1:]
        return ()

    def _parse_calls(self, calls: ToolFormat, opening: str) -> Reading[None]:
        yield from self._reader.take(opening)
        tools = {tool.name: tool for tool in self._reply.tool_use.tools}
        # The grammar allows no mismatch. After one all the same, what follows is content.
        with contextlib.suppress(MismatchError):
            yield from calls.read(
                CallReader(self._reader, self._answer, self._reply.markers, tools)
            )
