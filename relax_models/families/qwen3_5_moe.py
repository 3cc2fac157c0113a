"""Qwen3.5 with experts, of which one is shared by all tokens."""

from dataclasses import replace

from relax_models.families import qwen3_5
from relax_models.families.config import Config
from relax_models.spec import LayerSpec, ModelSpec

TENSOR_NAMES = replace(
    qwen3_5.FAMILY.tensor_names,
    gate_up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    down="mlp.shared_expert.down_proj",
)


def read(config: Config) -> ModelSpec:
    experts = config.experts(count_key="num_experts", width_key="moe_intermediate_size")
    experts = experts.replace(shared_width=config.size("shared_expert_intermediate_size"))
    mixers = qwen3_5.read_mixers(config)
    return config.model([LayerSpec(mixer=mixer, feed_forward=experts) for mixer in mixers])


FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    read=read,
    tensor_names=TENSOR_NAMES,
    inside="qwen3_5_moe",
)
