"""llama.cpp's server as a peer."""

import contextlib
import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp

from benchmarks.workloads import SAMPLING
from llm_python.supervisor.machine import cores
from testbed.server import free_ports, http, wait_until

SETTINGS = [
    ("-np", "32", "-c", "65536", "-fa", "on"),
    ("-np", "32", "-c", "65536", "-fa", "off"),
]


@contextlib.contextmanager
def llama_server(binary: Path, model: Path, settings: Sequence[str]) -> Iterator[str]:
    (port,) = free_ports(1)
    command = [str(binary), "-m", str(model), "--host", "127.0.0.1", "--port", str(port), "-t", str(cores()), *settings]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: http(f"http://127.0.0.1:{port}/health")[0] == 200)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


async def stream(session: aiohttp.ClientSession, url: str, prompt: str, tokens: int) -> int:
    """Returns how many tokens came. Its default top_k stays on: without it, it sorts the vocabulary for each token."""
    body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "stream": True, **SAMPLING}
    async with session.post(f"{url}/completion", json=body, raise_for_status=True) as response:
        events = [line async for line in response.content if line.startswith(b"data: ")]
    return int(json.loads(events[-1].removeprefix(b"data: "))["tokens_predicted"])
