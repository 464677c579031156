"""Compiles the GPU's kernels for a card that is not there, by running the ops themselves on tensors without memory.

Usage: python -m testbed.cards CAPABILITY, with TRITON_INTERPRET unset. Prints a line of JSON for each binary.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from bulkhead_kernels.cuda.card import Card, current_card
from bulkhead_kernels.ops import AttentionLayer, Batch, Draw, Ops, load_ops
from bulkhead_kernels.quantized import Kind, Quantized, random_quantized

CARDS = {
    75: Card(75, 64 * 1024, 40),  # T4
    80: Card(80, 163 * 1024, 108),  # A100
    86: Card(86, 99 * 1024, 80),  # A10G
    89: Card(89, 99 * 1024, 142),  # L40S
    90: Card(90, 227 * 1024, 132),  # H100
    120: Card(120, 99 * 1024, 170),  # RTX 5090
}


class Shape(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    layers: int
    vocabulary: int = 128256


LLAMAS = {
    "1B": Shape(2048, 8192, 32, 8, 64, 16),
    "8B": Shape(4096, 14336, 32, 8, 128, 32),
    "70B": Shape(8192, 28672, 64, 8, 128, 80),
}
_STEPS = ((1, 1), (3, 3), (48, 48), (256, 256), (8192, 5))  # rows and sequences


@contextlib.contextmanager
def pretending(card: Card) -> Iterator[dict[str, Any]]:
    """Launches compile and do not run. Yields the binaries so far, by their hash."""
    properties = {"max_shared_mem": card.shared_memory, "multiprocessor_count": card.processors}
    driver = SimpleNamespace(
        get_current_device=lambda: card.capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        utils=SimpleNamespace(get_device_properties=lambda _: properties),
    )
    binaries: dict[str, Any] = {}
    run = triton.JITFunction.run

    def compile_only(self: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        if max(grid[1:], default=0) > 65535:
            raise ValueError(f"the grid {grid} of {self.__name__} is too large to launch")
        binary = run(self, *arguments, grid=grid, warmup=True, **options)
        binaries[binary.hash] = binary

    current_card.cache_clear()
    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        triton.knobs.runtime.scope(),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        triton.knobs.runtime.interpret = False
        yield binaries
    current_card.cache_clear()


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _attend(ops: Ops, model: Shape, dtype: torch.dtype = torch.bfloat16, **extras: Any) -> None:
    starts = tuple(range(0, model.heads + 1, model.heads // model.kv_heads))
    rope, norms = _empty(131072, model.head_size, dtype=torch.float32), extras.pop("head_norms", None)
    attention = ops.Attention(
        AttentionLayer(starts, model.head_size, 0.1, 131072, rope, norms, 1e-5, 9, dtype, **extras)
    )
    for rows, sequences in _STEPS:
        shapes = [(rows,), (rows,), (rows,), (sequences + 1,), (sequences, rows % 7 + 1)]
        batch = Batch(*(_empty(*shape, dtype=torch.int64) for shape in shapes))
        attention(_empty(rows, (model.heads + 2 * model.kv_heads) * model.head_size, dtype=dtype), batch)


def _multiply(ops: Ops, model: Shape) -> None:
    layouts: list[tuple[Kind, int, torch.dtype]] = [("fp8", 0, torch.bfloat16), ("int8", 0, torch.bfloat16)]
    layouts.append(("int4", 128, torch.float16))
    widening = [(model.heads + 2 * model.kv_heads) * model.head_size, 2 * model.mlp, model.vocabulary]
    for shape in [*((width, model.hidden) for width in widening), (model.hidden, model.mlp)]:
        weights: list[torch.Tensor | Quantized] = [_empty(*shape)]
        weights += [
            random_quantized(kind, shape, group or shape[1], bool(group), bool(group), dtype, "meta")
            for kind, group, dtype in layouts
        ]
        for weight in weights:
            linear = ops.Linear(weight, None)
            for rows, _ in _STEPS:
                linear(_empty(rows, shape[1], dtype=weight.dtype))


def _run_the_rest(ops: Ops, model: Shape) -> None:
    norm = ops.Norm(_empty(model.hidden), None, 1e-5, False)
    for rows, _ in _STEPS:
        x, logits = _empty(rows, model.hidden), _empty(rows, model.vocabulary, dtype=torch.float32)
        norm(x, norm(None, x))
        ops.activate(_empty(rows, 2 * model.mlp), "silu", True)
        real, whole = _empty(rows, dtype=torch.float32), _empty(rows, dtype=torch.int64)
        tokens = ops.sample(logits, model.vocabulary, Draw(real, whole, real, real, real, whole))
        ops.log_probs(logits, model.vocabulary, tokens, rows % 5)


def run_real_shapes() -> None:
    for ops in map(load_ops, ("bulkhead_kernels.cuda", "bulkhead_kernels.cuda.exact")):
        for model in LLAMAS.values():
            _attend(ops, model)
            _multiply(ops, model)
            _run_the_rest(ops, model)
    # The widest heads in use, with every option at once, are the nearest to the limit of shared memory.
    options = {"soft_cap": 50.0, "alibi": _empty(32, dtype=torch.float32), "head_norms": _empty(2, 256)}
    _attend(load_ops("bulkhead_kernels.cuda"), LLAMAS["8B"]._replace(head_size=256), torch.float16, **options)


if __name__ == "__main__":
    with pretending(CARDS[int(sys.argv[1])]) as compiled:
        run_real_shapes()
    for binary in compiled.values():
        facts = {"kernel": binary.name, "shared": binary.metadata.shared, "size": len(binary.asm["cubin"])}
        ptx = binary.asm["ptx"]
        print(json.dumps(facts | {"tensor_cores": "mma." in ptx, "loads_ahead": "cp.async" in ptx}))
