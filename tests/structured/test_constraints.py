"""Grammars in the step loop."""

import threading

import pytest
import torch
from msgspec.structs import replace

from llm_python.contract.grammar import Grammar
from llm_python.contract.jobs import Job, Sampling
from llm_python.text.grammar import GrammarCompiler
from testbed.engine import LocalEngine

HELD = Job(
    [1, 300], 60, Sampling(seed=1, temperature=1), eos_ids=frozenset({2}), grammar=Grammar("regex", "[a-z ]{40}")
)


@pytest.fixture
def engine(tiny):
    return LocalEngine(tiny())


def test_a_stream_runs_to_its_end_while_a_grammar_is_still_compiling(engine, monkeypatch):
    released, compile_now = threading.Event(), GrammarCompiler.matcher
    monkeypatch.setattr(GrammarCompiler, "matcher", lambda *given: released.wait(300) and compile_now(*given))
    engine.loop.constraints.submit(7, HELD)
    engine.loop.constraints.submit(8, HELD)
    engine.loop.constraints.submit(9, Job([1, 301], 50))
    with torch.inference_mode():
        meanwhile = [update for _ in range(55) for update in engine.loop.step()]
        assert [update.sequence for update in meanwhile] == [9] * 50
        engine.loop.constraints.close(8)
        released.set()
        afterwards = []
        while engine.loop.busy:
            afterwards += engine.loop.step()
    assert {update.sequence for update in afterwards} == {7}
    assert afterwards[-1].finish == "eos"


def test_an_answer_is_the_same_resumed_at_any_token_and_when_tokens_arrive_late(engine, monkeypatch):
    (whole,) = engine.run([HELD])
    resumed = [replace(HELD, resume_ids=[token.id for token in whole[:cut]]) for cut in range(len(whole))]
    assert engine.run(resumed) == [whole[cut:] for cut in range(len(whole))]
    monkeypatch.setattr("llm_python.worker.sampler.Drawn.arrived", lambda self: False)
    assert engine.run([Job([1, 301], 9), HELD, resumed[5]])[1:] == [whole, whole[5:]]


def test_a_grammar_that_skipped_preprocessing_fails_alone(engine):
    with pytest.raises(RuntimeError, match=r"\[validation\] regex cannot be used"):
        engine.run([replace(HELD, grammar=Grammar("regex", "(")), HELD])
    assert engine.loop.scheduler.pool.used == 0


def test_only_requests_with_the_same_salt_share_a_prefix(engine):
    job = Job(list(range(3, 73)), 1, cache_salt=b"a")
    engine.run([job, replace(job, cache_salt=b"b"), replace(job, cache_salt=b"")])
    assert engine.totals.prefix_cache_hit_tokens == 0
    engine.run([job])
    assert engine.totals.prefix_cache_hit_tokens == 64
