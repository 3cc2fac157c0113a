"""The grammar of a reply whose thought and calls lie between markers."""

from typing import TYPE_CHECKING

from mlc_paged.text.chat.frame import Frame, Gaps, ToolRules, tool_rules
from mlc_paged.text.chat.lark import ANSWER, ANY_TEXT, SPACES, Lark, literal, one_of

if TYPE_CHECKING:
    from mlc_paged.text.chat.inline.reply import InlineReply


def inline_frame(reply: "InlineReply", binds_answer: bool) -> Frame | None:
    if reply.calls is None and not (binds_answer and reply.reasoning):
        return None
    lark = Lark(reply.markers, "reply")
    use = reply.tool_use
    holds_answer = binds_answer and not use.is_required
    answers = [f"@{ANSWER}"] if holds_answer else []
    tools: tuple[ToolRules, ...] = ()
    opened = None
    text_ends_at = None
    if calls := reply.calls:
        tools = tool_rules(use.tools, calls.arguments_grammar, reply.markers)
        arguments = {rules.tool_name: rules.rule_name for rules in tools}
        opened = lark.rule(calls.grammar(lark, arguments, use.is_parallel))
        is_free = not (use.is_required or binds_answer)
        if is_free and not calls.only_starts_a_reply:
            gaps = _calls_amid_text(lark, reply, calls.openings, opened)
            return Frame(lark=str(lark), tools=tools, gaps=gaps, holds_answer=False)
        if use.is_parallel and not calls.only_starts_a_reply:
            opened = lark.rule(f"{opened} ({SPACES}? {calls.opening_rule(lark)} {opened})*")
        answers.append(f"{calls.opening_rule(lark, rivals_json=holds_answer)} {opened}")
        if is_free:
            answers.append(_text_that_is_no_call(lark, calls.openings))
            text_ends_at = frozenset[int]()
    gaps = _thought_and_answer(lark, reply, lark.rule(one_of(answers)), opened, text_ends_at)
    return Frame(lark=str(lark), tools=tools, gaps=gaps, holds_answer=holds_answer)


def _calls_amid_text(
    lark: Lark, reply: "InlineReply", openings: tuple[str, ...], opened: str
) -> Gaps:
    """A thought needs no rule here, since a call may start anywhere, also inside one."""
    repeats = "*" if reply.tool_use.is_parallel else "?"
    found = {opening: reply.markers.token_of(opening) for opening in openings}
    tokens = frozenset(token for token in found.values() if token is not None)
    if len(tokens) == len(openings):
        lark.rule(f"({one_of(list(map(lark.marker, openings)))} {opened}){repeats}", "start")
        return Gaps(text_ends_at=tokens)
    text = lark.terminal(ANY_TEXT)
    # No regex matches a special token.
    others = [f"<[{token}]>" for token in reply.markers.characters if token not in tokens]
    before = f"({text} {one_of(others)})*" if others else ""
    call = f"{before} {one_of(list(map(lark.text_through, openings)))} {opened}"
    only_text = f"{before} {text}"
    lark.rule(f"({call})* {only_text}" if repeats == "*" else f"{call} | {only_text}", "start")
    return Gaps()


def _text_that_is_no_call(lark: Lark, openings: tuple[str, ...]) -> str:
    """It may end as soon as it cannot become a call."""
    starts = {text[:length] for text in openings for length in range(1, len(text))}
    undecided = lark.terminal(rf"/\s*/ {one_of(list(map(literal, sorted(starts))))}?")
    call = lark.terminal(rf"/\s*/ {one_of(list(map(literal, openings)))} {ANY_TEXT}")
    return lark.terminal(f"{ANY_TEXT} & ~{undecided} & ~{call}")


def _thought_and_answer(
    lark: Lark,
    reply: "InlineReply",
    answer: str,
    opened: str | None,
    text_ends_at: frozenset[int] | None,
) -> Gaps:
    reasoning = reply.reasoning
    if reasoning is None:
        lark.rule(answer, "start")
        return Gaps(text_ends_at=text_ends_at)
    token_of = reply.markers.token_of
    thought = f"{lark.text_through(reasoning.end)} {SPACES}? {answer}"
    ends = {token_of(reasoning.end)}
    if reply.calls and not reply.calls.only_starts_a_reply:
        thought += f" | {lark.text_through(reply.calls.openings[0])} {opened}"
        ends.add(token_of(reply.calls.openings[0]))
    if reply.is_thinking:
        lark.rule(thought, "start")
    else:
        lark.rule(f"{lark.marker(reasoning.start)} ({thought}) | {answer}", "start")
    if None in ends:
        return Gaps(text_ends_at=text_ends_at)
    return Gaps(
        text_ends_at=text_ends_at,
        thought_ends_at=frozenset(token for token in ends if token is not None),
        thought_starts_at=token_of(reasoning.start),
        starts_in_thought=reply.is_thinking,
    )
