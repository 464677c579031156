"""One rank's part of the model, with its KV cache. Every rank runs the same plans through it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bulkhead_kernels.ops import BLOCK_SIZE, Attention, activation_dtype, load_ops
from llm_python.contract.messages import Plan, Ready, Setup
from llm_python.models.architecture import read_architecture
from llm_python.models.checkpoint import Checkpoint
from llm_python.models.loading import Loader, attention_layers
from llm_python.models.products import Products
from llm_python.models.shard import plan_shard
from llm_python.worker import graphs, memory, rehearsal
from llm_python.worker.batch import build_batch, lay_out, upload
from llm_python.worker.ranks import RankGroup

if TYPE_CHECKING:
    from llm_python.models.vision import Vision

_SCORED_ROWS = 64
"""A prompt's logits are made this many rows at a time, so that their memory does not grow with the prompt."""


class Runner:
    def __init__(self, setup: Setup, ranks: RankGroup, on_progress: Callable[[float], None]) -> None:
        self.setup, self.ranks, self.device = setup, ranks, ranks.device
        self.ops = load_ops(setup.kernels, setup.replaced_ops)
        extras = self.ops.extras
        self._govern = extras.make_governor() if extras.make_governor else None
        model = read_architecture(setup.record)
        shard, checkpoint = plan_shard(model, ranks.rank, ranks.size), Checkpoint(model)
        self.dtype = checkpoint.dtype(setup.dtype)
        weights = checkpoint.loaded_bytes(self.dtype, setup.quantize) // ranks.size
        memory.check_weights(setup, self.device, weights)

        products = Products(model, shard, checkpoint, self.dtype, self.device, setup.quantize, extras.coarse)
        loader = Loader(products, self.ops, on_progress)
        self.decoder = loader.decoder(ranks)
        self._layers = attention_layers(model, shard, loader.head_norms(), setup.context, self.dtype, self.device)
        self.vision: Vision | None = None
        if model.sees and not ranks.rank:
            from llm_python.models import vision  # it imports transformers, which takes seconds

            self.vision = vision.Vision(Path(setup.record), loader.products, lambda: on_progress(1.0))
        elif model.sees:
            checkpoint.skip_vision()
        checkpoint.check_all_read()
        self._hidden_size = model.hidden_size

        self.drawn = torch.zeros(setup.step_tokens, dtype=torch.int64, device=self.device)
        self.graphs: graphs.Graphs | None = None
        self.cache: list[Attention] = [self.ops.Attention(layer) for layer in self._layers]
        self._token_bytes = sum(attention.cache_bytes for attention in self.cache) // BLOCK_SIZE
        self._replayable = all(getattr(attention, "replayable", False) for attention in self.cache)
        self._hold(ranks.least(memory.pool_blocks(setup, self.device, weights, self._token_bytes, self.rehearse)))

    def rehearse(self) -> None:
        """Takes, and gives back, the most memory that serving can need beside the weights and the pool."""
        self._hold(1)
        if self.vision:
            self.vision.features(self.vision.largest())
        rehearsal.rehearse(self.setup, self.ops, self.run, at_the_end=not self._replayable)
        self.graphs = None

    def _hold(self, blocks: int) -> None:
        """Makes the KV cache, and the graphs, which know its address. They need one block more for their padding."""
        record = graphs.recorder(self.device) if self._replayable else None
        self.blocks, held = blocks, blocks + (record is not None)
        self.cache = [self.ops.Attention(dataclasses.replace(layer, blocks=held)) for layer in self._layers]
        forward = functools.partial(self.decoder.forward, cache=self.cache)
        if record:
            self.graphs = graphs.Graphs(self.setup, forward, self.drawn, blocks, record, graphs.SIZES)
            self.graphs.capture_all()
        elif record := graphs.tape_recorder(self.setup, self.decoder.weight_bytes):
            self.graphs = graphs.Graphs(
                self.setup, forward, self.drawn, blocks, record, graphs.TAPED_SIZES, fills_in=False
            )

    def describe(self) -> Ready:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        tokens = self.blocks * BLOCK_SIZE
        return Ready(name, str(self.dtype).removeprefix("torch."), self.blocks, tokens, tokens * self._token_bytes)

    def run(self, plan: Plan, features: Tensor | None = None) -> Iterator[Tensor]:
        """Yields the logits of the scored rows, in slices, and then those of the sampled rows, if there are any.

        `features` are the embeddings of the plan's image rows, which only rank 0 has.
        """
        if self._govern:
            self._govern()
        if min(plan.tokens) < 0:
            self.ranks.broadcast(self.drawn)
        limits = (self.setup.vocabulary, self.setup.context, self.blocks)
        wanted = [*plan.scored_rows, *plan.sampled_rows]
        rows = None if wanted == list(range(len(plan.tokens))) else upload(wanted, np.int64, self.device)
        images = None
        if plan.image_rows:
            if features is None:
                dtype = activation_dtype(self.dtype, self.device)
                features = torch.empty(len(plan.image_rows), self._hidden_size, dtype=dtype, device=self.device)
            self.ranks.broadcast(features)
            images = (upload(plan.image_rows, np.int64, self.device), features)
        if self.graphs and not images and self.graphs.fit(plan):
            hidden = self.graphs.forward(lay_out(plan, *limits, len(self.drawn)))
            hidden = hidden if rows is None else hidden[rows]
        else:
            hidden = self.decoder.forward(build_batch(plan, *limits, self.drawn), self.cache, images, rows)
        scored = len(plan.scored_rows)
        for first, end in itertools.pairwise([*range(0, scored, _SCORED_ROWS), scored, len(wanted)]):
            if first < end:
                yield self.decoder.logits(hidden[first:end])
