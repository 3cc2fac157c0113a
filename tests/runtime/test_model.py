import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from mlc_paged import CompiledModel
from mlc_paged.host import num_cpus
from mlc_paged.runtime.tensors import read, runtime_function, write
from tests.checkpoints import ODD, TINY, artifact_for
from tests.models.driver import Sequences


@pytest.fixture
def model(machine, cache_type):
    return CompiledModel(artifact_for(machine, TINY, cache_type))


@pytest.fixture(scope="module")
def cpu_model(cpu):
    return CompiledModel(artifact_for(cpu, TINY))


def random_sequences(model, count, length=40):
    return Sequences(model, np.random.default_rng(1).integers(0, 258, (count, length)))


def test_metadata_describes_the_library(model, cache_type):
    assert json.loads(model.get_metadata()) == model.metadata
    assert model.block_size == {"vllm": 16, "flash-decoding": 256}[cache_type]
    assert [tuple(w["shape"]) for w in model.metadata["weights"]] == [
        tuple(w.shape) for w in model.weights
    ]
    assert read(model.allocate_kv_cache(3).tensor).nbytes == 3 * model.metadata["block_bytes"]


def test_a_copied_sequence_continues_like_its_source(model):
    sequences = Sequences(model, [range(41), range(41)])
    arguments, _ = sequences.advance([40, 0])
    model.prefill(**arguments, query_lens=[40, 0])
    model.copy_blocks(sequences.cache, sequences.tables.T)
    model.copy_blocks(sequences.cache, [])
    sequences.done[1] = 40
    logits = sequences.run("decode", 1)
    np.testing.assert_array_equal(logits[0, 40], logits[1, 40])


def test_a_step_padded_to_8_rows_changes_only_its_5_slots(model):
    """On CUDA the step is captured with 8 live rows, and replayed with 5."""
    sequences = random_sequences(model, 8, length=16)
    sequences.tables = np.array([0, 7, 1, 2, 3, 4, 5, 6])[
        :, None
    ]  # the first and last blocks are live
    sequences.run("prefill", 9)
    before = read(sequences.cache.tensor)
    arguments, _ = sequences.advance(1)
    want = model.decode(**arguments)
    tensors = {
        name: model.device.upload(np.int32(a))
        for name, a in arguments.items()
        if name != "kv_cache"
    }

    def step():
        inputs = [tensors.get(name, sequences.cache.tensor) for name in arguments]
        return model.library["decode"](*inputs, model.weights)

    if model.device.replays_graphs:
        from mlc_paged.runtime.cuda.driver import Graph, Stream

        with Stream() as stream:
            step()
            step = Graph(stream, step).replay
    write(sequences.cache.tensor, before)
    write(tensors["seq_lens"], [10] * 5 + [0] * 3)
    write(tensors["slot_mapping"], [*arguments["slot_mapping"][:5], -1, -1, -1])
    logits = read(step())

    np.testing.assert_array_equal(logits[:5], want[:5])
    assert np.isfinite(logits).all()
    changed = read(sequences.cache.tensor) != before
    slot_elements = changed.shape[2] // model.block_size
    assert changed.sum(2).tolist() == [[slot_elements] * 4 + [0] * 3 + [slot_elements]] * 2


def test_dummy_weights_are_normal_and_run(machine):
    model = CompiledModel(artifact_for(machine, TINY), load_format="dummy")
    embedding, head = (read(model.weights[i]).astype(np.float64).ravel() for i in (0, -1))
    assert abs(embedding.mean()) < 1e-3
    assert embedding.std() == pytest.approx(0.02, rel=0.03)
    assert np.mean(abs(embedding) < 0.02) == pytest.approx(0.683, abs=0.02)
    assert abs(np.corrcoef(embedding, head)[0, 1]) < 0.03
    assert np.isfinite(list(random_sequences(model, 2).run("prefill", 20).values())).all()


def test_temporaries_do_not_pile_up_over_token_counts(cpu_model):
    def prefill(length):
        random_sequences(cpu_model, 1, length).run("evaluate_multi_query", length)

    prefill(1000)
    before = psutil.Process().memory_info().rss
    for length in range(600, 1000, 2):
        prefill(length)
    assert psutil.Process().memory_info().rss - before < 40e6


@pytest.mark.parametrize("setting", ["", "1"])
def test_every_calling_thread_uses_every_core_unless_told(cpu_model, monkeypatch, setting):
    cores = os.sched_getaffinity(0)

    def count():
        random_sequences(cpu_model, 1).run("prefill", 3)
        return runtime_function("NumThreads")(), os.sched_getaffinity(0)

    monkeypatch.setenv("TVM_NUM_THREADS", setting)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count).result() == (int(setting or num_cpus()), cores)


GOOD = {
    "input_ids": [5, 6, 7],
    "positions": [0, 1, 16],
    "seq_lens": [2, 17],
    "slot_mapping": [0, 1, 32],
    "block_tables": [[0, -7], [1, 2]],
    "query_lens": [2, 1],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": [5, 258, 7]}, "input_ids holds 258"),
        ({"input_ids": [5, -1, 7]}, "input_ids holds -1"),
        ({"input_ids": [5, 2**32 + 6, 7]}, "input_ids holds 4294967302"),
        ({"input_ids": [5.0, 6.5, 7]}, "must hold integers"),
        ({"input_ids": []}, "input_ids must have shape"),
        ({"positions": [0, 1]}, "positions must have shape"),
        ({"positions": [0, 1, 1024]}, "max_seq_len"),
        ({"seq_lens": [2, 1025]}, "max_seq_len"),
        ({"seq_lens": [1, 17]}, "includes this call's tokens"),
        ({"seq_lens": [2, 33]}, "need 3"),
        ({"seq_lens": [0, 17]}, "negative slots"),
        ({"slot_mapping": [0, 1, 48]}, "slot_mapping holds 48"),
        ({"slot_mapping": [0, -1, 32]}, "slot_mapping holds -1"),
        ({"block_tables": [[0, 0], [1, 3]]}, "block_tables holds 3"),
        ({"block_tables": [[-1, 0], [1, 2]]}, "block_tables holds -1"),
        ({"block_tables": [[0], [1, 2]]}, "rectangular"),
        ({"query_lens": [2, 2]}, "add up"),
        ({"query_lens": [4, -1]}, "add up"),
        ({"kv_cache": None}, "allocate_kv_cache"),
    ],
)
def test_bad_indices_are_refused_before_anything_is_written(cpu_model, change, message):
    cache = cpu_model.allocate_kv_cache(3)
    with pytest.raises(ValueError, match=message):
        cpu_model.prefill(**GOOD | {"kv_cache": cache} | change)
    assert not read(cache.tensor).any()
    assert cpu_model.prefill(**GOOD, kv_cache=cache).shape == (2, 258)


def test_other_bad_calls_are_refused(cpu, cpu_model):
    cache = cpu_model.allocate_kv_cache(3)
    with pytest.raises(ValueError, match="from 1 to 16"):
        cpu_model.decode_multi_query([[1] * 17], range(17), [17], cache, range(17), [[0, 1]])
    with pytest.raises(ValueError, match="pairs holds 3"):
        cpu_model.copy_blocks(cache, [[0, 3]])
    with pytest.raises(ValueError, match="this model's"):
        CompiledModel(artifact_for(cpu, ODD)).copy_blocks(cache, [[0, 1]])
    for num_blocks in (0, -1, 2.0, 2**40):
        with pytest.raises(ValueError, match="num_blocks"):
            cpu_model.allocate_kv_cache(num_blocks)
    with pytest.raises(ValueError, match="GiB"):
        cpu_model.allocate_kv_cache(2**27)
