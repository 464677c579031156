"""Chat templates, rendered in a sandbox with the names and whitespace rules that transformers gives them."""

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm_python.contract.errors import InvalidRequestError, SetupError, quote
from llm_python.contract.limits import MAX_MESSAGES


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's turns for training. Here it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def read_template(path: str) -> str:
    """A template file from the settings, checked now so that it stops the start rather than every chat."""
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
        _compile(source)
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise SetupError(f"chat_template is {quote(path)}: {error}") from None
    return source


def _compile(source: str) -> jinja2.Template:
    extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source)


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, Any]) -> None:
        self._source = source
        self._template: jinja2.Template | None = None
        self._names = {"tools": None, "documents": None, "add_generation_prompt": True, **special_tokens}

    def render(self, messages: Any, variables: Mapping[str, Any] = {}) -> str:
        if self._source is None:
            raise InvalidRequestError(
                "this model has no chat template; send text, or start the server with chat_template"
            )
        if not isinstance(messages, list) or not messages:
            raise InvalidRequestError(
                f"the messages are {quote(messages)}: they should be a JSON array of at least one"
            )
        if len(messages) > MAX_MESSAGES:
            raise InvalidRequestError(f"there are {len(messages)} messages: the limit is {MAX_MESSAGES}")
        messages = [_plain_message(number, message) for number, message in enumerate(messages)]
        try:
            self._template = self._template or _compile(self._source)
            return self._template.render({**self._names, **variables}, messages=messages)
        except Exception as error:
            raise InvalidRequestError(f"the chat template refuses these messages: {str(error)[:500]}") from None


def _plain_message(number: int, message: Any) -> dict[str, Any]:
    """Text that comes in parts is joined, because most templates would print the list."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(
            f"message {number} is {quote(message)}: it should be an object with a role and content"
        )
    content = message.get("content")
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                raise InvalidRequestError(f"message {number} has the part {quote(part)}: images are not supported yet")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise InvalidRequestError(f"the content of message {number} is {quote(content)}: it should be text")
    return {key: value for key, value in (message | {"content": content}).items() if value is not None}
