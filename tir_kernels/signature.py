"""Changes to a kernel's call that a TVMScript function cannot make by itself."""

from tvm import tirx
from tvm.tirx import PrimFunc

from tir_kernels.knobs import ANY_ROWS as ANY_ROWS


def with_optional(function: PrimFunc, **present: bool) -> PrimFunc:
    """Drops each named parameter that is not present. The body must not use it then."""
    kept = [parameter for parameter in function.params if present.get(parameter.name, True)]
    return PrimFunc(kept, function.body, function.ret_type, attrs=function.attrs)


def for_rows(function: PrimFunc, rows: range) -> PrimFunc:
    """A kernel that the host launches only if its first argument has one of these row counts."""
    count = function.params[0].ty.shape[0]
    applies = tirx.And(count >= rows.start, count < rows.stop)
    return function.with_body(tirx.IfThenElse(applies, function.body, None))
