import numpy as np
import pytest

from tests.kernels.conftest import SHAPES, takes_turns
from tests.kernels.harness import LAYER, LAYERS, TOLERANCES, layer_for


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
    # Half a step of fp8, after a rounding to 16 bits on CUDA.
    rtol, atol = (0.067, 2**-10) if layer.shape.fp8 else (TOLERANCES[layer.shape.dtype] / 2, 1e-5)
    np.testing.assert_allclose(keys, want[0], rtol=rtol, atol=atol)
    np.testing.assert_array_equal(values, want[1])


@pytest.mark.exhaustive(unless=lambda shape, **_: takes_turns(shape, "vllm"))
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape.fp8], ids=str)
def test_fp8_rounds_every_16_bit_value_to_nearest_even_and_reads_it_back(machine, shape):
    layer = layer_for(machine, "vllm", shape)
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(shape.dtype).astype(np.float32)
    v = np.resize(values[np.isfinite(values)], (512, shape.kv_heads, shape.dim))
    want = np.clip(v, -448, 448).astype("float8_e4m3fn").astype(np.float64)
    alone = [(layer.normal(1, shape.heads), 0 * one[None], one[None]) for one in v]
    got = layer.attend("decode", alone)  # a lone key's weight is 1
    np.testing.assert_array_equal(got[:, :: shape.heads // shape.kv_heads], want)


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
        layer.cache_dtype
    )
    cache = layer.device.upload(blocks.view(layer.layout.storage_dtype))
    before = layer.contents(cache)
    layer.library["copy_blocks"](cache, layer.ints([[4, 0], [1, 2], [2, 3]]))
    for got, old in zip(layer.contents(cache), before, strict=True):
        want = old.reshape(3, 5, -1)[:, [4, 1, 1, 1, 4]]
        np.testing.assert_array_equal(got.reshape(3, 5, -1), want)
