"""Reads a batch's JSON Lines, and makes the rows of its output."""

import json
import logging
from pathlib import Path
from typing import Any

from mlc_paged.batch.row_options import refuse_options
from mlc_paged.engine.outputs import CompletionOutput, Logprob, RequestOutput
from mlc_paged.errors import UserError, blaming, unique_keys

Row = dict[str, Any]

PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
ID_KEYS = ("id", "custom_id")

log = logging.getLogger(__name__)


def _number(text: str) -> float:
    """Data frames write token ids as 12.0."""
    return int(value) if (value := float(text)).is_integer() else value


def is_openais(row: Row) -> bool:
    """Whether it is in OpenAI's batch format."""
    return "url" in row and "body" in row and all(row.get(key) is None for key in PROMPT_KEYS)


def _parse_row(line: str) -> Row:
    try:
        row = json.loads(line, object_pairs_hook=unique_keys, parse_float=_number)
    except json.JSONDecodeError as error:
        raise UserError(
            f"Not JSON ({error.msg}, column {error.colno}). Write one whole JSON object on "
            "each line."
        ) from None
    except RecursionError:
        raise UserError("The JSON is nested too deeply.") from None
    if isinstance(row, dict) and is_openais(row):
        return row
    if not isinstance(row, dict) or sum(row.get(key) is not None for key in PROMPT_KEYS) != 1:
        raise UserError(
            f"A row must be a JSON object with exactly one of: {', '.join(PROMPT_KEYS)}. In "
            "OpenAI's batch format, it has custom_id, url and body."
        )
    refuse_options(row)
    return row


def read_rows(path: Path) -> dict[str, Row]:
    """Rows by their place in the file. Blank lines are skipped."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {number}: This is not UTF-8 text. Save the file as UTF-8."
        ) from None
    rows = {}
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("\ufeff")  # where files were joined
        if line.strip():
            with blaming(place := f"{path}, line {number}"):
                rows[place] = _parse_row(line)
    if not rows:
        raise UserError(f"{path} has no rows.")
    if any(row.get("model") is not None for row in rows.values()):
        log.warning("A row's model is only a label. Every row runs on --artifact or --model.")
    return rows


def _plain(logprobs: list[Any]) -> list[dict[int, float] | None]:
    entries: list[dict[int, Logprob] | None] = logprobs
    return [
        None if entry is None else {t: v.logprob for t, v in entry.items()} for entry in entries
    ]


def _choice(output: CompletionOutput) -> Row:
    row = {
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
    }
    if output.reasoning or output.tool_calls or output.content not in (None, output.text):
        row |= {name: getattr(output, name) for name in ("reasoning", "content", "tool_calls")}
    return row if output.logprobs is None else row | {"logprobs": _plain(output.logprobs)}


def output_row(given: Row, result: RequestOutput) -> Row:
    row = {key: given[key] for key in ID_KEYS if key in given} | _choice(result.outputs[0])
    if len(result.outputs) > 1:
        row["outputs"] = [_choice(output) for output in result.outputs]
    if result.prompt_logprobs is not None:
        row["prompt_logprobs"] = _plain(result.prompt_logprobs)
    return row
