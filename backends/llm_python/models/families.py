"""The supported architectures, as data: where a checkpoint keeps each tensor, and where its config keeps each number.

The defaults are Llama's. A switch is either fixed, or the name of the config's attribute that holds it.
"""

from dataclasses import dataclass
from typing import Literal

from llm_python.contract.errors import SetupError, quote

Switch = bool | str


@dataclass(frozen=True)
class Family:
    # Names of tensors. All but the head's may or may not start with `base`.
    base: str = "model."
    embedding: str = "embed_tokens"
    positions: str | None = None  # learned positions, in place of RoPE
    final_norm: str = "norm"
    head: str = "lm_head"
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()
    out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # saved by old versions of transformers; not weights

    # How they are laid out. A fused qkv holds all q, all k, all v ("stacked"), or q, k, v for each head ("per_head").
    fused_qkv: Literal["stacked", "per_head"] = "stacked"
    transposed: bool = False  # layers' matrices are [in, out]
    gated: bool = True
    layer_norm: bool = False  # with a mean and a bias, not RMS
    qkv_bias: Switch = "attention_bias"
    out_bias: Switch = "attention_bias"
    mlp_bias: Switch = "mlp_bias"
    parallel: Switch = False  # attention and MLP read the same residual
    windowed: bool = False  # whether the config's sliding_window applies

    # Attributes of the config.
    eps: str = "rms_norm_eps"
    activation: str = "hidden_act"
    mlp_size: str = "intermediate_size"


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
    "gpt2": Family(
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
    ),
}


def find_family(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SetupError(f"the architecture {quote(model_type)} is not supported; these are: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
