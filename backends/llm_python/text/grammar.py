"""Compiles grammars against the model's tokenizer, with llguidance."""

from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from llm_python.contract.errors import InvalidRequestError
from llm_python.contract.grammar import JSON_LAYOUT, Grammar
from llm_python.text.record import TOKENIZER_FILE, read_record

_LIMITS = LLParserLimits(verbose_errors=False)  # or an error would quote the whole grammar


def failure(grammar: Grammar, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{grammar.kind} cannot be used: {' '.join(cause.split())[:500]}")


class GrammarCompiler:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._compiled = lru_cache(maxsize=16)(self._compile)

    def matcher(self, grammar: Grammar) -> LLMatcher:
        """One at the grammar's start, for one sequence. Other threads run while it is compiled."""
        return self._compiled(grammar).deep_copy()

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        record = read_record(self._folder)
        try:
            return LLTokenizer(str(self._folder / TOKENIZER_FILE), eos_token=list(record.eos_ids) or None)
        except ValueError as error:
            raise InvalidRequestError(f"this model's tokenizer does not allow grammars: {error}") from None

    def _compile(self, grammar: Grammar) -> LLMatcher:
        try:
            if grammar.kind == "json_schema":
                source = LLMatcher.grammar_from_json_schema(grammar.source, defaults=JSON_LAYOUT)
            else:
                source = grammar_from("choice" if grammar.kind == "choices" else grammar.kind, grammar.source)
        except ValueError as error:
            raise failure(grammar, str(error)) from None
        matcher = LLMatcher(self.tokenizer, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first mask is the slowest, and shows a grammar that nothing satisfies
        if matcher.is_error():
            raise failure(grammar, matcher.get_error())
        return matcher
