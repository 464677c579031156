import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as hf

from bulkhead_kernels import cpu, reference
from bulkhead_kernels.ops import Draw
from bulkhead_kernels.reference.sampling import kept_masses

both = pytest.mark.parametrize("ops", [cpu, reference], ids=["cpu", "reference"])


def draw(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0):
    keys = torch.randint(-(2**63), 2**63 - 1, (rows,), generator=torch.Generator().manual_seed(1))
    return Draw(*(torch.full((rows,), value) for value in (temperature, top_k, top_p, min_p, typical_p)), keys)


def kept_by_transformers(logits, temperature, top_k, top_p, min_p, typical_p):
    warpers = [hf.TemperatureLogitsWarper(temperature)]
    warpers += [hf.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]
    warpers += [hf.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    return hf.LogitsProcessorList(warpers)(None, logits.double()).softmax(-1)


def share(off):
    return st.one_of(st.just(off), st.floats(0.01, 0.999))


@settings(max_examples=200)
@given(
    st.integers(0, 10**6),
    st.integers(2, 700),
    st.floats(0.5, 3),
    st.integers(0, 120),
    share(1.0),
    share(0.0),
    share(1.0),
)
def test_any_mix_of_filters_keeps_the_tokens_that_transformers_keeps(
    seed, vocabulary, temperature, top_k, top_p, min_p, typical_p
):
    filters = (temperature, top_k, top_p, min_p, typical_p)
    logits = torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(seed)) * 2
    kept = kept_by_transformers(logits, *filters)[0] > 0
    assert torch.equal(kept_masses(logits, draw(1, *filters))[0] > 0, kept)

    many, draws = logits.repeat(64, 1), draw(64, *filters)
    tokens = cpu.sample(many, vocabulary, draws)
    assert kept[tokens].all()
    assert torch.equal(tokens, reference.sample(many, vocabulary, draws))


@both
def test_tokens_are_drawn_with_their_probabilities(ops):
    logits, filters = torch.linspace(-2, 2, 20)[None], (0.8, 15, 0.97, 0.01, 0.99)
    counts = ops.sample(logits.repeat(40_000, 1), 20, draw(40_000, *filters)).bincount(minlength=20)
    expected = kept_by_transformers(logits, *filters)[0] * 40_000
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


@both
@pytest.mark.parametrize("filters", [{"top_k": 1}, {"top_p": 0.1}, {"typical_p": 0.1}, {"min_p": 1.0}], ids=str)
def test_tokens_tied_at_the_cut_all_stay(ops, filters):
    logits = torch.tensor([[5.0, 0, 5, -1, 5]]).repeat(200, 1)
    assert set(ops.sample(logits, 5, draw(200, **filters)).tolist()) == {0, 2, 4}


@both
@pytest.mark.parametrize(
    "filters", [{"temperature": t} for t in (0.0, 1e-8, 1e-40)] + [{"top_p": 1e-10}, {"top_p": 1e-50}], ids=str
)
def test_tiny_values_give_the_greedy_token(ops, filters):
    logits = torch.randn(8, 5000, generator=torch.Generator().manual_seed(0)) * 30
    assert torch.equal(ops.sample(logits, 5000, draw(8, **filters)), logits.argmax(-1))


@both
@pytest.mark.parametrize("filters", [{"temperature": 0.0}, {"top_k": 30, "top_p": 0.9, "typical_p": 1e-50}], ids=str)
def test_a_row_with_no_valid_token_gets_minus_one_and_padding_is_never_drawn(ops, filters):
    logits = torch.zeros(5, 40)
    logits[:, 37:] = 50
    logits[0, 36], logits[1, 3], logits[2, :37], logits[3, :36] = torch.nan, torch.inf, -torch.inf, -torch.inf
    *tokens, healthy = ops.sample(logits, 37, draw(5, **filters)).tolist()
    assert tokens == [-1, -1, -1, 36]
    assert 0 <= healthy < 37
