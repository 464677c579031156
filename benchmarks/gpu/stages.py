"""Runs each stage in a process of its own, so that one that crashes, hangs or spoils the GPU costs only itself."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
_MARK = "figures: "


class Stage(NamedTuple):
    name: str
    module: list[str]  # with its arguments


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float
    figures: list[dict[str, Any]]
    log: str


def announce(**figures: object) -> None:
    """For a stage to call. What it has announced is kept even if it fails later."""
    print(f"\n{_MARK}{json.dumps(figures)}", flush=True)


def run_together(stages: list[Stage], seconds: float | None, environment: Mapping[str, str]) -> list[Outcome]:
    deadline = None if seconds is None else time.monotonic() + seconds
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda stage: _run(stage, deadline, environment), stages))


def _run(stage: Stage, deadline: float | None, environment: Mapping[str, str]) -> Outcome:
    start = time.monotonic()
    if deadline is not None and start >= deadline:
        return Outcome(stage.name, "not run, for lack of time", 0, [], "")
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, "-m", *stage.module]
        child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0)
        try:
            status = "failed" if child.wait(deadline and deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        log = output.read()
    lines = [line for line in log.splitlines() if line.startswith(_MARK) and line.endswith("}")]
    figures = [json.loads(line.removeprefix(_MARK)) for line in lines]
    return Outcome(stage.name, status, time.monotonic() - start, figures, log)
