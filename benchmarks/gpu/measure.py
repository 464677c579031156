"""The stages that measure: the card's copy rate, the engine and transformers, on random weights.

Usage: python -m benchmarks.gpu.measure TASK DEVICE [MODEL FOLDER [VARIANT]]
"""

import random
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.gpu.stages import announce
from llm_python.contract.jobs import Job, Sampling
from testbed.cards import LLAMAS, Shape
from testbed.engine import LocalEngine
from testbed.words import word_tokenizer


class Workload(NamedTuple):
    name: str
    streams: int
    prompt: int
    new: int

    def prompts(self, vocabulary: int) -> list[list[int]]:
        return [random.choices(range(vocabulary), k=self.prompt) for _ in range(self.streams)]


_WORKLOADS = {
    "cuda": [
        Workload("single", 1, 130, 128),
        Workload("batch", 32, 130, 128),
        Workload("long", 4, 1550, 32),
        Workload("large", 1024, 128, 128),
    ],
    "cpu": [Workload("single", 1, 5, 3), Workload("batch", 2, 5, 2)],
}
_TINY = Shape(hidden=64, mlp=64, heads=2, kv_heads=1, head_size=32, layers=1, vocabulary=128)
_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "fp8": {"quantize": "fp8"},
    "int8": {"quantize": "int8"},
    "deterministic": {"deterministic": True},
}
_TEMPERATURE, _TOP_P = 0.8, 0.95


def _seconds(device: str, work: Callable[..., object], *arguments: object) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work(*arguments)
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def _time_workloads(
    device: str, workloads: list[Workload], weight_bytes: int, generate: Callable[[Workload], None]
) -> None:
    for workload in workloads:
        generate(workload._replace(streams=min(workload.streams, 32), new=2))
        rate = workload.streams * workload.new / _seconds(device, generate, workload)
        bandwidth = {"weights GB/s": rate * weight_bytes / 1e9} if workload.streams == 1 else {}
        announce(**{"workload": workload.name, "tokens/s": rate} | bandwidth)


def machine(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU; to try the command without one, add --cpu")
    source, target = torch.ones(2, 2**31 if device == "cuda" else 2**24, dtype=torch.uint8, device=device)
    seconds = min(_seconds(device, target.copy_, source) for _ in range(10))
    name = torch.cuda.get_device_name() if device == "cuda" else "no GPU: tiny shapes in Triton's interpreter"
    versions = {package: metadata.version(package) for package in ("torch", "triton", "transformers")}
    announce(**{"device": name, **versions, "copy GB/s": round(2 * source.nbytes / seconds / 1e9, 1)})


def weights(device: str, model: str, folder: str) -> None:
    shape = LLAMAS[model] if device == "cuda" else _TINY
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        max_position_embeddings=131072,
        tie_word_embeddings=model == "1B",
    )
    with torch.device(device):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder, max_shard_size="4GB")
    word_tokenizer(shape.vocabulary).save_pretrained(folder)


def speed(device: str, _model: str, folder: str, variant: str) -> None:
    settings = {"device": device, "kernels": "bulkhead_kernels.cuda", "max_batch_total_tokens": None}
    engine = LocalEngine(Path(folder), **settings | _VARIANTS[variant])
    print(engine.runner.describe())
    decoder, vocabulary = engine.runner.decoder, engine.runner.setup.vocabulary
    products = [decoder.head, *(p for layer in decoder.layers for p in (layer.qkv, layer.out, layer.up, layer.down))]

    def generate(workload: Workload) -> None:
        prompts = enumerate(workload.prompts(vocabulary))
        engine.run([Job(p, workload.new, Sampling(seed, _TEMPERATURE, top_p=_TOP_P)) for seed, p in prompts])

    _time_workloads(device, _WORKLOADS[device], sum(product.weight_bytes for product in products), generate)
    for workload in _WORKLOADS[device][::3]:
        sample = workload._replace(streams=min(workload.streams, 128), new=workload.new // 8 + 1)
        with torch.profiler.profile() as profile:
            generate(sample)
        print(f"Where the time goes in {sample}:")
        print(profile.key_averages().table(sort_by=f"self_{device}_time_total", row_limit=15))


def baseline(device: str, _model: str, folder: str) -> None:
    """`generate` as it comes: no compilation, no static cache, and the same sampling."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    model.to(device)
    sampling = {"do_sample": True, "temperature": _TEMPERATURE, "top_p": _TOP_P, "top_k": 0, "pad_token_id": 0}

    def generate(workload: Workload) -> None:
        ids = torch.tensor(workload.prompts(model.config.vocab_size), device=device)
        lengths = {"max_new_tokens": workload.new, "min_new_tokens": workload.new}
        model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **sampling)

    read = [*model.model.layers.parameters(), model.lm_head.weight]
    _time_workloads(device, _WORKLOADS[device][:3], sum(weight.nbytes for weight in read), generate)


if __name__ == "__main__":
    tasks: dict[str, Callable[..., None]] = {
        "machine": machine,
        "weights": weights,
        "speed": speed,
        "transformers": baseline,
    }
    tasks[sys.argv[1]](*sys.argv[2:])
