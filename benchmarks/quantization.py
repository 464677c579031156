"""Memory, speed and perplexity of one model in each quantised mode, on the CPU, beside the unquantised model.

Usage: python -m benchmarks.quantization [--prepare] [MODE ...]

The checkpoints are written once, by their own tools, which takes some minutes each. The engine runs in this process.
"""

import argparse
import ctypes
import gc
import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from llm_python.contract.jobs import Job, Sampling
from llm_python.models.hub import locate
from llm_python.text.record import read_tokenizer
from llm_python.worker.runner import Runner
from testbed.engine import LocalEngine
from testbed.quantizers import quantize
from testbed.tools import TOOLS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AT_LOAD = ("int8", "fp8")
WRITTEN_BY = {
    "gptq8": "gptqmodel",
    "gptq4": "gptqmodel",
    "awq4_nearest": "llmcompressor",
    "W8A8": "llmcompressor",
    "FP8_DYNAMIC": "llmcompressor",
}
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "import"))
PASSAGES, PASSAGE_TOKENS = 8, 512
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 130, 128, 5


def checkpoint(mode: str) -> Path:
    source, _ = locate(MODEL, None, refresh=False)
    if mode not in WRITTEN_BY:
        return source
    folder = TOOLS / "quantized-smollm2"
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / mode / "tokenizer.json").exists():
        quantize(WRITTEN_BY[mode], source, folder, [mode])
    return folder / mode


def resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def load(mode: str) -> LocalEngine:
    return LocalEngine(
        checkpoint(mode), quantize=mode if mode in AT_LOAD else None, no_prefix_caching=True, speculate=0
    )


def perplexity(engine: LocalEngine, ids: list[int]) -> float:
    passages = [ids[i * PASSAGE_TOKENS : (i + 1) * PASSAGE_TOKENS] for i in range(PASSAGES)]
    scored = engine.run([Job(passage, 1, score_prompt=True) for passage in passages])
    return math.exp(-statistics.fmean(t.log_prob for tokens in scored for t in tokens[:-1] if t.log_prob is not None))


def tokens_per_second(engine: LocalEngine, ids: list[int]) -> float:
    began = time.perf_counter()
    engine.run([Job(ids[:PROMPT_TOKENS], NEW_TOKENS, Sampling(temperature=0.8, top_p=0.95))])
    return NEW_TOKENS / (time.perf_counter() - began)


def main(modes: list[str]) -> None:
    engines = {mode: load(mode) for mode in ["unquantised", *modes]}
    copies, grown = [], {}
    for mode, engine in engines.items():  # a second load, so that imports and the tokenizer do not count
        before = resident_bytes()
        copies.append(Runner(engine.runner.setup, engine.runner.ranks, lambda _: None))
        grown[mode] = resident_bytes() - before
    ids = read_tokenizer(Path(engines["unquantised"].runner.setup.record)).encode(TEXT).ids
    perplexities = {mode: perplexity(engine, ids) for mode, engine in engines.items()}
    rounds = [{mode: tokens_per_second(engine, ids) for mode, engine in engines.items()} for _ in range(ROUNDS)]
    speeds = {mode: statistics.median(each[mode] for each in rounds) for mode in engines}

    print("| Mode | On disk, MB | Matrices / disk | Process growth / disk | Tokens/s | Speed-up | Perplexity |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for mode, engine in engines.items():
        disk = sum(path.stat().st_size for path in checkpoint(mode).glob("*.safetensors"))
        memory = f"{disk / 1e6:.0f} | {engine.runner.decoder.weight_bytes / disk:.2f} | {grown[mode] / disk:.2f}"
        speed = f"{speeds[mode]:.0f} | {speeds[mode] / speeds['unquantised']:.2f}"
        print(f"| {mode} | {memory} | {speed} | {perplexities[mode]:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=[*AT_LOAD, *WRITTEN_BY])
    parser.add_argument("--prepare", action="store_true", help="only write the checkpoints")
    arguments = parser.parse_args()
    for name in arguments.modes:
        checkpoint(name)
    if not arguments.prepare:
        main(arguments.modes)
