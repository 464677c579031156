"""Reads slices of a checkpoint's tensors, and accounts for every one of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llm_python.contract.errors import SetupError
from llm_python.models.architecture import Architecture

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Checkpoint:
    """Names are given without the family's base. The files are mapped, so only what is sliced is read."""

    def __init__(self, model: Architecture) -> None:
        self._buffers = model.family.buffers
        self._slices: dict[str, Any] = {}
        self._read: set[str] = set()
        for path in model.files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {path} ({error}); if it is cut short, fetch it again") from None
            self._slices |= {name.removeprefix(model.family.base): file.get_slice(name) for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    @property
    def share_read(self) -> float:
        return len(self._read) / len(self._slices)

    @property
    def elements(self) -> int:
        weights = (part for name, part in self._slices.items() if not name.endswith(self._buffers))
        return sum(math.prod(part.get_shape()) for part in weights)

    def dtype(self, setting: str) -> torch.dtype:
        """The dtype that the setting names; for `auto`, that of the largest tensor."""
        if setting != "auto":
            return {str(dtype): dtype for dtype in _DTYPES.values()}[f"torch.{setting}"]
        stored = (part for part in self._slices.values() if part.get_dtype() in _DTYPES)
        largest = max(stored, key=lambda part: math.prod(part.get_shape()), default=None)
        return _DTYPES[largest.get_dtype()] if largest else torch.float32

    def read(self, name: str, shape: Sequence[int], spans: Sequence[range] = (), axis: int = 0) -> Tensor:
        """The tensor, or the given spans along one axis, joined. It may be a view of the file."""
        if name not in self._slices:
            raise SetupError(f"the checkpoint lacks the tensor {name}")
        part = self._slices[name]
        if part.get_shape() != list(shape) or part.get_dtype() not in _DTYPES:
            raise SetupError(
                f"the tensor {name} is {part.get_dtype()} {part.get_shape()}, but should be floats {list(shape)}"
            )
        self._read.add(name)
        whole = (slice(None),) * axis
        pieces: list[Tensor] = [part[(*whole, slice(s.start, s.stop))] for s in spans or [range(shape[axis])]]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)

    def check_all_read(self) -> None:
        unread = sorted(name for name in self._slices.keys() - self._read if not name.endswith(self._buffers))
        if unread:
            raise SetupError(
                f"the checkpoint has {len(unread)} tensors that its config does not call for: {unread[:3]}"
            )
