"""Which kernels a GPU gets, and what the summary says of them."""

import os

import pytest

from llm_python.contract.errors import SetupError
from llm_python.contract.settings import Settings
from llm_python.models.resolve import resolve
from llm_python.supervisor.setup import decide_setup
from llm_python.supervisor.supervisor import Supervisor

ON_A_T4 = """
from bulkhead_kernels.cuda import *
from bulkhead_kernels.cuda import card
card.current_card = lambda: card.Card(75, 64 * 1024, 40)
"""
BY_THE_BATCH = """
from bulkhead_kernels import reference
class Linear(reference.Linear):
    def __call__(self, x):
        return super().__call__(x) * (1 + 1e-6 * len(x))
"""


@pytest.fixture
def with_kernels(small, tmp_path, monkeypatch):
    def settings(source, **values):
        (tmp_path / "odd_kernels.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return Settings(model_id=str(small), device="cpu", kernels="odd_kernels", max_batch_total_tokens=64, **values)

    return settings


@pytest.mark.parametrize(("deterministic", "module"), [(False, "cuda"), (True, "cuda.exact")])
def test_a_gpu_promises_the_same_answer_only_when_asked(small, deterministic, module):
    setup = decide_setup(Settings(device="cuda", deterministic=deterministic), resolve(str(small), None, False))
    assert (setup.kernels, setup.exact) == (f"bulkhead_kernels.{module}", deterministic)


def test_an_older_card_runs_the_reference_and_the_summary_says_why(with_kernels, sockets):
    supervisor = Supervisor(with_kernels(ON_A_T4), sockets)
    supervisor.fleet.close()
    assert supervisor.summary()["kernels"] == (
        "odd_kernels, but the reference for Linear, Norm, Attention, activate, sample, log_probs "
        "(the card is sm_75, and the kernels need sm_80 or later); answers may differ by rounding under load"
    )


def test_deterministic_refuses_a_product_that_depends_on_its_batch(with_kernels, sockets):
    with pytest.raises(SetupError, match="the Linear kernel cannot be used: a row's result depends on the other rows"):
        Supervisor(with_kernels(BY_THE_BATCH, deterministic=True), sockets)
