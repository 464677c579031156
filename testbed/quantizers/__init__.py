"""Checkpoints that the real quantisers write, each with the weights that the tool itself reads back from it.

The two scripts beside this file run in the tools' own environments. For a scheme NAME they leave the checkpoint in the
folder NAME, and its float32 tensors in NAME.safetensors.
"""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from testbed.checkpoints import write_tiny
from testbed.tools import environment

_PACKAGES = {
    "llmcompressor": ["llmcompressor==0.15.*", "auto-round==0.16.*"],
    "gptqmodel": ["gptqmodel==7.6.*", "optimum"],
}
SCHEMES = {
    "llmcompressor": ("W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "fp8_blocks"),
    "gptqmodel": ("gptq8", "gptq4", "gptq_v2_mixed", "awq4", "fp8_rows"),
}


def write_source(folder: Path) -> Path:
    """A tiny Llama that is wide enough for groups. Its smaller weights make a layer amplify as in the others."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "initializer_range": 0.1}
    return write_tiny(folder / "source", "llama", "1GB", attention_bias=False, mlp_bias=False, **sizes)


def quantize(tool: str, source: Path, target: Path, schemes: Sequence[str]) -> None:
    python = environment(tool, ["torch==2.13.0", *_PACKAGES[tool]]) / "bin/python"
    command = [python, Path(__file__).with_name(f"with_{tool}.py"), source, target, *schemes]
    variables = os.environ | {"GPTQMODEL_CPU_WORKERS": "2", "CUDA_VISIBLE_DEVICES": "", "TORCH_COMPILE_DISABLE": "1"}
    run = subprocess.run([*map(str, command)], cwd=target, env=variables, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{tool} failed:\n{run.stdout[-2000:]}\n{run.stderr[-4000:]}")


def dequantized(checkpoint: Path) -> Path:
    """An ordinary model's folder, with the weights that the checkpoint's tool read back."""
    folder = shutil.copytree(checkpoint.with_name("source"), checkpoint.with_suffix(".dense"), dirs_exist_ok=True)
    shutil.copy(checkpoint.with_suffix(".safetensors"), folder / "model.safetensors")
    return folder
