"""The format of Qwen3-Coder and Qwen3.5. A string is written as it is, and other values as JSON.

<tool_call>
<function=get_weather>
<parameter=city>
Paris
</parameter>
</function>
</tool_call>
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from mlc_paged.text.chat.conversation import Json, Tool
from mlc_paged.text.chat.lark import SPACES, Lark, literal, one_of
from mlc_paged.text.chat.reader import Reading
from mlc_paged.text.chat.tools.base import CallReader, ToolFormat
from mlc_paged.text.chat.tools.schemas import Schemas, UnsupportedSchemaError, type_of

OPENING = "<tool_call>"
CLOSING = "</tool_call>"
VALUE_END = "\n</parameter>"
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates write them


class QwenXml(ToolFormat):
    names = ("qwen3_xml", "qwen3_coder")
    signs = ("<function=", "<parameter=")
    openings = (OPENING,)
    markers = (OPENING, CLOSING)

    def read(self, calls: CallReader) -> Reading[None]:
        reader = calls.reader
        emit = calls.answer.add_arguments
        yield from reader.whitespace()
        yield from reader.expect("<function=")
        name = yield from reader.text_through(">")
        calls.answer.begin_call(name)
        separator = ""
        while (yield from reader.take("\n<parameter=")):
            key = yield from reader.text_through(">\n")
            emit(f"{separator}{_to_json(key)}: ")
            types = _types_of(calls.tools.get(name), key)
            if types == {"string"}:
                emit('"')
                yield from reader.stream_through(VALUE_END, lambda text: emit(_to_json(text)[1:-1]))
                emit('"')
            else:
                emit(_to_json(_read_value((yield from reader.text_through(VALUE_END)), types)))
            separator = ", "
        yield from reader.expect("\n</function>")
        yield from calls.close(CLOSING)

    def grammar(self, lark: Lark, arguments: Mapping[str, str], is_parallel: bool) -> str:
        options = [f"{literal(f'<function={name}>')} {rule}" for name, rule in arguments.items()]
        function_end = literal("\n</function>")
        return f"{SPACES}? {one_of(options)} {function_end} {SPACES}? {lark.marker(CLOSING)}"

    def arguments_grammar(self, lark: Lark, schema: Json, is_lenient: bool) -> str:
        schemas = Schemas(schema, is_lenient)
        options = []
        for branch in schemas.branches(schema):
            parameters = [
                (_parameter(lark, schemas, name, part), is_required)
                for name, part, is_required in schemas.properties(branch)
            ]
            if parameters or branch.get("additionalProperties") is False:
                options.append(lark.sequence(parameters, separator='""'))
            else:
                head = lark.terminal(r'"\n<parameter=" /[^<>\n]{1,128}/ ">\n"')
                options.append(f"({head} {lark.text_through(VALUE_END)})*")
        return one_of(options)

    def write(self, calls: list[Json]) -> str:
        lines = []
        for call in calls:
            lines += [OPENING, f"<function={call['function']['name']}>"]
            for key, value in call["function"]["arguments"].items():
                text = value if isinstance(value, str) else _to_json(value)
                lines.append(f"<parameter={key}>\n{text}{VALUE_END}")
            lines += ["</function>", CLOSING]
        return "\n".join(lines)


def _parameter(lark: Lark, schemas: Schemas, name: str, schema: Any) -> str:
    if ">\n" in name:
        raise UnsupportedSchemaError("a parameter's name cannot be written")
    options = []
    for branch in schemas.branches(schema):
        if branch["type"] == "string":
            options.append(lark.text_through(VALUE_END, schemas.string(branch)))
        elif branch["type"] == "boolean" and "enum" not in branch:
            options.append(f"/[Tt]rue|[Ff]alse/ {literal(VALUE_END)}")
        elif branch["type"] == "null":
            options.append(f"/None|null/ {literal(VALUE_END)}")
        else:
            options.append(f"{schemas.as_json(branch)} {literal(VALUE_END)}")
    head = literal(f"\n<parameter={name}>\n")
    return lark.rule(f"{head} {one_of(options)}")


def _types_of(tool: Tool | None, key: str) -> set[str] | None:
    """Nothing in the text tells the string 12 from the number, so the schema decides."""
    if tool is None:
        return None
    schemas = Schemas(tool.parameters, is_lenient=True)
    with contextlib.suppress(UnsupportedSchemaError, RecursionError):
        return {
            branch["type"]
            for whole in schemas.branches({"type": "object"} | tool.parameters)
            for name, part, _ in schemas.properties(whole)
            if name == key
            for branch in schemas.branches(part)
        } or None
    return None


def _read_value(text: str, types: set[str] | None) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_CONSTANTS.get(text, text))
        json.dumps(value, allow_nan=False)
        kinds = {type_of(value), "number"} if type_of(value) == "integer" else {type_of(value)}
        if not isinstance(value, str) and (types is None or "string" not in types or kinds & types):
            return value
    return text


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
