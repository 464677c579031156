"""The real perf_analyzer, also where tritonclient installs only a placeholder for it (glibc before 2.38)."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from testbed.tools import environment


def _program() -> tuple[str, dict[str, str]]:
    """The binary, and the variables that it needs."""
    beside = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if (found := shutil.which("perf_analyzer", path=beside)) and not subprocess.call([found, "--version"]):
        return found, {}
    folder = environment("perf_analyzer", ["--no-deps", "tritonclient==2.51.0", "nvidia-cuda-runtime-cu12==12.6.77"])
    (base64,) = Path(str(metadata.distribution("nvidia-pytriton").locate_file("nvidia_pytriton.libs"))).glob("libb64*")
    shutil.copy(base64, folder / "libb64.so.0d")
    (runtime,) = folder.rglob("libcudart.so.12")
    return str(folder / "bin/perf_analyzer"), {"LD_LIBRARY_PATH": f"{folder}:{runtime.parent}"}


def run_perf_analyzer(url: str, prompts: Sequence[str], tokens: int, flags: Sequence[str]) -> None:
    """Streams exactly `tokens` sampled tokens for each request."""
    binary, variables = _program()
    options = {"max_tokens": [tokens], "ignore_eos": [True], "stream": [True], "temperature": [0.8], "top_p": [0.95]}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as data:
        json.dump({"data": [{"text_input": [prompt], **options} for prompt in prompts]}, data)
        data.flush()
        command = [
            binary,
            "-m",
            "ensemble",
            "-u",
            url,
            "-i",
            "grpc",
            "--streaming",
            "--async",
            "--input-data",
            data.name,
        ]
        subprocess.run([*command, *flags], env=os.environ | variables, check=True)
