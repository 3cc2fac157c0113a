import json
import re

import numpy as np
import pytest

from mlc_paged import LLM, SamplingParams
from mlc_paged.runtime.executor import TARGET
from mlc_paged.runtime.tensors import read, write
from tests import reference
from tests.checkpoints import MISTRAL, ODD, TINY, artifact_for, smollm2
from tests.engine.conftest import always_draft, as_ids, greedy, prompts_of, tokens_of

# On large blocks, ODD would need another library.
odd_draft_on_small_blocks = pytest.mark.exhaustive(
    unless=lambda cache_type, draft, **_: draft is not ODD or cache_type == "vllm"
)


@odd_draft_on_small_blocks
@pytest.mark.parametrize(
    "draft", [None, "ngram", TINY, ODD], ids=["plain", "ngram", "same", "other"]
)
@pytest.mark.parametrize(
    ("step_tokens", "pool_tokens", "caching"),
    [(None, 8192, True), (7, 768, True), (100, 768, False)],
)
def test_no_setting_changes_greedy_output(
    new_llm, assert_greedy, cache_type, draft, step_tokens, pool_tokens, caching
):
    blocks = pool_tokens // {"vllm": 16, "flash-decoding": 256}[cache_type]
    options = {
        "max_num_batched_tokens": step_tokens,
        "num_blocks": blocks,
        "enable_prefix_caching": caching,
    }
    llm = new_llm(cache_type=cache_type, draft=draft, **options)
    prompts = prompts_of(1, 15, 16, 17, 250, 257, 600, 240)
    prompts += [prompts[6][:300] + prompts[1], prompts[4]]
    assert_greedy(llm.generate(as_ids(prompts), greedy(30)), 30)


@odd_draft_on_small_blocks
@pytest.mark.parametrize(
    "draft", [None, "ngram", MISTRAL, ODD], ids=["plain", "ngram", "same", "other"]
)
def test_a_sliding_window_frees_the_blocks_behind_it(new_llm, assert_greedy, cache_type, draft):
    blocks = {"vllm": 6, "flash-decoding": 2}[cache_type]
    llm, prompts = (
        new_llm(MISTRAL, cache_type, draft, num_blocks=blocks),
        prompts_of(3, 40, 700, 250),
    )
    assert_greedy(llm.generate(as_ids(prompts), greedy(70, n=2)), 70, MISTRAL)
    assert llm.stats()["num_preemptions"] > 0


def test_a_window_needs_only_the_end_of_a_cached_prefix(new_llm, assert_greedy):
    llm, prompts = new_llm(MISTRAL, num_blocks=6), as_ids(prompts_of(700))
    results = [llm.generate(prompts, greedy(5))[0] for _ in range(2)]
    assert_greedy(results, 5, MISTRAL)
    assert results[1].num_cached_tokens == 688


@pytest.mark.exhaustive(unless=lambda cache_type: cache_type == "vllm")
def test_smollm2_gives_transformers_greedy_tokens(cpu, cache_type):
    llm = LLM(artifact_for(cpu, smollm2(), cache_type))
    text = " ".join(
        f"On day {i} the ship sailed {i * 7 % 50} miles to the north." for i in range(50)
    )
    prompts = [llm._tokenizer.encode(text)[:length] for length in (1, 16, 17, 255, 257, 600)]
    assert len(prompts[-1]) == 600
    outputs = tokens_of(llm.generate(as_ids(prompts), greedy(16)))
    for prompt, output in zip(prompts, outputs, strict=True):
        # Each token is transformers' best after those before it, which one pass shows for all 16.
        logits = reference.logits(smollm2().folder, prompt + output[:15])
        assert output == logits[-16:].argmax(1).tolist()
    (answer,) = llm.chat(
        [{"role": "user", "content": "What is the capital of France?"}],
        SamplingParams(temperature=0),
    )
    assert "Paris" in answer.outputs[0].text
    assert answer.outputs[0].finish_reason == "stop"


def test_two_requests_that_fit_only_one_at_a_time_both_finish(new_llm, assert_greedy):
    llm = new_llm(num_blocks=5)
    assert_greedy(llm.generate(as_ids(prompts_of(20, 21)), greedy(55)), 55)
    assert llm.stats()["num_preemptions"] > 0


def test_a_request_that_can_never_fit_is_refused_at_once(new_llm, assert_greedy):
    llm = new_llm(num_blocks=2)
    with pytest.raises(ValueError, match="33 slots, and the cache has 32"):
        llm.generate(as_ids(prompts_of(3, 20)), greedy(14))
    assert llm.stats()["num_steps"] == 0
    assert_greedy(llm.generate(as_ids(prompts_of(20)), greedy(None)), 13)


def test_output_ends_with_the_context(new_llm):
    (result,) = new_llm().generate(as_ids(prompts_of(1020)), greedy(50))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (4, "length")


def test_only_true_prefixes_are_reused(new_llm, assert_greedy):
    llm = new_llm()
    x, y, suffix = prompts_of(16, 16, 16)
    for prompt, cached in [
        (x + suffix, 0),
        (y + suffix, 0),
        (x + suffix, 16),
        ([*x, *suffix, 5], 32),
    ]:
        results = llm.generate(as_ids([prompt]), greedy(5))
        assert_greedy(results, 5)
        assert results[0].num_cached_tokens == cached


def test_the_least_recently_used_prefix_goes_first(new_llm):
    llm = new_llm(num_blocks=6)
    a, b, c = prompts_of(33, 33, 33)
    hits = [llm.generate(as_ids([p]), greedy(1))[0].num_cached_tokens for p in (a, b, a, c, a, b)]
    assert hits == [0, 0, 32, 0, 32, 16]


def test_a_prompt_aborted_in_prefill_can_be_sent_again(new_llm, assert_greedy):
    llm = new_llm(max_num_batched_tokens=40)
    (prompt,) = as_ids(prompts_of(200))
    job, engine = llm._prepare(prompt, greedy(5)), llm._engine
    engine.add(job.seqs[0])
    engine.step()
    engine.cancel(job.seqs[0].request.id)
    results = llm.generate(prompt, greedy(5))
    assert_greedy(results, 5)
    assert results[0].num_cached_tokens == 32


def test_an_interrupt_inside_a_step_leaves_the_llm_usable(new_llm, assert_greedy, monkeypatch):
    llm, prompts = new_llm(), as_ids(prompts_of(50))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.executor, "launch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompts, greedy(5))
    assert_greedy(llm.generate(prompts, greedy(5)), 5)


def test_choices_share_the_prompt_and_are_independent(new_llm, assert_greedy, cache_type):
    llm = new_llm(cache_type=cache_type, enable_prefix_caching=False)
    prompt, params = (
        as_ids(prompts_of(17)),
        SamplingParams(n=3, seed=4, max_tokens=20, ignore_eos=True),
    )
    first, second = (llm.generate(prompt, params)[0].outputs for _ in range(2))
    assert first == second
    assert len({tuple(output.token_ids) for output in first}) == 3
    assert [(output.index, output.finish_reason) for output in first] == [
        (i, "length") for i in range(3)
    ]
    assert llm.stats()["num_prompt_tokens"] == 2 * 17
    assert_greedy(llm.generate(prompt, greedy(20, n=3)), 20)


def test_many_choices_of_a_long_prompt_fit_a_small_pool(new_llm, assert_greedy):
    llm = new_llm(num_blocks=20 + 8, enable_prefix_caching=False)
    assert_greedy(llm.generate(as_ids(prompts_of(325)), greedy(8, n=8)), 8)
    assert llm.stats()["num_preemptions"] == 0


@pytest.mark.parametrize("draft", [None, "ngram", ODD], ids=["plain", "ngram", "model"])
def test_a_seeded_request_ignores_neighbours_preemption_and_drafts(cpu, draft):
    params = SamplingParams(
        seed=7, max_tokens=40, top_p=0.9, frequency_penalty=0.2, ignore_eos=True, temperature=0.4
    )
    *others, prompt = as_ids(prompts_of(30, 25, 9))
    want = tokens_of(LLM(artifact_for(cpu, TINY)).generate(prompt, params))
    llm = LLM(
        artifact_for(cpu, TINY),
        num_blocks=7,
        draft=str(artifact_for(cpu, ODD)) if draft is ODD else draft,
    )
    llm = always_draft(llm) if draft else llm
    noisy = SamplingParams(max_tokens=40, ignore_eos=True)
    assert tokens_of(llm.generate([*others, prompt], [noisy, noisy, params]))[2:] == want
    assert llm.stats()["num_preemptions"] > 0


def test_each_request_in_a_batch_has_its_own_settings(new_llm, assert_greedy):
    extremes = [
        {"temperature": 1e-12},
        {"top_p": 1e-9},
        {"top_k": 1},
        {"min_p": 1},
        {"top_p": 1e-300},
    ]
    params = [SamplingParams(max_tokens=12, ignore_eos=True, **settings) for settings in extremes]
    *results, forced = new_llm().generate(
        as_ids(prompts_of(5, 6, 7, 8, 9, 10)), [*params, SamplingParams(logit_bias={77: 100})]
    )
    assert_greedy(results, 12)
    assert forced.outputs[0].token_ids == [77] * 16


@pytest.mark.parametrize("draft", [None, TINY], ids=["plain", "speculative"])
def test_penalties_count_every_earlier_token(new_llm, draft):
    params = greedy(
        40,
        repetition_penalty=1.3,
        presence_penalty=0.4,
        frequency_penalty=0.3,
        logit_bias={9: 3, 10: 3},
    )
    (prompt,) = prompts_of(30)
    (tokens,) = tokens_of(new_llm(draft=draft).generate(as_ids([prompt]), params))
    for i, logits in enumerate(reference.logits(TINY.folder, prompt + tokens)[29:-1]):
        logits[[9, 10]] += 3
        seen, counts = list({*prompt, *tokens[:i]}), np.bincount(tokens[:i], minlength=258)
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        logits -= 0.4 * (counts > 0) + 0.3 * counts
        assert logits.max() - logits[tokens[i]] < 0.02


@pytest.mark.parametrize(
    "options",
    [{}, {"draft": TINY, "max_num_batched_tokens": 50, "num_blocks": 48}],
    ids=["plain", "tight"],
)
def test_logprobs_match_transformers(new_llm, machine, options):
    llm, prompts = new_llm(**options), prompts_of(400, 1, 340)
    llm.generate(as_ids(prompts), greedy(1))  # a cached prefix has no logits
    params = SamplingParams(
        temperature=0.5, seed=0, max_tokens=30, ignore_eos=True, logprobs=3, prompt_logprobs=0
    )
    tolerance = 0.02 if machine.on_gpu else 1e-4
    for prompt, result in zip(prompts, llm.generate(as_ids(prompts), params), strict=True):
        output = result.outputs[0]
        tokens = prompt + output.token_ids
        want = reference.logprobs(TINY.folder, tokens)
        assert result.prompt_logprobs[0] is None
        assert [list(entry) for entry in result.prompt_logprobs[1:]] == [
            [token] for token in prompt[1:]
        ]
        for position, entry in enumerate(result.prompt_logprobs[1:] + output.logprobs):
            assert tokens[position + 1] in entry
            np.testing.assert_allclose(
                [v.logprob for v in entry.values()], want[position, list(entry)], atol=tolerance
            )
        best = sorted((v.logprob for v in output.logprobs[-1].values()), reverse=True)[:3]
        np.testing.assert_allclose(best, np.sort(want[-2])[:-4:-1], atol=tolerance)
        assert output.cumulative_logprob == pytest.approx(
            want[range(len(prompt) - 1, len(tokens) - 1), output.token_ids].sum(),
            abs=30 * tolerance,
        )


def test_tokens_that_the_tokenizer_lacks_are_never_emitted(new_llm):
    (tokens,) = tokens_of(
        new_llm(ODD).generate("a", SamplingParams(logit_bias={290: 100}, ignore_eos=True))
    )
    assert max(tokens) < 258


def test_end_tokens_and_stop_strings(new_llm):
    llm = new_llm()
    (output,) = llm.generate("a", SamplingParams(logit_bias={1: 100}))[0].outputs
    assert (output.token_ids, output.text, output.finish_reason) == ([1], "", "stop")
    (output,) = llm.generate("a", SamplingParams(regex="ab<END>xyz+", stop="<END>"))[0].outputs
    assert (len(output.token_ids), output.text, output.finish_reason) == (7, "ab", "stop")


@pytest.mark.parametrize("draft", [None, "ngram", ODD], ids=["plain", "ngram", "model"])
def test_grammars_constrain_the_output(new_llm, draft):
    fields = {"ok": {"type": "boolean"}, "size": {"enum": ["small", "large"]}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    pattern = "(ab){3,9}-[0-9]{3}"
    params = [
        SamplingParams(json_schema=schema, max_tokens=99, n=2),
        SamplingParams(regex=pattern, max_tokens=99, n=3),
        greedy(9),
    ]
    objects, matches, _ = new_llm(draft=draft).generate(["abab x", "abab y", "z"], params)
    for output in objects.outputs:
        assert list(json.loads(output.text)) == ["ok", "size"]
    for output in matches.outputs:
        assert re.fullmatch(pattern, output.text), ascii(output.text)
    assert {output.finish_reason for output in objects.outputs + matches.outputs} == {"stop"}


def test_non_finite_logits_fail_only_their_request(new_llm, assert_greedy):
    llm = new_llm()
    embedding = llm._engine.executor.models[0].weights[0]
    table = read(embedding)
    table[(200,) if table.ndim == 2 else (200 // 16, slice(None), 200 % 16)] = np.nan
    write(embedding, table)
    broken, fine = llm.generate(as_ids([[5, 200], [5, 6]]), greedy(4, n=2))
    assert [(output.token_ids, output.finish_reason) for output in broken.outputs] == [
        ([], "error")
    ] * 2
    assert_greedy([fine], 4)


def test_text_parts_equal_the_joined_string(cpu):
    llm = LLM(artifact_for(cpu, TINY))
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "{{ two }}"}]
    a, b = llm.chat(
        [[{"role": "user", "content": content}] for content in (parts, "one\n{{ two }}")], greedy(3)
    )
    assert a.outputs == b.outputs
    assert a.prompt == "<s>user: one\n{{ two }}</s><s>assistant: "


def test_the_pool_follows_free_memory_and_the_log_says_so(machine, monkeypatch, caplog):
    from mlc_paged.runtime import memory
    from mlc_paged.runtime.devices import open_device

    artifact = artifact_for(machine, TINY)
    monkeypatch.setattr(memory, "_working_bytes", lambda *_: 0)
    monkeypatch.setattr(
        type(open_device(machine.target.device)),
        "memory",
        lambda _: (2**19, 2**30) if machine.on_gpu else (2**20, 2**30),
    )
    with caplog.at_level("INFO", "mlc_paged"):
        llm = LLM(artifact)
    blocks = 32 if machine.flag == "cpu" else 128
    assert llm.stats()["num_blocks"] == blocks
    assert f"Usable context: {min(1024, 16 * blocks + 1)} tokens" in caplog.text


def test_warming_up_changes_no_token_and_leaves_no_graph_to_capture(machine):
    artifact = artifact_for(machine, TINY)
    options = {"num_blocks": 64, "max_num_seqs": 20, "draft": str(artifact)}
    cold, warm = (always_draft(LLM(artifact, **options)) for _ in range(2))
    executor = warm._engine.executor
    executor.warm_up(max_seqs=20, max_tokens=512, max_drafted=warm._engine.drafter.max_tokens)
    shapes = set(getattr(executor.queue, "_graphs", ()))
    prompts = as_ids(prompts_of(*range(1, 40, 2)))
    assert tokens_of(warm.generate(prompts, greedy(12))) == tokens_of(
        cold.generate(prompts, greedy(12))
    )
    assert bool(shapes) == machine.on_gpu
    target_shapes = {key for key in getattr(executor.queue, "_graphs", ()) if key[0] == TARGET}
    assert target_shapes <= shapes
