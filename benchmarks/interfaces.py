"""Each feature through each interface, in milliseconds. The model is a tiny LLaVA, so the time is the server's own."""

import dataclasses
import json
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient import grpc

from testbed.checkpoints import prose, tiny_config
from testbed.llava import data_url, picture, saved, write_llava
from testbed.raw import RawStream
from testbed.server import BULKHEAD, Server, http

_RUNS = 5
_SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 200}


@dataclasses.dataclass(frozen=True)
class Ask:
    prompt: str = "The licensor grants"
    tokens: int = 1
    stream: bool = False
    top: int = 0
    schema: dict[str, Any] | None = None
    image: str | None = None  # a data URL

    def options(self) -> dict[str, Any]:
        extra = {"top_logprobs": self.top, "json_schema": self.schema, "image": self.image and [self.image]}
        return {"max_tokens": self.tokens, **_given(extra)}

    def tensors(self) -> dict[str, Any]:
        options = self.options()
        image = {"image": options.pop("image")} if self.image else {}
        return {"text_input": self.prompt, "stream": self.stream, "sampling_parameters": json.dumps(options), **image}


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _post(url: str, body: dict[str, Any]) -> str:
    status, text = http(urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"}))
    if status != 200 or '"error"' in text:
        raise RuntimeError(f"{url}: {status} {text[-300:]}")
    return text


@dataclasses.dataclass(frozen=True)
class Interfaces:
    """A method returns None if its interface lacks the feature."""

    server: Server
    raw: RawStream
    folder: Path

    def grpc(self, ask: Ask) -> object:
        return self.raw.call(**ask.tensors())

    def client(self, ask: Ask) -> object:
        if ask.stream:
            return list(self.server.client.stream(ask.prompt, **ask.options()))
        return self.server.client.generate(ask.prompt, **ask.options())

    def triton_http(self, ask: Ask) -> object:
        return _post(f"{self.server.http}/v2/models/ensemble/generate{'_stream' * ask.stream}", ask.tensors())

    def completions(self, ask: Ask) -> object:
        body = {"prompt": ask.prompt, **self._openai(ask), **_given({"logprobs": ask.top})}
        return None if ask.image else _post(f"{self.server.gateway}/v1/completions", body)

    def chat(self, ask: Ask) -> object:
        images = [{"type": "image_url", "image_url": {"url": ask.image}}] if ask.image else []
        messages = [{"role": "user", "content": [*images, {"type": "text", "text": ask.prompt}]}]
        body = {"messages": messages, **self._openai(ask), **_given({"logprobs": ask.top > 0, "top_logprobs": ask.top})}
        return _post(f"{self.server.gateway}/v1/chat/completions", body | {"ignore_eos": not ask.schema})

    def tgi(self, ask: Ask) -> object:
        grammar = ask.schema and {"type": "json", "value": ask.schema}
        parameters = {"max_new_tokens": ask.tokens, "top_n_tokens": ask.top, "details": ask.top > 0, "grammar": grammar}
        body = {"inputs": f"![]({ask.image})" * bool(ask.image) + ask.prompt, "parameters": _given(parameters)}
        return _post(f"{self.server.gateway}/generate{'_stream' * ask.stream}", body)

    def sglang(self, ask: Ask) -> object:
        schema = _given({"json_schema": ask.schema and json.dumps(ask.schema)})
        body = {"text": ask.prompt, "sampling_params": {"max_new_tokens": ask.tokens, "temperature": 0, **schema}}
        extra = {"stream": ask.stream, "return_logprob": ask.top > 0, "top_logprobs_num": ask.top}
        return _post(f"{self.server.gateway}/generate", body | _given(extra | {"image_data": ask.image}))

    def fastertransformer(self, ask: Ask) -> object:
        if ask.top or ask.schema or ask.image or ask.stream:
            return None
        values = {"INPUT_0": ask.prompt, "INPUT_1": ask.tokens, "INPUT_2": "", "INPUT_3": ""}
        inputs = []
        for name, value in values.items():
            datatype, dtype = ("BYTES", object) if isinstance(value, str) else ("UINT32", np.uint32)
            inputs.append(grpc.InferInput(name, [1, 1], datatype).set_data_from_numpy(np.array([[value]], dtype)))
        self.raw.send_tensors(inputs, "fastertransformer_ensemble")
        return list(self.raw.responses())

    def command(self, ask: Ask) -> object:
        options = ask.options()
        image = [f"--image={self.folder / 'photo.jpg'}"] if options.pop("image", None) else []
        flags = [f"--url={self.server.url}", f"--parameters={json.dumps(options)}", *image]
        return subprocess.check_output([*BULKHEAD, "generate", "-", *flags], input=ask.prompt.encode())

    def _openai(self, ask: Ask) -> dict[str, Any]:
        return {"max_tokens": ask.tokens, "temperature": 0, **_given({"stream": ask.stream, "json_schema": ask.schema})}


def _milliseconds(interfaces: Interfaces, name: str, ask: Ask) -> str:
    call, times = getattr(interfaces, name), []
    if call(ask) is None:  # this also puts the prompt in the cache
        return ""
    for _ in range(_RUNS):
        began = time.perf_counter()
        call(ask)
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times) * 1000:.0f}"


def main() -> None:
    photo = saved(picture(400, 300).resize((4000, 3000)), "JPEG")
    asks = {
        "one token": Ask(),
        "a cached prompt of 20 kB": Ask((prose() * 2)[:20000]),
        "1,000 tokens": Ask(tokens=1000),
        "the same, streamed": Ask(tokens=1000, stream=True),
        "and with 5 alternatives": Ask(tokens=1000, stream=True, top=5),
        "200 tokens under a schema": Ask(tokens=200, schema=_SCHEMA),
        "a photo of 12 megapixels": Ask(image=data_url(photo)),
    }
    names = [name for name in vars(Interfaces) if not name.startswith("_")]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "photo.jpg").write_bytes(photo)
        model = write_llava(folder / "model", "llava", tiny_config("llama", max_position_embeddings=16384))
        with Server("--model-id", model, "--speculate=0") as server, RawStream(server.url) as raw:
            if server.client.generate(Ask.prompt, max_tokens=1000).num_output_tokens < 1000:
                raise RuntimeError("the model ends its answer early, and not every interface can ignore that")
            server.settle()
            interfaces = Interfaces(server, raw, folder)
            print("| |", *(f"{name} |" for name in names))
            for title, ask in asks.items():
                print(f"| {title} |", *(f"{_milliseconds(interfaces, name, ask)} |" for name in names), flush=True)


if __name__ == "__main__":
    main()
