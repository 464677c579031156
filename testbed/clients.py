"""Other servers' own clients, and the chat templates that model makers publish."""

import json
import subprocess
import textwrap
from pathlib import Path
from typing import Any

from testbed.tools import environment

_FRONTEND_NEEDS = ["openai", "numpy", "pybase64", "pillow", "psutil", "ipython", "msgspec", "orjson", "tqdm"]


def run_client(script: str, **given: Any) -> Any:
    """Runs a script where `text_generation` and `sglang` can be imported; it gets `given`, and sets `result`."""
    folder = environment("clients", ["text-generation==0.7.0", *_FRONTEND_NEEDS], ["--no-deps", "sglang==1.0.1"])
    lines = ["import json, sys", "globals().update(json.load(sys.stdin))", textwrap.dedent(script)]
    program = "\n".join([*lines, "print('\\n' + json.dumps(result))"])
    run = subprocess.run(
        [folder / "bin/python", "-I", "-c", program], input=json.dumps(given), capture_output=True, text=True
    )
    if run.returncode:
        raise RuntimeError(run.stderr)
    return json.loads(run.stdout.splitlines()[-1])


def published_template(name: str) -> Path:
    """The package trl ships copies of them."""
    folder = environment("templates", ["--no-deps", "trl==1.21.0"])
    return next(folder.glob(f"lib/*/site-packages/trl/chat_templates/{name}.jinja"))
