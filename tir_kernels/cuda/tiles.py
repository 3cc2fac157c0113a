"""The pieces that the CUDA attention kernels are built from."""

import math

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr

from tir_kernels.layout import RUN, AttentionSpec
from tir_kernels.plan import NO_MAXIMUM, Item
from tir_kernels.tuning import Tile

WARP_ROWS = 16  # the height of an mma
CHUNK = 8  # 16-bit elements in a 16-byte access
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}

COPY = "cp.async.cg.shared.global.L2::128B"
LOAD_MATRIX = "ldmatrix.sync.aligned.m8n8.x4.shared.b16"
LOAD_MATRIX_TRANSPOSED = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"


def exp2(x: Expr) -> Expr:
    result = T.alloc_local((1,), "float32")
    T.evaluate(T.ptx["ex2.approx.ftz.f32"](result[0], x))
    return result[0]


def pack(dtype: str, low: Expr, high: Expr) -> Expr:
    """Rounds two floats into one register."""
    result = T.alloc_local((1,), "uint32")
    T.evaluate(T.ptx[f"cvt.rn.{PTX_TYPES[dtype]}x2.f32"](result[0], high, low))
    return result[0]


def reciprocal(total: Expr) -> Expr:
    """A padding row has no keys, and comes out as zeros."""
    return T.Select(total == 0.0, T.float32(0), T.cuda.fdividef(T.float32(1), total))


def _mma(
    dtype: str, acc: Buffer, index: Expr, a: Buffer, a_index: Expr, b: Buffer, half: Expr
) -> Expr:
    kind = PTX_TYPES[dtype]
    sums = [acc[index, i] for i in range(4)]
    operands = [a[a_index, i] for i in range(4)] + [b[2 * half], b[2 * half + 1]]
    return T.ptx[f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"](
        *sums, *operands, *sums
    )


def _across_quad(value: Expr, step: Expr) -> Expr:
    return T.tvm_warp_shuffle_xor(0xFFFFFFFF, value, step + 1, 32, 32)


@T.meta_class
class Pipeline:
    """Streams an item's keys and values from their pages into shared memory, stages ahead of use.

    Each run of a tile has its own threads, so a thread needs one page number per tile. It reads
    that a tile early, which keeps the table's latency away from the copies.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        tile: Tile,
        pool: T.SMEMPool,
        item: Item,
        kv_head: Expr,
        thread: Expr,
        cache: Buffer,
        layer: Expr,
        tables: Buffer,
    ) -> None:
        self.layout, self.tile, self.item, self.kv_head = spec.layout, tile, item, kv_head
        self.cache, self.layer, self.tables = cache, layer, tables
        self.run_threads = 32 * tile.warps * RUN // tile.keys
        self.run, self.member = thread // self.run_threads, thread % self.run_threads
        self.num_tiles = T.ceildiv(item.key_end - item.key_start, tile.keys)
        # The padding keeps ldmatrix free of bank conflicts.
        shape = (tile.stages, tile.keys, spec.head_dim + CHUNK)
        self.keys = pool.alloc(shape, spec.layout.dtype, align=128)
        self.values = pool.alloc(shape, spec.layout.dtype, align=128)
        self.next_block = T.alloc_local((1,), "int32")

    def first_key(self, index: Expr) -> Expr:
        return self.item.key_start + index * self.tile.keys

    @T.inline
    def _look_up(self, index: Expr) -> None:
        first: T.let = self.first_key(index) + self.run * RUN
        self.next_block[0] = 0
        if first < self.item.key_end:
            self.next_block[0] = self.tables[self.item.seq, first // self.layout.block_size]

    @T.inline
    def _fetch(self, index: Expr) -> None:
        layout, chunks = T.meta_var((self.layout, self.layout.head_dim // CHUNK))
        if index < self.num_tiles:
            first: T.let = self.first_key(index) + self.run * RUN
            block: T.let = T.int64(self.next_block[0])  # 64 bits: caches pass 2^31 elements
            for step in T.unroll(math.ceil(RUN * chunks / self.run_threads)):
                chunk = T.meta_var(step * self.run_threads + self.member)
                key, dim = T.meta_var((chunk // chunks, chunk % chunks * CHUNK))
                if chunk < RUN * chunks:
                    # Dead slots arrive as zeros: they may hold NaN, and 0 × NaN is NaN.
                    size: T.let = T.uint32(T.Select(first + key < self.item.key_end, 16, 0))
                    place = T.meta_var([index % self.tile.stages, self.run * RUN + key, dim])
                    where = T.meta_var((self.kv_head, first % layout.block_size + key, dim))
                    T.ptx[COPY](
                        self.keys.ptr_to(place),
                        self.cache.ptr_to([self.layer, block, layout.key_index(*where)]),
                        16,
                        size,
                    )
                    T.ptx[COPY](
                        self.values.ptr_to(place),
                        self.cache.ptr_to([self.layer, block, layout.value_index(*where)]),
                        16,
                        size,
                    )
            self._look_up(index + 1)
        T.ptx.cp.async_.commit_group()

    @T.inline
    def start(self) -> None:
        self._look_up(0)
        for index in range(self.tile.stages - 1):
            self._fetch(index)

    @T.inline
    def advance(self, index: Expr) -> None:
        """Waits for tile `index`, and refills the stage that the tile before it left."""
        T.ptx.cp.async_.wait_group(self.tile.stages - 2)
        T.cuda.cta_sync()
        self._fetch(index + self.tile.stages - 1)


@T.meta_class
class WarpSoftmax:
    """One warp's online softmax over 16 rows, `runs` runs of keys at a time.

    As mma lays them out, a lane holds rows `lane // 4` and 8 more, and of each 8 columns the two
    from `lane % 4 * 2`.
    """

    def __init__(self, spec: AttentionSpec, runs: int, lane: Expr) -> None:
        self.spec, self.runs, self.lane = spec, runs, lane
        self.dtype, self.steps = spec.layout.dtype, spec.head_dim // 16
        self.queries = T.alloc_local((self.steps, 4), "uint32")
        self.scores = T.alloc_local((2 * runs, 4), "float32")
        self.weights = T.alloc_local((runs, 4), "uint32")
        self.fragment = T.alloc_local((4,), "uint32")
        self.values = T.alloc_local((2 * self.steps, 4), "float32")
        self.maximum = T.alloc_local((2,), "float32")
        self.total = T.alloc_local((2,), "float32")
        self.visible_start, self.visible_end = (T.alloc_local((2,), "int32") for _ in range(2))

    def row(self, half: Expr) -> Expr:
        return half * 8 + self.lane // 4

    def column(self, group: Expr) -> Expr:
        return group * 8 + self.lane % 4 * 2

    def _hides(self, key: Expr, half: Expr) -> Expr:
        is_late = key >= self.visible_end[half]
        return T.Or(is_late, key < self.visible_start[half]) if self.spec.window else is_late

    @T.inline
    def start(self, q: Buffer, item: Item, kv_head: Expr, first_row: Expr) -> None:
        for half in T.unroll(2):
            # Rows past the end repeat the last one, and are never stored.
            row: T.let = T.min(first_row + self.row(half), item.num_queries * self.spec.group - 1)
            token, first = T.meta_var(item.locate_row(self.spec, kv_head, row))
            for group in T.unroll(2 * self.steps):
                T.ptx["ld.global.b32"](
                    self.queries[group // 2, group % 2 * 2 + half],
                    q.ptr_to([token, first + self.column(group)]),
                )
                self.values[group, 2 * half] = 0.0
                self.values[group, 2 * half + 1] = 0.0
            self.maximum[half] = NO_MAXIMUM
            self.total[half] = 0.0
            self.visible_end[half] = item.visible_end(row // self.spec.group)
            if self.spec.window is not None:
                self.visible_start[half] = item.visible_start(
                    self.spec.window, row // self.spec.group
                )

    @T.inline
    def score(self, keys: Buffer, stage: Expr, offset: Expr) -> None:
        for i in T.unroll(8 * self.runs):
            self.scores[i // 4, i % 4] = 0.0
        for step in T.unroll(self.steps):
            for run in T.unroll(self.runs):
                key = T.meta_var(offset + run * RUN + self.lane // 16 * 8 + self.lane % 8)
                source = T.meta_var(keys.ptr_to([stage, key, step * 16 + self.lane // 8 % 2 * 8]))
                T.ptx[LOAD_MATRIX](*[self.fragment[i] for i in range(4)], source)
                for half in T.unroll(2):
                    _mma(
                        self.dtype,
                        self.scores,
                        2 * run + half,
                        self.queries,
                        step,
                        self.fragment,
                        half,
                    )

    @T.inline
    def mask(self, first_key: Expr) -> None:
        for group in T.unroll(2 * self.runs):
            for i in T.unroll(4):
                if self._hides(first_key + self.column(group) + i % 2, i // 2):
                    self.scores[group, i] = -T.infinity("float32")

    @T.inline
    def softmax(self) -> None:
        scale = T.meta_var(self.spec.score_scale)
        for half in T.unroll(2):
            peak: T.float32 = self.scores[0, 2 * half]
            for i in T.unroll(1, 4 * self.runs):
                peak = T.max(peak, self.scores[i // 2, 2 * half + i % 2])
            for step in T.unroll(2):
                peak = T.max(peak, _across_quad(peak, step))
            peak = T.max(peak * scale, self.maximum[half])
            decay: T.float32 = exp2(self.maximum[half] - peak)
            self.maximum[half] = peak
            self.total[half] *= decay
            for i in T.unroll(4 * self.steps):
                self.values[i // 2, 2 * half + i % 2] *= decay
            for group in T.unroll(2 * self.runs):
                low: T.float32 = exp2(self.scores[group, 2 * half] * scale - peak)
                high: T.float32 = exp2(self.scores[group, 2 * half + 1] * scale - peak)
                self.total[half] += low + high
                self.weights[group // 2, group % 2 * 2 + half] = pack(self.dtype, low, high)

    @T.inline
    def accumulate(self, values: Buffer, stage: Expr, offset: Expr) -> None:
        for run in T.unroll(self.runs):
            for step in T.unroll(self.steps):
                source = T.meta_var(
                    values.ptr_to(
                        [
                            stage,
                            offset + run * RUN + self.lane % 16,
                            step * 16 + self.lane // 16 * 8,
                        ]
                    )
                )
                T.ptx[LOAD_MATRIX_TRANSPOSED](*[self.fragment[i] for i in range(4)], source)
                for half in T.unroll(2):
                    _mma(
                        self.dtype,
                        self.values,
                        2 * step + half,
                        self.weights,
                        run,
                        self.fragment,
                        half,
                    )

    @T.inline
    def finish(self) -> None:
        """Until here each lane summed only the weights of its own columns."""
        for half in T.unroll(2):
            for step in T.unroll(2):
                self.total[half] += _across_quad(self.total[half], step)
