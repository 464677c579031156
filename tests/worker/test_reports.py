"""A worker on a CPU merges the reports of quick steps, but never one that somebody waits for."""

from types import SimpleNamespace

import pytest

from llm_python.contract.jobs import Token, Update
from llm_python.contract.messages import PROGRESS_TOKENS
from llm_python.worker import reports


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(reports, "time", clock)
    return clock


def under_way(device):
    """After a sequence's first tokens, each of which has gone at once."""
    sent = []
    reporter = reports.Reports(device, sent.append)
    steps = [[Update(0, [Token(i)], cached_tokens=None if i else 0)] for i in range(PROGRESS_TOKENS)]
    for step in steps:
        reporter.add(step)
    assert sent == steps
    sent.clear()
    return reporter, sent


def test_tokens_wait_for_a_moment_and_keep_their_order(clock):
    (reporter, sent), updates = under_way("cpu"), [Update(0, [Token(i)]) for i in range(4)]
    for update in updates:
        clock.now += 0.009
        reporter.add([update])
    assert sent == [updates[:3]]
    reporter.release()
    reporter.release()
    assert sent == [updates[:3], updates[3:]]


@pytest.mark.parametrize(
    "step", [[], [Update(0, [Token(2)], "length")], [Update(0, error="NaN")], [Update(1, [Token(2)], cached_tokens=0)]]
)
def test_an_end_an_error_a_first_token_and_an_empty_step_go_at_once(clock, step):
    (reporter, sent), held = under_way("cpu"), Update(0, [Token(1)])
    reporter.add([held])
    assert not sent
    reporter.add(step)
    assert sent == [[held, *step]]


def test_nothing_waits_on_a_gpu(clock):
    reporter, sent = under_way("cuda")
    reporter.add([Update(0, [Token(1)])])
    assert len(sent) == 1
