"""Rounds weights to a few bits, in groups that share a scale. It needs no calibration text.

Each function takes float32 weights `[group, n]`, and gives levels `[group, n]` and scales `[n]`.
"""

import numpy as np

from tir_kernels.formats.base import Array
from tir_kernels.formats.plain import TOO_LARGE_FOR_FLOAT16

# The levels to try for a group's largest weight. Past the last level, it is clipped.
_PEAK_LEVELS = {
    4: (7.0, 7.5, 8.0, 8.5),
    5: (15.0, 15.5, 16.0, 16.5),
    6: (30.0, 31.0, 31.5, 32.0),
    8: (127.0,),
}
# With an offset: how many steps more or fewer than there are to try spreading a group over.
_EXTRA_STEPS = (-0.5, 0.0, 0.4, 0.8, 1.2)


def require_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise ValueError("it has values that are not finite.")


def to_16_bits(scales: Array, dtype: str) -> Array:
    require_finite(scales)
    with np.errstate(over="ignore"):
        rounded = scales.astype(dtype)
    if np.isinf(rounded).any():
        raise ValueError(TOO_LARGE_FOR_FLOAT16)
    return rounded


def _extremes(groups: Array, scale_dtype: str) -> tuple[Array, Array]:
    extremes = groups.min(0), groups.max(0)
    to_16_bits(np.array(extremes), scale_dtype)
    return extremes


def inverse(scales: Array) -> Array:
    """0 for a group of zeros."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30)


def _round(groups: Array, scales: Array, bits: int) -> Array:
    levels = np.rint(groups * inverse(scales))
    return np.clip(levels, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=levels)


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->j", a, b)


def symmetric(groups: Array, bits: int, scale_dtype: str) -> tuple[Array, Array]:
    """There is one more negative level than positive, so the scale's sign gives it to the largest
    weight. Each candidate's scale is fitted by least squares, and the best fit wins.
    """
    low, high = _extremes(groups, scale_dtype)
    peak = np.where(high > -low, high, low)
    best = np.zeros_like(peak)
    best_gain = np.zeros_like(peak)
    for level in _PEAK_LEVELS[bits]:
        levels = _round(groups, peak / -level, bits)
        overlap = _dot(levels, groups)
        fitted = overlap / np.maximum(_dot(levels, levels), 1e-30)
        best = np.where(fitted * overlap > best_gain, fitted, best)
        best_gain = np.maximum(fitted * overlap, best_gain)
    scales = to_16_bits(best, scale_dtype).astype(np.float32)
    return _round(groups, scales, bits).astype(np.int8), scales


def with_offsets(groups: Array, bits: int, scale_dtype: str) -> tuple[Array, Array, Array]:
    """Also gives the offsets `[n]`. Each candidate is fitted as a line, and the best fit wins."""
    low, high = _extremes(groups, scale_dtype)
    mean = groups.mean(0)
    best_scales = np.zeros_like(mean)
    best_offsets = mean
    best_gain = np.zeros_like(mean)
    for extra in _EXTRA_STEPS:
        step = (high - low) / (2**bits - 1 + extra)
        levels = _round(groups - (high + low + step) / 2, step, bits)
        mean_level = levels.mean(0)
        levels -= mean_level
        overlap = _dot(levels, groups)
        fitted = overlap / np.maximum(_dot(levels, levels), 1e-30)
        is_better = fitted * overlap > best_gain
        best_scales = np.where(is_better, fitted, best_scales)
        best_offsets = np.where(is_better, mean - fitted * mean_level, best_offsets)
        best_gain = np.maximum(fitted * overlap, best_gain)
    scales = to_16_bits(best_scales, scale_dtype).astype(np.float32)
    offsets = to_16_bits(best_offsets, scale_dtype).astype(np.float32)
    return _round(groups - offsets, scales, bits).astype(np.int8), scales, offsets


def to_table(groups: Array, table: tuple[int, ...], scale_dtype: str) -> tuple[Array, Array]:
    """To the nearest of some levels in rising order, which are symmetric about 0."""
    low, high = _extremes(groups, scale_dtype)
    scales = to_16_bits(np.maximum(high, -low) / table[-1], scale_dtype).astype(np.float32)
    return _nearest(groups, table, scales), scales


def to_table_by_powers_of_two(groups: Array, table: tuple[int, ...]) -> tuple[Array, Array]:
    """As `to_table`. Of the two scales around that one's, the better fit wins."""
    low, high = _extremes(groups, "bfloat16")
    powers = np.frexp(np.maximum(high, -low).clip(1e-30) / table[-1])[1]
    larger, smaller = np.ldexp(np.float32(1), [powers, powers - 1])

    def error(scales: Array) -> Array:
        return np.square(_nearest(groups, table, scales) * scales - groups, dtype=np.float64).sum(0)

    scales = np.where(error(larger) <= error(smaller), larger, smaller)
    return _nearest(groups, table, scales), scales


def _nearest(groups: Array, table: tuple[int, ...], scales: Array) -> Array:
    levels = np.array(table, np.int8)
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, groups * inverse(scales))]
