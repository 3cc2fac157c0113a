"""MXFP4, as gpt-oss has its experts: `*_blocks` of 32 e2m1 codes, and `*_scales` in E8M0."""

from dataclasses import dataclass

import numpy as np

from mlc_paged.compiler.checkpoints.quantized.floats import e2m1_levels
from mlc_paged.compiler.checkpoints.quantized.method import Method, Module
from mlc_paged.compiler.checkpoints.safetensors_file import FileTensor
from mlc_paged.compiler.checkpoints.stored_tensor import StoredTensor
from mlc_paged.errors import UserError
from relax_models.storage import Storage
from tir_kernels.formats.mxfp4 import EXPONENT_BIAS, MXFP4
from tir_kernels.formats.quantized import Quantized

BLOCK = 32
MAX_EXPONENT = 252  # with more, 6 × the scale is past float32's range, and 255 stands for NaN


@dataclass(frozen=True, kw_only=True)
class Mxfp4Stack(StoredTensor):
    """`[experts, outputs, inputs]`. Its rows are those of every expert in turn."""

    blocks: FileTensor
    scales: FileTensor

    @property
    def storage(self) -> Storage:
        return Storage(scheme=MXFP4, has_levels=True)

    def rows(self, start: int, stop: int, step: int = 1) -> Quantized:
        inputs = self.shape[2]
        pairs = self.blocks.mapped().reshape(-1, inputs // 2)[start:stop:step]
        exponents = self.scales.mapped().view(np.uint8).reshape(-1, inputs // BLOCK)
        exponents = exponents[start:stop:step].astype(np.int32)
        if exponents.max() > MAX_EXPONENT:
            raise UserError(
                f"{self.scales.name} has the exponent {exponents.max()}, which makes weights that "
                "are not finite. Download the checkpoint again."
            )
        halves = np.ldexp(np.float32(0.5), exponents - EXPONENT_BIAS)  # a level is twice its value
        return Quantized(scheme=MXFP4, levels=e2m1_levels(pairs), scales=halves, group=BLOCK)


class Mxfp4(Method):
    default_dtype = "bfloat16"

    def read(self, module: Module) -> None:
        """Only experts are quantized."""

    def read_stacks(self, module: Module) -> dict[str, StoredTensor]:
        parts = [part for part in module.parts if part.endswith(("_blocks", "_scales"))]
        names = sorted({part.rpartition("_")[0] for part in parts})
        return {name: _read_stack(module, name) for name in names}


def _read_stack(module: Module, name: str) -> Mxfp4Stack:
    if name in module:
        raise UserError(f"the weights have {module.name}.{name} both in floats and in MXFP4.")
    blocks = module.take(f"{name}_blocks", ["U8"], (None, None, None, BLOCK // 2))
    scales = module.take(f"{name}_scales", ["U8", "F8_E8M0"], blocks.shape[:3])
    experts, outputs, groups = scales.shape
    return Mxfp4Stack(
        name=blocks.name,
        shape=(experts, outputs, groups * BLOCK),
        dtype=MXFP4,
        blocks=blocks,
        scales=scales,
    )
