"""What every weight format provides, against a decoder in NumPy."""

import itertools

import numpy as np
import pytest

from mlc_paged.runtime.devices import open_device
from mlc_paged.runtime.tensors import read, view
from tests.reference import packed, stored_weights
from tir_kernels.formats import PANEL_FORMATS, ROW_FORMATS
from tir_kernels.formats.float8 import E4M3
from tir_kernels.formats.quantized import Quantized

ROWS, COLUMNS = 70, 300
DTYPES = ["float16", "bfloat16"]
MATRICES = [
    weight_format(out_features=ROWS, in_features=COLUMNS, dtype=dtype)
    for formats, dtypes in [(PANEL_FORMATS, DTYPES), (ROW_FORMATS, DTYPES[::-1])]
    for weight_format, dtype in zip(formats, itertools.cycle(dtypes))
]
each_matrix = pytest.mark.parametrize("matrix", MATRICES, ids=lambda matrix: matrix.name)


@pytest.fixture(scope="module")
def library(machine):
    def compile_into(path):
        from mlc_paged.compiler.library import compile_library
        from relax_models.ops.values import sizes, tensor
        from tir_kernels import simple

        ops = machine.new_ops("float16")
        for number, matrix in enumerate(MATRICES):
            ops.export_kernel(
                f"embed_{number}",
                ops.kernel(simple.embed, matrix, 1.0, ops.backend),
                tensor("ids", [ROWS]),
                tensor("table", matrix.shape, matrix.storage_dtype),
                tensor("out", [ROWS, COLUMNS], "float32"),
            )
            ops.export_kernel(
                f"dummy_{number}",
                ops.kernel(simple.fill_dummy, matrix, ops.backend),
                *sizes("seed"),
                tensor("flat", sizes("length"), matrix.storage_dtype),
            )
        compile_library(ops.builder.get(), machine.target, path)

    path = machine.library("formats", compile_into)
    device = open_device(machine.target.device)
    device.prepare_thread()
    return device, device.open_library(path)


def unpacked(library, matrix, stored):
    device, functions = library
    out = device.empty([ROWS, COLUMNS], "float32")
    ids = device.upload(np.arange(ROWS, dtype=np.int32))
    functions[f"embed_{MATRICES.index(matrix)}"](ids, device.upload(stored), out)
    return read(out)


@each_matrix
def test_unpacking_gives_the_stored_weights(library, matrix):
    spec, stored = packed(matrix, np.random.default_rng(0).normal(size=(ROWS, COLUMNS)))
    want = stored_weights(spec, stored)[0]
    np.testing.assert_allclose(unpacked(library, matrix, stored), want, atol=1e-6)


@each_matrix
def test_dummy_weights_have_the_usual_spread(library, matrix):
    device, functions = library
    stored = device.empty(matrix.shape, matrix.storage_dtype)
    functions[f"dummy_{MATRICES.index(matrix)}"](1, view(stored, [int(np.prod(matrix.shape))]))
    values = unpacked(library, matrix, read(stored))
    assert values.std() == pytest.approx(0.02, rel=0.05)
    assert abs(values.mean()) < 1e-3


@pytest.mark.parametrize(
    "matrix", [m for m in MATRICES if "e4m3" in m.scheme], ids=lambda m: m.name
)
def test_every_e4m3_value_is_kept(library, matrix):
    group = 128 if matrix.scheme == "e4m3_blocks" else COLUMNS
    codes = np.resize(np.setdiff1d(np.arange(256), [0x7F, 0xFF]), (ROWS, COLUMNS))
    scales = np.random.default_rng(0).random((ROWS, -(-COLUMNS // group)), np.float32)
    if matrix.name == "cuda-e4m3-blocks":
        scales = scales.astype(matrix.dtype).astype(np.float32)
    levels = codes.astype(np.uint8).view(E4M3)
    rows = Quantized(scheme=matrix.scheme, levels=levels, scales=scales, group=group)
    stored = np.zeros(matrix.shape, matrix.storage_dtype)
    matrix.pack(stored, np.arange(ROWS), rows)
    np.testing.assert_allclose(unpacked(library, matrix, stored), rows.floats(), rtol=2e-7)


@each_matrix
def test_zeros_stay_zeros(matrix):
    assert not stored_weights(*packed(matrix, np.zeros((ROWS, COLUMNS))))[0].any()
