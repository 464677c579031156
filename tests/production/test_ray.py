import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llm_python.contract.errors import SetupError
from llm_python.contract.settings import load_settings
from testbed.namespaces import hosts
from testbed.server import ROOT


@pytest.mark.timeout(1500)
@pytest.mark.skipif(
    not shutil.which("ip") or subprocess.call(["unshare", "--net", "true"]), reason="needs root and iproute2"
)
def test_a_group_spans_two_nodes_and_streams_outlive_a_cut_and_a_kill(tiny):
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment = os.environ | token | {"PYTHONPATH": str(ROOT), "FAULTY_PAUSE": "0.002"}
    with hosts(3) as (head, *_):
        scenario = [sys.executable, Path(__file__).with_name("ray_scenario.py"), head.network, tiny()]
        assert subprocess.call([*head.shell, *scenario], env=environment) == 0


def test_cards_are_ray_s_to_pick():
    with pytest.raises(SetupError, match="it is Ray that picks the cards"):
        load_settings(flags={"ray_address": "auto", "gpu_ids": "0"})
