"""The repository's own model_repository/ with the default model, on the stock tritonserver, through plain clients."""

import json

import numpy as np
import pytest
import transformers
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from bulkhead import InvalidRequestError
from llm_python.contract.settings import Settings
from testbed.raw import RawError, RawStream, text_of
from testbed.server import ROOT, Server, http

PROMPT = "The capital of France is"
CHAT = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]


@pytest.fixture(scope="module")
def server():
    with Server("--model-repository", ROOT / "model_repository", stock=True, env={"BULKHEAD_DEVICE": "cpu"}) as server:
        yield server


@pytest.fixture
def raw(server):
    with RawStream(server.url) as stream:
        yield stream


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(Settings().model_id)


@pytest.fixture(scope="module")
def greedy(server):
    return server.client.generate(PROMPT, max_tokens=24, return_log_probs=True)


def test_a_stream_is_increments_and_a_whole_answer_starts_with_the_prompt(raw, greedy):
    assert greedy.text.startswith(" Paris.")
    streamed = raw.call(text_input=PROMPT, max_tokens=24, stream=True)
    assert len(streamed) > 1
    assert text_of(streamed) == greedy.text
    assert [list(response) for response in streamed[:-1]] == [["text_output"]] * (len(streamed) - 1)
    assert streamed[-1]["finish_reason"].tolist() == [b"length"]
    (whole,) = raw.call(text_input=PROMPT, max_tokens=24)
    assert text_of([whole]) == PROMPT + greedy.text
    assert text_of(raw.call(text_input=PROMPT, max_tokens=24, exclude_input_in_output=True)) == greedy.text


def test_http_generate_and_generate_stream(server, greedy):
    url, body = f"{server.http}/v2/models/ensemble/generate", {"text_input": PROMPT, "max_tokens": 24}
    status, page = http(url, json.dumps(body).encode())
    assert (status, json.loads(page)["text_output"]) == (200, PROMPT + greedy.text)
    _, page = http(f"{url}_stream", json.dumps(body | {"stream": True, "stop": "largest"}).encode())
    events = [json.loads(line.removeprefix("data: ")) for line in page.split("\n") if line]
    assert "".join(event["text_output"] for event in events) == greedy.text.partition("largest")[0]
    status, page = http(url, json.dumps(body | {"temprature": 1}).encode())
    assert status != 200
    assert "unknown option 'temprature'" in page


def test_the_tensors_that_a_tensorrt_llm_client_sends_change_nothing(raw, greedy):
    neutral = {"beam_width": 1, "length_penalty": 1, "top_k": 0, "top_p": 0, "stop_words": "", "bad_words": ""}
    switches = dict.fromkeys(("return_log_probs", "return_num_input_tokens", "return_num_output_tokens"), True)
    (answer,) = raw.call(text_input=PROMPT, max_tokens=24, random_seed=5, pad_id=2, end_id=2, **neutral, **switches)
    assert answer["output_ids"].tolist() == [greedy.token_ids]
    assert answer["output_log_probs"].tolist() == [greedy.log_probs]
    assert answer["cum_log_probs"][0, 0] == pytest.approx(sum(greedy.log_probs))
    assert (answer["num_input_tokens"][0, 0], answer["num_output_tokens"][0, 0]) == (5, 24)


def test_an_option_means_the_same_as_a_tensor_and_in_json(raw, greedy):
    options = {"temperature": 0.8, "top_p": 0.95, "seed": 2**64 - 1, "max_tokens": 24}
    sampled = text_of(raw.call(text_input=PROMPT, **options))
    assert sampled != PROMPT + greedy.text
    assert text_of(raw.call(text_input=PROMPT, sampling_parameters=options | {"max_tokens": "24"})) == sampled


def test_rows_and_sequences_are_told_apart_and_equal_their_solo_runs(server, raw):
    prompts, options = [PROMPT, "One, two,"], {"seed": 3, "top_k": 50, "max_tokens": 9, "num_return_sequences": 2}
    solos = [server.client.generate(prompt, **options) for prompt in prompts]
    expected = [[solo.text, solo.others[0].text] for solo in solos]
    assert expected[0][0] != expected[0][1]
    for stream in (False, True):
        texts = [["", ""], ["", ""]]
        parameters = [[json.dumps(options | {"stream": stream, "exclude_input_in_output": True})]] * 2
        for response in raw.call(text_input=[[prompt] for prompt in prompts], sampling_parameters=parameters):
            for text, (row,), (index,) in zip(
                response["text_output"], response["batch_index"], response["sequence_index"], strict=True
            ):
                texts[row][index] += text.decode()
        assert texts == expected


def test_a_chat_is_tokenised_as_transformers_does_and_ends_at_eos(server, tokenizer):
    answer = server.client.chat(CHAT)
    assert (answer.finish_reason, answer.token_ids[-1]) == ("eos", 2)
    assert "Paris" in answer.text
    assert "<|im_end|>" not in answer.text
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert [token.id for token in server.client.chat(CHAT, prompt_logprobs=True, max_tokens=1).prompt_tokens] == ids
    longer = answer.num_output_tokens + 5
    assert server.client.chat(CHAT, min_tokens=longer, max_tokens=longer).finish_reason == "length"
    assert "<|im_end|>" in server.client.chat(CHAT, ignore_eos=True, max_tokens=longer, skip_special_tokens=False).text


def test_a_stop_string_cuts_text_ids_and_counts_and_stops_the_engine(server, greedy):
    answer = server.client.generate(
        PROMPT, stop=["the larg", "never"], max_tokens=8000, ignore_eos=True, return_log_probs=True
    )
    assert (answer.text, answer.finish_reason, answer.stop_string) == (" Paris. Paris is ", "stop", "the larg")
    assert (answer.token_ids, answer.log_probs) == (greedy.token_ids[:6], greedy.log_probs[:6])
    server.wait_idle()
    assert server.metric("generated_tokens_total") < 4000


def test_bans_biases_and_stop_ids(server, greedy):
    generate = server.client.generate
    assert "Paris" not in generate(PROMPT, max_tokens=3, bad_words=["Paris"]).text
    assert generate(PROMPT, max_tokens=6, bad_words=["is the"]).token_ids[:4] == greedy.token_ids[:4]
    assert generate(PROMPT, max_tokens=6, bad_words=["Paris is the"]).token_ids[:5] != greedy.token_ids[:5]
    biased = generate(PROMPT, max_tokens=2, logit_bias={999: 100}, return_log_probs=True)
    assert biased.token_ids == [999, 999]
    assert biased.log_probs[0] < -5  # the model's own
    stopped = generate(PROMPT, stop_token_ids=[greedy.token_ids[1]])
    assert (stopped.text, stopped.finish_reason) == (" Paris", "stop")


def test_details_tell_alternatives_seed_and_cache_hits(server):
    prompt = "A long prompt. " * 20
    first = server.client.generate(prompt, max_tokens=6, top_k=1, top_logprobs=5, prompt_logprobs=True)
    assert "".join(token.text for token in first.prompt_tokens) == prompt
    assert [token.log_prob is None for token in first.prompt_tokens] == [True] + [False] * (first.num_input_tokens - 1)
    assert "".join(token.text for token in first.tokens if not token.special) == first.text
    for token in first.tokens:
        assert (token.top[0].id, len(token.top)) == (token.id, 5)
        assert np.isfinite([other.log_prob for other in token.top]).all()
    unseeded = server.client.generate(prompt, max_tokens=6, temperature=2)
    assert (first.cached_tokens, unseeded.cached_tokens) == (0, 64)
    assert server.client.generate(prompt, max_tokens=6, temperature=2, seed=unseeded.seed).text == unseeded.text


def test_resuming_and_truncating(server, greedy):
    rest = server.client.generate(PROMPT, max_tokens=24, resume_ids=greedy.token_ids[:2], return_log_probs=True)
    assert (" Paris." + rest.text, rest.log_probs, rest.num_output_tokens) == (greedy.text, greedy.log_probs[2:], 24)
    assert (
        server.client.generate("Word after word. " * 100_000 + "\n" + PROMPT, truncate=5, max_tokens=24).text
        == greedy.text
    )


def test_an_empty_prompt_is_refused(server):
    with pytest.raises(InvalidRequestError, match="the prompt is empty"):
        server.client.generate("")


def test_the_llm_can_be_called_directly_and_checks_for_itself(raw, tokenizer, greedy):
    ids = tokenizer(PROMPT).input_ids
    responses = raw.call("llm", input_ids=ids, sampling_parameters={"max_tokens": 24})
    assert len(responses) > 1
    assert [token for response in responses for token in response["output_ids"][0]] == greedy.token_ids
    for inputs, said in (
        ({"input_ids": [49152]}, "token id 49152: ids run from 0 to 49151"),
        ({"input_ids": [1] * 9000}, "9000 tokens: the limit is 8191"),
        ({"input_ids": ids, "input_lengths": 6}, "input_lengths is 6"),
        ({"input_ids": ids, "sampling_parameters": {"stop": "a"}}, "stop_words needs text"),
        ({"input_ids": ids, "sampling_parameters": '{"top_p": NaN}'}, "top_p is nan"),
    ):
        with pytest.raises(RawError, match=said):
            raw.call("llm", **inputs)


def test_repeated_and_empty_request_ids_are_independent(raw, greedy):
    for request_id in ("same", "same", "", ""):
        raw.send({"text_input": PROMPT, "max_tokens": 24}, request_id=request_id)
    assert [text_of([response]) for _ in range(4) for response in raw.responses()] == [PROMPT + greedy.text] * 4


def test_every_metric_is_there_with_its_model(server, greedy):
    server.wait_idle()
    for name in (
        "generated_tokens_total",
        "time_to_first_token_seconds_count",
        "time_between_tokens_seconds_count",
        "ready",
    ):
        assert server.metric(name, model="llm") > 0
    assert server.metric("restarts_total", model="llm") == 0
    assert server.metric("worker_pid", rank=0, replica=0) in [
        process.pid for process in server.processes("llm_python.worker")
    ]


def test_only_workers_hold_torch_and_all_listens_on_loopback(server):
    holders = [p for p in server.processes() if any("libtorch" in mapped.path for mapped in p.memory_maps())]
    assert holders
    assert all("llm_python.worker" in process.cmdline() for process in holders)
    listening = {c.laddr.ip for p in server.processes() for c in p.net_connections() if c.status == "LISTEN"}
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_the_dangerous_apis_are_locked_and_no_prompt_is_logged(server, greedy):
    for path in ("systemsharedmemory/status", "logging", "trace/setting"):
        assert http(f"{server.http}/v2/{path}")[0] == 403
    assert http(f"{server.http}/v2/repository/models/llm/unload", b"{}")[0] == 403
    with grpc.InferenceServerClient(server.url) as client, pytest.raises(InferenceServerException, match="restricted"):
        client.get_system_shared_memory_status()
    assert "France" not in server.log
