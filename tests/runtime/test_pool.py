"""The room that the engine leaves for temporaries, against what its steps really allocate."""

import itertools
from array import array
from collections import Counter

import pytest

from mlc_paged import LLM, CompiledModel
from mlc_paged.runtime.executor import MAX_PADDED_ROWS
from mlc_paged.runtime.pool import pool_bytes
from mlc_paged.runtime.steps import BlockTable, Sample, Span
from tests.checkpoints import ODD, TINY, artifact_for
from tests.families import GEMMA3, QWEN3_5, QWEN3_MOE

MAX_TOKENS = 3000
ROWS = MAX_PADDED_ROWS


def watch_pool(executor):
    """Gives the pool's buffers by size: of each, the most that any one call has held."""
    pool, held = Counter(), Counter()

    def instrument(_function, name, is_before, _result, *arguments):
        if is_before and name == "vm.builtin.alloc_storage":
            (size,) = arguments[1]
            held[size] += 1
            pool[size] = max(pool[size], held[size])
        elif is_before and name.startswith("tir_resolve_tokens"):  # before each forward pass
            held.clear()
        return 0

    for model in executor.models:
        model.library["set_instrument"](instrument)
    return pool


def run_steps_of_all_sizes(executor):
    counts = sorted({round(1.4**power) for power in range(19)} | {ROWS})
    for seqs, length in itertools.product(counts, (1, 2, 5, 16, 100)):
        if seqs * length > MAX_TOKENS:
            continue
        rows = itertools.product(range(length - 1, -1, -1), range(seqs))
        samples = [Sample(span, row) for row, span in itertools.islice(rows, ROWS)]
        for which in reversed(range(len(executor.models))):  # a draft's step comes first
            groups = executor.inputs_of(which, has_adapters=False).suffixes
            tables = [BlockTable(array("i", [0] * 8))] * len(groups)
            executor.launch(which, [Span([0] * length, 0, tables)] * seqs, samples)
        executor.queue.wait()


@pytest.mark.parametrize(
    ("model", "draft"),
    [(TINY, ODD), (GEMMA3, None), (QWEN3_MOE, None), (QWEN3_5, None)],
    ids=["with-draft", "cache-groups", "experts", "recurrent"],
)
def test_the_pool_stays_within_its_bound(machine, model, draft):
    drafting = {"draft": str(artifact_for(machine, draft))} if draft else {}
    llm = LLM(artifact_for(machine, model), num_blocks=16, max_num_seqs=ROWS, **drafting)
    executor = llm._engine.executor
    pool = watch_pool(executor)
    run_steps_of_all_sizes(executor)
    bound = pool_bytes([own.metadata for own in executor.models], MAX_TOKENS, ROWS)
    assert bound / 2 < sum(pool.elements()) <= bound  # the largest step alone takes half


def test_a_library_that_lists_no_temporaries_gets_more_room(machine):
    listed = CompiledModel(artifact_for(machine, TINY)).metadata
    for temporaries in listed["engine"]["temporaries"].values():  # the reserve covers these
        temporaries[:] = [own for own in temporaries if own["per_token"] or own["per_row"]]
    unlisted = listed | {"engine": {}}
    assert pool_bytes([unlisted], 8192, ROWS) >= pool_bytes([listed], 8192, ROWS)
