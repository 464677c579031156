"""The options of a request, each declared once. Checks, input tensors and the table in the docs all come from here."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from llm_python.contract import limits
from llm_python.contract.errors import InvalidRequestError, explain, quote
from llm_python.contract.grammar import Grammar, GrammarKind


@dataclass(frozen=True)
class AsTensor:
    """The option is also an input of the ensemble."""

    datatype: str
    is_list: bool = False


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


def _word_list(value: object) -> object:
    """A lone string is a list of one. Clients send an empty string for no words."""
    words = [value] if isinstance(value, str | bytes) else value
    return [word for word in words if word not in ("", b"")] if isinstance(words, list | tuple) else words


Integer = Annotated[int, BeforeValidator(_not_a_switch)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Share = Annotated[Real, Field(ge=0, le=1)]
Shift = Annotated[Real, Field(ge=-100, le=100)]
TokenIds = Annotated[tuple[StrictInt, ...], Field(max_length=limits.MAX_LISTED_TOKENS, fail_fast=True)]
Word = Annotated[str, Field(max_length=limits.MAX_WORD_LENGTH)]
Words = Annotated[tuple[Word, ...], Field(max_length=limits.MAX_WORDS, fail_fast=True), BeforeValidator(_word_list)]

_INT32, _FP32, _BOOL = AsTensor("INT32"), AsTensor("FP32"), AsTensor("BOOL")
_STRING, _STRINGS = AsTensor("STRING"), AsTensor("STRING", is_list=True)

ALIASES = {"random_seed": "seed", "min_length": "min_tokens", "stop": "stop_words"}
_GUIDES: dict[str, GrammarKind] = {
    "json": "json_schema",
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf_grammar": "grammar",
}


def _option(default: Any, description: str, **rules: Any) -> Any:
    return Field(default, description=description, **rules)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_tokens: Annotated[Integer | None, _INT32] = _option(
        None, "Most tokens to generate. By default the next, or the room left if that is less.", ge=1
    )
    default_max_tokens: Integer = _option(256, "Like `max_tokens`, but no error where there is less room.", ge=1)
    min_tokens: Annotated[Integer, _INT32] = _option(0, "Nothing stops a sequence before this many tokens.", ge=0)
    stream: Annotated[bool, _BOOL] = _option(False, "Send the answer in increments.")
    temperature: Annotated[Real | None, _FP32] = _option(
        None, "0 is greedy. So is unset, unless one of the next four is set and not 0.", ge=0, le=1000
    )
    top_k: Annotated[Integer, _INT32] = _option(0, "Keep the k likeliest tokens. 0 and -1 are off.", ge=-1, lt=2**31)
    top_p: Annotated[Share, _FP32] = _option(0.0, "Keep the likeliest tokens that hold this probability. 0 is off.")
    min_p: Annotated[Share, _FP32] = _option(0.0, "Keep tokens at least this share as likely as the likeliest.")
    typical_p: Annotated[Share, _FP32] = _option(0.0, "Keep the most typical tokens that hold this much. 0 is off.")
    repetition_penalty: Annotated[Real, _FP32] = _option(
        1.0, "Divides the positive logits of tokens in the prompt or output, and multiplies the rest.", ge=0.01, le=100
    )
    presence_penalty: Annotated[Shift, _FP32] = _option(0.0, "Subtracted from the logits of tokens in the output.")
    frequency_penalty: Annotated[Shift, _FP32] = _option(0.0, "The same, once for each time that they occur.")
    seed: Annotated[Integer | None, AsTensor("UINT64")] = _option(
        None, "Fixes the noise; drawn at random if unset. It does not turn sampling on.", ge=0, lt=2**64
    )
    num_return_sequences: Annotated[Integer, _INT32] = _option(1, "Answers per row.", ge=1, le=limits.MAX_SEQUENCES)
    first_sequence: Integer = _option(
        0, "Draw the noise of this answer and those after it, to resume one of several.", ge=0, lt=limits.MAX_SEQUENCES
    )
    stop_words: Annotated[Words, _STRINGS] = _option((), "Strings that end a sequence. They are cut from the text.")
    stop_token_ids: TokenIds = _option((), "Tokens that end a sequence. They add no text.")
    end_id: Annotated[Integer | None, _INT32] = _option(None, "Replaces the model's EOS ids. -1 is none.", ge=-1)
    ignore_eos: Annotated[bool, _BOOL] = _option(False, "Go on past EOS.")
    bad_words: Annotated[Words, _STRINGS] = _option((), "Never generate these words' tokens, bare or after a space.")
    bad_word_ids: tuple[Annotated[TokenIds, Field(min_length=1)], ...] = _option(
        (), "Never generate these runs of tokens.", max_length=limits.MAX_LISTED_TOKENS, fail_fast=True
    )
    logit_bias: dict[int, Shift] = _option({}, "Added to logits, by token id.", max_length=limits.MAX_LISTED_TOKENS)
    prompt_format: Literal["text", "messages", "ids"] = _option(
        "text", "With `messages` or `ids`, `text_input` holds a JSON array."
    )
    tools: list[dict[str, Any]] | None = _option(None, "Functions for the chat template to describe.", fail_fast=True)
    chat_template_kwargs: dict[str, Any] = _option({}, "Variables of the chat template, such as `enable_thinking`.")
    cache_salt: Word = _option("", "Only requests with the same salt share cached prefixes.")
    truncate: Integer | None = _option(None, "Keep only this many of the prompt's last tokens.", ge=1)
    resume_ids: tuple[StrictInt, ...] = _option(
        (), "Tokens that an earlier try produced. The answer goes on from there; they count as output.", fail_fast=True
    )
    exclude_input_in_output: Annotated[bool, _BOOL] = _option(False, "Leave the prompt out of a non-streamed answer.")
    skip_special_tokens: bool = _option(True, "Leave special tokens out of the text.")
    return_log_probs: Annotated[bool, _BOOL] = _option(False, "Add `output_ids`, `output_log_probs`, `cum_log_probs`.")
    return_output_ids: Annotated[bool, _BOOL] = _option(False, "Add `output_ids`.")
    return_num_input_tokens: Annotated[bool, _BOOL] = _option(False, "Add `num_input_tokens`.")
    return_num_output_tokens: Annotated[bool, _BOOL] = _option(False, "Add `num_output_tokens`.")
    details: bool = _option(False, "Add `details`. The next two imply it.")
    top_logprobs: Integer = _option(0, "Alternatives to list for each token.", ge=0, le=limits.MAX_ALTERNATIVES)
    prompt_logprobs: bool = _option(False, "Score the prompt's tokens too.")
    traceparent: Word | None = _option(None, "The W3C trace context that the request's spans continue.")
    pad_id: Annotated[Integer, _INT32] = _option(-1, "Pads `output_ids` to one length.", ge=-1, lt=2**31)
    beam_width: Annotated[Integer, _INT32] = _option(1, "There is no beam search.", ge=1, le=1)
    length_penalty: Annotated[Real, _FP32] = _option(1.0, "Only 0 or 1: there is no beam search.")
    json_schema: dict[str, Any] | str | None = _option(None, "The answer is JSON that satisfies this schema.")
    regex: str | None = _option(None, "The whole answer matches this regular expression.")
    choices: tuple[str, ...] | None = _option(None, "The answer is one of these.", min_length=1, fail_fast=True)
    grammar: str | None = _option(None, "The answer follows this grammar, in GBNF or llguidance's Lark.")
    guided_decoding_guide_type: Annotated[Literal["", "json", "json_schema", "regex", "ebnf_grammar"], _STRING] = (
        _option("", "What the next is: `json_schema`, `regex` or `ebnf_grammar`; or `json`, for any object.")
    )
    guided_decoding_guide: Annotated[str, _STRING] = _option("", "A schema, regular expression or grammar.")
    watermark: bool = _option(False, "Favour the green list that the token before selects.")
    image: Annotated[tuple[bytes, ...], BeforeValidator(_word_list), _STRINGS] = _option(
        (), "Image files, as bytes or data URLs. They go at each `<image>`, or else first.", fail_fast=True
    )

    @field_validator("length_penalty")
    @classmethod
    def _neutral(cls, value: float) -> float:
        if value not in (0, 1):
            raise ValueError("only 0 or 1 is accepted, because there is no beam search")
        return value

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if bool(self.guided_decoding_guide) == (self.guided_decoding_guide_type in ("", "json")):
            raise ValueError(
                f"guided_decoding_guide_type is {quote(self.guided_decoding_guide_type)} and guided_decoding_guide "
                f"is {quote(self.guided_decoding_guide)}: just json_schema, regex and ebnf_grammar take a guide"
            )
        kinds = [grammar.kind for grammar in self.grammars()]
        if len(kinds) > 1:
            raise ValueError(f"{' and '.join(kinds)} are given: an answer can follow only one")
        if kinds and (self.ignore_eos or self.min_tokens or self.end_id == -1):
            raise ValueError(f"{kinds[0]} decides where an answer ends: leave out ignore_eos, min_tokens and end_id -1")
        if (self.tools or self.chat_template_kwargs) and self.prompt_format != "messages":
            raise ValueError(f"tools and chat_template_kwargs need messages, but prompt_format is {self.prompt_format}")
        return self

    def grammars(self) -> list[Grammar]:
        """At most one, once the options are checked."""
        given: list[tuple[GrammarKind, object]] = [
            ("json_schema", self.json_schema),
            ("regex", self.regex),
            ("choices", self.choices),
            ("grammar", self.grammar),
        ]
        if self.guided_decoding_guide_type:
            given.append((_GUIDES[self.guided_decoding_guide_type], self.guided_decoding_guide or {"type": "object"}))
        return [
            Grammar(kind, source if isinstance(source, str) else json.dumps(source, ensure_ascii=False))
            for kind, source in given
            if source not in (None, "")
        ]

    @property
    def wants_details(self) -> bool:
        return self.details or self.top_logprobs > 0 or self.prompt_logprobs

    @property
    def wants_log_probs(self) -> bool:
        return self.return_log_probs or self.top_logprobs > 0

    def to_json(self) -> str:
        """Without the images, which travel as bytes."""
        try:
            return self.model_dump_json(exclude_unset=True, exclude={"image"})
        except ValueError as error:
            raise InvalidRequestError(f"an option has a lone surrogate or is not plain JSON: {quote(error)}") from None


def tensor_inputs() -> dict[str, AsTensor]:
    """The ensemble's optional inputs that stand for one option each."""
    fields = Options.model_fields.items()
    inputs = {name: mark for name, field in fields for mark in field.metadata if isinstance(mark, AsTensor)}
    return inputs | {alias: inputs[name] for alias, name in ALIASES.items() if alias != "stop"}


def read_json(field: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} is {quote(text)}: not valid JSON ({error})") from None


def read_parameters(text: bytes) -> Mapping[str, Any]:
    """The JSON object in `sampling_parameters`."""
    values = read_json("sampling_parameters", text) if text else {}
    if not isinstance(values, dict):
        raise InvalidRequestError(f"sampling_parameters is {quote(values)}: it should be a JSON object")
    return values


def parse_options(sources: Iterable[Mapping[str, Any]]) -> Options:
    """Merges the places where options may stand. Null means unset; two different values for one option are an error."""
    merged: dict[str, Any] = {}
    for source in sources:
        for given, value in source.items():
            name = ALIASES.get(given, given)
            if value is not None and merged.setdefault(name, value) is not value and merged[name] != value:
                raise InvalidRequestError(f"{quote(name)} is given twice, as {quote(merged[name])} and {quote(value)}")
    try:
        return Options.model_validate(merged)
    except ValidationError as error:
        raise InvalidRequestError(explain(error, "option")) from None
