import json
import random
import subprocess

import pytest
from PIL import Image

from bulkhead.bench.load import Timing
from bulkhead.bench.report import summarise
from bulkhead.bench.workloads import WORKLOADS
from testbed.server import BULKHEAD, Server, free_ports


@pytest.fixture(scope="module")
def server(tiny):
    with Server("--model-id", tiny(), "--device=cpu", "--api-key=secret") as server:
        yield server


def bench(url, folder, *flags):
    return subprocess.run(
        [*BULKHEAD, "bench", f"--url={url}", "--output", folder, *flags], capture_output=True, text=True
    )


def test_each_load_gets_a_row_numbers_and_a_point(server, tmp_path):
    run = bench(server.gateway, tmp_path, "--api-key=secret", "--concurrency=1,3", "--rate=20", "--requests=6")
    assert run.returncode == 0, run.stderr
    levels = json.loads((tmp_path / "results.json").read_text())["levels"]
    assert [level["load"] for level in levels] == ["1 at once", "3 at once", "20 a second"]
    for level in levels:
        assert level["load"] in run.stdout
        assert level["output_tokens_per_second"] == pytest.approx(128 * level["requests_per_second"])
    assert Image.open(tmp_path / "latency.png").size == (1200, 480)


def test_a_user_s_file_is_sent_and_its_failures_are_counted_and_named(server, tmp_path):
    rows = [{"prompt": "Hi", "max_tokens": 3}, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 10**6}]
    (tmp_path / "rows").write_bytes("\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))
    run = bench(server.gateway, tmp_path, "--api-key=secret", "--workload", tmp_path / "rows")
    assert (run.returncode, "2 requests failed" in run.stderr, "max_tokens" in run.stderr) == (1, True, True), (
        run.stderr
    )


def test_mistakes_are_named(server, tmp_path):
    nobody = f"127.0.0.1:{free_ports(1)[0]}"
    for url, flag, said in (
        (nobody, "--rate=1", nobody),
        (server.gateway, "--rate=1", "401"),
        (nobody, "--rate=x", "rate is 'x'"),
    ):
        run = bench(url, tmp_path, flag)
        assert (run.returncode, said in run.stderr) == (1, True), run.stderr


def test_the_figures_are_those_of_the_timings():
    timings = [Timing(0, [1, 2, 5], 5, 10, 9), Timing(2, [5], 8, 20, 7), Timing(0, ended=1, error="no")]
    level = summarise("load", timings)
    assert (level.failed, level.output_tokens_per_second, level.mean_prompt_tokens) == (1, 2, 15)
    assert (level.time_to_first_token["p50"], level.time_between_tokens["mean"]) == (2000, 500)


def test_no_two_runs_of_a_workload_share_a_prefix():
    chance = random.Random(0)
    for workload in WORKLOADS.values():
        first, second = (workload.bodies(1, chance)[0]["prompt"] for _ in range(2))
        assert first[:20] != second[:20]
