"""A chat request, and the ask and the shape of turn that it comes to."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from bulkhead.async_client import AsyncClient
from bulkhead.gateway.dialect import Body
from bulkhead.gateway.openai import tools
from bulkhead.gateway.openai.protocol import LABEL, SamplingRequest
from bulkhead.gateway.openai.turn import END_THINK, Calling, Turn, thinking_after
from bulkhead.gateway.tgi import TgiGrammar
from bulkhead.gateway.upstream import ROOM_LEFT, Ask
from llm_python.contract.errors import InvalidRequestError, quote
from llm_python.contract.limits import MAX_MESSAGES, MAX_TOOLS
from llm_python.contract.options import Integer, parse_options
from llm_python.contract.results import Info

_ANY_OBJECT = {"type": "object"}
_GRAMMARS = ("json_schema", "regex", "choices")


class _Echoed(Body):
    """Clients send back the messages that they got, with fields of their own. The template sees them all."""

    model_config = ConfigDict(extra="allow")


class PastFunction(Body):
    model_config = ConfigDict(extra="ignore")  # some templates print every key
    name: str
    arguments: str | dict[str, Any]


class PastCall(_Echoed):
    id: str | None = None
    function: PastFunction


class ChatMessage(_Echoed):
    role: str
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class NamedSchema(Body):
    name: str = Field("", description=LABEL)
    description: str = Field("", description=LABEL)
    schema_: dict[str, Any] = Field(_ANY_OBJECT, alias="schema")
    strict: bool = Field(True, description="A schema is always followed.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: dict[str, Any] | str | None = Field(None, description="As in TGI's `grammar`.")

    def option(self) -> dict[str, Any]:
        if self.type == "json_schema" and self.json_schema and self.value is None:
            return {"json_schema": self.json_schema.schema_}
        if not self.json_schema and self.value is not None and self.type != "text":
            return TgiGrammar(type="json" if self.type == "json_object" else self.type, value=self.value).option()
        if not self.json_schema and self.value is None and self.type in ("text", "json_object"):
            return {} if self.type == "text" else {"json_schema": _ANY_OBJECT}
        raise InvalidRequestError(
            f"response_format has the type {self.type}: json_schema takes `json_schema`, json and regex take `value`, "
            "and text takes neither"
        )


class ChatRequest(SamplingRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: Integer | None = None
    logprobs: bool = False
    top_logprobs: Integer | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = Field(None, description="`none` turns thinking off. There are no degrees.")
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    metadata: dict[str, Any] = Field({}, description=LABEL)
    prompt_cache_key: str = Field("", description=LABEL)
    safety_identifier: str = Field("", description=LABEL)


async def plan(request: ChatRequest, info: Info, client: AsyncClient) -> tuple[Ask, Turn]:
    tool_format = tools.format_of(info.chat_template)
    calling = _calling(request, tool_format)
    messages = tools.for_template([message.model_dump(exclude_none=True) for message in request.messages], tool_format)

    variables = request.chat_template_kwargs
    if request.reasoning_effort not in (None, "none"):
        raise InvalidRequestError(f"reasoning_effort is {quote(request.reasoning_effort)}: only 'none' can be honoured")
    described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in request.tools]
    rendering: dict[str, Any] = {
        "tools": described if calling else None,
        "chat_template_kwargs": variables | ({"enable_thinking": False} if request.reasoning_effort else {}),
    }
    turn = Turn("never", calling, info.markers)
    if END_THINK in info.chat_template:
        turn = dataclasses.replace(turn, thinking=thinking_after(await client.render(messages, **rendering)))

    options = {"temperature": 1} | info.sampling | ROOM_LEFT | request.sampling() | rendering
    options["return_log_probs"] = request.logprobs or bool(request.top_logprobs)
    if request.max_completion_tokens is not None:
        options["max_tokens"] = request.max_completion_tokens
    own = {name: options.pop(name) for name in _GRAMMARS if name in options}
    answer = next(iter(parse_options([own, request.response_format.option()]).grammars()), None)
    if calling or (answer and turn.thinking != "never"):
        options["grammar"] = turn.lark(answer)
    else:
        options |= own | request.response_format.option()
    if calling or turn.thinking != "never":
        options["skip_special_tokens"] = False  # the markers may be such tokens
    return Ask(messages, options), turn


def _calling(request: ChatRequest, tool_format: tools.ToolFormat | None) -> Calling | None:
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        shown = choice if isinstance(choice, str) else choice.function.name
        raise InvalidRequestError(f"tool_choice is {quote(shown)}: tools has no such function")
    if tool_format is None:
        raise tools.unknown_format()
    schemas = {function.name: _arguments_schema(function, required=choice != "auto") for function in functions}
    return Calling(tool_format, schemas, choice != "auto", request.parallel_tool_calls and isinstance(choice, str))


def _arguments_schema(function: Function, required: bool) -> dict[str, Any]:
    """A call that the model chose to make is held to its schema only if that is strict."""
    if not (required or function.strict):
        return _ANY_OBJECT
    schema = (function.parameters or {"additionalProperties": False}) | _ANY_OBJECT
    return schema if function.strict else schema | {"x-guidance": {"lenient": True, "coerce_one_of": True}}
