"""OpenAI's `/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from mlc_paged.engine.messages import Logprobs
from mlc_paged.server.call import Call, Piece
from mlc_paged.server.errors import ApiError
from mlc_paged.server.protocols.base import Json
from mlc_paged.server.protocols.choices import ChoicesReply, Columns
from mlc_paged.server.protocols.fields import FailFast, Fields, NonEmpty, Refused
from mlc_paged.server.protocols.openai_options import OpenAIOptions, TopCount
from mlc_paged.server.task import MAX_MESSAGES, Defaults, Task
from mlc_paged.text.chat.answer import Growth
from mlc_paged.text.chat.conversation import Chat, refusal_of_part
from mlc_paged.text.chat.reply import ReplyParser
from mlc_paged.text.detokenizer import Token

Objects = Annotated[list[dict[str, Any]], FailFast]


class TextPart(Fields):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_kinds(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (reason := refusal_of_part(fields)):
            raise ValueError(reason)
        return fields


class Message(Fields):
    refused: ClassVar[Refused] = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], FailFast] | str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Objects | None = None
    tool_call_id: str | None = None


Messages = Annotated[list[Message], NonEmpty, Field(max_length=MAX_MESSAGES)]


class ChatFields(Fields):
    """What decides a chat's prompt, besides its messages."""

    tools: Objects | None = None
    tool_choice: dict[str, Any] | str | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat_of(self, messages: list[Message]) -> Chat:
        options = {name: getattr(self, name) for name in ChatFields.model_fields}
        plain = [message.model_dump(exclude_none=True) for message in messages]
        return Chat(messages=plain, **options)


class ChatBody(OpenAIOptions, ChatFields):
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    include_reasoning: bool = True

    def task(self, defaults: Defaults) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        logprobs = self.top_logprobs if self.logprobs else None
        params = self._params(defaults, max_tokens=limit, logprobs=logprobs)
        return Task(params=params, chat=self.chat_of(self.messages))

    def reply(self, call: Call, model: str) -> "ChatReply":
        return ChatReply(self, call, model)


def _describe(data: bytes, logprob: float) -> Json:
    return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, call: Call, model: str) -> None:
        super().__init__(body, call, model)
        self._parsers: dict[int, ReplyParser] = {}  # by choice. A reply of only text needs none

    def _delta(self, piece: Piece, is_first: bool) -> Json:
        news = self._parse(piece)
        delta = {"content": piece.text} if news is None else self._message_of(news)
        return {"delta": {"role": "assistant"} | delta if is_first else delta}

    def _take_in(self, piece: Piece) -> None:
        self._parse(piece)

    def _whole_text(self, index: int, text: str) -> Json:
        message: Json = {"content": text}
        if parser := self._parsers.get(index):
            blocks = parser.answer.blocks
            message = self._message_of([Growth(block, block.text, True) for block in blocks])
            for call in message.get("tool_calls", ()):
                del call["index"]
                message["content"] = message["content"] or None
        return {"message": {"role": "assistant"} | message}

    def _finish_reason(self, piece: Piece) -> str | None:
        parser = self._parsers.get(piece.choice)
        return parser.finish_reason(piece.finish_reason) if parser else piece.finish_reason

    def _parse(self, piece: Piece) -> list[Growth] | None:
        reply = self.call.reply_format
        if reply is None or reply.is_only_text:
            return None
        if piece.choice not in self._parsers:
            self._parsers[piece.choice] = ReplyParser(reply)
        return self._parsers[piece.choice].push(piece.tokens, piece.finish_reason)

    def _message_of(self, news: list[Growth]) -> Json:
        message: Json = {"content": ""}
        for block, text, is_first in news:
            if block.kind == "content":
                message["content"] += text
            elif block.kind == "call":
                call: Json = {"index": block.index, "function": {"arguments": text}}
                if is_first:
                    function = {"name": block.name, "arguments": text}
                    call |= {"id": block.id, "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            elif self.body.include_reasoning:  # vLLM's clients read one name, DeepSeek's the other
                thought = message.get("reasoning", "") + text
                message["reasoning"] = message["reasoning_content"] = thought
        return message

    def _columns(self, piece: Piece) -> Columns | None:
        """The entries spell the text, so a token that adds nothing to it has none."""
        if not self.body.logprobs:
            return None
        pairs = zip(piece.tokens, piece.logprobs, strict=True)
        return {"content": [self._entry(token, scores) for token, scores in pairs if token.data]}

    def _entry(self, token: Token, scores: Logprobs) -> Json:
        best = sorted(scores, key=lambda other: -scores[other])[: self.body.top_logprobs]
        top = [_describe(self.call.tokenizer.piece(other), scores[other]) for other in best]
        return _describe(token.data, scores[token.id]) | {"top_logprobs": top}
