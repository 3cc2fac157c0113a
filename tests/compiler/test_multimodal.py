"""The text model inside a multimodal checkpoint builds as it would alone."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mlc_paged.artifact import Manifest
from mlc_paged.compiler.build import build
from mlc_paged.options import BuildOptions
from mlc_paged.text.tokenizer import Tokenizer
from tests import reference
from tests.checkpoints import CHAT_TEMPLATE, MISTRAL, RandomModel, byte_tokenizer
from tests.families import GEMMA3, GEMMA4_SHARED, GEMMA4_WIDE, MINISTRAL3, QWEN3_5, QWEN3_5_MOE

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
UNCAPPED = RandomModel("gemma3-uncapped", GEMMA3.settings | {"final_logit_softcapping": None})
CASES = {
    "gemma3": ("gemma3", UNCAPPED, VISION | {"num_attention_heads": 2}),
    "gemma4": ("gemma4", GEMMA4_SHARED, VISION | {"position_embedding_size": 8}),
    "gemma4_unified": ("gemma4_unified", GEMMA4_WIDE, {"mm_embed_dim": 32, "output_proj_dims": 32}),
    "qwen3_5": ("qwen3_5", QWEN3_5, QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5_MOE, QWEN_VISION),
    "mistral": ("mistral3", MISTRAL, VISION | {"num_attention_heads": 2}),
    "ministral3": ("mistral3", MINISTRAL3, VISION | {"num_attention_heads": 2}),
}


def wrap(model_type, text, vision, folder):
    alone = reference.load(text.folder)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.model.language_model.load_state_dict(alone.model.state_dict())
    model.lm_head.load_state_dict(alone.lm_head.state_dict())
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def converted(folder, tmp_path):
    options = BuildOptions(
        target="cpu", quantization="q0f32", artifact_path=tmp_path, convert_weights_only=True
    )
    artifact = build(str(folder), options)
    manifest = Manifest.read(artifact)
    return artifact, (manifest.recipe, sorted(manifest.weights.checksums.values()))


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_text_models_recipe_and_weights(tmp_path, name):
    model_type, text, vision = CASES[name]
    whole = wrap(model_type, text, vision, tmp_path / "whole")
    tokens = list(range(20, 60))
    with torch.no_grad():
        logits = whole(torch.tensor([tokens])).logits[0]
    np.testing.assert_allclose(logits, reference.logits(text.folder, tokens), atol=1e-4)
    assert converted(tmp_path / "whole", tmp_path)[1] == converted(text.folder, tmp_path)[1]


def test_older_tensor_names_and_a_processors_chat_template(tmp_path):
    folder = tmp_path / "whole"
    wrap(*CASES["mistral"], folder)
    tensors = {
        f"language_model.{n}": t for n, t in load_file(MISTRAL.folder / "model.safetensors").items()
    }
    save_file(tensors | {"vision_tower.ids": torch.arange(3)}, folder / "model.safetensors")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    artifact, contents = converted(folder, tmp_path)
    assert contents == converted(MISTRAL.folder, tmp_path)[1]
    text, _ = Tokenizer(artifact).encode_chat([{"role": "user", "content": "Hi"}])
    assert text == "<s>user: Hi</s><s>assistant: "
