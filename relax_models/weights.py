"""The plan of the weights: which checkpoint tensors make up each argument of the library."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from relax_models.config import LlamaConfig
from tir_kernels.matrix import Matrix

Sources = dict[str, Sequence[int]]


@dataclass(frozen=True)
class WeightSpec:
    """`sources` maps checkpoint tensors to their shapes. Their rows are joined in order.

    With `interleave`, they take turns panel by panel. A vector has no `matrix`. Quantizing may
    rescale the columns of a matrix that names its `norm`, and that norm's weights to match.
    """

    name: str
    shape: Sequence[int]
    dtype: str
    sources: Sources
    matrix: Matrix | None = None
    interleave: bool = False
    norm: str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "WeightSpec":
        spec = cls(**fields)
        return replace(spec, matrix=Matrix(**fields["matrix"])) if spec.matrix else spec


def plan_weights(
    config: LlamaConfig, dtype: str, bits: int | None, on_gpu: bool
) -> list[WeightSpec]:
    """In the order in which the forward functions take them."""
    hidden, mlp = config.hidden_size, config.intermediate_size
    q_width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def vector(name: str, lengths: dict[str, int], suffix: str = "weight") -> WeightSpec:
        sources: Sources = {f"{source}.{suffix}": (count,) for source, count in lengths.items()}
        return WeightSpec(name, (sum(lengths.values()),), "float32", sources)

    def matrix(
        name: str,
        depth: int,
        rows: dict[str, int],
        interleave: bool = False,
        norm: str | None = None,
    ) -> WeightSpec:
        sources: Sources = {f"{source}.weight": (count, depth) for source, count in rows.items()}
        # The embedding loses most at 4 bits, and of an untied one a step reads only a few rows.
        own_bits = bits and (8 if name == "embedding" else bits)
        stored = Matrix(sum(rows.values()), depth, dtype, on_gpu, own_bits)
        return WeightSpec(
            name,
            stored.shape,
            stored.storage_dtype,
            sources,
            stored,
            interleave and not on_gpu,
            norm,
        )

    plan = [matrix("embedding", hidden, {"model.embed_tokens": config.vocab_size})]
    for index in range(config.num_layers):
        name, source = f"layers.{index}", f"model.layers.{index}"
        widths = {"q": q_width, "k": kv_width, "v": kv_width}
        qkv = {f"{source}.self_attn.{part}_proj": width for part, width in widths.items()}
        gate_up = {f"{source}.mlp.{part}_proj": mlp for part in ("gate", "up")}
        out, down = {f"{source}.self_attn.o_proj": hidden}, {f"{source}.mlp.down_proj": hidden}
        plan += [
            vector(f"{name}.attention_norm", {f"{source}.input_layernorm": hidden}),
            matrix(f"{name}.qkv", hidden, qkv, norm=f"{name}.attention_norm"),
            matrix(f"{name}.out", q_width, out),
            vector(f"{name}.mlp_norm", {f"{source}.post_attention_layernorm": hidden}),
            matrix(f"{name}.gate_up", hidden, gate_up, interleave=True, norm=f"{name}.mlp_norm"),
            matrix(f"{name}.down", mlp, down),
        ]
        biases = {
            "qkv": config.qkv_bias and qkv,
            "out": config.out_bias and out,
            "gate_up": config.mlp_bias and gate_up,
            "down": config.mlp_bias and down,
        }
        plan += [
            vector(f"{name}.{part}_bias", rows, "bias") for part, rows in biases.items() if rows
        ]
        if config.qk_norm:
            plan.append(
                vector(
                    f"{name}.qk_norm",
                    {f"{source}.self_attn.{part}_norm": config.head_dim for part in "qk"},
                )
            )
    plan.append(vector("norm", {"model.norm": hidden}))
    if not config.tie_embeddings:
        plan.append(matrix("head", hidden, {"lm_head": config.vocab_size}))
    return plan
