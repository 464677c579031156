"""The trial at the start passes kernels that are right."""

import pytest
from msgspec.structs import replace

from llm_python.worker.trial import verdicts
from testbed.engine import LocalEngine


@pytest.mark.parametrize("kernels", ["bulkhead_kernels.cpu", "testbed.faulty_kernels"], ids=["ours", "a user's"])
def test_int8_passes_whether_or_not_a_module_rounds_activations_to_bytes(tiny, kernels):
    setup = replace(LocalEngine(tiny(), dtype="bfloat16", quantize="int8").runner.setup, kernels=kernels)
    tried = [verdict for verdict in verdicts(setup, []) if verdict.outcome != "trying"]
    assert [(verdict.outcome, verdict.cause) for verdict in tried] == [("tried", "")] * 6
