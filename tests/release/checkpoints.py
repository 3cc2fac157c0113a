"""The tiny checkpoints that a release's artifacts are recorded from.

Every token takes all the experts, so that no rounding can change its choice.
"""

from pathlib import Path

import torch

from tests import families
from tests.checkpoints import SCRATCH, RandomModel
from tests.models.test_gpt_oss import in_mxfp4
from tests.quantized.writers import edit_tensors, gptq

QWEN2 = Path(__file__).with_name("checkpoint")  # random weights, with biases


def _recurrent_with_experts():
    changes = {
        "num_hidden_layers": 2,
        "layer_types": [families.RECURRENT, families.FULL],
        "num_experts": 3,
        "shared_expert_intermediate_size": 32,
    }
    model = families.QWEN3_5_MOE
    settings = model.settings | changes
    return RandomModel("kept-recurrent", settings, centered_norms=model.centered_norms).folder


def _gpt_oss():
    changes = {"num_local_experts": 3, "head_dim": 16, "sliding_window": 8}
    return in_mxfp4(RandomModel("kept-gpt-oss", families.GPT_OSS.settings | changes))


def _in_activation_order():
    """With scales for the fp8 cache, which amplifies any change of rounding: with such a cache,
    transformers' own logits move by 0.2 to 0.4 from one precision to another.
    """
    base = RandomModel("kept-phi3", families.PHI3.settings | {"intermediate_size": 128})
    folder = gptq(
        Path(SCRATCH.name, "kept-gptq"), 4, 32, sym=False, desc_act=True, base=base
    ).folder
    names = (f"model.layers.{i}.self_attn.{kind}_scale" for i in range(2) for kind in "kv")
    edit_tensors(folder, {name: torch.tensor(0.02) for name in names})
    return folder


def builds():
    """By an artifact's name, its checkpoint and its options."""
    return {
        "fp8": (QWEN2, {"quantization": "fp8", "paged_kv_cache_type": "flash-decoding"}),
        "recurrent": (_recurrent_with_experts(), {"quantization": "q8f16_1"}),
        "mxfp4": (_gpt_oss(), {}),
        "gptq": (_in_activation_order(), {"kv_cache_dtype": "fp8", "enable_lora": True}),
    }
