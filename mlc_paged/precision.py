"""What the values of `--quantization` stand for."""

from dataclasses import dataclass
from typing import Literal, get_args

PLAIN, E4M3 = "plain", "e4m3"
MIXED = "mixed"  # each matrix gets the bits that it needs, mostly 4
KEPT = "kept"  # each matrix stays as a quantized checkpoint has it

Quantization = Literal[
    "auto",
    "q0f32", "q0f16", "q0bf16",
    "q8f32_1", "q8f16_1", "q8bf16_1",
    "q4f32_1", "q4f16_1", "q4bf16_1",
    "q4f32_m", "q4f16_m", "q4bf16_m",
    "e4m3_e4m3_f16", "e4m3_e4m3_bf16", "fp8",
    "kept_f32", "kept_f16", "kept_bf16",
    "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "fbgemm_fp8", "modelopt",
    "modelopt_fp4", "mxfp4", "gguf",
]  # fmt: skip

_PATTERNS = {
    PLAIN: "q0{}",
    "int8": "q8{}_1",
    "int4": "q4{}_1",
    MIXED: "q4{}_m",
    E4M3: "e4m3_e4m3_{}",
    KEPT: "kept_{}",
}
_SHORT_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True, kw_only=True)
class Precision:
    scheme: str  # of the weight formats
    dtype: str  # of the model

    @property
    def name(self) -> str:
        return _PATTERNS[self.scheme].format(_SHORT_DTYPES[self.dtype])

    @staticmethod
    def parse(name: str) -> "Precision":
        return _BY_NAME[name]

    def answers_to(self, quantization: str) -> bool:
        if self.scheme == KEPT and quantization in VAGUE_NAMES:
            return True
        return quantization in ("auto", self.name) or (quantization, self.scheme) == ("fp8", E4M3)


_ALL = [Precision(scheme=scheme, dtype=dtype) for scheme in _PATTERNS for dtype in _SHORT_DTYPES]
_BY_NAME = {precision.name: precision for precision in _ALL}
VAGUE_NAMES = tuple(name for name in get_args(Quantization) if name not in _BY_NAME)
"""They leave the dtype to the checkpoint. All but auto are vLLM's names."""
