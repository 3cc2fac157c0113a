import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from mlc_paged import LLM, SamplingParams
from tests import reference
from tests.checkpoints import TINY, artifact_for, byte_tokenizer, smollm2
from tests.server.conftest import MODEL, serving

HELLO = [{"role": "user", "content": "Hello"}]
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def llm(cpu):
    return LLM(artifact_for(cpu, TINY))


def complete(server, stream=False, extra=None, **options):
    """Each choice's (text, finish reasons), and the usage."""
    is_chat = "messages" in options
    route = server.client.chat.completions if is_chat else server.client.completions
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = route.create(model=MODEL, extra_body=extra, **options)
    chunks, choices = list(reply) if stream else [reply], {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        text = (choice.delta if stream else choice.message).content if is_chat else choice.text
        before, reasons = choices.get(choice.index, ("", []))
        choices[choice.index] = (
            before + text,
            reasons + [choice.finish_reason] * bool(choice.finish_reason),
        )
    return [choices[index] for index in range(len(choices))], chunks[-1].usage


def expected(results):
    return [
        (output.text, [output.finish_reason]) for result in results for output in result.outputs
    ]


@streamed_or_not
def test_every_sampling_option_reaches_the_engine(server, llm, stream):
    shared = {
        "n": 3,
        "seed": 5,
        "temperature": 0.8,
        "top_p": 0.9,
        "max_tokens": 25,
        "stop": ["zz"],
        "presence_penalty": 0.5,
        "frequency_penalty": 0.3,
    }
    extra = {
        "top_k": 40,
        "min_p": 0.01,
        "repetition_penalty": 1.2,
        "ignore_eos": True,
        "stop_token_ids": [70],
    }
    prompts = ["seventeen tokens.", "b"]
    want = llm.generate(prompts, SamplingParams(**shared, **extra, logit_bias={70: 2}))
    choices, usage = complete(server, stream, extra, prompt=prompts, logit_bias={"70": 2}, **shared)
    assert choices == expected(want)
    assert usage.prompt_tokens == 18
    assert usage.completion_tokens == sum(
        len(o.token_ids) for result in want for o in result.outputs
    )
    assert usage.total_tokens == 18 + usage.completion_tokens


@pytest.mark.parametrize("prompt", [[5, 6, 7], [[5, 6, 7], [8]]])
def test_token_ids_as_prompts(server, llm, prompt):
    prompts = [
        {"prompt_token_ids": ids} for ids in (prompt if isinstance(prompt[0], list) else [prompt])
    ]
    assert complete(server, prompt=prompt, temperature=0)[0] == expected(
        llm.generate(prompts, SamplingParams(temperature=0))
    )


@streamed_or_not
def test_chat_takes_strings_and_text_parts(server, llm, stream):
    want = expected(llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=9)))
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    for messages in (HELLO, parts):
        assert (
            complete(server, stream, messages=messages, temperature=0, max_completion_tokens=9)[0]
            == want
        )


@streamed_or_not
@pytest.mark.parametrize(
    ("max_tokens", "want"), [(20, ("ab", ["stop"])), (4, ("ab<E", ["length"]))]
)
def test_a_stop_string_that_spans_tokens(server, stream, max_tokens, want):
    assert complete(
        server, stream, {"regex": "ab<END>x+"}, prompt="a", stop="<END>", max_tokens=max_tokens
    )[0] == [want]
    server.wait_until_idle()


def test_a_character_of_several_tokens_streams_whole(server):
    options = {"model": MODEL, "messages": HELLO, "stream": True, "logprobs": True}
    chunks = [
        c.choices[0]
        for c in server.client.chat.completions.create(
            **options, extra_body={"guided_regex": "a\U0001f99cb"}
        )
    ]
    assert chunks[0].delta.role == "assistant"
    assert [chunk.delta.content for chunk in chunks if chunk.delta.content] == [
        "a",
        "\U0001f99c",
        "b",
    ]
    assert (
        bytes(
            b for chunk in chunks for entry in chunk.logprobs.content for b in entry.bytes
        ).decode()
        == "a\U0001f99cb"
    )


@pytest.mark.parametrize("include_usage", [False, True])
def test_usage_comes_in_a_last_chunk_only_on_request(server, include_usage):
    body = {
        "prompt": "a",
        "stream": True,
        "max_tokens": 3,
        "ignore_eos": True,
        "stream_options": {"include_usage": include_usage},
    }
    *events, done, end = server.fetch("/v1/completions", body)[1].split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, end) == ("data: [DONE]", "")
    assert [(c["choices"], c["usage"]["total_tokens"]) for c in chunks if c.get("usage")] == [
        ([], 4)
    ] * include_usage
    assert bool(chunks[-1]["choices"]) != include_usage


def test_usage_counts_cached_tokens(server):
    cached = [
        complete(server, prompt=[9] * 40)[1].prompt_tokens_details.cached_tokens for _ in range(2)
    ]
    assert cached == [0, 32]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(server, max_tokens):
    text = "The quick brown fox jumps over the lazy dog."
    options = {
        "prompt": text,
        "echo": True,
        "logprobs": 2,
        "max_tokens": max_tokens,
        "temperature": 0,
    }
    (choice,) = server.client.completions.create(model=MODEL, **options).choices
    ids = byte_tokenizer().encode(text)
    want = reference.logprobs(TINY.folder, ids)
    logprobs = choice.logprobs
    assert choice.text.startswith(text)
    assert len(logprobs.tokens) == len(ids) + max_tokens
    assert (logprobs.tokens[: len(ids)], logprobs.text_offset[: len(ids)]) == (
        list(text),
        list(range(len(ids))),
    )
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    np.testing.assert_allclose(
        logprobs.token_logprobs[1 : len(ids)], want[range(len(ids) - 1), ids[1:]], atol=1e-4
    )
    np.testing.assert_allclose(
        [max(top.values()) for top in logprobs.top_logprobs[1 : len(ids)]],
        want[:-1].max(1),
        atol=1e-4,
    )


def test_chat_logprobs(server, llm):
    options = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "max_tokens": 5, "seed": 1}
    entries = (
        server.client.chat.completions.create(model=MODEL, **options).choices[0].logprobs.content
    )
    (result,) = llm.chat(HELLO, SamplingParams(max_tokens=5, seed=1))
    tokens = result.outputs[0].token_ids
    want = reference.logprobs(TINY.folder, result.prompt_token_ids + tokens)[-len(tokens) - 1 : -1]
    np.testing.assert_allclose(
        [entry.logprob for entry in entries], want[range(len(tokens)), tokens], atol=1e-4
    )
    np.testing.assert_allclose(
        [[top.logprob for top in entry.top_logprobs] for entry in entries],
        -np.sort(-want)[:, :3],
        atol=1e-4,
    )


def test_prompt_logprobs_in_vllms_form(server):
    reply = json.loads(server.fetch("/v1/completions", {"prompt": [5, 6], "prompt_logprobs": 0})[1])
    first, second = reply["choices"][0]["prompt_logprobs"]
    assert first is None
    assert second["6"]["logprob"] == pytest.approx(
        reference.logprobs(TINY.folder, [5])[0, 6], abs=1e-4
    )


def test_response_formats(server):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    ((text, reasons),), _ = complete(server, messages=HELLO, response_format=wanted)
    assert (list(json.loads(text)), reasons) == (["a"], ["stop"])
    close = {str(byte_tokenizer().encode("}")[0]): 100}
    assert complete(
        server, messages=HELLO, response_format={"type": "json_object"}, logit_bias=close
    )[0] == [("{}", ["stop"])]


def test_extreme_settings_give_the_argmax(server):
    texts = [
        complete(server, prompt="a", **settings)[0]
        for settings in ({"temperature": 0}, {"temperature": 1e-12}, {"top_p": 1e-9}, {"top_p": 0})
    ]
    assert texts[1:] == texts[:-1]


BAD_COMPLETIONS = [
    (b"{", "not valid JSON"),
    (b"[" * 200_000, "levels of nesting"),
    (b"\xff", "not valid JSON"),
    (b"[]", "body"),
    (b'{"prompt": "a", "temperature": NaN}', "temperature"),
    (b'{"prompt": "\\ud83d"}', "surrogate"),
    (b'{"prompt": "a", "regex": "\\ud83d"}', "regex"),
    (
        {
            "prompt": "a",
            "json_schema": {"type": "object", "properties": {f"k{i}": {} for i in range(2500)}},
        },
        "json_schema",
    ),
    ({}, "prompt"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[5], [258]]}, "258"),
    ({"prompt": [2**70]}, "vocabulary"),
    ({"prompt": [1.5] * 100_000}, "prompt"),
    ({"prompt": ["a"] * 1025}, "at most 1024"),
    ({"prompt": "a", "stop_token_ids": [5] * 2000}, "2000 items, and can have at most 1024"),
    ({"prompt": "a" * 5_000_000}, "context length"),
    ({"prompt": "a" * 1000, "max_tokens": 25}, "context length is 1024"),
    *(
        ({"prompt": "a", name: value}, name)
        for name, value in [
            *[
                ("max_tokens", 0),
                ("max_tokens", "5"),
                ("n", 129),
                ("temperature", -1),
                ("top_p", -0.1),
                ("logprobs", 21),
                ("seed", 2**70),
            ],
            *[
                ("logit_bias", {"258": 1}),
                ("logit_bias", {"x": 1}),
                ("logit_bias", {"5": 101}),
                ("stop", ["a"] * 65),
                ("stop", ""),
            ],
            *[
                ("best_of", 2),
                ("suffix", "x"),
                ("min_tokens", 40),
                ("use_beam_search", True),
                ("stream_options", {"include_usage": True}),
            ],
            *[
                ("regex", "("),
                ("regex", "a" * 200_000),
                ("response_format", {"type": "json_schema"}),
            ],
        ]
    ),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
    ({"messages": [{"role": "user"}]}, "messages[0] needs a role, and content"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        "messages.0.content.0: A part of type 'image_url' cannot be read",
    ),
    ({"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, "--tool_call_parser"),
    ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
    (
        {
            "messages": HELLO,
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}},
        },
        "json_schema",
    ),
]


def test_bad_requests_get_400_by_name_and_disturb_no_stream(server):
    options = {"prompt": "steady", "temperature": 0, "max_tokens": 1000}
    want = complete(server, True, {"ignore_eos": True}, **options)[0]
    with ThreadPoolExecutor(1) as pool:
        steady = pool.submit(complete, server, True, {"ignore_eos": True}, **options)
        for path, cases in (
            ("/v1/completions", BAD_COMPLETIONS),
            ("/v1/chat/completions", BAD_CHATS),
        ):
            for body, message in cases:
                status, text = server.fetch(path, body)
                error = json.loads(text)["error"]
                assert (status, error["type"]) == (400, "invalid_request_error"), str(body)[:80]
                assert message in error["message"]
        assert steady.result()[0] == want
    server.wait_until_idle()


def test_options_that_ask_for_nothing_are_accepted(server):
    body = {
        "messages": HELLO,
        "max_tokens": 1,
        "tools": [],
        "tool_choice": "none",
        "stop": None,
        "audio": None,
        "user": "u",
    }
    assert server.fetch("/v1/chat/completions", body)[0] == 200


def test_models_health_and_unknown_names(server):
    (model,) = server.client.models.list().data
    assert (model.id, model.max_model_len) == (MODEL, 1024)
    assert server.client.models.retrieve(MODEL) == model
    assert server.fetch("/health")[0] == 200
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"
    assert json.loads(server.fetch("/v1/nothing")[1])["error"]["type"] == "not_found_error"


def test_a_body_past_the_limit_gets_413_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n"
        )
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    with pytest.raises(openai.APIStatusError, match="413"):
        server.client.post("/completions", cast_to=object, content=iter([b" " * 2**20] * 9))


def test_metrics_count_a_request_and_the_log_omits_it(server):
    before = server.metrics()
    complete(server, extra={"ignore_eos": True}, prompt="a secret", max_tokens=5, n=2)
    server.wait_until_idle()
    names = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "time_to_first_token_seconds_count",
        "time_between_tokens_seconds_count",
    ]
    assert [server.metrics()[name] - before[name] for name in names] == [8, 10, 2, 8]
    assert "secret" not in server.log.read_text()


def test_smollm2_chats_with_a_draft(cpu):
    threads = os.environ | {"TVM_NUM_THREADS": "2"}  # the other tests' servers may have only one
    with serving(artifact_for(cpu, smollm2()), "--draft", "ngram", env=threads) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(
            model=server.client.models.list().data[0].id, messages=messages, temperature=0
        )
        assert re.search("capital of France is Paris", reply.choices[0].message.content)
        assert server.metrics()["draft_accepted_tokens_total"] > 0


def test_an_artifact_with_no_tokenizer_serves_token_ids(cpu):
    with serving(cpu.folder / artifact_for(cpu, TINY).name, "--load_format", "dummy") as server:
        status, text = server.fetch("/v1/completions", {"prompt": [5, 6], "ignore_eos": True})
        assert (status, json.loads(text)["usage"]["completion_tokens"]) == (200, 16)
        for body in ({"prompt": "a"}, {"prompt": [5], "logprobs": 1, "stream": True}):
            status, text = server.fetch("/v1/completions", body)
            assert (status, "no tokenizer" in text) == (400, True)
