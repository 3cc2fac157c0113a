"""GEMMs for many rows on sm_90a, with `wgmma` and TMA.

Weights are the tall operand, in fragments of 64 channels, and a tile's tokens are the other. That
operand may come from registers, so quantized weights are widened on their way. 16-bit and FP8
weights go straight from shared memory to the tensor cores.

A block stays on its multiprocessor and takes one task after another. One thread streams the
weights and another the inputs, so the weights need not wait for the kernels before this one.
"""

import math
from collections.abc import Sequence

from tvm.script import tirx as T
from tvm.tirx import Expr, PrimFunc

from tir_kernels.cuda import hopper, ptx
from tir_kernels.cuda.hopper import COLUMNS, WARPGROUP, Boxes, Ring
from tir_kernels.cuda.hopper_epilogues import Results
from tir_kernels.cuda.hopper_tasks import ManyRowGemm, Task, Tasks
from tir_kernels.cuda.unpack import Row
from tir_kernels.formats.grouped import GROUP, CudaIntegers
from tir_kernels.knobs import FRAGMENT, WIDENED_DEPTH, WgmmaTile
from tir_kernels.signature import with_optional

STEP_UNITS = 16  # of K, in one `wgmma`
READ_ONCE_TILES = 2  # with no more tiles of rows, the weights are not worth keeping in L2


def weight_boxes(gemm: ManyRowGemm, tile: WgmmaTile) -> Boxes:
    """For a gate, 8 gates alternate with their 8 ups, so that a thread's sums have both."""
    matrix = gemm.matrix
    length = math.prod(matrix.shape[1:])
    _, units = tile.weights_shape(matrix)
    is_swizzled = not tile.widens(matrix)
    if gemm.is_gated:
        return Boxes(
            extents=(length, 8, 2, gemm.out_width // 8),
            strides=(length, gemm.out_width * length, 8 * length),
            box=(units, 8, 2, tile.channels // 16),
            is_swizzled=is_swizzled,
        )
    return Boxes(
        extents=(length, matrix.out_features),
        strides=(length,),
        box=(units, tile.channels),
        is_swizzled=is_swizzled,
    )


def input_boxes(gemm: ManyRowGemm, tile: WgmmaTile, rows: Expr, height: Expr) -> Boxes:
    bytes_each = 1 if gemm.is_float8 else 2
    return Boxes(
        extents=(gemm.matrix.in_features * bytes_each // 2, rows),
        strides=(gemm.input_row[0] * bytes_each // 2,),
        box=(COLUMNS, height // tile.cluster),
    )


@T.meta_class
class Streams:
    """The two rings. A step is one stage of weights, and `parts` stages of inputs."""

    def __init__(self, gemm: ManyRowGemm, tile: WgmmaTile, pool: T.SMEMPool) -> None:
        self.gemm = gemm
        self.tile = tile
        self.parts = WIDENED_DEPTH // COLUMNS if tile.widens(gemm.matrix) else 1
        self.num_parts = math.ceil(gemm.matrix.in_features / COLUMNS)
        # A short last step leaves out the parts that are all padding.
        self.whole_steps, self.last_parts = divmod(self.num_parts, self.parts)
        warps = 4 * tile.warpgroups
        self.inputs = Ring(pool, (tile.input_stages, tile.rows, COLUMNS), warps, tile.cluster)
        self.weights = Ring(pool, (tile.weight_stages, *tile.weights_shape(gemm.matrix)), warps, 1)

    def _weights_corner(self, task: Task, step: Expr) -> list[Expr]:
        """In the axes of `weight_boxes`."""
        matrix = self.gemm.matrix
        units = matrix.block_units if isinstance(matrix, CudaIntegers) else COLUMNS
        rows = [0, 0, task.first_out // 8] if self.gemm.is_gated else [task.first_out]
        return [step * units, *rows]

    def _end_part(self, task: Task) -> Expr:
        end = task.end_step * self.parts
        return T.min(end, self.num_parts) if self.last_parts else end

    def end_of_whole_steps(self, task: Task) -> Expr:
        return T.min(task.end_step, self.whole_steps) if self.last_parts else task.end_step

    @T.inline
    def sync_cluster(self) -> None:
        if self.tile.cluster > 1:
            T.cuda.warp_sync()
            T.ptx["barrier.cluster.arrive.aligned"]()
            T.ptx["barrier.cluster.wait.aligned"]()

    @T.inline
    def set_up(self, thread: Expr) -> None:
        if thread == 0:
            self.inputs.set_up()
            self.weights.set_up()
            T.ptx.fence.proxy.async_.shared__cta()
        T.cuda.cta_sync()
        self.sync_cluster()

    @T.inline
    def copy_weights(self, tasks: Tasks, weight_map: Expr) -> None:
        is_read_once = T.meta_var(tasks.row_tiles <= READ_ONCE_TILES)
        policy: T.let = T.Select(
            is_read_once, T.uint64(ptx.EVICT_FIRST), T.uint64(ptx.EVICT_NORMAL)
        )
        rows = T.meta_var(self.tile.weights_shape(self.gemm.matrix)[0])
        for number in tasks.own():
            task = T.meta_var(tasks.locate(number))
            for step in range(task.first_step, task.end_step):
                self.weights.fill(weight_map, self._weights_corner(task, step), rows, 0, policy)
                self.weights.advance()

    @T.inline
    def copy_inputs(self, tasks: Tasks, input_map: Expr) -> None:
        first_row: T.let = tasks.rank * (tasks.height // self.tile.cluster)
        ptx.wait_for_earlier_kernels()
        for number in tasks.own():
            task = T.meta_var(tasks.locate(number))
            for part in range(task.first_step * self.parts, self._end_part(task)):
                corner = T.meta_var([part * COLUMNS, task.first_token + first_row])
                self.inputs.fill(
                    input_map, corner, tasks.height, tasks.rank, T.uint64(ptx.EVICT_NORMAL)
                )
                self.inputs.advance()


@T.meta_class
class Warpgroup:
    """Multiplies its fragments by the tile's tokens, and keeps one batch of `wgmma` in flight."""

    def __init__(self, streams: Streams, thread: Expr) -> None:
        self.streams = streams
        self.gemm = streams.gemm
        self.tile = tile = streams.tile
        self.widens = tile.widens(self.gemm.matrix)
        self.lane = thread % 32
        self.first_channel = T.Bind(
            ptx.of_lane_0(thread // WARPGROUP) * (tile.fragments * FRAGMENT)
        )
        self.own_channel = T.Bind(
            self.first_channel + thread % WARPGROUP // 32 * 16 + self.lane // 4
        )
        self.sums = T.alloc_local((tile.fragments, tile.rows // 2), "float32")

    def _pairs(self, offset: int, group: int) -> list[Expr]:
        """One of each of a group's chunks, for the channel `offset` after the lane's own."""
        assert isinstance(self.gemm.matrix, CudaIntegers)
        weights = self.streams.weights
        index = [weights.stage[0], self.own_channel + offset]
        row = Row(self.gemm.matrix, "shared", weights.data, index)
        return row.across_chunks(group, self.lane % 4)

    def _widened(self, part: int, fragment: int) -> list[list[Expr]]:
        """A lane's four registers for each `wgmma` of a part."""
        operands = []
        for group in range(part * COLUMNS // GROUP, (part + 1) * COLUMNS // GROUP):
            halves = [self._pairs(fragment * FRAGMENT + 8 * half, group) for half in range(2)]
            operands += [[half[chunk + i] for i in range(2) for half in halves] for chunk in (0, 2)]
        return operands

    def _in_shared_memory(self, fragment: int) -> list[list[Expr]]:
        start = self.streams.weights.address(self.first_channel + fragment * FRAGMENT)
        first = hopper.descriptor(start)
        return [[first + T.uint64(unit // ptx.CHUNK)] for unit in range(0, COLUMNS, STEP_UNITS)]

    def _multiply(self, part: int, rows: int, has_sums: Expr) -> None:
        """Starts on the current stage of inputs, and waits for the batch before."""
        kind = ptx.TYPES[self.gemm.matrix.dtype]
        shape = f"m64n{rows}"
        if self.gemm.is_float8:
            name, transposes = f"{shape}k32.f32.e4m3.e4m3", []
        else:
            name, transposes = f"{shape}k16.f32.{kind}.{kind}", [0] if self.widens else [0, 0]
        instruction = T.ptx[f"wgmma.mma_async.sync.aligned.{name}"]
        weights = [
            self._widened(part, fragment) if self.widens else self._in_shared_memory(fragment)
            for fragment in range(self.tile.fragments)
        ]
        inputs = hopper.descriptor(self.streams.inputs.address(0))
        T.evaluate(self.streams.inputs.wait())
        T.evaluate(T.ptx.wgmma.fence.sync.aligned())
        for i in range(COLUMNS // STEP_UNITS):
            tokens = inputs + T.uint64(i * STEP_UNITS // ptx.CHUNK)
            adds = T.bool(True) if i else has_sums
            for fragment, own in enumerate(weights):
                sums = [self.sums[fragment, j] for j in range(rows // 2)]
                T.evaluate(instruction(*sums, *own[i], tokens, adds, 1, 1, *transposes))
        T.evaluate(T.ptx.wgmma.commit_group.sync.aligned())
        T.evaluate(T.ptx.wgmma.wait_group.sync.aligned(1))

    def _free_last(self) -> None:
        self.streams.inputs.free_last(self.lane)
        if not self.widens:
            self.streams.weights.free_last(self.lane)

    def _step(self, rows: int, is_later: Expr, parts: int) -> None:
        streams = self.streams
        T.evaluate(streams.weights.wait())
        for part in range(parts):
            has_sums = T.bool(True) if part else is_later
            self._multiply(part, rows, has_sums)
            with T.If(has_sums), T.Then():
                self._free_last()
            streams.inputs.advance()
        streams.weights.advance()
        if self.widens:
            streams.weights.free_last(self.lane)

    @T.inline
    def _accumulate(self, task: Task, rows: int) -> None:
        streams = T.meta_var(self.streams)
        for step in range(task.first_step, streams.end_of_whole_steps(task)):
            self._step(rows, step > task.first_step, streams.parts)
        # With a batch in flight across the branch, ptxas would serialize every `wgmma`.
        T.ptx.wgmma.wait_group.sync.aligned(0)
        if streams.last_parts > 0:
            if task.end_step > streams.whole_steps:
                self._step(rows, task.first_step < streams.whole_steps, streams.last_parts)
                T.ptx.wgmma.wait_group.sync.aligned(0)
        self._free_last()

    def accumulate(self, task: Task, height: Expr, choices: Sequence[int]) -> None:
        """With the first of these instructions' sizes that holds the tasks' height."""
        rows, *larger = choices
        if not larger:
            self._accumulate(task, rows)
            return
        with T.If(height <= rows):
            with T.Then():
                self._accumulate(task, rows)
            with T.Else():
                self.accumulate(task, height, larger)


@T.inline
def produce(
    streams: Streams, tasks: Tasks, thread: Expr, consumers: int, input_map: Expr, weight_map: Expr
) -> None:
    """For the threads after the consumers: one copies the weights, and one the inputs."""
    if streams.tile.moves_registers(streams.gemm.matrix):
        T.ptx["setmaxnreg.dec.sync.aligned.u32"](hopper.PRODUCER_REGISTERS)
    if thread == consumers:
        streams.copy_weights(tasks, T.address_of(weight_map))
    elif thread == consumers + 32:
        streams.copy_inputs(tasks, T.address_of(input_map))
    streams.sync_cluster()


def hopper_linear(gemm: ManyRowGemm, tile: WgmmaTile, multiprocessors: int) -> PrimFunc:
    """`in_features` must be a multiple of CHUNK, and so must the width of 16-bit results."""
    matrix = gemm.matrix
    consumers = WARPGROUP * tile.warpgroups
    threads = consumers + (WARPGROUP if tile.moves_registers(matrix) else 64)
    x_width, x_dtype = gemm.input_row

    @T.prim_func
    def hopper_linear(
        x_: T.handle,
        x_scales_: T.handle,
        weight_: T.handle,
        bias_: T.handle,
        update_: T.handle,
        out_: T.handle,
    ) -> None:
        rows = T.int64()
        num_splits = T.int64()
        splits = T.meta_var(num_splits if gemm.epilogue == "partial_sums" else None)
        x = T.match_buffer(x_, (rows, x_width), x_dtype)
        x_scales = T.match_buffer(x_scales_, (rows,), "float32")
        weight = T.match_buffer(weight_, matrix.shape, matrix.storage_dtype)
        bias = T.match_buffer(bias_, (matrix.out_features,), "float32")
        update = T.match_buffer(update_, (rows, matrix.out_features), matrix.dtype)
        out = T.match_buffer(out_, gemm.out_shape(rows, splits), gemm.out_dtype)
        input_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        weight_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        tasks = Tasks(gemm, tile, rows, splits, multiprocessors)
        input_boxes(gemm, tile, rows, tasks.height).encode(input_map, x)
        weight_boxes(gemm, tile).encode(weight_map, weight)
        T.device_entry()
        T.attr({ptx.PLACES_OWN_WAIT: 1})
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": tile.blocks})
        if tile.cluster > 1:
            T.cta_id_in_cluster([tile.cluster])
        block = T.cta_id([tasks.num_clusters * tile.cluster])
        thread = T.thread_id([threads])
        tasks.place(block)
        pool = T.SMEMPool()
        streams = Streams(gemm, tile, pool)
        results = Results(gemm, tile, pool, thread, out)
        pool.commit()

        ptx.let_next_kernel_start()
        streams.set_up(thread)
        if thread >= consumers:
            produce(streams, tasks, thread, consumers, input_map, weight_map)
        else:
            if tile.moves_registers(matrix):
                T.ptx["setmaxnreg.inc.sync.aligned.u32"](hopper.consumer_registers(consumers))
            warpgroup = Warpgroup(streams, thread)
            ptx.wait_for_earlier_kernels()
            for number in tasks.own():
                task = T.meta_var(tasks.locate(number))
                results.prepare(task, weight, bias, x_scales)
                warpgroup.accumulate(task, tasks.height, tile.instruction_rows(matrix))
                results.store(task, warpgroup.sums, update)
            streams.sync_cluster()  # a block's barriers must outlast the others' arrivals

    return with_optional(
        hopper_linear, x_scales=gemm.is_float8, bias=gemm.has_bias, update=gemm.has_update
    )
