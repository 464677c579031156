"""Runs the child that fetches a model and writes its record, so that no lasting process imports transformers."""

import os
import subprocess
import sys
from pathlib import Path

from llm_python.contract import lifetime
from llm_python.contract.errors import SetupError
from llm_python.contract.settings import Settings


def start_resolver(settings: Settings, refresh: bool) -> "subprocess.Popen[str]":
    """With `refresh`, the hub is asked for its latest even if the cache holds the model."""
    arguments = [settings.model_id, settings.revision or "", *(["refresh"] if refresh else [])]
    quiet = {} if refresh and sys.stderr.isatty() else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return subprocess.Popen(
        lifetime.python("llm_python.models.resolve", *arguments),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | quiet,
        start_new_session=True,
    )


def read_resolution(child: "subprocess.Popen[str]") -> Path:
    """The folder of the model's record."""
    output, _ = child.communicate()
    if child.returncode:
        raise SetupError(
            output.strip() or f"the process that reads the model {lifetime.describe_exit(child.returncode)}"
        )
    return Path(output.splitlines()[-1])


def resolve_model(settings: Settings, refresh: bool = False) -> Path:
    return read_resolution(start_resolver(settings, refresh))
