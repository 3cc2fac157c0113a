"""What every weight format provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from tir_kernels.formats.quantized import Array, Rows

Expr = Any  # of TIR

DUMMY_STD = 0.02
PLAIN = "plain"  # the scheme of weights in the model's own dtype


@dataclass(frozen=True, kw_only=True)
class WeightFormat(ABC):
    """An instance is one matrix, `[out_features, in_features]`, in the format of its class.

    `pack` and `unpack` are all that a format needs to run. A back end that has no GEMM for it
    dequantizes the matrix before each use.
    """

    name: ClassVar[str]
    version: ClassVar[int]
    """Manifests record it with the name. Raise it with any change that moves a byte."""
    scheme: ClassVar[str] = PLAIN
    """The kind of numbers that it holds, whatever their order in memory."""
    bits: ClassVar[int | None] = None
    """Of a quantized weight."""
    gate_panel: ClassVar[int | None] = None
    """If set, gate and up rows alternate in panels of this many, so one pass computes both."""

    out_features: int
    in_features: int
    dtype: str  # of the model

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of the stored tensor."""

    @property
    @abstractmethod
    def storage_dtype(self) -> str: ...

    @property
    def dummy_name(self) -> str:
        """Matrices with the same one get their dummy weights from one kernel."""
        return self.name.replace("-", "_")

    @abstractmethod
    def pack(self, stored: Array, rows: Array, values: Rows) -> None:
        """Writes `values`, `[len(rows), in_features]`, as these rows of the stored tensor.

        Floats are rounded, and `Quantized` rows of its own scheme keep their levels.
        Raises ValueError for values that the format cannot hold.
        """

    @abstractmethod
    def unpack(self, stored: Any, row: Expr, column: Expr) -> Expr:
        """TIR for one weight, in float32."""

    @abstractmethod
    def dummy(self, index: Expr, normal: Callable[[Expr], Expr]) -> Expr:
        """TIR for an element of the flattened tensor, where weights follow N(0, DUMMY_STD).

        `normal(counter)` is a standard normal value.
        """
