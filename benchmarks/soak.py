"""Good, bad and cancelled requests on a tiny model: each must end exactly once, and the server must not grow."""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import grpc
import psutil
from tritonclient.grpc import _utils, service_pb2_grpc

from testbed.bad_requests import malformed
from testbed.checkpoints import write_tiny
from testbed.raw import tensor
from testbed.server import Server

_WAVE, _CANCELLED = 180, 20
_ROLES = {
    "bulkhead serve": "gateway",
    "preprocessing_": "preprocessing",
    "postprocessing_": "postprocessing",
    "llm_0": "llm",
    "llm_python.worker": "worker",
    "--http-port": "tritonserver",
}
_BAD = [inputs for inputs, _ in malformed().values()]


def _good(chance: random.Random) -> dict[str, Any]:
    extras: list[dict[str, Any]] = [{}, {"stop": ["e"]}, {"top_logprobs": 3}, {"num_return_sequences": 2}]
    options = {"max_tokens": chance.randrange(1, 20), "temperature": chance.random(), "stream": chance.random() < 0.5}
    if chance.random() < 0.2:
        return {
            "text_input": '[{"role": "user", "content": "Hi"}]',
            "sampling_parameters": options | {"prompt_format": "messages"},
        }
    return {
        "text_input": f"{chance.random()} " * chance.randrange(1, 6),
        "sampling_parameters": options | chance.choice(extras),
    }


def _message(inputs: dict[str, Any], number: int) -> Any:
    tensors = [tensor(name, value) for name, value in inputs.items()]
    message = _utils._get_inference_request("ensemble", tensors, "", str(number), None, 0, False, False, 0, None, None)
    message.parameters["triton_enable_empty_final_response"].bool_param = True
    return message


def _wave(stub: Any, chance: random.Random) -> None:
    """On the raw gRPC stream, where an error carries its request's id. It is read until the server closes it."""
    endless = {"text_input": "Go on", "max_tokens": 2000, "ignore_eos": True}
    doomed = stub.ModelStreamInfer(_message(endless | {"stream": i % 2 == 0}, i) for i in range(_CANCELLED))
    if chance.random() < 0.5:
        next(doomed)
    is_bad = [chance.random() < 0.25 for _ in range(_WAVE)]
    messages = [_message(chance.choice(_BAD) if bad else _good(chance), i) for i, bad in enumerate(is_bad)]
    ends: Counter[tuple[int, bool]] = Counter()
    for response in stub.ModelStreamInfer(iter(messages), timeout=300):
        doomed.cancel()
        if response.error_message or response.infer_response.parameters["triton_final_response"].bool_param:
            ends[int(response.infer_response.id), bool(response.error_message)] += 1
    if ends != Counter(enumerate(is_bad)):
        raise RuntimeError(
            f"wrong ends: {ends - Counter(enumerate(is_bad))}; missing: {Counter(enumerate(is_bad)) - ends}"
        )


def _role(process: psutil.Process) -> str:
    command = " ".join(process.cmdline())
    return next((role for word, role in _ROLES.items() if word in command), "other")


def _size(server: Server) -> str:
    server.wait_idle()
    processes = server.processes()
    # Not USS, which counts a library's pages whenever no other program happens to map them.
    memory = [(info.rss - info.shared) / 1e6 for info in map(psutil.Process.memory_info, processes)]
    each = ", ".join(f"{_role(process)} {size:.0f}" for process, size in zip(processes, memory, strict=True))
    regions = sum(path.stat().st_size for path in server.shared_memory() if path.exists())
    descriptors = sum(process.num_fds() for process in processes)
    return f"{sum(memory):.0f} MB anonymous ({each}), {descriptors} descriptors, {regions / 1e6:.0f} MB of /dev/shm"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=60_000)
    waves, chance = parser.parse_args().requests // (_WAVE + _CANCELLED), random.Random(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("--model-id", write_tiny(Path(folder), "llama"), "--max-batch-total-tokens=16384") as server,
        grpc.insecure_channel(server.url) as channel,
    ):
        for done in range(1, waves + 1):
            _wave(service_pb2_grpc.GRPCInferenceServiceStub(channel), chance)
            if done % max(waves // 6, 1) == 0:
                print(f"after {done * (_WAVE + _CANCELLED)} requests: {_size(server)}", flush=True)
        if server.metric("restarts_total") or "restarting" in server.log:
            raise RuntimeError(f"there were restarts:\n{server.log}")
    print("Every request that was not cancelled ended exactly once, with no restart.")


if __name__ == "__main__":
    main()
