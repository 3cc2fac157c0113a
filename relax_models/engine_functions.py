"""The private functions that the engine needs besides a model's forward passes."""

from collections.abc import Sequence

from tvm import relax

from relax_models.ops import Ops
from relax_models.ops.values import sizes, tensor
from relax_models.weights import WeightSpec
from tir_kernels import sampling, simple


def add_engine_functions(ops: Ops, vocab_size: int, weight_plan: Sequence[WeightSpec]) -> None:
    (cells,) = sizes("cells")
    ops.export_kernel(
        "_sample",
        ops.kernel(sampling.sample, ops.backend),
        relax.Var("logits", relax.TensorType(ndim=2, dtype="float32")),
        tensor("data", sizes("words")),
        *sizes("rows", "num_allowed"),
        tensor("board", [cells]),
        tensor("scratch", [cells, *sizes("width")], "float32"),
        tensor("results", sizes("results")),
    )
    ops.export_kernel(
        "_resolve_tokens",
        ops.kernel(sampling.resolve_tokens, vocab_size, ops.backend),
        tensor("board", sizes("cells")),
        tensor("tokens", sizes("count")),
    )
    formats = {weight.matrix.dummy_name: weight.matrix for weight in weight_plan if weight.matrix}
    for name, matrix in formats.items():
        ops.export_kernel(
            f"_fill_dummy_{name}",
            ops.kernel(simple.fill_dummy, matrix, ops.backend),
            *sizes("seed"),
            tensor("flat", sizes("length"), matrix.storage_dtype),
        )
