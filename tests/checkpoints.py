"""Checkpoints to test with, and their artifacts."""

import copy
import functools
import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlc_paged.compiler.build import build
from mlc_paged.options import DEFAULT_MODEL, BuildOptions

SCRATCH = tempfile.TemporaryDirectory()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def byte_tokenizer():
    """Token 0 starts a text, 1 ends it, and the other 256 are bytes."""
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


@dataclass(frozen=True, eq=False)
class RandomModel:
    name: str
    settings: dict = field(default_factory=dict)
    seed: int = 0
    centered_norms: tuple[str, ...] = ()  # the endings of those that store their gain minus 1

    @property
    def config(self):
        defaults = {
            "model_type": "llama",
            "vocab_size": 258,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 1024,
            "bos_token_id": 0,
            "eos_token_id": 1,
        }
        return transformers.AutoConfig.for_model(**copy.deepcopy(defaults | self.settings))

    def save_config(self, folder):
        self.config.save_pretrained(folder)

    def save(self, folder, **options):
        """Weights that bfloat16 holds exactly, with norms and biases that matter."""
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=torch.float32)
        torch.manual_seed(self.seed)
        for name, weight in model.named_parameters():
            std = 0.3 if weight.ndim == 1 else weight.shape[1] ** -0.5
            is_gain = "norm" in name and not name.endswith(self.centered_norms)
            values = torch.empty_like(weight).normal_(is_gain, std)
            if "k_norm" in name and model.config.model_type.startswith("gemma4"):
                # Its scores have no other scale, and a one-hot softmax amplifies any rounding.
                values *= len(values) ** -0.5
            if name.endswith("A_log"):  # so that some heads remember hundreds of tokens
                values.uniform_(-6, 0)
            weight.data = values.bfloat16().float()
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.data = torch.empty_like(buffer).uniform_(0.5, 1.5).bfloat16().float()
        model.save_pretrained(folder, **options)
        byte_tokenizer().save_pretrained(folder)
        return folder

    @functools.cached_property
    def folder(self):
        return self.save(Path(SCRATCH.name, self.name))


@dataclass(frozen=True)
class SavedModel:
    name: str
    folder: Path

    def save_config(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.folder / "config.json", folder)


TINY = RandomModel("tiny")
# Nothing is a round number, the head size is not hidden / heads, and RoPE is scaled within reach.
ODD = RandomModel(
    "odd",
    {
        "vocab_size": 301,
        "hidden_size": 90,
        "intermediate_size": 77,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 48,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA3_ROPE
        | {"rope_theta": 1e4, "original_max_position_embeddings": 128},
    },
)
MISTRAL = RandomModel("mistral", {"model_type": "mistral", "sliding_window": 20})
LLAMA_8B_LAYERS = RandomModel(
    "llama-8b-layers",
    {
        "vocab_size": 8192,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_parameters": LLAMA3_ROPE,
    },
)


@functools.cache
def tiny_with_sampling_defaults():
    """Greedy, with a repetition penalty of 1.5, for 30 tokens."""
    folder = shutil.copytree(TINY.folder, Path(SCRATCH.name, "with-defaults", TINY.name))
    defaults = {"top_k": 1, "repetition_penalty": 1.5, "max_new_tokens": 30}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return SavedModel(TINY.name, folder)


@functools.cache
def smollm2():
    from huggingface_hub import snapshot_download

    patterns = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]
    return SavedModel("smollm2", Path(snapshot_download(DEFAULT_MODEL, allow_patterns=patterns)))


def cut_down_smollm2(root, layers=5, vocab_size=8192):
    """Real weights in 45 MB, kept beside the prebuilt libraries for hosts with no network."""
    from safetensors.torch import load_file, save_file

    folder = root / "smollm2-cut"
    if not folder.exists():
        source = smollm2().folder
        config = json.loads((source / "config.json").read_text())
        weights = load_file(source / "model.safetensors")
        kept = {
            n: w for n, w in weights.items() if ".layers." not in n or int(n.split(".")[2]) < layers
        }
        kept["model.embed_tokens.weight"] = kept["model.embed_tokens.weight"][:vocab_size].clone()
        folder.mkdir()
        save_file(kept, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(
            json.dumps(config | {"num_hidden_layers": layers, "vocab_size": vocab_size})
        )
    return SavedModel(folder.name, folder)


def build_library(machine, source, **options):
    """Gives the options that add the weights to a copy of it.

    Only such a half can come from another machine. A whole artifact belongs to its checkpoint's
    files, which each run makes anew.
    """
    options |= {"target": machine.flag}
    root = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    half = BuildOptions(**options, artifact_path=machine.folder, build_model_only=True)
    with machine.lock(f"{source.name}-{half.requested_cache_type}-{half.quantization}"):
        library = build(str(source), half)
        shutil.copytree(library, root / library.name)
    machine.skip_unless_runnable()
    return BuildOptions(**options, artifact_path=root, convert_weights_only=True)


@functools.cache
def _artifact_for(machine, model, cache_type, quantization, **options):
    config = Path(SCRATCH.name, "configs", model.name)
    model.save_config(config)
    options |= {"paged_kv_cache_type": cache_type, "quantization": quantization}
    other_half = build_library(machine, config, **options)
    return build(str(model.folder), other_half)


def artifact_for(machine, model, cache_type="vllm", quantization=None, **options):
    quantization = quantization or ("q0f16" if machine.on_gpu else "q0f32")
    return _artifact_for(machine, model, cache_type, quantization, **options)
