"""Functions of one matrix product each, for tests and the tuner. They emit what a model's do.

    values, rest, num_parts = add(residual, x, gains, *weights)
    gated = silu_gate(values, rest, num_parts, *weights)
    logits = logits(values, rest, num_parts, *weights)
    q = rope_and_write(values, rest, num_parts, rotations, places, cache, *weights)

`rest` is what is left of the norm, and `weights` are the matrix and any bias.
"""

from tvm import relax, tirx

from relax_models.ops import Inputs, Linear, Norm, Ops, Writes, sizes, tensor
from tir_kernels.matrix import Matrix

EPS = 1e-5


def add_product(ops: Ops, name: str, kind: str, matrix: Matrix, has_bias: bool = False) -> None:
    rows, num_parts = sizes("rows", "num_parts")
    x = tensor("x", [rows, matrix.depth], ops.activation_dtype)
    weights = [tensor("weight", matrix.shape, matrix.storage_dtype)]
    weights += [tensor("bias", [matrix.channels], "float32")] if has_bias else []
    layer = Linear(matrix, *weights)
    if kind == "add":
        residual = tensor("residual", [rows, matrix.channels], "float32")
        gains = tensor("gains", [matrix.channels], "float32")
        with ops.builder.function(name, [residual, x, gains, *weights], pure=False):
            out = ops.add_and_norm(residual, x, layer, Norm(gains, EPS))
            ops.builder.emit_func_output([out.values, out.rest, tirx.const(out.num_parts, "int64")])
        return
    rest = relax.Var("rest", relax.TensorType(ndim=2 if ops.on_gpu else 1, dtype="float32"))
    inputs, parameters = Inputs(x, EPS, rest, num_parts), [x, rest, num_parts]
    writes = Writes(
        tensor("rotations", [rows, ops.spec.head_dim], "float32"), tensor("places", [rows, 3])
    )
    cache = ops.cache_parameter(*sizes("layers"))
    parameters += [writes.rotations, writes.places, cache] if kind == "rope_and_write" else []
    with ops.builder.function(name, [*parameters, *weights], pure=False):
        if kind == "rope_and_write":
            result = ops.project_and_write(inputs, layer, None, writes, cache, 0)
        else:
            result = (ops.logits if kind == "logits" else ops.gated_linear)(inputs, layer)
        ops.builder.emit_func_output(result)
