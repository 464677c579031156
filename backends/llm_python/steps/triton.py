"""Triton's requests and responses, in our own terms."""

import contextlib
import json
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from llm_python.contract.errors import BulkheadError, InvalidRequestError, SetupError
from llm_python.contract.events import announce
from llm_python.contract.settings import Settings, load_settings

Request = Any
Outputs = Mapping[str, NDArray[Any]]
_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


@contextlib.contextmanager
def starting(arguments: Mapping[str, str]) -> Iterator[Settings]:
    """Gives a step the settings, which all three read from the LLM's folder, and announces a failed start."""
    named = json.loads(arguments["model_config"]).get("parameters", {}).get("llm_model", {})
    folder = Path(arguments["model_repository"])
    file = (folder.parent / named["string_value"] if named else folder) / "1" / "model.json"
    try:
        yield load_settings(file)
    except SetupError as error:
        announce("error", str(error))
        raise pb_utils.TritonModelException(error.wire()) from None


def inputs_of(request: Request) -> dict[str, NDArray[Any]]:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def parameters_of(request: Request) -> dict[str, Any]:
    """Over HTTP, a key that names no input arrives as a parameter. Those that are Triton's own are left out."""
    try:
        given = json.loads(request.parameters())
    except ValueError:
        raise InvalidRequestError("a request parameter is not valid UTF-8") from None
    return {name: value for name, value in given.items() if not name.startswith("triton_")}


class Responder:
    """Sends one request's responses. Exactly one is final, and whatever would follow it is dropped."""

    def __init__(self, request: Request) -> None:
        self._sender = request.get_response_sender()

    @property
    def done(self) -> bool:
        return self._sender is None

    def is_cancelled(self) -> bool:
        return self.done or bool(self._sender.is_cancelled())

    def send(self, outputs: Outputs) -> None:
        if not self.done:
            self._sender.send(_response(outputs))

    def finish(self, responses: Sequence[Outputs] = (), error: str | None = None) -> None:
        for outputs in responses if error else responses[:-1]:
            self.send(outputs)
        if error:
            self._send_final(pb_utils.InferenceResponse(error=pb_utils.TritonError(error)))
        else:
            self._send_final(_response(responses[-1]) if responses else None)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Whatever goes wrong inside is this request's error, and no other's."""
        try:
            yield
        except BulkheadError as error:
            self.finish(error=error.wire())
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]  # not its message, which may quote the request
            announce("notice", f"a request failed with {type(error).__name__} at {where.filename}:{where.lineno}")
            with contextlib.suppress(Exception):
                self.finish(error=BulkheadError(f"{type(error).__name__}: {str(error)[:500]}").wire())

    def _send_final(self, response: Any) -> None:
        sender, self._sender = self._sender, None
        if sender:
            sender.send(response, _FINAL)


def _response(outputs: Outputs) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
