"""Workers die or hang, and streams go on."""

import signal

import pytest

from bulkhead import GenerationError, UnavailableError
from testbed import poison
from testbed.server import http, is_running, wait_until
from testbed.streams import Background, seeded, undisturbed

TOKENS = 400


@pytest.fixture(scope="module")
def broken_load(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "broken"


@pytest.fixture(scope="module")
def start(serve, broken_load):
    return lambda ranks: serve(f"--num-shard={ranks}", "--step-timeout=5", env={"FAULTY_LOAD": str(broken_load)})


def open_streams(server, count):
    streams = [Background(server.client, f"Stream {i}", **seeded(i, TOKENS)) for i in range(count)]
    for stream in streams:
        stream.wait_for(5)
    return streams


def answers(streams):
    return [stream.answer() for stream in streams]


@pytest.mark.parametrize("ranks", [1, 2])
def test_streams_end_bit_identical_after_any_rank_is_killed_or_stopped(start, ranks):
    with start(ranks) as server:
        expected = answers(open_streams(server, 3))
        for restarts, (rank, sign) in enumerate((r, s) for r in range(ranks) for s in (signal.SIGKILL, signal.SIGSTOP)):
            group = [server.worker(number) for number in range(ranks)]
            streams = open_streams(server, 3)
            group[rank].send_signal(sign)
            assert answers(streams) == expected
            server.wait_idle()
            assert server.metric("restarts_total") == restarts + 1
            assert not any(map(is_running, group))
        wait_until(lambda: len(server.processes("llm_python.worker")) == 2 * ranks)  # the group and its spares
        listening = {c.laddr.ip for p in server.processes() for c in p.net_connections() if c.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.fixture(scope="module")
def server(start):
    with start(1) as server:
        yield server


def test_a_request_that_kills_workers_fails_alone(server):
    expected = answers(open_streams(server, 4))
    streams = open_streams(server, 4)
    with pytest.raises(GenerationError, match=r"twice ended the workers alone: rank 0 was ended by SIGSEGV"):
        server.client.generate([5, *poison.CRASH])
    assert answers(streams) == expected
    wait_until(lambda: (server.metric("quarantined_total"), server.metric("ready")) == (1, 1))
    server.wait_idle()


def test_a_request_that_hangs_a_kernel_fails_too(server):
    with pytest.raises(GenerationError, match="was stuck"):
        server.client.generate(poison.HANG)
    assert server.client.generate("Next", max_tokens=2, ignore_eos=True).num_output_tokens == 2


def test_a_prefill_longer_than_the_step_timeout_is_no_hang(server):
    wait_until(lambda: server.metric("ready"))
    restarts = server.metric("restarts_total")
    assert server.client.generate(poison.SLOW * 330, max_tokens=1).num_output_tokens == 1  # 4 steps of 2 s
    server.wait_idle()
    assert server.metric("restarts_total") == restarts


def test_a_dead_spare_and_a_death_while_idle_do_no_harm(server):
    expected = undisturbed(server.client, "Idle", **seeded(1, 10))
    wait_until(lambda: len(server.processes("llm_python.worker")) == 2)
    for worker in server.processes("llm_python.worker"):
        worker.kill()
    assert undisturbed(server.client, "Idle", **seeded(1, 10)) == expected


def test_workers_that_cannot_start_fail_open_requests_and_health_until_they_can(server, broken_load):
    stream = Background(server.client, "Doomed", **seeded(1, 2000))
    stream.wait_for(5)
    broken_load.touch()
    server.worker().kill()
    wait_until(lambda: http(f"{server.gateway}/health")[0] == 503)
    assert http(f"{server.gateway}/health/live")[0] == 200
    with pytest.raises(UnavailableError, match=r"failed to start 8 times in a row.*SIGSEGV"):
        stream.answer()
    with pytest.raises(UnavailableError, match="SIGSEGV"):
        server.client.generate("Refused at once")
    assert (http(f"{server.gateway}/health")[0], http(f"{server.gateway}/health/live")[0]) == (503, 503)
    broken_load.unlink()
    server.wait_ready()
    assert server.client.generate("Back", max_tokens=2, ignore_eos=True).num_output_tokens == 2
