"""The shape of an assistant's turn: thinking, then an answer or tool calls. A grammar holds the model to it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark

from bulkhead.gateway.openai.tools import ToolFormat
from llm_python.contract.grammar import JSON_LAYOUT, Grammar
from llm_python.contract.options import read_json

Thinking = Literal["never", "maybe", "begun"]
THINK, END_THINK = "<think>", "</think>"
_ANYTHING = "/(?s:.*)/"


def thinking_after(prompt: str) -> Thinking:
    """For a template that knows thinking: the prompt may have opened it, or closed it to turn it off."""
    ending = prompt.rstrip()
    return "begun" if ending.endswith(THINK) else "never" if ending.endswith(END_THINK) else "maybe"


@dataclass(frozen=True)
class Calling:
    format: ToolFormat
    schemas: Mapping[str, dict[str, Any]]  # of each function's arguments
    required: bool
    parallel: bool

    def heads(self) -> dict[str, str]:
        return {self.format.head(name): name for name in self.schemas}


@dataclass(frozen=True)
class Turn:
    thinking: Thinking
    calling: Calling | None
    markers: Mapping[str, int]  # texts that are tokens of their own

    def lark(self, answer: Grammar | None) -> str:
        """The whole turn's grammar, given that of its answer."""
        rules = {"answer": _nested(answer) if answer else "TEXT?", "TEXT": "/(?s:.+)/"}
        reply = "answer"
        if self.calling:
            rules |= self._calls(self.calling, free=answer is None)
            reply = "calls" if self.calling.required else "(answer | calls)"
        if self.thinking != "never":
            rules |= self._until("thought", END_THINK) | {"GAP": r"/\n{1,2}/"}
            thought = "thought GAP?" if self.thinking == "begun" else f"({self._literal(THINK)} thought GAP?)?"
            reply = f"{thought} {reply}"
        return "".join(f"{name}: {rule}\n" for name, rule in ({"start": reply} | rules).items())

    def _calls(self, calling: Calling, free: bool) -> dict[str, str]:
        form, marker = calling.format, self._literal(calling.format.marker)
        rules = {f"arguments{number}": _json(schema) for number, schema in enumerate(calling.schemas.values())}
        rules["call"] = " | ".join(f'{_quoted(head)} arguments{n} "}}"' for n, head in enumerate(calling.heads()))
        if form.bare and (free or calling.required):
            rules["opening"] = f"({marker})?"
            rules["TEXT"] = f"/(?s:.+)/ & ~(({' | '.join(map(_quoted, calling.heads()))}) {_ANYTHING})"
        else:
            rules |= self._until("opening", form.marker) if free and not calling.required else {"opening": marker}
        more = f"({self._literal(form.between)} call)*" if calling.parallel else ""
        lead = f"({' | '.join(map(_quoted, form.leads))})" if any(form.leads) else ""
        return rules | {"calls": f"opening {lead} call {more} {self._literal(form.closer)}"}

    def _until(self, name: str, marker: str) -> dict[str, str]:
        """A rule for any text, up to and with the marker."""
        if marker in self.markers:
            return {name: f"{_ANYTHING} {self._literal(marker)}"}
        return {f"{name}[lazy]": f"{_ANYTHING} {_quoted(marker)}"}

    def _literal(self, text: str) -> str:
        pieces = filter(None, re.split(r"(<[^<>]+>|\[[A-Z_]+\])", text))
        return " ".join(f"<[{self.markers[piece]}]>" if piece in self.markers else _quoted(piece) for piece in pieces)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Any) -> str:
    if isinstance(schema, dict) and isinstance(own := schema.get("x-guidance", {}), dict):
        schema = schema | {"x-guidance": JSON_LAYOUT | own}
    return f"%json {json.dumps(schema, ensure_ascii=False)}"


def _nested(grammar: Grammar) -> str:
    if grammar.kind == "regex":
        return f"/{regex_to_lark(grammar.source, '')}/"
    source = read_json(grammar.kind, grammar.source)
    return " | ".join(map(_quoted, source)) if grammar.kind == "choices" else _json(source)
