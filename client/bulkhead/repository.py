"""Writes the model repository. Its configs are made from the contract, so they cannot drift from what the steps do."""

import os
import sys
import sysconfig
from pathlib import Path

from llm_python.contract import tensors
from llm_python.contract.errors import SetupError
from llm_python.contract.limits import MAX_ROWS
from llm_python.contract.settings import Settings

_HEADER = "# Written by `bulkhead init`. Settings belong in the LLM's model.json, not here.\n"
_ONE_DECOUPLED_INSTANCE = (
    "# One instance and no dynamic batching: chunks stay in order, and cancellations are seen.\n"
    "instance_group { count: 1 kind: KIND_CPU }\n"
    "model_transaction_policy { decoupled: true }\n"
)
_ENTRY_POINT = '''"""The entry point that Triton loads for {what}."""
{environment}
from llm_python.steps.{step} import {cls} as TritonPythonModel

__all__ = ["TritonPythonModel"]
'''
_ENVIRONMENT = """
import os
import sys

import numpy  # Triton's own, which its stub was built for

# Bulkhead runs from the environment that wrote this file. Each model is a process, so no other's packages change.
if os.path.exists({python!r}):
    if sys.version_info[:2] != {version!r}:
        raise ImportError("Bulkhead's environment must be of Triton's Python, " + sys.version)
    sys.executable = {python!r}
    sys.path[:0] = {paths!r}
"""


def _entry_point(what: str, step: str, recorded: bool) -> str:
    standard = (sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED"))
    paths = [path for path in sys.path[1:] if os.path.isdir(path) and path not in standard]
    environment = _ENVIRONMENT.format(python=sys.executable, version=sys.version_info[:2], paths=paths) * recorded
    return _ENTRY_POINT.format(what=what, environment=environment, step=step, cls=step.capitalize())


def backend_entry_point(recorded: bool = False) -> str:
    """If `recorded`, it names this environment, for a Triton whose own Python does not have Bulkhead."""
    return _entry_point("the backend `llm_python`", "llm", recorded)


_ENSEMBLES = {
    "ensemble": (tensors.ENSEMBLE_INPUTS, tensors.ENSEMBLE_OUTPUTS, ""),
    "fastertransformer_ensemble": (
        tensors.FASTERTRANSFORMER_INPUTS,
        tensors.FASTERTRANSFORMER_OUTPUTS,
        tensors.FASTERTRANSFORMER_PREFIX,
    ),
}
"""Each one's inputs and outputs, and the prefix by which the steps know them."""


def _in_step(tensor: str, prefix: str) -> str:
    return "text_input" if tensor == "INPUT_0" else prefix + tensor


_STEPS = {
    "preprocessing": (
        {_in_step(name, prefix): form for inputs, _, prefix in _ENSEMBLES.values() for name, form in inputs.items()},
        tensors.LLM_INPUTS,
    ),
    "llm": (tensors.LLM_INPUTS, tensors.LLM_OUTPUTS),
    "postprocessing": (
        tensors.CHUNK,
        {_in_step(name, prefix): form for _, outputs, prefix in _ENSEMBLES.values() for name, form in outputs.items()},
    ),
}


def model_name(step: str, name: str | None = None) -> str:
    return f"{name}_{step}" if name else step


def repository_files(settings: Settings, name: str | None = None, recorded: bool = False) -> dict[str, str]:
    """The text of each file, by its path in the repository."""
    llm = model_name("llm", name)
    files = {f"{llm}/1/model.json": settings.to_file()}
    for ensemble, (inputs, outputs, prefix) in _ENSEMBLES.items():
        model = model_name(ensemble, name)
        files[f"{model}/1/README"] = "Triton needs a version folder for every model, and git keeps no empty ones.\n"
        config = _config(model, 'platform: "ensemble"', inputs, outputs)
        files[f"{model}/config.pbtxt"] = config + _wiring(name, inputs, outputs, prefix)
    for step, (inputs, outputs) in _STEPS.items():
        model = model_name(step, name)
        config = _config(model, f'backend: "{"llm_python" if step == "llm" else "python"}"', inputs, outputs)
        config += _ONE_DECOUPLED_INSTANCE
        if step != "llm":
            config += f'parameters {{ key: "llm_model" value {{ string_value: "{llm}" }} }}\n'
            files[f"{model}/1/model.py"] = _entry_point("this model", step, recorded)
        files[f"{model}/config.pbtxt"] = config
    return files


def write_files(folder: Path, files: dict[str, str]) -> None:
    """Writes all or none. A file that is there already must be the same."""
    try:
        for name, text in files.items():
            if (folder / name).exists() and (folder / name).read_bytes() != text.encode():
                raise SetupError(f"{folder / name} exists and differs, so nothing was written; move it, or pass --name")
        for name, text in files.items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text.encode())
    except OSError as error:
        raise SetupError(f"cannot write to {folder}: {error}") from None


def _config(model: str, runtime: str, inputs: tensors.Tensors, outputs: tensors.Tensors) -> str:
    text = f'{_HEADER}name: "{model}"\n{runtime}\nmax_batch_size: {MAX_ROWS}\n'
    for side, declared in (("input", inputs), ("output", outputs)):
        for tensor, (datatype, dims) in declared.items():
            optional = " optional: true" if side == "input" and tensor not in tensors.REQUIRED else ""
            text += f'{side} {{ name: "{tensor}" data_type: TYPE_{datatype} dims: {dims}{optional} }}\n'
    return text


def _wiring(name: str | None, inputs: tensors.Tensors, outputs: tensors.Tensors, prefix: str) -> str:
    """The tensors between the steps start with an underscore."""
    first, last = ({_in_step(tensor, prefix): tensor for tensor in side} for side in (inputs, outputs))
    ids, chunk = ({tensor: f"_{tensor}" for tensor in side} for side in (tensors.LLM_INPUTS, tensors.CHUNK))
    routes = {"preprocessing": (first, ids), "llm": (ids, chunk), "postprocessing": (chunk, last)}
    text = "ensemble_scheduling {\n"
    for step, maps in routes.items():
        text += f'  step {{\n    model_name: "{model_name(step, name)}"\n    model_version: -1\n'
        for side, pairs in zip(("input", "output"), maps, strict=True):
            text += "".join(f'    {side}_map {{ key: "{key}" value: "{value}" }}\n' for key, value in pairs.items())
        text += "  }\n"
    return text + "}\n"
