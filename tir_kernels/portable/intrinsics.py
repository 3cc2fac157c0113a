"""The few things that the portable kernels need and TVM's OpenCL code does not have.

Each is a call in TIR, which `PRELUDE` defines in plain OpenCL C.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

UNROLL = "unroll_next_loop"  # the toolchain makes a pragma of it, with any factor
GLOBAL_BARRIER = "global_barrier"

_C_TYPES = {"float32": "float", "uint32": "uint"}
_SPACES = {"global": "global", "shared": "local"}


def _vector_macros(space: str, kind: str, count: int) -> str:
    """`vload4` promises only an element's alignment, so compilers split it into four loads."""
    vector = f"{kind}{count}"
    reads = " ".join(f"(to)[{i}] = v_.s{i};" for i in range(count))
    values = ", ".join(f"(from)[{i}]" for i in range(count))
    return (
        f"#define load_{space}_{vector}(to, from) "
        f"do {{ {vector} v_ = *(__{space} const {vector}*)(from); {reads} }} while (0)\n"
        f"#define store_{space}_{vector}(to, from) "
        f"(*(__{space} {vector}*)(to) = ({vector})({values}))\n"
    )


# The runtime defines ON_CPU for a device that is no GPU.
PRELUDE = f"""#define {GLOBAL_BARRIER}() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#ifdef ON_CPU
#define working_threads(all) 1
#define end_other_threads() if (get_local_id(0)) return
#else
#define working_threads(all) all
#define end_other_threads()
#endif
""" + "".join(
    _vector_macros(space, kind, count)
    for space in _SPACES.values()
    for kind in _C_TYPES.values()
    for count in (2, 4)
)


def _macro(action: str, memory: Buffer, registers: Buffer, count: int) -> str:
    return f"{action}_{_SPACES[memory.scope()]}_{_C_TYPES[str(registers.dtype)]}{count}"


def load(
    registers: Buffer, first: Sequence[Any], memory: Buffer, at: Sequence[Any], count: int = 4
) -> None:
    """Fills 2 or 4 registers with one load. The address must be a multiple of their size."""
    name = _macro("load", memory, registers, count)
    T.evaluate(T.call_extern("void", name, registers.ptr_to(first), memory.ptr_to(at)))


def store(memory: Buffer, at: Sequence[Any], registers: Buffer, first: Sequence[Any]) -> None:
    """Writes 4 registers with one store, aligned as for `load`."""
    name = _macro("store", memory, registers, 4)
    T.evaluate(T.call_extern("void", name, memory.ptr_to(at), registers.ptr_to(first)))


def barrier() -> None:
    """Orders local memory. Every thread of the group must reach it."""
    T.evaluate(T.tvm_storage_sync("shared"))


def converge() -> None:
    """Ends a branch that has barriers, or else PoCL can send all threads the first one's way."""
    barrier()


def global_barrier() -> Expr:
    """Also orders what the group's threads write to global memory."""
    return T.call_extern("void", GLOBAL_BARRIER)


def serial_on_cpu(threads: int) -> Expr:
    """On a CPU, ends all threads but the first. Gives the number that go on."""
    T.evaluate(T.call_extern("void", "end_other_threads"))
    return T.call_pure_extern("int32", "working_threads", threads)


def unrolled(count: int) -> Any:
    """A loop that the driver's compiler unrolls, which keeps both TIR and the source small."""
    if count > 1:
        T.evaluate(T.call_extern("void", UNROLL))
    return T.serial(0, count)


def not_unrolled(count: int) -> Any:
    """A loop that the driver's compiler leaves as it is."""
    if count > 1:
        T.evaluate(T.call_extern("void", UNROLL, 1))
    return T.serial(0, count)


@T.inline
def in_batches(
    turns: int, batch: int, fetch: Callable[[Expr, Expr], None], use: Callable[[Expr, Expr], None]
) -> None:
    """Calls `fetch(slot, step)` for a batch of steps, and then `use(slot, step)`, `turns` times.

    To save registers, compilers move a load down to its use, and then few are in flight. So a
    batch is fetched in the turn before its own, of a loop that is not unrolled.
    """
    for slot in unrolled(batch):
        fetch(slot, slot)
    for turn in not_unrolled(turns):
        for slot in unrolled(batch):
            use(slot, turn * batch + slot)
        if turn + 1 < turns:
            for slot in unrolled(batch):
                fetch(slot, (turn + 1) * batch + slot)


def in_register(constant: Expr) -> Expr:
    """Hides a uint32 from the compiler, which would spend two instructions on two constants."""
    one = T.call_pure_extern("uint32", "(uint)get_num_groups", 2)  # no grid has a third axis
    return constant * one


def exact_float(value: float) -> Expr:
    """TVM prints a float32 with 7 digits, which changes 2²⁴."""
    return T.call_pure_extern(
        "float32", "as_float", T.uint32(np.float32(value).view(np.uint32).item())
    )


def select_bits(mask: int, where_set: Expr, elsewhere: Expr) -> Expr:
    """Of two uint32s. With the mask hidden, it stays one instruction."""
    return elsewhere ^ ((where_set ^ elsewhere) & in_register(T.uint32(mask)))


def widen(word: Expr, half: Expr, dtype: str) -> Expr:
    """The low (0) or the high (1) 16-bit float of a uint32, as float32."""
    if dtype == "bfloat16":
        bits = T.Select(half == 0, word << T.uint32(16), word & T.uint32(0xFFFF0000))
        return T.reinterpret("float32", bits)
    bits = T.cast(word >> T.uint32(16 * half), "uint16")
    return T.cast(T.reinterpret("float16", bits), "float32")
