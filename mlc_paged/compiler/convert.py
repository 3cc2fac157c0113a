"""Writes a checkpoint's weights and tokenizer in the form that an artifact holds."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file
from tqdm import tqdm

from mlc_paged.compiler import model_config
from mlc_paged.compiler.checkpoint import TOKENIZER_FILES, Checkpoint, refuse_lfs_pointer
from mlc_paged.errors import UserError
from relax_models.weights import WeightSpec

PIECE_ELEMENTS = 2**23


def _convert(checkpoint: Checkpoint, spec: WeightSpec) -> NDArray[Any]:
    out = np.zeros(spec.shape, spec.dtype)
    start = 0
    for turn, name in enumerate(spec.sources):
        for piece in checkpoint.read_rows(name, PIECE_ELEMENTS):
            with np.errstate(over="ignore"):
                values = piece.astype(spec.dtype, copy=False)
            if spec.dtype == "float16" and values is not piece and np.isinf(values).any():
                raise UserError(
                    f"{name} has values too large for float16. Use --quantization q0bf16."
                )
            if spec.panel is None:
                out[start : start + len(piece)] = values
            else:
                panels, lanes = np.divmod(start + np.arange(len(piece)), spec.panel)
                out[panels * len(spec.sources) + turn if spec.interleave else panels, :, lanes] = (
                    values
                )
            start += len(piece)
        if spec.interleave:
            start = 0
    return out


def _shard_of(spec: WeightSpec) -> str:
    return spec.name.rpartition(".")[0] or spec.name


def convert_weights(checkpoint: Checkpoint, plan: Iterable[WeightSpec], prefix: Path) -> None:
    """Writes a file a layer, `{prefix}-{layer}.safetensors`, so only one is ever in memory."""
    with tqdm(plan, desc="Converting weights", unit="tensor") as progress:
        for shard, specs in itertools.groupby(progress, _shard_of):
            path = f"{prefix}-{shard}.safetensors"
            try:
                save_file({spec.name: _convert(checkpoint, spec) for spec in specs}, path)
            except SafetensorError as error:
                raise UserError(f"Cannot write {path}: {error}.") from None
            os.chmod(path, prefix.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def convert_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    """Saves the tokenizer as transformers resolved it, so `tokenizer.json` alone encodes alike."""
    from transformers import AutoTokenizer

    config = model_config.parse(checkpoint.raw_config)
    for path in (checkpoint.folder / name for name in TOKENIZER_FILES):
        if path.is_file():
            refuse_lfs_pointer(path)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.folder, config=config, trust_remote_code=False
        )
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise UserError(
            f"Cannot read the tokenizer of {checkpoint.model}: {' '.join(str(error).split())}"
        ) from None
    tokenizer.save_pretrained(folder)
