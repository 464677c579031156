"""Requests that must be refused, as the ensemble's inputs, each with a pattern for what its error must say.

They suit a model with a context of at most 8192 tokens and a vocabulary below 60,000.
"""

import json
import math
from typing import Any

from llm_python.contract import limits

Case = tuple[dict[str, Any], str]


def _case(said: str, text: str | bytes = "Hello", **inputs: Any) -> Case:
    return {"text_input": text, **inputs}, said


def _json(said: str, text: str = "Hello", **options: Any) -> Case:
    return _case(said, text, sampling_parameters=options)


def _messages(said: str, messages: Any) -> Case:
    return _json(said, json.dumps(messages), prompt_format="messages")


def past_the_limits() -> dict[str, Case]:
    words, listed = limits.MAX_WORDS + 1, limits.MAX_LISTED_TOKENS + 1
    return {
        "20 MB of text": _case("text_input is 20000000 bytes: the limit is 8388608", "a b " * 5_000_000),
        "8 MB of text": _case(r"more than \d+ tokens: the limit is \d+ \(max_input_tokens\)", "a b " * 2_000_000),
        "8 MB without a space": _case("max_input_tokens", "xq" * 4_000_000),
        "a long prompt": _json(r"the prompt has 9000 tokens: the limit is \d+", str([5] * 9000), prompt_format="ids"),
        "a long output": _case(r"max_tokens is 100000: .* the limit is \d+", max_tokens=100_000),
        "parameters": _case("bytes: the limit is 2097152", sampling_parameters=" " * 3_000_000),
        "stop words": _case(f"stop_words has {words} entries: the limit is 256", stop_words=["a"] * words),
        "a long stop word": _case("stop_words.0 is .*at most 1024", stop_words="a" * 1025),
        "bad words": _json("bad_words is .*at most 256", bad_words=["a"] * words),
        "stop ids": _json("stop_token_ids is .*at most 16384", stop_token_ids=[1] * listed),
        "biases": _json("logit_bias is .*at most 16384", logit_bias=dict.fromkeys(range(listed), 1)),
        "resumed tokens": _json("resume_ids has 600000 tokens", resume_ids=[1] * 600_000),
        "alternatives": _json("top_logprobs is 1000000: .* 64", top_logprobs=10**6),
        "alternatives in all": _json("alternatives at once", top_logprobs=64, num_return_sequences=20, max_tokens=2000),
        "biases in all": _json("over all sequences", stop_token_ids=[1] * 16384, num_return_sequences=20),
        "sequences": _case("num_return_sequences is 129: .* 128", num_return_sequences=129),
        "messages": _messages("16385 messages: the limit is 16384", [{"role": "user", "content": ""}] * 16385),
        "rows": ({"text_input": [["a"]] * (limits.MAX_ROWS + 1)}, "batch-size must be <= 256"),
    }


def malformed() -> dict[str, Case]:
    floats = ("temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "presence_penalty", "length_penalty")
    return {
        **{f"{name} NaN": _case(f"{name} is nan", **{name: math.nan}) for name in floats},  # type: ignore[arg-type]
        "infinity": _json("frequency_penalty is inf", frequency_penalty=math.inf),
        "NaN bias": _json("logit_bias.5 is nan", logit_bias={5: math.nan}),
        "no penalty": _case("repetition_penalty is 0.0: .* 0.01", repetition_penalty=0),
        "fractional top_k": _json("top_k is 0.01", top_k=0.01),
        "a switch for a number": _json("max_tokens is True", max_tokens=True),
        "huge seed": _json(f"seed is {2**64}", seed=2**64),
        "no tokens": _case("max_tokens is 0: .* 1", max_tokens=0),
        "min above max": _case("min_tokens is 9: the limit is 8", min_length=9, max_tokens=8),
        "negative id": _json("the prompt has the token id -1: ids run from 0", "[3, -1]", prompt_format="ids"),
        "id past int32": _json("the token id 4294967301", "[4294967301]", prompt_format="ids"),
        "bias id": _json("logit_bias has the token id 60000", logit_bias={60000: 1}),
        "stop id": _json("stop_token_ids has the token id -1", stop_token_ids=[-1]),
        "end id": _case("end_id has the token id 60000", end_id=60000),
        "no ids": _json("the prompt is empty", "[]", prompt_format="ids"),
        "not ids": _json("JSON array of token ids", "[1.5]", prompt_format="ids"),
        "invalid UTF-8": _case("not valid UTF-8: invalid start byte at byte 2", b"ab\xff"),
        "invalid stop": _case("stop_words is .*not valid UTF-8", stop_words=[b"\xff"]),
        "surrogate stop": _json("stop_words", stop=["\ud800"]),
        "surrogate message": _messages("surrogate", [{"role": "user", "content": "\ud800"}]),
        "odd key": _case(r"unknown option 'a\\x00b'", sampling_parameters={"a\0b": 1}),
        "misspelt": _json("unknown option 'temprature'", temprature=1),
        "twice": _case("'top_k' is given twice, as 3 and 4", top_k=3, sampling_parameters={"top_k": 4}),
        "not JSON": _case("sampling_parameters is .*not valid JSON", sampling_parameters="{"),
        "deep JSON": _case("sampling_parameters is .*not valid JSON", sampling_parameters="[" * 100_000),
        "not an object": _case("should be a JSON object", sampling_parameters="[]"),
        "no messages": _messages("at least one", []),
        "no content": _messages("content of message 0", [{"role": "user"}]),
        "beams": _case("beam_width is 4", beam_width=4),
    }
