"""The engine against transformers."""

import json
import shutil

import pytest
import torch
import transformers

from llm_python.models.families import FAMILIES
from testbed.agreement import errors, worst
from testbed.checkpoints import CONFIGS, prose, tiny_config, write_random, write_tiny
from testbed.engine import LocalEngine, engine


def test_every_family_has_a_tiny_checkpoint():
    assert CONFIGS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_tiny_checkpoint_agrees(tiny, family, ranks):
    with engine(tiny(family), ranks, max_batch_prefill_tokens=50) as runner:
        assert worst(runner, tiny(family)) < 1e-3


@pytest.mark.parametrize("family", CONFIGS)
def test_the_reference_ops_agree(tiny, family):
    assert (
        worst(LocalEngine(tiny(family), disable_custom_kernels=True, max_batch_prefill_tokens=50), tiny(family)) < 1e-3
    )


def test_the_reference_ops_run_in_half_precision_as_on_a_gpu(tiny, monkeypatch):
    for module in ("linear", "attention"):
        monkeypatch.setattr(f"bulkhead_kernels.reference.{module}.activation_dtype", lambda weights, device: weights)
    assert 1e-4 < worst(LocalEngine(tiny("qwen3"), disable_custom_kernels=True, dtype="float16"), tiny("qwen3")) < 0.05


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        {
            "rope_type": "longrope",
            "short_factor": [1.5] * 6,
            "long_factor": [4.0] * 6,
            "factor": 8.0,
            "original_max_position_embeddings": 256,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scalings_agree(tmp_path, rope):
    folder = write_tiny(tmp_path, "llama", rope_parameters={"rope_theta": 10000.0, **rope})
    assert worst(LocalEngine(folder), folder) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "relu"}),
        ("llama", {"shard_size": "50KB", "num_key_value_heads": 1, "vocab_size": 448}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 33, "tie_word_embeddings": False}),
        ("gpt_bigcode", {"multi_query": False}),
        ("phi3", {"partial_rotary_factor": 0.5, "tie_word_embeddings": True}),
    ],
)
def test_other_configs_and_sharded_files_agree(tmp_path, family, changes):
    folder = write_tiny(tmp_path, family, **changes)
    assert worst(LocalEngine(folder), folder) < 1e-3


@pytest.mark.parametrize(
    ("family", "damage"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 1e9, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 21}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}),
        ("gptj", {"rotary_dim": 8}),
    ],
    ids=["no RoPE", "no window", "window off by one", "no score cap", "no logit cap", "one kind of layer", "less RoPE"],
)
def test_the_comparison_notices_a_missing_part(tiny, tmp_path, family, damage):
    config = shutil.copytree(tiny(family), tmp_path / "damaged") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | damage))
    assert worst(LocalEngine(config.parent), tiny(family)) > 0.02


def test_the_comparison_notices_missing_alibi(tiny, monkeypatch):
    monkeypatch.setattr("llm_python.models.loading._alibi_slopes", torch.zeros)
    assert worst(LocalEngine(tiny("bloom")), tiny("bloom")) > 0.02


def test_the_language_model_of_gemma_3_with_a_vision_tower_agrees(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=tiny_config("gemma3_text"), vision_config=tower)
    folder = write_random(tmp_path, transformers.AutoModelForImageTextToText, config)
    assert worst(LocalEngine(folder), folder) < 1e-3


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(
    "model_id", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m", "openai-community/gpt2"]
)
def test_a_real_model_agrees(model_id, ranks):
    with engine(model_id, ranks) as runner:
        ids = transformers.AutoTokenizer.from_pretrained(model_id)(prose()[:3000]).input_ids
        means = [float(error.mean()) for error in errors(runner, model_id, [ids[:8], ids[100:400]], tokens=32)]
    print(f"mean error in log probability: {means}")
    assert max(means) < 0.02
