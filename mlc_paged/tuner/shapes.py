"""The configs of some well-known models, for tuning and benchmarks without a download."""

from typing import Any, Literal

Shape = Literal["llama-3.1-8b", "llama-3.2-1b", "qwen2.5-7b", "gemma-3-12b", "gemma-3-27b", "phi-4"]
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
}
SHAPES["llama-3.2-1b"] = SHAPES["llama-3.1-8b"] | {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
    "rope_parameters": SHAPES["llama-3.1-8b"]["rope_parameters"] | {"factor": 32.0},
}
SHAPES["qwen2.5-7b"] = SHAPES["llama-3.1-8b"] | {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18944,
    "vocab_size": 152064,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
SHAPES["gemma-3-12b"] = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 48,
    "hidden_size": 3840,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "intermediate_size": 15360,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
SHAPES["gemma-3-27b"] = SHAPES["gemma-3-12b"] | {
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "intermediate_size": 21504,
    "query_pre_attn_scalar": 168,
}
SHAPES["phi-4"] = {
    "model_type": "phi3",
    "architectures": ["Phi3ForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "num_attention_heads": 40,
    "num_key_value_heads": 10,
    "intermediate_size": 17920,
    "vocab_size": 100352,
    "max_position_embeddings": 16384,
    "rope_theta": 250000,
}
