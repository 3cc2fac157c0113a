"""Kernels that are named now and parsed later, perhaps in another process."""

import contextlib
import hashlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tvm import relax
from tvm.tirx import PrimFunc

from tir_kernels.quick_parser import quick_parser
from tir_kernels.signature import for_rows

Factory = Callable[..., PrimFunc]

_PACKAGES = ("builtins", "copyreg", "tir_kernels", "relax_models")
_ATTRIBUTE = "deferred_kernel"


def make_kernel(factory: Factory, parameters: tuple[Any, ...], rows: range | None) -> PrimFunc:
    with quick_parser():
        function = factory(*parameters)
    function = for_rows(function, rows) if rows else function
    return function.without_attr("global_symbol")


class _OwnCodePickler(pickle.Pickler):
    """Refuses other packages' code, which a worker may not find and a cache cannot watch."""

    def reducer_override(self, value: Any) -> Any:
        code = value if isinstance(value, type | FunctionType) else type(value)
        if code.__module__.partition(".")[0] not in _PACKAGES or "<" in code.__qualname__:
            raise pickle.PicklingError(code.__qualname__)
        return NotImplemented


@dataclass(frozen=True, order=True)
class DeferredKernel:
    symbol: str  # the same in every library that has this kernel
    arguments: bytes  # of `make_kernel`, pickled

    @classmethod
    def of(
        cls, factory: Factory, parameters: tuple[Any, ...], rows: range | None
    ) -> "DeferredKernel | None":
        """None if it takes a lambda, a nested function, or anything from another package."""
        file = io.BytesIO()
        pickler = _OwnCodePickler(file)
        pickler.fast = True  # or the bytes would depend on which equal values are one object
        with contextlib.suppress(pickle.PicklingError):
            pickler.dump((factory, parameters, rows))
            suffix = hashlib.sha256(file.getvalue()).hexdigest()[:12]
            return cls(f"tir_{factory.__name__}_{suffix}", file.getvalue())
        return None

    def as_callee(self) -> relax.ExternFunc:
        """Stands for it in a Relax module."""
        return relax.ExternFunc(self.symbol).with_attr(_ATTRIBUTE, self.arguments)

    @classmethod
    def behind(cls, callee: relax.Expr) -> "DeferredKernel | None":
        if isinstance(callee, relax.ExternFunc) and _ATTRIBUTE in (callee.attrs or ()):
            return cls(str(callee.global_symbol), bytes(callee.attrs[_ATTRIBUTE]))
        return None

    def make(self) -> PrimFunc:
        return make_kernel(*pickle.loads(self.arguments)).with_attr("global_symbol", self.symbol)
