"""Compares the logits of a mixture of experts, where rounding can send a token to other experts."""

import numpy as np
import torch

from mlc_paged import CompiledModel
from tests import reference
from tests.checkpoints import artifact_for
from tests.models.comparisons import LENGTHS, check_logits
from tests.models.driver import EXTRA_TOKENS, logits_by_function

MIN_MARGIN = 0.04  # of the scores' spread, which float16 moves by a few thousandths


class Margins(torch.overrides.TorchFunctionMode):
    """Notes how far each token's last expert is ahead of the next, in each layer."""

    def __init__(self):
        super().__init__()
        self.layers = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            scores = args[0].flatten(0, -2)
            scores = scores.log() if (scores >= 0).all() else scores  # some rank the softmax
            ranked = scores.sort(descending=True).values.cpu().numpy()
            count = result.indices.shape[-1]
            self.layers.append((ranked[:, count - 1] - ranked[:, count]) / ranked.std(1).mean())
        return result


def without_near_ties(checkpoint, length, rng):
    """Tokens that go to the same experts at 16 bits as at 32, where results can be compared."""
    tokens = rng.integers(0, 258, length)
    for _ in range(1000):  # a token depends on none after it, so ever more of the first ones stay
        with Margins() as margins:
            reference.logits(checkpoint.folder, tokens)
        is_close = np.min(margins.layers, 0) < MIN_MARGIN
        if not is_close.any():
            return tokens
        tokens[is_close] = rng.integers(0, 258, is_close.sum())
    raise AssertionError("the near ties do not end")


def check_logits_at_16_bits(machine, checkpoint, cache_type):
    """Within twice the error of transformers in float16, as for dense models."""
    model = CompiledModel(artifact_for(machine, checkpoint, cache_type, "q0f16"))
    rng = np.random.default_rng(0)
    tokens = [without_near_ties(checkpoint, length + EXTRA_TOKENS, rng) for length in LENGTHS]
    truth, peer = (
        [reference.logits(checkpoint.folder, sequence, dtype) for sequence in tokens]
        for dtype in ("float32", "float16")
    )
    for function, logits in logits_by_function(model, tokens).items():
        error = np.max([np.abs(row - truth[s][p]).max() for (s, p), row in logits.items()])
        peer_error = np.max([np.abs(peer[s][p] - truth[s][p]).max() for s, p in logits])
        print(f"{checkpoint.name} {function}: {error:.2g} (transformers {peer_error:.2g})")
        assert peer_error < 0.05, "transformers itself has picked other experts"
        assert error <= 2 * peer_error, function


def check_routed_logits(machine, checkpoint, cache_type):
    if machine.on_gpu:
        check_logits_at_16_bits(machine, checkpoint, cache_type)
    else:
        check_logits(machine, checkpoint, cache_type, "q0f32")
