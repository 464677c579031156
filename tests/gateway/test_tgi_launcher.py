import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bulkhead import tgi_launcher
from bulkhead.tgi_launcher import translate
from llm_python.contract.errors import SetupError
from llm_python.contract.settings import Settings
from testbed.server import ROOT


def test_a_tgi_pods_variables_become_settings_and_ours_and_flags_override_them():
    pod = {"MODEL_ID": "a/b", "NUM_SHARD": "2", "SHARDED": "true", "PORT": "80", "MAX_INPUT_LENGTH": "9", "DTYPE": "x"}
    pod |= {
        "QUANTIZE": "eetq",
        "PREFIX_CACHING": "0",
        "TRUST_REMOTE_CODE": "false",
        "WEIGHTS_CACHE_OVERRIDE": "/weights",
    }
    pod |= {"HOSTNAME": "pod-7", "MASTER_ADDR": "a", "BULKHEAD_PORT": "tcp://10.0.0.1:80", "BULKHEAD_DTYPE": "float16"}
    assert translate({"model_id": "c/d"}, pod) == {
        "model_id": "c/d",
        "num_shard": "2",
        "port": "80",
        "max_input_tokens": "9",
        "quantize": "int8",
        "no_prefix_caching": True,
    }
    assert pod["HF_HUB_CACHE"] == "/weights"
    assert set(tgi_launcher.SHARED) <= set(Settings.model_fields)


def test_our_variable_overrides_tgis_under_its_other_name_too():
    assert translate({}, {"NUM_SHARD": "4", "BULKHEAD_TENSOR_PARALLEL_SIZE": "2"}) == {}


def test_sharded_takes_every_visible_card_unless_told_otherwise():
    image = {"SHARDED": "true", "CUDA_VISIBLE_DEVICES": "0,2,5"}
    assert translate({}, image) == {"num_shard": 3}
    assert translate({"sharded": "false"}, image) == translate({}, image | {"BULKHEAD_NUM_SHARD": "2"}) == {}


def test_triton_gives_way_when_the_gateway_takes_its_usual_port():
    assert translate({"port": "8000"}, {}) == {"port": "8000", "http_port": "8010"}


@pytest.mark.parametrize(
    ("flags", "variables", "said"),
    [
        ({}, {"LORA_ADAPTERS": "a"}, "LORA_ADAPTERS has no counterpart: merge the adapter"),
        ({"sharded": "false"}, {"NUM_SHARD": "2"}, "false with one shard"),
        ({"usage_stats": "on"}, {}, "only 'off'"),
    ],
)
def test_what_has_no_counterpart_is_refused(flags, variables, said):
    with pytest.raises(SetupError, match=said):
        translate(flags, variables)


def test_the_images_entry_point_refuses_all_such_flags_at_once_with_what_to_do():
    path = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    flags = ["-p", "80", "--trust-remote-code", "--max-batch-size", "4", "-g", "30"]
    run = subprocess.run([ROOT / "docker/text-generation-launcher", *flags], capture_output=True, text=True, env=path)
    assert run.returncode == 1
    assert len(re.findall("TGI's --[a-z-]+ has no counterpart: (remove it|use --)", run.stderr)) == 3


def test_the_migration_page_names_every_flag():
    page = (ROOT / "docs/from-tgi.md").read_text()
    assert [
        name for name in (*tgi_launcher.SHARED, *tgi_launcher.FLAGS) if f"`--{name.replace('_', '-')}`" not in page
    ] == []
