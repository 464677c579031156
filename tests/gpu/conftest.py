"""These tests run on the GPU if there is one, and in Triton's interpreter if not. They need no tritonserver."""

import shutil

import pytest
import torch

from llm_python.contract.channel import private_folder
from testbed.checkpoints import write_tiny
from testbed.interpreter import as_a_card, guarded


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def settings(device):
    return {"device": device, "kernels": "bulkhead_kernels.cuda", "max_batch_prefill_tokens": 24}


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A Llama of one layer with two heads, because the interpreter takes its time."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    return write_tiny(tmp_path_factory.mktemp("small"), "llama", **sizes)


@pytest.fixture(scope="module")
def sockets():
    folder = private_folder()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def seeded_and_guarded():
    torch.manual_seed(0)
    with as_a_card(), guarded():
        yield
