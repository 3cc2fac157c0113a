"""One model's way of chatting: its template, and how it writes its thoughts and its calls."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from mlc_paged.errors import UserError
from mlc_paged.options import NO_PARSER, ChatOptions
from mlc_paged.text.chat import conversation
from mlc_paged.text.chat.conversation import Chat
from mlc_paged.text.chat.harmony import style as harmony
from mlc_paged.text.chat.inline.style import InlineStyle
from mlc_paged.text.chat.reasoning import REASONING_FORMATS
from mlc_paged.text.chat.reply import ReplyFormat
from mlc_paged.text.chat.style import Style
from mlc_paged.text.chat.template import ChatTemplate, Rendering
from mlc_paged.text.chat.tools import TOOL_FORMATS

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    text: str
    ids: list[int]
    reply: ReplyFormat
    banned_token: int | None  # opens a call, where the tools are shown and may not be used


def check_parsers(options: ChatOptions) -> None:
    for flag, name, formats, harmonys in (
        ("tool_call_parser", options.tool_call_parser, TOOL_FORMATS, harmony.CALLS_NAME),
        ("reasoning_parser", options.reasoning_parser, REASONING_FORMATS, harmony.REASONING_NAME),
    ):
        names = [name for kind in formats for name in kind.names]
        known = dict.fromkeys([*names, harmonys, NO_PARSER])
        if name is not None and name not in known:
            raise UserError(f"Unknown --{flag} {name!r}. Use one of: {', '.join(known)}.")
    if harmony.names_harmony(options) and harmony.names_another_format(options):
        raise UserError(
            f"--tool_call_parser {harmony.CALLS_NAME} and --reasoning_parser "
            f"{harmony.REASONING_NAME} are one format, and go with no other. Leave one flag out."
        )


def _choose_style(
    source: str, added: Mapping[int, tokenizers.AddedToken], options: ChatOptions
) -> Style:
    if harmony.is_harmony(source, added, options):
        return harmony.HarmonyStyle(added, options)
    return InlineStyle(source, added, options)


class ChatFormat:
    def __init__(
        self,
        folder: Path,
        backend: tokenizers.Tokenizer,
        added: Mapping[int, tokenizers.AddedToken],
        options: ChatOptions,
    ) -> None:
        self._template = ChatTemplate(folder, backend)
        self._options = options
        self._own_source = options.read_template()
        source = self._source(None, has_tools=True) or ""
        self._style = _choose_style(source, added, options)
        log.info(
            "Tool calls: %s. Reasoning: %s.",
            self._style.calls_name or "no known format",
            self._style.reasoning_name or "no known format",
        )

    def prepare(self, chat: Chat, limit: int | None) -> ChatPrompt:
        messages = conversation.plain_messages(chat.messages, limit)
        tools = conversation.plain_tools(chat.tools)
        tool_use = conversation.tool_use_of(chat, tools)
        source = self._source(chat.chat_template, has_tools=bool(tools))
        if not source:
            raise UserError(
                "This model has no chat template, so it takes prompts and not messages. Give one "
                "with --chat_template."
            )
        style = self._style
        if tool_use.tools and style.calls_name is None:
            raise UserError(
                "This model cannot take tools: its chat template shows no known format of tool "
                "calls. If it has one, name it with --tool_call_parser."
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise UserError("continue_final_message needs add_generation_prompt to be false.")
        rendering = Rendering(
            template=source,
            messages=messages,
            tools=tools,
            variables=conversation.template_variables(chat, self._options.template_variables),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )
        text, ids = style.encode(self._template, rendering, limit)
        reply = style.reply_to(text, rendering, tool_use)
        banned_token = style.opening_token() if tools and not tool_use.tools else None
        return ChatPrompt(text=text, ids=ids, reply=reply, banned_token=banned_token)

    def _source(self, given: str | None, has_tools: bool) -> str | None:
        return given or self._own_source or self._template.source(has_tools)
