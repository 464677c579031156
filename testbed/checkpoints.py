"""Tiny random checkpoints that transformers writes, and transformers as the oracle for them.

Default initialisation hides faults: a Llama without its RoPE comes within 0.001 of the real one. So weights are large,
and norms and biases are random.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}\n"
    "[{{ m.role }}] {% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
VOCABULARY = 401

_GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 72, "intermediate_size": 100}
_SOME_SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
_GEMMA = {**_GROUPED, "sliding_window": 20, "head_dim": 16, "query_pre_attn_scalar": 10}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {**_GROUPED, "attention_bias": True, "mlp_bias": True},
    "mistral": {**_GROUPED, "sliding_window": 20, "head_dim": 16},
    "qwen2": {**_GROUPED, **_SOME_SLIDING, "tie_word_embeddings": True},
    "qwen3": {**_GROUPED, **_SOME_SLIDING, "head_dim": 40},
    "gpt_neox": {"num_attention_heads": 5, "hidden_size": 80, "intermediate_size": 100},
    "gpt2": {"n_head": 5, "n_embd": 60, "scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {"n_head": 5, "n_embd": 60},
    "gptj": {"n_head": 5, "n_embd": 80, "rotary_dim": 10},
    "bloom": {"n_head": 6, "hidden_size": 72},
    "starcoder2": {**_GROUPED, "sliding_window": 20},
    "phi3": {**_GROUPED, "sliding_window": 20},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        **_GEMMA,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
        },
    },
}


def prose() -> str:
    """Natural text that every checkout has."""
    return " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())


def sentencepiece_tokenizer() -> Any:
    """As Llama 2's: it adds a BOS, drops a text's leading space, and spells unknown characters in byte tokens."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator([prose()], trainer)

    plain = Tokenizer(tokenizer.model)  # in which the byte tokens are not special
    plain.pre_tokenizer = tokenizer.pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    plain.decoder = decoders.Sequence(steps)
    plain.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": CHAT_TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **names)


def tiny_config(family: str, **changes: Any) -> Any:
    values: dict[str, Any] = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 2048}
    values |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.2}
    return transformers.AutoConfig.for_model(family, **values | CONFIGS[family] | changes)


def write_tiny(folder: Path, family: str, shard_size: str = "1GB", **changes: Any) -> Path:
    return write_random(folder, transformers.AutoModelForCausalLM, tiny_config(family, **changes), shard_size)


def write_random(folder: Path, auto_class: Any, config: Any, shard_size: str = "1GB") -> Path:
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size)
    sentencepiece_tokenizer().save_pretrained(folder)
    return folder


class Oracle:
    """transformers, in float32."""

    def __init__(self, model_id: str | Path) -> None:
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model: Any = load(model_id, dtype=torch.float32, attn_implementation="eager")

    def log_probs(self, prompt: Sequence[int], output: Sequence[int]) -> torch.Tensor:
        """[len(output), vocabulary]: what each of the output's tokens was drawn from."""
        with torch.inference_mode():
            logits: torch.Tensor = self.model(torch.tensor([[*prompt, *output]])).logits
            return logits[0, len(prompt) - 1 : -1].log_softmax(-1)

    def errors(self, prompt: Sequence[int], output: Sequence[int], log_probs: Sequence[float | None]) -> torch.Tensor:
        return (self.log_probs(prompt, output)[range(len(output)), list(output)] - torch.tensor(log_probs)).abs()
