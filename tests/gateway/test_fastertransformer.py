"""tritonclient with FasterTransformer's tensors, against GPT-NeoX."""

import queue

import numpy as np
import pytest
from tritonclient import grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from llm_python.contract.errors import InvalidRequestError
from llm_python.contract.tensors import FASTERTRANSFORMER_PREFIX
from llm_python.steps.fastertransformer import read_rows
from testbed.server import Server

TYPES = {np.uint32: "INPUT_1 runtime_top_k beam_width start_id end_id", np.uint64: "random_seed"}
TYPES |= {object: "INPUT_0 INPUT_2 INPUT_3", bool: "is_return_log_probs"}
PROMPTS = ["The licensor grants", "You may", "Unless required by applicable law, the work"]
USUAL = {"runtime_top_k": 1, "runtime_top_p": 0, "beam_search_diversity_rate": 0, "temperature": 1, "len_penalty": 1}
USUAL |= {"repetition_penalty": 1, "random_seed": 0, "is_return_log_probs": True, "beam_width": 1, "start_id": 1}


@pytest.fixture(scope="module")
def server():
    with Server("--model-id", "EleutherAI/pythia-160m", "--num-shard", 2) as running:
        yield running


def infer(server, prompts, tokens, **tensors):
    """Every response. A value is one for all rows, or a list with one for each."""
    inputs = []
    for name, value in ({"INPUT_0": prompts, "INPUT_1": tokens, "INPUT_2": "", "INPUT_3": ""} | tensors).items():
        dtype = next((dtype for dtype, names in TYPES.items() if name in names.split()), np.float32)
        array = np.array(value if isinstance(value, list) else [value] * len(prompts), dtype)[:, None]
        inputs.append(grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array))
    arrivals, responses = queue.Queue(), []
    with grpc.InferenceServerClient(server.url) as client:
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        client.async_stream_infer("fastertransformer_ensemble", inputs, enable_empty_final_response=True)
        while True:
            result, error = arrivals.get(timeout=120)
            if error:
                raise error
            responses += [result] if result.get_response().outputs else []
            if result.get_response().parameters["triton_final_response"].bool_param:
                return responses


def texts(response):
    return [text.decode() for text in response.as_numpy("OUTPUT_0")]


def test_several_rows_get_the_ensembles_answers_after_their_prompts(server):
    sampling = {"runtime_top_k": 20, "temperature": 0.8, "random_seed": [5, 6, 7]}
    last = infer(server, PROMPTS, [9, 30, 17], **USUAL | sampling)[-1]
    assert last.as_numpy("output_log_probs").shape == (3, 1, 30)
    for row, (prompt, tokens) in enumerate(zip(PROMPTS, [9, 30, 17], strict=True)):
        options = {"top_k": 20, "temperature": 0.8, "seed": 5 + row, "return_log_probs": True}
        solo = server.client.generate(prompt, max_tokens=tokens, **options)
        assert texts(last)[row] == prompt + solo.text
        assert last.as_numpy("sequence_length")[row].tolist() == [solo.num_input_tokens + solo.num_output_tokens]
        assert last.as_numpy("output_log_probs")[row, 0].tolist() == solo.log_probs + [0] * (30 - len(solo.tokens))
        assert last.as_numpy("cum_log_probs")[row].tolist() == pytest.approx([sum(solo.log_probs)], rel=1e-5)


def test_top_k_0_with_top_p_0_is_greedy_whatever_the_temperature(server):
    last = infer(server, PROMPTS[:1], 20, temperature=1.5, runtime_top_k=0, runtime_top_p=0)[-1]
    assert texts(last) == [PROMPTS[0] + server.client.generate(PROMPTS[0], max_tokens=20).text]
    assert last.as_numpy("output_log_probs") is None


def test_each_row_has_its_own_line_of_stop_words_and_bad_words(server):
    prompt = PROMPTS[0]
    free = server.client.generate(prompt, max_tokens=40)
    word = next(token.text for token in free.tokens[3:] if token.text.strip().isalpha() and token.text[0] == " ")
    last = infer(server, [prompt] * 3, 40, INPUT_3=["", f'"never, ever",{word}', ""], INPUT_2=["", "", f"zzz,{word}"])[
        -1
    ]
    banned = server.client.generate(prompt, max_tokens=40, bad_words=["zzz", word]).text
    assert banned != free.text
    assert texts(last) == [prompt + text for text in (free.text, free.text.partition(word)[0] + word, banned)]


def test_an_empty_prompt_starts_from_start_id(server):
    assert texts(infer(server, [""], 8, start_id=1)[-1]) == [server.client.generate([1], max_tokens=8).text]


def test_incident_135_a_long_stream_with_log_probabilities_on_several_ranks(server):
    responses = infer(server, PROMPTS[:2], 200, **USUAL, end_id=0)
    assert len(responses) > 2
    final = responses[-1]
    assert final.as_numpy("output_log_probs").shape == (2, 1, 200)
    assert (final.as_numpy("output_log_probs")[:, 0] < 0).all()
    for response in responses:
        for prompt, so_far, whole in zip(PROMPTS[:2], texts(response), texts(final), strict=True):
            assert so_far.startswith(prompt)
            assert whole.startswith(so_far)
    assert server.metric("restarts_total") == 0


@pytest.mark.parametrize(
    "tensors",
    [
        {"beam_width": 4},
        {"beam_search_diversity_rate": 0.5},
        {"runtime_top_p": np.nan},
        {"INPUT_1": 0},
        {"INPUT_3": "a\nb"},
    ],
)
def test_an_error_names_the_tensor(server, tensors):
    with pytest.raises(InferenceServerException, match=rf"\[validation\] {next(iter(tensors))} is"):
        infer(server, PROMPTS, 5, **tensors)


def test_the_word_lists_have_the_ensembles_limit_on_their_size():
    def read(stops):
        cells = {"INPUT_1": np.array([[5]], np.uint32), "INPUT_2": [[b""]], "INPUT_3": [[stops]]}
        inputs = {FASTERTRANSFORMER_PREFIX + name: cell for name, cell in cells.items()} | {"text_input": [[b"a"]]}
        return read_rows({n: np.array(c, object) if isinstance(c, list) else c for n, c in inputs.items()}, {})

    assert read(b"x,y")[0][1].stop_words == ("x", "y")
    with pytest.raises(InvalidRequestError, match="INPUT_2 and INPUT_3 are 3000000 bytes"):
        read(b"," * 3_000_000)
