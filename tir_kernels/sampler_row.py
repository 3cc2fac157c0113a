"""The sampler's input for one token: a row of 32-bit words.

The kernel and the runtime both follow this table, so it imports nothing of TVM. A library's
metadata lists the fields that it was compiled with, and one that lacks a later field runs whatever
leaves that field at its value here.
"""

import numpy as np

FIELDS: dict[str, np.int32 | np.float32] = {
    "logit_row": np.int32(-1),  # negative for a padding row
    "cell": np.int32(0),  # in `board`, and in `scratch`, where a draft leaves its probabilities
    "out": np.int32(0),  # in `results`: the token, its logprob, then top tokens with theirs
    "given": np.int32(-1),  # if not negative, this token is scored and none is picked
    "num_logprobs": np.int32(-1),  # top tokens to report; if negative, nothing is scored
    "key_low": np.int32(0),  # 64 bits that fix the noise
    "key_high": np.int32(0),
    "top_k": np.int32(0),
    "proposal": np.int32(0),  # for rejection sampling: a drafted token's name, or IS_DRAFT
    "mask": np.int32(0),  # if positive, where in `data` a bit for each allowed token starts
    "edits": np.int32(0),  # triples of a token, its count in the output (-1 if unseen), a bias
    "num_edits": np.int32(0),
    "recent": np.int32(0),  # tokens or cell names that the counts in `edits` leave out
    "num_recent": np.int32(0),
    "temperature": np.float32(0),
    "top_p": np.float32(1),
    "min_p": np.float32(0),
    "repetition": np.float32(1),
    "presence": np.float32(0),
    "frequency": np.float32(0),
    "reports_rank": np.int32(0),  # if set, a scored token's rank follows the top tokens
}
ROW = np.dtype([(name, value.dtype) for name, value in FIELDS.items()])

IS_DRAFT = 1
"""The `proposal` of a row that a later one will name."""
NO_TOKEN = -1
"""The result where the logits are not finite, or nothing is allowed."""


def row_with(**settings: float) -> bytes:
    """A row whose other fields do nothing. With no settings it is greedy."""
    return np.array(tuple((FIELDS | settings).values()), ROW).tobytes()
