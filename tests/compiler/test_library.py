"""What compiling does to CUDA kernels. None of it needs a GPU."""

import re
import shutil

import pytest
from tvm.script import tirx as T

from mlc_paged.compiler.library import compile_library
from mlc_paged.compiler.toolchains import cuda as cuda_toolchain
from mlc_paged.target import Target
from relax_models.ops import make_ops
from relax_models.ops.values import tensor
from relax_models.standalone.gemm import add_gemm
from tir_kernels.cuda import ptx
from tir_kernels.cuda.backend import CUDA
from tir_kernels.formats import CudaRows

SPEC = CUDA.attention_spec(
    num_heads=4, num_kv_heads=2, head_dim=64, cache_type="vllm", dtype="float16"
)


def kernel(has_attribute, waits):
    @T.prim_func
    def function(x: T.Buffer((2,), "int32")):
        T.device_entry()
        if has_attribute:
            T.attr({ptx.PLACES_OWN_WAIT: 1})
        T.cta_id([1])
        T.thread_id([1])
        x[0] = 111
        if waits:
            ptx.wait_for_earlier_kernels()
        x[1] = 222

    return function


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Compiles a kernel under a name, and gives the order of its stores and waits."""
    if not cuda_toolchain._has_nvrtc():
        pytest.skip("needs NVRTC")
    sources = []
    nvrtc = cuda_toolchain._compile_with_nvrtc
    monkeypatch.setattr(
        cuda_toolchain, "_compile_with_nvrtc", lambda s, arch: sources.append(s) or nvrtc(s, arch)
    )

    def compile_as(name, function):
        ops = make_ops(CUDA, CUDA.tuning("sm_90a"), "float16")
        added = ops.builder.add_func(function.without_attr("global_symbol"), name)
        ops.export_kernel("main", added, tensor("x", [2]))
        compile_library(ops.builder.get(), Target("sm_90a"), tmp_path / "library.so")
        return re.findall(r"= (111|222);|(wait)_for_earlier_kernels\(\);", sources[-1])

    return lambda *args: ["".join(groups) for groups in compile_as(*args)]


def test_the_attribute_and_not_the_name_says_who_places_the_wait(events):
    assert events("tir_linear_plain", kernel(False, False)) == ["wait", "111", "222"]
    assert events("renamed", kernel(True, True)) == ["111", "wait", "222"]


def test_a_kernel_that_claims_a_wait_must_have_one(events):
    with pytest.raises(ValueError, match="never waits"):
        events("forgetful", kernel(True, False))


def test_a_librarys_shared_memory_is_that_of_its_largest_kernel(tmp_path):
    if not (cuda_toolchain._has_nvrtc() or shutil.which("nvcc")):
        pytest.skip("needs NVRTC or nvcc")
    tuning = CUDA.tuning("sm_80")
    ops = make_ops(CUDA, tuning, "float16")
    ops.rows = range(1, 9)
    matrix = CudaRows(out_features=1024, in_features=1024, dtype="float16")
    add_gemm(ops, "logits", matrix, spec=SPEC)
    needed = compile_library(ops.builder.get(), Target("sm_80"), tmp_path / "library.so")
    assert needed == tuning.linear(matrix, 8).shared_bytes(matrix) > 99 * 1024
