"""What a model's library depends on."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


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
    rope_theta: float
    rope_type: str = "default"
    rope_scaling: dict[str, float] = field(default_factory=dict)

    def rope_frequencies(self) -> NDArray[np.float32]:
        """Radians per position of each pair of dimensions.

        In float32 step by step, as models are trained: at position 100,000 a last-place difference
        in a frequency moves the angle by 0.01.
        """
        exponents = np.arange(0, self.head_dim, 2, dtype=np.float32) / np.float32(self.head_dim)
        frequencies = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.rope_type == "llama3":
            scaling = self.rope_scaling
            turns = scaling["original_max_position_embeddings"] / (2 * math.pi / frequencies)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies = (1 - kept) * frequencies / scaling["factor"] + kept * frequencies
        return frequencies.astype(np.float32)
