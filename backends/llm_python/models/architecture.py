"""A model's numbers, in the same terms for every family. Workers read them from the record, without transformers."""

from pathlib import Path
from typing import Literal

import msgspec

from llm_python.models.families import FAMILIES, Family
from llm_python.models.quantization import Quantization

FILE = "architecture.json"


class Rope(msgspec.Struct, frozen=True):
    frequencies: tuple[float, ...] = ()
    amplitude: float = 1.0


class LayerKind(msgspec.Struct, frozen=True):
    scale: float
    window: int | None
    rope: Rope


class Architecture(msgspec.Struct, frozen=True):
    model_type: str
    files: list[str]
    embedding_rows: int
    positions: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: list[LayerKind]
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"]
    eps: float
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    parallel: bool
    tied: bool
    attention_cap: float  # 0 is none
    logit_cap: float
    quantization: Quantization | None
    wrapped: bool  # the checkpoint is of a larger model, whose language model this is
    sees: bool  # that one's vision tower is run

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]


def read_architecture(record: str) -> Architecture:
    return msgspec.json.decode(Path(record, FILE).read_bytes(), type=Architecture)
