"""How the experts' `wgmma` GEMMs copy and widen MXFP4 weights, whose rows are stored in panels."""

from tvm.script import tirx as T
from tvm.tirx import Expr

from tir_kernels.cuda.hopper import Boxes
from tir_kernels.cuda.hopper_linear import Streams, Warpgroup
from tir_kernels.cuda.hopper_tasks import ManyRowGemm, Task
from tir_kernels.cuda.mxfp4 import widen_group
from tir_kernels.formats import CudaMxfp4
from tir_kernels.knobs import WIDENED_DEPTH, WgmmaTile

STEP_BLOCKS = WIDENED_DEPTH // CudaMxfp4.block_inputs


def panel_boxes(gemm: ManyRowGemm, tile: WgmmaTile) -> Boxes:
    """For a gate, a panel of gates alternates with that of their ups."""
    panels, blocks, units = gemm.matrix.shape
    sides = gemm.channels_per_output
    return Boxes(
        extents=(units, blocks, sides, panels // sides),
        strides=(units, panels // sides * blocks * units, blocks * units),
        box=(units, STEP_BLOCKS, sides, tile.channels // CudaMxfp4.panel // sides),
        is_swizzled=False,
    )


@T.meta_class
class PanelStreams(Streams):
    def _weights_corner(self, task: Task, step: Expr) -> list[Expr]:
        return [0, step * STEP_BLOCKS, 0, task.first_out // CudaMxfp4.panel]


@T.meta_class
class PanelWarpgroup(Warpgroup):
    def _pairs(self, offset: int, group: int) -> list[Expr]:
        matrix, weights = self.gemm.matrix, self.streams.weights
        assert isinstance(matrix, CudaMxfp4)
        panel = [weights.stage[0], self.own_channel // matrix.panel + offset // matrix.panel]
        return widen_group(matrix, weights.data, panel, group, self.lane)
