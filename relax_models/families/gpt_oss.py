"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from relax_models.families.config import Config
from relax_models.families.family import Family
from relax_models.families.rope_config import read_rope
from relax_models.spec import LayerSpec, ModelSpec


def read(config: Config) -> ModelSpec:
    attention = config.attention(rope=read_rope(config), has_sinks=True, **config.biases())
    experts = config.experts().replace(
        activation="silu",  # whatever hidden_act says
        bias=True,
        swiglu_limit=config.optional_number("swiglu_limit") or 7.0,
        swiglu_alpha=config.optional_number("swiglu_alpha") or 1.702,
    )
    return config.model(
        [
            LayerSpec(mixer=attention.replace(window=window), feed_forward=experts)
            for window in config.windows()
        ]
    )


FAMILY = Family(model_type="gpt_oss", read=read)
