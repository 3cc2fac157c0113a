import numpy as np

from tests.kernels.harness import LAYER, LAYERS, TOLERANCES


def rotate(x, positions, frequencies):
    angles = (positions.astype(np.float32)[:, None, None] * frequencies).astype(np.float64)
    low, high = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def test_write_rotates_and_touches_only_its_slots(any_layer):
    layer, num_slots = any_layer, 1024
    # Scattered tokens, padding, a span with whole runs and ragged ends, and the pool's two ends.
    slots = np.r_[700, 5, -1, 250:311, -1, 0, num_slots - 1, 512:527, 600, 528]
    q, k, v = layer.random_sequence(len(slots), len(slots))
    positions = layer.rng.integers(0, 131_072, len(slots))
    frequencies = (5e5 ** -np.linspace(0, 1, layer.shape.dim // 2)).astype(np.float32)
    cache = layer.new_cache(num_slots // layer.block_size)

    layer.assert_close(
        layer.write(cache, slots, k, v, q, positions, frequencies),
        rotate(q, positions, frequencies),
    )

    want = np.full((2, LAYERS, num_slots, *k.shape[1:]), np.nan)
    live = slots >= 0
    want[:, LAYER, slots[live]] = rotate(k, positions, frequencies)[live], v[live]
    keys, values = layer.contents(cache)
    np.testing.assert_allclose(keys, want[0], rtol=TOLERANCES[layer.shape.dtype] / 2, atol=1e-5)
    np.testing.assert_array_equal(values, want[1])


def test_more_than_65535_tokens_in_a_write(layer):
    slots = np.arange(66_048)
    _, k, v = layer.random_sequence(len(slots), 0)
    cache = layer.new_cache(len(slots) // layer.block_size)
    layer.write(cache, slots, k, v)
    keys, values = layer.contents(cache)
    assert (keys[LAYER] == k).all()
    assert (values[LAYER] == v).all()


def test_copy_blocks_covers_every_layer_and_applies_pairs_in_order(any_layer):
    layer = any_layer
    blocks = layer.rng.standard_normal((3, 5, layer.layout.block_elements)).astype(
        layer.shape.dtype
    )
    cache = layer.device.upload(blocks)
    before = layer.contents(cache)
    layer.library["copy_blocks"](cache, layer.ints([[4, 0], [1, 2], [2, 3]]))
    for got, old in zip(layer.contents(cache), before, strict=True):
        want = old.reshape(3, 5, -1)[:, [4, 1, 1, 1, 4]]
        np.testing.assert_array_equal(got.reshape(3, 5, -1), want)
