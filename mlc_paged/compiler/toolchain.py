"""Checks that this machine can compile a library."""

import tvm
from tvm.support import cc

from mlc_paged.errors import UserError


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
