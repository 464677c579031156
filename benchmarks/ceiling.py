"""Each workload's rate if its matrix products were all that cost anything: no attention, sampling or transport."""

import statistics
import time

import torch

from bulkhead.bench.workloads import WORKLOADS, Prose
from llm_python.contract.settings import Settings
from llm_python.models.decoder import Decoder
from testbed.engine import LocalEngine

_PREFILL_ROWS = 512
_EDIT_PROMPT, _EDIT_TOKENS, _EDIT_ROWS = 200, 128, 16  # as if every draft were right


def _pass_seconds(decoder: Decoder, rows: int, head: bool = True) -> float:
    """Of one pass over the matrices. It suits a model whose attention is as wide as its hidden state."""
    x = decoder.embedding.rows(torch.arange(rows))
    mlp = decoder.activate(decoder.layers[0].up(x))
    products = [(matrix, x) for layer in decoder.layers for matrix in (layer.qkv, layer.out, layer.up)]
    products += [(layer.down, mlp) for layer in decoder.layers] + [(decoder.head, x)] * head

    def once() -> float:
        began = time.perf_counter()
        for matrix, inputs in products:
            matrix(inputs)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(5 if rows == _PREFILL_ROWS else 41))


def _ceilings(decoder: Decoder) -> dict[str, float]:
    prompt_token = _pass_seconds(decoder, _PREFILL_ROWS, head=False) / _PREFILL_ROWS
    rates = {}
    for name, work in WORKLOADS.items():
        if isinstance(work, Prose):
            prefill = (work.common_tokens + work.streams * work.prompt_tokens) * prompt_token
            decode = (work.new_tokens - 1) * _pass_seconds(decoder, work.streams)
            rates[name] = work.streams * work.new_tokens / (prefill + decode)
        else:
            decode = _EDIT_TOKENS / _EDIT_ROWS * _pass_seconds(decoder, _EDIT_ROWS)
            rates[name] = _EDIT_TOKENS / (_EDIT_PROMPT * prompt_token + decode)
    return rates


def main() -> None:
    for quantize in (None, "int8"):
        rates = _ceilings(LocalEngine(Settings().model_id, quantize=quantize).runner.decoder)
        print(quantize or "16 bits", *(f"{name} {rate:.1f}" for name, rate in rates.items()), sep="   ")


if __name__ == "__main__":
    main()
