"""What differs between models in how a chat becomes a prompt, and in how the reply is read."""

from abc import ABC, abstractmethod

from mlc_paged.text.chat.conversation import ToolUse
from mlc_paged.text.chat.reply import ReplyFormat
from mlc_paged.text.chat.template import ChatTemplate, Rendering


class Style(ABC):
    calls_name: str | None
    """As --tool_call_parser has it. With None, the model cannot take tools."""
    reasoning_name: str | None

    @abstractmethod
    def encode(
        self, template: ChatTemplate, rendering: Rendering, limit: int | None
    ) -> tuple[str, list[int]]:
        """The prompt's text and its ids."""

    @abstractmethod
    def reply_to(self, prompt: str, rendering: Rendering, tool_use: ToolUse) -> ReplyFormat: ...

    def opening_token(self) -> int | None:
        """A token without which no call can start, and which nothing else needs."""
        return None
