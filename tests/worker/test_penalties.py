"""Biases, penalties and bans through the engine, against transformers' processors on transformers' logits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as hf

from llm_python.contract.jobs import Job, Sampling
from testbed.checkpoints import Oracle
from testbed.engine import LocalEngine

PROMPT = [5, 9, 14, 9, 200]


@pytest.fixture(scope="module")
def models(tiny):
    return LocalEngine(tiny()), Oracle(tiny())


@settings(max_examples=40)
@given(
    repetition=st.sampled_from([1.0, 0.3, 1.5]),
    presence=st.sampled_from([0.0, 1.0, -3.0]),
    frequency=st.sampled_from([0.0, 0.7, -1.0]),
    bias=st.dictionaries(st.sampled_from([2, 5, 9, 77]), st.sampled_from([-5.0, 3.0, 6.0])),
    bad=st.lists(st.lists(st.sampled_from([5, 9, 77, 200]), min_size=1, max_size=3), max_size=4),
    min_tokens=st.sampled_from([0, 6]),
)
def test_the_greedy_token_is_the_one_that_transformers_leaves_best(
    models, repetition, presence, frequency, bias, bad, min_tokens
):
    engine, oracle = models
    penalties = {"repetition_penalty": repetition, "presence_penalty": presence, "frequency_penalty": frequency}
    sampling = Sampling(logit_bias=bias, bad_word_ids=tuple(map(tuple, bad)), log_probs=True, **penalties)
    (output,) = engine.run([Job(PROMPT, 12, sampling, min_tokens=min_tokens, eos_ids=frozenset({2}))])
    ids = [token.id for token in output]
    assert oracle.errors(PROMPT, ids, [token.log_prob for token in output]).max() < 1e-3

    processors = hf.LogitsProcessorList(
        [hf.SequenceBiasLogitsProcessor([[[t], b] for t, b in bias.items()])] if bias else []
    )
    processors += [
        hf.RepetitionPenaltyLogitsProcessor(repetition),
        hf.MinLengthLogitsProcessor(len(PROMPT) + min_tokens, 2),
    ]
    processors += [hf.NoBadWordsLogitsProcessor(bad)] if bad else []
    with torch.no_grad():
        logits = oracle.model(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 :]
    for step, token in enumerate(ids):
        scores = processors(torch.tensor([PROMPT + ids[:step]]), logits[step : step + 1].clone())[0]
        counts = torch.tensor(ids[:step], dtype=torch.long).bincount(minlength=len(scores))
        assert token == (scores - presence * (counts > 0) - frequency * counts).argmax()


def test_prompt_log_probabilities_agree_with_transformers_even_when_the_prompt_is_cached(models):
    engine, oracle = models
    prompt = [(3 * i) % 400 for i in range(150)]
    plain, scored = engine.run([Job(prompt, 1), Job(prompt, 1, score_prompt=True)])
    assert [token.id for token in scored] == [*prompt[1:], plain[0].id]
    assert oracle.errors(prompt[:1], prompt[1:], [token.log_prob for token in scored[:-1]]).max() < 1e-3
