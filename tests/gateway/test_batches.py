"""What the gateway alone decides about large bodies and batches. The ensemble is a script."""

import json

import pytest
from starlette.testclient import TestClient

from bulkhead.gateway.app import create_app
from bulkhead.gateway.upstream import Upstream
from bulkhead.wire import Generation
from llm_python.contract.limits import Limits
from llm_python.contract.results import Info, TokenDetail
from llm_python.contract.settings import Settings

INFO = Info("m", "a/b", None, "float32", "cpu", 1, 512, Limits(400, 99, 100, 128, (2,)), {}, "", {})


def part(index=0, prompt=()):
    return Generation("b", [TokenDetail(7, "b", -1.0)], "length", 1, 1, 0, 0, None, list(prompt), index)


class Ensemble:
    model = "ensemble"

    def __init__(self, *parts):
        self.parts, self.requests = parts, 0

    async def info(self):
        return INFO

    async def request(self, prompt, options, stream):
        self.requests += 1
        for each in self.parts:
            yield each

    def post(self, path, body):
        app = create_app(Settings(), [Upstream(self, None)], "", lambda *_, **__: 0)
        return TestClient(app).post(path, json=body)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"prompt": [1] * 2**20}, 413, "commas, colons and opening brackets: the limit is 1048576"),
        (dict.fromkeys(range(20000), 1), 400, "an object has 20000 members"),
        ({"prompt": "a", "logit_bias": dict.fromkeys(range(20000), "a")}, 400, "logit_bias has 20000 members"),
        ({"prompt": ["a"] * 128, "regex": "a" * 2**20}, 400, "counted for each of 128 prompts"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "has 130 sequences: the limit is 128"),
    ],
    ids=["values", "fields", "members", "copies", "sequences"],
)
def test_what_would_hold_up_other_streams_or_can_never_fit_is_refused_before_it_is_sent(body, status, said):
    ensemble = Ensemble(part())
    response = ensemble.post("/v1/completions", body)
    assert (response.status_code, ensemble.requests) == (status, 0)
    assert said in response.text


def test_a_full_batch_of_long_prompts_passes():
    response = Ensemble(part()).post("/v1/completions", {"prompt": [[1] * 8000] * 128})
    assert [choice["index"] for choice in response.json()["choices"]] == list(range(128))


def test_a_list_of_bad_entries_is_given_up_at_the_first():
    body = {"messages": [{"role": "user", "tool_calls": [1, 2]}], "modalities": ["audio", "video"]}
    said = Ensemble().post("/v1/chat/completions", body).json()["error"]["message"]
    assert [problem.split()[0] for problem in said.split("; ")] == ["messages.0.tool_calls.0", "modalities.0"]


def test_every_streamed_choice_has_the_prompts_scores_though_another_overtakes_the_first():
    ensemble = Ensemble(part(1), part(0, [TokenDetail(5, "a")]), part(2))

    def events(path, body):
        lines = ensemble.post(path, body | {"stream": True}).text.split("\n\n")[:-2]
        return [json.loads(line.removeprefix("data: ")) for line in lines]

    chunks = events("/v1/completions", {"prompt": "a", "n": 3, "echo": True, "logprobs": 0})
    assert [chunk["choices"][0]["logprobs"]["tokens"] for chunk in chunks] == [["a", "b"]] * 3
    scored = {"text": "a", "sampling_params": {"n": 3}, "return_logprob": True, "logprob_start_len": 0}
    listed = [event["meta_info"]["input_token_logprobs"] for event in events("/generate", scored)]
    assert listed == [[[None, 5, None]]] * 3
