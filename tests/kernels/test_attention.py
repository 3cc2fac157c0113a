import numpy as np
import pytest

from tests.kernels.harness import LAYERS, Shape, layer_for

EDGE_LENGTHS = [1, 15, 16, 17, 255, 256, 257, 513]
QUERIES = {"decode": 1, "multi_query": 4, "prefill": 40}
KEY_START, NUM_SPLITS = 4, 7

each_kind = pytest.mark.parametrize("kind", QUERIES)


def sequences_for(layer, kind, lengths):
    """Multi-query needs the same count everywhere, so its sequences are at least that long."""
    if kind == "multi_query":
        return [layer.random_sequence(max(n, 4), 4) for n in lengths]
    return [layer.random_sequence(n, min(n, QUERIES[kind])) for n in lengths]


@each_kind
def test_every_head_layout_and_size_matches_the_reference(any_layer, kind):
    any_layer.check(kind, sequences_for(any_layer, kind, EDGE_LENGTHS))


@pytest.mark.gpu
@each_kind
def test_the_measured_decode_tile_for_heads_of_256(gpu, kind):
    layer = layer_for(gpu, "vllm", Shape(16, 4, 256))  # Qwen3.5-9B's
    layer.check(kind, sequences_for(layer, kind, [*EDGE_LENGTHS, 3000]))


@pytest.mark.parametrize("queries", [1, 2, 3, 5, 7, 11, 16])
def test_any_number_of_queries_up_to_16(any_layer, queries):
    any_layer.check(
        "multi_query", [any_layer.random_sequence(n, queries) for n in (queries, 70, 600)]
    )


def test_prefill_mixes_fresh_continued_decoding_and_empty_sequences(any_layer):
    spans = [
        (300, 300),
        (700, 1),
        (17, 17),
        (0, 0),
        (400, 129),
        (530, 16),
        (64, 64),
        (0, 20),
        (9, 0),
    ]
    any_layer.check("prefill", [any_layer.random_sequence(*span) for span in spans])


@each_kind
def test_a_head_reads_its_own_kv_head(any_layer, kind):
    heads, kv_heads = any_layer.shape.heads, any_layer.shape.kv_heads
    ((q, k, v),) = sequences_for(any_layer, kind, [300])
    v[:] = np.arange(kv_heads)[:, None]
    want = np.arange(heads)[:, None] // (heads // kv_heads)
    any_layer.assert_close(any_layer.attend(kind, [(q, k, v)]), np.broadcast_to(want, q.shape))


@each_kind
def test_nan_in_dead_slots_changes_nothing(layer, kind):
    sequences = sequences_for(layer, kind, [17])
    np.testing.assert_array_equal(
        layer.check(kind, sequences), layer.check(kind, sequences, fill=0)
    )


@each_kind
def test_slots_past_the_length_have_no_weight(layer, kind):
    sequences = [
        (0 * q, k, np.ones_like(v)) for q, k, v in sequences_for(layer, kind, EDGE_LENGTHS)
    ]
    layer.assert_close(layer.attend(kind, sequences, fill=1000), 1)


def test_short_split_and_padding_rows_share_a_batch(layer):
    sequences = [layer.random_sequence(n, 1) for n in (1, 4097, 0)]
    got = layer.check("decode", sequences, min_keys=576)
    assert list(layer.decode_items[:10, NUM_SPLITS]) == [1] + [8] * 8 + [1]
    assert not got[2].any()


@pytest.mark.parametrize("item_keys", [0, 368])
@pytest.mark.parametrize(("num_tasks", "wave_keys"), [(384, 1024), (8, 16)])
def test_workers_with_no_keys_and_many_waves(any_layer, num_tasks, wave_keys, item_keys):
    sequences = [any_layer.random_sequence(n, 1) for n in (2, 18, 256, 601, *range(90, 130, 5))]
    splitting = {"num_tasks": num_tasks, "wave_keys": wave_keys, "item_keys": item_keys}
    any_layer.check("decode", sequences, min_keys=64, **splitting)


def test_more_splits_than_are_merged_at_once(layer):
    layer.check("multi_query", [layer.random_sequence(2400, 3)], num_tasks=256, min_keys=64)
    assert layer.decode_items[0, NUM_SPLITS] == 38


def test_a_split_can_be_wholly_masked_for_the_first_query(layer):
    layer.check("multi_query", [layer.random_sequence(259, 4)], min_keys=16)
    assert layer.decode_items[16, KEY_START] == 256


@pytest.mark.parametrize("kind", ["multi_query", "prefill"])
def test_each_query_sees_one_more_key(layer, kind):
    q, k, v = layer.random_sequence(18, 4)
    v[:] = np.arange(18)[:, None, None]
    got = layer.attend(kind, [(0 * q, k, v)])
    np.testing.assert_allclose(
        got, np.broadcast_to(np.array([7, 7.5, 8, 8.5])[:, None, None], q.shape), rtol=1e-6
    )


@each_kind
def test_scores_past_float16s_range_give_the_mean(float16_layer, kind):
    ((q, k, v),) = sequences_for(float16_layer, kind, [300])
    q[:] = k[:] = 24
    got = float16_layer.check(kind, [(q, k, v)])
    float16_layer.assert_close(got[-1, 0], v[:, 0].mean(0))


@each_kind
def test_nan_in_a_live_key_is_not_hidden(layer, kind):
    ((q, k, v),) = sequences_for(layer, kind, [300])
    k[3] = np.nan
    assert np.isnan(layer.attend(kind, [(q, k, v)])).all()


@each_kind
def test_blocks_past_2_to_the_31_elements(layer, kind):
    elements = layer.layout.block_elements
    num_blocks = 2**31 // elements + 64
    if layer.device.backend == "opencl":  # in a smaller buffer, the last layer's blocks are past it
        block_bytes = LAYERS * elements * np.dtype(layer.shape.dtype).itemsize
        num_blocks = min(num_blocks, layer.device.info.max_buffer_bytes // block_bytes)
        if (LAYERS * num_blocks - 64) * elements < 2**31:
            pytest.skip("no buffer of this device holds so many elements")
    cache = layer.device.empty((LAYERS, num_blocks, elements), layer.shape.dtype)
    layer.check(kind, sequences_for(layer, kind, [17, 300]), cache=cache)


@pytest.mark.exhaustive(
    unless=lambda cache_type, kind, **_: (cache_type == "vllm") != (kind == "multi_query")
)
@each_kind
def test_more_than_65535_tokens_in_a_launch(layer, kind):
    (sequence,) = sequences_for(layer, kind, [48])
    q, want = sequence[0], layer.check(kind, [sequence])
    copies = 66_000 // len(q)
    cache, tables = layer.store([sequence])
    lengths = [48] * copies, [len(q)] * copies
    got = layer.attend_stored(
        kind, np.tile(q, (copies, 1, 1)), *lengths, cache, np.tile(tables, (copies, 1))
    )
    assert (got.reshape(copies, *q.shape) == want).all()


@pytest.mark.exhaustive(unless=lambda cache_type, seed, **_: (cache_type == "vllm") == seed % 2)
@pytest.mark.parametrize("seed", range(6))
def test_random_batches_and_splittings(layer, seed):
    rng = np.random.default_rng(seed)
    lengths = np.exp(rng.uniform(0, 7, rng.integers(1, 150))).astype(int)
    sequences = [
        layer.random_sequence(n, min(n, rng.choice([1, 1, 5, 16, 17, 90]))) for n in lengths
    ]
    layer.check(
        "prefill",
        sequences,
        num_tasks=int(rng.integers(1, 2000)),
        min_keys=int(rng.integers(1, 300)),
    )
