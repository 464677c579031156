"""OpenTelemetry spans for each sequence, made after it has ended so that tracing costs a running one nothing."""

import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from llm_python.steps.timeline import Timeline


class Tracing:
    def __init__(self, endpoint: str, service: str, model: str) -> None:
        self._model = model
        self._provider = TracerProvider(resource=Resource.create({"service.name": service}), shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"), timeout=2)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, max_queue_size=16384, schedule_delay_millis=1000)
        )
        self._tracer = self._provider.get_tracer("bulkhead")

    def record(self, timeline: Timeline, outcome: str, ended_at: float) -> None:
        offset = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((moment + offset) * 1e9)

        caller = TraceContextTextMapPropagator().extract({"traceparent": timeline.traceparent or ""})
        attributes: Mapping[str, str | int] = {
            "gen_ai.request.model": self._model,
            "gen_ai.usage.input_tokens": timeline.prompt_tokens,
            "gen_ai.usage.output_tokens": timeline.tokens,
            "bulkhead.cached_tokens": timeline.cached_tokens,
            "bulkhead.outcome": outcome,
        }
        whole = self._tracer.start_span(
            "generate", caller, trace.SpanKind.SERVER, attributes, start_time=nanoseconds(timeline.opened_at)
        )
        for name, (start, end) in timeline.phases(ended_at).items():
            phase = self._tracer.start_span(name, trace.set_span_in_context(whole), start_time=nanoseconds(start))
            phase.end(nanoseconds(end))
        if outcome == "error":
            whole.set_status(trace.StatusCode.ERROR)
        whole.end(nanoseconds(ended_at))

    def close(self) -> None:
        self._provider.shutdown()
