"""The ensemble through plain tritonclient, with none of Bulkhead's client in between."""

import json
import queue
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import tritonclient.grpc as grpc
from numpy.typing import NDArray
from tritonclient.utils import np_to_triton_dtype

from llm_python.contract.tensors import ENSEMBLE_INPUTS, LLM_INPUTS

Response = dict[str, NDArray[Any]]
_DTYPES = {"STRING": object, "INT32": np.int32, "FP32": np.float32, "BOOL": bool, "UINT64": np.uint64}


class RawError(Exception):
    pass


def tensor(name: str, value: Any) -> Any:
    """A lone value or a flat list is one row."""
    datatype, _ = (ENSEMBLE_INPUTS | LLM_INPUTS)[name]
    array = np.array(json.dumps(value) if isinstance(value, dict) else value, _DTYPES[datatype], ndmin=2)
    return grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def text_of(responses: list[Response]) -> str:
    return "".join(response["text_output"][0].decode() for response in responses)


class RawStream:
    """One gRPC stream, which carries any number of requests."""

    def __init__(self, url: str) -> None:
        self.arrived: queue.Queue[tuple[Any, Any]] = queue.Queue()
        self._client = grpc.InferenceServerClient(url)
        self._client.start_stream(lambda result, error: self.arrived.put((result, error)))

    def send(self, inputs: Mapping[str, Any], model: str = "ensemble", request_id: str = "") -> None:
        self.send_tensors([tensor(name, value) for name, value in inputs.items()], model, request_id)

    def send_tensors(self, tensors: list[Any], model: str, request_id: str = "") -> None:
        self._client.async_stream_infer(model, tensors, request_id=request_id, enable_empty_final_response=True)

    def responses(self) -> Iterator[Response]:
        """Up to the next final one."""
        while True:
            result, error = self.arrived.get(timeout=300)
            if error:
                raise RawError(error.message())
            message = result.get_response()
            if message.outputs:
                yield {output.name: result.as_numpy(output.name) for output in message.outputs}
            if message.parameters["triton_final_response"].bool_param:
                return

    def call(self, model: str = "ensemble", **inputs: Any) -> list[Response]:
        self.send(inputs, model)
        return list(self.responses())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.stop_stream(cancel_requests=True)
        self._client.close()
