"""Optional kernel inputs. A TVMScript function cannot leave a parameter out by itself."""

from tvm.tirx import PrimFunc


def with_optional(function: PrimFunc, **present: bool) -> PrimFunc:
    """Drops each named buffer that is not present. The body must not use it then."""
    kept = [parameter for parameter in function.params if present.get(parameter.name, True)]
    return PrimFunc(kept, function.body, function.ret_type, attrs=function.attrs)
