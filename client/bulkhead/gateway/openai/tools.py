"""How model families write tool calls, and how earlier calls go back into their chat templates."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from llm_python.contract.errors import InvalidRequestError
from llm_python.contract.options import read_json

Message = dict[str, Any]


@dataclass(frozen=True)
class ToolFormat:
    """Calls read: the marker, one of the leads, a call, any more after `between`, and the closer."""

    family: str
    sign: str  # a pattern that only this format's templates hold
    marker: str
    leads: tuple[str, ...]
    between: str
    closer: str
    arguments_key: str = "arguments"
    bare: bool = False  # the marker may be missing, so only the start of a turn can be a call
    one_call_a_message: bool = False
    short_ids: bool = False

    def head(self, name: str) -> str:
        """A call up to its arguments. A brace follows them."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


FORMATS = (
    ToolFormat(
        "Qwen",
        sign=r'<tool_call>(\\n|\s)*\{\\?"name\\?": ',
        marker="<tool_call>",
        leads=("\n",),
        between="\n</tool_call>\n<tool_call>\n",
        closer="\n</tool_call>",
    ),
    ToolFormat(
        "Llama 3.1",
        sign=r'\{\\?"name\\?": function name, \\?"parameters\\?": ',
        marker="<|python_tag|>",
        leads=("",),
        between="; ",
        closer="",
        arguments_key="parameters",
        bare=True,
        one_call_a_message=True,
    ),
    ToolFormat(
        "Mistral",
        sign=r"\[TOOL_CALLS\] ?\[",
        marker="[TOOL_CALLS]",
        leads=(" [", "["),
        between=", ",
        closer="]",
        short_ids=True,
    ),
)


def format_of(template: str) -> ToolFormat | None:
    return next((candidate for candidate in FORMATS if re.search(candidate.sign, template)), None)


def unknown_format() -> InvalidRequestError:
    families = ", ".join(known.family for known in FORMATS)
    return InvalidRequestError(
        f"tools are given, but this model's chat template has none of the tool formats that are known ({families}); "
        "use response_format, or start the server with chat_template"
    )


def call_id(text: str) -> str:
    """Nine letters and digits, which is what Mistral's templates insist on."""
    return text if re.fullmatch("[A-Za-z0-9]{9}", text) else hashlib.sha256(text.encode()).hexdigest()[:9]


def for_template(messages: list[Message], tool_format: ToolFormat | None) -> list[Message]:
    """Templates take arguments as objects, and know a developer as the system."""
    for message in messages:
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        if message["role"] == "assistant":
            message.setdefault("content", "")
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        for call in message.get("tool_calls", ()):
            if isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = read_json("a tool call's arguments", arguments or "{}")
        if tool_format and tool_format.short_ids:
            for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
                holder |= {key: call_id(holder[key])} if key in holder else {}
    return _one_call_each(messages) if tool_format and tool_format.one_call_a_message else messages


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls become turns of their own, each followed by its result."""
    rounds: list[list[Message]] = []
    by_id: dict[str | None, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool" and message.get("tool_call_id") in by_id:
            by_id[message.get("tool_call_id")].append(message)
        elif "tool_calls" in message:
            for call in message["tool_calls"]:
                rounds.append([message | {"tool_calls": [call]}])
                by_id[call.get("id")] = rounds[-1]
        else:
            rounds.append([message])
    return [message for turns in rounds for message in turns]
