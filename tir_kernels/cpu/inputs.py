"""Gets rows ready for a GEMM: RMS-normalized, and rounded as its register tile takes them."""

import math
from dataclasses import dataclass
from typing import Any, TypeGuard

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cpu.vectors import cast, lanes, largest, parallel_if, reinterpret, splat, total
from tir_kernels.formats.grouped import GROUP
from tir_kernels.signature import with_optional

_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves an integer in the low bits
SERIAL_ELEMENTS = 8192  # fewer take less time than waking the other threads

NIBBLE_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""The inputs that a word's low nibbles belong to, and then its high ones."""

STEP, SUM, START = range(3)
"""The numbers for a group of weights: what an integer is worth, the inputs' sum, and the bits of
the sums that a tile of bytes starts from."""


@dataclass(frozen=True, kw_only=True)
class ToIntegers:
    """Every GROUP of inputs has a step of its own."""

    bits: int
    group: int = GROUP  # of the weights
    center: int = 0  # what the weights are raised by
    sum_bits: int = 32  # a lane of the tile holds one sum of 32 bits, or two of 16


@dataclass(frozen=True)
class ToBfloat16:
    """To the nearest, and from a tie to the even one."""


Rounding = ToIntegers | ToBfloat16


def values_type(depth: int, rounding: Rounding | None) -> tuple[int, str]:
    """The width and dtype of the prepared rows."""
    if rounding is None:
        return depth, "float32"
    groups = math.ceil(depth / GROUP)
    if has_numbers(rounding):
        return groups * GROUP, f"int{rounding.bits}"
    # An odd number of cache lines keeps a tile's rows from competing for one set of the L1 cache.
    return (groups | 1) * GROUP, "uint16"


def has_numbers(rounding: Rounding | None) -> TypeGuard[ToIntegers]:
    return isinstance(rounding, ToIntegers)


def numbers_shape(depth: int, rounding: Rounding | None) -> tuple[int, int]:
    """For each row. Only integers have such a tensor, and otherwise any shape will do."""
    return (values_type(depth, rounding)[0] // rounding.group if has_numbers(rounding) else 1), 3


def _bfloat16_bits(values: Expr) -> Expr:
    bits = T.Bind(reinterpret(values, "int32"))
    is_nan = bits & 0x7FFFFFFF > 0x7F800000  # rounding could carry it over into a zero
    rounded = T.Select(is_nan, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
    return cast(rounded >> 16, "uint16")


def _round(values: Expr, rounding: ToIntegers) -> tuple[Expr, list[list[Expr]]]:
    """GROUP inputs as integers, and the numbers for each group of weights among them."""
    # Compared as integers, so that NaN and infinity are the largest and reach the step.
    size = T.max(largest(reinterpret(values, "int32") & 0x7FFFFFFF), 0x10000000)
    step = T.Bind(reinterpret(size, "float32") / (2 ** (rounding.bits - 1) - 1))
    rounded = T.Bind(reinterpret(values * (1.0 / step) + _ROUNDER, "int32") - _ROUNDER_BITS)
    order = list(range(GROUP))
    if rounding.bits == 8:
        order = [i // 8 * 8 + NIBBLE_ORDER[i % 8] for i in order]

    def sum_of(inputs: list[int]) -> Expr:
        chosen = T.Shuffle([rounded], sorted(inputs))
        return T.Bind(T.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", chosen))

    numbers = []
    for first in range(0, GROUP, rounding.group):
        own = order[first : first + rounding.group]
        center = rounding.center
        if rounding.sum_bits == 16:
            low = sum_of(own[0::4] + own[1::4])  # a lane's first two bytes add into its low half
            high = sum_of(own[2::4] + own[3::4])
            both, start = low + high, low * -center & 0xFFFF | high * -center << 16
        else:
            both = sum_of(own)
            start = both * -center
        numbers.append([step, T.float32(both) * step])
        if center:
            numbers[-1].append(reinterpret(start, "float32"))
    return T.Shuffle([cast(rounded, f"int{rounding.bits}")], order), numbers


def prepare(depth: int, rounding: Rounding | None, norm_eps: float | None) -> PrimFunc:
    groups, whole, rest = math.ceil(depth / GROUP), lanes(0, GROUP), depth % GROUP
    out_width, out_dtype = values_type(depth, rounding)

    def load(source: Buffer, place: list[Expr], group: Expr, count: int) -> Expr:
        """A group, filled up with zeros."""
        values = T.alloc_local((GROUP,), "float32")
        T.buffer_store(values, splat(0, GROUP), [whole])
        T.buffer_store(values, source[*place, lanes(group * GROUP, count)], [lanes(0, count)])
        return T.Bind(values[whole])

    def each_group(step: Any) -> None:
        with T.serial(0, depth // GROUP) as group:
            step(group, GROUP)
        if rest:
            step(groups - 1, rest)

    def find_scale(x: Buffer, row: Expr) -> Expr:
        squares = T.alloc_local((GROUP,), "float32")
        T.buffer_store(squares, splat(0, GROUP), [whole])

        def add(group: Expr, count: int) -> None:
            values = load(x, [row], group, count)
            T.buffer_store(squares, squares[whole] + values * values, [whole])

        each_group(add)
        return T.Bind(T.rsqrt(total(squares[whole]) / depth + norm_eps))

    def prepare_row(x: Buffer, gains: Buffer, out: Buffer, numbers: Buffer, row: Expr) -> None:
        scale = None if norm_eps is None else find_scale(x, row)

        def store(group: Expr, count: int) -> None:
            values = load(x, [row], group, count)
            if scale is not None:
                values = T.Bind(values * scale * load(gains, [], group, count))
            if rounding is None:
                part = T.alloc_local((GROUP,), "float32")
                T.buffer_store(part, values, [whole])
                T.buffer_store(out, part[lanes(0, count)], [row, lanes(group * GROUP, count)])
                return
            rounded, parts = (
                _round(values, rounding) if has_numbers(rounding) else (_bfloat16_bits(values), [])
            )
            T.buffer_store(out, rounded, [row, lanes(group * GROUP, GROUP)])
            for part, own in enumerate(parts):
                for i, number in enumerate(own):
                    T.buffer_store(numbers, number, [row, group * len(parts) + part, i])

        each_group(store)

    @T.prim_func
    def prepare(x_: T.handle, gains_: T.handle, out_: T.handle, numbers_: T.handle) -> None:
        rows = T.int64()
        x = T.match_buffer(x_, (rows, depth), "float32")
        gains = T.match_buffer(gains_, (depth,), "float32")
        out = T.match_buffer(out_, (rows, out_width), out_dtype)
        numbers = T.match_buffer(numbers_, (rows, *numbers_shape(depth, rounding)), "float32")
        parallel_if(
            rows * depth > SERIAL_ELEMENTS,
            rows,
            lambda row: prepare_row(x, gains, out, numbers, row),
        )

    return with_optional(prepare, gains=norm_eps is not None, numbers=has_numbers(rounding))
