"""Asks transformers what a model's folder means, and writes the answer down as the model's record."""

from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from llm_python.contract.errors import SetupError, quote
from llm_python.models import architecture
from llm_python.models.architecture import Architecture, LayerKind, Rope
from llm_python.models.families import FAMILIES, WRAPPERS, Switch, check_supported
from llm_python.models.hub import quantization_of, read_json
from llm_python.models.quantization import Quantization
from llm_python.text.record import RECORD_FILE, TOKENIZER_FILE, Record

_ACTIVATIONS: dict[str, Any] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
_UNSUPPORTED_SWITCHES = ("apply_residual_connection_post_layernorm", "use_bidirectional_attention")


def write_record(folder: Path, weights: list[Path], target: Path) -> None:
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:
        raise SetupError(f"transformers cannot read the config and tokenizer in {folder}: {error}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SetupError(f"{folder} has no tokenizer; copy tokenizer.json and tokenizer_config.json into it")
    backend.no_truncation()
    backend.no_padding()
    backend.save(str(target / TOKENIZER_FILE), pretty=False)

    shape = describe(config, [str(path) for path in weights], quantization_of(folder))
    vocabulary = min(shape.embedding_rows, max(tokenizer.get_vocab().values()) + 1)
    template, images = tokenizer.chat_template, None
    if shape.sees:
        from llm_python.models.vision import describe_vision  # it takes seconds to import

        images = describe_vision(folder, config, tokenizer, target)
        if (folder / "chat_template.json").exists():  # the processor's; the tokenizer's knows no images
            template = read_json(folder / "chat_template.json").get("chat_template")
    saved = folder / "generation_config.json"
    recommended = read_json(saved) if saved.exists() else {}
    record = Record(
        revision=folder.name if folder.parent.name == "snapshots" else None,
        vocabulary=vocabulary,
        context=shape.positions,
        eos_ids=tuple(sorted(token for token in _eos_ids(recommended, config, tokenizer) if token < vocabulary)),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens=tokenizer.special_tokens_map,
        sampling={name: value for name in _SAMPLING if (value := recommended.get(name)) is not None},
        images=images,
    )
    (target / architecture.FILE).write_bytes(msgspec.json.encode(shape))
    (target / RECORD_FILE).write_bytes(msgspec.json.encode(record))


def describe(whole: Any, files: list[str], quantization: Quantization | None = None) -> Architecture:
    config = whole.get_text_config()
    check_supported(config.model_type)
    family = FAMILIES[config.model_type]
    for name, value in family.assumed.items():
        setattr(config, name, getattr(config, name, value))
    for name in _UNSUPPORTED_SWITCHES:
        if getattr(config, name, False):
            raise SetupError(f"the model's config sets {name}, which is not supported")
    activation = getattr(config, family.activation)
    if activation not in _ACTIVATIONS:
        raise SetupError(f"the activation {quote(activation)} is not supported; these are: {', '.join(_ACTIVATIONS)}")

    def switch(value: Switch) -> bool:
        return bool(getattr(config, value)) if isinstance(value, str) else value

    def cap(name: str | None) -> float:
        return float(getattr(config, name) or 0) if name else 0.0

    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    no_rope = (Rope(), config.max_position_embeddings)
    ropes = {
        kind: no_rope if family.positions or family.alibi else _rope(config, head_size, kind) for kind in set(kinds)
    }
    scale = getattr(config, "query_pre_attn_scalar", head_size) ** -0.5
    scale = scale if getattr(config, "scale_attn_weights", True) else 1.0
    return Architecture(
        model_type=config.model_type,
        files=files,
        embedding_rows=config.vocab_size,
        positions=min(positions for _, positions in ropes.values()),
        hidden_size=config.hidden_size,
        mlp_size=getattr(config, family.mlp_size) or 4 * config.hidden_size,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=head_size,
        layers=[
            LayerKind(
                scale=scale / (number + 1) if getattr(config, "scale_attn_by_inverse_layer_idx", False) else scale,
                window=config.sliding_window if family.windowed and kind == "sliding_attention" else None,
                rope=ropes[kind][0],
            )
            for number, kind in enumerate(kinds)
        ],
        activation=_ACTIVATIONS[activation],
        eps=getattr(config, family.eps),
        qkv_bias=switch(family.qkv_bias),
        out_bias=switch(family.out_bias),
        mlp_bias=switch(family.mlp_bias),
        parallel=switch(family.parallel),
        tied=whole.tie_word_embeddings,
        attention_cap=cap(family.attention_cap),
        logit_cap=cap(family.logit_cap),
        quantization=quantization,
        wrapped=whole.model_type in WRAPPERS,
        sees=WRAPPERS.get(whole.model_type, False),
    )


def _rope(config: Any, head_size: int, layer_type: str) -> tuple[Rope, int]:
    """The rotation, and how many positions it holds for.

    Past that, `dynamic` and `longrope` change their frequencies with the sequence's length, which cached keys cannot.
    """
    parameters, positions = config.rope_parameters, config.max_position_embeddings
    by_layer = {"layer_type": layer_type} if layer_type in parameters else {}
    parameters = parameters.get(layer_type, parameters)
    kind = parameters["rope_type"]
    if kind not in _ROPE_TYPES:
        raise SetupError(f"the RoPE type {quote(kind)} is not supported; these are: {', '.join(_ROPE_TYPES)}")
    if kind == "default":
        rotated = getattr(config, "rotary_dim", None) or int(head_size * parameters.get("partial_rotary_factor", 1.0))
        frequencies, amplitude = 1 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated), 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, **by_layer)
    if kind == "yarn":
        positions = max(
            positions, int((parameters.get("factor") or 1) * parameters["original_max_position_embeddings"])
        )
    if kind == "longrope":
        positions = parameters["original_max_position_embeddings"]
    return Rope(tuple(frequencies.tolist()), amplitude), positions


def _eos_ids(generation: dict[str, Any], config: Any, tokenizer: Any) -> set[int]:
    """Chat models often name the end of a turn in only one of these places."""
    named = [getattr(source, "eos_token_id", None) for source in (config, config.get_text_config(), tokenizer)]
    named.append(generation.get("eos_token_id"))
    return {token for ids in named if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}
