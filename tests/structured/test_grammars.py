"""Structured output and the watermark, through the real server."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch

from bulkhead import InvalidRequestError
from testbed.checkpoints import VOCABULARY
from testbed.server import Server, http, wait_until

WORD = {"type": "string", "maxLength": 12}
TREE = {"type": "object", "properties": {"leaf": {"type": "boolean"}, "next": {"$ref": "#/$defs/tree"}}}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    closed(name=WORD, age={"type": "integer", "minimum": 3, "maximum": 117}),
    {"type": "array", "items": {"enum": ["red", "grün", "青", 7, None]}, "minItems": 2, "maxItems": 5},
    closed(day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    {"anyOf": [closed(kind={"const": "cat"}, lives={"enum": [1, 9]}), closed(kind={"const": "dog"}, tag=WORD)]},
    {"$defs": {"tree": TREE | {"required": ["leaf"], "additionalProperties": False}}, "$ref": "#/$defs/tree"},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD, {"type": "null"}], "items": False, "minItems": 3},
    closed(share={"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.01}, who=closed(first=WORD)),
    {"type": ["string", "null"], "minLength": 2, "maxLength": 6},
]
SLOW = {"enum": [f"{number:x} is word {number}" for number in range(70000)]}


@pytest.fixture(scope="module")
def server(tiny):
    """A random model has no liking for JSON, so all that is right in its answers is the grammar's doing."""
    with Server("--model-id", tiny()) as running:
        yield running


def sampled(server, count):
    def one(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        return server.client.generate("JSON:", json_schema=schema, temperature=1, seed=seed, max_tokens=200)

    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(one, range(count)))


def test_200_sampled_answers_validate_and_a_killed_worker_changes_none(server):
    calm = sampled(server, 32)
    restarts, tokens = server.metric("restarts_total"), server.metric("generated_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sampled, server, 240)
        wait_until(lambda: server.metric("generated_tokens_total") > tokens + 200)
        server.worker().kill()
        assert not running.done()
        answers = running.result()
    assert server.metric("restarts_total") == restarts + 1
    assert [answer.token_ids for answer in answers[:32]] == [answer.token_ids for answer in calm]
    assert len({answer.text for answer in answers}) > 100
    finished = {seed: answer for seed, answer in enumerate(answers) if answer.finish_reason == "eos"}
    assert len(finished) >= 200
    for seed, answer in finished.items():
        jsonschema.validate(
            json.loads(answer.text), SCHEMAS[seed % len(SCHEMAS)], format_checker=jsonschema.FormatChecker()
        )


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-f]{2}"}, r"[0-9]{3}-[a-f]{2}"),
        ({"choices": ["yes", "no", "🤷 maybe"]}, "yes|no|🤷 maybe"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(ab){2,4}"}, "(ab){2,4}"),
        ({"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": '{"type": "null"}'}, "null"),
        ({"regex": "[a-z]{5,9}", "end_id": 30}, "[a-z]{5,9}"),
    ],
)
def test_each_kind_of_grammar_holds_over_grpc_and_tritons_http(server, options, pattern):
    options = options | {"temperature": 1, "seed": 3, "exclude_input_in_output": True}
    answer = server.client.generate("Say:", **options)
    assert re.fullmatch(pattern, answer.text)
    assert answer.finish_reason == "eos"
    body = {"text_input": "Say:", "sampling_parameters": json.dumps(options)}
    _, text = http(f"{server.http}/v2/models/ensemble/generate", json.dumps(body).encode())
    assert json.loads(text)["text_output"] == answer.text


def test_log_probabilities_are_the_models_own_under_a_grammar_and_the_watermark(server):
    free = server.client.generate("Paris is in", max_tokens=1, top_logprobs=5)
    held = server.client.generate("Paris is in", regex="[0-9]", watermark=True, presence_penalty=1, top_logprobs=5)
    assert held.tokens[0].top == free.tokens[0].top
    assert held.tokens[0].log_prob < free.tokens[0].top[-1].log_prob


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "(a"}, "regex cannot be used.*unclosed"),
        ({"json_schema": "{"}, "json_schema cannot be used"),
        ({"json_schema": {"type": "strng"}}, "json_schema cannot be used.*strng"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "json_schema cannot be used.*minimum"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"const": "\ud800"}}, "lone surrogate"),
        ({"grammar": "root ::= missing"}, "grammar cannot be used.*missing"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices"),
        ({"regex": "a", "ignore_eos": True}, "leave out ignore_eos"),
        ({"guided_decoding_guide": "a"}, "guided_decoding_guide_type"),
        ({"regex": "[0-9]+", "resume_ids": [100]}, "resume_ids is not the start"),
    ],
)
def test_a_grammar_that_cannot_be_used_is_refused_with_the_cause(server, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        server.client.generate("Say:", **options)
    server.wait_idle()


def test_a_large_grammar_leaves_the_stream_beside_it_unchanged(server):
    options = {"max_tokens": 60, "temperature": 1, "seed": 1, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.client.generate, "Say:", json_schema=SLOW)
        beside = "".join(part.text for part in server.client.stream("Once", **options))
        assert json.loads(large.result().text) in SLOW["enum"]
    assert beside == server.client.generate("Once", **options).text


def z_score(ids, rows=VOCABULARY):
    """The paper's test, with text-generation-inference's green lists. A repeated pair counts once."""
    pairs = set(zip(ids, ids[1:], strict=False))  # noqa: RUF007
    green = sum(
        token in torch.randperm(rows, generator=torch.Generator().manual_seed(15485863 * before))[: rows // 2]
        for before, token in pairs
    )
    return (green - len(pairs) / 2) / math.sqrt(len(pairs) / 4)


def test_a_watermarked_text_is_detected_and_a_plain_one_is_not(server):
    def score(watermark):
        options = {"max_tokens": 200, "temperature": 1, "seed": 5, "ignore_eos": True, "watermark": watermark}
        return z_score(server.client.generate("The history of shipbuilding", **options).token_ids)

    with ThreadPoolExecutor(2) as pool:
        marked, plain = pool.map(score, (True, False))
    print(f"z is {marked:.1f} with the watermark and {plain:.1f} without")
    assert marked > 4
    assert abs(plain) < 2.5
