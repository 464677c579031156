"""The supervisor's side of Ray, with a stand-in for the driver that connects and then places nothing."""

import contextlib
import os
import shutil
import sys

import pytest

from llm_python.contract.channel import private_folder
from llm_python.contract.settings import Settings
from llm_python.models.hub import locate
from llm_python.supervisor.group import Fault
from llm_python.supervisor.remote import RayHosts

DRIVER = """
import pathlib, signal, sys
from llm_python.contract.channel import Outbox
from llm_python.contract.cluster import Connected, News
pathlib.Path(sys.argv[1]).write_text(sys.stdin.read())
outbox = Outbox(sys.argv[2])
outbox.send(News(Connected("127.0.0.1")))
signal.pause()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    command = [sys.executable, "-c", DRIVER, tmp_path / "settings.json"]
    monkeypatch.setattr("llm_python.contract.lifetime.python", lambda module, wishes, news: [*command, news])
    with contextlib.ExitStack() as cleanup:
        folder = private_folder()
        cleanup.callback(shutil.rmtree, folder)
        yield lambda **values: cleanup.enter_context(contextlib.closing(RayHosts(Settings(**values), folder)))


def test_nodes_find_a_snapshot_of_the_hubs_cache_that_was_named_by_a_relative_path(start, tiny, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tiny(), tmp_path / "snapshots/abc")
    monkeypatch.chdir(tmp_path)
    start(model_id="snapshots/abc", revision="abc")
    monkeypatch.chdir(snapshot)
    told = Settings.model_validate_json((tmp_path / "settings.json").read_text())
    assert (told.model_id, told.revision) == (str(snapshot), None)
    assert locate(told.model_id, told.revision, refresh=False)[0] == snapshot


def test_a_replica_does_not_wait_for_a_driver_that_died_while_another_was_being_placed(start, monkeypatch):
    hosts = start()
    assert hosts.place(0) is None
    listen = hosts._listen

    def listen_and_lose_the_driver():
        listen()
        hosts._driver.kill()
        os.waitid(os.P_PID, hosts._driver.pid, os.WEXITED | os.WNOWAIT)

    with monkeypatch.context() as patch:
        patch.setattr(hosts, "_listen", listen_and_lose_the_driver)
        assert hosts.place(1) is None
    assert hosts.place(0) == hosts.place(1) == Fault("unplaced", "the connection to Ray was lost")
