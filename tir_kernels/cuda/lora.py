"""LoRA's two products on the tensor cores, for factors that are stored in rows.

Once a step, the tokens are sorted into *items* of up to 16 that share a slot, so that an adapter is
read once for all of them. The result is an update that the layer's own GEMM adds to its sums.

A lane takes adjacent values of both operands. That is not the order in which `mma` numbers them,
but a dot product is the same in any order.
"""

import itertools
import math

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda import ptx
from tir_kernels.cuda.ptx import CHUNK
from tir_kernels.lora import MAX_SLOTS, RANK_STEP, LowRank

ITEM_TOKENS = 16
SLOT = ITEM_TOKENS  # the field after an item's tokens. Missing ones are negative
SORTING_THREADS = 1024

SHRINK_WARPS = 8
SPLIT_INPUTS = 1024  # that one block of `shrink` takes
GROUP = 4 * CHUNK  # inputs or outputs that a warp takes at a time
EXPAND_WARPS = 4
GROUPS_IN_FLIGHT = 4
BLOCK_OUTPUTS = EXPAND_WARPS * GROUPS_IN_FLIGHT * GROUP
MAX_PREFETCHING_TOKENS = 256  # with more, many items would ask for the same factors

Words = list[list[Expr]]


def is_aligned(shape: LowRank) -> bool:
    """Whether these kernels can take it."""
    return not any(size % CHUNK for size in (shape.in_features, *shape.widths))


def max_items(num_tokens: Expr, num_slots: Expr) -> Expr:
    """Tokens with no adapter have items too."""
    return num_tokens // ITEM_TOKENS + T.min(num_slots + 1, num_tokens)


def num_splits(shape: LowRank) -> int:
    return math.ceil(shape.in_features / SPLIT_INPUTS)


def sort_tokens() -> PrimFunc:
    """The order within a slot is a matter of chance, and no result depends on it."""

    @T.prim_func
    def sort_tokens(slots_: T.handle, num_slots: T.int64, items_: T.handle) -> None:
        tokens, num_items = T.int64(), T.int64()
        slots = T.match_buffer(slots_, (tokens,), "int32")
        items = T.match_buffer(items_, (num_items, ITEM_TOKENS + 1), "int32")
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([SORTING_THREADS])
        places = T.alloc_shared((MAX_SLOTS + 1,), "int32")  # counts at first
        for slot in range(thread, T.int32(num_slots) + 1, SORTING_THREADS):
            places[slot] = 0
        for i in range(thread, T.int32(num_items) * (ITEM_TOKENS + 1), SORTING_THREADS):
            items[i // (ITEM_TOKENS + 1), i % (ITEM_TOKENS + 1)] = -1
        T.cuda.cta_sync()
        for token in range(thread, T.int32(tokens), SORTING_THREADS):
            T.ptx["red.shared.add.s32"](places.ptr_to([slots[token] + 1]), 1)
        T.cuda.cta_sync()
        if thread == 0:
            start: T.int32 = 0
            for slot in range(T.int32(num_slots) + 1):
                count: T.int32 = places[slot]
                places[slot] = start
                start += T.ceildiv(count, ITEM_TOKENS) * ITEM_TOKENS
        T.cuda.cta_sync()
        for token in range(thread, T.int32(tokens), SORTING_THREADS):
            counter = T.meta_var(places.ptr_to([slots[token] + 1]))
            place = T.meta_var(ptx.compute("atom.shared.add.s32", "int32", counter, 1))
            items[place // ITEM_TOKENS, place % ITEM_TOKENS] = token
            if place % ITEM_TOKENS == 0:
                items[place // ITEM_TOKENS, SLOT] = slots[token]

    return sort_tokens


@T.meta_class
class Item:
    """As a lane sees it. It can be read at once: a kernel that waited for it has come between."""

    def __init__(self, items: Buffer, number: Expr, lane: Expr) -> None:
        self.line, self.quad = lane // 4, lane % 4
        self.slot = T.Bind(T.int64(items[number, SLOT]))
        own = [T.Bind(items[number, self.line + 8 * half]) for half in range(2)]
        self.exists = [token >= 0 for token in own]
        # Loads that need no branch are all in flight together, so a missing token reads the first.
        self.tokens = [T.Bind(T.int64(T.Select(t >= 0, t, items[number, 0]))) for t in own]


def _new_sums(count: int) -> list[list[Expr]]:
    sums = T.alloc_local((count, 4), "float32")
    for place in itertools.product(range(count), range(4)):
        T.buffer_store(sums, T.float32(0), list(place))
    return [[sums[tile, i] for i in range(4)] for tile in range(count)]


def shrink(shape: LowRank) -> PrimFunc:
    """x · downᵀ as `[tokens, splits, inner_width]`. A block takes an item, 16 ranks and a split."""
    depth = shape.in_features
    splits = num_splits(shape)
    rank_tiles = shape.inner_width // RANK_STEP
    turns = math.ceil(min(depth, SPLIT_INPUTS) / GROUP / SHRINK_WARPS)

    def load(item: Item, x: Buffer, adapters: Buffer, down: Expr, i: Expr) -> tuple[Words, Words]:
        """A chunk of a lane's two tokens, and of its two ranks."""
        ranks = (down + (item.line + 8 * half) * depth + i for half in range(2))
        return (
            [ptx.load("global", x.ptr_to([token, i]), 4) for token in item.tokens],
            [ptx.load("global", adapters.ptr_to([item.slot, start]), 4) for start in ranks],
        )

    def multiply(
        item: Item, x: Buffer, adapters: Buffer, down: Expr, first: Expr
    ) -> list[list[Expr]]:
        sums = _new_sums(2)
        starts = [first + turn * SHRINK_WARPS * GROUP + item.quad * CHUNK for turn in range(turns)]
        loaded = [load(item, x, adapters, down, T.min(i, depth - CHUNK)) for i in starts]
        for i, (inputs, factors) in zip(starts, loaded, strict=True):
            for (own, words), j in itertools.product(zip(sums, factors, strict=True), (0, 2)):
                left = [half[j + k] for k in range(2) for half in inputs]
                right = [T.Select(i < depth, word, T.uint32(0)) for word in words[j : j + 2]]
                T.evaluate(ptx.mma(shape.dtype, own, left, right))
        return sums

    def spill(item: Item, sums: list[list[Expr]], results: Buffer, warp: Expr) -> None:
        for tile, i in itertools.product(range(2), range(4)):
            place = [warp, item.line + i // 2 * 8, 8 * tile + 2 * item.quad + i % 2]
            T.buffer_store(results, sums[tile][i], place)

    @T.prim_func
    def shrink(
        x_: T.handle, items_: T.handle, adapters_: T.handle, start: T.int64, inner_: T.handle
    ) -> None:
        tokens, num_items, slots, elements = T.int64(), T.int64(), T.int64(), T.int64()
        x = T.match_buffer(x_, (tokens, depth), shape.dtype)
        items = T.match_buffer(items_, (num_items, ITEM_TOKENS + 1), "int32")
        adapters = T.match_buffer(adapters_, (slots, elements), shape.dtype)
        inner = T.match_buffer(inner_, (tokens, splits, shape.inner_width), "float32")
        T.device_entry()
        T.attr({ptx.PLACES_OWN_WAIT: 1})
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 2})  # registers for the loads in flight
        block = T.cta_id([T.int32(num_items) * rank_tiles * splits])
        thread = T.thread_id([32 * SHRINK_WARPS])
        number, split = T.meta_var((block // (rank_tiles * splits), block % splits))
        first_rank = T.meta_var(block // splits % rank_tiles * RANK_STEP)
        results = T.alloc_shared((SHRINK_WARPS, ITEM_TOKENS, RANK_STEP), "float32")
        ptx.let_next_kernel_start()
        item = Item(items, number, thread % 32)
        down: T.let = start + first_rank * depth
        first: T.let = split * SPLIT_INPUTS
        if item.slot >= 0 and thread < RANK_STEP:
            row = T.meta_var(adapters.ptr_to([item.slot, down + thread * depth + first]))
            ptx.prefetch(row, 2 * T.min(depth - first, SPLIT_INPUTS))
        if item.slot >= 0 or block == 0:  # so that the kernels before have ended when this has
            ptx.wait_for_earlier_kernels()
        if item.slot >= 0:
            sums = T.meta_var(multiply(item, x, adapters, down, first + thread // 32 * GROUP))
            spill(item, sums, results, thread // 32)
            T.cuda.cta_sync()
            token: T.let = items[number, thread // RANK_STEP]
            total: T.float32 = 0.0
            for warp in T.unroll(SHRINK_WARPS):
                total += results[warp, thread // RANK_STEP, thread % RANK_STEP]
            if token >= 0:
                inner[T.int64(token), split, first_rank + thread % RANK_STEP] = total

    return shrink


@T.meta_class
class Outputs:
    """The outputs of one block of `expand`, all in one part."""

    def __init__(self, shape: LowRank, number: Expr) -> None:
        self.part, self.first, self.end = 0, number * BLOCK_OUTPUTS, shape.widths[0]
        first_block = 0
        for part in range(1, len(shape.widths)):
            first_block += math.ceil(shape.widths[part - 1] / BLOCK_OUTPUTS)
            start = sum(shape.widths[:part])
            is_reached = number >= first_block
            self.part = T.Select(is_reached, part, self.part)
            own_first = start + (number - first_block) * BLOCK_OUTPUTS
            self.first = T.Select(is_reached, own_first, self.first)
            self.end = T.Select(is_reached, start + shape.widths[part], self.end)
        self.first = T.Bind(self.first)


def expand(shape: LowRank) -> PrimFunc:
    """inner · upᵀ, or zeros where there is no adapter. A block takes an item and some outputs.

    It also brings into L2 the `upcoming` elements after `up`, which the next GEMM's kernels need.
    """
    splits = num_splits(shape)
    rank = shape.rank
    item_blocks = sum(math.ceil(width / BLOCK_OUTPUTS) for width in shape.widths)

    def add_splits(item: Item, inner: Buffer, first_rank: Expr) -> list[Expr]:
        """The left operand of an `mma`."""
        halves = []
        for token in item.tokens:
            addresses = (
                inner.ptr_to([token, s, first_rank + 4 * item.quad]) for s in range(splits)
            )
            parts = [ptx.load("global", address, 4) for address in addresses]
            totals = [sum(T.reinterpret("float32", part[i]) for part in parts) for i in range(4)]
            halves.append([ptx.pack(shape.dtype, *totals[i : i + 2]) for i in (0, 2)])
        return [T.Select(item.slot >= 0, half[i], T.uint32(0)) for i in range(2) for half in halves]

    def multiply(
        item: Item,
        outputs: Outputs,
        inner: Buffer,
        adapters: Buffer,
        up: Expr,
        out: Buffer,
        warp: Expr,
    ) -> None:
        """The four `mma` of a group take its outputs in an order that leaves a lane 8 in a row."""
        firsts = [
            outputs.first + (warp * GROUPS_IN_FLIGHT + i) * GROUP for i in range(GROUPS_IN_FLIGHT)
        ]
        all_sums = [_new_sums(4) for _ in firsts]
        for first_rank in range(0, rank, RANK_STEP):
            factors = []
            for first, tile in itertools.product(firsts, range(4)):
                output = first + item.line // 2 * CHUNK + 2 * tile + item.line % 2
                start = up + T.min(output, outputs.end - 1) * rank + first_rank + 4 * item.quad
                factors.append(ptx.load("global", adapters.ptr_to([T.max(item.slot, 0), start]), 2))
            if first_rank == 0:
                T.evaluate(ptx.wait_for_earlier_kernels())
            left = add_splits(item, inner, outputs.part * rank + first_rank)
            for sums, right in zip(itertools.chain(*all_sums), factors, strict=True):
                T.evaluate(ptx.mma(shape.dtype, sums, left, right))
        for (first, sums), half in itertools.product(zip(firsts, all_sums, strict=True), range(2)):
            pairs = [ptx.pack(shape.dtype, *own[2 * half : 2 * half + 2]) for own in sums]
            token, output = item.tokens[half], first + item.quad * CHUNK
            with T.If(T.And(item.exists[half], output < outputs.end)), T.Then():
                ptx.store("global", out.ptr_to([token, output]), pairs)

    @T.prim_func
    def expand(
        inner_: T.handle,
        items_: T.handle,
        adapters_: T.handle,
        start: T.int64,
        upcoming: T.int64,
        out_: T.handle,
    ) -> None:
        tokens, num_items, slots, elements = T.int64(), T.int64(), T.int64(), T.int64()
        inner = T.match_buffer(inner_, (tokens, splits, shape.inner_width), "float32")
        items = T.match_buffer(items_, (num_items, ITEM_TOKENS + 1), "int32")
        adapters = T.match_buffer(adapters_, (slots, elements), shape.dtype)
        out = T.match_buffer(out_, (tokens, sum(shape.widths)), shape.dtype)
        T.device_entry()
        T.attr({ptx.PLACES_OWN_WAIT: 1})
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 4})
        block = T.cta_id([T.int32(num_items) * item_blocks])
        thread = T.thread_id([32 * EXPAND_WARPS])
        ptx.let_next_kernel_start()
        item = Item(items, block // item_blocks, thread % 32)
        outputs = Outputs(shape, block % item_blocks)
        if items[block // item_blocks, 0] >= 0:
            multiply(item, outputs, inner, adapters, start, out, thread // 32)
        if thread == 0 and item.slot >= 0 and tokens <= MAX_PREFETCHING_TOKENS:
            share: T.let = upcoming // (item_blocks * CHUNK) * CHUNK
            first: T.let = start + rank * sum(shape.widths) + block % item_blocks * share
            if share > 0:
                ptx.prefetch(adapters.ptr_to([item.slot, first]), T.int32(2 * share))

    return expand
