"""A Triton whose Python has only numpy serves a model of its own, and two LLMs from Bulkhead's environment."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import psutil
import pytest

from bulkhead import Client, UnavailableError
from bulkhead.tritonserver import Tritonserver
from testbed.server import BULKHEAD, ROOT, Server, free_ports, http, is_running, wait_until
from testbed.streams import Background, seeded, undisturbed
from testbed.tools import environment

INSTALLED = Path(np.__file__).parent.parent
THEIR_CONFIG = """backend: "python"
input { name: "module" data_type: TYPE_STRING dims: [1] }
output { name: "found" data_type: TYPE_BOOL dims: [1] }
instance_group { kind: KIND_CPU }
"""
THEIR_MODEL = """
import importlib.util
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        found = [importlib.util.find_spec(request.inputs()[0].as_numpy()[0].decode()) for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("found", np.array([bool(spec)]))]) for spec in found]
"""


def environment_of(folder, packages, paths=()):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for package in packages:
        (site / package.name).symlink_to(package)
    (site / "sources.pth").write_text("".join(f"{path}\n" for path in paths))
    return folder / "bin/python"


@pytest.fixture(scope="module")
def broken_load(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "broken"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory, broken_load):
    folder, triton = tmp_path_factory.mktemp("shared"), Tritonserver.find()
    numpy_2 = list(environment("numpy", ["numpy==2.3.*"]).glob("lib/python*/site-packages/numpy*"))
    kept = [
        p
        for p in INSTALLED.iterdir()
        if p.suffix != ".pth" and not p.name.startswith(("numpy", "pytriton", "nvidia_pytriton"))
    ]
    ours = environment_of(folder / "ours", kept + numpy_2, [ROOT / root for root in ("backends", "kernels", "client")])
    theirs = environment_of(folder / "theirs", INSTALLED.glob("numpy*"))
    for name, family, kernels in (("a", "llama", "testbed.faulty_kernels"), ("b", "gpt2", "bulkhead_kernels.cpu")):
        flags = ["--model-id", tiny(family), "--device=cpu", f"--kernels={kernels}", f"--served-model-name={family}"]
        subprocess.run([ours, "-m", "bulkhead", "init", folder, f"--name={name}", *flags], check=True)
    (folder / "model_repository/theirs/1").mkdir(parents=True)
    (folder / "model_repository/theirs/config.pbtxt").write_text(THEIR_CONFIG)
    (folder / "model_repository/theirs/1/model.py").write_text(THEIR_MODEL)
    shutil.copytree(Path(triton.command([])[1].partition("=")[2], "python"), folder / "backends/python")

    variables = triton.environment() | {"FAULTY_PAUSE": "0.01", "FAULTY_LOAD": str(broken_load)}
    variables["PATH"] = os.pathsep.join([str(theirs.parent), os.defpath])
    variables.pop("PYTHONPATH", None)
    flags = [f"--{protocol}-address=127.0.0.1" for protocol in ("http", "grpc", "metrics")]
    flags += [f"--model-repository={folder}/model_repository", f"--backend-directory={folder}/backends"]
    flags += ["--model-control-mode=explicit", "--load-model=*", "--exit-timeout-secs=5"]
    binary = ["sh", "-c", 'shift; exec "$0" "$@"', str(triton.binary)]  # in place of `bulkhead tritonserver`
    with Server(*flags, stock=True, env=variables, program=binary) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(server):
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    flags = [f"--url={server.url}", f"--port={url.rpartition(':')[2]}", "--model=a_ensemble", "--model=b_ensemble"]
    with subprocess.Popen([*BULKHEAD, "gateway", *flags]) as process:
        try:
            wait_until(lambda: http(f"{url}/health")[0] == 200)
            yield url
        finally:
            process.terminate()


def they_can_import(server, module):
    return json.loads(http(f"{server.http}/v2/models/theirs/generate", json.dumps({"module": module}).encode())[1])[
        "found"
    ]


def complete(gateway, model):
    body = {"model": model, "prompt": "Hello", "temperature": 0, "max_tokens": 9}
    status, page = http(f"{gateway}/v1/completions", json.dumps(body).encode())
    return json.loads(page)["choices"][0]["text"] if status == 200 else status


def test_workers_run_on_numpy_2_and_the_other_model_s_packages_are_untouched(server):
    worker = psutil.Process(int(server.metric("worker_pid", model="b_llm")))
    assert any("/numpy/_core/_multiarray_umath" in mapped.path for mapped in worker.memory_maps())
    assert worker.cmdline()[0] != sys.executable
    assert [they_can_import(server, module) for module in ("numpy", "msgspec", "llm_python")] == [True, False, False]


def test_the_gateway_routes_by_model(server, gateway):
    assert [model["id"] for model in json.loads(http(f"{gateway}/v1/models")[1])["data"]] == ["llama", "gpt2"]
    for name, family in (("a", "llama"), ("b", "gpt2")):
        with Client(server.url, f"{name}_ensemble") as client:
            assert complete(gateway, family) == client.generate("Hello", max_tokens=9).text
    assert complete(gateway, "mistral") == 404


def test_unloading_one_llm_frees_it_and_loading_revives_it_while_the_other_goes_on(server):
    with Client(server.url, "a_ensemble") as first, Client(server.url, "b_ensemble") as second:
        expected, before = undisturbed(first, "Beside", **seeded(1, 300)), second.generate("Hello", max_tokens=9).text
        stub = psutil.Process(int(server.metric("worker_pid", model="b_llm"))).parent()
        family, stream = [stub, *stub.children(recursive=True)], Background(first, "Beside", **seeded(1, 300))
        stream.wait_for(1)
        unload = json.dumps({"parameters": {"unload_dependents": True}}).encode()
        for model in ("b_fastertransformer_ensemble", "b_ensemble", "b_llm"):
            assert http(f"{server.http}/v2/repository/models/{model}/unload", unload)[0] == 200
        wait_until(lambda: not any(map(is_running, family)))
        with pytest.raises(UnavailableError):
            second.generate("Hello")
        assert http(f"{server.http}/v2/repository/models/b_ensemble/load", b"{}")[0] == 200
        assert second.generate("Hello", max_tokens=9).text == before
        assert stream.answer() == expected
    assert they_can_import(server, "numpy")
    assert server.metric("restarts_total") == 0


def test_giving_up_makes_only_that_model_unready(server, gateway, broken_load):
    answer = complete(gateway, "gpt2")
    broken_load.touch()
    psutil.Process(int(server.metric("worker_pid", model="a_llm"))).kill()
    with Client(server.url, "a_ensemble") as client:
        wait_until(lambda: client.health(60).state == "failed", 400)
    assert (complete(gateway, "llama"), complete(gateway, "gpt2")) == (503, answer)
    assert (http(f"{gateway}/health")[0], http(f"{gateway}/health?model=llama")[0]) == (200, 503)
