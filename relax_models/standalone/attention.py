"""One attention layer's steps, each a function of its own.

    q = write(qkv, positions, frequencies, slot_mapping, cache, layer)
    plan = plan_KIND(seq_lens, query_lens, num_tokens, *splitting)
    attend_KIND(q, cache, layer, block_tables, [sinks,] out, *plan)
    copy_blocks(cache, pairs)

KIND is `decode`, `multi_query` or `prefill`.
"""

from collections.abc import Sequence
from dataclasses import fields, replace

from tvm import IRModule, relax

from relax_models.ops import Ops
from relax_models.ops.stages import RopeAndWrite
from relax_models.ops.values import AttentionPlan, sizes, tensor
from tir_kernels.knobs import Splitting
from tir_kernels.layout import AttentionSpec, HeadsSpec

KINDS = ("decode", "multi_query", "prefill")


def attention_module(ops: Ops, spec: AttentionSpec, kinds: Sequence[str] = KINDS) -> IRModule:
    _add_write(ops, spec)
    for kind in kinds:
        _add_attend(ops, kind, _add_plan(ops, spec, kind))
    ops.add_copy_blocks(spec.layout, *sizes("slabs"))
    return ops.builder.get()


def _add_write(ops: Ops, spec: AttentionSpec) -> None:
    tokens, layer = sizes("tokens", "layer")
    qkv = tensor("qkv", [tokens, spec.qkv_width], ops.activation_dtype)
    positions = tensor("positions", [tokens])
    frequencies = tensor("frequencies", [spec.head_dim // 2], "float32")
    slots = tensor("slot_mapping", [tokens])
    cache = ops.cache_parameter(spec.layout, *sizes("slabs"))
    parameters = [qkv, positions, frequencies, slots, cache, layer]
    with ops.builder.function("write", parameters, pure=False):
        half = spec.head_dim // 2
        write = RopeAndWrite(
            heads=HeadsSpec(attention=replace(spec, has_sinks=False)),
            rotations=ops.rotations(positions, frequencies, num_turning=half, amplitude=1.0),
            places=ops.locate_slots(slots, spec.layout.block_size),
            cache=cache,
            layer=layer,
        )
        ops.builder.emit_func_output(write.run(ops, qkv))


def _add_plan(ops: Ops, spec: AttentionSpec, kind: str) -> AttentionPlan:
    seqs, tokens = sizes("seqs", "tokens")
    knobs = sizes(*(field.name for field in fields(Splitting)))
    splitting = Splitting(*knobs)
    seq_lens = tensor("seq_lens", [seqs])
    query_lens = tensor("query_lens", [seqs])
    with ops.builder.function(f"plan_{kind}", [seq_lens, query_lens, tokens, *knobs], pure=False):
        if kind == "prefill":
            plan = ops.plan_prefill(
                spec, seq_lens, query_lens=query_lens, num_tokens=tokens, splitting=splitting
            )
        else:
            queries = 1 if kind == "decode" else tokens // seqs
            plan = ops.plan_decode(spec, seq_lens, num_queries=queries, splitting=splitting)
        ops.builder.emit_func_output(relax.Tuple([*plan.items, *plan.scratch]))
    return plan


def _add_attend(ops: Ops, kind: str, like: AttentionPlan) -> None:
    def as_parameters(tensors: tuple[relax.Var, ...]) -> tuple[relax.Var, ...]:
        types = [relax.TensorType(ndim=x.ty.ndim, dtype=x.ty.dtype) for x in tensors]
        return tuple(relax.Var("part", kind) for kind in types)

    tokens, layer = sizes("tokens", "layer")
    q = tensor("q", [tokens, like.spec.q_width], ops.activation_dtype)
    out = tensor("out", [tokens, like.spec.q_width], ops.activation_dtype)
    cache = ops.cache_parameter(like.spec.layout, *sizes("slabs"))
    inputs = [q, cache, layer, tensor("block_tables", sizes("seqs", "width"))]
    if like.spec.has_sinks:
        inputs.append(tensor("sinks", [like.spec.num_heads], "float32"))
    plan = replace(like, items=as_parameters(like.items), scratch=as_parameters(like.scratch))
    parameters = [*inputs, out, *plan.items, *plan.scratch]
    with ops.builder.function(f"attend_{kind}", parameters, pure=False):
        ops.attend_into(out, plan, *inputs)
        ops.builder.emit_func_output(out)
