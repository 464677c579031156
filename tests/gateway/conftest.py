import json

import openai
import pytest
import requests

from testbed.server import Server


class Gateway:
    """A running server, and ways to reach its gateway."""

    def __init__(self, server, key=None):
        self.server, self.url, self.key = server, server.gateway, key
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "unused", max_retries=0)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def get(self, path):
        return requests.get(self.url + path, headers=self.headers, timeout=120)

    def post(self, path, body, **more):
        data = body if isinstance(body, bytes) else json.dumps(body)
        return requests.post(self.url + path, data=data, headers=self.headers, timeout=120, **more)

    @staticmethod
    def events(response):
        for line in response.iter_lines(None, delimiter=b"\n"):
            if line.startswith(b"data: "):
                yield "[DONE]" if line == b"data: [DONE]" else json.loads(line[6:])


@pytest.fixture(scope="session")
def reach():
    return Gateway


@pytest.fixture(scope="module")
def real():
    """The default model."""
    with Server() as server:
        yield Gateway(server)


@pytest.fixture(scope="module")
def guarded(tiny):
    """A tiny model, behind a key and tight limits."""
    flags = ["--api-key=sesame", "--payload-limit=100000", "--max-concurrent-requests=8", "--served-model-name=tiny"]
    flags += ["--cors-allow-origin=https://app.example", "--max-input-length=200", "--usage-stats=off"]
    with Server(*flags, env={"MODEL_ID": str(tiny()), "MAX_TOTAL_TOKENS": "256", "HOSTNAME": "pod-7"}) as server:
        yield Gateway(server, "sesame")
