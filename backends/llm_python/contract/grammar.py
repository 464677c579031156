"""Structured output: the one form that its several options come to."""

from typing import Any, Literal

from msgspec import Struct

GrammarKind = Literal["json_schema", "regex", "choices", "grammar"]

JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""At most one space between the parts of JSON. Given free whitespace, a model can spend all its tokens on it."""


class Grammar(Struct, frozen=True):
    kind: GrammarKind
    source: str  # JSON, for a schema and for choices
