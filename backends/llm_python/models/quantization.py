"""What a checkpoint's config says of its quantisation. Which layers are quantised is seen from their tensors."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import msgspec

from llm_python.contract.errors import SetupError, quote

_METHODS = ("gptq", "awq", "fp8", "compressed-tensors")
_CONTAINERS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class Quantization(msgspec.Struct, frozen=True):
    method: Literal["gptq", "gptq_v2", "awq", "fp8", "compressed-tensors"]
    blocks: tuple[tuple[int, int], ...] = ()  # the outputs and inputs that may share a scale
    divides: bool = False  # codes are divided by their scales, as in GPTQModel's FP8


def read_quantization(config: Mapping[str, Any] | None) -> Quantization | None:
    if not config:
        return None
    method = _one_of("method", config.get("quant_method", "gptq" if "desc_act" in config else None), _METHODS)
    if method == "fp8":
        block = config.get("weight_block_size")
        return Quantization("fp8", (tuple(block),) if block else (), config.get("weight_scale_semantics") == "inverse")
    if method == "compressed-tensors":
        return _compressed_tensors(config)
    blocks = ((1, config.get("group_size") or -1),)
    if method == "awq":
        _one_of("AWQ bits", config.get("bits"), (4,))
        _one_of("AWQ version", config.get("version") or config.get("format") or "gemm", ("gemm",))
        return Quantization("awq", blocks)
    _one_of("GPTQ bits", config.get("bits"), (4, 8))
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    return Quantization(_one_of("GPTQ format", layout or "gptq", ("gptq", "gptq_v2")), blocks)


def _compressed_tensors(config: Mapping[str, Any]) -> Quantization:
    _one_of("sparsity format", (config.get("sparsity_config") or {}).get("format", "dense"), ("dense",))
    if config.get("transform_config"):
        raise SetupError("the checkpoint's quantisation rotates activations (transform_config), which is not supported")
    blocks = []
    for group in (config.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _one_of("format", group.get("format") or config.get("format"), _CONTAINERS)
            _one_of("type", f"{weights.get('type')}{weights.get('num_bits')}", ("int4", "int8", "float8"))
            height, width = weights.get("block_structure") or (1, weights.get("group_size") or -1)
            blocks.append((height, width))
    return Quantization("compressed-tensors", tuple(blocks))


def _one_of(name: str, value: Any, supported: Collection[object]) -> Any:
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        listed = ", ".join(map(str, supported))
        raise SetupError(f"the checkpoint's quantisation has {name} {quote(value)}: these are supported: {listed}")
    return value
