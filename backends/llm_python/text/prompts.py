"""Turns a request's text, messages or ids into checked token ids."""

from pathlib import Path

import msgspec
from msgspec import Struct

from llm_python.contract.admission import admit, too_long
from llm_python.contract.errors import InvalidRequestError, quote
from llm_python.contract.limits import MAX_TEXT_BYTES, MAX_TOKENIZE_BYTES, Limits
from llm_python.contract.options import Options, read_json
from llm_python.contract.results import Probe, Reading
from llm_python.text.grammar import GrammarCompiler
from llm_python.text.image_prompts import Images, expand, take_images, with_placeholders
from llm_python.text.record import read_record, read_tokenizer
from llm_python.text.template import ChatTemplate


class Prepared(Struct, frozen=True):
    ids: list[int]
    options: str  # JSON, with bad words as token ids
    echo: str  # what the answer starts with
    reply: bytes = b""  # to a probe
    images: Images = ()  # files


class Preparer:
    def __init__(self, folder: Path, chat_template: str | None, limits: Limits) -> None:
        record = read_record(folder)
        self._tokenizer = read_tokenizer(folder)
        self._layout, self._bos = record.images, str(record.special_tokens.get("bos_token", ""))
        placeholder = record.images.placeholder if record.images else None
        self._template = ChatTemplate(chat_template or record.chat_template, record.special_tokens, placeholder)
        self._grammars = GrammarCompiler(folder)
        self._limits = limits

    def prepare(self, text_input: bytes, options: Options) -> Prepared:
        text, images = self._text(text_input, options)
        ids = _read_ids(text) if options.prompt_format == "ids" else self._encode(text, options)
        if images and self._layout:
            ids, images = expand(ids, images, self._layout, self._limits)
            options = options.model_copy(update={"image": images})
        for grammar in options.grammars():
            self._grammars.matcher(grammar)

        if options.bad_words:
            spellings = [form for word in options.bad_words for form in (word, " " + word.lstrip())]
            runs = [tuple(self._tokenizer.encode(form, add_special_tokens=False).ids) for form in spellings]
            banned = tuple(dict.fromkeys(run for run in (*options.bad_word_ids, *runs) if run))
            options = options.model_copy(update={"bad_words": (), "bad_word_ids": banned})
        prompt = admit(ids, options, self._limits)[0].prompt

        if options.stream or options.exclude_input_in_output:
            text = ""
        elif options.prompt_format == "ids" or len(prompt) < len(ids):
            text = self._tokenizer.decode(prompt, skip_special_tokens=options.skip_special_tokens)
        return Prepared(prompt, options.to_json(), text, images=images)

    def inspect(self, text_input: bytes, options: Options, probe: Probe) -> Prepared:
        """Answers `render` or `tokenize`. The text may be longer than the model takes."""
        text, _ = self._text(text_input, options)
        if options.prompt_format == "ids":
            ids = admit(_read_ids(text), options, self._limits)[0].prompt
            text = self._tokenizer.decode(ids, skip_special_tokens=options.skip_special_tokens)
        reading = Reading(text)
        if probe == "tokenize":
            if len(text.encode()) > MAX_TOKENIZE_BYTES:
                raise InvalidRequestError(f"the text is {len(text.encode())} bytes: the limit is {MAX_TOKENIZE_BYTES}")
            found = self._tokenizer.encode(text, add_special_tokens=self._wants_special_tokens(text, options))
            kept = slice(-(options.truncate or 0), None)
            reading = Reading(text, found.ids[kept], found.offsets[kept])
        return Prepared([0], "", "", msgspec.json.encode(reading))

    def _text(self, text_input: bytes, options: Options) -> tuple[str, Images]:
        images = options.image
        try:
            text = text_input.decode()
        except UnicodeDecodeError as error:
            raise InvalidRequestError(f"text_input is not valid UTF-8: {error.reason} at byte {error.start}") from None
        if options.prompt_format == "messages":
            variables = {"tools": options.tools} | options.chat_template_kwargs
            messages = read_json("text_input", text)
            if self._layout:
                messages, images = take_images(messages, images, self._layout.placeholder)
            text = self._template.render(messages, variables)
        elif options.prompt_format == "text" and self._layout:
            text = with_placeholders(text, images, self._layout.placeholder)
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"the prompt has the lone surrogate {quote(text[error.start])}") from None
        if size > MAX_TEXT_BYTES:
            raise InvalidRequestError(f"the prompt is {size} bytes: the limit is {MAX_TEXT_BYTES}")
        return text, images

    def _wants_special_tokens(self, text: str, options: Options) -> bool:
        """A template adds its own, except that one for images may leave the BOS to the tokenizer."""
        return options.prompt_format == "text" or bool(self._layout and not text.startswith(self._bos))

    def _encode(self, text: str, options: Options) -> list[int]:
        add_special_tokens = self._wants_special_tokens(text, options)
        # A text far past the limit is known by a piece of it. A cut changes only the few tokens beside it.
        limit = self._limits.max_input_tokens
        wanted = min(options.truncate or limit, limit) + 256
        length = 6 * wanted
        while length < len(text):
            ids = self._ids(text[-length:], add_special_tokens)
            if len(ids) > wanted:
                if not options.truncate or options.truncate > limit:
                    raise too_long(f"more than {wanted}", self._limits)
                return ids
            length *= 4
        return self._ids(text, add_special_tokens)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids


def _read_ids(text: str) -> list[int]:
    ids = read_json("text_input", text)
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise InvalidRequestError(f"text_input is {quote(ids)}: it should be a JSON array of token ids")
    return ids
