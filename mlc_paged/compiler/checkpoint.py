"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub, and reads its tensors."""

import functools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from mlc_paged.artifact import digest
from mlc_paged.errors import UserError

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
TOKENIZER_EXTRAS = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
]
TENSOR_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class TensorInfo:
    file: Path
    shape: tuple[int, ...]
    dtype: str


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def _download(model: str, patterns: list[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    except huggingface_hub.errors.GatedRepoError:
        raise UserError(
            f"{model} is gated. Accept its terms on huggingface.co, then run: hf auth login"
        ) from None
    except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UserError(
            f"{model} is not a folder, and cannot be had from Hugging Face ({cause}). "
            "Check the name and the network; for a private model, run: hf auth login"
        ) from None


class Checkpoint:
    """Weights are downloaded only when asked for, so a refused model costs little."""

    def __init__(self, model: str) -> None:
        path = Path(model).expanduser()
        self.model, self.hub_id = model, None
        if model and path.is_dir():
            self.folder = path.resolve()
            self.name = Path(os.path.abspath(path)).name
        elif path.exists() or not _HUB_ID.fullmatch(model):
            raise UserError(
                f"--model {model!r} is not a folder. Give a checkpoint's folder, or a Hugging "
                "Face id."
            )
        else:
            self.hub_id, self.name = model, model.split("/")[-1]
            self.folder = _download(
                model,
                [
                    "config.json",
                    "generation_config.json",
                    INDEX,
                    *TOKENIZER_FILES,
                    *TOKENIZER_EXTRAS,
                ],
            )
        if not (self.folder / "config.json").is_file():
            raise UserError(
                f"{model} has no config.json. Give a checkpoint saved by transformers, or a "
                "finished artifact."
            )
        self.raw_config = read_json(self.folder / "config.json")

    @property
    def source_key(self) -> str:
        return digest(self.hub_id or str(self.folder))

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in TOKENIZER_FILES)

    @property
    def has_local_weights(self) -> bool:
        return any(self.folder.glob("model*.safetensors"))

    @functools.cached_property
    def weight_files(self) -> list[str]:
        names = [SINGLE_FILE]
        if (self.folder / INDEX).is_file() and not (self.folder / SINGLE_FILE).is_file():
            weight_map = read_json(self.folder / INDEX).get("weight_map")
            if not isinstance(weight_map, dict):
                raise UserError(
                    f"{self.folder / INDEX} has no weight_map. Download the checkpoint again."
                )
            names = sorted(set(map(str, weight_map.values())))
        return names

    def fetch_weights(self) -> None:
        if self.hub_id and not all((self.folder / name).is_file() for name in self.weight_files):
            self.folder = _download(self.hub_id, self.weight_files)
        for name in self.weight_files:
            if not (self.folder / name).is_file():
                raise UserError(
                    f"{self.model} lacks its weights file {name}. Add it, or compile the library "
                    "alone with --build_model_only."
                )

    def stamp(self, names: list[str]) -> list[Any]:
        """Changes whenever one of these files does, and reads none of them."""
        stats = {
            name: (self.folder / name).stat() for name in names if (self.folder / name).is_file()
        }
        return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]

    def eos_token_ids(self) -> list[int]:
        path = self.folder / "generation_config.json"
        ids = []
        for config in (self.raw_config, read_json(path) if path.is_file() else {}):
            value = config.get("eos_token_id")
            ids += value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(token, int) for token in ids):
            raise UserError(
                f"{self.model}: eos_token_id must be an integer or a list of them, not {ids}."
            )
        return sorted(set(ids))

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        self.fetch_weights()
        tensors = {}
        for path in (self.folder / name for name in self.weight_files):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118  (not a dict)
                        tensor = file.get_slice(name)
                        dtype = TENSOR_DTYPES.get(tensor.get_dtype(), tensor.get_dtype())
                        tensors[name] = TensorInfo(path, tuple(tensor.get_shape()), dtype)
            except SafetensorError as error:
                raise UserError(
                    f"{path} is cut short or damaged ({error}). Download it again."
                ) from None
        return tensors

    def read_rows(self, name: str, max_elements: int) -> Iterator[NDArray[Any]]:
        """A tensor in pieces. Each opens the file anew, so that no mapped pages pile up."""
        info = self.tensors[name]
        step = max(1, max_elements // (info.shape[1] if len(info.shape) > 1 else 1))
        for start in range(0, info.shape[0], step):
            with safe_open(info.file, "numpy") as file:
                rows = file.get_slice(name)[start : min(start + step, info.shape[0])]
            yield rows
