import psutil
import pytest

from bulkhead import GenerationError
from llm_python.supervisor.router import Router
from testbed import poison
from testbed.server import Server, http, wait_until
from testbed.streams import Background, seeded


@pytest.fixture(scope="module")
def server(tiny):
    flags = ("--model-id", tiny(), "--device=cpu", "--replicas=2", "--kernels=testbed.faulty_kernels")
    with Server(*flags, env={"FAULTY_PAUSE": "0.003"}) as server:
        yield server


def open_streams(server):
    streams = [Background(server.client, f"Stream {i}", **seeded(i, 300)) for i in range(6)]
    for stream in streams:
        stream.wait_for(5)
    return streams


def test_each_prefix_is_computed_on_one_replica_only(server):
    """In this order, round robin would send every prefix to both, and miss twice as often."""
    prompts = [[prefix] * 128 + [turn] for turn in range(4) for prefix in (10, 11, 12)]
    answers = [server.client.generate(prompt, max_tokens=1) for prompt in prompts]
    assert [answer.cached_tokens for answer in answers] == [0] * 3 + [128] * 9


def test_a_dead_replica_s_streams_go_on_unchanged_and_the_server_stays_ready(server):
    expected = [stream.answer() for stream in open_streams(server)]
    for replica in (0, 1):
        wait_until(lambda: server.metric("ready") == 2)
        victim, streams = psutil.Process(int(server.metric("worker_pid", replica=replica))), open_streams(server)
        victim.kill()
        wait_until(lambda: server.metric("restarts_total", cause="died") == replica + 1)  # noqa: B023
        assert http(f"{server.gateway}/health")[0] == 200
        assert [stream.answer() for stream in streams] == expected


def test_a_request_that_kills_each_replica_in_turn_still_fails_alone(server):
    expected = [stream.answer() for stream in open_streams(server)]
    streams = open_streams(server)
    with pytest.raises(GenerationError, match="twice ended the workers alone"):
        server.client.generate(poison.CRASH)
    assert [stream.answer() for stream in streams] == expected


def test_a_prefix_draws_requests_only_until_its_replica_is_much_busier():
    router, loads = Router(), {0: 0, 1: 0}
    for turn in range(40):
        loads[router.choose([7] * 256 + [turn], loads)] += 1
        assert turn > 4 or loads[1] == 0
    assert abs(loads[0] - loads[1]) <= 1


def test_a_short_common_start_does_not_outweigh_the_load():
    router = Router()
    assert router.choose([7] * 32 + [1] * 500, {0: 0, 1: 1}) == 0
    assert router.choose([7] * 32 + [2] * 500, {0: 1, 1: 0}) == 1
