"""Qwen3.5: mostly Gated DeltaNet layers, and between them attention with an output gate."""

from relax_models.families.config import FULL, LINEAR, Config, ConfigError
from relax_models.families.family import Family
from relax_models.families.rope_config import read_rope
from relax_models.spec import Attention, DeltaNet, LayerSpec, ModelSpec
from relax_models.weights import TensorNames

_FOR_IMAGES = ("mrope_section", "mrope_interleaved")  # text has one position for all three axes


def read_mixers(config: Config) -> list[Attention | DeltaNet]:
    config.refuse("sliding_window")
    layer_types = config.layer_types(LINEAR)
    if FULL not in layer_types:
        raise ConfigError(f"layer_types has no {FULL}, which is not implemented.")
    attention = config.attention(
        rope=read_rope(config, may_be_partial=True, read_elsewhere=_FOR_IMAGES),
        qk_norm=True,
        output_gate=True,
        **config.biases(),
    )
    delta_net = DeltaNet(
        num_key_heads=config.size("linear_num_key_heads"),
        num_value_heads=config.size("linear_num_value_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        conv_taps=config.size("linear_conv_kernel_dim", least=2),
        activation=config.activation("hidden_act"),
    )
    if delta_net.num_value_heads % delta_net.num_key_heads:
        raise ConfigError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    return [attention if layer_type == FULL else delta_net for layer_type in layer_types]


def read(config: Config) -> ModelSpec:
    mlp = config.mlp()
    return config.model([LayerSpec(mixer=mixer, feed_forward=mlp) for mixer in read_mixers(config)])


FAMILY = Family(
    model_type="qwen3_5_text",
    read=read,
    tensor_names=TensorNames(norm_offset=1.0),
    inside="qwen3_5",
    is_tied_inside=False,
    implements=("partial_rotary_factor",),
)
