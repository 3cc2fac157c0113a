"""What binds a request's tokens and needs the tokenizer, which an engine may not have loaded."""

from dataclasses import dataclass

from mlc_paged.engine.params import SamplingParams
from mlc_paged.text.chat.format import ChatPrompt
from mlc_paged.text.chat.frame import Frame
from mlc_paged.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Constraints:
    frame: Frame | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # no output holds one of these runs of tokens

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, params: SamplingParams, chat: ChatPrompt | None
    ) -> "Constraints":
        words = [ids for word in params.bad_words or () for ids in _spellings(tokenizer, word)]
        if chat is None:
            return cls(bad_words=tuple(words))
        if chat.banned_token is not None:
            words.append((chat.banned_token,))
        frame = chat.reply.frame(binds_answer=params.grammar_source is not None)
        return cls(frame=frame, bad_words=tuple(words))


NO_CONSTRAINTS = Constraints()


def _spellings(tokenizer: Tokenizer, word: str) -> list[tuple[int, ...]]:
    """At the start of a text, and after a space."""
    texts = (word.lstrip(), f" {word.lstrip()}")
    spellings = (tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    return [ids for ids in spellings if ids]
