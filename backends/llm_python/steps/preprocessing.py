"""The first step: checks a request and tokenises its prompts. Nothing that a user sends keeps others waiting."""

import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import msgspec
import numpy as np

from llm_python.contract.channel import private_folder
from llm_python.contract.errors import InvalidRequestError, OverloadedError, quote
from llm_python.contract.limits import MAX_IMAGE_BYTES, MAX_TEXT_BYTES
from llm_python.contract.resolver import resolve_model
from llm_python.contract.results import PROBE_PARAMETER, Probe
from llm_python.steps import fastertransformer
from llm_python.steps.envelopes import Ticket, strings
from llm_python.steps.occupancy import Turnstile
from llm_python.steps.request import read_options
from llm_python.steps.triton import Outputs, Request, Responder, inputs_of, parameters_of, starting
from llm_python.text.lane import Lane, Rows
from llm_python.text.prompts import Prepared, Preparer
from llm_python.text.record import limits_of, read_record
from llm_python.text.template import read_template

# Plain text up to the first size takes a few milliseconds, and is done at once. The rest goes to one of four children,
# so that a large request waits only behind other large ones, and no plain chat waits behind a grammar or
# an image.
_INLINE_BYTES = 8 * 2**10
_SMALL_BYTES = 128 * 2**10
_BACKLOG_BYTES = 16 * MAX_TEXT_BYTES


class Preprocessing:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        with starting(arguments) as settings:
            record = resolve_model(settings)
            template = read_template(settings.chat_template) if settings.chat_template else None
            limits = limits_of(read_record(record), settings)
            self._folder = private_folder()
        self._takes_images = limits.image_token is not None
        self._turnstile = Turnstile(self._folder, limits)
        self._preparer = Preparer(record, template, limits)
        self._lanes = [
            (ThreadPoolExecutor(1), Lane(record, template, limits)) for _ in ("small", "large", "grammar", "image")
        ]
        self._lanes[0][0].submit(self._lanes[0][1].start)
        self._backlog: dict[Responder, int] = {}

    def execute(self, requests: list[Request]) -> None:
        for request in requests:
            responder = Responder(request)
            with responder.guard():
                self._accept(request, responder)

    def finalize(self) -> None:
        for thread, lane in self._lanes:
            thread.submit(lane.stop)
            thread.shutdown()
        shutil.rmtree(self._folder)

    def _accept(self, request: Request, responder: Responder) -> None:
        parameters = parameters_of(request)
        probe = parameters.pop(PROBE_PARAMETER, None)
        if probe not in (None, *get_args(Probe)):
            raise InvalidRequestError(f"{PROBE_PARAMETER} is {quote(probe)}: it should be one of {get_args(Probe)}")
        if probe in ("health", "info"):
            responder.finish([_outputs([Prepared([0], "", "")], Ticket(probe=probe))])
            return
        inputs = inputs_of(request)
        texts = inputs["text_input"][:, 0]
        size = sum(map(len, texts))
        limit = MAX_TEXT_BYTES + (MAX_IMAGE_BYTES * 4 // 3 if self._takes_images else 0)  # messages hold data URLs
        if size > limit:
            raise InvalidRequestError(f"text_input is {size} bytes: the limit is {limit}")
        if fastertransformer.is_used_by(inputs):
            rows = fastertransformer.read_rows(inputs, parameters)
        else:
            rows = list(zip(texts, read_options(inputs, parameters, len(texts)), strict=True))
        grammar_size = sum(len(grammar.source) for _, options in rows for grammar in options.grammars())
        size += grammar_size + sum(len(word) for _, options in rows for word in options.bad_words)
        size += sum(len(image) for _, options in rows for image in options.image)
        if size > _BACKLOG_BYTES:
            raise InvalidRequestError(
                f"the request's prompts and images are {size} bytes: the limit is {_BACKLOG_BYTES}"
            )
        if size + sum(self._backlog.copy().values()) > _BACKLOG_BYTES:
            raise OverloadedError(f"more than {_BACKLOG_BYTES} bytes of prompts wait to be tokenised; try again later")

        images = self._takes_images and any(options.image or b'"image_url"' in text for text, options in rows)
        thread, lane = self._lanes[3 if images else 1 if size > _SMALL_BYTES else 2 if grammar_size else 0]
        if probe:
            self._backlog[responder] = size
            thread.submit(self._inspect, rows[:1], probe, lane, responder)
            return
        self._turnstile.enter(_sequences(rows))
        self._backlog[responder] = size
        if (
            size <= _INLINE_BYTES
            and not (grammar_size or images)
            and all(options.prompt_format != "messages" for _, options in rows)
        ):
            self._prepare(rows, lambda rows: [self._preparer.prepare(*row) for row in rows], responder)
        else:
            thread.submit(self._prepare, rows, lane.prepare, responder)

    def _inspect(self, rows: Rows, probe: Probe, lane: Lane, responder: Responder) -> None:
        with responder.guard():
            try:
                prepared = lane.prepare(rows, probe)
            finally:
                del self._backlog[responder]
            responder.finish([_outputs(prepared, Ticket(probe=probe, reply=prepared[0].reply))])

    def _prepare(self, rows: Rows, prepare: Callable[[Rows], list[Prepared]], responder: Responder) -> None:
        with responder.guard():
            try:
                prepared = prepare(rows)
            except Exception:
                self._turnstile.turn_back(_sequences(rows))
                raise
            finally:
                del self._backlog[responder]
            ticket = self._turnstile.pass_on(_sequences(rows), [row.echo for row in prepared])
            responder.finish([_outputs(prepared, ticket)])


def _sequences(rows: Rows) -> int:
    return sum(options.num_return_sequences for _, options in rows)


def _outputs(rows: list[Prepared], ticket: Ticket) -> Outputs:
    lengths = np.array([[len(row.ids)] for row in rows], np.int32)
    ids = np.zeros((len(rows), lengths.max()), np.int32)
    for line, row in zip(ids, rows, strict=True):
        line[: len(row.ids)] = row.ids
    images = np.full((len(rows), max(1, *(len(row.images) for row in rows))), b"", object)
    for line, row in zip(images, rows, strict=True):
        line[: len(row.images)] = strings(list(row.images))
    return {
        "input_ids": ids,
        "input_lengths": lengths,
        "sampling_parameters": strings([row.options for row in rows])[:, None],
        "image": images,
        "ticket": strings([msgspec.msgpack.encode(ticket), *[b""] * (len(rows) - 1)])[:, None],
    }
