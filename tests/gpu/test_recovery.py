"""A CUDA fault spoils its process for good. The workers are replaced, and the answer goes on as if nothing happened."""

import os
from pathlib import Path

import pytest

from llm_python.contract.jobs import Job, Sampling
from llm_python.contract.settings import Settings
from llm_python.supervisor.supervisor import Supervisor
from testbed.engine import WorkerEngine

JOB = Job([3, 4, 5], 7, Sampling(seed=1, temperature=1.0, log_probs=True))


@pytest.fixture(scope="module")
def fault_file(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "fault"


@pytest.fixture(scope="module")
def engine(small, settings, fault_file, sockets):
    values = settings | {"kernels": "testbed.device_faults", "deterministic": True, "max_batch_total_tokens": 128}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAULT_FILE", str(fault_file))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        supervisor = Supervisor(Settings(model_id=str(small), **values), sockets)
        yield WorkerEngine(supervisor)
        supervisor.fleet.close()


@pytest.mark.parametrize("fault", ["device-side assert", "illegal access"])
def test_a_stream_goes_on_after_a_real_fault(engine, fault_file, fault):
    expected, restarts = engine.run([JOB]), engine.totals.restarts.total()
    fault_file.write_text(fault)
    assert engine.run([JOB]) == expected
    assert not fault_file.exists()
    assert engine.totals.restarts.total() == restarts + 1
