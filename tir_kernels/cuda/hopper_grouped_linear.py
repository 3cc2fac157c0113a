"""The experts' GEMMs on `wgmma`: the many-row GEMM, with a task for each item and tile of channels.

TMA copies whole tiles, which may reach into other experts' pairs and weights. What comes of those
is not stored.
"""

from dataclasses import dataclass, replace

from tvm.script import tirx as T
from tvm.tirx import Buffer, Expr, PrimFunc

from tir_kernels.cuda import hopper, ptx
from tir_kernels.cuda.grouped_linear import GroupedGemm
from tir_kernels.cuda.hopper import WARPGROUP
from tir_kernels.cuda.hopper_epilogues import Results
from tir_kernels.cuda.hopper_linear import (
    READ_ONCE_TILES,
    Streams,
    Warpgroup,
    input_boxes,
    produce,
    weight_boxes,
)
from tir_kernels.cuda.hopper_mxfp4 import PanelStreams, PanelWarpgroup, panel_boxes
from tir_kernels.cuda.hopper_tasks import ManyRowGemm, Task, Tasks, divide
from tir_kernels.cuda.routing import EXPERT, FIRST_PAIR, ITEM_FIELDS, NUM_PAIRS
from tir_kernels.formats import CudaMxfp4
from tir_kernels.knobs import WgmmaTile
from tir_kernels.signature import with_optional


def as_one_gemm(grouped: GroupedGemm) -> ManyRowGemm:
    """With the channels of all the experts."""
    whole = ManyRowGemm(matrix=grouped.matrix, epilogue="store", has_bias=grouped.has_bias)
    if grouped.gating:
        return replace(whole, epilogue="gate", activation=grouped.gating)
    return replace(whole, epilogue="store_float32") if grouped.out_dtype == "float32" else whole


@dataclass(frozen=True, kw_only=True)
class ExpertTask(Task):
    """Its tokens are pairs, and `first_out` counts the results of the experts before its own."""

    expert_first_out: Expr


@T.meta_class
class ExpertTasks(Tasks):
    """An item's tasks follow each other, so its rows and its expert's weights stay in L2."""

    def __init__(
        self, gemm: GroupedGemm, tile: WgmmaTile, items: Buffer, pairs: Expr, multiprocessors: int
    ) -> None:
        self.grouped = gemm
        self.tile = tile
        self.items = items
        self.height = T.int32(tile.rows)
        # Weights are kept in L2 once the mean expert has more pairs than a tile.
        self.row_tiles = T.int32(pairs // (gemm.num_experts * tile.rows)) + READ_ONCE_TILES
        self.channel_tiles = tile.channel_tiles(gemm.expert_matrix)
        self.num_clusters = T.min(
            T.int32(items.ty.shape[0]) * self.channel_tiles,
            multiprocessors * tile.blocks // tile.cluster,
        )

    def read_count(self, num_items: Buffer) -> None:
        self.count = T.Bind(num_items[0] * self.channel_tiles)

    def locate(self, number: Expr) -> ExpertTask:
        tile = self.tile
        item, channel_tile = divide(number, self.channel_tiles)
        outputs = tile.channels // (2 if self.grouped.gating else 1)
        first_pair = T.Bind(self.items[item, FIRST_PAIR])
        first_out = T.Bind(self.items[item, EXPERT] * self.grouped.out_width)
        return ExpertTask(
            first_token=first_pair,
            end_token=T.Bind(first_pair + self.items[item, NUM_PAIRS]),
            expert_first_out=first_out,
            first_out=T.Bind(first_out + (channel_tile * tile.cluster + self.rank) * outputs),
            split=T.int32(0),
            first_step=T.int32(0),
            end_step=T.int32(tile.num_steps(self.grouped.matrix)),
        )


@T.meta_class
class ExpertResults(Results):
    def out_column(self, task: Task, channel: Expr) -> Expr:
        assert isinstance(task, ExpertTask)
        return channel - task.expert_first_out


def hopper_grouped_linear(grouped: GroupedGemm, tile: WgmmaTile, multiprocessors: int) -> PrimFunc:
    """`x` has a row for each pair. `scores` is there only for its row count."""
    gemm = as_one_gemm(grouped)
    matrix = gemm.matrix
    consumers = WARPGROUP * tile.warpgroups
    threads = consumers + (WARPGROUP if tile.moves_registers(matrix) else 64)
    x_width, x_dtype = gemm.input_row
    heights = [tile.rows // 2, *tile.instruction_rows(matrix)]
    boxes, streams_kind, warpgroup_kind = (
        (panel_boxes, PanelStreams, PanelWarpgroup)
        if isinstance(matrix, CudaMxfp4)
        else (weight_boxes, Streams, Warpgroup)
    )

    @T.prim_func
    def hopper_grouped_linear(
        scores_: T.handle,
        items_: T.handle,
        num_items_: T.handle,
        x_: T.handle,
        x_scales_: T.handle,
        weight_: T.handle,
        bias_: T.handle,
        out_: T.handle,
    ) -> None:
        tokens, pairs, item_rows = T.int64(), T.int64(), T.int64()
        scores = T.match_buffer(scores_, (tokens, grouped.num_experts), "float32")  # noqa: F841
        items = T.match_buffer(items_, (item_rows, ITEM_FIELDS), "int32")
        num_items = T.match_buffer(num_items_, (1,), "int32")
        x = T.match_buffer(x_, (pairs, x_width), x_dtype)
        x_scales = T.match_buffer(x_scales_, (pairs,), "float32")
        weight = T.match_buffer(weight_, matrix.shape, matrix.storage_dtype)
        bias = T.match_buffer(bias_, (matrix.out_features,), "float32")
        out = T.match_buffer(out_, (pairs, grouped.out_width), grouped.out_dtype)
        input_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        weight_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        tasks = ExpertTasks(grouped, tile, items, pairs, multiprocessors)
        input_boxes(gemm, tile, pairs, tile.rows).encode(input_map, x)
        boxes(gemm, tile).encode(weight_map, weight)
        T.device_entry()
        T.attr({ptx.PLACES_OWN_WAIT: 1})
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": tile.blocks})
        if tile.cluster > 1:
            T.cta_id_in_cluster([tile.cluster])
        block = T.cta_id([tasks.num_clusters * tile.cluster])
        thread = T.thread_id([threads])
        tasks.place(block)
        pool = T.SMEMPool()
        streams = streams_kind(gemm, tile, pool)
        results = ExpertResults(gemm, tile, pool, thread, out)
        pool.commit()

        streams.set_up(thread)
        ptx.wait_for_earlier_kernels()
        ptx.let_next_kernel_start()
        tasks.read_count(num_items)
        if thread >= consumers:
            produce(streams, tasks, thread, consumers, input_map, weight_map)
        else:
            if tile.moves_registers(matrix):
                T.ptx["setmaxnreg.inc.sync.aligned.u32"](hopper.consumer_registers(consumers))
            warpgroup = warpgroup_kind(streams, thread)
            for number in tasks.own():
                task = T.meta_var(tasks.locate(number))
                height: T.let = ptx.of_lane_0(task.end_token - task.first_token)
                results.prepare(task, weight, bias, x_scales)
                warpgroup.accumulate(task, height, heights)
                results.store(task, warpgroup.sums, None)
            streams.sync_cluster()  # a block's barriers must outlast the others' arrivals

    return with_optional(hopper_grouped_linear, x_scales=gemm.is_float8, bias=gemm.has_bias)
