"""Bulkhead's metrics on Triton's port. Each update is a round trip to the server, so they are made in batches."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args

import triton_python_backend_utils as pb_utils

from llm_python.contract.settings import Settings
from llm_python.steps.timeline import Timeline
from llm_python.supervisor.group import FaultKind
from llm_python.supervisor.supervisor import Supervisor

if TYPE_CHECKING:
    from llm_python.steps.tracing import Tracing

Outcome = Literal["length", "eos", "stop", "cancelled", "error"]
Sample = tuple[str, tuple[tuple[str, object], ...]]
"""A metric's name and labels."""

_DESCRIPTIONS = {
    "requests_running": "Sequences that hold KV blocks",
    "requests_waiting": "Open sequences that do not",
    "kv_blocks_used": "KV blocks held by open sequences",
    "kv_blocks": "KV blocks in the pools",
    "ready": "Replicas whose workers answer",
    "worker_pid": "Each rank's process id; 0 while it has none",
    "prompt_tokens_total": "Prompt tokens of the sequences that have begun to answer",
    "prefix_cache_hit_tokens_total": "Prompt tokens found in the prefix cache",
    "generated_tokens_total": "Tokens generated",
    "draft_tokens_total": "Draft tokens tried",
    "accepted_draft_tokens_total": "Draft tokens that were right",
    "sequences_total": "Sequences that have ended",
    "preemptions_total": "Sequences that gave up their KV blocks to older ones",
    "restarts_total": "Groups of workers replaced",
    "quarantined_total": "Requests failed for ending workers",
    "queue_seconds": "From a sequence's arrival at the LLM to its first step",
    "time_to_first_token_seconds": "From a sequence's arrival at the LLM to its first token",
    "time_between_tokens_seconds": "A sequence's mean time between tokens",
}
_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 2) for step in (1, 2, 3, 5, 7)]


class Metrics:
    """The end of a name tells its kind."""

    def __init__(self, model: str, settings: Settings) -> None:
        kinds = {"total": pb_utils.MetricFamily.COUNTER, "seconds": pb_utils.MetricFamily.HISTOGRAM}
        self._model = model
        self._families = {
            name: pb_utils.MetricFamily(
                f"bulkhead_{name}", text, kinds.get(name.split("_")[-1], pb_utils.MetricFamily.GAUGE)
            )
            for name, text in _DESCRIPTIONS.items()
        }
        self._histograms = {
            name: family.Metric(labels={"model": model}, buckets=_BUCKETS)
            for name, family in self._families.items()
            if name.endswith("_seconds")
        }
        self._shown: dict[Sample, tuple[Any, float]] = {}
        self._observations: list[tuple[str, float]] = []
        self._outcomes: Counter[Outcome] = Counter()
        self._prompt_tokens = 0
        self._tracing: Tracing | None = None
        if settings.otlp_endpoint:
            from llm_python.steps import tracing  # gRPC is slow to import

            name = settings.served_model_name or settings.model_id
            self._tracing = tracing.Tracing(settings.otlp_endpoint, settings.otlp_service_name, name)

    def started(self, timeline: Timeline) -> None:
        """A sequence has had its first token."""
        self._prompt_tokens += timeline.prompt_tokens
        self._observations.append(("queue_seconds", timeline.admitted_at - timeline.opened_at))
        self._observations.append(("time_to_first_token_seconds", timeline.first_token_at - timeline.opened_at))

    def ended(self, timeline: Timeline, outcome: Outcome) -> None:
        now = time.monotonic()
        self._outcomes[outcome] += 1
        if timeline.tokens > 1:
            mean = (now - timeline.first_token_at) / (timeline.tokens - 1)
            self._observations.append(("time_between_tokens_seconds", mean))
        if self._tracing:
            self._tracing.record(timeline, outcome, now)

    def publish(self, supervisor: Supervisor) -> None:
        for histogram, seconds in self._observations:
            self._histograms[histogram].observe(seconds)
        self._observations.clear()
        for sample, value in self._values(supervisor).items():
            if sample not in self._shown:
                labels = {"model": self._model, **{name: str(label) for name, label in sample[1]}}
                self._shown[sample] = self._families[sample[0]].Metric(labels=labels), 0
            metric, shown = self._shown[sample]
            if value != shown:
                metric.increment(value - shown)
                self._shown[sample] = metric, value

    def close(self) -> None:
        for held in (self._shown, self._histograms, self._families):  # a family must outlive its metrics
            held.clear()
        if self._tracing:
            self._tracing.close()

    def _values(self, supervisor: Supervisor) -> Mapping[Sample, float]:
        """Counters come first: whoever sees that nothing is open has seen them whole."""
        fleet, totals = supervisor.fleet, supervisor.totals
        values: dict[Sample, float] = {("prompt_tokens_total", ()): self._prompt_tokens}
        values |= {(f"{name}_total", ()): value for name, value in vars(totals).items() if isinstance(value, int)}
        values |= {("restarts_total", (("cause", kind),)): totals.restarts[kind] for kind in get_args(FaultKind)}
        values |= {("sequences_total", (("outcome", end),)): self._outcomes[end] for end in get_args(Outcome)}
        for replica in fleet.replicas:
            for rank in range(fleet.setup.ranks):
                pid = replica.group.workers[rank].pid if replica.group else 0
                values["worker_pid", (("rank", rank), ("replica", replica.number))] = pid
        gauges = {
            "requests_waiting": max(len(supervisor.journal) - fleet.running, 0),
            "requests_running": fleet.running,
            "kv_blocks_used": sum(replica.load.blocks_used for replica in fleet.replicas),
            "kv_blocks": sum(replica.ready.pool_blocks for replica in fleet.replicas if replica.ready),
            "ready": len(fleet.serving),
        }
        return values | {(name, ()): value for name, value in gauges.items()}
