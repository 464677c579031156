"""What the open health routes tell a caller who has no key."""

import pytest
from starlette.testclient import TestClient

from bulkhead.gateway.app import create_app
from bulkhead.gateway.upstream import Upstream
from llm_python.contract.limits import Limits
from llm_python.contract.results import Health, Info
from llm_python.contract.settings import Settings

INFO = Info("private-model", "a/b", None, "float32", "cpu", 1, 512, Limits(400, 99, 100, 4, (2,)), {}, "", {})
KEY = {"Authorization": "Bearer sesame"}


class Ensemble:
    model = "ensemble"

    async def info(self):
        return INFO

    async def health(self):
        return Health("ready", INFO.name, "a path in a message")


def gateway(**settings):
    ensemble = Ensemble()
    return TestClient(create_app(Settings(**settings), [Upstream(ensemble, ensemble.health)], "", lambda *_, **__: 0))


@pytest.mark.parametrize("path", ["/health", "/health/live"])
def test_without_the_key_a_probe_learns_only_the_state(path):
    client = gateway(api_key="sesame")
    assert client.get(path).json() == client.get(f"{path}?model={INFO.name}").json() == {"state": "ready"}
    assert client.get(path, headers=KEY).json()["model"] == INFO.name
    assert INFO.name in client.get(f"{path}?model=other", headers=KEY).text
    unknown = client.get(f"{path}?model=other")
    assert (unknown.status_code, INFO.name in unknown.text) == (404, False)
    assert client.post(path).status_code == 401
    for body in (b"{}", iter([b"{}"])):
        assert client.request("GET", path, content=body).status_code == 401
