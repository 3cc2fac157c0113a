"""Harmony's special tokens."""

from collections.abc import Mapping

import tokenizers

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"  # of a message, after which the reply goes on
CALL = "<|call|>"
RETURN = "<|return|>"
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

NAMESPACE = "functions."  # before a tool's name in a header


def harmony_ids(added: Mapping[int, tokenizers.AddedToken]) -> dict[str, int] | None:
    """None unless the vocabulary has them all."""
    ids = {entry.content: token for token, entry in added.items() if entry.content in TOKENS}
    return ids if len(ids) == len(TOKENS) else None


def with_harmony_ends(ends: set[int], added: Mapping[int, tokenizers.AddedToken]) -> set[int]:
    """Whatever a checkpoint names, a call ends a reply, and the end of a thought does not."""
    ids = harmony_ids(added)
    return ends if ids is None else (ends | {ids[CALL], ids[RETURN]}) - {ids[END]}
