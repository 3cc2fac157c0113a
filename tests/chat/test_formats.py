"""Each format's grammar and parser agree with each other, and with the JSON schemas."""

import functools
import json
import random
import threading

import jsonschema
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mlc_paged import SamplingParams
from mlc_paged.engine.constraints import Constraints
from mlc_paged.engine.grammar.compiler import GrammarCompiler
from mlc_paged.text.chat.conversation import Chat
from mlc_paged.text.chat.reply import ReplyParser
from mlc_paged.text.detokenizer import Detokenizer, Token
from tests.chat.models import END, END_THINK, SIGNS, tokenizer_of, tokenizer_with, tool

STRING = {"type": "string"}
CODE = '    if a:\n\n        print("</tool_call> {}\\n", 雪)  \n'
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/t"}}}}
TOOLS = [
    tool("run", code=STRING, line_={"type": "integer"}),
    tool("run_all"),
    tool(
        "mixed",
        flag={"type": "boolean"},
        mode_={"enum": ["a", "ab", 3]},
        note_={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        rows_={"type": "array", "items": {"type": "number"}, "minItems": 1, "maxItems": 2},
        size_={"type": "integer", "minimum": 2, "maximum": 9},
        tree_={"$ref": "#/$defs/t"},
        zip_={"type": "string", "pattern": "^[0-9]{3}/$"},
    ),
]
TOOLS[2]["function"]["parameters"]["$defs"] = {"t": TREE | {"additionalProperties": False}}
SCHEMAS = {entry["function"]["name"]: entry["function"]["parameters"] for entry in TOOLS}
MIXED = {"flag": True, "note": None, "rows": [1.5], "tree": {"kids": [{}]}, "zip": "123/"}
CALLS = [("run", {"code": CODE, "line": 12}), ("run_all", {}), ("mixed", MIXED)]

each_format = pytest.mark.parametrize("name", SIGNS)
each_spelling = pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "text"])
compiler_of = functools.cache(GrammarCompiler)


class Reply:
    """The grammar and the parser for one request."""

    def __init__(self, tokenizer, params=None, tools=TOOLS, **options):
        self.tokenizer = tokenizer
        chat = Chat(messages=[{"role": "user", "content": "Hi"}], tools=tools, **options)
        self.prompt = tokenizer.prepare_chat(chat)
        self.params = params or SamplingParams()

    def grammar(self):
        frame = Constraints.of(self.tokenizer, self.params, self.prompt).frame
        source = self.params.grammar_source
        return compiler_of(self.tokenizer).start_of(source, frame, threading.Event()).fork()

    def allowed(self, grammar):
        grammar.compute_mask()
        assert not grammar.error
        if not len(grammar.mask):
            return list(range(self.tokenizer.size))
        bits = np.unpackbits(grammar.mask.view(np.uint8), bitorder="little")
        return np.flatnonzero(bits[: self.tokenizer.size]).tolist()

    def accepts(self, ids):
        grammar = self.grammar()
        for token in ids:
            if grammar.is_complete or token not in self.allowed(grammar):
                return False
            grammar.consume(token)
        return grammar.is_complete or END in self.allowed(grammar)

    def ids(self, *texts):
        """A text in a list is spelled out, with no marker's token in it."""
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False)
        runs = [text[0] if isinstance(text, list) else [text] for text in texts]
        return [token for run in runs for part in run for token in encode(part)]

    def parse(self, ids, finish_reason="stop", stops=()):
        parser = ReplyParser(self.prompt.reply)
        decoded = Detokenizer(self.tokenizer, [0], stops).push(
            ids, is_last=True, ends_on_stop_token=False
        )
        parser.push(decoded.tokens, finish_reason)
        return parser

    def spelled_calls(self, calls):
        """`</tool_call>` in an argument is text, and not that token."""
        entries = [{"function": {"name": name, "arguments": given}} for name, given in calls]
        before, inner, after = self.prompt.reply.calls.write(entries).partition('("</tool_call>')
        if not inner:
            before, inner, after = before.partition('(\\"</tool_call>')
        return self.ids(before, [inner], after)


def calls_of(parser):
    return [(call.name, json.loads(call.text)) for call in parser.answer.calls]


def summary(parser):
    return [(b.kind, b.name, b.text, b.is_complete) for b in parser.answer.blocks]


@each_format
@each_spelling
def test_written_calls_pass_the_grammar_and_are_read_back(name, as_tokens):
    reply = Reply(tokenizer_of(name, as_tokens))
    assert name.startswith(reply.prompt.reply.calls.names[0])
    for calls in [[call] for call in CALLS] + ([] if name == "llama3_json" else [CALLS]):
        ids = reply.spelled_calls(calls)
        assert reply.accepts(ids)
        parser = reply.parse(ids)
        assert calls_of(parser) == calls
        assert parser.answer.text_of("content") == ""
        assert parser.finish_reason("stop") == "tool_calls"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "run", "arguments": {"code": "1"}}\n</tool_call>'),
        (
            "qwen3_xml",
            "<tool_call>\n<function=run>\n<parameter=code>\n1\n</parameter>\n</function>\n"
            "</tool_call>",
        ),
        ("llama3_json", '<|python_tag|>{"name": "run", "parameters": {"code": "1"}}'),
        ("llama3_json", '{"type": "function", "name": "run", "parameters": {"code": "1"}}'),
        ("mistral", '[TOOL_CALLS]run[ARGS]{"code": "1"}'),
        ("mistral_list", '[TOOL_CALLS] [{"name": "run", "arguments": {"code": "1"}}]'),
        ("granite", '<|tool_call|>[{"name": "run", "arguments": {"code": "1"}}]'),
        ("granite_3_1", '<|tool_call|>[{"name": "run", "arguments": {"code": "1"}}]'),
        ("granite_3_1", '<tool_call>[{"arguments": {"code": "1"}, "name": "run"}]'),
        ("gemma4", '<|tool_call>call:run{code:<|"|>1<|"|>}<tool_call|>'),
    ],
)
def test_a_call_as_the_models_write_it(name, text):
    reply = Reply(tokenizer_of(name))
    assert reply.accepts(reply.ids(text))
    assert calls_of(reply.parse(reply.ids(text))) == [("run", {"code": "1"})]
    assert not reply.accepts(reply.ids(text.replace("run", "walk")))
    assert not reply.accepts(reply.ids(text.replace("code", "mode")))


@pytest.mark.parametrize(
    ("types", "value"),
    [(["integer", "null"], None), (["string", "null"], None), ("string", "None")],
)
def test_qwens_xml_has_null_as_its_template_writes_it(types, value):
    reply = Reply(tokenizer_of("qwen3_xml"), tools=[tool("f", x={"type": types})])
    ids = reply.ids(
        "<tool_call>\n<function=f>\n<parameter=x>\nNone\n</parameter>\n</function>\n</tool_call>"
    )
    assert reply.accepts(ids)
    assert calls_of(reply.parse(ids)) == [("f", {"x": value})]


def random_reply(reply, rng, start=()):
    """Any tokens that the grammar allows, with a taste for those that end something."""
    grammar = reply.grammar()
    enders = reply.ids('"]},', '<|"|>', "</think>")
    ids = []
    planned = list(start)
    while len(ids) < 600 and not grammar.is_complete:
        allowed = reply.allowed(grammar)
        if not planned and rng.random() < 0.1:
            planned = reply.ids(rng.choice(["\n</parameter>", '<|"|>', "</think>"]))
        if not planned or planned[0] not in allowed:
            liked = [token for token in [END, *enders] if token in allowed]
            planned = [rng.choice(liked if liked and rng.random() < 0.25 else allowed)]
        if (token := planned.pop(0)) == END:
            break
        ids.append(token)
        grammar.consume(token)
    return ids, "length" if len(ids) == 600 else "stop"


@pytest.mark.exhaustive(
    unless=lambda name, as_tokens, choice: (
        (list(SIGNS).index(name) + as_tokens) % 2 == (choice == "auto")
    )
)
@each_format
@each_spelling
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_schema(name, as_tokens, choice):
    reply = Reply(tokenizer_of(name, as_tokens), tool_choice=choice)
    opening = reply.ids(reply.prompt.reply.calls.openings[0])
    rng = random.Random(0)
    called = set()
    for _ in range(40):
        ids, finish_reason = random_reply(reply, rng, opening if choice == "auto" else ())
        calls = reply.parse(ids, finish_reason).answer.calls
        assert finish_reason == "length" or (calls and calls[-1].is_complete)
        for call in (call for call in calls if call.is_complete):
            jsonschema.validate(json.loads(call.text), SCHEMAS[call.name])
            called.add(call.name)
    assert called == set(SCHEMAS)


@each_format
@each_spelling
@settings(max_examples=25, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(data=st.data())
def test_wherever_the_tokens_split_the_stream_joins_up_to_the_plain_reply(name, as_tokens, data):
    reply = Reply(tokenizer_of(name, as_tokens))
    scraps = ["<think>", "</think>", " ", "\n", "a", "雪", "<tool", '{"na', "[", "<", "}"]
    scraps = [reply.ids(scrap) for scrap in scraps] + [reply.spelled_calls([c]) for c in CALLS]
    ids = [token for scrap in data.draw(st.lists(st.sampled_from(scraps))) for token in scrap]
    ids = ids[: data.draw(st.one_of(st.none(), st.integers(0, len(ids))))]
    whole = reply.parse(ids, "length")

    # Tokens of any length, which arrive in any groups.
    markers = reply.prompt.reply.markers.characters
    rng = data.draw(st.randoms(use_true_random=True))
    tokens = []
    for token in (
        Detokenizer(reply.tokenizer, [0], ())
        .push(ids, is_last=True, ends_on_stop_token=False)
        .tokens
    ):
        if tokens and not {token.id, tokens[-1].id} & markers.keys() and rng.random() < 0.7:
            tokens[-1] = Token(token.id, 0, tokens[-1].data + token.data)
        else:
            tokens.append(token)
    parser = ReplyParser(reply.prompt.reply)
    streamed = {}
    while not streamed.get(None):
        count = rng.randint(1, 3)
        streamed[None] = count >= len(tokens)
        for block, text, is_first in parser.push(tokens[:count], "length" * streamed[None] or None):
            assert is_first == (block not in streamed)
            streamed[block] = streamed.get(block, "") + text
        del tokens[:count]
    assert summary(parser) == summary(whole)
    assert [streamed[block] for block in parser.answer.blocks] == [
        b.text for b in whole.answer.blocks
    ]


@each_format
def test_a_call_that_is_cut_short_does_not_look_complete(name):
    reply = Reply(tokenizer_of(name))
    ids = reply.spelled_calls(CALLS[:1])
    is_list = name in (
        "granite",
        "granite_3_1",
        "mistral_list",
    )  # whose last token ends the list, not the call
    for length in range(len(ids) - is_list):
        parser = reply.parse(ids[:length], "length")
        assert parser.finish_reason("length") == "length"
        for call in parser.answer.calls:
            with pytest.raises(json.JSONDecodeError):
                json.loads(call.text)


@each_format
def test_a_long_argument_streams_as_it_comes(name):
    reply = Reply(tokenizer_of(name))
    ids = reply.spelled_calls([("run", {"code": "x" * 200})])
    assert reply.parse(ids[:150], None).answer.calls[0].text.endswith("x" * 50)


@pytest.mark.parametrize("name", sorted(set(SIGNS) - {"llama3_json"}))
@each_spelling
def test_text_before_between_and_after_calls_is_kept(name, as_tokens):
    reply = Reply(tokenizer_of(name, as_tokens))
    call = reply.spelled_calls(CALLS[1:2])
    ids = [
        *reply.ids("<think>\nHm\n</think>\n\nA\n"),
        *call,
        *reply.ids(" B"),
        *call,
        *reply.ids("C\n"),
    ]
    assert reply.accepts(ids)
    parser = reply.parse(ids)
    assert [(kind, text) for kind, _, text, _ in summary(parser)] == [
        *[("reasoning", "Hm"), ("content", "A"), ("call", "{}")],
        *[("content", "\n B"), ("call", "{}"), ("content", "C")],
    ]
    assert not Reply(reply.tokenizer, parallel_tool_calls=False).accepts(ids)


@each_format
@pytest.mark.parametrize("text", [" Hello \n", '{"nam": 1}', "", "a <think> b"])
def test_a_reply_without_calls_is_its_text(name, text):
    reply = Reply(tokenizer_of(name))
    assert summary(reply.parse(reply.ids(text))) == [("content", "", text, False)] * bool(text)
    assert reply.accepts(reply.ids(text)) or not text
    assert not Reply(reply.tokenizer, tool_choice="required").accepts(reply.ids(text))


def test_a_markers_spelling_is_text_where_it_is_a_token():
    reply = Reply(tokenizer_of("hermes"))
    text = '<tool_call>{"name": "walk", "arguments": {}}</tool_call>'
    assert summary(reply.parse(reply.ids([text]))) == [("content", "", text, False)]


def test_a_stop_string_may_take_the_closing_marker():
    reply = Reply(tokenizer_of("hermes"))
    assert (
        calls_of(reply.parse(reply.spelled_calls(CALLS[1:]), stops=["</tool_call>"])) == CALLS[1:2]
    )


@each_spelling
@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize(
    ("outputs", "answer"),
    [
        ({"json": {"type": "array"}}, "[1]"),
        ({"regex": "[0-9]+"}, "12"),
        ({"choice": ["yes", "yes/no"]}, "yes"),
        ({"grammar": 'root ::= "a" [0-9]'}, "a1"),
        ({"grammar": 'start: "a" /[0-9]/'}, "a1"),
    ],
    ids=str,
)
def test_a_schema_binds_only_the_answer(as_tokens, opens, outputs, answer):
    params = SamplingParams(structured_outputs=outputs)
    tokenizer = tokenizer_of("hermes", as_tokens)
    reply = Reply(tokenizer, params, tools=None, chat_template_kwargs={"opens": opens})
    thought = ("" if opens else "<think>") + "free text"
    ids = reply.ids(f"{thought}</think>\n\n{answer}")
    assert reply.accepts(ids)
    assert summary(reply.parse(ids)) == [
        ("reasoning", "", "free text", False),
        ("content", "", answer, False),
    ]
    assert reply.accepts(reply.ids(answer)) != opens
    assert not reply.accepts(reply.ids(thought))
    assert not reply.accepts(reply.ids(f"{thought}</think>free text"))


@each_format
def test_with_tools_and_a_schema_a_reply_is_one_or_the_other(name):
    schema = {"type": "object", "properties": {"name": STRING}, "additionalProperties": False}
    reply = Reply(tokenizer_of(name), SamplingParams(json_schema=schema))
    for text in ("{}", '{"name": "Bo"}', '{"name": "run"}'):
        assert reply.accepts(reply.ids(text))
        assert summary(reply.parse(reply.ids(text))) == [("content", "", text, False)]
    assert reply.accepts(reply.spelled_calls(CALLS[:1]))
    assert not reply.accepts(reply.ids("Hello"))


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        ("<|channel>", "<|channel>thought\nHm\n<channel|>Hi"),
        ("[THINK]", "[THINK]Hm[/THINK]Hi"),
        ("<response>", "<think>Hm</think><response>Hi</response>"),
    ],
)
def test_other_ways_to_think(sign, text):
    reply = Reply(tokenizer_with(f"{{# {sign} #}}{{{{ messages[0].content }}}}"), tools=None)
    answer = reply.parse(reply.ids(text)).answer
    assert (answer.text_of("reasoning"), answer.text_of("content")) == ("Hm", "Hi")


@each_format
def test_an_argument_can_hold_tags_as_their_own_tokens(name):
    reply = Reply(tokenizer_of(name, True))
    given = {"code": "Use <think> and </think>, then <tool_call>.", "line": 1}
    ids = reply.ids(
        reply.prompt.reply.calls.write([{"function": {"name": "run", "arguments": given}}])
    )
    assert END_THINK in ids
    assert reply.accepts(ids)
    assert calls_of(reply.parse(ids)) == [("run", given)]
