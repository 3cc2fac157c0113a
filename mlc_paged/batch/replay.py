"""`--check`: the multi-query functions must agree with `decode` on the generated tokens."""

from typing import Any

import numpy as np

from mlc_paged.errors import UserError
from mlc_paged.runtime.model import CompiledModel, Logits

FUNCTIONS = ("decode", "evaluate_multi_query", "decode_multi_query")
# Of the difference between two rows of logits, relative to their spread. A wrong mask or page
# gives about 1; the rest is rounding, which other tile and split shapes do in another order.
# They go by the cache's dtype: in fp8, a key that rounds the other way changes by up to 12%.
# The CPU's 4-bit products round their inputs to 8 bits, and get the same room.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.15, "uint8": 0.25}
PREFILL_TOKENS = 2048


def _relative_difference(want: Logits, got: Logits) -> float:
    return float(np.max((got - want).std(axis=-1) / np.maximum(want.std(axis=-1), 1e-20)))


def check_replay(model: CompiledModel, prompt: list[int], output: list[int]) -> float:
    """Gives the largest difference. Each function continues its own copy of the prompt's cache."""
    tokens, size = np.array(prompt + output[:-1]), model.block_size
    width = -(-len(tokens) // size)
    cache = model.allocate_kv_cache(len(FUNCTIONS) * width)
    tables = dict(zip(FUNCTIONS, np.arange(len(FUNCTIONS) * width).reshape(-1, width), strict=True))
    # Each function has a slot, and continues from the one where the prompt's state was left.
    states = model.allocate_states(1 + len(FUNCTIONS)) if model.state_elements else None
    state_slots = {name: slot for slot, name in enumerate(("prefill", *FUNCTIONS))}
    first = len(prompt) - 1

    def run(function: str, start: int, end: int) -> Logits:
        table, positions = tables.get(function, tables["decode"]), np.arange(start, end)
        ids = tokens[None, start:end] if function == "decode_multi_query" else tokens[start:end]
        slots = table[positions // size] * size + positions % size
        extra: list[Any] = [] if function.startswith("decode") else [[end - start]]
        if states:
            read = state_slots["prefill" if start == first else function] if start else -1
            extra.append(
                (states, [read], np.where(positions == end - 1, state_slots[function], -1))
            )
        logits = getattr(model, function)(ids, positions, [end], cache, slots, [table], *extra)
        return logits.reshape(-1, logits.shape[-1])

    for start in range(0, first, PREFILL_TOKENS):
        run("prefill", start, min(start + PREFILL_TOKENS, first))
    for function in FUNCTIONS[1:]:
        model.copy_blocks(cache, np.stack([tables["decode"], tables[function]], axis=1))

    has_few_bits = any((weight["bits"] or 8) < 8 for weight in model.metadata["weights"])
    rounds_inputs = has_few_bits and model.device.rounds_4_bit_inputs
    tolerance = TOLERANCES["uint8" if rounds_inputs else model.metadata["kv_cache_dtype"]]
    worst, step = 0.0, model.metadata["max_decode_queries"]
    for start in range(first, len(tokens), step):
        end = min(start + step, len(tokens))
        want = np.concatenate(
            [run("decode", position, position + 1) for position in range(start, end)]
        )
        for function in FUNCTIONS[1:]:
            difference = _relative_difference(want, run(function, start, end))
            if not difference <= tolerance:
                raise UserError(
                    f"Check failed: {function} and decode differ by {difference:.2g} of the "
                    f"logits' spread at positions {start} to {end - 1}. Build the artifact again."
                )
            worst = max(worst, difference)
    return worst
