"""A reply as a list of blocks, which grow as its text is parsed."""

import secrets
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlc_paged.text.chat.markers import Markers

Kind = Literal["reasoning", "content", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    parts: list[str] = field(default_factory=list)
    # Of a call, whose text is its arguments in JSON. They lack their last brace until it is whole.
    name: str = ""
    id: str = ""
    index: int = 0  # among the calls
    is_complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Growth(NamedTuple):
    block: Block
    text: str
    is_first: bool


class Answer:
    """Whitespace around thoughts and calls belongs to the format, and is left out.

    Between two stretches of content it stays, even if calls lie between them.
    """

    def __init__(self, markers: Markers, may_call: bool) -> None:
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.awaits_closing = False  # the open call's arguments are all there
        self.is_thinking = False
        self._markers = markers
        self._may_call = may_call
        self._news: list[Growth] = []
        self._spaces = ""  # held back until it is known what follows
        self._has_content = False
        self._has_thought = False

    def text_of(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def take_news(self) -> list[Growth]:
        news = self._news
        self._news = []
        return news

    def think(self, text: str) -> None:
        text = self._markers.spell_out(text)
        self._grow("reasoning", self._hold_spaces(text if self.blocks else text.lstrip()))

    def end_thinking(self) -> None:
        self._spaces = ""
        self._has_thought = True

    def say(self, text: str) -> None:
        text = self._markers.spell_out(text)
        if not self._has_content and (self._has_thought or self.calls):
            self._spaces = ""
            text = text.lstrip()
        text = self._hold_spaces(text) if self._may_call else text
        self._has_content |= bool(text)
        self._grow("content", text)

    def add_verbatim(self, kind: Kind, text: str) -> None:
        """For a format that has no whitespace of its own."""
        self._grow(kind, text)

    def begin_call(self, name: str) -> None:
        call = Block("call", name=name, id=f"call_{secrets.token_hex(12)}", index=len(self.calls))
        self.blocks.append(call)
        self.calls.append(call)
        self._grow("call", "{")

    def add_arguments(self, text: str) -> None:
        self._grow("call", self._markers.spell_out(text))

    def end_call(self) -> None:
        self.awaits_closing = False
        self.calls[-1].is_complete = True
        self._grow("call", "}")

    def finish(self, is_cut: bool) -> None:
        if self.awaits_closing and not is_cut:  # a stop string took the closing marker
            self.end_call()
        if not self.calls and (not self.blocks or self.blocks[-1].kind == "content"):
            self._grow("content", self._spaces)

    def _hold_spaces(self, text: str) -> str:
        visible = text.rstrip()
        if not visible:
            self._spaces += text
            return ""
        certain = self._spaces + visible
        self._spaces = text[len(visible) :]
        return certain

    def _grow(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind))
        block = self.blocks[-1]
        is_first = not block.parts
        block.parts.append(text)
        if self._news and self._news[-1].block is block:
            self._news[-1] = self._news[-1]._replace(text=self._news[-1].text + text)
        else:
            self._news.append(Growth(block, text, is_first))
