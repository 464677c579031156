"""The kernels compile for each kind of card, at the shapes of real models."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton

from bulkhead_kernels import cuda
from testbed.cards import CARDS, pretending

SUPPORTED = [80, 86, 89, 90, 120]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def compilations():
    def compile_for(capability):
        command, environment = [sys.executable, "-m", "testbed.cards", str(capability)], {"TRITON_INTERPRET": "0"}
        return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)

    with ThreadPoolExecutor(2) as pool:
        yield {capability: pool.submit(compile_for, capability) for capability in SUPPORTED}


def all_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("bulkhead_kernels.cuda.")]
    functions = [f for module in modules for f in vars(module).values() if isinstance(f, triton.KernelInterface)]
    return {f.fn.__name__ for f in functions if f.fn.__annotations__["return"] is None}


@pytest.mark.parametrize("capability", SUPPORTED)
def test_every_kernel_compiles_within_the_cards_shared_memory(compilations, capability):
    run = compilations[capability].result()
    assert run.returncode == 0, run.stderr[-5000:]
    binaries = [json.loads(line) for line in run.stdout.splitlines()]
    unused = set() if CARDS[capability].has_fp8 else {"_round"}
    assert {binary["kernel"] for binary in binaries} == all_kernels() - unused
    for binary in binaries:
        assert binary["size"] > 0
        assert binary["shared"] <= CARDS[capability].shared_memory, binary
        if binary["kernel"] in ("_attend", "_multiply"):
            assert binary["tensor_cores"], binary
            assert binary["loads_ahead"], binary


def test_an_older_card_and_a_missing_compiler_are_obstacles(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    with pretending(CARDS[75]):
        assert cuda.obstacle() == "the card is sm_75, and the kernels need sm_80 or later"
    with pretending(CARDS[80]):
        assert not cuda.obstacle()
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", "")
        assert "install gcc" in cuda.obstacle()
