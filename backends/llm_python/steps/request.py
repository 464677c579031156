"""Reads the options out of a request's tensors, row by row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_python.contract.errors import InvalidRequestError, quote
from llm_python.contract.limits import MAX_PARAMETER_BYTES, MAX_WORDS
from llm_python.contract.options import Options, parse_options, read_parameters, tensor_inputs

_OPTION_TENSORS = tensor_inputs()


def read_options(inputs: Mapping[str, NDArray[Any]], parameters: Mapping[str, Any], rows: int) -> list[Options]:
    """An option may stand in its own tensor, in `sampling_parameters`, or among the request's parameters."""
    texts = inputs["sampling_parameters"][:, 0] if "sampling_parameters" in inputs else [b""] * rows
    tensors = {name: array for name, array in inputs.items() if name in _OPTION_TENSORS}
    size = sum(map(len, texts))
    words = (cells for name, cells in tensors.items() if cells.dtype == object and name != "image")
    size += sum(len(word) + 1 for cells in words for word in cells.flat)
    if size > MAX_PARAMETER_BYTES:
        raise InvalidRequestError(
            f"sampling_parameters and the word lists are {size} bytes: the limit is {MAX_PARAMETER_BYTES}"
        )
    return [
        parse_options(
            [{name: _value(name, array[row]) for name, array in tensors.items()}, read_parameters(text), parameters]
        )
        for row, text in enumerate(texts)
    ]


def _value(name: str, cells: NDArray[Any]) -> Any:
    if len(cells) > MAX_WORDS:
        raise InvalidRequestError(f"{name} has {len(cells)} entries: the limit is {MAX_WORDS}")
    if name == "image":
        return list(filter(None, cells)) or None
    values = [read_cell(name, cell) for cell in cells]
    return values if _OPTION_TENSORS[name].is_list else values[0]


def read_cell(name: str, cell: Any) -> Any:
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise InvalidRequestError(f"{name} is {quote(cell)}: not valid UTF-8") from None
    return float(str(cell)) if isinstance(cell, np.float32) else cell.item()  # 0.8, not 0.800000011920929
