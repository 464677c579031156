"""The server's settings, each declared once. model.json, the flags of `serve` and BULKHEAD_* all come from here."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from llm_python.contract.errors import SetupError, explain, quote

FORMAT_VERSION = 1
ALIASES = {"tensor_parallel_size": "num_shard"}
LAUNCHER_SETTINGS = (
    *("hostname", "port", "api_key", "cors_allow_origin", "payload_limit", "json_output"),
    *("http_port", "grpc_port", "metrics_port"),
)
"""These belong to `serve` and the gateway. A model repository has no use for them."""
_PREFIX = "BULKHEAD_"

Port = Annotated[int, Field(ge=1, le=65535)]
_COMMAS = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
GpuIds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], _COMMAS]
Origins = Annotated[tuple[Annotated[str, Field(pattern=r"^(\*|[a-z-]+://[^/,\s]+)$")], ...], _COMMAS]


def _setting(default: Any, description: str, **rules: Any) -> Any:
    return Field(default, description=description, **rules)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    model_id: str = _setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A name on the hub, or a folder.", min_length=1)
    revision: str | None = _setting(None, "A branch, tag or commit on the hub.")
    served_model_name: str | None = _setting(None, "The name that the server reports. By default the model id.")
    chat_template: str | None = _setting(None, "A Jinja file that replaces the model's chat template.")
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "`auto` is `cuda` if the machine has an NVIDIA GPU.")
    gpu_ids: GpuIds = _setting(
        (), "The cards to use, such as 0,2, one for each rank, replica by replica. By default the first ones."
    )
    num_shard: PositiveInt | None = _setting(None, "Tensor-parallel ranks. By default one, or as the GPU ids allow.")
    replicas: PositiveInt = _setting(1, "Groups of ranks, each with the whole model and a KV pool of its own.")
    ray_address: str | None = _setting(None, "Run the workers on this Ray cluster, of which this machine is a node.")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = _setting(
        "auto", "The weights' precision. `auto` is the checkpoint's own."
    )
    quantize: Literal["int8", "fp8"] | None = _setting(
        None, "Round an ordinary checkpoint's matrices to 8 bits at load. A quantised checkpoint needs no setting."
    )
    max_input_tokens: PositiveInt | None = _setting(None, "Longest prompt. By default one less than the next.")
    max_total_tokens: int | None = _setting(
        None, "Longest prompt plus output. By default the model's context, or the KV pool if that is less.", ge=2
    )
    max_batch_prefill_tokens: PositiveInt | None = _setting(
        None, "Tokens computed in one step. By default 512 on a CPU and 8192 on a GPU."
    )
    max_batch_total_tokens: int | None = _setting(
        None, "Tokens in the KV pool. By default 1 GiB or one whole context on a CPU, and what is free on a GPU.", ge=32
    )
    max_concurrent_requests: PositiveInt = _setting(1024, "Open sequences, running or waiting. More are refused.")
    cuda_memory_fraction: float = _setting(0.9, "The share of each card's memory to use.", gt=0, le=1)
    no_prefix_caching: bool = _setting(False, "Compute every prompt in full.")
    speculate: int = _setting(31, "Most draft tokens for a sequence in one step. 0 turns drafts off.", ge=0, le=64)
    deterministic: bool = _setting(False, "Bit-identical answers under any load, also on a GPU, or no start.")
    disable_custom_kernels: bool = _setting(False, "Run the plain torch ops.")
    kernels: str | None = _setting(None, "The Python module that supplies the ops. By default the device's own.")
    step_timeout: float = _setting(60.0, "Seconds in one layer, after which a worker counts as stuck.", gt=0, le=86400)
    otlp_endpoint: str | None = _setting(None, "Send spans to this OpenTelemetry collector, over gRPC.")
    otlp_service_name: str = _setting("bulkhead", "The service that the spans belong to.")
    json_output: bool = _setting(False, "Write the log of `serve` as one JSON object a line.")
    hostname: str = _setting("127.0.0.1", "The address that the gateway listens on.")
    port: Port = _setting(3000, "The gateway's port.")
    api_key: str | None = _setting(None, "The bearer token that the gateway asks for, but at /health.", min_length=1)
    cors_allow_origin: Origins = _setting((), "Origins that may call the gateway from a browser, or *.")
    payload_limit: PositiveInt = _setting(64 * 2**20, "The largest body that the gateway takes, in bytes.")
    http_port: Port = _setting(8000, "Triton's HTTP port.")
    grpc_port: Port = _setting(8001, "Triton's gRPC port.")
    metrics_port: Port = _setting(8002, "Triton's metrics port.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gpu_ids and not len(set(self.gpu_ids)) == len(self.gpu_ids) == self.workers:
            raise ValueError(
                f"gpu_ids is {list(self.gpu_ids)}: {self.workers} ranks need {self.workers} different cards"
            )
        if self.gpu_ids and self.ray_address:
            raise ValueError("gpu_ids is set, but with ray_address it is Ray that picks the cards")
        if self.gpu_ids and self.device == "cpu":
            raise ValueError("gpu_ids is set, but device is cpu")
        if self.kernels and self.disable_custom_kernels:
            raise ValueError("kernels and disable_custom_kernels exclude each other")
        total, pool = self.max_total_tokens, self.max_batch_total_tokens
        if total and pool and total > pool:
            raise ValueError(f"max_total_tokens is {total}: the limit is {pool} (max_batch_total_tokens)")
        return self

    @property
    def ranks(self) -> int:
        return self.num_shard or len(self.gpu_ids) // self.replicas or 1

    @property
    def workers(self) -> int:
        return self.ranks * self.replicas

    def to_file(self) -> str:
        """model.json: the model, and whatever else the backend needs that differs from the defaults."""
        values = self.model_dump(mode="json", exclude_defaults=True, exclude=set(LAUNCHER_SETTINGS))
        return json.dumps({"format_version": FORMAT_VERSION, "model_id": self.model_id, **values}, indent=2) + "\n"


def variable(name: str) -> str:
    return _PREFIX + name.upper()


VARIABLES = {variable(name): name for name in (*Settings.model_fields, *ALIASES)}


def load_settings(file: Path | None = None, flags: Mapping[str, Any] | None = None) -> Settings:
    """Flags override variables, which override the file."""
    # For a service named bulkhead, Kubernetes injects BULKHEAD_PORT=tcp://... and others that name no setting.
    given = {name: os.environ.get(key) for key, name in VARIABLES.items()}
    variables = {name: value for name, value in given.items() if value and not value.startswith("tcp://")}
    merged: dict[str, Any] = {}
    for layer in (_read(file) if file else {}, variables, flags or {}):
        merged |= {ALIASES.get(name, name): value for name, value in layer.items()}
    try:
        return Settings.model_validate(merged)
    except ValidationError as error:
        raise SetupError(explain(error, "setting") + (f" (settings are in {file})" if file else "")) from None


def _read(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {file}: {error}") from None
    if not isinstance(values, dict):
        raise SetupError(f"{file} should hold a JSON object, not {quote(values)}")
    if misplaced := [name for name in values if name in LAUNCHER_SETTINGS]:
        raise SetupError(f"{file} sets {misplaced[0]}, which has no effect there; it is a flag of `bulkhead serve`")
    version = values.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise SetupError(f"{file} has format_version {quote(version)}: this release reads {FORMAT_VERSION}")
    return values


def cache_folder(name: str) -> Path:
    """Where Bulkhead keeps what it can make again: model records, compiled kernels, passed checks."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("BULKHEAD_CACHE") or Path(home, "bulkhead"), name).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"cannot write to {folder} ({error.strerror}); set BULKHEAD_CACHE to a writable folder"
        ) from None
    return folder
