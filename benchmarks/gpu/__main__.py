"""Checks and times the GPU path within eight minutes, from a checkout, with no network and no tritonserver.

It goes on past a failure, and keeps report.md, results.json and log.txt in the folder up to date as it goes.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.report import write_report
from benchmarks.gpu.stages import ROOT, Outcome, Stage, run_together

_SECONDS = 465
_SPEEDS = [("8B", "plain"), ("1B", "plain"), ("8B", "fp8"), ("8B", "deterministic"), ("8B", "int8")]


def _tests(name: str, file: str, chosen: str = "") -> Stage:
    options = ["-q", "-p", "no:cacheprovider", "--confcutdir=tests/gpu", "--tb=short", "-k", chosen]
    return Stage(name, ["pytest", f"tests/gpu/test_{file}.py", *options])


def plan(scratch: Path, device: str) -> list[tuple[list[Stage], float]]:
    """Groups of stages that run at once, each with its most seconds. A timing has the card to itself."""

    def measure(task: str, model: str, *more: str) -> Stage:
        arguments = ["benchmarks.gpu.measure", task, device, model, str(scratch / model), *more]
        return Stage(" ".join([task, model, *more]), arguments)

    checks = [
        _tests("check attention", "kernels", "attention or context"),
        _tests("check plain products", "kernels", "product and not quantised"),
        _tests("check quantised products", "kernels", "quantised"),
        _tests("check other kernels", "kernels", "not (attention or context or product)"),
        _tests("check engine", "engine"),
        _tests("check steps", "steps"),
        _tests("check recovery", "recovery"),
        *(measure("weights", model) for model in ("1B", "8B")),
    ]
    speeds = [measure("speed", *which) for which in _SPEEDS]
    timings = [*speeds[:3], measure("transformers", "8B"), measure("transformers", "1B"), *speeds[3:]]
    return [(checks, 180), *(([stage], 100) for stage in timings)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the results go")
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the stages whose names match")
    parser.add_argument("--cpu", action="store_true", help="try the command itself: tiny shapes, and no time limit")
    arguments = parser.parse_args()
    device, deadline = "cpu" if arguments.cpu else "cuda", time.monotonic() + _SECONDS
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="gpu-") as scratch:
        sources = [str(ROOT / name) for name in ("", "backends", "kernels", "client")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([*sources, *filter(None, [os.environ.get("PYTHONPATH")])]),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "2",
            "TRITON_INTERPRET": str(int(arguments.cpu)),
            **({"CUDA_VISIBLE_DEVICES": ""} if arguments.cpu else {}),
        }
        machine = Stage("machine", ["benchmarks.gpu.measure", "machine", device])
        for stages, seconds in [([machine], 60.0), *plan(Path(scratch), device)]:
            chosen = [stage for stage in stages if stage is machine or re.search(arguments.only, stage.name)]
            limit = None if arguments.cpu else min(seconds, deadline - time.monotonic())
            for outcome in run_together(chosen, limit, environment):
                print(f"{outcome.name}: {outcome.status} in {outcome.seconds:.0f} s", flush=True)
                outcomes.append(outcome)
            write_report(arguments.folder, outcomes)
            if outcomes[0].status != "passed":
                print(outcomes[0].log)
                break
    print((arguments.folder / "report.md").read_text())
    return int(any(outcome.status != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
