"""Finds the text model inside a multimodal checkpoint."""

from typing import Any

from mlc_paged.errors import UserError
from relax_models.families import MULTIMODAL

# transformers has saved them in both ways. The values are a plain text checkpoint's prefixes.
_TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "lm_head.": "lm_head.",
}
_SHARED_SETTINGS = ("dtype", "torch_dtype", "eos_token_id", "bos_token_id", "tie_word_embeddings")


def is_multimodal(raw_config: dict[str, Any]) -> bool:
    return str(raw_config.get("model_type")) in MULTIMODAL


def text_config(raw_config: dict[str, Any]) -> dict[str, Any]:
    """The config that the text model would have in a checkpoint of its own."""
    if not is_multimodal(raw_config):
        return raw_config
    inner = raw_config.get("text_config")
    if not isinstance(inner, dict):
        raise UserError(f"A {raw_config['model_type']} needs a text_config in its config.json.")
    family = MULTIMODAL[raw_config["model_type"]]
    defaults = {"model_type": family.model_type, "tie_word_embeddings": family.is_tied_inside}
    names = (*_SHARED_SETTINGS, "quantization_config", "quantization", "architectures", "auto_map")
    outer = {name: raw_config[name] for name in names if raw_config.get(name) is not None}
    if outer.keys() & {"dtype", "torch_dtype"}:  # one can have the old spelling, and one the new
        inner = {name: value for name, value in inner.items() if not name.endswith("dtype")}
    return defaults | inner | outer


def text_tensor_name(name: str) -> str | None:
    """None for a tensor of the other modalities."""
    for prefix, plain in _TEXT_PREFIXES.items():
        if name.startswith(prefix):
            return plain + name.removeprefix(prefix)
    return None
