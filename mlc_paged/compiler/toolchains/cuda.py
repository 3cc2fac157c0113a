"""Makes TVM emit CUDA machine code, with or without a GPU or a CUDA toolkit on this machine."""

import ctypes
import importlib.metadata
import os
import re
import shutil
from importlib import resources
from pathlib import Path

import tvm
import tvm_ffi
from tvm.support import cc

from mlc_paged.compiler.toolchains import cxx
from mlc_paged.errors import UserError
from mlc_paged.target.cuda import CUDA_EXTRA_HINT

# TVM's code starts with two of libcu++'s headers, which take NVRTC longer than most kernels do.
_LIBCUXX_IMPORTS = re.compile(r"#include <cuda/std/cstdint>.*?::conditional;\s*}", re.DOTALL)
_USED_OF_LIBCUXX = """
using int8_t = signed char;  using uint8_t = unsigned char;
using int16_t = short;       using uint16_t = unsigned short;
using int32_t = int;         using uint32_t = unsigned;
using int64_t = long long;   using uint64_t = unsigned long long;
namespace std {
template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
}
"""


def _has_nvrtc() -> bool:
    try:
        for name in (
            "cuda-bindings",
            "nvidia-cuda-nvrtc",
            "nvidia-cuda-runtime",
            "nvidia-cuda-cccl",
        ):
            importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    from cuda import pathfinder

    try:
        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError:  # it looks only in this Python's own packages
        return False
    return True


def _compile_with_nvrtc(source: str, arch: str) -> bytearray:
    """TVM's own NVRTC path wants a toolkit's folder, and its fast math would spoil RoPE."""
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    options = [f"--gpu-architecture={arch}", "-default-device"]
    options.append("-DINFINITY=__int_as_float(0x7f800000)")  # NVRTC has no math.h
    options += [f"-I{pathfinder.find_nvidia_header_directory(name)}" for name in ("cudart", "cccl")]
    source = _LIBCUXX_IMPORTS.sub(_USED_OF_LIBCUXX, source, count=1)
    source = "struct __align__(64) CUtensorMap { char opaque[128]; };\n" + source  # nor cuda.h
    options.append("--disable-warnings")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, None, None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise UserError(f"NVRTC could not compile for {arch}: {log.decode().rstrip(chr(0))}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _compile_with_nvcc(source: str, arch: str, scratch: Path) -> bytearray:
    (scratch / "kernels.cu").write_text(source)
    code = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    cxx.run("nvcc", "--cubin", code, "-o", scratch / "kernels.cubin", scratch / "kernels.cu")
    return bytearray((scratch / "kernels.cubin").read_bytes())


def _load_cuda_module_factory(scratch: Path) -> None:
    """Loads TVM's CUDA runtime, without which TVM embeds source that a runtime alone cannot load.

    Compiling calls nothing in the NVIDIA libraries that it links to, so with lazy binding an empty
    library of the same name stands in for one that is missing.
    """
    if tvm_ffi.get_global_func("ffi.Module.create.cuda", allow_missing=True):
        return
    if _has_nvrtc():
        from cuda import pathfinder

        pathfinder.load_nvidia_dynamic_lib("cudart")
    for name in ("libcuda.so.1", "libcudart.so.13"):
        try:
            ctypes.CDLL(name)
        except OSError:
            cxx.run(
                cc.get_cc(),
                "-shared",
                "-xc++",
                os.devnull,
                f"-Wl,-soname,{name}",
                "-o",
                scratch / name,
            )
            ctypes.CDLL(str(scratch / name))
    runtime = Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"
    if not ctypes.CDLL(None).dlopen(bytes(runtime), os.RTLD_LAZY):  # ctypes itself binds at once
        raise UserError(f"Cannot load {runtime}. Reinstall apache-tvm on Linux to build for CUDA.")


def tvm_target(arch: str) -> tvm.target.Target:
    return tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")


def prepare(arch: str, scratch: Path) -> list[Path]:
    """Sets TVM up to compile for `arch`: through the `cuda` extra's NVRTC, or else through nvcc."""
    use_nvrtc = _has_nvrtc()
    if not use_nvrtc and not shutil.which("nvcc"):
        raise UserError(f"Building for CUDA needs NVRTC or nvcc. {CUDA_EXTRA_HINT}")

    def compile_source(source: str, *_: object) -> bytearray:
        return (
            _compile_with_nvrtc(source, arch)
            if use_nvrtc
            else _compile_with_nvcc(source, arch, scratch)
        )

    compile_source("")  # an unknown architecture fails here, and not deep inside TVM
    _load_cuda_module_factory(scratch)
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", compile_source, override=True)
    return [Path(str(resources.files("tir_kernels.cuda") / "cublas.cc"))]


def batch_size() -> int:
    """Each run of nvcc spends most of a second on headers."""
    return 1 if _has_nvrtc() else 8
