"""`bulkhead serve` from start to end: health, restarts of tritonserver, and what is left afterwards."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from bulkhead import BulkheadError, UnavailableError
from testbed.server import BULKHEAD, Server, http, is_running, wait_until
from testbed.streams import Background, seeded, undisturbed

can_mount = pytest.mark.skipif(
    subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode, reason="needs a mount namespace"
)


def with_mount(*arguments):
    return ["unshare", "--mount", "sh", "-c", f'mount {" ".join(arguments)} && exec "$@"', "sh", *BULKHEAD]


def holdings(server):
    return server.processes(), server.shared_memory()


def assert_gone(processes, regions):
    wait_until(lambda: not any(map(is_running, processes)))
    assert regions
    assert not any(region.exists() for region in regions)


def health(server):
    return http(f"{server.gateway}/health")[0], http(f"{server.gateway}/health/live")[0]


def stub(server, model):
    return next(p for p in server.processes("triton_python_backend_stub") if f" {model}_0" in " ".join(p.cmdline()))


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_drains_open_streams_and_leaves_nothing_behind(serve, sign):
    with serve("--num-shard=2") as server:
        expected = undisturbed(server.client, "Drain", **seeded(1, 400))
        held = holdings(server)
        assert list(server.tmp.rglob("side"))
        stream = Background(server.client, "Drain", **seeded(1, 400))
        stream.wait_for(5)
        os.killpg(server.process.pid, sign)
        wait_until(lambda: health(server)[0] != 200)
        assert stream.answer() == expected
        assert server.process.wait(120) == 0
        assert_gone(*held)
        assert not list(server.tmp.iterdir())
        assert "Traceback" not in server.log


def test_a_second_ctrl_c_stops_at_once(serve):
    with serve(pause=0.05) as server:
        stream = Background(server.client, "Long", **seeded(1, 2000))
        stream.wait_for(1)
        held = holdings(server)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(UnavailableError):
            stream.answer()
        server.process.wait(60)
        assert_gone(*held)
        assert not list(server.tmp.iterdir())


def test_while_loading_it_is_live_but_not_ready_and_ctrl_c_works(serve):
    with contextlib.closing(serve()) as server:
        wait_until(lambda: server.processes("llm_python.worker"))
        assert health(server) == (503, 200)
        held = holdings(server)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        assert_gone(*held)
        assert not list(server.tmp.iterdir())


def test_a_lost_stub_or_tritonserver_gives_a_prompt_error_and_a_restart(serve):
    with contextlib.closing(serve(pause=0.01)) as server:
        for restarts, name in enumerate(("llm", "postprocessing"), 1):  # during load too
            wait_until(lambda: server.processes("llm_python.worker"))
            stub(server, name).kill()
            wait_until(lambda: server.log.count("restarting tritonserver") == restarts)  # noqa: B023
        server.wait_ready()
        expected = undisturbed(server.client, "Again", **seeded(1, 10))
        victims = [(name, signal.SIGKILL) for name in ("preprocessing", "llm", "postprocessing", None)]
        for name, sign in [*victims, ("postprocessing", signal.SIGSTOP), (None, signal.SIGSTOP)]:
            stream = Background(server.client, "Open", **seeded(1, 2000))
            stream.wait_for(1)
            processes, regions = holdings(server)
            (stub(server, name) if name else server.processes("bin/tritonserver")[0]).send_signal(sign)
            with pytest.raises(UnavailableError):
                stream.answer(30)
            assert health(server) == (503, 200)
            server.wait_ready()
            assert_gone(processes[1:], regions)
            assert undisturbed(server.client, "Again", **seeded(1, 10)) == expected


def test_a_stopped_launcher_stops_no_stream_and_a_killed_one_leaves_no_orphan(serve):
    with serve() as server:
        server.process.suspend()
        assert server.client.generate("Hello", max_tokens=50, ignore_eos=True).num_output_tokens == 50
        held = holdings(server)
        server.process.kill()
        assert_gone(*held)


@can_mount
def test_it_starts_and_recovers_from_a_read_only_cache_with_no_network(tmp_path):
    subprocess.run([*BULKHEAD, "download"], check=True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "BULKHEAD_CACHE": str(tmp_path)}
        with Server(
            "--device=cpu", env=offline, program=with_mount("--bind -o ro", HF_HUB_CACHE, HF_HUB_CACHE)
        ) as server:
            expected, worker = undisturbed(server.client, "Offline", **seeded(1, 200)), server.worker()
            stream = Background(server.client, "Offline", **seeded(1, 200))
            stream.wait_for(1)
            worker.kill()
            assert stream.answer() == expected


@can_mount
def test_the_dev_shm_of_a_default_container_is_enough_even_after_huge_requests(tiny):
    with Server(
        "--model-id", tiny(), "--device=cpu", program=with_mount("-t tmpfs -o size=64m shm /dev/shm")
    ) as server:
        for megabytes in (25, 100):
            with pytest.raises(BulkheadError):
                server.client.generate("a" * megabytes * 10**6)
        assert server.client.generate("a b " * 10**6, truncate=9, max_tokens=3, ignore_eos=True).num_output_tokens == 3


@can_mount
def test_a_smaller_dev_shm_is_refused_with_what_is_needed():
    with contextlib.closing(Server(program=with_mount("-t tmpfs -o size=16m shm /dev/shm"))) as server:
        assert server.process.wait(120) == 1
        assert "/dev/shm has 16 MiB free" in server.log


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--max-total-tokens=5000"], "max_total_tokens is 5000: the limit is 2048"),
        (["--max-batch-total-tokens=10000000000000"], "a KV pool of 10000000000000 tokens needs"),
        (["--kernels=no_such_module"], "kernels is 'no_such_module'"),
        (["--dtype=int3"], "dtype is 'int3'"),
    ],
)
def test_a_start_that_cannot_work_says_why_and_nothing_else(serve, flags, said):
    with contextlib.closing(serve(*flags)) as server:
        assert server.process.wait(300) == 1
        assert f"error: {said}" in server.log
        assert len(server.log.splitlines()) < 8


def test_a_port_in_use_is_named(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with contextlib.closing(serve(f"--grpc-port={port}")) as server:
            assert server.process.wait(120) == 1
            assert f"cannot listen on 127.0.0.1:{port}" in server.log
