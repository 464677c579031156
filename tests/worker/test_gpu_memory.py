"""How a GPU's KV pool is sized."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from bulkhead_kernels.ops import BLOCK_SIZE
from llm_python.contract.errors import SetupError
from llm_python.worker import memory
from testbed.engine import LocalEngine

GIB, TOKEN_BYTES, CARD = 2**30, 2**17, torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """80 GiB, of which the weights hold 16."""
    state = SimpleNamespace(others=0, peak=70 * GIB)
    answers = {
        "empty_cache": lambda: None,
        "mem_get_info": lambda _: (64 * GIB - state.others, 80 * GIB),
        "memory_reserved": lambda _: 16 * GIB,
        "reset_peak_memory_stats": lambda _: setattr(state, "peak", 16 * GIB),
        "max_memory_reserved": lambda _: state.peak,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return state


@pytest.fixture(scope="module")
def setup(tiny):
    return replace(LocalEngine(tiny(), disable_custom_kernels=True).runner.setup, pool_tokens=None, step_tokens=8192)


def pool_gib(setup, card, step=3 * GIB):
    blocks = memory.pool_blocks(setup, CARD, 16 * GIB, TOKEN_BYTES, lambda: setattr(card, "peak", card.peak + step))
    return blocks * BLOCK_SIZE * TOKEN_BYTES / GIB


def test_the_pool_is_what_the_largest_step_leaves_of_the_fraction(setup, card):
    assert pool_gib(setup, card) == 72 - 16 - 3 - 1
    assert pool_gib(replace(setup, cuda_memory_fraction=0.5), card, step=5 * GIB) == 40 - 16 - 5 - 1
    card.others = 30 * GIB
    assert pool_gib(setup, card) == 34 - 3 - 1


def test_the_same_pool_fits_after_a_restart_that_finds_a_little_less(setup, card):
    again = replace(setup, pool_tokens=52 * GIB // TOKEN_BYTES)
    assert pool_gib(again, card, step=3 * GIB + 2**28) == 52
    with pytest.raises(SetupError, match=r"needs 55\.83 GB .* lower max_batch_total_tokens"):
        pool_gib(again, card, step=4 * GIB)


def test_a_step_that_cannot_fit_stops_the_start_with_the_cure(setup, card):
    def too_large():
        raise torch.OutOfMemoryError

    with pytest.raises(SetupError, match=r"8192 tokens needs more than the 60\.13 GB .* max_batch_prefill_tokens"):
        memory.pool_blocks(setup, CARD, 16 * GIB, TOKEN_BYTES, too_large)
