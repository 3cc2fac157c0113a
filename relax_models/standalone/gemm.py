"""Functions of one GEMM each, with the stages of a Llama's layer.

    values, pending, num_parts = add(residual, x, gains, *weights)
    gated = silu_gate(values, pending, num_parts, *weights)
    logits = logits(values, pending, num_parts, *weights)
    q = rope_and_write(values, pending, num_parts, rotations, places, cache, *weights)

The first three values are the fields of a `Normed`, and `weights` are the matrix and any bias.
"""

from tvm import relax, tirx

from relax_models.ops import Ops
from relax_models.ops.stages import AddTo, Gate, NextNorm, RopeAndWrite, Stage
from relax_models.ops.values import Linear, Norm, Normed, sizes, tensor
from tir_kernels.formats import WeightFormat
from tir_kernels.layout import AttentionSpec, HeadsSpec

EPS = 1e-5


def add_gemm(
    ops: Ops,
    kind: str,
    matrix: WeightFormat,
    *,
    spec: AttentionSpec | None = None,
    has_bias: bool = False,
) -> None:
    """The function is named after its kind. Only `rope_and_write` needs `spec`."""
    rows, num_parts = sizes("rows", "num_parts")
    x = tensor("x", [rows, matrix.in_features], ops.activation_dtype)
    layer = Linear(
        matrix=matrix,
        weight=tensor("weight", matrix.shape, matrix.storage_dtype),
        bias=tensor("bias", [matrix.out_features], "float32") if has_bias else None,
        is_head=kind == "logits",
        is_interleaved=kind == "silu_gate" and matrix.gate_panel is not None,
    )
    weights = [layer.weight, layer.bias] if has_bias else [layer.weight]
    if kind == "add":
        residual = tensor("residual", [rows, matrix.out_features], "float32")
        gains = tensor("gains", [matrix.out_features], "float32")
        with ops.builder.function(kind, [residual, x, gains, *weights], pure=False):
            out = ops.linear(x, layer, [AddTo(residual), NextNorm(Norm(weights=gains, eps=EPS))])
            parts = tirx.const(out.num_parts, "int64")
            ops.builder.emit_func_output([out.values, out.pending, parts])
        return
    pending = relax.Var("pending", relax.TensorType(ndim=ops.pending_ndim, dtype="float32"))
    parameters = [x, pending, num_parts]
    stages: list[Stage] = [Gate("silu")] if kind == "silu_gate" else []
    if kind == "rope_and_write":
        assert spec
        write = RopeAndWrite(
            heads=HeadsSpec(attention=spec),
            rotations=tensor("rotations", [rows, spec.head_dim], "float32"),
            places=tensor("places", [rows, 3]),
            cache=ops.cache_parameter(spec.layout, *sizes("slabs")),
            layer=0,
        )
        parameters += [write.rotations, write.places, write.cache]
        stages.append(write)
    with ops.builder.function(kind, [*parameters, *weights], pure=False):
        normed = Normed(values=x, eps=EPS, pending=pending, num_parts=num_parts)
        ops.builder.emit_func_output(ops.linear(normed, layer, stages))
