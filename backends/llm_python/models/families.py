"""The supported architectures, as data: where a checkpoint keeps each tensor, and where its config keeps each number.

The defaults are Llama's. A switch is either fixed, or the name of the config's attribute that holds it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from llm_python.contract.errors import SetupError, quote

Switch = bool | str


@dataclass(frozen=True)
class Family:
    # Names of tensors. All but the head's may or may not start with `base`.
    base: str = "model."
    embedding: str = "embed_tokens"
    embedding_norm: str | None = None
    positions: str | None = None  # learned positions, in place of RoPE
    final_norm: str = "norm"
    head: str = "lm_head"
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()
    out: str = "self_attn.o_proj"
    attention_post_norm: str | None = None  # of the output, before it joins the residual
    mlp_norm: str | None = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # if gated and fused, the gate comes first
    down: str = "mlp.down_proj"
    mlp_post_norm: str | None = None
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # saved by old versions of transformers; not weights

    # How they are laid out. A fused qkv holds all q, all k, all v ("stacked"), or q, k, v by KV head ("per_head").
    fused_qkv: Literal["stacked", "per_head"] = "stacked"
    transposed: bool = False  # layers' matrices are [in, out]
    gated: bool = True
    layer_norm: bool = False  # with a mean and a bias, not RMS
    norms_add_one: bool = False  # to their weights
    scaled_embedding: bool = False  # by the square root of its width
    interleaved_rope: bool = False  # rotates neighbours, not the two halves
    alibi: bool = False  # in place of RoPE
    head_bias: bool = False
    qkv_bias: Switch = "attention_bias"
    out_bias: Switch = "attention_bias"
    mlp_bias: Switch = "mlp_bias"
    parallel: Switch = False  # attention and MLP read the same residual
    windowed: bool = False  # whether the config's sliding_window applies

    # Attributes of the config.
    eps: str = "rms_norm_eps"
    activation: str = "hidden_act"
    mlp_size: str = "intermediate_size"
    attention_cap: str | None = None
    logit_cap: str | None = None
    assumed: Mapping[str, object] = field(default_factory=dict)  # values of attributes that the config lacks


_GPT2 = Family(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    buffers=("attn.bias", "attn.masked_bias"),
    transposed=True,
    gated=False,
    layer_norm=True,
    qkv_bias=True,
    out_bias=True,
    mlp_bias=True,
    eps="layer_norm_epsilon",
    activation="activation_function",
    mlp_size="n_inner",
)
_GEMMA2 = Family(
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
    norms_add_one=True,
    scaled_embedding=True,
    mlp_bias=False,
    windowed=True,
    activation="hidden_activation",
    attention_cap="attn_logit_softcapping",
    logit_cap="final_logit_softcapping",
)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(qkv_bias=False, out_bias=False, mlp_bias=False, windowed=True),
    "qwen2": Family(qkv_bias=True, out_bias=False, mlp_bias=False, windowed=True),
    "qwen3": Family(head_norms=("self_attn.q_norm", "self_attn.k_norm"), mlp_bias=False, windowed=True),
    "gpt_neox": Family(
        base="gpt_neox.",
        embedding="embed_in",
        final_norm="final_layer_norm",
        head="embed_out",
        qkv=("attention.query_key_value",),
        out="attention.dense",
        up=("mlp.dense_h_to_4h",),
        down="mlp.dense_4h_to_h",
        buffers=("rotary_emb.inv_freq", "attention.bias", "attention.masked_bias"),
        fused_qkv="per_head",
        gated=False,
        layer_norm=True,
        mlp_bias=True,
        parallel="use_parallel_residual",
        eps="layer_norm_eps",
    ),
    "gpt2": _GPT2,
    "gpt_bigcode": replace(_GPT2, transposed=False, fused_qkv="per_head"),
    "gptj": replace(
        _GPT2,
        positions=None,
        qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        out="attn.out_proj",
        mlp_norm=None,
        up=("mlp.fc_in",),
        down="mlp.fc_out",
        transposed=False,
        interleaved_rope=True,
        qkv_bias=False,
        out_bias=False,
        head_bias=True,
        parallel=True,
        assumed={"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}},
    ),
    "bloom": Family(
        base="transformer.",
        embedding="word_embeddings",
        embedding_norm="word_embeddings_layernorm",
        final_norm="ln_f",
        layer="h.{}.",
        qkv=("self_attention.query_key_value",),
        out="self_attention.dense",
        up=("mlp.dense_h_to_4h",),
        down="mlp.dense_4h_to_h",
        fused_qkv="per_head",
        gated=False,
        layer_norm=True,
        alibi=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        eps="layer_norm_epsilon",
        assumed={"hidden_act": "gelu_pytorch_tanh", "intermediate_size": None, "max_position_embeddings": 2048},
    ),
    "starcoder2": Family(
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        gated=False,
        layer_norm=True,
        qkv_bias="use_bias",
        out_bias="use_bias",
        mlp_bias="use_bias",
        windowed=True,
        eps="norm_epsilon",
    ),
    "phi3": Family(
        qkv=("self_attn.qkv_proj",),
        up=("mlp.gate_up_proj",),
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        windowed=True,
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(_GEMMA2, head_norms=("self_attn.q_norm", "self_attn.k_norm"), attention_cap=None),
}

WRAPPERS = {"llava": True, "llava_next": True, "gemma3": False}
"""Models whose config holds one of the above as `text_config`, and whether they take images here."""


def check_supported(model_type: object) -> None:
    if not isinstance(model_type, str) or model_type not in (*FAMILIES, *WRAPPERS):
        supported = ", ".join([*FAMILIES, *WRAPPERS])
        raise SetupError(f"the architecture {quote(model_type)} is not supported; these are: {supported}")
