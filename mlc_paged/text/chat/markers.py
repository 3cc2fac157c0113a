"""Markers, such as `<tool_call>`, divide a reply. In most vocabularies each is a token."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a grammar's trial imports this module, and must start quickly
    import tokenizers

_FIRST_SURROGATE = 0xD800


class Markers:
    """Where a marker is a token, only that token counts, and its spelling is plain text.

    A parser then reads the token as a lone surrogate, which no decoded text can hold.
    """

    def __init__(self, texts: Iterable[str], added: Mapping[int, "tokenizers.AddedToken"]) -> None:
        wanted = set(texts)
        tokens = {token: entry for token, entry in added.items() if entry.content in wanted}
        self._ids = {entry.content: token for token, entry in tokens.items()}
        self.characters = {token: chr(_FIRST_SURROGATE + i) for i, token in enumerate(tokens)}
        self._spellings = {
            ord(self.characters[token]): "" if entry.special else entry.content
            for token, entry in tokens.items()
        }

    def token_of(self, marker: str) -> int | None:
        return self._ids.get(marker)

    def id_of(self, marker: str) -> int:
        """Of a marker that is known to be a token."""
        return self._ids[marker]

    def as_read(self, marker: str) -> str:
        """What a parser looks for."""
        return self.characters[self._ids[marker]] if marker in self._ids else marker

    def spell_out(self, text: str) -> str:
        """A marker that is out of place is what it would be in any other text."""
        return text if text.isascii() else text.translate(self._spellings)
