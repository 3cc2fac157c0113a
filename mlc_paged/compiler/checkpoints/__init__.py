"""Finds and reads checkpoints. Each format of files or of weights has a reader of its own."""

import os
from pathlib import Path

from mlc_paged.compiler.checkpoints import gguf
from mlc_paged.compiler.checkpoints.checkpoint import OLDER_VOCABULARIES, Checkpoint
from mlc_paged.compiler.checkpoints.merged import MergedCheckpoint, base_of, is_adapter
from mlc_paged.compiler.checkpoints.place import Place
from mlc_paged.compiler.checkpoints.transformers_folder import SMALL_FILES, TransformersCheckpoint
from mlc_paged.errors import UserError, blaming


def open_checkpoint(
    model: str,
    revision: str | None = None,
    *,
    tokenizer: str | None = None,
    download_dir: Path | None = None,
) -> Checkpoint:
    """Weights are downloaded only when asked for, so a refused model costs little."""
    found = _open(model, revision, download_dir)
    if isinstance(found, Place):
        base_model, base_revision = base_of(found)
        with blaming(f"The base_model_name_or_path of the adapter {model}"):
            base = _open(base_model, base_revision, download_dir)
            if isinstance(base, Place):
                raise UserError(f"{base_model} is an adapter too. Merge that one with PEFT.")
        found = MergedCheckpoint(found, base)
    if tokenizer and os.fspath(tokenizer) != model:
        found.take_tokenizer(os.fspath(tokenizer))
    return found


def _open(model: str, revision: str | None, download_dir: Path | None) -> Checkpoint | Place:
    """Gives only the place of an adapter."""
    where, choice = gguf.split_name(model)
    place = Place(where, revision, download_dir)
    if choice:
        return gguf.GgufCheckpoint(model, place, choice)
    place.fetch(SMALL_FILES)
    if not place.has(["tokenizer.json"]):
        place.fetch(OLDER_VOCABULARIES)
    if is_adapter(place):
        return place
    if not (place.folder / "config.json").is_file() and gguf.model_files(place.list_files()):
        return gguf.GgufCheckpoint(model, place, None)
    return TransformersCheckpoint(place)
