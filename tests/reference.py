"""What transformers computes."""

import functools
import os

import numpy as np
import torch
import transformers

from mlc_paged.compiler.convert import convert_for_ranks
from relax_models.sources import Tensor
from relax_models.weights import WeightSpec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores have workers of their own
    torch.set_num_threads(1)


def with_own_clamp(model):
    """transformers 5.17 clamps gpt-oss's gates at 7, whatever the config says."""
    if model.config.model_type == "gpt_oss":
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model


@functools.lru_cache(maxsize=2)
def load(folder, dtype="float32"):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    return with_own_clamp(model).to(DEVICE)


@torch.no_grad()
def logits(folder, tokens, dtype="float32"):
    return (
        load(folder, dtype)(torch.tensor([list(tokens)], device=DEVICE))
        .logits[0]
        .float()
        .cpu()
        .numpy()
    )


def logprobs(folder, tokens):
    return torch.from_numpy(logits(folder, tokens)).double().log_softmax(-1).numpy()


@functools.cache
def _greedy(folder, prompt, count, options):
    ids = torch.tensor([prompt], device=DEVICE)
    settings = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, **dict(options)}
    return (
        load(folder)
        .generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :]
        .tolist()
    )


def greedy(folder, prompt, count, **options):
    """Goes on past end tokens."""
    return _greedy(folder, tuple(map(int, prompt)), count, tuple(options.items()))


def _float8_rows(matrix, stored):
    count = matrix.out_features
    values = stored[:count].view("float8_e4m3fn").astype(np.float64)
    return (values * stored[count:].view("<f4").ravel()[:count, None])[:, None]


def _float8_panels(_matrix, stored):
    """`[panels, 16, inputs]`"""
    panels, blocks, _ = stored.shape
    values = np.ascontiguousarray(stored[..., :1024]).view("float8_e4m3fn").astype(np.float64)
    scales = np.ascontiguousarray(stored[..., 1024:]).view("<f4")
    scaled = values.reshape(panels, blocks, 128, 16) * scales[:, :, None]
    return scaled.transpose(0, 3, 1, 2).reshape(panels, 16, -1)


def _mxfp4_panels(_matrix, stored):
    """`[panels, 8, inputs]`"""
    panels, blocks, _ = stored.shape
    units = stored[..., :128].reshape(panels, blocks, 2, 8, 1, 8)  # by group, row, chunk and input
    places = np.array([[6, 7, 8, 15], [3, 4, 5, 12], [0, 1, 2, 9], [14, 10, 11, 13]], np.uint16)
    codes = sum((units >> places[:, bit, None] & 1) << bit for bit in range(4))
    values = codes.astype(np.uint8).view("float4_e2m1fn").astype(np.float64)
    scales = np.ascontiguousarray(stored[..., 128:]).view("float8_e8m0fnu").astype(np.float64)
    scaled = values * scales.reshape(panels, blocks, 2, 8, 1, 1)
    return scaled.transpose(0, 3, 1, 2, 4, 5).reshape(panels, 8, -1)


def _integer_rows(matrix, stored):
    """`[panels, rows of a panel, inputs]`"""

    def section(start, stop, dtype):
        items = np.ascontiguousarray(stored[..., start:stop]).view(dtype)
        return items.reshape(*stored.shape[:2], -1, matrix.panel).transpose(0, 3, 1, 2)

    def by_input(items):
        return items.reshape(len(stored), matrix.panel, -1)

    def numbers(start):
        count = matrix.offset_units - matrix.field_units
        items = section(start, start + count, matrix.scale_dtype).astype(np.float64)
        return by_input(items).repeat(matrix.group, -1)

    bits = matrix.field_bits
    shifts = np.arange(0, 32, bits).reshape(2, -1).T.ravel()
    words = section(0, matrix.field_units, "<u4").astype(np.int64)
    fields = by_input(words[..., None] >> shifts & 2**bits - 1)
    if matrix.scheme in ("e2m1", "mxfp4"):
        levels = np.array(matrix.table)[fields]
    elif matrix.scheme == "e4m3_blocks":
        levels = fields.astype(np.uint8).view("float8_e4m3fn").astype(np.float64) / 256
    elif extra := matrix.bits - bits:
        words = section(matrix.high_units, None, "<u4").astype(np.int64)
        # By word, pair of steps, byte of a unit, step of the pair, and unit: the inputs' order.
        pair, byte, step, unit = np.ogrid[: 4 // extra, :2, :2, :2]
        shifts = (16 * unit + 8 * byte + (2 * pair + step) * extra).ravel()
        high = by_input(words[..., None] >> shifts & 2**extra - 1)
        levels = fields + 16 * high - 2 ** (matrix.bits - 1)
    else:
        levels = fields - 2 * (fields & 2 ** (bits - 1))
    offsets = numbers(matrix.offset_units) if matrix.has_offsets else 0
    return levels * numbers(matrix.field_units) + offsets


def stored_weights(spec, stored):
    """Undoes the packing of a matrix: each source's rows in float64, as the kernels read them."""
    matrix = spec.matrix
    if matrix.bits:
        decoders = {
            "cuda-e4m3": _float8_rows,
            "cuda-mxfp4": _mxfp4_panels,
            "panels-e4m3": _float8_panels,
            "panels-e4m3-blocks": _float8_panels,
        }
        rows = decoders.get(matrix.name, _integer_rows)(matrix, stored)[..., : matrix.in_features]
    else:
        rows = stored[:, None] if stored.ndim == 2 else stored.transpose(0, 2, 1)
    sources, start = [], 0
    for turn, source in enumerate(spec.sources):
        count = len(rows_read_by(source))
        own = rows[turn :: len(spec.sources)] if spec.interleave else rows
        sources.append(
            own.reshape(-1, matrix.in_features)[start : start + count].astype(np.float64)
        )
        start += 0 if spec.interleave else count
    return sources


def rows_read_by(source):
    """Their numbers in the checkpoint's tensor."""
    return np.concatenate(list(source.read(lambda _: [np.arange(source.tensor.shape[0])])))


def packed(matrix, *parts, is_gated=False):
    """A weight whose sources are these arrays, and its stored tensor."""
    sources = [Tensor(name=str(i), shape=part.shape) for i, part in enumerate(parts)]
    spec = WeightSpec.of_matrix("w", matrix, sources, is_gated=is_gated)
    return spec, convert_for_ranks(spec, lambda name: [parts[int(name)]], num_ranks=1)[0]
