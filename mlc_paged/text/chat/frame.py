"""The grammar of a whole reply, which keeps calls to their schemas and leaves thinking free."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlc_paged.errors import UserError
from mlc_paged.text.chat.conversation import Json, Tool
from mlc_paged.text.chat.lark import Lark
from mlc_paged.text.chat.markers import Markers
from mlc_paged.text.chat.tools.schemas import UnsupportedSchemaError, closed

ArgumentsGrammar = Callable[[Lark, Json, bool], str]  # as `ToolFormat.arguments_grammar`


@dataclass(frozen=True, kw_only=True)
class Gaps:
    """Where a reply is free text. There the engine computes no masks, and watches for tokens."""

    text_ends_at: frozenset[int] | None = None  # if set, text is free wherever the reply may end
    thought_ends_at: frozenset[int] = frozenset()
    thought_starts_at: int | None = None
    starts_in_thought: bool = False
    header_ends_at: int | None = None  # after it a thought starts, if a thought's end may follow


@dataclass(frozen=True, kw_only=True)
class ToolRules:
    """Ways to define the rule for one tool's arguments, the most exact first."""

    tool_name: str
    rule_name: str
    candidates: tuple[str, ...]
    is_strict: bool


@dataclass(frozen=True, kw_only=True)
class Frame:
    """With one candidate for each tool, `lark` is a grammar."""

    lark: str
    tools: tuple[ToolRules, ...]
    gaps: Gaps
    holds_answer: bool


def tool_rules(
    tools: Sequence[Tool], grammar: ArgumentsGrammar, markers: Markers
) -> tuple[ToolRules, ...]:
    return tuple(_rules_of(tool, number, grammar, markers) for number, tool in enumerate(tools))


def _rules_of(tool: Tool, number: int, grammar: ArgumentsGrammar, markers: Markers) -> ToolRules:
    name = f"arguments_{number}"
    schema = closed(tool.parameters)
    attempts = [(schema, False)]
    if not tool.is_strict:
        attempts += [(schema, True), ({"type": "object"}, True)]
    candidates = []
    for attempt, is_lenient in attempts:
        lark = Lark(markers, name)
        try:
            lark.rule(grammar(lark, attempt, is_lenient), name)
        except (UnsupportedSchemaError, RecursionError) as error:
            if tool.is_strict:
                raise UserError(f"Cannot use the strict tool {tool.name}: {error}") from None
        else:
            candidates.append(str(lark))
    return ToolRules(
        tool_name=tool.name, rule_name=name, candidates=tuple(candidates), is_strict=tool.is_strict
    )
