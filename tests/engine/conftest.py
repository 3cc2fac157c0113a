import numpy as np
import pytest

from mlc_paged import LLM, SamplingParams
from tests import reference
from tests.checkpoints import TINY, artifact_for


def greedy(count, **options):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **options)


def prompts_of(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, 258, length).tolist() for length in lengths]


def as_ids(prompts):
    return [{"prompt_token_ids": prompt} for prompt in prompts]


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def always_draft(llm):
    """Overrides the cost model, which would turn a poor draft off."""
    drafter = llm._engine.drafter
    drafter.choose_lengths = lambda seqs: {
        seq: length for seq in seqs if (length := min(drafter.max_tokens, drafter.room(seq))) > 0
    }
    return llm


@pytest.fixture
def new_llm(machine):
    """On the CPU too, steps overlap as they do on a GPU.

    Every block must be returned at the end.
    """
    made = []

    def new(model=TINY, cache_type="vllm", draft=None, **options):
        if draft not in (None, "ngram"):
            draft = str(artifact_for(machine, draft, cache_type))
        llm = LLM(
            artifact_for(machine, model, cache_type), draft=draft, **{"num_blocks": 512} | options
        )
        llm._engine.overlap = True
        made.append(llm)
        return always_draft(llm) if draft else llm

    yield new
    assert all(
        llm.stats()["num_used_blocks"] == llm.stats()["num_used_states"] == 0 for llm in made
    )


@pytest.fixture
def assert_greedy(machine):
    """In float32, transformers' very tokens. In a GPU's float16, a near tie may go either way."""

    def check(results, count, model=TINY, **options):
        for result in results:
            prompt = result.prompt_token_ids
            for output in result.outputs:
                assert len(output.token_ids) == count
                if not machine.on_gpu or options:
                    assert output.token_ids == reference.greedy(
                        model.folder, prompt, count, **options
                    )
                else:
                    logits = reference.logits(model.folder, prompt + output.token_ids)[
                        len(prompt) - 1 : -1, :258
                    ]
                    assert (logits.max(1) - logits[range(count), output.token_ids]).max() < 0.02

    return check
