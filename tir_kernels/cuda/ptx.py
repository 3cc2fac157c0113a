"""Single instructions, under names that say what they are for."""

from collections.abc import Sequence

from tvm.script import tirx as T
from tvm.tirx import Expr

from tir_kernels.activations import Arithmetic

CHUNK = 8  # 16-bit elements in a 16-byte access
EVICT_FIRST = 0x12F0 << 48  # what `createpolicy.fractional.L2::evict_first` gives
EVICT_NORMAL = 0x1000 << 48
TYPES = {"float16": "f16", "bfloat16": "bf16"}

FAST_ARITHMETIC = Arithmetic(exp=T.exp, divide=T.cuda.fdividef)

WAIT = "wait_for_earlier_kernels"
PLACES_OWN_WAIT = "mlc_paged.places_own_wait"
"""The attribute of a kernel that calls `wait_for_earlier_kernels` and `let_next_kernel_start`
itself. Any other gets both at its start. It is set with `T.attr` in the kernel's body, because TVM
drops a function's attributes when it splits the device code from the host's."""


def _on_hopper(name: str, parameters: str, instruction: str, *arguments: Expr) -> Expr:
    """Does nothing on older GPUs, whose kernels do not overlap."""
    source = (
        f"\n__device__ __forceinline__ void {name}({parameters}) {{\n"
        f'#if __CUDA_ARCH__ >= 900\n  asm volatile({instruction} : "memory");\n#endif\n}}\n'
    )
    return T.cuda.func_call(name, *arguments, source_code=source)


def wait_for_earlier_kernels() -> Expr:
    """A kernel starts while those before it still run. Until this, it may only read constants."""
    return _on_hopper(WAIT, "", '"griddepcontrol.wait;" ::')


def let_next_kernel_start() -> Expr:
    return _on_hopper("let_next_kernel_start", "", '"griddepcontrol.launch_dependents;" ::')


def prefetch(address: Expr, num_bytes: Expr) -> Expr:
    """Into L2, which stays coherent: this is safe even for data that is still to be written."""
    instruction = '"cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(address), "r"(bytes)'
    return _on_hopper("prefetch_l2", "void* address, int bytes", instruction, address, num_bytes)


def hidden_zero() -> Expr:
    """For the address of a `read_once` copy.

    With a cache hint, ptxas 13.0 encodes an illegal instruction if it can add a uniform register to
    the address. It cannot see through this zero.
    """
    return T.uint32(T.cuda.mov_sreg(32, "tid.y"))


def as_integer(pointer: Expr) -> Expr:
    """For sm_80, a pass of TVM fails on `T.reinterpret` of a pointer."""
    source = "\n__device__ __forceinline__ uint64_t as_integer(void* p) { return (uint64_t)p; }\n"
    return T.cuda.func_call("as_integer", pointer, source_code=source, return_type="uint64")


def copy(to: Expr, source: Expr, *size: Expr, read_once: bool, run: int = 256) -> None:
    """Starts moving 16 bytes to an address in shared memory. With a `size` of 0, they are zeros.

    L2 fetches the aligned `run` of bytes around them. It drops first what is read once, and so
    keeps the activations and the next kernels' code. Then xor `to` with `hidden_zero`.
    """
    if read_once:
        instruction = T.ptx[f"cp.async.cg.shared.global.L2::cache_hint.L2::{run}B"]
        T.evaluate(instruction(to, source, 16, *(size or [T.uint32(16)]), T.uint64(EVICT_FIRST)))
    else:
        T.evaluate(T.ptx[f"cp.async.cg.shared.global.L2::{run}B"](to, source, 16, *size))


def compute(instruction: str, dtype: str, *operands: Expr) -> Expr:
    """The result of an instruction that has one."""
    result = T.alloc_local((1,), dtype)
    T.evaluate(T.ptx[instruction](result[0], *operands))
    return result[0]


def load(space: str, address: Expr, count: int) -> list[Expr]:
    """1, 2 or 4 words."""
    words = T.alloc_local((count,), "uint32")
    vector = f".v{count}" if count > 1 else ""
    T.evaluate(T.ptx[f"ld.{space}{vector}.b32"](*[words[i] for i in range(count)], address))
    return [words[i] for i in range(count)]


def load_early(register: Expr, address: Expr) -> None:
    """A word from L2, before this kernel's wait. Some kernel must have waited for its writer, and
    only then have let the next start.
    """
    T.evaluate(T.ptx["ld.global.cg.b32"](register, address))


def store(space: str, address: Expr, words: Sequence[Expr]) -> None:
    vector = f".v{len(words)}" if len(words) > 1 else ""
    T.evaluate(T.ptx[f"st.{space}{vector}.b32"](address, *words))


def in_block(pointer: Expr, rank: Expr) -> Expr:
    """The same place in the shared memory of another block of the cluster."""
    own = T.cuda.cvta_generic_to_shared(pointer)
    return compute("mapa.shared::cluster.u32", "uint32", own, T.uint32(rank))


def exp2(x: Expr) -> Expr:
    return compute("ex2.approx.ftz.f32", "float32", x)


def pack(dtype: str, low: Expr, high: Expr) -> Expr:
    """Rounds two floats into one register."""
    return compute(f"cvt.rn.{TYPES[dtype]}x2.f32", "uint32", high, low)


def pack_e4m3(*values: Expr) -> Expr:
    """Rounds four floats into one register, from sm_89 on."""
    name = "cvt.rn.satfinite.e4m3x2.f32"
    halves = [compute(name, "uint16", values[i + 1], values[i]) for i in (0, 2)]
    return compute("mov.b32", "uint32", *halves)


def twice(bits: int) -> Expr:
    """The same 16 bits in both halves of a register."""
    return T.uint32(bits * 0x10001)


def multiply_add_pairs(dtype: str, a: Expr, b: Expr, c: Expr | None = None) -> Expr:
    """This is the only arithmetic on pairs of bfloat16 that sm_80 has. By default c is -0."""
    addend = twice(0x8000) if c is None else c
    return compute(f"fma.rn.{TYPES[dtype]}x2", "uint32", a, b, addend)


def mma(dtype: str, sums: list[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """sums[16, 8] += a[16, 16] · b[8, 16]ᵀ, each as a lane's registers."""
    kind = TYPES[dtype]
    return T.ptx[f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"](*sums, *a, *b, *sums)


def load_matrices(address: Expr, count: int, transpose: bool = False) -> list[Expr]:
    """8 × 8 units each from shared memory. Each 8 lanes give the addresses of one's rows."""
    registers = T.alloc_local((count,), "uint32")
    name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transpose}.shared.b16"
    T.evaluate(T.ptx[name](*[registers[i] for i in range(count)], address))
    return [registers[i] for i in range(count)]


def from_lane(value: Expr, flipped_bits: Expr) -> Expr:
    return T.tvm_warp_shuffle_xor(0xFFFFFFFF, value, flipped_bits, 32, 32)


def of_lane_0(value: Expr) -> Expr:
    """The compiler then knows that a warp has one value, and keeps it in a uniform register."""
    return T.tvm_warp_shuffle(0xFFFFFFFF, value, 0, 32, 32)


def over_warp(operation: str, value: Expr) -> Expr:
    """The `min` or `max` of the lanes' uint32 values, in one instruction."""
    return compute(f"redux_sync.{operation}.u32", "uint32", value, T.uint32(0xFFFFFFFF))


def max_over_lanes(value: Expr, count: int) -> Expr:
    for step in range(count.bit_length() - 1):
        value = T.Bind(value)
        value = T.max(value, from_lane(value, 1 << step))
    return T.Bind(value)


def sum_over_lanes(value: Expr, count: int) -> Expr:
    """Over each aligned set of `count` lanes, a power of two."""
    for step in range(count.bit_length() - 1):
        value = T.Bind(value)
        value += from_lane(value, 1 << step)
    return T.Bind(value)
