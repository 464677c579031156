import pytest

from llm_python.contract.jobs import Token, Update
from llm_python.contract.options import Options
from llm_python.steps.answer import Answer
from llm_python.steps.envelopes import Row
from llm_python.text.detokenizer import Vocabulary
from testbed.checkpoints import sentencepiece_tokenizer


@pytest.mark.parametrize(("sequences", "error"), [(1, None), (2, "NaN")])
def test_an_error_past_a_stop_string_is_told_only_if_it_ended_other_sequences(sequences, error):
    tokenizer = sentencepiece_tokenizer().backend_tokenizer
    options = Options(stop_words=("the",), num_return_sequences=sequences).to_json()
    answer = Answer([Row(options, "", 1, 1, [1], 0)], Vocabulary(tokenizer))
    answer.add([Update(0, [Token(tokenizer.token_to_id("▁the"))], error="NaN")])
    assert (answer.done, answer.error) == (True, error)
