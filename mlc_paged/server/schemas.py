"""The request bodies. An option that is not here is refused by name."""

import dataclasses
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mlc_paged.engine.params import SamplingParams
from mlc_paged.server.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_N = 128
MAX_CHOICES = 1024  # prompts × n
MAX_TOP_LOGPROBS = 20

# Options that we lack, with the values at which they change nothing. Clients often send these.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "service_tier": ("auto", "default"),
    "skip_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none",),
    "tools": ([],),
    "use_beam_search": (False,),
}

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Schema = dict[str, Any] | str


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None
            and (name in cls.model_fields or value not in _NEUTRAL.get(name, ()))
        }


class NamedSchema(Strict):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                400,
                "response_format has a json_schema if and only if that is its type.",
                "response_format",
            )
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Strict):
    json_: Schema | None = Field(default=None, alias="json")
    regex: str | None = None


class StreamOptions(Strict):
    include_usage: bool = False


class Body(Strict):
    """What both routes take. The sampling options have the names of `SamplingParams`."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=1024)
    ignore_eos: bool = False
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    prompt_logprobs: TopCount | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: Schema | None = None
    regex: str | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    user: str = ""  # labels for the caller's own records
    metadata: dict[str, str] = {}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate(json.loads(data))
        except ValidationError as error:
            raise _explain(error) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}") from None
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        if body.stream and body.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed.", "prompt_logprobs")
        return body

    def _params(self, **changes: Any) -> SamplingParams:
        outputs, asked = self.structured_outputs, self.response_format
        schemas = [
            s
            for s in (
                self.json_schema,
                self.guided_json,
                outputs.json_,
                asked and asked.as_schema(),
            )
            if s is not None
        ]
        regexes = [r for r in (self.regex, self.guided_regex, outputs.regex) if r is not None]
        if len(schemas) + len(regexes) > 1:
            raise ApiError(400, "Give only one schema, response_format or regex.")
        settings = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(SamplingParams)
        }
        settings["json_schema"], settings["regex"] = (
            next(iter(schemas), None),
            next(iter(regexes), None),
        )
        settings["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return SamplingParams(**settings | changes)


FailFast = Field(min_length=1, fail_fast=True)  # one error, and not one for each token


class CompletionBody(Body):
    prompt: (
        str
        | Annotated[list[int], FailFast]
        | Annotated[list[str], FailFast]
        | Annotated[list[Annotated[list[int], FailFast]], FailFast]
    )
    max_tokens: int | None = 16
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)

    @property
    def echoes_only(self) -> bool:
        return self.echo and self.max_tokens == 0

    def params(self) -> SamplingParams:
        counts = [
            n for n in (self.prompt_logprobs, self.logprobs if self.echo else None) if n is not None
        ]
        return self._params(
            max_tokens=1 if self.echoes_only else self.max_tokens,
            prompt_logprobs=max(counts, default=None),
        )


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] | str
    name: str | None = None

    def plain(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatBody(Body):
    messages: Annotated[list[Message], FailFast]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return self._params(max_tokens=limit, logprobs=self.top_logprobs if self.logprobs else None)


def _explain(error: ValidationError) -> ApiError:
    """Of a union's complaints, the deepest is about the form that the caller meant."""
    problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
    path = [
        str(part) for part in problem["loc"] if "[" not in str(part) and part not in ("str", "int")
    ]
    name = ".".join(path)[:200] or "body"
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{name} is not supported.", name, "unsupported_parameter")
    return ApiError(400, f"{name}: {problem['msg']}.", name)
