"""A layer of experts against float64 NumPy."""

import functools
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

from mlc_paged.runtime.devices import open_device
from mlc_paged.runtime.tensors import read
from relax_models.spec import Experts
from tests.kernels.test_linear import in_float8
from tests.reference import packed, stored_weights
from tir_kernels.cuda.backend import CUDA
from tir_kernels.tuning import measured_entries

# With the error that rounding the inputs leaves.
CPU_TOLERANCES = {"plain": 1e-5, "int8": 2e-4, "int4_offsets": 0.02, "e4m3": 1e-5}
GPU_TOLERANCES = {"float16": 1.5e-3, "bfloat16": 0.012}
FLOAT8_TOLERANCE = 0.03  # which way each gated value is rounded depends on its very bits
ROUTINGS = ["random", "ties", "always the last", "far apart"]
EPS = 1e-6
BLOCK_SCALE = 0.25
MAX_PENDING_TOKENS = 64
MAX_CHECKED_TOKENS = 600


@dataclass(frozen=True)
class Case:
    name: str
    scheme: str
    dtype: str = "float16"
    hidden: int = 96
    spec: Experts = Experts(count=6, top_k=3, width=48)  # noqa: RUF009  (it is frozen)
    tokens: tuple = (1, 2, 7, 8, 9, 32, 33, 64, 65, 192, 193, 200, 600)  # around changes of kernel
    max_gpu_tokens: int | None = None  # which spares compiling the kernels for more
    has_scales: bool = False
    # With one of "add", "scale" or "post_norm", the input's norm is pending too, as in a model.
    ending: str | None = None
    distinct: int | None = None  # experts, which the others repeat. Packing real ones takes long
    down_size: float = 1.0  # a factor of the down matrix

    def __str__(self):
        return self.name


SMALL = Case("int4_offsets", "int4_offsets")
CASES = [
    Case("plain", "plain", spec=SMALL.spec.replace(normalizes=False)),
    Case("int8", "int8", max_gpu_tokens=64),
    SMALL,
    Case("e4m3", "e4m3"),
]
# Its experts fill no warp, and its matrices no tile.
CLAMPED = Case(
    "clamped",
    "plain",
    "bfloat16",
    hidden=288,
    spec=Experts(count=40, top_k=4, width=80, normalizes=False, bias=True, swiglu_limit=1.5),
    tokens=(1, 8, 9, 64, 65, 160, 161, 960, 961, 3000),
    has_scales=True,
    ending="scale",
)
GPU_CASES = [
    CLAMPED,
    Case("post-norm", "plain", max_gpu_tokens=8, ending="post_norm"),
    *(
        Case(scheme, scheme, max_gpu_tokens=8)
        for scheme in CUDA.weight_formats
        if scheme not in (*CPU_TOLERANCES, "mxfp4")
    ),
    replace(CLAMPED, name="clamped-mxfp4", scheme="mxfp4"),
    Case("mxfp4", "mxfp4"),
]
FULL_SIZE = [
    Case(
        "qwen3-30b-a3b",
        "plain",
        "bfloat16",
        hidden=2048,
        spec=Experts(count=128, top_k=8, width=768),
        tokens=(1, 8, 64, 300, 8192),
        ending="add",
        distinct=5,
    ),
    Case(
        "gpt-oss-20b",
        "mxfp4",
        "bfloat16",
        hidden=2880,
        spec=Experts(count=32, top_k=4, width=2880, bias=True, swiglu_limit=1.5),
        tokens=(1, 8, 32, 33, 64, 65, 384, 385, 2048),
        ending="add",
        distinct=3,
    ),
]


def rms_norm(x, gains):
    return x / np.sqrt(np.mean(x**2, 1, keepdims=True) + EPS) * gains


def matrices(backend, case, count):
    kind = backend.weight_formats[case.scheme]
    width = case.spec.width
    return (
        kind(out_features=count * 2 * width, in_features=case.hidden, dtype=case.dtype),
        kind(out_features=count * case.hidden, in_features=width, dtype=case.dtype),
    )


def compile_into(machine, case, path):
    from mlc_paged.compiler.library import compile_library
    from relax_models.ops.stages import AddTo, NextNorm, RmsNorm, Scale
    from relax_models.ops.values import ExpertLayer, Linear, Norm, Normed, sizes, tensor

    ops = machine.new_ops(case.dtype)
    if machine.on_gpu and case.max_gpu_tokens:
        ops.rows = range(1, case.max_gpu_tokens + 1)
    spec = case.spec
    (tokens,) = sizes("tokens")
    x = tensor("x", [tokens, case.hidden], ops.activation_dtype)
    scores = tensor("scores", [tokens, spec.count], "float32")
    gate_up, down = (
        Linear(
            matrix=matrix,
            weight=tensor("weight", matrix.shape, matrix.storage_dtype),
            bias=tensor("bias", [matrix.out_features], "float32") if spec.bias else None,
        )
        for matrix in matrices(ops.backend, case, spec.count)
    )
    scales = tensor("scales", [spec.count], "float32") if case.has_scales else None
    layer = ExpertLayer(spec=spec, gate_up=gate_up, down=down, scales=scales)
    weights = gate_up.weight, down.weight, gate_up.bias, down.bias, scales
    parameters = [x, scores, *(weight for weight in weights if weight is not None)]
    if not case.ending:
        with ops.builder.function("mix", parameters, pure=False):
            ops.builder.emit_func_output(ops.mix_experts(Normed(values=x), scores, layer))
    else:
        num_parts = case.hidden // 32
        squares = tensor("squares", [tokens, num_parts], "float32")
        residual = tensor("residual", [tokens, case.hidden], "float32")
        norm = Norm(weights=tensor("gains", [case.hidden], "float32"), eps=EPS)
        first = {"add": [], "scale": [Scale(BLOCK_SCALE)], "post_norm": [RmsNorm(norm)]}
        stages = [*first[case.ending], AddTo(residual), NextNorm(norm)]
        rows = range(1, MAX_PENDING_TOKENS + 1)
        normed = Normed(values=x, eps=EPS, pending=squares, num_parts=num_parts, pending_rows=rows)
        parameters += [squares, residual, norm.weights]
        with ops.builder.function("mix", parameters, pure=False):
            ops.builder.emit_func_output(ops.mix_experts(normed, scores, layer, stages).values)
    compile_library(ops.builder.get(), machine.target, path)


class Layer:
    """As a function, and the same in NumPy. The first `num_broken` experts' weights are NaN."""

    def __init__(self, machine, case, num_broken=0):
        path = machine.library(f"experts-{case}", lambda path: compile_into(machine, case, path))
        self.machine = machine
        self.case = case
        self.device = open_device(machine.target.device)
        self.device.prepare_thread()
        self.function = self.device.open_library(path)["mix"]
        self.dtype = machine.backend.activation_dtype(case.dtype)
        limit = case.max_gpu_tokens if machine.on_gpu else None
        self.token_counts = [count for count in case.tokens if not limit or count <= limit]
        self.rng = np.random.default_rng(0)
        spec = case.spec
        weights = self.random_matrices(num_broken)
        self.gate_up_bias = self.normal(2, spec.count, spec.width) * 0.5 * spec.bias
        self.down_bias = self.normal(spec.count, case.hidden) * 0.5 * spec.bias
        self.scales = np.exp(self.normal(spec.count) * 0.3 * case.has_scales)
        self.gains = 1 + 0.3 * self.normal(case.hidden)
        weights += [self.gate_up_bias.ravel(), self.down_bias.ravel()] * spec.bias
        weights += [self.scales] * case.has_scales
        self.weights = [self.device.upload(weight) for weight in weights]

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def random_matrices(self, num_broken):
        """Gives them as stored, and keeps the numbers that they stand for."""
        case, backend = self.case, self.machine.backend
        count, hidden, width = case.distinct or case.spec.count, case.hidden, case.spec.width
        first, second = matrices(backend, case, count)
        both = self.normal(2, count * width, hidden) * min(0.1, hidden**-0.5)
        downs = self.normal(count * hidden, width) * min(0.1, width**-0.5) * case.down_size
        both[:, : num_broken * width] = downs[: num_broken * hidden] = np.nan
        gate_up = packed(first, *both, is_gated=backend.interleaves_gates)
        down = packed(second, downs)
        self.gates, self.ups = (w.reshape(count, width, hidden) for w in stored_weights(*gate_up))
        self.downs = stored_weights(*down)[0].reshape(count, hidden, width)
        if not case.distinct:
            return [gate_up[1], down[1]]
        repeated = np.arange(case.spec.count) % count
        return [
            stored.reshape(parts, count, -1).take(repeated, 1).reshape(-1, *stored.shape[1:])
            for stored, parts in ((gate_up[1], 2), (down[1], 1))
        ]

    def inputs(self, tokens, routing="random"):
        spec = self.case.spec
        rng = np.random.default_rng(tokens)
        x = rng.normal(size=(tokens, self.case.hidden)).astype(self.dtype)
        scores = rng.normal(size=(tokens, spec.count))
        scores = {
            "random": scores,
            "ties": np.rint(scores),
            "always the last": scores + 9 * (np.arange(spec.count) >= spec.count - spec.top_k),
            "far apart": np.rint(scores * 300),
        }[routing]
        return x, scores.astype(np.float32)

    def ours(self, x, scores):
        """With an ending, what it adds to the residual."""
        upload = self.device.upload
        if not self.case.ending:
            return read(self.function(upload(x), upload(scores), *self.weights))
        rng = np.random.default_rng(1)
        tokens, hidden = x.shape
        squares = np.full((tokens, hidden // 32), np.nan, np.float32)
        if tokens <= MAX_PENDING_TOKENS:
            sizes = 2.0 ** rng.integers(0, 4, (tokens, 1))
            x = (x.astype(np.float64) * sizes).astype(self.dtype)
            squares[:] = rng.dirichlet(np.ones(hidden // 32), tokens) * hidden * sizes**2
        before = rng.standard_normal(x.shape, np.float32) / 16
        residual = upload(before)
        ending = upload(squares), residual, upload(self.gains)
        normed = read(self.function(upload(x), upload(scores), *self.weights, *ending))
        after = read(residual)
        rtol = 2**-7 if self.dtype == "bfloat16" else 2**-10
        want = rms_norm(after, self.gains)
        np.testing.assert_allclose(normed.astype(np.float32), want, rtol=rtol, atol=1e-6)
        return after - before

    def exact(self, x, scores, rounds_inputs):
        spec = self.case.spec
        scores = scores.astype(np.float64)
        is_chosen = np.argsort(np.argsort(-scores, kind="stable")) < spec.top_k
        shares = np.exp(scores - scores.max(1, keepdims=True))
        shares /= (shares * is_chosen if spec.normalizes else shares).sum(1, keepdims=True)
        x = in_float8(x) if rounds_inputs else x.astype(np.float64)
        out = np.zeros(x.shape)
        for expert in np.flatnonzero(is_chosen.any(0)):
            rows, own = is_chosen[:, expert], expert % len(self.gates)
            gate = x[rows] @ self.gates[own].T + self.gate_up_bias[0, expert]
            up = x[rows] @ self.ups[own].T + self.gate_up_bias[1, expert]
            if limit := spec.swiglu_limit:
                gate = np.minimum(gate, limit)
                gated = (
                    gate / (1 + np.exp(-spec.swiglu_alpha * gate)) * (up.clip(-limit, limit) + 1)
                )
            else:
                gated = gate / (1 + np.exp(-gate)) * up
            gated = in_float8(gated.astype(self.dtype)) if rounds_inputs else gated
            result = gated @ self.downs[own].T + self.down_bias[expert]
            out[rows] += shares[rows, expert, None] * self.scales[expert] * result
        if self.case.ending == "post_norm":
            return rms_norm(out, self.gains)
        return out * BLOCK_SCALE if self.case.ending == "scale" else out

    def check(self, tokens, routing):
        case, machine = self.case, self.machine
        rounds_inputs = case.scheme == "e4m3" and machine.target.arch == "sm_90a" and tokens > 64
        tolerance = GPU_TOLERANCES[case.dtype] if machine.on_gpu else CPU_TOLERANCES[case.scheme]
        if machine.target.device == "opencl":  # which rounds no input
            tolerance = CPU_TOLERANCES["plain"]
        tolerance = FLOAT8_TOLERANCE if rounds_inputs else tolerance
        x, scores = self.inputs(tokens, routing)
        got = self.ours(x, scores)
        assert np.isfinite(got).all(), tokens
        rows = self.rng.permutation(tokens)[:MAX_CHECKED_TOKENS]
        want = self.exact(x[rows], scores[rows], rounds_inputs)
        errors = got[rows] - want
        assert np.std(errors) < tolerance * np.std(want), tokens
        assert (np.sqrt(np.mean(errors**2, 1) / np.mean(want**2, 1)) < 4 * tolerance).all(), tokens

    def check_independence(self):
        for tokens in self.token_counts[1:]:
            x, scores = self.inputs(tokens)
            before = self.ours(x, scores)
            np.testing.assert_array_equal(self.ours(x, scores), before)
            x[::2], scores[::2] = np.nan, np.nan
            after = self.ours(x, scores)
            np.testing.assert_allclose(after[1::2], before[1::2], atol=1e-6)
            assert np.isnan(after[::2]).all()

    def check_all(self):
        for routing in ROUTINGS:
            for tokens in self.token_counts:
                self.check(tokens, routing)
        self.check_independence()


_layer = functools.cache(Layer)


@pytest.fixture(params=CASES, ids=str)
def layer(request, machine):
    return _layer(machine, request.param)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_against_numpy(layer, routing):
    for tokens in layer.token_counts:
        layer.check(tokens, routing)


def test_a_token_depends_on_no_other_even_if_that_is_nan(layer):
    layer.check_independence()


def test_experts_that_no_token_chose_can_be_nan(machine):
    layer = Layer(machine, CASES[0], num_broken=3)
    for tokens in layer.token_counts:
        layer.check(tokens, "always the last")


@pytest.mark.gpu
@pytest.mark.parametrize("case", GPU_CASES, ids=str)
def test_other_formats_and_what_is_fused(gpu, case):
    Layer(gpu, case).check_all()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["e4m3", "mxfp4"])
def test_the_tiles_of_gpus_without_wgmma(gpu, scheme):
    """A library for plain sm_90 takes them too."""
    older = replace(gpu, flag=f"cuda:{gpu.target.arch.removesuffix('a')}")
    Layer(older, replace(CLAMPED, name=f"clamped-{scheme}", scheme=scheme)).check_all()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2.0**-52, 2.0**68])
def test_mxfp4_scales_near_the_ends_of_their_range(gpu, size):
    layer = Layer(gpu, Case("bfloat16-mxfp4", "mxfp4", "bfloat16", down_size=size))
    for tokens in layer.token_counts:
        layer.check(tokens, "random")


@pytest.mark.gpu
@pytest.mark.parametrize("case", FULL_SIZE, ids=str)
def test_full_size_layers(gpu, case):
    layer = Layer(gpu, case)
    for tokens in layer.token_counts:
        layer.check(tokens, "random")
    layer.check(64, "always the last")


def test_every_measured_tile_has_a_full_size_case():
    checked = {
        f"{case.spec.top_k}x{matrix.out_features}x{matrix.in_features}-{case.scheme}"
        for case in FULL_SIZE
        for matrix in matrices(CUDA, case, 1)
    }
    found = (re.search(r"/linear/\d+x(\d+x\d+x\d+-\w+)", key) for key in measured_entries())
    measured = {match[1] for match in found if match}
    assert measured
    assert measured <= checked
