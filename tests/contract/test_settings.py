import subprocess
import sys

import pytest

from llm_python.contract.channel import is_private, private_folder
from llm_python.contract.errors import BulkheadError, InvalidRequestError, SetupError, from_wire
from llm_python.contract.settings import Settings, load_settings
from testbed.server import ROOT

VERSION_1 = (
    '{\n  "format_version": 1,\n  "model_id": "org/model",\n  "gpu_ids": [0, 2],\n  "no_prefix_caching": true\n}\n'
)


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig")])
def test_a_file_of_version_1_opens_however_it_was_saved(tmp_path, saved):
    (tmp_path / "model.json").write_bytes(saved(VERSION_1))
    settings = load_settings(tmp_path / "model.json")
    assert (settings, settings.ranks) == (Settings(model_id="org/model", gpu_ids=(0, 2), no_prefix_caching=True), 2)
    (tmp_path / "model.json").write_text(settings.to_file())
    assert load_settings(tmp_path / "model.json") == settings


def test_flags_override_variables_which_override_the_file_and_kubernetes_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "model.json").write_text('{"dtype": "float16", "revision": "a", "num_shard": 4}')
    injected = {"BULKHEAD_PORT": "tcp://192.0.2.1:80", "BULKHEAD_SERVICE_HOST": "192.0.2.1", "HOSTNAME": "pod-1"}
    for name, value in (injected | {"BULKHEAD_REVISION": "b", "BULKHEAD_TENSOR_PARALLEL_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    assert load_settings(tmp_path / "model.json", {"num_shard": "3"}) == Settings(
        dtype="float16", revision="b", num_shard=3
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"modle_id": "x"}', "unknown setting 'modle_id'"),
        ('{"num_shard": 0}', "num_shard is 0: input should be greater than 0"),
        ('{"format_version": 2}', "format_version 2: this release reads 1"),
        ('{"num_shard": 3, "gpu_ids": "0,1"}', "3 ranks need 3 different cards"),
        ('{"max_total_tokens": 99, "max_batch_total_tokens": 64}', "max_total_tokens is 99: the limit is 64"),
        ('{"port": 1,}', "line 1 column 12"),
        ("[]", "should hold a JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, said):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(SetupError, match=said):
        load_settings(tmp_path / "model.json")


@pytest.mark.parametrize("kind", [BulkheadError, InvalidRequestError])
def test_an_error_keeps_its_kind_through_triton_and_carries_no_raw_control_character(kind):
    error = from_wire("in ensemble 'ensemble', " + kind("é\0\n\ud800 [overloaded] x").wire())
    assert (type(error), str(error)) == (kind, "é\\x00\\n\\ud800 [overloaded] x")


def test_the_reference_page_is_what_the_declarations_say():
    page = subprocess.check_output([sys.executable, ROOT / "scripts/reference.py", "--print"], text=True)
    assert page == (ROOT / "docs/reference.md").read_text(), "run scripts/reference.py"


def test_the_api_key_is_never_written_to_a_file():
    assert "secret" not in Settings(api_key="secret").to_file()


def test_a_request_cannot_point_a_side_channel_anywhere_else():
    folder = private_folder()
    folder.rmdir()
    assert is_private(f"ipc://{folder}/side", "side")
    for url in (f"ipc://{folder}{'x' * 200}/side", f"ipc://{folder}/other", "ipc:///run/side", "tcp://127.0.0.1:1"):
        assert not is_private(url, "side")
