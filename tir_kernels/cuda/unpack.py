"""Turns quantized weights into pairs of 16-bit floats, in registers.

A *chunk* is 8 adjacent inputs, and so 4 pairs. Its levels take one word at 4 bits, and two at 8.
"""

from dataclasses import dataclass

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda import ptx
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.formats.codes import Codes, CudaFloat4
from tir_kernels.formats.float8 import HALF_FACTOR, CudaFloat8Blocks, CudaFloat8Rows, CudaQuantized
from tir_kernels.formats.grouped import GROUP, CudaIntegers
from tir_kernels.layout import Index

THREADS = 256
AND_XOR = 0x6A  # lop3's table for (a & b) ^ c
SELECT = 0xE4  # and for a where c is set, or else b
SIGN = 0x8000
SIGN_OF_BYTE = 8  # in prmt's selector: copies of a byte's top bit, in place of the byte

# A float whose last place is worth 1, the width of its mantissa, and the bits of -1.
_UNIT_STEP = {"float16": 0x6400, "bfloat16": 0x4300}
_MANTISSA = {"float16": 10, "bfloat16": 7}
_MINUS_ONE = {"float16": 0xBC00, "bfloat16": 0xBF80}
_LARGEST_POWER = {"float16": 0x7800, "bfloat16": 0x7F00}  # of two
_TWO_TO_112 = 0x7780  # in bfloat16


def _keep(word: Expr, mask: int, flipped: Expr) -> Expr:
    return ptx.compute("lop3.b32", "uint32", word, ptx.twice(mask), flipped, AND_XOR)


def _bytes_of_pair(matrix: CudaQuantized, words: list[Expr], pair: Index) -> Expr:
    """Each 8-bit level as a signed 16-bit integer."""
    places = [matrix.locate(0, 2 * pair + i) for i in range(2)]
    low, high = (2 * unit + field for unit, field in places)
    selector = (low + high * 0x100) * 0x11 + SIGN_OF_BYTE * 0x1010
    return ptx.compute("prmt.b32", "uint32", *words, T.uint32(selector))


def _subtract(dtype: str, raised: Expr, zero: Expr) -> Expr:
    return ptx.multiply_add_pairs(dtype, zero, ptx.twice(_MINUS_ONE[dtype]), raised)


def _integers(matrix: CudaIntegers, words: list[Expr], pair: Index) -> Expr:
    """A field goes into the mantissa of a float in which its lowest bit is worth 1, and an exact
    subtraction leaves its value. float16 has room for two nibbles, which can save a shift.
    bfloat16 has room for 7 bits, so at 8 the sign goes into what is subtracted.
    """
    bits = matrix.bits
    sign = 2 ** (bits - 1)
    room = _MANTISSA[matrix.dtype]
    place = 0
    if isinstance(pair, int):
        word, field = divmod(pair, matrix.fields)
        place = field % max(room // bits, 1) * bits
        shifted = T.Bind(words[word] >> T.uint32(field * bits - place))
    elif bits == 8:
        shifted = _bytes_of_pair(matrix, words, pair)
    else:
        shifted = T.Bind(words[0] >> T.uint32(pair * bits))
    base = _UNIT_STEP[matrix.dtype] - (place << room)
    if bits <= room:
        zero = ptx.twice(base | sign << place)
        return _subtract(matrix.dtype, _keep(shifted, (2**bits - 1) << place, zero), zero)
    raised = _keep(shifted, sign - 1, ptx.twice(base))
    return _subtract(matrix.dtype, raised, _keep(shifted, sign, ptx.twice(base)))


def _codes(matrix: Codes, word: Expr, high_word: Expr, chunk: Index, pair: Index) -> Expr:
    """Of 5 or 6 bits. A rotation brings the higher ones next to their nibbles, in every byte."""
    base = _UNIT_STEP[matrix.dtype]
    shift = (2 * chunk + pair % 2) * matrix.high_bits % 8
    # Two pairs share those steps, unless each lane has a pair of its own.
    early, late = (0, pair // 2 * 8) if isinstance(pair, int) else (pair // 2 * 8, 0)
    rotation = T.uint32(early + shift + 28)
    high = ptx.compute("shf.r.wrap.b32", "uint32", high_word, high_word, rotation)
    low = T.Bind(word >> T.uint32(early + pair % 2 * 4))
    codes = ptx.compute("lop3.b32", "uint32", low, high, ptx.twice(0x0F0F), SELECT)
    raised = _keep(codes >> T.uint32(late), 2**matrix.bits - 1, ptx.twice(base))
    return _subtract(matrix.dtype, raised, ptx.twice(base + matrix.center))


def _e2m1(dtype: str, word: Expr, pair: Index) -> Expr:
    """The exponent goes to the low end of the wider one, so a product must make up for its bias.

    Two pairs move together, where they lie far enough apart, unless each lane has its own pair.
    """
    room = _MANTISSA[dtype]
    apart = 2 if dtype == "float16" else 1
    upper = pair | apart if isinstance(pair, int) else pair
    at_top = T.Bind(word << T.uint32(12 - 4 * upper))
    signs = ptx.twice(SIGN | SIGN >> 4 * apart)
    both = ptx.compute("lop3.b32", "uint32", at_top, at_top >> T.uint32(13 - room), signs, SELECT)
    bits = T.Bind(both << T.uint32(4 * (upper - pair)) & ptx.twice(SIGN | 7 << room - 1))
    return ptx.multiply_add_pairs(dtype, bits, ptx.twice(_LARGEST_POWER[dtype]))


def _e4m3(matrix: CudaQuantized, words: list[Expr], pair: Index) -> Expr:
    """As `_e2m1`, but over HALF_FACTOR, which is what float16 gives with no product."""
    shift = _MANTISSA[matrix.dtype] - 3
    shifted = _bytes_of_pair(matrix, words, pair) << T.uint32(shift)
    bits = T.Bind(shifted & ptx.twice(SIGN | 0x7F << shift))
    if matrix.dtype == "float16":
        return bits
    return ptx.multiply_add_pairs(matrix.dtype, bits, ptx.twice(_TWO_TO_112))


@dataclass(frozen=True)
class Row:
    """One channel's blocks, in the last axis of a buffer.

    The weights of `CudaFloat8Rows` come out over `row_scale`.
    """

    matrix: CudaQuantized
    space: str  # shared or global
    units: Buffer
    index: list[Expr]  # in the other axes

    def chunk(self, group: Index, chunk: Index) -> list[Expr]:
        """The pairs of one of a group's four chunks."""
        words = self._level_words(group, chunk, num_chunks=1)
        numbers = self.numbers(group, chunk)
        high = self._high_word(group, chunk)
        return [self._scaled(self._levels(words, high, chunk, i), numbers) for i in range(4)]

    def across_chunks(self, group: int, pair: Expr) -> list[Expr]:
        """One pair of each of a group's chunks, which is what `wgmma` wants of a lane."""
        each = CHUNK // 2 // self.matrix.fields
        words: list[Expr] = []
        for chunk in range(0, 4, 4 // each):
            words += self._level_words(group, chunk, num_chunks=4 // each)
        pairs = []
        for chunk in range(4):
            if chunk % 2 == 0:  # nothing changes more often
                numbers = self.numbers(group, chunk)
                high = self._high_word(group, chunk)
            own = words[chunk * each : (chunk + 1) * each]
            pairs.append(self._scaled(self._levels(own, high, chunk, pair), numbers))
        return pairs

    def _place(self, group: Index, unit: Index) -> list[Expr]:
        """Of a unit in the block that holds the group."""
        return [*self.index, group // 8 * self.matrix.block_units + unit]

    def _level_words(self, group: Index, chunk: Index, num_chunks: int) -> list[Expr]:
        place = self._place(group, (group % 8 * GROUP + chunk * CHUNK) // self.matrix.fields)
        count = num_chunks * CHUNK // 2 // self.matrix.fields
        return ptx.load(self.space, self.units.ptr_to(place), count)

    def _high_word(self, group: Index, chunk: Index) -> Expr | None:
        matrix = self.matrix
        if not (isinstance(matrix, Codes) and matrix.high_bits):
            return None
        word = group % 8 * matrix.high_bits + chunk * matrix.high_bits // 4
        place = self._place(group, matrix.high_units + 2 * word)
        return ptx.load(self.space, self.units.ptr_to(place), 1)[0]

    def numbers(self, group: Index, chunk: Index) -> list[Expr]:
        """The scale and any offset, each in both halves of a register."""
        matrix = self.matrix
        if isinstance(matrix, CudaFloat8Rows):
            return []
        number = group % 8 if matrix.group == GROUP else group % 8 * 2 + chunk // 2
        sections = [matrix.field_units, matrix.offset_units][: 1 + matrix.has_offsets]
        units = [T.Bind(self.units[*self._place(group, start + number)]) for start in sections]
        return [ptx.compute("mov.b32", "uint32", unit, unit) for unit in units]

    def _levels(self, words: list[Expr], high: Expr | None, chunk: Index, pair: Index) -> Expr:
        matrix = self.matrix
        if isinstance(matrix, CudaFloat8Rows | CudaFloat8Blocks):
            return _e4m3(matrix, words, pair)
        if isinstance(matrix, CudaFloat4):
            return _e2m1(matrix.dtype, words[0], pair)
        if isinstance(matrix, Codes):
            return _codes(matrix, words[0], high, chunk, pair)
        return _integers(matrix, words, pair)

    def _scaled(self, levels: Expr, numbers: list[Expr]) -> Expr:
        return ptx.multiply_add_pairs(self.matrix.dtype, levels, *numbers) if numbers else levels


def row_scale(matrix: CudaFloat8Rows, weight: Buffer, channel: Expr) -> Expr:
    return ptx.compute("ld.global.f32", "float32", weight.ptr_to([*matrix.locate_scale(channel)]))


def dequantize(matrix: CudaQuantized) -> PrimFunc:
    """Fills `[channels, padded depth]` for cuBLAS. `x` is there only for its row count."""
    padded_depth = matrix.padded_in_features
    chunks = padded_depth // CHUNK

    def pairs(weight: Buffer, channel: Expr, chunk: Expr) -> list[Expr]:
        rows = weight.view(
            matrix.shape[0], padded_depth // matrix.block_inputs * matrix.block_units
        )
        values = Row(matrix, "global", rows, [channel]).chunk(chunk // 4, chunk % 4)
        if not isinstance(matrix, CudaFloat8Rows):
            return values
        scale = T.Bind(row_scale(matrix, weight, channel) * HALF_FACTOR)
        scales = ptx.pack(matrix.dtype, scale, scale)
        return [ptx.multiply_add_pairs(matrix.dtype, value, scales) for value in values]

    @T.prim_func
    def dequantize(x_: T.handle, weight_: T.handle, out_: T.handle) -> None:
        rows = T.int64()
        x = T.match_buffer(x_, (rows, matrix.in_features), matrix.dtype)  # noqa: F841
        weight = T.match_buffer(weight_, matrix.shape, "uint16")
        out = T.match_buffer(out_, (matrix.out_features, padded_depth), matrix.dtype)
        T.device_entry()
        block = T.cta_id([T.ceildiv(matrix.out_features * chunks, THREADS)])
        thread = T.thread_id([THREADS])
        channel: T.let = (block * THREADS + thread) // chunks
        chunk: T.let = (block * THREADS + thread) % chunks
        if channel < matrix.out_features:
            ptx.store("global", out.ptr_to([channel, chunk * CHUNK]), pairs(weight, channel, chunk))

    return dequantize
