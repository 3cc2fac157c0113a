"""Weights that are floats of 8 or 4 bits, with a scale for each block."""

import math
from dataclasses import dataclass

import numpy as np

from mlc_paged.compiler.checkpoints.quantized.method import SCALE_DTYPES, Block, Module, num_blocks
from mlc_paged.compiler.checkpoints.safetensors_file import FileTensor
from mlc_paged.compiler.checkpoints.stored_tensor import StoredTensor
from mlc_paged.errors import UserError
from relax_models.storage import Storage
from tir_kernels.formats.codes import Float4
from tir_kernels.formats.float8 import BLOCK_INPUTS, BLOCK_SCALED, ROW_SCALED
from tir_kernels.formats.quantized import Array, Quantized

# The sign is a code's highest bit. As in `Float4`, the levels are twice the values.
_E2M1_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
_FOUR_LEVELS = _E2M1_LEVELS[np.arange(2**16)[:, None] >> np.arange(0, 16, 4) & 15].view(np.uint32)


def e2m1_levels(pairs: Array) -> Array:
    """From rows of bytes that each have two codes, the low nibble first."""
    if pairs.shape[1] % 2:
        return e2m1_levels(np.pad(pairs, ((0, 0), (0, 1))))[:, :-2]
    return _FOUR_LEVELS.take(np.ascontiguousarray(pairs).view(np.uint16)).view(np.int8)


def by_row(numbers: FileTensor, shape: tuple[int, ...], block: Block, rows: range) -> Array:
    """`[rows, groups]`, from a number for each block of a matrix."""
    return numbers.mapped().reshape(num_blocks(shape, block))[np.array(rows) // block[0]]


@dataclass(frozen=True, kw_only=True)
class Float8Matrix(StoredTensor):
    values: FileTensor
    scales: FileTensor
    block: Block

    @property
    def storage(self) -> Storage:
        scheme = BLOCK_SCALED if self.block[1] < self.shape[1] else ROW_SCALED
        return Storage(scheme=scheme, has_levels=True)

    def rows(self, start: int, stop: int) -> Quantized:
        scales = by_row(self.scales, self.shape, self.block, range(start, stop))
        return Quantized(
            scheme=self.storage.scheme,
            levels=self.values.rows(start, stop),
            scales=scales.astype(np.float32),
            group=self.block[1],
        )


def read_float8(module: Module, scales_part: str, blocks: list[Block]) -> Float8Matrix:
    values = module.take("weight", ["F8_E4M3"], (None, None))
    scales, block = module.take_scales(scales_part, values.shape, blocks)
    if block[1] % BLOCK_INPUTS and block[1] < values.shape[1]:
        raise UserError(
            f"{module.name} has an FP8 scale for every {block[1]} inputs, and only multiples of "
            f"{BLOCK_INPUTS} or whole rows can be read."
        )
    return Float8Matrix(
        name=values.name, shape=values.shape, dtype="fp8", values=values, scales=scales, block=block
    )


@dataclass(frozen=True, kw_only=True)
class Nvfp4Matrix(StoredTensor):
    codes: FileTensor  # two in a byte, the low nibble first
    scales: FileTensor
    tensor_scale: float

    @property
    def storage(self) -> Storage:
        return Storage(scheme=Float4.scheme, has_levels=True)

    def rows(self, start: int, stop: int) -> Quantized:
        return Quantized(
            scheme=Float4.scheme,
            levels=e2m1_levels(self.codes.rows(start, stop)),
            scales=self.scales.rows(start, stop).astype(np.float32) * (self.tensor_scale / 2),
            group=Float4.group,
        )


def read_nvfp4(module: Module, codes_part: str, tensor_scale: float) -> Nvfp4Matrix:
    codes = module.take(codes_part, ["U8"], (None, None))
    shape = codes.shape[0], 2 * codes.shape[1]
    scales = module.take("weight_scale", SCALE_DTYPES, num_blocks(shape, (1, Float4.group)))
    return Nvfp4Matrix(
        name=codes.name,
        shape=shape,
        dtype="nvfp4",
        codes=codes,
        scales=scales,
        tensor_scale=tensor_scale,
    )


def take_tensor_scale(module: Module, part: str) -> float:
    values = module.take(part, SCALE_DTYPES).mapped()
    if values.size != 1 or not 0 < float(values.item()) < math.inf:
        raise UserError(f"{module.name}.{part} must be one positive number.")
    return float(values.item())
