"""llama.cpp as the CPU peer: `llama_cpp_peer.py GGUF SEQUENCES LENGTH STEPS`.

It is timed in a process of its own, away from our threads and libraries.
"""

import ctypes
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import llama_cpp
import numpy as np

if TYPE_CHECKING:
    from mlc_paged.compiler.checkpoints import Checkpoint
    from relax_models.spec import ModelSpec


def write_gguf(checkpoint: "Checkpoint", spec: "ModelSpec", path: Path) -> None:
    """A Llama, or a Granite with experts. At f16, with no tokenizer."""
    experts = spec.layers[0].experts
    mixer = spec.first_attention
    assert mixer.rope
    writer = gguf.GGUFWriter(path, "granitemoe" if experts else "llama")
    settings = {
        writer.add_vocab_size: spec.vocab_size,
        writer.add_embedding_length: spec.hidden_size,
        writer.add_feed_forward_length: spec.layers[0].feed_forward.width,
        writer.add_block_count: len(spec.layers),
        writer.add_head_count: mixer.num_heads,
        writer.add_head_count_kv: mixer.num_kv_heads,
        writer.add_context_length: spec.max_seq_len,
        writer.add_layer_norm_rms_eps: spec.norm_eps,
        writer.add_rope_freq_base: mixer.rope.theta,
        writer.add_tokenizer_model: "none",
    }
    if experts:
        settings |= {
            writer.add_expert_count: experts.count,
            writer.add_expert_used_count: experts.top_k,
            writer.add_attention_scale: mixer.scale,
            writer.add_embedding_scale: spec.embedding_scale,
            writer.add_residual_scale: spec.layers[0].block_scale,
            writer.add_logit_scale: 1 / spec.logit_scale,
        }
    for add, value in settings.items():
        add(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.layers))
    for name in checkpoint.tensors:
        tensor = np.concatenate(list(checkpoint.read_rows(name)))
        if "q_proj" in name or "k_proj" in name:  # its RoPE pairs neighbours, and ours the halves
            halves = tensor.reshape(-1, 2, mixer.head_dim // 2, spec.hidden_size)
            tensor = halves.transpose(0, 2, 1, 3).reshape(tensor.shape)
        if experts and ".experts." in name:
            tensor = tensor.reshape(experts.count, -1, tensor.shape[1])
        dtype = np.float32 if tensor.ndim == 1 or ".router." in name else np.float16
        known = name.replace(".experts.", ".mlp.experts.").replace(".router.", ".mlp.gate.")
        writer.add_tensor(names.get_name(known, try_suffixes=[".weight"]), tensor.astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, kind: str, path: Path) -> None:
    llama_cpp._logger.set_verbose(False)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
        raise RuntimeError("llama_model_quantize failed")


def files_of(model: str, kinds: Iterable[str], folder: Path) -> dict[str, Path]:
    """A checkpoint in each of these types, such as q4_k_m. Files that exist are kept."""
    from mlc_paged.compiler.checkpoints import open_checkpoint
    from mlc_paged.compiler.model_config import read_spec

    checkpoint = open_checkpoint(model)
    folder.mkdir(parents=True, exist_ok=True)
    paths = {kind: folder / f"{checkpoint.name}-{kind}.gguf" for kind in ("f16", *kinds)}
    for kind, path in paths.items():
        if not path.exists():
            unfinished = path.with_suffix(".part")
            if kind == "f16":
                write_gguf(checkpoint, read_spec(checkpoint.raw_config), unfinished)
            else:
                quantize(paths["f16"], kind, unfinished)
            unfinished.rename(path)
    return paths


class Scorer:
    def __init__(self, path: Path, length: int) -> None:
        self.model = _load(str(path))
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = length
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        self.context = llama_cpp.llama_init_from_model(self.model, params)
        self.batch = llama_cpp.llama_batch_init(length, 0, 1)
        self.weight_bytes: int = llama_cpp.llama_model_size(self.model)

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        batch = self.batch
        batch.n_tokens = len(tokens)
        for position, token in enumerate(tokens):
            batch.token[position], batch.pos[position] = token, position
            batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
            batch.logits[position] = True
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        values = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(values, (len(tokens), vocab_size)).copy()


def _load(path: str) -> Any:
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp.llama_model_load_from_file(
        path.encode(), llama_cpp.llama_model_default_params()
    )


def seconds(path: str, num_seqs: int, length: int, steps: int) -> tuple[float, float]:
    """The time of the prefill, and of each decode step after it. It samples nothing."""
    model = _load(path)
    prompts = np.random.default_rng(0).integers(100, 20_000, (num_seqs, length))
    params = llama_cpp.llama_context_default_params()
    params.n_seq_max, params.n_ctx, params.n_batch = (
        len(prompts),
        len(prompts) * (length + steps),
        max(length, 512),
    )
    params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
    context = llama_cpp.llama_init_from_model(model, params)
    batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)

    def timed(places: list[tuple[int, int]]) -> float:
        batch.n_tokens = len(places)
        for row, (seq, position) in enumerate(places):
            batch.token[row], batch.pos[row] = prompts[seq][position % length], position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, seq
            batch.logits[row] = position >= length - 1
        started = time.perf_counter()
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        llama_cpp.llama_synchronize(context)
        return time.perf_counter() - started

    seqs = range(len(prompts))
    for count in 64, 1:  # warms up
        timed([(0, position) for position in range(count)])
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    prefill = sum(timed([(seq, position) for position in range(length)]) for seq in seqs)
    decode = sum(timed([(seq, length + step) for seq in seqs]) for step in range(steps))
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return prefill, decode / steps


if __name__ == "__main__":
    print(*seconds(sys.argv[1], *map(int, sys.argv[2:])))
