"""How weight matrices are stored: one versioned class for each format.

Converting weights needs no compiler, so these modules import TVM only in methods that make TIR.
"""

from tir_kernels.formats.base import WeightFormat
from tir_kernels.formats.codes import (
    CudaFloat4,
    CudaInt5,
    CudaInt5WithOffsets,
    CudaInt6,
    Float4,
    Int5,
    Int5WithOffsets,
    Int6,
)
from tir_kernels.formats.cuda_mxfp4 import CudaMxfp4
from tir_kernels.formats.float8 import (
    CudaFloat8Blocks,
    CudaFloat8Rows,
    Float8BlockPanels,
    Float8Panels,
)
from tir_kernels.formats.grouped import (
    CpuInt4,
    CpuInt8,
    CudaInt4,
    CudaInt4WithOffsets,
    CudaInt8,
    CudaInt8WithOffsets,
    Int4WithOffsets,
    Int8WithOffsets,
)
from tir_kernels.formats.mxfp4 import Mxfp4
from tir_kernels.formats.plain import CpuPanels, CudaRows

PANEL_FORMATS: list[type[WeightFormat]] = [
    CpuPanels,
    CpuInt8,
    CpuInt4,
    Int8WithOffsets,
    Int4WithOffsets,
    Int5WithOffsets,
    Int6,
    Float8Panels,
    Float4,
    Int5,
    Float8BlockPanels,
    Mxfp4,
]
"""The CPU's: one for each scheme."""
ROW_FORMATS: list[type[WeightFormat]] = [
    CudaRows,
    CudaInt8,
    CudaInt4,
    CudaInt8WithOffsets,
    CudaInt4WithOffsets,
    CudaInt5WithOffsets,
    CudaInt6,
    CudaFloat8Rows,
    CudaFloat4,
    CudaInt5,
    CudaFloat8Blocks,
    CudaMxfp4,
]
"""CUDA's."""
FORMATS = [*PANEL_FORMATS, *ROW_FORMATS]


def by_scheme(*formats: type[WeightFormat]) -> dict[str, type[WeightFormat]]:
    return {weight_format.scheme: weight_format for weight_format in formats}
