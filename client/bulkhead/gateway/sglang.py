"""The dialect of SGLang's runtime, which its frontend language speaks."""

import contextlib
import secrets
from collections.abc import AsyncGenerator, Sequence
from importlib import metadata
from typing import Any, NamedTuple, NotRequired

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from bulkhead.gateway.dialect import (
    Batch,
    Body,
    Current,
    Dialect,
    EventStream,
    Exchange,
    Ids,
    SamplingFields,
    Texts,
    answer,
    documented,
    is_batch,
)
from bulkhead.gateway.upstream import Ask
from bulkhead.wire import Generation, Prompt
from llm_python.contract.errors import InvalidRequestError
from llm_python.contract.options import Integer
from llm_python.contract.results import TokenDetail

Scored = tuple[float | None, int, str | None]


class SglangSampling(SamplingFields):
    max_new_tokens: Integer | None = None
    min_new_tokens: Integer | None = None
    sampling_seed: Integer | None = None
    stop_regex: list[str] = Field([], max_length=0, description="The frontend sends an empty list.")
    no_stop_trim: bool = False
    ebnf: str | None = None
    spaces_between_special_tokens: bool = Field(True, description="As in SGLang, no effect with a fast tokenizer.")


class SglangRequest(Body):
    """In a batch, each list has an entry for each prompt."""

    text: str | Batch[str] | None = None
    input_ids: Ids | Batch[Ids] | None = None
    image_data: str | Batch[str | Texts | None] | None = None
    sampling_params: SglangSampling | Batch[SglangSampling] = SglangSampling()
    rid: str | Batch[str] | None = None
    stream: bool = False
    return_logprob: bool | Batch[bool] = False
    logprob_start_len: Integer | Ids = -1
    top_logprobs_num: Integer | Ids = 0
    return_text_in_logprobs: bool = False


class SglangCause(TypedDict):
    message: str


class SglangError(TypedDict):
    error: SglangCause


class SglangMeta(TypedDict):
    id: str
    finish_reason: dict[str, str | int] | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    input_token_logprobs: NotRequired[list[Scored]]
    output_token_logprobs: NotRequired[list[Scored]]
    input_top_logprobs: NotRequired[list[list[Scored] | None]]
    output_top_logprobs: NotRequired[list[list[Scored]]]


class SglangAnswer(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: SglangMeta
    index: NotRequired[int]


SGLANG = Dialect(
    statuses={"validation": 400, "overloaded": 503, "unavailable": 503},
    error_type=SglangError,
    error_body=lambda error, _: SglangError(error=SglangCause(message=str(error))),
    names={
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "n": "num_return_sequences",
        "sampling_seed": "seed",
        "stop": "stop_words",
        "ebnf": "grammar",
        "top_logprobs_num": "top_logprobs",
    },
    end_marker=b"data: [DONE]\n\n",
)
router = APIRouter(tags=["SGLang"])


def is_request(body: dict[str, Any]) -> bool:
    """TGI has a route of the same name."""
    return "inputs" not in body and any(name in body for name in ("text", "input_ids", "sampling_params"))


@router.get("/model_info", **documented(dict[str, str | bool], SGLANG))
@router.get("/get_model_info", **documented(dict[str, str | bool], SGLANG))
async def model_info(exchange: Current) -> Response:
    path = (await exchange.upstream.info()).model_id
    return answer({"model_path": path, "tokenizer_path": path, "is_generation": True})


@router.get("/server_info", **documented(dict[str, str | int], SGLANG))
@router.get("/get_server_info", **documented(dict[str, str | int], SGLANG))
async def server_info(exchange: Current) -> Response:
    found = await exchange.upstream.info()
    return answer(
        {
            "model_path": found.model_id,
            "served_model_name": found.name,
            "dtype": found.dtype,
            "device": found.device,
            "tp_size": found.ranks,
            "context_length": found.limits.max_total_tokens,
            "max_req_input_len": found.limits.max_input_tokens,
            "max_total_num_tokens": found.pool_tokens,
            "version": metadata.version("bulkhead"),
        }
    )


@router.get("/flush_cache", **documented(str, SGLANG))
@router.post("/flush_cache", **documented(str, SGLANG))
async def flush_cache(exchange: Current) -> Response:
    """Later requests through this gateway reuse no prefix that is cached now."""
    exchange.upstream.cache_salt = secrets.token_hex(16)
    return answer("Cache flushed.")


class _Row(NamedTuple):
    id: str
    ask: Ask
    sampling: SglangSampling
    scores_from: int  # in the prompt


class _Sequence:
    """SGLang's every answer holds all that has come."""

    def __init__(self, row: _Row, prompt: list[TokenDetail], with_text: bool) -> None:
        self._row, self._with_text, self._prompt = row, with_text, prompt
        self._text = ""
        self._tokens: list[TokenDetail] = []

    def add(self, part: Generation) -> SglangAnswer:
        self._text += part.text + ((part.stop_string or "") if self._row.sampling.no_stop_trim else "")
        self._tokens += part.tokens
        self._prompt += part.prompt_tokens[self._row.scores_from :]
        reason: dict[str, str | int] | None = None
        if part.finish_reason == "length":
            reason = {"type": "length", "length": part.num_output_tokens}
        elif part.finish_reason:
            reason = {"type": "stop", "matched": part.stop_string or self._tokens[-1].id}
        meta = SglangMeta(
            id=self._row.id,
            finish_reason=reason,
            prompt_tokens=part.num_input_tokens,
            completion_tokens=part.num_output_tokens,
            cached_tokens=part.cached_tokens,
        )
        # As in SGLang, the first prompt token that is listed has no score.
        prompt = [TokenDetail(token.id, token.text) for token in self._prompt[:1]] + self._prompt[1:]
        if self._row.ask.options["return_log_probs"]:
            meta["input_token_logprobs"], meta["output_token_logprobs"] = (
                self._scores(prompt),
                self._scores(self._tokens),
            )
        if self._row.ask.options["top_logprobs"]:
            meta["input_top_logprobs"] = [self._scores(token.top) or None for token in prompt]
            meta["output_top_logprobs"] = [self._scores(token.top) for token in self._tokens]
        return SglangAnswer(text=self._text, output_ids=[token.id for token in self._tokens], meta_info=meta)

    def _scores(self, tokens: list[TokenDetail]) -> list[Scored]:
        return [(token.log_prob, token.id, token.text if self._with_text else None) for token in tokens]


async def respond(exchange: Exchange, request: SglangRequest) -> Response:
    rows, batched = _rows(request, exchange.id)
    batched = batched or rows[0].sampling.n > 1
    if request.stream:
        return EventStream(exchange, _events(exchange, request, rows, batched))
    results = []
    for row, answers in zip(rows, await exchange.upstream.generate([row.ask for row in rows]), strict=True):
        prompt: list[TokenDetail] = []  # it comes with the first answer, and is shared
        results += [_Sequence(row, prompt, request.return_text_in_logprobs).add(whole) for whole in answers]
    return answer(results if batched else results[0])


async def _events(
    exchange: Exchange, request: SglangRequest, rows: list[_Row], batched: bool
) -> AsyncGenerator[list[Any], None]:
    prompts: list[list[TokenDetail]] = [[] for _ in rows]
    sequences: dict[int, _Sequence] = {}
    async with contextlib.aclosing(exchange.upstream.stream([row.ask for row in rows])) as parts:
        async for number, part in parts:
            index = sum(row.sampling.n for row in rows[:number]) + part.index
            if index not in sequences:
                sequences[index] = _Sequence(rows[number], prompts[number], request.return_text_in_logprobs)
            event = sequences[index].add(part)
            if batched:
                event["index"] = index
            yield [event]


def _data_urls(given: str | Sequence[Any] | None) -> list[str]:
    """The frontend sends bare base64."""
    if isinstance(given, str):
        return [given if ":" in given[:16] else f"data:;base64,{given}"]
    return [url for entry in given or () for url in _data_urls(entry)]


def _rows(request: SglangRequest, request_id: str) -> tuple[list[_Row], bool]:
    """One for each prompt, and whether they came as a batch."""
    given: Any = request.input_ids if request.text is None else request.text
    if given is None or (request.text is not None and request.input_ids is not None):
        raise InvalidRequestError("give either text or input_ids")
    batched = is_batch(given)
    prompts: Sequence[Prompt] = given if batched else [given]

    def each(name: str) -> list[Any]:
        value = getattr(request, name)
        if not isinstance(value, list) or (name == "image_data" and not batched):
            return [value] * len(prompts)
        if len(value) != len(prompts):
            raise InvalidRequestError(f"{name} has {len(value)} entries: it needs {len(prompts)}, one for each prompt")
        return value

    rows: list[_Row] = []
    names = ("rid", "sampling_params", "image_data", "return_logprob", "logprob_start_len", "top_logprobs_num")
    for prompt, rid, sampling, image, scored, start, top in zip(prompts, *map(each, names), strict=True):
        if start < -1:
            raise InvalidRequestError(f"logprob_start_len is {start}: it should be at least -1")
        options = {"temperature": 1} | sampling.options(SGLANG.names)
        options |= {
            "default_max_tokens": 128,
            "image": _data_urls(image),
            "return_log_probs": scored,
            "prompt_logprobs": scored and start >= 0,
            "top_logprobs": top if scored else 0,
        }
        made = f"{request_id}-{len(rows)}" if batched else request_id
        rows.append(_Row(rid or made, Ask(prompt, options), sampling, start))
    return rows, batched
