"""Whether the ensemble can deliver what a GPU makes. The model counts upwards, and a timer sets its pace.

Usage: python -m benchmarks.delivery [TOKENS_PER_STREAM]
"""

import contextlib
import gc
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tritonclient import grpc

from benchmarks.timer_kernels import STREAMS
from bulkhead.wire import text_tensor
from testbed.server import Server
from testbed.words import word_tokenizer

_WORDS, _CLIENTS = 300, 8
Chunks = list[tuple[float, str]]


def write_counter(folder: Path) -> None:
    """Its one layer adds nothing, and its head is its embedding moved on by one: after w7 comes w8."""
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        "mistral", vocab_size=_WORDS, num_hidden_layers=1, sliding_window=1, max_position_embeddings=8192, **sizes
    )
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.model.layers.parameters():
        parameter.data.zero_()
    model.model.embed_tokens.weight.data = torch.nn.functional.normalize(torch.randn(_WORDS, 32))
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.roll(1, 0)
    model.save_pretrained(folder)
    word_tokenizer(_WORDS).save_pretrained(folder)


def _receive(url: str, tokens: int) -> list[Chunks]:
    """With plain tritonclient, as existing clients of an ensemble do."""
    gc.freeze()  # or a pass over transformers' objects would show as a gap
    streams: list[Chunks] = [[] for _ in range(STREAMS)]

    def take(result: Any, error: Any) -> None:
        if error:
            print(error, file=sys.stderr)  # its stream will not count as whole
        elif (text := result.as_numpy("text_output")) is not None:
            streams[int(result.get_response().id)].append((time.monotonic(), text[0].decode()))

    with contextlib.ExitStack() as open_clients:  # closing one waits for its answers
        clients = [open_clients.enter_context(grpc.InferenceServerClient(url)) for _ in range(_CLIENTS)]
        for client in clients:
            client.start_stream(take, stream_timeout=600)
        for number in range(STREAMS):
            options = json.dumps({"max_tokens": tokens, "ignore_eos": True, "stream": True})
            inputs = [text_tensor("text_input", f"w{number}"), text_tensor("sampling_parameters", options)]
            clients[number % _CLIENTS].async_stream_infer("ensemble", inputs, request_id=str(number))
    return streams


def measure(tokens: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_counter(Path(folder))
        flags = ["--model-id", folder, "--device", "cpu", "--kernels", "benchmarks.timer_kernels", "--speculate", 0]
        with Server(*flags, env={"NUMBA_NUM_THREADS": "1"}) as server:
            _receive(server.url, tokens // 4)  # meanwhile the spare worker finishes its imports
            streams = _receive(server.url, tokens)
    in_order = sum(
        "".join(text for _, text in chunks).split() == [f"w{(number + 1 + i) % _WORDS}" for i in range(tokens)]
        for number, chunks in enumerate(streams)
    )
    gaps = 1000 * np.concatenate([np.diff([at for at, _ in chunks]) for chunks in streams])
    rates = [(tokens - len(chunks[0][1].split())) / (chunks[-1][0] - chunks[0][0]) for chunks in streams]
    return {
        "streams whole and in order": in_order,
        "tokens a second": sum(rates),
        "median gap, ms": float(np.median(gaps)),
        "99th-percentile gap, ms": float(np.percentile(gaps, 99)),
        "longest gap, ms": float(gaps.max()),
    }


if __name__ == "__main__":
    for name, value in measure(int(sys.argv[1]) if sys.argv[1:] else 2000).items():
        print(f"{name}: {value:.0f}")
