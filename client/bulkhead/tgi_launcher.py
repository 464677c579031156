"""text-generation-inference's launcher flags and variables: each works as it did, or is refused with what to do."""

import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from llm_python.contract import limits
from llm_python.contract.errors import SetupError, quote
from llm_python.contract.settings import ALIASES, Settings, variable

SHARED = (
    "model_id",
    "revision",
    "num_shard",
    "quantize",
    "speculate",
    "dtype",
    "max_concurrent_requests",
    "max_input_tokens",
    "max_total_tokens",
    "max_batch_prefill_tokens",
    "max_batch_total_tokens",
    "port",
    "disable_custom_kernels",
    "cuda_memory_fraction",
    "cors_allow_origin",
    "api_key",
    "payload_limit",
    "json_output",
    "otlp_endpoint",
    "otlp_service_name",
)
"""Settings under TGI's names, whose bare variables count too. HOSTNAME does not: every container has one."""

_RENAMED = {"max_input_length": "max_input_tokens", "prometheus_port": "metrics_port"}
_CACHES = ("weights_cache_override", "huggingface_hub_cache")
_PLACEMENT = ("num_shard", "tensor_parallel_size", "gpu_ids", "replicas", "ray_address", "device")
_TRITON_PORTS = ("http_port", "grpc_port", "metrics_port")
_QUANTIZERS = {"eetq": "int8", "bitsandbytes": "int8"} | dict.fromkeys(("awq", "gptq", "compressed-tensors"))

_SCHEDULED = "remove it, for prompts join running requests at every step; --max-batch-prefill-tokens sets a step's size"
_PRIVATE = "remove it, for ranks meet in a private folder under TMPDIR"
REFUSED = {
    "validation_workers": "remove it, for the children that tokenise need no setting",
    "kv_cache_dtype": "the cache has the model's dtype; --max-batch-total-tokens sets its size",
    "trust_remote_code": "remove it, for no code from a model's folder is ever run",
    "max_best_of": f"remove it, for the limit is {limits.MAX_SEQUENCES}",
    "max_stop_sequences": f"remove it, for the limit is {limits.MAX_WORDS}",
    "max_top_n_tokens": f"remove it, for the limit is {limits.MAX_ALTERNATIVES}",
    "max_client_batch_size": f"remove it, for the limit is {limits.MAX_ROWS}",
    "waiting_served_ratio": _SCHEDULED,
    "max_waiting_tokens": _SCHEDULED,
    "max_batch_size": "use --max-concurrent-requests or --max-batch-total-tokens",
    "cuda_graphs": "remove it, for graphs are chosen at the start; --disable-custom-kernels runs without them",
    **dict.fromkeys(("shard_uds_path", "master_addr", "master_port"), _PRIVATE),
    **dict.fromkeys(("rope_scaling", "rope_factor"), "set rope_scaling in the model's config.json"),
    **dict.fromkeys(("watermark_gamma", "watermark_delta"), "remove it, for gamma is 0.5 and delta is 2"),
    **dict.fromkeys(("ngrok", "ngrok_authtoken", "ngrok_edge"), "run ngrok's own agent in front of --port"),
    "tokenizer_config_path": "put the template in a file of its own, and use --chat-template",
    "disable_grammar_support": "remove it, for grammars cost nothing until a request has one",
    "env": "use `bulkhead doctor`",
    "lora_adapters": "merge the adapter into the model, and name the result with --model-id",
    "graceful_termination_timeout": "remove it, for open requests end before the server does, up to a second signal",
}
_OTHERS = (*_RENAMED, *_CACHES, *REFUSED, "sharded", "usage_stats", "enable_prefill_logprobs")
_SWITCHES = ("trust_remote_code", "ngrok", "disable_grammar_support", "env", "enable_prefill_logprobs")
_FOREIGN_VARIABLES = ("env", "master_addr", "master_port")  # shells and cluster schedulers set these for themselves

FLAGS = {name: name in _SWITCHES for name in _OTHERS}
"""Those that are no setting, and whether each is a switch."""
SHORT_FLAGS = {"port": "-p", "env": "-e", "graceful_termination_timeout": "-g"}


def translate(flags: Mapping[str, Any], environment: MutableMapping[str, str] = os.environ) -> dict[str, Any]:
    """The settings that the flags and TGI's variables come to. A cache folder goes into the environment."""
    given: dict[str, Any] = {}
    for name in (*_OTHERS, *SHARED, "prefix_caching"):
        value, setting = environment.get(name.upper()), _RENAMED.get(name, name)
        spellings = (setting, *(alias for alias in ALIASES if ALIASES[alias] == setting))
        ours = "".join(environment.get(variable(spelling), "") for spelling in spellings)
        unset = not value or name in _FOREIGN_VARIABLES or (name in _SWITCHES and value.lower() in ("false", "0"))
        if not unset and (not ours or ours.startswith("tcp://")) and not str(value).startswith("tcp://"):
            given[setting] = value
    given |= {_RENAMED.get(name, name): value for name, value in flags.items()}

    if refused := [name for name in given if name in REFUSED]:
        spelt = {name: f"--{name.replace('_', '-')}" if name in flags else name.upper() for name in refused}
        raise SetupError("\n".join(f"TGI's {spelt[name]} has no counterpart: {REFUSED[name]}" for name in refused))
    for name in reversed(_CACHES):
        folder = given.pop(name, None)
        if folder and (name in flags or name == _CACHES[0]):  # the hub's library reads the other variable itself
            environment["HF_HUB_CACHE"] = folder
    given.pop("enable_prefill_logprobs", None)  # they always are
    if (stats := given.pop("usage_stats", "off")) != "off":
        raise SetupError(f"usage_stats is {quote(stats)}: none are ever sent, so only 'off' is accepted")
    if given.pop("prefix_caching", "").lower() in ("0", "false"):
        given["no_prefix_caching"] = True
    if given.get("quantize") in _QUANTIZERS:  # a quantised checkpoint is known by its config
        given["quantize"] = _QUANTIZERS[given["quantize"]]
    for name in _TRITON_PORTS:  # TGI had no use for them, so its own port is often one of them
        usual = Settings.model_fields[name].default
        if given.get("port") == str(usual) and not environment.get(variable(name)):
            given.setdefault(name, str(usual + 10))
    sharded = given.pop("sharded", None)
    if sharded not in (None, "true") and (sharded != "false" or given.get("num_shard", "1") != "1"):
        raise SetupError(f"sharded is {quote(sharded)}: it should be true, or false with one shard")
    if sharded == "true" and not any(name in given or environment.get(variable(name)) for name in _PLACEMENT):
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        cards = list(Path("/dev").glob("nvidia[0-9]*")) if visible is None else visible.split(",")
        given["num_shard"] = len(cards) or 1
    return given
