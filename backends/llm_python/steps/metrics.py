"""Bulkhead's metrics on Triton's port. Each update is a round trip to the server, so they are made in batches."""

import dataclasses
from typing import Any

import triton_python_backend_utils as pb_utils

from llm_python.supervisor.supervisor import Supervisor

_GAUGES = {
    "requests_running": "Sequences that hold KV blocks",
    "requests_waiting": "Open sequences that do not",
    "kv_blocks_used": "KV blocks held by open sequences",
    "kv_blocks": "KV blocks in the pool",
    "ready": "1 while a group of workers answers",
}
_COUNTERS = {
    "generated_tokens": "Tokens generated",
    "prefix_cache_hit_tokens": "Prompt tokens found in the prefix cache",
    "preemptions": "Sequences that gave up their KV blocks to older ones",
    "restarts": "Groups of workers replaced",
    "quarantined": "Requests failed for ending workers",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a sequence's arrival at the LLM to its first token",
    "time_between_tokens_seconds": "A sequence's mean time between tokens",
}
_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 2) for step in (1, 2, 3, 5, 7)]


class Metrics:
    def __init__(self, model: str, ranks: int) -> None:
        kinds = pb_utils.MetricFamily
        self._families: list[Any] = []  # a metric works only while its family is kept
        self._metrics: dict[str, Any] = {}
        self._shown: dict[str, float] = {}
        self._observations: list[tuple[str, float]] = []
        labels = {"model": model}
        for name, description in _GAUGES.items():
            self._metrics[name] = self._family(name, description, kinds.GAUGE).Metric(labels=labels)
        for name, description in _COUNTERS.items():
            self._metrics[name] = self._family(f"{name}_total", description, kinds.COUNTER).Metric(labels=labels)
        for name, description in _HISTOGRAMS.items():
            self._metrics[name] = self._family(name, description, kinds.HISTOGRAM).Metric(
                labels=labels, buckets=_BUCKETS
            )
        pids = self._family("worker_pid", "Each rank's process id; 0 while it has none", kinds.GAUGE)
        for rank in range(ranks):
            self._metrics[f"pid {rank}"] = pids.Metric(labels={**labels, "rank": str(rank), "replica": "0"})

    def observe(self, histogram: str, seconds: float) -> None:
        self._observations.append((histogram, seconds))

    def publish(self, supervisor: Supervisor) -> None:
        fleet, load = supervisor.fleet, supervisor.load
        assert fleet.ready
        pids = [worker.process.pid for worker in fleet.group.workers] if fleet.group else [0] * fleet.setup.ranks
        values = {
            **dataclasses.asdict(supervisor.totals),
            **{f"pid {rank}": pid for rank, pid in enumerate(pids)},
            "requests_waiting": max(len(supervisor.journal) - load.running, 0),
            "requests_running": load.running,
            "kv_blocks_used": load.blocks_used,
            "kv_blocks": fleet.ready.pool_blocks,
            "ready": int(fleet.serving is not None),
        }
        for histogram, seconds in self._observations:
            self._metrics[histogram].observe(seconds)
        self._observations.clear()
        for name, value in values.items():
            if change := value - self._shown.get(name, 0):
                self._metrics[name].increment(change)
                self._shown[name] = value

    def close(self) -> None:
        self._metrics.clear()
        self._families.clear()

    def _family(self, name: str, description: str, kind: Any) -> Any:
        self._families.append(pb_utils.MetricFamily(name=f"bulkhead_{name}", description=description, kind=kind))
        return self._families[-1]
