"""Lists what programs can depend on, one fact a line, so that an addition only adds lines.

To record a release, run this in its checkout:

    python -m tests.release.surface > tests/release/surface-VERSION.json
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import runpy
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import pydantic

import mlc_paged
from mlc_paged import LLM, CompiledModel, SamplingParams, cli
from mlc_paged.options import BuildOptions, EngineOptions
from mlc_paged.server import protocols
from tests.checkpoints import TINY, artifact_for
from tests.commands import ROOT
from tests.conftest import Machine
from tests.server.conftest import MODEL, serving

SCHEMA = {"type": "boolean"}
COMMON_OPTIONS = [
    {"model": MODEL, "user": "me", "metadata": {"a": "b"}, "n": 2, "seed": 1},
    {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "logit_bias": {"5": 1}},
    {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1},
    {"stop": "never", "stop_token_ids": [0]},
    {"stop": ["never", "again"], "prompt_logprobs": 1},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"response_format": {"type": "text"}},
    {"response_format": {"type": "json_object"}},
    {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "a", "description": "b", "strict": True, "schema": SCHEMA},
        }
    },
    *({"structured_outputs": kind} for kind in ({"json": SCHEMA}, {"regex": "a+"})),
    *({name: SCHEMA} for name in ("json_schema", "guided_json")),
    *({name: json.dumps(SCHEMA)} for name in ("json_schema", "guided_json")),
    *({name: "a+"} for name in ("regex", "guided_regex")),
    # Clients send these, at values that ask for nothing.
    {"best_of": 1, "echo": False, "suffix": "", "min_tokens": 0, "length_penalty": 1},
    {"include_stop_str_in_output": False, "skip_special_tokens": True, "use_beam_search": False},
    {"modalities": ["text"], "service_tier": "auto", "store": False, "seed": None},
    {"tools": [], "tool_choice": "none", "parallel_tool_calls": True},
    {"temperature": -1},  # for the shape of an error
]
MESSAGES = [
    {"role": "system", "content": "a"},
    {"role": "developer", "content": [{"type": "text", "text": "b"}]},
    {"role": "assistant", "content": "c", "tool_calls": [], "annotations": []},
    {"role": "user", "content": "d", "name": "me"},
]
# Each route's plainest body, and its own options.
ROUTES = {
    "/v1/completions": (
        {"prompt": "a"},
        [
            *({"prompt": prompt} for prompt in (["a", "b"], [5, 6], [[5], [6]])),
            {"logprobs": 1, "add_special_tokens": False},
            {"logprobs": 1, "echo": True, "max_tokens": 0},
        ],
    ),
    "/v1/chat/completions": (
        {"messages": MESSAGES[-1:]},
        [
            {"messages": MESSAGES, "max_tokens": None, "max_completion_tokens": 2},
            {"logprobs": True, "top_logprobs": 1, "logit_bias": {"50": 100}},
        ],
    ),
}
# The other routes' plainest bodies. The greedy tokens are text, which gives a reply all its parts.
GREEDY = {"model": MODEL, "temperature": 0}
OTHER_BODIES = {
    "/v1/responses": [
        GREEDY | {"input": "a", "max_output_tokens": 16, "stream": stream}
        for stream in (False, True)
    ],
    "/v1/messages": [
        GREEDY | {"messages": MESSAGES[-1:], "max_tokens": 16, "stream": stream}
        for stream in (False, True)
    ],
    "/v1/messages/count_tokens": [{"model": MODEL, "messages": MESSAGES[-1:]}],
    "/tokenize": [{"prompt": "a", "return_token_strs": True}, {"messages": MESSAGES[-1:]}],
    "/detokenize": [{"tokens": [5, 6]}],
}
LIBRARY_FUNCTIONS = (
    "allocate_kv_cache",
    "copy_blocks",
    "decode",
    "decode_multi_query",
    "evaluate_multi_query",
    "get_metadata",
    "prefill",
)


def _help_of(run):
    text = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)  # for tyro's boxes
    with (
        mock.patch.dict(os.environ, COLUMNS="1000"),
        mock.patch.object(sys, "path", [str(ROOT / "scripts"), *sys.path]),
        mock.patch.object(sys, "argv", ["command", "--help"]),
        contextlib.redirect_stdout(text),
        contextlib.suppress(SystemExit),
    ):
        run()
    return _in_one_column(text.buffer.getvalue().decode())


def _in_one_column(text):
    """tyro puts the boxes of a long help side by side."""
    lines = text[text.index("╭") :].splitlines()
    boxes = [box.span() for box in re.finditer("╭.*?╮", lines[0])]
    return "\n".join(line[start:end] for start, end in boxes for line in lines)


def _flags_in(command, text):
    yield command
    text = re.sub(r",\s*│\n│ (?=\w)", ",", text)  # a long list of choices is wrapped
    entries = re.split(r"^│ (?=\S)", text, flags=re.MULTILINE)[1:]
    for entry in entries:
        words = " ".join(entry.replace("│", " ").split())
        words = re.sub(r" [A-Z]+(?=, -)", "", words)  # as in -i PATH, --input PATH
        found = re.match(r"((?:--?\w+(?:, )?)*) ?(\{\S*\}|[A-Z]+(?:\|\w+)*(?= ))?", words)
        names = found[1].split(", ") if found[1] else ["(positional)"]
        yield from (f"{command} {name}" for name in names)
        facts = [f"takes {value}" for value in re.findall(r"[\w-]+", found[2] or "")]
        facts += [f"defaults to {value}" for value in re.findall(r"\(default: (.*?)\)", words)[:1]]
        for name in names:
            yield from (f"{command} {name} {fact}" for fact in facts if "--no_" not in name)


def flags():
    for name in cli.COMMANDS:
        text = _help_of(lambda name=name: cli.main([name, "--help"]))
        yield from _flags_in(f"mlc-paged {name}", text)
    docs = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    for path in [ROOT / "build.py", *ROOT.glob("scripts/*.py")]:
        if path.name in docs:
            text = _help_of(lambda path=path: runpy.run_path(str(path), run_name="__main__"))
            yield from _flags_in(path.relative_to(ROOT).as_posix(), text)
    # The C++ runner's usage is read from its source, since compiling it takes long.
    for path in [ROOT / "scripts/run_llama_batched.cc", *ROOT.glob("scripts/runner/*.h")]:
        for flag in re.findall(r"^  (--\w+)", path.read_text(), re.MULTILINE):
            yield f"scripts/run_llama_batched.cc {flag}"
    for target in re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE):
        yield f"make {target}"


def _parameters_of(name, function):
    yield name
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.default is not parameter.empty:
            yield f"{name} takes {parameter.name}={parameter.default}"
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            required.append(parameter.name)
    yield f"{name} requires {required}"


def python(artifact):
    for name in mlc_paged.__all__:
        kind = getattr(mlc_paged, name)
        yield from _parameters_of(name, kind)
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if not method.startswith("_"):
                yield from _parameters_of(f"{name}.{method}", function)
    for field in (*dataclasses.fields(BuildOptions), *dataclasses.fields(EngineOptions)):
        yield f"LLM takes {field.name}={field.default}"

    llm = LLM(artifact, num_blocks=16)
    [result] = llm.generate("ab", SamplingParams(logprobs=0, prompt_logprobs=0, max_tokens=1))
    [logprob] = result.prompt_logprobs[1].values()
    for name, value in {"result": result, "output": result.outputs[0], "logprob": logprob}.items():
        for field in dataclasses.fields(value):
            yield f"{name}.{field.name} is {type(getattr(value, field.name)).__name__}"
    yield from (f"LLM.stats() has {key}" for key in llm.stats())


def library(artifact):
    model = CompiledModel(artifact)
    yield from (name for name in LIBRARY_FUNCTIONS if callable(model.library[name]))
    yield from (f"get_metadata has {key}" for key in model.metadata)
    yield from (f"a weight's metadata has {key}" for key in model.metadata["weights"][0])
    yield f"block_size is {model.block_size}"


def header():
    source = "".join(path.read_text() for path in (ROOT / "mlc_paged/include").rglob("*.h"))
    source = re.sub(r"//.*", "", source)
    yield from re.findall(r"^(using Tensor = .*;|struct Error : \S+)", source, re.MULTILINE)
    members = re.search(r"^class Model \{\s*public:(.*?)^ private:", source, re.M | re.DOTALL)[1]
    # A member starts at the class's indent, and its declaration ends before its body.
    for declaration in re.findall(r"^  (\w[^{;]*?)\s*(?:\{|;| : )", members, re.MULTILINE):
        if "detail::" not in declaration:
            yield f"Model: {' '.join(declaration.split())}"


def _fields_of(value, path):
    """The path of each field. Keys that are tokens differ from run to run, and count as one."""
    if isinstance(value, list):
        for item in value:
            yield from _fields_of(item, f"{path}[]")
    elif isinstance(value, dict):
        has_tokens = path.endswith(("prompt_logprobs[]", "logprobs.top_logprobs[]"))
        for key, item in value.items():
            inner = f"{path}.{'*' if has_tokens else key}"
            yield inner
            yield from _fields_of(item, inner)


def _replies_in(text):
    if not text.startswith(("data: ", "event: ")):
        return [json.loads(text)]
    return [json.loads(event) for event in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]


def _options_of(kind, path, outer=()):
    """The path of each field that a body is read for."""
    if not (inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel)):
        for inner in typing.get_args(kind):
            yield from _options_of(inner, path, outer)
    elif kind not in outer:  # some hold others of their own kind
        for name, field in kind.model_fields.items():
            inner = f"{path}.{field.alias or name}"
            yield inner
            yield from _options_of(field.annotation, inner, (*outer, kind))


def _post(server, route, plainest, options):
    status, text = server.fetch(route, plainest | options)
    yield f"POST {route} {json.dumps(options)} gives {status}"
    kind = "event" if options.get("stream") else "reply"
    for reply in _replies_in(text):
        yield from _fields_of(reply, f"POST {route} {kind}")


def http(server):
    for route, body in protocols.ROUTES.items():
        yield from _options_of(body, f"POST {route} body")
    for route, (plainest, own_options) in ROUTES.items():
        for options in [*COMMON_OPTIONS, *own_options]:
            yield from _post(server, route, plainest | {"max_tokens": 2}, options)
    for route, bodies in OTHER_BODIES.items():
        for body in [*bodies, {"model": 0}]:  # the last for the shape of an error
            yield from _post(server, route, {}, body)
    for route in ("/health", "/metrics", "/version", "/v1/models", f"/v1/models/{MODEL}"):
        status, text = server.fetch(route)
        yield f"GET {route} gives {status}"
        if route.startswith(("/v1", "/version")):
            yield from _fields_of(json.loads(text), f"GET {route} reply")
    metrics = server.fetch("/metrics")[1]
    for name, kind in re.findall(r"^# TYPE (mlc_paged_\w+) (\w+)", metrics, re.MULTILINE):
        if not name.endswith("_created"):  # the client library's own
            yield f"{name} is a {kind}"


def _record():
    with tempfile.TemporaryDirectory() as folder:
        artifact = artifact_for(Machine("cpu", Path(folder)), TINY)
    with serving(artifact, "--served_model_name", MODEL, "--num_blocks", 200) as server:
        parts = {
            "flags": flags(),
            "python": python(artifact),
            "library": library(artifact),
            "header": header(),
            "http": http(server),
        }
        return {name: sorted(set(facts)) for name, facts in parts.items()}


if __name__ == "__main__":
    print(json.dumps(_record(), indent=1))
