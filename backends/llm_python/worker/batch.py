"""A plan as tensors. This is the last place where a bad index can be an ordinary error, so all are checked here."""

from itertools import accumulate
from operator import add, sub
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from bulkhead_kernels.ops import BLOCK_SIZE, Batch, Indexes
from llm_python.contract.messages import Plan


class Layout(NamedTuple):
    """A `Batch` on the host, with the plan's stand-ins for the tokens that only the device knows."""

    tokens: Indexes
    positions: Indexes
    slots: Indexes
    starts: Indexes
    block_tables: Indexes


def upload(values: ArrayLike, dtype: type[np.generic], device: torch.device) -> Tensor:
    """Never waits for the device: the copy is from pinned memory, which torch keeps until it is done."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _check(name: str, least: int, most: int, low: int, end: int) -> None:
    if least < low or most >= end:
        raise IndexError(f"a step's {name} run from {least} to {most}, outside {low} to {end - 1}")


def lay_out(plan: Plan, vocabulary: int, context: int, blocks: int, draws: int) -> Layout:
    """Lists are used where they will do: after a step has emptied the CPU's caches, each call of numpy is slow."""
    tokens, counts, starts = plan.tokens, plan.counts, [0, *accumulate(plan.counts)]
    owner = np.arange(len(counts)).repeat(counts)
    positions = np.arange(len(tokens)) + np.array([*map(sub, plan.positions, starts)])[owner]
    longest = max(map(len, plan.block_tables))
    padded = b"".join([table.ljust(longest, b"\0") for table in plan.block_tables])
    tables = np.frombuffer(padded, np.uint32).reshape(len(counts), -1).astype(np.int64)
    _check("tokens", min(tokens), max(tokens), -draws, vocabulary)
    _check("positions", min(plan.positions), max(map(add, plan.positions, counts)) - 1, 0, context)
    _check("blocks", 0, int(tables.max()), 0, blocks)
    slots = tables[owner, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    return Layout(np.array(tokens), positions, slots, np.array(starts), tables)


def fill_in(tokens: Tensor, drawn: Tensor) -> Tensor:
    """`drawn` holds the tokens of the step before, on the device; the host may not know them yet."""
    return torch.where(tokens < 0, drawn[(~tokens).clamp(min=0)], tokens).clamp(min=0)  # a failed draw is -1


def build_batch(plan: Plan, vocabulary: int, context: int, blocks: int, drawn: Tensor) -> Batch:
    layout = lay_out(plan, vocabulary, context, blocks, len(drawn))
    tokens, *rest = (upload(values, np.int64, drawn.device) for values in layout)
    return Batch(fill_in(tokens, drawn) if layout.tokens.min() < 0 else tokens, *rest)
