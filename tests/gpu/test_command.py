"""The GPU command, at tiny shapes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.gpu.__main__ import plan
from benchmarks.gpu.stages import ROOT, Stage, run_together


def command(folder, *flags, **variables):
    arguments = [sys.executable, "-m", "benchmarks.gpu", folder, *flags]
    run = subprocess.run(arguments, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    return run, json.loads((folder / "results.json").read_text())


def test_it_measures_and_goes_on_past_a_failure_with_no_server_installed(tmp_path):
    for package in ("tritonclient", "pytriton", "fastapi", "grpc"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('the GPU command must not need this')")
    chosen = "weights 8B|speed 8B fp8|speed 1B|transformers 8B"
    run, results = command(tmp_path / "out", "--cpu", "--only", chosen, PYTHONPATH=str(tmp_path))
    assert [(name, result["status"]) for name, result in results.items()] == [
        ("machine", "passed"),
        ("weights 8B", "passed"),
        ("speed 1B plain", "failed"),  # its weights were not written
        ("speed 8B fp8", "passed"),
        ("transformers 8B", "passed"),
    ], (tmp_path / "out/log.txt").read_text()
    assert run.returncode == 1
    for name in ("speed 8B fp8", "transformers 8B"):
        single, batch = results[name]["figures"]
        assert min(single["tokens/s"], single["weights GB/s"], batch["tokens/s"]) > 0
        assert f"| {name} | batch |" in run.stdout
    assert "no GPU" in (tmp_path / "out/report.md").read_text()


def test_without_a_gpu_it_says_so_and_measures_nothing(tmp_path):
    run, results = command(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (run.returncode, list(results)) == (1, ["machine"])
    assert "sees no GPU" in run.stdout


def test_its_checks_name_every_file_of_tests_that_can_use_a_gpu(tmp_path):
    named = {Path(stage.module[1]).name for stage in plan(tmp_path, "cuda")[0][0] if stage.module[0] == "pytest"}
    files = {path.name for path in Path(__file__).parent.glob("test_*.py")}
    assert named == files - {"test_choice.py", "test_command.py", "test_compile.py"}


def test_a_stage_that_hangs_is_ended_and_one_with_no_time_left_is_not_begun():
    hanging = Stage("hanging", ["timeit", "import time; time.sleep(600)"])
    assert [run_together([hanging], seconds, os.environ)[0].status for seconds in (2, 0)] == [
        "timed out",
        "not run, for lack of time",
    ]
    assert not [child for child in psutil.Process().children() if "timeit" in child.cmdline()]
