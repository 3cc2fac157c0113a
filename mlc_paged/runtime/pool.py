"""How large TVM's pool of temporaries can grow.

The pool keeps every freed buffer for a later request of the very same size. A library rounds each
size that varies up to a power of two, so over steps of all sizes a temporary leaves its largest
buffer, one of half that, and so on: twice the largest in all.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

Temporary = dict[str, int]  # its `fixed` bytes, and those `per_token` and `per_row` of logits


def pool_bytes(metadatas: Sequence[dict[str, Any]], max_tokens: int, max_rows: int) -> int:
    """The libraries share the pool, and only one of their functions runs at a time."""
    fixed: Counter[int] = Counter()
    varying = []
    for temporaries in itertools.chain.from_iterable(map(_of_each_function, metadatas)):
        fixed |= Counter(own["fixed"] for own in temporaries if not _varies(own))
        largest = (_rounded(own, max_tokens, max_rows) for own in temporaries if _varies(own))
        varying.append(sorted(largest, reverse=True))
    shared = map(max, itertools.zip_longest(*varying, fillvalue=0))
    return sum(fixed.elements()) + 2 * sum(shared)


def _varies(temporary: Temporary) -> bool:
    return bool(temporary["per_token"] or temporary["per_row"])


def _rounded(temporary: Temporary, tokens: int, rows: int) -> int:
    size = temporary["fixed"] + tokens * temporary["per_token"] + rows * temporary["per_row"]
    return 1 << (size - 1).bit_length()


def _of_each_function(metadata: dict[str, Any]) -> list[list[Temporary]]:
    if listed := metadata["engine"].get("temporaries"):
        return list(listed.values())
    # A library of format version 1 lists none, so this is a generous guess from a layer's widths.
    heads = (metadata["num_heads"] + metadata["num_kv_heads"]) * metadata["head_dim"]
    widths = metadata["hidden_size"], heads, metadata["intermediate_size"]
    activations = [{"fixed": 0, "per_token": 8 * width, "per_row": 0} for width in widths]
    return [[*activations, {"fixed": 0, "per_token": 0, "per_row": 4 * metadata["vocab_size"]}]]
