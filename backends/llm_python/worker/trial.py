"""Runs each tuned op beside its twin at the model's real shapes, and prints a verdict before and after each.

Usage: python -m llm_python.worker.trial SETUP_JSON [OP_TO_SKIP ...]
"""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator

import msgspec
import torch
from torch import Tensor

from bulkhead_kernels.ops import BLOCK_SIZE, OP_NAMES, REFERENCE, Draw, Linear, Ops, activation_dtype, load_ops
from bulkhead_kernels.quantized import Coarse, Quantized
from llm_python.contract.errors import SetupError, quote
from llm_python.contract.messages import Plan, Setup, Verdict
from llm_python.models.architecture import read_architecture
from llm_python.models.checkpoint import Checkpoint
from llm_python.models.loading import attention_layers
from llm_python.models.products import Products
from llm_python.models.shard import plan_shard
from llm_python.worker import memory
from llm_python.worker.batch import build_batch
from llm_python.worker.device import claim_device

_ROWS = (1, 5, 37)
_MANY_ROWS = 70
_PROMPT = {"cpu": 4 * BLOCK_SIZE + 5, "cuda": 34 * BLOCK_SIZE + 5}  # long enough for the kernels' largest tiles


def _quantized_layouts(products: Products) -> list[Quantized]:
    """The model's own quantised matrices, one of each layout that its first and last layers and its head have."""
    model = products.model
    found = products.head()
    for layer in (model.family.layer.format(number) for number in {0, len(model.layers) - 1}):
        found += [product for parts in (*products.attention(layer), *products.mlp(layer)) for product in parts]
    weights = [weight for weight, _ in found if isinstance(weight, Quantized)]
    return list({(w.kind, w.codes.shape, w.group_size, w.zeros is None, w.order is None): w for w in weights}.values())


class Cases:
    """A method for each op, which yields that op's results on inputs that are the same every time."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.device = setup, claim_device(setup, 0)
        self.model = read_architecture(setup.record)
        self.shard, checkpoint = plan_shard(self.model, 0, setup.ranks), Checkpoint(self.model)
        self.dtype = checkpoint.dtype(setup.dtype)
        memory.check_weights(setup, self.device, checkpoint.loaded_bytes(self.dtype, setup.quantize) // setup.ranks)
        coarse = load_ops(setup.kernels).extras.coarse
        products = Products(self.model, self.shard, checkpoint, self.dtype, self.device, setup.quantize, coarse)
        self.quantized = _quantized_layouts(products) if self.model.quantization or setup.quantize else []
        self.qkv_size = (len(self.shard.heads) + 2 * len(self.shard.kv_heads)) * self.model.head_size
        self.up_size = len(self.shard.mlp) * (1 + self.model.family.gated)

    def disagreement(self, op: str, tuned: Ops) -> str:
        results = []
        for ops in (tuned, load_ops(REFERENCE)):
            torch.manual_seed(0)
            results.append([result.double() for result in getattr(self, op.lower())(ops)])
        for ours, twin in zip(*results, strict=True):
            if ours.shape != twin.shape:
                return f"its result is {list(ours.shape)}, not {list(twin.shape)}"
            error = float((ours - twin).abs().max() / twin.abs().max().clamp(min=1e-6))
            if not error <= (0 if op == "sample" else 0.005 if self.device.type == "cpu" else 0.03):
                return f"it differs from the reference by {error:.2g} of the largest value"
        if op == "Linear" and self.setup.deterministic and not self._same_in_any_batch(tuned):
            return "a row's result depends on the other rows"
        return ""

    def linear(self, ops: Ops) -> Iterator[Tensor]:
        for linear, inputs, plain in self._linears(ops):
            yield from (linear(inputs(rows)) for rows in _ROWS)
            yield linear(inputs(_MANY_ROWS, signs=True))  # these may be rounded to FP8, which holds signs
            if plain:
                yield linear.rows(torch.tensor([0, plain - 1], device=self.device))

    def _same_in_any_batch(self, ops: Ops) -> bool:
        for linear, inputs, _ in self._linears(ops):
            x = inputs(_MANY_ROWS)
            whole = linear(x)
            if not all(torch.equal(linear(x[-rows:].clone()), whole[-rows:]) for rows in _ROWS):
                return False
        return True

    def _linears(self, ops: Ops) -> Iterator[tuple[Linear, Callable[..., Tensor], int]]:
        """Each kind of product, what makes its inputs, and its number of outputs if it can serve as an embedding."""
        hidden, shard = self.model.hidden_size, self.shard
        widening = [(outputs, hidden) for outputs in (len(shard.vocabulary), self.qkv_size, self.up_size)]
        narrowing = [(hidden, len(shard.heads) * self.model.head_size), (hidden, len(shard.mlp))]
        for number, (outputs, inputs) in enumerate(widening + narrowing):
            pattern = self._random(509, inputs).to(self.dtype) * inputs**-0.5
            product = pattern[torch.arange(outputs) % len(pattern)], self._random(outputs).to(self.dtype)
            if number:
                yield ops.extras.projection(*product), functools.partial(self._inputs, inputs, None), 0
            else:
                yield ops.Linear(*product), functools.partial(self._inputs, inputs, None), outputs
        for weight in self.quantized:
            inputs = weight.columns if weight.order is None else int(weight.order.max()) + 1
            yield ops.Linear(weight, None), functools.partial(self._inputs, inputs, weight.coarse), 0

    def _inputs(self, width: int, coarse: Coarse | None, rows: int, signs: bool = False) -> Tensor:
        """A coarse product gets small whole numbers to round. Of others, the twins may round one apart."""
        x = self._random(rows, width).sign() if signs else self._random(rows, width)
        return (2 * x).round() / coarse.gains if coarse else x

    def norm(self, ops: Ops) -> Iterator[Tensor]:
        size, centered = self.model.hidden_size, self.model.family.layer_norm
        weight, bias = self._random(2, size).to(self.dtype)
        norm = ops.Norm(weight, bias if centered else None, self.model.eps, centered)
        for rows in _ROWS:
            delta, residual = self._random(2, rows, size)
            yield from (norm(None, residual), norm(delta, residual), residual)

    def activate(self, ops: Ops) -> Iterator[Tensor]:
        for rows in _ROWS:
            yield ops.activate(self._random(rows, self.up_size) * 3, self.model.activation, self.model.family.gated)
        if self.model.logit_cap:
            yield ops.activate(self._random(3, len(self.shard.vocabulary)), "tanh", False)

    def attention(self, ops: Ops) -> Iterator[Tensor]:
        """A prefill, then a step in which it decodes beside another's."""
        norms = self._random(2, self.model.head_size).to(self.dtype) if self.model.family.head_norms else None
        length = min(_PROMPT[self.setup.device], self.setup.context - 1)
        layers = attention_layers(
            self.model, self.shard, [norms] * len(self.model.layers), length + 1, self.dtype, self.device
        )
        blocks = 2 * (length // BLOCK_SIZE + 1)
        first, second = (table.numpy().tobytes() for table in torch.randperm(blocks, dtype=torch.int32).chunk(2))
        for layer in {layer.window: layer for layer in layers}.values():
            attention = ops.Attention(dataclasses.replace(layer, blocks=blocks))
            for positions, counts, tables in (([0], [length], [first]), ([length, 0], [1, length], [first, second])):
                plan = Plan([0] * sum(counts), positions, counts, tables, [], [])
                batch = build_batch(plan, 1, length + 1, blocks, torch.zeros(1, dtype=torch.int64, device=self.device))
                yield attention(self._random(sum(counts), self.qkv_size), batch)

    def sample(self, ops: Ops) -> Iterator[Tensor]:
        rows = [(0, 0, 1, 0, 1), (1, 0, 1, 0, 1), (0.2, 0, 0.95, 0, 1), (0.7, 100, 0.95, 0, 0.999), (1, 0, 1, 0.1, 0.5)]
        temperature, top_k, top_p, min_p, typical_p = torch.tensor(rows, device=self.device).T.contiguous()
        keys = torch.arange(len(rows), device=self.device) * 0x123456789ABCDEF
        draw = Draw(temperature, top_k.long(), top_p, min_p, typical_p, keys)
        yield ops.sample(self._logits(len(rows)), self.setup.vocabulary, draw)

    def log_probs(self, ops: Ops) -> Iterator[Tensor]:
        yield from ops.log_probs(self._logits(3), self.setup.vocabulary, torch.arange(3, device=self.device), 3)

    def _logits(self, rows: int) -> Tensor:
        return torch.randn(rows, self.model.embedding_rows, device=self.device) * 3

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=activation_dtype(self.dtype, self.device), device=self.device)


def verdicts(setup: Setup, skipped: list[str]) -> Iterator[Verdict]:
    try:
        cases = Cases(setup)
        module = importlib.import_module(setup.kernels)
    except (SetupError, ImportError) as error:
        prefix = f"kernels is {quote(setup.kernels)}: " if isinstance(error, ImportError) else ""
        yield Verdict("", "refused", f"{prefix}{error}")
        return
    for op in (name for name in OP_NAMES if name not in skipped):
        yield Verdict(op, "trying")
        # A module may have a function `obstacle`, which says why it cannot run on this machine, if that is so.
        cause = getattr(module, "obstacle", str)() if hasattr(module, op) else "the module lacks it"
        yield Verdict(op, "tried", cause or cases.disagreement(op, load_ops(setup.kernels)))


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb", buffering=0) as pipe, torch.inference_mode():
        os.dup2(2, 1)  # whatever a kernel prints is no verdict
        for verdict in verdicts(msgspec.json.decode(sys.argv[1], type=Setup), sys.argv[2:]):
            pipe.write(msgspec.json.encode(verdict) + b"\n")
