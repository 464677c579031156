"""What a load test found, as numbers, a table and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table

from bulkhead.bench.load import Timing

Percentiles = dict[str, float]


@dataclass(frozen=True)
class Level:
    """The results at one load. Times are in milliseconds, over the requests that succeeded."""

    load: str
    requests: int
    failed: int
    first_error: str | None
    requests_per_second: float
    output_tokens_per_second: float
    mean_prompt_tokens: float
    time_to_first_token: Percentiles
    time_between_tokens: Percentiles  # each request's mean, since a chunk may hold several tokens
    time_between_chunks: Percentiles
    request_latency: Percentiles


def _percentiles(seconds: Sequence[float]) -> Percentiles:
    values = np.array(seconds) * 1000
    return (
        {"mean": values.mean().item(), **{f"p{p}": np.percentile(values, p).item() for p in (50, 90, 99)}}
        if seconds
        else {}
    )


def summarise(load: str, timings: Sequence[Timing]) -> Level:
    good = [timing for timing in timings if timing.error is None]
    spoken = [timing for timing in good if timing.arrivals]
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    return Level(
        load=load,
        requests=len(timings),
        failed=len(timings) - len(good),
        first_error=next((timing.error for timing in timings if timing.error), None),
        requests_per_second=len(good) / seconds,
        output_tokens_per_second=sum(timing.tokens for timing in good) / seconds,
        mean_prompt_tokens=sum(timing.prompt_tokens for timing in good) / max(len(good), 1),
        time_to_first_token=_percentiles([t.arrivals[0] - t.sent for t in spoken]),
        time_between_tokens=_percentiles([(t.ended - t.arrivals[0]) / (t.tokens - 1) for t in spoken if t.tokens > 1]),
        time_between_chunks=_percentiles([b - a for t in spoken for a, b in pairwise(t.arrivals)]),
        request_latency=_percentiles([t.ended - t.sent for t in good]),
    )


def table(levels: Sequence[Level]) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in (
        "load",
        "failed",
        "tokens/s",
        "first token, ms\np50 / p90 / p99",
        "between tokens, ms\np50 / p90 / p99",
    ):
        shown.add_column(title, justify="right")
    for level in levels:
        times = ((level.time_to_first_token, 0), (level.time_between_tokens, 1))
        cells = [
            " / ".join(f"{ms:.{digits}f}" for name, ms in found.items() if name != "mean") for found, digits in times
        ]
        shown.add_row(level.load, f"{level.failed}/{level.requests}", f"{level.output_tokens_per_second:.1f}", *cells)
    return shown


def plot(levels: Sequence[Level], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, 2), ("time_to_first_token", "time_between_tokens"), strict=True):
        points = [(level, getattr(level, name)) for level in levels if getattr(level, name)]
        rates = [level.output_tokens_per_second for level, _ in points]
        for percentile, style in (("p50", "o-"), ("p99", ".--")):
            axes.plot(rates, [found[percentile] for _, found in points], style, label=percentile)
        for rate, (level, found) in zip(rates, points, strict=True):
            axes.annotate(level.load, (rate, found["p50"]), xytext=(6, -10), textcoords="offset points", fontsize=8)
        axes.set(xlabel="output tokens a second", ylabel=f"{name.replace('_', ' ')}, ms")
        axes.set(xlim=(0, 1.2 * max(rates, default=1)), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
