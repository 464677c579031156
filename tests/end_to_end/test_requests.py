"""No request harms another. After each test, a stream that ran beside it must equal its solo run."""

import contextlib
import json
import socket

import pytest

from bulkhead import GenerationError, InvalidRequestError, OverloadedError
from testbed import poison
from testbed.bad_requests import malformed, past_the_limits
from testbed.checkpoints import VOCABULARY
from testbed.raw import RawError, RawStream, text_of
from testbed.server import wait_until
from testbed.streams import Background, seeded, undisturbed

LIMIT = 24
ENDLESS = {"text_input": "Go on", "max_tokens": 2000, "ignore_eos": True, "temperature": 1}


@pytest.fixture(scope="module")
def server(serve):
    with serve(f"--max-concurrent-requests={LIMIT}", "--max-batch-prefill-tokens=64", pause=0.003) as server:
        yield server


@pytest.fixture(scope="module")
def solo(server):
    return undisturbed(server.client, "Beside", **seeded(1, 150))


@pytest.fixture(autouse=True)
def neighbour(server, solo):
    stream = Background(server.client, "Beside", **seeded(1, 150))
    wait_until(lambda: stream.tokens or stream.done)
    yield stream
    assert stream.answer() == solo
    server.wait_idle()
    assert server.metric("restarts_total") == 0


@pytest.mark.parametrize("cases", [malformed, past_the_limits])
def test_each_bad_request_gets_one_error_that_names_the_cause(server, cases):
    with RawStream(server.url) as raw:
        for inputs, said in cases().values():
            with pytest.raises(RawError, match=said):
                raw.call(**inputs)
        assert raw.call(text_input="Still\0there", max_tokens=1)[0]["text_output"][0].startswith(b"Still\0there")
        assert raw.arrived.empty()


def test_tiny_values_give_the_greedy_text(server):
    greedy = server.client.generate("Tiny", max_tokens=20).text
    with RawStream(server.url) as raw:
        for option in ({"temperature": 1e-8}, {"temperature": 1e-40}, {"top_p": 1e-10}, {"seed": 4}):
            assert text_of(raw.call(text_input="Tiny", max_tokens=20, exclude_input_in_output=True, **option)) == greedy


def test_banning_every_token_fails_that_request(server):
    with pytest.raises(InvalidRequestError, match="bans all 401 tokens"):
        server.client.generate("Hi", bad_word_ids=[[token] for token in range(VOCABULARY)])
    with pytest.raises(GenerationError, match="every token is banned"):
        server.client.generate([5], bad_word_ids=[[5, token] for token in range(VOCABULARY)])


def test_a_prompt_at_the_limit_is_scored_and_ends_as_length(server):
    answer = server.client.generate([7, 8] * 1023 + [9], prompt_logprobs=True, top_logprobs=2, ignore_eos=True)
    assert (answer.finish_reason, answer.num_output_tokens, len(answer.prompt_tokens)) == ("length", 1, 2047)


def test_nan_fails_one_request_and_nothing_that_it_wrote_is_reused(server):
    prefix = list(range(100, 170))
    for _ in range(2):
        with pytest.raises(GenerationError, match="NaN"):
            server.client.generate(prefix + poison.NAN + prefix, temperature=1)
    assert server.client.generate(prefix, max_tokens=40).cached_tokens == 0


def test_unlike_neighbours_each_equal_their_solo_run(server):
    kinds = [{}, seeded(2, 30), {"frequency_penalty": 2}, {"typical_p": 0.5, "seed": 1}, {"temperature": 1}]
    requests = [(f"Number {i}", {"max_tokens": 30} | kind) for i, kind in enumerate(kinds)]
    for number, together in list(server.client.as_completed(requests)):
        prompt, options = requests[number]
        assert server.client.generate(prompt, **options | {"seed": together.seed}).tokens == together.tokens


def test_overload_is_refused_and_every_request_gets_one_end(server):
    with RawStream(server.url) as raw:
        for _ in range(10 * LIMIT):
            raw.send(ENDLESS | {"max_tokens": 150})
        answers, refusals = [], []
        for _ in range(10 * LIMIT):
            try:
                answers.extend(raw.responses())
            except RawError as error:
                refusals.append(str(error))
    assert len(answers) + len(refusals) == 10 * LIMIT
    assert min(len(answers), len(refusals)) >= LIMIT - 1
    assert all(f"limit is {LIMIT} (max_concurrent_requests)" in refusal for refusal in refusals)


def test_the_client_types_overload_and_a_batch_waits_it_out(server, neighbour):
    neighbour.answer()
    server.wait_idle()
    with contextlib.closing(server.client.stream("Full", num_return_sequences=LIMIT, **seeded(1, 2000))) as full:
        next(full)
        with pytest.raises(OverloadedError):
            server.client.generate("One more")
    answers = server.client.generate_batch(["Hi"] * 3 * LIMIT, concurrency=3 * LIMIT, max_tokens=20, ignore_eos=True)
    assert [answer.num_output_tokens for answer in answers] == [20] * 3 * LIMIT


@pytest.mark.parametrize(
    "inputs",
    [
        ENDLESS | {"stream": True},
        ENDLESS,
        {"input_ids": [5], "sampling_parameters": seeded(1, 2000)},
    ],
    ids=["streamed", "not streamed", "direct"],
)
def test_a_cancelled_grpc_request_stops_the_engine(server, neighbour, inputs):
    before = server.metric("generated_tokens_total")
    with RawStream(server.url) as raw:
        raw.send(inputs, "llm" if "input_ids" in inputs else "ensemble")
        neighbour.answer()
        wait_until(lambda: server.metric("requests_running") == 1)
    server.wait_idle()
    assert server.metric("generated_tokens_total") - before < 1900


def test_requests_cancelled_in_prefill_and_in_the_queue_never_generate(server, neighbour):
    neighbour.answer()
    server.wait_idle()
    before = server.metric("generated_tokens_total")
    with RawStream(server.url) as raw:
        for first in range(3):
            raw.send({"text_input": str([first] + poison.SLOW * 200), "sampling_parameters": {"prompt_format": "ids"}})
        wait_until(lambda: server.metric("requests_waiting") >= 2)
    server.wait_idle()
    assert server.metric("generated_tokens_total") == before


def test_leaving_a_streamed_http_call_or_a_client_s_generator_stops_the_engine(server):
    before, body = server.metric("generated_tokens_total"), json.dumps(ENDLESS | {"stream": True})
    head = f"POST /v2/models/ensemble/generate_stream HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", int(server.http.rpartition(":")[2]))) as connection:
        connection.sendall((head + body).encode())
        assert connection.recv(12) == b"HTTP/1.1 200"
    for _ in server.client.stream("Go on", **seeded(1, 2000)):
        break
    for _ in range(20):  # at the last token
        next(server.client.stream("Go on", max_tokens=2))
    server.wait_idle()
    assert server.metric("generated_tokens_total") - before < 1900


def test_a_client_that_does_not_read_loses_nothing(server, solo):
    unread = server.client.stream("Beside", **seeded(1, 150))
    first = next(unread)
    server.wait_idle()
    assert first.text + "".join(part.text for part in unread) == solo[0]


def test_a_dead_tokenising_child_is_replaced(server):
    chat = [{"role": "user", "content": "Hello"}]
    expected = server.client.chat(chat, max_tokens=3).text
    for child in server.processes("llm_python.text.lane"):
        child.kill()
    assert server.client.chat(chat, max_tokens=3).text == expected
