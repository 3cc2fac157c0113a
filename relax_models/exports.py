"""The functions of a model's library. docs/library.md defines the public ones."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from tvm import IRModule, ir, relax
from tvm.relax import Var

from relax_models import cache, metadata
from relax_models.cache import CachePlan
from relax_models.decoder import Adapters, Decoder, Pages, Planner, Step
from relax_models.engine_functions import add_engine_functions
from relax_models.lora import AdapterLayout
from relax_models.ops import Ops
from relax_models.ops.values import Size, States, sizes, tensor
from relax_models.spec import ModelSpec
from relax_models.weights import WeightSpec
from tir_kernels.layout import BLOCK_SIZES

GROUPED = "_grouped"  # before the name of a function that takes a table for each group
WITH_ADAPTERS = "_lora"  # and of one that takes those tables and LoRA adapters


class Exporter:
    def __init__(
        self,
        ops: Ops,
        spec: ModelSpec,
        *,
        weight_plan: Sequence[WeightSpec],
        cache_type: str,
        fp8: bool,
    ) -> None:
        self.ops = ops
        self.builder = ops.builder
        self.spec = spec
        self.weight_plan = weight_plan
        self.cache_type = cache_type
        self.adapter_layout = AdapterLayout(weight_plan, spec.lora_rank, ops.backend)
        self.one_table = cache.plan_one_table(spec, BLOCK_SIZES[cache_type])
        self.groups = cache.plan_groups(spec, BLOCK_SIZES[cache_type])
        self.attention_specs = {
            index: ops.backend.attention_spec(
                num_heads=mixer.num_heads,
                num_kv_heads=mixer.num_kv_heads,
                head_dim=mixer.head_dim,
                cache_type=cache_type,
                dtype=ops.dtype,
                fp8=fp8,
                window=mixer.window,
                scale=mixer.scale,
                slab_elements=self.one_table.slab_elements,
                has_sinks=mixer.has_sinks,
            )
            for index, mixer in spec.attention_layers.items()
        }
        layouts = (kind.layout for kind in self.attention_specs.values())
        self.layout = max(layouts, key=lambda layout: layout.layer_elements)

    def export(self) -> IRModule:
        has_groups = self.groups != self.one_table
        self._add_packed("prefill", self.one_table, "last")
        self._add_packed("evaluate_multi_query", self.one_table, "all")
        self._add_packed("_evaluate_rows", self.one_table, "given")
        self._add_decode("decode", self.one_table)
        self._add_decode_multi_query("decode_multi_query", self.one_table)
        for prefix, is_needed in ((GROUPED, has_groups), (WITH_ADAPTERS, self.spec.lora_rank)):
            if is_needed:
                self._add_packed(f"{prefix}_evaluate_rows", self.groups, "given")
                self._add_decode(f"{prefix}_decode", self.groups)
                self._add_decode_multi_query(f"{prefix}_decode_multi_query", self.groups)
        num_slabs = self.one_table.num_slabs
        (blocks,) = sizes("blocks")
        with self.builder.function("allocate_kv_cache", [blocks], pure=False):
            self.builder.emit_func_output(self.ops.new_cache(self.layout, num_slabs, blocks))
        self.ops.add_copy_blocks(self.layout, sizes("slabs")[0] if has_groups else num_slabs)
        add_engine_functions(self.ops, self.spec.vocab_size, self.weight_plan)

        engine = metadata.of_engine(self.builder.get(), self.groups)
        if self.spec.lora_rank:
            engine["lora"] = self.adapter_layout.to_json(self.spec.tensor_parallel_size)
        fields = {
            **metadata.of_model(self.spec, self.weight_plan),
            **metadata.of_cache(self.cache_type, self.layout, num_slabs),
            "device": self.ops.backend.name,
            "arch": self.ops.tuning.arch,
            "engine": engine,
        }
        with self.builder.function("get_metadata", []):
            self.builder.emit_func_output(ir.StringImm(json.dumps(fields)))
        return self.builder.get()

    def _step(self, name: str, input_ids: Var, plan: CachePlan, tokens: Size, seqs: Size) -> Step:
        suffixes = [""] if len(plan.windows) == 1 else [f"_{i}" for i in range(len(plan.windows))]
        pages = [
            Pages(
                seq_lens=tensor(f"seq_lens{suffix}", [seqs]),
                slot_mapping=tensor(f"slot_mapping{suffix}", [tokens]),
                block_tables=tensor(
                    f"block_tables{suffix}", [seqs, *sizes(f"table_width{suffix}")]
                ),
            )
            for suffix in suffixes
        ]
        types = [relax.TensorType(weight.shape, weight.dtype) for weight in self.weight_plan]
        adapters = None
        if name.startswith(WITH_ADAPTERS):
            adapters = Adapters(
                layout=self.adapter_layout,
                slots=tensor("adapter_slots", [tokens]),
                values=tensor("adapters", sizes("slots", "elements"), self.ops.dtype),
            )
        states = None
        if elements := sum(self.spec.state_sizes):
            states = States(
                values=tensor("states", [*sizes("state_slots"), elements], "float32"),
                reads=tensor("state_reads", [seqs]),
                writes=tensor("state_writes", [tokens]),
                slot_mapping=pages[0].slot_mapping,
            )
        return Step(
            token_ids=input_ids,
            positions=tensor("positions", [tokens]),
            kv_cache=self.ops.cache_parameter(self.layout, plan.num_slabs),
            cache_plan=plan,
            pages=pages,
            weights=Var("weights", relax.TupleType(types)),
            adapters=adapters,
            states=states,
        )

    @staticmethod
    def _parameters(step: Step, *extra: Var) -> list[Var]:
        return [
            step.token_ids,
            step.positions,
            *(pages.seq_lens for pages in step.pages),
            step.kv_cache,
            *(pages.slot_mapping for pages in step.pages),
            *(pages.block_tables for pages in step.pages),
            *extra,
            *([step.states.values, step.states.reads, step.states.writes] if step.states else []),
            *([step.adapters.slots, step.adapters.values] if step.adapters else []),
            step.weights,
        ]

    def _decoder(self, step: Step, planner: Planner) -> Decoder:
        return Decoder(
            self.ops,
            self.spec,
            weight_plan=self.weight_plan,
            attention_specs=self.attention_specs,
            step=step,
            planner=planner,
        )

    def _add_packed(
        self, name: str, plan: CachePlan, wanted: Literal["last", "all", "given"]
    ) -> None:
        """The sequences' new tokens lie end to end. `wanted` says which get logits."""
        tokens, seqs = sizes("tokens", "seqs")
        step = self._step(name, tensor("input_ids", [tokens]), plan, tokens, seqs)
        query_lens = tensor("query_lens", [seqs])
        given = tensor("logit_rows", sizes("rows"))
        extra = [query_lens, given] if wanted == "given" else [query_lens]
        with self.builder.function(name, self._parameters(step, *extra), pure=False):
            planner = partial(self.ops.plan_prefill, query_lens=query_lens, num_tokens=tokens)
            decoder = self._decoder(step, planner)
            rows = {"last": decoder.last_rows, "all": None, "given": given}[wanted]
            self.builder.emit_func_output(decoder.logits(rows))

    def _add_decode(self, name: str, plan: CachePlan) -> None:
        (seqs,) = sizes("seqs")
        step = self._step(name, tensor("input_ids", [seqs]), plan, seqs, seqs)
        with self.builder.function(name, self._parameters(step), pure=False):
            decoder = self._decoder(step, partial(self.ops.plan_decode, num_queries=1))
            self.builder.emit_func_output(decoder.logits())

    def _add_decode_multi_query(self, name: str, plan: CachePlan) -> None:
        seqs, queries = sizes("seqs", "queries")
        step = self._step(name, tensor("input_ids", [seqs, queries]), plan, seqs * queries, seqs)
        with self.builder.function(name, self._parameters(step), pure=False):
            flat_ids = self.builder.emit(relax.op.reshape(step.token_ids, [seqs * queries]))
            planner = partial(self.ops.plan_decode, num_queries=queries)
            logits = self._decoder(replace(step, token_ids=flat_ids), planner).logits()
            shape = [seqs, queries, self.spec.vocab_size]
            self.builder.emit_func_output(relax.op.reshape(logits, shape))
