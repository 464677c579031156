"""/v1/chat/completions."""

import contextlib
import secrets
from collections.abc import AsyncGenerator
from typing import Any, NotRequired

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from bulkhead.gateway.dialect import Current, EventStream, Exchange, answer, documented, parse
from bulkhead.gateway.openai import protocol
from bulkhead.gateway.openai.chat_request import ChatRequest, plan
from bulkhead.gateway.openai.parser import CallDelta, TurnParser
from bulkhead.gateway.openai.protocol import OPENAI, Chunks, Envelope
from bulkhead.gateway.openai.tools import call_id
from bulkhead.gateway.openai.turn import Turn
from bulkhead.gateway.upstream import Ask
from bulkhead.wire import Generation
from llm_python.contract.results import TokenDetail

router = APIRouter(tags=["OpenAI"])


class ChatScore(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]
    top_logprobs: NotRequired[list["ChatScore"]]


class ToolCall(TypedDict):
    id: str
    type: str
    function: dict[str, str]


class AssistantMessage(TypedDict):
    role: str
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: dict[str, list[ChatScore]] | None
    finish_reason: str | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


class ChatChange(TypedDict):
    index: int
    delta: dict[str, str | list[dict[str, Any]]]
    logprobs: dict[str, list[ChatScore]] | None
    finish_reason: str | None


class ChatChunk(Envelope):
    choices: list[ChatChange]


@router.post("/v1/chat/completions", **documented(ChatCompletion, OPENAI, body=ChatRequest, event=ChatChunk))
async def chat(exchange: Current) -> Response:
    request = parse(ChatRequest, exchange.json())
    info = await protocol.find_model(exchange, request.model)
    ask, turn = await plan(request, info, exchange.upstream.client)
    head = protocol.envelope(f"chatcmpl-{exchange.id}", "chat.completion" + ".chunk" * request.stream, info)
    if request.stream:
        return EventStream(exchange, _events(exchange, ask, turn, Chunks(head, request.stream_options)))
    (answers,) = await exchange.upstream.generate([ask])
    choices = [_choice(whole, TurnParser(turn)) for whole in answers]
    return answer(ChatCompletion(**head, choices=choices) | {"usage": protocol.usage([answers])})


def _choice(whole: Generation, parser: TurnParser) -> ChatChoice:
    delta = parser.push(whole.text, final=True)
    message = AssistantMessage(role="assistant", content=(delta.content or None) if delta.calls else delta.content)
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message["tool_calls"] = list(map(_new_call, delta.calls))
    return ChatChoice(index=whole.index, message=message, logprobs=_scores(whole), finish_reason=_finish(whole, parser))


async def _events(exchange: Exchange, ask: Ask, turn: Turn, chunks: Chunks) -> AsyncGenerator[list[Any], None]:
    parsers: dict[int, TurnParser] = {}
    async with contextlib.aclosing(exchange.upstream.stream([ask])) as parts:
        async for _, part in parts:
            changes: list[dict[str, Any]] = []
            if part.index not in parsers:
                parsers[part.index] = TurnParser(turn)
                changes.append({"delta": {"role": "assistant", "content": ""}})
            delta = parsers[part.index].push(part.text, final=bool(part.finish_reason))
            calls = [
                {"index": call.index, **(_new_call(call) if call.name else {"function": {"arguments": call.arguments}})}
                for call in delta.calls
            ]
            fields = {"reasoning_content": delta.reasoning, "content": delta.content, "tool_calls": calls}
            if (scores := _scores(part)) or any(fields.values()):
                changes.append({"delta": {name: value for name, value in fields.items() if value}, "logprobs": scores})
            if part.finish_reason:
                changes.append({"finish_reason": _finish(part, parsers[part.index])})
            blank: dict[str, Any] = {"index": part.index, "delta": {}, "logprobs": None, "finish_reason": None}
            yield chunks.of(0, part, [blank | change for change in changes])
    yield chunks.closing()


def _new_call(call: CallDelta) -> ToolCall:
    function = {"name": str(call.name), "arguments": call.arguments}
    return ToolCall(id=call_id(secrets.token_hex()), type="function", function=function)


def _finish(part: Generation, parser: TurnParser) -> str | None:
    return "tool_calls" if parser.calls and part.finish_reason == "eos" else protocol.finish_reason(part)


def _scores(part: Generation) -> dict[str, list[ChatScore]] | None:
    def score(token: TokenDetail) -> ChatScore:
        return ChatScore(token=token.text, logprob=token.log_prob, bytes=list(token.text.encode()))

    if not part.log_probs:
        return None
    return {"content": [{**score(token), "top_logprobs": list(map(score, token.top))} for token in part.tokens]}
