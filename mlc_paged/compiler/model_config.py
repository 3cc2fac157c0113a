"""Turns a checkpoint's config into a `ModelSpec`, refusing by name whatever we would get wrong.

transformers parses it, and so supplies each family's defaults. It accepts contradictions and drops
settings silently, so what it was given is checked against what it made.
"""

import copy
import logging
import re
from typing import Any

from mlc_paged.errors import UserError
from mlc_paged.options import check_integer
from relax_models.families import FAMILIES, MULTIMODAL, Family
from relax_models.families.config import MAX_LAYERS, Config
from relax_models.spec import ModelSpec

# Settings that change the output, with the only values that every family implements.
FIXED: dict[str, tuple[Any, ...]] = {
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attention_chunk_size": (),
    "per_layer_config": ({},),
}
PER_LAYER_SETTINGS = ("head_dim", "num_key_value_heads")
_OLD_SPELLINGS = ("rope_theta", "rope_scaling", "torch_dtype", "sliding_window", "head_dim")
_GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration")

log = logging.getLogger(__name__)


def read_spec(raw: dict[str, Any]) -> ModelSpec:
    """`raw` is a text model's config.json. Raises ValueError."""
    return family_of(raw).read(Config(parse(raw)))


def family_of(raw: dict[str, Any]) -> Family:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join([*FAMILIES, *MULTIMODAL])
        raise UserError(f"its model_type is {model_type!r}; use a model of type {known}.")
    return FAMILIES[model_type]


def parse(raw: dict[str, Any]) -> Any:
    """transformers' own config object."""
    _check_kind(raw)
    _check_settings(raw, family_of(raw))
    _check_spellings_agree(raw)
    _check_layer_count(raw)
    from transformers import AutoConfig

    try:
        parsed = AutoConfig.for_model(**copy.deepcopy(raw))
    except Exception as error:  # its validators raise types of their own
        raise UserError(f"config.json is invalid: {' '.join(str(error).split())}") from None
    known = {*AutoConfig.for_model(raw["model_type"]).to_dict(), *_OLD_SPELLINGS}
    for key in raw.keys() - known:
        if (meant := re.sub(r"[\s-]+", "_", key.strip().lower())) in known:
            raise UserError(f"{key!r} in config.json would be ignored. Spell it {meant}.")
    return parsed


def _check_kind(raw: dict[str, Any]) -> None:
    family = family_of(raw)
    classes = raw.get("architectures")
    for name in map(str, classes if isinstance(classes, list) else ()):
        if "For" in name and not any(suffix in name for suffix in _GENERATING_CLASSES):
            raise UserError(
                f"its architectures are {classes}; use a model that generates text (ForCausalLM)."
            )
    if raw.get("auto_map"):
        log.warning(
            "The checkpoint's own code (auto_map) is not run: it is built as a plain %s.",
            family.model_type,
        )


def _check_settings(raw: dict[str, Any], family: Family) -> None:
    for name, values in FIXED.items():
        if raw.get(name) not in (None, *values) and name not in family.implements:
            raise UserError(f"{name} is {raw[name]!r}, which is not implemented.")
    per_layer = raw.get("per_layer_config")
    for settings in per_layer.values() if isinstance(per_layer, dict) else ():
        for name in settings if isinstance(settings, dict) else ():
            if name not in PER_LAYER_SETTINGS:
                raise UserError(f"per_layer_config sets {name}, which is not implemented.")


def _check_layer_count(raw: dict[str, Any]) -> None:
    """transformers makes lists of this length, and indexes others without a check."""
    count = raw.get("num_hidden_layers", 1)
    check_integer("num_hidden_layers", count, 1, MAX_LAYERS)
    if isinstance(entries := raw.get("no_rope_layers"), list) and len(entries) < count:
        raise UserError(f"no_rope_layers must have an entry for each of {count} layers.")


def _check_spellings_agree(raw: dict[str, Any]) -> None:
    """Of two spellings transformers keeps one, and from `rope_parameters` it can lose the theta."""
    old, new = (raw.get(name) or {} for name in ("rope_scaling", "rope_parameters"))
    if not isinstance(old, dict) or not isinstance(new, dict):
        raise UserError("rope_scaling and rope_parameters must be JSON objects.")
    trained = "original_max_position_embeddings"
    of_full_layers = new.get("full_attention")  # where each type of layer has parameters
    ropes = (old, of_full_layers if isinstance(of_full_layers, dict) else new)
    spellings = {
        "dtype and torch_dtype": [raw.get("dtype"), raw.get("torch_dtype")],
        "num_experts and num_local_experts": [raw.get("num_experts"), raw.get("num_local_experts")],
        "RoPE's type and rope_type": [
            rope.get(key) for rope in ropes for key in ("type", "rope_type")
        ],
        "the values of rope_theta": [place.get("rope_theta") for place in (raw, *ropes)],
        f"the values of {trained}": [place.get(trained) for place in (raw, *ropes)],
    }
    for names, values in spellings.items():
        given = [value for value in values if value is not None]
        if any(value != given[0] for value in given):
            raise UserError(
                f"{names} in config.json disagree ({given}); keep one, in rope_parameters if "
                "it is RoPE's."
            )
    kept = {
        "rope_theta": raw.get("rope_theta"),
        "rope_type": old.get("type"),
        "type": old.get("rope_type"),
    } | old
    if old and (lost := [key for key, value in new.items() if kept.get(key) != value]):
        raise UserError(
            f"rope_scaling would override rope_parameters and lose its {lost[0]}; move all of "
            "it into rope_parameters."
        )
