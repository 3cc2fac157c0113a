"""GEMMs and what is fused with them, against float64 on the weights as stored."""

import functools
from dataclasses import asdict, dataclass, replace

import numpy as np
import pytest
import torch

from mlc_paged.runtime.devices import open_device
from mlc_paged.runtime.tensors import read
from tests.reference import DEVICE, packed, stored_weights
from tir_kernels.cuda.backend import CUDA
from tir_kernels.formats.grouped import GroupedIntegers
from tir_kernels.formats.quantized import Quantized
from tir_kernels.knobs import LinearTile
from tir_kernels.tuning import measured_entries

EPS = 1e-5
# Both sides of each change of kernel, and more than the CPU takes at once.
ROWS = [1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 65, 256, 257]
WGMMA_ROWS = [128, 129, 420, 500, 520]  # its further tiles, and each size of its instructions
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}  # of the root mean square
INPUT_ROUNDINGS = {"plain": 0, "e4m3": 0, "e4m3_blocks": 0, "int8": 1e-4, "int8_offsets": 1e-4}
FLOAT8_SUMS = 2e-3  # Hopper adds FP8 products with about 14 bits
WEIGHT_ROUNDINGS = {
    "plain": 0.003,
    "int8": 0.007,
    "int4": 0.09,
    "e4m3": 0.03,
    "e4m3_blocks": 0.03,
    "e2m1": 0.1,
    "int8_offsets": 0.006,
    "int4_offsets": 0.08,
    "int5_offsets": 0.04,
    "int5": 0.045,
    "int6": 0.02,
}


@dataclass(frozen=True)
class Case:
    dtype: str
    scheme: str
    hidden: int
    mlp: int
    heads: tuple = (4, 2, 64)
    bias: bool = False
    fp8: bool = False

    def __str__(self):
        return f"{self.dtype}-{self.scheme}-{self.hidden}-{self.mlp}"

    @property
    def shapes(self):
        heads, kv_heads, head_dim = self.heads
        return {
            "add": (self.hidden, self.mlp),
            "silu_gate": (2 * self.mlp, self.hidden),
            "logits": (VOCAB_SIZE, self.hidden),
            "rope_and_write": ((heads + 2 * kv_heads) * head_dim, self.hidden),
        }


# The last two fill no tile and no group, and the very last has rows that are not even aligned.
CASES = [
    Case("bfloat16", "plain", 1056, 2600, (6, 2, 80), bias=True),
    Case("bfloat16", "int4", 1056, 2600),
    Case("float16", "int8", 576, 1536, fp8=True),
    Case("float16", "int4", 96, 40, (2, 1, 48), bias=True),
    Case("bfloat16", "int8", 90, 77, (2, 1, 48)),
]
CASES += [
    Case("float16", "e4m3", 288, 200, bias=True),
    Case("bfloat16", "e4m3", 1056, 2600),
    Case("bfloat16", "e4m3_blocks", 288, 328),
    Case("float16", "int8_offsets", 288, 328),
    Case("bfloat16", "int4_offsets", 288, 328),
    Case("float16", "int5_offsets", 288, 328, bias=True),
    Case("bfloat16", "int5", 288, 328),
    Case("float16", "int6", 288, 328),
    Case("bfloat16", "e2m1", 288, 328),
]
# On a GPU the two dtypes are widened in different ways.
OTHER_DTYPES = [
    replace(case, dtype="float16" if case.dtype == "bfloat16" else "bfloat16")
    for case in CASES[-7:]
]
# Llama-3.1-8B's and Qwen2.5-7B's layers, which have tiles of their own in tuned.json.
FULL_SIZE = [
    Case("bfloat16", "plain", 4096, 14336, (32, 8, 128)),
    Case("float16", "int8", 4096, 14336, (32, 8, 128)),
    Case("float16", "int4", 4096, 14336, (32, 8, 128)),
    Case("bfloat16", "e4m3", 4096, 14336, (32, 8, 128)),
    Case("bfloat16", "plain", 3584, 18944, (28, 4, 128), bias=True),
]
# Their attention's output GEMM has the shape of `add` in these.
FULL_SIZE += [replace(case, mlp=case.hidden) for case in FULL_SIZE]
# Qwen3.5-9B's MLP, and a projection about as wide as that of its recurrent layers.
FULL_SIZE += [Case("bfloat16", "plain", 4096, 12288, (32, 32, 128))]
# Of Qwen3-30B-A3B and gpt-oss-20b, attention's two GEMMs. test_experts.py has their experts.
FULL_SIZE += [
    Case("bfloat16", "plain", 2048, 4096, (32, 4, 128)),
    Case("bfloat16", "plain", 2880, 4096, (64, 8, 64), bias=True),
]
VOCAB_SIZE = 301


def in_float8(x):
    """With a scale for each row."""
    peaks = np.abs(np.float32(x)).max(1, keepdims=True)
    levels = (np.float32(x) * (np.float32(448) / peaks)).astype("float8_e4m3fn")
    return levels.astype(np.float64) * peaks / 448


class Gemms:
    def __init__(self, machine, case, row_counts=None):
        self.case, self.rng = case, np.random.default_rng(0)
        self.backend = machine.backend
        self.spec = machine.backend.attention_spec(
            **dict(zip(("num_heads", "num_kv_heads", "head_dim"), case.heads, strict=True)),
            cache_type="vllm",
            dtype=case.dtype,
            fp8=case.fp8,
        )
        weight_format = machine.backend.weight_formats[case.scheme]
        self.matrices = {
            kind: weight_format(out_features=rows, in_features=columns, dtype=case.dtype)
            for kind, (rows, columns) in case.shapes.items()
        }
        path = machine.library(f"gemms-{case}", lambda path: self.compile(machine, path))
        self.device = open_device(machine.target.device)
        self.device.prepare_thread()
        self.library = self.device.open_library(path)
        self.dtype = case.dtype if machine.on_gpu else "float32"
        # For quantized weights, the CPU rounds activations to integers of 16 or 8 bits.
        rounding = INPUT_ROUNDINGS.get(case.scheme, 0.02) if machine.flag == "cpu" else 0
        if (case.dtype, case.scheme) == ("bfloat16", "plain") and "+bf16" in machine.target.arch:
            rounding = TOLERANCES["bfloat16"]  # test_cpu_archs.py checks that nothing else is lost
        self.tolerance = max(TOLERANCES[self.dtype], rounding)
        self.row_counts = row_counts or ROWS + WGMMA_ROWS * machine.on_gpu
        self.takes_float8 = case.scheme == "e4m3" and machine.target.arch == "sm_90a"
        self.weights = {kind: self.random_weights(kind) for kind in case.shapes}

    def compile(self, machine, path):
        from mlc_paged.compiler.library import compile_library
        from relax_models.standalone.gemm import add_gemm

        ops = machine.new_ops(self.case.dtype)
        for kind, matrix in self.matrices.items():
            add_gemm(
                ops, kind, matrix, spec=self.spec, has_bias=self.case.bias and kind != "logits"
            )
        compile_library(ops.builder.get(), machine.target, path)

    def normal(self, *shape, dtype="float32"):
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def random_weights(self, kind):
        """The arguments for the kernel, and the matrix and bias that they stand for."""
        matrix = self.matrices[kind]
        values = self.normal(matrix.out_features, matrix.in_features) / np.sqrt(matrix.in_features)
        is_gated = kind == "silu_gate"
        interleaves = is_gated and self.backend.interleaves_gates
        spec, stored = packed(matrix, *np.split(values, 1 + is_gated), is_gated=interleaves)
        exact = np.concatenate(stored_weights(spec, stored))
        error = np.linalg.norm(exact - values) / np.linalg.norm(values)
        assert error < WEIGHT_ROUNDINGS[matrix.scheme]
        bias = [self.normal(matrix.out_features)] if self.case.bias and kind != "logits" else []
        return [self.device.upload(x) for x in (stored, *bias)], exact, sum(bias)

    def multiply(self, kind, x):
        _, weights, bias = self.weights[kind]
        if DEVICE == "cuda":  # full-size layers would take minutes on the host
            left, right = (torch.from_numpy(np.float64(a)).cuda() for a in (x, weights))
            return (left @ right.T).cpu().numpy() + bias
        return x.astype(np.float64) @ weights.T + bias

    def call(self, kind, *arguments):
        uploaded = [self.device.upload(x) if isinstance(x, np.ndarray) else x for x in arguments]
        return self.library[kind](*uploaded, *self.weights[kind][0])

    def rounds_inputs(self, rows):
        return self.takes_float8 and rows > 32

    def tolerance_for(self, rows):
        return max(self.tolerance, FLOAT8_SUMS * self.rounds_inputs(rows))

    def assert_close(self, got, want, tolerance=None):
        got = got if isinstance(got, np.ndarray) else read(got).astype(np.float64)
        error = np.sqrt(np.mean((got - want) ** 2, -1) / np.mean(want**2, -1))
        assert error.max() <= (tolerance or self.tolerance_for(len(want)))

    def add_and_norm(self, rows):
        """Gives the next GEMM's inputs, and what they stand for. Rows differ in size."""
        before = self.normal(rows, self.case.hidden) * np.exp(self.normal(rows, 1))
        x, gains = self.normal(rows, self.case.mlp, dtype=self.dtype), self.normal(self.case.hidden)
        residual = self.device.upload(before)
        inputs = self.call("add", residual, x, gains)
        after = before + self.multiply("add", in_float8(x) if self.rounds_inputs(rows) else x)
        self.assert_close(residual, after)
        normed = after / np.sqrt(np.mean(after**2, 1, keepdims=True) + EPS) * gains
        if self.rounds_inputs(rows):  # which way each goes depends on its very bits
            self.assert_close(inputs[0], normed)
            normed = in_float8(read(inputs[0]))
        return inputs, normed


_gemms = functools.cache(Gemms)


# Smaller cases have these formats, and the plain one has this size.
in_sample = pytest.mark.exhaustive(
    unless=lambda gemms, **_: gemms.hidden < 1056 or gemms.scheme == "plain"
)


@pytest.fixture(params=[pytest.param(case, marks=in_sample) for case in CASES], ids=str)
def gemms(request, machine):
    return _gemms(machine, request.param)


def test_logits_after_a_residual_and_its_norm(gemms):
    for rows in gemms.row_counts:
        inputs, normed = gemms.add_and_norm(rows)
        gemms.assert_close(gemms.call("logits", *inputs), gemms.multiply("logits", normed))


def test_the_gated_gemm(gemms):
    for rows in gemms.row_counts:
        inputs, normed = gemms.add_and_norm(rows)
        gate, up = np.split(gemms.multiply("silu_gate", normed), 2, axis=1)
        want = gate / (1 + np.exp(-gate)) * up
        gemms.assert_close(gemms.call("silu_gate", *inputs), want, 2 * gemms.tolerance_for(rows))


def test_the_projection_rotates_and_writes_only_its_slots(gemms):
    spec, layout = gemms.spec, gemms.spec.layout
    cache_dtype = "float8_e4m3fn" if layout.fp8 else layout.dtype
    offset, head, dim = np.ogrid[: layout.block_size, : spec.num_kv_heads, : spec.head_dim]
    for rows in gemms.row_counts:
        inputs, normed = gemms.add_and_norm(rows)
        heads = gemms.multiply("rope_and_write", normed).reshape(rows, -1, spec.head_dim)
        angles = gemms.normal(rows, 1, spec.head_dim // 2)
        cos, sin, (low, high) = np.cos(angles), np.sin(angles), np.split(heads, 2, axis=2)
        rotated = np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=2)
        slots = gemms.rng.permutation(40 * layout.block_size)[:rows]
        slots[1:2] = -1
        places = np.stack([*np.divmod(slots, layout.block_size), 0 * slots], 1).astype(np.int32)
        empty = np.full((1, 40, layout.block_elements), np.nan, cache_dtype)
        cache = gemms.device.upload(empty.view(layout.storage_dtype))
        rotations = np.concatenate([cos, sin], axis=2)[:, 0]

        q = gemms.call("rope_and_write", *inputs, rotations, places, cache)

        gemms.assert_close(q, rotated[:, : spec.num_heads].reshape(rows, -1))
        blocks, live = read(cache).view(cache_dtype)[0].astype(np.float64), slots >= 0
        keys, values = (
            rotated[:, spec.num_heads : -spec.num_kv_heads],
            heads[:, -spec.num_kv_heads :],
        )
        for index, want in (layout.key_index, keys), (layout.value_index, values):
            stored = blocks[:, index(head, offset, dim)].reshape(40 * layout.block_size, -1)
            tolerance = (
                0.04 if layout.fp8 else max(TOLERANCES[layout.dtype], gemms.tolerance_for(rows))
            )
            gemms.assert_close(stored[slots[live]], want.reshape(rows, -1)[live], tolerance)
            assert np.isnan(np.delete(stored, slots[live], axis=0)).all()


@pytest.mark.parametrize("rows", [5, 70])
def test_a_row_of_nan_spoils_itself_and_no_other(gemms, rows):
    before = gemms.normal(rows, gemms.case.hidden)
    x = gemms.normal(rows, gemms.case.mlp, dtype=gemms.dtype)
    x[3, 1] = np.nan
    inputs = gemms.call("add", before, x, gemms.normal(gemms.case.hidden))
    is_nan = np.isnan(read(gemms.call("logits", *inputs)))
    assert (is_nan == (np.arange(rows) == 3)[:, None]).all()


def test_the_largest_levels_and_inputs_do_not_overflow_a_sum(gemms):
    matrix = gemms.matrices["add"]
    if not isinstance(matrix, GroupedIntegers) or matrix.scheme == "e4m3_blocks":
        pytest.skip("it has no integer sums")
    levels = np.full((matrix.out_features, matrix.in_features), -matrix.center, np.int8)
    scales = np.full((len(levels), 1), 2.0**-10, np.float32)
    offsets = 0 * scales if matrix.has_offsets else None
    rows = Quantized(
        scheme=matrix.scheme,
        levels=levels,
        scales=scales,
        offsets=offsets,
        group=matrix.in_features,
    )
    stored = np.zeros(matrix.shape, matrix.storage_dtype)
    matrix.pack(stored, np.arange(len(rows)), rows)
    x = np.repeat([[1], [-1]], matrix.in_features, 1).astype(gemms.dtype)
    gains = np.ones(len(rows), np.float32)
    bias = [0 * gains] if gemms.case.bias else []
    residual = gemms.device.upload(np.zeros((2, len(rows)), np.float32))
    gemms.library["add"](residual, *map(gemms.device.upload, (x, gains, stored, *bias)))
    gemms.assert_close(residual, x.astype(np.float64) @ rows.floats().T, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("case", OTHER_DTYPES, ids=str)
def test_formats_in_the_other_dtype(gpu, case):
    test_the_gated_gemm(Gemms(gpu, case))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [CASES[5], CASES[-2]], ids=str)
def test_the_routes_of_gpus_without_wgmma(gpu, case):
    """A library for plain sm_90 takes them too."""
    older = replace(gpu, flag=f"cuda:{gpu.target.arch.removesuffix('a')}")
    test_the_gated_gemm(Gemms(older, case))


@pytest.mark.gpu
@pytest.mark.parametrize("case", FULL_SIZE, ids=str)
def test_full_size_layers(gpu, case):
    gemms = Gemms(gpu, case)
    test_the_gated_gemm(gemms)
    test_the_projection_rotates_and_writes_only_its_slots(gemms)


class AddOnly(Case):
    @property
    def shapes(self):
        return {"add": (self.hidden, self.mlp)}


@pytest.mark.gpu
def test_a_tuned_tile_with_more_splits_than_rows(gpu, monkeypatch):
    tile = LinearTile(8, 32, 256, 3, 1, 8, splits=4, blocks=3)
    key = f"{gpu.target.arch}/linear/8x2848x4096-16bit"
    monkeypatch.setitem(measured_entries(), key, asdict(tile))
    gemms = Gemms(gpu, AddOnly("bfloat16", "plain", 2848, 4096, bias=True))
    for rows in [1, 2, 3, 8] * 4:
        gemms.add_and_norm(rows)


@dataclass(frozen=True)
class WithChannels(Case):
    channels: int = VOCAB_SIZE

    def __str__(self):
        return f"{super().__str__()}-{self.channels}"

    @property
    def shapes(self):
        return {"add": (self.hidden, self.mlp), "logits": (self.channels, self.hidden)}


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "channels"), [(2880, 32), (2048, 256), (288, 201088)])
def test_the_tiles_of_routers_and_vocabularies(gpu, hidden, channels):
    case = WithChannels("bfloat16", "plain", hidden, 64, channels=channels)
    test_logits_after_a_residual_and_its_norm(Gemms(gpu, case, [1, 9, 32, 33, 63, 64]))


RECURRENT_PROJECTION = WithChannels("bfloat16", "plain", 4096, 64, channels=12352)  # Qwen3.5-9B's


@pytest.mark.gpu
def test_the_tiles_of_a_recurrent_layers_projection(gpu):
    test_logits_after_a_residual_and_its_norm(Gemms(gpu, RECURRENT_PROJECTION, [1, 9, 33, 64]))


def test_every_measured_tile_has_a_full_size_case():
    checked = {
        f"{channels}x{depth}-{CUDA.weight_formats[case.scheme].bits or 16}bit"
        for case in [*FULL_SIZE, RECURRENT_PROJECTION]
        for channels, depth in case.shapes.values()
    }
    keys = [key.split("/")[2] for key in measured_entries() if "/linear/" in key]
    keys = [key for key in keys if key.partition("-")[0].count("x") == 2]  # not the experts'
    assert keys
    assert {key.partition("x")[2] for key in keys} <= checked
