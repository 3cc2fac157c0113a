"""What a library's `get_metadata` says. Released keys stay, whatever becomes of the spec."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import IRModule, relax

from relax_models.cache import CachePlan
from relax_models.spec import Mlp, ModelSpec
from relax_models.temporaries import temporaries
from relax_models.weights import WeightSpec
from tir_kernels import sampler_row
from tir_kernels.layout import MAX_DECODE_QUERIES, CacheLayout
from tir_kernels.row_scan import ROW_ALIGNMENT

Fields = dict[str, Any]


def of_model(spec: ModelSpec, weight_plan: Sequence[WeightSpec]) -> Fields:
    """Where layers differ, the flat keys describe the first, and `spec` has them all."""
    mixer = spec.first_attention
    mlp = spec.layers[0].feed_forward
    return {
        "spec": spec.to_json(),
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": mlp.width,
        "num_layers": len(spec.layers),
        "num_heads": mixer.num_heads,
        "num_kv_heads": mixer.num_kv_heads,
        "head_dim": mixer.head_dim,
        "max_seq_len": spec.max_seq_len,
        "rms_norm_eps": spec.norm_eps,
        "tie_embeddings": spec.tie_embeddings,
        "windows": [getattr(layer.mixer, "window", None) for layer in spec.layers],
        "state_elements": sum(spec.state_sizes),
        "sliding_window": spec.sliding_window,
        "rope_theta": mixer.rope.theta if mixer.rope else None,
        "rope_type": mixer.rope.kind if mixer.rope else None,
        "rope_scaling": dict(mixer.rope.settings) if mixer.rope else {},
        "qkv_bias": mixer.qkv_bias,
        "out_bias": mixer.out_bias,
        "mlp_bias": isinstance(mlp, Mlp) and mlp.bias,
        "qk_norm": mixer.qk_norm,
        "weights": [_of_weight(weight) for weight in weight_plan],
    }


def _of_weight(weight: WeightSpec) -> Fields:
    return {
        "name": weight.name,
        "shape": weight.shape,
        "dtype": weight.dtype,
        "bits": weight.matrix.bits if weight.matrix else None,
        "format": weight.matrix.name if weight.matrix else None,
        "dummy_name": weight.matrix.dummy_name if weight.matrix else None,
    }


def of_cache(cache_type: str, layout: CacheLayout, num_slabs: int) -> Fields:
    element_bytes = np.dtype(layout.storage_dtype).itemsize
    return {
        "dtype": layout.dtype,
        "kv_cache_dtype": layout.storage_dtype,
        "paged_kv_cache_type": cache_type,
        "block_size": layout.block_size,
        "block_bytes": num_slabs * layout.block_elements * element_bytes,
        "kv_cache_shape": [num_slabs, None, layout.block_elements],
        "max_decode_queries": MAX_DECODE_QUERIES,
    }


def of_engine(module: IRModule, groups: CachePlan) -> Fields:
    """For a runtime: a step's inputs in the order that this library takes them, and its memory."""
    functions = {
        name.name_hint: function
        for name, function in module.functions_items()
        if isinstance(function, relax.Function)
    }
    return {
        "sample_fields": list(sampler_row.FIELDS),
        "arguments": {
            name: [parameter.name for parameter in function.params]
            for name, function in functions.items()
        },
        "row_alignment": ROW_ALIGNMENT,
        "cache_groups": {"windows": groups.windows, "num_slabs": groups.num_slabs},
        # A step that verifies drafts needs none that these lack.
        "temporaries": {
            name: temporaries(function)
            for name, function in functions.items()
            if name.endswith(("_evaluate_rows", "decode"))
        },
    }
