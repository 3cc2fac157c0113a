"""Quantized safetensors checkpoints: a file for each `quant_method`."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from mlc_paged.compiler.checkpoints.quantized.awq import Awq
from mlc_paged.compiler.checkpoints.quantized.compressed_tensors import CompressedTensors
from mlc_paged.compiler.checkpoints.quantized.fp8 import Fp8
from mlc_paged.compiler.checkpoints.quantized.gptq import Gptq
from mlc_paged.compiler.checkpoints.quantized.method import SCALE_DTYPES, Method, Module
from mlc_paged.compiler.checkpoints.quantized.modelopt import ModelOpt
from mlc_paged.compiler.checkpoints.quantized.mxfp4 import Mxfp4
from mlc_paged.compiler.checkpoints.safetensors_file import FileTensor
from mlc_paged.compiler.checkpoints.stored_tensor import StoredTensor
from mlc_paged.errors import UserError
from mlc_paged.files import read_json
from relax_models.storage import CacheScales

METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""Where older tools keep the settings, outside config.json."""

# Activations keep 16 bits or get scales of their own, and the cache's scales are read apart.
_NOT_WEIGHTS = re.compile(
    r"(input|output|activation|[qkv]|kv|prob)_(scale|zero_point|global_scale|scale_ub)"
)
_CACHE_SCALE = re.compile(
    r"model\.layers\.(\d+)\.self_attn\.(?:(?:[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)"
)


def find_method(raw_config: dict[str, Any], folder: Path) -> Method | None:
    """Refuses by name what we do not read."""
    keys = ("quantization_config", "compression_config", "quantization")
    settings = next((raw_config[key] for key in keys if raw_config.get(key)), None)
    for file, name in SIDE_FILES.items():
        if settings is None and (folder / file).is_file():
            settings = {"quant_method": name} | read_json(folder / file)
    if settings is None:
        return None
    if not isinstance(settings, dict):
        settings = {"quant_method": settings}
    name = str(settings.get("quant_method", "a format of its own")).lower()
    if name not in METHODS:
        raise UserError(
            f"its weights are quantized with {name.upper()} ({name}), which is not read. Use the "
            f"original checkpoint, a GGUF file, or one made with {', '.join(METHODS)}."
        )
    return METHODS[name](settings)


def assemble(method: Method, tensors: dict[str, FileTensor]) -> dict[str, StoredTensor]:
    """Makes one `weight` of the tensors of each quantized module. The others stay as they are."""
    parts: dict[str, dict[str, FileTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if not _NOT_WEIGHTS.fullmatch(part):
            parts[module][part] = tensor
    assembled: dict[str, StoredTensor] = {}
    for name, own in parts.items():
        matrix = method.read(Module(name, own))
        stacks = method.read_stacks(Module(name, own))
        assembled |= {f"{name}.{part}": tensor for part, tensor in (own | stacks).items()}
        if matrix:
            assembled[f"{name}.weight"] = matrix
    return assembled


def read_cache_scales(tensors: dict[str, FileTensor]) -> dict[int, CacheScales]:
    """Of scales for each head, the largest serves all."""
    layers: dict[int, dict[str, float]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if found := _CACHE_SCALE.fullmatch(name):
            is_readable = tensor.dtype in SCALE_DTYPES and 0 not in tensor.shape
            scale = float(tensor.mapped().max()) if is_readable else math.nan
            if not 0 < scale < math.inf:
                raise UserError(f"{name} is {scale}, and must be a positive number.")
            for letter in found[2] or found[3]:
                layers[int(found[1])]["keys" if letter == "k" else "values"] = scale
    return {layer: CacheScales(**scales) for layer, scales in layers.items()}
