"""What happens when the client goes, when tritonserver goes, and when the server is full."""

import contextlib
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import requests

from testbed.server import BULKHEAD, Server, free_ports, http, wait_until

LONG = {"prompt": "The work", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def gateway(tiny, reach):
    """Slowed, so that its streams last long enough to be disturbed."""
    flags = ["--model-id", tiny(), "--device=cpu", "--kernels=testbed.faulty_kernels", "--max-concurrent-requests=6"]
    with Server(*flags, env={"FAULTY_PAUSE": "0.005"}) as server:
        yield reach(server)


@contextlib.contextmanager
def held_open(gateway, body):
    """A request whose answer is never read."""
    text = json.dumps(body)
    with socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2]))) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
        )
        yield


@pytest.mark.parametrize("more", [{"stream": True}, {}, {"prompt": ["a", "b"]}], ids=["streamed", "whole", "batch"])
def test_a_client_that_disconnects_stops_its_generation(gateway, more):
    server, before = gateway.server, gateway.server.metric("generated_tokens_total")
    with held_open(gateway, LONG | more):
        wait_until(lambda: server.metric("requests_running"))
    server.wait_idle()
    assert server.metric("generated_tokens_total") - before < 1500
    assert " abandoned in " in server.log


def test_overload_is_told_in_each_dialects_way(gateway):
    with held_open(gateway, LONG | {"n": 6}):
        wait_until(lambda: gateway.server.metric("requests_running") == 6)
        with pytest.raises(openai.RateLimitError, match="the limit is 6"):
            gateway.openai.completions.create(model="tgi", prompt="a", stream=True)
        tgi = gateway.post("/generate", {"inputs": "a"})
        assert (tgi.status_code, tgi.json()["error_type"]) == (429, "overloaded")
        assert gateway.post("/generate", {"text": "a"}).status_code == 503
    gateway.server.wait_idle()


def test_cors_is_off_unless_asked_for(gateway):
    headers = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in requests.options(f"{gateway.url}/generate", headers=headers).headers


def test_the_gateway_runs_alone_and_says_when_triton_is_not_there(gateway):
    near, far, nobody = free_ports(3)
    body = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 5}}).encode()
    with contextlib.ExitStack() as running:
        for port, url in ((near, gateway.server.url), (far, f"127.0.0.1:{nobody}")):
            process = running.enter_context(subprocess.Popen([*BULKHEAD, "gateway", f"--port={port}", f"--url={url}"]))
            running.callback(process.terminate)
        wait_until(lambda: http(f"http://127.0.0.1:{near}/health")[0] == 200)
        wait_until(lambda: http(f"http://127.0.0.1:{far}/health")[0] == 503)
        assert http(f"http://127.0.0.1:{near}/generate", body) == http(f"{gateway.url}/generate", body)
        status, text = http(f"http://127.0.0.1:{far}/generate", body)
        assert (status, json.loads(text)["error_type"]) == (503, "unavailable")


def test_open_requests_end_unchanged_after_sigkill_of_tritonserver(gateway):
    sampled = {"model": "tgi", "prompt": "The work", "seed": 3, "logprobs": 1, "max_tokens": 500}
    sampled["extra_body"] = {"ignore_eos": True}
    shaped = {"inputs": "a", "parameters": {"do_sample": True, "details": True, "max_new_tokens": 600}}
    shaped["parameters"]["grammar"] = {"type": "regex", "value": "([0-9]é){170}"}
    seen = {"choices": 0, "tgi": 0}

    def choices():
        found = {}
        for chunk in gateway.openai.completions.create(**sampled, n=3, stream=True):
            (choice,) = chunk.choices
            text, scores = found.get(choice.index, ("", []))
            found[choice.index] = text + choice.text, scores + choice.logprobs.token_logprobs
            seen["choices"] = min(len(scores) for _, scores in found.values())
        return found

    def events():
        found, response = [], gateway.post("/generate_stream", shaped, stream=True)
        assert response.ok, response.text
        for event in gateway.events(response):
            found.append(event)
            seen["tgi"] = len(found)
        return found

    def whole():
        return gateway.openai.completions.create(**sampled).choices

    (tritonserver,) = (p for p in psutil.Process(gateway.server.process.pid).children() if p.name() == "tritonserver")
    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(request) for request in (choices, events, whole)]
        wait_until(lambda: min(seen.values()) > 20)
        tritonserver.kill()
        assert not any(future.done() for future in running)
        disturbed = [future.result() for future in running]
        assert "restarting tritonserver" in gateway.server.log
        shaped["parameters"]["seed"] = disturbed[1][-1]["details"]["seed"]  # it was drawn by the server that died
        assert disturbed == list(pool.map(lambda request: request(), (choices, events, whole)))
    assert [len(scores) for _, scores in disturbed[0].values()] == [500] * 3
