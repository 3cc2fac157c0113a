"""Reads the file that `--tuning` names."""

import json
from pathlib import Path

from mlc_paged.errors import UserError, unique_keys
from mlc_paged.target import Target
from tir_kernels.cpu.archs import level_of
from tir_kernels.tuning import Entries, parse_entry

FORMAT_VERSION = 1
MAX_BYTES = 2**20
TUNE_AGAIN = "Make the file again with mlc-paged tune."


def read_tuning(path: Path, target: Target | None = None) -> Entries:
    """Gives the entries for this target, or all."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        contents = json.loads(data, object_pairs_hook=unique_keys)
        if not isinstance(contents, dict) or not isinstance(contents.get("entries"), dict):
            raise ValueError('it has no "entries"')
        if contents.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"its format_version is not {FORMAT_VERSION}")
        for key, values in contents["entries"].items():
            parse_entry(key, values)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a usable tuning file: {error}. {TUNE_AGAIN}") from None
    if target is None:
        return contents["entries"]
    for arch in (target.arch, level_of(target.arch)):  # a CPU's extensions take its level's knobs
        if entries := {
            target.arch + key.removeprefix(arch): values
            for key, values in contents["entries"].items()
            if key.startswith(f"{arch}/")
        }:
            return entries
    raise UserError(f"{path} has no entries for {target.arch}. {TUNE_AGAIN}")
