"""The runner's JSON Lines files."""

import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlc_paged.engine.outputs import CompletionOutput, Logprob, RequestOutput
from mlc_paged.engine.params import SamplingParams
from mlc_paged.errors import UserError, blaming, unique_keys

PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
_SETTINGS = {field.name for field in dataclasses.fields(SamplingParams)}

log = logging.getLogger(__name__)


def _number(text: str) -> float:
    """Data frames write token ids as 12.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _parse_row(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line, object_pairs_hook=unique_keys, parse_float=_number)
    except json.JSONDecodeError as error:
        raise UserError(
            f"Not JSON ({error.msg}, column {error.colno}). Write one whole JSON object on "
            "each line."
        ) from None
    except RecursionError:
        raise UserError("The JSON is nested too deeply.") from None
    if not isinstance(row, dict) or sum(row.get(key) is not None for key in PROMPT_KEYS) != 1:
        raise UserError(
            f"A row must be a JSON object with exactly one of: {', '.join(PROMPT_KEYS)}."
        )
    if settings := sorted(_SETTINGS & row.keys()):
        raise UserError(f"{settings[0]} cannot be set for one row. Give --{settings[0]} for all.")
    return row


def read_rows(path: Path) -> dict[str, dict[str, Any]]:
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
        if line.strip():
            with blaming(place := f"{path}, line {number}"):
                rows[place] = _parse_row(line)
    if not rows:
        raise UserError(f"{path} has no rows.")
    return rows


def _plain(logprobs: list[Any]) -> list[dict[int, float] | None]:
    entries: list[dict[int, Logprob] | None] = logprobs
    return [
        None if entry is None else {t: v.logprob for t, v in entry.items()} for entry in entries
    ]


def _choice(output: CompletionOutput) -> dict[str, Any]:
    row = {
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
    }
    return row if output.logprobs is None else row | {"logprobs": _plain(output.logprobs)}


def output_row(result: RequestOutput) -> dict[str, Any]:
    row = _choice(result.outputs[0])
    if len(result.outputs) > 1:
        row["outputs"] = [_choice(output) for output in result.outputs]
    if result.prompt_logprobs is not None:
        row["prompt_logprobs"] = _plain(result.prompt_logprobs)
    return row


@contextlib.contextmanager
def ordered_writer(path: Path | None) -> Iterator[Callable[[int, dict[str, Any]], None]]:
    """Writes each row as soon as all before it are written, to stdout if there is no path.

    If the job is interrupted, rows that were still waiting their turn go to a second file.
    """
    early: dict[int, dict[str, Any]] = {}
    num_written = 0
    with path.open("w", encoding="utf-8") if path else contextlib.nullcontext(sys.stdout) as file:

        def write(number: int, row: dict[str, Any]) -> None:
            nonlocal num_written
            early[number] = row
            while num_written in early:
                file.write(json.dumps(early.pop(num_written), ensure_ascii=not path) + "\n")
                num_written += 1
            file.flush()

        try:
            yield write
        finally:
            if path and early:
                rest = path.with_name(f"{path.name}.unordered")
                rest.write_text(
                    "".join(json.dumps({"index": i} | early[i]) + "\n" for i in sorted(early))
                )
                log.warning("%d later rows were finished too. They are in %s.", len(early), rest)
