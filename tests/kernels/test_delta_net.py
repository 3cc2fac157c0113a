"""Gated DeltaNet, from the convolution to the gate, against a float64 recurrence."""

import functools
from dataclasses import dataclass, field

import numpy as np
import pytest

from mlc_paged.runtime.devices import open_device
from mlc_paged.runtime.tensors import read
from tir_kernels.layout import DeltaNetSpec

LAYERS = 2
EPS = 1e-6
CHUNK = 16
ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}

# Errors are lengths of vectors. A rounding adds at most one roundoff of a vector's length, and
# about 0.4 on average. On the tensor cores an answer goes through nine, which add up to 1.2 as
# squares. The rest allows for the worst of many thousand vectors.
CHUNKED_ROUNDOFFS = 4
# With one key, an answer is the sum of up to 16 deltas that cancel. Each is √2 times as long as the
# answer and has two roundings of its own, which makes 0.4 × √(16 × 2 × 2) = 3.2.
REPEATED_ROUNDOFFS = 8
# Sums of 128 terms, and a decay whose own roundoff is repeated at each token that is remembered.
FLOAT32_TOLERANCE = 1e-4


def spec_of(key_heads, value_heads, key_dim=128, value_dim=128, taps=4):
    return DeltaNetSpec(
        num_key_heads=key_heads,
        num_value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_taps=taps,
        activation="silu",
    )


SHAPES = {
    "9b": (spec_of(16, 32), "bfloat16"),
    "group1": (spec_of(2, 2), "bfloat16"),
    "group3": (spec_of(2, 6, taps=3), "float16"),
    "group4": (spec_of(1, 4), "float16"),
    "portable": (spec_of(2, 6, key_dim=24, value_dim=16), "float16"),
}
each_shape = pytest.mark.parametrize("shape", SHAPES)
each_dtype = pytest.mark.parametrize("shape", ["group1", "group4"])


@dataclass(frozen=True)
class Span:
    length: int
    read: int = -1
    writes: dict[int, int] = field(default_factory=dict)  # by the index of a token
    padding: tuple[int, ...] | range = ()


def in_place(length, slot, **others):
    return Span(length, slot, {length - 1: slot}, **others)


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def length_of(x, axis=-1):
    return np.sqrt(np.square(x).sum(axis))


def open_library(machine, shape):
    spec, dtype = SHAPES[shape]

    def compile_into(path):
        from mlc_paged.compiler.library import compile_library
        from relax_models.standalone.delta_net import delta_net_module

        module = delta_net_module(machine.new_ops(dtype), spec, num_layers=LAYERS, eps=EPS)
        compile_library(module, machine.target, path)

    path = machine.library(f"delta-net-{shape}", compile_into)
    device = open_device(machine.target.device)
    device.prepare_thread()
    return device, device.open_library(path)


class Case:
    """A step with random inputs, which a test may change before it calls `check`."""

    def __init__(self, machine, shape, spans):
        self.device, self.library = open_library(machine, shape)
        self.spec, dtype = SHAPES[shape]
        self.out_dtype = machine.backend.activation_dtype(dtype)
        self.has_chunks = machine.on_gpu and shape != "portable"
        self.spans = spans
        spec = self.spec
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        ends = np.cumsum([span.length for span in spans])
        self.rows = [range(end - span.length, end) for span, end in zip(spans, ends, strict=True)]
        self.x = normal((ends[-1], spec.projected_width))
        self.taps = normal((spec.conv_taps, spec.conv_width)) / 2
        self.gains = 1 + normal(spec.value_dim) / 4
        self.log_rates = np.linspace(-5, 1, spec.num_value_heads, dtype=np.float32)
        self.step_biases = normal(spec.num_value_heads)
        self.slot_mapping = np.arange(ends[-1], dtype=np.int32)
        self.writes = np.full(ends[-1], -1, np.int32)
        for span, rows in zip(spans, self.rows, strict=True):
            self.writes[[rows[i] for i in span.writes]] = list(span.writes.values())
            self.slot_mapping[[rows[i] for i in span.padding]] = -1
        self.x[self.slot_mapping < 0, : spec.first_gate] = np.nan
        self.x[self.slot_mapping < 0, spec.first_beta :] = np.nan
        self.reads = np.array([span.read for span in spans], np.int32)
        slots = max(self.reads.max(), self.writes.max()) + 2
        self.states = np.full((slots, LAYERS, spec.state_elements), np.nan, np.float32)
        for slot in np.unique(self.reads[self.reads >= 0]):
            self.states[slot] = normal(self.states[slot].shape) / 4

    def run(self, kind):
        """Each layer's results, and the states."""
        lengths = np.array([span.length for span in self.spans], np.int32)
        rates = np.concatenate([self.log_rates, self.step_biases])
        self.x = self.x.astype(self.out_dtype)  # the reference takes the same inputs
        inputs = self.x, self.taps.ravel(), rates, self.gains, lengths
        upload = self.device.upload
        states = upload(self.states.reshape(len(self.states), -1))
        moves = upload(self.slot_mapping), states, upload(self.reads), upload(self.writes)
        outs = self.library[kind](*map(upload, inputs), *moves)
        outs = np.array([read(out) for out in outs]).astype(np.float64)
        return outs, read(states).reshape(self.states.shape)

    def split(self, state):
        spec = self.spec
        history, memory = np.split(state.astype(np.float64), [spec.history_elements])
        return history.reshape(-1, spec.conv_width), memory.reshape(
            -1, spec.key_dim, spec.value_dim
        )

    def recur(self, state, tokens):
        """Yields the answers, the history and the memory after each token."""
        spec = self.spec
        group = spec.num_value_heads // spec.num_key_heads
        history, memory = self.split(state)
        for token in tokens:
            row = self.x[token].astype(np.float64)
            inputs, _, rest = np.split(row, [spec.first_gate, spec.first_beta])
            window = np.vstack([history, inputs])
            history = window[1:]
            both, v = np.split(silu((window * self.taps).sum(0)), [2 * spec.key_width])
            both = both.reshape(2, -1, 1, spec.key_dim).repeat(group, axis=1)
            q, k = both / np.sqrt(np.square(both).sum(-1, keepdims=True) + 1e-6)
            logits, steps = rest.reshape(2, -1)
            beta = (1 + np.tanh(logits / 2)) / 2
            rates = np.exp(self.log_rates.astype(np.float64))
            memory *= np.exp(-rates * np.logaddexp(0, steps + self.step_biases))[:, None, None]
            delta = beta[:, None, None] * (v.reshape(-1, 1, spec.value_dim) - k @ memory)
            memory += k.swapaxes(1, 2) * delta
            yield (q @ memory)[:, 0] / np.sqrt(spec.key_dim), history, memory

    def check(self, kind="ragged", roundoffs=CHUNKED_ROUNDOFFS):
        outs, states = self.run(kind)
        is_padding = self.slot_mapping < 0
        assert not outs[:, is_padding].any()
        kept = np.setdiff1d(np.arange(len(states)), self.writes[~is_padding])
        np.testing.assert_array_equal(states[kept], self.states[kept])
        for span, rows in zip(self.spans, self.rows, strict=True):
            tolerance = FLOAT32_TOLERANCE
            if self.has_chunks and span.length > CHUNK and not span.padding:
                tolerance += roundoffs * ROUNDOFF[self.out_dtype]
            tokens = [token for token in rows if not is_padding[token]]
            last_writers = {self.writes[token]: token for token in tokens}
            # From no state, every layer has the same reference.
            for layers in np.arange(LAYERS).reshape(LAYERS if span.read >= 0 else 1, -1):
                state = self.states[span.read, layers[0]]
                steps = self.recur(state if span.read >= 0 else np.zeros_like(state), tokens)
                for token, (answers, history, memory) in zip(tokens, steps, strict=True):
                    self.check_token(outs[layers, token], token, answers, memory, tolerance)
                    slot = self.writes[token]
                    if slot >= 0 and last_writers[slot] == token:
                        for got in states[slot, layers]:
                            self.check_state(got, token, history, memory, tolerance)

    def check_token(self, got, token, answers, memory, tolerance):
        """An answer can cancel to nothing, and its norm then magnifies the error. So that is held
        against the answer to a random query too."""
        gates = self.x[token, self.spec.first_gate : self.spec.first_beta]
        factors = silu(gates.astype(np.float64)).reshape(answers.shape) * self.gains
        scales = (np.square(answers).mean(-1) + EPS) ** -0.5
        want = answers * scales[:, None] * factors
        typical = np.sqrt(np.einsum("hkv,hkv->hv", memory, memory)) / self.spec.key_dim
        size = scales * length_of(np.hypot(answers, typical) * factors)
        allowed = tolerance * size + ROUNDOFF[self.out_dtype] * length_of(want)
        errors = length_of(got.reshape(-1, *want.shape) - want).max(0)  # of the worst layer
        np.testing.assert_array_less(errors, allowed, f"token {token}")

    def check_state(self, got, token, history, memory, tolerance):
        got_history, got_memory = self.split(got)
        np.testing.assert_array_equal(got_history, history, f"after token {token}")
        errors = length_of(got_memory - memory, (1, 2))
        allowed = tolerance * length_of(memory, (1, 2))
        np.testing.assert_array_less(errors, allowed, f"after token {token}")


@each_shape
def test_decode_starts_continues_forks_and_skips_padding(machine, shape):
    spans = [
        in_place(1, 0),
        Span(1, writes={0: 1}),
        Span(1, 2, {0: 3}),
        Span(1, 2, {0: 4}),
        Span(1, 2),
        Span(1, padding=(0,)),
        in_place(1, 5, padding=(0,)),
    ]
    Case(machine, shape, spans).check("regular")


def test_a_batch_of_several_waves_advances_in_place(machine):
    """The value heads of a key head then run at different times, and share a history."""
    Case(machine, "9b", [in_place(1, slot) for slot in range(40)]).check("regular")


@each_shape
@pytest.mark.parametrize("length", [2, 16])
def test_verifying_keeps_a_state_after_each_token(machine, shape, length):
    spans = [
        Span(length, 0, {i: i for i in range(length)}),
        in_place(length, 16),
        in_place(length, 17, padding=range(length - 1)),
        Span(length, writes={length - 1: 18}, padding=(0,)),
        Span(length, padding=range(length)),
    ]
    Case(machine, shape, spans).check("regular")


@each_shape
def test_a_ragged_step_mixes_every_kind_of_span(machine, shape):
    spans = [
        Span(0),
        in_place(17, 0),
        in_place(1, 1),
        Span(0, 2),
        Span(48, 2, {47: 3}),
        Span(33, 2, {32: 4}),
        Span(5, 2, {4: 5}, padding=range(2)),
        in_place(2, 6),
        in_place(16, 7),
        in_place(40, 8, padding=range(19)),
        in_place(20, 9, padding=(7, 19)),
        Span(18),
        Span(63, writes={62: 10}),
    ]
    Case(machine, shape, spans).check()


@each_dtype
def test_long_spans_are_found_among_many_short_ones(machine, shape):
    lengths = {1: 40, 17: 19, 33: 32, 36: 50}
    Case(machine, shape, [in_place(lengths.get(seq, 1), seq) for seq in range(37)]).check()


@each_dtype
def test_a_ragged_step_can_be_shorter_than_a_chunk(machine, shape):
    Case(machine, shape, [in_place(3, 0), Span(9, writes={8: 1})]).check()


@each_shape
def test_states_are_stored_in_mid_span(machine, shape):
    """Also over the one that was read, while later ones still need its history."""
    spans = [
        Span(70, 0, {token: slot for slot, token in enumerate([0, 1, 3, 15, 16, 22, 47, 68, 69])}),
        Span(35, writes={1: 9, 17: 10, 20: 9}),
    ]
    Case(machine, shape, spans).check()


def test_a_long_prefill_of_real_size(machine):
    Case(machine, "9b", [Span(1100, writes={1023: 0, 1099: 1}), in_place(1, 2)]).check()


@pytest.mark.exhaustive(
    unless=lambda shape, log_rate, **_: (shape == "group1") == (log_rate in (-9, 3))
)
@each_dtype
@pytest.mark.parametrize("log_rate", [-9.0, -3.0, 3.0, 9.0])
def test_errors_do_not_grow_over_thousands_of_tokens_at_any_decay(machine, shape, log_rate):
    case = Case(machine, shape, [Span(3001, 0, {1500: 1, 3000: 0})])
    case.log_rates[:] = log_rate
    case.x[::97, -1] = 100  # past where softplus's exponential overflows
    case.check()


@each_dtype
@pytest.mark.parametrize("period", [1, 3])
def test_repeated_keys_overwrite_their_values(machine, shape, period):
    """With beta near 1 and no decay, the matrix that a chunk inverts is far from the identity."""
    case = Case(machine, shape, [Span(500, writes={499: 0}), Span(12, writes={11: 1})])
    spec = case.spec
    keys = case.x[:, spec.key_width : 2 * spec.key_width]
    keys[:] = keys[np.arange(len(keys)) % period]
    case.x[:, spec.first_beta : spec.first_step] += 6
    case.log_rates[:] = -9
    case.check(roundoffs=REPEATED_ROUNDOFFS)


@each_dtype
@pytest.mark.parametrize(("keys", "values"), [(1e5, 2e3), (1e-4, 1.0), (1.0, 1e-2)])
def test_large_and_small_inputs_stay_in_range(machine, shape, keys, values):
    case = Case(machine, shape, [Span(100, writes={99: 0}), Span(4, writes={3: 1})])
    spec = case.spec
    case.x[:, : 2 * spec.key_width] *= keys
    case.x[:, 2 * spec.key_width : spec.conv_width] *= values
    if case.out_dtype == "float16":
        case.x = case.x.clip(-65504, 65504)
    case.check()


def test_a_step_gives_the_same_bits_every_time(machine):
    case = Case(machine, "9b", [in_place(300, 0), *(in_place(2, slot) for slot in range(1, 12))])
    for first, second in zip(case.run("ragged"), case.run("ragged"), strict=True):
        np.testing.assert_array_equal(first, second)
