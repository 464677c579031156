"""The dialect of text-generation-inference."""

import contextlib
import re
from collections.abc import AsyncGenerator
from importlib import metadata
from typing import Any, Literal, NotRequired

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from bulkhead.gateway.dialect import Body, Current, Dialect, EventStream, Exchange, Texts, answer, documented, parse
from bulkhead.gateway.upstream import ROOM_LEFT, Ask, best
from bulkhead.wire import Generation
from llm_python.contract import limits
from llm_python.contract.errors import InvalidRequestError, quote
from llm_python.contract.options import Integer, Real
from llm_python.contract.results import TokenDetail


class TgiGrammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: dict[str, Any] | str

    def option(self) -> dict[str, Any]:
        if self.type == "json_schema" and isinstance(self.value, dict) and "schema" in self.value:
            return {"json_schema": self.value["schema"]}
        return {"regex" if self.type == "regex" else "json_schema": self.value}


class TgiParameters(Body):
    do_sample: bool = False
    temperature: Real | None = None
    top_k: Integer | None = None
    top_p: Real | None = None
    typical_p: Real | None = None
    repetition_penalty: Real | None = None
    frequency_penalty: Real | None = None
    max_new_tokens: Integer | None = None
    stop: Texts | None = None
    truncate: Integer | None = None
    seed: Integer | None = None
    best_of: Integer = 1
    top_n_tokens: Integer = 0
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    watermark: bool = False
    grammar: TgiGrammar | None = None
    adapter_id: str | None = None

    @property
    def samples(self) -> bool:
        filtered = any(value is not None for value in (self.top_k, self.top_p, self.typical_p))
        return self.temperature != 0 and (self.do_sample or filtered or self.temperature not in (None, 1))


class TgiRequest(Body):
    inputs: str
    parameters: TgiParameters = TgiParameters()
    stream: bool = False


class TgiError(TypedDict):
    error: str
    error_type: str


class TgiToken(TypedDict):
    id: int
    text: str
    logprob: float | None
    special: NotRequired[bool]


class TgiSequence(TypedDict):
    finish_reason: str
    generated_tokens: int
    seed: int | None
    prefill: list[TgiToken]
    tokens: list[TgiToken]
    top_tokens: NotRequired[list[list[TgiToken]]]
    generated_text: NotRequired[str]
    best_of_sequences: NotRequired[list["TgiSequence"]]


class TgiAnswer(TypedDict):
    generated_text: str
    details: NotRequired[TgiSequence]


class TgiEvent(TypedDict):
    index: int
    token: TgiToken
    top_tokens: NotRequired[list[TgiToken]]
    generated_text: str | None
    details: dict[str, str | int | None] | None


class TgiSpan(TypedDict):
    id: int
    text: str
    start: int
    stop: int


TGI = Dialect(
    statuses={"validation": 422, "overloaded": 429, "generation": 424, "unavailable": 503},
    error_type=TgiError,
    error_body=lambda error, _: TgiError(error=str(error), error_type=error.kind),
    names={
        "max_new_tokens": "max_tokens",
        "top_n_tokens": "top_logprobs",
        "best_of": "num_return_sequences",
        "decoder_input_details": "prompt_logprobs",
        "stop": "stop_words",
    },
    refuses_in_stream=True,
)
_IMAGE = re.compile(r"!\[\]\(([^()]*)\)")
_FINISH_REASONS = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}
router = APIRouter(tags=["TGI"])


@router.post("/", **documented(list[TgiAnswer], TGI, body=TgiRequest, event=TgiEvent))
async def generate_or_stream(exchange: Current) -> Response:
    """A stream if `stream` is set, or else a list of one answer."""
    request = parse(TgiRequest, exchange.json())
    return await respond(exchange, request, listed=True)


@router.post("/generate_stream", **documented(None, TGI, body=TgiRequest, event=TgiEvent))
async def generate_stream(exchange: Current) -> Response:
    """One event for each token."""
    return EventStream(exchange, _events(exchange, parse(TgiRequest, exchange.json())))


@router.post("/tokenize", **documented(list[TgiSpan], TGI, body=TgiRequest))
async def tokenize(exchange: Current) -> Response:
    request = parse(TgiRequest, exchange.json())
    reading = await exchange.upstream.client.tokenize(request.inputs, truncate=request.parameters.truncate)
    spans = zip(reading.ids, reading.offsets, strict=True)
    return answer([TgiSpan(id=i, text=reading.text[start:stop], start=start, stop=stop) for i, (start, stop) in spans])


@router.get("/info", **documented(dict[str, str | int | None], TGI))
async def info(exchange: Current) -> Response:
    found = await exchange.upstream.info()
    return answer(
        {
            "model_id": found.name,
            "model_sha": found.revision,
            "model_dtype": f"torch.{found.dtype}",
            "model_device_type": found.device,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": found.limits.max_open_sequences,
            "max_best_of": limits.MAX_SEQUENCES,
            "max_stop_sequences": limits.MAX_WORDS,
            "max_input_tokens": found.limits.max_input_tokens,
            "max_input_length": found.limits.max_input_tokens,
            "max_total_tokens": found.limits.max_total_tokens,
            "max_batch_total_tokens": found.pool_tokens,
            "max_client_batch_size": limits.MAX_ROWS,
            "router": "bulkhead",
            "version": metadata.version("bulkhead"),
        }
    )


async def respond(exchange: Exchange, request: TgiRequest, listed: bool = False) -> Response:
    if request.stream:
        return EventStream(exchange, _events(exchange, request))
    parameters = request.parameters
    detailed = parameters.details or parameters.decoder_input_details
    (answers,) = await exchange.upstream.generate([await _ask(exchange, request, detailed or parameters.best_of > 1)])
    prefill = [TgiToken(id=token.id, text=token.text, logprob=token.log_prob) for token in answers[0].prompt_tokens]
    first, *others = best(answers)
    result = TgiAnswer(generated_text=_text(request, first.text, first))
    if detailed:
        result["details"] = _sequence(parameters, first, prefill)
        for other in others:
            sequence = _sequence(parameters, other, prefill)
            sequence["generated_text"] = _text(request, other.text, other)
            result["details"].setdefault("best_of_sequences", []).append(sequence)
    counts = {"x-prompt-tokens": str(first.num_input_tokens), "x-generated-tokens": str(first.num_output_tokens)}
    return answer([result] if listed else result, headers=counts)


async def _ask(exchange: Exchange, request: TgiRequest, log_probs: bool) -> Ask:
    parameters = request.parameters
    if parameters.adapter_id:
        raise InvalidRequestError(f"adapter_id is {quote(parameters.adapter_id)}: merge the adapter into the model")
    if parameters.max_new_tokens == 0:
        raise InvalidRequestError("max_new_tokens is 0: it should be at least 1")
    options = {"temperature": 1} | parameters.options(TGI.names) | ROOM_LEFT | {"return_log_probs": log_probs}
    options |= {} if parameters.samples else {"temperature": 0}
    options |= parameters.grammar.option() if parameters.grammar else {}
    if (await exchange.upstream.info()).limits.image_token is None:
        return Ask(request.inputs, options)
    return Ask(_IMAGE.sub("<image>", request.inputs), options | {"image": _IMAGE.findall(request.inputs)})


async def _events(exchange: Exchange, request: TgiRequest) -> AsyncGenerator[list[Any], None]:
    parameters, pieces = request.parameters, []
    if parameters.best_of > 1 or parameters.decoder_input_details:
        raise InvalidRequestError("best_of above 1 and decoder_input_details need a request that is not streamed")
    async with contextlib.aclosing(exchange.upstream.stream([await _ask(exchange, request, log_probs=True)])) as parts:
        async for _, part in parts:
            pieces.append(part.text)
            events = []
            for index, token in enumerate(part.tokens, part.num_output_tokens - len(part.tokens) + 1):
                events.append(TgiEvent(index=index, token=_token(token), generated_text=None, details=None))
                if token.top:
                    events[-1]["top_tokens"] = list(map(_token, token.top))
            if part.finish_reason:
                events[-1]["generated_text"] = _text(request, "".join(pieces), part)
            if part.finish_reason and parameters.details:
                events[-1]["details"] = {
                    "finish_reason": _FINISH_REASONS[part.finish_reason],
                    "generated_tokens": part.num_output_tokens,
                    "input_length": part.num_input_tokens,
                    "seed": part.seed if parameters.samples else None,
                }
            yield events


def _text(request: TgiRequest, text: str, last: Generation) -> str:
    return (request.inputs if request.parameters.return_full_text else "") + text + (last.stop_string or "")


def _token(token: TokenDetail) -> TgiToken:
    return TgiToken(id=token.id, text=token.text, logprob=token.log_prob, special=token.special)


def _sequence(parameters: TgiParameters, generation: Generation, prefill: list[TgiToken]) -> TgiSequence:
    sequence = TgiSequence(
        finish_reason=_FINISH_REASONS[str(generation.finish_reason)],
        generated_tokens=generation.num_output_tokens,
        seed=generation.seed if parameters.samples else None,
        prefill=prefill,
        tokens=list(map(_token, generation.tokens)),
    )
    if parameters.top_n_tokens:
        sequence["top_tokens"] = [list(map(_token, token.top)) for token in generation.tokens]
    return sequence
