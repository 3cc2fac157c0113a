"""Llama and its relatives in Relax: one forward pass, exported as the forward functions."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from tvm import DataType, IRModule, ir, relax
from tvm.relax import Expr, Var

from relax_models.config import LlamaConfig
from relax_models.engine_functions import ENGINE_METADATA, add_engine_functions
from relax_models.ops import AttentionPlan, HeadNorms, Linear, Ops, Size, make_ops, sizes, tensor
from relax_models.weights import WeightSpec
from tir_kernels.layout import BLOCK_SIZES, MAX_DECODE_QUERIES

Plans = dict[int | None, AttentionPlan]  # by window


@dataclass(frozen=True)
class Inputs:
    """The arguments that all forward functions share, in their order."""

    input_ids: Var
    positions: Var
    seq_lens: Var
    kv_cache: Var
    slot_mapping: Var
    block_tables: Var

    def as_list(self) -> list[Var]:
        return list(vars(self).values())


class Llama:
    def __init__(self, config: LlamaConfig, weights: Sequence[WeightSpec], ops: Ops) -> None:
        self.config, self.weights, self.ops, self.builder = config, weights, ops, ops.builder
        self.frequencies = relax.const(config.rope.frequencies())

    def export(self, metadata_json: str) -> IRModule:
        self._add_packed_forward("prefill", "last")
        self._add_packed_forward("evaluate_multi_query", "all")
        self._add_packed_forward("_evaluate_rows", "given")
        self._add_decode()
        self._add_decode_multi_query()
        self._add_cache_functions()
        add_engine_functions(self.ops, self.config.vocab_size)
        with self.builder.function("get_metadata", []):
            self.builder.emit_func_output(ir.StringImm(metadata_json))
        return self.builder.get()

    def _forward(
        self, token_ids: Expr, inputs: Inputs, plans: Plans, weights: Var, rows: Var | None = None
    ) -> Var:
        """Logits of every token, or of those in `rows`."""
        config, ops, cache, eps = self.config, self.ops, inputs.kv_cache, self.config.rms_norm_eps
        index_of = {spec.name: index for index, spec in enumerate(self.weights)}

        def weight(name: str) -> Var:
            return self.builder.emit(relax.TupleGetItem(weights, index_of[name]))

        def linear(name: str) -> Linear:
            return Linear(
                weight(name), weight(f"{name}_bias") if f"{name}_bias" in index_of else None
            )

        writes = ops.plan_writes(
            inputs.positions, self.frequencies, inputs.slot_mapping, config.rope.amplitude
        )
        x = ops.embed(token_ids, weight("embedding"))  # [tokens, hidden]
        for layer, window in enumerate(config.windows):
            name = f"layers.{layer}"
            normed = ops.rms_norm(x, weight(f"{name}.attention_norm"), eps)
            qkv = ops.linear(normed, linear(f"{name}.qkv"), ops.spec.qkv_width)
            head_norms = HeadNorms(weight(f"{name}.qk_norm"), eps) if config.qk_norm else None
            q = ops.rope_and_write(qkv, head_norms, writes, cache, layer)
            ops.add_linear(x, ops.attention(q, plans[window], cache, layer), linear(f"{name}.out"))
            normed = ops.rms_norm(x, weight(f"{name}.mlp_norm"), eps)
            gated = ops.gated_linear(normed, linear(f"{name}.gate_up"), config.intermediate_size)
            ops.add_linear(x, gated, linear(f"{name}.down"))
        if rows is not None:
            x = ops.gather_rows(x, rows)
        head = linear("embedding" if config.tie_embeddings else "head")
        return ops.linear(ops.rms_norm(x, weight("norm"), eps), head, config.vocab_size, "float32")

    def _plan(self, planner: Callable[..., AttentionPlan], inputs: Inputs, *queries: Size) -> Plans:
        windows = dict.fromkeys(self.config.windows)
        return {w: planner(inputs.seq_lens, inputs.block_tables, *queries, w) for w in windows}

    def _parameters(
        self, ids_shape: Sequence[Size], tokens: Size, seqs: Size
    ) -> tuple[Inputs, Var]:
        inputs = Inputs(
            tensor("input_ids", ids_shape),
            tensor("positions", [tokens]),
            tensor("seq_lens", [seqs]),
            self.ops.cache_parameter(self.config.num_layers),
            tensor("slot_mapping", [tokens]),
            tensor("block_tables", [seqs, *sizes("table_width")]),
        )
        types = [relax.TensorType(spec.shape, spec.dtype) for spec in self.weights]
        return inputs, Var("weights", relax.TupleType(types))

    def _add_packed_forward(self, name: str, wanted: Literal["last", "all", "given"]) -> None:
        tokens, seqs = sizes("tokens", "seqs")
        inputs, weights = self._parameters([tokens], tokens, seqs)
        query_lens, given = tensor("query_lens", [seqs]), tensor("logit_rows", sizes("rows"))
        extra = [query_lens, given] if wanted == "given" else [query_lens]
        with self.builder.function(name, [*inputs.as_list(), *extra, weights], pure=False):
            plans = self._plan(self.ops.plan_prefill, inputs, query_lens, tokens)
            rows = {"last": plans[self.config.windows[0]].last_rows, "all": None, "given": given}[
                wanted
            ]
            logits = self._forward(inputs.input_ids, inputs, plans, weights, rows)
            self.builder.emit_func_output(logits)

    def _add_decode(self) -> None:
        (seqs,) = sizes("seqs")
        inputs, weights = self._parameters([seqs], seqs, seqs)
        with self.builder.function("decode", [*inputs.as_list(), weights], pure=False):
            plans = self._plan(self.ops.plan_decode, inputs, 1)
            self.builder.emit_func_output(self._forward(inputs.input_ids, inputs, plans, weights))

    def _add_decode_multi_query(self) -> None:
        seqs, queries = sizes("seqs", "queries")
        inputs, weights = self._parameters([seqs, queries], seqs * queries, seqs)
        with self.builder.function("decode_multi_query", [*inputs.as_list(), weights], pure=False):
            plans = self._plan(self.ops.plan_decode, inputs, queries)
            token_ids = self.builder.emit(relax.op.reshape(inputs.input_ids, [seqs * queries]))
            logits = self._forward(token_ids, inputs, plans, weights)
            self.builder.emit_func_output(
                relax.op.reshape(logits, [seqs, queries, self.config.vocab_size])
            )

    def _add_cache_functions(self) -> None:
        (blocks,) = sizes("blocks")
        with self.builder.function("allocate_kv_cache", [blocks], pure=False):
            self.builder.emit_func_output(self.ops.new_cache(self.config.num_layers, blocks))
        self.ops.add_copy_blocks(self.config.num_layers)


def llama_module(
    config: LlamaConfig, weights: Sequence[WeightSpec], arch: str, cache_type: str, dtype: str
) -> IRModule:
    block_size = BLOCK_SIZES[cache_type]
    ops = make_ops(arch, block_size, config.num_heads, config.num_kv_heads, config.head_dim, dtype)
    metadata = {
        **asdict(config),
        "device": "cuda" if ops.on_gpu else "cpu",
        "sliding_window": config.sliding_window,
        "arch": arch,
        "dtype": dtype,
        "kv_cache_dtype": dtype,
        "paged_kv_cache_type": cache_type,
        "block_size": block_size,
        "block_bytes": config.num_layers
        * ops.spec.layout.block_elements
        * DataType(dtype).itemsize,
        "max_decode_queries": MAX_DECODE_QUERIES,
        "kv_cache_shape": [config.num_layers, None, ops.spec.layout.block_elements],
        "engine": ENGINE_METADATA,
        "weights": [{"name": w.name, "shape": w.shape, "dtype": w.dtype} for w in weights],
    }
    return Llama(config, weights, ops).export(json.dumps(metadata))
