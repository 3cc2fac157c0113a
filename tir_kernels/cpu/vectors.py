"""Vector building blocks of the CPU kernels."""

import math
from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.activations import Arithmetic

LOG2_E = math.log2(math.e)
PREFETCH_ELEMENTS = 1024


def lanes(start: Expr | int, count: int) -> Expr:
    """The index of `count` adjacent elements."""
    start = T.int64(start)
    return T.ramp(start, T.int64(1), count) if count > 1 else start


def cast(vector: Expr, dtype: str) -> Expr:
    count = vector.ty.dtype.lanes
    return T.cast(vector, f"{dtype}x{count}" if count > 1 else dtype)


def reinterpret(vector: Expr, dtype: str) -> Expr:
    count = vector.ty.dtype.lanes
    return T.reinterpret(f"{dtype}x{count}" if count > 1 else dtype, vector)


def splat(value: Expr | float, count: int) -> Expr:
    return T.broadcast(T.float32(value), count)


def largest(vector: Expr) -> Expr:
    """Of floats with a NaN, it is any lane. LLVM's own reduction would take them one by one."""
    if "float" not in str(vector.ty.dtype):
        return T.call_llvm_pure_intrin("int32", "llvm.vector.reduce.smax", vector)
    while (half := vector.ty.dtype.lanes // 2) > 0:
        vector = T.Bind(vector)
        vector = T.max(*(T.Shuffle([vector], list(range(i, i + half))) for i in (0, half)))
    return vector


def total(vector: Expr) -> Expr:
    return T.call_llvm_pure_intrin("float32", "llvm.vector.reduce.fadd", T.float32(0), vector)


def parallel_if(condition: Expr, count: Expr, step: Callable[[Expr], None]) -> None:
    """Runs a loop on all threads, or on this one where waking the others would take longer."""
    with T.If(condition):
        with T.Then(), T.parallel(0, count) as i:
            step(i)
        with T.Else(), T.serial(0, count) as i:
            step(i)


def prefetch(address: Expr) -> Expr:
    """Asks for a cache line. An address past the buffer's end is harmless."""
    read, keep_in_l2, data = 0, 2, 1
    return T.call_llvm_intrin("void", "llvm.prefetch", address, read, keep_in_l2, data)


def prefetch_weights(weight: Buffer, panel: Expr, element: Expr, parts: int) -> Expr:
    """What comes some time after this element of a panel, where `parts` panels are read together.

    Past a panel's end, that is the start of the one `parts` further on. Short panels, such as an
    expert's, would otherwise wait for memory at each start.
    """
    length = math.prod(int(extent) for extent in weight.ty.shape[1:])
    ahead = element + PREFETCH_ELEMENTS
    if parts > 1:
        ahead += T.Select(ahead >= length, (parts - 1) * length, 0)
    return prefetch(weight.ptr_to([panel, 0, ahead]))


def own_function(name: str) -> Any:
    """Moves the rest of the enclosing block into a function that LLVM does not inline.

    Inside a large function, its register allocator spills a full tile's accumulators.
    """
    return T.attr(0, "compute_scope", name)


def exp2(x: Expr) -> Expr:
    """2^x within 2e-7, since LLVM would call libm for each lane. NaN stays NaN; -inf gives 0."""
    count = x.ty.dtype.lanes
    x = T.Bind(x)
    clamped = T.Bind(T.Select(x > 126.0, splat(126, count), x))
    whole = T.Bind(cast(T.max(clamped, -126.0) + 127.5, "int32"))  # the biased exponent
    fraction = T.Bind(clamped - cast(whole - 127, "float32"))  # within ±0.5
    series = splat(0, count)
    for power in range(6, -1, -1):
        series = series * fraction + math.log(2) ** power / math.factorial(power)
    scale = T.reinterpret(f"float32x{count}", whole << 23)
    return T.Select(x < -126.0, splat(0, count), series * scale)


VECTOR_ARITHMETIC = Arithmetic(exp=lambda x: exp2(x * LOG2_E))


def _load_columns(columns: Buffer, k: Expr, right: Callable[[Expr, int], Expr]) -> None:
    parts, count = map(int, columns.ty.shape)
    for part in range(parts):
        T.buffer_store(columns, cast(right(k, part), "float32"), [part, lanes(0, count)])


@T.inline
def multiply_tile(
    acc: Buffer,
    height: Expr,
    depth: Expr | int,
    left: Callable[[Expr, Expr], Expr],
    right: Callable[[Expr, int], Expr],
) -> None:
    """acc[row, part] += Σ left(row, k) · right(k, part), for the first `height` rows.

    `acc` is `[rows, parts, lanes]`, small enough for registers, and `height` must be a constant
    after unrolling. `right` gives a vector in the storage dtype, widened once for all rows.
    """
    rows, parts, count = T.meta_var([int(extent) for extent in acc.ty.shape])
    for k in range(depth):
        columns = T.alloc_local((parts, count), "float32")
        _load_columns(columns, k, right)
        for row in T.unroll(rows):
            if row < height:
                for part in T.unroll(parts):
                    acc[row, part, lanes(0, count)] += left(row, k) * columns[part, lanes(0, count)]
