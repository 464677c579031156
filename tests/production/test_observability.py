"""One server, watched by a real Prometheus and an OTLP collector."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from testbed.server import ROOT, Server, free_ports, http, wait_until
from testbed.tools import environment

RULES = ROOT / "docker/monitoring/alerts.yaml"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs the package prometheus")


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [
            span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def server(tiny, collector):
    with Server("--model-id", tiny(), "--device=cpu", "--json-output", f"--otlp-endpoint={collector.url}") as server:
        yield server


@pytest.mark.parametrize(("trace", "through"), [("a" * 32, "gRPC"), ("b" * 32, "the gateway")])
def test_spans_continue_the_caller_s_trace(server, collector, trace, through):
    parent = f"00-{trace}-{'c' * 16}-01"
    if through == "gRPC":
        server.client.generate("Hello", max_tokens=5, ignore_eos=True, traceparent=parent)
    else:
        body = json.dumps({"model": "tgi", "prompt": "Hello", "max_tokens": 5, "ignore_eos": True}).encode()
        assert (
            http(urllib.request.Request(f"{server.gateway}/v1/completions", headers={"traceparent": parent}), body)[0]
            == 200
        )
    wait_until(lambda: sum(span.trace_id.hex() == trace for span in collector.spans) == 4)
    spans = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
    whole, phases = spans["generate"], [spans[name] for name in ("queue", "prefill", "decode")]
    assert whole.parent_span_id.hex() == "c" * 16
    assert {phase.parent_span_id for phase in phases} == {whole.span_id}
    moments = [whole.start_time_unix_nano, *(phase.end_time_unix_nano for phase in phases)]
    assert moments == sorted(moments)
    assert {item.key: item.value.int_value for item in whole.attributes}["gen_ai.usage.output_tokens"] == 5
    assert "Hello" not in str(spans)


def test_every_line_of_the_log_is_json(server):
    http(f"{server.gateway}/info")
    wait_until(lambda: "/info" in server.log)
    records = [json.loads(line) for line in server.log.splitlines()]
    assert next(record for record in records if record["kind"] == "summary")["device"] == "cpu"
    assert next(record for record in records if record.get("path") == "/info")["status"] == 200


@needs_prometheus
def test_promtool_passes_the_rules():
    assert subprocess.call(["promtool", "check", "rules", RULES]) == 0


@needs_prometheus
def test_every_query_of_the_dashboard_and_the_alerts_returns_data(server, tmp_path):
    target = {"job_name": "bulkhead", "static_configs": [{"targets": [server.metrics_address]}]}
    config = {"global": {"scrape_interval": "1s"}, "rule_files": [str(RULES)], "scrape_configs": [target]}
    (tmp_path / "config").write_text(json.dumps(config))
    panels = json.loads((ROOT / "docker/monitoring/dashboard.json").read_text())["panels"]
    queries = [
        t["expr"].replace("$model", ".*").replace("$__rate_interval", "1m") for p in panels for t in p["targets"]
    ]
    # An alert's own query is empty while all is well, so its measure is asked for without the threshold.
    queries += [
        re.sub(r" [<>] [\d.]+$", "", rule["expr"]) for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    ]
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def has_data(query):
        status, page = http(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}")
        return status == 200 and any(row["value"][1] != "NaN" for row in json.loads(page)["data"]["result"])

    def all_answered():
        server.client.generate("Traffic", max_tokens=20, ignore_eos=True)
        queries[:] = [query for query in queries if not has_data(query)]
        return not queries

    flags = [
        f"--config.file={tmp_path}/config",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]
    assert len(queries) > 20
    with subprocess.Popen(["prometheus", *flags]) as prometheus:
        try:
            wait_until(all_answered)
        finally:
            print("without data:", queries)
            prometheus.terminate()


def test_the_kubernetes_manifests_validate():
    validator = environment("kubernetes", ["kubernetes-validate==1.37.*"]) / "bin/kubernetes-validate"
    run = subprocess.run(
        [validator, "--strict", *(ROOT / "docker/kubernetes").iterdir()], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout.count("passed for resource")) == (0, 2), run.stdout + run.stderr
