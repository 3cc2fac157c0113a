"""Drives a CompiledModel by hand, as a program in another language would."""

import numpy as np


class Sequences:
    """Token sequences in shuffled pages, of which `done` tokens each are in the cache."""

    def __init__(self, model, tokens):
        self.model, self.tokens = model, tokens
        self.done = np.zeros(len(tokens), int)
        width = -(-max(map(len, tokens)) // model.block_size)
        self.tables = np.random.default_rng(0).permutation(len(tokens) * width).reshape(-1, width)
        self.cache = model.allocate_kv_cache(self.tables.size)
        self.states = model.allocate_states(len(tokens)) if model.state_elements else None

    def advance(self, counts):
        """The arguments for the next `counts` tokens, and each one's (sequence, position)."""
        counts = np.broadcast_to(counts, self.done.shape)
        places = [
            (s, p) for s, n in enumerate(counts) for p in range(self.done[s], self.done[s] + n)
        ]
        seqs, positions = np.array(places).T
        self.done = self.done + counts
        size = self.model.block_size
        arguments = {
            "input_ids": np.array([self.tokens[s][p] for s, p in places]),
            "positions": positions,
            "seq_lens": self.done,
            "kv_cache": self.cache,
            "slot_mapping": self.tables[seqs, positions // size] * size + positions % size,
            "block_tables": self.tables,
        }
        if self.states:
            reads = np.where(self.done > counts, np.arange(len(counts)), -1)
            writes = np.where(positions + 1 == self.done[seqs], seqs, -1)
            arguments["states"] = self.states, reads, writes
        return arguments, places

    def run(self, function, counts):
        """Gives logits by (sequence, position)."""
        arguments, places = self.advance(counts)
        if function == "decode_multi_query":
            arguments["input_ids"] = arguments["input_ids"].reshape(len(self.tokens), -1)
        elif function != "decode":
            arguments["query_lens"] = np.broadcast_to(counts, self.done.shape)
        if function == "prefill":
            places = list(enumerate(self.done - 1))
        logits = getattr(self.model, function)(**arguments)
        assert logits.dtype == np.float32
        return dict(
            zip(places, logits.reshape(len(places), self.model.metadata["vocab_size"]), strict=True)
        )


STEPS = [
    ("decode", 1),
    ("decode_multi_query", 4),
    ("prefill", 19),
    ("decode", 1),
    ("decode_multi_query", 16),
    ("evaluate_multi_query", 3),
    ("decode_multi_query", 1),
]
EXTRA_TOKENS = sum(count for _, count in STEPS)


def logits_by_function(model, tokens):
    """Starts the sequences both ways, then continues them with each function in turn."""
    lengths = [len(sequence) - EXTRA_TOKENS for sequence in tokens]
    results = {
        "evaluate_multi_query": Sequences(model, tokens).run("evaluate_multi_query", lengths)
    }
    sequences = Sequences(model, tokens)
    for function, counts in [("prefill", lengths), *STEPS]:
        results.setdefault(function, {}).update(sequences.run(function, counts))
    return results
