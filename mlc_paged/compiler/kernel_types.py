"""Checks the calls of kernels that were only names when Relax saw them.

A kernel's type is kept as plain values, since TVM's `save_json` crashes on types.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import ir, relax, tirx


class Parameter(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...] | None  # None for a scalar, and for a size known at run time


def parameters_of(function: tirx.PrimFunc) -> list[Parameter | None]:
    """None for one that takes anything."""

    def describe(kind: ir.Type) -> Parameter | None:
        if isinstance(kind, relax.TensorType):
            sizes = (int(size) if isinstance(size, tirx.IntImm) else None for size in kind.shape)
            return Parameter(str(kind.dtype), tuple(sizes))
        return Parameter(str(kind.dtype), None) if isinstance(kind, ir.PrimType) else None

    return list(map(describe, function.ty.params))


def _type_of(parameter: Parameter | None) -> ir.Type:
    if parameter is None:
        return relax.AnyType()
    if parameter.shape is None:
        return ir.PrimType(parameter.dtype)
    sizes = [tirx.Var("size", "int64") if size is None else size for size in parameter.shape]
    return relax.TensorType(sizes, parameter.dtype)


def check_calls(name: str, parameters: list[Parameter | None], calls: Sequence[relax.Call]) -> None:
    """Raises ValueError for arguments of the wrong number, dtype or shape."""
    signature = relax.FuncType(list(map(_type_of, parameters)), relax.TupleType([]), purity=False)
    builder = relax.BlockBuilder()
    try:
        for call in calls:
            relax.analysis.derive_call_ret_type(signature, call, builder)
    except ValueError as error:
        raise ValueError(f"In a call of {name}: {error}") from None
