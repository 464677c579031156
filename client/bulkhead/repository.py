"""Writes the model repository. Its configs are made from the contract, so they cannot drift from what the steps do."""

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

from llm_python.steps.{step} import {cls} as TritonPythonModel

__all__ = ["TritonPythonModel"]
'''
BACKEND_ENTRY_POINT = _ENTRY_POINT.format(what="the backend `llm_python`", step="llm", cls="Llm")

_STEPS = {
    "preprocessing": (tensors.ENSEMBLE_INPUTS, tensors.LLM_INPUTS),
    "llm": (tensors.LLM_INPUTS, tensors.LLM_OUTPUTS),
    "postprocessing": (tensors.CHUNK, tensors.ENSEMBLE_OUTPUTS),
}


def model_name(step: str, name: str | None = None) -> str:
    return f"{name}_{step}" if name else step


def repository_files(settings: Settings, name: str | None = None) -> dict[str, str]:
    """The text of each file, by its path in the repository."""
    llm, ensemble = model_name("llm", name), model_name("ensemble", name)
    files = {
        f"{llm}/1/model.json": settings.to_file(),
        f"{ensemble}/1/README": "Triton needs a version folder for every model, and git keeps no empty ones.\n",
        f"{ensemble}/config.pbtxt": _config(
            ensemble, 'platform: "ensemble"', tensors.ENSEMBLE_INPUTS, tensors.ENSEMBLE_OUTPUTS
        )
        + _wiring(name),
    }
    for step, (inputs, outputs) in _STEPS.items():
        model = model_name(step, name)
        config = _config(model, f'backend: "{"llm_python" if step == "llm" else "python"}"', inputs, outputs)
        config += _ONE_DECOUPLED_INSTANCE
        if step != "llm":
            config += f'parameters {{ key: "llm_model" value {{ string_value: "{llm}" }} }}\n'
            files[f"{model}/1/model.py"] = _ENTRY_POINT.format(what="this model", step=step, cls=step.capitalize())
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


def _wiring(name: str | None) -> str:
    """The tensors between the steps start with an underscore."""
    routes = {
        "preprocessing": (tensors.ENSEMBLE_INPUTS, "", tensors.LLM_INPUTS, "_"),
        "llm": (tensors.LLM_INPUTS, "_", tensors.CHUNK, "_"),
        "postprocessing": (tensors.CHUNK, "_", tensors.ENSEMBLE_OUTPUTS, ""),
    }
    text = "ensemble_scheduling {\n"
    for step, (inputs, source, outputs, target) in routes.items():
        text += f'  step {{\n    model_name: "{model_name(step, name)}"\n    model_version: -1\n'
        for side, declared, prefix in (("input", inputs, source), ("output", outputs, target)):
            text += "".join(f'    {side}_map {{ key: "{tensor}" value: "{prefix}{tensor}" }}\n' for tensor in declared)
        text += "  }\n"
    return text + "}\n"
