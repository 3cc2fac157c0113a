"""Recognizes Harmony. The template writes the system and developer messages, and no turns."""

import functools
import itertools
import json
from collections.abc import Mapping
from dataclasses import replace

import tokenizers

from mlc_paged.errors import UserError
from mlc_paged.options import NO_PARSER, ChatOptions
from mlc_paged.text.chat.answer import Kind
from mlc_paged.text.chat.conversation import Json, Message, ToolUse
from mlc_paged.text.chat.harmony.reply import HarmonyReply, Place
from mlc_paged.text.chat.harmony.tokens import CHANNEL, MESSAGE, START, TOKENS, harmony_ids
from mlc_paged.text.chat.harmony.turns import INSTRUCTING_ROLES, is_answer, write_turns
from mlc_paged.text.chat.markers import Markers
from mlc_paged.text.chat.style import Style
from mlc_paged.text.chat.template import ChatTemplate, Rendering

# vLLM's names.
CALLS_NAME = "openai"
REASONING_NAME = "openai_gptoss"
# The model knows only low, medium and high.
_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def names_harmony(options: ChatOptions) -> bool:
    return options.tool_call_parser == CALLS_NAME or options.reasoning_parser == REASONING_NAME


def names_another_format(options: ChatOptions) -> bool:
    names = {options.tool_call_parser, options.reasoning_parser}
    return not names <= {CALLS_NAME, REASONING_NAME, NO_PARSER, None}


def is_harmony(
    source: str, added: Mapping[int, tokenizers.AddedToken], options: ChatOptions
) -> bool:
    if names_harmony(options):
        return True
    is_off = options.tool_call_parser == options.reasoning_parser == NO_PARSER
    if is_off or names_another_format(options):
        return False
    return all(sign in source for sign in (START, CHANNEL, MESSAGE)) and bool(harmony_ids(added))


class HarmonyStyle(Style):
    def __init__(self, added: Mapping[int, tokenizers.AddedToken], options: ChatOptions) -> None:
        if harmony_ids(added) is None:
            raise UserError(
                f"The parsers {CALLS_NAME} and {REASONING_NAME} need a tokenizer with the tokens "
                f"{' '.join(TOKENS)}. Leave out --tool_call_parser and --reasoning_parser."
            )
        self._markers = Markers(TOKENS, added)
        self.calls_name = None if options.tool_call_parser == NO_PARSER else CALLS_NAME
        self.reasoning_name = None if options.reasoning_parser == NO_PARSER else REASONING_NAME

    def encode(
        self, template: ChatTemplate, rendering: Rendering, limit: int | None
    ) -> tuple[str, list[int]]:
        messages = rendering.messages
        if rendering.continue_final_message and not is_answer(messages[-1]):
            raise UserError(
                "With this model, continue_final_message needs a last message that is the "
                "assistant's and has no calls."
            )
        leading = list(itertools.takewhile(lambda m: m["role"] in INSTRUCTING_ROLES, messages))
        instructions: Message = {
            "role": "system",
            "content": "\n\n".join(message["content"] for message in leading),
        }
        head = replace(
            rendering,
            messages=[instructions],
            tools=list(map(_with_printable_defaults, rendering.tools)),
            variables=_with_known_effort(rendering.variables),
            add_generation_prompt=False,
            continue_final_message=False,
        )
        write = functools.partial(
            write_turns,
            add_generation_prompt=rendering.add_generation_prompt,
            leaves_open=rendering.continue_final_message,
        )
        return template.encode_with_turns(head, messages[len(leading) :], write, limit)

    def reply_to(self, prompt: str, rendering: Rendering, tool_use: ToolUse) -> HarmonyReply:
        starts: Place = "after_role" if rendering.add_generation_prompt else "before_message"
        thought_kind: Kind | None = "reasoning" if self.reasoning_name else "content"
        return HarmonyReply(
            markers=self._markers,
            tool_use=tool_use,
            starts="in_answer" if rendering.continue_final_message else starts,
            thought_kind=None if _is_thinking_off(rendering.variables) else thought_kind,
            sees_tools=bool(rendering.tools),
        )


def _is_thinking_off(variables: Json) -> bool:
    """The model thinks all the same, so it is asked to be brief and its thought is left out."""
    return variables.get("enable_thinking") is False


def _with_known_effort(variables: Json) -> Json:
    effort = variables.get("reasoning_effort", "none" if _is_thinking_off(variables) else None)
    nearest = _NEAREST_EFFORTS.get(str(effort))
    return variables | {"reasoning_effort": nearest} if nearest else variables


def _with_printable_defaults(tool: Json) -> Json:
    """gpt-oss's template fails on the default of an `enum` or a `oneOf` unless it is a string."""
    function = tool["function"]
    properties = function["parameters"].get("properties")
    if not isinstance(properties, Mapping):
        return tool
    printable = {
        name: {**schema, "default": json.dumps(schema["default"], default=str)}
        for name, schema in properties.items()
        if isinstance(schema, Mapping)
        and (schema.get("enum") or schema.get("oneOf"))
        and not isinstance(schema.get("default", ""), str)
    }
    parameters = function["parameters"] | {"properties": {**properties, **printable}}
    return tool | {"function": function | {"parameters": parameters}}
