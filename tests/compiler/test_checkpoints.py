"""What is made of the checkpoints that people have. Refusals come before any compilation."""

import json
import os
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from mlc_paged import LLM, SamplingParams, hub
from mlc_paged.artifact import Manifest
from mlc_paged.compiler.checkpoints import open_checkpoint
from mlc_paged.compiler.model_config import read_spec
from relax_models import metadata
from tests import reference
from tests.checkpoints import LLAMA3_ROPE, TINY, artifact_for
from tests.commands import run, succeeds

HELLO = [{"role": "user", "content": "Hello"}]
SCALING = {name: value for name, value in LLAMA3_ROPE.items() if not name.startswith("rope")}


def raw_config(**changes):
    """With no RoPE settings of its own."""
    config = {
        name: value
        for name, value in TINY.config.to_diff_dict().items()
        if name != "rope_parameters"
    }
    return config | changes


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    changed = {
        name: value for name, value in (tensors | change(tensors)).items() if value is not None
    }
    save_file(changed, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY.folder, tmp_path / "tiny")


@pytest.fixture
def load(cpu, tmp_path):
    """Lends the checkpoint TINY's library, which the build keeps only if it fits."""
    name = artifact_for(cpu, TINY).name
    with cpu.lock("tiny-vllm-q0f32"):
        shutil.copytree(cpu.folder / name, tmp_path / "dist" / name)
    return lambda folder: LLM(
        folder, target="cpu", quantization="q0f32", artifact_path=tmp_path / "dist"
    )


def assert_matches_transformers(llm, folder):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    (result,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, params)
    assert result.outputs[0].token_ids == reference.greedy(folder, [5, 6, 7], 8)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5e5, "rope_scaling": SCALING | {"type": "llama3"}, "torch_dtype": "float16"},
        {
            "rope_theta": 500000,
            "rope_scaling": SCALING | {"rope_type": "llama3"},
            "rope_parameters": None,
        },
        {"rope_theta": 5e5, "rope_parameters": SCALING | {"rope_type": "llama3", "type": "llama3"}},
        {
            "rope_theta": 5e5,
            "rope_scaling": SCALING | {"type": "llama3"},
            "rope_parameters": LLAMA3_ROPE,
        },
        {"rope_scaling": None, "rope_parameters": LLAMA3_ROPE},
    ],
)
def test_old_and_new_spellings_give_the_same_model(spelling):
    config = read_spec(raw_config(**spelling))
    assert config == read_spec(raw_config(rope_parameters=LLAMA3_ROPE))
    rope = config.layers[0].mixer.rope
    assert (rope.theta, rope.kind, dict(rope.settings)) == (5e5, "llama3", SCALING)


@pytest.mark.parametrize(
    ("changes", "want"),
    [
        ({"num_key_value_heads": None}, {"num_kv_heads": 4}),
        ({"model_type": "mistral"}, {"windows": [4096, 4096]}),
        ({"model_type": "mistral", "sliding_window": None}, {"windows": [None, None]}),
        ({"model_type": "mistral", "sliding_window": 4}, {"windows": [4, 4], "sliding_window": 4}),
        (
            {
                "model_type": "qwen2",
                "sliding_window": 4,
                "use_sliding_window": False,
                "max_window_layers": 0,
            },
            {"windows": [None, None]},
        ),
        (
            {
                "model_type": "qwen2",
                "sliding_window": 4,
                "use_sliding_window": True,
                "max_window_layers": 1,
            },
            {"windows": [None, 4], "sliding_window": None},
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, {"max_seq_len": 1024}),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, {"max_seq_len": 4096}),
    ],
    ids=str,
)
def test_defaults_are_transformers(changes, want):
    described = metadata.of_model(read_spec(raw_config(**changes)), [])
    assert {name: described[name] for name in want} == want


def test_yarns_attn_factor_is_ignored_as_in_transformers_with_a_warning(caplog):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    raw = raw_config(rope_scaling=scaling | {"attn_factor": 0.878})
    config = read_spec(raw)
    assert "attn_factor is ignored" in caplog.text
    rope = config.layers[0].mixer.rope
    theirs = LlamaRotaryEmbedding(transformers.AutoConfig.for_model(**raw))
    assert rope.amplitude == pytest.approx(theirs.attention_scaling)
    np.testing.assert_allclose(rope.frequencies(1024), theirs.inv_freq, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": 1e6}, "rope_theta in config.json disagree"),
        (
            {"model_type": "qwen3_moe", "num_experts": 19, "num_local_experts": 20},
            "num_local_experts in config.json disagree",
        ),
        (
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            "type and rope_type in config.json disagree",
        ),
        (
            {
                "rope_parameters": {"rope_theta": 1e6},
                "rope_scaling": {"type": "linear", "factor": 2.0},
            },
            "lose its rope_theta",
        ),
        ({"rope_parameters": {"factor": 2.0}}, "does not use factor"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "freq_factor"),
        ({"rope_parameters": {"rope_type": "mystery"}}, "mystery"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"Rope_Theta": 1e6}, "Spell it rope_theta"),
        ({"torch_dtype": "float16"}, "torch_dtype"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForCausalLM"),
        *(
            ({"quantization_config": {"quant_method": name}}, name.upper())
            for name in ("bitsandbytes", "hqq")
        ),
        ({"num_hidden_layers": 1}, "tensor model.layers.1.* no place"),
        ({"num_hidden_layers": 3}, "model.layers.2.* lack"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"intermediate_size": 95}, r"shape \[96, 64\], but config.json implies \[95, 64\]"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_config_that_we_would_get_wrong_is_refused_by_name(folder, convert, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        convert(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "LoRA adapter that names no base"),
        (["model.Q4_K_M.gguf"], "GGUF"),
        (["config.json", "pytorch_model.bin"], r"pickle format \(.bin\)"),
    ],
)
def test_other_formats_are_named(tmp_path, convert, files, message):
    for name in files:
        (tmp_path / name).write_text(json.dumps(raw_config() if name == "config.json" else {}))
    with pytest.raises(ValueError, match=message):
        convert(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_git_lfs_pointers_are_named(folder, convert, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        convert(folder)


def test_a_truncated_file_is_named(folder, convert):
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(ValueError, match=r"model\.safetensors is cut short"):
        convert(folder)


def test_integer_tensors_and_float16_overflow_are_refused(folder, convert):
    edit_tensors(folder, lambda t: {"lm_head.weight": t["lm_head.weight"] * 1e6})
    edit_json(folder / "config.json", dtype="float16")
    with pytest.raises(ValueError, match="too large for float16"):
        convert(folder)
    edit_tensors(folder, lambda t: {"lm_head.weight": np.zeros((258, 64), np.int8)})
    with pytest.raises(ValueError, match=r"lm_head\.weight is stored as I8"):
        convert(folder)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_shards_load_what_the_index_names(tmp_path, load, convert, dtype):
    folder = tmp_path / "tiny"
    transformers.AutoModelForCausalLM.from_pretrained(TINY.folder, dtype=dtype).save_pretrained(
        folder, max_shard_size="60KB"
    )
    (folder / "model-00009-of-00009.safetensors").write_text("left from an earlier save")
    assert_matches_transformers(load(folder), folder)
    assert (
        Manifest.read(convert(folder)).recipe.quantization
        == {"float16": "q0f16", "bfloat16": "q0bf16"}[dtype]
    )
    shard = next(folder.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(ValueError, match=shard.name):
        convert(folder)


@pytest.mark.parametrize("absent", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_tied_embeddings_are_stored_once(folder, convert, absent):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(
        folder, lambda t: {"lm_head.weight": t["model.embed_tokens.weight"].copy()} | {absent: None}
    )
    assert not any("head" in name for name in Manifest.read(convert(folder)).weights.files)


def test_a_head_that_contradicts_the_tied_flag_wins(folder, load):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(load(folder), folder)


def test_untied_with_no_head_is_refused(folder, convert):
    edit_tensors(folder, lambda _: {"lm_head.weight": None})
    with pytest.raises(ValueError, match=r"lm_head\.weight, which the weights lack"):
        convert(folder)


def test_end_tokens_come_from_both_configs(folder, load):
    edit_json(folder / "config.json", eos_token_id=2)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    llm = load(folder)
    for token, ignore_eos in [(2, False), (7, False), (7, True)]:
        (result,) = llm.generate(
            "a", SamplingParams(logit_bias={token: 100}, ignore_eos=ignore_eos)
        )
        assert result.outputs[0].token_ids == [token] * (16 if ignore_eos else 1)


def test_a_template_that_writes_bos_gives_one(folder, load):
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    llm = load(folder)
    chat, plain = llm.chat(HELLO)[0].prompt_token_ids, llm.generate("Hello")[0].prompt_token_ids
    assert chat == plain == transformers.AutoTokenizer.from_pretrained(folder).encode("Hello")
    assert chat.count(0) == 1


def test_with_no_template_only_chat_is_refused(folder, load):
    (folder / "chat_template.jinja").unlink()
    llm = load(folder)
    assert llm.generate("Hello")[0].outputs[0].finish_reason
    with pytest.raises(ValueError, match="no chat template"):
        llm.chat(HELLO)


def test_a_checkpoints_own_code_never_runs(folder, convert):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(
        folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]}
    )
    assert Manifest.read(convert(folder)).tokenizer
    assert not (folder / "ran").exists()


def test_revisions_come_from_the_hub_cache_with_no_network(tmp_path):
    repository = tmp_path / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for digit, name in enumerate(["main", "v2"]):
        (repository / "refs" / name).write_text(str(digit) * 40)
        snapshot = shutil.copytree(TINY.folder, repository / "snapshots" / (str(digit) * 40))
        edit_json(snapshot / "generation_config.json", eos_token_id=[1, 10 + digit])
    offline = {"env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}}
    command = [
        "build.py",
        "--target",
        "cpu",
        "--convert_weights_only",
        "--artifact_path",
        tmp_path,
        "--model",
    ]
    for flags, end in [([], 10), (["--revision", "v2"], 11)]:
        artifact = succeeds(*command, "someone/tiny", *flags, **offline).stdout.splitlines()[-1]
        assert Manifest.read(tmp_path / artifact).eos_token_ids == [1, end]
    missing = run(*command, "someone/else", **offline)
    assert missing.returncode == 1
    assert missing.stderr.startswith("error: someone/else is not a folder, and cannot be had")


def test_only_the_needed_files_are_asked_for(monkeypatch, tmp_path, convert):
    asked = []

    def download(model, revision, patterns, cache_dir):
        asked.extend(patterns)
        for name in set(patterns) & set(os.listdir(TINY.folder)):
            shutil.copy(TINY.folder / name, tmp_path)
        return tmp_path

    monkeypatch.setattr(hub, "download", download)
    open_checkpoint("someone/tiny")
    assert not any(name.endswith(("safetensors", "*")) for name in asked)
    assert Manifest.read(convert("someone/tiny")).weights
    assert [name for name in asked if name.endswith("safetensors")] == ["model.safetensors"]


def test_a_gated_model_says_so(monkeypatch, convert):
    import huggingface_hub

    class GatedError(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            pass

    def refuse(*_, **__):
        raise GatedError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(ValueError, match=r"is gated.*hf auth login"):
        convert("someone/gated")
