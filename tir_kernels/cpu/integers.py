"""The register tiles for integer weights: integer dot products, scaled once a group.

Rows are rounded to 16 bits, two to a 32-bit lane. For weights of up to 6 bits, on x86 or with Arm's
dot products, they are rounded to 8 bits, four to a lane, which doubles the rate.
"""

from typing import NamedTuple

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.cpu.archs import level_of
from tir_kernels.cpu.inputs import START, STEP, SUM, ToIntegers
from tir_kernels.cpu.vectors import cast, lanes, prefetch_weights, reinterpret
from tir_kernels.formats.codes import Codes
from tir_kernels.formats.grouped import GroupedIntegers
from tir_kernels.formats.plain import PANEL

MAX_UNROLLED_SUMS = 8  # with more, LLVM interleaves the steps and runs out of registers


class Instructions(NamedTuple):
    lanes: int  # of 32 bits, in a vector
    dot_words: str  # adds the products of pairs of 16 bits
    dot_bytes: str
    look_up: str  # bytes, in a table of 16


X86 = {
    "x86-64-v2": Instructions(4, "sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128", "ssse3.pshuf.b.128"),
    "x86-64-v3": Instructions(8, "avx2.pmadd.wd", "avx2.pmadd.ub.sw", "avx2.pshuf.b"),
    "x86-64-v4": Instructions(
        16, "avx512.pmaddw.d.512", "avx512.pmaddubs.w.512", "avx512.pshuf.b.512"
    ),
}


@T.meta_class
class WordTile:
    """acc[row, part] += x[row] · weight[panel + part], as `multiply_tile` does for floats."""

    per_lane = 2  # inputs in 32 bits
    sum_bits = 32

    def __init__(
        self, matrix: GroupedIntegers, arch: str, x: Buffer, numbers: Buffer, weight: Buffer
    ) -> None:
        self.matrix = matrix
        self.x = x
        self.numbers = numbers
        self.weight = weight
        self.level = level_of(arch)
        self.count = X86[self.level].lanes if self.level in X86 else 4
        self.vectors = PANEL // self.count
        self.sum_lanes = self.count * 32 // self.sum_bits

    @staticmethod
    def rounding(matrix: GroupedIntegers) -> ToIntegers:
        return ToIntegers(bits=16)

    def _x86(self, name: str, bits: int, a: Expr, b: Expr) -> Expr:
        count = 32 * self.count // bits
        operands = (T.reinterpret(f"int{bits}x{count}", vector) for vector in (a, b))
        return T.call_llvm_pure_intrin(f"int{2 * bits}x{count // 2}", f"llvm.x86.{name}", *operands)

    def _dot(self, weights: Expr, inputs: Expr) -> Expr:
        if self.level in X86:
            return self._x86(X86[self.level].dot_words, 16, weights, inputs)
        # NEON multiplies into wider lanes, and then adds their pairs.
        left, right = (cast(T.reinterpret("int16x8", v), "int32") for v in (weights, inputs))
        products = T.Bind(left * right)
        halves = (T.Shuffle([products], list(range(first, first + 4))) for first in (0, 4))
        return T.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.addp", *halves)

    def _add_products(self, sums: Expr, weights: Expr, inputs: Expr) -> Expr:
        return sums + self._dot(weights, inputs)

    def _words(self, panel: Expr, block: Expr, unit: Expr, vector: Expr) -> Expr:
        return self.weight[panel, block, lanes(unit + 2 * vector * self.count, 2 * self.count)]

    def _weights(self, panel: Expr, block: Expr, word: Expr, field: Expr, vector: Expr) -> Expr:
        """A lane for each channel."""
        bits = self.matrix.bits
        units = reinterpret(self._words(panel, block, 2 * word * PANEL, vector), "int16")
        return units << T.int16(16 - bits - bits * field) >> T.int16(16 - bits)

    def _first_sums(self, row: Expr, group: Expr) -> Expr:
        return T.broadcast(T.int32(0), self.count)

    def _total(self, sums: Expr) -> Expr:
        return sums

    def _widened(self, panel: Expr, block: Expr, unit: Expr, vector: Expr) -> Expr:
        """The channels' scales or offsets."""
        units = self.weight[panel, block, lanes(unit + vector * self.count, self.count)]
        if self.matrix.scale_dtype == "float16":
            return cast(reinterpret(units, "float16"), "float32")
        return reinterpret(cast(units, "uint32") << T.uint32(16), "float32")

    def _inputs(self, row: Expr, start: Expr) -> Expr:
        lane = T.reinterpret("int32", self.x[row, lanes(start, self.per_lane)])
        return T.Bind(T.broadcast(lane, self.count))

    @T.inline
    def _step(self, sums: Buffer, first_row: Expr, height: Expr, place: tuple[Expr, ...]) -> None:
        panel, block, word, field = T.meta_var(place)
        matrix, whole = T.meta_var((self.matrix, lanes(0, self.count)))
        rows, columns = T.meta_var([int(extent) for extent in sums.ty.shape][:2])
        weights = T.alloc_local((columns, self.count), "int32")
        for i in T.unroll(columns):
            weights[i, whole] = T.reinterpret(
                f"int32x{self.count}",
                self._weights(panel + i // self.vectors, block, word, field, i % self.vectors),
            )
        start: T.let = block * matrix.block_inputs + 2 * matrix.fields * word
        for row in T.unroll(rows):
            if row < height:
                inputs = T.meta_var(self._inputs(first_row + row, start + self.per_lane * field))
                for i in T.unroll(columns):
                    own = T.meta_var((row, i, lanes(0, self.sum_lanes)))
                    sums[own] = self._add_products(sums[own], weights[i, whole], inputs)

    @T.inline
    def _scale(
        self, acc: Buffer, sums: Buffer, first_row: Expr, height: Expr, place: tuple[Expr, ...]
    ) -> None:
        panel, block, group = T.meta_var(place)
        matrix, vectors, numbers = T.meta_var((self.matrix, self.vectors, self.numbers))
        rows, columns = T.meta_var([int(extent) for extent in sums.ty.shape][:2])
        for i in T.unroll(columns):
            part, vector = T.meta_var((i // vectors, i % vectors))
            channels = T.meta_var(lanes(vector * self.count, self.count))
            scale_unit = T.meta_var(matrix.scale_unit(0, group * matrix.group))
            offset_unit = T.meta_var(matrix.offset_unit(0, group * matrix.group))
            scales: T.let = self._widened(panel + part, block, scale_unit, vector)
            for row in T.unroll(rows):
                if row < height:
                    total: T.let = self._total(sums[row, i, lanes(0, self.sum_lanes)])
                    step: T.let = numbers[first_row + row, group, STEP]
                    acc[row, part, channels] += cast(total, "float32") * step * scales
                    if matrix.has_offsets:
                        offsets: T.let = self._widened(panel + part, block, offset_unit, vector)
                        acc[row, part, channels] += numbers[first_row + row, group, SUM] * offsets

    @T.inline
    def multiply(self, acc: Buffer, first_row: Expr, height: Expr, panel: Expr) -> None:
        matrix, vectors = T.meta_var((self.matrix, self.vectors))
        rows, columns = T.meta_var((int(acc.ty.shape[0]), int(acc.ty.shape[1]) * vectors))
        groups = T.meta_var(matrix.block_inputs // matrix.group)  # in a block
        words = T.meta_var(matrix.group // 2 // matrix.fields)  # of a channel in a group
        word_units = T.meta_var(matrix.block_units // words // groups)  # with a share of the scales
        fields = T.meta_var(2 * matrix.fields // self.per_lane)
        for block, own in T.grid(matrix.num_blocks, groups):
            group: T.let = block * groups + own
            sums = T.alloc_local((rows, columns, self.sum_lanes), f"int{self.sum_bits}")
            for row in T.unroll(rows):
                if row < height:
                    for i in T.unroll(columns):
                        sums[row, i, lanes(0, self.sum_lanes)] = self._first_sums(
                            first_row + row, group
                        )
            for turn in range(words):
                word: T.let = own * words + turn
                unit: T.let = block * matrix.block_units + word * word_units
                for part in T.unroll(columns // vectors):
                    prefetch_weights(self.weight, panel + part, unit, columns // vectors)
                if height * columns <= MAX_UNROLLED_SUMS:
                    for field in T.unroll(fields):
                        self._step(sums, first_row, height, (panel, block, word, field))
                else:
                    for field in range(fields):
                        self._step(sums, first_row, height, (panel, block, word, field))
            self._scale(acc, sums, first_row, height, (panel, block, group))


@T.meta_class
class ByteTile(WordTile):
    """`pmaddubsw` wants the weights unsigned, so they are raised by the format's `center`.

    The sums have 16 bits, and start at minus what that adds. They wrap around on the way, and a
    group's true sum fits: 16 products of 127 × 16, or 8 of 127 × 32.
    """

    per_lane = 4
    sum_bits = 16

    @staticmethod
    def rounding(matrix: GroupedIntegers) -> ToIntegers:
        return ToIntegers(bits=8, group=matrix.group, center=matrix.center, sum_bits=16)

    def _dot(self, weights: Expr, inputs: Expr) -> Expr:
        return self._x86(X86[self.level].dot_bytes, 8, weights, inputs)

    def _weights(self, panel: Expr, block: Expr, word: Expr, field: Expr, vector: Expr) -> Expr:
        matrix = self.matrix
        units = self._words(panel, block, 2 * word * PANEL, vector)
        if not isinstance(matrix, Codes):
            return (units ^ T.uint16(0x8888)) >> T.uint16(4 * field) & T.uint16(0x0F0F)
        codes = units >> T.uint16(4 * field) & T.uint16(0x0F0F)
        if matrix.table:
            return self._look_up([level + matrix.center for level in matrix.table], codes)
        bit = (2 * word + field) * matrix.high_bits
        high = self._words(panel, block, matrix.high_units + bit // 8 * 2 * PANEL, vector)
        mask = T.uint16(0x1010 * (2**matrix.high_bits - 1))
        return codes | high >> T.uint16(bit % 8) << T.uint16(4) & mask

    def _look_up(self, table: list[int], codes: Expr) -> Expr:
        count = 4 * self.count
        entries = T.Shuffle([T.int8(entry) for entry in table * (count // 16)], list(range(count)))
        name = f"x86.{X86[self.level].look_up}" if self.level in X86 else "aarch64.neon.tbl1"
        indices = T.reinterpret(f"int8x{count}", codes)
        return T.call_llvm_pure_intrin(f"int8x{count}", f"llvm.{name}", entries, indices)

    def _first_sums(self, row: Expr, group: Expr) -> Expr:
        start = T.reinterpret("int32", self.numbers[row, group, START])
        return T.reinterpret(f"int{self.sum_bits}x{self.sum_lanes}", T.broadcast(start, self.count))

    def _total(self, sums: Expr) -> Expr:
        ones = T.broadcast(T.int16(1), self.sum_lanes)
        return self._x86(X86[self.level].dot_words, 16, sums, ones)


def _vnni(name: str, bits: int, sums: Expr, weights: Expr, inputs: Expr) -> Expr:
    """Adds the products in each lane to its sum. LLVM has the same names for AVX-VNNI."""
    width = 32 * sums.ty.dtype.lanes
    operands = (T.reinterpret(f"int{bits}x{width // bits}", vector) for vector in (weights, inputs))
    intrinsic = f"llvm.x86.avx512.{name}.{width}"
    return T.call_llvm_pure_intrin(str(sums.ty.dtype), intrinsic, sums, *operands)


@T.meta_class
class VnniWordTile(WordTile):
    def _add_products(self, sums: Expr, weights: Expr, inputs: Expr) -> Expr:
        return _vnni("vpdpwssd", 16, sums, weights, inputs)


@T.meta_class
class VnniByteTile(ByteTile):
    """`vpdpbusd` wants unsigned weights too, but its sums have 32 bits."""

    sum_bits = 32

    @staticmethod
    def rounding(matrix: GroupedIntegers) -> ToIntegers:
        return ToIntegers(bits=8, group=matrix.group, center=matrix.center)

    def _add_products(self, sums: Expr, weights: Expr, inputs: Expr) -> Expr:
        return _vnni("vpdpbusd", 8, sums, weights, inputs)

    def _total(self, sums: Expr) -> Expr:
        return sums


@T.meta_class
class NeonByteTile(VnniByteTile):
    """`sdot` takes signed weights, and the raised ones are below 128."""

    def _add_products(self, sums: Expr, weights: Expr, inputs: Expr) -> Expr:
        operands = (T.reinterpret("int8x16", vector) for vector in (weights, inputs))
        return T.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", sums, *operands)
