"""Emits calls of finished kernels into a Relax module."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx
from tvm.relax import Expr, Var

from relax_models.ops.values import Size
from tir_kernels.deferred import DeferredKernel, make_kernel
from tir_kernels.signature import ANY_ROWS


class Emitter:
    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self.rows = range(ANY_ROWS)  # the counts that the functions must serve
        self._kernels: dict[tuple[Any, ...], Expr] = {}

    def kernel(
        self, factory: Callable[..., tirx.PrimFunc], *parameters: Any, rows: range | None = None
    ) -> Expr | None:
        """Names each distinct kernel once, so that compile time does not follow the layer count.

        The factory runs when the library is compiled, so it must depend on its parameters alone.
        With `rows`, the host launches it only for those row counts.
        """
        if rows and (rows.stop <= self.rows.start or rows.start >= self.rows.stop):
            return None
        key = (factory, rows, *parameters)
        if key not in self._kernels:
            if deferred := DeferredKernel.of(factory, parameters, rows):
                self._kernels[key] = deferred.as_callee()
            else:
                function = make_kernel(factory, parameters, rows)
                self._kernels[key] = self.builder.add_func(function, f"tir_{factory.__name__}")
        return self._kernels[key]

    def new(self, shape: Sequence[Size], dtype: str) -> Var:
        return self.builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), dtype, 0))

    def run(self, kernel: Expr | None, *args: Any) -> Var:
        """Kernels write into their last arguments. Gives the very last. None is left out."""
        given = [arg for arg in args if arg is not None]
        values = [tirx.const(arg, "int64") if isinstance(arg, int) else arg for arg in given]
        types = [relax.TupleType([])] if isinstance(kernel, relax.ExternFunc) else None
        if kernel is not None:
            self.builder.emit(relax.Call(kernel, values, ty_args=types))
        return given[-1]

    def export_kernel(self, name: str, kernel: Expr, *parameters: Var) -> None:
        with self.builder.function(name, list(parameters), pure=False):
            self.run(kernel, *parameters)
            self.builder.emit_func_output(relax.Tuple([]))
