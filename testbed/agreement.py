"""How far an engine's log probabilities are from those of transformers."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from llm_python.contract.jobs import Job, Sampling
from testbed.checkpoints import Oracle
from testbed.engine import LocalEngine, WorkerEngine

SAMPLED = Sampling(seed=1, temperature=1.0, log_probs=True)
PROMPTS = [[(7 * i + length) % 400 for i in range(length)] for length in (1, 33, 90)]


def errors(
    runner: LocalEngine | WorkerEngine, model_id: str | Path, prompts: Sequence[list[int]] = PROMPTS, tokens: int = 12
) -> list[Tensor]:
    oracle, outputs = Oracle(model_id), runner.run([Job(prompt, tokens, SAMPLED) for prompt in prompts])
    pairs = zip(prompts, outputs, strict=True)
    return [oracle.errors(prompt, [t.id for t in output], [t.log_prob for t in output]) for prompt, output in pairs]


def worst(runner: LocalEngine | WorkerEngine, model_id: str | Path) -> float:
    return max(float(error.max()) for error in errors(runner, model_id))
