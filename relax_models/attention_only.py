"""A module of one attention layer's steps, each a function of its own, for tests and benchmarks.

    q = write(qkv, positions, frequencies, slot_mapping, cache, layer)
    plan = plan_KIND(seq_lens, block_tables, query_lens, num_tokens, *splitting)
    attend_KIND(q, cache, layer, block_tables, out, *plan)
    copy_blocks(cache, pairs)

KIND is `decode`, `multi_query` or `prefill`. The functions emit exactly what a model's do, except
that the splitting is an argument.
"""

from collections.abc import Sequence
from dataclasses import fields, replace

from tvm import IRModule, relax

from relax_models.ops import AttentionPlan, Ops, sizes, tensor
from tir_kernels.knobs import Splitting

KINDS = ("decode", "multi_query", "prefill")


def _add_write(ops: Ops) -> None:
    tokens, layer = sizes("tokens", "layer")
    qkv = tensor("qkv", [tokens, ops.spec.qkv_width], ops.activation_dtype)
    positions, slots = tensor("positions", [tokens]), tensor("slot_mapping", [tokens])
    frequencies = tensor("frequencies", [ops.spec.head_dim // 2], "float32")
    cache = ops.cache_parameter(*sizes("layers"))
    with ops.builder.function(
        "write", [qkv, positions, frequencies, slots, cache, layer], pure=False
    ):
        writes = ops.plan_writes(positions, frequencies, slots)
        ops.builder.emit_func_output(ops.rope_and_write(qkv, None, writes, cache, layer))


def _add_plan(ops: Ops, kind: str, window: int | None) -> AttentionPlan:
    seqs, width, tokens = sizes("seqs", "width", "tokens")
    splitting = sizes(*(field.name for field in fields(Splitting)))
    seq_lens, query_lens = tensor("seq_lens", [seqs]), tensor("query_lens", [seqs])
    tables = tensor("block_tables", [seqs, width])
    ops.splitting = Splitting(*splitting)
    with ops.builder.function(
        f"plan_{kind}", [seq_lens, tables, query_lens, tokens, *splitting], pure=False
    ):
        if kind == "prefill":
            plan = ops.plan_prefill(seq_lens, tables, query_lens, tokens, window)
        else:
            plan = ops.plan_decode(
                seq_lens, tables, 1 if kind == "decode" else tokens // seqs, window
            )
        ops.builder.emit_func_output(relax.Tuple([*plan.items, *plan.scratch]))
    return plan


def _add_attend(ops: Ops, kind: str, like: AttentionPlan) -> None:
    def parameters(tensors: tuple[relax.Var, ...]) -> tuple[relax.Var, ...]:
        return tuple(
            relax.Var("part", relax.TensorType(ndim=x.ty.ndim, dtype=x.ty.dtype)) for x in tensors
        )

    tokens, layer = sizes("tokens", "layer")
    shape = [tokens, ops.spec.num_heads * ops.spec.head_dim]
    q, out = (tensor(name, shape, ops.activation_dtype) for name in ("q", "out"))
    cache, tables = (
        ops.cache_parameter(*sizes("layers")),
        tensor("block_tables", sizes("seqs", "width")),
    )
    plan = replace(
        like, block_tables=tables, items=parameters(like.items), scratch=parameters(like.scratch)
    )
    with ops.builder.function(
        f"attend_{kind}", [q, cache, layer, tables, out, *plan.items, *plan.scratch], pure=False
    ):
        ops.builder.emit_func_output(ops.attend_into(q, plan, cache, layer, out))


def attention_module(ops: Ops, window: int | None = None, kinds: Sequence[str] = KINDS) -> IRModule:
    _add_write(ops)
    for kind in kinds:
        _add_attend(ops, kind, _add_plan(ops, kind, window))
    ops.add_copy_blocks(*sizes("layers"))
    return ops.builder.get()
