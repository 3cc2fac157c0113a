"""The options that the command line and the Python API share. Their docstrings are the help text."""

import dataclasses
import numbers
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mlc_paged.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CACHE_TYPE = "vllm"


def check_integer(name: str, value: Any, least: int, most: int | None = None) -> None:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UserError(f"{name} must be an integer {bounds}, not {value!r}.")


def check_choices(options: Any) -> None:
    """Enforces a dataclass's `Literal` fields for callers that no argument parser stands before."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        for kind in (field.type, *typing.get_args(field.type)):
            choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else None
            if choices and value not in (*choices, field.default):
                raise UserError(
                    f"Unknown {field.name} {value!r}. Use one of: {', '.join(choices)}."
                )


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    paged_kv_cache_type: Literal["vllm", "flash-decoding"] | None = None
    """vllm (blocks of 16 tokens; the default) or flash-decoding (blocks of 256)."""
    use_vllm_attention: bool = False
    """Deprecated: the same as --paged_kv_cache_type vllm."""
    target: str = "auto"
    """auto, cpu, cuda, or a form like cuda:sm_90a to cross-compile with no GPU present."""
    quantization: Literal["auto", "q0f32", "q0f16", "q0bf16"] = "auto"
    """The precision of the weights and the cache. auto keeps the checkpoint's."""
    kv_cache_dtype: Literal["auto"] = "auto"
    """auto stores keys and values in the precision of the weights."""
    max_seq_len: int | None = None
    """The most tokens in one sequence. By default the model's own limit."""
    artifact_path: Path = Path("dist")
    """The folder in which the artifact's folder is made."""
    build_model_only: bool = False
    """Only compile the library. This needs only config.json."""
    convert_weights_only: bool = False
    """Only convert the weights. This needs no TVM compiler."""

    def __post_init__(self) -> None:
        check_choices(self)
        if self.max_seq_len is not None:
            check_integer("max_seq_len", self.max_seq_len, 1)
        if self.use_vllm_attention and self.paged_kv_cache_type not in (None, "vllm"):
            raise UserError(
                f"--use_vllm_attention contradicts --paged_kv_cache_type {self.paged_kv_cache_type}. "
                "Drop the first, which is deprecated."
            )
        if self.build_model_only and self.convert_weights_only:
            raise UserError(
                "--build_model_only and --convert_weights_only exclude each other. Give neither to do both."
            )

    @property
    def requested_cache_type(self) -> str | None:
        return "vllm" if self.use_vllm_attention else self.paged_kv_cache_type
