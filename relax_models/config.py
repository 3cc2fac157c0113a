"""What a model's library depends on. Every supported family is one of these."""

from dataclasses import dataclass, field

from relax_models.rope import Rope


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_seq_len: int
    rms_norm_eps: float
    tie_embeddings: bool
    windows: list[int | None]  # for each layer, how many keys a query sees, its own included
    rope_theta: float
    rope_type: str = "default"
    rope_scaling: dict[str, float] = field(default_factory=dict)
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # an RMS norm of each query and key head, before RoPE

    @property
    def rope(self) -> Rope:
        return Rope(self.head_dim, self.rope_theta, self.rope_type, self.rope_scaling)

    @property
    def sliding_window(self) -> int | None:
        """How far back any layer looks, if all of them slide."""
        return None if None in self.windows else max(filter(None, self.windows))
