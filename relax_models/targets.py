"""Picks the operators for an architecture."""

from tvm import relax

from relax_models.cpu_ops import CpuOps
from relax_models.cuda_ops import CudaOps
from relax_models.ops import Ops
from tir_kernels.layout import AttentionSpec
from tir_kernels.tuning import Tuning


def make_ops(tuning: Tuning, spec: AttentionSpec) -> Ops:
    """They emit into a new module."""
    return (CudaOps if tuning.capability else CpuOps)(relax.BlockBuilder(), spec, tuning)
