"""The 8-bit cache's E4M3 floats, in integer arithmetic that any CPU or GPU has.

There is no scale. Values past ±448 saturate, so the code for NaN never occurs.
"""

from tvm.script import tirx as T
from tvm.tirx import Expr

from tir_kernels.cpu.vectors import cast, reinterpret
from tir_kernels.layout import CacheLayout

_LARGEST, _SMALLEST_NORMAL = 0x43E00000, 0x3C800000  # 448 and 2^-6, as float32


def to_cache(layout: CacheLayout, value: Expr) -> Expr:
    """Rounds float32 to the nearest that the cache holds, and ties to even."""
    if not layout.fp8:
        return cast(value, layout.dtype)
    bits = T.Bind(reinterpret(value, "int32"))
    size = T.Bind(T.min(bits & 0x7FFFFFFF, _LARGEST))
    exponent = T.Bind(T.max(size, _SMALLEST_NORMAL) >> 23)
    # Adding a float 2^20 times as large rounds to three bits, and leaves them in its last places.
    large = T.Bind((exponent + 20) << 23)
    rounded = reinterpret(reinterpret(size, "float32") + reinterpret(large, "float32"), "int32")
    code = (exponent - (_SMALLEST_NORMAL >> 23)) * 8 + rounded - large
    return cast(code | ((bits >> 24) & 0x80), "uint8")


def from_cache(layout: CacheLayout, stored: Expr) -> Expr:
    """For the CPU. In a float16's place, the same bits are worth 256 times less."""
    if not layout.fp8:
        return stored
    halves = (cast(reinterpret(stored, "int8"), "int16") << T.int16(7)) & T.int16(~0x4000)
    return cast(reinterpret(halves, "float16"), "float32") * 256.0
