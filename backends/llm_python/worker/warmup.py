"""Runs every path once, so that a server that says it is ready has shown it."""

from bulkhead_kernels.ops import BLOCK_SIZE
from llm_python.contract.errors import SetupError
from llm_python.contract.jobs import Job, Sampling
from llm_python.contract.messages import Setup
from llm_python.engine.blocks import BlockPool
from llm_python.worker.loop import StepLoop

_EVERYTHING = Sampling(
    temperature=0.7,
    top_k=50,
    top_p=0.95,
    min_p=0.01,
    typical_p=0.9,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    logit_bias={0: 1.0},
    bad_word_ids=((1,), (0, 0)),
    log_probs=True,
    top_logprobs=2,
    watermark=True,
)


def warm_up(loop: StepLoop, setup: Setup) -> None:
    scheduler = loop.scheduler
    longest = min(setup.context, scheduler.pool.size * BLOCK_SIZE)
    new_tokens = min(2, longest - 1)
    prompt = [i % setup.vocabulary for i in range(min(BLOCK_SIZE + 1, longest - new_tokens))]
    scheduler.submit(0, Job(prompt, new_tokens))
    scheduler.submit(1, Job(prompt, 1, Sampling(temperature=1.0)))
    scheduler.submit(2, Job(prompt[:3], 1, _EVERYTHING, min_tokens=1, eos_ids=frozenset({0}), score_prompt=True))
    while loop.busy:
        if any(update.error for update in loop.step()):
            raise SetupError(
                "the model gave NaN or infinity in warm-up; its weights are damaged, or need a wider dtype"
            )
    scheduler.pool = BlockPool(scheduler.pool.size)
    scheduler.load()
