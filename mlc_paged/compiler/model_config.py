"""Turns a checkpoint's config into ours, refusing by name whatever we would get wrong."""

from typing import Any

from mlc_paged.compiler.checkpoint import TENSOR_DTYPES, Checkpoint
from mlc_paged.errors import UserError
from mlc_paged.options import check_integer
from relax_models.config import LlamaConfig
from relax_models.weights import WeightSpec

ROPE_SETTINGS = {
    "default": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
REQUIRED_VALUES = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
MAX_HEAD_DIM, MAX_GROUP = 256, 64


def _refuse(checkpoint: Checkpoint, what: str) -> UserError:
    return UserError(f"Cannot build {checkpoint.model}: {what}.")


def _parse(checkpoint: Checkpoint) -> Any:
    raw = checkpoint.raw_config
    if raw.get("model_type") != "llama":
        raise _refuse(
            checkpoint, f"its model_type is {raw.get('model_type')!r}, and only llama is supported"
        )
    if raw.get("quantization_config"):
        raise _refuse(checkpoint, "it is already quantized; use the original checkpoint")
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**raw)
    except Exception as error:  # its validators raise types of their own
        raise _refuse(
            checkpoint, f"its config.json is invalid ({' '.join(str(error).split())})"
        ) from None


def read_config(checkpoint: Checkpoint) -> LlamaConfig:
    parsed = _parse(checkpoint)
    for name, value in REQUIRED_VALUES.items():
        if getattr(parsed, name) != value:
            raise _refuse(
                checkpoint, f"{name} is {getattr(parsed, name)!r}, and only {value!r} is supported"
            )
    rope = parsed.rope_parameters
    if rope["rope_type"] not in ROPE_SETTINGS:
        raise _refuse(
            checkpoint,
            f"its RoPE type is {rope['rope_type']!r}; supported are {', '.join(ROPE_SETTINGS)}",
        )
    names = {
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "intermediate_size": "intermediate_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "max_seq_len": "max_position_embeddings",
    }
    for theirs in names.values():
        check_integer(f"{theirs} in config.json", getattr(parsed, theirs), 1)
    return LlamaConfig(
        **{ours: getattr(parsed, theirs) for ours, theirs in names.items()},
        rms_norm_eps=float(parsed.rms_norm_eps),
        tie_embeddings=bool(parsed.tie_word_embeddings),
        rope_theta=float(rope["rope_theta"]),
        rope_type=rope["rope_type"],
        rope_scaling={name: float(rope[name]) for name in ROPE_SETTINGS[rope["rope_type"]]},
    )


def check_kernels_fit(checkpoint: Checkpoint, config: LlamaConfig, on_gpu: bool) -> None:
    heads, kv_heads, step = config.num_heads, config.num_kv_heads, 16 if on_gpu else 2
    if heads % kv_heads or heads // kv_heads > MAX_GROUP:
        raise _refuse(
            checkpoint,
            f"num_attention_heads ({heads}) must be num_key_value_heads ({kv_heads}) times a "
            f"whole number up to {MAX_GROUP}",
        )
    if config.head_dim % step or config.head_dim > MAX_HEAD_DIM:
        raise _refuse(
            checkpoint,
            f"its head size (head_dim) is {config.head_dim}, and the {'CUDA' if on_gpu else 'CPU'} "
            f"kernels take multiples of {step} up to {MAX_HEAD_DIM}",
        )


def check_tensors(checkpoint: Checkpoint, plan: list[WeightSpec]) -> None:
    for name, shape in (source for spec in plan for source in spec.sources.items()):
        info = checkpoint.tensors.get(name)
        if info is None:
            raise _refuse(
                checkpoint, f"config.json calls for the tensor {name}, which its weights lack"
            )
        if info.shape != tuple(shape):
            raise _refuse(
                checkpoint,
                f"{name} has shape {list(info.shape)}, but config.json implies {list(shape)}",
            )
        if info.dtype not in TENSOR_DTYPES.values():
            raise _refuse(
                checkpoint,
                f"{name} is stored as {info.dtype}; use a checkpoint in fp32, fp16 or bf16",
            )
