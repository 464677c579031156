"""`bulkhead bench` beside NVIDIA's AIPerf: the same prompts, against one server whose prefix cache is off."""

import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from bulkhead.bench.workloads import passage
from llm_python.contract.settings import Settings
from llm_python.supervisor.machine import cores
from testbed.server import BULKHEAD, Server
from testbed.tools import environment

_TURNS, _RUNS = 8, 3
_LOADS = ((1, (32, 96)), (4, (32, 96)), (8, (32, 96)), (4, (64, 64)))
"""Streams, and the range of an answer's tokens. Equal answers end together, and their successors race for a step."""
Request = tuple[str, int]
_FIGURES = ("output tokens a second", "mean ms to the first token", "mean ms between tokens")


def _ours(url: str, prompts: list[Request], folder: Path) -> list[float]:
    rows = ({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True} for prompt, tokens in prompts)
    (folder / "ours.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [f"--workload={folder}/ours.jsonl", f"--concurrency={len(prompts) // _TURNS}", f"--requests={len(prompts)}"]
    subprocess.run([*BULKHEAD, "bench", f"--url={url}", f"--output={folder}", *flags], check=True, capture_output=True)
    (level,) = json.loads((folder / "results.json").read_bytes())["levels"]
    return [
        level["output_tokens_per_second"],
        level["time_to_first_token"]["mean"],
        level["time_between_tokens"]["mean"],
    ]


def _theirs(url: str, prompts: list[Request], folder: Path) -> list[float]:
    rows = ({"text": prompt, "output_length": tokens} for prompt, tokens in prompts)
    (folder / "theirs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    aiperf = environment("aiperf", ["aiperf==0.13.*"]) / "bin/aiperf"
    flags = [
        *(f"--model={Settings().model_id}", f"--url={url}", "--endpoint-type=completions", "--streaming"),
        *(f"--input-file={folder}/theirs.jsonl", "--custom-dataset-type=single_turn", "--use-server-token-count"),
        *(f"--concurrency={len(prompts) // _TURNS}", f"--request-count={len(prompts)}"),
        *("--workers-max=1", "--record-processors=1"),
        *("--extra-inputs=ignore_eos:true", f"--artifact-dir={folder}"),
        *("--ui-type=none", "--no-gpu-telemetry", "--no-server-metrics"),
    ]
    subprocess.run([aiperf, "profile", *flags], check=True, stdout=subprocess.DEVNULL)
    found = json.loads((folder / "profile_export_aiperf.json").read_bytes())
    return [found[name]["avg"] for name in ("output_token_throughput", "time_to_first_token", "inter_token_latency")]


def _compare(url: str, streams: int, tokens: tuple[int, int], folder: Path) -> None:
    chance = random.Random(0)
    prompts = [(passage(130, chance), chance.randint(*tokens)) for _ in range(streams * _TURNS)]
    print(f"{streams} at once, {tokens[0]} to {tokens[1]} tokens:")
    runs = [[tool(url, prompts, folder) for tool in (_ours, _theirs)] for _ in range(_RUNS)]
    for number, name in enumerate(_FIGURES):
        ours, theirs = (statistics.median(run[tool][number] for run in runs) for tool in (0, 1))
        print(f"  {name:30}bench {ours:7.1f}   AIPerf {theirs:7.1f}   ratio {ours / theirs:.3f}")


def main() -> None:
    spare_cores = {"NUMBA_NUM_THREADS": str(max(1, cores() // 2))}  # or a generator's own work slows the server
    with (
        Server("--no-prefix-caching", "--quantize=int8", "--speculate=0", env=spare_cores) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        server.settle()
        for streams, tokens in _LOADS:
            _compare(server.gateway, streams, tokens, Path(folder))


if __name__ == "__main__":
    main()
