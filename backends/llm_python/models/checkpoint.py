"""A checkpoint's tensors, and an account of every one of them."""

import pickle
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llm_python.contract.errors import SetupError
from llm_python.models.architecture import Architecture

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_UNUSED_BY_QUANTIZED = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v", "kv") for what in ("scale", "zero_point")),
    *(".act_scale", ".activation_scale", ".weight_shape"),
)
"""Activations and the KV cache are not quantised here, so their scales are not needed."""

_VISION = ("vision_tower.", "multi_modal_projector.", "image_newline")
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")


class Checkpoint:
    """Names are given without the family's base. The files are mapped, so only what is used is read."""

    def __init__(self, model: Architecture) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._read: set[str] = set()
        unused = tuple(f".{name}" for name in (*model.family.buffers, "position_ids")) + (
            _UNUSED_BY_QUANTIZED if model.quantization else ()
        )
        for path in model.files:
            for stored, tensor in _open(path).items():
                name = (_WRAPPERS.sub("", stored) if model.wrapped else stored).removeprefix(model.family.base)
                blind = model.wrapped and not model.sees and name.startswith(_VISION)
                if not blind and not name.endswith(unused):
                    self._tensors[name.replace("vision_tower.vision_model.", "vision_tower.")] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_layer(self, name: str) -> bool:
        return any(f"{name}.{part}" in self for part in ("weight", "qweight", "weight_packed"))

    @property
    def share_read(self) -> float:
        return len(self._read) / len(self._tensors)

    def loaded_bytes(self, dtype: torch.dtype, quantize: str | None) -> int:
        """About what all ranks together will hold."""

        def width(name: str, tensor: Tensor) -> int:
            if tensor.dtype not in FLOATS or "scale" in name:
                return tensor.itemsize
            return 1 if quantize and re.match(r"\w+\.\d+\.", name) else dtype.itemsize

        return sum(tensor.numel() * width(name, tensor) for name, tensor in self._tensors.items())

    def dtype(self, setting: str) -> torch.dtype:
        """The dtype that the setting names; for `auto`, that of the largest tensor of floats."""
        if setting != "auto":
            return {str(dtype): dtype for dtype in FLOATS}[f"torch.{setting}"]
        stored = [tensor for tensor in self._tensors.values() if tensor.dtype in FLOATS]
        return max(stored, key=Tensor.numel).dtype if stored else torch.float32

    def shape(self, name: str) -> list[int]:
        if name not in self._tensors:
            raise SetupError(f"the checkpoint lacks the tensor {name}")
        return list(self._tensors[name].shape)

    def read(self, name: str, shape: Sequence[int | None], dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        """A view of the file. None in the shape allows any length."""
        stored, tensor = self.shape(name), self._tensors[name]
        fits = len(stored) == len(shape) and all(wanted in (None, n) for n, wanted in zip(stored, shape, strict=True))
        if not fits or tensor.dtype not in dtypes:
            found, *allowed = (str(dtype).removeprefix("torch.") for dtype in (tensor.dtype, *dtypes))
            raise SetupError(
                f"the tensor {name} is {found} {stored}, but should be {' or '.join(allowed)} {list(shape)}"
            )
        self._read.add(name)
        return tensor

    def skip_vision(self) -> None:
        """Only rank 0 reads those tensors."""
        self._read |= {name for name in self._tensors if name.startswith(_VISION)}

    def check_all_read(self) -> None:
        unread = sorted(self._tensors.keys() - self._read)
        if unread:
            raise SetupError(
                f"the checkpoint has {len(unread)} tensors that its config does not call for: {unread[:3]}"
            )


def _open(path: str) -> Mapping[str, Tensor]:
    try:
        if path.endswith(".safetensors"):
            file = safe_open(path, "pt")
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        # Files from before torch 1.6 are no archives, and cannot be mapped.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise SetupError(f"{path} is damaged, or holds more than tensors; code in a checkpoint is never run") from None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise SetupError(f"cannot read {path} ({error}); if it is cut short, fetch it again") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise SetupError(f"{path} should hold tensors by name, and nothing else")
    return {name: tensor.detach() for name, tensor in tensors.items()}
