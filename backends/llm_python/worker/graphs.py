"""CUDA graphs of the decoder, at a ladder of sizes. Launching its kernels one by one takes longer than a small step.

A step is padded up to the next size with empty sequences, and with rows that belong to none and whose keys and values
go to a spare slot. An attention op says with `replayable` that it takes those, and reads its batch only on the device.

A module of CPU kernels may have a `record` of its own. That is given every size up to a few rows, so no row is padding.
"""

import importlib
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bulkhead_kernels.ops import BLOCK_SIZE, Batch
from llm_python.contract.messages import Plan, Setup
from llm_python.worker.batch import Layout, fill_in, upload

Replay = Callable[[], Tensor]
Recorder = Callable[[Replay], Replay]

SIZES = (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 513, 32))
TAPED_SIZES = tuple(range(1, 33))
_LARGEST_TAPED_MODEL = 4 * 2**30  # beyond this a tape saves nothing, and a step should show its progress layer by layer
_LONGEST_CHUNK = 256  # a graph's attention is laid out for decoding, which suits only short prefills


def recorder(device: torch.device) -> Recorder | None:
    """The graphs of one recorder share their memory, so a result lasts only until the next replay."""
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()

    def record(work: Replay) -> Replay:
        work()  # nothing may be compiled, and no rank connected, during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # NCCL has a thread of its own
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return record


def tape_recorder(setup: Setup, weight_bytes: int) -> Recorder | None:
    suited = setup.ranks == 1 and not setup.replaced_ops and weight_bytes <= _LARGEST_TAPED_MODEL
    return getattr(importlib.import_module(setup.kernels), "record", None) if suited else None


class Graphs:
    def __init__(
        self,
        setup: Setup,
        forward: Callable[[Batch], Tensor],
        drawn: Tensor,
        spare_block: int,
        record: Recorder,
        sizes: tuple[int, ...],
        fills_in: bool = True,
    ) -> None:
        """Unless it `fills_in` from `drawn`, it takes only steps whose tokens are all known."""
        self._sizes = sizes[: bisect_left(sizes, setup.step_tokens) + 1]
        self._spare_slot = spare_block * BLOCK_SIZE
        self._rows = drawn.new_zeros(4 * self._sizes[-1] + 1)
        self._tables = drawn.new_zeros((self._sizes[-1], -(-setup.context // BLOCK_SIZE)))
        self._forward, self._drawn, self._record = forward, drawn if fills_in else None, record
        self._replays: dict[int, Replay] = {}

    def capture_all(self, is_wanted_elsewhere: Callable[[], object] = bool) -> None:
        """Or else each size is captured when it is first used."""
        for size in reversed(self._sizes):  # the largest first, for its memory
            if size not in self._replays and not is_wanted_elsewhere():
                self._replay(size)

    def fit(self, plan: Plan) -> bool:
        known = self._drawn is not None or min(plan.tokens) >= 0
        return known and len(plan.tokens) <= self._sizes[-1] and max(plan.counts) <= _LONGEST_CHUNK

    def forward(self, layout: Layout) -> Tensor:
        rows = len(layout.tokens)
        size = self._sizes[bisect_left(self._sizes, rows)]
        replay = self._replay(size)
        self._stage(layout, size)
        return replay()[:rows]

    def _replay(self, size: int) -> Replay:
        if size not in self._replays:
            none, forward, drawn = np.zeros(0, np.int64), self._forward, self._drawn
            self._stage(Layout(none, none, none, np.zeros(1, np.int64), np.zeros((1, 1), np.int64)), size)
            tokens, positions, slots, starts = self._rows[: 4 * size + 1].split([size, size, size, size + 1])
            batch = Batch(tokens, positions, slots, starts, self._tables[:size])
            self._replays[size] = self._record(
                lambda: forward(batch if drawn is None else replace(batch, tokens=fill_in(tokens, drawn)))
            )
        return self._replays[size]

    def _stage(self, layout: Layout, size: int) -> None:
        """Puts the step where the graph of this size reads it. What is left of earlier block tables is never read."""
        padded, (sequences, blocks) = np.zeros(4 * size + 1, np.int64), layout.block_tables.shape
        padded[2 * size : 3 * size], padded[3 * size :] = self._spare_slot, len(layout.tokens)
        for number, values in enumerate(layout[:4]):
            padded[number * size : number * size + len(values)] = values
        self._rows[: len(padded)] = upload(padded, np.int64, self._rows.device)
        self._tables[:sequences, :blocks] = upload(layout.block_tables, np.int64, self._rows.device)
