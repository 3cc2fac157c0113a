"""Rounds weights to 4 or 8 bits, in groups that share a scale. It needs no calibration text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlc_paged.errors import UserError
from tir_kernels.matrix import GROUP, Matrix

Array = NDArray[Any]

MAX_FACTOR = 16
CACHED_WEIGHTS = 2**16  # taken at a time, so that NumPy's passes stay in the CPU's cache

# The levels to try for a group's largest weight. Past the last level, it is clipped.
_PEAK_LEVELS = {4: (7.0, 7.5, 8.0, 8.5), 8: (127.0,)}


def _round(groups: Array, scales: Array, bits: int) -> Array:
    inverse = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30)
    levels = np.rint(groups * inverse)
    return np.clip(levels, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=levels)


def quantize(groups: Array, bits: int, scale_dtype: str) -> tuple[Array, Array]:
    """Levels `[GROUP, n]` and scales `[n]`, for float32 weights `[GROUP, n]`.

    There is one more negative level than positive, so the scale's sign gives it to the largest
    weight. Each candidate's scale is fitted by least squares, and the best fit wins.
    """
    high, low = groups.max(0), groups.min(0)
    peak = np.where(high > -low, high, low)
    if not np.isfinite([high, low]).all():
        raise UserError("it has values that are not finite.")
    best, best_gain = np.zeros_like(peak), np.zeros_like(peak)
    for level in _PEAK_LEVELS[bits]:
        levels = _round(groups, peak / -level, bits)
        overlap = np.einsum("ij,ij->j", levels, groups)
        fitted = overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1e-30)
        best = np.where(fitted * overlap > best_gain, fitted, best)
        best_gain = np.maximum(fitted * overlap, best_gain)
    with np.errstate(over="ignore"):
        scales = best.astype(scale_dtype)
    if scale_dtype == "float16" and np.abs(peak).max() > np.finfo(np.float16).max:
        raise UserError("it has values too large for float16. Use a bf16 --quantization.")
    return _round(groups, scales.astype(np.float32), bits).astype(np.int8), scales


def balance(sources: Iterable[Iterable[Array]]) -> Array:
    """Factors that bring a matrix's columns to one size. Each source comes as pieces of its rows.

    A large column would otherwise set the scale of its groups. The norm before the matrix has a
    weight for each column, and can undo the factors at no cost.
    """
    squares = [sum(np.square(p, dtype=np.float64).sum(0) for p in pieces) for pieces in sources]
    with np.errstate(invalid="ignore"):  # what is not finite is refused later, by name
        sizes = np.sqrt(np.mean([np.nan_to_num(s / np.mean(s), nan=1) for s in squares], axis=0))
    return (1 / np.clip(sizes, 1 / MAX_FACTOR, MAX_FACTOR)).astype(np.float32)


def store(matrix: Matrix, out: Array, panels: Array, lanes: Array, rows: Array) -> None:
    """Quantizes some rows of a matrix into these panels and lanes of `out`."""
    bits, padded = 16 // matrix.fields, matrix.num_blocks * matrix.block_depth
    fields = (
        out[:, :, : matrix.field_units].view(np.uint32).reshape(*out.shape[:2], -1, matrix.panel)
    )
    all_scales = out[:, :, matrix.field_units :].reshape(*out.shape[:2], -1, matrix.panel)
    unit, field = matrix.locate(0, np.arange(2 * matrix.fields))
    shifts = (16 * unit + bits * field).astype(np.uint32)[:, None]
    step = max(1, CACHED_WEIGHTS // padded)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        values = np.pad(rows[part].astype(np.float32), ((0, 0), (0, padded - matrix.depth)))
        levels, scales = quantize(values.reshape(-1, GROUP).T.copy(), bits, matrix.scale_dtype)
        masked = (levels.view(np.uint8) & 2**bits - 1).reshape(-1, len(shifts), len(scales))
        words = np.bitwise_or.reduce(masked << shifts, axis=1).T
        shape, place = (len(values), matrix.num_blocks, -1), (panels[part], ..., lanes[part])
        fields[place], all_scales[place] = (
            words.reshape(shape),
            scales.view(np.uint16).reshape(shape),
        )
