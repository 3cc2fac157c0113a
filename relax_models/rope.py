"""Rotary position embeddings, and the ways of stretching them to longer contexts."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Each kind's required settings, and its optional ones.
ROPE_SETTINGS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),  # changes nothing up to the trained length, where we stop
    "llama3": (
        ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
        (),
    ),
    "yarn": (
        ("factor", "original_max_position_embeddings"),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


@dataclass(frozen=True)
class Rope:
    head_dim: int
    theta: float
    kind: str
    settings: dict[str, float]

    def frequencies(self) -> Floats:
        """Radians per position of each pair of dimensions.

        In float32 step by step, as models are trained: at position 100,000 a last-place difference
        in a frequency moves the angle by 0.01.
        """
        exponents = np.arange(0, self.head_dim, 2, dtype=np.float32) / np.float32(self.head_dim)
        plain = np.reciprocal((self.theta ** exponents.astype(np.float64)).astype(np.float32))
        if self.kind in ("default", "dynamic"):
            return plain
        kept = self._kept_share(plain)
        return ((1 - kept) * plain / self.settings["factor"] + kept * plain).astype(np.float32)

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines. YaRN sharpens attention as it stretches."""
        if self.kind != "yarn":
            return 1.0

        def sharpening(strength: float) -> float:
            return 1 + 0.1 * strength * math.log(max(self.settings["factor"], 1))

        strengths = self.settings.get("mscale"), self.settings.get("mscale_all_dim")
        derived = (
            sharpening(strengths[0]) / sharpening(strengths[1])
            if strengths[0] and strengths[1]
            else sharpening(1)
        )
        return self.settings.get("attention_factor", derived)

    def _kept_share(self, plain: Floats) -> Floats:
        """From 1 for pairs that turn often in the trained length, to 0 for those slowed fully."""
        settings = self.settings
        if self.kind == "linear":
            return np.zeros_like(plain)
        trained = settings["original_max_position_embeddings"]
        if self.kind == "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            return np.clip((trained / (2 * math.pi / plain) - low) / (high - low), 0, 1)
        first, last = (
            self.head_dim / 2 * math.log(trained / (2 * math.pi * turns), self.theta)
            for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
        )
        if settings.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.head_dim - 1)
        pairs = np.arange(len(plain), dtype=np.float32)
        return 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
