"""A checkpoint as transformers saves it: config.json, and safetensors files."""

import fnmatch
import functools
import shlex
from typing import Any

from mlc_paged.compiler.checkpoints import gguf, gpt_oss, multimodal, quantized
from mlc_paged.compiler.checkpoints.checkpoint import (
    EMBEDDING,
    GENERATION_CONFIG,
    HEAD,
    USUAL_TOKENIZER_FILES,
    Checkpoint,
)
from mlc_paged.compiler.checkpoints.experts import gather_experts
from mlc_paged.compiler.checkpoints.place import Place
from mlc_paged.compiler.checkpoints.safetensors_file import FileTensor, list_tensors
from mlc_paged.compiler.checkpoints.stored_tensor import StoredTensor
from mlc_paged.errors import UserError, blaming
from mlc_paged.files import read_json, stamp
from mlc_paged.lora import peft_files
from relax_models.storage import CacheScales

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    GENERATION_CONFIG,
    peft_files.CONFIG,
    INDEX,
    *quantized.SIDE_FILES,
    *USUAL_TOKENIZER_FILES,
]
_PICKLES = {
    "*model*.bin": "(.bin), which can run code; save it as safetensors",
    "*.pth": "(.pth), which can run code; use its Hugging Face version",
}


class TransformersCheckpoint(Checkpoint):
    def __init__(self, place: Place) -> None:
        super().__init__(place.model, place)
        self.folder = place.folder
        if not (self.folder / "config.json").is_file():
            self._refuse_other_formats()
            for path in sorted(self.folder.glob(f"*/{peft_files.CONFIG}"))[:1]:
                raise UserError(f"{self.model} has adapters in folders. Name one: {path.parent}")
            raise UserError(
                f"{self.model} has no config.json and no manifest.json. Give a checkpoint saved by "
                "transformers. If it was an artifact, run the command that first built it."
            )
        self._refuse_adapter()
        whole_config = read_json(self.folder / "config.json")
        self.is_multimodal = multimodal.is_multimodal(whole_config)
        self.raw_config = multimodal.text_config(whole_config)
        with blaming(f"Cannot build {self.model}"):
            self._method = quantized.find_method(self.raw_config, self.folder)
        self.is_quantized = self._method is not None
        has_dtype = self.raw_config.get("dtype") or self.raw_config.get("torch_dtype")
        if self._method and self._method.default_dtype and not has_dtype:
            self.raw_config = self.raw_config | {"dtype": self._method.default_dtype}

    def _refuse_adapter(self) -> None:
        """transformers would apply it. Nothing tells whether the weights have it merged already."""
        found = [name for name in peft_files.FILES if (self.folder / name).exists()]
        if not found:
            return
        way_out = "move the adapter's files out of the folder."
        if hub_id := self.place.hub_id:
            revision = self.place.revision
            flag = f" --revision {shlex.quote(revision)}" if revision else ""
            way_out = (
                f"build the folder from: hf download {hub_id}{flag} --exclude 'adapter_*' "
                f"--local-dir {self.name}"
            )
        raise UserError(
            f"{self.model} has a LoRA adapter ({found[0]}) beside its weights, which may have it "
            "merged already. To merge it, give a folder with the adapter's files alone. To build "
            f"the weights as they are, {way_out}"
        )

    def _refuse_other_formats(self) -> None:
        names = self.place.list_files()
        if found := gguf.model_files(names):  # some publishers put a config.json beside them
            raise UserError(f"{self.model} has GGUF files. Name one, as {self.model}/{found[0]}.")
        for pattern, advice in _PICKLES.items():
            if fnmatch.filter(names, pattern):
                raise UserError(f"{self.model} is in PyTorch's pickle format {advice}.")

    @property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / GENERATION_CONFIG
        return read_json(path) if path.is_file() else {}

    @functools.cached_property
    def _weight_files(self) -> list[str]:
        if self.place.has([SINGLE_FILE]):
            return [SINGLE_FILE]
        if self.place.has([INDEX]):
            weight_map = read_json(self.folder / INDEX).get("weight_map")
            if not isinstance(weight_map, dict):
                raise UserError(
                    f"{self.folder / INDEX} has no weight_map. Download the checkpoint again."
                )
            return sorted(set(map(str, weight_map.values())))
        if self.is_quantized:  # AutoGPTQ names the file after its settings
            names = fnmatch.filter(self.place.list_files(), "*.safetensors")
            if len(names) == 1 and "-of-" not in names[0]:
                return names
        return [SINGLE_FILE]

    @property
    def has_local_weights(self) -> bool:
        return self.place.has(self._weight_files)

    def fetch_weights(self) -> None:
        self.place.fetch(self._weight_files)
        for name in self._weight_files:
            if not (self.folder / name).is_file():
                if name == SINGLE_FILE:
                    self._refuse_other_formats()
                advice = ", or compile the library alone with --build_model_only"
                raise UserError(
                    f"{self.model} lacks its weights file {name}. Add it"
                    f"{'' if self.is_quantized else advice}."
                )

    def weights_stamp(self) -> list[Any]:
        files = stamp(self.folder, self._weight_files)
        return [*files, self._method.settings] if files and self._method else files

    @functools.cached_property
    def _file_tensors(self) -> dict[str, FileTensor]:
        self.fetch_weights()
        tensors = {}
        for file in self._weight_files:
            for tensor in list_tensors(self.folder / file):
                name = (
                    multimodal.text_tensor_name(tensor.name) if self.is_multimodal else tensor.name
                )
                if name:
                    tensors[name] = tensor
        return tensors

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = dict(self._file_tensors)
        if self._method:
            tensors = quantized.assemble(self._method, self._file_tensors)
        if HEAD in tensors and self.raw_config.get("tie_word_embeddings") is True:
            tensors.setdefault(EMBEDDING, tensors[HEAD])  # some tools keep only the head's copy
        if self.raw_config.get("model_type") == gpt_oss.MODEL_TYPE:
            tensors = gpt_oss.split_experts(tensors)
        return gather_experts(tensors)

    @property
    def cache_scales(self) -> dict[int, CacheScales]:
        return quantized.read_cache_scales(self._file_tensors) if self._method else {}
