"""Whether the weights fit, and how large the KV pool may be."""

from collections.abc import Callable

import torch

from bulkhead_kernels.ops import BLOCK_SIZE
from llm_python.contract.errors import SetupError
from llm_python.contract.messages import Setup

_MODEST_POOL = 2**30
_UNSEEN = 2**29  # what torch does not count on a GPU: the context, NCCL's buffers, the driver's side of the graphs
_SLACK = 2**29  # left out of a default pool, so that the same pool fits again after a restart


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


def _peak_on_gpu(setup: Setup, device: torch.device, work: Callable[[], None]) -> int:
    """The most that the work holds at once, with the gaps that the allocator leaves."""
    free, before = _free_on_gpu(setup, device), torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        work()
    except torch.OutOfMemoryError:
        raise SetupError(
            f"a step of {setup.step_tokens} tokens needs more than the {_gb(free)} that the weights leave on {device}; "
            "lower max_batch_prefill_tokens, max_concurrent_requests or max_total_tokens"
        ) from None
    return torch.cuda.max_memory_reserved(device) - before


def pool_blocks(
    setup: Setup, device: torch.device, weights: int, token_bytes: int, largest_step: Callable[[], None]
) -> int:
    """Called with the weights loaded."""
    if device.type == "cuda":
        step = _peak_on_gpu(setup, device, largest_step)
        free = _free_on_gpu(setup, device) - step - _UNSEEN
        default = (free - _SLACK) // token_bytes // BLOCK_SIZE * BLOCK_SIZE
    else:
        free = setup.host_memory // setup.ranks - weights
        default = min(max(_MODEST_POOL // setup.ranks // token_bytes, setup.context), free // 2 // token_bytes)
    ever_needed = setup.sequences * setup.context
    tokens = setup.pool_tokens or max(min(default, ever_needed), setup.needed_tokens)
    if tokens * token_bytes > free:
        raise SetupError(
            f"a KV pool of {tokens} tokens needs {_gb(tokens * token_bytes)} on each rank, and the weights leave "
            f"{_gb(free)} on {device}; lower max_batch_total_tokens or max_total_tokens, or free some memory"
        )
    return -(-tokens // BLOCK_SIZE)
