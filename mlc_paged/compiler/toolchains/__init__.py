"""What compiles a library for each back end: a module named after it, with two functions.

`tvm_target(arch)` gives TVM's target. `prepare(arch, scratch)` sets TVM up, and gives C++ files
to link in. A third, `batch_size()`, may ask for several kernels in each run of its compiler.
"""

import importlib
from types import ModuleType

import tvm
from tvm.support import cc

from mlc_paged.errors import UserError
from mlc_paged.target import Target


def toolchain_for(target: Target) -> ModuleType:
    return importlib.import_module(f"{__name__}.{target.device}")


def require_compilers() -> None:
    if tvm.base._RUNTIME_ONLY:
        raise UserError(
            "Compiling needs TVM's compiler library, which is missing or turned off here. "
            "Reinstall apache-tvm, or compile elsewhere with --build_model_only and use "
            "--convert_weights_only here."
        )
    if cc.get_cc() is None:
        raise UserError(
            "Linking the library needs a C++ compiler. Install g++ or clang++, or set CXX."
        )
