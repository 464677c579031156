import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_python.contract.settings import Settings
from llm_python.text.detokenizer import CONTEXT_TOKENS, Detokenizer, Vocabulary
from llm_python.text.stops import StopMatcher
from testbed.checkpoints import sentencepiece_tokenizer

texts = st.lists(
    st.sampled_from(["the", " ", "  ", "License", "\n", "你好", "👩‍👩‍👧", "é", "</s>", "<|im_end|>", ".", "\0"])
).map("".join)


@pytest.fixture(scope="module")
def tokenizers():
    byte_level = transformers.AutoTokenizer.from_pretrained(Settings().model_id)
    return {"byte level": byte_level.backend_tokenizer, "sentencepiece": sentencepiece_tokenizer().backend_tokenizer}


def pieces(tokenizer, prompt, output, skip=True):
    detokenizer = Detokenizer(Vocabulary(tokenizer), prompt[-CONTEXT_TOKENS:], skip)
    return [*map(detokenizer.push, output), detokenizer.flush()]


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
@given(prompt=texts, output=texts, skip=st.booleans())
def test_pieces_are_whole_characters_and_join_to_the_whole_decode(tokenizers, kind, prompt, output, skip):
    tokenizer = tokenizers[kind]
    prompt, output = tokenizer.encode(prompt + "你").ids, tokenizer.encode(output, add_special_tokens=False).ids
    streamed = "".join(pieces(tokenizer, prompt, output, skip))
    assert "\ufffd" not in streamed
    assert tokenizer.decode(prompt, skip) + streamed == tokenizer.decode(prompt + output, skip)


@settings(max_examples=300)
@given(st.lists(st.one_of(st.integers(0, 270), st.integers(110, 250)), max_size=120))
def test_any_bytes_at_all_join_to_the_whole_decode(tokenizers, ids):
    tokenizer = tokenizers["byte level"]
    assert "".join(pieces(tokenizer, [], ids)) == tokenizer.decode(ids)


def test_a_lone_byte_token_and_an_endless_run_of_them_are_released(tokenizers):
    tokenizer = tokenizers["sentencepiece"]
    byte, word = tokenizer.token_to_id("<0xE4>"), tokenizer.token_to_id("▁the")
    assert pieces(tokenizer, [word], [byte, word, byte]) == ["", "\ufffd the", "", "\ufffd"]
    run = pieces(tokenizer, [word], [byte] * 500)
    assert "".join(run) == "\ufffd" * 500
    assert len(run[-1]) < 50


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=4))
@settings(max_examples=500)
def test_text_is_cut_where_a_stop_is_first_completed_however_it_arrives(parts, stops):
    whole = "".join(parts)
    ends = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    matcher, streamed = StopMatcher(stops), ""
    for part in parts:
        streamed += "" if matcher.matched else matcher.push(part)
    assert streamed + matcher.flush() == (whole[: min(ends)[1]] if ends else whole)
    assert bool(matcher.matched) == bool(ends)


def test_a_near_miss_is_held_and_then_released():
    matcher = StopMatcher(["\nUser:"])
    assert [matcher.push(piece) for piece in ("Hi\n", "Us", "ed", "\nUser: x")] == ["Hi", "", "\nUsed", ""]
