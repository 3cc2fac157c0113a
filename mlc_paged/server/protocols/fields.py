"""What becomes of each field of a body: it is read, refused by name, or passed over."""

import functools
import logging
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from mlc_paged.server.errors import ApiError

MAX_UNKNOWN_FIELDS = 64  # in one object
MAX_LOGGED_NAMES = 100

# pydantic would report every bad item of a list, in seconds and gigabytes.
FailFast = Field(fail_fast=True)
NonEmpty = Field(min_length=1, fail_fast=True)

Refused = dict[str, tuple[Any, ...]]
"""Options that would change the answer, with the values at which they do not."""

# Labels, hints for a cache, and what clients echo from an earlier reply.
_HARMLESS = {
    "annotations", "cache_control", "cache_prompt", "caller", "citations", "client_metadata",
    "context_management", "continuous_usage_stats", "defer_loading", "eager_input_streaming",
    "encrypted_content", "id", "include_obfuscation", "index", "inference_geo", "logprobs",
    "metadata", "parsed", "parsed_arguments", "phase", "prediction", "priority",
    "prompt_cache_key", "prompt_cache_retention", "refusal", "request_id", "safety_identifier",
    "service_tier", "signature", "spaces_between_special_tokens", "speed", "status", "store",
    "user", "verbosity",
}  # fmt: skip

log = logging.getLogger(__name__)
_logged_names: set[str] = set()


def pass_over(name: str) -> None:
    """Logs a name the first time, and only so many names."""
    name = ascii(name[:100])
    if name not in _logged_names and len(_logged_names) < MAX_LOGGED_NAMES:
        _logged_names.add(name)
        log.warning("A request has %s, which is unknown here and is passed over.", name)


class Fields(BaseModel):
    """A JSON object. A null counts as left out."""

    model_config = ConfigDict(strict=True)
    refused: ClassVar[Refused] = {}

    @classmethod
    @functools.cache
    def _names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        names = cls._names()
        if len(fields) > len(names) + MAX_UNKNOWN_FIELDS:
            raise ValueError(f"it has over {MAX_UNKNOWN_FIELDS} unknown fields")
        kept = {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in names:
                kept[name] = value
            elif name in cls.refused:
                if value not in cls.refused[name]:
                    raise PydanticCustomError("unsupported", "Not supported", {"name": name})
            elif name not in _HARMLESS:
                pass_over(name)
        return kept


def explain(error: ValidationError) -> ApiError:
    """Of a union's complaints, the deepest is about the form that the caller meant."""
    problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
    path = [
        str(part) for part in problem["loc"] if "[" not in str(part) and part not in ("str", "int")
    ]
    if problem["type"] == "unsupported":
        name = ".".join([*path, problem["ctx"]["name"]])
        return ApiError(400, f"{name} is not supported.", name, "unsupported_parameter")
    name = ".".join(path)[:200] or "body"
    if problem["type"] == "too_long":
        count, limit = problem["ctx"]["actual_length"], problem["ctx"]["max_length"]
        return ApiError(400, f"{name} has {count} items, and can have at most {limit}.", name)
    return ApiError(400, f"{name}: {problem['msg'].removeprefix('Value error, ')}.", name)
