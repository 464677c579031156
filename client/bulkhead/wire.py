"""A request as the ensemble's tensors, and its responses as typed results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import msgspec
import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException

from llm_python.contract.errors import BulkheadError, InvalidRequestError, UnavailableError, from_wire, quote
from llm_python.contract.jobs import FinishReason
from llm_python.contract.options import Options, parse_options
from llm_python.contract.results import Details, TokenDetail

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]
"""Text, chat messages or token ids."""

_DETAILS = msgspec.json.Decoder(Details)


@dataclass(frozen=True)
class Generation:
    """A whole answer, or when streaming, what has been added to it. The counts are always of the whole."""

    text: str
    tokens: list[TokenDetail]
    finish_reason: FinishReason | None
    num_input_tokens: int
    num_output_tokens: int
    cached_tokens: int
    seed: int
    stop_string: str | None = None
    prompt_tokens: list[TokenDetail] = field(default_factory=list)
    index: int = 0
    others: "list[Generation]" = field(default_factory=list)  # from `generate`, the answers after the first

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def log_probs(self) -> list[float]:
        """Empty unless `return_log_probs` was set."""
        return [token.log_prob for token in self.tokens if token.log_prob is not None]


def text_tensor(name: str, text: str) -> InferInput:
    return InferInput(name, [1, 1], "BYTES").set_data_from_numpy(np.array([[text.encode()]], dtype=object))


def encode_request(prompt: Prompt, options: Mapping[str, Any], stream: bool) -> tuple[Options, list[InferInput]]:
    """Options are checked here as the server would, so that a mistake needs no round trip."""
    fixed: dict[str, Any] = {"stream": stream, "details": True}
    try:
        if not isinstance(prompt, str):
            fixed["prompt_format"] = "messages" if any(isinstance(item, Mapping) for item in prompt[:1]) else "ids"
            prompt = json.dumps(list(prompt), ensure_ascii=False)
        text_input = text_tensor("text_input", prompt)
    except (TypeError, ValueError, KeyError) as error:
        raise InvalidRequestError(f"the prompt is {quote(prompt)}: not text, messages or token ids ({error})") from None
    checked = parse_options([{"exclude_input_in_output": True, **options, "image": _read(options.get("image"))}, fixed])
    inputs = [text_input, text_tensor("sampling_parameters", checked.to_json())]
    if checked.image:
        images = np.array([checked.image], dtype=object)
        inputs.append(InferInput("image", list(images.shape), "BYTES").set_data_from_numpy(images))
    return checked, inputs


def _read(image: Any) -> Any:
    """Only a Path is read. A string, which may have come from someone else, is never taken for a file's name."""
    if isinstance(image, list | tuple):
        return [_read(each) for each in image]
    try:
        return image.read_bytes() if isinstance(image, Path) else image
    except OSError as error:
        raise InvalidRequestError(f"cannot read the image {image}: {error.strerror}") from None


def decode_response(result: Any) -> list[Generation]:
    """Each sequence's part of a response."""
    texts = result.as_numpy("text_output")
    if texts is None:
        return []
    indexes = result.as_numpy("sequence_index")
    parts = []
    for number, (text, d) in enumerate(zip(texts, map(_DETAILS.decode, result.as_numpy("details")), strict=True)):
        counts = (d.num_input_tokens, d.num_output_tokens, d.cached_tokens)
        index = 0 if indexes is None else int(indexes[number, 0])
        parts.append(
            Generation(text.decode(), d.tokens, d.finish_reason, *counts, d.seed, d.stop_string, d.prompt, index)
        )
    return parts


def whole(parts: Sequence[Generation]) -> Generation:
    """The result of a request that was not streamed."""
    parts[0].others.extend(parts[1:])
    return parts[0]


class TritonError(UnavailableError):
    """Triton's own, which does not say whether the server or the request is at fault."""


def typed_error(error: InferenceServerException | grpc.RpcError, url: str) -> BulkheadError:
    if isinstance(error, grpc.RpcError):
        return UnavailableError(f"no connection to {url}; is `bulkhead serve` running? ({error.details()})")
    return from_wire(error.message()) or TritonError(f"the server at {url} says: {error.message()}")
