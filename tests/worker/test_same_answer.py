"""A seeded request gives the same tokens and log probabilities, bit for bit, whatever happens around it."""

import pytest
from msgspec.structs import replace

from llm_python.contract.jobs import Job, Sampling
from testbed.engine import LocalEngine, engine

SAMPLING = Sampling(
    seed=7, temperature=0.9, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.1, log_probs=True, top_logprobs=3
)


def prompt(salt, length):
    return [3 + (salt + 11 * i * i) % 390 for i in range(length)]


def crowd(count, tokens):
    kinds = [Sampling(), Sampling(seed=1, temperature=1.3, top_k=9), Sampling(presence_penalty=1.0, log_probs=True)]
    return [Job(prompt(i + 1, 5 + 9 * i), tokens, kinds[i % 3], score_prompt=i == 2) for i in range(count)]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("model", ["tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_alone_in_a_crowd_cached_rechunked_and_preempted(tiny, model, ranks):
    model = tiny("qwen3") if model == "tiny" else model
    job = Job(prompt(0, 70), 40, SAMPLING)
    with engine(model, ranks, no_prefix_caching=True) as runner:
        (alone,) = runner.run([job])
        assert runner.run([*crowd(7, 30), job])[-1] == alone
        assert runner.run([replace(job, resume_ids=[token.id for token in alone[:30]])]) == [alone[30:]]

    with engine(model, ranks, max_batch_prefill_tokens=13, max_batch_total_tokens=160) as runner:
        assert runner.run([job]) == [alone]
        assert runner.run([job]) == [alone]
        assert runner.totals.prefix_cache_hit_tokens == 64
        assert runner.run([Job(prompt(1, 50), 50), job])[-1] == alone  # the newest is the one that gives way
        assert runner.totals.preemptions > 0


def test_eight_long_requests_in_a_small_pool_equal_their_solo_runs(tiny):
    jobs = [Job(prompt(i, 10 + i), 200, replace(SAMPLING, seed=i), score_prompt=True) for i in range(8)]
    cramped, roomy = LocalEngine(tiny(), max_batch_total_tokens=512), LocalEngine(tiny(), no_prefix_caching=True)
    assert cramped.run(jobs) == [roomy.run([job])[0] for job in jobs]
    assert cramped.totals.preemptions > 0
    assert cramped.loop.scheduler.pool.used == 0


@pytest.mark.parametrize("shared", [31, 32, 33, 64, 96])
def test_prompts_that_share_about_a_block_equal_uncached_runs(tiny, shared):
    jobs = [Job(prompt(0, shared) + prompt(i, i), 5, SAMPLING) for i in (0, 1, 2, 0, 20)]
    cached = LocalEngine(tiny(), max_batch_total_tokens=160)
    assert cached.run(jobs) == LocalEngine(tiny(), no_prefix_caching=True).run(jobs)
    assert (cached.totals.prefix_cache_hit_tokens > 0) == (shared >= 32)


def test_a_loop_whose_tokens_arrive_late_as_on_a_gpu_gives_the_same_answers(tiny, monkeypatch):
    jobs = [replace(job, eos_ids=frozenset(range(10))) for job in crowd(9, 90)] + [Job(prompt(0, 70), 80, SAMPLING)]
    expected = LocalEngine(tiny()).run(jobs)
    assert len({len(tokens) for tokens in expected}) > 3
    monkeypatch.setattr("llm_python.worker.sampler.Drawn.arrived", lambda self: False)
    late = LocalEngine(tiny(), max_batch_total_tokens=320, max_batch_prefill_tokens=40)
    assert late.run(jobs) == expected
    assert late.totals.preemptions > 0
