"""Whether the weights fit, and how large the KV pool may be."""

import torch

from bulkhead_kernels.ops import BLOCK_SIZE
from llm_python.contract.errors import SetupError
from llm_python.contract.messages import Setup
from llm_python.models.architecture import Architecture

_MODEST_POOL = 2**30


def _gb(size: float) -> str:
    return f"{max(size, 0) / 1e9:.2f} GB"


def _free_on_gpu(setup: Setup, device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * setup.cuda_memory_fraction) - torch.cuda.memory_reserved(device))


def check_weights(setup: Setup, device: torch.device, weights: int) -> None:
    free = _free_on_gpu(setup, device) if device.type == "cuda" else setup.host_memory // setup.ranks
    if weights > free:
        cure = "raise num_shard or cuda_memory_fraction" if device.type == "cuda" else "give the server more memory"
        raise SetupError(
            f"the weights need {_gb(weights)} on each rank and {device} has {_gb(free)} free; {cure}, or use a smaller "
            "model or dtype"
        )


def pool_blocks(setup: Setup, model: Architecture, device: torch.device, weights: int, token_bytes: int) -> int:
    """Called with the weights loaded."""
    if device.type == "cuda":
        step = 4 * setup.step_tokens * (4 * model.mlp_size + 8 * model.hidden_size) + 32 * 1024 * model.embedding_rows
        free = _free_on_gpu(setup, device) - step
        default = free // token_bytes - BLOCK_SIZE
    else:
        free = setup.host_memory // setup.ranks - weights
        default = min(max(_MODEST_POOL // setup.ranks // token_bytes, setup.context), free // 2 // token_bytes)
    ever_needed = 1024 * setup.context
    tokens = setup.pool_tokens or max(min(default, ever_needed), setup.needed_tokens)
    if tokens * token_bytes > free:
        raise SetupError(
            f"a KV pool of {tokens} tokens needs {_gb(tokens * token_bytes)} on each rank, and the weights leave "
            f"{_gb(free)} on {device}; lower max_batch_total_tokens or max_total_tokens, or free some memory"
        )
    return -(-tokens // BLOCK_SIZE)
