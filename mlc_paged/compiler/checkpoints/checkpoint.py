"""What the build needs of a checkpoint, whatever its files are like."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlc_paged import hub
from mlc_paged.artifact import Source, digest
from mlc_paged.compiler.checkpoints.place import Place
from mlc_paged.compiler.checkpoints.stored_tensor import StoredTensor
from mlc_paged.errors import UserError
from mlc_paged.files import stamp
from relax_models.storage import CacheScales
from tir_kernels.formats.quantized import Rows

PROCESSOR_TEMPLATE = "chat_template.json"  # where some multimodal checkpoints keep theirs
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
TOKENIZER_EXTRAS = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE,
]
# What `tokenizer.json` replaces. A cache that transformers filled may lack these.
OLDER_VOCABULARIES = ["tokenizer.model", "vocab.json", "merges.txt"]
USUAL_TOKENIZER_FILES = [
    name for name in (*TOKENIZER_FILES, *TOKENIZER_EXTRAS) if name not in OLDER_VOCABULARIES
]
GENERATION_CONFIG = "generation_config.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


class Checkpoint(ABC):
    """Its configs and its tensors' names are those of a plain text model in transformers."""

    raw_config: dict[str, Any]
    is_multimodal = False
    is_quantized = False

    def __init__(self, model: str, place: Place) -> None:
        self.model = model  # as the user gave it
        self.place = place
        self.name = place.name
        self._other_tokenizer: Path | None = None

    @property
    def source(self) -> Source:
        return self.place.source

    @property
    def source_key(self) -> str:
        key = self._own_key()
        is_own = self._other_tokenizer in (None, self.place.folder)
        return key if is_own else digest([key, str(self._other_tokenizer)])

    def _own_key(self) -> str:
        return self.place.key

    @property
    @abstractmethod
    def generation_config(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def has_local_weights(self) -> bool: ...

    @abstractmethod
    def fetch_weights(self) -> None: ...

    @abstractmethod
    def weights_stamp(self) -> list[Any]:
        """Changes whenever the weights do, and reads none of them. Empty if they are not here."""

    @property
    @abstractmethod
    def tensors(self) -> dict[str, StoredTensor]: ...

    def read_rows(self, name: str) -> Iterator[Rows]:
        return self.tensors[name].read_rows()

    @property
    def cache_scales(self) -> dict[int, CacheScales]:
        """By layer, where it was calibrated for an fp8 cache."""
        return {}

    def take_tokenizer(self, name: str) -> None:
        """From this folder or repository, in place of its own."""
        folder = Path(name).expanduser().resolve()
        if not folder.is_dir():
            cache = self.place.download_dir
            folder = hub.download(name, None, USUAL_TOKENIZER_FILES, cache)
            if not (folder / "tokenizer.json").is_file():
                hub.download(name, folder.name, OLDER_VOCABULARIES, cache)
        if not holds_tokenizer(folder):
            raise UserError(f"{name} has no tokenizer.")
        self._other_tokenizer = folder

    def tokenizer_stamp(self) -> list[Any]:
        """Like `weights_stamp`. Empty if it has no tokenizer."""
        folder = self._other_tokenizer or self.place.folder
        if not holds_tokenizer(folder):
            return []
        return stamp(folder, [*TOKENIZER_FILES, *TOKENIZER_EXTRAS])

    def tokenizer_folder(self) -> contextlib.AbstractContextManager[Path]:
        """With the tokenizer's files, as transformers would find them."""
        return contextlib.nullcontext(self._other_tokenizer or self.place.folder)
