"""The CPU kernels with faults, for `--kernels testbed.faulty_kernels`.

A prompt that holds one of the runs below sets its fault off. FAULTY_TRIAL, such as "Linear=crash,Norm=differ", spoils
whole ops. FAULTY_PAUSE slows each layer by that many seconds. While the file FAULTY_LOAD exists, loading crashes.
"""

import os
import signal
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bulkhead_kernels import cpu
from bulkhead_kernels.cpu import *  # noqa: F403
from bulkhead_kernels.ops import Batch
from testbed.poison import CRASH, HANG, NAN, SLOW

_PAUSE = float(os.environ.get("FAULTY_PAUSE", 0))


def _strike(fault: str) -> None:
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    while fault == "hang":
        time.sleep(1)


class Attention(cpu.Attention):  # type: ignore[no-redef]
    def __init__(self, *arguments: Any) -> None:
        if Path(os.environ.get("FAULTY_LOAD", "/nowhere")).exists():
            _strike("crash")
        super().__init__(*arguments)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        tokens = batch.tokens

        def rows_of(run: list[int]) -> Tensor:
            found = (tokens[:-2] == run[0]) & (tokens[1:-1] == run[0]) & (tokens[2:] == run[0])
            return (found & (batch.positions[2:] == batch.positions[:-2] + 2)).nonzero()

        for fault, run in (("crash", CRASH), ("hang", HANG)):
            if len(rows_of(run)):
                _strike(fault)
        qkv[rows_of(NAN)] = torch.nan
        time.sleep(1 if len(rows_of(SLOW)) else _PAUSE)
        return super().__call__(qkv, batch)


def _spoiled(op: Any, fault: str) -> Any:
    def run(*arguments: Any) -> Any:
        _strike(fault)
        return op(arguments[0] * 1.1, *arguments[1:])

    return run


for _op, _, _fault in (entry.partition("=") for entry in os.environ.get("FAULTY_TRIAL", "").split(",") if entry):
    globals()[_op] = _spoiled(globals()[_op], _fault)
