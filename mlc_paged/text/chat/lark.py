"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

from mlc_paged.text.chat.markers import Markers

ANSWER = "answer"  # the name by which a reply's grammar refers to the request's own
ANY_TEXT = "/(?s:.*)/"
SPACES = r"/[ \n]{1,4}/"  # bounded, or a weak model could pad until it runs out of tokens
# Unbounded whitespace would do the same in JSON.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text)


def json_literal(text: str) -> str:
    """In JSON's lexemes. The lexer cannot go back, so rivals must be cut at the same places."""
    return " ".join(map(literal, re.findall(r'"[^"]*"|[:,] |.', text)))


def one_of(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def regex(pattern: str) -> str:
    """Escapes what would end the literal."""
    escaped = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda m: escaped.get(m[0], m[0]), pattern) + "/"


def json_schema(schema: dict[str, Any], is_lenient: bool, style: Any = JSON_STYLE) -> str:
    """A lenient one passes over the keywords that llguidance does not implement."""
    options = style | {"lenient": is_lenient, "coerce_one_of": is_lenient}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


class Lark:
    """Collects rules. Its methods give expressions that refer to them."""

    def __init__(self, markers: Markers, prefix: str) -> None:
        self.markers = markers
        self._prefix = prefix
        self._lines: list[str] = []
        self._num_names = 0

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def new_name(self) -> str:
        self._num_names += 1
        return f"{self._prefix}_{self._num_names}"

    def rule(self, expression: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self._lines.append(f"{name}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        """One lexeme. Only in these can regexes be joined with & and negated with ~."""
        return self.rule(expression, self.new_name().upper())

    def marker(self, marker: str) -> str:
        token = self.markers.token_of(marker)
        return literal(marker) if token is None else f"<[{token}]>"

    def text_through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that matches `text`, and then the marker's first occurrence."""
        if self.markers.token_of(marker) is not None:
            return f"{self.terminal(text)} {self.marker(marker)}"
        if text != ANY_TEXT:
            holding_it = self.terminal(f"{ANY_TEXT} {literal(marker)} {ANY_TEXT}")
            text = f"({text}) & ~{holding_it}"
        name = self.new_name()
        self.rule(f"{self.terminal(text)} {literal(marker)}", f"{name}[lazy]")
        return name

    def sequence(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each item, with whether it is required, in order and with separators between them."""
        start = rest = '""'
        for item, is_required in reversed(items):
            start = self.rule(f"{item} {rest}" + ("" if is_required else f" | {start}"))
            rest = self.rule(f"({separator} {item}){'' if is_required else '?'} {rest}")
        return start
