"""Loads adapters from their files, in the layout of one library's slots."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlc_paged import hub
from mlc_paged.errors import UserError, blaming
from mlc_paged.files import stamp
from mlc_paged.lora import peft_files
from mlc_paged.lora.request import LoRARequest
from mlc_paged.runtime.model import CompiledModel
from mlc_paged.runtime.steps import Adapter
from mlc_paged.runtime.tensors import read


class AdapterStore:
    """The `named` adapters are read once. Any other is read again when its files change."""

    def __init__(
        self, model: CompiledModel, named: Iterable[LoRARequest], *, max_cached: int
    ) -> None:
        self._model = model
        self._layout = model.metadata["engine"]["lora"]
        self._downloaded = functools.cache(_download)
        self._load = functools.lru_cache(max_cached)(self._read)
        self._named: dict[LoRARequest, Adapter] = {}
        for request in named:
            self._named[request] = self.get(request)

    def get(self, request: LoRARequest) -> Adapter:
        if request in self._named:
            return self._named[request]
        with blaming(f"Cannot load the adapter {request.name}"):
            folder = Path(request.path).expanduser()
            if not folder.is_dir():
                folder = self._downloaded(request.path)
            return self._load(folder.resolve(), tuple(stamp(folder, peft_files.FILES)))

    def _read(self, folder: Path, _stamp: tuple[Any, ...]) -> Adapter:
        updates = peft_files.read_updates(folder)
        matrices = self._layout["matrices"]
        shapes = {part["module"]: part["shape"] for matrix in matrices for part in matrix["parts"]}
        peft_files.check_shapes(updates, shapes)
        rank = max(update.rank for update in updates.values())
        if rank > self._layout["max_rank"]:
            raise UserError(f"its rank is {rank}, and max_lora_rank is {self._layout['max_rank']}.")
        values = np.zeros(self._layout["num_elements"], self._model.metadata["dtype"])
        with np.errstate(over="ignore"):
            for matrix in matrices:
                self._fill(values, matrix, updates)
        if not np.isfinite(values).all():
            raise UserError(f"it has values too large for {values.dtype}.")
        return Adapter(key=hashlib.sha256(values.view(np.uint8).data).digest(), values=values)

    def _fill(
        self, values: NDArray[Any], matrix: dict[str, Any], updates: dict[str, peft_files.Update]
    ) -> None:
        """Whatever the build did to the matrix's rows and columns is done to its factors too."""
        rank, parts = self._layout["rank"], matrix["parts"]
        rows = [np.concatenate([np.arange(*run) for run in part["rows"]]) for part in parts]
        ends = np.cumsum([len(own) for own in rows])
        down = values[matrix["down_start"] : matrix["up_start"]]
        up = values[matrix["up_start"] :][: rank * ends[-1]]
        if self._layout["in_rows"]:
            down, up = down.reshape(len(parts), rank, -1).transpose(2, 0, 1), up.reshape(-1, rank).T
        else:
            down, up = down.reshape(-1, len(parts), rank), up.reshape(rank, -1)
        factors = self._column_factors(matrix["column_factors"])
        for number, (part, own, end) in enumerate(zip(parts, rows, ends, strict=True)):
            if update := updates.get(part["module"]):
                down[:, number, : update.rank] = (update.down * factors).T
                up[: update.rank, end - len(own) : end] = update.up[own].T * part["factor"]

    def _column_factors(self, name: str | None) -> Any:
        if name is None:
            return 1
        names = [weight["name"] for weight in self._model.metadata["weights"]]
        self._model.device.prepare_thread()
        return read(self._model.weights[names.index(name)])


def _download(name: str) -> Path:
    if not hub.is_id(name):
        raise UserError(f"{name} is not a folder. Give an adapter's folder, or a Hugging Face id.")
    return hub.download(name, None, [peft_files.CONFIG, peft_files.WEIGHTS])
