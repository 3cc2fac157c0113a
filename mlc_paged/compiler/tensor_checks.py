"""Checks a checkpoint's tensors against its config, before anything is compiled."""

import logging
from dataclasses import replace

import numpy as np

from mlc_paged.compiler.checkpoint import EMBEDDING, HEAD, TENSOR_DTYPES, Checkpoint
from mlc_paged.errors import UserError
from relax_models.config import LlamaConfig
from relax_models.weights import WeightSpec

PIECE_ELEMENTS = 2**22

log = logging.getLogger(__name__)


def settle_tying(checkpoint: Checkpoint, config: LlamaConfig) -> LlamaConfig:
    """As in transformers, a head that differs from the embedding wins over the tied flag."""
    tensors = checkpoint.tensors
    if not config.tie_embeddings or HEAD not in tensors or EMBEDDING not in tensors:
        return config
    pairs = zip(
        *(checkpoint.read_rows(name, PIECE_ELEMENTS) for name in (EMBEDDING, HEAD)), strict=False
    )
    comparable = all(tensors[name].dtype in TENSOR_DTYPES.values() for name in (EMBEDDING, HEAD))
    if (
        comparable
        and tensors[HEAD].shape == tensors[EMBEDDING].shape
        and all(np.array_equal(*pair) for pair in pairs)
    ):
        return config
    log.warning(
        "tie_word_embeddings is set, but %s differs from the embedding, so both are kept.", HEAD
    )
    return replace(config, tie_embeddings=False)


def check_tensors(checkpoint: Checkpoint, plan: list[WeightSpec]) -> None:
    shapes = {name: tuple(shape) for spec in plan for name, shape in spec.sources.items()}
    for name, info in checkpoint.tensors.items():
        if info.dtype not in TENSOR_DTYPES.values():
            raise UserError(
                f"{name} is stored as {info.dtype}, a quantized or unusual format; use the "
                "original fp32, fp16 or bf16 checkpoint."
            )
    for name, shape in shapes.items():
        if name not in checkpoint.tensors:
            hint = " (should tie_word_embeddings be true?)" if name == HEAD else ""
            raise UserError(
                f"config.json calls for the tensor {name}, which the weights lack{hint}."
            )
        if checkpoint.tensors[name].shape != shape:
            raise UserError(
                f"{name} has shape {list(checkpoint.tensors[name].shape)}, but config.json "
                f"implies {list(shape)}."
            )
    # Old checkpoints store RoPE's frequencies, and some a copy of a tied head.
    for name in sorted(checkpoint.tensors.keys() - shapes.keys() - {HEAD}):
        if not name.endswith("rotary_emb.inv_freq"):
            raise UserError(
                f"the weights have the tensor {name}, which config.json has no place for."
            )
