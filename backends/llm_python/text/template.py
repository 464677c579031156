"""Chat templates, rendered in a sandbox with the names and whitespace rules that transformers gives them."""

import contextlib
import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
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
    def __init__(self, source: str | None, special_tokens: Mapping[str, Any], placeholder: str | None = None) -> None:
        """`placeholder` is the text that stands for an image, if the model takes any."""
        self._source, self._placeholder = source, placeholder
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
        plain = [_plain_message(number, message, self._placeholder) for number, message in enumerate(messages)]
        try:
            self._template = self._template or _compile(self._source)
            if self._reads_parts:
                plain = [ours | {"content": parts_of(given)} for ours, given in zip(plain, messages, strict=True)]
            return self._template.render({**self._names, **variables}, messages=plain)
        except Exception as error:
            raise InvalidRequestError(f"the chat template refuses these messages: {str(error)[:500]}") from None

    @cached_property
    def _reads_parts(self) -> bool:
        """Whether the template writes the placeholder itself. Such a template would find no text in a string."""
        if not self._template or not self._placeholder:
            return False
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}
        with contextlib.suppress(jinja2.TemplateError, TypeError):  # as one for strings does
            return self._placeholder in self._template.render(self._names, messages=[message])
        return False


def parts_of(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    if not isinstance(content, list):
        return [] if content is None else [{"type": "text", "text": content}]
    return [{"type": "text"} | part if isinstance(part, dict) else part for part in content]


def _part_text(number: int, part: Any, placeholder: str | None) -> str:
    kind, text = (part.get("type"), part.get("text")) if isinstance(part, dict) else (None, None)
    if kind == "image" and placeholder:
        return placeholder
    if not isinstance(text, str):
        taken = "text and image_url" if placeholder else "text"
        raise InvalidRequestError(f"message {number} has the part {quote(part)}: this model takes only {taken}")
    return text


def _plain_message(number: int, message: Any, placeholder: str | None) -> dict[str, Any]:
    """Text that comes in parts is joined, because most templates would print the list."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(
            f"message {number} is {quote(message)}: it should be an object with a role and content"
        )
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part_text(number, part, placeholder) for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise InvalidRequestError(f"the content of message {number} is {quote(content)}: it should be text")
    return {key: value for key, value in (message | {"content": content}).items() if value is not None}
