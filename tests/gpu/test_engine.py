"""The whole engine on the GPU's kernels."""

import pytest
import torch
from msgspec.structs import replace

from llm_python.contract.jobs import Job, Sampling
from testbed.checkpoints import Oracle, write_tiny
from testbed.engine import LocalEngine

SAMPLED = Sampling(seed=1, temperature=1.0, top_p=0.9, repetition_penalty=1.2, log_probs=True, top_logprobs=2)
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter cannot compute in bfloat16")


def prompt(length):
    return [(7 * i + length) % 400 for i in range(length)]


def errors(folder, **settings):
    prompts, oracle = [prompt(1), prompt(34)], Oracle(folder)
    outputs = LocalEngine(folder, **settings).run([Job(tokens, 4, SAMPLED) for tokens in prompts])
    pairs = zip(prompts, outputs, strict=True)
    return torch.cat([oracle.errors(p, [t.id for t in output], [t.log_prob for t in output]) for p, output in pairs])


@pytest.mark.parametrize(
    ("family", "deterministic"), [("llama", False), ("qwen3", True), ("gemma2", False), ("bloom", False)]
)
def test_a_tiny_model_agrees_with_transformers(tmp_path, settings, family, deterministic):
    assert errors(write_tiny(tmp_path, family), **settings, deterministic=deterministic).max() < 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), pytest.param("bfloat16", 0.15, marks=needs_a_gpu)])
def test_half_precision_stays_near_transformers(small, settings, dtype, tolerance):
    assert 1e-5 < errors(small, **settings, dtype=dtype).max() < tolerance


def test_deterministic_answers_are_the_same_alone_in_a_crowd_cached_and_resumed(small, settings, device):
    dtype = "bfloat16" if device == "cuda" else "float16"
    engine, job = LocalEngine(small, **settings, deterministic=True, dtype=dtype), Job(prompt(35), 4, SAMPLED)
    (alone,) = LocalEngine(small, **settings, deterministic=True, dtype=dtype).run([job])
    assert engine.run([Job(prompt(5), 5), Job(prompt(9), 5), job])[-1] == alone
    assert engine.run([replace(job, resume_ids=[token.id for token in alone[:2]])]) == [alone[2:]]
    assert engine.totals.prefix_cache_hit_tokens == 32
