"""The families, one file each: transformers' config -> `ModelSpec`, and their tensors' names."""

from relax_models.families import (
    gemma3,
    gemma4,
    gemma4_unified,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    ministral3,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from relax_models.families.family import Family

_MODULES = (
    llama,
    mistral,
    mixtral,
    ministral3,
    qwen2,
    qwen3,
    qwen3_moe,
    qwen3_5,
    qwen3_5_moe,
    gpt_oss,
    smollm3,
    granite,
    granitemoe,
    phi3,
    gemma3,
    gemma4,
    gemma4_unified,
)
FAMILIES: dict[str, Family] = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
MULTIMODAL: dict[str, Family] = {
    family.inside: family for family in FAMILIES.values() if family.inside
}
