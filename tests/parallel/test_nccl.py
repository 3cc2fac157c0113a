"""Two NCCL ranks, with graphs. Sharing one GPU shows their results, and not their speed."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from mlc_paged import LLM, SamplingParams
from mlc_paged.compiler.build import build
from mlc_paged.runtime.ranks.group import Group
from mlc_paged.runtime.ranks.placement import LocalPlacement
from mlc_paged.runtime.ranks.sharded import GroupDevice
from tests import families, reference
from tests.checkpoints import SCRATCH, RandomModel, build_library
from tests.engine.conftest import always_draft, as_ids, greedy, prompts_of
from tests.lora.adapters import adapter, with_peft, worst_error
from tests.parallel.comparisons import BIASED, logprob_errors, scored, sharded
from tests.quantized.writers import gptq

pytestmark = pytest.mark.gpu

WIDE = RandomModel(
    "sharded-wide",
    BIASED.settings | {"hidden_size": 512, "intermediate_size": 600, "num_key_value_heads": 1},
)
ORDERED = RandomModel("sharded-gptq", {"hidden_size": 256, "intermediate_size": 320})


@pytest.fixture(autouse=True)
def _share_the_gpu(monkeypatch):
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    environments = LocalPlacement.environments

    def sharing(*arguments):
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        return [
            own | {"CUDA_VISIBLE_DEVICES": first, "NCCL_HOSTID": f"rank-{rank}"}
            for rank, own in enumerate(environments(*arguments))
        ]

    monkeypatch.setenv("NCCL_DEBUG", os.environ.get("NCCL_DEBUG", "WARN"))
    monkeypatch.setattr("mlc_paged.target.cuda.num_gpus", lambda: 2)
    monkeypatch.setattr(LocalPlacement, "environments", sharing)
    yield
    gc.collect()  # which ends the ranks


def peer_error(folder, results, dtype):
    """Of transformers' logprobs at those bits."""
    errors = []
    for result in results:
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        rounded = torch.from_numpy(reference.logits(folder, tokens, dtype)).log_softmax(-1)
        errors.append(np.abs(rounded.numpy() - reference.logprobs(folder, tokens)).max())
    return max(errors)


def test_two_ranks_join(gpu):
    """Each checks a first sum as it joins. This needs no library, so a failure is NCCL's own."""
    gpu.skip_unless_runnable()
    device = GroupDevice(Group(LocalPlacement(), "cuda", 2), "cuda")
    assert device.describe().startswith("2 ranks on NVIDIA")


def test_bfloat16_on_every_route_with_graphs_drafts_and_a_grammar(gpu):
    """Within twice the error of transformers at those bits. The KV head is repeated."""
    engine = {"draft": "ngram", "num_blocks": 128}
    llm = sharded(gpu, WIDE, 2, quantization="q0bf16", engine=engine)
    assert llm._engine.executor.device.replays_graphs
    results = []
    for lengths in [(1,), (3, 17), (50,), (40, 90), (1, 17, 255, 300)]:
        results += scored(llm, lengths, count=8)
    params = SamplingParams(temperature=0, logprobs=2, structured_outputs={"regex": "[a-f]{6}"})
    results += llm.generate(as_ids(prompts_of(7)), params)
    assert len(results[-1].outputs[0].text) == 6, results[-1].outputs
    # With only these two tokens, the last two have come before, whatever the weights are.
    params = greedy(12, logprobs=5, logit_bias={7: 100, 8: 100})
    results += always_draft(llm).generate(as_ids([[7, 7, 8, 8] * 2, [8, 8, 7, 7] * 9]), params)
    assert llm.stats()["num_draft_tokens"] > 0
    for result in results:  # so that a failure shows its route
        errors = logprob_errors(WIDE.folder, [result])
        length = len(result.prompt_token_ids)
        print(f"a prompt of {length}: first {errors[0]:.2g}, last {errors[-1]:.2g}")
    error = logprob_errors(WIDE.folder, results).max()
    peer = peer_error(WIDE.folder, results, "bfloat16")
    print(f"{error:.2g} (transformers {peer:.2g})")
    assert error <= 2 * peer


def test_float16_with_recurrent_layers_and_experts(gpu):
    """A near tie in a router may go either way, which changes a few positions."""
    llm = sharded(gpu, families.QWEN3_5_MOE, 2, "flash-decoding")
    folder, results = families.QWEN3_5_MOE.folder, scored(llm, count=10)
    errors, peer = logprob_errors(folder, results), peer_error(folder, results, "float16")
    print(f"median {np.median(errors):.2g}, worst {errors.max():.2g} (transformers {peer:.2g})")
    assert np.quantile(errors, 0.75) < 0.02


def test_activation_order_with_an_adapter(gpu):
    written = gptq(Path(SCRATCH.name, ORDERED.name + "-4"), 4, 64, False, True, base=ORDERED)
    plain = written.as_plain(Path(SCRATCH.name, ORDERED.name + "-plain")).folder
    options = {"dtype": "float16", "enable_lora": True, "tensor_parallel_size": 2}
    other_half = build_library(gpu, written.folder, **options)
    llm = LLM(build(str(written.folder), other_half), num_blocks=64, max_num_seqs=16)
    requests = [None, adapter("all", plain)]
    results = scored(llm, (30, 70), 8, lora_request=requests)
    errors = [worst_error(a, with_peft(plain, b)) for a, b in zip(results, requests, strict=True)]
    print(errors)
    assert max(errors) < 0.05
