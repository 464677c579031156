"""Drafts save steps, and never change an answer."""

import pytest
from msgspec.structs import replace

from llm_python.contract.grammar import Grammar
from llm_python.contract.jobs import Job, Sampling
from llm_python.contract.settings import Settings
from testbed.engine import LocalEngine, engine

REPEATING = [20, 21, 22, 23, 24] * 8
NARROW = Sampling(seed=3, temperature=0.7, logit_bias={20: 9, 21: 9}, log_probs=True, top_logprobs=2)
JOBS = {
    "greedy": Job(REPEATING, 150, Sampling(logit_bias={20: 9, 21: 9}, log_probs=True)),
    "sampled": Job(REPEATING, 300, NARROW),
    "penalties": Job(
        REPEATING, 150, replace(NARROW, temperature=0.1, frequency_penalty=0.05, bad_word_ids=((20,) * 9,))
    ),
    "an end": Job(REPEATING, 150, Sampling(logit_bias={20: 30, 2: 40}), min_tokens=37, eos_ids=frozenset({2})),
    "a grammar": Job(REPEATING, 150, NARROW, eos_ids=frozenset({2}), grammar=Grammar("regex", "(01){40}2{30}")),
    "the watermark": Job(REPEATING, 150, replace(NARROW, temperature=0.1, watermark=True)),
}


@pytest.fixture(scope="module")
def plain(tiny):
    return LocalEngine(tiny(), speculate=0)


@pytest.mark.parametrize("kind", JOBS)
def test_an_answer_is_the_same_with_drafts_and_its_blocks_can_be_reused(tiny, plain, kind):
    drafting, job = LocalEngine(tiny()), JOBS[kind]
    (expected,) = plain.run([job])
    assert drafting.run([job]) == [expected]
    assert 0 < drafting.totals.accepted_draft_tokens <= drafting.totals.draft_tokens
    sequel = Job(job.prompt + [token.id for token in expected], 5, NARROW)
    assert drafting.run([sequel]) == plain.run([sequel])
    assert plain.totals.draft_tokens == 0


def test_several_draft_at_once_in_a_tight_pool_and_when_tokens_arrive_late(tiny, plain, monkeypatch):
    jobs = [JOBS[kind] for kind in ("greedy", "sampled", "penalties")]
    expected = plain.run(jobs)
    monkeypatch.setattr("llm_python.worker.sampler.Drawn.arrived", lambda self: False)
    late = LocalEngine(tiny(), max_batch_total_tokens=384)
    assert late.run(jobs) == expected
    assert late.totals.accepted_draft_tokens > 0


def test_two_ranks_draft_too(tiny):
    with engine(tiny(), 2, speculate=0) as runner:
        expected = runner.run([JOBS["greedy"]])
    with engine(tiny(), 2) as runner:
        assert runner.run([JOBS["greedy"]]) == expected
        assert runner.totals.accepted_draft_tokens > 0


def test_text_that_does_not_repeat_and_a_busy_server_get_next_to_no_drafts():
    busy = LocalEngine(Settings().model_id)
    busy.run([Job([100 + i, 200, 300], 40, Sampling(seed=i, temperature=1.5)) for i in range(3)])
    assert busy.totals.draft_tokens <= 3
    busy.run([Job(REPEATING, 20)] * 16)
    assert busy.totals.draft_tokens <= 3
