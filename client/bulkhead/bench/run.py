"""Runs a load test at each of several loads, and saves what it finds."""

import dataclasses
import json
import math
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from bulkhead.bench.load import Endpoint
from bulkhead.bench.report import Level, plot, summarise, table
from bulkhead.bench.workloads import WORKLOADS, UsersFile, Workload
from bulkhead.screen import console
from llm_python.contract.errors import InvalidRequestError, UnavailableError, quote

_RATE_SECONDS = 30


def _numbers(flag: str, text: str, whole: bool) -> list[float]:
    try:
        numbers = [int(part) if whole else float(part) for part in text.split(",") if text]
    except ValueError:
        numbers = [0]
    if not all(0 < number < math.inf for number in numbers):
        raise InvalidRequestError(f"{flag} is {quote(text)}: it should be positive numbers with commas, such as 1,4,16")
    return numbers


def _workload(name: str) -> Workload:
    if name not in WORKLOADS and not Path(name).exists():
        raise InvalidRequestError(f"workload is {quote(name)}: it should be a file, or one of {', '.join(WORKLOADS)}")
    return WORKLOADS.get(name) or UsersFile(Path(name))


async def bench(endpoint: Endpoint, name: str, concurrency: str, rate: str, requests: int | None, output: Path) -> None:
    workload, chance = _workload(name), random.Random()
    rates = _numbers("rate", rate, whole=False)
    crowds = _numbers("concurrency", concurrency, whole=True) or ([] if rates else [workload.streams])
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidRequestError(f"cannot write to {output}: {error.strerror}") from None

    loads = [(f"{n} at once", max(4, 2 * int(n)), partial(endpoint.at_concurrency, streams=int(n))) for n in crowds]
    loads += [(f"{n:g} a second", max(4, int(n * _RATE_SECONDS)), partial(endpoint.at_rate, rate=n)) for n in rates]
    levels: list[Level] = []
    async with endpoint:
        greeting = {"messages": [{"role": "user", "content": "Hello"}]} if workload.chats else {"prompt": "Hello"}
        if refusal := (await endpoint.time({**greeting, "max_tokens": 8})).error:
            raise UnavailableError(f"{endpoint.url} failed a first request: {refusal}")
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            for label, usual, send in loads:
                bodies = workload.bodies(requests or usual, chance)
                done = partial(progress.advance, progress.add_task(label, total=len(bodies)))
                levels.append(summarise(label, await send(bodies, done=done)))
                _save(levels, endpoint, name, output)  # so that Ctrl-C keeps the loads that have been run
    Console().print(table(levels))
    console.print(f"Wrote {output / 'results.json'} and {output / 'latency.png'}.")
    if failing := next((level for level in levels if level.failed), None):
        raise UnavailableError(f"{failing.failed} requests failed at {failing.load}; the first: {failing.first_error}")


def _save(levels: Sequence[Level], endpoint: Endpoint, workload: str, output: Path) -> None:
    found = [dataclasses.asdict(level) for level in levels]
    results = {"url": endpoint.url, "model": endpoint.model, "workload": workload, "levels": found}
    (output / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    plot(levels, f"{endpoint.model}, {workload}", output / "latency.png")
