"""The grammar of a reply's messages.

The text of a thought, a preamble or a free answer is a gap, so the rules go straight from
`<|message|>` to `<|end|>`. A call ends the reply.
"""

from typing import TYPE_CHECKING

from mlc_paged.text.chat.conversation import Json
from mlc_paged.text.chat.frame import Frame, Gaps, ToolRules, tool_rules
from mlc_paged.text.chat.harmony.tokens import CHANNEL, CONSTRAIN, END, MESSAGE, NAMESPACE, START
from mlc_paged.text.chat.lark import ANSWER, JSON_STYLE, Lark, json_schema, literal, one_of

if TYPE_CHECKING:
    from mlc_paged.text.chat.harmony.reply import HarmonyReply

# The model writes its arguments with spaces and without.
_ARGUMENTS_STYLE = JSON_STYLE | {"item_separator": ", ?", "key_separator": ": ?"}
_OTHER_THAN_FINAL = '("analysis" | "commentary")'


def harmony_frame(reply: "HarmonyReply", binds_answer: bool) -> Frame:
    use = reply.tool_use
    lark = Lark(reply.markers, "reply")
    start, channel, constrain, message, end = map(
        lark.marker, (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    )
    role = f'{start} "assistant"'
    header_end = lark.rule(f'(" "? {constrain} " "? "json" | " json")? {message}')
    tools = tool_rules(use.tools, _arguments_grammar, reply.markers)
    answer = f"@{ANSWER}" if binds_answer else f"{end}?"
    endings = [] if use.is_required else [f'{channel} "final" {header_end} {answer}']
    if tools:
        endings.append(_call(lark, tools, header_end))
    ending = lark.rule(one_of(endings))

    end_tokens = frozenset({reply.markers.id_of(END)})
    thought = f'{channel} "analysis" {message}'
    if use.is_required or binds_answer:
        # One thought only. Kept from the answer that it wants, a model could start them forever.
        messages = lark.rule(f"({thought} {end} {role})? {ending}")
        gaps = Gaps(thought_ends_at=end_tokens, header_ends_at=reply.markers.id_of(MESSAGE))
    elif tools:
        messages = lark.new_name()
        aside = f"{channel} {_OTHER_THAN_FINAL} {message}"
        lark.rule(f"{aside} ({end} {role} {messages})? | {ending}", messages)
        gaps = Gaps(text_ends_at=end_tokens)
    else:  # kept from a call, the model would write its arguments as commentary
        messages = lark.rule(f"{thought} ({end} {role} {ending})? | {ending}")
        gaps = Gaps(text_ends_at=end_tokens)

    starts = {
        "before_message": f"{role} {messages}",
        "after_role": messages,
        "in_answer": f"{end} {role} {messages}" if use.is_required else answer,
    }
    lark.rule(starts[reply.starts], "start")
    holds_answer = binds_answer and not use.is_required
    return Frame(lark=str(lark), tools=tools, gaps=gaps, holds_answer=holds_answer)


def _call(lark: Lark, tools: tuple[ToolRules, ...], header_end: str) -> str:
    """The recipient comes before the channel or after it."""
    channel = lark.rule(f"{lark.marker(CHANNEL)} {_OTHER_THAN_FINAL}")

    def to_any_tool(after_recipient: str) -> str:
        options = [
            f"{literal(f' to={NAMESPACE}{tool.tool_name}')} {after_recipient} {tool.rule_name}"
            for tool in tools
        ]
        return lark.rule(one_of(options))

    return f"{to_any_tool(f'{channel} {header_end}')} | {channel} {to_any_tool(header_end)}"


def _arguments_grammar(lark: Lark, schema: Json, is_lenient: bool) -> str:
    return json_schema(schema, is_lenient, _ARGUMENTS_STYLE)
