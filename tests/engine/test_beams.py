import dataclasses

import pytest
import torch

from mlc_paged import LLM
from tests import reference
from tests.checkpoints import TINY, artifact_for
from tests.engine.conftest import as_ids, prompts_of


@pytest.mark.parametrize("pool_tokens", [4096, 256])
@pytest.mark.parametrize("ends", [[1], list(range(0, 258, 13))], ids=["rare-end", "many-ends"])
def test_beam_search_matches_transformers(cpu, cache_type, pool_tokens, ends):
    llm = LLM(
        artifact_for(cpu, TINY, cache_type),
        num_blocks=pool_tokens // {"vllm": 16, "flash-decoding": 256}[cache_type],
    )
    llm._engine.admission = dataclasses.replace(
        llm._engine.admission, eos_token_ids=frozenset(ends)
    )
    prompts = prompts_of(1, 15, 40, 200)
    for prompt, result in zip(prompts, llm.beam_search(as_ids(prompts), 4, 20), strict=True):
        ids = torch.tensor([prompt], device=reference.DEVICE)
        settings = {
            "num_beams": 4,
            "num_return_sequences": 4,
            "max_new_tokens": 20,
            "eos_token_id": ends,
            "pad_token_id": 0,
        }
        want = reference.load(TINY.folder).generate(
            ids,
            attention_mask=torch.ones_like(ids),
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        lengths = (want.beam_indices >= 0).sum(1).tolist()
        for beam, tokens, length, score in zip(
            result.outputs,
            want.sequences.tolist(),
            lengths,
            want.sequences_scores.tolist(),
            strict=True,
        ):
            assert beam.token_ids == tokens[len(prompt) :][:length]
            assert beam.cumulative_logprob == pytest.approx(score * length, abs=1e-3)
    assert llm.stats()["num_used_blocks"] == 0


def test_beams_report_their_true_logprobs(new_llm):
    (prompt,) = prompts_of(20)
    beams = new_llm().beam_search(as_ids([prompt]), 5, 20)[0].outputs
    assert len({tuple(beam.token_ids) for beam in beams}) == 5
    for beam in beams:
        want = reference.logprobs(TINY.folder, prompt + beam.token_ids)[19:-1]
        assert beam.cumulative_logprob == pytest.approx(
            want[range(len(want)), beam.token_ids].sum(), abs=0.1
        )
