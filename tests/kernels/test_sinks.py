"""Attention with sinks, against float64."""

import numpy as np
import pytest

from tests.kernels.harness import Shape, layer_for
from tests.kernels.test_attention import EDGE_LENGTHS, NUM_SPLITS, each_kind, sequences_for

# The CPU has one kernel. CUDA's cases are gpt-oss's own heads, and those that take the other
# prefill kernel, several tiles of rows, or slices of the values.
CASES = [
    ("cpu", "vllm", Shape(9, 3, 64, "bfloat16", sinks=True)),
    ("gpu", "vllm", Shape(64, 8, 64, "bfloat16", sinks=True)),
    ("gpu", "flash-decoding", Shape(18, 2, 64, "float16", window=128, sinks=True)),
    ("gpu", "vllm", Shape(6, 2, 320, "float16", fp8=True, sinks=True)),
]


@pytest.fixture(
    params=[pytest.param(case, marks=[pytest.mark.gpu] * (case[0] == "gpu")) for case in CASES],
    ids=lambda case: "-".join(map(str, case)),
)
def layer(request):
    machine, cache_type, shape = request.param
    return layer_for(request.getfixturevalue(machine), cache_type, shape)


def random_sinks(layer):
    """From ones that hardly count to ones that outweigh a thousand keys."""
    return layer.rng.permutation(np.linspace(-2, 8, layer.shape.heads))


@each_kind
def test_each_head_has_its_own_sink(layer, kind):
    layer.check(kind, sequences_for(layer, kind, EDGE_LENGTHS), sinks=random_sinks(layer))


@pytest.mark.parametrize("queries", [1, 3, 16])
@pytest.mark.parametrize("min_keys", [16, 4096], ids=["split", "whole"])
def test_a_sink_counts_once_however_the_keys_are_split(layer, queries, min_keys):
    """It weighs about as much as all the keys, so the result is 1/2. Counted twice, it is 1/3."""
    q, k, v = layer.random_sequence(700, queries)
    sinks = np.full(layer.shape.heads, np.log(layer.shape.window or 700))
    kind = "decode" if queries == 1 else "multi_query"
    got = layer.check(kind, [(0 * q, k, np.ones_like(v))], sinks=sinks, min_keys=min_keys)
    np.testing.assert_allclose(got, 0.5, atol=0.01)
    assert (layer.decode_items[0, NUM_SPLITS] > 1) == (min_keys == 16)


def test_padding_rows_stay_zeros(layer):
    for kind, queries in [("decode", 1), ("multi_query", 4), ("prefill", 20)]:
        sequences = [layer.random_sequence(length, queries) for length in (600, 0, 30)]
        got = layer.check(kind, sequences, sinks=random_sinks(layer))
        assert not got[queries : 2 * queries].any()


@each_kind
def test_sinks_far_from_every_score(layer, kind):
    sinks = np.resize([-np.inf, 500, -500, 30], layer.shape.heads)
    layer.check(kind, sequences_for(layer, kind, [1, 300]), sinks=sinks, min_keys=16)
