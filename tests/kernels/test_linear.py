"""Matrix products and what is fused with them, against float64 on the weights as stored."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import pytest

from mlc_paged.compiler.convert import convert_tensor
from mlc_paged.runtime.device import Device, read
from relax_models.weights import WeightSpec
from tests.reference import stored_weights
from tir_kernels.layout import AttentionSpec
from tir_kernels.matrix import Matrix
from tir_kernels.tuning import Tuning, measured_entries

EPS = 1e-5
# Both sides of each change of kernel, and more than the CPU takes at once.
ROWS = [1, 2, 7, 8, 9, 32, 33, 64, 65, 256, 257]
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}  # of the root mean square


@dataclass(frozen=True)
class Case:
    dtype: str
    bits: int | None
    hidden: int
    mlp: int
    heads: tuple = (4, 2, 64)
    bias: bool = False
    fp8: bool = False

    def __str__(self):
        return f"{self.dtype}-{self.bits}-{self.hidden}-{self.mlp}"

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
    Case("bfloat16", None, 1056, 2600, (6, 2, 80), bias=True),
    Case("bfloat16", 4, 1056, 2600),
    Case("float16", 8, 576, 1536, fp8=True),
    Case("float16", 4, 96, 40, (2, 1, 48), bias=True),
    Case("bfloat16", 8, 90, 77, (2, 1, 48)),
]
# Llama-3.1-8B's and Qwen2.5-7B's layers, which have tiles of their own in tuned.json.
FULL_SIZE = [
    Case("bfloat16", None, 4096, 14336, (32, 8, 128)),
    Case("float16", 8, 4096, 14336, (32, 8, 128)),
    Case("float16", 4, 4096, 14336, (32, 8, 128)),
    Case("bfloat16", None, 3584, 18944, (28, 4, 128), bias=True),
]
# Their attention's output product has the shape of `add` in these.
FULL_SIZE += [replace(case, mlp=case.hidden) for case in FULL_SIZE]
VOCAB_SIZE = 301


class Products:
    def __init__(self, machine, case):
        self.case, self.rng = case, np.random.default_rng(0)
        self.spec = AttentionSpec.of(case.heads, "vllm", case.dtype, machine.on_gpu, case.fp8)
        self.matrices = {
            kind: Matrix(*shape, case.dtype, machine.on_gpu, case.bits)
            for kind, shape in case.shapes.items()
        }
        path = machine.library(f"products-{case}", lambda path: self.compile(machine.target, path))
        self.device = Device(machine.on_gpu)
        self.device.prepare_thread()
        self.library = self.device.open_library(path)
        self.dtype = case.dtype if machine.on_gpu else "float32"
        # For quantized weights, the CPU rounds activations to integers of 16 or 8 bits.
        rounding = 0 if machine.on_gpu else {None: 0, 8: 1e-4, 4: 0.02}[case.bits]
        self.tolerance = max(TOLERANCES[self.dtype], rounding)
        self.weights = {kind: self.random_weights(kind) for kind in case.shapes}

    def compile(self, target, path):
        from mlc_paged.compiler.library import compile_library
        from relax_models.products_only import add_product
        from relax_models.targets import make_ops

        ops = make_ops(Tuning(target.arch), self.spec)
        for kind, matrix in self.matrices.items():
            add_product(ops, kind, kind, matrix, self.case.bias and kind != "logits")
        compile_library(ops.builder.get(), target, path)

    def normal(self, *shape, dtype="float32"):
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def random_weights(self, kind):
        """The arguments for the kernel, and the matrix and bias that they stand for."""
        matrix = self.matrices[kind]
        values = self.normal(matrix.channels, matrix.depth) / np.sqrt(matrix.depth)
        parts = dict(zip("ab", np.split(values, 2 if kind == "silu_gate" else 1), strict=False))
        interleave = kind == "silu_gate" and not matrix.on_gpu
        shapes = {name: part.shape for name, part in parts.items()}
        spec = WeightSpec(kind, matrix.shape, matrix.storage_dtype, shapes, matrix, interleave)
        stored = convert_tensor(spec, lambda name: [parts[name]])
        exact = np.concatenate(list(stored_weights(spec, stored).values()))
        error = np.linalg.norm(exact - values) / np.linalg.norm(values)
        assert error < {None: 0.003, 8: 0.007, 4: 0.09}[matrix.bits]
        bias = [self.normal(matrix.channels)] if self.case.bias and kind != "logits" else []
        return [self.device.upload(x) for x in (stored, *bias)], exact, sum(bias)

    def multiply(self, kind, x):
        _, weights, bias = self.weights[kind]
        return x.astype(np.float64) @ weights.T + bias

    def call(self, kind, *arguments):
        uploaded = [self.device.upload(x) if isinstance(x, np.ndarray) else x for x in arguments]
        return self.library[kind](*uploaded, *self.weights[kind][0])

    def assert_close(self, got, want, tolerance=None):
        got = got if isinstance(got, np.ndarray) else read(got).astype(np.float64)
        error = np.sqrt(np.mean((got - want) ** 2, -1) / np.mean(want**2, -1))
        assert error.max() <= (tolerance or self.tolerance)

    def add_and_norm(self, rows):
        """Gives the next product's inputs, and what they stand for. Rows differ in size."""
        before = self.normal(rows, self.case.hidden) * np.exp(self.normal(rows, 1))
        x, gains = self.normal(rows, self.case.mlp, dtype=self.dtype), self.normal(self.case.hidden)
        residual = self.device.upload(before)
        inputs = self.call("add", residual, x, gains)
        after = before + self.multiply("add", x)
        self.assert_close(residual, after)
        return inputs, after / np.sqrt(np.mean(after**2, 1, keepdims=True) + EPS) * gains


_products = functools.cache(Products)


@pytest.fixture(params=CASES, ids=str)
def products(request, machine):
    return _products(machine, request.param)


def test_logits_after_a_residual_and_its_norm(products):
    for rows in ROWS:
        inputs, normed = products.add_and_norm(rows)
        products.assert_close(products.call("logits", *inputs), products.multiply("logits", normed))


def test_the_gated_product(products):
    for rows in ROWS:
        inputs, normed = products.add_and_norm(rows)
        gate, up = np.split(products.multiply("silu_gate", normed), 2, axis=1)
        want = gate / (1 + np.exp(-gate)) * up
        products.assert_close(products.call("silu_gate", *inputs), want, 2 * products.tolerance)


def test_the_projection_rotates_and_writes_only_its_slots(products):
    spec, layout = products.spec, products.spec.layout
    cache_dtype = "float8_e4m3fn" if layout.fp8 else layout.dtype
    offset, head, dim = np.ogrid[: layout.block_size, : spec.num_kv_heads, : spec.head_dim]
    for rows in ROWS:
        inputs, normed = products.add_and_norm(rows)
        heads = products.multiply("rope_and_write", normed).reshape(rows, -1, spec.head_dim)
        angles = products.normal(rows, 1, spec.head_dim // 2)
        cos, sin, (low, high) = np.cos(angles), np.sin(angles), np.split(heads, 2, axis=2)
        rotated = np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=2)
        slots = products.rng.permutation(20 * layout.block_size)[:rows]
        slots[1:2] = -1
        places = np.stack([*np.divmod(slots, layout.block_size), 0 * slots], 1).astype(np.int32)
        empty = np.full((1, 20, layout.block_elements), np.nan, cache_dtype)
        cache = products.device.upload(empty.view(layout.storage_dtype))
        rotations = np.concatenate([cos, sin], axis=2)[:, 0]

        q = products.call("rope_and_write", *inputs, rotations, places, cache)

        products.assert_close(q, rotated[:, : spec.num_heads].reshape(rows, -1))
        blocks, live = read(cache).view(cache_dtype)[0].astype(np.float64), slots >= 0
        keys, values = (
            rotated[:, spec.num_heads : -spec.num_kv_heads],
            heads[:, -spec.num_kv_heads :],
        )
        for index, want in (layout.key_index, keys), (layout.value_index, values):
            stored = blocks[:, index(head, offset, dim)].reshape(20 * layout.block_size, -1)
            tolerance = 0.04 if layout.fp8 else max(TOLERANCES[layout.dtype], products.tolerance)
            products.assert_close(stored[slots[live]], want.reshape(rows, -1)[live], tolerance)
            assert np.isnan(np.delete(stored, slots[live], axis=0)).all()


def test_a_row_of_nan_spoils_itself_and_no_other(products):
    before = products.normal(5, products.case.hidden)
    x = products.normal(5, products.case.mlp, dtype=products.dtype)
    x[3, 1] = np.nan
    inputs = products.call("add", before, x, products.normal(products.case.hidden))
    is_nan = np.isnan(read(products.call("logits", *inputs)))
    assert (is_nan == (np.arange(5) == 3)[:, None]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("case", FULL_SIZE, ids=str)
def test_full_size_layers(gpu, case):
    products = Products(gpu, case)
    test_the_gated_product(products)
    test_the_projection_rotates_and_writes_only_its_slots(products)


def test_every_measured_tile_has_a_full_size_case():
    checked = {
        f"{channels}x{depth}-{case.bits or 16}bit"
        for case in FULL_SIZE
        for channels, depth in case.shapes.values()
    }
    keys = [key.split("/")[2] for key in measured_entries() if "/linear/" in key]
    assert keys
    assert {key.partition("x")[2] for key in keys} <= checked
